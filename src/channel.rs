//! Independent streams of messages on one connection.

use std::fmt;
use std::net::SocketAddr;
use std::pin::Pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::task::{Context, Poll, Waker, ready};

use futures::future::BoxFuture;
use futures::{Sink, Stream};
use parking_lot::Mutex;
use serde::Deserialize;
use tokio::task::JoinHandle;
use tokio::task::coop::unconstrained;

use crate::connection::{Connection, NativePeer};
use crate::process::fork;
use crate::progress::shutdown;
use crate::{ByteStream, Error, ErrorKind, Incoming, Message, Result};

/// An ordered, two-way stream of messages, with its own flow control: one that is not read holds up
/// no other. It is a [`Stream`] and a [`Sink`].
///
/// Dropping it finishes its sending, and tells the peer that nothing more will be read. So a producer
/// that is aborted, times out or returns early looks as if it had sent everything, unless the channel
/// is [strict](ChannelSender::set_strict). A panic resets the channel in either mode.
#[derive(Debug)]
pub struct Channel {
    header: Message,
    sender: ChannelSender,
    receiver: ChannelReceiver,
}

impl Channel {
    pub(crate) fn new(peer: Arc<NativePeer>, id: u32, header: Message) -> Self {
        let half = |reading: bool| {
            let strict = AtomicBool::new(!reading && peer.has_strict_channels());
            Arc::new(Half { peer: peer.clone(), id, reading, strict })
        };
        Self {
            header,
            sender: ChannelSender { sending: None, half: half(false) },
            receiver: ChannelReceiver {
                receiving: Mutex::default(),
                half: half(true),
                ended: false,
            },
        }
    }

    /// Decodes the header that the channel was opened with.
    ///
    /// # Errors
    ///
    /// As for [`Message::header`].
    pub fn header<'a, T: Deserialize<'a>>(&'a self) -> Result<T> {
        self.header.header()
    }

    /// See [`ChannelSender::send_message`], also for errors.
    ///
    /// # Cancel safety
    ///
    /// A cancelled send arrives whole or not at all.
    pub async fn send_message(&self, message: Message) -> Result<()> {
        self.sender.send_message(message).await
    }

    /// See [`ChannelReceiver::recv_message`], also for errors.
    ///
    /// # Cancel safety
    ///
    /// Cancel-safe: the message goes to the next receive.
    pub async fn recv_message(&mut self) -> Result<Option<Message>> {
        self.receiver.recv_message().await
    }

    /// See [`ChannelReceiver::recv_header`], also for errors.
    ///
    /// # Cancel safety
    ///
    /// Cancel-safe: the message goes to the next receive.
    pub async fn recv_header(&mut self) -> Result<Option<Incoming>> {
        self.receiver.recv_header().await
    }

    /// See [`ChannelSender::finish`].
    pub fn finish(&self) {
        self.sender.finish();
    }

    /// See [`ChannelSender::set_strict`].
    pub fn set_strict(&self, on: bool) {
        self.sender.set_strict(on);
    }

    /// See [`ChannelSender::reset`].
    pub fn reset(&self, reason: &str) {
        self.sender.reset(reason);
    }

    /// See [`ChannelSender::stopped`].
    ///
    /// # Cancel safety
    ///
    /// Cancel-safe: it only observes.
    pub async fn stopped(&self) -> Error {
        self.sender.stopped().await
    }

    /// The peer's address.
    pub fn peer_addr(&self) -> SocketAddr {
        self.sender.half.peer.route().peer_addr
    }

    /// The two directions, for use by different tasks.
    pub fn split(self) -> (ChannelSender, ChannelReceiver) {
        (self.sender, self.receiver)
    }

    /// Uses the channel for bytes. The peer must do the same. A strict channel stays strict.
    pub fn into_byte_stream(self) -> ByteStream {
        ByteStream::new(self.sender.half.clone(), self.receiver.half)
    }
}

/// One direction of a channel. Dropping it tells the peer.
pub(crate) struct Half {
    pub(crate) peer: Arc<NativePeer>,
    pub(crate) id: u32,
    reading: bool,
    /// Dropping it unfinished is a reset.
    strict: AtomicBool,
}

impl Drop for Half {
    fn drop(&mut self) {
        if !self.reading && std::thread::panicking() {
            self.peer.reset_channel(self.id, "the sender panicked");
        }
        let reason =
            self.strict.get_mut().then_some("the sender was dropped before it had finished");
        self.peer.drop_channel_half(self.id, self.reading, reason);
    }
}

/// The operation that a `Stream` has under way. The lock only makes it `Sync`.
type UnderWay<T> = Mutex<Option<BoxFuture<'static, Result<T>>>>;

/// The sending direction of a [`Channel`]. Dropping the last clone finishes it, unless it is
/// [strict](Self::set_strict).
///
/// As a [`Sink`] it sends one message at a time, and closing it finishes the channel. A message that
/// the sink has taken is sent even if you stop flushing.
pub struct ChannelSender {
    sending: Option<JoinHandle<Result<()>>>,
    half: Arc<Half>,
}

impl ChannelSender {
    /// Sends a message, as [`Endpoint::send_message`](crate::Endpoint::send_message) does. A large one
    /// waits for its receiver, so keep several under way to overlap them.
    ///
    /// # Errors
    ///
    /// Also [`Stopped`](ErrorKind::Stopped) once the peer is known to have dropped its reading end,
    /// [`Reset`](ErrorKind::Reset), or [`Closed`](ErrorKind::Closed) after [`finish`](Self::finish).
    ///
    /// # Cancel safety
    ///
    /// A cancelled send arrives whole or not at all.
    pub async fn send_message(&self, message: Message) -> Result<()> {
        self.half.peer.sender().send_message(self.half.id, message).await
    }

    /// Ends this direction: the peer gets what was sent, and then `None`.
    pub fn finish(&self) {
        self.half.peer.finish_channel(self.half.id);
    }

    /// In strict mode only [`finish`](Self::finish), or closing the sink, ends this direction cleanly.
    /// If the last clone is dropped before that, for whatever reason, the peer gets what was sent and
    /// then an [`ErrorKind::Reset`]. The other direction goes on.
    ///
    /// The mode is shared by all clones. It is the producer's: the consumer's has no bearing on what
    /// it receives. [`strict_channels`](crate::ContextBuilder::strict_channels) sets it for a context.
    pub fn set_strict(&self, on: bool) {
        self.half.strict.store(on, Ordering::Relaxed);
    }

    /// Ends both directions. The peer gets what was sent, and then an [`ErrorKind::Reset`] with the
    /// first 1,024 bytes of `reason`; what it has sent and you have not received is dropped. After
    /// [`finish`](Self::finish), the peer still sees a clean end.
    pub fn reset(&self, reason: &str) {
        self.half.peer.reset_channel(self.half.id, reason);
    }

    /// Waits until the peer has dropped its reading end, the channel has been reset, or the
    /// connection has ended, and says which.
    ///
    /// # Cancel safety
    ///
    /// Cancel-safe: it only observes.
    pub async fn stopped(&self) -> Error {
        self.half.peer.channel_stopped(self.half.id).await
    }
}

impl Clone for ChannelSender {
    fn clone(&self) -> Self {
        Self { sending: None, half: self.half.clone() }
    }
}

impl Drop for ChannelSender {
    fn drop(&mut self) {
        // Another clone may go on to finish the channel, without this one's messages.
        if std::thread::panicking() {
            self.reset("the sender panicked");
        }
    }
}

impl Sink<Message> for ChannelSender {
    type Error = Error;

    fn poll_ready(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Result<()>> {
        self.poll_flush(cx)
    }

    fn start_send(mut self: Pin<&mut Self>, message: Message) -> Result<()> {
        let half = self.half.clone();
        let mut send =
            Box::pin(async move { half.peer.sender().send_message(half.id, message).await });
        if let Poll::Ready(sent) = send.as_mut().poll(&mut Context::from_waker(Waker::noop())) {
            return sent;
        }
        // It has a place in line now, and would hold up other senders if nobody flushed it.
        self.sending = Some(self.half.peer.runtime().spawn(fork::task(send)));
        Ok(())
    }

    fn poll_flush(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Result<()>> {
        let Some(send) = &mut self.sending else { return Poll::Ready(Ok(())) };
        fork::check()?;
        let sent = ready!(Pin::new(&mut unconstrained(send)).poll(cx));
        self.sending = None;
        Poll::Ready(sent.unwrap_or_else(|_| Err(shutdown())))
    }

    fn poll_close(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Result<()>> {
        self.as_mut().poll_flush(cx).map_ok(|()| self.finish())
    }
}

/// The receiving direction of a [`Channel`]. Dropping it makes the peer's sends fail, and stops any
/// large transfer that a cancelled receive had started.
///
/// As a [`Stream`] it ends when the channel is finished, or after any error but
/// [`OutOfMemory`](ErrorKind::OutOfMemory).
pub struct ChannelReceiver {
    receiving: UnderWay<Option<Message>>,
    half: Arc<Half>,
    ended: bool,
}

impl ChannelReceiver {
    /// Receives the next message, as [`Endpoint::recv_message`](crate::Endpoint::recv_message) does,
    /// or `None` once the peer has finished the channel.
    ///
    /// # Errors
    ///
    /// Also [`Reset`](ErrorKind::Reset). If the connection ends before the channel does, that is an
    /// error too, so `None` always means that all that was sent has been received.
    ///
    /// # Cancel safety
    ///
    /// Cancel-safe: the message goes to the next receive.
    pub async fn recv_message(&mut self) -> Result<Option<Message>> {
        *self.receiving.get_mut() = None;
        self.half.peer.receiver().recv_message(self.half.id).await
    }

    /// Like [`recv_message`](Self::recv_message), but lets you choose where the frames land.
    ///
    /// # Errors
    ///
    /// As for [`recv_message`](Self::recv_message).
    ///
    /// # Cancel safety
    ///
    /// Cancel-safe: the message goes to the next receive.
    pub async fn recv_header(&mut self) -> Result<Option<Incoming>> {
        *self.receiving.get_mut() = None;
        let Half { peer, id, .. } = &*self.half;
        let taken = peer.receiver().recv_header(*id).await?;
        Ok(taken.map(|taken| Incoming::new(taken, Connection::Native(peer.clone()))))
    }

    /// From now on, mid-size messages from this host may be views of the sender's buffer, and not copies.
    /// It is for channels that last as long as their connection.
    pub(crate) fn read_in_place(&self) {
        self.half.peer.read_in_place(self.half.id);
    }

    /// See [`ChannelSender::reset`].
    pub fn reset(&self, reason: &str) {
        self.half.peer.reset_channel(self.half.id, reason);
    }
}

impl Stream for ChannelReceiver {
    type Item = Result<Message>;

    fn poll_next(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Option<Self::Item>> {
        let Self { receiving, half, ended } = self.get_mut();
        if *ended {
            return Poll::Ready(None);
        }
        let receive = receiving.get_mut().get_or_insert_with(|| {
            let half = half.clone();
            Box::pin(async move { half.peer.receiver().recv_message(half.id).await })
        });
        let received = ready!(receive.as_mut().poll(cx));
        *receiving.get_mut() = None;
        *ended = received.as_ref().is_err_and(|error| error.kind() != ErrorKind::OutOfMemory);
        Poll::Ready(received.transpose())
    }
}

impl Stream for Channel {
    type Item = Result<Message>;

    fn poll_next(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Option<Self::Item>> {
        Pin::new(&mut self.receiver).poll_next(cx)
    }
}

impl Sink<Message> for Channel {
    type Error = Error;

    fn poll_ready(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Result<()>> {
        Pin::new(&mut self.sender).poll_ready(cx)
    }

    fn start_send(mut self: Pin<&mut Self>, message: Message) -> Result<()> {
        Pin::new(&mut self.sender).start_send(message)
    }

    fn poll_flush(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Result<()>> {
        Pin::new(&mut self.sender).poll_flush(cx)
    }

    fn poll_close(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Result<()>> {
        Pin::new(&mut self.sender).poll_close(cx)
    }
}

impl fmt::Debug for ChannelSender {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("ChannelSender").field(&self.half.id).finish()
    }
}

impl fmt::Debug for ChannelReceiver {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("ChannelReceiver").field(&self.half.id).finish()
    }
}
