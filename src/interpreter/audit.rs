//! Adds an audit hook before the interpreter has chosen its allocator.
//!
//! Python allocates the hook's entry at once, and frees it at exit with whichever allocator it has by
//! then. The debug allocator of `-X dev` and `PYTHONMALLOC=debug` aborts on a block that is not its
//! own. So the entry's address is noted, and that one block goes back to where it came from.

use std::ffi::{CStr, c_int, c_void};
use std::mem::MaybeUninit;
use std::ptr;
use std::sync::atomic::{AtomicPtr, Ordering::Relaxed};

use once_cell::sync::OnceCell;

use super::api::{Allocator, Api, AuditHook, api};

/// The last event that a hook gets, just before its entry is freed.
const HOOKS_ARE_CLEARED: &CStr = c"cpython._PySys_ClearAuditHooks";
const RAW_DOMAIN: c_int = 0;

static AT_START: OnceCell<Allocator> = OnceCell::new();
static AT_EXIT: OnceCell<Allocator> = OnceCell::new();
static ENTRY: AtomicPtr<c_void> = AtomicPtr::new(ptr::null_mut());

/// Adds the one hook, which must pass each event to [`on_event`].
///
/// # Safety
/// The interpreter must not have started, so that no other thread uses its allocator.
pub unsafe fn add_hook(api: &Api, hook: AuditHook) {
    let original = AT_START.get_or_init(|| raw_allocator(api));
    // SAFETY: both allocators hand out the original's blocks, and Python copies the structures.
    unsafe {
        (api.PyMem_SetAllocator)(RAW_DOMAIN, &Allocator { malloc: allocate_entry, ..*original });
        (api.PySys_AddAuditHook)(hook, ptr::null_mut());
        (api.PyMem_SetAllocator)(RAW_DOMAIN, original);
    }
}

#[inline]
pub fn on_event(event: &CStr) {
    if event == HOOKS_ARE_CLEARED {
        prepare_to_free_entry();
    }
}

#[cold]
fn prepare_to_free_entry() {
    let (Some(api), Some(original)) = (api(), AT_START.get()) else { return };
    let current = raw_allocator(api);
    if !ptr::fn_addr_eq(current.free, original.free) && AT_EXIT.set(current).is_ok() {
        // SAFETY: every other block is still allocated and freed by the current allocator.
        unsafe { (api.PyMem_SetAllocator)(RAW_DOMAIN, &Allocator { free: free_where_allocated, ..current }) };
    }
}

fn raw_allocator(api: &Api) -> Allocator {
    let mut allocator = MaybeUninit::uninit();
    // SAFETY: the call is allowed at any time, and fills the whole structure.
    unsafe {
        (api.PyMem_GetAllocator)(RAW_DOMAIN, allocator.as_mut_ptr());
        allocator.assume_init()
    }
}

unsafe extern "C" fn allocate_entry(context: *mut c_void, bytes: usize) -> *mut c_void {
    // SAFETY: the context is the original's own.
    let block =
        AT_START.get().map_or(ptr::null_mut(), |original| unsafe { (original.malloc)(context, bytes) });
    ENTRY.store(block, Relaxed);
    block
}

unsafe extern "C" fn free_where_allocated(_: *mut c_void, block: *mut c_void) {
    let is_entry = ENTRY.compare_exchange(block, ptr::null_mut(), Relaxed, Relaxed).is_ok();
    if let Some(allocator) = if is_entry { AT_START.get() } else { AT_EXIT.get() } {
        // SAFETY: this is the allocator that made the block.
        unsafe { (allocator.free)(allocator.context, block) }
    }
}
