//! One end of a connection.

use std::fmt;
use std::net::SocketAddr;
use std::sync::Arc;

use futures::FutureExt;
use serde::Serialize;

use crate::connection::{Connection, NativePeer};
use crate::memory::{Lease, Location};
use crate::one_sided::Operation;
use crate::transfer::Direction;
use crate::{
    BufferError, Channel, EndpointStats, Error, Frame, FrameInfo, Incoming, Message, Ranges,
    RecvBuffer, Result, SendBuffer, Ticket, Transports, Ucxx, error,
};

/// Matches a send with a receive, within one connection.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Tag(pub u64);

/// What is at the other end of a connection.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum PeerKind {
    /// This crate.
    Rust,
    /// ucxx, or Dask on top of it.
    Python,
}

/// One end of a connection. Clones name the same, and any number of tasks can use them at once.
///
/// Dropping the last clone, and the last [`Channel`] and [`Incoming`], closes the connection in the
/// background. Await [`close`](Self::close) to learn that all has arrived before you exit.
///
/// # When a send completes
///
/// Up to 32 KiB of host data, in any number of frames, is copied and sent at once, provided that the
/// receiver has not fallen [too far behind](crate::ContextBuilder::max_unread_per_channel); a loan
/// goes at once too. Less than 1 MiB usually does, while a budget lasts. Anything else, and device
/// data, goes straight from the sender's buffer to the receiver's, so **a send above 32 KiB may wait
/// until the peer receives it**. Two sides that both await such a send before they receive can wait
/// for ever: join the two instead.
///
/// # Order
///
/// Under one tag, and on one channel, payloads are received in the order in which their sends were
/// first polled, by receives in the order in which they were first polled. Different tags can be
/// received in any order: a send that is being polled reaches a receive or probe that waits for it,
/// however much lies unread under other tags.
///
/// # CUDA streams
///
/// An operation on a device buffer waits, without blocking a thread, for the work that is queued on
/// the buffer's stream when the method is called. When it completes, the GPU has finished with the
/// buffer, and any stream can use it.
#[derive(Clone)]
pub struct Endpoint {
    connection: Connection,
}

impl Endpoint {
    pub(crate) fn new(connection: Connection) -> Self {
        Self { connection }
    }

    /// Sends `buffer` under `tag`, and gives it back.
    ///
    /// # Errors
    ///
    /// If the connection has ended, the payload passes the peer's limit, or the loaded UCX cannot
    /// move device memory. [`Stopped`](crate::ErrorKind::Stopped) if the peer discards the payload while
    /// the send waits. The error carries the buffer where that is safe.
    ///
    /// # Cancel safety
    ///
    /// A cancelled send arrives whole or not at all, and its buffer is dropped once UCX has let go.
    pub fn send<B: SendBuffer>(
        &self,
        tag: Tag,
        buffer: B,
    ) -> impl Future<Output = Result<B, BufferError<B>>> + Send {
        self.connection.send_tag(tag.0, buffer)
    }

    /// Receives the next payload under `tag`, of any size, in the kind of memory that it was sent
    /// from. Device data lands on the host if the loaded UCX has no GPU.
    ///
    /// # Errors
    ///
    /// [`Closed`](crate::ErrorKind::Closed) after the last payload of a closed connection, the reason
    /// if it has failed, or [`OutOfMemory`](crate::ErrorKind::OutOfMemory), which leaves the payload
    /// queued.
    ///
    /// # Cancel safety
    ///
    /// Cancel-safe: the payload goes to the next receive.
    pub async fn recv(&self, tag: Tag) -> Result<Frame> {
        self.connection.recv_tag(tag.0).await
    }

    /// Receives the next payload under `tag` into the start of `buffer`, whichever kind of memory it
    /// was sent from. Returns the buffer, its length unchanged, and the payload's size in bytes.
    ///
    /// # Errors
    ///
    /// [`BufferTooSmall`](crate::ErrorKind::BufferTooSmall), which leaves the payload queued, or as
    /// for [`recv`](Self::recv). The error carries the buffer where that is safe.
    ///
    /// # Cancel safety
    ///
    /// The payload is never lost: it goes to the next receive. The buffer is dropped once UCX has let
    /// go of it. To stop the transfer and keep the buffer, use [`recv_into_until`](Self::recv_into_until).
    pub fn recv_into<B: RecvBuffer>(
        &self,
        tag: Tag,
        buffer: B,
    ) -> impl Future<Output = Result<(B, usize), BufferError<B>>> + Send {
        self.connection.recv_tag_into(tag.0, buffer)
    }

    /// Like [`recv_into`](Self::recv_into), but gives up when `stop` completes, such as a timer or a
    /// cancellation token. It then returns the buffer with `None`.
    ///
    /// The payload that it would have received is [discarded](Self::discard), now or when it comes, so
    /// give each request a tag of its own: a retry under the same tag loses its reply if the first never
    /// comes. A payload that is here and needs no transfer is returned even if `stop` has completed.
    ///
    /// A transfer that has begun ends within a few chunks, or with a Python peer runs to its end. The
    /// buffer may be partly filled, but nothing writes to it after this returns it. That takes the
    /// sender's answer, so it is an error if the connection fails first.
    ///
    /// # Errors
    ///
    /// As for [`recv_into`](Self::recv_into).
    ///
    /// # Cancel safety
    ///
    /// As for [`recv_into`](Self::recv_into), unless `stop` has completed: then the payload stays
    /// discarded.
    pub fn recv_into_until<B: RecvBuffer>(
        &self,
        tag: Tag,
        buffer: B,
        stop: impl Future + Send,
    ) -> impl Future<Output = Result<(B, Option<usize>), BufferError<B>>> + Send {
        self.connection.recv_tag_into_until(tag.0, buffer, stop.map(drop))
    }

    /// Drops the next payload under `tag`, now or when it comes. It takes its place among the receives
    /// at this call, and does not keep the connection open.
    ///
    /// Use it for a reply that you have stopped waiting for, which would otherwise hold some of the
    /// peer's credit, or its buffer, until the connection ends. A large payload is not moved, and a Rust
    /// peer's send that waits for it to be fails with [`Stopped`](crate::ErrorKind::Stopped).
    pub fn discard(&self, tag: Tag) {
        self.connection.discard(tag.0, 1);
    }

    /// Gives up `tag` for the rest of the connection, and [discards](Self::discard) every payload under
    /// it. Do not receive under it afterwards: such a receive would take any one of them.
    pub fn discard_all(&self, tag: Tag) {
        self.connection.discard(tag.0, usize::MAX);
    }

    /// Waits for a payload under `tag`, and describes it without receiving it. A Python peer's is
    /// always said to be on the host.
    ///
    /// # Errors
    ///
    /// If the connection has ended with nothing left under the tag.
    ///
    /// # Cancel safety
    ///
    /// Cancel-safe: it only observes.
    pub async fn probe(&self, tag: Tag) -> Result<FrameInfo> {
        self.connection.probe(tag.0).await
    }

    /// Like [`probe`](Self::probe), without waiting.
    ///
    /// # Errors
    ///
    /// If the connection has ended with nothing left under the tag.
    pub fn try_probe(&self, tag: Tag) -> Result<Option<FrameInfo>> {
        self.connection.try_probe(tag.0)
    }

    /// Sends a message. To a Python peer it goes in Dask's framing, with the header as frame 0.
    ///
    /// # Errors
    ///
    /// If the connection has ended, the message passes one of the peer's limits, or the loaded UCX
    /// cannot move device memory.
    ///
    /// # Cancel safety
    ///
    /// A cancelled send arrives whole or not at all.
    pub async fn send_message(&self, message: Message) -> Result<()> {
        self.connection.send_message(message).await
    }

    /// Receives the next message into the context's pools.
    ///
    /// # Errors
    ///
    /// As for [`recv`](Self::recv).
    ///
    /// # Cancel safety
    ///
    /// Cancel-safe: the message goes to the next receive.
    pub async fn recv_message(&self) -> Result<Message> {
        self.connection.recv_message().await
    }

    /// Receives the next message's header, so that you can choose where its frames land.
    ///
    /// With a Python peer, the next message can be received only once this one has been accepted or
    /// declined.
    ///
    /// # Errors
    ///
    /// [`Closed`](crate::ErrorKind::Closed) after the last message of a closed connection, or the
    /// reason if it has failed.
    ///
    /// # Cancel safety
    ///
    /// Cancel-safe: the message goes to the next receive.
    pub async fn recv_header(&self) -> Result<Incoming> {
        Ok(Incoming::new(self.connection.recv_header().await?, self.connection.clone()))
    }

    /// Opens a channel, which the peer gets from [`accept_channel`](Self::accept_channel) with
    /// `header`. You can send on it at once.
    ///
    /// It never waits, so the headers of channels that the peer has not accepted are bounded only by
    /// its [`max_channels`](crate::ContextBuilder::max_channels). For a channel per request, use
    /// [`open_channel_when_ready`](Self::open_channel_when_ready).
    ///
    /// # Errors
    ///
    /// If the connection has ended, the peer is Python, or it allows no more channels.
    ///
    /// # Cancel safety
    ///
    /// Cancel-safe: the channel is either returned or never opened.
    pub fn open_channel<T: Serialize + ?Sized>(
        &self,
        header: &T,
    ) -> impl Future<Output = Result<Channel>> + Send + use<'_, T> {
        let header = Message::new(header);
        async move {
            let (header, peer) = (header?, self.native("a channel")?);
            let id = peer.sender().open_channel(header.raw_header())?;
            Ok(Channel::new(peer.clone(), id, header))
        }
    }

    /// Like [`open_channel`](Self::open_channel), but waits while the peer has
    /// [too much unread](crate::ContextBuilder::max_unread) or allows no more channels. Those who wait
    /// are served in order.
    ///
    /// # Errors
    ///
    /// If the connection has ended, the peer is Python or allows no channels at all, or the header
    /// passes its limit.
    ///
    /// # Cancel safety
    ///
    /// Cancel-safe: the channel is either returned or never opened.
    pub fn open_channel_when_ready<T: Serialize + ?Sized>(
        &self,
        header: &T,
    ) -> impl Future<Output = Result<Channel>> + Send + use<'_, T> {
        let header = Message::new(header);
        async move {
            let (header, peer) = (header?, self.native("a channel")?);
            let id = peer.sender().open_channel_when_ready(header.raw_header()).await?;
            Ok(Channel::new(peer.clone(), id, header))
        }
    }

    /// Waits for the next channel that the peer opens.
    ///
    /// # Errors
    ///
    /// If the connection has ended, or the peer is Python.
    ///
    /// # Cancel safety
    ///
    /// Cancel-safe: no channel is lost.
    pub async fn accept_channel(&self) -> Result<Channel> {
        let peer = self.native("a channel")?;
        let (id, header) = peer.accept_channel().await?;
        Ok(Channel::new(peer.clone(), id, header))
    }

    /// Reads `ranges` of the peer's [`Grant`](crate::Grant) into the start of `buffer`, whichever kind of
    /// memory each is, and gives the buffer back. [`Pages`](crate::Pages) must have the ranges' total.
    ///
    /// The peer's application takes no part. What is read while some peer puts to the same bytes is, byte by
    /// byte, the old or the new. A host copy of 8 MiB or more uses up to four threads.
    ///
    /// # Errors
    ///
    /// [`Revoked`](crate::ErrorKind::Revoked), [`Expired`](crate::ErrorKind::Expired),
    /// [`InvalidTicket`](crate::ErrorKind::InvalidTicket), [`OutOfBounds`](crate::ErrorKind::OutOfBounds),
    /// [`AccessDenied`](crate::ErrorKind::AccessDenied) and
    /// [`BufferTooSmall`](crate::ErrorKind::BufferTooSmall) leave the connection usable, and carry the buffer.
    /// After the first two its contents are unspecified. [`Unsupported`](crate::ErrorKind::Unsupported) if the
    /// peer is Python, or a release without grants. If the connection is closed or fails meanwhile, the error
    /// carries the buffer where that is safe.
    ///
    /// # Cancel safety
    ///
    /// The transfer stops within a step, and the buffer is then dropped. Until then it may be written to, so
    /// before you reuse [`Foreign`](crate::Foreign) pages, await
    /// [`ranges_released`](crate::Foreign::ranges_released). A step that waits for a stopped owner lasts until
    /// that resumes or the connection ends.
    pub fn get<B: RecvBuffer, R: Into<Ranges>>(
        &self,
        ticket: &Ticket,
        ranges: R,
        mut buffer: B,
    ) -> impl Future<Output = Result<B, BufferError<B>>> + Send + use<'_, B, R> {
        let location = buffer.location_mut();
        self.one_sided(Direction::Receive, ticket, ranges.into(), buffer, location, None)
    }

    /// Like [`get`](Self::get), and once that has succeeded sends `note`, of up to 256 bytes, to the grant's
    /// [`completed`](crate::Grant::completed). It does not wait for the note to arrive, and one that
    /// comes after the revocation is dropped. With an empty range, this only sends the note.
    ///
    /// # Errors
    ///
    /// As for [`get`](Self::get), or [`LimitExceeded`](crate::ErrorKind::LimitExceeded) while the peer has
    /// 65,536 notes unread.
    ///
    /// # Cancel safety
    ///
    /// As for [`get`](Self::get). The note is sent only if all the data has moved.
    pub fn get_with_note<B: RecvBuffer, R: Into<Ranges>>(
        &self,
        ticket: &Ticket,
        ranges: R,
        mut buffer: B,
        note: &[u8],
    ) -> impl Future<Output = Result<B, BufferError<B>>> + Send + use<'_, B, R> {
        let location = buffer.location_mut();
        self.one_sided(Direction::Receive, ticket, ranges.into(), buffer, location, Some(note))
    }

    /// Writes all of `buffer` to `ranges` of the peer's [`Grant`](crate::Grant), and gives it back once the
    /// data is in place. The two must have the same total.
    ///
    /// Where two puts that are under way at once overlap, or two ranges of one put, each byte ends up as one
    /// of the two had it, and they may be mixed. A put that starts after another has returned wins.
    ///
    /// # Errors
    ///
    /// As for [`get`](Self::get). A put that is revoked or expires on its way may have been made in part.
    ///
    /// # Cancel safety
    ///
    /// As for [`get`](Self::get). It may have been made in part, and may write for one more step: only the
    /// owner's [`revoke`](crate::Grant::revoke) shows that writing has ended.
    pub fn put<B: SendBuffer, R: Into<Ranges>>(
        &self,
        ticket: &Ticket,
        ranges: R,
        mut buffer: B,
    ) -> impl Future<Output = Result<B, BufferError<B>>> + Send + use<'_, B, R> {
        let location = Ok(buffer.location());
        self.one_sided(Direction::Send, ticket, ranges.into(), buffer, location, None)
    }

    /// Like [`put`](Self::put), with a note as for [`get_with_note`](Self::get_with_note).
    ///
    /// # Errors
    ///
    /// As for [`get_with_note`](Self::get_with_note).
    ///
    /// # Cancel safety
    ///
    /// As for [`put`](Self::put). The note is sent only if all the data is in place.
    pub fn put_with_note<B: SendBuffer, R: Into<Ranges>>(
        &self,
        ticket: &Ticket,
        ranges: R,
        mut buffer: B,
        note: &[u8],
    ) -> impl Future<Output = Result<B, BufferError<B>>> + Send + use<'_, B, R> {
        let location = Ok(buffer.location());
        self.one_sided(Direction::Send, ticket, ranges.into(), buffer, location, Some(note))
    }

    fn one_sided<B: SendBuffer>(
        &self,
        direction: Direction,
        ticket: &Ticket,
        ranges: Ranges,
        buffer: B,
        location: Result<Location>,
        note: Option<&[u8]>,
    ) -> impl Future<Output = Result<B, BufferError<B>>> + Send + use<'_, B> {
        let started = Lease::start(buffer, location)
            .map(|(lease, ours)| (lease, Operation::new(direction, ticket, ranges, ours, note)));
        async move {
            let (lease, operation) = started?;
            let outcome =
                async move { self.native("a get or a put")?.grants().run(operation?).await };
            let outcome = outcome.await;
            lease.finish(outcome).map(|(buffer, ())| buffer)
        }
    }

    /// Closes the connection in both directions, and waits until all that was sent has arrived.
    ///
    /// The peer need not call anything but the receives of your large payloads. Sends on either side
    /// then fail, and each side can still receive what has reached it. Large payloads of the peer's
    /// that you have not started to receive are refused.
    ///
    /// A Python peer acknowledges nothing, so with one this means only that its UCX has the data,
    /// or that it had closed first.
    ///
    /// # Errors
    ///
    /// If something may not have arrived: the connection failed, the peer closed without receiving
    /// it, or the [time-out](crate::ContextBuilder::close_timeout) passed.
    ///
    /// # Cancel safety
    ///
    /// Once polled, the close goes on in the background.
    pub async fn close(&self) -> Result<()> {
        self.connection.close().await
    }

    /// Ends the connection at once. Pending calls on both sides fail, and what is in flight may be
    /// lost.
    pub fn abort(&self) {
        self.connection.abort();
    }

    /// Waits for the connection to end, and says why: [`Closed`](crate::ErrorKind::Closed) if it was
    /// graceful. What had arrived can still be received.
    ///
    /// # Cancel safety
    ///
    /// Cancel-safe: it only observes.
    pub async fn closed(&self) -> Error {
        self.connection.closed().await
    }

    /// What [`closed`](Self::closed) gives, if the connection has ended.
    pub fn close_reason(&self) -> Option<Error> {
        self.connection.close_reason()
    }

    /// Whether the connection has ended. While a graceful close is under way it has not, though calls
    /// may already fail with [`Closed`](crate::ErrorKind::Closed).
    pub fn is_closed(&self) -> bool {
        self.close_reason().is_some()
    }

    /// A number that clones share, and that no other connection of this process ever has. The peer's
    /// end has its own.
    pub fn id(&self) -> u64 {
        self.connection.route().our_id.into()
    }

    /// This side's address.
    pub fn local_addr(&self) -> SocketAddr {
        self.connection.route().local_addr
    }

    /// The peer's address.
    pub fn peer_addr(&self) -> SocketAddr {
        self.connection.route().peer_addr
    }

    /// Whether the peer is Rust or Python.
    pub fn peer_kind(&self) -> PeerKind {
        match self.connection {
            Connection::Native(_) => PeerKind::Rust,
            Connection::Python(_) => PeerKind::Python,
        }
    }

    /// The paths that host and device data take.
    ///
    /// CUDA IPC is tried before it is relied on: as the two connect, if both have a CUDA context by then,
    /// and otherwise with the first device data. If it does not work, this stops naming it.
    pub fn transports(&self) -> Transports {
        self.connection.route().working_transports()
    }

    /// The connection's counters.
    pub fn stats(&self) -> EndpointStats {
        self.connection.stats()
    }

    /// The calls of Python's `ucxx.Endpoint` that have no counterpart here.
    ///
    /// # Errors
    ///
    /// [`Unsupported`](crate::ErrorKind::Unsupported) if the peer is Rust.
    pub fn ucxx(&self) -> Result<Ucxx> {
        match &self.connection {
            Connection::Python(peer) => Ok(Ucxx::new(peer.clone())),
            Connection::Native(_) => Err(error!(
                Unsupported,
                "ucxx's calls need a Python peer, and {} is a Rust one; use tags or messages",
                self.peer_addr()
            )),
        }
    }

    /// Waits until a message has arrived or none can, without taking a place among the receives.
    pub(crate) async fn message_ready(&self) {
        self.connection.message_ready().await;
    }

    /// Has errors call the peer by `name`, and not by its address.
    pub(crate) fn name_peer(&self, name: String) {
        self.connection.name_peer(name);
    }

    fn native(&self, what: &str) -> Result<&Arc<NativePeer>> {
        match &self.connection {
            Connection::Native(peer) => Ok(peer),
            Connection::Python(_) => Err(error!(
                Unsupported,
                "{what} needs a Rust peer, and {} is a Python one; use tags or messages",
                self.peer_addr()
            )),
        }
    }
}

impl fmt::Debug for Endpoint {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Endpoint")
            .field("local_addr", &self.local_addr())
            .field("peer_addr", &self.peer_addr())
            .field("peer_kind", &self.peer_kind())
            .finish()
    }
}
