//! The types of `profile_agent.h`. Their comments are that header's.

use std::ffi::{c_char, c_int, c_void};

use profile_agent_core::capture::{Collective, ModuleKind, TensorShape};

use super::arguments::{items, name, optional_name};
use crate::device::callbacks::Callbacks;
use crate::trainer::Error;

/// A registered module, valid until pa_shutdown(). Never 0.
pub type pa_module = u32;

/// A collective that has begun.
pub type pa_ticket = u64;

/// A module's place in the model: one of the PA_KIND_ values.
pub type pa_module_kind = u32;

/// Not said. The planner then goes by the module's path.
pub const PA_KIND_UNKNOWN: pa_module_kind = 0;
/// A whole model chunk, around its blocks.
pub const PA_KIND_ROOT: pa_module_kind = 1;
/// A block before the layers, such as the embedding.
pub const PA_KIND_HEAD: pa_module_kind = 2;
/// A dense transformer layer.
pub const PA_KIND_LAYER: pa_module_kind = 3;
/// A layer with experts.
pub const PA_KIND_MOE_LAYER: pa_module_kind = 4;
/// A placeholder layer that does no work.
pub const PA_KIND_NOOP_LAYER: pa_module_kind = 5;
/// A multi-token prediction layer.
pub const PA_KIND_MTP_LAYER: pa_module_kind = 6;
/// The final norm.
pub const PA_KIND_NORM: pa_module_kind = 7;
/// A block after the layers, such as the output layer.
pub const PA_KIND_TAIL: pa_module_kind = 8;
/// The loss.
pub const PA_KIND_LOSS: pa_module_kind = 9;
/// Anything else, such as a part of a layer.
pub const PA_KIND_OTHER: pa_module_kind = 10;

pub fn module_kind(kind: pa_module_kind) -> Result<Option<ModuleKind>, Error> {
    Ok(Some(match kind {
        PA_KIND_UNKNOWN => return Ok(None),
        PA_KIND_ROOT => ModuleKind::Root,
        PA_KIND_HEAD => ModuleKind::Head,
        PA_KIND_LAYER => ModuleKind::Layer,
        PA_KIND_MOE_LAYER => ModuleKind::MoeLayer,
        PA_KIND_NOOP_LAYER => ModuleKind::NoopLayer,
        PA_KIND_MTP_LAYER => ModuleKind::MtpLayer,
        PA_KIND_NORM => ModuleKind::Norm,
        PA_KIND_TAIL => ModuleKind::Tail,
        PA_KIND_LOSS => ModuleKind::Loss,
        PA_KIND_OTHER => ModuleKind::Other,
        _ => return Err(Error::Argument(format!("kind {kind} is none of the PA_KIND_ values"))),
    }))
}

/// An allocator's counters. Each arrives as PA_UNKNOWN; leave it so if it is not counted.
#[repr(C)]
pub struct pa_memory {
    /// In live tensors.
    pub allocated_bytes: u64,
    /// The most that was allocated since the last reset_peak.
    pub peak_allocated_bytes: u64,
    /// Taken from the device, cached blocks included.
    pub reserved_bytes: u64,
    /// The most that was reserved since the last reset_peak.
    pub peak_reserved_bytes: u64,
}

/// A trainer's own view of its device. Start from zeros: what is left 0 or NULL stays the back
/// end's. A callback returns 0; any other result, or an exception, switches the agent off.
/// Callbacks run on the thread that called the agent, one at a time, and cannot call the agent.
#[repr(C)]
pub struct pa_callbacks {
    /// Passed to each callback. It must stay valid until pa_shutdown().
    pub user_data: *mut c_void,
    /// Returns once all work queued so far has run, the trainer's own queues included.
    pub synchronize: Option<unsafe extern "C" fn(user_data: *mut c_void) -> c_int>,
    /// Fills in the counters.
    pub read_memory: Option<unsafe extern "C" fn(user_data: *mut c_void, memory: *mut pa_memory) -> c_int>,
    /// Lowers both peaks to the current values. Without it, peaks are ignored.
    pub reset_peak: Option<unsafe extern "C" fn(user_data: *mut c_void) -> c_int>,
    /// The device's name, for the capture.
    pub device_name: *const c_char,
    /// The device's memory, which is the planner's default limit.
    pub total_bytes: u64,
}

impl pa_callbacks {
    /// # Safety
    /// Its pointers are null or valid.
    pub(super) unsafe fn read(&self) -> Result<Callbacks, Error> {
        if self.reset_peak.is_some() && self.read_memory.is_none() {
            return Err(Error::Argument("reset_peak is of no use without read_memory".into()));
        }
        Ok(Callbacks {
            user_data: self.user_data as usize,
            synchronize: self.synchronize.map(|function| function as usize),
            read_memory: self.read_memory.map(|function| function as usize),
            reset_peak: self.reset_peak.map(|function| function as usize),
            // SAFETY: the caller's promise.
            device_name: unsafe { optional_name("device_name", self.device_name) }?.map(str::to_owned),
            total_bytes: Some(self.total_bytes).filter(|&bytes| bytes != 0),
        })
    }
}

/// A tensor's shape and type.
#[repr(C)]
pub struct pa_tensor {
    /// One size for each dimension.
    pub shape: *const u64,
    pub dimensions: usize,
    /// As PyTorch spells it, such as "bfloat16". May be NULL.
    pub dtype: *const c_char,
}

/// # Safety
/// `first` is null or points at `count` tensors, whose pointers are null or valid.
pub unsafe fn shapes(what: &str, first: *const pa_tensor, count: usize) -> Result<Vec<TensorShape>, Error> {
    // SAFETY: the caller's promise.
    unsafe {
        let read = |tensor: &pa_tensor| {
            let shape = items("shape", tensor.shape, tensor.dimensions)?.to_vec();
            Ok(TensorShape { shape, dtype: optional_name("dtype", tensor.dtype)?.unwrap_or_default().into() })
        };
        items(what, first, count)?.iter().map(read).collect()
    }
}

/// A collective or a pipeline transfer. Start from zeros: only `kind` is required.
#[repr(C)]
pub struct pa_collective {
    /// "all_reduce", "all_gather", "reduce_scatter", "all_to_all", "broadcast", "send" or "recv".
    pub kind: *const c_char,
    /// A name that is the same on all members of the group, and on no other group.
    pub group: *const c_char,
    pub group_size: u32,
    /// For "send" and "recv", the global rank at the other end.
    pub peer: u32,
    /// The size of the message on this rank.
    pub bytes: u64,
    /// Not 0 if it overlaps with compute.
    pub asynchronous: c_int,
    /// The part of a layer that calls it: "attention" or "mlp".
    pub part: *const c_char,
    pub inputs: *const pa_tensor,
    pub input_count: usize,
    pub outputs: *const pa_tensor,
    pub output_count: usize,
}

impl pa_collective {
    /// # Safety
    /// Its pointers are null or valid.
    pub(super) unsafe fn read(&self) -> Result<Collective, Error> {
        // SAFETY: the caller's promise.
        unsafe {
            let kind = name("kind", self.kind)?;
            Ok(Collective {
                kind: kind.into(),
                group: optional_name("group", self.group)?.unwrap_or_default().into(),
                group_size: self.group_size,
                peer: matches!(kind, "send" | "recv").then_some(self.peer),
                bytes: self.bytes,
                asynchronous: self.asynchronous != 0,
                part: optional_name("part", self.part)?.map(str::to_owned),
                input_shapes: shapes("inputs", self.inputs, self.input_count)?,
                output_shapes: shapes("outputs", self.outputs, self.output_count)?,
                ..Collective::default()
            })
        }
    }
}
