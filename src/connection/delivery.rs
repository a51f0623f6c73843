//! One tag or message on the receiving side, from its announcement until it has landed.

use std::future::poll_fn;
use std::ops::Deref;
use std::sync::Arc;

use bytes::Bytes;
use smallvec::SmallVec;

use super::Connection;
use super::transfer::{Direction, Run, Transfer};
use super::wait::Source;
use crate::memory::{AnyBuffer, Layout, Region, aligned_copy};
use crate::message::{Frames, collect_small};
use crate::protocol::descriptor::{Bulk, Segment};
use crate::ucp::Job;
use crate::{Frame, FrameInfo, MemoryKind, Message, Result};

/// Payloads up to this size are queued without an allocation.
pub(super) const TINY: usize = 64;

pub(super) struct Delivery {
    /// Its place among the session's arrivals.
    pub(super) order: u64,
    /// The credit that is still to be returned for it.
    pub(super) charge: usize,
    pub(super) body: Body,
}

impl Delivery {
    pub(super) const BLANK: Self =
        Self { order: 0, charge: 0, body: Body::Tiny { len: 0, bytes: [0; TINY] } };
}

pub(super) enum Body {
    Tiny {
        len: usize,
        bytes: [u8; TINY],
    },
    /// A tag's payload, all here.
    Bytes(Bytes),
    /// A message, all here.
    Message(Message),
    Unfinished(Box<Unfinished>),
    /// A Python peer's message, whose description is still being received.
    Announcing(Job<Result<Box<Unfinished>>>),
}

/// The general form of a [`Body`]: frames that are here, on their way, or still with the sender.
pub(super) struct Unfinished {
    /// A message with no frames.
    pub(super) header: Message,
    pub(super) infos: Vec<FrameInfo>,
    pub(super) slots: Vec<Slot>,
    pub(super) separate: bool,
    pub(super) offer: Option<PendingBulk>,
    pub(super) moving: Option<Job<Result<Landed>>>,
    /// Some of what is moving goes to a caller's buffer.
    pub(super) fills_buffers: bool,
}

/// Frames that have arrived, each with its index.
type Landed = Vec<(usize, Slot)>;

/// Bulk data that the sender holds ready.
pub(super) struct PendingBulk {
    pub(super) tag: u64,
    /// `None` from a Python peer.
    pub(super) bulk: Option<Bulk>,
    pub(super) segments: Vec<Segment>,
}

#[derive(Clone)]
pub(super) enum Slot {
    /// It has not arrived, or is not wanted.
    Absent,
    Frame(Frame),
    /// In a buffer that a caller gave.
    Buffer(Box<AnyBuffer>),
}

/// Where the receiver wants a frame.
#[derive(Clone, Default)]
pub(crate) enum Target {
    /// In the context's pool of the kind that was sent, beside its neighbours if it was packed.
    #[default]
    Default,
    Pool(MemoryKind),
    Buffer(Box<AnyBuffer>),
    Nowhere,
    /// It is on its way to where it was wanted.
    Met,
}

impl Body {
    /// A tag's payload, if it is all here.
    #[inline]
    pub(super) fn bytes(&self) -> Option<&[u8]> {
        match self {
            Self::Tiny { len, bytes } => Some(&bytes[..*len]),
            Self::Bytes(bytes) => Some(bytes),
            _ => None,
        }
    }

    /// The size and kind of a tag's payload.
    pub(super) fn info(&self) -> FrameInfo {
        match self {
            Self::Unfinished(unfinished) if !unfinished.infos.is_empty() => unfinished.infos[0],
            _ => FrameInfo::new(self.bytes().map_or(0, <[u8]>::len), MemoryKind::Host),
        }
    }

    pub(super) fn take_offer(&mut self) -> Option<PendingBulk> {
        if let Self::Unfinished(unfinished) = self { unfinished.offer.take() } else { None }
    }
}

/// A delivery that a receiver has taken. Unless it lands or is declined, dropping this puts it back.
pub(crate) struct Taken<C: Deref<Target = Arc<Connection>>> {
    connection: C,
    source: Source,
    order: u64,
    body: Option<Body>,
}

impl<C: Deref<Target = Arc<Connection>>> Taken<C> {
    pub(super) fn new(connection: C, source: Source, delivery: Delivery) -> Self {
        Self { connection, source, order: delivery.order, body: Some(delivery.body) }
    }

    /// Waits until the header and the frames' sizes are known.
    pub(super) async fn describe(&mut self) -> Result<()> {
        let (header, frames) = match &mut self.body {
            None | Some(Body::Unfinished(_)) => return Ok(()),
            Some(Body::Announcing(job)) => {
                let announced = poll_fn(|cx| self.connection.poll_job(cx, job)).await;
                self.body = None;
                self.body = Some(Body::Unfinished(announced?));
                return Ok(());
            }
            Some(Body::Message(message)) => {
                (message.with_only(Frames::new()), message.frames().to_vec())
            }
            Some(Body::Bytes(bytes)) => (Message::default(), vec![Frame::Host(bytes.clone())]),
            Some(tiny) => (
                Message::default(),
                vec![Frame::Host(aligned_copy(tiny.bytes().unwrap_or_default(), 0))],
            ),
        };
        let (infos, slots) =
            frames.into_iter().map(|frame| (frame.info(), Slot::Frame(frame))).unzip();
        let unfinished = Unfinished {
            header,
            infos,
            slots,
            separate: false,
            offer: None,
            moving: None,
            fills_buffers: false,
        };
        self.body = Some(Body::Unfinished(Box::new(unfinished)));
        Ok(())
    }

    pub(crate) fn header(&self) -> &Message {
        &self.unfinished().header
    }

    pub(crate) fn infos(&self) -> &[FrameInfo] {
        &self.unfinished().infos
    }

    fn unfinished(&self) -> &Unfinished {
        let Some(Body::Unfinished(unfinished)) = &self.body else {
            unreachable!("it has been described")
        };
        unfinished
    }

    pub(crate) fn check_target(&self, on_device: bool) -> Result<()> {
        if on_device { self.connection.resources.check_cuda() } else { Ok(()) }
    }

    pub(crate) fn decline(&mut self) {
        if let Some(offer) = self.body.take().and_then(|mut body| body.take_offer()) {
            self.connection.decline(offer);
        }
    }

    /// Brings each frame to its target; those past the end of `targets` go to the default.
    pub(crate) async fn land(self, targets: Vec<Target>) -> Result<Message> {
        let Unfinished { header, slots, .. } = *self.bring(targets).await?;
        Ok(header.with_only(collect_small(slots.into_iter().map(Slot::into_frame))))
    }

    pub(super) async fn bring(mut self, mut targets: Vec<Target>) -> Result<Box<Unfinished>> {
        self.describe().await?;
        let connection: &Arc<Connection> = &self.connection;
        let Some(Body::Unfinished(unfinished)) = &mut self.body else {
            unreachable!("it has been described")
        };
        targets.resize(unfinished.infos.len(), Target::Default);
        let wants_gpu = |(target, info): (&Target, &FrameInfo)| {
            connection.pool_for(target, *info) == Some(MemoryKind::Device)
        };
        if !connection.resources.has_device_pool()
            && targets.iter().zip(&unfinished.infos).any(wants_gpu)
        {
            connection.resources.open_device_pool().await?;
        }

        // A failure to allocate leaves the delivery whole. A failure to transfer is the end of it.
        let mut arrived = Ok(());
        if let Some(offer) = &unfinished.offer {
            let (transfer, landings) = connection.plan(offer, unfinished, &targets)?;
            arrived = connection.with(|session, _| session.start_receiving());
            if arrived.is_ok() {
                unfinished.start(connection, transfer, landings, &mut targets);
            }
        }
        if let Some(job) = &mut unfinished.moving {
            let landed = poll_fn(|cx| connection.poll_job(cx, job)).await;
            unfinished.moving = None;
            arrived = landed.map(|landed| {
                landed.into_iter().for_each(|(index, slot)| unfinished.slots[index] = slot)
            });
        }
        if let Err(error) = arrived {
            self.body = None;
            return Err(error);
        }

        let mut copies = Vec::new();
        let unmet =
            targets.into_iter().enumerate().filter(|(_, target)| !matches!(target, Target::Met));
        for (index, target) in unmet {
            let (slot, info) = (&unfinished.slots[index], unfinished.infos[index]);
            let copy = match (connection.pool_for(&target, info), target, slot) {
                (Some(kind), _, Slot::Frame(frame)) if frame.kind() == kind => continue,
                (Some(kind), ..) => connection.copy_to_pool(slot.clone(), kind).await?,
                (None, Target::Buffer(area), _) => {
                    Layout::copy(slot.clone().into_area(), AnyBuffer::clone(&area)).await?;
                    Slot::Buffer(area)
                }
                (None, Target::Nowhere, _) => Slot::Absent,
                (None, ..) => continue,
            };
            copies.push((index, copy));
        }
        copies.into_iter().for_each(|(index, copy)| unfinished.slots[index] = copy);
        let Some(Body::Unfinished(unfinished)) = self.body.take() else {
            unreachable!("it has been described")
        };
        Ok(unfinished)
    }
}

impl<C: Deref<Target = Arc<Connection>>> Drop for Taken<C> {
    fn drop(&mut self) {
        let Some(mut body) = self.body.take() else { return };
        if let Body::Unfinished(unfinished) = &mut body {
            unfinished.vacate(&self.connection);
        }
        let delivery = Delivery { order: self.order, charge: 0, body };
        self.connection.with(|session, io| session.put_back(self.source, delivery, io.later));
    }
}

/// Where bulk data is written, and the frames in it.
enum Landing {
    /// Pool memory, with each frame's index and range.
    Pool(Region, Vec<(usize, std::ops::Range<usize>)>),
    Buffer(usize, Box<AnyBuffer>),
}

impl Unfinished {
    fn start(
        &mut self,
        connection: &Arc<Connection>,
        transfer: Transfer,
        landings: Vec<Landing>,
        targets: &mut [Target],
    ) {
        let segments = self.offer.take().map_or_else(Vec::new, |offer| offer.segments);
        for &(index, _) in segments.iter().flat_map(|segment| &segment.frames) {
            if let Target::Nowhere = std::mem::replace(&mut targets[index], Target::Met) {
                self.infos[index] = Frame::default().info();
            }
        }
        self.fills_buffers = landings.iter().any(|landing| matches!(landing, Landing::Buffer(..)));
        let owner = connection.clone();
        self.moving = Some(connection.engine.spawn(async move {
            transfer.run(&owner).await?;
            let mut landed = Vec::new();
            for landing in landings {
                match landing {
                    Landing::Buffer(index, area) => landed.push((index, Slot::Buffer(area))),
                    Landing::Pool(region, frames) => {
                        let whole = AnyBuffer::from(region).into_frame();
                        landed.extend(
                            frames
                                .into_iter()
                                .map(|(index, range)| (index, Slot::Frame(whole.slice(range)))),
                        );
                    }
                }
            }
            Ok(landed)
        }));
    }

    /// Moves frames out of a cancelled receive's buffers as soon as they have arrived, so that the
    /// owner need not wait for the next receive. If the pool is full, they stay where they are.
    fn vacate(&mut self, connection: &Arc<Connection>) {
        let mut slots = Vec::new();
        for (index, slot) in
            self.slots.iter_mut().enumerate().filter(|(_, slot)| matches!(slot, Slot::Buffer(_)))
        {
            slots.push((index, std::mem::replace(slot, Slot::Absent)));
        }
        if slots.is_empty() && !(self.moving.is_some() && std::mem::take(&mut self.fills_buffers)) {
            return;
        }
        let (moving, owner) = (self.moving.take(), connection.clone());
        self.moving = Some(connection.engine.spawn(async move {
            if let Some(moving) = moving {
                slots.extend(moving.await.ok_or_else(super::shutdown)??);
            }
            for (_, slot) in &mut slots {
                if let Slot::Buffer(area) = slot
                    && let kind = area.info().kind()
                    && let Ok(copy) = owner.copy_to_pool(slot.clone(), kind).await
                {
                    *slot = copy;
                }
            }
            Ok(slots)
        }));
    }
}

impl Slot {
    fn into_area(self) -> AnyBuffer {
        match self {
            Self::Absent => Frame::default().into(),
            Self::Frame(frame) => frame.into(),
            Self::Buffer(area) => *area,
        }
    }

    #[inline]
    pub(super) fn into_frame(self) -> Frame {
        match self {
            Self::Absent => Frame::default(),
            Self::Frame(frame) => frame,
            Self::Buffer(area) => area.into_frame(),
        }
    }
}

impl Connection {
    /// Allocates all that receiving `offer` needs.
    fn plan(
        &self,
        offer: &PendingBulk,
        unfinished: &Unfinished,
        targets: &[Target],
    ) -> Result<(Transfer, Vec<Landing>)> {
        let (mut runs, mut landings) = (Vec::new(), Vec::new());
        for segment in &offer.segments {
            let mut areas = SmallVec::<[_; 1]>::new();
            let together = !unfinished.separate
                && segment
                    .frames
                    .iter()
                    .all(|&(index, _)| matches!(targets[index], Target::Default));
            if together {
                let region = self.alloc(self.default_pool(segment.kind), segment.len)?;
                let range = |&(index, offset): &(usize, usize)| {
                    (index, offset..offset + unfinished.infos[index].len())
                };
                areas.push((0, region.clone().into()));
                landings.push(Landing::Pool(region, segment.frames.iter().map(range).collect()));
            }
            for &(index, offset) in segment.frames.iter().filter(|_| !together) {
                let info = unfinished.infos[index];
                if let Some(kind) = self.pool_for(&targets[index], info) {
                    let region = self.alloc(kind, info.len())?;
                    areas.push((offset, region.clone().into()));
                    landings.push(Landing::Pool(region, vec![(index, 0..info.len())]));
                } else if let Target::Buffer(area) = &targets[index] {
                    areas.push((offset, AnyBuffer::clone(area)));
                    landings.push(Landing::Buffer(index, area.clone()));
                }
            }
            runs.push(Run::new(Layout::new(segment.len, areas), segment.kind, offer.bulk));
        }
        Ok((Transfer::new(self, Direction::Receive, offer.tag, runs, offer.bulk)?, landings))
    }

    pub(super) fn decline(self: &Arc<Self>, offer: PendingBulk) {
        if self.with(|session, _| session.start_receiving()).is_ok() {
            self.receive_nothing(offer);
        }
    }

    /// Releases the sender of `offer`, which the session already counts as being received.
    pub(super) fn receive_nothing(self: &Arc<Self>, offer: PendingBulk) {
        let nowhere =
            |segment: &Segment| Run::new(Layout::new(segment.len, []), segment.kind, offer.bulk);
        let runs = offer.segments.iter().map(nowhere).collect();
        let connection = self.clone();
        match Transfer::new(self, Direction::Receive, offer.tag, runs, offer.bulk) {
            Ok(transfer) => drop(self.engine.spawn(async move { transfer.run(&connection).await })),
            // The sender could only wait for ever.
            Err(error) => drop(self.fail(error)),
        }
    }

    async fn copy_to_pool(&self, slot: Slot, kind: MemoryKind) -> Result<Slot> {
        let from = slot.into_area();
        let to = AnyBuffer::from(self.alloc(kind, from.len())?);
        Layout::copy(from, to.clone()).await?;
        Ok(Slot::Frame(to.into_frame()))
    }

    /// The kind of pool that `target` means, if any.
    fn pool_for(&self, target: &Target, info: FrameInfo) -> Option<MemoryKind> {
        match target {
            Target::Default => Some(self.default_pool(info.kind())),
            Target::Pool(kind) => Some(*kind),
            _ => None,
        }
    }

    fn default_pool(&self, sent: MemoryKind) -> MemoryKind {
        if self.resources.has_cuda() { sent } else { MemoryKind::Host }
    }

    fn alloc(&self, kind: MemoryKind, len: usize) -> Result<Region> {
        match kind {
            MemoryKind::Host => self.resources.host_pool.region(len),
            MemoryKind::Device => self.resources.device_pool()?.region(len),
        }
    }
}
