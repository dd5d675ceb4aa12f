//! What repeated runs say of each layout's undisturbed step time.
//!
//! Two runs of one layout differ by a little noise. Now and then a neighbour on the network or a hot
//! device also slows a whole run, which nothing inside that run shows. A mean and its standard error would
//! take such a run at its word, so each layout gets a posterior over its true time that allows for both.
//! All times in here are logarithms, which makes a difference a share of the step.

use std::collections::BTreeMap;

use profile_agent_core::job::Layout;
use serde::Serialize;

/// The share of runs that are taken to be slowed throughout. It errs towards a busy cluster.
const DISTURBED_SHARE: f64 = 0.2;
/// The scale of the half-normal by which such a run is slowed: one in ten by more than 50%.
const DISTURBANCE: f64 = 0.25;
/// The deviations that undisturbed runs may have, each with its chance before any layout has run twice.
const NOISE_LEVELS: [(f64, f64); 4] = [(0.01, 0.5), (0.02, 0.3), (0.04, 0.15), (0.08, 0.05)];
/// A difference of more than this many deviations is not put down to noise.
pub const NOISE_REACH: f64 = 3.0;
/// The width of a cell of the grid on which posteriors are kept.
const CELL: f64 = 0.0025;
/// How far below and above a layout's fastest run its true time is sought.
const SOUGHT_BELOW: f64 = 4.0 * DISTURBANCE;
const SOUGHT_ABOVE: f64 = 0.3;
/// What an interval leaves out on each side, so that it covers 90% as the planner's do.
const TAIL: f64 = 0.05;
/// A lead counts if its interval lies above this. The fastest of several equal layouts is a little ahead by luck.
const LEAST_LEAD: f64 = 0.01;

/// A layout that has been timed at full size.
pub struct Contender {
    pub layout: Layout,
    pub runs: usize,
    /// The grid's cell that holds the first of `chances`.
    first_cell: i64,
    /// For each cell, the chance that the true time lies in it.
    chances: Vec<f64>,
    /// The same, summed up to and including each cell.
    cumulative: Vec<f64>,
}

/// How many times as fast one layout is as another.
#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
pub struct Ratio {
    #[serde(rename = "ratio")]
    pub likeliest: f64,
    /// It covers 90%.
    pub interval: [f64; 2],
}

pub struct Ranking {
    /// Fastest first.
    pub contenders: Vec<Contender>,
    /// The deviation of undisturbed runs.
    pub noise: f64,
}

impl Ranking {
    /// `timings` has the step time of each run of each layout.
    pub fn new(timings: BTreeMap<Layout, Vec<f64>>) -> Self {
        let grids: Vec<Grid> = timings.values().map(|times| Grid::new(times)).collect();
        // All layouts ran on the same cluster, so each one's repeats tell of the noise of all.
        let mut log_weights = NOISE_LEVELS.map(|(_, chance)| chance.ln());
        for grid in &grids {
            for (weight, level) in log_weights.iter_mut().zip(&grid.levels) {
                *weight += level.log_evidence;
            }
        }
        let (weights, _) = normalised(&log_weights);
        let contenders = timings.into_iter().zip(grids);
        let mut contenders: Vec<Contender> =
            contenders.map(|((layout, times), grid)| grid.contender(layout, times.len(), &weights)).collect();
        contenders.sort_by_key(Contender::median_cell);
        let noise = NOISE_LEVELS.iter().zip(weights).map(|((noise, _), weight)| noise * weight).sum();
        Self { contenders, noise }
    }

    /// Whether a run of `layout` took longer than the noise explains, given its other runs.
    pub fn is_slowed(&self, layout: &Layout, time: f64) -> bool {
        let contender = self.contenders.iter().find(|contender| contender.layout == *layout);
        contender.is_some_and(|own| own.runs > 1 && (time / own.time()).ln() > NOISE_REACH * self.noise)
    }
}

impl Contender {
    /// The likeliest undisturbed step time, in the unit of the timings.
    pub fn time(&self) -> f64 {
        (self.median_cell() as f64 * CELL).exp()
    }

    /// The share of `rival`'s likeliest step that this layout is expected to save, where it is the faster.
    /// That is what settling its time is worth.
    pub fn expected_saving(&self, rival: &Self) -> f64 {
        let bound = rival.median_cell();
        self.cells().map(|(cell, chance)| chance * (bound - cell).max(0) as f64 * CELL).sum()
    }

    /// The same for a leader, which may turn out to be slower than `rival`.
    pub fn expected_loss(&self, rival: &Self) -> f64 {
        let bound = rival.median_cell();
        self.cells().map(|(cell, chance)| chance * (cell - bound).max(0) as f64 * CELL).sum()
    }

    pub fn speed_over(&self, other: &Self) -> Ratio {
        let ratio = |share: f64| (self.lead_at(other, share) as f64 * CELL).exp();
        Ratio { likeliest: self.likeliest_speed_over(other), interval: [ratio(TAIL), ratio(1.0 - TAIL)] }
    }

    pub fn likeliest_speed_over(&self, other: &Self) -> f64 {
        other.time() / self.time()
    }

    /// Whether it is faster than `other` by more than the noise.
    pub fn beats(&self, other: &Self) -> bool {
        self.chance_of_lead_within(other, (LEAST_LEAD / CELL).round() as i64) < TAIL
    }

    /// The lead over `other`, in cells, that is not exceeded with this chance.
    fn lead_at(&self, other: &Self, share: f64) -> i64 {
        let reach = (self.chances.len() + other.chances.len()) as i64;
        let middle = other.first_cell - self.first_cell;
        let leads: Vec<i64> = (middle - reach..=middle + reach).collect();
        let index = leads.partition_point(|lead| self.chance_of_lead_within(other, *lead) < share);
        leads[index.min(leads.len() - 1)]
    }

    /// The chance that `other` is slower than this layout by `lead` cells at most.
    fn chance_of_lead_within(&self, other: &Self, lead: i64) -> f64 {
        self.cells().map(|(cell, chance)| chance * other.chance_up_to(cell + lead)).sum()
    }

    fn chance_up_to(&self, cell: i64) -> f64 {
        match usize::try_from(cell - self.first_cell) {
            Ok(index) => self.cumulative.get(index).copied().unwrap_or(1.0),
            Err(_) => 0.0,
        }
    }

    fn median_cell(&self) -> i64 {
        self.first_cell + self.cumulative.partition_point(|chance| *chance < 0.5) as i64
    }

    fn cells(&self) -> impl Iterator<Item = (i64, f64)> {
        (self.first_cell..).zip(self.chances.iter().copied())
    }
}

/// One layout's posterior under each of the [`NOISE_LEVELS`].
struct Grid {
    first_cell: i64,
    levels: Vec<Posterior>,
}

struct Posterior {
    chances: Vec<f64>,
    /// How well this level of noise explains the runs.
    log_evidence: f64,
}

impl Grid {
    fn new(times: &[f64]) -> Self {
        let times: Vec<f64> = times.iter().map(|time| time.max(f64::MIN_POSITIVE).ln()).collect();
        let fastest = times.iter().copied().fold(f64::INFINITY, f64::min);
        let first_cell = ((fastest - SOUGHT_BELOW) / CELL).round() as i64;
        let last_cell = ((fastest + SOUGHT_ABOVE) / CELL).round() as i64;
        let posterior = |(noise, _): &(f64, f64)| {
            let mut log_likelihoods = Vec::new();
            for cell in first_cell..=last_cell {
                let truth = cell as f64 * CELL;
                log_likelihoods.push(times.iter().map(|time| density(time - truth, *noise).ln()).sum());
            }
            let (chances, log_evidence) = normalised(&log_likelihoods);
            Posterior { chances, log_evidence }
        };
        Self { first_cell, levels: NOISE_LEVELS.iter().map(posterior).collect() }
    }

    fn contender(self, layout: Layout, runs: usize, weights: &[f64]) -> Contender {
        let mut chances = vec![0.0; self.levels[0].chances.len()];
        for (level, weight) in self.levels.iter().zip(weights) {
            for (chance, own) in chances.iter_mut().zip(&level.chances) {
                *chance += weight * own;
            }
        }
        let mut sum = 0.0;
        let mut cumulative = Vec::new();
        for chance in &chances {
            sum += chance;
            cumulative.push(sum);
        }
        Contender { layout, runs, first_cell: self.first_cell, chances, cumulative }
    }
}

/// The density of a run that takes `excess` longer than its layout's true time.
fn density(excess: f64, noise: f64) -> f64 {
    /// A run that is slower than any disturbance explains must not outweigh all the others.
    const FLOOR: f64 = 1e-9;
    /// With this factor, the logistic function is within 1% of the normal distribution's.
    const LOGISTIC_SCALE: f64 = 1.702;
    let normal =
        |scale: f64| (-0.5 * (excess / scale).powi(2)).exp() / (scale * std::f64::consts::TAU.sqrt());
    // The noise rounds off the half-normal's edge at zero.
    let edge = 1.0 / (1.0 + (-LOGISTIC_SCALE * excess / noise).exp());
    let disturbed = 2.0 * normal(DISTURBANCE) * edge;
    (1.0 - DISTURBED_SHARE) * normal(noise) + DISTURBED_SHARE * disturbed + FLOOR * edge + f64::MIN_POSITIVE
}

/// Chances that sum to 1 from their logarithms, and the logarithm of what they summed to.
fn normalised(logarithms: &[f64]) -> (Vec<f64>, f64) {
    let highest = logarithms.iter().copied().fold(f64::NEG_INFINITY, f64::max);
    let scaled: Vec<f64> = logarithms.iter().map(|logarithm| (logarithm - highest).exp()).collect();
    let sum: f64 = scaled.iter().sum();
    (scaled.iter().map(|chance| chance / sum).collect(), highest + sum.ln())
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The layouts differ in their micro-batch, which counts from 1.
    fn ranking(times: &[&[f64]]) -> Ranking {
        let layouts = (1..).map(|mbs| Layout { mbs, ..Layout::default() });
        Ranking::new(layouts.zip(times.iter().map(|times| times.to_vec())).collect())
    }

    fn leader_beats_second(times: &[&[f64]]) -> bool {
        let ranking = ranking(times);
        ranking.contenders[0].beats(&ranking.contenders[1])
    }

    #[test]
    fn a_lead_counts_once_a_slowed_run_cannot_explain_it() {
        assert!(!leader_beats_second(&[&[100.0], &[110.0]]));
        assert!(leader_beats_second(&[&[100.0], &[110.0, 110.5]]));
        assert!(leader_beats_second(&[&[100.0], &[200.0]]));
        assert!(!leader_beats_second(&[&[100.0, 101.0, 99.5], &[100.5, 101.5, 100.0]]));
    }

    #[test]
    fn a_slowed_run_does_not_count_against_its_layout() {
        for slowed in [120.0, 160.0, 1000.0] {
            let ranking = ranking(&[&[110.0, 110.0], &[slowed, 100.0, 100.0]]);
            let [leader, second] = &ranking.contenders[..] else { panic!() };
            let Ratio { likeliest, interval: [low, high] } = leader.speed_over(second);
            assert_eq!(leader.layout.mbs, 2);
            assert!(
                (likeliest - 1.1).abs() < 0.005 && (1.05..1.1).contains(&low) && (1.1..1.15).contains(&high)
            );
        }
    }

    #[test]
    fn the_noise_is_learnt_from_the_repeats_of_all_layouts() {
        let close: [&[f64]; 2] = [&[100.0, 100.5], &[105.0, 105.5]];
        assert!(leader_beats_second(&close));
        let scattered: [&[f64]; 2] =
            [&[200.0, 215.0, 230.0, 190.0, 208.0], &[300.0, 330.0, 280.0, 315.0, 345.0]];
        assert!(!leader_beats_second(&[close, scattered].concat()));
    }
}
