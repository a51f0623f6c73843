//! The state of a connection to a Rust peer: what its records, and the application's calls, do to its
//! queues, its credit and its close. All of this runs under the worker's lock.

use std::iter::empty;
use std::time::Instant;

use bytes::Bytes;

use super::channels::{Channels, End};
use super::close::{Close, Event};
use super::decode::{Assembled, Decoder, keep};
use super::flow::Flows;
use super::outbox::Outbox;
use crate::connection::config::Config;
use crate::connection::delivery::{Body, Charge, Delivery, PendingBulk, TINY};
use crate::connection::ending::Ending;
use crate::connection::inbox::{Inbox, Source, Tags};
use crate::connection::link::PeerSession;
use crate::connection::stats::EndpointStats;
use crate::memory::{Frame, Message};
use crate::progress::{self, Deferred, Io, WaitKey, WaitQueue, WaitReason, Waitable, shutdown};
use crate::protocol::descriptor::{INLINE, MessageDescriptor, Totals};
use crate::protocol::limits::Limits;
use crate::protocol::record::{self, Record, TAGS};
use crate::protocol::{FrameInfo, Malformed, credit};
use crate::same_host::{Borrower, Remote};
use crate::transfer::{Direction, Route};
use crate::ucp::{EndpointId, Status, Worker};
use crate::{Error, Result, error};

/// A longer copy would keep the worker from other threads.
const COPIED_UNDER_LOCK: usize = 8 << 10;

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
pub(super) struct Commit {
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

/// Sending.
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

    /// Has `send` put a record on the wire, if it is this sender's turn and there is credit.
    /// `None` if the sender must wait, which it has then done since `blocked`.
    #[inline(always)]
    pub(super) fn try_commit(
        &mut self,
        io: &mut Io<'_>,
        Commit { flow, charge, totals }: Commit,
        ahead: usize,
        blocked: &mut Option<Instant>,
        send: impl FnOnce(&mut Outbox, &mut Worker),
    ) -> Option<Result<()>> {
        match (self.admit(flow, charge, ahead), &mut io.worker) {
            (Err(error), _) => Some(Err(error)),
            (_, None) => Some(Err(shutdown())),
            (Ok(false), _) => {
                blocked.get_or_insert_with(Instant::now);
                None
            }
            (Ok(true), Some(worker)) => {
                send(&mut self.outbox, worker);
                self.note_message(totals.has_bulk, Event::SendStarted);
                self.stats.sent.count(&totals);
                self.stats.lent_bytes += totals.lent as u64;
                if let Some(since) = blocked.take() {
                    self.stats.credit_wait += since.elapsed();
                }
                Some(Ok(()))
            }
        }
    }

    #[inline(always)]
    fn note_message(&mut self, has_bulk: bool, event: Event) {
        if has_bulk {
            self.close.handle(event);
        } else if self.close.is_moving_bulk() {
            self.shared_for = 3;
        }
    }

    pub(super) fn flows(&mut self) -> &mut Flows {
        &mut self.flows
    }

    /// The mark by which the peer would show that it is polling for our next message, if that goes to
    /// `source`.
    pub(super) fn next_mark(&self, source: Source) -> u32 {
        mark(source, self.stats.sent.host_messages + self.stats.sent.device_messages)
    }

    #[inline(always)]
    fn admit(&mut self, flow: u32, charge: usize, ahead: usize) -> Result<bool> {
        self.check_open()?;
        if flow != TAGS {
            self.channels.check_sending(flow)?;
        }
        if ahead > 0 {
            return Ok(false);
        }
        let Err(blocked) = self.flows.spend(flow, charge) else { return Ok(true) };
        blocked.into_iter().for_each(|record| self.outbox.queue(record));
        Ok(false)
    }

    #[inline(always)]
    fn check_open(&self) -> Result<()> {
        match self.ending.reason() {
            Some(failure) => Err(failure.clone()),
            None if !self.close.may_send() => Err(self.closed_error()),
            None => Ok(()),
        }
    }
}

/// The peer's records. These run inside UCX's progress call.
impl Session {
    #[inline(always)]
    fn assemble(&mut self, sequence: u8, bytes: &[u8], later: &mut Deferred) -> Result<()> {
        match self.decoder.assemble(sequence, bytes)? {
            Assembled::Nothing => Ok(()),
            Assembled::One(Record::Batch { records }) => self.act_on_each(records, later),
            Assembled::One(record) => self.act(record, None, later),
            Assembled::Joined(whole) => self.act(Record::decode(&whole)?, Some(&whole), later),
        }
    }

    #[inline(never)]
    fn act_on_each(&mut self, mut records: &[u8], later: &mut Deferred) -> Result<()> {
        while !records.is_empty() && self.ending.reason().is_none() {
            self.act(Record::decode(record::unbatch(&mut records)?)?, None, later)?;
        }
        Ok(())
    }

    /// `whole` holds the record's bytes, if they are already ours to keep.
    #[inline(always)]
    fn act(
        &mut self,
        record: Record<'_>,
        whole: Option<&Bytes>,
        later: &mut Deferred,
    ) -> Result<()> {
        match record {
            Record::Tag { tag, payload } if payload.len() <= INLINE => {
                self.decoder.check(0, 0, payload.len())?;
                let credit = self.charge(TAGS, credit::charge(payload.len(), 0, false))?;
                let charge = Charge { credit, eager: 0 };
                self.note_message(false, Event::Announced);
                self.stats.received.count(&Totals { payload: payload.len(), ..Totals::default() });
                if payload.len() <= TINY {
                    (self.arrivals, self.awaited) = (self.arrivals + 1, None);
                    self.tags.open(tag).push_tiny(self.arrivals, charge, payload, later);
                    self.probers.wake_all(later);
                } else {
                    let body = Body::Bytes(keep(payload, 0, whole));
                    self.deliver(Source::Tag(tag), charge, body, later);
                }
                Ok(())
            }
            Record::TagDescriptor { tag, descriptor } => {
                self.unpack(Source::Tag(tag), descriptor, whole, later)
            }
            Record::Message { channel, .. }
                if !self.channels.is_open(channel, End::TheirSending) =>
            {
                Err(Malformed("a message came on a channel that is not open").into())
            }
            Record::Message { channel, descriptor } => {
                self.unpack(Source::Channel(channel), descriptor, whole, later)
            }
            _ => self.control(record, later),
        }
    }

    #[inline(never)]
    fn control(&mut self, record: Record<'_>, later: &mut Deferred) -> Result<()> {
        match record {
            Record::Open { channel, header } => {
                self.decoder.check(header.len(), 0, 0)?;
                let message = self.decoder.header(Bytes::copy_from_slice(header));
                self.channels.opened_by_peer(channel, message, later)?;
                self.flows.open(channel);
                self.charge(channel, credit::charge(header.len(), 0, false))?;
            }
            Record::Credit { flow, window, connection } => {
                self.flows.refund(flow, window, connection, later)?
            }
            Record::Blocked { flow } => {
                self.flows.blocked(flow).into_iter().for_each(|credit| self.outbox.queue(credit))
            }
            Record::Room { bytes } => self.flows.release_eager(bytes as usize)?,
            Record::End { channel, reason } => {
                self.note_end(channel, End::TheirSending, reason, later)?
            }
            Record::Stop { channel, reason } => {
                self.note_end(channel, End::TheirReading, reason, later)?
            }
            Record::Goodbye => {
                self.advance(Event::Goodbye, later);
                self.wake_all(later);
            }
            Record::Settled { complete } => {
                self.close.handle_settled(complete)?;
                self.ending.notify(later);
            }
            Record::Abort => {
                self.peer_aborted = true;
                if self.close.outcome().is_none() {
                    let peer = self.ending.peer_addr();
                    return Err(error!(ConnectionLost, "{peer} aborted the connection"));
                }
                self.finish(later);
            }
            _ => return Err(Malformed("a record is too long or out of place").into()),
        }
        Ok(())
    }

    #[inline(never)]
    fn unpack(
        &mut self,
        source: Source,
        bytes: &[u8],
        whole: Option<&Bytes>,
        later: &mut Deferred,
    ) -> Result<()> {
        let message = MessageDescriptor::decode(bytes)?;
        let (flow, frames, totals) = (flow_of(source), message.entries().len(), message.totals);
        let is_tag = flow == TAGS;
        if is_tag && (frames != 1 || message.header_len > 0) {
            return Err(Malformed("a tag has a header or several frames").into());
        }
        self.decoder.check(message.header_len, if is_tag { 0 } else { frames }, totals.payload)?;
        let credit =
            self.charge(flow, credit::message_charge(message.header_len, frames, &totals))?;
        // A send buffer is its own limit.
        let eager = if message.buffered.is_none() { credit::eager(&totals) } else { 0 };
        self.flows.eager_arrived(eager)?;
        let charge = Charge { credit, eager };
        let body = self.decoder.unpack(&message, is_tag, whole)?;
        self.stats.received.count(&totals);
        self.note_message(totals.has_bulk, Event::Announced);
        self.deliver(source, charge, body, later);
        Ok(())
    }

    #[inline(always)]
    fn charge(&mut self, flow: u32, charge: usize) -> Result<usize, Malformed> {
        if !self.close.may_receive() {
            return Err(Malformed("data came after a goodbye"));
        }
        self.flows.arrived(flow, charge).map(|()| charge)
    }

    #[inline(never)]
    fn deliver(&mut self, source: Source, charge: Charge, body: Body, later: &mut Deferred) {
        (self.arrivals, self.awaited) = (self.arrivals + 1, None);
        self.enqueue(source, Delivery { order: self.arrivals, charge, body }, Inbox::push, later);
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
                self.probers.wake_all(later);
            }
            Source::Channel(id) => match self.channels.inbox_if_read(id) {
                Some(inbox) => add(inbox, delivery, later),
                None => self.drop_unread(id, delivery, later),
            },
        }
    }

    fn drop_unread(&mut self, flow: u32, mut delivery: Delivery, later: &mut Deferred) {
        self.credit(flow, delivery.charge);
        if let Some(pending) = delivery.body.take_pending()
            && self.start_receiving().is_ok()
        {
            self.unwanted.push(pending);
            self.ending.notify(later);
        }
        later.discard(delivery);
    }
}

/// Receiving.
impl Session {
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
        self.end().map(Err)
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
            None => self.end().map_or(Ok(None), Err),
        }
    }

    /// Why nothing more will arrive, if so.
    #[inline]
    fn end(&self) -> Option<Error> {
        match self.close.may_receive() {
            true => self.ending.reason().cloned(),
            false => Some(self.closed_error()),
        }
    }

    #[inline(always)]
    fn taken(&mut self, source: Source, charge: Charge) {
        if let Source::Tag(tag) = source {
            self.tags.tidy(tag);
        }
        self.credit(flow_of(source), charge);
    }

    #[inline(always)]
    fn credit(&mut self, flow: u32, Charge { credit, eager }: Charge) {
        if credit > 0 && self.close.may_receive() {
            self.flows.read(flow, credit).into_iter().for_each(|due| self.outbox.queue(due));
            if eager > 0 {
                self.flows.eager_read(eager).into_iter().for_each(|due| self.outbox.queue(due));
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
}

/// Channels.
impl Session {
    pub(super) fn open_channel(&mut self, io: &mut Io<'_>, header: &[u8]) -> Result<u32> {
        self.check_open()?;
        let worker = io.worker.as_mut().ok_or_else(shutdown)?;
        let channel = self.channels.open()?;
        self.flows.open(channel);
        // A new flow is always admitted.
        self.admit(channel, credit::charge(header.len(), 0, false), 0)?;
        self.outbox.send(worker, |out| Record::Open { channel, header }.encode(out), empty(), 0);
        Ok(channel)
    }

    pub(super) fn accept_channel(&mut self) -> Option<Result<(u32, Message)>> {
        let Some((id, header)) = self.channels.accept() else { return self.end().map(Err) };
        let credit = credit::charge(header.raw_header().len(), 0, false);
        self.credit(id, Charge { credit, eager: 0 });
        Some(Ok((id, header)))
    }

    /// A `reason` makes this a reset.
    pub(super) fn end_sending(&mut self, id: u32, reason: Option<&str>, later: &mut Deferred) {
        if self.channels.is_open(id, End::OurSending) {
            let _ = self.note_end(id, End::OurSending, reason, later);
            self.tell(Record::End { channel: id, reason });
        }
    }

    pub(super) fn stop_reading(&mut self, id: u32, reason: Option<&str>, later: &mut Deferred) {
        let Some(unread) = self.channels.inbox_if_read(id).map(Inbox::take_all) else { return };
        let _ = self.note_end(id, End::OurReading, reason, later);
        self.tell(Record::Stop { channel: id, reason });
        unread.into_iter().for_each(|delivery| self.drop_unread(id, delivery, later));
    }

    pub(super) fn drop_channel_half(&mut self, id: u32, later: &mut Deferred) {
        if self.channels.drop_half(id, later) {
            self.flows.remove(id, later);
        }
    }

    /// Why nothing more can be sent on the channel, if so.
    pub(super) fn channel_refusal(&self, id: u32) -> Option<Error> {
        self.channels.refusal(id).or_else(|| self.check_open().err())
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

    fn tell(&mut self, record: Record<'_>) {
        if self.close.is_unsettled() {
            self.outbox.queue(record);
        }
    }
}

/// Closing.
impl Session {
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
