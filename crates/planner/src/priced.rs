//! A layout's price in the units that documents have. Every document that shows a layout shows this.

use profile_agent_core::job::{Layout, Switches, Workload};
use profile_agent_core::trainers::{CheckpointOutcome, flag};
use profile_agent_core::units::{MIB, NS_PER_MS, NS_PER_S};
use serde::{Serialize, Serializer};
use serde_json::{Map, Value};

use crate::comparison::Comparison;
use crate::cost::{Basis, Estimate, RestsOn, training_flops};
use crate::problem::Problem;

const SECONDS_AN_HOUR: f64 = 3600.0;
const SECONDS_A_DAY: f64 = 86400.0;
const FLOPS_PER_TFLOP: f64 = 1e12;

#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct PricedLayout {
    #[serde(flatten, serialize_with = "with_every_size")]
    pub layout: Layout,
    /// The layout as `simulate`, `script apply` and `rehearse` take it.
    pub flags: String,
    /// The trainer's flags that it adds or drops. Unlike the layout's, these include those that it cannot keep.
    pub switches: Switches,
    pub nodes: u32,
    pub devices: u32,
    pub seq_length: Option<u32>,
    pub global_batch_size: u32,
    pub time_ms: f64,
    pub memory_mib: f64,
    /// What a device holds outside the allocator.
    pub outside_mib: f64,
    /// With what lies outside the allocator, and the margin. The layout fits when this is within the limit.
    pub needed_mib: f64,
    pub samples_per_s: f64,
    pub tokens_per_device_per_s: Option<f64>,
    /// The model's own arithmetic, without recompute.
    pub tflops_per_device: Option<f64>,
    /// That as a share of the device's peak. Times that would pass the peak are of another device, and give none.
    pub mfu: Option<f64>,
    /// The whole training, where the job says how long it is.
    pub training_steps: Option<u64>,
    pub days: Option<f64>,
    pub device_hours: Option<f64>,
    pub fits: bool,
    /// This very layout was rehearsed, with no device or on one.
    pub rehearsed: bool,
    pub rests_on: RestsOn,
    pub stage_time_ms: Vec<f64>,
    pub stage_memory_mib: Vec<f64>,
    #[serde(flatten)]
    pub intervals: Option<Intervals>,
    /// With the script, where there is one. [`crate::Baseline`] fills it in.
    #[serde(flatten)]
    pub comparison: Option<Comparison>,
    /// Empty until [`Self::with_terms`].
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub stages: Vec<StageTerms>,
}

#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct Intervals {
    pub basis: Basis,
    pub time_interval_ms: [f64; 2],
    pub memory_interval_mib: [f64; 2],
}

#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct StageTerms {
    time_ms: Map<String, Value>,
    memory_mib: Map<String, Value>,
}

impl PricedLayout {
    /// `job` is the problem's own, or another on the same devices.
    pub(crate) fn new(estimate: &Estimate, job: &Workload, problem: &Problem) -> Self {
        let time_ms = estimate.step_ns() / NS_PER_MS;
        let step_s = estimate.step_ns() / NS_PER_S;
        let memory_mib = estimate.memory_bytes() / MIB;
        let device_seconds = f64::from(job.cluster.devices) * step_s;
        let tflops_per_device = training_flops(job, &problem.evidence.profile)
            .map(|flops| flops / FLOPS_PER_TFLOP / device_seconds);
        let mfu = tflops_per_device.zip(problem.evidence.peak_tflops()).map(|(reached, peak)| reached / peak);
        let steps = training_steps(job, problem.train_tokens);
        Self {
            layout: estimate.layout.clone(),
            flags: estimate.layout.flags(),
            switches: estimate.layout.switches.clone(),
            nodes: job.cluster.devices.div_ceil(job.cluster.devices_per_node),
            devices: job.cluster.devices,
            seq_length: job.model.seq_length,
            global_batch_size: job.global_batch_size,
            time_ms,
            memory_mib,
            outside_mib: estimate.outside_bytes / MIB,
            needed_mib: estimate.needed_under(problem.limit_bytes) / MIB,
            samples_per_s: f64::from(job.global_batch_size) / step_s,
            tokens_per_device_per_s: estimate.tokens_per_device_per_s(job),
            tflops_per_device,
            mfu: mfu.filter(|share| *share <= 1.0),
            training_steps: steps.map(|steps| steps as u64),
            days: steps.map(|steps| steps * step_s / SECONDS_A_DAY),
            device_hours: steps.map(|steps| steps * device_seconds / SECONDS_AN_HOUR),
            fits: estimate.fits(problem.limit_bytes),
            rehearsed: estimate.is_rehearsed,
            rests_on: estimate.rests_on,
            stage_time_ms: estimate.stages.iter().map(|stage| stage.time.total() / NS_PER_MS).collect(),
            stage_memory_mib: estimate.stages.iter().map(|stage| stage.memory.total() / MIB).collect(),
            intervals: estimate.confidence.map(|confidence| Intervals {
                basis: confidence.basis,
                time_interval_ms: confidence.time.interval(time_ms),
                memory_interval_mib: confidence.memory.interval(memory_mib),
            }),
            comparison: None,
            stages: Vec::new(),
        }
    }

    pub(crate) fn with_switches(self, switches: Switches) -> Self {
        let flags = Layout { switches: switches.clone(), ..self.layout.clone() }.flags();
        Self { flags, switches, ..self }
    }

    /// With each stage's time and memory term by term, from the estimate that it was made of.
    pub fn with_terms(self, estimate: &Estimate) -> Self {
        let in_unit = |terms: Vec<(&str, f64)>, unit: f64| {
            terms.into_iter().map(|(name, value)| (name.to_owned(), Value::from(value / unit))).collect()
        };
        let stages = estimate.stages.iter().map(|stage| StageTerms {
            time_ms: in_unit(stage.time.named(), NS_PER_MS),
            memory_mib: in_unit(stage.memory.named(), MIB),
        });
        Self { stages: stages.collect(), ..self }
    }

    pub fn must_convert_checkpoint(&self) -> bool {
        let outcome = self.comparison.as_ref().map(|comparison| comparison.checkpoint.outcome);
        outcome == Some(CheckpointOutcome::MustConvert)
    }

    pub fn is_measured(&self) -> bool {
        self.intervals.as_ref().is_some_and(|intervals| intervals.basis == Basis::Measured)
    }
}

/// A result gives the experts' size also where that only follows `tp`.
fn with_every_size<S: Serializer>(layout: &Layout, serializer: S) -> Result<S::Ok, S::Error> {
    Layout { etp: layout.etp.or(Some(layout.tp)), ..layout.clone() }.without_switches().serialize(serializer)
}

/// The steps of the whole training. Megatron takes its length in steps or in samples, and DeepSpeed's
/// ends early at a number of tokens.
fn training_steps(job: &Workload, stated_tokens: Option<f64>) -> Option<f64> {
    let batch = f64::from(job.global_batch_size);
    let for_tokens = |tokens: f64| Some((tokens / batch / f64::from(job.sample_tokens()?)).ceil());
    if let Some(tokens) = stated_tokens {
        return for_tokens(tokens);
    }
    let for_samples = job.arguments.number(flag::TRAIN_SAMPLES).map(|samples| (samples / batch).floor());
    let steps = job.arguments.number(flag::TRAIN_ITERS).or(for_samples);
    steps.into_iter().chain(job.arguments.number(flag::TRAIN_TOKENS).and_then(for_tokens)).reduce(f64::min)
}
