//! A byte stream's directions as `std::io`'s `Read` and `Write`.

use std::fmt;
use std::io::{self, BufRead, Read, Write};
use std::time::{Duration, Instant};

use bytes::BufMut;

use super::halves::{ReadHalf, WriteHalf};
use crate::progress::ThreadWaiter;
use crate::{Result, error};

/// The reading direction of a [`ByteStream`](crate::ByteStream), for a thread that may block.
///
/// A read that has to wait polls the connection, within the context's
/// [`spin`](crate::ContextBuilder::spin) and only while that pays, and then sleeps. As a [`BufRead`]
/// it gives the bytes where they arrived, with no copy. Dropping it makes the peer's writes fail.
///
/// On one host, a thread that does little but read takes the place of the context's driver for its
/// connection, which saves a wake-up and takes one more file descriptor. When it stops, tasks that
/// wait on that connection may be held up for a few milliseconds, once.
///
/// # Errors
///
/// A read gives 0 only at a clean end. It fails with [`io::ErrorKind::ConnectionReset`] if the stream
/// was reset or the peer has died, and with [`io::ErrorKind::TimedOut`] after its
/// [time-out](Self::set_timeout). Each error holds an [`Error`](crate::Error).
pub struct BlockingReader {
    half: ReadHalf,
    waiter: ThreadWaiter,
    timeout: Option<Duration>,
}

impl BlockingReader {
    pub(super) fn new(mut half: ReadHalf) -> Self {
        half.stop_waiting();
        Self { waiter: half.channel().peer.thread_waiter(), half, timeout: None }
    }

    /// Limits how long each read waits. With zero it takes what has arrived, and with `None`, the
    /// default, it waits for ever. A read that times out loses nothing, and the next one may succeed.
    pub fn set_timeout(&mut self, timeout: Option<Duration>) {
        self.timeout = timeout;
    }

    fn fill(&mut self) -> Result<()> {
        let Self { half, waiter, timeout } = self;
        if half.try_fill() {
            return Ok(());
        }
        let check = |half: &mut ReadHalf| half.try_fill().then_some(Ok(()));
        waiter.receive(deadline(*timeout), half, check, ReadHalf::poll_fill).unwrap_or_else(|| {
            half.stop_waiting();
            let (peer, limit) =
                (half.channel().peer.route().peer_addr, timeout.unwrap_or_default());
            Err(error!(
                TimedOut,
                "{peer} wrote nothing for {limit:?}; read again, or allow longer with `set_timeout`"
            ))
        })
    }
}

impl Read for BlockingReader {
    fn read(&mut self, mut into: &mut [u8]) -> io::Result<usize> {
        if !into.is_empty() {
            self.fill()?;
        }
        Ok(self.half.drain(into.len(), |bytes| into.put_slice(bytes)))
    }
}

impl BufRead for BlockingReader {
    fn fill_buf(&mut self) -> io::Result<&[u8]> {
        self.fill()?;
        Ok(self.half.unread())
    }

    fn consume(&mut self, len: usize) {
        self.half.consume(len);
    }
}

impl fmt::Debug for BlockingReader {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("BlockingReader").field(&self.half.channel().id).finish()
    }
}

/// The writing direction of a [`ByteStream`](crate::ByteStream), for a thread that may block.
///
/// Each write is copied and sent at once, so flushing does nothing, and it waits only when the reader
/// has fallen behind. Dropping it is [`finish`](Self::finish), unless the channel was
/// [strict](crate::ChannelSender::set_strict) or the thread is panicking: then the reader gets an error.
///
/// # Errors
///
/// A write fails with [`io::ErrorKind::BrokenPipe`] after `finish` or once the peer has dropped its
/// reader, with [`io::ErrorKind::ConnectionReset`] if the stream was reset or the peer has died, and
/// with [`io::ErrorKind::TimedOut`] after its [time-out](Self::set_timeout). Each error holds an
/// [`Error`](crate::Error).
pub struct BlockingWriter {
    half: WriteHalf,
    waiter: ThreadWaiter,
    timeout: Option<Duration>,
}

impl BlockingWriter {
    pub(super) fn new(mut half: WriteHalf) -> Self {
        half.stop_waiting();
        Self { waiter: half.channel().peer.thread_waiter(), half, timeout: None }
    }

    /// Limits how long each write waits for the reader. With zero it writes what there is room for,
    /// and with `None`, the default, it waits for ever. A write that times out has written nothing,
    /// though a `write_all` may have written a part.
    pub fn set_timeout(&mut self, timeout: Option<Duration>) {
        self.timeout = timeout;
    }

    /// Ends this direction: the peer reads what was written, and then the end of the stream.
    pub fn finish(&self) {
        self.half.finish();
    }

    /// Ends both directions, as [`ByteStream::reset`](crate::ByteStream::reset) does. A read that is
    /// waiting on another thread fails.
    pub fn reset(&self, reason: &str) {
        self.half.reset(reason);
    }
}

impl Write for BlockingWriter {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        let Self { half, waiter, timeout } = self;
        let written = waiter.block_on(deadline(*timeout), |cx| half.poll_write(cx, bytes));
        Ok(written.unwrap_or_else(|| {
            half.stop_waiting();
            let (peer, limit) =
                (half.channel().peer.route().peer_addr, timeout.unwrap_or_default());
            Err(error!(
                TimedOut,
                "{peer} made no room for {limit:?}; write again, or allow longer with `set_timeout`"
            ))
        })?)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

impl fmt::Debug for BlockingWriter {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("BlockingWriter").field(&self.half.channel().id).finish()
    }
}

/// A time-out too long for the clock is none.
fn deadline(timeout: Option<Duration>) -> Option<Instant> {
    timeout.and_then(|timeout| Instant::now().checked_add(timeout))
}
