//! Counts the bytes that pass through `c10::alloc_cpu` and `c10::free_cpu`.

use std::cell::RefCell;
use std::ffi::{CStr, c_void};
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};
use std::sync::{Mutex, MutexGuard, PoisonError};

use libloading::os::unix::{Library, RTLD_LAZY};
use once_cell::sync::OnceCell;
use rustc_hash::{FxBuildHasher, FxHashMap};

use super::imports;

const ALLOCATE: &CStr = c"_ZN3c109alloc_cpuEm";
const FREE: &CStr = c"_ZN3c108free_cpuEPv";

// `alloc_cpu` throws when memory runs out, and Python must get that exception.
type Allocate = unsafe extern "C-unwind" fn(usize) -> *mut c_void;
type Free = unsafe extern "C-unwind" fn(*mut c_void);
type Sizes = FxHashMap<usize, u64>;

static ORIGINALS: OnceCell<(Allocate, Free)> = OnceCell::new();
static COUNTING: AtomicBool = AtomicBool::new(false);
/// The standard mutex is a bare futex, so it can be released in the child of a fork.
static SIZES: Mutex<Sizes> = Mutex::new(Sizes::with_hasher(FxBuildHasher));
// Written under the lock, and read without it.
static ALLOCATED: AtomicU64 = AtomicU64::new(0);
static PEAK: AtomicU64 = AtomicU64::new(0);

/// Returns whether counting began just now, so that tensors which are already alive need [`adopt`].
pub fn start_counting() -> bool {
    if COUNTING.load(Relaxed) || ORIGINALS.get_or_try_init(find_originals).is_err() {
        return false;
    }
    // SAFETY: both replacements have their original's signature, and pass every call on to it.
    let redirected =
        unsafe { imports::redirect(&[(FREE, free as Free as _), (ALLOCATE, allocate as Allocate as _)]) };
    COUNTING.store(redirected >= 2, Relaxed);
    redirected >= 2
}

/// Takes the counter out of the allocator's path.
pub fn stop_counting() {
    let Some(&(allocate, free)) = ORIGINALS.get().filter(|_| COUNTING.swap(false, Relaxed)) else { return };
    // SAFETY: these are the functions that the imports name.
    unsafe { imports::redirect(&[(ALLOCATE, allocate as _), (FREE, free as _)]) };
    let mut sizes = sizes();
    *sizes = Sizes::default();
    ALLOCATED.store(0, Relaxed);
    PEAK.store(0, Relaxed);
}

/// Counts a block as allocated. One that is counted already is not counted twice.
pub fn adopt(address: usize, bytes: u64) {
    let mut sizes = sizes();
    if COUNTING.load(Relaxed) && address != 0 {
        let allocated = ALLOCATED.load(Relaxed) + bytes - sizes.insert(address, bytes).unwrap_or(0);
        ALLOCATED.store(allocated, Relaxed);
        if allocated > PEAK.load(Relaxed) {
            PEAK.store(allocated, Relaxed);
        }
    }
}

/// Allocated bytes, and their peak.
#[inline]
pub(super) fn read() -> Option<(u64, u64)> {
    let allocated = ALLOCATED.load(Relaxed);
    COUNTING.load(Relaxed).then(|| (allocated, PEAK.load(Relaxed).max(allocated)))
}

#[inline]
pub(super) fn reset_peak() {
    PEAK.store(ALLOCATED.load(Relaxed), Relaxed);
}

fn sizes() -> MutexGuard<'static, Sizes> {
    SIZES.lock().unwrap_or_else(PoisonError::into_inner)
}

unsafe extern "C-unwind" fn allocate(bytes: usize) -> *mut c_void {
    // SAFETY: imports lead here only once `ORIGINALS` is set, and the argument is the caller's own.
    let block = unsafe { ORIGINALS.get_unchecked().0(bytes) };
    adopt(block as usize, bytes as u64);
    block
}

unsafe extern "C-unwind" fn free(block: *mut c_void) {
    // Forgotten before it is freed, since another thread may get the same address at once.
    let mut sizes = sizes();
    if let Some(bytes) = sizes.remove(&(block as usize)) {
        ALLOCATED.store(ALLOCATED.load(Relaxed) - bytes, Relaxed);
    }
    drop(sizes);
    // SAFETY: as in `allocate`.
    unsafe { ORIGINALS.get_unchecked().1(block) }
}

fn find_originals() -> Result<(Allocate, Free), libloading::Error> {
    // SAFETY: with RTLD_NOLOAD no initializer runs. The mangled names fix the signatures, and the
    // handle is never closed, so the functions stay valid.
    let originals = unsafe {
        let library = Library::open(Some("libc10.so"), RTLD_LAZY | libc::RTLD_NOLOAD)?;
        let originals = (*library.get::<Allocate>(ALLOCATE)?, *library.get::<Free>(FREE)?);
        library.into_raw();
        originals
    };
    hold_lock_across_fork();
    Ok(originals)
}

/// Otherwise a data loader forked while another thread allocates would hang on its first tensor.
fn hold_lock_across_fork() {
    thread_local!(static HELD: RefCell<Option<MutexGuard<'static, Sizes>>> = const { RefCell::new(None) });
    extern "C" fn before() {
        let _ = HELD.try_with(|held| held.replace(Some(sizes())));
    }
    extern "C" fn after() {
        let _ = HELD.try_with(RefCell::take);
    }
    // SAFETY: the handlers only take and release a futex, on the forking thread.
    unsafe { libc::pthread_atfork(Some(before), Some(after), Some(after)) };
}
