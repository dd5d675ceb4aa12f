//! C's pointers, checked.

use std::ffi::c_char;
use std::mem::MaybeUninit;

use crate::trainer::Error;

const MAX_NAME_BYTES: usize = 4096;
const MAX_JSON_BYTES: usize = 1 << 20;
const MAX_ITEMS: usize = 1024;

pub fn null(name: &str) -> Error {
    Error::Argument(format!("{name} is NULL"))
}

/// The first `limit` bytes of a string, or all of it.
///
/// # Safety
/// `text` is a C string.
pub unsafe fn bytes<'a>(text: *const c_char, limit: usize) -> &'a [u8] {
    // SAFETY: `strnlen` stops at the end of the string.
    unsafe { std::slice::from_raw_parts(text.cast(), libc::strnlen(text, limit)) }
}

/// # Safety
/// `text` is null or a C string.
unsafe fn utf8<'a>(name: &str, text: *const c_char, limit: usize) -> Result<Option<&'a str>, Error> {
    if text.is_null() {
        return Ok(None);
    }
    // SAFETY: it is not null.
    let bytes = unsafe { bytes(text, limit + 1) };
    if bytes.len() > limit {
        return Err(Error::Argument(format!("{name} is longer than {limit} bytes")));
    }
    let text = str::from_utf8(bytes);
    text.map(Some)
        .map_err(|error| Error::Argument(format!("{name} is not UTF-8 at byte {}", error.valid_up_to())))
}

/// # Safety
/// `text` is null or a C string.
pub unsafe fn optional_name<'a>(name: &str, text: *const c_char) -> Result<Option<&'a str>, Error> {
    // SAFETY: the caller's promise.
    unsafe { utf8(name, text, MAX_NAME_BYTES) }
}

/// # Safety
/// `text` is null or a C string.
pub unsafe fn name<'a>(name: &str, text: *const c_char) -> Result<&'a str, Error> {
    // SAFETY: the caller's promise.
    match unsafe { optional_name(name, text) }? {
        None => Err(null(name)),
        Some("") => Err(Error::Argument(format!("{name} is empty"))),
        Some(text) => Ok(text),
    }
}

/// # Safety
/// `text` is null or a C string.
pub unsafe fn json<'a>(name: &str, text: *const c_char) -> Result<Option<&'a str>, Error> {
    // SAFETY: the caller's promise.
    unsafe { utf8(name, text, MAX_JSON_BYTES) }
}

/// # Safety
/// `first` is null or points at `count` items.
pub unsafe fn items<'a, T>(name: &str, first: *const T, count: usize) -> Result<&'a [T], Error> {
    match count {
        0 => Ok(&[]),
        _ if first.is_null() => Err(null(name)),
        // SAFETY: the caller's promise.
        1..=MAX_ITEMS => Ok(unsafe { std::slice::from_raw_parts(first, count) }),
        _ => Err(Error::Argument(format!("{name} has more than {MAX_ITEMS} items"))),
    }
}

/// # Safety
/// `out` is null or can be written to.
pub unsafe fn output<'a, T>(out: *mut T) -> Result<&'a mut MaybeUninit<T>, Error> {
    // SAFETY: the caller's promise.
    unsafe { out.cast::<MaybeUninit<T>>().as_mut() }.ok_or_else(|| null("out"))
}
