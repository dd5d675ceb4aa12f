//! Reads a capture up to its last whole record.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::{BufRead, BufReader, Read};
use std::path::{Path, PathBuf};

use serde::de::DeserializeOwned;

use super::*;

const PREAMBLE_BYTES: usize = MAGIC.len() + 4;
const SAMPLE_CALLS: usize = 1 << 14;
const SAMPLE_STEPS: usize = 128;

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Capture {
    pub path: PathBuf,
    pub header: Header,
    pub job: Job,
    pub modules: BTreeMap<u32, Module>,
    pub steps: Vec<Step>,
    /// Each with its step's place in `steps`; one past the end is a step that did not finish.
    pub calls: Vec<(usize, Call)>,
    pub collectives: Vec<(usize, Collective)>,
    pub out_of_memory: Option<OutOfMemory>,
    /// Only a rehearsal has them.
    pub operators: Vec<OperatorCalls>,
    /// Only a rehearsal that ran to its end has it.
    pub need: Option<super::Need>,
    /// The window ran to its end.
    pub complete: bool,
    /// The offset of a whole record that makes no sense. Nothing after it is read.
    pub damaged_at: Option<usize>,
}

/// How much of a capture is kept.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Extent {
    Whole,
    /// A few MiB at most, for inside a job: the calls of the first steps, and no collectives.
    Sample,
}

impl Capture {
    pub fn read(path: &Path) -> Result<Self, Error> {
        Self::read_part(path, Extent::Whole)
    }

    pub fn read_part(path: &Path, extent: Extent) -> Result<Self, Error> {
        let unreadable = |cause| Error::Io { path: path.to_owned(), cause };
        let file = File::open(path).map_err(unreadable)?;
        let size = file.metadata().map_err(unreadable)?.len();
        let mut records = Records::open(path, BufReader::with_capacity(1 << 16, file.take(MAX_BYTES)))?;
        if size > MAX_BYTES {
            return Err(Error::TooLarge(path.to_owned()));
        }
        Self::from_records(&mut records, extent)
    }

    pub fn parse(path: &Path, bytes: &[u8]) -> Result<Self, Error> {
        Self::from_records(&mut Records::open(path, bytes)?, Extent::Whole)
    }

    fn from_records(records: &mut Records<impl BufRead>, extent: Extent) -> Result<Self, Error> {
        let mut capture = Self::as_recorded(records, extent)?;
        if !capture.header.is_timed() {
            capture.keep_only_order();
        }
        Ok(capture)
    }

    fn as_recorded(records: &mut Records<impl BufRead>, extent: Extent) -> Result<Self, Error> {
        let path = records.path.to_owned();
        if records.advance()? != Some(kind::HEADER) {
            return Err(Error::Headless(path));
        }
        let Some(header) = json(&records.payload) else { return Err(Error::Foreign(path)) };
        let mut capture = Self { path, header, ..Self::default() };
        let (mut has_enough_calls, mut steps_of_kind) = (false, [0; 2]);
        loop {
            let offset = records.offset;
            let Some(kind) = records.advance()? else { return Ok(capture) };
            let is_left_out = matches!(kind, kind::COLLECTIVE | kind::OPERATORS)
                || (kind == kind::CALL && has_enough_calls);
            if extent == Extent::Sample && is_left_out {
                continue;
            }
            if capture.add(kind, &records.payload).is_none() {
                capture.damaged_at = Some(offset);
                return Ok(capture);
            }
            if extent == Extent::Sample {
                // Whole steps, and one after the warm-up, where they are of any usual size.
                let (calls, steps) = (capture.calls.len(), capture.steps.len());
                let ends_sample =
                    kind == kind::STEP && steps > 1 && (calls > SAMPLE_CALLS || steps >= SAMPLE_STEPS);
                has_enough_calls |= ends_sample || calls > 4 * SAMPLE_CALLS;
                if let Some(step) = capture.steps.last().filter(|_| kind == kind::STEP) {
                    let seen = &mut steps_of_kind[usize::from(step.kind == StepKind::Timed)];
                    *seen += 1;
                    // The last step stays, since it tells whether the job got over a failure.
                    if *seen > SAMPLE_STEPS && steps > 1 {
                        capture.steps.swap_remove(steps - 2);
                    }
                }
            }
        }
    }

    fn add(&mut self, kind: u8, payload: &[u8]) -> Option<()> {
        match kind {
            kind::CALL => self.calls.push((self.steps.len(), postcard::from_bytes(payload).ok()?)),
            kind::COLLECTIVE => self.collectives.push((self.steps.len(), json(payload)?)),
            kind::STEP => self.add_step(json(payload)?),
            kind::MODULE => {
                let module: Module = json(payload)?;
                self.modules.insert(module.id, module);
            }
            kind::JOB => self.job = json(payload)?,
            kind::OUT_OF_MEMORY => self.out_of_memory = Some(json(payload)?),
            kind::OPERATORS => self.operators = json(payload)?,
            kind::NEED => self.need = json(payload)?,
            kind::CLOSED => self.complete = true,
            // A kind from a later release.
            _ => {}
        }
        Some(())
    }

    fn add_step(&mut self, step: Step) {
        if self.steps.pop_if(|last| last.index == step.index).is_some() {
            let extended = self.steps.len();
            let calls = self.calls.iter_mut().rev().map(|(step, _)| step).take_while(|s| **s > extended);
            let others =
                self.collectives.iter_mut().rev().map(|(step, _)| step).take_while(|s| **s > extended);
            calls.chain(others).for_each(|step| *step = extended);
        }
        self.steps.push(step);
    }
}

struct Records<'a, R> {
    path: &'a Path,
    source: R,
    /// Of the next record.
    offset: usize,
    /// Of the last one read.
    payload: Vec<u8>,
}

impl<'a, R: BufRead> Records<'a, R> {
    fn open(path: &'a Path, source: R) -> Result<Self, Error> {
        let mut records = Self { path, source, offset: 0, payload: Vec::new() };
        records.take(PREAMBLE_BYTES)?;
        let start = &records.payload;
        if !MAGIC.starts_with(&start[..start.len().min(MAGIC.len())]) {
            return Err(Error::Foreign(path.to_owned()));
        }
        let version = start.get(MAGIC.len()..).and_then(<[u8]>::first_chunk);
        match u32::from_le_bytes(*version.ok_or_else(|| Error::Headless(path.to_owned()))?) {
            0 => Err(Error::Foreign(path.to_owned())),
            1..=FORMAT_VERSION => Ok(records),
            version => Err(Error::Newer { path: path.to_owned(), version }),
        }
    }

    /// The next whole record's kind.
    #[inline]
    fn advance(&mut self) -> Result<Option<u8>, Error> {
        let buffered =
            self.source.fill_buf().map_err(|cause| Error::Io { path: self.path.to_owned(), cause })?;
        // Nearly every record is a call, short and already in the buffer.
        if let [kind @ 1..=255, length @ 0..0x80, rest @ ..] = buffered
            && let Some(payload) = rest.get(..usize::from(*length))
        {
            let (kind, size) = (*kind, 2 + payload.len());
            payload.clone_into(&mut self.payload);
            self.source.consume(size);
            self.offset += size;
            return Ok(Some(kind));
        }
        let Some(&[kind @ 1..=255]) = self.take(1)? else { return Ok(None) };
        let mut length = 0;
        for shift in (0..35).step_by(7) {
            let Some(&[byte]) = self.take(1)? else { break };
            length |= usize::from(byte & 0x7f) << shift;
            if byte < 0x80 {
                return Ok(self.take(length)?.map(|_| kind));
            }
        }
        Ok(None)
    }

    /// `None` where the file ends first.
    fn take(&mut self, bytes: usize) -> Result<Option<&[u8]>, Error> {
        self.payload.clear();
        let read = self.source.by_ref().take(bytes as u64).read_to_end(&mut self.payload);
        self.offset += read.map_err(|cause| Error::Io { path: self.path.to_owned(), cause })?;
        Ok((self.payload.len() == bytes).then_some(&self.payload))
    }
}

fn json<T: DeserializeOwned>(payload: &[u8]) -> Option<T> {
    serde_json::from_slice(payload).ok()
}
