//! A profiler's file as bytes that can be read more than once, unpacked and within the limit.

use std::fs::{self, File};
use std::io::{self, BufRead, BufReader, Read};
use std::path::Path;

use flate2::bufread::MultiGzDecoder;
use profile_agent_core::io::decode;
use profile_agent_core::units::format_bytes;

/// The limit on one file, after unpacking.
pub const MAX_FILE_BYTES: u64 = 1 << 30;
const GZIP_MARK: &[u8] = b"\x1f\x8b";
const HEAD_BYTES: u64 = 4096;

pub enum Source<'a> {
    File(&'a Path),
    /// A pipe gives its bytes only once, so they are kept.
    Piped(Vec<u8>),
}

impl<'a> Source<'a> {
    pub fn of(path: &'a Path) -> io::Result<Self> {
        let metadata = fs::metadata(path)?;
        if metadata.len() > MAX_FILE_BYTES {
            return Err(too_large());
        }
        if metadata.is_file() {
            return Ok(Self::File(path));
        }
        let mut bytes = Vec::new();
        Limited::new(File::open(path)?).read_to_end(&mut bytes)?;
        Ok(Self::Piped(bytes))
    }

    pub fn open(&self) -> io::Result<Box<dyn BufRead + '_>> {
        let mut bytes: Box<dyn BufRead> = match self {
            Self::File(path) => Box::new(BufReader::new(File::open(path)?)),
            Self::Piped(bytes) => Box::new(bytes.as_slice()),
        };
        if bytes.fill_buf()?.starts_with(GZIP_MARK) {
            return Ok(Box::new(BufReader::new(Limited::new(MultiGzDecoder::new(bytes)))));
        }
        Ok(bytes)
    }

    /// Its first lines, or nothing if it is not text.
    pub fn head(&self) -> io::Result<String> {
        let mut bytes = Vec::new();
        self.open()?.take(HEAD_BYTES).read_to_end(&mut bytes)?;
        Ok(decode(&bytes).unwrap_or_default())
    }
}

fn too_large() -> io::Error {
    io::Error::other(format!(
        "over the limit of {}: profile fewer steps",
        format_bytes(MAX_FILE_BYTES as f64)
    ))
}

/// Fails at the limit, where `take` alone would make a longer file look whole.
struct Limited<R>(io::Take<R>);

impl<R: Read> Limited<R> {
    fn new(bytes: R) -> Self {
        Self(bytes.take(MAX_FILE_BYTES + 1))
    }
}

impl<R: Read> Read for Limited<R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let length = self.0.read(buffer)?;
        if self.0.limit() == 0 { Err(too_large()) } else { Ok(length) }
    }
}
