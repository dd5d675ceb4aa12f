//! Forms that bash accepts and brush-parser does not, put so that they mean the same to the reader.

use std::ops::Range;

use brush_parser::Token;

/// What would end a `$(...)` too early, or keep it open.
const BRACKETS_AND_QUOTES: [char; 5] = ['(', ')', '\'', '"', '`'];

/// The code with `_` for each bracket and quote of a `case` or a here-document inside `$(...)`. The parser
/// finds the end of a substitution by counting those. Every character keeps its place.
pub fn masked(code: &str) -> String {
    let mut result = code.to_owned();
    let mut done = 0;
    for (at, opening) in code.match_indices("$(") {
        let start = at + opening.len();
        let inside = &code[start..];
        if start >= done
            && let Some(range) = case_command(inside).or_else(|| here_document_body(inside))
        {
            done = start + range.end;
            result.replace_range(start + range.start..done, &inside[range].replace(BRACKETS_AND_QUOTES, "_"));
        }
    }
    result
}

fn case_command(code: &str) -> Option<Range<usize>> {
    code.trim_start().starts_with("case ").then(|| Some(0..code.find("esac")?))?
}

fn here_document_body(code: &str) -> Option<Range<usize>> {
    let first_line = code.trim_start().split([')', '\n']).next()?;
    let (_, after) = first_line.split_once("<<").filter(|_| !code.starts_with('('))?;
    let tag = after.trim_start_matches(['-', ' ', '\'', '"', '\\']).split([' ', '\'', '"', '|']).next()?;
    if tag.is_empty() || tag.starts_with('<') {
        return None;
    }
    let operator = code.find("<<")?;
    let start = operator + code[operator..].find('\n')?;
    let mut end = start;
    for line in code[start..].split_inclusive('\n') {
        if line.trim() == tag {
            return Some(start..end);
        }
        end += line.len();
    }
    None
}

pub fn understandable(tokens: &[Token]) -> Vec<Token> {
    let text_at = |index: usize| tokens.get(index).map_or("", Token::to_str);
    let mut kept = Vec::new();
    for (index, token) in tokens.iter().enumerate() {
        let operator = |text: &str| Token::Operator(text.into(), token.location().clone());
        let word = |text: &str| Token::Word(text.into(), token.location().clone());
        let touches_next = tokens
            .get(index + 1)
            .is_some_and(|next| next.location().start.index == token.location().end.index);
        let before = index.checked_sub(1).map_or("\n", text_at);
        match (token.to_str(), text_at(index + 1), text_at(index + 2)) {
            // Both streams go to a process, and only standard output is followed.
            ("&>" | "&>>" | ">&", ">", "(") => kept.push(operator(">")),
            // Bash chooses a descriptor above 9 for `{fd}>file`.
            (name, ">" | ">>" | ">&" | "<" | "<&" | "<>", _)
                if touches_next && is_descriptor_variable(name) =>
            {
                kept.push(word("10"))
            }
            // With a space between them, these open two subshells and no arithmetic.
            ("(", "(", _) if !touches_next && starts_command(before) => {
                kept.extend([operator("("), operator("\n")])
            }
            (";;", ..) if is_in_loop_header(&kept) => kept.extend([operator(";"), operator(";")]),
            // What the user selects is as unknown as what they type.
            ("select", _, "in") if starts_command(before) => kept.extend([word("while"), word("read")]),
            _ => kept.push(token.clone()),
        }
    }
    kept
}

fn starts_command(token_before: &str) -> bool {
    ["\n", ";", "&&", "||", "then", "else", "do", "{"].contains(&token_before)
}

/// Whether the tokens end inside the brackets of `for ((...))`.
fn is_in_loop_header(tokens: &[Token]) -> bool {
    let mut backwards =
        tokens.iter().rev().map(Token::to_str).skip_while(|text| !matches!(*text, "(" | ")" | "\n"));
    [backwards.next(), backwards.next(), backwards.next()] == [Some("("), Some("("), Some("for")]
}

fn is_descriptor_variable(word: &str) -> bool {
    let name = word.strip_prefix('{').and_then(|word| word.strip_suffix('}')).unwrap_or_default();
    !name.is_empty() && name.chars().all(|c| c.is_ascii_alphanumeric() || c == '_')
}
