//! The state of a connection to a Python peer: who has which tag, and how far the close has come. All
//! of this runs under the worker's lock.

use std::net::SocketAddr;

use rustc_hash::{FxHashMap, FxHashSet};

use super::framing::Framing;
use crate::connection::delivery::{Delivery, Refusal};
use crate::connection::ending::Ending;
use crate::connection::inbox::{Source, Tags};
use crate::connection::link::PeerSession;
use crate::connection::stats::EndpointStats;
use crate::progress::{self, Deferred, Io, WaitKey, WaitQueue, WaitReason, Waitable, shutdown};
use crate::protocol::descriptor::Totals;
use crate::protocol::{FrameInfo, MemoryKind};
use crate::same_host::Remote;
use crate::transfer::{ByKind, Direction, Moved};
use crate::ucp::{Status, Worker};
use crate::{Error, Result};

/// Only this many tags are remembered for the sake of discarding what is unread under them.
const TAGS_REMEMBERED: usize = 1024;

/// Its tags are UCX's, not the user's.
pub(crate) struct Session {
    /// What cancelled receives have put back, and who waits.
    tags: Tags,
    /// For each tag: whether a send is under way, and who is next.
    send_turns: FxHashMap<u64, (bool, WaitQueue)>,
    /// The tags under which a message has been begun.
    recv_turns: FxHashSet<u64>,
    seen: FxHashSet<u64>,
    probers: WaitQueue,
    arrivals: u64,
    /// How many transfers are under way.
    sending: usize,
    receiving: usize,
    /// Dask's framing has been used, so the peer expects its closing frame.
    spoke_dask: bool,
    /// The peer has sent that frame.
    peer_closed: bool,
    stats: EndpointStats,
    ending: Ending,
}

#[derive(Clone, Copy, Debug)]
pub(crate) enum WaitFor {
    Message(u64),
    /// The end of the send that has the tag.
    Turn(u64),
    /// Anything under any tag.
    Probe,
    /// A step towards the end of the connection.
    Ending,
}

impl WaitReason for WaitFor {
    fn is_urgent(self) -> bool {
        !matches!(self, Self::Ending)
    }

    fn yields_first(self) -> bool {
        matches!(self, Self::Message(_) | Self::Probe)
    }
}

/// What a receiver finds.
pub(super) enum Next {
    PutBack(Delivery),
    /// The first part of a message waits in UCX, and it is this receiver's turn.
    Waiting {
        order: u64,
        len: usize,
    },
}

impl Session {
    pub(crate) fn new(peer_addr: SocketAddr, plain_tag: u64) -> Self {
        Self {
            tags: Tags::default(),
            send_turns: FxHashMap::default(),
            recv_turns: FxHashSet::default(),
            seen: [plain_tag].into_iter().collect(),
            probers: WaitQueue::default(),
            arrivals: 0,
            sending: 0,
            receiving: 0,
            spoke_dask: false,
            peer_closed: false,
            stats: EndpointStats::default(),
            ending: Ending::new(peer_addr),
        }
    }

    /// Takes the tag's turn for a message with these `totals`. `None` if the sender must wait.
    pub(super) fn start_sending(
        &mut self,
        tag: u64,
        framing: Framing,
        totals: &Totals,
        ahead: usize,
    ) -> Option<Result<()>> {
        match self.ending.reason() {
            Some(failure) => return Some(Err(failure.clone())),
            None if self.is_closing() => return Some(Err(self.ending.closed_error())),
            None => {}
        }
        let (busy, _) = self.send_turns.entry(tag).or_default();
        if ahead > 0 || std::mem::replace(busy, true) {
            return None;
        }
        self.spoke_dask |= framing == Framing::Dask;
        self.sending += 1;
        self.stats.sent.count(totals);
        Some(Ok(()))
    }

    /// What there is for the receiver that has `ahead` others before it. `None` if it must wait.
    pub(super) fn next(
        &mut self,
        io: &mut Io<'_>,
        tag: u64,
        framing: Framing,
        ahead: usize,
    ) -> Option<Result<Next>> {
        if let Some(delivery) = self.tags.get(tag).and_then(|inbox| inbox.take(ahead)) {
            self.tags.tidy(tag);
            return Some(Ok(Next::PutBack(delivery)));
        }
        let Some(len) = self.waiting(io, tag)? else { return self.end().map(Err) };
        // A receiver ahead still needs the turn.
        if ahead > self.tags.get(tag).map_or(0, |inbox| inbox.len()) {
            return None;
        }
        Some(framing.check_start(len).map(|()| {
            self.recv_turns.insert(tag);
            self.spoke_dask |= framing == Framing::Dask;
            self.arrivals += 1;
            Next::Waiting { order: self.arrivals, len }
        }))
    }

    pub(super) fn probe(&mut self, io: &mut Io<'_>, tag: u64) -> Result<Option<FrameInfo>> {
        if let Some(delivery) = self.tags.get(tag).and_then(|inbox| inbox.peek(0)) {
            return Ok(Some(delivery.body.info()));
        }
        match self.waiting(io, tag) {
            None => Ok(None),
            Some(Some(len)) => Ok(Some(FrameInfo::new(len, MemoryKind::Host))),
            Some(None) => self.end().map_or(Ok(None), Err),
        }
    }

    /// The length of what waits under `tag`. The outer `None` means that it is another's turn.
    fn waiting(&mut self, io: &mut Io<'_>, tag: u64) -> Option<Option<usize>> {
        if self.seen.len() < TAGS_REMEMBERED {
            self.seen.insert(tag);
        }
        match &mut io.worker {
            Some(_) if self.recv_turns.contains(&tag) => None,
            worker => Some(worker.as_mut().and_then(|worker| worker.probe(tag))),
        }
    }

    /// Why nothing more will arrive, if so.
    fn end(&self) -> Option<Error> {
        match self.peer_closed {
            true => Some(self.ending.closed_error()),
            false => self.ending.reason().cloned(),
        }
    }

    /// Ends the turn of a message that cannot be read, and the connection with it.
    pub(super) fn abandon_turn(&mut self, io: &mut Io<'_>, tag: u64, error: Error) {
        if let Some(worker) = &mut io.worker {
            worker.discard_unexpected(tag, u64::MAX);
        }
        self.end_recv_turn(tag, io.later);
        if !self.peer_closed {
            self.fail(error, io.later);
        }
    }

    fn end_recv_turn(&mut self, tag: u64, later: &mut Deferred) {
        self.recv_turns.remove(&tag);
        self.tags.get(tag).into_iter().for_each(|inbox| inbox.wake_all(later));
        self.probers.wake_all(later);
    }

    /// Wakes the tag's next sender if it is free, and forgets it if there is none.
    fn pass_send_turn(&mut self, tag: u64, later: &mut Deferred) {
        match self.send_turns.get(&tag) {
            Some((false, queue)) if queue.len() == 0 => drop(self.send_turns.remove(&tag)),
            Some((false, queue)) => queue.wake(0, later),
            _ => {}
        }
    }

    /// Wakes the receivers for which something has arrived.
    fn look_for_messages(&self, worker: &mut Worker, later: &mut Deferred) {
        for (tag, inbox) in self.tags.iter() {
            if inbox.is_awaited() && !self.recv_turns.contains(&tag) && worker.probe(tag).is_some()
            {
                inbox.wake_next(later);
            }
        }
        self.probers.wake_all(later);
    }

    /// Notes Dask's closing frame, and returns the error for the receive that met it.
    pub(super) fn peer_said_goodbye(&mut self, later: &mut Deferred) -> Error {
        self.peer_closed = true;
        self.wake_all(later);
        self.ending.closed_error()
    }

    fn is_closing(&self) -> bool {
        self.ending.is_requested() || self.peer_closed
    }

    /// Whether the connection has failed, or is closing and has nothing under way.
    pub(super) fn is_over(&self) -> bool {
        self.ending.reason().is_some() || self.is_closing() && self.sending + self.receiving == 0
    }

    pub(super) fn owes_dask_goodbye(&self) -> bool {
        self.spoke_dask && !self.peer_closed
    }

    fn wake_all(&self, later: &mut Deferred) {
        self.tags.iter().for_each(|(_, inbox)| inbox.wake_all(later));
        self.send_turns.values().for_each(|(_, queue)| queue.wake_all(later));
        self.probers.wake_all(later);
        self.ending.notify(later);
    }
}

impl PeerSession for Session {
    const ENDING: WaitFor = WaitFor::Ending;

    fn ending(&mut self) -> &mut Ending {
        &mut self.ending
    }

    fn stats(&mut self) -> &mut EndpointStats {
        &mut self.stats
    }

    fn close(&mut self, later: &mut Deferred) {
        self.wake_all(later);
    }

    fn finish(&mut self, later: &mut Deferred) -> Error {
        if self.sending == 0 {
            self.ending.note_delivered();
        }
        self.fail(self.ending.closed_error(), later)
    }

    fn fail(&mut self, error: Error, later: &mut Deferred) -> Error {
        self.wake_all(later);
        self.ending.end(error)
    }

    /// Python has no goodbye: its close and its death look the same.
    fn expects(&self, status: Status) -> bool {
        status == Status::RESET
    }

    /// What the peer sent eagerly can be received after it has gone.
    fn may_post(&self, direction: Direction) -> bool {
        direction == Direction::Receive || self.ending.reason().is_none()
    }

    fn remote(&self) -> Option<Remote> {
        None
    }

    fn is_shared(&self) -> bool {
        false
    }

    fn start_receiving(&mut self, _: u64, _: ByKind) -> Result<()> {
        self.receiving += 1;
        Ok(())
    }

    /// Python sends each frame whole, and cannot be told.
    fn cancel(&mut self, _: u64, _: Refusal) {}

    fn is_cancelled(&self, _: Direction, _: u64) -> bool {
        false
    }

    fn transferred(
        &mut self,
        direction: Direction,
        tag: u64,
        moved: Moved,
        later: &mut Deferred,
    ) -> Result<()> {
        self.stats.count(direction, moved);
        match direction {
            Direction::Send => {
                self.sending -= 1;
                self.send_turns.entry(tag).or_default().0 = false;
                self.pass_send_turn(tag, later);
            }
            Direction::Receive => {
                self.receiving -= 1;
                self.end_recv_turn(tag, later);
            }
        }
        if self.is_closing() {
            self.ending.notify(later);
        }
        Ok(())
    }

    fn put_back(&mut self, source: Source, delivery: Delivery, later: &mut Deferred) {
        let Source::Tag(tag) = source else { unreachable!("a Python peer has no channels") };
        self.tags.open(tag).put_back(delivery, later);
        self.probers.wake_all(later);
    }
}

impl Waitable for Session {
    type Reason = WaitFor;

    fn queue(&mut self, reason: WaitFor) -> Option<&mut WaitQueue> {
        Some(match reason {
            WaitFor::Message(tag) => self.tags.open(tag).receivers(),
            WaitFor::Turn(tag) => &mut self.send_turns.entry(tag).or_default().1,
            WaitFor::Probe => &mut self.probers,
            WaitFor::Ending => self.ending.watchers(),
        })
    }

    fn position(&mut self, reason: WaitFor, key: &WaitKey) -> usize {
        match reason {
            WaitFor::Message(tag) => self.tags.get(tag).map_or(0, |inbox| inbox.position(key)),
            _ => self.queue(reason).map_or(0, |queue| queue.position(key)),
        }
    }

    fn left(&mut self, reason: WaitFor, _: &WaitKey, io: &mut Io<'_>) {
        match reason {
            WaitFor::Message(tag) => {
                self.tags.get(tag).into_iter().for_each(|inbox| inbox.wake_last(io.later));
                self.tags.tidy(tag);
                if let Some(worker) = &mut io.worker {
                    self.look_for_messages(worker, io.later);
                }
            }
            WaitFor::Turn(tag) => self.pass_send_turn(tag, io.later),
            WaitFor::Probe | WaitFor::Ending => {}
        }
    }

    fn flush(&mut self, _: Option<&mut Worker>) {}
}

impl progress::Session for Session {
    /// A Python peer sends none.
    fn record(&mut self, _: u8, _: &[u8], _: &mut Deferred) -> bool {
        false
    }

    fn after_progress(&mut self, worker: &mut Worker, later: &mut Deferred) {
        self.look_for_messages(worker, later);
    }

    fn is_polled(&self) -> bool {
        true
    }

    fn discard_unread(&self, worker: &mut Worker) {
        self.seen.iter().for_each(|&tag| worker.discard_unexpected(tag, u64::MAX));
    }

    fn stopped(&mut self, later: &mut Deferred) {
        self.ending.note_torn_down(later);
        self.fail(shutdown(), later);
    }
}
