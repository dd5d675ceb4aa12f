//! How layers are spread over pipeline stages, in each of the ways that flags can say it.

use std::collections::BTreeSet;
use std::ops::Range;

use super::table::{Flag, flag};
use crate::job::{Arguments, MAX_LAYERS, even_split};

/// The longest text that a pattern with repeats may expand to.
const MAX_PATTERN: usize = 8 * MAX_LAYERS as usize;

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Stages {
    /// Real layers, without the no-op ones.
    pub layers: Option<u32>,
    pub pp: u32,
    pub vpp: u32,
    /// Real layers on each stage; empty when no flag makes the stages uneven.
    pub list: Vec<u32>,
    /// Positions of the no-op layers.
    pub noop: BTreeSet<u32>,
    /// The layers of each chunk, no-op ones included, in the model's order.
    pub chunks: Vec<u32>,
    /// DualPipeV lays the chunks down the pipeline and back up, two on each stage.
    pub is_folded: bool,
}

impl Stages {
    /// The flags that say where layers go.
    pub const FLAGS: [Flag; 10] = [
        flag::NUM_LAYER_LIST,
        flag::NOOP_LAYERS,
        flag::NUM_LAYERS_PER_VIRTUAL_PIPELINE_STAGE,
        flag::NUM_VIRTUAL_STAGES_PER_PIPELINE_RANK,
        flag::DECODER_FIRST_PIPELINE_NUM_LAYERS,
        flag::DECODER_LAST_PIPELINE_NUM_LAYERS,
        flag::PIPELINE_MODEL_PARALLEL_LAYOUT,
        flag::PIPELINE_NUM_TRANSFORMER_LAYERS,
        flag::ACCOUNT_FOR_EMBEDDING_IN_PIPELINE_SPLIT,
        flag::ACCOUNT_FOR_LOSS_IN_PIPELINE_SPLIT,
    ];

    /// The error is the flag that cannot be understood.
    pub fn read(arguments: &Arguments) -> Result<Self, Flag> {
        let total = count(arguments, flag::NUM_LAYERS)?.or(count(arguments, flag::ENCODER_NUM_LAYERS)?);
        let pp = count(arguments, flag::PIPELINE_MODEL_PARALLEL_SIZE)?.unwrap_or(1).max(1);
        let noop = BTreeSet::from_iter(numbers(arguments, flag::NOOP_LAYERS)?);
        if noop.last().is_some_and(|last| total.is_none_or(|total| *last >= total)) {
            return Err(flag::NOOP_LAYERS);
        }
        let embedding = u32::from(arguments.has(flag::ACCOUNT_FOR_EMBEDDING_IN_PIPELINE_SPLIT));
        let loss = u32::from(arguments.has(flag::ACCOUNT_FOR_LOSS_IN_PIPELINE_SPLIT));
        let slots = total.unwrap_or(0) + embedding + loss;
        let per_chunk = count(arguments, flag::NUM_LAYERS_PER_VIRTUAL_PIPELINE_STAGE)?;
        let per_stage = count(arguments, flag::NUM_VIRTUAL_STAGES_PER_PIPELINE_RANK)?;
        let vpp = per_chunk.and_then(|layers| (slots / pp).checked_div(layers)).or(per_stage);
        let vpp = vpp.unwrap_or(1).max(1);
        let mut stages = Self {
            layers: total.map(|total| total - noop.len() as u32),
            pp,
            vpp,
            list: Vec::new(),
            noop,
            chunks: Vec::new(),
            is_folded: arguments.is(flag::SCHEDULES_METHOD, "dualpipev") && pp > 1 && vpp == 1,
        };

        // No-op layers switch every other way of stating the chunks off.
        let stated = if stages.noop.is_empty() { stated_chunks(arguments, slots, pp, vpp)? } else { None };
        let is_plain = stated.is_none() && stages.noop.is_empty() && embedding + loss == 0;
        if let Some(chunks) = stated {
            stages.vpp = (chunks.len() as u32 / pp).max(1);
            stages.is_folded = false;
            stages.chunks = chunks;
        } else {
            let count = pp * if stages.is_folded { 2 } else { vpp };
            stages.chunks = even_split(slots, count);
            stages.chunks[0] = stages.chunks[0].saturating_sub(embedding);
            stages.chunks[count as usize - 1] = stages.chunks[count as usize - 1].saturating_sub(loss);
        }
        if !is_plain {
            stages.list = stages.real_layers_by_stage();
        }
        // A list of the wrong length is kept as it is, so that the rules can name that fault.
        if stages.noop.is_empty() && arguments.has(flag::NUM_LAYER_LIST) {
            stages.vpp = vpp;
            stages.list.clone_from(&stages.chunks);
        }
        Ok(stages)
    }

    pub fn padded_layers(&self) -> Option<u32> {
        self.layers.map(|layers| layers + self.noop.len() as u32)
    }

    /// The positions that each chunk holds.
    pub fn chunk_ranges(&self) -> impl Iterator<Item = Range<u32>> {
        self.chunks.iter().scan(0, |next, count| {
            *next += count;
            Some(*next - count..*next)
        })
    }

    /// How many of these positions hold a real layer.
    pub fn real_layers_in(&self, positions: Range<u32>) -> u32 {
        positions.len() as u32 - self.noop.range(positions).count() as u32
    }

    pub fn real_layers_by_stage(&self) -> Vec<u32> {
        let pp = self.pp as usize;
        let mut list = vec![0; pp];
        for (index, positions) in self.chunk_ranges().enumerate() {
            let stage = if self.is_folded && index >= pp { 2 * pp - 1 - index } else { index % pp };
            list[stage] += self.real_layers_in(positions);
        }
        list
    }

    pub fn longest_chunk(&self) -> u32 {
        self.chunks.iter().copied().max().unwrap_or(0)
    }
}

fn count(arguments: &Arguments, flag: Flag) -> Result<Option<u32>, Flag> {
    match arguments.has(flag) {
        true => arguments.count(flag).filter(|count| *count <= MAX_LAYERS).map(Some).ok_or(flag),
        false => Ok(None),
    }
}

fn numbers(arguments: &Arguments, flag: Flag) -> Result<Vec<u32>, Flag> {
    let items = arguments.value(flag).into_iter().flat_map(|list| list.split([',', ' ']));
    items.filter(|item| !item.is_empty()).map(|item| layer_count(item).ok_or(flag)).collect()
}

fn layer_count(text: &str) -> Option<u32> {
    text.parse().ok().filter(|layers| *layers <= MAX_LAYERS)
}

/// The layers of each chunk, where a flag lists them.
fn stated_chunks(arguments: &Arguments, slots: u32, pp: u32, vpp: u32) -> Result<Option<Vec<u32>>, Flag> {
    if arguments.has(flag::NUM_LAYER_LIST) {
        return numbers(arguments, flag::NUM_LAYER_LIST).map(Some);
    }
    if let Some(text) = arguments.value(flag::PIPELINE_MODEL_PARALLEL_LAYOUT) {
        return layout_string_chunks(text).map(Some).ok_or(flag::PIPELINE_MODEL_PARALLEL_LAYOUT);
    }
    if let Some(text) = arguments.value(flag::PIPELINE_NUM_TRANSFORMER_LAYERS) {
        return nested_list_chunks(text, pp).map(Some).ok_or(flag::PIPELINE_NUM_TRANSFORMER_LAYERS);
    }
    let first = count(arguments, flag::DECODER_FIRST_PIPELINE_NUM_LAYERS)?;
    let last = count(arguments, flag::DECODER_LAST_PIPELINE_NUM_LAYERS)?;
    let ends: Vec<u32> = first.into_iter().chain(last).collect();
    if ends.is_empty() {
        return Ok(None);
    }
    let middle = even_split(slots.saturating_sub(ends.iter().sum()), pp.saturating_sub(ends.len() as u32));
    let list: Vec<u32> = first.into_iter().chain(middle).chain(last).collect();
    Ok(Some(interleaved(&list, vpp)))
}

/// The layers of each chunk in the model's order, when each stage shares its own among `vpp` chunks.
pub(super) fn interleaved(list: &[u32], vpp: u32) -> Vec<u32> {
    let splits: Vec<Vec<u32>> = list.iter().map(|layers| even_split(*layers, vpp)).collect();
    (0..vpp as usize).flat_map(|round| splits.iter().map(move |split| split[round])).collect()
}

/// The layers in each chunk of Megatron-LM's layout string, such as `Et*3|(tt|)*29,m|L`.
fn layout_string_chunks(text: &str) -> Option<Vec<u32>> {
    let mut expanded = String::new();
    // Where the open bracket stands in `expanded`, and where what a `*` would repeat starts.
    let (mut group_start, mut unit_start) = (0, 0);
    let mut chars = text.chars().filter(|c| !",'\"\\".contains(*c)).peekable();
    while let Some(c) = chars.next() {
        match c {
            '(' => group_start = expanded.len(),
            ')' => unit_start = group_start,
            '*' => {
                let digits: String = std::iter::from_fn(|| chars.next_if(char::is_ascii_digit)).collect();
                let count = digits.parse::<usize>().ok().filter(|count| *count <= MAX_PATTERN)?;
                let repeated = expanded.split_off(unit_start.min(expanded.len())).repeat(count);
                expanded += &repeated;
            }
            'E' | 't' | 'm' | 'L' | '|' => {
                unit_start = expanded.len();
                expanded.push(c);
            }
            _ => return None,
        }
        if expanded.len() > MAX_PATTERN {
            return None;
        }
    }
    Some(expanded.split('|').map(|chunk| chunk.matches('t').count() as u32).collect())
}

/// The layers in each chunk of MindSpeed's list with a row for each stage, such as `[[0,1],[1,1]*3]`.
fn nested_list_chunks(text: &str, pp: u32) -> Option<Vec<u32>> {
    let text: String = text.chars().filter(|c| !c.is_whitespace() && !"'\"".contains(*c)).collect();
    let repeats = |text: &str| match text.strip_prefix('*') {
        Some(count) => layer_count(count).map(|count| count as usize),
        None => text.is_empty().then_some(1),
    };
    let mut rows: Vec<Vec<u32>> = Vec::new();
    for row in text.strip_prefix("[[")?.strip_suffix(']')?.split(",[") {
        let (items, after) = row.split_once(']')?;
        let mut chunks = Vec::new();
        for item in items.split(',') {
            let (layers, after) = item.split_at(item.find('*').unwrap_or(item.len()));
            chunks.extend(std::iter::repeat_n(layer_count(layers)?, repeats(after)?));
        }
        let copies = repeats(after)?;
        if rows.len() + copies > pp as usize || chunks.len() * pp as usize > MAX_PATTERN {
            return None;
        }
        rows.extend(std::iter::repeat_n(chunks, copies));
    }
    let depth = rows.first()?.len();
    let is_a_grid = rows.len() == pp as usize && rows.iter().all(|row| row.len() == depth);
    is_a_grid.then(|| (0..depth).flat_map(|round| rows.iter().map(move |row| row[round])).collect())
}
