//! Finding memory for the bulk data that a peer holds ready, and starting its transfer.

use std::ops::Range;
use std::sync::Arc;

use bytes::BufMut;
use smallvec::SmallVec;

use super::delivery::{Landed, PendingBulk, Pool, Refusal, Slot, Target, padded_frames};
use super::link::AnyLink;
use super::resources::Resources;
use crate::Result;
use crate::memory::{AnyBuffer, Device, Frame, Layout, Message, Region};
use crate::progress::Job;
use crate::protocol::descriptor::{self, Segment};
use crate::protocol::direct::Direct;
use crate::protocol::{FrameInfo, MemoryKind};
use crate::transfer::{Borrowing, ByKind, Direction, Transfer};

/// A receive of bulk data that has all the memory that it needs.
pub(super) enum Landing {
    Copy(Copying),
    Loan(Box<Loan>),
}

impl Landing {
    /// `infos` and `targets` have an entry for each frame of the message.
    pub(super) fn new(
        link: &dyn AnyLink,
        pending: &PendingBulk,
        infos: &[FrameInfo],
        targets: &[Target],
    ) -> Result<Self> {
        match Loan::new(link, pending, infos, targets) {
            Some(loan) => loan.map(Self::Loan),
            None => Copying::new(link, pending, infos, targets).map(Self::Copy),
        }
    }

    /// The bytes that go nowhere.
    pub(super) fn declined(&self) -> ByKind {
        if let Self::Copy(copying) = self { copying.declined } else { ByKind::default() }
    }

    /// Whether some of the data goes to a caller's buffer.
    pub(super) fn fills_buffers(&self) -> bool {
        let is_buffer = |destination| matches!(destination, &Destination::Buffer(..));
        matches!(self, Self::Copy(copying) if copying.destinations.iter().any(is_buffer))
    }

    /// The session already counts the data as being received.
    pub(super) fn start(self, link: &Arc<dyn AnyLink>) -> Job<Result<Landed>> {
        let carrier = link.clone();
        match self {
            Self::Copy(copying) => link.engine().spawn(async move { copying.run(&*carrier).await }),
            Self::Loan(loan) => link.engine().spawn(async move { loan.run(&*carrier).await }),
        }
    }
}

/// Device frames that are to arrive as views of their sender's memory.
pub(super) struct Loan {
    borrowing: Borrowing,
    device: Device,
    pending: PendingBulk,
    infos: Vec<FrameInfo>,
}

impl Loan {
    /// `None` unless the frames are lent, and all are wanted in the context's own device pool.
    fn new(
        link: &dyn AnyLink,
        pending: &PendingBulk,
        infos: &[FrameInfo],
        targets: &[Target],
    ) -> Option<Result<Box<Self>>> {
        let resources = link.resources();
        let is_lent = pending.bulk?.direct == Some(Direct::LENDS) && !link.route().ipc.has_failed();
        let is_wanted = |segment: &Segment| {
            let by_default = |&(index, _): &(usize, _)| matches!(targets[index], Target::Default);
            segment.kind == MemoryKind::Device && segment.frames.iter().all(by_default)
        };
        if !(is_lent && resources.has_cuda() && pending.segments.iter().all(is_wanted)) {
            return None;
        }
        let device = resources.pool_on(resources.config().device)?.device();
        let len = pending.segments.iter().map(|segment| segment.len).sum();
        Some(Borrowing::new(link, pending.tag, len).map(|borrowing| {
            Box::new(Self { borrowing, device, pending: pending.clone(), infos: infos.into() })
        }))
    }

    async fn run(self, link: &dyn AnyLink) -> Result<Landed> {
        let Self { borrowing, device, mut pending, infos } = self;
        let (mut indices, mut frames, mut start) = (Vec::new(), Vec::new(), 0);
        for segment in &pending.segments {
            for &(index, offset) in &segment.frames {
                indices.push(index);
                frames.push((start + offset, infos[index].len()));
            }
            start += segment.len;
        }
        if let Some(views) = borrowing.run(link, device, &frames).await? {
            let slots =
                views.into_iter().map(|view| Slot::Frame(AnyBuffer::from(view).into_frame()));
            return Ok(indices.into_iter().zip(slots).collect());
        }
        // The sender is about to send it all through UCX, and cannot be told of a failure.
        pending.bulk.iter_mut().for_each(|bulk| bulk.direct = None);
        let copying = Copying::new(link, &pending, &infos, &vec![Target::Default; infos.len()]);
        copying.map_err(|error| link.fail(error))?.run(link).await
    }
}

/// Frames that are to be copied into memory of ours.
pub(super) struct Copying {
    transfer: Transfer,
    destinations: Vec<Destination>,
    declined: ByKind,
}

/// Where bulk data is written, and the frames in it.
enum Destination {
    /// Pool memory, with each frame's index and range.
    Pool(Region, Vec<(usize, Range<usize>)>),
    Buffer(usize, Box<AnyBuffer>),
}

impl Copying {
    fn new(
        link: &dyn AnyLink,
        pending: &PendingBulk,
        infos: &[FrameInfo],
        targets: &[Target],
    ) -> Result<Self> {
        let resources = link.resources();
        let separate =
            !resources.config().packing || pending.bulk.is_some_and(|bulk| bulk.separate);
        let (mut segments, mut destinations) = (Vec::new(), Vec::new());
        let (mut wanted, mut declined) = (ByKind::default(), ByKind::default());
        for segment in &pending.segments {
            for &(index, _) in &segment.frames {
                let is_wanted = !matches!(targets[index], Target::Nowhere);
                if is_wanted { &mut wanted } else { &mut declined }.add(infos[index]);
            }
            let mut buffers = SmallVec::<[_; 1]>::new();
            let by_default = |&(index, _): &(usize, _)| matches!(targets[index], Target::Default);
            let together = !separate && segment.frames.iter().all(by_default);
            if together {
                let region = alloc(resources, default_pool(resources, segment.kind), segment.len)?;
                let range = |&(index, offset): &(usize, usize)| {
                    (index, offset..offset + infos[index].len())
                };
                buffers.push((0, region.clone().into()));
                let frames = segment.frames.iter().map(range).collect();
                destinations.push(Destination::Pool(region, frames));
            }
            for &(index, offset) in segment.frames.iter().filter(|_| !together) {
                let info = infos[index];
                if let Some(pool) = pool_for(resources, &targets[index], info) {
                    let region = alloc(resources, pool, info.len())?;
                    buffers.push((offset, region.clone().into()));
                    destinations.push(Destination::Pool(region, vec![(index, 0..info.len())]));
                } else if let Target::Buffer(buffer) = &targets[index] {
                    buffers.push((offset, AnyBuffer::clone(buffer)));
                    destinations.push(Destination::Buffer(index, buffer.clone()));
                }
            }
            segments.push((Layout::new(segment.len, buffers), segment.kind));
        }
        let transfer =
            Transfer::new(link, Direction::Receive, pending.tag, segments, pending.bulk, wanted)?;
        Ok(Self { transfer, destinations, declined })
    }

    async fn run(self, link: &dyn AnyLink) -> Result<Landed> {
        self.transfer.run(link).await?;
        let mut landed = Vec::new();
        for destination in self.destinations {
            match destination {
                Destination::Buffer(index, buffer) => landed.push((index, Slot::Buffer(buffer))),
                Destination::Pool(region, frames) => {
                    let whole = AnyBuffer::from(region).into_frame();
                    let view = |(index, range)| (index, Slot::Frame(whole.slice(range)));
                    landed.extend(frames.into_iter().map(view));
                }
            }
        }
        Ok(landed)
    }
}

/// Releases the sender of bulk data that nobody wants.
pub(super) fn refuse(link: Arc<dyn AnyLink>, pending: PendingBulk, refusal: Refusal) {
    if link.start_receiving(pending.tag, ByKind::default()).is_ok() {
        link.cancel(pending.tag, refusal);
        receive_nothing(link, pending);
    }
}

/// Like [`refuse`], for data that the session already counts as being received, and as cancelled.
pub(super) fn receive_nothing(link: Arc<dyn AnyLink>, pending: PendingBulk) {
    let nowhere = |segment: &Segment| (Layout::new(segment.len, []), segment.kind);
    let segments = pending.segments.iter().map(nowhere).collect();
    match Transfer::new(
        &*link,
        Direction::Receive,
        pending.tag,
        segments,
        pending.bulk,
        ByKind::default(),
    ) {
        Ok(transfer) => {
            drop(link.engine().clone().spawn(async move { transfer.run(&*link).await }))
        }
        // The sender could only wait for ever.
        Err(error) => drop(link.fail(error)),
    }
}

/// Copies a [transient](super::delivery::Body::Transient) message to the host pool.
pub(super) fn copy_out(
    resources: &Resources,
    message: &Message,
    separate: bool,
) -> Result<Message> {
    if separate || message.frames().len() == 1 {
        let copies = message.frames().iter().map(|frame| copy_frame_out(resources, frame));
        return Ok(message.with_only(copies.collect::<Result<_>>()?));
    }
    let frames = message.frames().iter().filter_map(|frame| Some(&frame.as_host()?[..]));
    let lens = frames.clone().map(<[u8]>::len);
    let mut copy = resources.host_pool().take(descriptor::padded_len(lens.clone()))?;
    let mut rest = &mut copy[..];
    descriptor::padded(frames, |bytes| rest.put_slice(bytes));
    Ok(message.with_only(padded_frames(&copy.freeze(), lens)))
}

/// The same for one of its frames.
pub(super) fn copy_frame_out(resources: &Resources, frame: &Frame) -> Result<Frame> {
    let Some(bytes) = frame.as_host().filter(|bytes| !bytes.is_empty()) else {
        return Ok(Frame::default());
    };
    let mut copy = resources.host_pool().take(bytes.len())?;
    copy.copy_from_slice(bytes);
    Ok(Frame::Host(copy.freeze()))
}

pub(super) async fn copy_to_pool(resources: &Resources, slot: Slot, pool: Pool) -> Result<Slot> {
    let from = slot.into_buffer();
    let to = AnyBuffer::from(alloc(resources, pool, from.len())?);
    Layout::copy(from, to.clone()).await?;
    Ok(Slot::Frame(to.into_frame()))
}

/// The pool that `target` means, if any.
pub(super) fn pool_for(resources: &Resources, target: &Target, info: FrameInfo) -> Option<Pool> {
    match target {
        Target::Default => Some(default_pool(resources, info.kind())),
        Target::Pool(pool) => Some(*pool),
        _ => None,
    }
}

pub(super) fn default_pool(resources: &Resources, sent: MemoryKind) -> Pool {
    match sent {
        MemoryKind::Device if resources.has_cuda() => Pool::Device(resources.config().device),
        _ => Pool::Host,
    }
}

/// Makes sure that the pool can be allocated from.
pub(super) async fn open(resources: &Arc<Resources>, pool: Pool) -> Result<()> {
    match pool {
        Pool::Device(gpu) if resources.pool_on(gpu).is_none() => resources.open_pool_on(gpu).await,
        _ => Ok(()),
    }
}

fn alloc(resources: &Resources, pool: Pool, len: usize) -> Result<Region> {
    match pool {
        Pool::Host => resources.host_pool().region(len),
        Pool::Device(gpu) => resources.pool_on(gpu).expect("the pool has been opened").region(len),
    }
}
