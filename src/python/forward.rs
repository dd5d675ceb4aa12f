//! The pair of hooks around a measured module's forward.

use std::cell::RefCell;
use std::sync::atomic::{AtomicU64, Ordering};

use profile_agent_core::capture::Pass;

use super::callable::{Invocation, callable, in_session};
use super::torch::Torch;
use super::{backward, regions};
use crate::agent::{self, Phase};
use crate::interpreter::{Object, PyResult, Python, Ref};
use crate::recorder::Entry;

/// Orders the entries and exits of forward calls. Backward meets them in reverse.
static CLOCK: AtomicU64 = AtomicU64::new(1);

/// A forward call in progress that builds a graph.
struct Building {
    module: u32,
    entered: u64,
    inputs: Vec<Object>,
}

thread_local!(static BUILDING: RefCell<Vec<Building>> = const { RefCell::new(Vec::new()) });

/// The pre-hook and the hook for a module id, as a tuple.
pub fn hooks(py: Python, module: Ref) -> PyResult<Object> {
    let before = py.function(callable!(c"profile_agent_before_forward", before), module)?;
    let after = py.function(callable!(c"profile_agent_after_forward", after), module)?;
    py.tuple(&[*before, *after])
}

/// Lets go of calls that an interrupt cut short, and of the graphs that they hold.
pub fn forget_unfinished() {
    drop(BUILDING.take());
}

fn tick() -> u64 {
    CLOCK.fetch_add(1, Ordering::Relaxed)
}

/// Called with `(module, args, kwargs)`.
fn before(call: &Invocation<'_>) -> PyResult<Object> {
    let py = call.py;
    let Some(torch) = Torch::get().filter(|_| agent::phase() == Phase::Module) else { return Ok(py.none()) };
    if torch.is_traced(py)? {
        return Ok(py.none());
    }
    let module = call.bound.to_int(py)? as u32;
    if torch.grad_enabled(py)? {
        // Taken now, since a module that works in place gives its input a new node.
        let mut inputs = Vec::new();
        call.arguments.iter().skip(1).try_for_each(|value| torch.collect_nodes(py, *value, &mut inputs))?;
        let entered = tick();
        backward::mark_end(py, torch, &inputs, entered)?;
        BUILDING.with_borrow_mut(|calls| calls.push(Building { module, entered, inputs }));
    }
    let pass = if torch.graph_task(py)? == -1 { Pass::Forward } else { Pass::Recompute };
    in_session(|session| {
        if pass == Pass::Recompute {
            regions::give_way(session);
        }
        session.begin(Entry { module, pass, ..Entry::default() })
    });
    Ok(py.none())
}

/// Called with `(module, args, kwargs, output)`, also when forward raised.
fn after(call: &Invocation<'_>) -> PyResult<Object> {
    let py = call.py;
    let (Some(torch), Some(&output)) = (Torch::get(), call.arguments.last()) else { return Ok(py.none()) };
    let module = call.bound.to_int(py)? as u32;
    let building = BUILDING.with_borrow_mut(|calls| {
        let place = calls.iter().rposition(|call| call.module == module)?;
        Some(calls.remove(place))
    });
    let raised = output.is_none(py) && torch.call_python(py, *torch.returned_none, &[])?.is_true(py)?;
    let undescribed = in_session(|session| {
        let undescribed = session.module(module)?.output_shapes.is_none();
        let Some(recorder) = session.recorder() else { return Ok(false) };
        let Some(place) = recorder.find(module, false) else { return Ok(false) };
        // Checkpointing stops a recomputation with an exception once it has what it needs.
        if raised && recorder.scopes()[place].entry.pass == Pass::Forward {
            recorder.discard_at(place);
        } else {
            session.end_at(place)?;
        }
        Ok(undescribed)
    });
    if undescribed == Some(true) {
        torch.call_python(py, *torch.describe_call, &[call.bound, *py.tuple(call.arguments)?])?;
    }
    if let Some(Building { entered, inputs, .. }) = building {
        let mut outputs = Vec::new();
        torch.collect_nodes(py, output, &mut outputs)?;
        // An input that is handed back has no backward in this module.
        outputs.retain(|node| !inputs.iter().any(|input| **input == **node));
        backward::mark_start(py, torch, &outputs, backward::Span { module, entered, left: tick() })?;
    }
    Ok(py.none())
}
