//! Finds a module's backward by hooks on autograd nodes, which leave every tensor as it is.
//!
//! The engine runs nodes in the reverse of the order in which forward made them. A module's backward
//! therefore starts with the first of its outputs' nodes, and is over when any node from before its
//! forward runs, or the pass ends. Waiting for all of its inputs instead would overrun wherever
//! layers share one, such as a position bias.

use std::collections::VecDeque;
use std::sync::atomic::{AtomicBool, Ordering};

use parking_lot::Mutex;
use profile_agent_core::capture::Pass;

use super::callable::{Invocation, callable, in_session};
use super::torch::Torch;
use crate::agent::Session;
use crate::interpreter::{MethodDef, Object, PyResult, Python, Ref};
use crate::recorder::{Entry, Outcome};

/// Far more than the calls of any real step. It bounds the memory of a job whose steps never end.
const MAX_REMEMBERED: usize = 1 << 16;

static ALLOWED: AtomicBool = AtomicBool::new(true);
/// This step's dicts of hooks. Only a thread that holds the GIL takes the lock, and it runs no Python
/// meanwhile.
static PLACED: Mutex<VecDeque<Object>> = Mutex::new(VecDeque::new());

/// Compiled autograd would take the hooks for part of the graph, and cannot trace them. It is switched
/// on after the forward as a rule, so those that are in place must go too.
pub fn allow_hooks(py: Python, allowed: bool) {
    ALLOWED.store(allowed, Ordering::Relaxed);
    if !allowed {
        take_placed().iter().for_each(|hooks| hooks.clear_dict(py));
    }
}

pub fn take_placed() -> VecDeque<Object> {
    std::mem::take(&mut PLACED.lock())
}

/// One forward call, by the ticks of its entry and exit.
pub struct Span {
    pub module: u32,
    pub entered: u64,
    pub left: u64,
}

pub fn mark_start(py: Python, torch: &Torch, outputs: &[Object], span: Span) -> PyResult<()> {
    if outputs.is_empty() {
        return Ok(());
    }
    let fields = [u64::from(span.module), span.entered, span.left].map(u64::to_ne_bytes);
    let span = py.bytes(fields.as_flattened())?;
    before_nodes(py, torch, outputs, callable!(c"profile_agent_backward_start", start), *span)
}

pub fn mark_end(py: Python, torch: &Torch, inputs: &[Object], entered: u64) -> PyResult<()> {
    if inputs.is_empty() {
        return Ok(());
    }
    before_nodes(py, torch, inputs, callable!(c"profile_agent_backward_end", end), *py.int(entered as i64)?)
}

/// What `Tensor.register_hook` does, without its Python and its handle, which cost several times as
/// much. The node takes the dict of hooks from a tensor; using our own keeps the job's untouched.
fn before_nodes(
    py: Python,
    torch: &Torch,
    nodes: &[Object],
    hook: &'static MethodDef,
    bound: Ref,
) -> PyResult<()> {
    if !ALLOWED.load(Ordering::Relaxed) {
        return Ok(());
    }
    let hooks = py.dict(*py.int(0)?, *py.function(hook, bound)?)?;
    torch.hook_carrier.set(py, *torch.names.backward_hooks, *hooks)?;
    for node in nodes {
        node.get(py, *torch.names.register_hook_dict)?.call(py, &[*torch.hook_carrier])?;
    }
    let mut placed = PLACED.lock();
    if placed.len() == MAX_REMEMBERED {
        placed.pop_front();
    }
    placed.push_back(hooks);
    Ok(())
}

fn start(call: &Invocation<'_>) -> PyResult<Object> {
    let py = call.py;
    let Some(torch) = Torch::get() else { return Ok(py.none()) };
    let fields = call.bound.to_bytes::<24>(py)?;
    let [module, entered, left] = [0, 1, 2].map(|place| u64::from_ne_bytes(fields.as_chunks().0[place]));
    let graph_task = torch.graph_task(py)?;
    let first_in_pass = in_session(|session| {
        end_all(session, |open| open.forward_tick > left)?;
        if find(session, |open| open.forward_tick == entered).is_some() {
            return Ok(false);
        }
        let first_in_pass = find(session, |open| open.graph_task == graph_task).is_none();
        let pass = Pass::Backward;
        session.begin(Entry {
            module: module as u32,
            pass,
            forward_tick: entered,
            graph_task,
            ..Entry::default()
        })?;
        Ok(first_in_pass)
    });
    if first_in_pass == Some(true) {
        let callback = py.function(callable!(c"profile_agent_pass_end", pass_end), *py.int(graph_task)?)?;
        torch.queue_callback.call(py, &[*callback])?;
    }
    Ok(py.none())
}

fn end(call: &Invocation<'_>) -> PyResult<Object> {
    let entered = call.bound.to_int(call.py)? as u64;
    in_session(|session| end_all(session, |open| open.forward_tick >= entered));
    Ok(call.py.none())
}

fn pass_end(call: &Invocation<'_>) -> PyResult<Object> {
    let graph_task = call.bound.to_int(call.py)?;
    in_session(|session| end_all(session, |open| open.graph_task == graph_task));
    Ok(call.py.none())
}

/// The innermost open backward scope that matches.
fn find(session: &mut Session, matches: impl Fn(&Entry) -> bool) -> Option<usize> {
    let open = session.recorder()?.scopes().iter().enumerate();
    let open = open.filter(|(_, scope)| scope.entry.pass == Pass::Backward && matches(&scope.entry));
    open.max_by_key(|(_, scope)| scope.entry.forward_tick).map(|(place, _)| place)
}

fn end_all(session: &mut Session, is_over: impl Fn(&Entry) -> bool) -> Outcome {
    while let Some(place) = find(session, &is_over) {
        session.end_at(place)?;
    }
    Ok(())
}
