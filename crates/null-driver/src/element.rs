//! Single elements in memory. The driver computes in `f64`, which holds integers exactly up to 2^53.

use half::{bf16, f16};
use null_cann::Dtype;

/// The type that an `aclDataType` stands for.
pub fn acl_dtype(code: i32) -> Dtype {
    match code {
        0 => Dtype::Float32,
        1 => Dtype::Float16,
        2 => Dtype::Int8,
        3 => Dtype::Int32,
        4 => Dtype::Uint8,
        6 => Dtype::Int16,
        7 => Dtype::Uint16,
        8 => Dtype::Uint32,
        9 => Dtype::Int64,
        10 => Dtype::Uint64,
        11 => Dtype::Float64,
        12 => Dtype::Bool,
        16 => Dtype::Complex64,
        17 => Dtype::Complex128,
        27 => Dtype::Bfloat16,
        33 => Dtype::Complex32,
        _ => Dtype::Narrow,
    }
}

/// Whether [`load`] and [`store`] know the type.
pub fn is_computed(dtype: Dtype) -> bool {
    !matches!(dtype, Dtype::Complex32 | Dtype::Complex64 | Dtype::Complex128 | Dtype::Narrow)
}

/// # Safety
/// An element of that type must be readable at the address.
#[inline]
pub unsafe fn load(dtype: Dtype, address: *const u8) -> f64 {
    // SAFETY: The caller vouches for the address, and any bits are a value of these types.
    unsafe {
        match dtype {
            Dtype::Bool => f64::from(address.read() != 0),
            Dtype::Int8 => address.cast::<i8>().read().into(),
            Dtype::Uint8 => address.read().into(),
            Dtype::Int16 => address.cast::<i16>().read_unaligned().into(),
            Dtype::Uint16 => address.cast::<u16>().read_unaligned().into(),
            Dtype::Int32 => address.cast::<i32>().read_unaligned().into(),
            Dtype::Uint32 => address.cast::<u32>().read_unaligned().into(),
            Dtype::Int64 => address.cast::<i64>().read_unaligned() as f64,
            Dtype::Uint64 => address.cast::<u64>().read_unaligned() as f64,
            Dtype::Float16 => address.cast::<f16>().read_unaligned().into(),
            Dtype::Bfloat16 => address.cast::<bf16>().read_unaligned().into(),
            Dtype::Float32 => address.cast::<f32>().read_unaligned().into(),
            Dtype::Float64 => address.cast::<f64>().read_unaligned(),
            Dtype::Complex32 | Dtype::Complex64 | Dtype::Complex128 | Dtype::Narrow => 0.0,
        }
    }
}

/// Integers wrap, as on a device. What is not finite in its type becomes 0: lost values are zeroes, so a
/// loss is 0 / 0, and a trainer would stop at it or skip its optimizer.
///
/// # Safety
/// An element of that type must be writable at the address.
#[inline]
pub unsafe fn store(dtype: Dtype, address: *mut u8, value: f64) {
    let within = |largest: f64| if value.abs() <= largest { value } else { 0.0 };
    let value = within(f64::MAX);
    let integer = value as i64;
    // SAFETY: The caller vouches for the address.
    unsafe {
        match dtype {
            Dtype::Bool => address.write((value != 0.0).into()),
            Dtype::Int8 | Dtype::Uint8 => address.write(integer as u8),
            Dtype::Int16 | Dtype::Uint16 => address.cast::<u16>().write_unaligned(integer as u16),
            Dtype::Int32 | Dtype::Uint32 => address.cast::<u32>().write_unaligned(integer as u32),
            Dtype::Int64 | Dtype::Uint64 => address.cast::<i64>().write_unaligned(integer),
            Dtype::Float16 => address.cast::<f16>().write_unaligned(f16::from_f64(within(f16::MAX.into()))),
            Dtype::Bfloat16 => {
                address.cast::<bf16>().write_unaligned(bf16::from_f64(within(bf16::MAX.into())))
            }
            Dtype::Float32 => address.cast::<f32>().write_unaligned(within(f32::MAX.into()) as f32),
            Dtype::Float64 => address.cast::<f64>().write_unaligned(value),
            Dtype::Complex32 | Dtype::Complex64 | Dtype::Complex128 | Dtype::Narrow => {}
        }
    }
}
