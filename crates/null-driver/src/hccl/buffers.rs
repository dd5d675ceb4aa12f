//! A collective's buffers, reached through ACL and in their stream's order.

use std::sync::LazyLock;

use libloading::os::unix::Library;
use null_cann::Dtype;

use crate::{SUCCESS, Status};

const HOST_TO_DEVICE: i32 = 1;
const DEVICE_TO_HOST: i32 = 2;
const DEVICE_TO_DEVICE: i32 = 3;

pub type Result<T> = std::result::Result<T, String>;

struct Acl {
    copy: unsafe extern "C" fn(usize, usize, usize, usize, i32) -> Status,
    copy_in_stream: unsafe extern "C" fn(usize, usize, usize, usize, i32, usize) -> Status,
    fill_in_stream: unsafe extern "C" fn(usize, usize, i32, usize, usize) -> Status,
    synchronize: unsafe extern "C" fn(usize) -> Status,
    _library: Library,
}

fn acl() -> Result<&'static Acl> {
    static ACL: LazyLock<std::result::Result<Acl, libloading::Error>> = LazyLock::new(|| {
        // SAFETY: The library is loaded already, since libhccl.so needs it, and these are its headers' signatures.
        unsafe {
            let library = Library::open(Some("libascendcl.so"), libc::RTLD_LAZY | libc::RTLD_NOLOAD)?;
            Ok(Acl {
                copy: *library.get(b"aclrtMemcpy\0")?,
                copy_in_stream: *library.get(b"aclrtMemcpyAsync\0")?,
                fill_in_stream: *library.get(b"aclrtMemsetAsync\0")?,
                synchronize: *library.get(b"aclrtSynchronizeStream\0")?,
                _library: library,
            })
        }
    });
    ACL.as_ref().map_err(|error| format!("ACL was not found: {error}"))
}

fn check(function: &str, status: Status) -> Result<()> {
    if status == SUCCESS { Ok(()) } else { Err(format!("{function} returned {status}")) }
}

/// The type that an `HcclDataType` stands for.
fn hccl_dtype(code: i32) -> Dtype {
    use Dtype::*;
    let known =
        [Int8, Int16, Int32, Float16, Float32, Int64, Uint64, Uint8, Uint16, Uint32, Float64, Bfloat16];
    known.get(code as usize).copied().unwrap_or(Narrow)
}

/// Elements on the device. The host never dereferences the address; ACL does.
#[derive(Clone, Copy)]
pub struct Buffer {
    address: usize,
    pub count: usize,
    pub dtype: Dtype,
    stream: usize,
}

impl Buffer {
    pub fn new(address: usize, count: usize, dtype: i32, stream: usize) -> Self {
        Self { address, count, dtype: hccl_dtype(dtype), stream }
    }

    pub fn part(self, first: usize, count: usize) -> Self {
        Self { address: self.address + first * self.dtype.bytes(), count, ..self }
    }

    fn bytes(self) -> usize {
        self.count * self.dtype.bytes()
    }

    /// Copies as much of the source as fits, and zeroes the rest.
    pub fn copy_from(self, source: Self) -> Result<()> {
        let copied = self.part(0, self.count.min(source.count));
        let bytes = copied.bytes();
        if bytes > 0 && self.address != source.address {
            let copy = acl()?.copy_in_stream;
            // SAFETY: The collective's caller vouches for both buffers and for the stream.
            let status =
                unsafe { copy(self.address, bytes, source.address, bytes, DEVICE_TO_DEVICE, self.stream) };
            check("aclrtMemcpyAsync", status)?;
        }
        self.part(copied.count, self.count - copied.count).zero()
    }

    pub fn zero(self) -> Result<()> {
        if self.count == 0 {
            return Ok(());
        }
        // SAFETY: The collective's caller vouches for the buffer and the stream.
        let status =
            unsafe { (acl()?.fill_in_stream)(self.address, self.bytes(), 0, self.bytes(), self.stream) };
        check("aclrtMemsetAsync", status)
    }

    pub fn read(self) -> Result<Vec<u8>> {
        let mut bytes = vec![0; self.bytes()];
        self.transfer(bytes.as_mut_ptr() as usize, self.address, DEVICE_TO_HOST)?;
        Ok(bytes)
    }

    pub fn write(self, bytes: &[u8]) -> Result<()> {
        assert_eq!(bytes.len(), self.bytes());
        self.transfer(self.address, bytes.as_ptr() as usize, HOST_TO_DEVICE)
    }

    /// A copy with the host is outside the stream, so it first waits for the work before it.
    fn transfer(self, to: usize, from: usize, direction: i32) -> Result<()> {
        if self.count == 0 {
            return Ok(());
        }
        let acl = acl()?;
        // SAFETY: One side is this buffer, and the other as many bytes of the host's.
        unsafe {
            check("aclrtSynchronizeStream", (acl.synchronize)(self.stream))?;
            check("aclrtMemcpy", (acl.copy)(to, self.bytes(), from, self.bytes(), direction))
        }
    }
}
