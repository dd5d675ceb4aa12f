//! Copies and fills. Large ones are recorded and not made, since they would give the memory pages.

use std::cell::Cell;

use null_cann::{Call, Cause, Direction};

use super::BAD_PARAMETER;
use crate::contents::{Loss, Span};
use crate::session::{State, state};
use crate::{SUCCESS, Status};

/// Any copy up to this size is made.
const ALWAYS_COPIED: usize = 1 << 20;
/// Up to this size, so is a copy of true values on the device, and a batch of tokens from the host.
const MOST_COPIED: usize = 32 << 20;

#[derive(Clone, Copy)]
enum Caller {
    Job,
    /// The null HCCL, with the loss of the values that it holds on the host.
    Collective(Option<Loss>),
}

thread_local! {
    static CALLER: Cell<Caller> = const { Cell::new(Caller::Job) };
}

/// Runs a collective, whose copies are not the job's. They are not recorded, and a loss survives their trip
/// through the host. Whatever they write also carries `loss`.
pub fn as_collective<T>(loss: Option<Loss>, work: impl FnOnce() -> T) -> T {
    let outer = CALLER.replace(Caller::Collective(loss));
    let result = work();
    CALLER.set(outer);
    result
}

fn carried_loss() -> Option<Loss> {
    match CALLER.get() {
        Caller::Job => None,
        Caller::Collective(loss) => loss,
    }
}

/// Whether the bytes start like 64-bit token ids or positions. Weights and activations do not.
fn looks_like_tokens(bytes: &[u8]) -> bool {
    let words = || bytes.as_chunks().0.iter().take(1024).map(|word| i64::from_ne_bytes(*word));
    words().all(|word| i32::try_from(word).is_ok()) && words().any(|word| word != 0)
}

/// # Safety
/// Both spans must be valid memory of one length.
unsafe fn copy(to: &Span, from: &Span) {
    // SAFETY: The caller vouches for both.
    unsafe { std::ptr::copy(from.start as *const u8, to.start as *mut u8, to.len()) }
}

fn skipped() -> Option<Loss> {
    Some(Loss::of_bytes(Cause::ModelValues, "aclrtMemcpy"))
}

impl State {
    /// # Safety
    /// Both spans must be on the device, and of one length.
    pub unsafe fn copy_on_device(&mut self, to: Span, from: Span) {
        let loss = self.contents.loss(&from);
        let limit = if loss.is_some() { ALWAYS_COPIED } else { MOST_COPIED };
        if self.contents.is_blank(&from) {
            self.contents.blank(to, loss);
        } else if to.len() > limit {
            self.contents.blank(to, loss.or(skipped()));
        } else {
            // SAFETY: The caller vouches for both.
            unsafe {
                self.contents.settle(&from);
                copy(&to, &from);
            }
            self.contents.written(to, loss);
        }
    }

    /// # Safety
    /// `to` must be on the device, and `from` as much readable memory.
    unsafe fn copy_to_device(&mut self, to: Span, from: Span) {
        // SAFETY: The caller vouches for it.
        let bytes = unsafe { crate::array(from.start as *const u8, from.len()) };
        if to.len() <= ALWAYS_COPIED || (to.len() <= MOST_COPIED && looks_like_tokens(bytes)) {
            // SAFETY: The caller vouches for both.
            unsafe { copy(&to, &from) };
            self.contents.written(to, carried_loss());
        } else {
            self.contents.blank(to, skipped());
        }
    }

    /// # Safety
    /// `from` must be on the device, and `to` as much writable memory.
    unsafe fn copy_to_host(&mut self, to: Span, from: Span) {
        let loss = self.contents.loss(&from);
        let is_worth_pages = loss.is_none() && to.len() <= MOST_COPIED && !self.contents.is_blank(&from);
        if to.len() > ALWAYS_COPIED && !is_worth_pages {
            return;
        }
        // SAFETY: The caller vouches for both.
        unsafe {
            self.contents.settle(&from);
            copy(&to, &from);
        }
        match (CALLER.get(), loss) {
            (Caller::Collective(carried), _) => CALLER.set(Caller::Collective(carried.max(loss))),
            (Caller::Job, Some(loss)) => self.recorder.unknown_read(loss),
            (Caller::Job, None) => {}
        }
    }
}

/// The direction is taken from the addresses, since torch_npu calls swapped host memory a device's.
#[unsafe(no_mangle)]
unsafe extern "C" fn null_aclrtMemcpy(to: usize, room: usize, from: usize, bytes: usize) -> Status {
    if bytes > room {
        return BAD_PARAMETER;
    }
    if bytes == 0 {
        return SUCCESS;
    }
    let (to, from) = (to..to + bytes, from..from + bytes);
    let mut state = state();
    let direction = match (state.memory.is_on_device(&from), state.memory.is_on_device(&to)) {
        (false, false) => Direction::HostToHost,
        (false, true) => Direction::HostToDevice,
        (true, false) => Direction::DeviceToHost,
        (true, true) => Direction::DeviceToDevice,
    };
    if let Caller::Job = CALLER.get() {
        state.recorder.record(Call::Copy { direction, bytes: bytes as u64 });
    }
    // SAFETY: The device's spans have been checked, and the caller vouches for the host's.
    unsafe {
        match direction {
            Direction::HostToHost if bytes <= ALWAYS_COPIED => copy(&to, &from),
            Direction::HostToHost => {}
            Direction::HostToDevice => state.copy_to_device(to, from),
            Direction::DeviceToHost => state.copy_to_host(to, from),
            Direction::DeviceToDevice => state.copy_on_device(to, from),
        }
    }
    SUCCESS
}

#[unsafe(no_mangle)]
unsafe extern "C" fn null_aclrtMemcpyAsync(to: usize, room: usize, from: usize, bytes: usize) -> Status {
    // SAFETY: The contracts are the same.
    unsafe { null_aclrtMemcpy(to, room, from, bytes) }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn null_aclrtMemset(address: usize, room: usize, value: i32, bytes: usize) -> Status {
    if bytes > room {
        return BAD_PARAMETER;
    }
    let span = address..address + bytes;
    let mut state = state();
    let on_device = state.memory.is_on_device(&span);
    if on_device && value == 0 {
        state.contents.blank(span, carried_loss());
    } else if (1..=ALWAYS_COPIED).contains(&bytes) {
        // SAFETY: The caller vouches for the span.
        unsafe { std::ptr::write_bytes(address as *mut u8, value as u8, bytes) };
        state.contents.written(span, None);
    } else if on_device {
        state.contents.blank(span, skipped());
    }
    SUCCESS
}

#[unsafe(no_mangle)]
unsafe extern "C" fn null_aclrtMemsetAsync(address: usize, room: usize, value: i32, bytes: usize) -> Status {
    // SAFETY: The contracts are the same.
    unsafe { null_aclrtMemset(address, room, value, bytes) }
}
