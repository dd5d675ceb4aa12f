//! The functions of CPython 3.8 and later that the agent calls. No object's layout is assumed.

use std::ffi::{c_char, c_int, c_longlong, c_ulong, c_void};

use libloading::os::unix::Library;
use once_cell::sync::OnceCell;

#[repr(C)]
pub struct PyObject([u8; 0]);

type Obj = *mut PyObject;
pub type AuditHook = unsafe extern "C" fn(*const c_char, Obj, *mut c_void) -> c_int;

/// A `PyMemAllocatorEx`.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct Allocator {
    pub context: *mut c_void,
    pub malloc: unsafe extern "C" fn(*mut c_void, usize) -> *mut c_void,
    pub calloc: *const c_void,
    pub realloc: *const c_void,
    pub free: unsafe extern "C" fn(*mut c_void, *mut c_void),
}

// SAFETY: Python requires of its raw allocator that any thread may call it.
unsafe impl Sync for Allocator {}
// SAFETY: as for `Sync`.
unsafe impl Send for Allocator {}

/// A `PyMethodDef` with the `METH_FASTCALL` convention.
#[repr(C)]
pub struct MethodDef {
    name: *const c_char,
    function: unsafe extern "C" fn(Obj, *const Obj, isize) -> Obj,
    flags: c_int,
    doc: *const c_char,
}

// SAFETY: it points only at constants.
unsafe impl Sync for MethodDef {}

impl MethodDef {
    pub const fn new(
        name: &'static std::ffi::CStr,
        function: unsafe extern "C" fn(Obj, *const Obj, isize) -> Obj,
    ) -> Self {
        const METH_FASTCALL: c_int = 0x80;
        Self { name: name.as_ptr(), function, flags: METH_FASTCALL, doc: std::ptr::null() }
    }

    pub fn name(&self) -> &'static std::ffi::CStr {
        // SAFETY: `new` took it from a static C string.
        unsafe { std::ffi::CStr::from_ptr(self.name) }
    }
}

macro_rules! api {
    ($(fn $name:ident($($argument:ty),*) $(-> $result:ty)?;)*) => {
        #[allow(non_snake_case)]
        pub struct Api {
            $(pub $name: unsafe extern "C" fn($($argument),*) $(-> $result)?,)*
            pub none: Obj,
            /// The address of the variable `PyExc_Exception`.
            pub exception: *const Obj,
            pub runtime_error: *const Obj,
        }

        fn resolve() -> Result<Api, libloading::Error> {
            let process = Library::this();
            // SAFETY: the signatures below are CPython's, and the process outlives their use.
            unsafe {
                Ok(Api {
                    $($name: *process.get(stringify!($name))?,)*
                    none: *process.get("_Py_NoneStruct")?,
                    exception: *process.get("PyExc_Exception")?,
                    runtime_error: *process.get("PyExc_RuntimeError")?,
                })
            }
        }
    };
}

api! {
    fn PySys_AddAuditHook(AuditHook, *mut c_void) -> c_int;
    fn PyMem_GetAllocator(c_int, *mut Allocator);
    fn PyMem_SetAllocator(c_int, *const Allocator);
    fn Py_IsInitialized() -> c_int;
    fn Py_AddPendingCall(unsafe extern "C" fn(*mut c_void) -> c_int, *mut c_void) -> c_int;
    fn PyGILState_Check() -> c_int;
    fn PyEval_SaveThread() -> *mut c_void;
    fn PyEval_RestoreThread(*mut c_void);
    fn Py_IncRef(Obj);
    fn Py_DecRef(Obj);
    fn Py_CompileString(*const c_char, *const c_char, c_int) -> Obj;
    fn PyImport_ExecCodeModule(*const c_char, Obj) -> Obj;
    fn PyImport_ImportModule(*const c_char) -> Obj;
    fn PyImport_GetModuleDict() -> Obj;
    fn PyModule_New(*const c_char) -> Obj;
    fn PyCFunction_NewEx(*const MethodDef, Obj, Obj) -> Obj;
    fn PyObject_GetAttr(Obj, Obj) -> Obj;
    fn PyObject_SetAttr(Obj, Obj, Obj) -> c_int;
    fn PyObject_CallObject(Obj, Obj) -> Obj;
    fn PyObject_IsTrue(Obj) -> c_int;
    fn PyObject_Repr(Obj) -> Obj;
    fn PyObject_Type(Obj) -> Obj;
    fn PyType_IsSubtype(Obj, Obj) -> c_int;
    fn _PyType_Lookup(Obj, Obj) -> Obj;
    fn PyType_GetFlags(Obj) -> c_ulong;
    fn PyLong_FromLongLong(c_longlong) -> Obj;
    fn PyLong_AsLongLong(Obj) -> c_longlong;
    fn PyUnicode_FromStringAndSize(*const c_char, isize) -> Obj;
    fn PyUnicode_InternFromString(*const c_char) -> Obj;
    fn PyUnicode_AsUTF8AndSize(Obj, *mut isize) -> *const c_char;
    fn PyBytes_FromStringAndSize(*const c_char, isize) -> Obj;
    fn PyBytes_AsStringAndSize(Obj, *mut *const c_char, *mut isize) -> c_int;
    fn PyTuple_New(isize) -> Obj;
    fn PyTuple_SetItem(Obj, isize, Obj) -> c_int;
    fn PyTuple_Size(Obj) -> isize;
    fn PyTuple_GetItem(Obj, isize) -> Obj;
    fn PyList_Size(Obj) -> isize;
    fn PyList_GetItem(Obj, isize) -> Obj;
    fn PyDict_New() -> Obj;
    fn PyDict_Clear(Obj);
    fn PyDict_SetItem(Obj, Obj, Obj) -> c_int;
    fn PyDict_GetItemString(Obj, *const c_char) -> Obj;
    fn PyDict_Next(Obj, *mut isize, *mut Obj, *mut Obj) -> c_int;
    fn PyErr_Occurred() -> Obj;
    fn PyErr_ExceptionMatches(Obj) -> c_int;
    fn PyErr_Fetch(*mut Obj, *mut Obj, *mut Obj);
    fn PyErr_NormalizeException(*mut Obj, *mut Obj, *mut Obj);
    fn PyErr_Restore(Obj, Obj, Obj);
    fn PyErr_SetString(Obj, *const c_char);
    fn PyErr_Clear();
    fn PyErr_CheckSignals() -> c_int;
}

// SAFETY: the pointers are to the interpreter's own statics, and are used only under the GIL.
unsafe impl Sync for Api {}
// SAFETY: as for `Sync`.
unsafe impl Send for Api {}

/// `None` in a process without Python 3.8 or later.
#[inline]
pub fn api() -> Option<&'static Api> {
    static API: OnceCell<Option<Api>> = OnceCell::new();
    API.get_or_init(|| resolve().ok()).as_ref()
}
