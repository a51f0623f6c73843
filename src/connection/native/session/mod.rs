//! The state of a connection to a Rust peer: what its records, and the application's calls, do to its
//! queues, its credit and its close. All of this runs under the worker's lock.

mod opening;
mod receiving;
mod records;
mod sending;

use super::channels::Channels;
use super::close::{Close, Event};
use super::decode::Decoder;
use super::flow::Flows;
use super::outbox::Outbox;
use crate::connection::config::Config;
use crate::connection::delivery::{Delivery, PendingBulk};
use crate::connection::ending::Ending;
use crate::connection::inbox::{Inbox, Source, Tags};
use crate::connection::link::PeerSession;
use crate::connection::stats::EndpointStats;
use crate::progress::{self, Deferred, Io, WaitKey, WaitQueue, WaitReason, Waitable, shutdown};
use crate::protocol::descriptor::Totals;
use crate::protocol::limits::Limits;
use crate::protocol::record::{self, Record, TAGS};
use crate::same_host::{Borrower, Remote};
use crate::transfer::{Direction, Route};
use crate::ucp::{EndpointId, Status, Worker};
use crate::{Error, Result, error};

pub(crate) struct Session {
    outbox: Outbox,
    decoder: Decoder,
    tags: Tags,
    channels: Channels,
    flows: Flows,
    probers: WaitQueue,
    /// How many tags and messages have arrived.
    arrivals: u64,
    /// What a receiver last waited for, until something arrives or it gives up.
    awaited: Option<Source>,
    /// For how many more transfers the connection counts as shared between bulk data and small messages.
    shared_for: u8,
    /// Bulk data for the supervisor to decline. It already counts as being received.
    unwanted: Vec<PendingBulk>,
    remote: Option<Remote>,
    stats: EndpointStats,
    close: Close,
    ending: Ending,
    /// The peer has ended the connection, and starts no more GPU copies.
    peer_aborted: bool,
}

/// What the handshake has learnt that only a session needs.
pub(crate) struct Terms {
    pub(crate) listened: bool,
    pub(crate) their_limits: Limits,
    pub(crate) borrower: Option<Borrower>,
    pub(crate) remote: Option<Remote>,
}

/// What sending one record adds to the session's accounts.
#[derive(Clone, Copy)]
pub(crate) struct Commit {
    pub(super) flow: u32,
    pub(super) charge: usize,
    pub(super) totals: Totals,
}

#[derive(Clone, Copy, Debug)]
pub(crate) enum WaitFor {
    Inbox(Source),
    /// Room to send on a flow.
    Credit(u32),
    /// Anything under any tag.
    Probe,
    /// A channel from the peer.
    Accept,
    /// The end of sending on a channel.
    Stopped(u32),
    /// A step towards the end of the connection.
    Ending,
}

impl WaitReason for WaitFor {
    #[inline]
    fn is_urgent(self) -> bool {
        !matches!(self, Self::Stopped(_) | Self::Ending)
    }

    #[inline]
    fn yields_first(self) -> bool {
        matches!(self, Self::Inbox(_) | Self::Probe | Self::Accept)
    }
}

impl Session {
    pub(crate) fn new(config: &Config, route: &Route, endpoint: EndpointId, terms: Terms) -> Self {
        let Terms { listened, their_limits, borrower, remote } = terms;
        Self {
            outbox: Outbox::new(endpoint, route),
            decoder: Decoder::new(route.our_id, config, borrower),
            tags: Tags::default(),
            channels: Channels::new(listened, config.limits.channels, their_limits.channels),
            flows: Flows::new(config.limits, their_limits),
            probers: WaitQueue::default(),
            arrivals: 0,
            awaited: None,
            shared_for: 0,
            unwanted: Vec::new(),
            remote,
            stats: EndpointStats::default(),
            close: Close::default(),
            ending: Ending::new(route.peer_addr),
            peer_aborted: false,
        }
    }

    /// What the supervisor has to decline next, or `None` once the connection is over. The outer
    /// `None` means that it must wait.
    pub(super) fn next_unwanted(&mut self) -> Option<Option<PendingBulk>> {
        let unwanted = self.unwanted.pop();
        (unwanted.is_some() || self.ending.reason().is_some() || self.close.is_over())
            .then_some(unwanted)
    }

    pub(super) fn has_peer_aborted(&self) -> bool {
        self.peer_aborted
    }

    /// Asks the peer to start no more GPU copies.
    pub(super) fn send_abort(&mut self) {
        self.outbox.queue(Record::Abort);
    }

    fn advance(&mut self, event: Event, later: &mut Deferred) {
        self.close.handle(event);
        while let Some(record) = self.close.poll_transmit() {
            self.outbox.queue(record);
        }
        if !self.close.may_send() {
            self.ending.notify(later);
        }
    }

    #[cold]
    fn closed_error(&self) -> Error {
        if !self.close.peer_left_some() {
            return self.ending.closed_error();
        }
        let peer = self.ending.peer_addr();
        error!(Closed, "{peer} closed the connection without receiving all that was sent")
    }

    fn wake_all(&self, later: &mut Deferred) {
        self.tags.iter().for_each(|(_, inbox)| inbox.wake_all(later));
        self.channels.wake_all(later);
        self.flows.wake_all(later);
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
        self.advance(Event::Close, later);
        self.wake_all(later);
    }

    fn finish(&mut self, later: &mut Deferred) -> Error {
        if self.close.outcome() == Some(true) {
            self.ending.note_delivered();
        }
        self.fail(self.closed_error(), later)
    }

    #[cold]
    fn fail(&mut self, error: Error, later: &mut Deferred) -> Error {
        self.close.handle(Event::Ended);
        self.decoder.close();
        self.remote = None;
        self.wake_all(later);
        self.ending.end(error)
    }

    fn expects(&self, _: Status) -> bool {
        self.close.outcome().is_some()
    }

    fn may_post(&self, _: Direction) -> bool {
        self.ending.reason().is_none()
    }

    fn remote(&self) -> Option<Remote> {
        self.remote.clone()
    }

    fn is_shared(&self) -> bool {
        self.shared_for > 0
    }

    fn start_receiving(&mut self) -> Result<()> {
        if !self.close.is_unsettled() {
            return Err(self.ending.reason().cloned().unwrap_or_else(|| self.closed_error()));
        }
        self.close.handle(Event::ReceiveStarted);
        Ok(())
    }

    fn transferred(&mut self, direction: Direction, _: u64, later: &mut Deferred) {
        self.shared_for = self.shared_for.saturating_sub(1);
        let sent = direction == Direction::Send;
        self.advance(if sent { Event::SendEnded } else { Event::ReceiveEnded }, later);
    }

    fn put_back(&mut self, source: Source, delivery: Delivery, later: &mut Deferred) {
        self.enqueue(source, delivery, Inbox::put_back, later);
    }
}

impl Waitable for Session {
    type Reason = WaitFor;

    #[inline]
    fn queue(&mut self, reason: WaitFor) -> Option<&mut WaitQueue> {
        match reason {
            WaitFor::Inbox(Source::Tag(tag)) => Some(self.tags.open(tag).receivers()),
            WaitFor::Inbox(source) => Some(self.inbox(source)?.receivers()),
            WaitFor::Credit(flow) => self.flows.senders(flow),
            WaitFor::Probe => Some(&mut self.probers),
            WaitFor::Accept => Some(self.channels.acceptors()),
            WaitFor::Stopped(id) => self.channels.watchers(id),
            WaitFor::Ending => Some(self.ending.watchers()),
        }
    }

    #[inline]
    fn position(&mut self, reason: WaitFor, key: &WaitKey) -> usize {
        match reason {
            WaitFor::Inbox(source) => self.inbox(source).map_or(0, |inbox| inbox.position(key)),
            _ => self.queue(reason).map_or(0, |queue| queue.position(key)),
        }
    }

    fn left(&mut self, reason: WaitFor, io: &mut Io<'_>) {
        match reason {
            WaitFor::Inbox(source) => {
                self.awaited = None;
                self.inbox(source).into_iter().for_each(|inbox| inbox.wake_last(io.later));
                if let Source::Tag(tag) = source {
                    self.tags.tidy(tag);
                }
            }
            WaitFor::Credit(flow) => {
                self.flows.senders(flow).into_iter().for_each(|queue| queue.wake(0, io.later))
            }
            WaitFor::Probe | WaitFor::Accept | WaitFor::Stopped(_) | WaitFor::Ending => {}
        }
    }

    #[inline(always)]
    fn flush(&mut self, worker: Option<&mut Worker>) {
        self.outbox.flush(worker);
    }
}

impl progress::Session for Session {
    #[inline]
    fn record(&mut self, sequence: u8, record: &[u8], later: &mut Deferred) -> bool {
        if self.ending.reason().is_some() {
            // Both sides may have aborted, and each waits to hear from the other.
            self.peer_aborted |= Record::decode(record) == Ok(Record::Abort);
            self.ending.notify(later);
        } else if let Err(error) = self.assemble(sequence, record, later) {
            self.fail(error, later);
        }
        self.outbox.has_queued()
    }

    fn after_progress(&mut self, worker: &mut Worker, _: &mut Deferred) {
        self.outbox.flush(Some(worker));
    }

    #[inline]
    fn polled_in_vain(&mut self) {
        if let Some(source) = self.awaited {
            self.decoder.beat(mark(source, self.arrivals));
        }
    }

    fn is_polled(&self) -> bool {
        false
    }

    fn discard_unread(&self, _: &mut Worker) {}

    fn stopped(&mut self, later: &mut Deferred) {
        self.ending.note_torn_down(later);
        self.fail(shutdown(), later);
    }
}

#[inline(always)]
pub(super) fn flow_of(source: Source) -> u32 {
    match source {
        Source::Tag(_) => TAGS,
        Source::Channel(id) => id,
    }
}

/// Names the message that follows `earlier` ones on a connection, if it goes to `source`.
#[inline]
fn mark(source: Source, earlier: u64) -> u32 {
    match source {
        Source::Tag(tag) => record::mark(TAGS, tag, earlier),
        Source::Channel(id) => record::mark(id, 0, earlier),
    }
}
