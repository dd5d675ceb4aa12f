//! The split of layers equals brute force.

use std::ops::Range;

use profile_agent_planner::cost::{StageCosts, stage_ranges};
use profile_agent_planner::search::{fastest_split, smallest_split};
use proptest::collection::vec;
use proptest::prelude::*;

/// Times and sizes, of each layer and of what each stage has besides.
#[derive(Debug)]
struct Costs {
    layers: Vec<(u32, u32)>,
    stages: Vec<(u32, u32)>,
}

impl StageCosts for Costs {
    fn stages(&self) -> u32 {
        self.stages.len() as u32
    }

    fn layers(&self) -> u32 {
        self.layers.len() as u32
    }

    fn layers_alike(&self) -> bool {
        self.layers.iter().all(|layer| *layer == self.layers[0])
    }

    fn time_ns(&self, stage: u32, layers: Range<u32>) -> f64 {
        f64::from(
            self.stages[stage as usize].0 + layers.map(|layer| self.layers[layer as usize].0).sum::<u32>(),
        )
    }

    fn memory_bytes(&self, stage: u32, layers: Range<u32>) -> f64 {
        let kept: u32 = layers.map(|layer| self.layers[layer as usize].1).sum();
        f64::from(self.stages[stage as usize].1 + (self.stages() - stage) * kept)
    }
}

impl Costs {
    /// The slowest stage's time, and the fullest stage's memory.
    fn worst(&self, split: &[u32]) -> (f64, f64) {
        stage_ranges(split).fold((0.0, 0.0), |(time, memory), (stage, layers)| {
            (self.time_ns(stage, layers.clone()).max(time), self.memory_bytes(stage, layers).max(memory))
        })
    }
}

fn all_splits(layers: u32, stages: u32) -> Vec<Vec<u32>> {
    if stages == 0 {
        return if layers == 0 { vec![Vec::new()] } else { Vec::new() };
    }
    let with = |first| {
        all_splits(layers - first, stages - 1).into_iter().map(move |rest| [vec![first], rest].concat())
    };
    (1..=layers).flat_map(with).collect()
}

proptest! {
    #![proptest_config(super::seeded(1500))]

    #[test]
    fn splits_equal_brute_force(
        mut layers in vec((1..20u32, 1..20u32), 1..11),
        stages in vec((0..30u32, 0..30u32), 1..6),
        alike: bool,
        limit in 20..200u32,
    ) {
        if alike {
            layers = vec![layers[0]; layers.len()];
        }
        let (costs, limit) = (Costs { layers, stages }, f64::from(limit));
        let splits = all_splits(costs.layers(), costs.stages());
        let worst = || splits.iter().map(|split| costs.worst(split));
        let fastest = fastest_split(&costs, limit);
        let best_time = worst().filter(|(_, memory)| *memory < limit).map(|(time, _)| time).reduce(f64::min);
        prop_assert_eq!(fastest.as_ref().map(|split| costs.worst(split).0), best_time);
        prop_assert!(fastest.is_none_or(|split| splits.contains(&split) && costs.worst(&split).1 < limit));
        let least_memory = worst().map(|(_, memory)| memory).reduce(f64::min);
        prop_assert_eq!(smallest_split(&costs).map(|split| costs.worst(&split).1), least_memory);
    }
}
