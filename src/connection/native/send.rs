//! Sending. A send is committed, and its order fixed, when its record is queued; until then,
//! dropping it leaves no trace, and afterwards the connection finishes it.

use std::future::poll_fn;
use std::iter::{empty, once};
use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering};
use std::task::{Context, Poll, ready};
use std::time::Duration;

use bytes::{BufMut, Bytes};
use futures::future::Either;
use smallvec::SmallVec;

use super::outbox::Outbox;
use super::queues::Commit;
use super::session::Session;
use super::waiting::WaitFor;
use crate::connection::inbox::Source;
use crate::connection::link::{AnyLink, Link};
use crate::memory::{AnyBuffer, Frame, Layout, Lease, Location, Message, SendBuffer, Shape};
use crate::progress::{Io, WaitKey, WaitMode, Waiter, pace};
use crate::protocol::descriptor::{
    self, Buffered, Bulk, Entry, FramePath, INLINE, MessageDescriptor, Segment, Totals,
};
use crate::protocol::direct::Direct;
use crate::protocol::limits::Limits;
use crate::protocol::record::Record;
use crate::protocol::{MemoryKind, credit};
use crate::same_host::{DeviceLoan, Loan, Room};
use crate::transfer::plan::{self, Eager};
use crate::transfer::{ByKind, Carrier, Transfer, Transport};
use crate::ucp::Worker;
use crate::{BufferError, Result};

pub(crate) struct Sender {
    link: Arc<Link<Session>>,
    /// The peer's.
    limits: Limits,
    /// How many messages have gone since one was last found to be awaited.
    unawaited: AtomicU32,
}

/// A message whose frames have their paths.
struct Planned<'a, I> {
    to: Source,
    header: &'a [u8],
    entries: &'a [Entry],
    totals: Totals,
    /// The frames that are inline.
    inline: I,
}

/// Where a message's inline frames wait for their receiver, if they need more than credit.
enum Eagerly<'a> {
    No,
    Buffered(Room<'a>),
    InRecord(Budget<'a>),
}

/// Part of the peer's budget for eager messages. Dropping it gives back what is left.
struct Budget<'a> {
    link: &'a Link<Session>,
    len: usize,
}

impl Drop for Budget<'_> {
    fn drop(&mut self) {
        if self.len > 0 {
            let _ = self
                .link
                .session()
                .with(|session, _| session.queues().flows().release_eager(self.len));
        }
    }
}

impl Sender {
    pub(super) fn new(link: Arc<Link<Session>>, limits: Limits) -> Self {
        Self { link, limits, unawaited: AtomicU32::new(0) }
    }

    pub(super) fn send_tag<B: SendBuffer>(
        &self,
        tag: u64,
        mut buffer: B,
    ) -> impl Future<Output = Result<B, BufferError<B>>> + Send {
        if buffer.host().is_none() {
            // A stream's position is marked now, on the caller's thread.
            let location = buffer.location();
            return Either::Right(Box::pin(self.send_buffer(tag, buffer, location, true)));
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
                (_, None) => match self.eagerly(Source::Tag(tag), bytes.len()) {
                    Eagerly::No => {
                        let location = buffer.location();
                        return Box::pin(self.send_buffer(tag, buffer, location, false)).await;
                    }
                    room => {
                        Box::pin(self.send_eagerly(Source::Tag(tag), &[], once(bytes), room)).await
                    }
                },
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
        let mut waiter = self.waiter(Source::Tag(tag));
        poll_fn(move |cx| self.poll_send_inline(cx, tag, payload, &mut waiter))
    }

    fn poll_send_inline(
        &self,
        cx: &mut Context<'_>,
        tag: u64,
        payload: &[u8],
        waiter: &mut Waiter<'_, Session>,
    ) -> Poll<Result<()>> {
        self.limits.check(0, 0, payload.len())?;
        let totals = Totals { payload: payload.len(), ..Totals::default() };
        let charge = credit::charge(payload.len(), 0, false);
        let commit = Commit { to: Source::Tag(tag), charge, totals, transfer: 0 };
        waiter.poll(cx, |session, io, ahead| {
            session.queues().try_commit(io, commit, ahead, |outbox, worker| {
                let encode = |out: &mut _| Record::Tag { tag, payload: &[] }.encode(out);
                outbox.send(worker, encode, once(payload), payload.len());
            })
        })
    }

    async fn send_loan(&self, tag: u64, len: usize, loan: Loan<'_>) -> Result<()> {
        let entries = &[Entry { len, kind: MemoryKind::Host, path: FramePath::Lent }];
        let totals = Totals { payload: len, lent: len, ..Totals::default() };
        let planned =
            Planned { to: Source::Tag(tag), header: &[], entries, totals, inline: empty() };
        self.check(&planned)?;
        self.commit(
            self.waiter(planned.to),
            &planned,
            self.no_bulk(),
            std::slice::from_ref(&loan),
            None,
        )
        .await?;
        loan.sent();
        Ok(())
    }

    /// It `may_be_eager` unless that has been tried.
    async fn send_buffer<B: SendBuffer>(
        &self,
        tag: u64,
        buffer: B,
        location: Location,
        may_be_eager: bool,
    ) -> Result<B, BufferError<B>> {
        let frozen = buffer.frozen().map(Frame::Device);
        let (lease, from) = Lease::new(buffer, location);
        let sent = pace::after(self.send_any(Source::Tag(tag), from, frozen, may_be_eager)).await;
        lease.finish(sent).map(|(buffer, ())| buffer)
    }

    /// `frozen` is the same memory, if that is on a GPU and can outlive the send.
    async fn send_any(
        &self,
        to: Source,
        from: AnyBuffer,
        frozen: Option<Frame>,
        may_be_eager: bool,
    ) -> Result<()> {
        let shape @ Shape { len, kind, .. } = from.shape();
        let entry = Entry { len, kind, path: plan::tag(len, kind, || false) };
        let on_host = kind == MemoryKind::Host;
        let eagerly = if on_host && may_be_eager { self.eagerly(to, len) } else { Eagerly::No };
        if on_host && (entry.path == FramePath::Inline || !matches!(eagerly, Eagerly::No)) {
            let bytes = from.contiguous().unwrap_or_default();
            return match (to, eagerly) {
                (Source::Tag(tag), Eagerly::No) => self.send_inline(tag, &bytes).await,
                (_, eagerly) => self.send_eagerly(to, &[], once(&*bytes), eagerly).await,
            };
        }
        let mut totals = Totals::default();
        totals.add(entry);
        let planned = Planned { to, header: &[], entries: &[entry], totals, inline: empty() };
        let lay_out = |_: &Segment| Layout::whole(from.clone());
        self.send_planned(planned, SmallVec::new(), frozen.as_slice(), |_| shape, lay_out).await
    }

    pub(crate) async fn send_message(&self, channel: u32, message: Message) -> Result<()> {
        let (to, header, frames) =
            (Source::Channel(channel), message.raw_header(), message.frames());
        let mut loans = SmallVec::new();
        let lend = |index: usize| {
            let loan = frames[index].as_host().and_then(|bytes| self.lend(bytes.clone()));
            loan.map(|loan| loans.push(loan)).is_some()
        };
        let (entries, totals) =
            plan::message(&self.link.route().link, frames.iter().map(Frame::shape), lend);
        let eagerly = match totals {
            Totals { has_bulk: true, has_device: false, lent: 0, .. } => {
                self.eagerly(to, descriptor::padded_len(frames.iter().map(Frame::len)))
            }
            _ => Eagerly::No,
        };
        let sent = if let Eagerly::No = eagerly {
            let inline = entries.iter().zip(frames).filter_map(inline_bytes);
            let planned = Planned { to, header, entries: &entries, totals, inline };
            if totals.has_bulk || totals.lent > 0 {
                // Boxed, so that a small message has a small future to move about.
                let shape = |index: usize| frames[index].shape();
                Box::pin(
                    self.send_planned(planned, loans, frames, shape, |segment| {
                        message.layout(segment)
                    }),
                )
                .await
            } else {
                self.check(&planned)?;
                self.commit(self.waiter(to), &planned, self.no_bulk(), &[], None).await
            }
        } else {
            let contiguous = message.contiguous();
            let frames = contiguous.frames();
            Box::pin(self.send_eagerly(to, header, frames.iter().filter_map(host_bytes), eagerly))
                .await
        };
        pace::proceed().await;
        sent
    }

    /// Takes the room that host frames of `len` bytes in all need, if they are best sent eagerly.
    #[inline(always)]
    fn eagerly(&self, to: Source, len: usize) -> Eagerly<'_> {
        let route = self.link.route();
        let room = match plan::eager(&route.link, len, |patience| self.is_awaited(to, patience)) {
            Eager::No => None,
            Eager::Buffered => {
                route.ledger.as_ref().and_then(|own| own.room(len)).map(Eagerly::Buffered)
            }
            Eager::InRecord => {
                let fits = self
                    .link
                    .session()
                    .with(|session, _| session.queues().flows().reserve_eager(len));
                fits.then(|| Eagerly::InRecord(Budget { link: &self.link, len }))
            }
        };
        room.unwrap_or(Eagerly::No)
    }

    /// Whether the peer is polling for the next message. Finding that it is not takes a while, so with
    /// a peer that has not been doing so, most messages do not ask.
    fn is_awaited(&self, to: Source, patience: Duration) -> bool {
        let unawaited = self.unawaited.fetch_add(1, Ordering::Relaxed);
        let ledger = self.link.route().ledger.as_ref();
        let Some(ledger) = ledger.filter(|_| unawaited < 4 || unawaited.is_multiple_of(8)) else {
            return false;
        };
        let mark = self.link.session().with(|session, _| session.queues().next_mark(to));
        // A peer that awaited the last message may still be finishing a direct copy of its own.
        let awaited = ledger.is_awaited(mark, patience * if unawaited == 0 { 3 } else { 1 });
        if awaited {
            self.unawaited.store(0, Ordering::Relaxed);
        }
        awaited
    }

    async fn send_eagerly<'a>(
        &self,
        to: Source,
        header: &[u8],
        frames: impl Iterator<Item = &'a [u8]> + Clone,
        mut eagerly: Eagerly<'_>,
    ) -> Result<()> {
        let (entries, mut totals) =
            (plan::all_inline(frames.clone().map(<[u8]>::len)), Totals::default());
        entries.iter().for_each(|&entry| totals.add(entry));
        let planned = Planned { to, header, entries: &entries, totals, inline: frames };
        self.check(&planned)?;
        let buffered = fill(&mut eagerly, planned.inline.clone());
        self.commit(self.waiter(planned.to), &planned, self.no_bulk(), &[], buffered).await?;
        match eagerly {
            Eagerly::No => {}
            Eagerly::Buffered(room) => room.sent(),
            Eagerly::InRecord(mut budget) => budget.len = 0,
        }
        pace::copied(totals.inline);
        Ok(())
    }

    /// `shape` describes a frame by its index, and `lay_out` gives the memory of a segment. `frozen`
    /// has all the frames, or none if they cannot be lent.
    async fn send_planned<'a>(
        &self,
        planned: Planned<'_, impl Iterator<Item = &'a [u8]> + Clone>,
        loans: SmallVec<[Loan<'_>; 1]>,
        frozen: &[Frame],
        shape: impl Fn(usize) -> Shape,
        lay_out: impl Fn(&Segment) -> Layout,
    ) -> Result<()> {
        self.check(&planned)?;
        let (mut waiter, mut bulk, mut transfer) = (self.waiter(planned.to), self.no_bulk(), None);
        if planned.totals.has_bulk {
            // A send that is held back takes no staging memory meanwhile.
            let Commit { to, charge, .. } = planned.commit(bulk);
            let mut has_turn = |session: &mut Session, _: &mut Io<'_>, ahead| {
                session.queues().could_commit(to, charge, ahead)
            };
            poll_fn(|cx| waiter.poll_and_stay(cx, &mut has_turn)).await?;
            let prepared =
                self.prepare(planned.entries, &planned.totals, frozen, shape, lay_out)?;
            (bulk, transfer) = (prepared.0, Some(prepared.1));
        }
        self.commit(waiter, &planned, bulk, &loans, None).await?;
        loans.into_iter().for_each(Loan::sent);
        match transfer {
            Some(transfer) => self.link.send_bulk(transfer).await,
            None => Ok(()),
        }
    }

    #[inline]
    fn check<I>(&self, planned: &Planned<'_, I>) -> Result<()> {
        let frames = if let Source::Tag(_) = planned.to { 0 } else { planned.entries.len() };
        self.limits.check(planned.header.len(), frames, planned.totals.payload)?;
        if planned.totals.has_device { self.link.check_device_route() } else { Ok(()) }
    }

    /// Numbers a transfer, and takes the memory that it needs.
    fn prepare(
        &self,
        entries: &[Entry],
        totals: &Totals,
        frozen: &[Frame],
        shape: impl Fn(usize) -> Shape,
        lay_out: impl Fn(&Segment) -> Layout,
    ) -> Result<(Bulk, Box<Transfer>)> {
        let (route, segments) = (self.link.route(), descriptor::segments(entries.iter().copied()));
        let mut bulk = Bulk {
            transfer: route.next_transfer(),
            separate: !self.link.resources().config().packing,
            ..plan::bulk(&route.device_link(), &segments, shape)
        };
        let mut loan = None;
        if totals.on_device > 0 {
            self.send_probe();
            loan = bulk.direct.and_then(|_| self.lend_device(&segments, frozen));
            bulk.direct = loan.as_ref().map(|_| Direct::LENDS).or(bulk.direct);
        }
        let memory = || segments.iter().map(|segment| (lay_out(segment), segment.kind)).collect();
        let tag = descriptor::bulk_tag(route.their_id, bulk.transfer);
        let (bulk, mut transfer) =
            Transfer::fitting(&*self.link, tag, memory, bulk, ByKind::of(totals))?;
        loan.into_iter().for_each(|loan| transfer.lend(loan));
        Ok((bulk, Box::new(transfer)))
    }

    /// Has the peer try CUDA IPC, unless it has been asked to already.
    fn send_probe(&self) {
        let route = self.link.route();
        if route.link.version >= 4
            && route.transports.device() == Some(Transport::CudaIpc)
            && let Some(probe) = route.ipc.probe_to_send()
        {
            let mut allocation = Vec::new();
            probe.encode(&mut allocation);
            let record = Record::Probe { allocation: &allocation };
            self.link.session().with(|session, _| session.life().tell(record));
        }
    }

    /// Reserves all the frames in `segments` as a loan, if that can be done.
    fn lend_device(&self, segments: &[Segment], frozen: &[Frame]) -> Option<DeviceLoan> {
        let pool = self.link.resources().lender().device_pool()?;
        let indices = segments.iter().flat_map(|segment| &segment.frames);
        let frames =
            indices.map(|&(index, _)| frozen.get(index).cloned()).collect::<Option<_>>()?;
        self.link.route().ledger.as_ref()?.lend_device(frames, pool)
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

    #[inline(always)]
    fn waiter(&self, to: Source) -> Waiter<'_, Session> {
        Waiter::new(self.link.session(), WaitFor::Credit(to))
    }

    /// Waits for credit, and then queues the message's record.
    #[inline]
    fn commit<'a>(
        &self,
        mut waiter: Waiter<'_, Session>,
        planned: &Planned<'_, impl Iterator<Item = &'a [u8]> + Clone>,
        bulk: Bulk,
        loans: &[Loan<'_>],
        buffered: Option<Buffered>,
    ) -> impl Future<Output = Result<()>> {
        let commit = planned.commit(bulk);
        poll_fn(move |cx| {
            waiter.poll(cx, |session, io, ahead| {
                session.queues().try_commit(io, commit, ahead, |outbox, worker| {
                    planned.send(outbox, worker, bulk, loans, buffered);
                })
            })
        })
    }

    pub(crate) fn open_channel(&self, header: &[u8]) -> Result<u32> {
        self.limits.check(header.len(), 0, 0)?;
        self.link.session().with(|session, io| session.queues().open_channel(io, header))
    }

    pub(crate) async fn open_channel_when_ready(&self, header: &[u8]) -> Result<u32> {
        if self.limits.channels == 0 {
            return self.open_channel(header);
        }
        self.limits.check(header.len(), 0, 0)?;
        let session = self.link.session();
        session
            .wait(WaitFor::Open, |session, io, ahead| {
                session.queues().try_open_channel(io, header, ahead)
            })
            .await
    }

    /// Sends as much of `bytes` as there is credit for, in messages of one frame, and says how much.
    pub(crate) fn poll_write(
        &self,
        cx: &mut Context<'_>,
        channel: u32,
        key: &mut WaitKey,
        bytes: &[u8],
    ) -> Poll<Result<usize>> {
        // A byte stream has one writer, which nobody can overtake.
        ready!(pace::poll_proceed(cx));
        let (longest, mut written) = (INLINE.min(self.limits.message_size.max(1)), 0);
        let bytes = &bytes[..bytes.len().min(plan::LONGEST_WRITE)];
        loop {
            let piece = &bytes[written..bytes.len().min(written + longest)];
            match self.poll_write_piece(cx, channel, key, piece) {
                Poll::Ready(Ok(())) => written += piece.len(),
                outcome if written == 0 => return outcome.map_ok(|()| 0),
                // The next write meets the same obstacle.
                _ => {
                    self.stop_writing(channel, key);
                    break;
                }
            }
            if written == bytes.len() {
                break;
            }
        }
        pace::copied(written);
        Poll::Ready(Ok(written))
    }

    fn poll_write_piece(
        &self,
        cx: &mut Context<'_>,
        channel: u32,
        key: &mut WaitKey,
        piece: &[u8],
    ) -> Poll<Result<()>> {
        let (to, len) = (Source::Channel(channel), piece.len());
        let entries = &plan::all_inline(once(len));
        let totals = Totals { payload: len, inline: len, ..Totals::default() };
        let planned = Planned { to, header: &[], entries, totals, inline: once(piece) };
        self.check(&planned)?;
        let (route, bulk) = (self.link.route(), self.no_bulk());
        let ledger = route.ledger.as_ref().filter(|_| plan::buffers_write(&route.link, len));
        let mut eagerly =
            ledger.and_then(|own| own.room(len)).map_or(Eagerly::No, Eagerly::Buffered);
        let (buffered, commit) = (fill(&mut eagerly, once(piece)), planned.commit(bulk));
        let (session, reason) = (self.link.session(), WaitFor::Credit(to));
        ready!(session.poll_wait(cx, reason, WaitMode::Glance, key, |session, io, ahead| {
            session.queues().try_commit(io, commit, ahead, |outbox, worker| {
                planned.send(outbox, worker, bulk, &[], buffered);
            })
        }))?;
        if let Eagerly::Buffered(room) = eagerly {
            room.sent();
        }
        Poll::Ready(Ok(()))
    }

    pub(crate) fn stop_writing(&self, channel: u32, key: &mut WaitKey) {
        self.link.session().leave(WaitFor::Credit(Source::Channel(channel)), key);
    }
}

impl<'a, I: Iterator<Item = &'a [u8]> + Clone> Planned<'_, I> {
    #[inline(always)]
    fn commit(&self, bulk: Bulk) -> Commit {
        let charge = credit::message_charge(self.header.len(), self.entries.len(), &self.totals);
        Commit { to: self.to, charge, totals: self.totals, transfer: bulk.transfer }
    }

    #[inline(always)]
    fn send(
        &self,
        outbox: &mut Outbox,
        worker: &mut Worker,
        bulk: Bulk,
        loans: &[Loan<'_>],
        buffered: Option<Buffered>,
    ) {
        let encode = |out: &mut Vec<u8>| {
            match self.to {
                Source::Tag(tag) => Record::TagDescriptor { tag, descriptor: &[] }.encode(out),
                Source::Channel(channel) => {
                    Record::Message { channel, descriptor: &[] }.encode(out)
                }
            }
            let loans = loans.iter().map(Loan::id);
            MessageDescriptor::encode(out, bulk, self.entries, loans, self.header, buffered);
        };
        match buffered {
            Some(_) => outbox.send(worker, encode, empty(), 0),
            None => outbox.send(worker, encode, self.inline.clone(), self.totals.inline),
        }
    }
}

/// Copies the frames to the send buffer, if that is where they go, and says where they lie.
fn fill<'a>(eagerly: &mut Eagerly<'_>, frames: impl Iterator<Item = &'a [u8]>) -> Option<Buffered> {
    let Eagerly::Buffered(room) = eagerly else { return None };
    let mut rest = room.bytes();
    descriptor::padded(frames, |bytes| rest.put_slice(bytes));
    Some(room.place())
}

#[inline(always)]
fn host_bytes(frame: &Frame) -> Option<&[u8]> {
    Some(frame.as_host()?)
}

#[inline(always)]
fn inline_bytes<'a>((entry, frame): (&Entry, &'a Frame)) -> Option<&'a [u8]> {
    host_bytes(frame).filter(|_| entry.path == FramePath::Inline)
}
