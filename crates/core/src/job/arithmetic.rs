//! What holds under any trainer: a layout uses every device, layer and sequence once.

use super::{Dimension, Layout, MAX_DEVICES, MAX_GLOBAL_BATCH, MAX_LAYERS, Workload};

/// The broken rule, with its numbers: `tp 3 does not divide 8 devices`.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{0}")]
pub struct Illegal(pub String);

/// Returns [`Illegal`] with the message unless the condition holds.
macro_rules! require {
    ($holds:expr, $($message:tt)+) => {{
        let holds: bool = $holds;
        if !holds {
            return Err($crate::job::Illegal(format!($($message)+)));
        }
    }};
}
pub(crate) use require;

fn divides(factors: &[u32], whole: u32) -> bool {
    let product = factors.iter().fold(1u32, |product, &factor| product.saturating_mul(factor));
    whole.is_multiple_of(product)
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

    /// Checks that a layout can be priced as it stands. A stage may be empty only if the layer list says so.
    pub fn check_arithmetic(&self, layout: &Layout) -> Result<(), Illegal> {
        self.check_grid(layout)?;
        let &Layout { pp, vpp, .. } = layout;
        if let Some(layers) = self.model.num_layers.filter(|_| layout.num_layer_list.is_empty()) {
            require!(pp <= layers, "pp {pp} is more than the {layers} layers");
            require!(vpp <= layers / pp, "pp {pp} × vpp {vpp} is more than the {layers} layers");
        }
        Ok(())
    }

    /// [`Self::check_arithmetic`], for a layout whose layers may still be to be placed.
    pub(crate) fn check_grid(&self, layout: &Layout) -> Result<(), Illegal> {
        self.check_limits()?;
        let &Layout { tp, ep, cp, pp, vpp, dp, mbs, .. } = layout;
        let (devices, batch) = (self.cluster.devices, self.global_batch_size);
        require!(
            Dimension::sizes().all(|size| layout.get(size) > 0),
            "every parallel size and mbs must be 1 or more"
        );
        for dimension in Dimension::sizes().filter(|size| size.divides_the_job() && *size != Dimension::Vpp) {
            let (name, size) = (dimension.about().key, layout.get(dimension));
            let follows_the_others = dimension == Dimension::Dp;
            require!(
                follows_the_others || divides(&[size], devices),
                "{name} {size} does not divide {devices} devices"
            );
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
        require!(vpp == 1 || pp > 1, "vpp {vpp} needs pp above 1");
        require!(
            pp.saturating_mul(vpp) <= MAX_LAYERS,
            "pp {pp} × vpp {vpp} is more than {MAX_LAYERS} chunks"
        );
        self.check_layer_list(layout)
    }

    fn check_layer_list(&self, layout: &Layout) -> Result<(), Illegal> {
        let (pp, list) = (layout.pp, &layout.num_layer_list);
        if list.is_empty() {
            return Ok(());
        }
        let sum: u64 = list.iter().copied().map(u64::from).sum();
        require!(list.len() == pp as usize, "the layer list has {} stages, but pp is {pp}", list.len());
        match self.model.num_layers {
            Some(layers) => {
                require!(
                    sum == u64::from(layers),
                    "the layer list sums to {sum}, not to the {layers} layers"
                );
            }
            None => require!(
                (1..=u64::from(MAX_LAYERS)).contains(&sum),
                "layers must be from 1 to {MAX_LAYERS}, not {sum}"
            ),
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
