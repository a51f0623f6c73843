//! A delivery between its queue and its receiver. This is what makes every receive cancel-safe.

use std::future::{pending, poll_fn};
use std::pin::{Pin, pin};
use std::sync::Arc;
use std::task::Poll;

use super::delivery::{Body, Charge, Delivery, Landed, Pool, Refusal, Slot, Target, Unfinished};
use super::inbox::Source;
use super::landing::{self, Landing};
use super::link::{AnyLink, poll_job};
use crate::memory::{
    AnyBuffer, Device, Frame, Frames, Layout, Lease, Location, Message, RecvBuffer, aligned_copy,
    collect_small,
};
use crate::progress::{Job, shutdown};
use crate::protocol::{FrameInfo, MemoryKind};
use crate::{BufferError, ErrorKind, Result};

/// Ends a receive early, and has its message discarded.
pub(crate) type Stop<'a> = Pin<&'a mut (dyn Future<Output = ()> + Send)>;

/// A delivery that a receiver has taken. Unless it lands or is refused, dropping this puts it back.
pub(crate) struct Taken {
    link: Arc<dyn AnyLink>,
    source: Source,
    order: u64,
    body: Option<Body>,
}

impl Taken {
    pub(super) fn new(link: Arc<dyn AnyLink>, source: Source, delivery: Delivery) -> Self {
        Self { link, source, order: delivery.order, body: Some(delivery.body) }
    }

    /// Waits until the header and the frames' sizes are known.
    pub(super) async fn describe(&mut self) -> Result<()> {
        let slot = if matches!(self.body, Some(Body::Transient(..))) {
            Slot::Transient
        } else {
            Slot::Frame
        };
        let (header, frames) = match &mut self.body {
            None | Some(Body::Unfinished(_)) => return Ok(()),
            Some(Body::Announcing(job)) => {
                let announced = poll_fn(|cx| poll_job(&*self.link, cx, job)).await;
                self.body = None;
                self.body = Some(Body::Unfinished(announced?));
                return Ok(());
            }
            Some(Body::Message(message) | Body::Transient(message, _)) => {
                (message.with_only(Frames::new()), message.frames().to_vec())
            }
            Some(Body::Bytes(bytes)) => (Message::default(), vec![Frame::Host(bytes.clone())]),
            Some(tiny) => (
                Message::default(),
                vec![Frame::Host(aligned_copy(tiny.bytes().unwrap_or_default(), 0))],
            ),
        };
        let (infos, slots) = frames.into_iter().map(|frame| (frame.info(), slot(frame))).unzip();
        self.body = Some(Body::Unfinished(Unfinished::new(header, infos, slots, None)));
        Ok(())
    }

    pub(crate) fn header(&self) -> &Message {
        &self.described().header
    }

    pub(crate) fn infos(&self) -> &[FrameInfo] {
        &self.described().infos
    }

    fn described(&self) -> &Unfinished {
        let Some(Body::Unfinished(message)) = &self.body else {
            unreachable!("it has been described")
        };
        message
    }

    pub(crate) fn check_target(&self, on_device: bool) -> Result<()> {
        if on_device { self.link.resources().check_cuda() } else { Ok(()) }
    }

    /// The pool on the GPU with this ordinal, or on the context's own.
    pub(crate) fn device_pool(&self, gpu: Option<usize>) -> Result<Pool> {
        self.check_target(true)?;
        let gpu = gpu.unwrap_or(self.link.resources().config().device);
        Device::check(gpu).map(|()| Pool::Device(gpu))
    }

    pub(crate) fn decline(&mut self) {
        self.refuse(Refusal::Declined);
    }

    /// Drops the message, and tells its sender.
    pub(super) async fn discard(mut self) -> Result<()> {
        self.describe().await?;
        self.refuse(Refusal::Discarded);
        Ok(())
    }

    /// Drops a message that has been described. Returns the job that may still be writing to memory.
    fn refuse(&mut self, refusal: Refusal) -> Option<Job<Result<Landed>>> {
        let Body::Unfinished(message) = self.body.take()? else { return None };
        if let Some(pending) = message.pending {
            landing::refuse(self.link.clone(), pending, refusal);
        } else if let Some(tag) = message.transfer {
            self.link.cancel(tag, refusal);
        }
        message.moving
    }

    /// Brings each frame to its target; those past the end of `targets` go to the default.
    pub(crate) async fn land(self, targets: Vec<Target>) -> Result<Message> {
        Ok(self.land_until(targets, pin!(pending())).await?.expect("nothing stops it"))
    }

    /// `None` if `stop` came first. The targets are then out of use.
    pub(crate) async fn land_until(
        mut self,
        targets: Vec<Target>,
        stop: Stop<'_>,
    ) -> Result<Option<Message>> {
        if let (Some(Body::Transient(message, separate)), []) = (&self.body, &targets[..]) {
            let copy = landing::copy_out(self.link.resources(), message, *separate)?;
            self.body = None;
            return Ok(Some(copy));
        }
        let Some(message) = self.bring(targets, stop).await? else { return Ok(None) };
        let Unfinished { header, slots, .. } = *message;
        Ok(Some(header.with_only(collect_small(slots.into_iter().map(Slot::into_frame)))))
    }

    /// Lands a tag's payload in the context's pools.
    pub(super) async fn land_frame(self) -> Result<Frame> {
        Ok(self.land(Vec::new()).await?.into_frames().into_iter().next().unwrap_or_default())
    }

    /// Lands the payload of the tag that `next` takes in `buffer`, whose `location` that is.
    pub(super) async fn land_in<B: RecvBuffer>(
        link: &dyn AnyLink,
        next: impl Future<Output = Result<Self>>,
        buffer: B,
        location: Result<Location>,
    ) -> Result<(B, usize), BufferError<B>> {
        let (buffer, len) =
            Self::land_in_until(link, next, buffer, location, pin!(pending())).await?;
        Ok((buffer, len.expect("nothing stops it")))
    }

    /// The size is `None` if `stop` came first.
    pub(super) async fn land_in_until<B: RecvBuffer>(
        link: &dyn AnyLink,
        next: impl Future<Output = Result<Self>>,
        buffer: B,
        location: Result<Location>,
        mut stop: Stop<'_>,
    ) -> Result<(B, Option<usize>), BufferError<B>> {
        let (lease, into) = Lease::start(buffer, location)?;
        let landing = async move {
            if into.device().is_some() {
                link.resources().check_cuda()?;
            }
            let mut taken = tokio::select! {
                biased;
                taken = next => taken?,
                () = &mut stop => return Ok(None),
            };
            taken.describe().await?;
            let len = taken.infos().first().map_or(0, FrameInfo::len);
            let targets = vec![Target::Buffer(into.fitted(len)?.into())];
            Ok(taken.bring(targets, stop).await?.map(|_| len))
        };
        let landed = landing.await;
        lease.finish(landed)
    }

    async fn bring(
        mut self,
        mut targets: Vec<Target>,
        mut stop: Stop<'_>,
    ) -> Result<Option<Box<Unfinished>>> {
        self.describe().await?;
        let (link, resources) = (&self.link, self.link.resources());
        let Some(Body::Unfinished(message)) = &mut self.body else {
            unreachable!("it has been described")
        };
        targets.resize(message.infos.len(), Target::Default);
        let mut opened = Pool::Host;
        for (target, &info) in targets.iter().zip(&message.infos) {
            if let Some(pool) = landing::pool_for(resources, target, info)
                && std::mem::replace(&mut opened, pool) != pool
            {
                landing::open(resources, pool).await?;
            }
        }

        // A failure to allocate leaves the delivery whole. A failure to transfer is the end of it.
        let mut arrived = Ok(());
        if let Some(pending) = &message.pending {
            if pending.segments.iter().any(|segment| segment.kind == MemoryKind::Device) {
                link.try_ipc();
            }
            let landing = Landing::new(&**link, pending, &message.infos, &targets)?;
            arrived = link.start_receiving(pending.tag, landing.declined());
            if arrived.is_ok() {
                start(message, link, landing, &mut targets);
            }
        }
        if let Some(job) = &mut message.moving {
            let landed = poll_fn(|cx| match poll_job(&**link, cx, job) {
                Poll::Pending => stop.as_mut().poll(cx).map(|()| None),
                landed => landed.map(Some),
            });
            let Some(landed) = landed.await else {
                let Some(mut job) = self.refuse(Refusal::Discarded) else { return Ok(None) };
                return match poll_fn(|cx| poll_job(&*self.link, cx, &mut job)).await {
                    // The connection has failed, and the peer may still be writing to the targets.
                    Err(error) if error.kind() != ErrorKind::Stopped => Err(error),
                    _ => Ok(None),
                };
            };
            message.moving = None;
            arrived = landed.map(|landed| {
                landed.into_iter().for_each(|(index, slot)| message.slots[index] = slot)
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
            let (slot, info) = (&message.slots[index], message.infos[index]);
            let copy = match (landing::pool_for(resources, &target, info), target, slot) {
                (Some(pool), _, Slot::Frame(frame)) if Pool::beside(frame) == pool => continue,
                (Some(Pool::Host), _, Slot::Transient(frame)) => {
                    Slot::Frame(landing::copy_frame_out(resources, frame)?)
                }
                (Some(pool), ..) => landing::copy_to_pool(resources, slot.clone(), pool).await?,
                (None, Target::Buffer(buffer), _) => {
                    Layout::copy(slot.clone().into_buffer(), AnyBuffer::clone(&buffer)).await?;
                    Slot::Buffer(buffer)
                }
                (None, Target::Nowhere, _) => Slot::Absent,
                (None, ..) => continue,
            };
            copies.push((index, copy));
        }
        copies.into_iter().for_each(|(index, copy)| message.slots[index] = copy);
        let Some(Body::Unfinished(message)) = self.body.take() else {
            unreachable!("it has been described")
        };
        Ok(Some(message))
    }
}

impl Drop for Taken {
    fn drop(&mut self) {
        let Some(mut body) = self.body.take() else { return };
        if let Body::Unfinished(message) = &mut body {
            vacate(message, &self.link);
        }
        self.link.put_back(self.source, Delivery { order: self.order, charge: Charge::NONE, body });
    }
}

/// Starts the message's bulk data on its way, which meets the targets of the frames in it.
fn start(
    message: &mut Unfinished,
    link: &Arc<dyn AnyLink>,
    landing: Landing,
    targets: &mut [Target],
) {
    let Some(pending) = message.pending.take() else { return };
    message.transfer = Some(pending.tag);
    for &(index, _) in pending.segments.iter().flat_map(|segment| &segment.frames) {
        if let Target::Nowhere = std::mem::replace(&mut targets[index], Target::Met) {
            message.infos[index] = Frame::default().info();
        }
    }
    message.fills_buffers = landing.fills_buffers();
    message.moving = Some(landing.start(link));
}

/// Moves frames out of a cancelled receive's buffers as soon as they have arrived, so that the owner
/// need not wait for the next receive. If the pool is full, they stay where they are.
fn vacate(message: &mut Unfinished, link: &Arc<dyn AnyLink>) {
    let mut slots = Vec::new();
    for (index, slot) in message.slots.iter_mut().enumerate() {
        if matches!(slot, Slot::Buffer(_)) {
            slots.push((index, std::mem::replace(slot, Slot::Absent)));
        }
    }
    let filling = message.moving.is_some() && std::mem::take(&mut message.fills_buffers);
    if slots.is_empty() && !filling {
        return;
    }
    let (moving, resources) = (message.moving.take(), link.resources().clone());
    message.moving = Some(link.engine().spawn(async move {
        if let Some(moving) = moving {
            slots.extend(moving.await.ok_or_else(shutdown)??);
        }
        for (_, slot) in &mut slots {
            if let Slot::Buffer(buffer) = slot
                && let pool = landing::default_pool(&resources, buffer.info().kind())
                && landing::open(&resources, pool).await.is_ok()
                && let Ok(copy) = landing::copy_to_pool(&resources, slot.clone(), pool).await
            {
                *slot = copy;
            }
        }
        Ok(slots)
    }));
}
