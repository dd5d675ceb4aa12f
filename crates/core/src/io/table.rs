//! Delimited tables as people save them: any usual separator, title and blank rows, either decimal mark.

use std::fmt::Display;
use std::path::{Path, PathBuf};

use csv::StringRecord;

use super::number::DecimalMark;
use super::{InputError, MAX_TEXT_BYTES, read_text};

const SEPARATORS: [u8; 4] = *b",;\t|";
/// How far down the header may stand.
const MAX_TITLE_ROWS: usize = 30;
const UNKNOWN: [&str; 7] = ["", "n/a", "#n/a", "na", "null", "none", "-"];

/// A header and the rows below it. Column names match whatever their case, spaces and punctuation.
#[derive(Debug)]
pub struct Table {
    path: PathBuf,
    header: Vec<String>,
    header_line: u64,
    rows: Vec<(u64, StringRecord)>,
    /// `None` where the file does not show which it uses.
    decimal_mark: Option<DecimalMark>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Column(usize);

#[derive(Clone, Copy, Debug)]
pub struct Row<'a> {
    table: &'a Table,
    line: u64,
    cells: &'a StringRecord,
}

impl Table {
    /// Reads the table whose header holds all of `required`.
    pub fn read(path: &Path, required: &[&str]) -> Result<Self, InputError> {
        Self::parse(path, &read_text(path, MAX_TEXT_BYTES)?, required)
    }

    /// As [`Table::read`], on text that came from `path`.
    pub fn parse(path: &Path, text: &str, required: &[&str]) -> Result<Self, InputError> {
        let wanted: Vec<_> = required.iter().map(|name| key(name)).collect();
        let table = Self::split(path, text, |cells| {
            let keys: Vec<_> = cells.iter().map(key).collect();
            wanted.iter().filter(|name| keys.contains(name)).count()
        })?;
        let missing: Vec<_> = required.iter().copied().filter(|name| table.column(name).is_none()).collect();
        if !missing.is_empty() {
            let cause = format!("the header has no column {}", missing.join(", "));
            return Err(InputError::new(path, cause).at_line(table.header_line));
        }
        table.check_shape()?;
        Ok(table)
    }

    /// Reads a table whose header is the first row that `score` rates highest.
    pub fn parse_by(
        path: &Path,
        text: &str,
        score: impl Fn(&StringRecord) -> usize,
    ) -> Result<Self, InputError> {
        let table = Self::split(path, text, score)?;
        table.check_shape()?;
        Ok(table)
    }

    /// For a table whose numbers are all below 1,000, so that `1,234` can only be a fraction.
    pub fn without_grouped_digits(self) -> Self {
        let has_comma = self.rows.iter().any(|(_, cells)| cells.as_slice().contains(','));
        Self { decimal_mark: Some(if has_comma { DecimalMark::Comma } else { DecimalMark::Point }), ..self }
    }

    fn split(path: &Path, text: &str, score: impl Fn(&StringRecord) -> usize) -> Result<Self, InputError> {
        let mut best: Option<(usize, u8, usize, u64, StringRecord)> = None;
        // Building a reader takes longer than reading a small table.
        for separator in
            SEPARATORS.into_iter().filter(|&s| s == SEPARATORS[0] || text.as_bytes().contains(&s))
        {
            for (skipped, (line, cells)) in records(text, separator).take(MAX_TITLE_ROWS).enumerate() {
                let rating = score(&cells);
                if best.as_ref().is_none_or(|(highest, ..)| rating > *highest) {
                    best = Some((rating, separator, skipped, line, cells));
                }
            }
        }
        let (_, separator, skipped, header_line, names) =
            best.ok_or_else(|| InputError::new(path, "the file is empty"))?;
        let mut header: Vec<String> = names.iter().map(str::to_owned).collect();
        header.truncate(header.iter().rposition(|name| !name.is_empty()).map_or(0, |last| last + 1));
        // Files that were joined repeat their header.
        let rows: Vec<_> = records(text, separator).skip(skipped + 1).filter(|row| row.1 != names).collect();
        let decimal_mark = decimal_mark(&rows, separator);
        Ok(Self { path: path.to_owned(), header, header_line, rows, decimal_mark })
    }

    fn check_shape(&self) -> Result<(), InputError> {
        let mut seen = std::collections::HashSet::new();
        if let Some(name) = self.header.iter().find(|n| !key(n).is_empty() && !seen.insert(n.to_lowercase()))
        {
            let error = InputError::new(&self.path, "the header has this column twice");
            return Err(error.at_line(self.header_line).in_column(name));
        }
        let width = self.header.len();
        for row in self.rows() {
            let count = row.cells.len();
            let cause = || format!("the row has {count} cells and the header {width}");
            if count < width {
                return Err(row.error_in(Column(count), cause()));
            }
            if row.cells.iter().skip(width).any(|cell| !cell.is_empty()) {
                return Err(row.error(cause()));
            }
        }
        Ok(())
    }

    pub fn path(&self) -> &Path {
        &self.path
    }

    pub fn header_line(&self) -> u64 {
        self.header_line
    }

    pub fn column(&self, name: &str) -> Option<Column> {
        let wanted = key(name);
        self.header.iter().position(|name| key(name) == wanted).map(Column)
    }

    /// As [`Table::column`], where its absence is an error.
    pub fn require(&self, name: &str) -> Result<Column, InputError> {
        self.column(name).ok_or_else(|| {
            InputError::new(&self.path, format!("the header has no column {name}")).at_line(self.header_line)
        })
    }

    /// Every column, with its name as the file spells it.
    pub fn columns(&self) -> impl Iterator<Item = (Column, &str)> {
        self.header.iter().enumerate().map(|(index, name)| (Column(index), name.as_str()))
    }

    /// The rows below the header, blank ones left out.
    pub fn rows(&self) -> impl ExactSizeIterator<Item = Row<'_>> {
        self.rows.iter().map(|(line, cells)| Row { table: self, line: *line, cells })
    }
}

impl<'a> Row<'a> {
    /// Counted from 1, as an editor shows it.
    pub fn line(&self) -> u64 {
        self.line
    }

    /// The cell without the spaces around it.
    pub fn text(&self, column: Column) -> &'a str {
        self.cells.get(column.0).unwrap_or_default()
    }

    /// The cell is empty, or says `N/A` or the like.
    pub fn is_unknown(&self, column: Column) -> bool {
        UNKNOWN.iter().any(|word| self.text(column).eq_ignore_ascii_case(word))
    }

    /// A finite number.
    pub fn number(&self, column: Column) -> Result<f64, InputError> {
        let cell = self.text(column);
        let value = match self.table.decimal_mark {
            Some(mark) => mark.read(cell),
            None => match (DecimalMark::Point.read(cell), DecimalMark::Comma.read(cell)) {
                (Some(one), Some(other)) if one != other => {
                    let cause = format!("{cell:?} may be {one} or {other}: save it without grouped digits");
                    return Err(self.error_in(column, cause));
                }
                (one, other) => one.or(other),
            },
        };
        value.ok_or_else(|| self.unexpected(column, "a number"))
    }

    /// A finite number, zero or more.
    pub fn non_negative(&self, column: Column) -> Result<f64, InputError> {
        let value = self.number(column)?;
        (value >= 0.0).then_some(value).ok_or_else(|| self.error_in(column, format!("{value} is negative")))
    }

    /// A finite number above zero.
    pub fn positive(&self, column: Column) -> Result<f64, InputError> {
        let value = self.number(column)?;
        (value > 0.0).then_some(value).ok_or_else(|| self.unexpected(column, "above zero"))
    }

    /// A whole number, zero or more. `8.0` is one.
    pub fn whole(&self, column: Column) -> Result<u32, InputError> {
        let value = self.non_negative(column)?;
        let exact = value.fract() == 0.0 && value <= f64::from(u32::MAX);
        exact.then_some(value as u32).ok_or_else(|| self.unexpected(column, "a whole number below 2^32"))
    }

    /// A whole number, one or more.
    pub fn count(&self, column: Column) -> Result<u32, InputError> {
        self.positive(column).and_then(|_| self.whole(column))
    }

    /// 0 or 1, or a word for either.
    pub fn flag(&self, column: Column) -> Result<bool, InputError> {
        match self.text(column).to_lowercase().as_str() {
            "true" | "yes" | "y" => Ok(true),
            "false" | "no" | "n" => Ok(false),
            _ => match self.whole(column) {
                Ok(value @ (0 | 1)) => Ok(value == 1),
                _ => Err(self.unexpected(column, "0 or 1")),
            },
        }
    }

    /// Reads a cell that may be unknown, of a column that may be absent: `row.optional(cp, Row::count)`.
    pub fn optional<T>(
        &self,
        column: Option<Column>,
        read: impl Fn(&Self, Column) -> Result<T, InputError>,
    ) -> Result<Option<T>, InputError> {
        column.filter(|&column| !self.is_unknown(column)).map(|column| read(self, column)).transpose()
    }

    pub fn error(&self, cause: impl Display) -> InputError {
        InputError::new(&self.table.path, cause).at_line(self.line)
    }

    pub fn error_in(&self, column: Column, cause: impl Display) -> InputError {
        self.error(cause).in_column(&self.table.header[column.0])
    }

    fn unexpected(&self, column: Column, expected: &str) -> InputError {
        match self.text(column).chars().take(60).collect::<String>() {
            cell if cell.is_empty() => self.error_in(column, format!("empty, but must be {expected}")),
            cell => self.error_in(column, format!("{cell:?} is not {expected}")),
        }
    }
}

/// A column's name without what people vary in it.
fn key(name: &str) -> String {
    if name.is_ascii() {
        let kept = name.bytes().filter(u8::is_ascii_alphanumeric);
        return kept.map(|byte| char::from(byte.to_ascii_lowercase())).collect();
    }
    name.chars().filter(|c| c.is_alphanumeric()).flat_map(char::to_lowercase).collect()
}

/// The rows that hold anything, trimmed, each with its line.
fn records(text: &str, separator: u8) -> impl Iterator<Item = (u64, StringRecord)> {
    let reader = csv::ReaderBuilder::new()
        .delimiter(separator)
        .has_headers(false)
        .flexible(true)
        .from_reader(text.as_bytes());
    // Reading valid text from memory, with rows of any length, cannot fail.
    reader.into_records().flatten().filter_map(|mut cells| {
        // The reader places a record before the blank lines that it skipped.
        let start = cells.position()?;
        let blank = text.as_bytes()[start.byte() as usize..].iter().take_while(|&&b| b == b'\n').count();
        let line = start.line() + blank as u64;
        if cells.iter().any(|cell| cell.trim().len() != cell.len()) {
            cells.trim();
        }
        let is_comment = cells.get(0).is_some_and(|cell| cell.starts_with("# ")) && cells.len() == 1;
        (!cells.as_slice().is_empty() && !is_comment).then_some((line, cells))
    })
}

fn decimal_mark(rows: &[(u64, StringRecord)], separator: u8) -> Option<DecimalMark> {
    let cells = || rows.iter().flat_map(|(_, cells)| cells);
    let shown = |mark| cells().any(|cell| DecimalMark::shown_by(cell) == Some(mark));
    if shown(DecimalMark::Point) {
        Some(DecimalMark::Point)
    } else if shown(DecimalMark::Comma) && separator != b',' {
        Some(DecimalMark::Comma)
    } else {
        let no_commas = separator != b';' && !cells().any(|cell| cell.contains(','));
        (no_commas || separator == b',' && !shown(DecimalMark::Comma)).then_some(DecimalMark::Point)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn times(text: &str) -> Result<Vec<f64>, String> {
        let read = || {
            let table = Table::parse(Path::new("t.csv"), text, &["name", "step_ms"])?;
            let column = table.require("step_ms")?;
            table.rows().map(|row| row.non_negative(column)).collect::<Result<_, _>>()
        };
        read().map_err(|error| error.to_string())
    }

    #[test]
    fn saved_forms_read_like_the_clean_one() {
        for text in [
            "name,step_ms\na,1234.5\nb,0.25\n",
            "Runs of May\n\n Name ;Step MS;\n;;\na;1.234,5;\nb;0,25;\n",
            "sep=\t\nname\tstep-ms\na\t1 234.5\nname\tstep-ms\nb\t2.5E-1",
            "step_ms,name\n\"1,234.5\",a\n# checked\n.25,b\n",
        ] {
            assert_eq!(times(text), Ok(vec![1234.5, 0.25]), "{text}");
        }
    }

    #[test]
    fn errors_name_line_and_column() {
        for (text, message) in [
            ("name,step_ms\n\n\na,NaN\n", "t.csv, line 4, column step_ms: \"NaN\" is not a number"),
            ("name,step_ms\na,-1\n", "t.csv, line 2, column step_ms: -1 is negative"),
            ("name,step_ms\na\n", "t.csv, line 2, column step_ms: the row has 1 cells and the header 2"),
            ("name,step_ms\na,1,5\n", "t.csv, line 2: the row has 3 cells and the header 2"),
            ("title\nname,time\n", "t.csv, line 2: the header has no column step_ms"),
            ("name,step_ms,Name\n", "t.csv, line 1, column Name: the header has this column twice"),
            ("\n", "t.csv: the file is empty"),
        ] {
            assert_eq!(times(text), Err(message.to_owned()));
        }
    }

    #[test]
    fn an_ambiguous_number_is_not_guessed() {
        assert!(times("name;step_ms\na;1,234\n").unwrap_err().contains("may be 1234 or 1.234"));
        assert_eq!(times("name;step_ms\na;1,234\nb;0,5\n"), Ok(vec![1.234, 0.5]));
    }
}
