//! From a Rust peer's active messages to whole records, and from those to what a receiver takes.

use std::ops::Range;

use bytes::{Bytes, BytesMut};

use crate::connection::config::Config;
use crate::connection::delivery::{Body, PendingBulk, Slot, Unfinished, padded_frames};
use crate::memory::{
    Frame, Frames, HOST_ALIGN, Message, aligned_buffer, aligned_copy, collect_small,
};
use crate::protocol::descriptor::{self, Buffered, Entry, FramePath, MessageDescriptor};
use crate::protocol::limits::Limits;
use crate::protocol::record::Record;
use crate::protocol::{LoanId, Malformed, credit};
use crate::same_host::Borrower;
use crate::{Result, error};

pub(super) struct Decoder {
    connection: u32,
    limits: Limits,
    header_depth: usize,
    packing: bool,
    /// The host pool has a limit, which long messages must count against.
    pool_is_limited: bool,
    sequence: u8,
    /// A record in pieces, and its full length.
    partial: Option<(BytesMut, usize)>,
    borrower: Option<Borrower>,
}

/// What an active message amounts to.
pub(super) enum Assembled<'a> {
    /// It was a piece of a record, and more are to come.
    Nothing,
    One(Record<'a>),
    /// It was the last piece of this record.
    Joined(Bytes),
}

impl Decoder {
    pub(super) fn new(connection: u32, config: &Config, borrower: Option<Borrower>) -> Self {
        let Config { limits, header_depth, packing, .. } = *config;
        let pool_is_limited = config.host_pool.has_max_size();
        Self {
            connection,
            limits,
            header_depth,
            packing,
            pool_is_limited,
            sequence: 0,
            partial: None,
            borrower,
        }
    }

    /// Lets go of the peer's memory, but for the views that are still held.
    pub(super) fn close(&mut self) {
        (self.partial, self.borrower) = (None, None);
    }

    #[inline(always)]
    pub(super) fn assemble<'a>(
        &mut self,
        sequence: u8,
        bytes: &'a [u8],
    ) -> Result<Assembled<'a>, Malformed> {
        if sequence != std::mem::replace(&mut self.sequence, sequence.wrapping_add(1)) {
            return Err(Malformed("a record is missing or out of order"));
        }
        match (Record::decode(bytes)?, &self.partial) {
            (Record::First { len, align, bytes }, None)
                if len as usize <= self.limits.longest_record() =>
            {
                self.partial = Some((aligned_buffer(len as usize, align.into()), len as usize));
                self.add_piece(bytes)
            }
            (Record::More { bytes }, Some(_)) => self.add_piece(bytes),
            (record, None) => Ok(Assembled::One(record)),
            (_, Some(_)) => Err(Malformed("a record's pieces stop short")),
        }
    }

    fn add_piece(&mut self, bytes: &[u8]) -> Result<Assembled<'static>, Malformed> {
        let Some((mut whole, len)) = self.partial.take() else { return Ok(Assembled::Nothing) };
        if bytes.len() > len - whole.len() {
            return Err(Malformed("a record's pieces overrun it"));
        }
        whole.extend_from_slice(bytes);
        if whole.len() == len {
            return Ok(Assembled::Joined(whole.freeze()));
        }
        self.partial = Some((whole, len));
        Ok(Assembled::Nothing)
    }

    /// Checks what has arrived against this side's limits.
    #[inline]
    pub(super) fn check(&self, header: usize, frames: usize, payload: usize) -> Result<()> {
        self.limits.check(header, frames, payload)
    }

    /// A message with no frames.
    pub(super) fn header(&self, bytes: Bytes) -> Message {
        Message::from_parts(bytes, Frames::new(), self.header_depth)
    }

    /// `whole` holds the record's bytes, if they are already ours to keep.
    pub(super) fn unpack(
        &mut self,
        message: &MessageDescriptor<'_>,
        is_tag: bool,
        whole: Option<&Bytes>,
    ) -> Result<Body> {
        let MessageDescriptor { bulk, header_len, totals, .. } = *message;
        if let (true, Some(loan)) = (is_tag, message.loans().next()) {
            return self.borrow(Some(loan), totals.lent).map(Body::Bytes);
        }
        let separate = bulk.separate || !self.packing;
        if message.buffered.is_some() || credit::eager(&totals) > 0 {
            return self.unpack_eager(message, is_tag, separate, whole);
        }
        let contents = keep(message.contents, header_len, whole);
        let part = |range: Range<usize>| match separate || range.is_empty() {
            true => aligned_copy(&contents[range], 0),
            false => contents.slice(range),
        };
        let mut end = header_len;
        let mut next_inline = |len| {
            let start = header_len + descriptor::inline_offset(end - header_len);
            end = start + len;
            start..end
        };
        let header = part(0..header_len);
        let complete = !totals.has_bulk && !totals.has_device;
        if complete && !is_tag && !separate && message.loans().next().is_none() {
            let frames = collect_small(message.entries().map(|entry| match entry.len {
                0 => Frame::default(),
                len => Frame::Host(contents.slice(next_inline(len))),
            }));
            return Ok(Body::Message(Message::from_parts(header, frames, self.header_depth)));
        }

        let (mut slots, mut loans) = (Vec::with_capacity(message.entries().len()), message.loans());
        for entry in message.entries() {
            slots.push(match entry.path {
                FramePath::Inline if entry.len == 0 => Slot::Frame(Frame::default()),
                FramePath::Inline => Slot::Frame(Frame::Host(part(next_inline(entry.len)))),
                FramePath::Lent => Slot::Frame(Frame::Host(self.borrow(loans.next(), entry.len)?)),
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
        let pending = totals.has_bulk.then(|| PendingBulk {
            tag: descriptor::bulk_tag(self.connection, bulk.transfer),
            bulk: Some(bulk),
            segments: descriptor::segments(message.entries()),
        });
        let infos = message.entries().map(Entry::info).collect();
        Ok(Body::Unfinished(Unfinished::new(self.header(header), infos, slots, pending)))
    }

    fn unpack_eager(
        &self,
        message: &MessageDescriptor<'_>,
        is_tag: bool,
        separate: bool,
        whole: Option<&Bytes>,
    ) -> Result<Body> {
        let (header, rest) = message.contents.split_at(message.header_len);
        let inline = match (message.buffered, &self.borrower) {
            (None, _) if message.totals.is_all_inline() => Some(keep(rest, 0, whole)),
            (Some(place), Some(borrower)) => borrower.buffered(place, message.totals.inline),
            _ => None,
        };
        let inline = inline.ok_or(Malformed("an eager message is not where it should be"))?;
        let transient = message.buffered.is_some() || self.pool_is_limited || (separate && !is_tag);
        if is_tag && !transient {
            return Ok(Body::Bytes(inline));
        }
        let frames = padded_frames(&inline, message.entries().map(|entry| entry.len));
        let message = Message::from_parts(aligned_copy(header, 0), frames, self.header_depth);
        Ok(if transient { Body::Transient(message, separate) } else { Body::Message(message) })
    }

    /// Lets the receiver keep a message where it lies in the peer's send buffer. The last quarter of
    /// that is always copied out of, so that messages that are kept cannot use it all up.
    pub(super) fn leave_in_place(&self, place: Buffered, len: usize, body: Body) -> Body {
        let is_low = place.offset as usize + len <= self.limits.eager_budget() / 4 * 3;
        match body {
            Body::Transient(message, false) if is_low && !self.pool_is_limited => {
                Body::Message(message)
            }
            body => body,
        }
    }

    /// Shows a peer on this host that this side is polling for the message that has this `mark`.
    #[inline]
    pub(super) fn beat(&self, mark: u32) {
        self.borrower.iter().for_each(|borrower| borrower.beat(mark));
    }

    fn borrow(&mut self, loan: Option<LoanId>, len: usize) -> Result<Bytes> {
        let (Some(borrower), Some(loan)) = (&mut self.borrower, loan) else {
            return Err(Malformed("it lent memory without a ledger").into());
        };
        borrower.view(loan, len).map_err(|cause| {
            error!(
                ConnectionLost from cause,
                "cannot map the memory that the peer lent ({cause}); it may have died"
            )
        })
    }
}

/// `bytes`, to keep, with the one at `offset` aligned.
#[inline]
pub(super) fn keep(bytes: &[u8], offset: usize, whole: Option<&Bytes>) -> Bytes {
    match whole {
        Some(whole)
            if !bytes.is_empty() && (bytes.as_ptr().addr() + offset).is_multiple_of(HOST_ALIGN) =>
        {
            whole.slice_ref(bytes)
        }
        _ => aligned_copy(bytes, offset),
    }
}
