//! A channel as a stream of bytes.

use std::net::SocketAddr;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};
use std::{fmt, io};

use bytes::{Buf, Bytes};
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};

use crate::channel::Half;
use crate::progress::WaitKey;

/// A [`Channel`](crate::Channel) as tokio's [`AsyncRead`] and [`AsyncWrite`], for code that expects a
/// socket.
///
/// Each write is copied and sent at once, so flushing does nothing, and it waits only when the reader
/// has fallen behind. Shutting down closes this direction alone. So does dropping it, unless the channel
/// was [strict](crate::ChannelSender::set_strict): then the reader gets an error and not a clean end.
pub struct ByteStream {
    writing: Arc<Half>,
    write: WaitKey,
    reading: Arc<Half>,
    read: WaitKey,
    unread: Bytes,
}

impl ByteStream {
    pub(crate) fn new(writing: Arc<Half>, reading: Arc<Half>) -> Self {
        Self {
            writing,
            write: WaitKey::default(),
            reading,
            read: WaitKey::default(),
            unread: Bytes::new(),
        }
    }

    /// Ends both directions, as [`ChannelSender::reset`](crate::ChannelSender::reset) does. The peer
    /// reads what was written, and then gets [`io::ErrorKind::ConnectionReset`] with the `reason`.
    pub fn reset(&mut self, reason: &str) {
        self.unread = Bytes::new();
        self.writing.peer.reset_channel(self.writing.id, reason);
    }

    /// The peer's address.
    pub fn peer_addr(&self) -> SocketAddr {
        self.writing.peer.route().peer_addr
    }
}

impl AsyncRead for ByteStream {
    fn poll_read(
        self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        into: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        let Self { reading, read, unread, .. } = self.get_mut();
        while unread.is_empty() && into.remaining() > 0 {
            match ready!(reading.peer.receiver().poll_read(cx, reading.id, read))? {
                Some(bytes) => *unread = bytes,
                None => break,
            }
        }
        while !unread.is_empty() && into.remaining() > 0 {
            let len = unread.len().min(into.remaining());
            into.put_slice(&unread[..len]);
            unread.advance(len);
            if unread.is_empty() {
                // This also lets go of the piece, which may lie in the peer's send buffer.
                let more =
                    (into.remaining() > 0).then(|| reading.peer.receiver().try_read(reading.id));
                *unread = more.flatten().unwrap_or_default();
            }
        }
        Poll::Ready(Ok(()))
    }
}

impl AsyncWrite for ByteStream {
    fn poll_write(
        self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        bytes: &[u8],
    ) -> Poll<io::Result<usize>> {
        let Self { writing, write, .. } = self.get_mut();
        writing.peer.sender().poll_write(cx, writing.id, write, bytes).map_err(Into::into)
    }

    fn poll_flush(self: Pin<&mut Self>, _: &mut Context<'_>) -> Poll<io::Result<()>> {
        Poll::Ready(Ok(()))
    }

    fn poll_shutdown(self: Pin<&mut Self>, _: &mut Context<'_>) -> Poll<io::Result<()>> {
        self.writing.peer.finish_channel(self.writing.id);
        Poll::Ready(Ok(()))
    }
}

impl Drop for ByteStream {
    fn drop(&mut self) {
        self.writing.peer.sender().stop_writing(self.writing.id, &mut self.write);
        self.reading.peer.receiver().stop_reading(self.reading.id, &mut self.read);
    }
}

impl fmt::Debug for ByteStream {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("ByteStream").field(&self.writing.id).finish()
    }
}
