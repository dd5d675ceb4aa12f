//! What the driver saw in one process.

use std::path::Path;

use serde::{Deserialize, Serialize};

use crate::{Dtype, Result, at, replace_file};

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Report {
    /// Each distinct call, once.
    pub calls: Vec<Call>,
    /// The calls in order. The first section has no label, and `null_driver_mark` starts each other.
    pub sections: Vec<Section>,
    /// In the order of their creation.
    pub communicators: Vec<Communicator>,
    /// The most that the process held of the device. What exceeds the allocator's reserve was taken outside it.
    pub peak_device_bytes: u64,
    /// The last request that the capacity did not allow. The allocator may have recovered by freeing its cache.
    pub refused_bytes: Option<u64>,
    pub unknown_reads: Vec<UnknownRead>,
    /// The first thing that went wrong in the driver itself. With it, the rest is not to be trusted.
    pub failure: Option<String>,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(tag = "kind", rename_all = "snake_case")]
pub enum Call {
    /// Its arguments include its outputs. Plain C arguments are left out, since their types are not known.
    Operator {
        name: String,
        arguments: Vec<Argument>,
        workspace_bytes: u64,
    },
    /// `elements` is the size of this rank's larger buffer, and `peer` the other end or the root.
    Collective {
        name: String,
        communicator: usize,
        dtype: Dtype,
        elements: u64,
        peer: Option<u32>,
    },
    Copy {
        direction: Direction,
        bytes: u64,
    },
    /// What `null_driver_note` was given.
    Note {
        text: String,
    },
}

#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Argument {
    Tensor(Tensor),
    Tensors(Vec<Tensor>),
    Integers(Vec<i64>),
    /// It is text because JSON has no infinity.
    Scalar(String),
}

#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Tensor {
    pub dtype: Dtype,
    pub shape: Vec<usize>,
    pub contiguous: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Direction {
    HostToHost,
    HostToDevice,
    DeviceToHost,
    DeviceToDevice,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Section {
    pub label: String,
    /// Indices into [`Report::calls`].
    pub calls: Vec<u32>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Communicator {
    pub ranks: u32,
    pub rank: u32,
    /// The size that it was configured with, or else `HCCL_BUFFSIZE`.
    pub buffer_bytes: u64,
}

/// Why a value is not what a device would hold. Later causes say more, and win when values are combined.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Cause {
    /// No operator is known to have written it.
    Unwritten,
    /// Another rank would have sent it.
    Peer,
    /// It depends on weights, activations or random numbers, as a loss does.
    ModelValues,
    /// An operator on integers had too many to compute.
    TooLarge,
    /// An operator gives integers, and the driver cannot compute it.
    NoKernel,
}

/// The host read values that were not computed, and got what follows from zeroes.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct UnknownRead {
    /// Where the values were lost, which may be many operators before the read.
    pub operator: String,
    pub cause: Cause,
    pub dtype: Dtype,
    pub count: u64,
}

impl Report {
    pub fn read(path: &Path) -> Result<Self> {
        serde_json::from_slice(&std::fs::read(path).map_err(at(path))?).map_err(at(path))
    }

    pub fn write(&self, path: &Path) -> Result<()> {
        replace_file(path, &serde_json::to_vec(self).map_err(at(path))?)
    }

    /// What HCCL would take of the device: each communicator has a buffer to send and one to receive.
    /// One of a single rank only copies, and HCCL makes no buffers for it.
    pub fn hccl_bytes(&self) -> u64 {
        let with_peers = self.communicators.iter().filter(|communicator| communicator.ranks > 1);
        with_peers.map(|communicator| 2 * communicator.buffer_bytes).sum()
    }

    /// The operator with the largest estimated workspace, and its bytes.
    pub fn largest_workspace(&self) -> Option<(&str, u64)> {
        let workspaces = self.calls.iter().filter_map(|call| match call {
            Call::Operator { name, workspace_bytes, .. } => Some((name.as_str(), *workspace_bytes)),
            _ => None,
        });
        workspaces.max_by_key(|(_, bytes)| *bytes)
    }

    /// The reads that may have given the job wrong sizes or counts, and so wrong memory.
    pub fn missing_values(&self) -> Vec<&UnknownRead> {
        self.unknown_reads.iter().filter(|read| read.cause >= Cause::TooLarge).collect()
    }
}
