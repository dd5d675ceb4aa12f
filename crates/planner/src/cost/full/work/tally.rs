//! The units in which work is counted.

use std::ops::{Add, AddAssign};

use crate::cost::full::network::RankGroup;

/// A backward pass reads a gradient beside each tensor that the forward pass read.
const BACKWARD_FACTOR: f64 = 2.0;

/// Declares [`Kernels`], whose fields all add up and scale.
macro_rules! kernels {
    ($($(#[$doc:meta])* $field:ident),+ $(,)?) => {
        /// Kernels that run one after another on the device.
        #[derive(Clone, Copy, Debug, Default, PartialEq)]
        pub(in crate::cost::full) struct Kernels { $($(#[$doc])* pub $field: f64),+ }

        impl Kernels {
            pub fn times(self, factor: f64) -> Self {
                Self { $($field: factor * self.$field),+ }
            }
        }

        impl Add for Kernels {
            type Output = Self;

            fn add(self, other: Self) -> Self {
                Self { $($field: self.$field + other.$field),+ }
            }
        }
    };
}

kernels! {
    /// Floating-point operations: of plain products, of the routed experts' products, and of attention.
    product_flops,
    expert_flops,
    attention_flops,
    /// The scores that fused attention takes the softmax of.
    scores,
    /// Bytes read and written: by products, by other kernels, and by chains of small ones that stand for a fused one.
    operand_bytes,
    bytes,
    unfused_bytes,
    /// Those of the loss, whose tensors no cache holds.
    logit_bytes,
    /// The time of those that an operator database has. They count in none of the above.
    looked_up_ns,
    /// What the host calls to launch them all.
    calls,
    /// Those of the calls that the device waits for, since the host has just waited for a result.
    awaited_calls,
}

impl Kernels {
    pub fn moving(bytes: f64, calls: f64) -> Self {
        Self { bytes, calls, ..Self::default() }
    }

    pub fn unfused(unfused_bytes: f64, calls: f64) -> Self {
        Self { unfused_bytes, calls, ..Self::default() }
    }

    pub fn flops(&self) -> f64 {
        self.product_flops + self.expert_flops + self.attention_flops
    }
}

impl AddAssign for Kernels {
    fn add_assign(&mut self, other: Self) {
        *self = *self + other;
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(in crate::cost::full) enum Collective {
    /// An all-gather or a reduce-scatter, of a buffer of so many bytes. An all-reduce is two.
    Gather,
    /// Each member holds so many bytes.
    AllToAll,
    /// Each member sends so many bytes to the next.
    PassOn,
}

/// The kernels that run beside an exchange.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(in crate::cost::full) enum Cover {
    #[default]
    None,
    /// On another stream.
    Beside(Kernels),
    /// The exchange and the product that depends on it are both cut into so many parts.
    InParts(Kernels, f64),
    /// One kernel does both.
    Fused(Kernels),
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(in crate::cost::full) struct Exchange {
    pub collective: Collective,
    pub group: RankGroup,
    pub bytes: f64,
    /// So many, one after another. The cover is that of all together.
    pub count: f64,
    pub cover: Cover,
    /// It carries tokens to or from the experts, which another micro-batch's pass can hide.
    pub is_dispatch: bool,
}

impl Exchange {
    pub fn new(collective: Collective, group: RankGroup, bytes: f64) -> Self {
        Self { collective, group, bytes, count: 1.0, cover: Cover::None, is_dispatch: false }
    }

    pub fn times(self, count: f64) -> Self {
        Self { count: count * self.count, ..self }
    }

    pub fn under(self, cover: Cover) -> Self {
        Self { cover, ..self }
    }
}

/// One pass through a part of a block.
#[derive(Clone, Debug, Default, PartialEq)]
pub(in crate::cost::full) struct Part {
    pub kernels: Kernels,
    pub exchanges: Vec<Exchange>,
}

impl Part {
    pub fn exchange(&mut self, exchange: Exchange) {
        if exchange.group.size > 1 && exchange.count > 0.0 {
            self.kernels.calls += exchange.count;
            self.exchanges.push(exchange);
        }
    }
}

#[derive(Clone, Debug, Default, PartialEq)]
pub(in crate::cost::full) struct Passes {
    pub forward: Part,
    pub backward: Part,
    /// The end of the backward pass that nothing later in it needs: the gradients of the weights.
    pub weight_gradients: Kernels,
}

impl Passes {
    /// Adds kernels that only move memory, and their backward pass.
    pub fn add_elementwise(&mut self, forward: Kernels) {
        self.forward.kernels += forward;
        self.backward.kernels += forward.times(BACKWARD_FACTOR);
    }

    /// Adds an exchange whose gradient takes the same way back.
    pub fn exchange_both_ways(&mut self, exchange: Exchange) {
        self.forward.exchange(exchange);
        self.backward.exchange(exchange);
    }
}

/// A block, in the parts that can be recomputed on their own.
#[derive(Clone, Debug, Default, PartialEq)]
pub(in crate::cost::full) struct BlockWork {
    /// The norms and the mixer's linear layers. The embedding and the output layer have only this part.
    pub mixer: Passes,
    /// Attention itself, or what stands in its place.
    pub core: Passes,
    pub feed_forward: Passes,
    /// What the switches that save memory do again: the norms, the activation function, and the experts' first product.
    pub norms_again: Kernels,
    pub activation_again: Kernels,
    pub first_product_again: Kernels,
    /// What every layer that is not recomputed whole does again: single modules, and perhaps its whole feed-forward part.
    pub modules_again: Kernels,
    pub repeats_feed_forward: bool,
    /// What every such layer sends to the host and back, whatever `--swap-attention` says.
    pub offloaded_bytes: f64,
}

impl BlockWork {
    pub fn parts(&self) -> [&Passes; 3] {
        [&self.mixer, &self.core, &self.feed_forward]
    }
}
