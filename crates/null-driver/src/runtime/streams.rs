//! Streams and events. An event has happened as soon as it is recorded.

use std::ffi::c_void;
use std::sync::atomic::{AtomicU64, AtomicUsize, Ordering};

use crate::session::state;
use crate::{Out, SUCCESS, Status, answer, succeed};

/// What one tick of the device's clock is called when it is timed.
const TICK_MILLISECONDS: f32 = 0.001;

/// The tick at which it was recorded.
type Event = AtomicU64;

succeed!(
    aclrtDestroyStream,
    aclrtDestroyStreamForce,
    aclrtResetEvent,
    aclrtResetStreamResLimit,
    aclrtSetStreamAttribute,
    aclrtSetStreamOverflowSwitch,
    aclrtSetStreamResLimit,
    aclrtStreamWaitEvent,
    aclrtSynchronizeDevice,
    aclrtSynchronizeDeviceWithTimeout,
    aclrtSynchronizeEvent,
    aclrtSynchronizeStream,
    aclrtSynchronizeStreamWithTimeout,
    aclrtUnuseStreamResInCurrentThread,
    aclrtUseStreamResInCurrentThread,
);

/// Streams are numbered because torch_npu's allocator orders its blocks by their stream's handle.
#[unsafe(no_mangle)]
extern "C" fn null_aclrtCreateStream(stream: Out<usize>) -> Status {
    static NEXT: AtomicUsize = AtomicUsize::new(1);
    answer(stream, NEXT.fetch_add(1, Ordering::Relaxed))
}

#[unsafe(no_mangle)]
extern "C" fn null_aclrtCreateStreamWithConfig(stream: Out<usize>, _priority: u32, _flags: u32) -> Status {
    null_aclrtCreateStream(stream)
}

#[unsafe(no_mangle)]
extern "C" fn null_aclrtStreamQuery(_stream: usize, busy: Out<i32>) -> Status {
    answer(busy, 0)
}

#[unsafe(no_mangle)]
extern "C" fn null_aclrtGetStreamOverflowSwitch(_stream: usize, on: Out<u32>) -> Status {
    answer(on, 0)
}

#[unsafe(no_mangle)]
extern "C" fn null_aclmdlRICaptureGetInfo(
    _stream: usize,
    capturing: Out<i32>,
    _graph: *mut c_void,
) -> Status {
    answer(capturing, 0)
}

#[unsafe(no_mangle)]
extern "C" fn null_aclrtCreateEventWithFlag(event: Out<Box<Event>>, _flags: u32) -> Status {
    answer(event, Box::default())
}

#[unsafe(no_mangle)]
extern "C" fn null_aclrtCreateEventExWithFlag(event: Out<Box<Event>>, flags: u32) -> Status {
    null_aclrtCreateEventWithFlag(event, flags)
}

#[unsafe(no_mangle)]
extern "C" fn null_aclrtDestroyEvent(_event: Option<Box<Event>>) -> Status {
    SUCCESS
}

#[unsafe(no_mangle)]
extern "C" fn null_aclrtRecordEvent(event: &Event, _stream: usize) -> Status {
    let recorder = &mut state().recorder;
    recorder.ticks += 1;
    event.store(recorder.ticks, Ordering::Relaxed);
    SUCCESS
}

#[unsafe(no_mangle)]
extern "C" fn null_aclrtQueryEventStatus(_event: &Event, complete: Out<i32>) -> Status {
    answer(complete, 1)
}

#[unsafe(no_mangle)]
extern "C" fn null_aclrtQueryEventWaitStatus(_event: &Event, waiting: Out<i32>) -> Status {
    answer(waiting, 0)
}

#[unsafe(no_mangle)]
extern "C" fn null_aclrtEventElapsedTime(milliseconds: Out<f32>, start: &Event, end: &Event) -> Status {
    let ticks = end.load(Ordering::Relaxed) as i64 - start.load(Ordering::Relaxed) as i64;
    answer(milliseconds, ticks as f32 * TICK_MILLISECONDS)
}
