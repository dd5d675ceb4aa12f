//! Linear layers, their adapters, and the exchanges of tensor parallelism around them.

use super::{Collective, Cover, Exchange, FLOPS_A_WEIGHT, Kernels, Passes, WorkCounter};
use crate::cost::TimedKernel;
use crate::cost::full::implementation::TensorOverlap;
use crate::cost::full::network::RankGroup;
use crate::cost::full::projections::Projection;
use crate::cost::full::role::Role;

/// A linear layer's module, its autograd function and its product.
const LINEAR_CALLS: f64 = 3.0;
/// An adapter is two more linear layers, a scaling and a sum, the last two as wide as the output.
const ADAPTER_CALLS: f64 = 2.0;
const ADAPTER_TOUCHES: f64 = 5.0;
/// QLoRA unpacks a weight before each product: it reads half a byte, writes a value, and scales that.
const UNPACKING_BYTES: f64 = 8.0;
const UNPACKING_CALLS: f64 = 4.0;
/// Each of CoC's parts has a slice, a product, a collective and a wait.
const CALLS_A_PART: f64 = 4.0;

/// The three products of a linear layer.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Products {
    pub forward: Kernels,
    pub input_gradient: Kernels,
    /// With adding it to the sum over the micro-batches. It is nothing for frozen weights.
    pub weight_gradient: Kernels,
}

impl Products {
    pub fn add(&mut self, other: Self) {
        self.forward += other.forward;
        self.input_gradient += other.input_gradient;
        self.weight_gradient += other.weight_gradient;
    }

    pub fn times(self, count: f64) -> Self {
        Self {
            forward: self.forward.times(count),
            input_gradient: self.input_gradient.times(count),
            weight_gradient: self.weight_gradient.times(count),
        }
    }
}

impl Passes {
    pub(super) fn add_products(&mut self, products: Products) {
        self.forward.kernels += products.forward;
        self.backward.kernels += products.input_gradient + products.weight_gradient;
        self.weight_gradients += products.weight_gradient;
    }
}

impl WorkCounter<'_> {
    pub(super) fn tensor_group(&self) -> RankGroup {
        RankGroup { size: self.share.shape.tp(), stride: 1 }
    }

    /// A linear layer of a transformer layer, with its adapter if it has one.
    pub(super) fn linear(&self, layer: Projection) -> Products {
        let Some(adapters) = self.model.options.adapters else { return self.products(layer, true) };
        let mut products = self.products(layer, false);
        if adapters.quantizes_base {
            let unpacking = Kernels::moving(UNPACKING_BYTES * layer.parameters(), UNPACKING_CALLS);
            products.forward += unpacking;
            products.input_gradient += unpacking;
        }
        if adapters.adapts(layer.role) {
            let output_bytes = layer.tokens * layer.outputs * self.model.element;
            let sum = Kernels::moving(ADAPTER_TOUCHES * output_bytes, ADAPTER_CALLS);
            products.forward += sum;
            products.input_gradient += sum;
            products.add(self.products(Projection { outputs: adapters.rank, ..layer }, true));
            products.add(self.products(Projection { inputs: adapters.rank, ..layer }, true));
        }
        products
    }

    pub(super) fn products(&self, layer: Projection, is_trained: bool) -> Products {
        let Projection { tokens, inputs, outputs, .. } = layer;
        let is_routed = layer.role.is_routed();
        let flops = FLOPS_A_WEIGHT * tokens * inputs * outputs;
        let one_by_one = if self.implementation.groups_experts { 1.0 } else { layer.copies };
        let calls = LINEAR_CALLS * one_by_one;
        let by_formula = Kernels {
            product_flops: if is_routed { 0.0 } else { flops },
            expert_flops: if is_routed { flops } else { 0.0 },
            operand_bytes: self.model.element * (tokens * (inputs + outputs) + layer.parameters()),
            calls,
            ..Kernels::default()
        };
        let product = |m: f64, k: f64, n: f64| {
            let kernel = TimedKernel::MatMul { m: m as u64, k: k as u64, n: n as u64 };
            // The router decides the experts' shapes anew in every step, so no database has them.
            let looked_up = if is_routed { None } else { (self.look_up)(kernel, 1.0) };
            looked_up.map_or(by_formula, |looked_up_ns| Kernels { looked_up_ns, calls, ..Kernels::default() })
        };
        Products {
            forward: product(tokens, inputs, outputs),
            input_gradient: product(tokens, outputs, inputs),
            weight_gradient: match is_trained {
                true => product(outputs, tokens, inputs) + self.accumulation(layer),
                false => Kernels::default(),
            },
        }
    }

    /// Every micro-batch reads the gradients' sum and writes it back. Unfused, it also reads its own gradient again.
    fn accumulation(&self, layer: Projection) -> Kernels {
        let is_fused = match layer.role.is_routed() {
            true => self.implementation.fuses_expert_accumulation,
            false => self.implementation.fuses_accumulation,
        };
        let sum_bytes = 2.0 * self.model.options.gradient * layer.parameters();
        if is_fused {
            return Kernels { operand_bytes: sum_bytes, ..Kernels::default() };
        }
        Kernels::moving(sum_bytes + self.model.element * layer.parameters(), 1.0)
    }

    /// Adds linear layers of which the last is split by rows, and the others by columns or not at all.
    /// Returns their products.
    pub(super) fn parallel_region(&self, passes: &mut Passes, layers: &[Projection]) -> Products {
        let (mut columns, mut row, mut all) = (Products::default(), Products::default(), Products::default());
        let (mut gathered_width, mut column_outputs, mut row_inputs) = (0.0, 0.0, 0.0);
        for &layer in layers {
            let products = self.linear(layer);
            all.add(products);
            let is_latent_down = layer.role == Role::AttentionIn && self.model.latent.is_some();
            if matches!(layer.role, Role::AttentionOut | Role::MixerOut | Role::MlpOut) {
                row.add(products);
                row_inputs += layer.inputs;
            } else if !is_latent_down && layer.role != Role::Indexer {
                columns.add(products);
                gathered_width += layer.inputs;
                column_outputs += layer.outputs;
            }
        }
        passes.add_products(all);
        match self
            .implementation
            .tensor_grid
            .filter(|[x, y]| x.checked_mul(*y) == Some(self.share.shape.tp()))
        {
            Some(grid) => self.grid_exchanges(passes, grid, column_outputs + row_inputs),
            None => {
                self.column_exchanges(passes, columns, gathered_width);
                self.row_exchanges(passes, row);
            }
        }
        all
    }

    fn tensor_exchange(&self, width: f64) -> Exchange {
        Exchange::new(Collective::Gather, self.tensor_group(), self.share.tokens * width * self.model.element)
    }

    /// Megatron itself runs the exchanges of a column-parallel layer's backward pass beside its two products.
    pub(super) fn column_exchanges(&self, passes: &mut Passes, products: Products, width: f64) {
        let exchange = self.tensor_exchange(width);
        let beside_weights = exchange.under(Cover::Beside(products.weight_gradient));
        if !self.share.shape.sp() {
            return passes.backward.exchange(beside_weights.times(2.0));
        }
        let cover = self.dependent_cover(&mut passes.forward.kernels, products.forward, exchange);
        passes.forward.exchange(exchange.under(cover));
        passes.backward.exchange(beside_weights);
        // The input is gathered again for the gradient of the weights, or of their adapter.
        passes.backward.exchange(exchange.under(Cover::Beside(products.input_gradient)));
    }

    fn row_exchanges(&self, passes: &mut Passes, products: Products) {
        let exchange = self.tensor_exchange(self.model.hidden);
        let cover = self.dependent_cover(&mut passes.forward.kernels, products.forward, exchange);
        if !self.share.shape.sp() {
            return passes.forward.exchange(exchange.times(2.0).under(cover));
        }
        passes.forward.exchange(exchange.under(cover));
        let cover = self.dependent_cover(&mut passes.backward.kernels, products.input_gradient, exchange);
        passes.backward.exchange(exchange.under(cover));
    }

    /// What hides an exchange that `product` depends on, or that depends on it. The price of that goes to `kernels`.
    fn dependent_cover(&self, kernels: &mut Kernels, product: Kernels, exchange: Exchange) -> Cover {
        match self.implementation.tensor_overlap {
            TensorOverlap::Fused if self.share.shape.sp() => Cover::Fused(product),
            TensorOverlap::InParts(parts) if exchange.group.size > 1 => {
                // The parts are copied into the order of the ranks.
                *kernels += Kernels::moving(2.0 * exchange.bytes, CALLS_A_PART * parts);
                Cover::InParts(product, parts)
            }
            _ => Cover::None,
        }
    }

    /// Under `--tp-2d` each layer gathers its input along one axis and scatters its output along the other, so the
    /// wide tensors inside the region travel too. `inner_width` is theirs together, on one of `tp` ranks.
    fn grid_exchanges(&self, passes: &mut Passes, [x, y]: [u32; 2], inner_width: f64) {
        let bytes = |width: f64| self.share.tokens * width * self.model.element;
        let outer = bytes(self.model.hidden / f64::from(y));
        let inner = bytes(inner_width * f64::from(y) / 2.0);
        let along_x = Exchange::new(Collective::Gather, RankGroup { size: x, stride: 1 }, outer);
        let along_y = Exchange::new(Collective::Gather, RankGroup { size: y, stride: x }, inner);
        for exchange in [along_x, along_y] {
            passes.forward.exchange(exchange.times(2.0));
            passes.backward.exchange(exchange.times(3.0));
            // Each exchange has a transposed copy beside it.
            passes.add_elementwise(Kernels::moving(2.0 * 2.0 * exchange.bytes, 2.0));
        }
    }
}
