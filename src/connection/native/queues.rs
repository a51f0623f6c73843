//! The queues of a connection to a Rust peer: what has arrived, who waits to receive or to send, and
//! the credit that goes with them. All of this runs under the worker's lock.

use std::iter::empty;

use bytes::Bytes;

use super::channels::{Channels, End};
use super::close::Event;
use super::flow::Flows;
use super::lifecycle::Lifecycle;
use super::outbox::Outbox;
use super::waiting::WaitFor;
use super::wants::Wants;
use crate::connection::config::Config;
use crate::connection::delivery::{Body, Charge, Delivery, Refusal};
use crate::connection::inbox::{Inbox, Source, Tags};
use crate::connection::stats::EndpointStats;
use crate::memory::{Frame, Message};
use crate::progress::{Deferred, Io, WaitKey, WaitQueue, shutdown};
use crate::protocol::descriptor::Totals;
use crate::protocol::limits::Limits;
use crate::protocol::record::{Record, TAGS};
use crate::protocol::{FrameInfo, Malformed, credit};
use crate::transfer::Direction;
use crate::ucp::Worker;
use crate::{Error, Result};

/// A longer copy would keep the worker from other threads.
const COPIED_UNDER_LOCK: usize = 8 << 10;

pub(super) struct Queues {
    life: Lifecycle,
    tags: Tags,
    channels: Channels,
    flows: Flows,
    wants: Wants,
    skips_abandoned: bool,
    /// How many tags and messages have arrived.
    arrivals: u64,
    /// What a receiver last waited for, until something arrives or it gives up.
    awaited: Option<Source>,
    stats: EndpointStats,
}

/// What sending one record adds to the session's accounts.
#[derive(Clone, Copy)]
pub(super) struct Commit {
    pub(super) to: Source,
    pub(super) charge: usize,
    pub(super) totals: Totals,
    /// The number of its bulk data, if it has any.
    pub(super) transfer: u32,
}

impl Queues {
    pub(super) fn new(life: Lifecycle, listened: bool, config: &Config, theirs: Limits) -> Self {
        let ours = config.limits;
        Self {
            life,
            tags: Tags::default(),
            channels: Channels::new(listened, ours.channels, theirs.channels),
            flows: Flows::new(ours, theirs),
            wants: Wants::default(),
            skips_abandoned: config.skip_abandoned_channels,
            arrivals: 0,
            awaited: None,
            stats: EndpointStats::default(),
        }
    }

    #[inline(always)]
    pub(super) fn life(&self) -> &Lifecycle {
        &self.life
    }

    #[inline(always)]
    pub(super) fn life_mut(&mut self) -> &mut Lifecycle {
        &mut self.life
    }

    pub(super) fn stats(&mut self) -> &mut EndpointStats {
        self.stats.credit_wait = self.flows.credit_wait();
        &mut self.stats
    }

    pub(super) fn flows(&mut self) -> &mut Flows {
        &mut self.flows
    }

    // Sending.

    /// Has `send` put a record on the wire, if it is this sender's turn and there is credit.
    /// `None` if the sender must wait.
    #[inline(always)]
    pub(super) fn try_commit(
        &mut self,
        io: &mut Io<'_>,
        Commit { to, charge, totals, transfer }: Commit,
        ahead: usize,
        send: impl FnOnce(&mut Outbox, &mut Worker),
    ) -> Option<Result<()>> {
        match (self.admit(to, charge, ahead), &mut io.worker) {
            (Err(error), _) => Some(Err(error)),
            (_, None) => Some(Err(shutdown())),
            (Ok(false), _) => None,
            (Ok(true), Some(worker)) => {
                send(self.life.outbox(), worker);
                self.life.note_message(totals.has_bulk, Event::SendStarted);
                if totals.has_bulk {
                    self.life.transfers().start(Direction::Send, transfer, to.flow());
                }
                self.stats.sent.count(&totals);
                self.stats.lent_bytes += totals.lent as u64;
                Some(Ok(()))
            }
        }
    }

    /// Like [`try_commit`](Self::try_commit), but spends and sends nothing.
    pub(super) fn could_commit(
        &mut self,
        to: Source,
        charge: usize,
        ahead: usize,
    ) -> Option<Result<()>> {
        if ahead == 0 && self.flows.could_spend(to, charge) {
            return Some(self.check_sending(to));
        }
        self.admit(to, charge, ahead).err().map(Err)
    }

    #[inline(always)]
    fn admit(&mut self, to: Source, charge: usize, ahead: usize) -> Result<bool> {
        self.check_sending(to)?;
        if ahead == 0 {
            let Err(blocked) = self.flows.spend(to.flow(), charge) else { return Ok(true) };
            blocked.into_iter().for_each(|record| self.life.outbox().queue(record));
        }
        Ok(matches!(to, Source::Tag(tag) if self.admit_wanted(tag, charge, ahead)))
    }

    #[inline(always)]
    fn check_sending(&self, to: Source) -> Result<()> {
        self.life.check_open()?;
        if let Source::Channel(id) = to { self.channels.check_sending(id) } else { Ok(()) }
    }

    /// Admits a tag without credit if the peer has asked for it, and otherwise invites the peer to.
    #[cold]
    fn admit_wanted(&mut self, tag: u64, charge: usize, ahead: usize) -> bool {
        let is_wanted = ahead == 0 && self.flows.overdraw(tag, charge);
        if !is_wanted && self.life.peer_takes_requests() {
            self.flows.say_blocked(TAGS).into_iter().for_each(|record| self.life.tell(record));
        }
        is_wanted
    }

    /// Takes the credit that the peer has sent.
    pub(super) fn refund(
        &mut self,
        flow: u32,
        window: u64,
        connection: u64,
        later: &mut Deferred,
    ) -> Result<(), Malformed> {
        self.channels.openers().wake(0, later);
        self.flows.refund(flow, window, connection, later)
    }

    /// The mark by which the peer would show that it is polling for our next message, if that goes to
    /// `source`.
    pub(super) fn next_mark(&self, source: Source) -> u32 {
        source.mark(self.stats.sent.host_messages + self.stats.sent.device_messages)
    }

    // Arriving.

    /// Takes the credit for a tag or message that has arrived, and counts it.
    #[inline(always)]
    pub(super) fn arrived(
        &mut self,
        source: Source,
        charge: Charge,
        totals: &Totals,
    ) -> Result<(), Malformed> {
        if let Source::Channel(id) = source
            && !self.channels.is_open(id, End::TheirSending)
        {
            return Err(Malformed("a message came on a channel that is not open"));
        }
        self.charge(source.flow(), charge.credit)?;
        if charge.eager > 0 {
            self.flows.eager_arrived(charge.eager)?;
        }
        self.stats.received.count(totals);
        Ok(())
    }

    #[inline(always)]
    fn charge(&mut self, flow: u32, charge: usize) -> Result<(), Malformed> {
        if !self.life.close().may_receive() {
            return Err(Malformed("data came after a goodbye"));
        }
        match self.flows.arrived(flow, charge) {
            Err(_) if flow == TAGS && self.wants.allows() => Ok(()),
            outcome => outcome,
        }
    }

    #[inline(always)]
    pub(super) fn deliver_tiny(
        &mut self,
        tag: u64,
        charge: Charge,
        payload: &[u8],
        later: &mut Deferred,
    ) {
        (self.arrivals, self.awaited) = (self.arrivals + 1, None);
        self.tags.open(tag).push_tiny(self.arrivals, charge, payload, later);
        self.wants.arrived(tag, &self.tags, &mut self.life);
    }

    #[inline(never)]
    pub(super) fn deliver(
        &mut self,
        source: Source,
        charge: Charge,
        body: Body,
        later: &mut Deferred,
    ) {
        (self.arrivals, self.awaited) = (self.arrivals + 1, None);
        self.enqueue(source, Delivery { order: self.arrivals, charge, body }, Inbox::push, later);
    }

    pub(super) fn put_back(&mut self, source: Source, delivery: Delivery, later: &mut Deferred) {
        self.enqueue(source, delivery, Inbox::put_back, later);
    }

    /// Has `add` queue the delivery, or drops it if nobody will read it.
    #[inline(always)]
    fn enqueue(
        &mut self,
        source: Source,
        delivery: Delivery,
        add: impl FnOnce(&mut Inbox, Delivery, &mut Deferred),
        later: &mut Deferred,
    ) {
        match source {
            Source::Tag(tag) => {
                add(self.tags.open(tag), delivery, later);
                self.wants.arrived(tag, &self.tags, &mut self.life);
            }
            Source::Channel(id) => match self.channels.inbox_if_read(id) {
                Some(inbox) => add(inbox, delivery, later),
                None => self.drop_unread(id, delivery, later),
            },
        }
    }

    fn drop_unread(&mut self, flow: u32, mut delivery: Delivery, later: &mut Deferred) {
        self.credit(flow, delivery.charge);
        if let Body::Unfinished(message) = &mut delivery.body {
            message
                .pending
                .take()
                .into_iter()
                .for_each(|pending| self.life.decline(pending, later));
            message
                .transfer
                .into_iter()
                .for_each(|tag| self.life.cancel(tag as u32, Refusal::Discarded));
        }
        later.discard(delivery);
    }

    /// The peer can send no more on `flow` for now.
    pub(super) fn peer_is_blocked(&mut self, flow: u32) {
        match self.flows.blocked(flow) {
            Some(credit) => self.life.outbox().queue(credit),
            None if flow == TAGS && self.life.peer_takes_requests() => {
                self.wants.start(&self.tags, self.arrivals, &mut self.life)
            }
            None => {}
        }
    }

    // Receiving.

    /// The delivery for the receiver that has `ahead` others before it, or `None` at the end of a
    /// channel. The outer `None` means that the receiver must wait.
    #[inline]
    pub(super) fn next(
        &mut self,
        source: Source,
        ahead: usize,
    ) -> Option<Result<Option<Delivery>>> {
        if let Some(mut delivery) = self.inbox(source).and_then(|inbox| inbox.take(ahead)) {
            self.taken(source, std::mem::replace(&mut delivery.charge, Charge::NONE));
            return Some(Ok(Some(delivery)));
        }
        if let Source::Channel(id) = source
            && let Some(ending) = self.channels.ending(id)
        {
            return Some(ending.map(|()| None));
        }
        self.nothing_for(source)
    }

    #[inline(always)]
    fn nothing_for<T>(&mut self, source: Source) -> Option<Result<T>> {
        self.awaited = Some(source);
        if let Source::Tag(tag) = source {
            self.wants.missed(tag, &mut self.life);
        }
        self.life.end().map(Err)
    }

    /// Like [`next`](Self::next), but copies a small payload straight to `into`, and gives its length.
    #[inline(always)]
    pub(super) fn next_into(
        &mut self,
        tag: u64,
        ahead: usize,
        into: &mut [u8],
        other: &mut Option<Box<Delivery>>,
    ) -> Option<Result<usize>> {
        let source = Source::Tag(tag);
        let Some(inbox) = self.tags.get(tag) else { return self.nothing_for(source) };
        let Some(&Delivery { charge, ref body, .. }) = inbox.peek(ahead) else {
            return self.nothing_for(source);
        };
        let short = |bytes: &&[u8]| bytes.len() <= COPIED_UNDER_LOCK.min(into.len());
        let Some(bytes) = body.bytes().filter(short) else {
            return self.next(source, ahead).map(|next| {
                *other = next?.map(Box::new);
                Ok(0)
            });
        };
        let len = bytes.len();
        into[..len].copy_from_slice(bytes);
        inbox.remove(ahead);
        self.taken(source, charge);
        Some(Ok(len))
    }

    /// The next message's only frame, if that is what it is. A byte stream has one reader.
    pub(super) fn next_piece(&mut self, channel: u32) -> Option<Bytes> {
        let (Body::Message(message) | Body::Transient(message, _)) =
            &self.channels.inbox(channel)?.peek(0)?.body
        else {
            return None;
        };
        let [Frame::Host(piece)] = message.frames() else { return None };
        let piece = piece.clone();
        self.next(Source::Channel(channel), 0).map(|_| piece)
    }

    pub(super) fn probe(&mut self, tag: u64) -> Result<Option<FrameInfo>> {
        match self.tags.get(tag).and_then(|inbox| inbox.peek(0)) {
            Some(delivery) => Ok(Some(delivery.body.info())),
            None => {
                self.wants.missed(tag, &mut self.life);
                self.life.end().map_or(Ok(None), Err)
            }
        }
    }

    pub(super) fn has_message(&mut self) -> bool {
        self.channels.inbox(0).is_some_and(|inbox| inbox.len() > 0)
    }

    #[inline(always)]
    fn taken(&mut self, source: Source, charge: Charge) {
        if let Source::Tag(tag) = source {
            self.tags.tidy(tag);
        }
        self.credit(source.flow(), charge);
    }

    #[inline(always)]
    fn credit(&mut self, flow: u32, Charge { credit, eager }: Charge) {
        if credit > 0 && self.life.close().may_receive() {
            if let Some(due) = self.flows.read(flow, credit) {
                self.life.outbox().queue(due);
                if flow == TAGS {
                    self.wants.stop(self.arrivals);
                }
            }
            if eager > 0 {
                self.flows
                    .eager_read(eager)
                    .into_iter()
                    .for_each(|due| self.life.outbox().queue(due));
            }
        }
    }

    #[inline]
    fn inbox(&mut self, source: Source) -> Option<&mut Inbox> {
        match source {
            Source::Tag(tag) => self.tags.get(tag),
            Source::Channel(id) => self.channels.inbox(id),
        }
    }

    /// The mark of the message that a receiver is polling for, unless it would read that `in_place`.
    #[inline]
    pub(super) fn awaited_mark(&self, in_place: &[Source]) -> Option<u32> {
        Some(self.awaited.filter(|source| !in_place.contains(source))?.mark(self.arrivals))
    }

    // Channels.

    pub(super) fn open_channel(&mut self, io: &mut Io<'_>, header: &[u8]) -> Result<u32> {
        self.life.check_open()?;
        let worker = io.worker.as_mut().ok_or_else(shutdown)?;
        let channel = self.channels.open()?;
        self.flows.open(channel);
        // A new flow is always admitted.
        self.admit(Source::Channel(channel), credit::charge(header.len(), 0, false), 0)?;
        self.life.outbox().send(
            worker,
            |out| Record::Open { channel, header }.encode(out),
            empty(),
            0,
        );
        Ok(channel)
    }

    /// `None` if the opener, which has `ahead` others before it, must wait for room.
    pub(super) fn try_open_channel(
        &mut self,
        io: &mut Io<'_>,
        header: &[u8],
        ahead: usize,
    ) -> Option<Result<u32>> {
        if let Err(error) = self.life.check_open() {
            return Some(Err(error));
        }
        if ahead > 0 || !self.channels.may_open() {
            return None;
        }
        if let Some(latest) = self.channels.latest()
            && !self.flows.has_room_to_open(latest, credit::charge(header.len(), 0, false))
        {
            self.flows.say_blocked(latest).into_iter().for_each(|record| self.life.tell(record));
            return None;
        }
        Some(self.open_channel(io, header))
    }

    pub(super) fn opened_by_peer(
        &mut self,
        id: u32,
        header: Message,
        later: &mut Deferred,
    ) -> Result<(), Malformed> {
        let charge = credit::charge(header.raw_header().len(), 0, false);
        self.channels.opened_by_peer(id, header, later)?;
        self.flows.open(id);
        self.charge(id, charge)
    }

    pub(super) fn accept_channel(&mut self) -> Option<Result<(u32, Message)>> {
        let Some((id, header)) = self.channels.accept() else { return self.life.end().map(Err) };
        self.credit_header(id, &header);
        Some(Ok((id, header)))
    }

    fn credit_header(&mut self, id: u32, header: &Message) {
        let credit = credit::charge(header.raw_header().len(), 0, false);
        self.credit(id, Charge { credit, eager: 0 });
    }

    /// The peer has ended one of its directions.
    pub(super) fn ended_by_peer(
        &mut self,
        id: u32,
        end: End,
        reason: Option<&str>,
        later: &mut Deferred,
    ) -> Result<(), Malformed> {
        self.note_end(id, end, reason, later)?;
        if self.skips_abandoned
            && let Some(header) = self.channels.take_if_abandoned(id)
        {
            self.credit_header(id, &header);
            let reason = Some("the channel was dropped before it was accepted");
            self.end_sending(id, reason, later);
            self.stop_reading(id, reason, later);
            (0..2).for_each(|_| self.drop_channel_half(id, later));
        }
        Ok(())
    }

    /// A `reason` makes this a reset.
    pub(super) fn end_sending(&mut self, id: u32, reason: Option<&str>, later: &mut Deferred) {
        if self.channels.is_open(id, End::OurSending) {
            let _ = self.note_end(id, End::OurSending, reason, later);
            self.life.tell(Record::End { channel: id, reason });
        }
    }

    pub(super) fn stop_reading(&mut self, id: u32, reason: Option<&str>, later: &mut Deferred) {
        let Some(unread) = self.channels.inbox_if_read(id).map(Inbox::take_all) else { return };
        let _ = self.note_end(id, End::OurReading, reason, later);
        self.life.tell(Record::Stop { channel: id, reason });
        unread.into_iter().for_each(|delivery| self.drop_unread(id, delivery, later));
    }

    pub(super) fn drop_channel_half(&mut self, id: u32, later: &mut Deferred) {
        if self.channels.drop_half(id, later) {
            self.flows.remove(id, later);
        }
    }

    /// Why nothing more can be sent on the channel, if so.
    pub(super) fn channel_refusal(&self, id: u32) -> Option<Error> {
        self.reset_or_stop(id).or_else(|| self.life.check_open().err())
    }

    /// The same, if the cause is the channel's own.
    pub(super) fn reset_or_stop(&self, id: u32) -> Option<Error> {
        self.channels.refusal(id)
    }

    fn note_end(
        &mut self,
        id: u32,
        end: End,
        reason: Option<&str>,
        later: &mut Deferred,
    ) -> Result<(), Malformed> {
        let gone = self.channels.end(id, end, reason, later)?;
        self.flows.senders(id).into_iter().for_each(|senders| senders.wake_all(later));
        if gone {
            self.flows.remove(id, later);
        }
        Ok(())
    }

    // Waiting.

    #[inline]
    pub(super) fn queue(&mut self, reason: WaitFor) -> Option<&mut WaitQueue> {
        match reason {
            WaitFor::Inbox(Source::Tag(tag)) => Some(self.tags.open(tag).receivers()),
            WaitFor::Inbox(source) => Some(self.inbox(source)?.receivers()),
            WaitFor::Credit(to) => self.flows.senders(to.flow()),
            WaitFor::Probe(tag) => Some(self.tags.open(tag).probers()),
            WaitFor::AnyMessage => Some(self.channels.inbox(0)?.probers()),
            WaitFor::Open => Some(self.channels.openers()),
            WaitFor::Accept => Some(self.channels.acceptors()),
            WaitFor::Stopped(id) => self.channels.watchers(id),
            WaitFor::Control => Some(self.life.controls().readers()),
            WaitFor::Ending => Some(self.life.ending().watchers()),
        }
    }

    #[inline]
    pub(super) fn position(&mut self, reason: WaitFor, key: &WaitKey) -> usize {
        match reason {
            WaitFor::Inbox(source) => self.inbox(source).map_or(0, |inbox| inbox.position(key)),
            WaitFor::Credit(to) => self.flows.position(to, key),
            WaitFor::Probe(_) | WaitFor::AnyMessage => 0,
            _ => self.queue(reason).map_or(0, |queue| queue.position(key)),
        }
    }

    pub(super) fn joined(&mut self, reason: WaitFor, key: &WaitKey) {
        if let WaitFor::Credit(to) = reason {
            self.flows.joined(to, key);
        }
    }

    pub(super) fn left(&mut self, reason: WaitFor, key: &WaitKey, later: &mut Deferred) {
        match reason {
            WaitFor::Inbox(source) => {
                self.awaited = None;
                self.inbox(source).into_iter().for_each(|inbox| inbox.wake_last(later));
            }
            WaitFor::Credit(to) => self.flows.left(to, key, later),
            WaitFor::Open => self.channels.openers().wake(0, later),
            WaitFor::Probe(_) | WaitFor::AnyMessage | WaitFor::Control => {}
            WaitFor::Accept | WaitFor::Stopped(_) | WaitFor::Ending => {}
        }
        if let WaitFor::Inbox(Source::Tag(tag)) | WaitFor::Probe(tag) = reason {
            self.wants.left(tag, &self.tags, &mut self.life);
            self.tags.tidy(tag);
        }
    }

    pub(super) fn wake_all(&mut self, later: &mut Deferred) {
        self.tags.iter().for_each(|(_, inbox)| inbox.wake_all(later));
        self.channels.wake_all(later);
        self.flows.wake_all(later);
        self.life.ending().notify(later);
    }
}
