//! `read` and `mapfile`, on input that stands in the script.

use crate::options::Options;
use crate::shell::Shell;
use crate::status::{SUCCESS, Status};
use crate::text::{Cell, Text, first_unknown, placeholder, string};

/// A character of a line, and whether a backslash keeps it from separating fields.
type Protected = (Cell, bool);

impl Shell<'_> {
    pub(crate) fn read(&mut self, arguments: &[Text]) -> Status {
        let options = Options::parse(arguments, "a:d:p:t:ers");
        let known = options.and_then(|options| self.read_known(&options));
        known.unwrap_or_else(|| self.read_unknown("read", arguments))
    }

    pub(crate) fn mapfile(&mut self, name: &str, arguments: &[Text]) -> Status {
        let options = Options::parse(arguments, "d:t");
        let known = options.and_then(|options| self.mapfile_known(&options));
        known.unwrap_or_else(|| self.read_unknown(name, arguments))
    }

    /// Makes every variable that a builtin may have set unknown.
    pub(crate) fn read_unknown(&mut self, builtin: &str, arguments: &[Text]) -> Status {
        let unknown = match self.state.input.take().and_then(|input| first_unknown(&input)) {
            Some(cause) => self.derived(cause),
            None => self.unknown(format!("what `{builtin}` reads")),
        };
        let mut names: Vec<String> = arguments.iter().map(|word| string(word)).collect();
        names.retain(|word| word.chars().all(|c| c.is_alphanumeric() || c == '_'));
        for name in names.iter().map(String::as_str).chain(["REPLY", "OPTARG", "MAPFILE"]) {
            self.forget_array(name, unknown);
            self.set(name, placeholder(unknown));
        }
        Status::Unknown(unknown)
    }

    fn read_known(&mut self, options: &Options) -> Option<Status> {
        let input = self.state.input.as_ref()?;
        let delimiter = delimiter(options);
        let (line, rest) = next_line(input, delimiter, !options.has('r'));
        // An unknown may hold delimiters and separators, which matters unless all goes to one variable.
        let takes_all = delimiter == '\0' && options.operands.len() <= 1 && !options.has('a');
        if !takes_all && line.iter().any(|(cell, _)| cell.unknown().is_some()) {
            return None;
        }
        let status = Status::Known(rest.is_some());
        self.state.input = Some(rest.unwrap_or_default().to_vec());
        self.expanded += line.len();

        let separators = self.separators();
        let mut fields = Fields::new(&line, &separators);
        if let Some(name) = options.value('a') {
            self.set_array(name, std::iter::from_fn(|| fields.next_field()).collect());
        } else if let [names @ .., last] = options.operands {
            for name in names {
                self.set(&string(name), fields.next_field().unwrap_or_default());
            }
            self.set(&string(last), fields.remainder());
        } else {
            self.set("REPLY", cells(&line));
        }
        Some(status)
    }

    fn mapfile_known(&mut self, options: &Options) -> Option<Status> {
        let input = self.state.input.take_if(|input| first_unknown(input).is_none())?;
        let delimiter = delimiter(options);
        let mut lines: Vec<Text> =
            input.split_inclusive(|cell| cell.ch == delimiter).map(<[Cell]>::to_vec).collect();
        if options.has('t') {
            lines.iter_mut().for_each(|line| drop(line.pop_if(|cell| cell.ch == delimiter)));
        }
        self.state.input = Some(Text::new());
        self.set_array(&options.operands.first().map_or("MAPFILE".into(), |name| string(name)), lines);
        Some(SUCCESS)
    }
}

/// An empty delimiter is the zero byte, which no script holds.
fn delimiter(options: &Options) -> char {
    options.value('d').map_or('\n', |value| value.chars().next().unwrap_or('\0'))
}

/// The text up to the delimiter, and what follows that if it is there.
fn next_line(mut input: &[Cell], delimiter: char, has_escapes: bool) -> (Vec<Protected>, Option<&[Cell]>) {
    let mut line = Vec::new();
    while let Some(cell) = input.split_off_first() {
        if has_escapes && cell.ch == '\\' {
            line.extend(
                input.split_off_first().filter(|next| next.ch != '\n').map(|next| (next.clone(), true)),
            );
        } else if cell.ch == delimiter {
            return (line, Some(input));
        } else {
            line.push((cell.clone(), false));
        }
    }
    (line, None)
}

fn cells(line: &[Protected]) -> Text {
    line.iter().map(|(cell, _)| cell.clone()).collect()
}

/// A line on its way into variables. Blanks of `IFS` around a field are dropped, and any other separator
/// ends a field, also an empty one.
#[derive(Clone, Copy)]
struct Fields<'l> {
    rest: &'l [Protected],
    separators: &'l str,
}

impl<'l> Fields<'l> {
    fn new(line: &'l [Protected], separators: &'l str) -> Self {
        let mut fields = Self { rest: line, separators };
        fields.skip_blanks();
        while fields.rest.last().is_some_and(|last| fields.is_blank(last)) {
            fields.rest.split_off_last();
        }
        fields
    }

    fn separates(&self, (cell, is_protected): &Protected) -> bool {
        !is_protected && self.separators.contains(cell.ch)
    }

    fn is_blank(&self, character: &Protected) -> bool {
        self.separates(character) && character.0.ch.is_ascii_whitespace()
    }

    fn skip_blanks(&mut self) {
        self.rest = &self.rest[self.rest.iter().take_while(|character| self.is_blank(character)).count()..];
    }

    fn next_field(&mut self) -> Option<Text> {
        self.rest.first()?;
        let (field, rest) =
            self.rest.split_at(self.rest.iter().take_while(|character| !self.separates(character)).count());
        self.rest = rest;
        self.skip_blanks();
        if self.rest.first().is_some_and(|first| self.separates(first)) {
            self.rest.split_off_first();
            self.skip_blanks();
        }
        Some(cells(field))
    }

    /// What the last variable gets: the one field that is left, or all with their separators.
    fn remainder(self) -> Text {
        let mut after = self;
        let field = after.next_field().unwrap_or_default();
        if after.rest.is_empty() { field } else { cells(self.rest) }
    }
}
