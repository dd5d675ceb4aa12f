//! Text in the encodings that editors and spreadsheets write.

use std::borrow::Cow;
use std::fs::File;
use std::io::{BufRead, Read};
use std::path::Path;

use chardetng::{EncodingDetector, Iso2022JpDetection, Utf8Detection};
use encoding_rs::{Decoder, Encoding};

use super::error::InputError;
use crate::units::format_bytes;

/// The usual limit on a table or a JSON file.
pub const MAX_TEXT_BYTES: u64 = 64 << 20;
/// The detector scores every encoding on each byte after the first that is not ASCII, so it gets only this many.
const SAMPLE_BYTES: usize = 64 << 10;

/// Reads a file of at most `max_bytes` as text with `\n` line ends.
pub fn read_text(path: &Path, max_bytes: u64) -> Result<String, InputError> {
    let unreadable = |error: std::io::Error| InputError::new(path, format!("cannot read: {}", error.kind()));
    let too_large = || InputError::new(path, format!("over the limit of {}", format_bytes(max_bytes as f64)));
    let file = File::open(path).map_err(unreadable)?;
    let size = file.metadata().map_err(unreadable)?.len();
    if size > max_bytes {
        return Err(too_large());
    }
    let mut bytes = Vec::with_capacity(size as usize);
    // A pipe has no size to check beforehand.
    file.take(max_bytes.saturating_add(1)).read_to_end(&mut bytes).map_err(unreadable)?;
    if bytes.len() as u64 > max_bytes {
        return Err(too_large());
    }
    decode(&bytes).map_err(|cause| InputError::new(path, cause))
}

/// The likeliest encoding of these bytes. Its `decode` lets a byte order mark overrule it.
pub fn guess_encoding(bytes: &[u8]) -> &'static Encoding {
    let sample = &bytes[..bytes.len().min(Encoding::ascii_valid_up_to(bytes) + SAMPLE_BYTES)];
    let mut detector = EncodingDetector::new(Iso2022JpDetection::Deny);
    detector.feed(sample, sample.len() == bytes.len());
    detector.guess(None, Utf8Detection::Allow)
}

/// A file's bytes as text with `\n` line ends.
pub fn decode(bytes: &[u8]) -> Result<String, &'static str> {
    let (text, _, _) = guess_encoding(bytes).decode(bytes);
    tidy(&text)
}

/// What [`decode`] gives, a piece at a time.
pub(super) struct TextPieces<R> {
    bytes: R,
    /// Chosen at the first piece that is not ASCII, since every encoding reads the earlier ones alike.
    decoder: Option<Decoder>,
    /// Returns that ended the last piece, and may belong to a line feed in the next.
    returns: String,
}

impl<R: BufRead> TextPieces<R> {
    pub fn new(bytes: R) -> Self {
        Self { bytes, decoder: None, returns: String::new() }
    }

    /// Adds about `length` more bytes to `text`, and says whether those were the last.
    pub fn append_to(&mut self, text: &mut String, length: usize) -> Result<bool, String> {
        let unreadable = |error: std::io::Error| format!("cannot read: {error}");
        let mut bytes = Vec::new();
        (&mut self.bytes).take(length as u64).read_to_end(&mut bytes).map_err(unreadable)?;
        // A character that is cut in two would mislead the guess.
        (&mut self.bytes).take(length as u64).read_until(b'\n', &mut bytes).map_err(unreadable)?;
        let is_last = self.bytes.fill_buf().map_err(unreadable)?.is_empty();
        if self.decoder.is_none() && !bytes.is_ascii() {
            self.decoder = Some(guess_encoding(&bytes).new_decoder());
        }
        let mut piece = std::mem::take(&mut self.returns);
        match &mut self.decoder {
            Some(decoder) => {
                piece.reserve(decoder.max_utf8_buffer_length(bytes.len()).unwrap_or(0));
                let _ = decoder.decode_to_string(&bytes, &mut piece, is_last);
            }
            None => piece.push_str(&String::from_utf8_lossy(&bytes)),
        }
        if !is_last {
            self.returns = piece.split_off(piece.trim_end_matches('\r').len());
        }
        text.push_str(&tidy(&piece)?);
        Ok(is_last)
    }
}

fn tidy(text: &str) -> Result<String, &'static str> {
    if text.contains('\0') {
        return Err("not a text file: save it as UTF-8, and a workbook as CSV");
    }
    // Tools that add a mark or DOS's end-of-file character do not look whether there is one already.
    let text = text.trim_start_matches('\u{feff}').trim_end_matches('\u{1a}');
    if !text.contains('\r') {
        return Ok(text.to_owned());
    }
    Ok(text.replace("\r\r\n", "\n").replace("\r\n", "\n").replace('\r', "\n"))
}

/// Users' text on one line, with control characters spelled out, so that it cannot drive a terminal.
pub fn printable(text: &str) -> String {
    spell_out(text, drives_terminal).into_owned()
}

/// As [`printable`], but line ends and tabs stay.
pub fn printable_lines(text: &str) -> Cow<'_, str> {
    spell_out(text, |c| drives_terminal(c) && !matches!(c, '\n' | '\t'))
}

/// Control characters, and those that reverse the text after them.
fn drives_terminal(c: char) -> bool {
    c.is_control() || matches!(c, '\u{202a}'..='\u{202e}' | '\u{2066}'..='\u{2069}')
}

fn spell_out(text: &str, is_spelled_out: fn(char) -> bool) -> Cow<'_, str> {
    if !text.contains(is_spelled_out) {
        return text.into();
    }
    let mut spelled = String::new();
    for c in text.chars() {
        if is_spelled_out(c) {
            spelled.extend(c.escape_default());
        } else {
            spelled.push(c);
        }
    }
    spelled.into()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_encoding_gives_the_same_text() {
        let saved = "a,第一次测量的模型\r\n1,2\r\n";
        let utf16: Vec<u8> = saved.encode_utf16().flat_map(u16::to_le_bytes).collect();
        let forms = [
            saved.as_bytes().to_vec(),
            [b"\xef\xbb\xbf", saved.as_bytes()].concat(),
            [b"\xff\xfe", utf16.as_slice()].concat(),
            encoding_rs::GBK.encode(saved).0.into_owned(),
        ];
        for bytes in forms {
            assert_eq!(decode(&bytes).unwrap(), "a,第一次测量的模型\n1,2\n");
        }
        assert_eq!(decode(b"name\nM\xfcller\n").unwrap(), "name\nMüller\n");
    }

    #[test]
    fn escapes_are_spelled_out() {
        assert_eq!(printable("a\x1b[2J\n\u{9b}\u{202e}层"), r"a\u{1b}[2J\n\u{9b}\u{202e}层");
        assert_eq!(printable_lines("a\r\n\tb"), "a\\r\n\tb");
    }

    #[test]
    fn binary_and_oversized_files_are_refused() {
        assert!(decode(b"PK\x03\x04\x14\0").unwrap_err().contains("workbook"));
        assert!(decode(b"\x7fELF\0\0\0").is_err());
        let error = read_text(Path::new("/dev/zero"), 1024).unwrap_err();
        assert_eq!(error.to_string(), "/dev/zero: over the limit of 1.0 KiB");
    }
}
