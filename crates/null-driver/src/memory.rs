//! The mappings and the physical blocks that the process holds.

use std::collections::BTreeMap;

use crate::contents::Span;

#[derive(Clone, Copy, PartialEq)]
pub enum Kind {
    Device,
    /// An expandable segment. It is usable from the start, and only the blocks mapped into it count.
    Reserved,
    Host,
}

#[derive(Default)]
pub struct Memory {
    /// The size and the kind of each mapping, by its address.
    pub mappings: BTreeMap<usize, (usize, Kind)>,
    /// The sizes of physical blocks, by their handle.
    pub blocks: BTreeMap<usize, usize>,
    pub blocks_made: usize,
    pub addresses_used: usize,
    pub used: usize,
}

impl Memory {
    pub fn free(&self, capacity: u64) -> u64 {
        capacity.saturating_sub(self.used as u64)
    }

    pub fn is_on_device(&self, span: &Span) -> bool {
        let mapping = self.mappings.range(..=span.start).next_back();
        mapping.is_some_and(|(start, &(bytes, kind))| kind != Kind::Host && span.end <= start + bytes)
    }
}
