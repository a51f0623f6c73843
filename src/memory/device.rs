//! Pools and buffers of GPU memory. Their conversions to cudarc's types are in `cuda::views`.

use std::fmt;
use std::ops::RangeBounds;
use std::sync::Arc;

use parking_lot::Mutex;

use super::arena::Arena;
use super::buffer::{Readable, Writable};
use super::cuda::{self, Device, Event};
use super::region::Span;
use super::{
    Frame, IntoFrame, Keep, Location, PoolOptions, PoolStats, Reclaim, RecvBuffer, Region,
    SendBuffer,
};
use crate::Result;

/// A pool of GPU memory that UCX moves by CUDA IPC with no staging copy.
///
/// It carves buffers from a few long-lived slabs, which a peer maps only once. Clones name the same
/// pool, and buffers may outlive it.
#[derive(Clone)]
pub struct DevicePool {
    arena: Arc<Arena>,
    device: Device,
    /// The loans made from a shareable pool.
    loans: Option<Arc<dyn Reclaim>>,
}

impl DevicePool {
    /// A pool on GPU `ordinal`, in its primary context.
    ///
    /// The first one for a GPU blocks: it starts that context, which can take a second, and loads a
    /// kernel, for which CUDA waits until those already running have finished.
    ///
    /// # Errors
    ///
    /// If there is no such GPU, the options contradict each other, or the initial size does not fit.
    pub fn new(ordinal: usize, options: PoolOptions) -> Result<Self> {
        let device = Device::open(ordinal)?;
        let bounds = options.resolve(Some(&|| device.total_memory()))?;
        device.load_kernel()?;
        let arena = Arena::new("device pool", bounds, move |len| device.slab(len))?;
        Ok(Self { arena, device, loans: None })
    }

    pub(crate) fn shareable(self, loans: Arc<dyn Reclaim>) -> Self {
        Self { loans: Some(loans), ..self }
    }

    /// A buffer of `len` bytes, aligned to 256, with unspecified contents. Any stream can use it at
    /// once.
    ///
    /// # Errors
    ///
    /// [`OutOfMemory`](crate::ErrorKind::OutOfMemory) if the pool or the GPU is full.
    pub fn alloc(&self, len: usize) -> Result<DeviceBuffer> {
        let region = self.region(len)?;
        super::lasting::register_new();
        Ok(DeviceBuffer(DeviceFrame::new(self.device, region, Vec::new())))
    }

    /// The pool's current and peak use.
    pub fn stats(&self) -> PoolStats {
        self.reclaim();
        self.arena.stats()
    }

    /// Returns unused slabs to CUDA, but for the initial one.
    pub fn trim(&self) {
        self.reclaim();
        self.arena.trim();
    }

    /// The GPU's ordinal.
    pub fn ordinal(&self) -> usize {
        self.device.ordinal()
    }

    pub(crate) fn region(&self, len: usize) -> Result<Region> {
        self.reclaim();
        let block = self.arena.alloc(len).or_else(|_| {
            cuda::drop_finished();
            self.arena.alloc(len)
        });
        Ok(block?.into())
    }

    pub(crate) fn device(&self) -> Device {
        self.device
    }

    pub(crate) fn holds(&self, frame: &DeviceFrame) -> bool {
        self.arena.holds(frame.span())
    }

    pub(crate) fn arena(&self) -> &Arc<Arena> {
        &self.arena
    }

    fn reclaim(&self) {
        self.loans.iter().for_each(|loans| loans.reclaim());
    }
}

impl fmt::Debug for DevicePool {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("DevicePool")
            .field(&self.device.ordinal())
            .field(&self.arena.stats())
            .finish()
    }
}

/// A writable buffer from a [`DevicePool`].
///
/// It remembers the GPU work queued through it. Sends and receives wait for that work, and so does
/// its return to the pool.
#[derive(Debug)]
pub struct DeviceBuffer(pub(super) DeviceFrame);

impl DeviceBuffer {
    /// The size in bytes.
    pub fn len(&self) -> usize {
        self.0.len()
    }

    /// Whether the size is zero.
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// The GPU's ordinal.
    pub fn ordinal(&self) -> usize {
        self.0.ordinal()
    }

    /// The device address. Work queued through it outside `read` and `write` is not tracked.
    pub fn as_ptr(&self) -> u64 {
        self.0.as_ptr()
    }

    /// Makes the buffer immutable and cheap to clone and slice, without a copy.
    pub fn freeze(self) -> DeviceFrame {
        self.0
    }
}

impl Readable for DeviceBuffer {
    fn byte_len(&self) -> Option<usize> {
        Some(self.len())
    }

    fn location(&mut self) -> Location {
        self.0.location()
    }
}

impl Writable for DeviceBuffer {
    fn location_mut(&mut self) -> Result<Location> {
        Ok(Location::new(self.0.span(), self.0.pending(true)))
    }
}

impl SendBuffer for DeviceBuffer {}
impl RecvBuffer for DeviceBuffer {}

impl IntoFrame for DeviceBuffer {
    fn into_frame(self) -> Frame {
        Frame::Device(self.0)
    }
}

/// Immutable GPU memory that is cheap to clone and slice.
///
/// A received frame is complete, so any stream can read it at once. Its memory is not reused until
/// the work queued through `read` has finished.
#[derive(Clone)]
pub struct DeviceFrame {
    address: usize,
    len: usize,
    pub(super) memory: Arc<Tracked>,
}

/// An allocation, and the GPU work that may still use it.
pub(super) struct Tracked {
    pub(super) device: Device,
    /// See [`Span::in_place`].
    in_place: bool,
    owner: Option<Keep>,
    pub(super) work: Mutex<Vec<Work>>,
}

pub(super) struct Work {
    pub(super) end: Event,
    pub(super) writes: bool,
}

impl DeviceFrame {
    pub(super) fn new(device: Device, region: Region, ready: Vec<Event>) -> Self {
        let work = Mutex::new(ready.into_iter().map(|end| Work { end, writes: true }).collect());
        let Span { address, len, in_place, .. } = region.span;
        Self {
            address,
            len,
            memory: Arc::new(Tracked { device, in_place, owner: Some(region.keep), work }),
        }
    }

    pub(super) fn span(&self) -> Span {
        let Tracked { device, in_place, .. } = *self.memory;
        Span { address: self.address, len: self.len, device: Some(device), in_place }
    }

    /// The size in bytes.
    #[inline]
    pub fn len(&self) -> usize {
        self.len
    }

    /// Whether the size is zero.
    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    /// The GPU's ordinal.
    pub fn ordinal(&self) -> usize {
        self.memory.device.ordinal()
    }

    /// The device address. Work queued through it outside `read` is not tracked, so keep the frame
    /// until such work has finished.
    pub fn as_ptr(&self) -> u64 {
        self.address as u64
    }

    /// A range of the bytes, without a copy.
    ///
    /// # Panics
    ///
    /// If the range is out of bounds, as `Bytes::slice` does.
    #[inline]
    pub fn slice(&self, range: impl RangeBounds<usize>) -> Self {
        let range =
            super::subset::within(range, self.len()).unwrap_or_else(|error| panic!("{error}"));
        Self { address: self.address + range.start, len: range.len(), memory: self.memory.clone() }
    }

    /// The unfinished work that a new reader, or a new writer, must wait for.
    pub(super) fn pending(&self, to_write: bool) -> Vec<Event> {
        let mut work = self.memory.work.lock();
        work.retain(|work| !matches!(work.end.has_fired(), Ok(true)));
        work.iter().filter(|work| to_write || work.writes).map(|work| work.end.clone()).collect()
    }
}

impl Readable for DeviceFrame {
    fn frozen(&self) -> Option<DeviceFrame> {
        Some(self.clone())
    }

    fn byte_len(&self) -> Option<usize> {
        Some(self.len())
    }

    fn location(&mut self) -> Location {
        Location::new(self.span(), self.pending(false))
    }
}

impl SendBuffer for DeviceFrame {}

impl IntoFrame for DeviceFrame {
    fn into_frame(self) -> Frame {
        Frame::Device(self)
    }
}

impl Drop for Tracked {
    fn drop(&mut self) {
        let Some(owner) = self.owner.take() else { return };
        for work in self.work.get_mut().drain(..) {
            work.end.keep_until_fired(owner.clone());
        }
    }
}

impl fmt::Debug for DeviceFrame {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("DeviceFrame")
            .field("len", &self.len())
            .field("ordinal", &self.ordinal())
            .finish()
    }
}
