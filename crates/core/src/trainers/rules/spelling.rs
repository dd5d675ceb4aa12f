//! The ways in which flags can put layers on stages, most fitting first.
//!
//! These are proposals. `placement` reads each back, and takes the first that does what is wanted.

use std::collections::{BTreeMap, BTreeSet};

use super::original::{LLM, NEWEST_MEGATRON, Original};
use crate::job::{MAX_LAYERS, Trainers, even_split};
use crate::trainers::stages::interleaved;
use crate::trainers::table::{Flag, flag};

/// The stages that a layout asks for.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Wanted {
    pub pp: u32,
    pub vpp: u32,
    /// Real layers on each stage. Empty leaves them free.
    pub list: Vec<u32>,
    /// The job runs under DualPipeV, and still can if its layers make two equal chunks on each stage.
    pub may_fold: bool,
}

pub(super) struct Spelling {
    pub flags: BTreeMap<Flag, String>,
    /// The layers with the no-op ones.
    pub total: u32,
    /// Those that parse the flags and follow them.
    pub trainers: Trainers,
}

pub(super) struct Speller<'a> {
    pub original: &'a Original<'a>,
    pub wanted: &'a Wanted,
    pub layers: u32,
    pub is_folded: bool,
}

/// The job's flags that count the embedding or the loss as a layer.
pub(super) fn counted_ends(original: &Original) -> impl Iterator<Item = Flag> {
    let ends = [flag::ACCOUNT_FOR_EMBEDDING_IN_PIPELINE_SPLIT, flag::ACCOUNT_FOR_LOSS_IN_PIPELINE_SPLIT];
    ends.into_iter().filter(|flag| original.has(*flag))
}

impl Speller<'_> {
    pub fn proposals(&self) -> Vec<Spelling> {
        let Wanted { pp, vpp, .. } = *self.wanted;
        let is_free = self.wanted.list.is_empty();
        let list = if is_free { even_split(self.layers, pp) } else { self.wanted.list.clone() };
        let is_padded = self.original.padded_layers().is_some();
        let least_total = self.layers.next_multiple_of(self.chunks());
        let mut proposals = Vec::new();
        if self.original.always_lists_layers {
            proposals.push(self.layer_list(&list));
        }
        proposals.extend([self.with_counted_ends(), self.plain()]);
        if is_padded {
            proposals.push(self.old_padding().filter(|old| old.total == least_total));
            proposals.push(
                self.padding_at_the_end().filter(|_| least_total - self.layers < least_total / self.chunks()),
            );
        }
        // Free virtual stages are equal ones, unless the job has already found a way round that.
        let has_string = self.original.has(flag::PIPELINE_MODEL_PARALLEL_LAYOUT);
        if !self.is_folded && (vpp == 1 || !is_free || has_string) {
            if has_string {
                proposals.push(self.layout_string(&list));
            }
            proposals.extend([self.layer_list(&list), self.first_and_last(&list), self.layout_string(&list)]);
        }
        if is_free && vpp == 1 && !self.is_folded && !is_padded {
            proposals.push(self.first_and_last(&self.most_even_with_equal_middle()));
        }
        if is_padded || !is_free || (vpp == 1 && !self.is_folded) {
            proposals.extend([
                self.padding_in_each_chunk(&list),
                self.old_padding(),
                self.padding_at_the_end(),
            ]);
        }
        proposals.into_iter().flatten().filter(|spelling| spelling.total <= MAX_LAYERS).collect()
    }

    fn chunks(&self) -> u32 {
        self.wanted.pp * if self.is_folded { 2 } else { self.wanted.vpp }
    }

    /// Equal chunks of `slots` in all, with these further flags.
    fn equal_chunks(
        &self,
        slots: u32,
        further: impl IntoIterator<Item = (Flag, String)>,
    ) -> Option<BTreeMap<Flag, String>> {
        let mut flags = BTreeMap::from_iter(further);
        let vpp = self.wanted.vpp;
        // MindSpeed's schedules read the length of a chunk, and fail where only their number is given.
        let counts_chunks = self.original.has(flag::NUM_VIRTUAL_STAGES_PER_PIPELINE_RANK)
            && !flags.contains_key(&flag::NOOP_LAYERS);
        if vpp > 1 && counts_chunks {
            flags.insert(flag::NUM_VIRTUAL_STAGES_PER_PIPELINE_RANK, vpp.to_string());
        } else if vpp > 1 {
            flags.insert(flag::NUM_LAYERS_PER_VIRTUAL_PIPELINE_STAGE, (slots / self.chunks()).to_string());
        }
        slots.is_multiple_of(self.chunks()).then_some(flags)
    }

    fn plain(&self) -> Option<Spelling> {
        Some(Spelling {
            flags: self.equal_chunks(self.layers, [])?,
            total: self.layers,
            trainers: Trainers::ALL,
        })
    }

    fn with_counted_ends(&self) -> Option<Spelling> {
        let ends: Vec<_> = counted_ends(self.original).map(|flag| (flag, String::new())).collect();
        if ends.is_empty() || self.wanted.pp == 1 || self.is_folded {
            return None;
        }
        let flags = self.equal_chunks(self.layers + ends.len() as u32, ends)?;
        Some(Spelling { flags, total: self.layers, trainers: Trainers::ALL })
    }

    fn padded(&self, noop: BTreeSet<u32>) -> Option<Spelling> {
        let total = self.layers + noop.len() as u32;
        let flags = self.equal_chunks(total, [(flag::NOOP_LAYERS, comma_list(&noop))])?;
        (!noop.is_empty()).then_some(Spelling { flags, total, trainers: Trainers::MINDSPEED })
    }

    fn old_padding(&self) -> Option<Spelling> {
        let mut spelling = self.padded(self.original.stages.as_ref()?.noop.clone())?;
        // The user's own order stays.
        spelling.flags.insert(flag::NOOP_LAYERS, self.original.value(flag::NOOP_LAYERS)?.to_owned());
        Some(spelling)
    }

    /// No real layer changes its number under this padding.
    fn padding_at_the_end(&self) -> Option<Spelling> {
        self.padded((self.layers..self.layers.next_multiple_of(self.chunks())).collect())
    }

    fn padding_in_each_chunk(&self, list: &[u32]) -> Option<Spelling> {
        let mut real = interleaved(list, self.chunks() / self.wanted.pp);
        if self.is_folded {
            real[list.len()..].reverse();
        }
        let length = real.iter().copied().max()?;
        let gaps = (0..).zip(real).flat_map(|(chunk, real)| chunk * length + real..(chunk + 1) * length);
        self.padded(gaps.collect())
    }

    fn layer_list(&self, list: &[u32]) -> Option<Spelling> {
        let is_possible = self.wanted.pp > 1 && self.wanted.vpp == 1 && !self.is_folded && !list.contains(&0);
        let flags = BTreeMap::from([(flag::NUM_LAYER_LIST, comma_list(list))]);
        is_possible.then_some(Spelling { flags, total: self.layers, trainers: LLM })
    }

    fn first_and_last(&self, list: &[u32]) -> Option<Spelling> {
        let vpp = self.wanted.vpp;
        let [first, middle @ .., last] = list else { return None };
        let is_possible = middle.windows(2).all(|pair| pair[0] == pair[1])
            && list.iter().all(|&layers| layers > 0 && layers.is_multiple_of(vpp));
        // MindSpeed-LLM's checkpoint converter does not know these flags, and it has a list of its own.
        if !is_possible || self.original.trainers == LLM {
            return None;
        }
        let mut flags = BTreeMap::from([(flag::DECODER_FIRST_PIPELINE_NUM_LAYERS, first.to_string())]);
        // Before 0.13, Megatron-LM divides by the number of stages that neither flag covers.
        if !middle.is_empty() {
            flags.insert(flag::DECODER_LAST_PIPELINE_NUM_LAYERS, last.to_string());
        }
        let mut trainers = Trainers::MEGATRON | Trainers::MINDSPEED;
        if vpp > 1 {
            flags.insert(flag::NUM_VIRTUAL_STAGES_PER_PIPELINE_RANK, vpp.to_string());
            trainers = Trainers::MEGATRON;
        }
        Some(Spelling { flags, total: self.layers, trainers })
    }

    fn most_even_with_equal_middle(&self) -> Vec<u32> {
        let pp = self.wanted.pp;
        let middle_stages = pp.saturating_sub(2);
        let rounded_up = self.layers.div_ceil(pp);
        let leaves_both_ends = self.layers >= rounded_up * middle_stages + 2;
        let middle = if leaves_both_ends { rounded_up } else { self.layers / pp };
        let ends = even_split(self.layers - middle * middle_stages, 2);
        [ends[0]]
            .into_iter()
            .chain(std::iter::repeat_n(middle, middle_stages as usize))
            .chain([ends[1]])
            .collect()
    }

    fn layout_string(&self, list: &[u32]) -> Option<Spelling> {
        let spell = |layers: &u32| if *layers > 0 { format!("t*{layers}") } else { String::new() };
        let chunks: Vec<String> = interleaved(list, self.wanted.vpp).iter().map(spell).collect();
        let predictions = self.original.count(flag::MTP_NUM_LAYERS).unwrap_or(0).min(MAX_LAYERS);
        let text = format!("E{}{}L", chunks.join("|"), "m".repeat(predictions as usize));
        // Only the newest releases of MindSpeed have the flag, so it takes the job's own use to show one.
        let is_in_use = self.original.has(flag::PIPELINE_MODEL_PARALLEL_LAYOUT);
        (self.wanted.pp > 1).then(|| Spelling {
            flags: BTreeMap::from([(flag::PIPELINE_MODEL_PARALLEL_LAYOUT, text)]),
            total: self.layers,
            trainers: if is_in_use { Trainers::ALL } else { NEWEST_MEGATRON },
        })
    }
}

pub(super) fn comma_list<'a>(items: impl IntoIterator<Item = &'a u32>) -> String {
    items.into_iter().map(u32::to_string).collect::<Vec<_>>().join(",")
}
