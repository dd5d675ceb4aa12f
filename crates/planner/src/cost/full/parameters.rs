//! What calibration may change, and what is believed before anything is measured.

use std::collections::BTreeMap;
use std::sync::LazyLock;

use profile_agent_core::device::DeviceKind;
use profile_agent_core::units::MIB;

use crate::device::{DeviceSpec, Hardware};

/// Positive numbers with a log-normal prior.
pub(super) trait Parameters: Copy {
    const COUNT: usize;
    const ONES: Self;
    /// Each parameter times `exp(spread · shift)`.
    fn shifted(&self, spread: &Self, shifts: &[f64]) -> Self;
    /// Each parameter times its value in `to` over that in `from`.
    fn scaled(&self, from: &Self, to: &Self) -> Self;
    fn named(&mut self) -> Vec<(&'static str, &mut f64)>;
}

#[derive(Clone, Copy, Debug)]
pub(super) struct Prior<P> {
    pub centre: P,
    /// Standard deviations of the logarithms.
    pub spread: P,
}

impl<P: Parameters> Prior<P> {
    pub fn at(&self, shifts: &[f64]) -> P {
        self.centre.shifted(&self.spread, shifts)
    }
}

/// Declares a struct of parameters, each as `name: centre, spread;`.
macro_rules! parameters {
    ($name:ident { $($(#[$doc:meta])* $field:ident: $centre:expr, $spread:expr;)+ }) => {
        #[derive(Clone, Copy, Debug, PartialEq)]
        pub(super) struct $name { $($(#[$doc])* pub $field: f64),+ }

        impl $name {
            const ACCELERATOR: Prior<Self> =
                Prior { centre: Self { $($field: $centre),+ }, spread: Self { $($field: $spread),+ } };
        }

        impl Parameters for $name {
            const COUNT: usize = [$(stringify!($field)),+].len();
            const ONES: Self = Self { $($field: 1.0),+ };

            fn named(&mut self) -> Vec<(&'static str, &mut f64)> {
                vec![$((stringify!($field), &mut self.$field)),+]
            }

            fn shifted(&self, spread: &Self, shifts: &[f64]) -> Self {
                let mut shifts = shifts.iter();
                let mut factor = |spread: f64| shifts.next().map_or(1.0, |shift| (spread * shift).exp());
                Self { $($field: self.$field * factor(spread.$field)),+ }
            }

            fn scaled(&self, from: &Self, to: &Self) -> Self {
                Self { $($field: self.$field * to.$field / from.$field),+ }
            }
        }
    };
}

// Rates are per nanosecond: 1 is a GFLOP/s or a GB/s. The centres are what a device of the
// Ascend 910B or A100 class is taken to sustain. Only `loss` was set from a table, but the spreads were
// chosen with the residuals of the measured tables in view.
parameters! {
    Speeds {
        /// Multiplies every rate of the device and its links: newer machines are faster all round.
        generation: 1.0, 0.5;
        /// The rates of products, of fused attention, and of memory.
        matmul_flops: 230e3, 0.2;
        attention_flops: 150e3, 0.3;
        memory_bytes: 1300.0, 0.3;
        /// Multiplies the time of the routed experts' products, whose sizes are ragged.
        experts: 1.2, 0.3;
        /// The time of fused attention's softmax over that of its products, at heads of 128.
        softmax: 0.3, 0.7;
        /// The shares of the bytes that cost memory time: of products' operands, and in chains of small kernels.
        operands: 1.0, 0.4;
        unfused: 0.8, 0.5;
        /// Multiplies the loss's passes over the logits, which on the A100 tables take far longer than their bytes.
        loss: 3.0, 0.4;
        /// Multiplies the times from an operator database, which stand in for the rates of arithmetic.
        operators: 1.0, 0.1;
        /// The device's fixed cost for the kernels of one layer's forward pass.
        starts_ns: 200e3, 0.7;
        /// The host's time to launch them.
        host_ns: 800e3, 0.35;
        /// What each further tensor-parallel rank adds to that, as a share: every collective waits
        /// for the slowest host.
        straggling: 0.03, 0.7;
        /// Multiplies what the device waits for the host after that has read a result.
        awaiting: 1.0, 0.7;
        /// Multiplies the embedding, the output layer and the loss.
        ends: 1.0, 0.3;
        /// One device's speed in a collective within a node.
        node_bytes: 150.0, 0.5;
        /// One device's share of its node's network.
        network_bytes: 15.0, 0.7;
        /// What each doubling of a group's nodes adds to its time, as a share: flows meet in the switches.
        congestion: 0.1, 0.7;
        /// The latency of one hop within a node, and between nodes.
        node_hop_ns: 5e3, 0.7;
        network_hop_ns: 15e3, 0.7;
        /// Of a transfer beside a kernel, the time that stays over the time that is hidden; and where one kernel does both.
        interference: 0.25, 0.7;
        fused_interference: 0.6, 0.7;
        /// Between host and device: for activations, and for the optimizer's state.
        swap_bytes: 20.0, 0.4;
        optimizer_swap_bytes: 20.0, 0.4;
        /// Multiplies the transfers between stages.
        transfers: 1.0, 0.7;
        /// Multiplies gradient reduction and parameter gathering.
        sync: 1.0, 0.7;
        /// The same again under the distributed optimizer, which trainers implement in many ways.
        sharded_sync: 1.0, 0.5;
        /// Multiplies the optimizer step.
        optimizer: 1.0, 0.6;
        /// The trainer's own work for each micro-batch on each chunk, and for each step.
        micro_batch_ns: 500e3, 1.0;
        step_ns: 3e6, 1.0;
    }
}

parameters! {
    Footprints {
        /// Multiplies weights and gradients.
        weights: 1.0, 0.05;
        /// Multiplies the optimizer's state.
        optimizer: 1.0, 0.1;
        /// Multiplies all that layers keep for backward.
        activations: 1.0, 0.3;
        /// Multiplies the part of that with the width of the hidden state.
        hidden_states: 1.0, 0.2;
        /// The share of the inputs gathered under sequence parallelism that stays allocated.
        gathered: 0.02, 1.5;
        /// A further share without a pipeline. No transfer then holds the host back, and the allocator
        /// cannot reuse a buffer until the communication stream has caught up.
        run_ahead: 0.1, 1.5;
        /// Multiplies what the embedding keeps, and the tensors between stages.
        boundary: 1.0, 0.5;
        /// Multiplies what the output layer and the loss hold.
        logits: 1.0, 0.4;
        /// The share of the logits' blocks that the allocator needs a second time, since the next
        /// micro-batch's forward pass has cut up the first ones.
        logits_again: 0.2, 1.2;
        /// Multiplies a layer's short-lived tensors.
        working: 1.0, 0.4;
        /// Buffers of data-parallel communication, as a share of the weights.
        buckets: 0.1, 1.5;
        /// The same under the distributed optimizer.
        sharded_buckets: 0.1, 1.5;
        /// Where a layout lists no split: 0 if the trainer gives its stages as many layers, and 1 if it
        /// gives them as much arithmetic, the output layer's included.
        balancing: 0.0, 0.05;
        /// The libraries' workspaces.
        fixed_bytes: 96.0 * MIB, 1.2;
        /// The allocator's unused reserve, as a share of all that is allocated.
        reserve: 0.05, 0.7;
    }
}

// The shares of a known device's peak rates that a training job sustains. They are the typical device's rates
// above, over the peaks of an Ascend 910B2 and of an A100, rounded.
const MATMUL_EFFICIENCY: f64 = 0.7;
const ATTENTION_EFFICIENCY: f64 = 0.45;
const MEMORY_EFFICIENCY: f64 = 0.75;
const NODE_LINK_EFFICIENCY: f64 = 0.77;
const NETWORK_EFFICIENCY: f64 = 0.6;

const GFLOPS_PER_TFLOPS: f64 = 1e3;
/// NVLink's bus bandwidth on an A100, in GB/s.
const TYPICAL_GPU_NODE_RATE: f64 = 230.0;

impl Speeds {
    /// The time to read or write so many bytes on the device.
    pub fn memory_ns(&self, bytes: f64) -> f64 {
        bytes / (self.memory_bytes * self.generation)
    }

    pub fn prior(hardware: &Hardware) -> Prior<Self> {
        let Prior { centre, spread } = Self::ACCELERATOR;
        match hardware {
            Hardware::Known(device) => Self::prior_of(device),
            Hardware::Typical(DeviceKind::Npu) => {
                let typical = Hardware::typical_device(DeviceKind::Npu).map(Self::prior_of);
                Prior { centre: typical.map_or(centre, |prior| prior.centre), spread }
            }
            Hardware::Typical(DeviceKind::Gpu) => {
                Prior { centre: Self { node_bytes: TYPICAL_GPU_NODE_RATE, ..centre }, spread }
            }
            Hardware::Typical(DeviceKind::Cpu) => {
                let one_core = Self {
                    matmul_flops: 60.0,
                    attention_flops: 30.0,
                    memory_bytes: 8.0,
                    node_bytes: 1.0,
                    network_bytes: 0.5,
                    node_hop_ns: 200e3,
                    network_hop_ns: 300e3,
                    ..centre
                };
                Prior { centre: one_core, spread }
            }
        }
    }

    fn prior_of(device: &DeviceSpec) -> Prior<Self> {
        // The peaks are known, so only the shares of them that a job reaches are in doubt.
        let spread = Self { generation: device.speed_spread, ..Self::ACCELERATOR.spread };
        if device.kind != DeviceKind::Npu {
            return Prior { centre: Self::from_peaks(device), spread };
        }
        // The fit has narrowed those that most of its runs depend on.
        let spread = Self {
            matmul_flops: 0.1,
            attention_flops: 0.2,
            memory_bytes: 0.2,
            node_bytes: 0.3,
            network_bytes: 0.35,
            ..spread
        };
        Prior { centre: Self::from_peaks(device).scaled(&Self::ONES, &ASCEND_FACTORS), spread }
    }

    /// A device's speeds as they follow from its peaks, with no run of it known.
    pub fn from_peaks(device: &DeviceSpec) -> Self {
        Self {
            matmul_flops: MATMUL_EFFICIENCY * device.tflops * GFLOPS_PER_TFLOPS,
            attention_flops: ATTENTION_EFFICIENCY * device.tflops * GFLOPS_PER_TFLOPS,
            memory_bytes: MEMORY_EFFICIENCY * device.memory_gb_per_s,
            node_bytes: NODE_LINK_EFFICIENCY * device.node.gb_per_s,
            network_bytes: NETWORK_EFFICIENCY * device.network_gb_per_s,
            ..Self::ACCELERATOR.centre
        }
    }

    /// How far a kind of device may be from [`Self::from_peaks`].
    pub fn spread_among_devices() -> Self {
        Self { generation: 0.0, operators: 0.0, ends: 0.0, ..Self::ACCELERATOR.spread }
    }
}

/// What multiplies [`Speeds::from_peaks`] on an Ascend device. `examples/fit_speeds.rs` writes the file.
static ASCEND_FACTORS: LazyLock<Speeds> = LazyLock::new(|| {
    let by_name: BTreeMap<&str, f64> =
        serde_json::from_str(include_str!("ascend_speeds.json")).expect("the factors are valid JSON");
    let mut factors = Speeds::ONES;
    for (name, factor) in factors.named() {
        *factor = by_name.get(name).copied().unwrap_or(1.0);
    }
    factors
});

impl Footprints {
    pub fn prior(kind: DeviceKind) -> Prior<Self> {
        let Prior { centre, spread } = Self::ACCELERATOR;
        // The CPU back end counts tensors alone.
        let exact = Self {
            gathered: 0.0,
            run_ahead: 0.0,
            logits_again: 0.0,
            buckets: 0.01,
            sharded_buckets: 0.01,
            fixed_bytes: 16384.0,
            reserve: 0.0,
            ..centre
        };
        Prior { centre: if kind == DeviceKind::Cpu { exact } else { centre }, spread }
    }
}

impl Prior<Speeds> {
    /// With blocks measured, whole runs need only settle what lies between the blocks.
    pub fn around_blocks(self, centre: Speeds) -> Self {
        let spread = Speeds {
            generation: 0.07,
            matmul_flops: 0.03,
            attention_flops: 0.03,
            memory_bytes: 0.05,
            operators: 0.03,
            starts_ns: 0.2,
            host_ns: 0.2,
            ends: 0.1,
            node_bytes: 0.2,
            node_hop_ns: 0.3,
            ..self.spread
        };
        Self { centre, spread }
    }
}

impl Prior<Footprints> {
    /// For MindSpeed, whose modules the formulas follow tensor by tensor. The reserve is the median over rehearsals of
    /// its example scripts, which set `expandable_segments`.
    pub fn under_mindspeed(self) -> Self {
        let centre = Footprints { logits_again: 0.02, reserve: 0.02, ..self.centre };
        let spread = Footprints {
            weights: 0.02,
            optimizer: 0.02,
            activations: 0.08,
            hidden_states: 0.08,
            logits: 0.1,
            reserve: 1.0,
            ..self.spread
        };
        Self { centre, spread }
    }

    /// For a trainer whose gathered inputs mostly stay allocated where there is no pipeline.
    pub fn keeping_gathered(self) -> Self {
        Self {
            centre: Footprints { run_ahead: 0.7, ..self.centre },
            spread: Footprints { run_ahead: 0.4, gathered: 1.0, ..self.spread },
        }
    }

    /// For a trainer that gives each stage as much arithmetic.
    pub fn balancing(self) -> Self {
        Self { centre: Footprints { balancing: 1.0, ..self.centre }, ..self }
    }

    /// With blocks measured, what a layer keeps is known, the gathered inputs that stay included.
    pub fn around_blocks(self) -> Self {
        let centre = Footprints { gathered: 0.0, run_ahead: self.centre.run_ahead / 5.0, ..self.centre };
        let spread =
            Footprints { activations: 0.03, hidden_states: 0.03, boundary: 0.3, logits: 0.2, ..self.spread };
        Self { centre, spread }
    }
}
