//! Acting on a Rust peer's records. This runs inside UCX's progress call.

use std::ops::Range;

use bytes::{Bytes, BytesMut};

use super::Config;
use super::delivery::{Body, Consignment, Offer, Slot, TINY};
use super::session::{Session, lane_of};
use super::wait::Source;
use crate::memory::{Borrower, HOST_ALIGN, aligned_buffer, aligned_copy};
use crate::message::{Frames, collect_small};
use crate::protocol::limits::Limits;
use crate::protocol::parcel::{self, Entry, INLINE, Parcel, Route, Totals};
use crate::protocol::record::{self, Record, TAGS};
use crate::protocol::{LoanNote, Malformed, credit};
use crate::ucp::Later;
use crate::{Frame, Message, Result, error};

/// What it takes to turn active messages into deliveries.
pub(super) struct Intake {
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
    pub(super) fn arrive(&mut self, sequence: u8, record: &[u8], later: &mut Later) {
        if self.failure.is_some() {
            // Both sides may have aborted, and each waits to hear from the other.
            self.got_abort |= Record::decode(record) == Ok(Record::Abort);
            self.watchers.wake_all(later);
        } else if let Err(error) = self.assemble(sequence, record, later) {
            self.fail(error, later);
        }
    }

    #[inline]
    fn assemble(&mut self, sequence: u8, record: &[u8], later: &mut Later) -> Result<()> {
        let intake = &mut self.intake;
        if sequence != std::mem::replace(&mut intake.sequence, sequence.wrapping_add(1)) {
            return Err(Malformed("a record is missing or out of order").into());
        }
        let ((mut whole, len), bytes) = match (Record::decode(record)?, intake.partial.take()) {
            (Record::First { len, align, bytes }, None)
                if len as usize <= intake.limits.longest_record() =>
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
            intake.partial = Some((whole, len));
            return Ok(());
        }
        let whole = whole.freeze();
        self.act(Record::decode(&whole)?, Some(&whole), later)
    }

    fn act_on_each(&mut self, mut records: &[u8], later: &mut Later) -> Result<()> {
        while !records.is_empty() && self.failure.is_none() {
            self.act(Record::decode(record::unbatch(&mut records)?)?, None, later)?;
        }
        Ok(())
    }

    /// `whole` holds the record's bytes, if they are already ours to keep.
    #[inline(always)]
    fn act(&mut self, record: Record<'_>, whole: Option<&Bytes>, later: &mut Later) -> Result<()> {
        match record {
            Record::Tag { tag, payload } if payload.len() <= INLINE => {
                self.intake.limits.check(0, 0, payload.len())?;
                let charge = self.charge(TAGS, credit::charge(payload.len(), 0, false))?;
                self.stats.received.count(&Totals { payload: payload.len(), ..Totals::default() });
                if payload.len() <= TINY {
                    self.deliver_tiny(tag, charge, payload, later);
                } else {
                    self.deliver_copy(tag, charge, payload, whole, later);
                }
                Ok(())
            }
            Record::TagParcel { tag, parcel } => {
                self.parcel(Source::Tag(tag), TAGS, parcel, whole, later)
            }
            Record::Message { channel, parcel } => {
                self.channels.check_arrival(channel)?;
                self.parcel(Source::Channel(channel), channel, parcel, whole, later)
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
        later: &mut Later,
    ) {
        self.deliver(Source::Tag(tag), charge, Body::Bytes(keep(payload, 0, whole)), later);
    }

    fn control(&mut self, record: Record<'_>, later: &mut Later) -> Result<()> {
        match record {
            Record::Open { channel, header } => {
                self.intake.limits.check(header.len(), 0, 0)?;
                let header = Message::from_parts(
                    Bytes::copy_from_slice(header),
                    Frames::new(),
                    self.intake.header_depth,
                );
                let charge = credit::charge(header.raw_header().len(), 0, false);
                self.channels.opened_by_peer(channel, header, later)?;
                self.charge(channel, charge)?;
            }
            Record::Credit { lane, window, connection } => {
                let account = lane_of(&mut self.tag_lane, &mut self.channels, lane);
                self.credits.refund(
                    account.map(|account| &mut account.window),
                    window,
                    connection,
                )?;
                for lane in self.crowded_out.drain().chain([lane]) {
                    if let Some(account) = lane_of(&mut self.tag_lane, &mut self.channels, lane) {
                        account.senders.wake(0, later);
                    }
                }
            }
            Record::Blocked { lane } => {
                if let Some(account) = lane_of(&mut self.tag_lane, &mut self.channels, lane)
                    && let Some((window, connection)) = self.credits.blocked(&mut account.window)
                {
                    self.outbox.queue(Record::Credit { lane, window, connection });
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

    fn parcel(
        &mut self,
        source: Source,
        lane: u32,
        bytes: &[u8],
        whole: Option<&Bytes>,
        later: &mut Later,
    ) -> Result<()> {
        let parcel = Parcel::decode(bytes)?;
        let frames = parcel.entries().len();
        if lane == TAGS && (frames != 1 || parcel.header_len > 0) {
            return Err(Malformed("a tag has a header or several frames").into());
        }
        self.intake.limits.check(
            parcel.header_len,
            if lane == TAGS { 0 } else { frames },
            parcel.totals.payload,
        )?;
        let charge = self
            .charge(lane, credit::charge(parcel.contents.len(), frames, parcel.totals.has_bulk))?;
        let body = self.intake.unpack(&parcel, lane == TAGS, whole)?;
        self.stats.received.count(&parcel.totals);
        self.offered += usize::from(parcel.totals.has_bulk);
        self.deliver(source, charge, body, later);
        Ok(())
    }

    #[inline]
    fn charge(&mut self, lane: u32, charge: usize) -> Result<usize, Malformed> {
        let account =
            lane_of(&mut self.tag_lane, &mut self.channels, lane).filter(|_| !self.got_goodbye);
        self.credits
            .arrived(&mut account.ok_or(Malformed("data came after a goodbye"))?.window, charge)?;
        Ok(charge)
    }
}

impl Intake {
    pub(super) fn new(connection: u32, config: &Config, borrower: Option<Borrower>) -> Self {
        let Config { limits, header_depth, packing, .. } = *config;
        Self { connection, limits, header_depth, packing, sequence: 0, partial: None, borrower }
    }

    /// Lets go of the peer's memory, but for the views that are still held.
    pub(super) fn close(&mut self) {
        (self.partial, self.borrower) = (None, None);
    }

    fn borrow(&mut self, note: Option<LoanNote>, len: usize) -> Result<Bytes> {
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

    fn unpack(&mut self, parcel: &Parcel<'_>, is_tag: bool, whole: Option<&Bytes>) -> Result<Body> {
        if let (true, Some(note)) = (is_tag, parcel.notes().next()) {
            return self.borrow(Some(note), parcel.totals.lent).map(Body::Bytes);
        }
        let separate = parcel.bulk.separate || !self.packing;
        let contents = keep(parcel.contents, parcel.header_len, whole);
        let part = |range: Range<usize>| match separate || range.is_empty() {
            true => aligned_copy(&contents[range], 0),
            false => contents.slice(range),
        };
        let mut end = parcel.header_len;
        let mut next_inline = |len| {
            let start = parcel.header_len + parcel::inline_offset(end - parcel.header_len);
            end = start + len;
            start..end
        };
        let header = part(0..parcel.header_len);
        let complete = !parcel.totals.has_bulk && !parcel.totals.has_device;
        if complete && !is_tag && !separate && parcel.notes().next().is_none() {
            let frames = collect_small(parcel.entries().map(|entry| match entry.len {
                0 => Frame::default(),
                len => Frame::Host(contents.slice(next_inline(len))),
            }));
            return Ok(Body::Message(Message::from_parts(header, frames, self.header_depth)));
        }

        let (mut slots, mut notes) = (Vec::with_capacity(parcel.entries().len()), parcel.notes());
        for entry in parcel.entries() {
            slots.push(match entry.route {
                Route::Inline if entry.len == 0 => Slot::Frame(Frame::default()),
                Route::Inline => Slot::Frame(Frame::Host(part(next_inline(entry.len)))),
                Route::Lent => Slot::Frame(Frame::Host(self.borrow(notes.next(), entry.len)?)),
                Route::Alone | Route::NewPack | Route::Packed => Slot::Absent,
            });
        }
        if complete {
            let mut frames: Frames = collect_small(slots.into_iter().map(Slot::into_frame));
            return Ok(match is_tag {
                true => Body::Bytes(frames.pop().and_then(Frame::into_host).unwrap_or_default()),
                false => Body::Message(Message::from_parts(header, frames, self.header_depth)),
            });
        }
        let offer = parcel.totals.has_bulk.then(|| Offer {
            tag: parcel::bulk_tag(self.connection, parcel.bulk.transfer),
            bulk: Some(parcel.bulk),
            segments: parcel::segments(parcel.entries()),
        });
        Ok(Body::Consignment(Box::new(Consignment {
            header: Message::from_parts(header, Frames::new(), self.header_depth),
            infos: parcel.entries().map(Entry::info).collect(),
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
