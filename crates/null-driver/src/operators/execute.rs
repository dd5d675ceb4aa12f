//! Launching an operator: computing it if it is small, and otherwise noting which values were lost.

use std::ops::Deref;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;

use null_cann::{Call, Cause};

use super::catalog::{Operator, Outputs};
use crate::array;
use crate::contents::Loss;
use crate::element::is_computed;
use crate::kernels::{Inputs, Kernel, routing};
use crate::operands::{Operand, Values, View, memo};
use crate::session::{State, settings};

/// The most elements of a tensor that is computed. A job takes its sizes from integers: routing maps,
/// counts and packed lengths. A map of 64K tokens by 256 experts is the largest that is allowed for.
const TRUE_INTEGERS: usize = 1 << 24;
/// Floats that are made from integers may be counts too.
const FLOATS_FROM_INTEGERS: usize = 1 << 21;
const TRUE_FLOATS: usize = 1 << 17;
/// Once an input is lost, computing only keeps the job's checks and scalars consistent.
const LOST_INTEGERS: usize = 1 << 21;
const LOST_FLOATS: usize = 1 << 12;

/// What an `aclOpExecutor` points to.
pub struct Prepared {
    pub operator: &'static Operator,
    /// The handle or the plain value of each operand.
    pub words: Vec<usize>,
    pub operands: Vec<Operand>,
    pub workspace_bytes: u64,
}

impl Prepared {
    pub fn launch(mut self, state: &mut State) {
        let outputs = self.output_places();
        if let Some(Kernel::Masked { mask, .. }) = self.operator.kernel {
            self.size_by_mask(state, mask, &outputs);
        }
        if !self.take_short_cut(state, &outputs) {
            self.produce(state, &outputs);
        }
        state.recorder.record(Call::Operator {
            name: self.operator.name.to_owned(),
            arguments: self.operands.iter().filter_map(Operand::described).collect(),
            workspace_bytes: self.workspace_bytes,
        });
    }

    /// Gives the outputs their values, from the memo or from the kernel, or else marks them as lost.
    fn produce(&mut self, state: &mut State, outputs: &[usize]) {
        let loss = self.inputs(outputs).filter_map(|view| state.contents.loss(&view.span())).max();
        let is_usable = self.tensors().all(|view| is_usable(state, view));
        if self.operator.kernel.is_none() || !is_usable || !self.is_small(outputs, loss.is_some()) {
            return self.lose(state, outputs, loss);
        }
        let is_worth_keeping = self.is_worth_keeping(outputs);
        if is_worth_keeping {
            let (name, inputs) = (self.operator.name, self.inputs(outputs));
            // SAFETY: Every tensor has just been checked.
            let known = unsafe { state.memo.look_up(name, &self.operands, inputs, &mut state.contents) };
            if let Some(known) = known {
                for (view, output) in self.views(outputs).zip(known.iter()) {
                    // SAFETY: Likewise, and the memo's outputs have these shapes.
                    unsafe { restore(state, view, output, loss) };
                }
                return;
            }
        }
        // SAFETY: Likewise.
        let results = unsafe { self.compute(state, outputs) };
        if !results.is_some_and(|results| self.store(state, outputs, results, loss)) {
            return self.lose(state, outputs, loss);
        }
        if is_worth_keeping {
            // SAFETY: Likewise.
            let stored = self.views(outputs).map(|view| unsafe { stored_bytes(state, view) }).collect();
            state.memo.keep(stored);
        }
    }

    /// The memo holds whole spans, so the outputs must fill theirs, and no input's may be much wider than it.
    fn is_worth_keeping(&self, outputs: &[usize]) -> bool {
        !matches!(self.operator.kernel, Some(Kernel::Resizing(_)))
            && self.tensors().any(|view| view.elements() >= memo::LEAST_ELEMENTS)
            && self.views(outputs).all(View::is_dense)
            && self.inputs(outputs).all(|view| view.span().len() <= 4 * view.bytes())
    }

    fn tensors(&self) -> impl Iterator<Item = &View> {
        self.operands.iter().flat_map(Operand::tensors).map(Arc::deref)
    }

    fn output_places(&self) -> Vec<usize> {
        let places = (0..self.operands.len()).filter(|&place| !self.operands[place].tensors().is_empty());
        let mut places: Vec<_> = places.collect();
        match self.operator.outputs {
            Outputs::Updated | Outputs::Overwritten => places.truncate(1),
            Outputs::Last(count) => {
                // Absent outputs are null, and must not make an output of the first input.
                let count = count.min(places.len().saturating_sub(1).max(1));
                places.drain(..places.len().saturating_sub(count));
            }
        }
        places
    }

    fn views<'a>(&'a self, places: &'a [usize]) -> impl Iterator<Item = &'a View> {
        places.iter().flat_map(|&place| self.operands[place].tensors()).map(Arc::deref)
    }

    fn inputs<'a>(&'a self, outputs: &'a [usize]) -> impl Iterator<Item = &'a View> {
        let is_read =
            move |place: &usize| self.operator.outputs == Outputs::Updated || !outputs.contains(place);
        (0..self.operands.len())
            .filter(is_read)
            .flat_map(|place| self.operands[place].tensors())
            .map(Arc::deref)
    }

    /// Does what needs no arithmetic on the inputs, at any size.
    fn take_short_cut(&self, state: &mut State, outputs: &[usize]) -> bool {
        if !self.views(outputs).all(|view| is_usable(state, view)) {
            return false;
        }
        match (self.operator.stem, &self.operands[..]) {
            ("Zero", [Operand::Tensor(target)]) if target.is_dense() => {
                state.contents.blank(target.span(), None)
            }
            ("Copy", [Operand::Tensor(to), Operand::Tensor(from)])
                if is_same_layout(to, from) && is_usable(state, from) =>
            {
                // SAFETY: Both are on the device, and one layout makes their spans equally long.
                unsafe { state.copy_on_device(to.span(), from.span()) }
            }
            (stem, [Operand::Tensor(scores), ..]) if routing::is_router(stem) => {
                return self.route(state, scores, outputs);
            }
            _ => return false,
        }
        true
    }

    /// A router's scores are lost, so its choice of experts is made up. A top-k of true values is left to its kernel.
    fn route(&self, state: &mut State, scores: &View, outputs: &[usize]) -> bool {
        let is_true = scores.dtype.is_integer() || state.contents.loss(&scores.span()).is_none();
        let is_top_k = self.operator.kernel.is_some();
        let Some(indices) = self.views(outputs).find(|view| view.dtype.is_integer()) else { return false };
        if (is_top_k && is_true && scores.elements() <= TRUE_FLOATS) || indices.elements() > LOST_INTEGERS {
            return false;
        }
        let axis = match self.operands.get(2) {
            Some(&Operand::Word(axis)) if is_top_k => axis as i32,
            _ => -1,
        };
        let Some(choices) =
            routing::choose(state.routing.unwrap_or(settings().routing), &scores.shape, &indices.shape, axis)
        else {
            return false;
        };
        self.lose(state, outputs, None);
        // SAFETY: The caller has checked the outputs.
        unsafe { write(state, indices, &choices, None) };
        true
    }

    /// The output was made as large as it could need to be. Its size follows from the mask alone, so it is
    /// right even where the selected values are lost.
    fn size_by_mask(&mut self, state: &mut State, mask_place: usize, outputs: &[usize]) {
        let (Some(Operand::Tensor(mask)), &[place]) = (self.operands.get(mask_place), outputs) else {
            return;
        };
        let mut loss = state.contents.loss(&mask.span());
        let mut count = 0;
        if mask.elements() > TRUE_INTEGERS || !is_usable(state, mask) {
            loss = loss.or(Some(Loss {
                cause: Cause::TooLarge,
                operator: self.operator.name,
                dtype: mask.dtype,
            }));
        } else if !state.contents.is_blank(&mask.span()) {
            // SAFETY: The mask has just been checked.
            unsafe {
                state.contents.settle(&mask.span());
                count = mask.count_true();
            }
        }
        if let Some(loss) = loss {
            state.recorder.unknown_read(loss);
        }
        let shape = match self.operator.stem {
            "Nonzero" => vec![count, mask.shape.len()],
            "NonzeroV2" => vec![mask.shape.len(), count],
            // The mask is broadcast to the output's present size.
            _ => vec![count * (self.operands[place].tensors()[0].elements() / mask.elements().max(1))],
        };
        self.reshape(state, place, &shape);
    }

    fn reshape(&mut self, state: &mut State, place: usize, shape: &[usize]) {
        if let Operand::Tensor(view) = &mut self.operands[place]
            && shape.iter().product::<usize>() <= view.elements()
        {
            *view = Arc::new(view.reshaped(shape));
            state.handles.replace(self.words[place], self.operands[place].clone());
        }
    }

    fn is_small(&self, outputs: &[usize], has_loss: bool) -> bool {
        let (integers, floats) = if has_loss {
            (LOST_INTEGERS, LOST_FLOATS)
        } else if self.views(outputs).all(|view| view.dtype.is_integer()) {
            (TRUE_INTEGERS, TRUE_INTEGERS)
        } else if self.inputs(outputs).any(|view| view.dtype.is_integer()) {
            (TRUE_INTEGERS, FLOATS_FROM_INTEGERS)
        } else {
            (TRUE_INTEGERS, TRUE_FLOATS)
        };
        self.tensors().all(|view| view.elements() <= if view.dtype.is_integer() { integers } else { floats })
    }

    /// One array for each output, or nothing if the kernel does not apply.
    ///
    /// # Safety
    /// Every tensor must be on the device.
    unsafe fn compute(&self, state: &mut State, outputs: &[usize]) -> Option<Vec<Values>> {
        let kernel = self.operator.kernel?;
        let shape = &self.views(outputs).next()?.shape;
        for view in self.inputs(outputs) {
            // SAFETY: The caller vouches for it.
            unsafe { state.contents.settle(&view.span()) };
        }
        // SAFETY: Likewise, and the lock keeps their memory mapped.
        let inputs = unsafe { Inputs::new(&self.operands, shape) };
        // Shapes that a kernel did not expect cost one operator's values, and not the rehearsal.
        catch_unwind(AssertUnwindSafe(|| kernel.run(&inputs))).ok()?
    }

    /// Says whether the results had the outputs' sizes.
    fn store(
        &mut self,
        state: &mut State,
        outputs: &[usize],
        results: Vec<Values>,
        loss: Option<Loss>,
    ) -> bool {
        if let Some(Kernel::Resizing(_)) = self.operator.kernel {
            outputs
                .iter()
                .zip(&results)
                .for_each(|(&place, values)| self.reshape(state, place, values.shape()));
            loss.into_iter().for_each(|loss| state.recorder.unknown_read(loss));
        }
        // An output that was not asked for is empty.
        let wanted = || self.views(outputs).zip(&results).filter(|(view, _)| view.elements() > 0);
        if wanted().any(|(view, values)| view.elements() != values.len()) {
            return false;
        }
        for (view, values) in wanted() {
            // SAFETY: `produce` has checked every tensor, and a reshaped one only shrinks.
            unsafe { write(state, view, values, loss) };
        }
        true
    }

    /// Marks the outputs as not computed, and by whose fault.
    fn lose(&self, state: &mut State, outputs: &[usize], inherited: Option<Loss>) {
        for view in self.views(outputs) {
            let own = |cause| Loss { cause, operator: self.operator.name, dtype: view.dtype };
            let has_kernel = self.operator.kernel.is_some();
            let loss = match inherited {
                _ if !view.dtype.is_integer() => own(Cause::ModelValues),
                Some(inherited) if has_kernel => Loss { dtype: view.dtype, ..inherited },
                None if has_kernel && !self.is_small(outputs, false) => own(Cause::TooLarge),
                _ => own(Cause::NoKernel),
            };
            if let Some(Kernel::Resizing(_)) = self.operator.kernel {
                state.recorder.unknown_read(loss);
            }
            let span = view.span();
            if !state.memory.is_on_device(&span) {
                continue;
            }
            if view.elements() > LOST_FLOATS || (view.is_dense() && self.operator.outputs != Outputs::Updated)
            {
                state.contents.blank(span, Some(loss));
            } else {
                // The old values stand for the new, and those between a strided tensor's elements survive.
                // SAFETY: The span is on the device.
                unsafe { state.contents.settle(&span) };
                state.contents.written(span, Some(loss));
            }
        }
    }
}

fn is_usable(state: &State, view: &View) -> bool {
    view.elements() == 0 || (is_computed(view.dtype) && state.memory.is_on_device(&view.span()))
}

fn is_same_layout(one: &View, other: &View) -> bool {
    one.dtype == other.dtype && one.shape == other.shape && one.is_contiguous() && other.is_contiguous()
}

/// # Safety
/// The view must be on the device.
unsafe fn stored_bytes(state: &State, view: &View) -> memo::Output {
    // SAFETY: The caller vouches for the span, and a dense output is blank or written as a whole.
    (!state.contents.is_blank(&view.span()))
        .then(|| unsafe { array(view.address as *const u8, view.bytes()) }.to_vec())
}

/// # Safety
/// The view must be on the device, dense, and as large as the output.
unsafe fn restore(state: &mut State, view: &View, output: &memo::Output, loss: Option<Loss>) {
    let loss = loss.map(|loss| Loss { dtype: view.dtype, ..loss });
    let Some(bytes) = output else { return state.contents.blank(view.span(), loss) };
    // SAFETY: The caller vouches for the span.
    unsafe { (view.address as *mut u8).copy_from(bytes.as_ptr(), bytes.len()) };
    state.contents.written(view.span(), loss);
}

/// # Safety
/// The view must be on the device.
unsafe fn write(state: &mut State, view: &View, values: &Values, loss: Option<Loss>) {
    let span = view.span();
    let mut loss = loss.map(|loss| Loss { dtype: view.dtype, ..loss });
    let values = values.as_standard_layout();
    let values = values.as_slice().expect("the layout is standard");
    if !view.is_dense() {
        // SAFETY: The caller vouches for the span.
        unsafe { state.contents.settle(&span) };
        // What lies between its elements keeps its loss.
        loss = loss.max(state.contents.loss(&span));
    } else if values.iter().all(|&value| value == 0.0) {
        return state.contents.blank(span, loss);
    }
    // SAFETY: The caller vouches for the span.
    unsafe { view.write(values) };
    state.contents.written(span, loss);
}
