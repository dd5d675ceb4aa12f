//! Lists the layouts of a space, before their layers are split or recomputed.

use profile_agent_core::job::{Dimension, Layout, Workload, divisors};
use profile_agent_core::trainers::Rulebook;

use super::Space;

/// Unless the user asks for more: the largest micro-batch, and the fewest tokens of a sequence on a device.
const MAX_MICRO_BATCH: u32 = 64;
const MIN_CONTEXT_TOKENS: u32 = 1024;

/// The values of a dimension may depend on those before it.
const ORDER: &[Dimension] = &[
    Dimension::Tp,
    Dimension::Cp,
    Dimension::Pp,
    Dimension::Vpp,
    Dimension::Dp,
    Dimension::Sp,
    Dimension::DistOpt,
    Dimension::Mbs,
    Dimension::Ep,
    Dimension::Etp,
];

pub(super) struct Grids<'a> {
    pub workload: &'a Workload,
    pub rules: &'a Rulebook<'a>,
    pub space: &'a Space,
    /// The largest tensor-parallel size to try, unless the user asks for more.
    pub widest: u32,
    /// A layout may get switches beyond those of the space.
    pub tries_switches: bool,
}

impl Grids<'_> {
    /// Every layout whose sizes divide what they share out, or None if there are more than `most`.
    pub fn all(&self, most: usize) -> Option<Vec<Layout>> {
        let mut layouts = vec![Layout { switches: self.space.switches.clone(), ..Layout::default() }];
        for &dimension in ORDER {
            let is_searched = self.space.searches_switches && self.workload.model.num_experts.is_some();
            if dimension.is_kept_from_the_job() && self.space[dimension].is_any() && !is_searched {
                continue;
            }
            let mut longer = Vec::new();
            for layout in &layouts {
                for value in self.values(dimension, layout) {
                    let mut layout = layout.clone();
                    layout.set(dimension, value);
                    longer.push(layout);
                }
                if longer.len() > most {
                    return None;
                }
            }
            layouts = longer;
        }
        Some(layouts)
    }

    fn values(&self, dimension: Dimension, layout: &Layout) -> Vec<u32> {
        let (model, devices) = (&self.workload.model, self.workload.cluster.devices);
        let allowed = &self.space[dimension];
        // Our own bounds give way to the user's.
        let parts = |whole: u32, usual: u32| -> Vec<u32> {
            divisors(whole, if allowed.is_any() { usual } else { whole }).collect()
        };
        let mut values: Vec<u32> = match dimension {
            Dimension::Tp => parts(devices, self.widest),
            Dimension::Cp => {
                parts(devices / layout.tp, (model.seq_length.unwrap_or(0) / MIN_CONTEXT_TOKENS).max(1))
            }
            Dimension::Pp => {
                let own = self.rules.own_layout().map_or(1, |own| own.pp);
                parts(devices / (layout.tp * layout.cp), model.num_layers.unwrap_or(0).max(own))
            }
            Dimension::Vpp => self.rules.virtual_depths(layout.pp).into_iter().collect(),
            Dimension::Dp => vec![self.workload.fill(layout.clone()).dp],
            Dimension::Sp if layout.tp > 1 => vec![0, 1],
            Dimension::DistOpt if layout.dp * layout.cp > 1 => vec![0, 1],
            Dimension::DistOpt => self.sharding_of_one_replica(),
            Dimension::Mbs => match self.workload.global_batch_size.is_multiple_of(layout.dp) {
                true => parts(self.workload.global_batch_size / layout.dp, MAX_MICRO_BATCH),
                false => Vec::new(),
            },
            Dimension::Ep => {
                let sizes = divisors(model.num_experts.unwrap_or(1).max(1), devices);
                sizes.filter(|ep| (devices / layout.pp).is_multiple_of(*ep)).collect()
            }
            Dimension::Etp => {
                let own = self.workload.expert_tp(layout);
                let mut sizes = parts(devices / (layout.pp * layout.ep), devices);
                // Unless the user asks for more, the experts are whole, or sharded as attention is.
                sizes.retain(|size| !allowed.is_any() || [1, layout.tp, own].contains(size));
                sizes
            }
            Dimension::Sp | Dimension::Recompute | Dimension::SelectiveRecompute => {
                vec![0]
            }
        };
        values.retain(|value| allowed.contains(*value));
        values
    }

    /// With one replica there is nothing to shard, so the job's own setting stays. But a swapped optimizer
    /// must be a sharded one.
    fn sharding_of_one_replica(&self) -> Vec<u32> {
        let allowed = &self.space[Dimension::DistOpt];
        let is_own = self.rules.own_layout().is_some_and(|own| own.dist_opt);
        let is_needed = self.rules.depends_on_distributed_optimizer() || !self.space.switches.add.is_empty();
        if !allowed.contains(false) || (allowed.contains(true) && is_own) {
            vec![1]
        } else if is_needed || self.tries_switches {
            vec![0, 1]
        } else {
            vec![0]
        }
    }
}
