//! Sending. A send is committed, and its order fixed, when its record is queued; until then,
//! dropping it leaves no trace, and afterwards the connection finishes it.

use std::future::poll_fn;
use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering};
use std::task::{Context, Poll, ready};
use std::time::Instant;

use bytes::Bytes;
use futures::future::Either;
use smallvec::SmallVec;

use super::session::{Commit, Session, WaitFor, flow_of};
use crate::connection::inbox::Source;
use crate::connection::link::{AnyLink, Link};
use crate::memory::{AnyBuffer, Frame, Layout, Lease, Location, Message, SendBuffer, Shape};
use crate::progress::{WaitKey, WaitMode, Waiter, pace};
use crate::protocol::descriptor::{
    self, Bulk, Entry, FramePath, MessageDescriptor, Segment, Totals,
};
use crate::protocol::direct::REPLY;
use crate::protocol::limits::Limits;
use crate::protocol::record::{Record, TAGS};
use crate::protocol::{MemoryKind, credit};
use crate::same_host::Loan;
use crate::transfer::{Carrier, Direction, Transfer, plan};
use crate::{BufferError, Result};

pub(crate) struct Sender {
    link: Arc<Link<Session>>,
    /// The peer's.
    limits: Limits,
    /// How many transfers have been numbered.
    transfers: AtomicU32,
}

/// A message whose frames have their paths.
struct Planned<'a, 'b> {
    header: &'a [u8],
    /// Read only for the entries that are inline.
    frames: &'a [Frame],
    entries: &'b [Entry],
    totals: Totals,
    loans: SmallVec<[Loan<'a>; 1]>,
}

/// What a byte stream keeps between calls of [`Sender::poll_write`].
#[derive(Debug, Default)]
pub(crate) struct PendingWrite {
    key: WaitKey,
    blocked: Option<Instant>,
}

impl Sender {
    pub(super) fn new(link: Arc<Link<Session>>, limits: Limits) -> Self {
        Self { link, limits, transfers: AtomicU32::new(0) }
    }

    pub(super) fn send_tag<B: SendBuffer>(
        &self,
        tag: u64,
        mut buffer: B,
    ) -> impl Future<Output = Result<B, BufferError<B>>> + Send {
        if buffer.host().is_none() {
            // A stream's position is marked now, on the caller's thread.
            let location = buffer.location();
            return Either::Right(Box::pin(self.send_buffer(tag, buffer, location)));
        }
        Either::Left(async move {
            let (bytes, mut loan) = (buffer.host().unwrap_or_default(), None);
            let path = plan::tag(bytes.len(), MemoryKind::Host, || {
                loan = buffer.shared().and_then(|bytes| self.lend(bytes));
                loan.is_some()
            });
            let sent = match (path, loan) {
                (FramePath::Inline, _) => self.send_inline(tag, bytes).await,
                (_, Some(loan)) => self.send_loan(tag, bytes.len(), loan).await,
                (_, None) => {
                    let location = buffer.location();
                    return Box::pin(self.send_buffer(tag, buffer, location)).await;
                }
            };
            pace::proceed().await;
            match sent {
                Ok(()) => Ok(buffer),
                Err(error) => Err(BufferError::new(error, Some(buffer))),
            }
        })
    }

    #[inline]
    fn send_inline(&self, tag: u64, payload: &[u8]) -> impl Future<Output = Result<()>> {
        let mut waiter = Waiter::new(self.link.session(), WaitFor::Credit(TAGS));
        let mut blocked = None;
        poll_fn(move |cx| self.poll_send_inline(cx, tag, payload, &mut waiter, &mut blocked))
    }

    fn poll_send_inline(
        &self,
        cx: &mut Context<'_>,
        tag: u64,
        payload: &[u8],
        waiter: &mut Waiter<'_, Session>,
        blocked: &mut Option<Instant>,
    ) -> Poll<Result<()>> {
        self.limits.check(0, 0, payload.len())?;
        let totals = Totals { payload: payload.len(), ..Totals::default() };
        let commit = Commit { flow: TAGS, charge: credit::charge(payload.len(), 0, false), totals };
        waiter.poll(cx, |session, io, ahead| {
            session.try_commit(io, commit, ahead, blocked, |out| {
                Record::Tag { tag, payload }.encode(out);
                payload.len()
            })
        })
    }

    async fn send_loan(&self, tag: u64, len: usize, loan: Loan<'_>) -> Result<()> {
        self.limits.check(0, 0, len)?;
        let entry = Entry { len, kind: MemoryKind::Host, path: FramePath::Lent };
        let totals = Totals { payload: len, lent: len, ..Totals::default() };
        self.commit(Commit { flow: TAGS, charge: credit::charge(0, 1, false), totals }, |out| {
            Record::TagDescriptor { tag, descriptor: &[] }.encode(out);
            let loans = [loan.id()].into_iter();
            MessageDescriptor::encode(out, self.no_bulk(), &[entry], loans, &[], [].into_iter())
        })
        .await?;
        loan.sent();
        Ok(())
    }

    async fn send_buffer<B: SendBuffer>(
        &self,
        tag: u64,
        buffer: B,
        location: Location,
    ) -> Result<B, BufferError<B>> {
        let (lease, from) = Lease::new(buffer, location);
        let sent = pace::after(self.send_any(tag, from)).await;
        lease.finish(sent).map(|(buffer, ())| buffer)
    }

    async fn send_any(&self, tag: u64, from: AnyBuffer) -> Result<()> {
        let shape @ Shape { len, kind, .. } = from.shape();
        let entry = Entry { len, kind, path: plan::tag(len, kind, || false) };
        if let Some(bytes) = (entry.path == FramePath::Inline).then(|| from.to_vec()).flatten() {
            return self.send_inline(tag, &bytes).await;
        }
        let mut totals = Totals::default();
        totals.add(entry);
        let planned =
            Planned { header: &[], frames: &[], entries: &[entry], totals, loans: SmallVec::new() };
        self.send_planned(Source::Tag(tag), planned, |_| shape, |_| Layout::whole(from.clone()))
            .await
    }

    pub(crate) async fn send_message(&self, channel: u32, message: Message) -> Result<()> {
        let (header, frames, mut loans) = (message.raw_header(), message.frames(), SmallVec::new());
        let lend = |index: usize| {
            let loan = frames[index].as_host().and_then(|bytes| self.lend(bytes.clone()));
            loan.map(|loan| loans.push(loan)).is_some()
        };
        let (entries, totals) =
            plan::message(&self.link.route().link, frames.iter().map(Frame::shape), lend);
        let planned = Planned { header, frames, entries: &entries, totals, loans };
        let (shape, lay_out) =
            (|index: usize| frames[index].shape(), |one: &_| message.layout(one));
        let sent = self.send_planned(Source::Channel(channel), planned, shape, lay_out).await;
        pace::proceed().await;
        sent
    }

    /// `shape` describes a frame by its index, and `lay_out` gives the memory of a segment.
    async fn send_planned(
        &self,
        to: Source,
        Planned { header, frames, entries, totals, loans }: Planned<'_, '_>,
        shape: impl Fn(usize) -> Shape,
        lay_out: impl Fn(&Segment) -> Layout,
    ) -> Result<()> {
        let flow = flow_of(to);
        let counted = if flow == TAGS { 0 } else { entries.len() };
        self.limits.check(header.len(), counted, totals.payload)?;
        if totals.has_device {
            self.link.check_device_route()?;
        }
        let (bulk, transfer) = match totals.has_bulk {
            true => self.prepare(entries, shape, lay_out).map(|(bulk, one)| (bulk, Some(one)))?,
            false => (self.no_bulk(), None),
        };
        let charge = credit::charge(header.len() + totals.inline, entries.len(), totals.has_bulk);
        self.commit(Commit { flow, charge, totals }, |out| {
            match to {
                Source::Tag(tag) => Record::TagDescriptor { tag, descriptor: &[] }.encode(out),
                Source::Channel(channel) => {
                    Record::Message { channel, descriptor: &[] }.encode(out)
                }
            }
            let inline =
                entries.iter().zip(frames).filter(|(entry, _)| entry.path == FramePath::Inline);
            let inline = inline.filter_map(|(_, frame)| Some(&frame.as_host()?[..]));
            MessageDescriptor::encode(
                out,
                bulk,
                entries,
                loans.iter().map(Loan::id),
                header,
                inline,
            )
        })
        .await?;
        loans.into_iter().for_each(Loan::sent);
        match transfer {
            Some(transfer) => self.link.send_bulk(transfer).await,
            None => Ok(()),
        }
    }

    /// Numbers a transfer, and takes the memory that it needs.
    fn prepare(
        &self,
        entries: &[Entry],
        shape: impl Fn(usize) -> Shape,
        lay_out: impl Fn(&Segment) -> Layout,
    ) -> Result<(Bulk, Box<Transfer>)> {
        let (route, segments) = (self.link.route(), descriptor::segments(entries.iter().copied()));
        let bulk = Bulk {
            transfer: self.transfers.fetch_add(1, Ordering::Relaxed) & !REPLY,
            separate: !self.link.resources().config().packing,
            ..plan::bulk(&route.link, &segments, shape)
        };
        let memory = segments.iter().map(|segment| (lay_out(segment), segment.kind)).collect();
        let tag = descriptor::bulk_tag(route.their_id, bulk.transfer);
        let transfer = Transfer::new(&*self.link, Direction::Send, tag, memory, Some(bulk))?;
        Ok((bulk, Box::new(transfer)))
    }

    #[inline]
    fn no_bulk(&self) -> Bulk {
        let separate = !self.link.resources().config().packing;
        Bulk { separate, ..plan::no_bulk(&self.link.route().link) }
    }

    #[inline(always)]
    fn lend(&self, bytes: Bytes) -> Option<Loan<'_>> {
        self.link.route().ledger.as_ref()?.lend(bytes)
    }

    /// Waits for credit, and then queues the record that `encode` appends.
    #[inline]
    fn commit(
        &self,
        commit: Commit,
        encode: impl Fn(&mut Vec<u8>) -> usize,
    ) -> impl Future<Output = Result<()>> {
        let mut blocked = None;
        self.link.session().wait(WaitFor::Credit(commit.flow), move |session, io, ahead| {
            session.try_commit(io, commit, ahead, &mut blocked, &encode)
        })
    }

    pub(crate) fn open_channel(&self, header: &[u8]) -> Result<u32> {
        self.limits.check(header.len(), 0, 0)?;
        self.link.session().with(|session, io| session.open_channel(io, header))
    }

    /// Sends some of `bytes` as a message with one inline frame, and says how much.
    pub(crate) fn poll_write(
        &self,
        cx: &mut Context<'_>,
        channel: u32,
        PendingWrite { key, blocked }: &mut PendingWrite,
        bytes: &[u8],
    ) -> Poll<Result<usize>> {
        // A byte stream has one writer, which nobody can overtake.
        ready!(pace::poll_proceed(cx));
        let len = bytes.len().min(plan::longest_write()).min(self.limits.message_size.max(1));
        self.limits.check(0, 1, len)?;
        let entry = Entry { len, kind: MemoryKind::Host, path: FramePath::Inline };
        let encode = |out: &mut Vec<u8>| {
            Record::Message { channel, descriptor: &[] }.encode(out);
            let inline = [&bytes[..len]].into_iter();
            MessageDescriptor::encode(out, self.no_bulk(), &[entry], [].into_iter(), &[], inline)
        };
        let totals = Totals { payload: len, ..Totals::default() };
        let commit = Commit { flow: channel, charge: credit::charge(len, 1, false), totals };
        let (session, reason) = (self.link.session(), WaitFor::Credit(channel));
        let sent = session.poll_wait(cx, reason, WaitMode::Glance, key, |session, io, ahead| {
            session.try_commit(io, commit, ahead, blocked, encode)
        });
        sent.map_ok(|()| len)
    }

    pub(crate) fn stop_writing(&self, channel: u32, write: &mut PendingWrite) {
        self.link.session().leave(WaitFor::Credit(channel), &mut write.key);
    }
}
