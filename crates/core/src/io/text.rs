//! Text in the encodings that editors and spreadsheets write.

use std::fs::File;
use std::io::Read;
use std::path::Path;

use encoding_rs::{Encoding, GB18030, UTF_16BE, UTF_16LE, WINDOWS_1252};

use super::InputError;
use crate::units::format_bytes;

/// The usual limit on a table or a JSON file.
pub const MAX_TEXT_BYTES: u64 = 64 << 20;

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

/// Decodes UTF-8, UTF-16, GBK or Windows-1252, drops a byte-order mark and makes line ends `\n`.
pub fn decode(bytes: &[u8]) -> Result<String, &'static str> {
    if bytes.starts_with(b"PK\x03\x04") || bytes.starts_with(b"\xd0\xcf\x11\xe0") {
        return Err("this is a workbook or an archive: save it as text, a table as CSV");
    }
    let strictly = |encoding: &'static Encoding, bytes| {
        encoding.decode_without_bom_handling_and_without_replacement(bytes)
    };
    let text = match (Encoding::for_bom(bytes), bytes) {
        (Some((encoding, mark)), _) => strictly(encoding, &bytes[mark..]),
        (None, [1..=255, 0, ..]) => strictly(UTF_16LE, bytes),
        (None, [0, 1..=255, ..]) => strictly(UTF_16BE, bytes),
        (None, _) => [encoding_rs::UTF_8, GB18030, WINDOWS_1252].into_iter().find_map(|e| strictly(e, bytes)),
    };
    let text = text.filter(|text| !text.contains('\0')).ok_or("not text in UTF-8, UTF-16 or GBK")?;
    let text = text.trim_start_matches('\u{feff}').trim_end_matches('\u{1a}');
    Ok(match text.contains('\r') {
        true => text.replace("\r\r\n", "\n").replace("\r\n", "\n").replace('\r', "\n"),
        false => text.to_owned(),
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_encoding_gives_the_same_text() {
        let saved = "a,模型\r\n1,2\r\n";
        let utf16: Vec<u8> = saved.encode_utf16().flat_map(u16::to_le_bytes).collect();
        let forms = [
            saved.as_bytes().to_vec(),
            [b"\xef\xbb\xbf", saved.as_bytes()].concat(),
            [b"\xff\xfe", utf16.as_slice()].concat(),
            utf16,
            GB18030.encode(saved).0.into_owned(),
        ];
        for bytes in forms {
            assert_eq!(decode(&bytes).unwrap(), "a,模型\n1,2\n");
        }
    }

    #[test]
    fn binary_and_oversized_files_are_refused() {
        assert!(decode(b"PK\x03\x04...").unwrap_err().contains("workbook"));
        assert!(decode(b"\x7fELF\0\0\0").is_err());
        let error = read_text(Path::new("/dev/zero"), 1024).unwrap_err();
        assert_eq!(error.to_string(), "/dev/zero: over the limit of 1.0 KiB");
    }
}
