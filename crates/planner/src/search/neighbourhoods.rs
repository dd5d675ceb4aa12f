//! Which grids lie near which, for a search that cannot price them all.

use std::collections::{BTreeMap, BTreeSet};

use profile_agent_core::job::{Dimension, Layout};

/// The dimensions that share out the devices. Grids that agree on them are a family.
const SHARING: [Dimension; 4] = [Dimension::Tp, Dimension::Cp, Dimension::Pp, Dimension::Ep];
/// Those that vary within a family.
const TUNING: [Dimension; 5] =
    [Dimension::Mbs, Dimension::Vpp, Dimension::Etp, Dimension::Sp, Dimension::DistOpt];
/// A grid's neighbours in one dimension are so many values above it, and as many below.
const REACH: usize = 2;

type Family = [u32; SHARING.len()];

pub(super) struct Neighbourhoods<'g> {
    families: BTreeMap<Family, Vec<&'g Layout>>,
}

fn family_of(grid: &Layout) -> Family {
    SHARING.map(|dimension| grid.get(dimension))
}

impl<'g> Neighbourhoods<'g> {
    pub fn new(grids: &'g [Layout]) -> Self {
        let mut families: BTreeMap<Family, Vec<&Layout>> = BTreeMap::new();
        for grid in grids {
            families.entry(family_of(grid)).or_default().push(grid);
        }
        Self { families }
    }

    /// Of each family, and each size of its experts, the grid that needs least memory among those allowed.
    /// Where that does not fit, none of the others does.
    pub fn leanest(&self, is_allowed: impl Fn(&Layout) -> bool) -> Vec<&'g Layout> {
        let mut leanest = Vec::new();
        for family in self.families.values() {
            let least_mbs = family.iter().map(|grid| grid.mbs).min();
            let mut grids: Vec<&Layout> =
                family.iter().copied().filter(|grid| Some(grid.mbs) == least_mbs).collect();
            grids.sort_by_key(|grid| (grid.etp, !grid.dist_opt, !grid.sp, grid.vpp));
            for alike in grids.chunk_by(|a, b| a.etp == b.etp) {
                leanest.extend(alike.iter().find(|grid| is_allowed(grid)));
            }
        }
        leanest
    }

    /// The grids of its family that differ from `centre` a little in one dimension, and the most similar grid
    /// of each family that differs in one.
    pub fn around(&self, centre: &Layout) -> Vec<&'g Layout> {
        let own = family_of(centre);
        let mut near = Vec::new();
        for (family, grids) in &self.families {
            match family.iter().zip(own).filter(|(a, b)| **a != *b).count() {
                0 => near.extend(TUNING.iter().flat_map(|dimension| along(grids, centre, *dimension))),
                1 => near.extend(grids.iter().min_by_key(|grid| distance(grid, centre))),
                _ => {}
            }
        }
        near
    }
}

/// The nearest grids that differ from `centre` in this dimension alone.
fn along<'g>(grids: &[&'g Layout], centre: &Layout, dimension: Dimension) -> Vec<&'g Layout> {
    let is_in_line = |grid: &&Layout| {
        TUNING.iter().all(|&other| other == dimension || grid.get(other) == centre.get(other))
    };
    let mut line: Vec<&Layout> = grids.iter().copied().filter(is_in_line).collect();
    // Few depths of virtual stages are legal, so the nearest ones may all be refused.
    if dimension != Dimension::Vpp {
        let values: BTreeSet<u32> = line.iter().map(|grid| grid.get(dimension)).collect();
        let own = centre.get(dimension);
        let lowest = values.range(..own).rev().take(REACH).last().map_or(own, |value| *value);
        let highest = values.range(own + 1..).take(REACH).last().map_or(own, |value| *value);
        line.retain(|grid| (lowest..=highest).contains(&grid.get(dimension)));
    }
    line
}

/// How unlike two grids are tuned. Sharded sequences and whole experts count as alike at any `tp`.
fn distance(grid: &Layout, centre: &Layout) -> u32 {
    let shards_sequence = |grid: &Layout| grid.sp || grid.tp == 1;
    let has_whole_experts = |grid: &Layout| grid.get(Dimension::Etp) == 1;
    grid.mbs.abs_diff(centre.mbs)
        + grid.vpp.abs_diff(centre.vpp)
        + u32::from(shards_sequence(grid) != shards_sequence(centre))
        + u32::from(has_whole_experts(grid) != has_whole_experts(centre))
        + u32::from(grid.dist_opt != centre.dist_opt)
}
