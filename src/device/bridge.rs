//! Every call into a device runtime or a trainer's callback. They are made from C++, where an
//! exception can be caught: one that reached Rust would abort the process.
//!
//! Functions and handles cross as addresses. Each caller promises that a function has the
//! signature that `cpp/bridge.h` gives it, and that a handle is alive.

// cxx does not carry doc comments' safety sections over to the functions it generates.
#![allow(clippy::missing_safety_doc)]

pub use ffi::*;

#[cxx::bridge(namespace = "profile_agent")]
mod ffi {
    struct Counters {
        allocated: u64,
        peak_allocated: u64,
        reserved: u64,
        peak_reserved: u64,
    }

    /// One device of libtorch_npu.so, and the functions that act on the calling thread's device.
    #[derive(Clone, Copy)]
    struct NpuRuntime {
        index: i8,
        control: usize,
        is_initialised: usize,
        current_device: usize,
        set_device: usize,
        maybe_set_device: usize,
        /// 0 where torch_npu has no graph capture.
        capture_status: usize,
        synchronize: usize,
        memory_info: usize,
    }

    /// torch_npu's caching allocator, and its two virtual methods.
    struct NpuAllocator {
        object: usize,
        read_stats: usize,
        reset_peak: usize,
        /// Whether its statistics own heap memory.
        stats_own_heap: bool,
    }

    unsafe extern "C++" {
        include!("bridge.h");

        unsafe fn call(function: usize) -> Result<i32>;
        unsafe fn call_on(function: usize, first: usize) -> Result<i32>;
        unsafe fn call_on_pair(function: usize, first: usize, second: usize) -> Result<i32>;
        unsafe fn call_for_pointer(function: usize) -> Result<usize>;
        unsafe fn acl_memory_info(function: usize, free: &mut usize, total: &mut usize) -> Result<i32>;
        unsafe fn acl_create_event(function: usize, event: &mut usize) -> Result<i32>;
        unsafe fn acl_elapsed(function: usize, ms: &mut f32, start: usize, end: usize) -> Result<i32>;

        unsafe fn npu_is_up(runtime: &NpuRuntime) -> Result<bool>;
        unsafe fn npu_synchronize(runtime: &NpuRuntime) -> Result<bool>;
        unsafe fn npu_memory_info(runtime: &NpuRuntime, free: &mut usize, total: &mut usize) -> Result<i32>;
        unsafe fn npu_new_event(construct: usize, takes_flags: bool) -> Result<usize>;
        unsafe fn npu_record(runtime: &NpuRuntime, record: usize, event: usize) -> Result<bool>;
        unsafe fn npu_elapsed_ms(
            runtime: &NpuRuntime,
            elapsed: usize,
            start: usize,
            end: usize,
        ) -> Result<f32>;
        unsafe fn npu_delete_event(runtime: &NpuRuntime, destroy: usize, event: usize) -> Result<()>;
        unsafe fn npu_stats_size(allocator: &NpuAllocator, index: i8) -> Result<usize>;
        unsafe fn npu_counters(allocator: &NpuAllocator, index: i8) -> Result<Counters>;
        unsafe fn npu_reset_peak(allocator: &NpuAllocator, index: i8) -> Result<()>;

        unsafe fn find_slots(variable: usize, methods: &[usize], argument: usize, slots: &mut [i32]);
    }
}
