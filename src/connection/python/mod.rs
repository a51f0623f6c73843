//! The Python dialect: plain UCX tags, with ucxx's and Dask's framings on top.
//!
//! A message is several UCX messages under one tag, so each tag has one sender and one receiver at a
//! time. Nothing announces them, so receivers probe.

use std::sync::Arc;

use bytes::Bytes;
use rustc_hash::{FxHashMap, FxHashSet};

use super::delivery::{Body, PendingBulk, Slot, Unfinished};
use super::session::{Io, Session};
use super::transfer::{Direction, Run, Transfer};
use super::wait::{WaitFor, WaitQueue};
use super::{Connection, Peer};
use crate::memory::{AnyBuffer, Layout, Stage};
use crate::message::Frames;
use crate::protocol::descriptor::{Segment, Totals};
use crate::protocol::{Malformed, python};
use crate::ucp::{Deferred, Status, Worker};
use crate::{Error, FrameInfo, IntoFrame, MemoryKind, Message, Result, error};

/// Only this many tags are remembered for the sake of discarding what is unread under them.
const TAGS_REMEMBERED: usize = 1024;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Framing {
    Plain,
    Object,
    Multi,
    Dask,
}

/// Who has which tag.
pub(super) struct Turns {
    /// Whether a send is under way, and who is next.
    sending: FxHashMap<u64, (bool, WaitQueue)>,
    receiving: FxHashSet<u64>,
    seen: FxHashSet<u64>,
    /// Dask's framing has been used, so the peer expects its closing frame.
    pub(super) spoke_dask: bool,
}

impl Connection {
    pub(crate) async fn send_python(
        self: &Arc<Self>,
        tag: Option<u64>,
        framing: Framing,
        frames: Vec<AnyBuffer>,
    ) -> Result<()> {
        let Peer::Python { theirs, .. } = self.peer else {
            unreachable!("callers check the dialect")
        };
        let infos: Vec<_> = frames.iter().map(AnyBuffer::info).collect();
        if infos.iter().any(|info| info.kind() == MemoryKind::Device) {
            self.check_device_route()?;
        }
        let preludes = match framing {
            Framing::Plain => Vec::new(),
            Framing::Object => vec![(infos[0].len() as u64).to_le_bytes().into()],
            Framing::Multi => python::multi_headers(&infos),
            Framing::Dask => {
                vec![python::dask_prelude(Some(infos.len())), python::dask_table(&infos)]
            }
        };
        let frames = frames.into_iter().filter(|frame| framing != Framing::Dask || frame.len() > 0);
        let parts = preludes.into_iter().map(|prelude| prelude.into_frame().into()).chain(frames);
        let runs = parts
            .map(|part: AnyBuffer| Run::new(Layout::whole(part), MemoryKind::Host, None))
            .collect();
        let tag = python::wire_tag(theirs, tag);
        let transfer = Transfer::new(self, Direction::Send, tag, runs, None)?;

        self.wait(WaitFor::Turn(tag), |session, _, ahead| {
            if let Err(error) = session.check_open() {
                return Some(Err(error));
            }
            let turns = session.python.as_mut()?;
            let (busy, _) = turns.sending.entry(tag).or_default();
            if ahead > 0 || std::mem::replace(busy, true) {
                return None;
            }
            turns.spoke_dask |= framing == Framing::Dask;
            session.sending += 1;
            session.stats.sent.count(&Totals::of(&infos[usize::from(framing == Framing::Dask)..]));
            Some(Ok(()))
        })
        .await?;
        self.send_bulk(Box::new(transfer)).await
    }

    /// Tells a Dask peer that the connection is closing.
    pub(super) async fn send_dask_goodbye(&self) {
        let Peer::Python { theirs, .. } = self.peer else { return };
        let _ = self.post_bulk(Direction::Send, theirs, python::dask_prelude(None).into()).await;
    }

    /// Starts on the message whose first part has `len` bytes. The caller has the tag's turn.
    pub(super) fn announce(self: &Arc<Self>, tag: u64, framing: Framing, len: usize) -> Body {
        let connection = self.clone();
        Body::Announcing(self.engine.spawn(async move {
            let frames = connection.recv_description(tag, framing, len).await;
            // There is no way to find the start of the next message.
            let frames = frames.map_err(|error| connection.abandon_turn(tag, error))?;
            connection.consign(tag, framing, frames).await
        }))
    }

    async fn recv_description(
        &self,
        tag: u64,
        framing: Framing,
        len: usize,
    ) -> Result<Vec<FrameInfo>> {
        let limits = &self.resources.config.limits;
        let on_host = |len| vec![FrameInfo::new(len, MemoryKind::Host)];
        match framing {
            Framing::Plain => Ok(on_host(len)),
            Framing::Object => {
                Ok(on_host(python::read_object_len(&self.recv_part(tag, len).await?)?))
            }
            Framing::Multi => {
                let mut frames = Vec::new();
                while python::read_multi_header(&self.recv_part(tag, len).await?, &mut frames)? {
                    limits.check(0, frames.len(), 0)?;
                }
                Ok(frames)
            }
            Framing::Dask => {
                let Some(count) = python::read_dask_prelude(&self.recv_part(tag, len).await?)?
                else {
                    return Err(self.with(|session, io| {
                        session.got_goodbye = true;
                        session.say_goodbye(io.later);
                        session.closed_error()
                    }));
                };
                limits.check(0, count - 1, 0)?;
                Ok(python::read_dask_table(
                    &self.recv_part(tag, python::dask_table_len(count)).await?,
                    count,
                )?)
            }
        }
    }

    async fn consign(
        self: &Arc<Self>,
        tag: u64,
        framing: Framing,
        mut infos: Vec<FrameInfo>,
    ) -> Result<Box<Unfinished>> {
        let offer = |infos: &[FrameInfo]| {
            let sent = infos
                .iter()
                .enumerate()
                .filter(|(_, info)| framing != Framing::Dask || !info.is_empty());
            let segment = |(index, info): (usize, &FrameInfo)| Segment {
                kind: info.kind(),
                len: info.len(),
                frames: [(index, 0)].into(),
            };
            PendingBulk { tag, bulk: None, segments: sent.map(segment).collect() }
        };
        let config = &self.resources.config;
        let (header, frames) = infos.split_at(usize::from(framing == Framing::Dask));
        let header_len = header.first().map_or(0, FrameInfo::len);

        if let Err(refusal) =
            config.limits.check(header_len, frames.len(), Totals::of(frames).payload)
        {
            self.decline(offer(&infos));
            return Err(refusal);
        }
        infos.drain(..header.len());
        let header = match header_len {
            0 => Bytes::new(),
            len => self.recv_part(tag, len).await.map_err(|error| self.abandon_turn(tag, error))?,
        };
        self.with(|session, _| session.stats.received.count(&Totals::of(&infos)));
        Ok(Box::new(Unfinished {
            header: Message::from_parts(header, Frames::new(), config.header_depth),
            slots: vec![Slot::Absent; infos.len()],
            separate: false,
            offer: Some(offer(&infos)),
            moving: None,
            fills_buffers: false,
            infos,
        }))
    }

    async fn recv_part(&self, tag: u64, len: usize) -> Result<Bytes> {
        let region = self.resources.staging.alloc(Stage::Host, len)?;
        match self.post_bulk(Direction::Receive, tag, region.clone()).await {
            Ok(received) if received == len => {
                Ok(AnyBuffer::from(region).to_vec().unwrap_or_default().into())
            }
            Ok(_) | Err(Status::TRUNCATED) => {
                Err(Malformed("a part of a message is not of the size announced").into())
            }
            Err(status) => Err(self.lose(status)),
        }
    }

    /// Gives up on a message halfway, and so on all that follows it under the tag.
    fn abandon_turn(&self, tag: u64, error: Error) -> Error {
        self.with(|session, io| {
            if let Some(worker) = &mut io.worker {
                worker.discard_unexpected(tag, u64::MAX);
            }
            session.offered -= 1;
            session.end_python_turn(Direction::Receive, tag, io);
            if !session.got_goodbye {
                session.fail(error.clone(), io.later);
            }
        });
        error
    }
}

impl Session {
    /// The length of what waits under `tag`. The outer `None` means that it is another's turn.
    pub(super) fn python_waiting(&mut self, io: &mut Io<'_>, tag: u64) -> Option<Option<usize>> {
        let turns = self.python.as_mut()?;
        if turns.seen.len() < TAGS_REMEMBERED {
            turns.seen.insert(tag);
        }
        match &mut io.worker {
            Some(_) if turns.receiving.contains(&tag) => None,
            worker => Some(worker.as_mut().and_then(|worker| worker.probe(tag))),
        }
    }

    /// Takes the tag's turn if no receiver ahead still needs it, and returns the arrival's order.
    pub(super) fn start_python_turn(
        &mut self,
        tag: u64,
        framing: Framing,
        len: usize,
        ahead: usize,
    ) -> Option<Result<u64>> {
        if ahead > self.tags.get(tag).map_or(0, |inbox| inbox.deliveries.len()) {
            return None;
        }
        let (expected, call) = match framing {
            Framing::Plain => (len, "send"),
            Framing::Object => (size_of::<u64>(), "send_obj"),
            Framing::Multi => (python::MULTI_HEADER_LEN, "send_multi"),
            Framing::Dask => (python::DASK_PRELUDE_LEN, "Dask's write"),
        };
        if len != expected {
            return Some(Err(error!(
                Protocol,
                "the Python peer's next {len} bytes are not from `{call}`; they are still queued, so \
                 use the receive that matches its send"
            )));
        }
        let turns = self.python.as_mut()?;
        turns.receiving.insert(tag);
        turns.spoke_dask |= framing == Framing::Dask;
        self.offered += 1;
        self.arrivals += 1;
        Some(Ok(self.arrivals))
    }

    pub(super) fn end_python_turn(&mut self, direction: Direction, tag: u64, io: &mut Io<'_>) {
        let Some(turns) = &mut self.python else { return };
        match direction {
            Direction::Send => {
                turns.sending.entry(tag).or_default().0 = false;
                turns.pass(tag, io.later);
            }
            Direction::Receive => {
                turns.receiving.remove(&tag);
                self.tags.get(tag).into_iter().for_each(|inbox| inbox.receivers.wake_all(io.later));
                self.probers.wake_all(io.later);
            }
        }
    }

    /// Wakes the receivers for which something has arrived.
    pub(super) fn look_for_python(&self, worker: &mut Worker, later: &mut Deferred) {
        let Some(turns) = &self.python else { return };
        for (tag, inbox) in self.tags.iter() {
            let next = inbox.deliveries.len();
            if inbox.receivers.len() > next
                && !turns.receiving.contains(&tag)
                && worker.probe(tag).is_some()
            {
                inbox.receivers.wake(next, later);
            }
        }
        self.probers.wake_all(later);
    }
}

impl Turns {
    pub(super) fn new(plain_tag: u64) -> Self {
        let seen = [plain_tag].into_iter().collect();
        Self {
            sending: FxHashMap::default(),
            receiving: FxHashSet::default(),
            seen,
            spoke_dask: false,
        }
    }

    pub(super) fn senders(&mut self, tag: u64) -> &mut WaitQueue {
        &mut self.sending.entry(tag).or_default().1
    }

    /// Wakes the tag's next sender if it is free, and forgets it if there is none.
    pub(super) fn pass(&mut self, tag: u64, later: &mut Deferred) {
        match self.sending.get(&tag) {
            Some((false, line)) if line.len() == 0 => drop(self.sending.remove(&tag)),
            Some((false, line)) => line.wake(0, later),
            _ => {}
        }
    }

    pub(super) fn wake_all(&self, later: &mut Deferred) {
        self.sending.values().for_each(|(_, line)| line.wake_all(later));
    }

    pub(super) fn discard_unread(&self, worker: &mut Worker) {
        self.seen.iter().for_each(|&tag| worker.discard_unexpected(tag, u64::MAX));
    }
}
