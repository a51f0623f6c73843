//! Memory that is owned elsewhere.

use std::ffi::c_void;
use std::fmt;
use std::sync::{Arc, OnceLock};

use parking_lot::Mutex;

use super::buffer::{Readable, Writable};
use super::cuda::Event;
use super::lasting::Lasting;
use super::region::Span;
use super::uses::Uses;
use super::{Device, IntoFrame, Keep, Location, RecvBuffer, Region, SendBuffer};
use crate::Result;
use crate::process::fork;

/// Host or device memory from another allocator, as a buffer. Clones name the same memory.
///
/// Use [`Slice`](super::Slice) or [`Pages`](super::Pages) on a clone to move part of it.
#[derive(Clone)]
pub struct Foreign {
    memory: Arc<Memory>,
    order: Order,
}

struct Memory {
    span: Span,
    /// What lets a peer map device memory by CUDA IPC.
    registrations: Mutex<Vec<Keep>>,
    lasting: OnceLock<Lasting>,
    owner: Mutex<Option<Box<dyn Send>>>,
    uses: Arc<Uses>,
}

/// Raw handles, as addresses.
#[derive(Clone, Copy)]
enum Order {
    Ready,
    Stream(usize),
    Event(usize),
}

impl Foreign {
    /// Wraps `len` bytes of host memory. `owner` is dropped, on any thread, after the last use.
    ///
    /// # Safety
    ///
    /// - The memory is initialized, `start` is not null, and both hold until `owner` is dropped. If
    ///   it is received into, it is writable.
    /// - From the call that gives a range to an operation until that operation has returned, nothing
    ///   else writes to the range, nor reads it if the operation is a receive. That includes other
    ///   operations on clones of this value. A cancelled or failed operation, and a frame that views
    ///   the memory, count as running until [`released`](Self::released) resolves, or
    ///   [`ranges_released`](Self::ranges_released) does for the range.
    /// - A [`Grant`](crate::Grant) counts as a send, or as a receive if it is writable, of the ranges that
    ///   peers get or put, until it has been revoked. One that is dropped or withheld is a cancelled one.
    pub unsafe fn host(start: *mut u8, len: usize, owner: impl Send + 'static) -> Self {
        Self::new(Span::host(start, len), Box::new(owner))
    }

    /// Wraps `len` bytes on GPU `ordinal`, from any CUDA allocator: plain, stream-ordered, managed
    /// or virtual. It is staged through a device slab unless you [`register`](Self::register) it.
    ///
    /// Operations take the memory to be ready when they are called, unless you add
    /// [`on_stream`](Self::on_stream) or [`after_event`](Self::after_event).
    ///
    /// # Errors
    ///
    /// [`Cuda`](crate::ErrorKind::Cuda) if there is no such GPU.
    ///
    /// # Safety
    ///
    /// As for [`host`](Self::host), and the memory is usable in that GPU's primary context.
    pub unsafe fn device(
        start: u64,
        len: usize,
        ordinal: usize,
        owner: impl Send + 'static,
    ) -> Result<Self> {
        let device = Some(Device::open(ordinal)?);
        Ok(Self::new(
            Span { address: start as usize, len, device, in_place: false },
            Box::new(owner),
        ))
    }

    fn new(span: Span, owner: Box<dyn Send>) -> Self {
        let owner = Mutex::new(Some(owner));
        let (registrations, lasting, uses) = Default::default();
        let memory = Arc::new(Memory { span, registrations, lasting, owner, uses });
        Self { memory, order: Order::Ready }
    }

    /// Orders each operation after the work that is queued on `stream` when the operation is called.
    ///
    /// # Panics
    ///
    /// If this is host memory, which is never ordered with streams: wait for the stream yourself.
    ///
    /// # Safety
    ///
    /// `stream` is a `CUstream` of the GPU's primary context, valid while this value or a clone is.
    #[must_use]
    pub unsafe fn on_stream(self, stream: *mut c_void) -> Self {
        self.ordered(Order::Stream(stream.expose_provenance()))
    }

    /// Orders each operation after `event`.
    ///
    /// # Panics
    ///
    /// If this is host memory.
    ///
    /// # Safety
    ///
    /// `event` is a `CUevent`, valid until the owner is dropped.
    #[must_use]
    pub unsafe fn after_event(self, event: *mut c_void) -> Self {
        self.ordered(Order::Event(event.expose_provenance()))
    }

    #[track_caller]
    fn ordered(self, order: Order) -> Self {
        assert!(
            self.memory.span.device.is_some(),
            "only device memory can be ordered with a CUDA stream or event"
        );
        Self { order, ..self }
    }

    /// The size in bytes.
    pub fn len(&self) -> usize {
        self.memory.span.len
    }

    /// Whether the size is zero.
    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    /// Waits until no operation, frame or UCX request uses the memory, through any clone.
    ///
    /// That may never be so while other parts of it are busy. To reuse one part, await
    /// [`ranges_released`](Self::ranges_released).
    ///
    /// # Cancel safety
    ///
    /// Cancel-safe: it only observes.
    pub async fn released(&self) {
        self.memory.uses.none().await;
    }

    /// Waits for the end of every operation, frame and UCX request that, at this call, uses any of
    /// `ranges` through any clone. Each range is an (offset, length) in bytes, as for
    /// [`Pages`](super::Pages), and what lies outside the memory is ignored.
    ///
    /// A [`Slice`](super::Slice) or `Pages` uses only what it selects. Uses that begin after the call
    /// are not waited for. A [`Message`](crate::Message) uses its frames until it is dropped, and a
    /// cancelled send until the peer has received or dropped it, or the connection has ended.
    ///
    /// # Cancel safety
    ///
    /// Cancel-safe: it only observes.
    pub fn ranges_released<R: IntoIterator<Item = (usize, usize)>>(
        &self,
        ranges: R,
    ) -> impl Future<Output = ()> + Send + use<R> {
        let address = |offset: usize| self.memory.span.address + offset.min(self.len());
        let addresses =
            |(offset, len): (usize, usize)| address(offset)..address(offset.saturating_add(len));
        self.memory.uses.ended(ranges.into_iter().map(addresses).collect())
    }

    /// Has the memory registered for RDMA until it is about to be given up. For device memory, what `map`
    /// returns is kept as long.
    pub(crate) fn keep_mapped(&self, map: impl FnOnce(&Region) -> Result<Keep>) -> Result<()> {
        let span = self.memory.span;
        match span.device {
            Some(device) if device.export(span.address).is_none() => return Ok(()),
            Some(_) => {
                let registration = map(&Region { span, keep: self.memory.clone() })?;
                self.memory.registrations.lock().push(registration);
            }
            None => {}
        }
        self.memory.lasting.get_or_init(|| Lasting::new(span)).register();
        Ok(())
    }
}

impl Readable for Foreign {
    fn byte_len(&self) -> Option<usize> {
        Some(self.len())
    }

    fn location(&mut self) -> Location {
        let mut span = self.memory.span;
        span.in_place |= !fork::has_inherited_ucx() && !self.memory.registrations.lock().is_empty();
        let handle = std::ptr::with_exposed_provenance_mut;
        let ready = span.device.and_then(|device| match self.order {
            Order::Ready => None,
            // SAFETY: `on_stream`'s caller vouched for the stream.
            Order::Stream(stream) => unsafe { Event::mark(device, handle(stream)) },
            // SAFETY: `after_event`'s caller keeps the event valid while the owner lives.
            Order::Event(event) => unsafe {
                Some(Event::borrow(device, handle(event), self.memory.clone()))
            },
        });
        let in_use = Box::new(self.memory.uses.begin(span));
        Location { in_use: Some(in_use), ..Location::new(span, ready.into_iter().collect()) }
    }
}

impl Writable for Foreign {}
impl SendBuffer for Foreign {}
impl RecvBuffer for Foreign {}
impl IntoFrame for Foreign {}

impl Drop for Memory {
    fn drop(&mut self) {
        let _context = self.span.device.map(Device::enter);
        self.lasting.take();
        self.registrations.get_mut().clear();
        self.owner.get_mut().take();
    }
}

impl fmt::Debug for Foreign {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Foreign").field(&self.memory.span).finish()
    }
}
