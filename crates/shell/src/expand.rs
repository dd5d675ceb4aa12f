//! From a word as written to the words that a program receives: quotes, substitutions and splitting.

use anyhow::Result;
use brush_parser::ParserOptions;
use brush_parser::word::{self, BraceExpressionOrText, WordPiece, WordPieceWithSource};

use super::text::{self, Cell, Text, computed, string};
use super::{MAX_EXPANDED, SUCCESS, Shell, arithmetic, placeholder, programs};

/// A word on its way through expansion.
#[derive(Clone)]
pub enum Part {
    /// Written without quotes: active in a pattern, but never split.
    Bare(Text),
    Quoted(Text),
    /// The result of an expansion without quotes.
    Loose(Text),
    /// The gap between two elements of an array.
    Gap,
}

impl Part {
    pub fn expanded(text: Text, quoted: bool) -> Self {
        if quoted { Self::Quoted(text) } else { Self::Loose(text) }
    }
}

pub fn flatten(parts: Vec<Part>) -> Text {
    let text = |part| match part {
        Part::Bare(text) | Part::Quoted(text) | Part::Loose(text) => text,
        Part::Gap => computed(' '),
    };
    parts.into_iter().flat_map(text).collect()
}

/// A word's cells, addressed by the byte offsets that the parser reports.
pub struct Written<'w> {
    cells: &'w [Cell],
    offsets: Vec<usize>,
}

impl<'w> Written<'w> {
    pub fn new(cells: &'w [Cell], text: &str) -> Self {
        Self { cells, offsets: text.char_indices().map(|(offset, _)| offset).collect() }
    }

    pub fn of(&self, piece: &WordPieceWithSource) -> &'w [Cell] {
        let index = |offset| self.offsets.partition_point(|start| *start < offset);
        &self.cells[index(piece.start_index)..index(piece.end_index)]
    }
}

impl Shell<'_> {
    pub(crate) fn expand_scalar(&mut self, word: &[Cell]) -> Result<Text> {
        Ok(flatten(self.expand(word, false)?))
    }

    pub(crate) fn expand_fields(&mut self, word: &[Cell]) -> Result<Vec<Text>> {
        if let Some(fields) = self.braces(&string(word)) {
            return Ok(fields);
        }
        let parts = self.expand(word, false)?;
        let separators = self.state.variables.get("IFS").and_then(|variable| variable.get("0"));
        let separators = separators.map_or_else(|| " \t\n".to_owned(), |text| string(text));
        let (mut fields, mut field) = (Vec::new(), None::<Text>);
        for part in parts {
            match part {
                Part::Bare(text) | Part::Quoted(text) => field.get_or_insert_default().extend(text),
                Part::Gap => fields.extend(field.take()),
                Part::Loose(text) => {
                    for cell in text {
                        match separators.contains(cell.ch) {
                            true => fields.extend(field.take()),
                            false => field.get_or_insert_default().push(cell),
                        }
                    }
                }
            }
        }
        fields.extend(field);
        Ok(fields)
    }

    /// `{1..4}` is counted out; any other brace expansion is unknown.
    fn braces(&mut self, word: &str) -> Option<Vec<Text>> {
        if !word.contains('{') || !(word.contains(',') || word.contains("..")) {
            return None;
        }
        let pieces = word::parse_brace_expansions(word, &ParserOptions::default()).ok()??;
        pieces.iter().find(|piece| matches!(piece, BraceExpressionOrText::Expr(_)))?;
        let counted = || {
            let (first, last) = word.strip_prefix('{')?.strip_suffix('}')?.split_once("..")?;
            programs::sequence(arithmetic::decimal(first)?, arithmetic::decimal(last)?)
                .filter(|all| !all.is_empty())
        };
        counted().or_else(|| Some(vec![placeholder(self.unknown(format!("the brace expansion {word}")))]))
    }

    pub(crate) fn expand_here_document(&mut self, body: &[Cell]) -> Result<Text> {
        let text = string(body);
        let pieces =
            word::parse_heredoc(&text, &ParserOptions::default()).map_err(|cause| self.error(cause))?;
        Ok(flatten(self.pieces(&Written::new(body, &text), &pieces, true)?))
    }

    pub(crate) fn expand(&mut self, word: &[Cell], quoted: bool) -> Result<Vec<Part>> {
        let text = string(word);
        if !text.contains(['$', '`', '"', '\'', '\\', '~']) {
            return Ok(vec![if quoted { Part::Quoted(word.to_vec()) } else { Part::Bare(word.to_vec()) }]);
        }
        let parse = if quoted && !text.contains('"') { word::parse_heredoc } else { word::parse };
        let pieces = parse(&text, &ParserOptions::default()).map_err(|cause| self.error(cause))?;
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
                    let plain = text.replace("\\n", "\n").replace("\\t", "\t");
                    parts.push(Part::Quoted(match plain.contains('\\') {
                        true => placeholder(self.unknown(format!("the escapes in $'{text}'"))),
                        false => computed(plain),
                    }));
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
        let (span, outer_place) = (text::extent(cells), self.place);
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
                span.inspect(|span| text::pass_through(text, *span));
            }
        }
        if self.expanded > MAX_EXPANDED {
            return Err(self.error(format_args!("the script expands to more than {MAX_EXPANDED} characters")));
        }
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
        let outer = self.state.output.replace(Text::new());
        let status = if code.is_empty() { SUCCESS } else { self.isolated(|shell| shell.run_code(code))? };
        self.state.last_status = Some(status);
        let mut output = std::mem::replace(&mut self.state.output, outer).unwrap_or_default();
        while output.pop_if(|cell| cell.ch == '\n').is_some() {}
        Ok(output)
    }
}

/// The code between backquotes, where a backslash escapes only itself, `$` and a backquote.
pub fn backquoted(cells: &[Cell]) -> Text {
    let mut code = Text::new();
    let mut rest = inner(cells, 1, 1).iter().peekable();
    while let Some(cell) = rest.next() {
        let escaped = rest.next_if(|next| cell.ch == '\\' && matches!(next.ch, '\\' | '$' | '`'));
        code.push(escaped.unwrap_or(cell).clone());
    }
    code
}

pub fn inner(cells: &[Cell], before: usize, after: usize) -> &[Cell] {
    cells.get(before..cells.len().saturating_sub(after)).unwrap_or_default()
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
