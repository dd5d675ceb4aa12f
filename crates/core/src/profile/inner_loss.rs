//! A loss that a model computes in its own forward, as Hugging Face's do. It is what follows the last block.

use crate::capture::{Call, Capture, Module, ModuleKind, Pass};

use super::timeline::end_ns;

/// Gives such a loss a module and calls of its own.
pub(super) fn add(capture: &mut Capture) {
    let has = |kind| capture.modules.values().any(|module| module.kind == Some(kind));
    let returns_scalar = |module: &&Module| {
        let is_scalar = module.output_shapes.iter().flatten().any(|tensor| tensor.shape.is_empty());
        module.kind == Some(ModuleKind::Root) && is_scalar
    };
    let root = capture
        .modules
        .values()
        .find(returns_scalar)
        .filter(|_| has(ModuleKind::Tail) && !has(ModuleKind::Loss));
    let id = capture.modules.last_key_value().and_then(|(last, _)| last.checked_add(1));
    let Some((root, id)) = root.zip(id) else { return };
    let loss = Module {
        id,
        path: "<loss>".into(),
        kind: Some(ModuleKind::Loss),
        chunk: root.chunk,
        ..Module::default()
    };

    let is_tail = |call: &Call| {
        capture.modules.get(&call.module).is_some_and(|module| module.kind == Some(ModuleKind::Tail))
    };
    let mut calls = Vec::with_capacity(capture.calls.len());
    // Calls are in the order in which they ended, so a model's come after those of its blocks.
    let mut inside: Vec<&Call> = Vec::new();
    for (step, call) in &capture.calls {
        if call.module == root.id {
            inside.retain(|block| block.pass == call.pass && block.start_ns >= call.start_ns);
            let own = match call.pass {
                Pass::Forward => {
                    inside.last().filter(|last| is_tail(last)).map(|last| after(call, last, &inside))
                }
                Pass::Backward => {
                    inside.first().filter(|first| is_tail(first)).map(|first| before(call, first))
                }
                Pass::Recompute => None,
            };
            calls.extend(own.map(|own| (*step, Call { module: id, pass: call.pass, ..own })));
            inside.clear();
        } else {
            inside.push(call);
        }
        calls.push((*step, *call));
    }
    if calls.len() > capture.calls.len() {
        capture.calls = calls;
        capture.modules.insert(id, loss);
    }
}

fn level_at_end(call: &Call) -> Option<u64> {
    call.entry_bytes?.checked_add_signed(call.change_bytes?)
}

fn highest_level(call: &Call) -> Option<u64> {
    call.entry_bytes?.checked_add(call.peak_bytes?)
}

fn between(start_ns: u64, end_ns: u64, entry: Option<u64>, exit: Option<u64>, highest: Option<u64>) -> Call {
    Call {
        start_ns,
        duration_ns: end_ns.saturating_sub(start_ns),
        entry_bytes: entry,
        change_bytes: exit.zip(entry).map(|(exit, entry)| exit.wrapping_sub(entry) as i64),
        peak_bytes: highest.max(exit).zip(entry).map(|(highest, entry)| highest.saturating_sub(entry)),
        ..Call::default()
    }
}

/// From the end of the last block's forward to the end of the model's.
fn after(model: &Call, last: &Call, blocks: &[&Call]) -> Call {
    let in_blocks = blocks.iter().filter_map(|block| highest_level(block)).max();
    let highest = highest_level(model).filter(|level| Some(*level) > in_blocks);
    between(end_ns(last), end_ns(model), level_at_end(last), level_at_end(model), highest)
}

/// From the start of the model's backward to the start of its last block's.
fn before(model: &Call, first: &Call) -> Call {
    let highest =
        first.entry_bytes.zip(first.prior_peak_bytes).map(|(entry, above)| entry.saturating_add(above));
    between(model.start_ns, first.start_ns, model.entry_bytes, first.entry_bytes, highest)
}
