//! Points PyTorch's imports of a function somewhere else, in the global offset tables.

use std::ffi::{CStr, c_char, c_int, c_void};
use std::slice;
use std::sync::atomic::{AtomicUsize, Ordering};

use libc::{Elf64_Phdr, Elf64_Sym, dl_phdr_info};

const LIBRARIES: [&str; 3] = ["libc10.so", "libtorch_cpu.so", "libtorch_python.so"];

const DT_PLTRELSZ: i64 = 2;
const DT_STRTAB: i64 = 5;
const DT_SYMTAB: i64 = 6;
const DT_RELA: i64 = 7;
const DT_RELASZ: i64 = 8;
const DT_JMPREL: i64 = 23;
const DT_RELACOUNT: i64 = 0x6fff_fff9;

#[repr(C)]
struct Dynamic {
    tag: i64,
    value: usize,
}

#[repr(C)]
struct Relocation {
    offset: usize,
    info: u64,
    addend: i64,
}

type Redirection<'a> = (&'a CStr, *const c_void);

struct Work<'a> {
    redirections: &'a [Redirection<'a>],
    done: usize,
}

/// Returns how many imports were redirected.
///
/// # Safety
/// Each address must be a function that can stand in for the one named, for the rest of the process.
pub unsafe fn redirect(redirections: &[Redirection<'_>]) -> usize {
    unsafe extern "C" fn visit(info: *mut dl_phdr_info, _: usize, work: *mut c_void) -> c_int {
        // SAFETY: the loader passes a valid description of a loaded object, and our own `work`.
        unsafe {
            let name = CStr::from_ptr((*info).dlpi_name).to_string_lossy();
            if LIBRARIES.contains(&name.rsplit('/').next().unwrap_or_default()) {
                redirect_in(&*info, &mut *work.cast());
            }
        }
        0
    }
    let mut work = Work { redirections, done: 0 };
    // SAFETY: `work` outlives the call, and only `visit` uses it meanwhile.
    unsafe { libc::dl_iterate_phdr(Some(visit), (&raw mut work).cast()) };
    work.done
}

/// # Safety
/// `info` must come from the loader, whose lock keeps the object mapped.
unsafe fn redirect_in(info: &dl_phdr_info, work: &mut Work<'_>) -> Option<()> {
    let base = info.dlpi_addr as usize;
    // SAFETY: the loader gives the headers' address and count.
    let headers = unsafe { slice::from_raw_parts(info.dlpi_phdr, info.dlpi_phnum.into()) };
    let segment = |kind| headers.iter().find(|header| header.p_type == kind);
    let dynamic = segment(libc::PT_DYNAMIC)?;
    // SAFETY: the dynamic segment is mapped, and is an array of these entries.
    let entries = unsafe { array::<Dynamic>(base + dynamic.p_vaddr as usize, dynamic.p_memsz as usize) };
    let value = |tag| entries.iter().take_while(|e| e.tag != 0).find(|e| e.tag == tag).map(|e| e.value);
    // glibc has made these addresses absolute; other loaders leave them relative.
    let address = |tag| value(tag).map(|value| if value < base { base + value } else { value });
    let (symbols, names) = (address(DT_SYMTAB)? as *const Elf64_Sym, address(DT_STRTAB)? as *const c_char);

    // Builds differ in which table holds a function. The leading relative entries name no symbol.
    for (table, size, unnamed) in [(DT_RELA, DT_RELASZ, value(DT_RELACOUNT)), (DT_JMPREL, DT_PLTRELSZ, None)]
    {
        let Some((table, size)) = address(table).zip(value(size)) else { continue };
        // SAFETY: the dynamic section gives the mapped table's address and size.
        for relocation in unsafe { array::<Relocation>(table, size) }.iter().skip(unnamed.unwrap_or(0)) {
            // SAFETY: the loader has used this same index and name offset.
            let name =
                unsafe { names.add((*symbols.add((relocation.info >> 32) as usize)).st_name as usize) };
            for (wanted, function) in work.redirections {
                // SAFETY: both are C strings. The relocation's place holds the named function's address.
                unsafe {
                    if libc::strcmp(name, wanted.as_ptr()) == 0 && relocation.addend == 0 {
                        let written = store(base, relocation.offset, *function, segment(libc::PT_GNU_RELRO));
                        work.done += usize::from(written);
                    }
                }
            }
        }
    }
    Some(())
}

/// # Safety
/// `bytes` bytes at `address` must be mapped values of `T`.
unsafe fn array<'a, T>(address: usize, bytes: usize) -> &'a [T] {
    // SAFETY: the caller's promise.
    unsafe { slice::from_raw_parts(address as *const T, bytes / size_of::<T>()) }
}

/// # Safety
/// `base + offset` must be a function pointer in the data of the object whose `relro` this is.
unsafe fn store(base: usize, offset: usize, function: *const c_void, relro: Option<&Elf64_Phdr>) -> bool {
    // SAFETY: `sysconf` has no preconditions.
    let page_size = unsafe { libc::sysconf(libc::_SC_PAGESIZE) } as usize;
    let page_of = |offset: usize| (base + offset) / page_size * page_size;
    let page = page_of(offset);
    // The loader protects whole pages only, so a last partial one is still writable.
    let protected = relro.is_some_and(|relro| {
        (page_of(relro.p_vaddr as usize)..page_of((relro.p_vaddr + relro.p_memsz) as usize)).contains(&page)
    });
    // SAFETY: the page is the object's data, writable for the store and then as it was. The store is
    // atomic, so a thread that is calling through it gets one function or the other.
    unsafe {
        if libc::mprotect(page as _, page_size, libc::PROT_READ | libc::PROT_WRITE) != 0 {
            return false;
        }
        AtomicUsize::from_ptr((base + offset) as *mut usize).store(function as usize, Ordering::SeqCst);
        if protected {
            libc::mprotect(page as _, page_size, libc::PROT_READ);
        }
    }
    true
}
