//! The module `_native`, through which `_runtime` drives the agent. `_native.pyi` has the signatures.

use profile_agent_core::capture::{Collective, Job, Module, Record, Timing, Tokens};
use profile_agent_core::settings::Settings;
use profile_agent_core::trainers::RunningTrainer;
use serde::de::DeserializeOwned;
use serde_json::json;

use super::callable::{Invocation, callable, in_session};
use super::torch::Torch;
use super::{backward, embedded, forward, regions};
use crate::agent::{self, Session};
use crate::device::select;
use crate::device::torch::ModelDevice;
use crate::device::{cpu, erased};
use crate::interpreter::{MethodDef, Object, PyResult, Python, Ref};
use crate::recorder::{Fault, Outcome, Recorder};

pub fn functions() -> Vec<&'static MethodDef> {
    vec![
        callable!(c"source", source),
        callable!(c"bind", |call| Torch::bind(call.py, *call.argument(0)).map(|()| call.py.none())),
        callable!(c"guarded", |call| call
            .py
            .function(callable!(c"profile_agent_hook", guarded), *call.argument(0))),
        callable!(c"guarded_after", |call| call
            .py
            .function(callable!(c"profile_agent_after_hook", guarded), *call.argument(0))),
        callable!(c"hook_backward", hook_backward),
        callable!(c"hooks", |call| forward::hooks(call.py, *call.argument(0))),
        callable!(c"forget_failure", |call| done(call, agent::log::forget_failure)),
        callable!(c"start", start),
        callable!(c"phase", |call| call.py.int(agent::phase() as i64)),
        callable!(c"should_stop", |call| call
            .py
            .int(in_session(|s| Ok(s.should_stop())).unwrap_or(false).into())),
        callable!(c"operators_folder", operators_folder),
        callable!(c"open_window", open_window),
        callable!(c"describe_module", describe_module),
        callable!(c"describe_job", describe_job),
        callable!(c"job_of_trainer", job_of_trainer),
        callable!(c"step_begin", |call| on_recorder(call, Recorder::step_begin)),
        callable!(c"step_end", step_end),
        callable!(c"step_extend", |call| on_recorder(call, Recorder::step_extend)),
        callable!(c"optimizer_begin", |call| on_recorder(call, Recorder::optimizer_begin)),
        callable!(c"optimizer_end", |call| on_recorder(call, Recorder::optimizer_end)),
        callable!(c"region_begin", |call| call.py.int(in_session(regions::begin).unwrap_or(false).into())),
        callable!(c"region_end", |call| on_session(call, regions::end)),
        callable!(c"data_wait", data_wait),
        callable!(c"tokens", tokens),
        callable!(c"now", now),
        callable!(c"synchronizes", synchronizes),
        callable!(c"enclosing", enclosing),
        callable!(c"collective", collective),
        callable!(c"out_of_memory", out_of_memory),
        callable!(c"erased_peaks", erased_peaks),
        callable!(c"job_resets_peaks", job_resets_peaks),
        callable!(c"start_counting", |call| call.py.int(cpu::start_counting().into())),
        callable!(c"stop_counting", |call| done(call, cpu::stop_counting)),
        callable!(c"adopt", adopt),
        callable!(c"warn", |call| text(call, 0).and_then(|text| done(call, || tracing::warn!("{text}")))),
        callable!(c"switch_off", |call| text(call, 0)
            .and_then(|text| done(call, || agent::switch_off(&text)))),
        callable!(c"shutdown", |call| done(call, agent::shutdown)),
    ]
}

fn text(call: &Invocation<'_>, place: usize) -> PyResult<String> {
    call.argument(place).to_text(call.py)
}

fn parse<T: DeserializeOwned>(json: &str) -> Outcome<T> {
    serde_json::from_str(json)
        .map_err(|error| Fault::Fatal(format!("cannot record what the job says: {error}")))
}

fn done(call: &Invocation<'_>, work: impl FnOnce()) -> PyResult<Object> {
    work();
    Ok(call.py.none())
}

fn on_session(call: &Invocation<'_>, work: impl FnOnce(&mut Session) -> Outcome) -> PyResult<Object> {
    in_session(work);
    Ok(call.py.none())
}

fn on_recorder(call: &Invocation<'_>, work: impl FnOnce(&mut Recorder) -> Outcome) -> PyResult<Object> {
    on_session(call, |session| session.recorder().map_or(Ok(()), work))
}

fn source(call: &Invocation<'_>) -> PyResult<Object> {
    embedded::source(&text(call, 0)?).map_or_else(|| Ok(call.py.none()), |source| call.py.text(source))
}

/// The bound Python function, behind the same boundary as the native ones.
fn guarded(call: &Invocation<'_>) -> PyResult<Object> {
    call_own_python(call.py, call.bound, call.arguments)
}

fn call_own_python(py: Python, function: Ref, arguments: &[Ref]) -> PyResult<Object> {
    match Torch::get() {
        Some(torch) => torch.call_python(py, function, arguments),
        None => function.call(py, arguments),
    }
}

fn hook_backward(call: &Invocation<'_>) -> PyResult<Object> {
    let allowed = call.argument(0).is_true(call.py)?;
    done(call, || backward::allow_hooks(call.py, allowed))
}

fn start(call: &Invocation<'_>) -> PyResult<Object> {
    let overrides = parse(&text(call, 0)?).map_err(|fault| fault.to_string());
    let started = overrides.and_then(|overrides| Settings::load(&overrides)).and_then(|settings| {
        let globs = json!(settings.modules).to_string();
        agent::start(settings).map(|()| globs)
    });
    call.py.text(&started.unwrap_or_else(|cause| {
        agent::switch_off(&cause);
        "[]".into()
    }))
}

fn operators_folder(call: &Invocation<'_>) -> PyResult<Object> {
    let folder = in_session(|session| Ok(session.operators_folder().map(|path| path.display().to_string())));
    call.py.text(&folder.flatten().unwrap_or_default())
}

fn open_window(call: &Invocation<'_>) -> PyResult<Object> {
    let (kind, index) = (text(call, 0)?, call.argument(1).to_int(call.py)?.try_into().ok());
    let mut backend = String::new();
    in_session(|session| {
        let model_device = ModelDevice { kind: &kind, index };
        let choice = match kind.as_str() {
            "" => select::without_device(),
            _ => select::for_torch(session.settings().backend, &model_device, call_own_python)?,
        };
        backend = choice.device.info().backend;
        session.open_window(choice)
    });
    call.py.text(&backend)
}

fn describe_module(call: &Invocation<'_>) -> PyResult<Object> {
    let description = text(call, 0)?;
    let id = in_session(|session| {
        let described: Module = parse(&description)?;
        let id = session.register(&described.path)?;
        session.describe_module(id, |module| *module = Module { id, ..described })?;
        Ok(id)
    });
    call.py.int(id.map_or(-1, i64::from))
}

fn describe_job(call: &Invocation<'_>) -> PyResult<Object> {
    let description = text(call, 0)?;
    on_session(call, |session| {
        let described: Job = parse(&description)?;
        session.describe_job(|job| *job = described)
    })
}

/// The job that a Megatron trainer's raw values describe, in the form that `describe_job` takes.
fn job_of_trainer(call: &Invocation<'_>) -> PyResult<Object> {
    let job = match parse::<RunningTrainer>(&text(call, 0)?) {
        Ok(trainer) => Job::from(trainer.job()),
        Err(fault) => {
            agent::switch_off(&fault.to_string());
            Job::default()
        }
    };
    call.py.text(&json!(job).to_string())
}

fn step_end(call: &Invocation<'_>) -> PyResult<Object> {
    let skipped = call.argument(0).is_true(call.py)?;
    forward::forget_unfinished();
    drop(backward::take_placed());
    on_session(call, |session| session.step_end(skipped))
}

fn data_wait(call: &Invocation<'_>) -> PyResult<Object> {
    let ns = call.argument(0).to_int(call.py)? as u64;
    on_recorder(call, |recorder| {
        recorder.add_data_wait(ns);
        Ok(())
    })
}

fn tokens(call: &Invocation<'_>) -> PyResult<Object> {
    let (count, length) =
        (call.argument(0).to_int(call.py)? as u64, call.argument(1).to_int(call.py)? as u64);
    on_recorder(call, |recorder| {
        recorder.add_tokens(Tokens { count, shortest: length, longest: length });
        Ok(())
    })
}

fn now(call: &Invocation<'_>) -> PyResult<Object> {
    let synchronize = call.argument(0).is_true(call.py)?;
    let now_ns = in_session(|session| {
        let Some(recorder) = session.recorder() else { return Ok(0) };
        if synchronize {
            recorder.synchronize()?;
        }
        Ok(recorder.now_ns())
    });
    call.py.int(now_ns.unwrap_or(0) as i64)
}

fn synchronizes(call: &Invocation<'_>) -> PyResult<Object> {
    call.py.int((in_session(|session| Ok(session.settings().timing)) == Some(Timing::Sync)).into())
}

fn enclosing(call: &Invocation<'_>) -> PyResult<Object> {
    let innermost = in_session(|session| {
        let scopes = session.recorder().map_or(&[][..], |recorder| recorder.scopes());
        // A module's backward opens just before that of a parent which ends in it.
        let depth = |(place, scope): &(usize, &crate::recorder::Scope)| match scope.entry.forward_tick {
            0 => (u64::MAX, *place),
            tick => (tick, *place),
        };
        Ok(scopes.iter().enumerate().max_by_key(depth).map(|(_, scope)| scope.entry))
    });
    let (module, pass) = innermost.flatten().map(|entry| (entry.module, entry.pass)).unzip();
    call.py.text(&json!({"module": module, "pass": pass}).to_string())
}

fn collective(call: &Invocation<'_>) -> PyResult<Object> {
    let description = text(call, 0)?;
    on_recorder(call, |recorder| recorder.record(Record::Collective(&parse::<Collective>(&description)?)))
}

fn out_of_memory(call: &Invocation<'_>) -> PyResult<Object> {
    let message = text(call, 0)?;
    let address_room = call.argument(1).to_int(call.py)?.try_into().ok();
    on_session(call, |session| session.out_of_memory(&message, address_room))
}

fn erased_peaks(call: &Invocation<'_>) -> PyResult<Object> {
    let [allocated, reserved] = erased::peaks();
    call.py.tuple(&[*call.py.int(allocated as i64)?, *call.py.int(reserved as i64)?])
}

fn job_resets_peaks(call: &Invocation<'_>) -> PyResult<Object> {
    erased::forget();
    // The open scopes and the step keep the peak that is about to go.
    on_recorder(call, |recorder| recorder.read_memory().map(drop))
}

fn adopt(call: &Invocation<'_>) -> PyResult<Object> {
    let (address, bytes) = (call.argument(0).to_int(call.py)?, call.argument(1).to_int(call.py)?);
    done(call, || cpu::adopt(address as usize, bytes as u64))
}
