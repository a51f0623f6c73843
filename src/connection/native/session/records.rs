//! What the peer's records do. This runs inside UCX's progress call.

use bytes::Bytes;

use super::{Session, flow_of};
use crate::connection::delivery::{Body, Charge, Delivery, TINY};
use crate::connection::inbox::{Inbox, Source};
use crate::connection::link::PeerSession;
use crate::connection::native::channels::End;
use crate::connection::native::close::Event;
use crate::connection::native::decode::{Assembled, keep};
use crate::progress::Deferred;
use crate::protocol::descriptor::{INLINE, MessageDescriptor, Totals};
use crate::protocol::record::{self, Record, TAGS};
use crate::protocol::{Malformed, credit};
use crate::{Result, error};

impl Session {
    #[inline(always)]
    pub(super) fn assemble(
        &mut self,
        sequence: u8,
        bytes: &[u8],
        later: &mut Deferred,
    ) -> Result<()> {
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
    pub(super) fn enqueue(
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

    pub(super) fn drop_unread(&mut self, flow: u32, mut delivery: Delivery, later: &mut Deferred) {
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
