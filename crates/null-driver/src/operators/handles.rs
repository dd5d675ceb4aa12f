//! The tensors, scalars and arrays that operators take by handle.

use std::sync::Arc;

use null_cann::Argument;

use super::View;
use crate::element::{acl_dtype, load};
use crate::runtime::BAD_PARAMETER;
use crate::session::state;
use crate::{Out, SUCCESS, Status, answer, array};

/// The low half of every handle; the high half is its index. A `bool` or an `int` passed on the stack
/// overwrites only the low bytes of its slot, so it cannot revive a handle that the slot held before.
const HANDLE_MARK: usize = 0xa5c3_e7d8;

/// One argument of an operator.
#[derive(Clone, Debug)]
pub enum Operand {
    Tensor(Arc<View>),
    Tensors(Vec<Arc<View>>),
    Scalar(f64),
    Integers(Vec<i64>),
    /// An array or a list that no kernel reads.
    Opaque,
    /// A plain C value, or the null of an absent handle. Only the bytes of its own type mean anything.
    Word(usize),
}

impl Operand {
    pub fn tensors(&self) -> &[Arc<View>] {
        match self {
            Self::Tensor(view) => std::slice::from_ref(view),
            Self::Tensors(views) => views,
            _ => &[],
        }
    }

    pub fn described(&self) -> Option<Argument> {
        match self {
            Self::Tensor(view) => Some(Argument::Tensor(view.described())),
            Self::Tensors(views) => {
                Some(Argument::Tensors(views.iter().map(|view| view.described()).collect()))
            }
            Self::Scalar(value) => Some(Argument::Scalar(format!("{value:?}"))),
            Self::Integers(values) => Some(Argument::Integers(values.clone())),
            Self::Opaque | Self::Word(_) => None,
        }
    }
}

struct Entry {
    operand: Operand,
    /// A list owns the handles that it was made from.
    members: Vec<usize>,
}

#[derive(Default)]
pub struct Handles {
    entries: Vec<Option<Entry>>,
    vacant: Vec<usize>,
}

fn index(handle: usize) -> Option<usize> {
    (handle as u32 as usize == HANDLE_MARK).then_some(handle >> 32)
}

impl Handles {
    /// What a word of an operator's arguments stands for.
    pub fn operand(&self, word: usize) -> Operand {
        let entry = index(word).and_then(|index| self.entries.get(index)?.as_ref());
        entry.map_or(Operand::Word(word), |entry| entry.operand.clone())
    }

    pub fn replace(&mut self, handle: usize, operand: Operand) {
        if let Some(entry) = index(handle).and_then(|index| self.entries.get_mut(index)?.as_mut()) {
            entry.operand = operand;
        }
    }

    fn add(&mut self, operand: Operand, members: &[usize]) -> usize {
        let index = self.vacant.pop().unwrap_or_else(|| {
            self.entries.push(None);
            self.entries.len() - 1
        });
        self.entries[index] = Some(Entry { operand, members: members.to_vec() });
        index << 32 | HANDLE_MARK
    }

    fn remove(&mut self, handle: usize) {
        let Some(index) = index(handle) else { return };
        if let Some(entry) = self.entries.get_mut(index).and_then(Option::take) {
            self.vacant.push(index);
            entry.members.into_iter().for_each(|member| self.remove(member));
        }
    }
}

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
