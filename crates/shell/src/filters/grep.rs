//! `grep`.

use super::lines::{line, lines, unlines};
use crate::options::Options;
use crate::regex::{Regex, Syntax};
use crate::text::{Cell, Text, string};

/// The output, and whether a line was found.
pub fn grep(program: &str, arguments: &[Text], input: &[Cell]) -> Option<(Text, bool)> {
    let options = Options::parse(arguments, "EFPcioqsve:m:")?;
    let mut patterns: Vec<String> = options.values('e').map(str::to_owned).collect();
    patterns.extend(options.operands.iter().map(|word| string(word)));
    let [pattern] = patterns.as_slice() else { return None };
    let syntax = if program == "egrep" || options.has('E') {
        Syntax::Extended
    } else if program == "fgrep" || options.has('F') {
        Syntax::Fixed
    } else if options.has('P') {
        Syntax::Perl
    } else {
        Syntax::Basic
    };
    // A line end separates patterns, and only `sed` knows `\t` and `\n`.
    if pattern.contains('\n')
        || (syntax != Syntax::Perl && (pattern.contains("\\t") || pattern.contains("\\n")))
    {
        return None;
    }
    let regex = Regex::new(pattern, syntax, options.has('i'))?;
    let mut found = lines(input);
    found.retain(|line| regex.is_match(line) != options.has('v'));
    if let Some(most) = options.value('m') {
        found.truncate(most.parse().ok()?);
    }
    let text = if options.has('q') {
        Text::new()
    } else if options.has('c') {
        line(found.len())
    } else if options.has('o') {
        let mut parts = Vec::new();
        for line in &found {
            let ranges = regex.matches(line, usize::MAX)?.into_iter().filter_map(|groups| groups[0].clone());
            parts.extend(ranges.filter(|range| !range.is_empty()).map(|range| &line[range]));
        }
        unlines(parts)
    } else {
        unlines(&found)
    };
    Some((text, !found.is_empty()))
}
