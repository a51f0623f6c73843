//! Sending. A send is committed, and its order fixed, when its record is queued; until then,
//! dropping it leaves no trace, and afterwards the connection finishes it.

use std::future::poll_fn;
use std::sync::Arc;
use std::task::{Context, Poll, ready};
use std::time::Instant;

use futures::future::Either;
use smallvec::smallvec;

use super::outgoing::Outgoing;
use super::session::{Io, Session};
use super::transfer::Transfer;
use super::wait::{Source, WaitFor, WaitKey, Waiter};
use super::{Connection, Framing, Peer};
use crate::memory::{AnyBuffer, Layout, Loan, Location};
use crate::protocol::credit;
use crate::protocol::descriptor::{Entry, FramePath, INLINE, MessageDescriptor, Segment, Totals};
use crate::protocol::record::{Record, TAGS};
use crate::ucp::{Job, WaitMode};
use crate::{BufferError, Frame, Lease, MemoryKind, Message, Result, SendBuffer, pace};

impl Connection {
    /// `tag` is `None` only for a Python peer's plain send.
    pub(crate) fn send_tag<B: SendBuffer>(
        self: &Arc<Self>,
        tag: Option<u64>,
        mut buffer: B,
    ) -> impl Future<Output = Result<B, BufferError<B>>> + Send {
        let (Some(_), Some(tag), Peer::Rust { .. }) = (buffer.host(), tag, &self.peer) else {
            // A stream's position is marked now, on the caller's thread.
            let location = buffer.location();
            return Either::Right(Box::pin(self.send_buffer(tag, buffer, location)));
        };
        Either::Left(async move {
            let bytes = buffer.host().unwrap_or_default();
            let sent = if bytes.len() <= INLINE {
                self.send_inline(tag, bytes).await
            } else if let Some(loan) = self.lend(bytes.len(), || buffer.shared()) {
                self.send_loan(tag, bytes.len(), loan).await
            } else {
                let location = buffer.location();
                return Box::pin(self.send_buffer(Some(tag), buffer, location)).await;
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
        let (mut waiter, mut blocked) = (Waiter::new(self, WaitFor::Credit(TAGS)), None);
        poll_fn(move |cx| self.poll_send_inline(cx, tag, payload, &mut waiter, &mut blocked))
    }

    fn poll_send_inline(
        &self,
        cx: &mut Context<'_>,
        tag: u64,
        payload: &[u8],
        waiter: &mut Waiter<'_>,
        blocked: &mut Option<Instant>,
    ) -> Poll<Result<()>> {
        self.rust_limits("a tag")?.check(0, 0, payload.len())?;
        let totals = Totals { payload: payload.len(), ..Totals::default() };
        let charge = credit::charge(payload.len(), 0, false);
        self.poll_wait(
            cx,
            WaitFor::Credit(TAGS),
            WaitMode::Spin,
            &mut waiter.key,
            |session, io, ahead| {
                session.try_commit(
                    io,
                    Commit { flow: TAGS, charge, totals },
                    ahead,
                    blocked,
                    |out| {
                        Record::Tag { tag, payload }.encode(out);
                        payload.len()
                    },
                )
            },
        )
    }

    async fn send_loan(&self, tag: u64, len: usize, loan: Loan<'_>) -> Result<()> {
        self.rust_limits("a tag")?.check(0, 0, len)?;
        let entry = Entry { len, kind: MemoryKind::Host, path: FramePath::Lent };
        let totals = Totals { payload: len, lent: len, ..Totals::default() };
        self.commit(Commit { flow: TAGS, charge: credit::charge(0, 1, false), totals }, |out| {
            Record::TagDescriptor { tag, descriptor: &[] }.encode(out);
            MessageDescriptor::encode(
                out,
                self.route.bulk(false),
                &[entry],
                [loan.note].into_iter(),
                &[],
                [].into_iter(),
            )
        })
        .await?;
        loan.sent();
        Ok(())
    }

    async fn send_buffer<B: SendBuffer>(
        self: &Arc<Self>,
        tag: Option<u64>,
        buffer: B,
        location: Location,
    ) -> Result<B, BufferError<B>> {
        let (lease, area) = Lease::new(buffer, location);
        let sent = pace::after(self.send_area(tag, area)).await;
        lease.finish(sent).map(|(buffer, ())| buffer)
    }

    async fn send_area(self: &Arc<Self>, tag: Option<u64>, area: AnyBuffer) -> Result<()> {
        let (Some(tag), Peer::Rust { .. }) = (tag, &self.peer) else {
            return self.send_python(tag, Framing::Plain, vec![area]).await;
        };
        let (len, kind) = (area.len(), area.info().kind());
        if let Some(bytes) = (len <= INLINE).then(|| area.to_vec()).flatten() {
            return self.send_inline(tag, &bytes).await;
        }
        let entry =
            Entry { len, kind, path: if len == 0 { FramePath::Inline } else { FramePath::Alone } };
        let mut outgoing = Outgoing { entries: smallvec![entry], ..Outgoing::default() };
        outgoing.totals.add(entry);
        self.send_descriptor(Source::Tag(tag), &mut outgoing, |_| Layout::whole(area.clone())).await
    }

    pub(crate) async fn send_message(
        self: &Arc<Self>,
        channel: u32,
        message: Message,
    ) -> Result<()> {
        let sent = if self.is_python() {
            let header = AnyBuffer::from(Frame::Host(message.raw_header().clone()));
            let frames = (0..message.frames().len()).map(|index| message.area(index));
            let parts = [header].into_iter().chain(frames).collect();
            Box::pin(self.send_python(None, Framing::Dask, parts)).await
        } else {
            let (header, frames) = (message.raw_header(), message.frames());
            let mut outgoing = Outgoing { header, frames, ..Outgoing::default() };
            self.route_frames(&mut outgoing);
            self.send_descriptor(Source::Channel(channel), &mut outgoing, |segment| {
                message.layout(segment)
            })
            .await
        };
        pace::proceed().await;
        sent
    }

    /// `lay_out` gives the memory of a segment of bulk data.
    async fn send_descriptor(
        self: &Arc<Self>,
        to: Source,
        outgoing: &mut Outgoing<'_>,
        lay_out: impl Fn(&Segment) -> Layout,
    ) -> Result<()> {
        let Outgoing { header, frames, ref entries, totals, ref mut loans } = *outgoing;
        let (flow, counted) = match to {
            Source::Tag(_) => (TAGS, 0),
            Source::Channel(channel) => (channel, entries.len()),
        };
        self.rust_limits("a message")?.check(header.len(), counted, totals.payload)?;
        if totals.has_device {
            self.check_device_route()?;
        }

        let mut bulk = self.route.bulk(!self.resources.config.packing);
        let transfer =
            totals.has_bulk.then(|| self.prepare(&mut bulk, entries, lay_out)).transpose()?;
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
                loans.iter().map(|loan| loan.note),
                header,
                inline,
            )
        })
        .await?;
        loans.drain(..).for_each(Loan::sent);
        match transfer {
            Some(transfer) => self.send_bulk(transfer).await,
            None => Ok(()),
        }
    }

    /// Starts a committed transfer at the call, and returns a future that observes it.
    pub(super) fn send_bulk(
        self: &Arc<Self>,
        transfer: Box<Transfer>,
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
    fn commit(
        &self,
        commit: Commit,
        encode: impl Fn(&mut Vec<u8>) -> usize,
    ) -> impl Future<Output = Result<()>> {
        let mut blocked = None;
        self.wait(WaitFor::Credit(commit.flow), move |session, io, ahead| {
            session.try_commit(io, commit, ahead, &mut blocked, &encode)
        })
    }

    /// Sends some of `bytes` as a message with one inline frame, and says how much.
    pub(crate) fn poll_write(
        &self,
        cx: &mut Context<'_>,
        channel: u32,
        write: &mut Write,
        bytes: &[u8],
    ) -> Poll<Result<usize>> {
        // A byte stream has one writer, which nobody can overtake.
        ready!(pace::poll_proceed(cx));
        let limits = self.rust_limits("a byte stream")?;
        let bytes = &bytes[..bytes.len().min(INLINE).min(limits.message_size.max(1))];
        limits.check(0, 1, bytes.len())?;
        let entry = Entry { len: bytes.len(), kind: MemoryKind::Host, path: FramePath::Inline };
        let encode = |out: &mut Vec<u8>| {
            Record::Message { channel, descriptor: &[] }.encode(out);
            MessageDescriptor::encode(
                out,
                self.route.bulk(false),
                &[entry],
                [].into_iter(),
                &[],
                [bytes].into_iter(),
            )
        };
        let totals = Totals { payload: bytes.len(), ..Totals::default() };
        let commit =
            Commit { flow: channel, charge: credit::charge(bytes.len(), 1, false), totals };
        self.poll_wait(
            cx,
            WaitFor::Credit(channel),
            WaitMode::Glance,
            &mut write.key,
            |session, io, ahead| {
                Some(
                    session
                        .try_commit(io, commit, ahead, &mut write.blocked, encode)?
                        .map(|()| bytes.len()),
                )
            },
        )
    }

    pub(crate) fn stop_writing(&self, channel: u32, write: &mut Write) {
        self.leave(WaitFor::Credit(channel), &mut write.key);
    }
}

/// What a byte stream keeps between calls of [`Connection::poll_write`].
#[derive(Debug, Default)]
pub(crate) struct Write {
    key: WaitKey,
    blocked: Option<Instant>,
}

/// What sending one record adds to the session's accounts.
#[derive(Clone, Copy)]
struct Commit {
    flow: u32,
    charge: usize,
    totals: Totals,
}

impl Session {
    /// `None` if the sender must wait, which it has then done since `blocked`.
    #[inline(always)]
    fn try_commit(
        &mut self,
        io: &mut Io<'_>,
        Commit { flow, charge, totals }: Commit,
        ahead: usize,
        blocked: &mut Option<Instant>,
        encode: impl FnOnce(&mut Vec<u8>) -> usize,
    ) -> Option<Result<()>> {
        match (self.admit(flow, charge, ahead), &mut io.worker) {
            (Err(error), _) => Some(Err(error)),
            (_, None) => Some(Err(super::shutdown())),
            (Ok(false), _) => {
                blocked.get_or_insert_with(Instant::now);
                None
            }
            (Ok(true), Some(worker)) => {
                self.outbox.send(worker, encode);
                self.sending += usize::from(totals.has_bulk);
                self.stats.sent.count(&totals);
                self.stats.lent_bytes += totals.lent as u64;
                if let Some(since) = blocked.take() {
                    self.stats.credit_wait += since.elapsed();
                }
                Some(Ok(()))
            }
        }
    }
}
