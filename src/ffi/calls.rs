//! The functions of `profile_agent.h`, in its order. Their comments are that header's.
//!
//! Each is sound if its pointers are null or valid, as the top of the header asks.

#![allow(clippy::missing_safety_doc)]

use std::ffi::{c_char, c_int, c_void};

use profile_agent_core::capture::Pass;

use super::arguments::{self, null};
use super::status::{boundary, pa_status};
use super::types::{self, pa_callbacks, pa_collective, pa_module, pa_module_kind, pa_tensor, pa_ticket};
use crate::trainer::{self, Error};

/// The library's version, as in "0.1.0".
#[unsafe(no_mangle)]
pub extern "C" fn pa_version() -> *const c_char {
    concat!(env!("CARGO_PKG_VERSION"), "\0").as_ptr().cast()
}

/// Starts the agent. It touches no device, so it may come before aclInit().
///
/// `config_json` is NULL or a JSON object. Its keys are output, module_steps, timed_steps,
/// start_step, ranks, stop, run_id, memory_limit, max_size, backend, timing, log, rank and world_size. A key
/// that is left out comes from its PROFILE_AGENT_ variable. With no output folder in either, this
/// and all later calls succeed and do nothing.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pa_init(config_json: *const c_char) -> pa_status {
    // SAFETY: see the top of the file.
    boundary(|| trainer::init(unsafe { arguments::json("config_json", config_json) }?))
}

/// Writes out what was captured and ends the session. pa_init() may follow.
#[unsafe(no_mangle)]
pub extern "C" fn pa_shutdown() -> pa_status {
    boundary(trainer::shutdown)
}

/// Supplies the trainer's own synchronize and counters, or with NULL withdraws them. The struct is
/// copied. Call it after pa_init() and outside a window.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pa_set_callbacks(callbacks: *const pa_callbacks) -> pa_status {
    // SAFETY: see the top of the file.
    boundary(|| trainer::set_callbacks(unsafe { callbacks.as_ref().map(|given| given.read()) }.transpose()?))
}

/// Names the aclrtStream on which timing by events records. NULL, the default, is the default stream.
#[unsafe(no_mangle)]
pub extern "C" fn pa_set_stream(stream: *mut c_void) -> pa_status {
    boundary(|| trainer::set_stream(stream as usize))
}

/// Says what is being trained, and how. Later calls add to earlier ones.
///
///     {"model": {"num_layers": 32, "hidden_size": 4096, "seq_length": 4096, "dtype": "bf16"},
///      "layout": {"tp": 2, "pp": 4, "dp": 1, "mbs": 1, "recompute": 0},
///      "global_batch_size": 64, "stage": 0}
///
/// docs/c-api.md lists the keys. An unknown one is an error.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pa_job_describe(json: *const c_char) -> pa_status {
    // SAFETY: see the top of the file.
    boundary(|| trainer::describe_job(unsafe { arguments::json("json", json) }?.ok_or_else(|| null("json"))?))
}

/// Gives the handle for a dotted path, such as "decoder.layers.7"; the same path gives the same
/// handle. Number layers over the whole model, from 0, whichever stage holds them.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pa_module_register(path: *const c_char, out: *mut pa_module) -> pa_status {
    boundary(|| {
        // SAFETY: see the top of the file.
        let (path, out) = unsafe { (arguments::name("path", path)?, arguments::output(out)?) };
        out.write(trainer::register(path)?);
        Ok(())
    })
}

/// Says what a module is, the size of its parameters on this rank (or PA_UNKNOWN), and which of the
/// rank's model chunks holds it (0 without virtual stages).
#[unsafe(no_mangle)]
pub extern "C" fn pa_module_describe(
    module: pa_module,
    kind: pa_module_kind,
    parameter_bytes: u64,
    chunk: u32,
) -> pa_status {
    boundary(|| {
        let kind = types::module_kind(kind)?;
        trainer::describe_module(module, |module| {
            module.kind = kind;
            module.parameter_bytes = Some(parameter_bytes).filter(|&bytes| bytes != u64::MAX);
            module.chunk = chunk;
        })
    })
}

/// Says what a module takes and returns.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pa_module_shapes(
    module: pa_module,
    inputs: *const pa_tensor,
    input_count: usize,
    outputs: *const pa_tensor,
    output_count: usize,
) -> pa_status {
    boundary(|| {
        // SAFETY: see the top of the file.
        let (inputs, outputs) = unsafe {
            (types::shapes("inputs", inputs, input_count)?, types::shapes("outputs", outputs, output_count)?)
        };
        trainer::describe_module(module, |module| {
            (module.input_shapes, module.output_shapes) = (Some(inputs), Some(outputs));
        })
    })
}

/// Begins a training step: all of its micro-batches and the optimizer. The window opens here, on the
/// calling thread's device; until that thread has one, steps are only counted.
#[unsafe(no_mangle)]
pub extern "C" fn pa_step_begin() -> pa_status {
    boundary(trainer::step_begin)
}

/// Ends the step and writes it to the capture. A scope that is still open is dropped, and reported.
#[unsafe(no_mangle)]
pub extern "C" fn pa_step_end() -> pa_status {
    boundary(trainer::step_end)
}

/// Says that the open step makes no update, as after an overflow.
#[unsafe(no_mangle)]
pub extern "C" fn pa_step_skipped() -> pa_status {
    boundary(trainer::step_skipped)
}

/// Says which micro-batch of the step, from 0, the scopes that begin from now on belong to.
#[unsafe(no_mangle)]
pub extern "C" fn pa_micro_batch(index: u32) -> pa_status {
    boundary(|| trainer::micro_batch(index))
}

/// Begins a module's forward pass. Scopes may nest, overlap, and end on another thread.
#[unsafe(no_mangle)]
pub extern "C" fn pa_forward_begin(module: pa_module) -> pa_status {
    boundary(|| trainer::begin(module, Pass::Forward))
}

/// Ends a module's forward pass. What it has allocated and not freed counts as its activations.
#[unsafe(no_mangle)]
pub extern "C" fn pa_forward_end(module: pa_module) -> pa_status {
    boundary(|| trainer::end(module, Pass::Forward))
}

/// Begins a module's backward pass.
#[unsafe(no_mangle)]
pub extern "C" fn pa_backward_begin(module: pa_module) -> pa_status {
    boundary(|| trainer::begin(module, Pass::Backward))
}

/// Ends a module's backward pass.
#[unsafe(no_mangle)]
pub extern "C" fn pa_backward_end(module: pa_module) -> pa_status {
    boundary(|| trainer::end(module, Pass::Backward))
}

/// Begins a forward pass that is repeated for the backward pass, inside that scope or ahead of it.
#[unsafe(no_mangle)]
pub extern "C" fn pa_recompute_begin(module: pa_module) -> pa_status {
    boundary(|| trainer::begin(module, Pass::Recompute))
}

/// Ends a repeated forward pass.
#[unsafe(no_mangle)]
pub extern "C" fn pa_recompute_end(module: pa_module) -> pa_status {
    boundary(|| trainer::end(module, Pass::Recompute))
}

/// Begins the optimizer's part of the step.
#[unsafe(no_mangle)]
pub extern "C" fn pa_optimizer_begin() -> pa_status {
    boundary(trainer::optimizer_begin)
}

/// Ends the optimizer's part of the step. Several parts in one step add up.
#[unsafe(no_mangle)]
pub extern "C" fn pa_optimizer_end() -> pa_status {
    boundary(trainer::optimizer_end)
}

/// Call this just before a collective is launched. It is charged to the innermost open module.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pa_collective_begin(
    collective: *const pa_collective,
    out: *mut pa_ticket,
) -> pa_status {
    boundary(|| {
        // SAFETY: see the top of the file.
        let (collective, out) =
            unsafe { (collective.as_ref().ok_or_else(|| null("collective"))?, arguments::output(out)?) };
        // SAFETY: see the top of the file.
        out.write(trainer::collective_begin(|| unsafe { collective.read() })?);
        Ok(())
    })
}

/// Call this once a collective is launched, or for an asynchronous one, once it has been waited for.
#[unsafe(no_mangle)]
pub extern "C" fn pa_collective_end(ticket: pa_ticket) -> pa_status {
    boundary(|| trainer::collective_end(ticket))
}

/// Records that the job ran out of memory, which is a result for the planner. Call it before leaving
/// the open scopes. `message` may be NULL, and in any encoding.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pa_out_of_memory(message: *const c_char) -> pa_status {
    boundary(|| {
        let message = if message.is_null() { c"out of memory".as_ptr() } else { message };
        // SAFETY: see the top of the file.
        trainer::out_of_memory(&String::from_utf8_lossy(unsafe { arguments::bytes(message, 2048) }))
    })
}

/// 1 if the setting `stop` asks the job to end now, else 0. All ranks get 1 after the same step.
#[unsafe(no_mangle)]
pub extern "C" fn pa_should_stop() -> c_int {
    let mut should_stop = false;
    boundary(|| {
        should_stop = trainer::should_stop();
        Ok(())
    });
    should_stop.into()
}

/// Copies the proposal for the next run, the document in next.json, once the window has closed.
///
/// `*needed`, unless NULL, gets its size with the final zero byte, or 0 when there is none. If that
/// is more than `capacity`, the status is PA_ERROR_BUFFER; so pass NULL and 0 to ask for the size.
/// After any failure `json` holds an empty string.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pa_next_config(json: *mut c_char, capacity: usize, needed: *mut usize) -> pa_status {
    boundary(|| {
        if json.is_null() && capacity > 0 {
            return Err(null("json"));
        }
        let document = trainer::next_config();
        let size = document.as_ref().map_or(0, |document| document.len() + 1);
        let text = document.as_deref().ok().filter(|_| size <= capacity).unwrap_or_default();
        // SAFETY: see the top of the file; the text and its zero byte fit in `capacity`.
        unsafe {
            if !needed.is_null() {
                needed.write(size);
            }
            if capacity > 0 {
                json.copy_from_nonoverlapping(text.as_ptr().cast(), text.len());
                json.add(text.len()).write(0);
            }
        }
        document?;
        if size > capacity {
            return Err(Error::Buffer(format!(
                "the proposal takes {size} bytes, and the buffer has {capacity}"
            )));
        }
        Ok(())
    })
}
