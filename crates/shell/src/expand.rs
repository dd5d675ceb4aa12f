//! From a word as written to the words that a program receives: quotes, substitutions and splitting.

use anyhow::Result;
use brush_parser::ParserOptions;
use brush_parser::word::{self, WordPiece, WordPieceWithSource};

use crate::braces::{Braces, expand_braces};
use crate::escapes::{Escapes, unescaped};
use crate::parser_gaps::masked;
use crate::shell::Shell;
use crate::status::SUCCESS;
use crate::text::{self, Cell, Text, computed, placeholder, string};
use crate::words::{Part, Written, backquoted, flatten, inner};

impl Shell<'_> {
    pub(crate) fn expand_scalar(&mut self, word: &[Cell]) -> Result<Text> {
        Ok(flatten(self.expand(word, false)?))
    }

    pub(crate) fn expand_fields(&mut self, word: &[Cell]) -> Result<Vec<Text>> {
        let words = match expand_braces(&string(word)) {
            Braces::Absent => vec![word.to_vec()],
            Braces::Words(words) => {
                self.expanded += words.iter().map(String::len).sum::<usize>();
                words.iter().filter(|word| !word.is_empty()).map(computed).collect()
            }
            Braces::Unknown => {
                vec![placeholder(self.unknown(format!("the brace expansion {}", string(word))))]
            }
        };
        let mut fields = Vec::new();
        for word in words {
            let parts = self.expand(&word, false)?;
            fields.extend(split_into_fields(parts, &self.separators()));
        }
        Ok(fields)
    }

    pub(crate) fn expand_here_document(&mut self, body: &[Cell]) -> Result<Text> {
        let text = string(body);
        let pieces = word::parse_heredoc(&masked(&text), &ParserOptions::default())
            .map_err(|cause| self.error(cause))?;
        Ok(flatten(self.pieces(&Written::new(body, &text), &pieces, true)?))
    }

    pub(crate) fn expand(&mut self, word: &[Cell], quoted: bool) -> Result<Vec<Part>> {
        let text = string(word);
        if !text.contains(['$', '`', '"', '\'', '\\', '~']) {
            return Ok(vec![if quoted { Part::Quoted(word.to_vec()) } else { Part::Bare(word.to_vec()) }]);
        }
        let parse = if quoted && !text.contains('"') { word::parse_heredoc } else { word::parse };
        let pieces = parse(&masked(&text), &ParserOptions::default()).map_err(|cause| self.error(cause))?;
        self.pieces(&Written::new(word, &text), &pieces, quoted)
    }

    fn pieces(&mut self, word: &Written, pieces: &[WordPieceWithSource], quoted: bool) -> Result<Vec<Part>> {
        let mut parts = Vec::new();
        for piece in pieces {
            let cells = word.of(piece);
            match &piece.piece {
                WordPiece::Text(_) if quoted => parts.push(Part::Quoted(without_line_breaks(cells))),
                WordPiece::Text(_) => parts.push(Part::Bare(cells.to_vec())),
                WordPiece::SingleQuotedText(_) => parts.push(Part::Quoted(inner(cells, 1, 1).to_vec())),
                WordPiece::EscapeSequence(escape) if escape == "\\\n" => {}
                WordPiece::EscapeSequence(_) => parts.push(Part::Quoted(inner(cells, 1, 0).to_vec())),
                WordPiece::AnsiCQuotedText(text) => {
                    let plain = unescaped(inner(cells, 2, 1), Escapes::C);
                    parts.push(Part::Quoted(
                        plain.unwrap_or_else(|| {
                            placeholder(self.unknown(format!("the escapes in $'{text}'")))
                        }),
                    ));
                }
                WordPiece::DoubleQuotedSequence(inside) | WordPiece::GettextDoubleQuotedSequence(inside) => {
                    parts.extend(inside.is_empty().then(|| Part::Quoted(Text::new())));
                    parts.extend(self.pieces(word, inside, true)?);
                }
                substitution => parts.extend(self.substitute(substitution, cells, quoted)?),
            }
        }
        Ok(parts)
    }

    fn substitute(&mut self, piece: &WordPiece, cells: &[Cell], quoted: bool) -> Result<Vec<Part>> {
        let span = text::extent(cells);
        let outer_place = self.place;
        let outer_reads = std::mem::take(&mut self.reads);
        self.place = span.unwrap_or(self.place);
        self.substitution_depth += 1;
        let mut parts = self.nested(|shell| {
            let text = match piece {
                WordPiece::ParameterExpansion(expression) => {
                    return shell.parameter(expression, cells, quoted);
                }
                WordPiece::CommandSubstitution(_) => shell.output_of(inner(cells, 2, 1).to_vec())?,
                WordPiece::BackquotedCommandSubstitution(_) => shell.output_of(backquoted(cells))?,
                WordPiece::ArithmeticExpression(expression) => {
                    shell.arithmetic_text(&computed(&expression.value))?
                }
                _ => shell.home_folder(cells),
            };
            Ok(vec![Part::expanded(text, quoted)])
        })?;
        self.substitution_depth -= 1;
        self.reads.extend(outer_reads);
        for part in &mut parts {
            if let Part::Bare(text) | Part::Quoted(text) | Part::Loose(text) = part {
                self.expanded += text.len();
                if let Some(span) = span {
                    text::pass_through(text, span);
                }
            }
        }
        self.check_expanded()?;
        self.place = outer_place;
        Ok(parts)
    }

    /// What `~` stands for. It is known only for a script that is about to run here.
    fn home_folder(&mut self, tilde: &[Cell]) -> Text {
        match self.inputs.get("HOME") {
            Some(home) if self.is_recording() && tilde.len() == 1 => computed(home),
            _ => placeholder(self.unknown("the home folder")),
        }
    }

    fn output_of(&mut self, code: Text) -> Result<Text> {
        if string(&code).trim_start().starts_with('<') {
            if self.is_recording() {
                self.isolated(|shell| shell.run_code(code))?;
            }
            return Ok(placeholder(self.unknown("the content of a file")));
        }
        let (mut output, status) = if code.is_empty() {
            (Text::new(), SUCCESS)
        } else {
            self.captured(|shell| shell.run_code(code))?
        };
        self.state.last_status = Some(status);
        while output.pop_if(|cell| cell.ch == '\n').is_some() {}
        Ok(output)
    }
}

/// Blanks of `IFS` only separate fields. Any other of its characters ends one, so two in a row make an empty field.
fn split_into_fields(parts: Vec<Part>, separators: &str) -> Vec<Text> {
    let mut fields = Vec::new();
    let mut field: Option<Text> = None;
    let mut blank_ended_field = false;
    for part in parts {
        match part {
            Part::Bare(text) | Part::Quoted(text) => field.get_or_insert_default().extend(text),
            Part::Gap => fields.extend(field.take()),
            Part::Loose(text) => {
                for cell in text {
                    if !separators.contains(cell.ch) {
                        field.get_or_insert_default().push(cell);
                    } else if cell.ch.is_ascii_whitespace() {
                        blank_ended_field |= field.is_some();
                        fields.extend(field.take());
                    } else {
                        if field.is_some() || !blank_ended_field {
                            fields.push(field.take().unwrap_or_default());
                        }
                        blank_ended_field = false;
                    }
                }
            }
        }
    }
    fields.extend(field);
    fields
}

/// Here-documents reach us with their `\` line breaks still in.
fn without_line_breaks(cells: &[Cell]) -> Text {
    let mut text = Text::new();
    for cell in cells {
        if cell.ch != '\n' || text.pop_if(|last| last.ch == '\\').is_none() {
            text.push(cell.clone());
        }
    }
    text
}
