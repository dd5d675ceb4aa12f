//! The two entry points of every operator.
//!
//! `aclnnFooGetWorkspaceSize(arguments..., uint64_t *workspace, aclOpExecutor **executor)` prepares a call,
//! and `aclnnFoo(workspace, bytes, executor, stream)` launches it. Handles and integers are passed in the
//! integer registers and then on the stack, a word each, on both processors. Floats take other registers, and
//! no kernel needs one. So the arguments are read word by word, up to the last two: callers make them point to
//! zeroed variables on their own stack, which no other neighbouring pair does.

use std::arch::naked_asm;
use std::ffi::{CStr, c_char};
use std::mem::MaybeUninit;

use null_cann::Workspaces;

use super::execute::Prepared;
use super::{catalog, workspace};
use crate::session::{settings, state};
use crate::{SUCCESS, Status};

const INTEGER_REGISTERS: usize = if cfg!(target_arch = "x86_64") { 6 } else { 8 };
/// CANN's longest signatures have about fifty.
const MOST_ARGUMENTS: usize = 96;
const INVALID_PARAMETER: Status = 161_002;

/// Calls [`prepare`] with the name that the library's function left in `r11`, the saved registers, and the
/// arguments on the stack.
#[cfg(target_arch = "x86_64")]
#[unsafe(naked)]
#[unsafe(no_mangle)]
unsafe extern "C" fn null_driver_prepare_operator() -> Status {
    naked_asm!(
        "push rbp",
        "mov rbp, rsp",
        "push r9",
        "push r8",
        "push rcx",
        "push rdx",
        "push rsi",
        "push rdi",
        "mov rdi, r11",
        "mov rsi, rsp",
        "lea rdx, [rbp + 16]",
        "call {prepare}",
        "leave",
        "ret",
        prepare = sym prepare,
    )
}

/// Calls [`prepare`] with the name that the library's function left in `x9`, the saved registers, and the
/// arguments on the stack.
#[cfg(target_arch = "aarch64")]
#[unsafe(naked)]
#[unsafe(no_mangle)]
unsafe extern "C" fn null_driver_prepare_operator() -> Status {
    naked_asm!(
        "stp x29, x30, [sp, #-80]!",
        "mov x29, sp",
        "stp x0, x1, [sp, #16]",
        "stp x2, x3, [sp, #32]",
        "stp x4, x5, [sp, #48]",
        "stp x6, x7, [sp, #64]",
        "mov x0, x9",
        "add x1, sp, #16",
        "add x2, sp, #80",
        "bl {prepare}",
        "ldp x29, x30, [sp], #80",
        "ret",
        prepare = sym prepare,
    )
}

/// The address above this thread's stack.
fn stack_top() -> usize {
    thread_local! {
        // SAFETY: The attributes are read only once they are filled in, and are then destroyed.
        static TOP: usize = unsafe {
            let mut attributes = MaybeUninit::uninit();
            let (mut bottom, mut bytes) = (std::ptr::null_mut(), 0);
            if libc::pthread_getattr_np(libc::pthread_self(), attributes.as_mut_ptr()) == 0 {
                libc::pthread_attr_getstack(attributes.as_ptr(), &mut bottom, &mut bytes);
                libc::pthread_attr_destroy(attributes.as_mut_ptr());
            }
            bottom as usize + bytes
        };
    }
    TOP.with(|top| *top)
}

/// The arguments' words, ending with the addresses of the workspace's size and of the executor.
///
/// # Safety
/// `stack` must be an address on this thread's stack, in the caller's frame.
unsafe fn scan(registers: &[usize], stack: usize) -> Option<Vec<usize>> {
    const WORD: usize = size_of::<usize>();
    let frames = stack..stack_top();
    let read = |address: usize| {
        let is_word_of_frames = frames.contains(&address) && address.is_multiple_of(WORD);
        // SAFETY: The callers' frames are mapped. Volatile keeps the compiler from assuming what they hold.
        is_word_of_frames.then(|| unsafe { (address as *const usize).read_volatile() })
    };
    let on_stack = frames.clone().step_by(WORD).map_while(read);
    let mut words = Vec::with_capacity(16);
    for word in registers.iter().copied().chain(on_stack).take(MOST_ARGUMENTS) {
        words.push(word);
        if let [.., workspace, executor] = words[..]
            && workspace != executor
            && read(workspace) == Some(0)
            && read(executor) == Some(0)
        {
            return Some(words);
        }
    }
    None
}

unsafe extern "C" fn prepare(
    name: *const c_char,
    registers: &[usize; INTEGER_REGISTERS],
    stack: usize,
) -> Status {
    // SAFETY: The library's function passes its own name.
    let name = unsafe { CStr::from_ptr(name) }.to_string_lossy();
    let operator = catalog::named(name.trim_end_matches("GetWorkspaceSize"));
    // SAFETY: The entry point passes the address of its caller's arguments.
    let words = unsafe { scan(registers, stack) };
    let Some([words @ .., workspace, executor]) = words.as_deref() else {
        state().recorder.fail(format!("the end of the arguments of {name} was not found"));
        return INVALID_PARAMETER;
    };
    let operands: Vec<_> = {
        let handles = &state().handles;
        words.iter().map(|&word| handles.operand(word)).collect()
    };
    let tensor_bytes = workspace::tensor_bytes(operator, &operands);
    let workspace_bytes = tensor_bytes + workspace::SYSTEM_BYTES;
    // Not every kernel takes the fixed part, so it is only reported.
    let claimed = if settings().workspaces == Workspaces::Claim { tensor_bytes } else { 0 };
    let prepared = Box::new(Prepared { operator, words: words.to_vec(), operands, workspace_bytes });
    // SAFETY: The scan found both to be aligned words in the caller's frames.
    unsafe {
        (*workspace as *mut u64).write(claimed);
        (*executor as *mut Box<Prepared>).write(prepared);
    }
    SUCCESS
}

/// The work is done here and not when it is prepared, since torch_npu's queue keeps only launches in order.
#[unsafe(no_mangle)]
extern "C" fn null_driver_launch_operator(
    _workspace: usize,
    _bytes: u64,
    executor: Option<Box<Prepared>>,
) -> Status {
    let Some(prepared) = executor else { return INVALID_PARAMETER };
    prepared.launch(&mut state());
    SUCCESS
}
