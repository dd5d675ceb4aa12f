//! Emphasis in text that also holds users' names.
//!
//! A style travels as one of the characters that Unicode keeps for a program's own use, and becomes an
//! escape only when the text is printed. Every escape found in the text by then is a user's, and is spelled out.

use anstyle::AnsiColor;
use profile_agent_core::io::printable_lines;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Style {
    Heading,
    Bad,
    Good,
}

const END_MARK: char = '\u{fdd0}';

impl Style {
    const ALL: [Self; 3] = [Self::Heading, Self::Bad, Self::Good];

    fn mark(self) -> char {
        match self {
            Self::Heading => '\u{fdd1}',
            Self::Bad => '\u{fdd2}',
            Self::Good => '\u{fdd3}',
        }
    }

    fn look(self) -> anstyle::Style {
        match self {
            Self::Heading => anstyle::Style::new().bold(),
            Self::Bad => AnsiColor::Red.on_default(),
            Self::Good => AnsiColor::Green.on_default(),
        }
    }

    /// The text, marked for [`styled`] or [`unstyled`].
    pub fn apply(self, text: &str) -> String {
        format!("{}{text}{END_MARK}", self.mark())
    }
}

/// Text for a terminal, whose only escapes are those of its styles.
pub fn styled(text: &str) -> String {
    let mut text = printable_lines(text).replace(END_MARK, &anstyle::Reset.to_string());
    for style in Style::ALL {
        text = text.replace(style.mark(), &style.look().to_string());
    }
    text
}

/// Text for a file, without any escape.
pub fn unstyled(text: &str) -> String {
    printable_lines(text).replace(END_MARK, "").replace(Style::ALL.map(Style::mark), "")
}
