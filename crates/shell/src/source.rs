//! Parsed shell code, and the way back from the parser's words to the characters they came from.

use brush_parser::{ParseError, ParserOptions, SourceSpan, Token, ast};

use crate::parser_gaps::{masked, understandable};
use crate::text::{Cell, Span, Text, string};

/// The parser recurses and backtracks at each bracket.
const MAX_BRACKET_DEPTH: usize = 32;

pub struct Source {
    text: Text,
    /// What the parser was given for each cell.
    parsed_chars: Vec<char>,
    /// By position.
    tokens: Vec<Token>,
    pub program: ast::Program,
}

pub struct SyntaxError {
    pub place: Option<Span>,
    pub cause: String,
}

impl Source {
    pub fn parse(text: Text) -> Result<Self, SyntaxError> {
        let error = |at: usize, cause: String| SyntaxError {
            place: text.iter().take(at.saturating_add(1)).rev().find_map(Cell::origin),
            cause,
        };
        if let Some(at) = too_deep(&text) {
            return Err(error(at, format!("brackets nest more than {MAX_BRACKET_DEPTH} deep")));
        }
        let code = masked(&string(&text)) + "\n";
        let options = ParserOptions::default();
        let tokens =
            brush_parser::uncached_tokenize_str(&code, &options.tokenizer_options()).map_err(|cause| {
                error(opening(&cause).unwrap_or(usize::MAX), format!("syntax error: {cause}"))
            })?;
        let tokens = understandable(&tokens);
        match brush_parser::parse_tokens(&tokens, &options) {
            Ok(program) => {
                let mut tokens = tokens;
                tokens.sort_by_key(start);
                Ok(Self { text, parsed_chars: code.chars().collect(), tokens, program })
            }
            Err(ParseError::ParsingNear(position)) => Err(error(
                position.index,
                format!("syntax error in `{}`", line_around(&text, position.index)),
            )),
            Err(cause) => Err(error(usize::MAX, cause.to_string())),
        }
    }

    pub fn word(&self, word: &ast::Word) -> Text {
        self.locate(&word.value, word.loc.as_ref())
    }

    /// The words between the brackets of `name=(...)`, which the syntax tree gives no place.
    pub fn array_elements(&self, assignment: &SourceSpan) -> Vec<Text> {
        let tokens = self.tokens_after(assignment).take_while(|token| start(token) < assignment.end.index);
        let words = tokens.filter(|token| matches!(token, Token::Word(..)));
        words.map(|token| self.locate(token.to_str(), Some(token.location()))).collect()
    }

    fn tokens_after(&self, span: &SourceSpan) -> impl Iterator<Item = &Token> {
        let first = self.tokens.partition_point(|token| start(token) <= span.start.index);
        self.tokens[first..].iter()
    }

    /// The last character of the pipeline in which a command stands, unless it goes to the background.
    pub fn pipeline_end(&self, name: &ast::Word) -> Option<&Cell> {
        let mut end = name.loc.as_ref()?.end.index;
        let mut brackets = 0;
        for token in self.tokens_after(name.loc.as_ref()?) {
            match (matches!(token, Token::Operator(..)), token.to_str()) {
                (true, "(") => brackets += 1,
                (true, ")") if brackets > 0 => brackets -= 1,
                (true, "&") if brackets == 0 => return None,
                (true, "\n" | ";" | ";;" | "&&" | "||" | ")") if brackets == 0 => break,
                _ => {}
            }
            end = token.location().end.index;
        }
        self.text.get(end.checked_sub(1)?)
    }

    /// Finds each character of `value` in the code. The parser has dropped `\` line breaks from it,
    /// and its span may start in the indentation.
    pub fn locate(&self, value: &str, span: Option<&SourceSpan>) -> Text {
        let mut at = span.map_or(self.text.len(), |span| span.start.index);
        let mut find = |(index, ch): (usize, char)| {
            while let Some(cell) = self.text.get(at) {
                let breaks_line = self.parsed_chars[at..].starts_with(&['\\', '\n']);
                if breaks_line && !value[index..].starts_with("\\\n") {
                    at += 2;
                    continue;
                }
                at += 1;
                if self.parsed_chars[at - 1] == ch {
                    return cell.clone();
                }
            }
            Cell::computed(ch)
        };
        value.char_indices().map(&mut find).collect()
    }

    pub fn place(&self, span: &SourceSpan) -> Option<Span> {
        self.text.get(span.start.index..)?.iter().find_map(Cell::origin)
    }
}

fn line_around(text: &[Cell], at: usize) -> String {
    const MAX_SHOWN_CHARS: usize = 80;
    let start = text.iter().take(at).rposition(|cell| cell.ch == '\n').map_or(0, |end| end + 1);
    let line = text[start..].iter().take_while(|cell| cell.ch != '\n').take(MAX_SHOWN_CHARS);
    let shown: String = line.map(|cell| cell.unknown().map_or(cell.ch, |_| '…')).collect();
    shown.trim().to_owned()
}

fn start(token: &Token) -> usize {
    token.location().start.index
}

fn opening(error: &brush_parser::TokenizerError) -> Option<usize> {
    use brush_parser::TokenizerError::*;
    match error {
        UnterminatedSingleQuote(at) | UnterminatedDoubleQuote(at) | UnterminatedBackquote(at) => {
            Some(at.index)
        }
        _ => None,
    }
}

/// Counts line by line, since brackets in comments and strings need not close.
fn too_deep(text: &[Cell]) -> Option<usize> {
    let mut depth = 0usize;
    text.iter().position(|cell| {
        depth = match cell.ch {
            '(' | '{' => depth + 1,
            ')' | '}' => depth.saturating_sub(1),
            '\n' => 0,
            _ => depth,
        };
        depth > MAX_BRACKET_DEPTH
    })
}
