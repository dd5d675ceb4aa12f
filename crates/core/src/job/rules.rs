//! The rules that make a layout legal.

use super::{Dimension, Layout, MAX_DEVICES, MAX_GLOBAL_BATCH, MAX_LAYERS, Switches, Workload};

/// The broken rule, with its numbers: `tp 3 does not divide 8 devices`.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{0}")]
pub struct Illegal(pub String);

macro_rules! require {
    ($holds:expr, $($message:tt)+) => {
        let holds: bool = $holds;
        if !holds {
            return Err(Illegal(format!($($message)+)));
        }
    };
}

fn divides(factors: &[u32], whole: u32) -> bool {
    let product = factors.iter().fold(1u32, |product, &factor| product.saturating_mul(factor));
    whole.is_multiple_of(product)
}

/// How a job with context parallelism shares attention between devices.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ContextAlgorithm {
    /// Keys and values travel round a ring.
    Ring,
    /// Heads are exchanged for sequence parts, all to all.
    Ulysses,
    /// Ulysses over this many devices, inside a ring.
    Hybrid(u32),
}

impl ContextAlgorithm {
    pub fn of(switches: &Switches) -> Self {
        let named = switches.value("--context-parallel-algo").or(switches.value("--cp-comm-type"));
        let inner = ["--ulysses-degree-in-cp", "--hierarchical-context-parallel-sizes"]
            .iter()
            .find_map(|flag| switches.value(*flag)?.split_whitespace().next()?.parse::<u32>().ok());
        match named {
            Some("ulysses_cp_algo" | "a2a") => Self::Ulysses,
            Some("hybrid_cp_algo" | "hybrid_adaptive_cp_algo" | "a2a+p2p") => {
                Self::Hybrid(inner.unwrap_or(2).max(1))
            }
            _ => Self::Ring,
        }
    }

    /// How many of `cp` devices exchange heads.
    pub fn ulysses_size(self, cp: u32) -> u32 {
        match self {
            Self::Ring => 1,
            Self::Ulysses => cp,
            Self::Hybrid(size) => size.min(cp),
        }
    }
}

impl Workload {
    /// Checks the sizes that hold for every layout against the planner's limits.
    pub fn check_limits(&self) -> Result<(), Illegal> {
        for (name, value, most) in [
            ("devices", self.cluster.devices, MAX_DEVICES),
            ("devices per node", self.cluster.devices_per_node, MAX_DEVICES),
            ("the global batch size", self.global_batch_size, MAX_GLOBAL_BATCH),
            ("layers", self.model.num_layers.unwrap_or(1), MAX_LAYERS),
        ] {
            require!((1..=most).contains(&value), "{name} must be from 1 to {most}, not {value}");
        }
        Ok(())
    }

    /// Checks what holds under any trainer: the layout uses every device, layer and sequence once.
    pub fn check_arithmetic(&self, layout: &Layout) -> Result<(), Illegal> {
        self.check_limits()?;
        let &Layout { tp, ep, cp, pp, dp, mbs, .. } = layout;
        let (devices, batch) = (self.cluster.devices, self.global_batch_size);
        require!(
            Dimension::sizes().all(|size| layout.get(size) > 0),
            "every parallel size and mbs must be 1 or more"
        );
        for (name, size) in [("tp", tp), ("pp", pp), ("cp", cp), ("ep", ep)] {
            require!(divides(&[size], devices), "{name} {size} does not divide {devices} devices");
        }
        require!(divides(&[tp, pp], devices), "tp {tp} × pp {pp} does not divide {devices} devices");
        require!(
            divides(&[tp, pp, cp], devices),
            "tp {tp} × pp {pp} × cp {cp} does not divide {devices} devices"
        );
        require!(
            devices / (tp * pp * cp) == dp,
            "tp {tp} × pp {pp} × cp {cp} × dp {dp} is not the {devices} devices"
        );
        require!(divides(&[ep, pp], devices), "ep {ep} × pp {pp} does not divide {devices} devices");
        require!(
            divides(&[dp, mbs], batch),
            "dp {dp} × mbs {mbs} does not divide the global batch size {batch}"
        );
        self.check_layers(layout)
    }

    fn check_layers(&self, layout: &Layout) -> Result<(), Illegal> {
        let (pp, vpp, list) = (layout.pp, layout.vpp, &layout.num_layer_list);
        require!(vpp == 1 || pp > 1, "vpp {vpp} needs pp above 1");
        let Some(layers) = self.model.num_layers else { return Ok(()) };
        require!(pp <= layers, "pp {pp} is more than the {layers} layers");
        require!(vpp <= layers / pp, "pp {pp} × vpp {vpp} is more than the {layers} layers");
        if !list.is_empty() {
            let sum: u64 = list.iter().copied().map(u64::from).sum();
            require!(list.len() == pp as usize, "the layer list has {} stages, but pp is {pp}", list.len());
            require!(sum == u64::from(layers), "the layer list sums to {sum}, not to the {layers} layers");
            require!(list.iter().all(|&count| count >= vpp), "every stage needs {vpp} or more layers");
        }
        Ok(())
    }

    /// Checks what Megatron and MindSpeed check at start-up. A size that is unknown breaks no rule.
    pub fn check_startup(&self, layout: &Layout) -> Result<(), Illegal> {
        self.check_arithmetic(layout)?;
        self.check_tensor(layout)?;
        self.check_context(layout)?;
        self.check_experts(layout)?;
        self.check_pipeline(layout)
    }

    fn check_tensor(&self, layout: &Layout) -> Result<(), Illegal> {
        let (model, tp) = (&self.model, layout.tp);
        for (size, name) in [
            (model.num_attention_heads, "attention heads"),
            (model.num_query_groups, "query groups"),
            (model.ffn_hidden_size, "feed-forward units"),
        ] {
            let size = size.unwrap_or(tp);
            require!(divides(&[tp], size), "tp {tp} does not divide {size} {name}");
        }
        require!(!layout.sp || tp > 1, "sp needs tp above 1");
        if let (true, Some(length)) = (layout.sp, model.seq_length) {
            let cp = layout.cp;
            require!(
                divides(&[tp, cp], length),
                "with sp, tp {tp} × cp {cp} must divide the sequence of {length}"
            );
        }
        Ok(())
    }

    fn check_context(&self, layout: &Layout) -> Result<(), Illegal> {
        let (tp, cp) = (layout.tp, layout.cp);
        if cp == 1 {
            return Ok(());
        }
        require!(self.model.flash_attention != Some(false), "cp {cp} needs flash attention");
        if let Some(length) = self.model.seq_length {
            require!(divides(&[2, cp], length), "2 × cp {cp} does not divide the sequence of {length}");
        }
        let algorithm = ContextAlgorithm::of(&self.switches);
        if let ContextAlgorithm::Hybrid(size) = algorithm {
            require!(
                size < cp && divides(&[size], cp),
                "the Ulysses degree {size} must divide cp {cp} and be smaller"
            );
        }
        if let Some(heads) = self.model.num_attention_heads {
            let size = algorithm.ulysses_size(cp);
            require!(
                divides(&[tp, size], heads),
                "tp {tp} × Ulysses size {size} does not divide {heads} attention heads"
            );
        }
        Ok(())
    }

    /// The tensor-parallel size of the experts.
    pub fn expert_tp(&self, layout: &Layout) -> u32 {
        self.switches.expert_tp().unwrap_or(layout.tp)
    }

    fn check_experts(&self, layout: &Layout) -> Result<(), Illegal> {
        let &Layout { tp, ep, pp, .. } = layout;
        let Some(experts) = self.model.num_experts.filter(|&experts| experts > 0) else {
            require!(ep == 1, "ep {ep} needs a model with experts");
            return Ok(());
        };
        let (devices, expert_tp) = (self.cluster.devices, self.expert_tp(layout));
        require!(divides(&[ep], experts), "ep {ep} does not divide {experts} experts");
        require!(tp == 1 || layout.sp, "experts with tp {tp} need sp");
        require!(
            divides(&[expert_tp, ep, pp], devices),
            "the experts' tp {expert_tp} × ep {ep} × pp {pp} does not divide {devices} devices"
        );
        if self.switches.has("--moe-tp-extend-ep") {
            require!(
                divides(&[tp, ep], experts),
                "with --moe-tp-extend-ep, tp {tp} × ep {ep} must divide {experts} experts"
            );
        } else if let Some(width) = self.model.moe_ffn_hidden_size {
            require!(
                divides(&[expert_tp], width),
                "tp {expert_tp} does not divide an expert's {width} units"
            );
        }
        Ok(())
    }

    /// The job has flags that let virtual stages differ in their layers.
    pub fn pads_stages(&self) -> bool {
        [
            "--noop-layers",
            "--pipeline-model-parallel-layout",
            "--account-for-embedding-in-pipeline-split",
            "--account-for-loss-in-pipeline-split",
        ]
        .into_iter()
        .any(|flag| self.switches.has(flag))
    }

    fn check_pipeline(&self, layout: &Layout) -> Result<(), Illegal> {
        let &Layout { pp, vpp, .. } = layout;
        let padded = self.pads_stages() && !layout.num_layer_list.is_empty();
        if vpp > 1 {
            let micro_batches = self.micro_batches(layout);
            require!(
                divides(&[pp], micro_batches),
                "with vpp, pp {pp} must divide the {micro_batches} micro-batches"
            );
            require!(
                pp > 2 || !self.switches.has("--no-overlap-p2p-communication"),
                "vpp with --no-overlap-p2p-communication needs pp above 2"
            );
            require!(
                padded || layout.num_layer_list.windows(2).all(|pair| pair[0] == pair[1]),
                "vpp needs equal stages"
            );
        }
        let Some(layers) = self.model.num_layers else { return Ok(()) };
        require!(
            vpp == 1 || padded || divides(&[pp, vpp], layers),
            "pp {pp} × vpp {vpp} does not divide {layers} layers"
        );
        let chunk = if padded { layers.div_ceil(pp * vpp) } else { layers / (pp * vpp) };
        if let Some(count) = layout.recompute.count() {
            let most = layout
                .num_layer_list
                .iter()
                .max()
                .map_or(layers.div_ceil(pp * vpp), |most| most.div_ceil(vpp));
            require!(
                (1..=most).contains(&count),
                "the recomputed layers must be from 1 to {most}, not {count}"
            );
        }
        if let Some(dense) = self.switches.number("--first-k-dense-replace").filter(|_| pp > 1) {
            let stage = chunk * vpp;
            require!(
                dense < f64::from(stage),
                "--first-k-dense-replace {dense} must be below a stage's {stage} layers"
            );
        }
        Ok(())
    }
}

/// The divisors of `whole` up to `most`, rising.
pub fn divisors(whole: u32, most: u32) -> impl Iterator<Item = u32> + Clone {
    let small: Vec<_> = (1..=whole.isqrt().min(most)).filter(|&part| whole.is_multiple_of(part)).collect();
    let large: Vec<_> = small.iter().rev().map(|part| whole / part).collect();
    small.into_iter().chain(large.into_iter().filter(move |&part| part > whole.isqrt() && part <= most))
}

/// `layers` over `parts`, as evenly as possible. The earlier parts take the remainder.
pub fn even_split(layers: u32, parts: u32) -> Vec<u32> {
    (0..parts).map(|part| layers / parts + u32::from(part < layers % parts)).collect()
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::job::{Cluster, ModelSizes};

    #[test]
    fn a_broken_rule_is_named_with_its_numbers() {
        let workload = Workload {
            model: ModelSizes {
                num_layers: Some(12),
                num_attention_heads: Some(12),
                num_query_groups: Some(4),
                seq_length: Some(1024),
                ..ModelSizes::default()
            },
            cluster: Cluster { devices: 8, devices_per_node: 8 },
            global_batch_size: 12,
            switches: ["--context_parallel_algo=ulysses_cp_algo"].into_iter().collect(),
        };
        let base = Layout { tp: 2, pp: 2, ..Layout::default() };
        let check = |layout| workload.check_startup(&workload.fill(layout));
        assert_eq!(check(base.clone()), Ok(()));
        for (layout, message) in [
            (Layout { tp: 3, ..base.clone() }, "tp 3 does not divide 8 devices"),
            (Layout { tp: 8, ..base.clone() }, "tp 8 × pp 2 does not divide 8 devices"),
            (Layout { tp: 8, pp: 1, ..base.clone() }, "tp 8 does not divide 12 attention heads"),
            (Layout { mbs: 4, ..base.clone() }, "dp 2 × mbs 4 does not divide the global batch size 12"),
            (Layout { ep: 2, ..base.clone() }, "ep 2 needs a model with experts"),
            (Layout { vpp: 4, ..base.clone() }, "pp 2 × vpp 4 does not divide 12 layers"),
            (Layout { vpp: 2, mbs: 2, ..base.clone() }, "with vpp, pp 2 must divide the 3 micro-batches"),
            (
                Layout { cp: 4, pp: 1, ..base.clone() },
                "tp 2 × Ulysses size 4 does not divide 12 attention heads",
            ),
            (
                Layout { num_layer_list: vec![6, 5], ..base.clone() },
                "the layer list sums to 11, not to the 12 layers",
            ),
        ] {
            assert_eq!(check(layout), Err(Illegal(message.to_owned())));
        }
    }
}
