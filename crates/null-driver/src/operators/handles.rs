//! CANN's functions that make and destroy the tensors, scalars and arrays that operators take by handle.

use std::sync::Arc;

use crate::element::{acl_dtype, load};
use crate::operands::{Operand, View};
use crate::runtime::BAD_PARAMETER;
use crate::session::state;
use crate::{Out, SUCCESS, Status, answer, array};

#[unsafe(no_mangle)]
unsafe extern "C" fn null_aclCreateTensor(
    shape: *const usize,
    dimensions: usize,
    dtype: i32,
    strides: *const usize,
    offset: usize,
    _format: i32,
    _storage_shape: *const usize,
    _storage_dimensions: usize,
    storage: usize,
) -> usize {
    let dtype = acl_dtype(dtype);
    // SAFETY: CANN's contract gives both arrays an entry for each dimension, unless the strides are null.
    let (shape, strides) = unsafe { (array(shape, dimensions), array(strides, dimensions)) };
    let address = storage + offset * dtype.bytes();
    let mut view = View { address, dtype, shape: shape.to_vec(), strides: strides.to_vec() };
    if strides.len() != shape.len() {
        view = view.reshaped(shape);
    }
    state().handles.add(Operand::Tensor(Arc::new(view)), &[])
}

#[unsafe(no_mangle)]
unsafe extern "C" fn null_aclCreateScalar(value: *const u8, dtype: i32) -> usize {
    // SAFETY: CANN's contract has it point to a value of that type.
    let value = unsafe { load(acl_dtype(dtype), value) };
    state().handles.add(Operand::Scalar(value), &[])
}

#[unsafe(no_mangle)]
unsafe extern "C" fn null_aclCreateIntArray(values: *const i64, count: usize) -> usize {
    // SAFETY: CANN's contract gives the array that many values.
    let values = unsafe { array(values, count) };
    state().handles.add(Operand::Integers(values.to_vec()), &[])
}

#[unsafe(no_mangle)]
extern "C" fn null_aclCreateFloatArray() -> usize {
    state().handles.add(Operand::Opaque, &[])
}

#[unsafe(no_mangle)]
extern "C" fn null_aclCreateBoolArray() -> usize {
    state().handles.add(Operand::Opaque, &[])
}

#[unsafe(no_mangle)]
unsafe extern "C" fn null_aclCreateTensorList(members: *const usize, count: usize) -> usize {
    // SAFETY: CANN's contract gives the array that many handles.
    let members = unsafe { array(members, count) };
    let handles = &mut state().handles;
    let views = members.iter().filter_map(|&member| handles.operand(member).tensors().first().cloned());
    handles.add(Operand::Tensors(views.collect()), members)
}

#[unsafe(no_mangle)]
unsafe extern "C" fn null_aclCreateScalarList(members: *const usize, count: usize) -> usize {
    // SAFETY: CANN's contract gives the array that many handles.
    state().handles.add(Operand::Opaque, unsafe { array(members, count) })
}

macro_rules! destroy {
    ($($name:ident),*) => {$(
        #[unsafe(no_mangle)]
        pub extern "C" fn $name(handle: usize) -> Status {
            state().handles.remove(handle);
            SUCCESS
        }
    )*};
}

destroy!(
    null_aclDestroyBoolArray,
    null_aclDestroyFloatArray,
    null_aclDestroyIntArray,
    null_aclDestroyScalar,
    null_aclDestroyScalarList,
    null_aclDestroyTensor,
    null_aclDestroyTensorList
);

/// This is how torch_npu learns the size of a result that depends on values. It frees the shape with
/// `delete[]`, which ends in `free` for an array of integers.
#[unsafe(no_mangle)]
extern "C" fn null_aclGetViewShape(handle: usize, shape: Out<*mut usize>, dimensions: Out<usize>) -> Status {
    let Operand::Tensor(view) = state().handles.operand(handle) else { return BAD_PARAMETER };
    // SAFETY: The block has room for the shape, and is never empty.
    unsafe {
        let copy: *mut usize = libc::calloc(view.shape.len() + 1, size_of::<usize>()).cast();
        assert!(!copy.is_null(), "the host is out of memory");
        copy.copy_from(view.shape.as_ptr(), view.shape.len());
        shape.write(copy);
    }
    answer(dimensions, view.shape.len())
}
