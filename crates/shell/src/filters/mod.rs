//! The small programs whose output follows from their arguments and their input. None of them is started.
//!
//! Each function returns None for a form that it does not know exactly, and the output is then unknown.

mod awk;
mod calculators;
mod characters;
mod formula;
mod getopt;
mod grep;
mod lines;
mod sed;

use crate::text::{Cell, Text, first_unknown};

/// The work on longer input is not bounded well enough.
const MAX_INPUT_CHARS: usize = 1 << 16;

pub struct Output {
    pub text: Text,
    pub succeeds: bool,
    pub has_read_input: bool,
}

/// `input` is None where standard input is unknown.
pub fn output_of(program: &str, arguments: &[Text], input: Option<&[Cell]>) -> Option<Output> {
    if program != "tee" && arguments.iter().any(|word| first_unknown(word).is_some()) {
        return None;
    }
    let without_input = |text, succeeds| Some(Output { text, succeeds, has_read_input: false });
    let input = input.filter(|input| input.len() <= MAX_INPUT_CHARS);
    let known = input.filter(|input| first_unknown(input).is_none());
    let text = match program {
        "seq" => return without_input(calculators::seq(arguments)?, true),
        "getopt" => return without_input(getopt::getopt(arguments)?, true),
        "expr" => {
            let value = calculators::expr(arguments)?;
            return without_input(lines::line(value), value != 0);
        }
        "grep" | "egrep" | "fgrep" => {
            let (text, succeeds) = grep::grep(program, arguments, known?)?;
            return Some(Output { text, succeeds, has_read_input: true });
        }
        "awk" | "gawk" | "mawk" => awk::awk(arguments, known)?,
        // These pass an unknown on as it is.
        "cat" => lines::cat(arguments, input?)?,
        "tee" => input?.to_vec(),
        "tr" => characters::tr(arguments, input?)?,
        "xargs" => lines::xargs(arguments, input?)?,
        "bc" => calculators::bc(arguments, known?)?,
        "cut" => characters::cut(arguments, known?)?,
        "rev" => characters::rev(arguments, known?)?,
        "wc" => characters::wc(arguments, known?)?,
        "head" | "tail" => lines::head_or_tail(program, arguments, known?)?,
        "paste" => lines::paste(arguments, known?)?,
        "sort" => lines::sort(arguments, known?)?,
        "uniq" => lines::uniq(arguments, known?)?,
        "sed" => sed::sed(arguments, known?)?,
        _ => return None,
    };
    Some(Output { text, succeeds: true, has_read_input: true })
}
