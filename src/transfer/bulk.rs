//! The bulk data of one message, from its first byte to its last.

use tracing::Instrument;

use super::chunks::Chunks;
use super::direct::DirectCopy;
use super::plan;
use super::route::{ByKind, Carrier, Direction, Moved};
use crate::memory::Layout;
use crate::protocol::MemoryKind;
use crate::protocol::descriptor::Bulk;
use crate::{ErrorKind, Result};

/// A transfer that has all the memory that it will need, so that only the connection can fail it.
pub(crate) struct Transfer {
    direction: Direction,
    tag: u64,
    /// What the counters get if it succeeds.
    payload: ByKind,
    /// What is tried first.
    direct: Option<Box<DirectCopy>>,
    chunks: Chunks,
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
        let layouts = segments.iter().map(|(layout, _)| layout);
        let direct = DirectCopy::new(carrier, direction, bulk, layouts)?;
        let chunks = Chunks::new(carrier.route(), direction, tag, segments, bulk)?;
        Ok(Self { direction, tag, payload, direct, chunks })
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
        let payload = self.payload;
        if let Some(direct) = self.direct.take()
            && direct.run(carrier, self.tag).await?
        {
            return Ok(Moved { payload, direct: true, staged: 0 });
        }
        Ok(Moved { payload, direct: false, staged: self.chunks.run(carrier).await? })
    }
}
