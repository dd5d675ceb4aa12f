//! A script's characters, with all that is needed to give back the very same bytes.
//!
//! Bash reads bytes, and so no encoding is guessed. What is valid UTF-8 counts as characters, and any other
//! byte is carried as a character of its own, which is written back as that byte.

use std::ffi::OsString;
use std::fs::File;
use std::io::Read;
use std::ops::Range;
use std::os::unix::ffi::OsStringExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};

use crate::text::is_placeholder;

const MAX_BYTES: u64 = 1 << 20;

/// Raw bytes are carried in the last private-use plane, at this offset.
const RAW_BYTES_START: u32 = 0x10_0000;

#[derive(Clone, Copy, Debug, PartialEq)]
enum Encoding {
    Bytes,
    /// Only for a file that starts with that mark, as Windows PowerShell writes them.
    Utf16 {
        big_endian: bool,
    },
}

/// The parser sees no byte order mark, and `\n` for every line end.
#[derive(Clone, Debug)]
pub struct Document {
    pub chars: Vec<char>,
    /// How each `\n` of `chars` is saved, in order.
    line_ends: Vec<&'static str>,
    /// For each line, its number before any edit.
    original_lines: Vec<usize>,
    encoding: Encoding,
    has_mark: bool,
}

impl Document {
    pub fn read(path: &Path) -> Result<Self> {
        let read = || {
            // Opening a pipe or a device could block for ever.
            ensure!(path.metadata()?.is_file(), "it is not a plain file");
            let mut bytes = Vec::new();
            File::open(path)?.take(MAX_BYTES + 1).read_to_end(&mut bytes)?;
            ensure!(bytes.len() as u64 <= MAX_BYTES, "a launch script may have 1 MiB at most");
            Self::decode(&bytes)
        };
        read().with_context(|| format!("cannot read {}", path.display()))
    }

    pub fn decode(bytes: &[u8]) -> Result<Self> {
        let (text, encoding) = decode_text(bytes)?;
        ensure!(!text.chars().any(|c| c == '\0' || is_placeholder(c)), "it is not a text file");
        let body = text.strip_prefix('\u{feff}').unwrap_or(&text);
        let only_returns = !body.contains('\n');
        let (mut chars, mut line_ends) = (Vec::new(), Vec::new());
        let mut rest = body.chars().peekable();
        while let Some(c) = rest.next() {
            let line_end = match c {
                '\r' if rest.next_if_eq(&'\n').is_some() => Some("\r\n"),
                '\r' if only_returns => Some("\r"),
                '\n' => Some("\n"),
                _ => None,
            };
            chars.push(line_end.map_or(c, |_| '\n'));
            line_ends.extend(line_end);
        }
        let original_lines = (1..=line_ends.len() + 1).collect();
        Ok(Self { chars, line_ends, original_lines, encoding, has_mark: body.len() < text.len() })
    }

    pub fn bytes(&self) -> Vec<u8> {
        let mut text = String::from(if self.has_mark { "\u{feff}" } else { "" });
        let mut line_ends = self.line_ends.iter();
        for &c in &self.chars {
            match c {
                '\n' => text.push_str(line_ends.next().unwrap_or(&"\n")),
                _ => text.push(c),
            }
        }
        match self.encoding {
            Encoding::Bytes => bytes_of(&text),
            Encoding::Utf16 { big_endian: true } => text.encode_utf16().flat_map(u16::to_be_bytes).collect(),
            Encoding::Utf16 { .. } => text.encode_utf16().flat_map(u16::to_le_bytes).collect(),
        }
    }

    /// Whether bash would stumble over the way the file is saved.
    pub fn needs_conversion(&self) -> bool {
        self.has_mark || self.line_ends.iter().any(|end| *end != "\n")
    }

    /// The same text, saved as bash needs it.
    pub fn for_bash(&self) -> Self {
        let line_ends = vec!["\n"; self.line_ends.len()];
        Self { line_ends, encoding: Encoding::Bytes, has_mark: false, ..self.clone() }
    }

    /// A copy with `range` replaced. New lines end as the edited one does.
    pub fn replaced(&self, range: Range<usize>, text: &str) -> Self {
        let (first, last) = (self.line(range.start) - 1, self.line(range.end) - 1);
        let line_end = self.line_ends.get(first).or(self.line_ends.last()).copied().unwrap_or("\n");
        let mut copy = self.clone();
        copy.line_ends.splice(first..last, text.matches('\n').map(|_| line_end));
        // Where whole lines go, what is left is the line after them.
        let keeps_last = range.start == self.line_start(range.start) && text.is_empty();
        let number = self.original_lines[if keeps_last { last } else { first }];
        copy.original_lines.splice(first..=last, text.split('\n').map(|_| number));
        copy.chars.splice(range, text.chars());
        copy
    }

    /// The line of a position, from 1.
    pub fn line(&self, at: usize) -> usize {
        1 + self.chars.iter().take(at).filter(|c| **c == '\n').count()
    }

    /// The line that a position had before any edit, which is the one that the user can look up.
    pub fn original_line(&self, at: usize) -> usize {
        self.original_lines[self.line(at) - 1]
    }

    pub fn line_start(&self, at: usize) -> usize {
        self.chars[..at].iter().rposition(|c| *c == '\n').map_or(0, |end| end + 1)
    }

    /// The position of the line's `\n`, or the end of the file.
    pub fn line_end(&self, at: usize) -> usize {
        self.chars[at..].iter().position(|c| *c == '\n').map_or(self.chars.len(), |length| at + length)
    }

    pub fn text(&self, range: Range<usize>) -> String {
        self.chars.get(range).unwrap_or_default().iter().collect()
    }

    pub fn whole(&self) -> String {
        self.chars.iter().collect()
    }
}

fn decode_text(bytes: &[u8]) -> Result<(String, Encoding)> {
    if let [0xff, 0xfe, ..] | [0xfe, 0xff, ..] = bytes {
        let big_endian = bytes[0] == 0xfe;
        let unit = if big_endian { u16::from_be_bytes } else { u16::from_le_bytes };
        let (pairs, odd) = bytes.as_chunks::<2>();
        return match String::from_utf16(&pairs.iter().copied().map(unit).collect::<Vec<_>>()) {
            Ok(text) if odd.is_empty() => Ok((text, Encoding::Utf16 { big_endian })),
            _ => bail!("it starts as UTF-16 but does not go on so"),
        };
    }
    Ok((chars_of(bytes), Encoding::Bytes))
}

/// Bytes as a script's characters. [`bytes_of`] gives them back.
pub fn chars_of(bytes: &[u8]) -> String {
    let raw = |byte: &u8| char::from_u32(RAW_BYTES_START + u32::from(*byte));
    let mut text = String::new();
    for chunk in bytes.utf8_chunks() {
        for c in chunk.valid().chars() {
            if raw_byte(c).is_some() || is_placeholder(c) {
                text.extend(c.to_string().as_bytes().iter().filter_map(raw));
            } else {
                text.push(c);
            }
        }
        text.extend(chunk.invalid().iter().filter_map(raw));
    }
    text
}

/// The bytes that a script's characters stand for.
pub fn bytes_of(text: &str) -> Vec<u8> {
    let mut bytes = Vec::with_capacity(text.len());
    for c in text.chars() {
        match raw_byte(c) {
            Some(byte) => bytes.push(byte),
            None => bytes.extend_from_slice(c.encode_utf8(&mut [0; 4]).as_bytes()),
        }
    }
    bytes
}

/// The file that a script's characters name.
pub fn path_of(text: &str) -> PathBuf {
    OsString::from_vec(bytes_of(text)).into()
}

/// The byte that a character carries, where the script is not UTF-8.
pub fn raw_byte(c: char) -> Option<u8> {
    u8::try_from(u32::from(c).checked_sub(RAW_BYTES_START)?).ok()
}

#[cfg(test)]
mod tests {
    use super::*;
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..ProptestConfig::default() })]
        #[test]
        fn any_bytes_come_back(bytes in prop::collection::vec(prop_oneof![1u8.., Just(b'\r'), Just(b'\n')], 0..40)) {
            if let Ok(document) = Document::decode(&bytes) {
                prop_assert_eq!(document.bytes(), bytes);
            }
        }
    }

    #[test]
    fn a_new_line_ends_like_its_neighbour() {
        let document = Document::decode(b"a\nb\r\nc\n").unwrap();
        assert_eq!(document.replaced(3..3, "\nx").bytes(), b"a\nb\r\nx\r\nc\n");
        assert_eq!(document.replaced(2..4, "").bytes(), b"a\nc\n");
    }
}
