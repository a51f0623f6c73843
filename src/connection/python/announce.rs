//! Receiving the parts of a Python peer's message that say what its frames are.

use std::sync::Arc;

use bytes::Bytes;

use super::framing::Framing;
use super::session::Session;
use crate::connection::delivery::{Body, PendingBulk, Refusal, Slot, Unfinished};
use crate::connection::landing;
use crate::connection::link::{AnyLink, Link, PeerSession};
use crate::memory::{AnyBuffer, Frames, Message, Stage};
use crate::protocol::descriptor::{Segment, Totals};
use crate::protocol::{FrameInfo, Malformed, MemoryKind, python};
use crate::transfer::{Carrier, Direction};
use crate::ucp::Status;
use crate::{Error, Result};

/// Starts on the message whose first part has `len` bytes. The caller has the tag's turn.
pub(super) fn announce(link: &Arc<Link<Session>>, tag: u64, framing: Framing, len: usize) -> Body {
    let reader = Reader { link: link.clone(), tag, framing };
    Body::Announcing(link.engine().spawn(async move {
        let frames = reader.frames(len).await.map_err(|error| reader.abandon(error))?;
        reader.message(frames).await
    }))
}

struct Reader {
    link: Arc<Link<Session>>,
    tag: u64,
    framing: Framing,
}

impl Reader {
    async fn frames(&self, len: usize) -> Result<Vec<FrameInfo>> {
        let limits = &self.link.resources().config().limits;
        let on_host = |len| vec![FrameInfo::new(len, MemoryKind::Host)];
        match self.framing {
            Framing::Plain => Ok(on_host(len)),
            Framing::Object => Ok(on_host(python::read_object_len(&self.part(len).await?)?)),
            Framing::Multi => {
                let mut frames = Vec::new();
                while python::read_multi_header(&self.part(len).await?, &mut frames)? {
                    limits.check(0, frames.len(), 0)?;
                }
                Ok(frames)
            }
            Framing::Dask => {
                let Some(count) = python::read_dask_prelude(&self.part(len).await?)? else {
                    let session = self.link.session();
                    return Err(session.with(|session, io| session.peer_said_goodbye(io.later)));
                };
                limits.check(0, count - 1, 0)?;
                Ok(python::read_dask_table(
                    &self.part(python::dask_table_len(count)).await?,
                    count,
                )?)
            }
        }
    }

    /// Receives the header, if there is one among the frames.
    async fn message(&self, mut infos: Vec<FrameInfo>) -> Result<Box<Unfinished>> {
        let config = self.link.resources().config();
        let (header, frames) = infos.split_at(self.framing.header_frames());
        let header_len = header.first().map_or(0, FrameInfo::len);
        if let Err(refusal) =
            config.limits.check(header_len, frames.len(), Totals::of(frames).payload)
        {
            landing::refuse(self.link.clone(), self.pending(&infos), Refusal::Discarded);
            return Err(refusal);
        }
        infos.drain(..header.len());
        let header = match header_len {
            0 => Bytes::new(),
            len => self.part(len).await.map_err(|error| self.abandon(error))?,
        };
        self.link.session().with(|session, _| session.stats().received.count(&Totals::of(&infos)));
        let header = Message::from_parts(header, Frames::new(), config.header_depth);
        let (slots, pending) = (vec![Slot::Absent; infos.len()], self.pending(&infos));
        Ok(Unfinished::new(header, infos, slots, Some(pending)))
    }

    fn pending(&self, infos: &[FrameInfo]) -> PendingBulk {
        let sent = infos.iter().enumerate().filter(|(_, info)| self.framing.sends(info.len()));
        let segment = |(index, info): (usize, &FrameInfo)| Segment {
            kind: info.kind(),
            len: info.len(),
            frames: [(index, 0)].into(),
        };
        PendingBulk { tag: self.tag, bulk: None, segments: sent.map(segment).collect() }
    }

    async fn part(&self, len: usize) -> Result<Bytes> {
        let region = self.link.route().staging.alloc(Stage::Host, len)?;
        match self.link.post_region(Direction::Receive, self.tag, region.clone()).await {
            Ok(received) if received == len => {
                Ok(AnyBuffer::from(region).to_vec().unwrap_or_default().into())
            }
            Ok(_) | Err(Status::TRUNCATED) => {
                Err(Malformed("a part of a message is not of the size announced").into())
            }
            Err(status) => Err(self.link.lose(status)),
        }
    }

    /// Gives up on a message halfway, and so on all that follows it under the tag: there is no way to
    /// find the start of the next.
    fn abandon(&self, error: Error) -> Error {
        self.link.session().with(|session, io| session.abandon_turn(io, self.tag, error.clone()));
        error
    }
}
