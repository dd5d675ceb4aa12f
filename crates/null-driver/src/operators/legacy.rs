//! The older `aclop` operators, which torch_npu falls back on. They are recorded, and never computed.

use std::ffi::{CStr, c_char};

use null_cann::{Argument, Call, Cause, Tensor};

use crate::contents::{Loss, Span};
use crate::element::acl_dtype;
use crate::session::state;
use crate::{SUCCESS, Status, array};

#[unsafe(no_mangle)]
unsafe extern "C" fn null_aclCreateTensorDesc(
    dtype: i32,
    dimensions: i32,
    shape: *const usize,
) -> Box<Tensor> {
    // SAFETY: CANN's contract gives the shape that many entries.
    let shape = unsafe { array(shape, dimensions.max(0) as usize) }.to_vec();
    Box::new(Tensor { dtype: acl_dtype(dtype), shape, contiguous: true })
}

#[unsafe(no_mangle)]
extern "C" fn null_aclDestroyTensorDesc(_description: Option<Box<Tensor>>) {}

#[unsafe(no_mangle)]
extern "C" fn null_aclCreateDataBuffer(address: usize, bytes: usize) -> Box<Span> {
    Box::new(address..address + bytes)
}

#[unsafe(no_mangle)]
extern "C" fn null_aclDestroyDataBuffer(_buffer: Option<Box<Span>>) -> Status {
    SUCCESS
}

/// Attributes are dropped, so any handle but null will do.
#[unsafe(no_mangle)]
extern "C" fn null_aclopCreateAttr() -> usize {
    1
}

#[unsafe(no_mangle)]
unsafe extern "C" fn null_aclopCompileAndExecute(
    name: *const c_char,
    input_count: u32,
    inputs: *const Option<&Tensor>,
    _input_buffers: usize,
    output_count: u32,
    outputs: *const Option<&Tensor>,
    output_buffers: *const Option<&Span>,
) -> Status {
    // SAFETY: CANN's contract makes the name a C string, and gives the arrays that many of the handles above.
    let (name, inputs, outputs, buffers) = unsafe {
        let outputs = array(outputs, output_count as usize);
        (
            CStr::from_ptr(name),
            array(inputs, input_count as usize),
            outputs,
            array(output_buffers, outputs.len()),
        )
    };
    let mut state = state();
    let operator = super::catalog::named(&format!("aclop{}", name.to_string_lossy())).name;
    for (output, span) in outputs.iter().zip(buffers).filter_map(|(output, span)| output.zip(*span)) {
        if state.memory.is_on_device(span) {
            let cause = if output.dtype.is_integer() { Cause::NoKernel } else { Cause::ModelValues };
            state.contents.blank(span.clone(), Some(Loss { cause, operator, dtype: output.dtype }));
        }
    }
    let arguments = inputs.iter().chain(outputs).flatten().map(|&tensor| Argument::Tensor(tensor.clone()));
    state.recorder.record(Call::Operator {
        name: operator.to_owned(),
        arguments: arguments.collect(),
        workspace_bytes: 0,
    });
    SUCCESS
}

#[unsafe(no_mangle)]
unsafe extern "C" fn null_aclopCompileAndExecuteV2(
    name: *const c_char,
    input_count: u32,
    inputs: *const Option<&Tensor>,
    input_buffers: usize,
    output_count: u32,
    outputs: *const Option<&Tensor>,
    output_buffers: *const Option<&Span>,
) -> Status {
    // SAFETY: The contracts are the same.
    unsafe {
        null_aclopCompileAndExecute(
            name,
            input_count,
            inputs,
            input_buffers,
            output_count,
            outputs,
            output_buffers,
        )
    }
}
