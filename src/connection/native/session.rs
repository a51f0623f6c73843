//! A connection's changing state: its queues, its credit, and how far its close has come.

use std::net::SocketAddr;

use rustc_hash::FxHashSet;

use super::arrival::Decoder;
use super::channels::Channels;
use super::delivery::{Body, Delivery, PendingBulk};
use super::inbox::{Inbox, Tags};
use super::outbox::Outbox;
use super::python::Turns;
use super::stats::EndpointStats;
use super::transfer::Direction;
use super::wait::{Source, WaitFor, WaitKey, WaitQueue};
use super::{Connection, Peer};
use crate::memory::{Borrower, Remote};
use crate::protocol::credit::{Credits, Window};
use crate::protocol::record::{Record, TAGS};
use crate::ucp::{Deferred, Worker};
use crate::{Error, Result, error};

/// What a session can use while its worker is locked.
pub(super) struct Io<'a> {
    /// `None` once the worker has been destroyed.
    pub(super) worker: Option<&'a mut Worker>,
    pub(super) later: &'a mut Deferred,
    pub(super) sleepers: &'a mut usize,
}

/// The flow control of one channel, or of all tags.
#[derive(Default)]
pub(super) struct Flow {
    pub(super) window: Window,
    pub(super) senders: WaitQueue,
}

pub(super) struct Session {
    pub(super) peer_addr: SocketAddr,
    pub(super) outbox: Outbox,
    pub(super) decoder: Decoder,
    /// The peer's memory, for as long as direct copies may reach it.
    pub(super) remote: Option<Remote>,
    pub(super) python: Option<Turns>,
    pub(super) stats: EndpointStats,

    pub(super) tags: Tags,
    pub(super) tag_flow: Flow,
    pub(super) channels: Channels,
    pub(super) credits: Credits,
    /// Lanes whose senders wait for the connection's credit.
    pub(super) crowded_out: FxHashSet<u32>,
    pub(super) probers: WaitQueue,
    pub(super) watchers: WaitQueue,
    pub(super) tickets: u64,
    pub(super) arrivals: u64,

    /// Bulk transfers: ours under way, the peer's under way, and the peer's not yet started.
    pub(super) sending: usize,
    pub(super) receiving: usize,
    pub(super) offered: usize,
    /// Offers for the supervisor to decline. They already count as being received.
    pub(super) unwanted: Vec<PendingBulk>,

    /// This side's application has asked for the close.
    pub(super) closing: bool,
    pub(super) sent_goodbye: bool,
    pub(super) got_goodbye: bool,
    pub(super) sent_settled: bool,
    /// Whether the peer took all of our bulk data, once it has said.
    pub(super) got_settled: Option<bool>,
    /// The peer has ended the connection, and starts no more GPU copies.
    pub(super) got_abort: bool,
    /// Why the connection ended, even if gracefully.
    pub(super) failure: Option<Error>,
    /// It ended with all that we sent at the peer.
    pub(super) delivered: bool,
    pub(super) torn_down: bool,
}

impl Session {
    pub(super) fn new(
        connection: &Connection,
        listened: bool,
        borrower: Option<Borrower>,
        remote: Option<Remote>,
    ) -> Self {
        let config = &connection.resources.config;
        let (peer_id, batches, theirs, python) = match connection.peer {
            Peer::Rust { id, version, limits } => (id, version >= 2, limits, None),
            Peer::Python { ours, .. } => (0, false, config.limits, Some(Turns::new(ours))),
        };
        Self {
            peer_addr: connection.peer_addr,
            outbox: Outbox::new(connection.endpoint, peer_id, connection.route.fragment, batches),
            decoder: Decoder::new(connection.id, config, borrower),
            remote,
            python,
            stats: EndpointStats::default(),
            tags: Tags::default(),
            tag_flow: Flow::default(),
            channels: Channels::new(listened, config.limits.channels, theirs.channels),
            credits: Credits::new(config.limits, theirs),
            crowded_out: FxHashSet::default(),
            probers: WaitQueue::default(),
            watchers: WaitQueue::default(),
            tickets: 0,
            arrivals: 0,
            sending: 0,
            receiving: 0,
            offered: 0,
            unwanted: Vec::new(),
            closing: false,
            sent_goodbye: false,
            got_goodbye: false,
            sent_settled: false,
            got_settled: None,
            got_abort: false,
            failure: None,
            delivered: false,
            torn_down: false,
        }
    }

    /// Spends the credit for a record, if it is this sender's turn and there is enough.
    #[inline]
    pub(super) fn admit(&mut self, flow: u32, charge: usize, ahead: usize) -> Result<bool> {
        self.check_open()?;
        let window = match flow {
            TAGS => &mut self.tag_flow.window,
            channel => &mut self.channels.open_for_sending(channel)?.flow.window,
        };
        if ahead > 0 {
            return Ok(false);
        }
        let Err(refusal) = self.credits.spend(window, charge) else { return Ok(true) };
        if refusal.tell_peer {
            self.outbox.queue(Record::Blocked { flow });
        }
        if refusal.crowded {
            self.crowded_out.insert(flow);
        }
        Ok(false)
    }

    #[inline]
    pub(super) fn check_open(&self) -> Result<()> {
        match &self.failure {
            Some(failure) => Err(failure.clone()),
            None if self.sent_goodbye => Err(self.closed_error()),
            None => Ok(()),
        }
    }

    /// Why nothing more will arrive, if so.
    #[inline]
    pub(super) fn end(&self) -> Option<Error> {
        if self.got_goodbye { Some(self.closed_error()) } else { self.failure.clone() }
    }

    /// Queues what has arrived, or drops it if nobody will read it.
    #[inline(always)]
    pub(super) fn deliver(
        &mut self,
        source: Source,
        charge: usize,
        body: Body,
        later: &mut Deferred,
    ) {
        self.arrivals += 1;
        let delivery = Delivery { order: self.arrivals, charge, body };
        match source {
            Source::Tag(tag) => {
                self.tags.open(tag).push(delivery, later);
                self.probers.wake_all(later);
            }
            Source::Channel(id) => match self.channels.open_for_reading(id) {
                Some(inbox) => inbox.push(delivery, later),
                None => self.drop_unread(id, delivery, later),
            },
        }
    }

    /// Copies `payload` into place, which is quicker than moving a delivery that holds it.
    #[inline(always)]
    pub(super) fn deliver_tiny(
        &mut self,
        tag: u64,
        charge: usize,
        payload: &[u8],
        later: &mut Deferred,
    ) {
        self.arrivals += 1;
        let inbox = self.tags.open(tag);
        let delivery = inbox.deliveries.push_back_mut(Delivery::BLANK);
        (delivery.order, delivery.charge) = (self.arrivals, charge);
        if let Body::Tiny { len, bytes } = &mut delivery.body {
            *len = payload.len();
            bytes[..*len].copy_from_slice(payload);
        }
        inbox.wake_last(later);
        self.probers.wake_all(later);
    }

    /// The delivery for the receiver that has `ahead` others before it.
    #[inline]
    pub(super) fn peek(&mut self, source: Source, ahead: usize) -> Option<&Delivery> {
        self.inbox(source)?.deliveries.get(ahead)
    }

    /// Removes what [`peek`](Self::peek) shows, and returns its credit.
    #[inline]
    pub(super) fn take(&mut self, source: Source, ahead: usize) -> Option<Delivery> {
        let deliveries = &mut self.inbox(source)?.deliveries;
        let mut delivery =
            if ahead == 0 { deliveries.pop_front() } else { deliveries.remove(ahead) }?;
        self.taken(source, std::mem::take(&mut delivery.charge));
        Some(delivery)
    }

    #[inline(always)]
    pub(super) fn taken(&mut self, source: Source, charge: usize) {
        let flow = match source {
            Source::Tag(tag) => {
                self.tags.tidy(tag);
                TAGS
            }
            Source::Channel(id) => id,
        };
        self.credit(flow, charge);
    }

    pub(super) fn put_back(&mut self, source: Source, delivery: Delivery, later: &mut Deferred) {
        match source {
            Source::Tag(tag) => {
                self.tags.open(tag).put_back(delivery, later);
                self.probers.wake_all(later);
            }
            Source::Channel(id) => match self.channels.open_for_reading(id) {
                Some(inbox) => inbox.put_back(delivery, later),
                None => self.drop_unread(id, delivery, later),
            },
        }
    }

    pub(super) fn drop_unread(&mut self, flow: u32, mut delivery: Delivery, later: &mut Deferred) {
        self.credit(flow, delivery.charge);
        if let Some(offer) = delivery.body.take_offer()
            && self.start_receiving().is_ok()
        {
            self.unwanted.push(offer);
            self.watchers.wake_all(later);
        }
        later.discard(delivery);
    }

    #[inline]
    pub(super) fn credit(&mut self, flow: u32, charge: usize) {
        let Some(account) =
            flow_of(&mut self.tag_flow, &mut self.channels, flow).filter(|_| charge > 0)
        else {
            return;
        };
        if let Some((window, connection)) = self.credits.read(&mut account.window, charge)
            && !self.got_goodbye
        {
            self.outbox.queue(Record::Credit { flow, window, connection });
        }
    }

    #[inline]
    fn inbox(&mut self, source: Source) -> Option<&mut Inbox> {
        match source {
            Source::Tag(tag) => self.tags.get(tag),
            Source::Channel(id) => Some(&mut self.channels.get(id)?.inbox),
        }
    }

    #[inline]
    pub(super) fn position(&mut self, place: WaitFor, key: &WaitKey) -> usize {
        let line = match place {
            WaitFor::Inbox(source) => self.inbox(source).map(|inbox| &mut inbox.receivers),
            _ => self.line(place),
        };
        line.map_or(0, |line| line.position(key))
    }

    #[inline]
    pub(super) fn line(&mut self, place: WaitFor) -> Option<&mut WaitQueue> {
        Some(match place {
            WaitFor::Inbox(Source::Tag(tag)) => &mut self.tags.open(tag).receivers,
            WaitFor::Inbox(source) => &mut self.inbox(source)?.receivers,
            WaitFor::Credit(flow) => {
                &mut flow_of(&mut self.tag_flow, &mut self.channels, flow)?.senders
            }
            WaitFor::Turn(tag) => self.python.as_mut()?.senders(tag),
            WaitFor::Probe => &mut self.probers,
            WaitFor::Accept => &mut self.channels.acceptors,
            WaitFor::Stopped(id) => &mut self.channels.get(id)?.watchers,
            WaitFor::State => &mut self.watchers,
        })
    }

    /// Passes on the turn of a task that has left a line.
    pub(super) fn left(&mut self, place: WaitFor, io: &mut Io<'_>) {
        match place {
            WaitFor::Inbox(source) => {
                if let Some(inbox) = self.inbox(source) {
                    inbox.wake_last(io.later);
                }
                if let Source::Tag(tag) = source {
                    self.tags.tidy(tag);
                    if let Some(worker) = &mut io.worker {
                        self.look_for_python(worker, io.later);
                    }
                }
            }
            WaitFor::Credit(_) => {
                self.line(place).into_iter().for_each(|line| line.wake(0, io.later))
            }
            WaitFor::Turn(tag) => {
                self.python.iter_mut().for_each(|turns| turns.pass(tag, io.later))
            }
            WaitFor::Probe | WaitFor::Accept | WaitFor::Stopped(_) | WaitFor::State => {}
        }
    }

    /// Counts an offer as being received, if it still can be.
    pub(super) fn start_receiving(&mut self) -> Result<()> {
        match &self.failure {
            Some(failure) if self.python.is_none() => return Err(failure.clone()),
            _ if self.sent_settled => return Err(self.closed_error()),
            _ => {}
        }
        self.offered -= 1;
        self.receiving += 1;
        Ok(())
    }

    pub(super) fn transferred(&mut self, direction: Direction, tag: u64, io: &mut Io<'_>) {
        match direction {
            Direction::Send => self.sending -= 1,
            Direction::Receive => self.receiving -= 1,
        }
        self.end_python_turn(direction, tag, io);
        self.settle(io.later);
    }

    pub(super) fn close(&mut self, io: &mut Io<'_>) {
        if !std::mem::replace(&mut self.closing, true) {
            self.say_goodbye(io.later);
        }
    }

    pub(super) fn say_goodbye(&mut self, later: &mut Deferred) {
        if !std::mem::replace(&mut self.sent_goodbye, true)
            && self.python.is_none()
            && self.failure.is_none()
        {
            self.outbox.queue(Record::Goodbye);
        }
        self.settle(later);
        self.wake_all(later);
    }

    /// Tells the peer once none of its bulk data can move any more.
    pub(super) fn settle(&mut self, later: &mut Deferred) {
        if !self.sent_goodbye {
            return;
        }
        let idle = self.receiving == 0 && (self.offered == 0 || self.closing);
        if self.got_goodbye
            && idle
            && !self.sent_settled
            && self.python.is_none()
            && self.failure.is_none()
        {
            self.sent_settled = true;
            self.outbox.queue(Record::Settled { complete: self.offered == 0 });
        }
        self.watchers.wake_all(later);
    }

    /// Whether the two sides have agreed that the connection is over.
    pub(super) fn is_settled(&self) -> bool {
        self.sent_settled && self.got_settled.is_some()
    }

    pub(super) fn all_arrived(&self) -> bool {
        if self.python.is_some() { self.sending == 0 } else { self.got_settled == Some(true) }
    }

    /// Ends the connection in the ordinary way.
    pub(super) fn finish(&mut self, later: &mut Deferred) -> Error {
        self.delivered |= self.failure.is_none() && self.all_arrived();
        self.fail(self.closed_error(), later)
    }

    #[cold]
    pub(super) fn closed_error(&self) -> Error {
        match self.got_settled {
            Some(false) => error!(
                Closed,
                "{} closed the connection without receiving all that was sent", self.peer_addr
            ),
            _ => error!(Closed, "the connection to {} has been closed", self.peer_addr),
        }
    }

    /// Returns the first reason for which the connection ended.
    #[cold]
    pub(super) fn fail(&mut self, error: Error, later: &mut Deferred) -> Error {
        let error = self.failure.get_or_insert(error).clone();
        self.decoder.close();
        self.remote = None;
        self.wake_all(later);
        error
    }

    pub(super) fn wake_all(&self, later: &mut Deferred) {
        self.tags.iter().for_each(|(_, inbox)| inbox.receivers.wake_all(later));
        self.channels.wake_all(later);
        self.python.iter().for_each(|turns| turns.wake_all(later));
        for line in [&self.tag_flow.senders, &self.probers, &self.watchers] {
            line.wake_all(later);
        }
    }
}

#[inline]
pub(super) fn flow_of<'a>(
    tags: &'a mut Flow,
    channels: &'a mut Channels,
    flow: u32,
) -> Option<&'a mut Flow> {
    if flow == TAGS { Some(tags) } else { Some(&mut channels.get(flow)?.flow) }
}
