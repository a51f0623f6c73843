//! Receiving tags and messages. Every receive is cancel-safe: see [`Taken`].

use std::future::poll_fn;
use std::sync::Arc;
use std::task::{Context, Poll};

use bytes::Bytes;
use futures::future::Either;

use super::session::Session;
use super::waiting::WaitFor;
use crate::connection::delivery::{Body, Delivery};
use crate::connection::inbox::Source;
use crate::connection::link::{Link, PeerSession};
use crate::connection::taken::Taken;
use crate::memory::{Frame, Message, RecvBuffer, aligned_copy};
use crate::progress::{WaitKey, WaitMode, Waiter, pace};
use crate::{BufferError, Result, error};

#[derive(Clone)]
pub(crate) struct Receiver {
    link: Arc<Link<Session>>,
}

impl Receiver {
    pub(super) fn new(link: Arc<Link<Session>>) -> Self {
        Self { link }
    }

    pub(super) async fn recv_tag(&self, tag: u64) -> Result<Frame> {
        let delivery = self.next(Source::Tag(tag)).await?.expect("only channels end");
        match delivery.body {
            Body::Bytes(bytes) => Ok(Frame::Host(bytes)),
            Body::Tiny { len, bytes } => Ok(Frame::Host(aligned_copy(&bytes[..len], 0))),
            _ => Box::pin(self.take(Source::Tag(tag), delivery).land_frame()).await,
        }
    }

    pub(super) fn recv_tag_into<B: RecvBuffer>(
        &self,
        tag: u64,
        mut buffer: B,
    ) -> impl Future<Output = Result<(B, usize), BufferError<B>>> + Send {
        let source = Source::Tag(tag);
        if buffer.host_mut().is_none() {
            // A stream's position is marked now, on the caller's thread.
            let location = buffer.location_mut();
            let next = self.take_tag(tag);
            return Either::Right(Box::pin(Taken::land_in(&*self.link, next, buffer, location)));
        }
        Either::Left(async move {
            let (into, mut other) = (buffer.host_mut().unwrap_or_default(), None);
            let mut waiter = Waiter::new(self.link.session(), WaitFor::Inbox(source));
            let copied = poll_fn(|cx| poll_copy(cx, &mut waiter, tag, into, &mut other));
            match (copied.await, other) {
                (Ok(len), None) => Ok((buffer, len)),
                (Ok(_), Some(delivery)) => {
                    let into = buffer.host_mut().unwrap_or_default();
                    if let Some(bytes) =
                        delivery.body.bytes().filter(|bytes| bytes.len() <= into.len())
                    {
                        into[..bytes.len()].copy_from_slice(bytes);
                        pace::copied(bytes.len());
                        return Ok((buffer, bytes.len()));
                    }
                    let next = std::future::ready(Ok(self.take(source, *delivery)));
                    let location = Ok(buffer.location());
                    Box::pin(Taken::land_in(&*self.link, next, buffer, location)).await
                }
                (Err(error), _) => Err(BufferError::new(error, Some(buffer))),
            }
        })
    }

    pub(super) async fn take_tag(&self, tag: u64) -> Result<Taken> {
        let source = Source::Tag(tag);
        Ok(self.take(source, self.next(source).await?.expect("only channels end")))
    }

    /// `None` at the end of the channel.
    pub(crate) async fn recv_message(&self, channel: u32) -> Result<Option<Message>> {
        let source = Source::Channel(channel);
        match self.next(source).await? {
            None => Ok(None),
            Some(Delivery { body: Body::Message(message), .. }) => Ok(Some(message)),
            Some(delivery) => {
                Box::pin(self.take(source, delivery).land(Vec::new())).await.map(Some)
            }
        }
    }

    pub(crate) async fn recv_header(&self, channel: u32) -> Result<Option<Taken>> {
        let source = Source::Channel(channel);
        let Some(delivery) = self.next(source).await? else { return Ok(None) };
        let mut taken = self.take(source, delivery);
        taken.describe().await?;
        Ok(Some(taken))
    }

    /// The next piece of a byte stream, or `None` at its end.
    pub(crate) fn poll_read(
        &self,
        cx: &mut Context<'_>,
        channel: u32,
        key: &mut WaitKey,
    ) -> Poll<Result<Option<Bytes>>> {
        let (source, session) = (Source::Channel(channel), self.link.session());
        // Spinning would hold up the task that is to answer what was last read.
        session.poll_wait(
            cx,
            WaitFor::Inbox(source),
            WaitMode::Glance,
            key,
            |session, io, ahead| {
                if let Some(piece) = session.queues().next_piece(channel) {
                    return Some(Ok(Some(piece)));
                }
                Some(session.queues().next(source, ahead)?.and_then(|next| {
                    let Some(delivery) = next else { return Ok(None) };
                    session.put_back(source, delivery, io.later);
                    let remedy = "make it a byte stream on both sides";
                    Err(error!(InvalidInput, "the peer sends messages on this channel; {remedy}"))
                }))
            },
        )
    }

    /// Another piece of a byte stream, if one has arrived.
    pub(crate) fn try_read(&self, channel: u32) -> Option<Bytes> {
        self.link.session().with(|session, _| session.queues().next_piece(channel))
    }

    pub(crate) fn stop_reading(&self, channel: u32, key: &mut WaitKey) {
        self.link.session().leave(WaitFor::Inbox(Source::Channel(channel)), key);
    }

    #[inline]
    fn next(&self, source: Source) -> impl Future<Output = Result<Option<Delivery>>> {
        let session = self.link.session();
        session.wait(WaitFor::Inbox(source), move |session, _, ahead| {
            session.queues().next(source, ahead)
        })
    }

    fn take(&self, source: Source, delivery: Delivery) -> Taken {
        Taken::new(self.link.clone(), source, delivery)
    }
}

/// A function of its own, so that it is compiled once and not for each type of buffer.
fn poll_copy(
    cx: &mut Context<'_>,
    waiter: &mut Waiter<'_, Session>,
    tag: u64,
    into: &mut [u8],
    other: &mut Option<Box<Delivery>>,
) -> Poll<Result<usize>> {
    waiter.poll(cx, |session, _, ahead| session.queues().next_into(tag, ahead, into, other))
}
