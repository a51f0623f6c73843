//! Bulk data between processes on one host, copied once, by the kernel, and half by each side.
//!
//! A side that has a share to copy waits for a map of where that lies in the other's memory, and
//! answers with a verdict. If either could not copy, the whole transfer goes through UCX after all.
//! A cancelled transfer takes the same way out, and UCX then moves nothing.

use std::ops::Range;

use super::plan;
use super::route::{Carrier, Direction};
use crate::Result;
use crate::memory::{AnyBuffer, Layout, Region, Stage};
use crate::progress::pace;
use crate::protocol::descriptor::bulk_tag;
use crate::protocol::direct::{self, Direct, MAP_ENTRY_LEN, REPLY};
use crate::protocol::{Malformed, MapEntry, MemoryKind};
use crate::same_host::GateGuard;
use crate::ucp::{Request, Status};

/// One side's part in a direct copy.
pub(super) struct DirectCopy {
    direction: Direction,
    layout: Layout,
    /// The UCX tags under which this side sends and receives.
    outgoing: u64,
    incoming: u64,
    ours: Range<usize>,
    theirs: Range<usize>,
    /// Room for the peer's map, if this side has a share.
    room: Option<Region>,
}

impl DirectCopy {
    pub(super) fn new(
        carrier: &dyn Carrier,
        direction: Direction,
        transfer: u32,
        direct: Direct,
        layout: Layout,
    ) -> Result<Box<Self>> {
        let route = carrier.route();
        let (receivers, senders) = direct.shares(layout.len());
        let ((outgoing, ours), (incoming, theirs)) = match direction {
            Direction::Send => ((transfer, senders), (transfer | REPLY, receivers)),
            Direction::Receive => ((transfer | REPLY, receivers), (transfer, senders)),
        };
        let (outgoing, incoming) =
            (bulk_tag(route.their_id, outgoing), bulk_tag(route.our_id, incoming));
        let most = direct::most_map_entries(layout.len(), route.link.version);
        let room = (!ours.is_empty())
            .then(|| route.staging.alloc(Stage::Host, most * MAP_ENTRY_LEN))
            .transpose()?;
        Ok(Box::new(Self { direction, layout, outgoing, incoming, ours, theirs, room }))
    }

    /// Says whether all of the transfer under `tag` has been copied. The two sides come to the same answer.
    pub(super) async fn run(&self, carrier: &dyn Carrier, tag: u64) -> Result<bool> {
        let (route, lost) = (carrier.route(), |status| carrier.lose(status));
        let Some(ledger) = route.ledger.as_ref().filter(|_| route.link.direct) else {
            return Err(Malformed("it asked for a direct copy that was not agreed").into());
        };
        self.layout.ready().await?;
        let guard = GateGuard::new(ledger, &self.layout, self.direction == Direction::Receive);
        // A receiver that cannot draw a map sends an empty one, and its verdict makes up for that.
        let most = direct::most_map_entries(self.layout.len(), route.link.version);
        let map =
            self.layout.map(self.theirs.clone(), MemoryKind::Host).filter(|map| map.len() <= most);
        let mapping = (!self.theirs.is_empty())
            .then(|| self.send(carrier, direct::encode_map(map.as_deref().unwrap_or_default())));

        // Both are posted now, so that they are received even if the peer then goes at once.
        let their_map = self.room.as_ref().map(|room| (self.recv(carrier, room.clone()), room));
        // A good verdict is an empty message, so any other is truncated.
        let their_verdict = mapping.as_ref().map(|_| self.recv(carrier, Region::empty()));

        let mut copied = map.is_some();
        if let Some((arrival, room)) = their_map {
            let len = match arrival.await {
                Err(Status::TRUNCATED) => return Err(Malformed("a map is too long").into()),
                arrived => arrived.map_err(lost)?,
            };
            let bytes = AnyBuffer::from(room.slice(0..len)).to_vec().unwrap_or_default();
            let theirs = direct::decode_map(&bytes, self.ours.clone())?;
            if self.direction == Direction::Receive
                && !direct::covers(&theirs, self.ours.clone(), MemoryKind::Host)
            {
                return Err(Malformed("a map leaves out some of the data").into());
            }
            copied = copied && self.copy(carrier, tag, &theirs).await;
            let verdict = if copied { Vec::new() } else { vec![0] };
            self.send(carrier, verdict).await.map_err(lost)?;
        }
        if let Some((mapping, their_verdict)) = mapping.zip(their_verdict) {
            mapping.await.map_err(lost)?;
            match their_verdict.await {
                Err(Status::TRUNCATED) => copied = false,
                arrived => drop(arrived.map_err(lost)?),
            }
        }
        guard.finished();
        Ok(copied)
    }

    /// Copies this side's share, and says whether it could.
    async fn copy(&self, carrier: &dyn Carrier, tag: u64, theirs: &[MapEntry]) -> bool {
        // Nothing is to be done for the bytes that the receiver has declined.
        let Some((first, last)) = theirs.first().zip(theirs.last()) else { return true };
        let end = last.offset + last.len;
        let mut start = first.offset;
        while start < end {
            let step = start..end.min(start + plan::direct_step(carrier.is_shared()));
            if self.layout.is_hole(step.start..end) {
                break;
            }
            if start > first.offset {
                pace::next_turn().await;
                if carrier.is_cancelled(self.direction, tag) {
                    return false;
                }
            }
            let Some(remote) = carrier.remote() else {
                return false;
            };
            start = step.end;
            let outcome = match self.direction {
                Direction::Send => remote.write(&self.layout, theirs, step),
                Direction::Receive => remote.read(&self.layout, theirs, step),
            };
            if let Err(cause) = outcome {
                tracing::debug!("a direct copy gives way to UCX: {cause}");
                return false;
            }
        }
        true
    }

    fn send(&self, carrier: &dyn Carrier, bytes: Vec<u8>) -> Request {
        let region = if bytes.is_empty() { Region::empty() } else { bytes.into() };
        carrier.post_region(Direction::Send, self.outgoing, region)
    }

    fn recv(&self, carrier: &dyn Carrier, into: Region) -> Request {
        carrier.post_region(Direction::Receive, self.incoming, into)
    }
}
