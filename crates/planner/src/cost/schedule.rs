//! When each pipeline stage finishes, under Megatron's 1F1B and interleaved schedules.

/// A longer schedule is not played to its end: its steady state is extended.
const MAX_PASSES: usize = 1 << 22;
/// Looking for the steady state plays the schedule several times, each time twice as long. It is tried for a
/// step of over this many times the first play's micro-batches, and goes on while the step has over this many
/// times the last play's.
const WORTH_A_SHORTCUT: usize = 6;
const WORTH_ANOTHER_PLAY: usize = 4;
/// Two paces are the same when they differ by no more than this share, which is rounding.
const SAME_PACE: f64 = 1e-12;

/// One model chunk's times for one micro-batch.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct ChunkTimes {
    pub forward_ns: f64,
    pub backward_ns: f64,
    /// The flight to the next chunk, and back from it, while both stages are free to compute.
    pub flight_ns: f64,
}

/// Chunks in model order: chunk `i` is on stage `i % stages`.
#[derive(Clone, Copy, Debug)]
pub struct PipelineSchedule<'a> {
    pub chunks: &'a [ChunkTimes],
    pub stages: usize,
}

/// The most chunks whose activations a stage holds at once.
pub fn chunks_in_flight(stage: u32, stages: u32, chunks_a_stage: u32, micro_batches: u32) -> u32 {
    let later = stages - stage - 1;
    let warm_up = if chunks_a_stage == 1 { later } else { 2 * later + (chunks_a_stage - 1) * stages };
    (warm_up + 1).min(micro_batches.saturating_mul(chunks_a_stage))
}

impl PipelineSchedule<'_> {
    fn chunks_a_stage(&self) -> usize {
        self.chunks.len() / self.stages
    }

    /// Each stage's work on one micro-batch.
    fn loads(&self) -> impl Iterator<Item = f64> {
        (0..self.stages).map(|stage| {
            self.chunks[stage..].iter().step_by(self.stages).map(|c| c.forward_ns + c.backward_ns).sum()
        })
    }

    /// The textbook formula for the whole schedule. It is exact for equal stages.
    pub fn rough_finish_ns(&self, micro_batches: u32) -> f64 {
        let (sum, slowest) =
            self.loads().fold((0.0, 0.0f64), |(sum, most), load| (sum + load, most.max(load)));
        (sum - slowest) / self.chunks_a_stage() as f64 + f64::from(micro_batches) * slowest
    }

    /// The slowest stage's work in a step.
    pub fn busy_ns(&self, micro_batches: u32) -> f64 {
        f64::from(micro_batches) * self.loads().fold(0.0, f64::max)
    }

    /// No later than the first stage ends: each stage waits for those before it, does all its work, and
    /// hands the last gradient back through them.
    pub fn least_finish_ns(&self, micro_batches: u32) -> f64 {
        let (mut way, mut least) = (0.0, 0.0f64);
        for (first, load) in self.chunks.iter().zip(self.loads()) {
            least = least.max(way + f64::from(micro_batches) * load);
            way += first.forward_ns + first.backward_ns + 2.0 * first.flight_ns;
        }
        least
    }

    /// When each stage ends its last backward pass.
    pub fn finish_ns(&self, micro_batches: u32) -> Vec<f64> {
        let (stages, count) = (self.stages, micro_batches as usize);
        let slowest = self.loads().fold(0.0, f64::max);
        let extended = |finish: Vec<f64>, ns: f64| finish.into_iter().map(|end| end + ns).collect();
        if stages == 1 {
            return vec![count as f64 * slowest];
        }
        if self.chunks_a_stage() > 1 && count % stages != 0 {
            // An unfilled last group takes as long as a full one, but for its last chunk.
            let missing = stages - count % stages;
            let saved = missing as f64 * slowest / self.chunks_a_stage() as f64;
            return extended(self.finish_ns((count + missing) as u32), -saved);
        }
        // Once the slowest stage sets the pace, every further micro-batch adds just its load.
        let mut played = 2 * stages + count % stages;
        if WORTH_A_SHORTCUT * played < count {
            let mut finish = self.play(played);
            while WORTH_ANOTHER_PLAY * played < count {
                let more = played - count % stages;
                let next = self.play(played + more);
                let pace = |stage: usize| (next[stage] - finish[stage]) / more as f64;
                let settled = (0..stages).all(|stage| (pace(stage) - slowest).abs() <= SAME_PACE * slowest);
                played += more;
                // The next play would be twice as long, with two passes for each chunk and micro-batch.
                if settled || 2 * played * 2 * self.chunks.len() > MAX_PASSES {
                    let rest = (count - played) as f64 * pace(0).max(slowest);
                    return extended(next, rest);
                }
                finish = next;
            }
        }
        self.play(count)
    }

    fn play(&self, micro_batches: usize) -> Vec<f64> {
        self.play_each(micro_batches, |_, _, _| {})
    }

    /// Plays the whole schedule, and tells `ended` each pass's chunk, whether it is a backward pass, and
    /// when it ends. With several chunks a stage, the micro-batches must be a multiple of the stages.
    pub fn play_each(&self, micro_batches: usize, mut ended: impl FnMut(usize, bool, f64)) -> Vec<f64> {
        let (stages, depth, last) = (self.stages, self.chunks_a_stage(), self.chunks.len() - 1);
        let passes = micro_batches * depth;
        // Every stage takes micro-batches in groups, one chunk at a time. So a stage's n-th forward
        // follows the n-th of the stage before it, and round the ring the one a group earlier.
        let levels: Vec<usize> = (0..passes).map(|pass| pass / stages % depth).collect();
        let mut forwards = vec![Vec::with_capacity(passes); stages];
        let mut backwards = forwards.clone();
        let mut clocks = vec![0.0f64; stages];
        // Runs a stage until it has to wait for another, and tells whether it has finished.
        let mut advance = |stage: usize| {
            let held =
                chunks_in_flight(stage as u32, stages as u32, depth as u32, micro_batches as u32) as usize;
            loop {
                let (forward, backward) = (forwards[stage].len(), backwards[stage].len());
                if backward == passes {
                    return true;
                }
                if forward < passes && forward - backward < held {
                    let chunk = levels[forward] * stages + stage;
                    let input = match (chunk, stage) {
                        (0, _) => Some(&0.0),
                        (_, 0) => forwards[stages - 1].get(forward - stages),
                        _ => forwards[stage - 1].get(forward),
                    };
                    let Some(&input) = input else { return false };
                    let flight = if chunk == 0 { 0.0 } else { self.chunks[chunk - 1].flight_ns };
                    clocks[stage] = clocks[stage].max(input + flight) + self.chunks[chunk].forward_ns;
                    forwards[stage].push(clocks[stage]);
                    ended(chunk, false, clocks[stage]);
                } else {
                    let chunk = (depth - 1 - levels[backward]) * stages + stage;
                    let gradient = match chunk == last {
                        true => Some(&0.0),
                        false if stage == stages - 1 => backwards[0].get(backward - stages),
                        false => backwards[stage + 1].get(backward),
                    };
                    let Some(&gradient) = gradient else { return false };
                    let flight = if chunk == last { 0.0 } else { self.chunks[chunk].flight_ns };
                    clocks[stage] = clocks[stage].max(gradient + flight) + self.chunks[chunk].backward_ns;
                    backwards[stage].push(clocks[stage]);
                    ended(chunk, true, clocks[stage]);
                }
            }
        };
        // The stages take turns down the pipeline and up again, as the work flows.
        let mut all_are_done = false;
        while !all_are_done {
            all_are_done = true;
            for stage in (0..stages).chain((0..stages).rev()) {
                all_are_done &= advance(stage);
            }
        }
        clocks
    }
}
