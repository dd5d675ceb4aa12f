//! A table that is read a few hundred rows at a time, so that its length costs no memory.

use std::io::{self, BufRead};
use std::path::Path;

use super::error::InputError;
use super::number::Numbers;
use super::records::{Record, records};
use super::table::{Column, NumberColumn, Table, count_names, find_header};
use super::text::TextPieces;

const PIECE_BYTES: usize = 128 << 10;

pub struct LongTable<'a, Open> {
    pub path: &'a Path,
    /// Gives the file's bytes from their start. It is called twice.
    pub open: Open,
    /// The header is the row that holds the most of these.
    pub names: &'a [&'a str],
}

impl<R: BufRead, Open: Fn() -> io::Result<R>> LongTable<'_, Open> {
    /// Visits the rows in order, as tables with one header. Numbers are read as in [`Table::with_numbers`] on the
    /// whole file, which a first pass looks at.
    pub fn visit(
        &self,
        number_columns: impl Fn(&Table) -> Result<Vec<(Column, Numbers)>, InputError>,
        mut visit: impl FnMut(&Table) -> Result<(), InputError>,
    ) -> Result<(), InputError> {
        let mut columns = Vec::new();
        self.visit_pieces(|piece| {
            if columns.is_empty() {
                columns.extend(number_columns(&piece)?.into_iter().map(NumberColumn::new));
            }
            piece.learn_habits(&mut columns);
            Ok(())
        })?;
        self.visit_pieces(|piece| visit(&piece.with_habits(&columns)))
    }

    fn visit_pieces(&self, mut visit: impl FnMut(Table) -> Result<(), InputError>) -> Result<(), InputError> {
        let refuse = |cause: String| InputError::new(self.path, cause);
        let bytes = (self.open)().map_err(|error| refuse(format!("cannot read: {error}")))?;
        let mut pieces = TextPieces::new(bytes);
        let mut text = String::new();
        let mut is_last = pieces.append_to(&mut text, PIECE_BYTES).map_err(refuse)?;
        let (separator, header) = find_header(self.path, &text, |cells| count_names(cells, self.names))?;
        let mut lines_before = 0;
        loop {
            let in_file = |record: Record| Record { line: record.line + lines_before, ..record };
            let mut rows: Vec<_> = records(&text, separator).map(in_file).collect();
            // The last row may go on in the next piece, so it is read again with that.
            let done = rows.pop_if(|_| !is_last).map_or(text.len(), |unfinished| unfinished.offset);
            let piece = Table::below(self.path, separator, &header, rows)?;
            piece.check_rows()?;
            visit(piece)?;
            if is_last {
                return Ok(());
            }
            lines_before += text[..done].matches('\n').count() as u64;
            text.drain(..done);
            // Doubling keeps the time linear where a stray quote makes one row of the rest.
            let length = PIECE_BYTES.max(text.len());
            is_last = pieces.append_to(&mut text, length).map_err(refuse)?;
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const ROWS: usize = 20_000;

    /// Each row's line, name and time.
    fn read(bytes: &[u8]) -> Result<Vec<(u64, String, f64)>, String> {
        let table = LongTable { path: Path::new("t.csv"), open: || Ok(bytes), names: &["name", "time"] };
        let mut rows = Vec::new();
        let times = |piece: &Table| Ok(vec![(piece.require("time")?, Numbers::Any)]);
        let collect = |piece: &Table| {
            let (name, time) = (piece.require("name")?, piece.require("time")?);
            for row in piece.rows() {
                rows.push((row.line(), row.text(name).to_owned(), row.number(time)?));
            }
            Ok(())
        };
        table.visit(times, collect).map_err(|error| error.to_string())?;
        Ok(rows)
    }

    /// Only its last row shows its encoding and its decimal mark.
    fn long_text(last_time: &str) -> String {
        format!("Runs\nname;time\n{}第一次测量的模型;{last_time}\n", "\"two\nlines\";1,250\n\n".repeat(ROWS))
    }

    #[test]
    fn rows_do_not_depend_on_where_pieces_end() {
        let clean = long_text("0,5");
        let mut expected: Vec<_> =
            (0..ROWS as u64).map(|row| (3 + 3 * row, "two\nlines".into(), 1.25)).collect();
        expected.push((3 + 3 * ROWS as u64, "第一次测量的模型".into(), 0.5));
        let saved = clean.replace('\n', "\r\n");
        let utf16: Vec<u8> = format!("\u{feff}{saved}").encode_utf16().flat_map(u16::to_le_bytes).collect();
        let returns_alone = clean.replace('\n', "\r");
        for bytes in [clean.as_bytes(), &encoding_rs::GBK.encode(&saved).0, &utf16, returns_alone.as_bytes()]
        {
            assert!(read(bytes).unwrap() == expected);
        }
    }

    #[test]
    fn a_late_error_names_its_line_in_the_file() {
        let error = read(long_text("\"0,5").as_bytes()).unwrap_err();
        assert!(error.starts_with(&format!("t.csv, line {}: a quote", 3 + 3 * ROWS)), "{error}");
    }
}
