//! When each pipeline stage finishes under MindSpeed's DualPipeV, which lays the chunks down the stages and back up.

use super::schedule::ChunkTimes;

/// So many micro-batches for each stage bring the schedule to its steady state. Further ones are not played.
const PLAYED_A_STAGE: usize = 4;

/// The stage of a chunk, by its place in the model. Only a folded pipeline turns back at its last stage.
pub fn stage_of_chunk(chunk: usize, stages: usize, is_folded: bool) -> usize {
    if is_folded && chunk >= stages { 2 * stages - 1 - chunk } else { chunk % stages }
}

/// Chunks in model order: stage `i` has chunk `i`, and chunk `2·stages − 1 − i`.
#[derive(Clone, Copy, Debug)]
pub struct FoldedSchedule<'a> {
    pub chunks: &'a [ChunkTimes],
    /// For each chunk, the end of its backward pass that can wait until the gradient has been sent on.
    pub deferred_ns: &'a [f64],
    /// `--dualpipev-dw-detach` defers that part in the last passes too.
    pub defers_at_end: bool,
}

#[derive(Clone, Copy)]
enum Pass {
    Forward(usize),
    Backward(usize),
    /// The gradient leaves before those of the weights are computed.
    SplitBackward(usize),
}

impl FoldedSchedule<'_> {
    fn stages(&self) -> usize {
        self.chunks.len() / 2
    }

    /// The slowest stage's work on one micro-batch.
    fn slowest_load(&self) -> f64 {
        let both_passes = |chunk: &ChunkTimes| chunk.forward_ns + chunk.backward_ns;
        let pairs = self.chunks.iter().zip(self.chunks.iter().rev());
        pairs.map(|(down, up)| both_passes(down) + both_passes(up)).fold(0.0, f64::max)
    }

    /// The trainer's phases need so many.
    pub fn fewest_micro_batches(&self) -> usize {
        2 * self.stages() - 1
    }

    /// When each stage ends its last backward pass.
    pub fn finish_ns(&self, micro_batches: u32) -> Vec<f64> {
        let played =
            (micro_batches as usize).clamp(self.fewest_micro_batches(), PLAYED_A_STAGE * self.stages());
        let rest_ns = (f64::from(micro_batches) - played as f64) * self.slowest_load();
        self.play_each(played, |_, _, _| {}).into_iter().map(|end| end + rest_ns).collect()
    }

    /// A stage's passes in the order of `generate_dualpipev_schedule`.
    fn program(&self, stage: usize, micro_batches: usize) -> Vec<Pass> {
        use Pass::{Backward, Forward, SplitBackward};
        let (down, up) = (stage, self.chunks.len() - 1 - stage);
        let later = self.stages() - stage - 1;
        let steady = micro_batches + stage + 1 - 2 * self.stages();
        let last = if self.defers_at_end { SplitBackward(down) } else { Backward(down) };
        let phases: [(usize, &[Pass]); 7] = [
            (2 * later, &[Forward(down)]),
            (stage + 1, &[Forward(down), Forward(up)]),
            (later, &[SplitBackward(up), Forward(up)]),
            (steady, &[Forward(down), Backward(up), Forward(up), Backward(down)]),
            (later, &[Backward(up), Forward(up), Backward(down)]),
            (stage + 1, &[Backward(up), Backward(down)]),
            (later, &[last]),
        ];
        phases.into_iter().flat_map(|(count, passes)| passes.repeat(count)).collect()
    }

    /// Tells `visit` each pass: its chunk, whether it is backward, and its end. Returns when each stage finishes.
    pub fn play_each(&self, micro_batches: usize, mut visit: impl FnMut(usize, bool, f64)) -> Vec<f64> {
        let stages = self.stages();
        let programs: Vec<_> = (0..stages).map(|stage| self.program(stage, micro_batches)).collect();
        let mut progress = Progress {
            outputs: vec![Vec::with_capacity(micro_batches); self.chunks.len()],
            gradients: vec![Vec::with_capacity(micro_batches); self.chunks.len()],
        };
        let (mut places, mut clocks) = (vec![0; stages], vec![0.0; stages]);
        // The stages take turns down the pipeline and up again, each until it has to wait for another.
        let mut has_moved = true;
        while has_moved {
            has_moved = false;
            for stage in (0..stages).chain((0..stages).rev()) {
                while let Some(&pass) = programs[stage].get(places[stage])
                    && let Some(end_ns) = self.run(pass, clocks[stage], &mut progress)
                {
                    let (Pass::Forward(chunk) | Pass::Backward(chunk) | Pass::SplitBackward(chunk)) = pass;
                    visit(chunk, !matches!(pass, Pass::Forward(_)), end_ns);
                    clocks[stage] = end_ns;
                    places[stage] += 1;
                    has_moved = true;
                }
            }
        }
        clocks
    }

    /// Runs a pass on a stage that is free from `free_ns`, and returns when it ends. `None` while its input is missing.
    fn run(&self, pass: Pass, free_ns: f64, progress: &mut Progress) -> Option<f64> {
        let Progress { outputs, gradients } = progress;
        match pass {
            Pass::Forward(chunk) => {
                let arrival_ns = match chunk.checked_sub(1) {
                    Some(before) => {
                        outputs[before].get(outputs[chunk].len())? + self.chunks[before].flight_ns
                    }
                    None => 0.0,
                };
                let end_ns = free_ns.max(arrival_ns) + self.chunks[chunk].forward_ns;
                outputs[chunk].push(end_ns);
                Some(end_ns)
            }
            Pass::Backward(chunk) | Pass::SplitBackward(chunk) => {
                let arrival_ns = match gradients.get(chunk + 1) {
                    Some(after) => after.get(gradients[chunk].len())? + self.chunks[chunk].flight_ns,
                    None => 0.0,
                };
                let end_ns = free_ns.max(arrival_ns) + self.chunks[chunk].backward_ns;
                let deferred_ns =
                    if matches!(pass, Pass::SplitBackward(_)) { self.deferred_ns[chunk] } else { 0.0 };
                gradients[chunk].push(end_ns - deferred_ns);
                Some(end_ns)
            }
        }
    }
}

/// By chunk and micro-batch, when each result was ready to be sent.
struct Progress {
    outputs: Vec<Vec<f64>>,
    gradients: Vec<Vec<f64>>,
}
