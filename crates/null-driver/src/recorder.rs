//! Gathers the report. A step repeats a few hundred distinct calls, so each is kept once.

use std::collections::BTreeMap;

use indexmap::IndexSet;
use null_cann::{Call, Communicator, Report, Section, UnknownRead};
use rustc_hash::FxBuildHasher;

use crate::contents::Loss;

#[derive(Default)]
pub struct Recorder {
    calls: IndexSet<Call, FxBuildHasher>,
    finished: Vec<Section>,
    current: Section,
    unknown_reads: BTreeMap<Loss, u64>,
    failure: Option<String>,
    /// The device's clock. It counts calls and events, so a job that decides by time decides alike every run.
    pub ticks: u64,
    pub communicators: Vec<Communicator>,
    pub peak_device_bytes: u64,
    pub refused_bytes: Option<u64>,
}

impl Recorder {
    pub fn record(&mut self, call: Call) {
        let (index, _) = self.calls.insert_full(call);
        self.current.calls.push(index as u32);
        self.ticks += 1;
    }

    pub fn start_section(&mut self, label: String) {
        self.finished.push(std::mem::replace(&mut self.current, Section { label, calls: Vec::new() }));
    }

    pub fn unknown_read(&mut self, loss: Loss) {
        *self.unknown_reads.entry(loss).or_default() += 1;
    }

    pub fn fail(&mut self, cause: String) {
        eprintln!("profile-agent: the null driver failed: {cause}");
        self.failure.get_or_insert(cause);
    }

    pub fn report(&self) -> Report {
        let unknown_reads = self.unknown_reads.iter().rev().map(|(loss, &count)| UnknownRead {
            operator: loss.operator.to_owned(),
            cause: loss.cause,
            dtype: loss.dtype,
            count,
        });
        Report {
            calls: self.calls.iter().cloned().collect(),
            sections: self.finished.iter().chain([&self.current]).cloned().collect(),
            communicators: self.communicators.clone(),
            peak_device_bytes: self.peak_device_bytes,
            refused_bytes: self.refused_bytes,
            unknown_reads: unknown_reads.collect(),
            failure: self.failure.clone(),
        }
    }
}
