//! What each block computes and sends for one micro-batch on one device, counted from the model's sizes.
//!
//! Nothing here knows a speed. Counts of calls and of the times that a tensor is read or written follow the
//! trainers' modules, to within a few.

mod attention;
mod ends;
mod feed_forward;
mod linear;
mod recurrent;
mod tally;

pub(super) use tally::{BlockWork, Collective, Cover, Exchange, Kernels, Part, Passes};

use super::architecture::Architecture;
use super::implementation::Implementation;
use super::layer_kind::{FeedForward, LayerKind, Mixer};
use super::projections::{DeviceShare, Projection};
use super::role::Role;
use crate::cost::{Layers, TimedKernel};

/// The calls of a plain dense layer's forward pass, which the parameters of the host's speed refer to.
pub(super) const CALLS_A_LAYER: f64 = 40.0;

const FP32_BYTES: f64 = 4.0;
/// A product takes a multiplication and an addition for each weight and token.
const FLOPS_A_WEIGHT: f64 = 2.0;
/// An unfused norm casts to fp32, squares, averages, scales, casts back and scales again.
const UNFUSED_NORM_BYTES: f64 = 28.0;
const UNFUSED_NORM_CALLS: f64 = 6.0;
/// The residual sum reads two tensors and writes one.
const RESIDUAL_TOUCHES: f64 = 3.0;
/// The calls around each half of a layer: its module, its bias, its dropout and its residual sum.
const RESIDUAL_CALLS: f64 = 4.0;
/// Hyper-connections read their streams in fp32 for a norm and a projection, and mix them before and after.
const STREAM_TOUCHES: f64 = 10.0;
const STREAM_CALLS: f64 = 30.0;

/// The time of so many calls of a kernel, where a database tells it.
pub(super) type LookUp<'a> = &'a dyn Fn(TimedKernel, f64) -> Option<f64>;

/// The work of a model's blocks. Each kind of layer is counted once, however the kinds alternate.
#[derive(Clone, Debug)]
pub(super) struct ModelWork {
    pub head: BlockWork,
    pub tail: BlockWork,
    pub kinds: Vec<BlockWork>,
    /// Each layer's place in `kinds`.
    pub layers: Layers<usize>,
}

impl ModelWork {
    pub fn new(share: DeviceShare, look_up: LookUp) -> Self {
        let counter = WorkCounter::new(share, look_up);
        let mut kinds: Vec<LayerKind> = Vec::new();
        let layers = share.model.kinds.map(|_, kind| {
            kinds.iter().position(|known| known == kind).unwrap_or_else(|| {
                kinds.push(*kind);
                kinds.len() - 1
            })
        });
        let kinds = kinds.into_iter().map(|kind| counter.layer(kind)).collect();
        Self { head: counter.head(), tail: counter.tail(), kinds, layers }
    }

    /// The output layer's products, as a multiple of the first layer's.
    pub fn output_in_layers(&self) -> f64 {
        let flops = |block: &BlockWork| {
            block.mixer.forward.kernels.flops() + block.feed_forward.forward.kernels.flops()
        };
        flops(&self.tail) / flops(&self.kinds[0])
    }
}

/// Counts the work of an architecture's blocks at one shape.
#[derive(Clone, Copy)]
pub(super) struct WorkCounter<'a> {
    share: DeviceShare<'a>,
    model: &'a Architecture,
    implementation: &'a Implementation,
    look_up: LookUp<'a>,
}

impl<'a> WorkCounter<'a> {
    pub fn new(share: DeviceShare<'a>, look_up: LookUp<'a>) -> Self {
        Self { share, model: share.model, implementation: &share.model.options.implementation, look_up }
    }

    pub fn layer(&self, kind: LayerKind) -> BlockWork {
        let projections = self.share.projections(kind);
        let is_feed_forward = |projection: &Projection| {
            projection.role.is_routed()
                || matches!(projection.role, Role::MlpIn | Role::MlpOut | Role::Router)
        };
        let (of_feed_forward, of_mixer): (Vec<_>, Vec<_>) =
            projections.into_iter().partition(is_feed_forward);
        let mut work = BlockWork::default();
        if kind.mixer != Mixer::None {
            self.norm_and_residual(&mut work);
            self.parallel_region(&mut work.mixer, &of_mixer);
            for &layer in of_mixer.iter().filter(|layer| layer.role == Role::LatentUp) {
                if self.model.saving.recomputed.latent_projections {
                    work.modules_again += self.linear(layer).forward;
                }
            }
        }
        match kind.mixer {
            Mixer::None => {}
            Mixer::Attention { window } => self.attention(&mut work, window),
            Mixer::Sparse(indexer) => self.sparse_attention(&mut work, indexer),
            Mixer::DeltaNet(net) => self.delta_net(&mut work.core, net),
            Mixer::Mamba(mamba) => self.mamba(&mut work.core, mamba),
        }
        if kind.feed_forward != FeedForward::None {
            self.norm_and_residual(&mut work);
            self.feed_forward(&mut work, &of_feed_forward);
        }
        work
    }

    fn norm_and_residual(&self, work: &mut BlockWork) {
        let hidden = self.share.hidden_bytes();
        let norm = self.norm(hidden / self.model.element);
        work.norms_again += norm;
        if self.model.saving.recomputed.norms {
            work.modules_again += norm;
        }
        work.mixer.add_elementwise(norm.times(if self.model.saving.has_post_norms { 2.0 } else { 1.0 }));
        let residual = RESIDUAL_TOUCHES * hidden + self.share.mask_bytes();
        work.mixer.add_elementwise(Kernels::moving(residual, RESIDUAL_CALLS));
        if let Some(streams) = self.implementation.residual_streams {
            let bytes = STREAM_TOUCHES * streams * FP32_BYTES * hidden / self.model.element;
            work.mixer.add_elementwise(Kernels::unfused(bytes, STREAM_CALLS));
        }
    }

    /// A norm over so many elements.
    fn norm(&self, elements: f64) -> Kernels {
        let fused = Kernels::moving(2.0 * elements * self.model.element, 1.0);
        if self.model.saving.norm_copies == 1.0 {
            fused
        } else {
            fused + Kernels::unfused(UNFUSED_NORM_BYTES * elements, UNFUSED_NORM_CALLS)
        }
    }
}
