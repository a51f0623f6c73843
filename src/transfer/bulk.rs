//! The bulk data of one message, from its first byte to its last.

use tracing::Instrument;

use super::chunks::Chunks;
use super::direct::DirectCopy;
use super::mapped::{Mapped, Verdict};
use super::plan;
use super::route::{ByKind, Carrier, Direction, Moved};
use crate::memory::{Device, Layout, Region};
use crate::protocol::MemoryKind;
use crate::protocol::descriptor::Bulk;
use crate::same_host::DeviceLoan;
use crate::{ErrorKind, Result};

/// A transfer that has all the memory that it will need, so that only the connection can fail it.
pub(crate) struct Transfer {
    direction: Direction,
    tag: u64,
    /// What the counters get if it succeeds.
    payload: ByKind,
    first: Option<First>,
    chunks: Chunks,
}

/// What is tried before UCX is, with a peer on this host.
enum First {
    Host(Box<DirectCopy>),
    Device(Box<Mapped>),
}

impl Transfer {
    /// `segments` has this side's memory for each, and the kind of memory that it is sent from.
    /// `bulk` is `None` with a Python peer, which sends each frame whole and where it lies.
    pub(crate) fn new(
        carrier: &dyn Carrier,
        direction: Direction,
        tag: u64,
        segments: Vec<(Layout, MemoryKind)>,
        bulk: Option<Bulk>,
        payload: ByKind,
    ) -> Result<Self> {
        let whole = || Layout::join(segments.iter().map(|(layout, _)| layout));
        let on_device = segments.iter().all(|&(_, kind)| kind == MemoryKind::Device);
        let first = match bulk {
            Some(Bulk { direct: Some(_), transfer, .. }) if on_device => {
                Some(First::Device(Mapped::new(carrier, direction, transfer, whole())?))
            }
            Some(Bulk { direct: Some(direct), transfer, .. }) => {
                Some(First::Host(DirectCopy::new(carrier, direction, transfer, direct, whole())?))
            }
            _ => None,
        };
        let chunks = Chunks::new(carrier.route(), direction, tag, segments, bulk)?;
        Ok(Self { direction, tag, payload, first, chunks })
    }

    /// Offers the receiver all of this send's device data as `loan`.
    pub(crate) fn lend(&mut self, loan: DeviceLoan) {
        if let Some(First::Device(mapped)) = &mut self.first {
            mapped.lend(loan);
        }
    }

    /// A send to a Rust peer, in the best way for which there is staging memory, and that way.
    pub(crate) fn fitting(
        carrier: &dyn Carrier,
        tag: u64,
        segments: impl Fn() -> Vec<(Layout, MemoryKind)>,
        best: Bulk,
        payload: ByKind,
    ) -> Result<(Bulk, Self)> {
        let mut bulk = best;
        let transfer = loop {
            match Self::new(carrier, Direction::Send, tag, segments(), Some(bulk), payload) {
                Err(error) if error.kind() == ErrorKind::OutOfMemory => {
                    bulk = plan::leaner(bulk).ok_or(error)?
                }
                outcome => break outcome?,
            }
        };
        if bulk != best {
            carrier.route().staging.note_slowed_send();
        }
        Ok((bulk, transfer))
    }

    /// Moves everything, in a job. The session has already counted it as sending or receiving.
    pub(crate) async fn run(mut self, carrier: &dyn Carrier) -> Result<()> {
        let (direction, bytes) = (self.direction, self.chunks.len());
        let peer = carrier.route().peer_addr;
        let span = tracing::debug_span!("transfer", ?direction, bytes, %peer);
        #[cfg(feature = "nvtx")]
        let _range = nvtx::range!("ucx-comm {direction:?} {bytes} B");

        // The peer cannot be told that part of a transfer has failed.
        let moved = self.move_all(carrier).instrument(span).await;
        let moved = moved.map_err(|error| carrier.fail(error));
        // After a failure, the teardown ends these, and then the buffer can go back to its owner.
        self.chunks.drain().await;
        let done = moved.as_ref().copied().unwrap_or_default();
        let wanted = carrier.transferred(direction, self.tag, done);
        moved.and(wanted)
    }

    async fn move_all(&mut self, carrier: &dyn Carrier) -> Result<Moved> {
        let verdict = match self.first.take() {
            Some(First::Host(direct)) if direct.run(carrier, self.tag).await? => Verdict::Copied,
            Some(First::Device(mut mapped)) => mapped.run(carrier, self.tag).await?,
            _ => Verdict::Failed,
        };
        let staged = if verdict == Verdict::Failed { self.chunks.run(carrier).await? } else { 0 };
        let (direct, lent) = (verdict == Verdict::Copied, verdict == Verdict::Kept);
        Ok(Moved { payload: self.payload, direct, lent, staged })
    }
}

/// The receiving of device data that its sender lends, which needs no memory of ours.
pub(crate) struct Borrowing {
    tag: u64,
    mapped: Box<Mapped>,
}

impl Borrowing {
    /// `len` is that of all the transfer's segments.
    pub(crate) fn new(carrier: &dyn Carrier, tag: u64, len: usize) -> Result<Self> {
        let mapped = Mapped::new(carrier, Direction::Receive, tag as u32, Layout::new(len, []))?;
        Ok(Self { tag, mapped })
    }

    /// Views on `device` of the `frames`, each an offset and a length. If there can be none, a
    /// [`Transfer`] with no direct copy must follow.
    pub(crate) async fn run(
        self,
        carrier: &dyn Carrier,
        device: Device,
        frames: &[(usize, usize)],
    ) -> Result<Option<Vec<Region>>> {
        let views = self.mapped.borrow(carrier, device, frames.iter().copied()).await;
        let Some(views) = views.map_err(|error| carrier.fail(error)).transpose() else {
            return Ok(None);
        };
        let device = if views.is_ok() { frames.iter().map(|(_, len)| len).sum() } else { 0 };
        let moved = Moved { payload: ByKind { host: 0, device }, ..Moved::default() };
        let wanted = carrier.transferred(Direction::Receive, self.tag, moved);
        views.and_then(|views| wanted.map(|()| Some(views)))
    }
}
