//! Memory that a transfer may touch.

use std::borrow::Cow;
use std::ops::Range;
use std::sync::{Arc, LazyLock};

use bytes::Bytes;
use futures::channel::oneshot;
use futures::future::BoxFuture;

use super::cuda::{self, Event};
use super::{Device, DeviceFrame, Frame, NextPieces};
use crate::protocol::{Allocation, FrameInfo, MemoryKind};
use crate::{Result, error};

/// Keeps some memory alive.
pub(crate) type Keep = Arc<dyn Send + Sync>;

/// Byte ranges as (offset, length), in the order in which they travel.
pub(crate) type PageList = Arc<[(usize, usize)]>;

/// One copy of `len` bytes, between two offsets or two addresses. The copy kernel reads these.
#[derive(Clone, Copy, Debug, Default)]
#[repr(C)]
pub(crate) struct Piece {
    pub(crate) from: usize,
    pub(crate) to: usize,
    pub(crate) len: usize,
}

/// Contiguous memory, without its owner.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Span {
    pub(crate) address: usize,
    pub(crate) len: usize,
    pub(crate) device: Option<Device>,
    /// UCX moves this memory at full speed, so it needs no staging.
    pub(super) in_place: bool,
}

impl Span {
    pub(super) fn host(start: *const u8, len: usize) -> Self {
        Self { address: start.expose_provenance(), len, device: None, in_place: true }
    }

    #[inline]
    pub(crate) fn slice(self, range: Range<usize>) -> Self {
        assert!(range.start <= range.end && range.end <= self.len, "a span's slice lies within it");
        Self { address: self.address + range.start, len: range.len(), ..self }
    }

    /// The allocation around this, if it is on a GPU and another process can map it.
    pub(crate) fn export(self) -> Option<Allocation> {
        let allocation = self.device?.export(self.address)?;
        allocation.offset_of(self.address, self.len).map(|_| allocation)
    }

    pub(crate) fn as_ptr(self) -> *mut u8 {
        std::ptr::with_exposed_provenance_mut(self.address)
    }

    #[inline]
    pub(super) fn shape(self) -> Shape {
        Shape { len: self.len, kind: self.kind(), pieces: 1, in_place: self.in_place }
    }

    #[inline]
    pub(super) fn kind(self) -> MemoryKind {
        if self.device.is_some() { MemoryKind::Device } else { MemoryKind::Host }
    }
}

/// What the choice of a path for some memory depends on.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Shape {
    pub(crate) len: usize,
    /// `Device` if any of it is.
    pub(crate) kind: MemoryKind,
    /// How many separate ranges of memory it has.
    pub(crate) pieces: usize,
    /// UCX moves such memory at full speed where it lies, and the pieces leave no gaps.
    pub(crate) in_place: bool,
}

/// Contiguous, initialized memory that stays valid while any clone of this lives.
///
/// A transfer writes only to regions that came from a pool or a [`RecvBuffer`](super::RecvBuffer),
/// and nothing else reads those until it has finished.
#[derive(Clone)]
pub(crate) struct Region {
    pub(super) span: Span,
    pub(super) keep: Keep,
}

impl Region {
    pub(crate) fn empty() -> Self {
        static NOTHING: LazyLock<Keep> = LazyLock::new(|| Arc::new(()));
        Self::holding(NOTHING.clone())
    }

    /// An empty region that keeps something else alive.
    pub(crate) fn holding(keep: Keep) -> Self {
        Self { span: Span::host(std::ptr::dangling(), 0), keep }
    }

    pub(crate) fn slice(&self, range: Range<usize>) -> Self {
        Self { span: self.span.slice(range), keep: self.keep.clone() }
    }

    pub(crate) fn as_ptr(&self) -> *mut u8 {
        self.span.as_ptr()
    }

    pub(crate) fn len(&self) -> usize {
        self.span.len
    }

    pub(crate) fn device(&self) -> Option<Device> {
        self.span.device
    }

    pub(crate) fn keep(&self) -> Keep {
        self.keep.clone()
    }

    pub(crate) fn span(&self) -> Span {
        self.span
    }

    /// Starts to copy `pieces` of this to a destination, `to`. Each is on `device` or is pinned staging
    /// memory, and the kernel has been loaded. `guard` is dropped once the GPU has finished.
    pub(crate) fn copy_on(
        &self,
        device: Device,
        to: &Self,
        pieces: NextPieces<'_>,
        guard: impl Send + Sync + 'static,
    ) -> Result<BoxFuture<'static, Result<()>>> {
        let keep = Arc::new((self.keep(), to.keep(), guard));
        // SAFETY: both regions are kept, and `to` may be written.
        unsafe { cuda::copy_pieces(device, [self.span, to.span], pieces, keep) }
    }
}

/// A buffer as a transfer sees it: a region or some pages of one, and the GPU work to wait for.
#[derive(Clone)]
pub(crate) struct AnyBuffer {
    pub(super) region: Region,
    pub(super) pages: Option<PageList>,
    pub(super) ready: Vec<Event>,
}

impl AnyBuffer {
    /// The frame that `pick` finds in `owner`.
    pub(crate) fn of_frame<T: Send + Sync + 'static>(
        owner: &Arc<T>,
        pick: impl FnOnce(&T) -> &Frame,
    ) -> Self {
        let (span, ready) = match pick(owner) {
            Frame::Host(bytes) => (Span::host(bytes.as_ptr(), bytes.len()), Vec::new()),
            Frame::Device(frame) => (frame.span(), frame.pending(false)),
            Frame::Paged(frame) => return frame.buffer().clone(),
        };
        Self { region: Region { span, keep: owner.clone() }, pages: None, ready }
    }

    pub(crate) fn len(&self) -> usize {
        match &self.pages {
            Some(pages) => pages.iter().map(|(_, len)| len).sum(),
            None => self.region.len(),
        }
    }

    pub(crate) fn info(&self) -> FrameInfo {
        FrameInfo::new(self.len(), self.region.span.kind())
    }

    pub(crate) fn device(&self) -> Option<Device> {
        self.region.device()
    }

    pub(crate) fn shape(&self) -> Shape {
        let pieces = self.spans().filter(|span| span.len > 0).count();
        Shape { pieces, len: self.len(), ..self.region.span.shape() }
    }

    /// All that the pages are selected from.
    pub(crate) fn region(&self) -> &Region {
        &self.region
    }

    pub(crate) fn pages(&self) -> Option<&PageList> {
        self.pages.as_ref()
    }

    /// Other `pages` of the region, which lie within it.
    pub(crate) fn with_pages(self, pages: PageList) -> Self {
        Self { pages: Some(pages), ..self }
    }

    /// Waits for the GPU work that was queued on the memory.
    pub(crate) async fn ready(&self) -> Result<()> {
        for event in &self.ready {
            event.fired().await?;
        }
        Ok(())
    }

    /// Also returns a future that ends once nothing that is made from the first keeps the memory.
    pub(crate) fn watched(mut self) -> (Self, oneshot::Receiver<()>) {
        let (signal, dropped) = oneshot::channel();
        // A tuple drops its fields in order.
        self.region.keep = Arc::new((self.region.keep, signal));
        (self, dropped)
    }

    /// The part that a payload of `len` bytes would fill.
    pub(crate) fn fitted(mut self, len: usize) -> Result<Self> {
        match (self.len(), &self.pages) {
            (total, Some(_)) if total != len => Err(error!(
                InvalidInput,
                "the pages hold {total} bytes but the payload has {len}; it is still queued, so \
                 receive it into pages of the same total"
            )),
            (_, Some(_)) => Ok(self),
            (capacity, None) if capacity < len => Err(error!(
                BufferTooSmall,
                "a buffer of length {capacity} cannot hold {len} bytes; the payload is still queued, \
                 so receive it into a longer buffer, or into the pool"
            )),
            (_, None) => {
                self.region.span = self.region.span.slice(0..len);
                Ok(self)
            }
        }
    }

    /// The bytes, if they are on the host.
    pub(crate) fn to_vec(&self) -> Option<Vec<u8>> {
        self.contiguous().map(Cow::into_owned)
    }

    /// The bytes, if they are on the host. Pages are copied together.
    pub(crate) fn contiguous(&self) -> Option<Cow<'_, [u8]>> {
        if self.device().is_some() {
            return None;
        }
        // SAFETY: each span lies in this host region, which nothing writes while it is sent.
        let bytes = |span: Span| unsafe { std::slice::from_raw_parts(span.as_ptr(), span.len) };
        Some(match self.pages {
            None => bytes(self.region.span).into(),
            Some(_) => self.spans().map(bytes).collect::<Vec<_>>().concat().into(),
        })
    }

    /// Freezes the area; no transfer may write to it from here on. Pages give an empty frame.
    pub(crate) fn into_frame(self) -> Frame {
        let area = if self.pages.is_some() { Self::from(self.region.slice(0..0)) } else { self };
        match area.device() {
            Some(device) => Frame::Device(DeviceFrame::new(device, area.region, area.ready)),
            None => Frame::Host(Bytes::from_owner(Frozen(area.region))),
        }
    }

    pub(super) fn spans(&self) -> impl Iterator<Item = Span> {
        let whole = self.region.span;
        let pages = self.pages.iter().flat_map(|pages| pages.iter());
        pages
            .map(move |&(offset, len)| whole.slice(offset..offset + len))
            .chain(self.pages.is_none().then_some(whole))
    }
}

impl From<Vec<u8>> for Region {
    fn from(bytes: Vec<u8>) -> Self {
        Self { span: Span::host(bytes.as_ptr(), bytes.len()), keep: Arc::new(bytes) }
    }
}

impl From<Region> for AnyBuffer {
    fn from(region: Region) -> Self {
        Self { region, pages: None, ready: Vec::new() }
    }
}

impl From<Frame> for AnyBuffer {
    fn from(frame: Frame) -> Self {
        Self::of_frame(&Arc::new(frame), |frame| frame)
    }
}

struct Frozen(Region);

impl AsRef<[u8]> for Frozen {
    fn as_ref(&self) -> &[u8] {
        // SAFETY: the region is live, initialized host memory, and `into_frame` ended its writes.
        unsafe { std::slice::from_raw_parts(self.0.as_ptr(), self.0.len()) }
    }
}
