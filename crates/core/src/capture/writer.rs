//! Appends records to a capture.
//!
//! Records collect in memory and go out with plain writes, between steps. A mapped file would save
//! those writes, but could kill the job with SIGBUS when a network file system takes it away.

use std::path::{Path, PathBuf};
use std::{fs, io};

use serde::Serialize;

use super::own_file::OwnFile;
use super::*;

const BUFFER_BYTES: usize = 256 << 10;
/// More than the longest encoding of a [`Call`], and short enough for a length of one byte.
const CALL_BYTES: usize = 127;

/// Every record but a [`Call`].
pub enum Record<'a> {
    Job(&'a Job),
    Module(&'a Module),
    Step(&'a Step),
    Collective(&'a Collective),
    OutOfMemory(&'a OutOfMemory),
    /// The window ran to its end.
    Closed,
}

pub struct Writer {
    file: OwnFile,
    path: PathBuf,
    buffer: Vec<u8>,
    room: u64,
}

impl Writer {
    /// Starts a new capture in `folder`, which may grow to `max_bytes`.
    pub fn create(folder: &Path, header: &Header, max_bytes: u64) -> io::Result<Self> {
        fs::create_dir_all(folder)?;
        let name =
            format!("rank{}-{}-{}.{EXTENSION}", header.rank, header.started_unix_ns / 1000, header.pid);
        let path = folder.join(name);
        let file = OwnFile::create(&path)?;
        let mut buffer = Vec::with_capacity(BUFFER_BYTES + CALL_BYTES + 2);
        buffer.extend_from_slice(MAGIC);
        buffer.extend_from_slice(&FORMAT_VERSION.to_le_bytes());
        let mut writer = Self { file, path, buffer, room: max_bytes.min(MAX_BYTES) };
        if let Err(error) = writer.json(kind::HEADER, header).and_then(|()| writer.flush()) {
            let _ = fs::remove_file(&writer.path);
            return Err(error);
        }
        Ok(writer)
    }

    pub fn path(&self) -> &Path {
        &self.path
    }

    #[inline]
    pub fn call(&mut self, call: &Call) -> io::Result<()> {
        let start = self.buffer.len();
        self.buffer.extend_from_slice(&[0; CALL_BYTES + 1]);
        if let Some(bytes) = self.buffer[start..].first_chunk_mut() {
            let length = encode_call(call, bytes);
            self.buffer.truncate(start + length);
        }
        self.flush_when_full()
    }

    pub fn record(&mut self, record: Record<'_>) -> io::Result<()> {
        match record {
            Record::Job(job) => self.json(kind::JOB, job),
            Record::Module(module) => self.json(kind::MODULE, module),
            Record::Step(step) => self.json(kind::STEP, step),
            Record::Collective(collective) => self.json(kind::COLLECTIVE, collective),
            Record::OutOfMemory(failure) => self.json(kind::OUT_OF_MEMORY, failure),
            Record::Closed => self.json(kind::CLOSED, &()),
        }
    }

    /// Hands the records so far to the kernel, where they outlive the process.
    pub fn flush(&mut self) -> io::Result<()> {
        let result = match self.room.checked_sub(self.buffer.len() as u64) {
            Some(room) => {
                self.room = room;
                self.file.append(&self.buffer)
            }
            None => Err(io::Error::new(io::ErrorKind::FileTooLarge, "it has reached its size limit")),
        };
        self.buffer.clear();
        if result.is_err() {
            // Nothing may follow a gap or half a record.
            self.room = 0;
        }
        result
    }

    fn json(&mut self, kind: u8, value: &impl Serialize) -> io::Result<()> {
        append_json(&mut self.buffer, kind, value)?;
        self.flush_when_full()
    }

    #[inline]
    fn flush_when_full(&mut self) -> io::Result<()> {
        if self.buffer.len() < BUFFER_BYTES { Ok(()) } else { self.flush() }
    }
}

/// Adds what only the rehearsal saw to the bytes of its finished capture.
pub fn append_rehearsal(
    capture: &mut Vec<u8>,
    job: &Job,
    need: Option<super::Need>,
    operators: &[OperatorCalls],
) -> io::Result<()> {
    append_json(capture, kind::JOB, job)?;
    append_json(capture, kind::NEED, &need)?;
    append_json(capture, kind::OPERATORS, &operators)
}

fn append_json(bytes: &mut Vec<u8>, kind: u8, value: &impl Serialize) -> io::Result<()> {
    let payload = serde_json::to_vec(value)?;
    postcard::to_io(&(kind, payload.as_slice()), bytes).map(drop).map_err(io::Error::other)
}

/// A whole record, and its length. The bytes are postcard's, which reads them back; going through its
/// serializer would cost as much as both of a call's clock readings.
#[inline]
fn encode_call(call: &Call, bytes: &mut [u8; CALL_BYTES + 1]) -> usize {
    struct Cursor<'a>(&'a mut [u8; CALL_BYTES + 1], usize);
    impl Cursor<'_> {
        #[inline(always)]
        fn number(&mut self, mut number: u64) {
            while number >= 0x80 {
                self.byte(number as u8 | 0x80);
                number >>= 7;
            }
            self.byte(number as u8);
        }
        #[inline(always)]
        fn optional(&mut self, number: Option<u64>) {
            self.byte(number.is_some().into());
            if let Some(number) = number {
                self.number(number);
            }
        }
        #[inline(always)]
        fn byte(&mut self, byte: u8) {
            self.0[self.1 % self.0.len()] = byte;
            self.1 += 1;
        }
    }
    let mut cursor = Cursor(bytes, 2);
    cursor.number(call.module.into());
    cursor.byte(call.pass as u8);
    cursor.optional(call.micro_batch.map(u64::from));
    cursor.number(call.start_ns);
    cursor.number(call.duration_ns);
    cursor.number(call.recompute_ns);
    cursor.byte(call.overlapped.into());
    cursor.optional(call.entry_bytes);
    cursor.optional(call.change_bytes.map(|change| ((change << 1) ^ (change >> 63)) as u64));
    cursor.optional(call.peak_bytes);
    cursor.optional(call.reserved_growth_bytes);
    cursor.optional(call.prior_peak_bytes);
    let length = cursor.1;
    (bytes[0], bytes[1]) = (kind::CALL, (length - 2) as u8);
    length
}
