//! Layers whose kind follows their number.
//!
//! No-op layers take up numbers. And MindSpeed-LLM numbers a stage's layers as if all stages were equal,
//! whatever `--num-layer-list` says. Either way the trainer builds another model and reports nothing, so
//! the kinds are worked out here for the old stages and the new ones, and compared.

use super::original::{LLM, Original};
use crate::job::MAX_LAYERS;
use crate::trainers::stages::Stages;
use crate::trainers::table::{Flag, flag};

/// A flag with fewer values than this is not taken for a list with an entry for each layer.
const SHORTEST_LIST: usize = 5;

/// How a flag tells layers apart by their number, counted from 0.
enum Kinds {
    /// The first so many differ from the rest.
    Leading(u32),
    /// Those whose number leaves this remainder differ from the rest.
    Periodic {
        period: u32,
        remainder: u32,
    },
    /// Sparse attention: from `start` on, only every `period`-th layer picks its own keys.
    SharedIndex {
        start: u32,
        period: u32,
    },
    Listed(Vec<String>),
    /// The flag's meaning is not worked out, so each layer must keep its number, and the total must stay.
    Opaque,
}

struct Pattern {
    flag: String,
    kinds: Kinds,
    /// The kind that takes something from the layer before it, and so cannot start a chunk.
    follower: Option<u32>,
    /// The trainer goes by each layer's true position for this flag, however the stages are listed.
    goes_by_position: bool,
}

pub(super) struct Numbering {
    patterns: Vec<Pattern>,
}

/// The number that each real layer gets, in the model's order.
pub(super) struct Numbers {
    of_layers: Vec<u32>,
    positions: Vec<u32>,
    total: u32,
    /// That of the last chunk's first layer. A layer that predicts further tokens gets it too.
    of_last_chunk: u32,
}

impl Numbers {
    pub fn of_plain(layers: u32) -> Self {
        Self {
            of_layers: (0..layers).collect(),
            positions: (0..layers).collect(),
            total: layers,
            of_last_chunk: 0,
        }
    }

    /// Each layer's position, which is what the user means.
    pub fn intended(stages: &Stages) -> Self {
        let total = stages.padded_layers().unwrap_or(0);
        let positions: Vec<u32> = (0..total).filter(|position| !stages.noop.contains(position)).collect();
        let of_last_chunk = total.saturating_sub(stages.chunks.last().copied().unwrap_or(0));
        Self { of_layers: positions.clone(), positions, total, of_last_chunk }
    }

    /// What the trainer makes of the stages.
    pub fn built(original: &Original, stages: &Stages) -> Self {
        let intended = Self::intended(stages);
        if original.trainers != LLM || !stages.noop.is_empty() {
            return intended;
        }
        let assumed_length = intended.total / stages.chunks.len().max(1) as u32;
        let numbers = (0..).zip(&stages.chunks).flat_map(|(chunk, layers)| {
            let start = chunk * assumed_length;
            start..start + layers
        });
        let of_last_chunk = assumed_length * (stages.chunks.len().max(1) as u32 - 1);
        Self { of_layers: numbers.collect(), of_last_chunk, ..intended }
    }
}

impl Pattern {
    fn numbers<'n>(&self, numbers: &'n Numbers) -> &'n [u32] {
        if self.goes_by_position { &numbers.positions } else { &numbers.of_layers }
    }

    fn kind(&self, number: u32) -> Option<u32> {
        Some(match &self.kinds {
            Kinds::Leading(count) => (number < *count).into(),
            Kinds::Periodic { period, remainder } => (number % period == *remainder).into(),
            Kinds::SharedIndex { start, period } => {
                (!number.saturating_sub(*start).is_multiple_of(*period)).into()
            }
            Kinds::Listed(items) => {
                let item = items.get(number as usize)?;
                items.iter().position(|other| other == item)? as u32
            }
            Kinds::Opaque => number,
        })
    }
}

impl Numbering {
    pub fn of(original: &Original) -> Self {
        let mut numbering = Self { patterns: Vec::new() };
        let above = |flag, least| original.count(flag).filter(|count| *count > least);
        for flag in [flag::FIRST_K_DENSE_REPLACE, flag::N_HASH_LAYERS] {
            if let Some(count) = above(flag, 0) {
                numbering.add(flag, Kinds::Leading(count), None);
            }
        }
        if let Some(period) = above(flag::MOE_LAYER_FREQ, 1) {
            numbering.add(flag::MOE_LAYER_FREQ, Kinds::Periodic { period, remainder: 0 }, None);
        }
        if let Some(period) = above(flag::FULL_ATTENTION_INTERVAL, 1) {
            numbering.add(
                flag::FULL_ATTENTION_INTERVAL,
                Kinds::Periodic { period, remainder: period - 1 },
                None,
            );
        }
        if original.has(flag::INTERLEAVE_SLIDING_WINDOW) {
            numbering.add(flag::INTERLEAVE_SLIDING_WINDOW, Kinds::Periodic { period: 2, remainder: 0 }, None);
        }
        // The last layer of each group uses the keys and values of the one before.
        if let Some(period) = above(flag::CLA_SHARE_FACTOR, 1) {
            numbering.add(flag::CLA_SHARE_FACTOR, Kinds::Periodic { period, remainder: period - 1 }, Some(1));
        }
        if let Some(ratios) = original.value(flag::COMPRESS_RATIOS) {
            numbering.add(
                flag::COMPRESS_RATIOS,
                Kinds::Listed(items(ratios).map(str::to_owned).collect()),
                None,
            );
        }
        numbering.add_shared_indices(original);
        numbering.add_opaque(original);
        numbering
    }

    fn add(&mut self, flag: Flag, kinds: Kinds, follower: Option<u32>) {
        let goes_by_position = [flag::INDEX_TOPK_FREQ, flag::INDEX_TOPK_PATTERN].contains(&flag);
        self.patterns.push(Pattern { flag: flag.name().to_owned(), kinds, follower, goes_by_position });
    }

    fn add_shared_indices(&mut self, original: &Original) {
        if let Some(pattern) = original.value(flag::INDEX_TOPK_PATTERN) {
            let marks = pattern.to_uppercase().replace('F', "C");
            let marks: Vec<String> = marks.matches(['C', 'S']).map(str::to_owned).collect();
            let follower = marks.iter().position(|mark| mark == "S").map(|kind| kind as u32);
            self.add(flag::INDEX_TOPK_PATTERN, Kinds::Listed(marks), follower);
            // The trainer also wants a mark for every layer.
            self.add(flag::INDEX_TOPK_PATTERN, Kinds::Opaque, None);
            return;
        }
        for (period_flag, offset_flag, usual_offset) in [
            (flag::INDEX_TOPK_FREQ, flag::INDEX_SKIP_TOPK_OFFSET, 2),
            (flag::DSA_INDEXER_TOPK_FREQ, flag::DSA_INDEXER_SKIP_TOPK_OFFSET, 0),
        ] {
            if let Some(period) = original.count(period_flag).filter(|period| *period > 1) {
                // The trainers count the offset from 1.
                let start = original.count(offset_flag).unwrap_or(usual_offset).saturating_sub(1);
                self.add(period_flag, Kinds::SharedIndex { start, period }, Some(1));
            }
        }
    }

    fn add_opaque(&mut self, original: &Original) {
        let is_expression = original.value(flag::MOE_LAYER_FREQ).is_some_and(|value| value.contains('['));
        let is_list = original.value(flag::CP_COMM_TYPE).is_some_and(|value| items(value).count() > 1);
        let counting = [
            flag::HYBRID_OVERRIDE_PATTERN,
            flag::FIRST_LAST_LAYERS_BF16,
            flag::LU_LORA_FINAL_LAYER_INDEX,
            flag::SCALE_DEPTH,
        ];
        let mut flags: Vec<Flag> = counting.into_iter().filter(|flag| original.has(*flag)).collect();
        flags.extend(is_expression.then_some(flag::MOE_LAYER_FREQ));
        flags.extend(is_list.then_some(flag::CP_COMM_TYPE));
        for flag in flags {
            self.add(flag, Kinds::Opaque, None);
        }
        // Forks have lists of their own.
        let layers = original.job.model.num_layers.unwrap_or(0) as usize;
        for (name, value) in original.job.arguments.iter() {
            if items(value).count() >= layers.max(SHORTEST_LIST) && Flag::named(name).is_none() {
                self.patterns.push(Pattern {
                    flag: name.to_owned(),
                    kinds: Kinds::Opaque,
                    follower: None,
                    goes_by_position: false,
                });
            }
        }
    }

    /// A flag under which the two numberings give different models, with the number of layers that differ.
    pub fn difference(&self, old: &Numbers, new: &Numbers) -> Option<(&str, usize)> {
        self.patterns.iter().find_map(|pattern| {
            let pairs = pattern.numbers(old).iter().zip(pattern.numbers(new));
            let changed = pairs.filter(|(old, new)| pattern.kind(**old) != pattern.kind(**new)).count();
            let has_other_total = matches!(pattern.kinds, Kinds::Opaque) && old.total != new.total;
            (changed > 0 || has_other_total).then_some((pattern.flag.as_str(), changed))
        })
    }

    /// A flag that ties the first layer of some chunk to the layer before it, and that layer's number.
    pub fn cut_group(&self, stages: &Stages) -> Option<(&str, u32)> {
        let mut starts = stages.chunk_ranges().filter(|chunk| !chunk.is_empty()).map(|chunk| chunk.start);
        starts.find_map(|start| {
            let is_cut =
                |pattern: &&Pattern| pattern.follower.is_some() && pattern.kind(start) == pattern.follower;
            let pattern = self.patterns.iter().find(is_cut).filter(|_| !stages.noop.contains(&start))?;
            Some((pattern.flag.as_str(), start))
        })
    }
}

/// Whether DeepSeek-V4's layers that predict further tokens get another base for their rotary embedding. They
/// compress nothing, but take the base of compressed layers if the layer of their number is one.
pub(super) fn changes_prediction_layers(original: &Original, old: &Numbers, new: &Numbers) -> bool {
    let Some(ratios) = original.value(flag::COMPRESS_RATIOS) else { return false };
    let is_compressed =
        |number: u32| items(ratios).nth(number as usize).is_some_and(|ratio| !["0", "1"].contains(&ratio));
    let mut layers = 0..original.count(flag::MTP_NUM_LAYERS).unwrap_or(0).min(MAX_LAYERS);
    layers.any(|layer| is_compressed(old.of_last_chunk + layer) != is_compressed(new.of_last_chunk + layer))
}

fn items(list: &str) -> impl Iterator<Item = &str> {
    list.split([',', ' ']).filter(|item| !item.is_empty())
}
