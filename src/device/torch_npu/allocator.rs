//! The counters of torch_npu's caching allocator, read by virtual calls.

use std::ffi::{CStr, c_char, c_int, c_long};
use std::sync::atomic::{AtomicUsize, Ordering};

use once_cell::sync::OnceCell;

use crate::device::bridge::{self, NpuAllocator};
use crate::device::exceptions::threw;
use crate::device::loaded::Loaded;
use crate::device::{DeviceError, DeviceResult, Memory};

const VARIABLE: &str = "_ZN7c10_npu19NPUCachingAllocator9allocatorE";
const CLASS: &CStr = c"N7c10_npu19NPUCachingAllocator19NpuCachingAllocatorE";
const METHOD_TABLE: &str = "_Z22THNPModule_get_methodsv";

/// The sizes of `DeviceStats` whose layout is known.
const PLAIN_STATS_BYTES: usize = 952;
const OWNING_STATS_BYTES: usize = 1016;

pub struct Allocator {
    /// Where torch_npu keeps its current allocator.
    variable: &'static AtomicUsize,
    methods: NpuAllocator,
    index: i8,
}

fn variable(library: &Loaded) -> DeviceResult<&'static AtomicUsize> {
    // SAFETY: the symbol is a `std::atomic<NPUAllocator *>`, and Python never unloads an extension.
    Ok(unsafe { AtomicUsize::from_ptr(library.required(VARIABLE)? as *mut usize) })
}

/// Entry `slot` of an object's virtual table. Entry -1 is its type information.
///
/// # Safety
/// `object` is a live polymorphic object whose table has that entry.
unsafe fn table_entry(object: usize, slot: isize) -> usize {
    // SAFETY: under the Itanium ABI an object starts with its table's address.
    unsafe { *(*(object as *const *const usize)).offset(slot) }
}

/// Whether the job has put an allocator of its own in place. Such a one need not have statistics,
/// and torch_npu does not check before it reads them, so they are unsafe through Python too.
pub fn is_replaced(library: &Loaded) -> bool {
    let Some(object) = variable(library).ok().map(|variable| variable.load(Ordering::Acquire)) else {
        return false;
    };
    // SAFETY: an allocator is polymorphic, and the second word of its type information is its name.
    object != 0
        && unsafe { CStr::from_ptr(*(table_entry(object, -1) as *const *const c_char).add(1)) } != CLASS
}

#[repr(C)]
struct PyMethodDef {
    name: *const c_char,
    function: usize,
    flags: c_int,
    doc: *const c_char,
}

/// The function behind one of `torch_npu._C`'s one-argument methods.
fn python_method(library: &Loaded, name: &CStr) -> DeviceResult<usize> {
    const METH_O: c_int = 8;
    let get_table = library.required(METHOD_TABLE)?;
    // SAFETY: `PyMethodDef *THNPModule_get_methods()`.
    let table = unsafe { bridge::call_for_pointer(get_table) }.map_err(threw(METHOD_TABLE))?;
    (0..)
        // SAFETY: the table is static, and the walk stops at the null name that ends it.
        .map(|i| unsafe { &*(table as *const PyMethodDef).add(i) })
        .take_while(|method| !method.name.is_null())
        // SAFETY: the name is a static string.
        .find(|method| method.flags == METH_O && unsafe { CStr::from_ptr(method.name) } == name)
        .map(|method| method.function)
        .ok_or_else(|| DeviceError::Failed(format!("torch_npu has no method {name:?}")))
}

/// The slots of `getDeviceStats` and `resetPeakStats`. The caller holds the GIL.
fn find_slots(library: &Loaded, variable: &AtomicUsize) -> DeviceResult<[i32; 2]> {
    let methods =
        [python_method(library, c"_npu_memoryStats")?, python_method(library, c"_npu_resetPeakMemoryStats")?];
    let from_long = Loaded::process().required("PyLong_FromLong")?;
    // SAFETY: that is the function's signature, and the GIL is held. Python never frees a zero.
    let zero = unsafe { std::mem::transmute::<usize, extern "C" fn(c_long) -> usize>(from_long) }(0);
    let mut slots = [-1; 2];
    // SAFETY: both methods take a device index, and they run only in a child process.
    unsafe { bridge::find_slots(variable.as_ptr() as usize, &methods, zero, &mut slots) };
    if slots.contains(&-1) || slots[0] == slots[1] {
        return Err(DeviceError::Failed("the allocator's virtual methods could not be found".into()));
    }
    Ok(slots)
}

impl Allocator {
    /// The caller holds the GIL, and has found the allocator not to be replaced.
    pub fn open(library: &Loaded, index: i8) -> DeviceResult<Self> {
        static SLOTS: OnceCell<[i32; 2]> = OnceCell::new();
        let variable = variable(library)?;
        let object = variable.load(Ordering::Acquire);
        if object == 0 {
            return Err(DeviceError::Failed("torch_npu has no allocator".into()));
        }
        let slots = SLOTS.get_or_try_init(|| find_slots(library, variable))?;
        // SAFETY: torch_npu itself calls these slots on this object.
        let [read_stats, reset_peak] = slots.map(|slot| unsafe { table_entry(object, slot as isize) });
        let mut methods = NpuAllocator { object, read_stats, reset_peak, stats_own_heap: false };
        // SAFETY: the methods are the allocator's own.
        methods.stats_own_heap = match unsafe { bridge::npu_stats_size(&methods, index) } {
            Ok(PLAIN_STATS_BYTES) => false,
            Ok(OWNING_STATS_BYTES) => true,
            Ok(size) => {
                return Err(DeviceError::Failed(format!(
                    "statistics of {size} bytes have an unknown layout"
                )));
            }
            Err(exception) => return Err(threw("getDeviceStats")(exception)),
        };
        Ok(Self { variable, methods, index })
    }

    fn methods(&self) -> DeviceResult<&NpuAllocator> {
        if self.variable.load(Ordering::Acquire) != self.methods.object {
            return Err(DeviceError::Failed("the job has replaced torch_npu's allocator".into()));
        }
        Ok(&self.methods)
    }

    pub fn memory(&self) -> DeviceResult<Memory> {
        // SAFETY: the methods belong to the current allocator, and the layout has been measured.
        let counters = unsafe { bridge::npu_counters(self.methods()?, self.index) };
        counters.map(Memory::from).map_err(threw("getDeviceStats"))
    }

    pub fn reset_peak(&self) -> DeviceResult<()> {
        // SAFETY: the methods belong to the current allocator.
        unsafe { bridge::npu_reset_peak(self.methods()?, self.index) }.map_err(threw("resetPeakStats"))
    }
}

impl From<bridge::Counters> for Memory {
    fn from(counters: bridge::Counters) -> Self {
        Self {
            allocated: Some(counters.allocated),
            peak_allocated: Some(counters.peak_allocated),
            reserved: Some(counters.reserved),
            peak_reserved: Some(counters.peak_reserved),
        }
    }
}
