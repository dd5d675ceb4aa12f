//! `awk` programs of one rule that prints, such as `{print $2}` or `BEGIN {print 8 / 2}`.

use super::formula::{Division, Formula, Value};
use super::lines::{line, lines, words};
use crate::options::Options;
use crate::printf::formatted;
use crate::regex::{Regex, Syntax};
use crate::text::{Cell, Text, computed, string};

/// The variables that change how awk itself works.
const SETTINGS: [&str; 6] = ["FS", "RS", "OFS", "ORS", "OFMT", "CONVFMT"];

pub fn awk(arguments: &[Text], input: Option<&[Cell]>) -> Option<Text> {
    let options = Options::parse(arguments, "F:v:")?;
    let [program] = options.operands else { return None };
    let program = string(program);
    let (pattern, action) = program.trim().strip_suffix('}')?.split_once('{')?;
    let action = action.trim().trim_end_matches(';');
    let variables: Vec<(&str, &str)> =
        options.values('v').map(|pair| pair.split_once('=')).collect::<Option<_>>()?;
    if variables.iter().any(|(name, value)| SETTINGS.contains(name) || value.contains('\\')) {
        return None;
    }
    if pattern.trim() == "BEGIN" {
        return Record { number: 0, whole: String::new(), fields: Vec::new(), variables: &variables }
            .print(action);
    }

    let separator: char = options.value('F').unwrap_or(" ").parse().ok()?;
    let lines = lines(input?);
    let mut text = Text::new();
    for (index, line) in lines.iter().enumerate() {
        let fields = if separator == ' ' || line.is_empty() {
            words(line).map(string).collect()
        } else {
            line.split(|cell| cell.ch == separator).map(string).collect()
        };
        let record = Record { number: index + 1, whole: string(line), fields, variables: &variables };
        let applies = match pattern.trim() {
            "" => true,
            "END" => record.number == lines.len(),
            condition => record.satisfies(condition)?,
        };
        if applies {
            text.extend(record.print(action)?);
        }
    }
    // `END` also runs without any line.
    (!lines.is_empty() || pattern.trim() != "END").then_some(text)
}

struct Record<'a> {
    number: usize,
    whole: String,
    fields: Vec<String>,
    variables: &'a [(&'a str, &'a str)],
}

impl Record<'_> {
    fn variable(&self, name: &str) -> Option<Value> {
        let text = match (name, name.strip_prefix('$')) {
            ("NF", _) => return Some(Value::Number(self.fields.len() as f64)),
            ("NR", _) => return Some(Value::Number(self.number as f64)),
            ("$0", _) => &self.whole,
            (_, Some(field)) => {
                self.fields.get(field.parse::<usize>().ok()?.checked_sub(1)?).map_or("", String::as_str)
            }
            (_, None) => self.variables.iter().rfind(|(own, _)| *own == name)?.1,
        };
        Some(Value::Text(text.to_owned()))
    }

    fn satisfies(&self, condition: &str) -> Option<bool> {
        if let Some(pattern) = condition.strip_prefix('/').and_then(|rest| rest.strip_suffix('/')) {
            let regex = Regex::new(pattern, Syntax::Extended, false).filter(|_| !pattern.contains('/'))?;
            return Some(regex.is_match(&computed(&self.whole)));
        }
        let variable = |name: &str| self.variable(name);
        let mut formula = Formula::new(condition, Division::Exact, &variable);
        let value = formula.comparison()?.number()?;
        formula.is_finished().then_some(value != 0.0)
    }

    fn print(&self, action: &str) -> Option<Text> {
        let variable = |name: &str| self.variable(name);
        let (has_format, list) = match action.strip_prefix("printf") {
            Some(list) => (true, list.trim()),
            None => (false, action.strip_prefix("print")?.trim()),
        };
        if list.is_empty() {
            return Some(line(&self.whole));
        }
        let unbracketed =
            list.strip_prefix('(').and_then(|list| list.strip_suffix(')')).filter(|_| has_format);
        let mut formula = Formula::new(unbracketed.unwrap_or(list), Division::Exact, &variable);
        // A `>` here would be a redirection, so no comparison is read.
        let mut values = vec![formula.concatenation()?];
        while formula.take(",") {
            values.push(formula.concatenation()?);
        }
        if !formula.is_finished() {
            return None;
        }
        if !has_format {
            return Some(line(values.iter().map(Value::text).collect::<Option<Vec<_>>>()?.join(" ")));
        }
        let format = values[0].text()?;
        let letters =
            format.split('%').skip(1).map(|conversion| conversion.chars().find(|c| c.is_alphabetic()));
        if format.contains("%%") || letters.clone().count() != values.len() - 1 {
            return None;
        }
        let as_argument = |(letter, value): (Option<char>, &Value)| match letter? {
            'd' | 'i' => Some(computed(value.number()?.trunc() as i64)),
            'f' => Some(computed(value.number()?)),
            's' => Some(computed(value.text()?)),
            _ => None,
        };
        formatted(
            &computed(&format),
            &letters.zip(&values[1..]).map(as_argument).collect::<Option<Vec<_>>>()?,
        )
    }
}
