//! Reads a capture up to its last whole record.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::Read;
use std::path::{Path, PathBuf};

use serde::de::DeserializeOwned;

use super::*;

const PREAMBLE_BYTES: usize = MAGIC.len() + 4;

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
    /// The window ran to its end.
    pub complete: bool,
    /// The offset of a whole record that makes no sense. Nothing after it is read.
    pub damaged_at: Option<usize>,
}

impl Capture {
    pub fn read(path: &Path) -> Result<Self, Error> {
        let unreadable = |cause| Error::Io { path: path.to_owned(), cause };
        let mut file = File::open(path).map_err(unreadable)?;
        let mut bytes = Vec::new();
        // A checkpoint named by mistake is refused before it is loaded.
        file.by_ref().take(PREAMBLE_BYTES as u64).read_to_end(&mut bytes).map_err(unreadable)?;
        records_of(path, &bytes)?;
        if file.metadata().map_err(unreadable)?.len() > MAX_BYTES {
            return Err(Error::TooLarge(path.to_owned()));
        }
        file.read_to_end(&mut bytes).map_err(unreadable)?;
        Self::parse(path, &bytes)
    }

    pub fn parse(path: &Path, bytes: &[u8]) -> Result<Self, Error> {
        let Some((kind::HEADER, header, mut rest)) = next_record(records_of(path, bytes)?) else {
            return Err(Error::Headless(path.to_owned()));
        };
        let header = json(header).ok_or_else(|| Error::Foreign(path.to_owned()))?;
        let mut capture = Self { path: path.to_owned(), header, ..Self::default() };
        while let Some((kind, payload, after)) = next_record(rest) {
            if capture.add(kind, payload).is_none() {
                capture.damaged_at = Some(bytes.len() - rest.len());
                break;
            }
            rest = after;
        }
        Ok(capture)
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

fn records_of<'a>(path: &Path, bytes: &'a [u8]) -> Result<&'a [u8], Error> {
    if !MAGIC.starts_with(&bytes[..bytes.len().min(MAGIC.len())]) {
        return Err(Error::Foreign(path.to_owned()));
    }
    let version = bytes.get(MAGIC.len()..).and_then(<[u8]>::split_first_chunk);
    let (version, records) = version.ok_or_else(|| Error::Headless(path.to_owned()))?;
    match u32::from_le_bytes(*version) {
        0 => Err(Error::Foreign(path.to_owned())),
        1..=FORMAT_VERSION => Ok(records),
        version => Err(Error::Newer { path: path.to_owned(), version }),
    }
}

/// A record's kind and payload, and what follows it.
fn next_record(bytes: &[u8]) -> Option<(u8, &[u8], &[u8])> {
    let ((kind, payload), rest) = postcard::take_from_bytes::<(u8, &[u8])>(bytes).ok()?;
    (kind != 0).then_some((kind, payload, rest))
}

fn json<T: DeserializeOwned>(payload: &[u8]) -> Option<T> {
    serde_json::from_slice(payload).ok()
}
