//! Positions in CUDA streams, awaited without blocking a thread or a stream.

use std::ffi::c_void;
use std::future::poll_fn;
use std::sync::Arc;
use std::task::Poll;
use std::time::{Duration, Instant};

use cudarc::driver::{result, sys};
use futures::channel::oneshot;

use super::driver::Doing;
use super::watcher;
use crate::Result;
use crate::memory::{Device, Keep};

/// An event is polled at every turn for this long, and then left to the watcher.
const EAGER: Duration = Duration::from_millis(2);

/// The end of some GPU work, or the failure to mark it, which whoever waits for it then gets.
#[derive(Clone)]
pub(in crate::memory) struct Event(Result<Arc<Handle>>);

struct Handle {
    raw: sys::CUevent,
    device: Device,
    /// Set if the event is someone else's.
    owner: Option<Keep>,
}

// SAFETY: CUDA's events can be used from any thread.
unsafe impl Send for Handle {}
// SAFETY: as above, and concurrently.
unsafe impl Sync for Handle {}

impl Event {
    /// Marks the end of the work now queued on `stream`, if there is any.
    ///
    /// Recording on an idle stream would cost a switch between processes that share the GPU.
    ///
    /// # Safety
    ///
    /// `stream` is a live `CUstream`.
    pub(in crate::memory) unsafe fn mark(device: Device, stream: *mut c_void) -> Option<Self> {
        let _context = match device.enter() {
            Ok(context) => context,
            Err(error) => return Some(Self(Err(error))),
        };
        // SAFETY: the caller vouches for the stream.
        unsafe {
            let idle = sys::cuStreamQuery(stream.cast()) == sys::CUresult::CUDA_SUCCESS;
            (!idle).then(|| Self::record(device, stream.cast()))
        }
    }

    /// # Safety
    ///
    /// `stream` is live, and the device's context is current.
    pub(super) unsafe fn record(device: Device, stream: sys::CUstream) -> Self {
        let created = result::event::create(sys::CUevent_flags::CU_EVENT_DISABLE_TIMING);
        #[cfg(test)]
        let created = super::tests::unless_refused(created);
        Self(created.doing("creating an event").and_then(|raw| {
            let handle = Arc::new(Handle { raw, device, owner: None });
            // SAFETY: both handles are live.
            unsafe { result::event::record(raw, stream) }
                .doing("marking the buffer's stream, which must be in the GPU's primary context")?;
            Ok(handle)
        }))
    }

    /// If this failed to mark the work on `stream`, nothing will tell when that ends. So this blocks
    /// until it has, or else keeps its `memory` for good.
    ///
    /// # Safety
    ///
    /// `stream` is live, and its context is current.
    pub(super) unsafe fn or_wait(
        self,
        stream: sys::CUstream,
        memory: impl FnOnce() -> Keep,
    ) -> Self {
        // SAFETY: the caller's promise.
        if self.0.is_err() && unsafe { result::stream::synchronize(stream) }.is_err() {
            std::mem::forget(memory());
        }
        self
    }

    /// # Safety
    ///
    /// `event` is a `CUevent` that is live while `owner` is.
    pub(in crate::memory) unsafe fn borrow(
        device: Device,
        event: *mut c_void,
        owner: Keep,
    ) -> Self {
        Self(Ok(Arc::new(Handle { raw: event.cast(), device, owner: Some(owner) })))
    }

    pub(super) fn raw(&self) -> Result<sys::CUevent> {
        self.0.as_ref().map(|handle| handle.raw).map_err(Clone::clone)
    }

    pub(in crate::memory) fn has_fired(&self) -> Result<bool> {
        // SAFETY: the event is live, and querying one needs no current context.
        match unsafe { sys::cuEventQuery(self.raw()?) } {
            sys::CUresult::CUDA_ERROR_NOT_READY => Ok(false),
            status => status.result().doing("running the work queued on a buffer").map(|()| true),
        }
    }

    pub(in crate::memory) async fn fired(&self) -> Result<()> {
        let start = Instant::now();
        let early = poll_fn(|cx| match self.has_fired() {
            Ok(false) if start.elapsed() < EAGER => {
                cx.waker().wake_by_ref();
                Poll::Pending
            }
            state => Poll::Ready(state),
        });
        if !early.await? {
            let (sender, dropped) = oneshot::channel::<()>();
            self.clone().keep_until_fired(Arc::new(sender));
            let _ = dropped.await;
        }
        self.has_fired().map(drop)
    }

    pub(in crate::memory) fn keep_until_fired(self, keep: Keep) {
        if let Ok(false) = self.has_fired() {
            watcher::watch(self, keep);
        }
    }
}

impl Drop for Handle {
    fn drop(&mut self) {
        if self.owner.is_none() {
            let _context = self.device.enter();
            // SAFETY: the event is ours, and this was the last handle to it.
            let _ = unsafe { result::event::destroy(self.raw) };
        }
    }
}
