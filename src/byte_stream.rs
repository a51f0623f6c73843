//! A channel as a stream of bytes.

mod blocking;
mod halves;

use std::net::SocketAddr;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};
use std::{fmt, io};

use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};

pub use self::blocking::{BlockingReader, BlockingWriter};
use self::halves::{ReadHalf, WriteHalf};
use crate::channel::Half;

/// A [`Channel`](crate::Channel) as tokio's [`AsyncRead`] and [`AsyncWrite`], for code that expects a
/// socket.
///
/// Each write is copied and sent at once, so flushing does nothing, and it waits only when the reader
/// has fallen behind. Shutting down closes this direction alone. So does dropping it, unless the channel
/// was [strict](crate::ChannelSender::set_strict): then the reader gets an error and not a clean end.
pub struct ByteStream {
    writing: WriteHalf,
    reading: ReadHalf,
}

impl ByteStream {
    pub(crate) fn new(writing: Arc<Half>, reading: Arc<Half>) -> Self {
        Self { writing: WriteHalf::new(writing), reading: ReadHalf::new(reading) }
    }

    /// Ends both directions, as [`ChannelSender::reset`](crate::ChannelSender::reset) does. The peer
    /// reads what was written, and then gets [`io::ErrorKind::ConnectionReset`] with the `reason`.
    pub fn reset(&mut self, reason: &str) {
        self.reading.consume(usize::MAX);
        self.writing.reset(reason);
    }

    /// The peer's address.
    pub fn peer_addr(&self) -> SocketAddr {
        self.writing.channel().peer.route().peer_addr
    }

    /// The two directions, for threads that are not async. No byte is lost, and the peer may use
    /// either form.
    ///
    /// A call that has to wait progresses the connection on its own thread. The context's driver is
    /// still needed between calls, and to notice a peer's death, so build the context outside any
    /// runtime or with a [`dedicated_thread`](crate::ContextBuilder::dedicated_thread).
    ///
    /// ```
    /// use std::io::{Read, Write};
    /// use futures::executor::block_on;
    ///
    /// # fn main() -> std::io::Result<()> {
    /// let context = ucx_comm::Context::new()?;
    /// let listener = block_on(context.listen("127.0.0.1:0"))?;
    /// let client = block_on(context.connect(listener.local_addr()))?;
    /// let server = block_on(listener.accept())?;
    ///
    /// let (_, mut writer) = block_on(client.open_channel(&()))?.into_byte_stream().into_blocking();
    /// writer.write_all(b"hello")?;
    /// writer.finish();
    ///
    /// let (mut reader, _) = block_on(server.accept_channel())?.into_byte_stream().into_blocking();
    /// let mut text = String::new();
    /// reader.read_to_string(&mut text)?;
    /// assert_eq!(text, "hello");
    /// # Ok(())
    /// # }
    /// ```
    pub fn into_blocking(self) -> (BlockingReader, BlockingWriter) {
        (BlockingReader::new(self.reading), BlockingWriter::new(self.writing))
    }
}

impl AsyncRead for ByteStream {
    fn poll_read(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        into: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        if into.remaining() > 0 {
            ready!(self.reading.poll_fill(cx))?;
            self.reading.drain(into.remaining(), |bytes| into.put_slice(bytes));
        }
        Poll::Ready(Ok(()))
    }
}

impl AsyncWrite for ByteStream {
    fn poll_write(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        bytes: &[u8],
    ) -> Poll<io::Result<usize>> {
        self.writing.poll_write(cx, bytes).map_err(Into::into)
    }

    fn poll_flush(self: Pin<&mut Self>, _: &mut Context<'_>) -> Poll<io::Result<()>> {
        Poll::Ready(Ok(()))
    }

    fn poll_shutdown(self: Pin<&mut Self>, _: &mut Context<'_>) -> Poll<io::Result<()>> {
        self.writing.finish();
        Poll::Ready(Ok(()))
    }
}

impl fmt::Debug for ByteStream {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("ByteStream").field(&self.writing.channel().id).finish()
    }
}
