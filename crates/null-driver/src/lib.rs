//! The null driver: a CANN whose memory has addresses and few pages, whose operators compute only small
//! tensors, and whose HCCL has peers that mirror this rank.
//!
//! CANN's `aclrtMalloc` is exported as `null_aclrtMalloc`, and so on. `null_cann::lay_out` writes the
//! libraries that give these functions their real names. Each has the signature and the safety contract of
//! the function that it stands for.

mod contents;
mod element;
mod hccl;
mod kernels;
mod memory;
mod operands;
mod operators;
mod recorder;
mod runtime;
mod session;

/// A result that the caller has made room for.
type Out<'a, T> = &'a mut std::mem::MaybeUninit<T>;

/// An `aclError` or an `HcclResult`.
type Status = i32;

const SUCCESS: Status = 0;

/// Writes the one result of a function that cannot fail.
fn answer<T>(out: Out<T>, value: T) -> Status {
    out.write(value);
    SUCCESS
}

/// A C array, whose pointer may be null when it is empty.
///
/// # Safety
/// Otherwise it must hold `count` values, for as long as the slice is used.
unsafe fn array<'a, T>(values: *const T, count: usize) -> &'a [T] {
    if values.is_null() {
        return &[];
    }
    // SAFETY: The caller vouches for it.
    unsafe { std::slice::from_raw_parts(values, count) }
}

/// Copies text and its terminator into a C buffer, cut to fit.
fn write_text<const N: usize>(out: Out<[u8; N]>, text: &str) -> Status {
    let mut buffer = [0; N];
    let length = text.len().min(N - 1);
    buffer[..length].copy_from_slice(&text.as_bytes()[..length]);
    answer(out, buffer)
}
