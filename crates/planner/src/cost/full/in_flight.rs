//! How much of its chunks' activations a stage holds at once.

use super::placement::StagePlacement;
use crate::cost::schedule::chunks_in_flight;

impl StagePlacement<'_> {
    /// The passes through a chunk whose activations a stage holds at its fullest.
    pub fn chunks_in_flight(&self, stage: u32) -> u32 {
        let (layout, micro_batches) = (self.layout, self.micro_batches());
        if self.is_folded() {
            return self.folded_in_flight(stage).iter().sum();
        }
        // One micro-batch's forward pass runs beside another's backward pass, and so before that has freed anything.
        let ahead = u32::from(self.costs.model.options.overlap_passes && !self.is_last(stage));
        let usual = chunks_in_flight(stage, layout.pp, layout.vpp, micro_batches);
        (usual + ahead).min(micro_batches.saturating_mul(layout.vpp))
    }

    /// Under DualPipeV a micro-batch stays in a stage's first chunk for as long as it is in the chunks after it.
    fn folded_in_flight(&self, stage: u32) -> [u32; 2] {
        [2 * self.layout.pp - stage, stage + 1].map(|count| count.min(self.micro_batches()))
    }

    /// The most that a stage holds of `kept`, which has the bytes of one micro-batch in each of its chunks.
    pub fn most_in_flight(&self, stage: u32, kept: &[f64]) -> f64 {
        let passes = self.chunks_in_flight(stage);
        match kept {
            [first, second] if self.is_folded() => {
                let [in_first, in_second] = self.folded_in_flight(stage).map(f64::from);
                in_first * first + in_second * second
            }
            [first, rest @ ..] if rest.iter().any(|other| other != first) => {
                self.most_interleaved(passes, kept)
            }
            _ => f64::from(passes) * kept[0],
        }
    }

    /// Megatron's interleaved schedule takes `pp` micro-batches through each chunk in turn: forward from the first
    /// chunk, and backward from the last. After the warm-up each forward pass follows a backward pass, so what is
    /// held changes at a steady rate until either of them moves on to another chunk.
    fn most_interleaved(&self, passes: u32, kept: &[f64]) -> f64 {
        let (group, depth) = (self.layout.pp.min(self.micro_batches()).max(1), kept.len() as u32);
        let level = |pass: u32| (pass / group % depth) as usize;
        let left_in_group = |pass: u32| group - pass % group;
        let (mut held, mut forward) = (0.0, 0);
        while forward < passes {
            let count = left_in_group(forward).min(passes - forward);
            held += f64::from(count) * kept[level(forward)];
            forward += count;
        }
        let last = self.micro_batches().saturating_mul(depth).min(passes + group * depth);
        let mut most: f64 = held;
        while forward < last {
            let backward = forward - passes;
            let count = left_in_group(forward).min(left_in_group(backward)).min(last - forward);
            held += f64::from(count) * (kept[level(forward)] - kept[kept.len() - 1 - level(backward)]);
            most = most.max(held);
            forward += count;
        }
        most
    }
}
