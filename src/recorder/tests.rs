use std::sync::Arc;

use parking_lot::Mutex;
use profile_agent_core::capture::{Capture, DeviceInfo, Header, MAX_BYTES, StepKind};

use super::*;
use crate::device::{DeviceResult, Events};

/// A device with one peak counter, and a clock that only its work advances.
#[derive(Clone, Default)]
struct Scripted(Arc<Mutex<State>>);

#[derive(Default)]
struct State {
    allocated: u64,
    peak: u64,
    clock_ns: u64,
    stamps: Vec<u64>,
}

impl Scripted {
    fn work(&self, bytes: i64, ns: u64) {
        let mut state = self.0.lock();
        state.allocated = state.allocated.checked_add_signed(bytes).unwrap();
        state.peak = state.peak.max(state.allocated);
        state.clock_ns += ns;
    }
}

impl Device for Scripted {
    fn info(&self) -> DeviceInfo {
        DeviceInfo::default()
    }
    fn synchronize(&mut self) -> DeviceResult<()> {
        Ok(())
    }
    fn memory(&mut self) -> DeviceResult<Memory> {
        let state = self.0.lock();
        Ok(Memory { allocated: Some(state.allocated), peak_allocated: Some(state.peak), ..Memory::default() })
    }
    fn reset_peak(&mut self) -> DeviceResult<()> {
        let mut state = self.0.lock();
        state.peak = state.allocated;
        Ok(())
    }
    fn events(&mut self) -> Option<&mut dyn Events> {
        Some(self)
    }
}

impl Events for Scripted {
    fn record(&mut self) -> DeviceResult<EventId> {
        let mut state = self.0.lock();
        let now = state.clock_ns;
        state.stamps.push(now);
        Ok(EventId(state.stamps.len() - 1))
    }
    fn elapsed_ns(&mut self, start: EventId, end: EventId) -> DeviceResult<u64> {
        let state = self.0.lock();
        Ok(state.stamps[end.0] - state.stamps[start.0])
    }
    fn recycle(&mut self) {
        self.0.lock().stamps.clear();
    }
}

fn one_step(script: impl FnOnce(&mut Recorder, &Scripted)) -> Capture {
    let folder = tempfile::tempdir().unwrap();
    let writer = Writer::create(folder.path(), &Header::default(), MAX_BYTES).unwrap();
    let path = writer.path().to_owned();
    let device = Scripted::default();
    let mut recorder = Recorder::new(Box::new(device.clone()), writer, Timing::Events);
    recorder.step_begin().unwrap();
    script(&mut recorder, &device);
    recorder.step_end(0, StepKind::Module, false).unwrap();
    Capture::read(&path).unwrap()
}

fn begin(recorder: &mut Recorder, module: u32, pass: Pass) {
    recorder.begin(Entry { module, pass, ..Entry::default() }).unwrap();
}

fn end(recorder: &mut Recorder) {
    let modules = ["layer", "layer.mlp"].map(|path| Module { path: path.into(), ..Module::default() });
    recorder.end_at(recorder.scopes().len() - 1, &modules).unwrap();
}

#[test]
fn nested_scopes_each_get_their_true_peak() {
    let capture = one_step(|recorder, device| {
        begin(recorder, 0, Pass::Forward);
        device.work(1000, 0);
        device.work(-900, 0);
        begin(recorder, 1, Pass::Forward);
        device.work(50, 0);
        device.work(-20, 0);
        end(recorder);
        end(recorder);
    });
    let bytes: Vec<_> = capture.calls.iter().map(|(_, call)| (call.change_bytes, call.peak_bytes)).collect();
    assert_eq!(bytes, [(Some(30), Some(50)), (Some(130), Some(1000))]);
    assert_eq!(capture.steps[0].peak_bytes, Some(1000));
}

#[test]
fn a_recomputation_is_part_only_of_the_backward_that_contains_its_module() {
    let capture = one_step(|recorder, device| {
        begin(recorder, 0, Pass::Backward);
        begin(recorder, 1, Pass::Backward);
        begin(recorder, 1, Pass::Recompute);
        device.work(0, 7);
        end(recorder);
        device.work(0, 20);
        end(recorder);
        end(recorder);
    });
    let times: Vec<_> = capture.calls.iter().map(|(_, call)| (call.duration_ns, call.recompute_ns)).collect();
    assert_eq!(times, [(7, 0), (27, 7), (27, 0)]);
}

#[test]
fn a_forward_around_a_backward_is_marked() {
    let capture = one_step(|recorder, _| {
        begin(recorder, 0, Pass::Forward);
        begin(recorder, 1, Pass::Backward);
        end(recorder);
        end(recorder);
    });
    assert_eq!(capture.calls.iter().map(|(_, call)| call.overlapped).collect::<Vec<_>>(), [false, true]);
}
