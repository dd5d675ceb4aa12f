//! Python objects with their reference counts kept, for a thread that holds the GIL.

use std::ffi::{CStr, CString, c_int, c_ulong};
use std::marker::PhantomData;
use std::ops::Deref;
use std::ptr::{self, NonNull};

use super::api::{Api, MethodDef, PyObject, api};

const LIST_SUBCLASS: c_ulong = 1 << 25;
const TUPLE_SUBCLASS: c_ulong = 1 << 26;
const DICT_SUBCLASS: c_ulong = 1 << 29;

/// A Python exception is set, and must be taken or handed back to the interpreter.
#[derive(Debug)]
pub struct Raised;

pub type PyResult<T> = Result<T, Raised>;

/// Proof that this thread holds the GIL. Every method below is sound because of it.
#[derive(Clone, Copy)]
pub struct Python {
    pub api: &'static Api,
    on_this_thread: PhantomData<*mut ()>,
}

/// A borrowed reference.
#[derive(Clone, Copy, PartialEq, Eq)]
#[repr(transparent)]
pub struct Ref(NonNull<PyObject>);

/// An owned reference. Dropped without the GIL, as at exit, it is leaked.
#[repr(transparent)]
pub struct Object(Ref);

// SAFETY: an object is used only with a `Python`, and dropped only under the GIL.
unsafe impl Send for Object {}
// SAFETY: as for `Send`.
unsafe impl Sync for Object {}

impl Deref for Object {
    type Target = Ref;
    fn deref(&self) -> &Ref {
        &self.0
    }
}

impl Drop for Object {
    #[inline]
    fn drop(&mut self) {
        if let Some(py) = Python::if_held() {
            // SAFETY: this reference is owned, and the GIL is held.
            unsafe { (py.api.Py_DecRef)(self.as_ptr()) }
        }
    }
}

impl Object {
    /// Hands the reference to the interpreter.
    pub fn into_ptr(self) -> *mut PyObject {
        std::mem::ManuallyDrop::new(self).as_ptr()
    }
}

impl Python {
    #[inline]
    pub fn if_held() -> Option<Self> {
        // SAFETY: both calls are allowed from any thread at any time.
        let held = |api: &&Api| unsafe { (api.Py_IsInitialized)() != 0 && (api.PyGILState_Check)() != 0 };
        api().filter(held).map(|api| Self { api, on_this_thread: PhantomData })
    }

    /// # Safety
    /// The interpreter must have called the running function.
    #[inline]
    pub unsafe fn assume_held() -> Option<Self> {
        api().map(|api| Self { api, on_this_thread: PhantomData })
    }

    /// # Safety
    /// `result` must be a new reference, or null with an exception set.
    #[inline]
    pub unsafe fn own(self, result: *mut PyObject) -> PyResult<Object> {
        NonNull::new(result).map(|object| Object(Ref(object))).ok_or(Raised)
    }

    #[inline]
    pub fn none(self) -> Object {
        // SAFETY: `None` is a static object, so its address is not null.
        Ref(unsafe { NonNull::new_unchecked(self.api.none) }).retain(self)
    }

    #[inline]
    pub fn int(self, value: i64) -> PyResult<Object> {
        // SAFETY: the call returns a new reference.
        unsafe { self.own((self.api.PyLong_FromLongLong)(value)) }
    }

    pub fn text(self, text: &str) -> PyResult<Object> {
        // SAFETY: the pointer and length are a slice's, and the call returns a new reference.
        unsafe { self.own((self.api.PyUnicode_FromStringAndSize)(text.as_ptr().cast(), text.len() as isize)) }
    }

    /// An interned string, for an attribute's name.
    pub fn name(self, name: &CStr) -> PyResult<Object> {
        // SAFETY: `name` is a C string, and the call returns a new reference.
        unsafe { self.own((self.api.PyUnicode_InternFromString)(name.as_ptr())) }
    }

    #[inline]
    pub fn bytes(self, bytes: &[u8]) -> PyResult<Object> {
        // SAFETY: the pointer and length are a slice's, and the call returns a new reference.
        unsafe { self.own((self.api.PyBytes_FromStringAndSize)(bytes.as_ptr().cast(), bytes.len() as isize)) }
    }

    #[inline]
    pub fn tuple(self, items: &[Ref]) -> PyResult<Object> {
        // SAFETY: the new tuple has a place for each item, and takes over the reference made for it.
        unsafe {
            let tuple = self.own((self.api.PyTuple_New)(items.len() as isize))?;
            for (place, item) in (0..).zip(items) {
                (self.api.PyTuple_SetItem)(tuple.as_ptr(), place, item.retain(self).into_ptr());
            }
            Ok(tuple)
        }
    }

    /// A dict of one item.
    #[inline]
    pub fn dict(self, key: Ref, value: Ref) -> PyResult<Object> {
        // SAFETY: `PyDict_New` returns a new reference to a dict, and the other two are live objects.
        unsafe {
            let dict = self.own((self.api.PyDict_New)())?;
            let status = (self.api.PyDict_SetItem)(dict.as_ptr(), key.as_ptr(), value.as_ptr());
            if status == 0 { Ok(dict) } else { Err(Raised) }
        }
    }

    /// A native callable, which gets `bound` as its first parameter.
    #[inline]
    pub fn function(self, definition: &'static MethodDef, bound: Ref) -> PyResult<Object> {
        // SAFETY: the definition is static, and the call returns a new reference.
        unsafe { self.own((self.api.PyCFunction_NewEx)(definition, bound.as_ptr(), ptr::null_mut())) }
    }

    pub fn import(self, name: &CStr) -> PyResult<Object> {
        // SAFETY: `name` is a C string, and the call returns a new reference.
        unsafe { self.own((self.api.PyImport_ImportModule)(name.as_ptr())) }
    }

    /// A module that is in `sys.modules`.
    pub fn loaded_module(self, name: &CStr) -> Option<Object> {
        // SAFETY: `name` is a C string, and the borrowed result is retained at once.
        unsafe {
            let modules = (self.api.PyImport_GetModuleDict)();
            Ref::from_ptr((self.api.PyDict_GetItemString)(modules, name.as_ptr()))
                .map(|found| found.retain(self))
        }
    }

    /// Runs `source` as a module, and puts it into `sys.modules`.
    pub fn run_module(self, name: &CStr, source: &str) -> PyResult<Object> {
        const FILE_INPUT: c_int = 257;
        let source = CString::new(source).unwrap_or_default();
        // SAFETY: the strings are C strings, and both calls return a new reference.
        unsafe {
            let code = (self.api.Py_CompileString)(source.as_ptr(), c"<profile-agent>".as_ptr(), FILE_INPUT);
            self.own((self.api.PyImport_ExecCodeModule)(name.as_ptr(), self.own(code)?.as_ptr()))
        }
    }

    /// Whether the exception that is set is an `Exception`, and not an interrupt or an exit.
    pub fn raised_an_error(self) -> bool {
        // SAFETY: `exception` is the address of a variable that the interpreter has set.
        unsafe { (self.api.PyErr_ExceptionMatches)(*self.api.exception) != 0 }
    }

    /// Takes the exception that is set.
    pub fn fetch_error(self) -> Exception {
        let [mut kind, mut value, mut traceback] = [ptr::null_mut(); 3];
        // SAFETY: the calls fill the three places with new references or nulls.
        unsafe {
            (self.api.PyErr_Fetch)(&mut kind, &mut value, &mut traceback);
            (self.api.PyErr_NormalizeException)(&mut kind, &mut value, &mut traceback);
            Exception([kind, value, traceback].map(|part| self.own(part).ok()))
        }
    }

    /// Runs a clean-up while an exception may be set, and leaves that exception as it was.
    pub fn keeping_error<T>(self, clean_up: impl FnOnce() -> T) {
        let exception = self.fetch_error();
        drop(clean_up());
        exception.restore(self);
    }

    /// Clears the exception that is set, and describes it.
    pub fn take_error(self) -> String {
        let Exception([_, value, _]) = self.fetch_error();
        // SAFETY: the value is alive, and the call returns a new reference.
        let repr = |value: Object| unsafe { self.own((self.api.PyObject_Repr)(value.as_ptr())) };
        let text = value.ok_or(Raised).and_then(repr).and_then(|text| text.to_text(self));
        // SAFETY: the GIL is held.
        unsafe { (self.api.PyErr_Clear)() };
        text.unwrap_or_else(|Raised| "an unknown Python error".into())
    }
}

/// An exception's type, value and traceback, while it is not set.
pub struct Exception([Option<Object>; 3]);

impl Exception {
    pub fn traceback(&self) -> Option<Ref> {
        self.0[2].as_deref().copied()
    }

    /// Sets it again, in place of any other.
    pub fn restore(self, py: Python) {
        let [kind, value, traceback] = self.0.map(|part| part.map_or(ptr::null_mut(), Object::into_ptr));
        // SAFETY: the call takes over the three references.
        unsafe { (py.api.PyErr_Restore)(kind, value, traceback) }
    }
}

impl Ref {
    /// # Safety
    /// `object` must be null, or stay alive while the result is used.
    #[inline]
    pub unsafe fn from_ptr(object: *mut PyObject) -> Option<Self> {
        NonNull::new(object).map(Self)
    }

    #[inline]
    pub fn as_ptr(self) -> *mut PyObject {
        self.0.as_ptr()
    }

    #[inline]
    pub fn retain(self, py: Python) -> Object {
        // SAFETY: the object is alive.
        unsafe { (py.api.Py_IncRef)(self.as_ptr()) };
        Object(self)
    }

    #[inline]
    pub fn is_none(self, py: Python) -> bool {
        self.as_ptr() == py.api.none
    }

    #[inline]
    pub fn get(self, py: Python, name: Ref) -> PyResult<Object> {
        // SAFETY: both objects are alive, and the call returns a new reference.
        unsafe { py.own((py.api.PyObject_GetAttr)(self.as_ptr(), name.as_ptr())) }
    }

    /// [`Self::get`] for a path that is not hot.
    pub fn attribute(self, py: Python, name: &CStr) -> PyResult<Object> {
        self.get(py, *py.name(name)?)
    }

    /// Whether its class defines `name`. Unlike `hasattr`, this runs none of the job's code.
    pub fn class_has(self, py: Python, name: Ref) -> bool {
        // SAFETY: the type and the name are alive, and the call sets no exception.
        self.with_type(py, |own| unsafe { !(py.api._PyType_Lookup)(own, name.as_ptr()).is_null() })
    }

    /// Empties a dict, and leaves anything else alone.
    pub fn clear_dict(self, py: Python) {
        // SAFETY: the object is alive; the call checks its type.
        unsafe { (py.api.PyDict_Clear)(self.as_ptr()) }
    }

    #[inline]
    pub fn set(self, py: Python, name: Ref, value: Ref) -> PyResult<()> {
        // SAFETY: all three objects are alive.
        let status = unsafe { (py.api.PyObject_SetAttr)(self.as_ptr(), name.as_ptr(), value.as_ptr()) };
        if status == 0 { Ok(()) } else { Err(Raised) }
    }

    #[inline]
    pub fn call(self, py: Python, arguments: &[Ref]) -> PyResult<Object> {
        let tuple = if arguments.is_empty() { None } else { Some(py.tuple(arguments)?) };
        let tuple = tuple.as_ref().map_or(ptr::null_mut(), |tuple| tuple.as_ptr());
        // SAFETY: the arguments are a live tuple or null, and the call returns a new reference.
        unsafe { py.own((py.api.PyObject_CallObject)(self.as_ptr(), tuple)) }
    }

    #[inline]
    pub fn is_true(self, py: Python) -> PyResult<bool> {
        // SAFETY: the object is alive.
        match unsafe { (py.api.PyObject_IsTrue)(self.as_ptr()) } {
            -1 => Err(Raised),
            truth => Ok(truth != 0),
        }
    }

    #[inline]
    pub fn to_int(self, py: Python) -> PyResult<i64> {
        // SAFETY: the object is alive; the call checks its type.
        unsafe {
            let value = (py.api.PyLong_AsLongLong)(self.as_ptr());
            if value == -1 && !(py.api.PyErr_Occurred)().is_null() { Err(Raised) } else { Ok(value) }
        }
    }

    pub fn to_text(self, py: Python) -> PyResult<String> {
        let mut length = 0;
        // SAFETY: the call checks the type, and its buffer of `length` bytes lives as long as the object.
        unsafe {
            let start = (py.api.PyUnicode_AsUTF8AndSize)(self.as_ptr(), &mut length);
            let bytes = (!start.is_null()).then(|| std::slice::from_raw_parts(start.cast(), length as usize));
            bytes.map(|bytes| String::from_utf8_lossy(bytes).into_owned()).ok_or(Raised)
        }
    }

    /// The content of a `bytes` object, cut or padded to `N`.
    #[inline]
    pub fn to_bytes<const N: usize>(self, py: Python) -> PyResult<[u8; N]> {
        let (mut start, mut length, mut content) = (ptr::null(), 0, [0; N]);
        // SAFETY: the call checks the type, and no more is copied than either buffer holds.
        unsafe {
            if (py.api.PyBytes_AsStringAndSize)(self.as_ptr(), &mut start, &mut length) != 0 {
                return Err(Raised);
            }
            ptr::copy_nonoverlapping(start.cast(), content.as_mut_ptr(), N.min(length as usize));
        }
        Ok(content)
    }

    /// `isinstance` by type alone, which runs none of the job's code.
    #[inline]
    pub fn is_instance(self, py: Python, class: Ref) -> bool {
        // SAFETY: `class` is a live type.
        self.with_type(py, |own| unsafe { (py.api.PyType_IsSubtype)(own, class.as_ptr()) != 0 })
    }

    /// Visits the first `limit` values of a tuple, list or dict. Returns whether it is one.
    #[inline]
    pub fn for_each(
        self,
        py: Python,
        limit: isize,
        mut visit: impl FnMut(Ref) -> PyResult<()>,
    ) -> PyResult<bool> {
        let (api, container) = (py.api, self.as_ptr());
        // SAFETY: `own` is a live type.
        let flags = self.with_type(py, |own| unsafe { (api.PyType_GetFlags)(own) });
        let mut position = 0;
        for place in 0..limit {
            let mut item = ptr::null_mut();
            // SAFETY: the flags say which kind of container it is, and its size is read anew each time.
            let item = unsafe {
                if flags & TUPLE_SUBCLASS != 0 && place < (api.PyTuple_Size)(container) {
                    item = (api.PyTuple_GetItem)(container, place);
                } else if flags & LIST_SUBCLASS != 0 && place < (api.PyList_Size)(container) {
                    item = (api.PyList_GetItem)(container, place);
                } else if flags & DICT_SUBCLASS != 0 {
                    (api.PyDict_Next)(container, &mut position, ptr::null_mut(), &mut item);
                }
                Self::from_ptr(item)
            };
            let Some(item) = item else { break };
            // Owned meanwhile, in case `visit` lets other code change the container.
            visit(*item.retain(py))?;
        }
        Ok(flags & (TUPLE_SUBCLASS | LIST_SUBCLASS | DICT_SUBCLASS) != 0)
    }

    #[inline]
    fn with_type<T>(self, py: Python, inspect: impl FnOnce(*mut PyObject) -> T) -> T {
        // SAFETY: a live object has a type, whose new reference is released after the look.
        unsafe {
            let own = (py.api.PyObject_Type)(self.as_ptr());
            let result = inspect(own);
            (py.api.Py_DecRef)(own);
            result
        }
    }
}
