//! Delimited tables as people save them: any usual separator, title and blank rows, either decimal mark.

use std::fmt::Display;
use std::path::{Path, PathBuf};

use csv::StringRecord;

use super::column_names::{differ_in_unit, is_numbered_copy, key};
use super::error::InputError;
use super::number::{DecimalMark, Habits, Numbers, Reading};
use super::records::{Record, records};
use super::text::{MAX_TEXT_BYTES, read_text};

const SEPARATORS: [u8; 4] = *b",;\t|";
/// How far down the header may stand.
const MAX_TITLE_ROWS: usize = 30;
const MAX_SHOWN_CHARS: usize = 60;
const UNKNOWN: [&str; 7] = ["", "n/a", "#n/a", "na", "null", "none", "-"];
const OPEN_QUOTE: &str = "a quote (\") is not closed where its cell ends: close it, or delete it";

/// A header and the rows below it. Column names match whatever their case, spaces and punctuation.
#[derive(Debug)]
pub struct Table {
    path: PathBuf,
    separator: u8,
    header: Vec<String>,
    header_line: u64,
    rows: Vec<Record>,
    /// One for each column.
    number_styles: Vec<NumberStyle>,
}

/// What decides a cell such as `2.140`.
#[derive(Clone, Copy, Debug)]
struct NumberStyle {
    numbers: Numbers,
    /// `None` where the file does not show which it uses.
    decimal_mark: Option<DecimalMark>,
    /// No cell of the column shows that its digits are not grouped.
    may_group: bool,
}

/// A column of numbers, and how its cells so far are written.
pub(super) struct NumberColumn {
    column: Column,
    numbers: Numbers,
    habits: Habits,
}

impl NumberColumn {
    pub fn new((column, numbers): (Column, Numbers)) -> Self {
        Self { column, numbers, habits: Habits::default() }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Column(usize);

#[derive(Clone, Copy, Debug)]
pub struct Row<'a> {
    table: &'a Table,
    record: &'a Record,
}

impl Table {
    /// Reads the table whose header holds all of `required`.
    pub fn read(path: &Path, required: &[&str]) -> Result<Self, InputError> {
        Self::parse(path, &read_text(path, MAX_TEXT_BYTES)?, required)
    }

    /// As [`Table::read`], on text that came from `path`.
    pub fn parse(path: &Path, text: &str, required: &[&str]) -> Result<Self, InputError> {
        let table = Self::split(path, text, |cells| count_names(cells, required))?;
        let mut missing = Vec::new();
        for name in required {
            if table.column(name)?.is_none() {
                missing.push(*name);
            }
        }
        if !missing.is_empty() {
            return Err(table.header_error(format!("the header has no column {}", missing.join(", "))));
        }
        table.check_rows()?;
        Ok(table)
    }

    /// Reads a table whose header is the first row that `score` rates highest.
    pub fn parse_by(
        path: &Path,
        text: &str,
        score: impl Fn(&StringRecord) -> usize,
    ) -> Result<Self, InputError> {
        let table = Self::split(path, text, score)?;
        table.check_rows()?;
        Ok(table)
    }

    /// Says which columns hold numbers. They alone decide what a cell such as `2.140` means: a version
    /// such as `8.1` in another column proves nothing.
    pub fn with_numbers(self, columns: impl IntoIterator<Item = (Column, Numbers)>) -> Self {
        let mut columns: Vec<_> = columns.into_iter().map(NumberColumn::new).collect();
        self.learn_habits(&mut columns);
        self.with_habits(&columns)
    }

    pub(super) fn learn_habits(&self, columns: &mut [NumberColumn]) {
        for NumberColumn { column, numbers, habits } in columns {
            self.rows().for_each(|row| habits.learn(row.text(*column), *numbers));
        }
    }

    pub(super) fn with_habits(mut self, columns: &[NumberColumn]) -> Self {
        let mut of_all = Habits::default();
        let mut of_whole_numbers = Habits::default();
        for column in columns {
            of_all = of_all.and(column.habits);
            if column.numbers == Numbers::Whole {
                of_whole_numbers = of_whole_numbers.and(column.habits);
            }
        }
        // Semicolons are what spreadsheets write where the comma is the decimal mark.
        let is_plain = self.separator != b';' && !of_all.has_commas;
        for &NumberColumn { column, numbers, habits: own } in columns {
            let decimal_mark = if own.shows_a_mark() {
                own.decimal_mark()
            } else if numbers == Numbers::Whole {
                of_whole_numbers.decimal_mark()
            } else if of_all.shows_a_mark() {
                of_all.decimal_mark()
            } else {
                is_plain.then_some(DecimalMark::Point)
            };
            self.number_styles[column.0] =
                NumberStyle { numbers, decimal_mark, may_group: !own.has_ungrouped };
        }
        self
    }

    fn split(path: &Path, text: &str, score: impl Fn(&StringRecord) -> usize) -> Result<Self, InputError> {
        let (separator, header) = find_header(path, text, score)?;
        Self::below(path, separator, &header, records(text, separator))
    }

    /// The table of those records that stand below the header.
    pub(super) fn below(
        path: &Path,
        separator: u8,
        header: &Record,
        records: impl IntoIterator<Item = Record>,
    ) -> Result<Self, InputError> {
        let mut names: Vec<String> = header.cells.iter().map(str::to_owned).collect();
        while names.pop_if(|name| name.is_empty()).is_some() {}
        let mut rows = Vec::new();
        for record in records {
            let is_title = record.line < header.line;
            let takes_in_lines = record.cells.as_slice().contains('\n');
            if (record.has_open_quote && (!is_title || takes_in_lines))
                || (!is_title && record.holds_other_rows(separator, names.len()))
            {
                return Err(InputError::new(path, OPEN_QUOTE).at_line(record.line));
            }
            // Files that were joined repeat their header.
            if !is_title && record.cells != header.cells && !record.is_surely_comment(names.len()) {
                rows.push(record);
            }
        }
        let undecided = NumberStyle { numbers: Numbers::Any, decimal_mark: None, may_group: false };
        Ok(Self {
            path: path.to_owned(),
            separator,
            number_styles: vec![undecided; names.len()],
            header: names,
            header_line: header.line,
            rows,
        })
    }

    pub(super) fn check_rows(&self) -> Result<(), InputError> {
        let width = self.header.len();
        let marked = self.rows.iter().filter(|record| record.commented_text().is_some()).count();
        // Nobody comments out every row, so these are labels such as `#1` and `#2`.
        let marks_are_labels = marked == self.rows.len() && marked > 1;
        for row in self.rows() {
            let cells = &row.record.cells;
            let cause = || format!("the row has {} cells and the header {width}", cells.len());
            if cells.len() < width {
                return Err(row.error_in(Column(cells.len()), cause()));
            }
            if cells.iter().skip(width).any(|cell| !cell.is_empty()) {
                return Err(row.error(cause()));
            }
            if row.record.commented_text().is_some() && !marks_are_labels {
                return Err(row.error(format!(
                    "{:?} may start a comment or be a label: put a space after the mark to leave the row out, or \
                     delete the mark to keep it",
                    &cells[0]
                )));
            }
        }
        Ok(())
    }

    pub fn path(&self) -> &Path {
        &self.path
    }

    pub fn header_error(&self, cause: impl Display) -> InputError {
        InputError::new(&self.path, cause).at_line(self.header_line)
    }

    /// Fails where the header has the column twice with different cells, or only in another unit.
    pub fn column(&self, name: &str) -> Result<Option<Column>, InputError> {
        self.column_named_any(&[name])
    }

    /// As [`Table::column`], for a column that goes by several names.
    pub fn column_named_any(&self, names: &[&str]) -> Result<Option<Column>, InputError> {
        let wanted: Vec<String> = names.iter().map(|name| key(name)).collect();
        let columns_where = |is_like: fn(&str, &str) -> bool| {
            let is_wanted = |found: &str| wanted.iter().any(|name| is_like(found, name));
            self.columns().filter(|(_, name)| is_wanted(&key(name))).collect::<Vec<_>>()
        };
        let exact = columns_where(|found, name| found == name);
        let Some(&(first, first_name)) = exact.first() else {
            let Some(&(_, found)) = columns_where(differ_in_unit).first() else { return Ok(None) };
            let cause = format!("this column is in another unit: convert it, and name it {}", names[0]);
            return Err(self.header_error(cause).in_column(found));
        };
        for &(other, other_name) in exact[1..].iter().chain(&columns_where(is_numbered_copy)) {
            if let Some(row) = self.rows().find(|row| row.text(first) != row.text(other)) {
                let cause = format!(
                    "the header has this column twice, also as {first_name:?}, and the two differ on line {}: \
                     delete one",
                    row.line()
                );
                return Err(self.header_error(cause).in_column(other_name));
            }
        }
        Ok(Some(first))
    }

    /// As [`Table::column`], where its absence is an error.
    pub fn require(&self, name: &str) -> Result<Column, InputError> {
        self.require_any(&[name])
    }

    /// As [`Table::column_named_any`], where its absence is an error.
    pub fn require_any(&self, names: &[&str]) -> Result<Column, InputError> {
        let missing = || self.header_error(format!("the header has no column {}", names[0]));
        self.column_named_any(names)?.ok_or_else(missing)
    }

    /// As the file spells it.
    pub fn name_of(&self, column: Column) -> &str {
        &self.header[column.0]
    }

    /// Every column, with its name as the file spells it.
    pub fn columns(&self) -> impl Iterator<Item = (Column, &str)> {
        self.header.iter().enumerate().map(|(index, name)| (Column(index), name.as_str()))
    }

    /// The rows below the header, without blank ones and comments.
    pub fn rows(&self) -> impl ExactSizeIterator<Item = Row<'_>> {
        self.rows.iter().map(|record| Row { table: self, record })
    }
}

pub(super) fn count_names(cells: &StringRecord, names: &[&str]) -> usize {
    let keys: Vec<_> = cells.iter().map(key).collect();
    names.iter().filter(|name| keys.contains(&key(name))).count()
}

/// The separator and the row that `score` rates highest. Of equals, the first that is not commented out wins.
pub(super) fn find_header(
    path: &Path,
    text: &str,
    score: impl Fn(&StringRecord) -> usize,
) -> Result<(u8, Record), InputError> {
    let mut best = None;
    let mut best_rating = None;
    // Building a reader takes longer than reading a small table, so separators that do not occur are not tried.
    let is_possible = |separator: &u8| *separator == SEPARATORS[0] || text.as_bytes().contains(separator);
    for separator in SEPARATORS.into_iter().filter(is_possible) {
        for record in records(text, separator).take(MAX_TITLE_ROWS) {
            let rating = Some((score(&record.cells), record.commented_text().is_none()));
            if rating > best_rating {
                best_rating = rating;
                best = Some((separator, record));
            }
        }
    }
    best.ok_or_else(|| InputError::new(path, "the file is empty"))
}

impl<'a> Row<'a> {
    /// Counted from 1, as an editor shows it.
    pub fn line(&self) -> u64 {
        self.record.line
    }

    /// The cell without the spaces around it.
    pub fn text(&self, column: Column) -> &'a str {
        self.record.cells.get(column.0).unwrap_or_default()
    }

    /// The cell is empty, or says `N/A` or the like.
    pub fn is_unknown(&self, column: Column) -> bool {
        UNKNOWN.iter().any(|word| self.text(column).eq_ignore_ascii_case(word))
    }

    /// A finite number.
    pub fn number(&self, column: Column) -> Result<f64, InputError> {
        let cell = self.text(column);
        let style = self.table.number_styles[column.0];
        match Reading::of(cell, style.numbers) {
            Reading::NoNumber => Err(self.unexpected(column, "a number")),
            Reading::One(value, _) => Ok(value),
            Reading::Either { mark, fraction, .. } if style.decimal_mark == Some(mark) => Ok(fraction),
            Reading::Either { grouped, .. } if style.decimal_mark.is_some() && style.may_group => Ok(grouped),
            Reading::Either { fraction, grouped, .. } => Err(self.error_in(
                column,
                format!("{cell:?} may be {grouped} or {fraction}: save it without grouped digits, or with four decimals"),
            )),
        }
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
        InputError::new(&self.table.path, cause).at_line(self.line())
    }

    pub fn error_in(&self, column: Column, cause: impl Display) -> InputError {
        self.error(cause).in_column(self.table.name_of(column))
    }

    fn unexpected(&self, column: Column, expected: &str) -> InputError {
        let cell: String = self.text(column).chars().take(MAX_SHOWN_CHARS).collect();
        if cell.is_empty() {
            return self.error_in(column, format!("empty, but must be {expected}"));
        }
        self.error_in(column, format!("{cell:?} is not {expected}"))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn times(text: &str) -> Result<Vec<f64>, String> {
        let read = || {
            let table = Table::parse(Path::new("t.csv"), text, &["name", "step_ms"])?;
            let time = table.require("step_ms")?;
            let size = table.column("size")?.map(|size| (size, Numbers::Whole));
            let table = table.with_numbers(size.into_iter().chain([(time, Numbers::Any)]));
            let time_of = |row: Row| {
                row.optional(size.map(|(column, _)| column), Row::count)?;
                row.non_negative(time)
            };
            table.rows().map(time_of).collect::<Result<_, _>>()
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
            "name,step_ms\na,\"1234,5\"\nb,\"0,25\"\n",
            "name,step_ms,x\na,1234.5,\n# c,7,\n#checked,,\n// d,8,\n#see above\n#\"e\",9,\nb,0.25,\n",
            "name,step_ms\na,１２３４．５\nb,0.25\n",
            "# step_ms,name\nname,step_ms\na,1234.5\nb,0.25\n",
            "# name,step_ms\n#1,1234.5\n#2,0.25\n",
            "name,step_ms\n#N/A,1234.5\nb,0.25\n",
            "name,step_ms,note,note,Step MS\na,1234.5,\"two\nlines, one cell\",x,1234.5\nb,0.25,5\" wide,\"a\" b,0.25\n",
        ] {
            assert_eq!(times(text), Ok(vec![1234.5, 0.25]), "{text}");
        }
    }

    #[test]
    fn errors_name_line_and_cause() {
        for (text, message) in [
            ("name,step_ms\n\n\na,NaN\n", "t.csv, line 4, column step_ms: \"NaN\" is not a number"),
            ("name,step_ms\na,-1\n", "t.csv, line 2, column step_ms: -1 is negative"),
            ("name,step_ms\na,2.1 s\n", "t.csv, line 2, column step_ms: \"2.1 s\" is not a number"),
            ("name,step_ms\na\n", "t.csv, line 2, column step_ms: the row has 1 cells and the header 2"),
            ("name,step_ms\na,1,5\n", "t.csv, line 2: the row has 3 cells and the header 2"),
            ("title\nname,time\n", "t.csv, line 2: the header has no column step_ms"),
            ("name,Step (s)\na,1\n", "t.csv, line 1, column Step (s): this column is in another unit"),
            (
                "Step MS,name,step_ms\n1,a,2\n",
                "t.csv, line 1, column step_ms: the header has this column twice",
            ),
            (
                "name,step_ms,step_ms.1\na,1,2\n",
                "t.csv, line 1, column step_ms.1: the header has this column twice",
            ),
            ("name,step_ms\na,1\n#b,2\n", "t.csv, line 3: \"#b\" may start a comment or be a label"),
            ("name,step_ms,x\na,1,ok\nb,2,\"again\nc,3,ok\n", "t.csv, line 3: a quote"),
            ("name,step_ms,x\na,1,\"again\nb,2,\"ok\"\n", "t.csv, line 2: a quote"),
            ("name,step_ms,x\na,1,\"again\nb,2,5\"\n", "t.csv, line 2: a quote"),
            ("name,step_ms\n\"a,1\nb,2\n", "t.csv, line 2: a quote"),
            ("\"Runs\nname,step_ms\na,1\n", "t.csv, line 1: a quote"),
            ("\n", "t.csv: the file is empty"),
        ] {
            let error = times(text).unwrap_err();
            assert!(error.starts_with(message), "{text}: {error}");
        }
    }

    #[test]
    fn a_number_with_two_readings_follows_the_other_numbers() {
        for (text, first) in [
            ("name;step_ms\na;1,234\nb;0,5\n", 1.234),
            ("name;step_ms\na;1.234\nb;0,5\n", 1234.0),
            ("name;step_ms;size\na;2.140;2.048\n", 2140.0),
            ("name,step_ms,size\na,\"2,140\",\"2,048\"\n", 2140.0),
            ("name,step_ms\na,\"48,680\"\nb,\"1892,920\"\n", 48.68),
            ("name,step_ms,note\na,2.140,\"0,5\"\n", 2.14),
        ] {
            assert_eq!(times(text).unwrap()[0], first, "{text}");
        }
    }

    #[test]
    fn a_number_with_two_readings_is_not_guessed() {
        for text in [
            "name;step_ms\na;1,234\n",
            "name;step_ms;cann\na;1.234;8.1\n",
            "name,step_ms\na,\"1,234\"\n",
            "name,step_ms\na,\"1,234\"\nb,1892.920\n",
            "name;step_ms\na;1,234\nb;0,5\nc;0.5\n",
            "name,step_ms,size\na,0.5,32.000\n",
        ] {
            let error = times(text).unwrap_err();
            assert!(error.contains("line 2") && error.contains(" may be "), "{text}: {error}");
        }
    }
}
