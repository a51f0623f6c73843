//! Sending. A send is committed, and its order fixed, when its record is queued; until then,
//! dropping it leaves no trace, and afterwards the connection finishes it.

use std::future::poll_fn;
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::task::{Context, Poll};
use std::time::Instant;

use bytes::Bytes;
use smallvec::SmallVec;

use super::session::{Io, Session};
use super::transfer::{Direction, Run, Transfer};
use super::wait::{Place, Source, Ticket};
use super::{Connection, Framing, Peer};
use crate::memory::{Area, Extent, Layout, Loan};
use crate::protocol::credit;
use crate::protocol::parcel::{self, Entry, INLINE, Parcel, Route};
use crate::protocol::record::{Record, TAGS};
use crate::ucp::{Job, Patience};
use crate::{BufferError, Frame, FrameInfo, Lease, MemoryKind, Message, Result, SendBuffer};

/// Below this, a copy costs less than the receiver's cache misses on the sender's memory.
const SMALLEST_LOAN: usize = 64 << 10;

/// A parcel that is ready to be committed.
#[derive(Default)]
struct Outgoing<'a> {
    header: &'a [u8],
    /// Read only for the entries that are inline.
    frames: &'a [Frame],
    entries: SmallVec<[Entry; 2]>,
    loans: SmallVec<[Loan<'a>; 1]>,
}

impl Connection {
    /// `tag` is `None` only for a Python peer's plain send.
    pub(crate) fn send_tag<B: SendBuffer>(
        self: &Arc<Self>,
        tag: Option<u64>,
        mut buffer: B,
    ) -> impl Future<Output = Result<B, BufferError<B>>> + Send {
        // A stream's position is marked now, on the caller's thread.
        let extent = buffer.host().is_none().then(|| Box::new(buffer.extent()));
        async move {
            let (Some(tag), Peer::Rust { .. }, Some(len)) =
                (tag, &self.peer, buffer.host().map(<[u8]>::len))
            else {
                return Box::pin(self.send_buffer(tag, buffer, extent)).await;
            };
            let sent = if len <= INLINE {
                // The closure borrows mutably, so that the future needs only `B: Send`.
                let buffer = &mut buffer;
                self.send_inline(len, move |out| {
                    Self::encode_tag(tag, buffer.host().unwrap_or_default(), out)
                })
                .await
            } else if let Some(loan) = self.lend(len, || buffer.shared()) {
                let entry = Entry { len, kind: MemoryKind::Host, route: Route::Lent };
                let outgoing = Outgoing {
                    entries: [entry].into_iter().collect(),
                    loans: [loan].into(),
                    ..Outgoing::default()
                };
                self.send_parcel(Source::Tag(tag), outgoing, |_| {
                    unreachable!("a loan has no bulk data")
                })
                .await
            } else {
                return Box::pin(self.send_buffer(Some(tag), buffer, extent)).await;
            };
            match sent {
                Ok(()) => Ok(buffer),
                Err(error) => Err(BufferError::new(error, Some(buffer))),
            }
        }
    }

    async fn send_buffer<B: SendBuffer>(
        self: &Arc<Self>,
        tag: Option<u64>,
        mut buffer: B,
        extent: Option<Box<Extent>>,
    ) -> Result<B, BufferError<B>> {
        let extent = extent.map_or_else(|| buffer.extent(), |extent| *extent);
        let (lease, area) = Lease::new(buffer, extent);
        let sent = self.send_area(tag, area).await;
        lease.finish(sent).map(|(buffer, ())| buffer)
    }

    async fn send_area(self: &Arc<Self>, tag: Option<u64>, area: Area) -> Result<()> {
        let (Some(tag), Peer::Rust { .. }) = (tag, &self.peer) else {
            return self.send_python(tag, Framing::Plain, vec![area]).await;
        };
        let (len, kind) = (area.len(), area.info().kind());
        if let Some(bytes) = (len <= INLINE).then(|| area.to_vec()).flatten() {
            return self.send_inline(len, |out| Self::encode_tag(tag, &bytes, out)).await;
        }
        let entry = Entry { len, kind, route: if len == 0 { Route::Inline } else { Route::Alone } };
        let outgoing = Outgoing { entries: [entry].into_iter().collect(), ..Outgoing::default() };
        self.send_parcel(Source::Tag(tag), outgoing, |_| area.clone()).await
    }

    #[inline]
    async fn send_inline(
        &self,
        len: usize,
        encode: impl FnMut(&mut Vec<u8>) -> usize,
    ) -> Result<()> {
        self.rust_limits("a tag")?.check(0, 0, len)?;
        let count = |session: &mut Session| {
            session.stats.sent.count([FrameInfo::new(len, MemoryKind::Host)])
        };
        self.commit(TAGS, credit::charge(len, 0, false), encode, count).await
    }

    #[inline]
    fn encode_tag(tag: u64, payload: &[u8], out: &mut Vec<u8>) -> usize {
        Record::Tag { tag, payload }.encode(out);
        payload.len()
    }

    pub(crate) async fn send_message(
        self: &Arc<Self>,
        channel: u32,
        message: Message,
    ) -> Result<()> {
        if self.is_python() {
            let header = Area::from(Frame::Host(message.raw_header().clone()));
            let frames = (0..message.frames().len()).map(|index| message.area(index));
            return Box::pin(self.send_python(
                None,
                Framing::Dask,
                [header].into_iter().chain(frames).collect(),
            ))
            .await;
        }
        let mut outgoing = Outgoing {
            header: message.raw_header(),
            frames: message.frames(),
            ..Outgoing::default()
        };
        outgoing.entries.reserve(message.frames().len());
        let mut router = self.route.router();
        for frame in message.frames() {
            let (len, kind) = (frame.len(), frame.kind());
            let route = match self.lend(len, || frame.as_host().cloned()) {
                Some(loan) => {
                    outgoing.loans.push(loan);
                    Route::Lent
                }
                None => router.route(len, kind),
            };
            outgoing.entries.push(Entry { len, kind, route });
        }
        self.send_parcel(Source::Channel(channel), outgoing, |index| message.area(index)).await
    }

    #[inline]
    fn lend(&self, len: usize, bytes: impl FnOnce() -> Option<Bytes>) -> Option<Loan<'_>> {
        self.ledger.as_ref().filter(|_| len >= SMALLEST_LOAN)?.lend(bytes()?)
    }

    /// `area` gives the memory of a frame that is bulk data.
    async fn send_parcel(
        self: &Arc<Self>,
        to: Source,
        outgoing: Outgoing<'_>,
        area: impl Fn(usize) -> Area,
    ) -> Result<()> {
        let Outgoing { header, frames, entries, loans } = outgoing;
        let (mut payload, mut inline, mut lent, mut has_bulk, mut on_device) =
            (0usize, 0, 0, false, false);
        for entry in &entries {
            payload = payload.saturating_add(entry.len);
            on_device |= entry.kind == MemoryKind::Device;
            match entry.route {
                Route::Inline if entry.len == 0 => {}
                Route::Inline => inline = parcel::inline_offset(inline) + entry.len,
                Route::Lent => lent += entry.len as u64,
                _ => has_bulk = true,
            }
        }
        let (lane, counted, record) = match to {
            Source::Tag(tag) => (TAGS, 0, Record::TagParcel { tag, parcel: &[] }),
            Source::Channel(channel) => {
                (channel, entries.len(), Record::Message { channel, parcel: &[] })
            }
        };
        self.rust_limits("a message")?.check(header.len(), counted, payload)?;
        if on_device {
            self.check_device_route()?;
        }

        let number = if has_bulk { self.transfers.fetch_add(1, Ordering::Relaxed) } else { 0 };
        let bulk = self.route.bulk(number, !self.resources.config.packing);
        let transfer = has_bulk.then(|| self.prepare(bulk, &entries, area)).transpose()?;
        let encode = |out: &mut Vec<u8>| {
            record.encode(out);
            let inline =
                entries.iter().zip(frames).filter(|(entry, _)| entry.route == Route::Inline);
            let inline = inline.filter_map(|(_, frame)| Some(&frame.as_host()?[..]));
            Parcel::encode(out, bulk, &entries, loans.iter().map(|loan| loan.note), header, inline)
        };
        let count = |session: &mut Session| {
            session.stats.sent.count(entries.iter().map(|entry| entry.info()));
            session.stats.lent_bytes += lent;
            session.sending += usize::from(has_bulk);
        };
        self.commit(
            lane,
            credit::charge(header.len() + inline, entries.len(), has_bulk),
            encode,
            count,
        )
        .await?;
        loans.into_iter().for_each(Loan::sent);
        match transfer {
            Some(transfer) => self.send_bulk(*transfer).await,
            None => Ok(()),
        }
    }

    fn prepare(
        &self,
        bulk: parcel::Bulk,
        entries: &[Entry],
        area: impl Fn(usize) -> Area,
    ) -> Result<Box<Transfer>> {
        let run = |segment: parcel::Segment| {
            let areas = segment.frames.iter().map(|&(index, offset)| (offset, area(index)));
            Run::new(Layout::new(segment.len, areas), segment.kind, Some(bulk))
        };
        let runs = parcel::segments(entries.iter().copied()).into_iter().map(run).collect();
        let Peer::Rust { id, .. } = self.peer else { unreachable!("parcels go to Rust peers") };
        Transfer::new(self, Direction::Send, parcel::bulk_tag(id, bulk.transfer), runs)
            .map(Box::new)
    }

    /// Starts a committed transfer at the call, and returns a future that observes it.
    pub(super) fn send_bulk(
        self: &Arc<Self>,
        transfer: Transfer,
    ) -> impl Future<Output = Result<()>> {
        let connection = self.clone();
        let mut job = self.engine.spawn(async move { transfer.run(&connection).await });
        poll_fn(move |cx| self.poll_job(cx, &mut job))
    }

    pub(super) fn poll_job<T>(
        &self,
        cx: &mut Context<'_>,
        job: &mut Job<Result<T>>,
    ) -> Poll<Result<T>> {
        self.engine
            .poll_job(cx, job)
            .map(|outcome| outcome.unwrap_or_else(|| Err(super::shutdown())))
    }

    pub(super) fn check_device_route(&self) -> Result<()> {
        self.resources.check_cuda()?;
        if self.route.stages_device {
            self.resources.warned_of_staging.call_once(|| {
                tracing::warn!(
                    "device data for {} goes through host memory and {}, far slower than by CUDA IPC or \
                     RDMA; check that both sides' UCX has CUDA, and that UCX_TLS allows cuda_ipc",
                    self.peer_addr,
                    self.route.transports.host()
                );
            });
        }
        Ok(())
    }

    /// Waits for credit, and then queues the record that `encode` appends.
    #[inline]
    async fn commit(
        &self,
        lane: u32,
        charge: usize,
        mut encode: impl FnMut(&mut Vec<u8>) -> usize,
        mut count: impl FnMut(&mut Session),
    ) -> Result<()> {
        let mut blocked = None;
        self.wait(Place::Credit(lane), |session, io, ahead| {
            let committed =
                session.try_commit(io, lane, charge, ahead, &mut blocked, &mut encode)?;
            Some(committed.map(|()| count(session)))
        })
        .await
    }

    /// Sends some of `bytes` as a message with one inline frame, and says how much.
    pub(crate) fn poll_write(
        &self,
        cx: &mut Context<'_>,
        channel: u32,
        write: &mut Write,
        bytes: &[u8],
    ) -> Poll<Result<usize>> {
        let limits = self.rust_limits("a byte stream")?;
        let bytes = &bytes[..bytes.len().min(INLINE).min(limits.message_size.max(1))];
        limits.check(0, 1, bytes.len())?;
        let entry = Entry { len: bytes.len(), kind: MemoryKind::Host, route: Route::Inline };
        let encode = |out: &mut Vec<u8>| {
            Record::Message { channel, parcel: &[] }.encode(out);
            Parcel::encode(
                out,
                self.route.bulk(0, false),
                &[entry],
                [].into_iter(),
                &[],
                [bytes].into_iter(),
            )
        };
        let charge = credit::charge(bytes.len(), 1, false);
        self.poll_wait(
            cx,
            Place::Credit(channel),
            Patience::Glance,
            &mut write.ticket,
            |session, io, ahead| {
                let committed =
                    session.try_commit(io, channel, charge, ahead, &mut write.blocked, encode)?;
                Some(
                    committed
                        .map(|()| session.stats.sent.count([entry.info()]))
                        .map(|()| bytes.len()),
                )
            },
        )
    }

    pub(crate) fn stop_writing(&self, channel: u32, write: &mut Write) {
        self.leave(Place::Credit(channel), &mut write.ticket);
    }
}

/// What a byte stream keeps between calls of [`Connection::poll_write`].
#[derive(Debug, Default)]
pub(crate) struct Write {
    ticket: Ticket,
    blocked: Option<Instant>,
}

impl Session {
    /// `None` if the sender must wait, which it has then done since `blocked`.
    #[inline]
    fn try_commit(
        &mut self,
        io: &mut Io<'_>,
        lane: u32,
        charge: usize,
        ahead: usize,
        blocked: &mut Option<Instant>,
        encode: impl FnOnce(&mut Vec<u8>) -> usize,
    ) -> Option<Result<()>> {
        match (self.admit(lane, charge, ahead), &mut io.worker) {
            (Err(error), _) => Some(Err(error)),
            (_, None) => Some(Err(super::shutdown())),
            (Ok(false), _) => {
                blocked.get_or_insert_with(Instant::now);
                None
            }
            (Ok(true), Some(worker)) => {
                self.outbox.send(worker, encode);
                if let Some(since) = blocked.take() {
                    self.stats.credit_wait += since.elapsed();
                }
                Some(Ok(()))
            }
        }
    }
}
