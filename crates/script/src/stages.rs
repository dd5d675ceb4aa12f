//! How layers are spread over pipeline stages, in each of the ways that flags can say it.

use std::collections::BTreeSet;

use profile_agent_core::job::{Layout, MAX_LAYERS, even_split};
pub use profile_agent_core::trainers::Stages;
use profile_agent_core::trainers::{Arguments, Flag};

use super::flags::Values;
use super::settings::{Dialect, LAYERS, number};

pub const LIST: &str = "--num-layer-list";
pub const NOOP: &str = "--noop-layers";
pub const CHUNK_LAYERS: &str = "--num-layers-per-virtual-pipeline-stage";
pub const CHUNKS: &str = "--num-virtual-stages-per-pipeline-rank";
const FIRST: &str = "--decoder-first-pipeline-num-layers";
const LAST: &str = "--decoder-last-pipeline-num-layers";
const STRING: &str = "--pipeline-model-parallel-layout";
const EMBEDDING: &str = "--account-for-embedding-in-pipeline-split";
const LOSS: &str = "--account-for-loss-in-pipeline-split";
pub const FLAGS: [&str; 9] = [LIST, NOOP, CHUNK_LAYERS, CHUNKS, FIRST, LAST, STRING, EMBEDDING, LOSS];

pub fn read(values: &Values) -> Result<Stages, Flag> {
    Arguments::from_pairs(values).stages()
}

pub fn is_even(list: &[u32]) -> bool {
    list.windows(2).all(|pair| pair[0] == pair[1])
}

/// The stage flags of a layout that has passed the arithmetic checks.
pub struct Writer<'a> {
    pub old: &'a Values,
    pub stages: &'a Stages,
    pub dialect: Dialect,
    /// Write MindSpeed's list even for equal stages.
    pub always_list: bool,
}

impl Writer<'_> {
    /// The error is the broken rule.
    pub fn flags(&self, layout: &Layout) -> Result<Vec<(&'static str, String)>, String> {
        let (pp, vpp, given) = (layout.pp, layout.vpp, &layout.num_layer_list);
        let Some(layers) = self.stages.layers.or((!given.is_empty()).then(|| given.iter().sum())) else {
            return Ok(Vec::from_iter((vpp > 1).then(|| (CHUNKS, vpp.to_string()))));
        };
        let list = if given.is_empty() { even_split(layers, pp) } else { given.clone() };
        let is_regular = is_even(&list) && layers.is_multiple_of(pp * vpp);
        let is_padded = !self.stages.noop.is_empty();
        let mut flags = Vec::new();
        let mut total = layers;
        if is_padded && (self.counts_padding().is_some() || !is_regular && (given.is_empty() || vpp > 1)) {
            let noop;
            (total, noop) = self.padding(layout, &list)?;
            flags.push((NOOP, comma_list(noop)));
        } else if !is_regular && vpp > 1 && given.is_empty() {
            return Err(format!("pp {pp} × vpp {vpp} does not divide {layers} layers"));
        } else if self.dialect == Dialect::Mindspeed {
            if !is_regular && vpp > 1 {
                return Err(format!("MindSpeed's {LIST} excludes vpp {vpp}: the stages must be equal"));
            }
            let wants_list = self.always_list || (self.old.contains_key(LIST) && !given.is_empty());
            if pp > 1 && vpp == 1 && (!is_regular || wants_list) {
                flags.push((LIST, comma_list(&list)));
            }
        } else if !is_regular {
            let middle = &list[1..list.len() - 1];
            return Ok(match vpp == 1 && is_even(middle) && !self.old.contains_key(STRING) {
                true => vec![(FIRST, list[0].to_string()), (LAST, list[list.len() - 1].to_string())],
                false => vec![(STRING, self.layout_string(&list, vpp))],
            });
        }
        if is_padded {
            flags.push((LAYERS, total.to_string()));
        }
        if vpp > 1 {
            flags.push(match self.old.contains_key(CHUNKS) {
                true => (CHUNKS, vpp.to_string()),
                false => (CHUNK_LAYERS, (total / (pp * vpp)).to_string()),
            });
        }
        Ok(flags)
    }

    /// A flag whose meaning hangs on where the no-op layers stand.
    fn counts_padding(&self) -> Option<&str> {
        let total = self.stages.padded_layers()? as usize;
        let dense = number(self.old, "--first-k-dense-replace").unwrap_or(0);
        let counts = |(name, value): &(&String, &String)| match name.as_str() {
            "--first-k-dense-replace" => self.stages.noop.first().is_some_and(|first| *first < dense),
            "--moe-layer-freq" => !matches!(value.as_str(), "1" | "-1"),
            NOOP => false,
            _ => total > 4 && value.split([',', ' ']).filter(|item| !item.is_empty()).count() >= total,
        };
        self.old.iter().find(counts).map(|(name, _)| name.as_str())
    }

    /// The padded layer count and the positions of the no-op layers.
    fn padding(&self, layout: &Layout, list: &[u32]) -> Result<(u32, BTreeSet<u32>), String> {
        let (pp, vpp, layers) = (layout.pp, layout.vpp, list.iter().sum::<u32>());
        let (old, old_total) = (&self.stages.noop, self.stages.padded_layers().unwrap_or(0));
        let chunk = list.iter().max().unwrap_or(&1).div_ceil(vpp);
        let total = chunk * pp * vpp;
        let is_free = layout.num_layer_list.is_empty();
        let leaves_layers = |chunk: u32| {
            (0..pp * vpp).all(|at| old.range(at * chunk..(at + 1) * chunk).count() < chunk as usize)
        };
        let old_fits = is_free && old_total.is_multiple_of(pp * vpp);
        if let Some(flag) = self.counts_padding() {
            return old_fits.then(|| (old_total, old.clone())).ok_or_else(|| {
                format!(
                    "{flag} counts the no-op layers, so they must stay: pp {pp} × vpp {vpp} must divide \
                     {old_total} layers, without a layer list"
                )
            });
        }
        if old_fits && old_total == total && leaves_layers(chunk) {
            return Ok((total, old.clone()));
        }
        if is_free && total - layers < chunk {
            return Ok((total, (layers..total).collect()));
        }
        let padding = |(at, real): (usize, u32)| at as u32 * chunk + real..(at as u32 + 1) * chunk;
        Ok((total, interleaved(list, vpp).into_iter().enumerate().flat_map(padding).collect()))
    }

    fn layout_string(&self, list: &[u32], vpp: u32) -> String {
        let chunks: Vec<String> = interleaved(list, vpp).iter().map(|layers| format!("t*{layers}")).collect();
        let predictions = number(self.old, "--mtp-num-layers").unwrap_or(0).min(MAX_LAYERS);
        format!("E{}{}L", chunks.join("|"), "m".repeat(predictions as usize))
    }
}

/// The layers of each chunk, in the model's order.
fn interleaved(list: &[u32], vpp: u32) -> Vec<u32> {
    let splits: Vec<Vec<u32>> = list.iter().map(|layers| even_split(*layers, vpp)).collect();
    (0..vpp as usize).flat_map(|round| splits.iter().map(move |split| split[round])).collect()
}

fn comma_list(items: impl IntoIterator<Item = impl ToString>) -> String {
    items.into_iter().map(|item| item.to_string()).collect::<Vec<_>>().join(",")
}
