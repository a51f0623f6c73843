//! The state of a connection to a Rust peer, as its worker sees it: what the peer's records do. All of
//! this runs under the worker's lock.

use std::sync::Arc;

use bytes::Bytes;

use super::channels::End;
use super::close::Event;
use super::decode::{Assembled, Decoder, keep};
use super::lifecycle::Lifecycle;
use super::queues::Queues;
use super::transfers::UnderWay;
use super::waiting::WaitFor;
use crate::connection::config::Config;
use crate::connection::delivery::{Body, Charge, Delivery, Refusal, TINY};
use crate::connection::ending::Ending;
use crate::connection::inbox::Source;
use crate::connection::link::PeerSession;
use crate::connection::stats::EndpointStats;
use crate::progress::{self, Deferred, Io, WaitKey, WaitQueue, Waitable, shutdown};
use crate::protocol::descriptor::{INLINE, MessageDescriptor, Totals};
use crate::protocol::limits::Limits;
use crate::protocol::record::{self, Record};
use crate::protocol::{Allocation, Malformed, credit};
use crate::same_host::{Borrower, Ipc, Remote};
use crate::transfer::{ByKind, Direction, Moved, Route};
use crate::ucp::{EndpointId, Status, Worker};
use crate::{Error, Result, error};

pub(crate) struct Session {
    decoder: Decoder,
    queues: Queues,
    remote: Option<Remote>,
    /// The channels whose messages are read in the peer's send buffer.
    in_place: Vec<Source>,
    ipc: Arc<Ipc>,
}

/// What the handshake has learnt that only a session needs.
pub(crate) struct Terms {
    pub(crate) listened: bool,
    pub(crate) their_limits: Limits,
    pub(crate) borrower: Option<Borrower>,
    pub(crate) remote: Option<Remote>,
}

impl Session {
    pub(crate) fn new(config: &Config, route: &Route, endpoint: EndpointId, terms: Terms) -> Self {
        let Terms { listened, their_limits, borrower, remote } = terms;
        let life = Lifecycle::new(endpoint, route);
        Self {
            decoder: Decoder::new(route.our_id, config, borrower),
            queues: Queues::new(life, listened, config, their_limits),
            remote,
            in_place: Vec::new(),
            ipc: route.ipc.clone(),
        }
    }

    pub(super) fn read_in_place(&mut self, channel: u32) {
        self.in_place.push(Source::Channel(channel));
    }

    #[inline(always)]
    pub(super) fn queues(&mut self) -> &mut Queues {
        &mut self.queues
    }

    #[inline(always)]
    pub(super) fn life(&mut self) -> &mut Lifecycle {
        self.queues.life_mut()
    }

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
        while !records.is_empty() && !self.life().has_ended() {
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
                let charge = Charge { credit: credit::charge(payload.len(), 0, false), eager: 0 };
                let totals = Totals { payload: payload.len(), ..Totals::default() };
                self.queues.arrived(Source::Tag(tag), charge, &totals)?;
                self.life().note_message(false, Event::Announced);
                if payload.len() <= TINY {
                    self.queues.deliver_tiny(tag, charge, payload, later);
                } else {
                    let body = Body::Bytes(keep(payload, 0, whole));
                    self.queues.deliver(Source::Tag(tag), charge, body, later);
                }
                Ok(())
            }
            Record::TagDescriptor { tag, descriptor } => {
                self.unpack(Source::Tag(tag), descriptor, whole, later)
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
                self.queues.opened_by_peer(channel, message, later)?;
            }
            Record::Credit { flow, window, connection } => {
                self.queues.refund(flow, window, connection, later)?
            }
            Record::Blocked { flow } => self.queues.peer_is_blocked(flow),
            Record::Room { bytes } => self.queues.flows().release_eager(bytes as usize)?,
            Record::End { channel, reason } => {
                self.queues.ended_by_peer(channel, End::TheirSending, reason, later)?
            }
            Record::Stop { channel, reason } => {
                self.queues.ended_by_peer(channel, End::TheirReading, reason, later)?
            }
            Record::Cancel { transfer, declined } => {
                let refusal = if declined { Refusal::Declined } else { Refusal::Discarded };
                self.life().transfers().cancel(Direction::Send, transfer, refusal);
            }
            Record::Decline { transfer, host, device } => {
                let declined = ByKind { host: host as usize, device: device as usize };
                self.life().transfers().decline(transfer, declined);
            }
            Record::Want { tag } => self.queues.flows().want(tag, later)?,
            Record::Unwant { tag } => self.queues.flows().unwant(tag),
            Record::OneSided { control } => self.life().control_arrived(control, later),
            Record::Probe { mut allocation } => {
                self.ipc.note_probe(Allocation::decode(&mut allocation)?)
            }
            Record::Unmappable => self.ipc.note_failure(),
            Record::Goodbye => {
                self.life().advance(Event::Goodbye, later);
                self.queues.wake_all(later);
            }
            Record::Settled { complete } => self.life().settled(complete, later)?,
            Record::Abort => {
                self.life().note_peer_aborted();
                if self.life().close().outcome().is_none() {
                    let peer = self.ending().peer();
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
        let (frames, totals) = (message.entries().len(), message.totals);
        let is_tag = matches!(source, Source::Tag(_));
        if is_tag && (frames != 1 || message.header_len > 0) {
            return Err(Malformed("a tag has a header or several frames").into());
        }
        self.decoder.check(message.header_len, if is_tag { 0 } else { frames }, totals.payload)?;
        let credit = credit::message_charge(message.header_len, frames, &totals);
        // A send buffer is its own limit.
        let eager = if message.buffered.is_none() { credit::eager(&totals) } else { 0 };
        let charge = Charge { credit, eager };
        self.queues.arrived(source, charge, &totals)?;
        let mut body = self.decoder.unpack(&message, is_tag, whole)?;
        if let Some(place) = message.buffered.filter(|_| self.in_place.contains(&source)) {
            body = self.decoder.leave_in_place(place, totals.inline, body);
        }
        self.life().note_message(totals.has_bulk, Event::Announced);
        self.queues.deliver(source, charge, body, later);
        Ok(())
    }
}

impl PeerSession for Session {
    const ENDING: WaitFor = WaitFor::Ending;

    fn ending(&mut self) -> &mut Ending {
        self.life().ending()
    }

    fn stats(&mut self) -> &mut EndpointStats {
        self.queues.stats()
    }

    fn close(&mut self, later: &mut Deferred) {
        self.life().advance(Event::Close, later);
        self.queues.wake_all(later);
    }

    fn finish(&mut self, later: &mut Deferred) -> Error {
        if self.life().close().outcome() == Some(true) {
            self.ending().note_delivered();
        }
        let error = self.life().closed_error();
        self.fail(error, later)
    }

    #[cold]
    fn fail(&mut self, error: Error, later: &mut Deferred) -> Error {
        self.decoder.close();
        self.remote = None;
        self.queues.wake_all(later);
        self.life().fail(error, later)
    }

    fn expects(&self, _: Status) -> bool {
        self.queues.life().close().outcome().is_some()
    }

    fn may_post(&self, _: Direction) -> bool {
        !self.queues.life().has_ended()
    }

    fn remote(&self) -> Option<Remote> {
        self.remote.clone()
    }

    fn is_shared(&self) -> bool {
        self.queues.life().is_shared()
    }

    fn start_receiving(&mut self, tag: u64, declined: ByKind) -> Result<()> {
        self.life().start_receiving(tag, declined)
    }

    fn cancel(&mut self, tag: u64, refusal: Refusal) {
        self.life().cancel(tag as u32, refusal);
    }

    fn is_cancelled(&self, direction: Direction, tag: u64) -> bool {
        self.queues.life().is_cancelled(direction, tag)
    }

    fn transferred(
        &mut self,
        direction: Direction,
        tag: u64,
        mut moved: Moved,
        later: &mut Deferred,
    ) -> Result<()> {
        let UnderWay { flow, refusal, declined } = self.life().transferred(direction, tag, later);
        let unwanted = if refusal.is_some() { moved.payload } else { declined };
        moved.payload.host = moved.payload.host.saturating_sub(unwanted.host);
        moved.payload.device = moved.payload.device.saturating_sub(unwanted.device);
        self.stats().count(direction, moved);
        match (direction, refusal) {
            (_, None) | (Direction::Send, Some(Refusal::Declined)) => Ok(()),
            _ => Err(self.queues.reset_or_stop(flow).unwrap_or_else(|| {
                error!(Stopped, "the receiver discarded the message, and its transfer was stopped")
            })),
        }
    }

    fn put_back(&mut self, source: Source, delivery: Delivery, later: &mut Deferred) {
        self.queues.put_back(source, delivery, later);
    }

    fn refuse_ipc(&mut self) {
        self.life().tell(Record::Unmappable);
    }
}

impl Waitable for Session {
    type Reason = WaitFor;

    #[inline]
    fn queue(&mut self, reason: WaitFor) -> Option<&mut WaitQueue> {
        self.queues.queue(reason)
    }

    #[inline]
    fn position(&mut self, reason: WaitFor, key: &WaitKey) -> usize {
        self.queues.position(reason, key)
    }

    fn joined(&mut self, reason: WaitFor, key: &WaitKey) {
        self.queues.joined(reason, key);
    }

    fn left(&mut self, reason: WaitFor, key: &WaitKey, io: &mut Io<'_>) {
        self.queues.left(reason, key, io.later);
    }

    #[inline(always)]
    fn flush(&mut self, worker: Option<&mut Worker>) {
        self.life().outbox().flush(worker);
    }
}

impl progress::Session for Session {
    #[inline]
    fn record(&mut self, sequence: u8, record: &[u8], later: &mut Deferred) -> bool {
        if self.life().has_ended() {
            // Both sides may have aborted, and each waits to hear from the other.
            if Record::decode(record) == Ok(Record::Abort) {
                self.life().note_peer_aborted();
            }
            self.ending().notify(later);
        } else if let Err(error) = self.assemble(sequence, record, later) {
            self.fail(error, later);
        }
        self.life().outbox().has_queued()
    }

    fn after_progress(&mut self, worker: &mut Worker, _: &mut Deferred) {
        self.flush(Some(worker));
    }

    #[inline]
    fn polled_in_vain(&mut self) {
        if let Some(mark) = self.queues.awaited_mark(&self.in_place) {
            self.decoder.beat(mark);
        }
    }

    fn is_polled(&self) -> bool {
        false
    }

    fn discard_unread(&self, _: &mut Worker) {}

    fn stopped(&mut self, later: &mut Deferred) {
        self.ending().note_torn_down(later);
        self.fail(shutdown(), later);
    }
}
