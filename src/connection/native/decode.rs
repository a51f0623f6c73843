//! Acting on a Rust peer's records. This runs inside UCX's progress call.

use std::ops::Range;

use bytes::{Bytes, BytesMut};

use super::Config;
use super::delivery::{Body, PendingBulk, Slot, TINY, Unfinished};
use super::session::{Session, flow_of};
use super::wait::Source;
use crate::memory::{Borrower, HOST_ALIGN, aligned_buffer, aligned_copy};
use crate::message::{Frames, collect_small};
use crate::protocol::descriptor::{self, Entry, FramePath, INLINE, MessageDescriptor, Totals};
use crate::protocol::limits::Limits;
use crate::protocol::record::{self, Record, TAGS};
use crate::protocol::{LoanId, Malformed, credit};
use crate::ucp::Deferred;
use crate::{Frame, Message, Result, error};

/// What it takes to turn active messages into deliveries.
pub(super) struct Decoder {
    connection: u32,
    limits: Limits,
    header_depth: usize,
    packing: bool,
    sequence: u8,
    /// A record in pieces, and its full length.
    partial: Option<(BytesMut, usize)>,
    borrower: Option<Borrower>,
}

impl Session {
    #[inline]
    pub(super) fn arrive(&mut self, sequence: u8, record: &[u8], later: &mut Deferred) {
        if self.failure.is_some() {
            // Both sides may have aborted, and each waits to hear from the other.
            self.got_abort |= Record::decode(record) == Ok(Record::Abort);
            self.watchers.wake_all(later);
        } else if let Err(error) = self.assemble(sequence, record, later) {
            self.fail(error, later);
        }
    }

    #[inline]
    fn assemble(&mut self, sequence: u8, record: &[u8], later: &mut Deferred) -> Result<()> {
        let decoder = &mut self.decoder;
        if sequence != std::mem::replace(&mut decoder.sequence, sequence.wrapping_add(1)) {
            return Err(Malformed("a record is missing or out of order").into());
        }
        let ((mut whole, len), bytes) = match (Record::decode(record)?, decoder.partial.take()) {
            (Record::First { len, align, bytes }, None)
                if len as usize <= decoder.limits.longest_record() =>
            {
                ((aligned_buffer(len as usize, align.into()), len as usize), bytes)
            }
            (Record::More { bytes }, Some(partial)) => (partial, bytes),
            (Record::Batch { records }, None) => return self.act_on_each(records, later),
            (record, None) => return self.act(record, None, later),
            (_, Some(_)) => return Err(Malformed("a record's pieces stop short").into()),
        };
        if bytes.len() > len - whole.len() {
            return Err(Malformed("a record's pieces overrun it").into());
        }
        whole.extend_from_slice(bytes);
        if whole.len() < len {
            decoder.partial = Some((whole, len));
            return Ok(());
        }
        let whole = whole.freeze();
        self.act(Record::decode(&whole)?, Some(&whole), later)
    }

    fn act_on_each(&mut self, mut records: &[u8], later: &mut Deferred) -> Result<()> {
        while !records.is_empty() && self.failure.is_none() {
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
                self.decoder.limits.check(0, 0, payload.len())?;
                let charge = self.charge(TAGS, credit::charge(payload.len(), 0, false))?;
                self.stats.received.count(&Totals { payload: payload.len(), ..Totals::default() });
                if payload.len() <= TINY {
                    self.deliver_tiny(tag, charge, payload, later);
                } else {
                    self.deliver_copy(tag, charge, payload, whole, later);
                }
                Ok(())
            }
            Record::TagDescriptor { tag, descriptor } => {
                self.descriptor(Source::Tag(tag), TAGS, descriptor, whole, later)
            }
            Record::Message { channel, descriptor } => {
                self.channels.check_arrival(channel)?;
                self.descriptor(Source::Channel(channel), channel, descriptor, whole, later)
            }
            _ => self.control(record, later),
        }
    }

    #[inline(never)]
    fn deliver_copy(
        &mut self,
        tag: u64,
        charge: usize,
        payload: &[u8],
        whole: Option<&Bytes>,
        later: &mut Deferred,
    ) {
        self.deliver(Source::Tag(tag), charge, Body::Bytes(keep(payload, 0, whole)), later);
    }

    fn control(&mut self, record: Record<'_>, later: &mut Deferred) -> Result<()> {
        match record {
            Record::Open { channel, header } => {
                self.decoder.limits.check(header.len(), 0, 0)?;
                let header = Message::from_parts(
                    Bytes::copy_from_slice(header),
                    Frames::new(),
                    self.decoder.header_depth,
                );
                let charge = credit::charge(header.raw_header().len(), 0, false);
                self.channels.opened_by_peer(channel, header, later)?;
                self.charge(channel, charge)?;
            }
            Record::Credit { flow, window, connection } => {
                let account = flow_of(&mut self.tag_flow, &mut self.channels, flow);
                self.credits.refund(
                    account.map(|account| &mut account.window),
                    window,
                    connection,
                )?;
                for flow in self.crowded_out.drain().chain([flow]) {
                    if let Some(account) = flow_of(&mut self.tag_flow, &mut self.channels, flow) {
                        account.senders.wake(0, later);
                    }
                }
            }
            Record::Blocked { flow } => {
                if let Some(account) = flow_of(&mut self.tag_flow, &mut self.channels, flow)
                    && let Some((window, connection)) = self.credits.blocked(&mut account.window)
                {
                    self.outbox.queue(Record::Credit { flow, window, connection });
                }
            }
            Record::End { channel, reason } => {
                self.channels.ended_by_peer(channel, reason, later)?
            }
            Record::Stop { channel, reason } => {
                self.channels.stopped_by_peer(channel, reason, later)?
            }
            Record::Goodbye => {
                self.got_goodbye = true;
                self.say_goodbye(later);
            }
            Record::Settled { complete } if self.got_goodbye => {
                self.got_settled = Some(complete);
                self.watchers.wake_all(later);
            }
            Record::Abort => {
                self.got_abort = true;
                if !self.is_settled() {
                    return Err(error!(
                        ConnectionLost,
                        "{} aborted the connection", self.peer_addr
                    ));
                }
                self.finish(later);
            }
            _ => return Err(Malformed("a record is too long or out of place").into()),
        }
        Ok(())
    }

    fn descriptor(
        &mut self,
        source: Source,
        flow: u32,
        bytes: &[u8],
        whole: Option<&Bytes>,
        later: &mut Deferred,
    ) -> Result<()> {
        let descriptor = MessageDescriptor::decode(bytes)?;
        let frames = descriptor.entries().len();
        if flow == TAGS && (frames != 1 || descriptor.header_len > 0) {
            return Err(Malformed("a tag has a header or several frames").into());
        }
        self.decoder.limits.check(
            descriptor.header_len,
            if flow == TAGS { 0 } else { frames },
            descriptor.totals.payload,
        )?;
        let charge = self.charge(
            flow,
            credit::charge(descriptor.contents.len(), frames, descriptor.totals.has_bulk),
        )?;
        let body = self.decoder.unpack(&descriptor, flow == TAGS, whole)?;
        self.stats.received.count(&descriptor.totals);
        self.offered += usize::from(descriptor.totals.has_bulk);
        self.deliver(source, charge, body, later);
        Ok(())
    }

    #[inline]
    fn charge(&mut self, flow: u32, charge: usize) -> Result<usize, Malformed> {
        let account =
            flow_of(&mut self.tag_flow, &mut self.channels, flow).filter(|_| !self.got_goodbye);
        self.credits
            .arrived(&mut account.ok_or(Malformed("data came after a goodbye"))?.window, charge)?;
        Ok(charge)
    }
}

impl Decoder {
    pub(super) fn new(connection: u32, config: &Config, borrower: Option<Borrower>) -> Self {
        let Config { limits, header_depth, packing, .. } = *config;
        Self { connection, limits, header_depth, packing, sequence: 0, partial: None, borrower }
    }

    /// Lets go of the peer's memory, but for the views that are still held.
    pub(super) fn close(&mut self) {
        (self.partial, self.borrower) = (None, None);
    }

    fn borrow(&mut self, note: Option<LoanId>, len: usize) -> Result<Bytes> {
        let (Some(borrower), Some(note)) = (&mut self.borrower, note) else {
            return Err(Malformed("it lent memory without a ledger").into());
        };
        borrower.view(note, len).map_err(|cause| {
            error!(
                ConnectionLost,
                "cannot map the memory that the peer lent ({cause}); it may have died"
            )
        })
    }

    fn unpack(
        &mut self,
        descriptor: &MessageDescriptor<'_>,
        is_tag: bool,
        whole: Option<&Bytes>,
    ) -> Result<Body> {
        if let (true, Some(note)) = (is_tag, descriptor.notes().next()) {
            return self.borrow(Some(note), descriptor.totals.lent).map(Body::Bytes);
        }
        let separate = descriptor.bulk.separate || !self.packing;
        let contents = keep(descriptor.contents, descriptor.header_len, whole);
        let part = |range: Range<usize>| match separate || range.is_empty() {
            true => aligned_copy(&contents[range], 0),
            false => contents.slice(range),
        };
        let mut end = descriptor.header_len;
        let mut next_inline = |len| {
            let start =
                descriptor.header_len + descriptor::inline_offset(end - descriptor.header_len);
            end = start + len;
            start..end
        };
        let header = part(0..descriptor.header_len);
        let complete = !descriptor.totals.has_bulk && !descriptor.totals.has_device;
        if complete && !is_tag && !separate && descriptor.notes().next().is_none() {
            let frames = collect_small(descriptor.entries().map(|entry| match entry.len {
                0 => Frame::default(),
                len => Frame::Host(contents.slice(next_inline(len))),
            }));
            return Ok(Body::Message(Message::from_parts(header, frames, self.header_depth)));
        }

        let (mut slots, mut notes) =
            (Vec::with_capacity(descriptor.entries().len()), descriptor.notes());
        for entry in descriptor.entries() {
            slots.push(match entry.path {
                FramePath::Inline if entry.len == 0 => Slot::Frame(Frame::default()),
                FramePath::Inline => Slot::Frame(Frame::Host(part(next_inline(entry.len)))),
                FramePath::Lent => Slot::Frame(Frame::Host(self.borrow(notes.next(), entry.len)?)),
                FramePath::Alone | FramePath::NewPack | FramePath::Packed => Slot::Absent,
            });
        }
        if complete {
            let mut frames: Frames = collect_small(slots.into_iter().map(Slot::into_frame));
            return Ok(match is_tag {
                true => Body::Bytes(frames.pop().and_then(Frame::into_host).unwrap_or_default()),
                false => Body::Message(Message::from_parts(header, frames, self.header_depth)),
            });
        }
        let offer = descriptor.totals.has_bulk.then(|| PendingBulk {
            tag: descriptor::bulk_tag(self.connection, descriptor.bulk.transfer),
            bulk: Some(descriptor.bulk),
            segments: descriptor::segments(descriptor.entries()),
        });
        Ok(Body::Unfinished(Box::new(Unfinished {
            header: Message::from_parts(header, Frames::new(), self.header_depth),
            infos: descriptor.entries().map(Entry::info).collect(),
            slots,
            separate,
            offer,
            moving: None,
            fills_buffers: false,
        })))
    }
}

/// `bytes`, to keep, with the one at `offset` aligned.
#[inline]
fn keep(bytes: &[u8], offset: usize, whole: Option<&Bytes>) -> Bytes {
    match whole {
        Some(whole)
            if !bytes.is_empty() && (bytes.as_ptr().addr() + offset).is_multiple_of(HOST_ALIGN) =>
        {
            whole.slice_ref(bytes)
        }
        _ => aligned_copy(bytes, offset),
    }
}
