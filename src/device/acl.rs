//! The `acl` back end, for processes without torch.
//!
//! ACL knows only how much of the whole device is in use at this instant. That stands in for
//! allocated memory, and there is no peak. The agent never starts, sets or resets a device.

use std::sync::atomic::{AtomicUsize, Ordering};
use std::thread::{self, ThreadId};

use profile_agent_core::capture::{DeviceInfo, DeviceUsage};

use super::ascend::{self, ACL_LIBRARY, check};
use super::event_pool::{EventPool, nanoseconds};
use super::loaded::Loaded;
use super::{Device, DeviceError, DeviceResult, EventId, Events, Memory, bridge};

/// The trainer's stream, for events. Null is the context's default stream.
static STREAM: AtomicUsize = AtomicUsize::new(0);

pub fn set_stream(stream: usize) {
    STREAM.store(stream, Ordering::Relaxed);
}

pub struct Acl {
    library: Loaded,
    get_context: usize,
    set_context: usize,
    synchronize: usize,
    memory_info: usize,
    event_calls: Option<EventCalls>,
    events: EventPool,
    index: u32,
    total_bytes: u64,
    /// The trainer's context, and the thread it was found on.
    context: usize,
    owner: ThreadId,
}

#[derive(Clone, Copy)]
struct EventCalls {
    create: usize,
    record: usize,
    elapsed: usize,
    destroy: usize,
}

impl EventCalls {
    fn find(acl: &Loaded) -> Option<Self> {
        Some(Self {
            // Only the newer kind of event can be recorded again without a reset.
            create: acl
                .optional("aclrtCreateEventExWithFlag")
                .or_else(|| acl.optional("aclrtCreateEventWithFlag"))?,
            record: acl.optional("aclrtRecordEvent")?,
            elapsed: acl.optional("aclrtEventElapsedTime")?,
            destroy: acl.optional("aclrtDestroyEvent")?,
        })
    }
}

impl Acl {
    /// ACL, if the process has it, as a library of its own or linked into another.
    pub fn library() -> Option<Loaded> {
        Loaded::find(ACL_LIBRARY)
            .or_else(|| Some(Loaded::process()).filter(|all| all.optional("aclrtGetDevice").is_some()))
    }

    /// Takes the calling thread's device. Not ready until the trainer has set one.
    pub fn open(library: Loaded) -> DeviceResult<Self> {
        let get_device = library.required("aclrtGetDevice")?;
        let mut index = 0_i32;
        // SAFETY: `aclrtGetDevice(int32_t *)`.
        check("aclrtGetDevice", unsafe { bridge::call_on(get_device, &raw mut index as usize) })?;
        let mut acl = Self {
            get_context: library.required("aclrtGetCurrentContext")?,
            set_context: library.required("aclrtSetCurrentContext")?,
            synchronize: library.required("aclrtSynchronizeDevice")?,
            memory_info: library.required("aclrtGetMemInfo")?,
            event_calls: EventCalls::find(&library),
            library,
            events: EventPool::default(),
            index: index.unsigned_abs(),
            total_bytes: 0,
            context: 0,
            owner: thread::current().id(),
        };
        acl.context = acl.current_context()?;
        acl.total_bytes = acl.read_usage()?.total_bytes;
        Ok(acl)
    }

    pub fn index(&self) -> u32 {
        self.index
    }

    fn current_context(&self) -> DeviceResult<usize> {
        let mut context = 0_usize;
        // SAFETY: `aclrtGetCurrentContext(void **)`.
        let outcome = unsafe { bridge::call_on(self.get_context, &raw mut context as usize) };
        check("aclrtGetCurrentContext", outcome).map(|()| context)
    }

    fn switch_to(&self, context: usize) -> DeviceResult<()> {
        // SAFETY: `aclrtSetCurrentContext(void *)`, with a context that the runtime gave out.
        check("aclrtSetCurrentContext", unsafe { bridge::call_on(self.set_context, context) })
    }

    /// Runs `action` in the trainer's context, lending it to a thread that has another or none.
    fn in_context<T>(&self, action: impl FnOnce() -> DeviceResult<T>) -> DeviceResult<T> {
        let previous = match self.current_context() {
            Ok(context) if context == self.context => return action(),
            Ok(context) => Some(context),
            // A context that its own thread has lost is gone: the device has been reset.
            Err(DeviceError::NotReady) if thread::current().id() != self.owner => None,
            Err(error) => return Err(error),
        };
        self.switch_to(self.context)?;
        let result = action();
        previous.map_or(Ok(()), |context| self.switch_to(context)).and(result)
    }

    fn read_usage(&self) -> DeviceResult<DeviceUsage> {
        self.in_context(|| {
            // SAFETY: the function is aclrtGetMemInfo.
            ascend::usage(|free, total| unsafe { bridge::acl_memory_info(self.memory_info, free, total) })
        })
    }

    fn event_calls(&self) -> DeviceResult<EventCalls> {
        self.event_calls.ok_or_else(|| DeviceError::Failed("this ACL has no timed events".into()))
    }
}

impl Device for Acl {
    fn info(&self) -> DeviceInfo {
        let mut settings = ascend::settings();
        settings.insert("counters".into(), "device".into());
        DeviceInfo {
            backend: "acl".into(),
            name: ascend::chip_name(&self.library),
            index: Some(self.index),
            total_bytes: Some(self.total_bytes),
            settings,
            ..DeviceInfo::default()
        }
    }

    fn synchronize(&mut self) -> DeviceResult<()> {
        // SAFETY: `aclrtSynchronizeDevice()`.
        self.in_context(|| check("aclrtSynchronizeDevice", unsafe { bridge::call(self.synchronize) }))
    }

    fn memory(&mut self) -> DeviceResult<Memory> {
        Ok(Memory { allocated: Some(self.read_usage()?.used_bytes), ..Memory::default() })
    }

    fn reset_peak(&mut self) -> DeviceResult<()> {
        Ok(())
    }

    fn usage(&mut self) -> DeviceResult<Option<DeviceUsage>> {
        self.read_usage().map(Some)
    }

    fn events(&mut self) -> Option<&mut dyn Events> {
        self.event_calls.is_some().then_some(self)
    }
}

impl Events for Acl {
    fn record(&mut self) -> DeviceResult<EventId> {
        let calls = self.event_calls()?;
        let create = || {
            let mut event = 0;
            // SAFETY: the function is one of the two that create an event from flags.
            check("aclrtCreateEventWithFlag", unsafe { bridge::acl_create_event(calls.create, &mut event) })?;
            Ok(event)
        };
        let mut events = std::mem::take(&mut self.events);
        let recorded = self.in_context(|| {
            let (id, event) = events.take(create)?;
            let stream = STREAM.load(Ordering::Relaxed);
            // SAFETY: `aclrtRecordEvent(event, stream)`; the trainer keeps the stream it named alive.
            check("aclrtRecordEvent", unsafe { bridge::call_on_pair(calls.record, event, stream) })
                .map(|()| id)
        });
        self.events = events;
        recorded
    }

    fn elapsed_ns(&mut self, start: EventId, end: EventId) -> DeviceResult<u64> {
        let (calls, start, end) = (self.event_calls()?, self.events.handle(start)?, self.events.handle(end)?);
        let mut ms = 0.0;
        self.in_context(|| {
            // SAFETY: the function is aclrtEventElapsedTime, and the pool keeps both events alive.
            check("aclrtEventElapsedTime", unsafe { bridge::acl_elapsed(calls.elapsed, &mut ms, start, end) })
        })?;
        Ok(nanoseconds(ms.into()))
    }

    fn recycle(&mut self) {
        self.events.recycle();
    }
}

impl Drop for Acl {
    fn drop(&mut self) {
        let Some(calls) = self.event_calls.filter(|_| !self.events.all().is_empty()) else { return };
        // Where the context is gone, its events went with it.
        let _ = self.in_context(|| {
            self.events.all().iter().try_for_each(|&event| {
                // SAFETY: `aclrtDestroyEvent(event)`, once for each.
                check("aclrtDestroyEvent", unsafe { bridge::call_on(calls.destroy, event) })
            })
        });
    }
}
