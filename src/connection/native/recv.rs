//! Receiving tags and messages. Every receive is cancel-safe: see [`Taken`].

use std::future::poll_fn;
use std::ops::Deref;
use std::sync::Arc;
use std::task::{Context, Poll};

use bytes::Bytes;
use futures::future::Either;

use super::delivery::{Body, Delivery, Taken, Target};
use super::session::{Io, Session};
use super::wait::{Source, WaitFor, WaitKey, Waiter};
use super::{Connection, Framing, Peer};
use crate::memory::{Location, aligned_copy};
use crate::protocol::descriptor::INLINE;
use crate::protocol::python::wire_tag;
use crate::ucp::WaitMode;
use crate::{BufferError, Frame, FrameInfo, Lease, MemoryKind, Message, RecvBuffer, Result, error};

/// What a receiver finds.
enum Next {
    Delivery(Delivery),
    /// The first part of a Python peer's message waits in UCX, and it is this receiver's turn.
    Python {
        order: u64,
        len: usize,
    },
    /// The channel was finished.
    End,
}

impl Connection {
    /// `tag` is `None` only for a Python peer's plain receive.
    pub(crate) async fn recv_tag(
        self: &Arc<Self>,
        tag: Option<u64>,
        framing: Framing,
    ) -> Result<Frame> {
        let source = self.tag_source(tag);
        let delivery = self.next(source, framing).await?.expect("only channels end");
        match delivery.body {
            Body::Bytes(bytes) => Ok(Frame::Host(bytes)),
            Body::Tiny { len, bytes } => Ok(Frame::Host(aligned_copy(&bytes[..len], 0))),
            _ => {
                let message = Box::pin(Taken::new(self, source, delivery).land(Vec::new())).await?;
                Ok(message.into_frames().into_iter().next().unwrap_or_default())
            }
        }
    }

    pub(crate) async fn recv_multi(self: &Arc<Self>, tag: Option<u64>) -> Result<Vec<Frame>> {
        let source = self.tag_source(tag);
        let delivery = self.next(source, Framing::Multi).await?.expect("only channels end");
        Ok(Taken::new(self, source, delivery).land(Vec::new()).await?.into_frames())
    }

    pub(crate) fn recv_tag_into<B: RecvBuffer>(
        self: &Arc<Self>,
        tag: Option<u64>,
        mut buffer: B,
    ) -> impl Future<Output = Result<(B, usize), BufferError<B>>> + Send {
        let (Some(_), Some(tag), Peer::Rust { .. }) = (buffer.host_mut(), tag, &self.peer) else {
            // A stream's position is marked now, on the caller's thread.
            let location = buffer.location_mut();
            return Either::Right(Box::pin(async move {
                match location {
                    Ok(location) => {
                        self.land_in(self.tag_source(tag), None, buffer, location).await
                    }
                    Err(error) => Err(BufferError::new(error, Some(buffer))),
                }
            }));
        };
        Either::Left(async move {
            let (source, mut taken) = (Source::Tag(tag), None);
            let into = buffer.host_mut().unwrap_or_default();
            let mut waiter = Waiter::new(self, WaitFor::Inbox(source));
            let copied = poll_fn(|cx| self.poll_copy(cx, tag, into, &mut waiter.key, &mut taken));
            match (copied.await, taken) {
                (Ok(len), None) => Ok((buffer, len)),
                (Ok(_), delivery) => {
                    let location = buffer.location();
                    Box::pin(self.land_in(source, delivery, buffer, location)).await
                }
                (Err(error), _) => Err(BufferError::new(error, Some(buffer))),
            }
        })
    }

    /// Copies a small payload straight from the queue, and says how long it is. Any other is left
    /// in `taken`.
    fn poll_copy(
        &self,
        cx: &mut Context<'_>,
        tag: u64,
        into: &mut [u8],
        key: &mut WaitKey,
        taken: &mut Option<Box<Delivery>>,
    ) -> Poll<Result<usize>> {
        let source = Source::Tag(tag);
        self.poll_wait(cx, WaitFor::Inbox(source), WaitMode::Spin, key, |session, _, ahead| {
            let queue = session.tags.get(tag).map(|inbox| &mut inbox.deliveries);
            let Some(queue) = queue.filter(|queue| ahead < queue.len()) else {
                return session.end().map(Err);
            };
            let Delivery { charge, ref body, .. } = queue[ahead];
            let Some(bytes) = body.bytes().filter(|bytes| bytes.len() <= INLINE.min(into.len()))
            else {
                *taken = session.take(source, ahead).map(Box::new);
                return Some(Ok(0));
            };
            let len = bytes.len();
            into[..len].copy_from_slice(bytes);
            match (ahead, body) {
                // It owns nothing, and so need not even be moved.
                (0, Body::Tiny { .. }) => std::mem::forget(queue.pop_front()),
                _ => drop(queue.remove(ahead)),
            }
            session.taken(source, charge);
            Some(Ok(len))
        })
    }

    async fn land_in<B: RecvBuffer>(
        self: &Arc<Self>,
        source: Source,
        delivery: Option<Box<Delivery>>,
        buffer: B,
        location: Location,
    ) -> Result<(B, usize), BufferError<B>> {
        let claim = delivery.map(|delivery| Taken::new(self, source, *delivery));
        let (lease, area) = Lease::new(buffer, location);
        let landing = async move {
            if area.device().is_some() {
                self.resources.check_cuda()?;
            }
            let mut claim = match claim {
                Some(claim) => claim,
                None => Taken::new(
                    self,
                    source,
                    self.next(source, Framing::Plain).await?.expect("only channels end"),
                ),
            };
            claim.describe().await?;
            let len = claim.infos().first().map_or(0, FrameInfo::len);
            claim.bring(vec![Target::Buffer(area.fitted(len)?.into())]).await?;
            Ok(len)
        };
        let landed = landing.await;
        lease.finish(landed)
    }

    /// `None` at the end of the channel.
    pub(crate) async fn recv_message(self: &Arc<Self>, channel: u32) -> Result<Option<Message>> {
        let source = self.channel_source(channel);
        match self.next(source, Framing::Dask).await? {
            None => Ok(None),
            Some(Delivery { body: Body::Message(message), .. }) => Ok(Some(message)),
            Some(delivery) => {
                Box::pin(Taken::new(self, source, delivery).land(Vec::new())).await.map(Some)
            }
        }
    }

    /// The claim holds `owner`, which is this connection.
    pub(crate) async fn recv_header<C: Deref<Target = Arc<Self>>>(
        owner: C,
        channel: u32,
    ) -> Result<Option<Taken<C>>> {
        let source = owner.channel_source(channel);
        let Some(delivery) = owner.next(source, Framing::Dask).await? else { return Ok(None) };
        let mut claim = Taken::new(owner, source, delivery);
        claim.describe().await?;
        Ok(Some(claim))
    }

    /// The next piece of a byte stream, or `None` at its end.
    pub(crate) fn poll_read(
        &self,
        cx: &mut Context<'_>,
        channel: u32,
        key: &mut WaitKey,
    ) -> Poll<Result<Option<Bytes>>> {
        let source = Source::Channel(channel);
        // Spinning would hold up the task that is to answer what was last read.
        self.poll_wait(cx, WaitFor::Inbox(source), WaitMode::Glance, key, |session, io, ahead| {
            Some(match session.next(io, source, Framing::Plain, ahead)? {
                Ok(Next::Delivery(Delivery { body: Body::Message(message), .. })) if message.frames().len() == 1 => {
                    Ok(message.frames()[0].as_host().cloned())
                }
                Ok(Next::Delivery(delivery)) => {
                    session.put_back(source, delivery, io.later);
                    Err(error!(InvalidInput, "the peer sends messages on this channel; make it a byte stream on both sides"))
                }
                next => next.map(|_| None),
            })
        })
    }

    pub(crate) fn stop_reading(&self, channel: u32, key: &mut WaitKey) {
        self.leave(WaitFor::Inbox(Source::Channel(channel)), key);
    }

    pub(crate) async fn probe(&self, tag: Option<u64>) -> Result<FrameInfo> {
        let source = self.tag_source(tag);
        self.wait(WaitFor::Probe, |session, io, _| session.probe(io, source).transpose()).await
    }

    pub(crate) fn try_probe(&self, tag: Option<u64>) -> Result<Option<FrameInfo>> {
        let source = self.tag_source(tag);
        self.engine.glance();
        self.with(|session, io| session.probe(io, source))
    }

    #[inline]
    async fn next(self: &Arc<Self>, source: Source, framing: Framing) -> Result<Option<Delivery>> {
        let next = self.wait(WaitFor::Inbox(source), |session, io, ahead| {
            session.next(io, source, framing, ahead)
        });
        Ok(match (next.await?, source) {
            (Next::Delivery(delivery), _) => Some(delivery),
            (Next::Python { order, len }, Source::Tag(tag)) => {
                Some(Delivery { order, charge: 0, body: self.announce(tag, framing, len) })
            }
            _ => None,
        })
    }

    #[inline]
    fn tag_source(&self, tag: Option<u64>) -> Source {
        Source::Tag(match self.peer {
            Peer::Rust { .. } => tag.unwrap_or_default(),
            Peer::Python { ours, .. } => wire_tag(ours, tag),
        })
    }

    #[inline]
    fn channel_source(&self, channel: u32) -> Source {
        if self.is_python() { self.tag_source(None) } else { Source::Channel(channel) }
    }
}

impl Session {
    #[inline]
    fn next(
        &mut self,
        io: &mut Io<'_>,
        source: Source,
        framing: Framing,
        ahead: usize,
    ) -> Option<Result<Next>> {
        if let Some(delivery) = self.take(source, ahead) {
            return Some(Ok(Next::Delivery(delivery)));
        }
        match source {
            Source::Channel(id) => {
                if let Some(ending) = self.channels.ending(id) {
                    return Some(ending.map(|()| Next::End));
                }
            }
            Source::Tag(tag) if self.python.is_some() => {
                if let Some(len) = self.python_waiting(io, tag)? {
                    let started = self.start_python_turn(tag, framing, len, ahead)?;
                    return Some(started.map(|order| Next::Python { order, len }));
                }
            }
            Source::Tag(_) => {}
        }
        self.end().map(Err)
    }

    fn probe(&mut self, io: &mut Io<'_>, source: Source) -> Result<Option<FrameInfo>> {
        if let Some(delivery) = self.peek(source, 0) {
            return Ok(Some(delivery.body.info()));
        }
        if let (Source::Tag(tag), true) = (source, self.python.is_some()) {
            match self.python_waiting(io, tag) {
                None => return Ok(None),
                Some(Some(len)) => return Ok(Some(FrameInfo::new(len, MemoryKind::Host))),
                Some(None) => {}
            }
        }
        self.end().map_or(Ok(None), Err)
    }
}
