//! A layout's price, term by term.

use std::fmt::{self, Display};

use profile_agent_core::job::{Layout, Workload};
use profile_agent_core::units::{MIB, NS_PER_S};
use serde::Serialize;

use super::RestsOn;

/// Declares a struct of terms that add up, each known by its field's name.
macro_rules! terms {
    ($(#[$doc:meta])* $name:ident { $($(#[$field_doc:meta])* $field:ident),+ $(,)? }) => {
        $(#[$doc])*
        #[derive(Clone, Copy, Debug, Default, PartialEq)]
        pub struct $name { $($(#[$field_doc])* pub $field: f64),+ }

        impl $name {
            pub fn named(&self) -> Vec<(&'static str, f64)> {
                vec![$((stringify!($field), self.$field)),+]
            }

            pub fn total(&self) -> f64 {
                0.0 $(+ self.$field)+
            }
        }
    };
}

terms! {
    /// Where a stage's time goes in one step, in nanoseconds.
    TimeTerms {
        forward,
        backward,
        recompute,
        /// Tensor, sequence, context and expert communication, where a model tells it from compute.
        collectives,
        /// Between pipeline stages.
        transfers,
        /// Waiting for other stages.
        bubble,
        /// What overlap leaves of gradient reduction and parameter gathering.
        gradient_sync,
        optimizer,
        /// What measured runs show beyond the other terms. It may be negative.
        correction,
    }
}

terms! {
    /// What a stage holds at its peak, in bytes.
    MemoryTerms {
        weights,
        gradients,
        optimizer,
        /// Of all micro-batches in flight.
        activations,
        /// The layer being recomputed.
        recompute,
        masks,
        /// Short-lived tensors and communication buffers.
        working,
        /// Held by the allocator and not in use.
        reserve,
        /// What measured runs show beyond the other terms. It may be negative.
        correction,
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct StageEstimate {
    pub time: TimeTerms,
    pub memory: MemoryTerms,
}

/// What a figure rests on.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Basis {
    /// This very layout ran.
    Measured,
    /// Every dimension lies within what was measured.
    Interpolated,
    /// Some dimension lies outside what was measured, or nothing was.
    Extrapolated,
}

impl Display for Basis {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        self.serialize(out)
    }
}

/// One block's cost for one micro-batch, without recompute.
#[derive(Clone, Debug, PartialEq)]
pub struct BlockEstimate {
    pub path: String,
    pub forward_ns: f64,
    pub backward_ns: f64,
    pub activation_bytes: Option<f64>,
}

/// How sure a model is.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Confidence {
    pub basis: Basis,
    /// Of the step time.
    pub time: Spread,
    /// The part of that which a run would settle, as the rest differs from run to run.
    pub learnable_time: Spread,
    /// Of the fullest stage's memory.
    pub memory: Spread,
}

/// The scale of the error in a figure's logarithm.
///
/// That scale is itself learnt from few runs, and some runs are disturbed, so errors are taken to
/// follow Student's t with four degrees of freedom.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Spread(pub f64);

impl Spread {
    /// The 95th percentile of that distribution.
    const T_95: f64 = 2.132;
    /// No chance changes beyond this many scales, and an infinite one would give no number.
    const FARTHEST_T: f64 = 1e6;

    /// The 90% interval around a predicted figure.
    pub fn interval(self, predicted: f64) -> [f64; 2] {
        [-Self::T_95, Self::T_95].map(|side| predicted * (side * self.0).exp())
    }

    /// The chance that the real figure is below `bound`.
    pub fn chance_below(self, predicted: f64, bound: f64) -> f64 {
        let t = ((bound.max(0.0) / predicted).ln() / self.0).clamp(-Self::FARTHEST_T, Self::FARTHEST_T);
        // With four degrees of freedom, the distribution function has this closed form.
        let x = t / (4.0 + t * t).sqrt();
        0.5 + 0.25 * x * (3.0 - x * x)
    }

    /// The expected amount by which the real figure's logarithm is below that of `bound`.
    pub fn expected_shortfall(self, predicted: f64, bound: f64) -> f64 {
        let t = (bound / predicted).ln() / self.0;
        // This is the integral of x times the density, from `t` upwards.
        let tail_moment = 0.5 * (1.0 + t * t / 4.0).powf(-1.5);
        self.0 * (t * self.chance_below(predicted, bound) + tail_moment)
    }
}

#[derive(Clone, Debug, PartialEq)]
pub struct Estimate {
    /// With its layer list filled in.
    pub layout: Layout,
    pub stages: Vec<StageEstimate>,
    /// What a device needs beside its allocator: the runtime and its communication buffers.
    pub outside_bytes: f64,
    /// Left free for what the model may have missed.
    pub margin_bytes: f64,
    /// The layout ran under this memory limit, which settles any limit as high.
    pub ran_within_bytes: Option<f64>,
    /// The layout ran out of memory under this limit, which settles any limit as low.
    pub failed_within_bytes: Option<f64>,
    /// This very layout was rehearsed, with no device or on one.
    pub is_rehearsed: bool,
    pub rests_on: RestsOn,
    pub confidence: Option<Confidence>,
}

impl Estimate {
    pub fn step_ns(&self) -> f64 {
        self.stages.iter().map(|stage| stage.time.total()).fold(0.0, f64::max)
    }

    /// The allocator's peak on the fullest stage.
    pub fn memory_bytes(&self) -> f64 {
        self.stages.iter().map(|stage| stage.memory.total()).fold(0.0, f64::max)
    }

    /// The stage that holds most, and what it holds; of several, the first.
    pub fn fullest_stage(&self) -> Option<(usize, MemoryTerms)> {
        let stages = self.stages.iter().map(|stage| stage.memory).enumerate();
        stages.rev().max_by(|a, b| a.1.total().total_cmp(&b.1.total()))
    }

    /// The peak, what lies outside the allocator, and the margin.
    pub fn predicted_need_bytes(&self) -> f64 {
        self.memory_bytes() + self.outside_bytes + self.margin_bytes
    }

    /// What must stay within the memory limit. Runs overrule the prediction: it is more than any known limit
    /// that the layout failed under, and no more than one that it ran under.
    pub fn needed_bytes(&self) -> f64 {
        let at_least = self.failed_within_bytes.filter(|bytes| bytes.is_finite()).map_or(0.0, just_over);
        self.predicted_need_bytes().max(at_least).min(self.ran_within_bytes.unwrap_or(f64::INFINITY))
    }

    /// [`Self::needed_bytes`], where a failure under an unknown limit counts as one under `limit_bytes`.
    pub fn needed_under(&self, limit_bytes: f64) -> f64 {
        let has_failed = self.failed_within_bytes.is_some_and(f64::is_infinite);
        let at_least = if has_failed { just_over(limit_bytes) } else { 0.0 };
        self.needed_bytes().max(at_least).min(self.ran_within_bytes.unwrap_or(f64::INFINITY))
    }

    pub fn fits(&self, limit_bytes: f64) -> bool {
        self.needed_under(limit_bytes) <= limit_bytes
    }

    /// Whether a run or a rehearsal has shown anything of this layout's memory.
    pub fn has_run(&self) -> bool {
        self.is_rehearsed || self.ran_within_bytes.or(self.failed_within_bytes).is_some()
    }

    pub fn is_timed(&self) -> bool {
        self.confidence.is_some_and(|confidence| confidence.basis == Basis::Measured)
    }

    /// `None` when the sequence length is unknown.
    pub fn tokens_per_device_per_s(&self, workload: &Workload) -> Option<f64> {
        let tokens = f64::from(workload.sample_tokens()?) * f64::from(workload.global_batch_size);
        Some(tokens / f64::from(workload.cluster.devices) / (self.step_ns() / NS_PER_S))
    }
}

/// The least that shows as more in whole MiB.
fn just_over(bytes: f64) -> f64 {
    bytes + MIB
}
