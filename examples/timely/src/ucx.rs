//! What timely needs to run over a group: a stream to every other process.

use std::io::{self, Read, Write};
use std::net::Shutdown;
use std::sync::Arc;

use futures::future::try_join_all;
use parking_lot::Mutex;
use timely::communication::allocator::zero_copy::stream::Stream;
use ucx_comm::{BlockingReader, BlockingWriter, Group};

/// The streams by rank, with `None` for our own. Every rank calls this.
pub async fn connect(group: &Group) -> ucx_comm::Result<Vec<Option<Socket>>> {
    let sockets = (0..group.size()).map(async |rank| {
        if rank == group.rank() {
            return Ok(None);
        }
        let peer = group.peer(rank).await?;
        let channel = match rank < group.rank() {
            true => peer.open_channel(&()).await?,
            false => peer.accept_channel().await?,
        };
        let (reader, writer) = channel.into_byte_stream().into_blocking();
        Ok(Some(Socket(Arc::new((Mutex::new(reader), Mutex::new(writer))))))
    });
    try_join_all(sockets).await
}

/// Timely gives one clone to a thread that reads and one to a thread that writes, so nobody waits for
/// these locks.
#[derive(Clone)]
pub struct Socket(Arc<(Mutex<BlockingReader>, Mutex<BlockingWriter>)>);

impl Read for Socket {
    fn read(&mut self, into: &mut [u8]) -> io::Result<usize> {
        self.0.0.lock().read(into)
    }
}

impl Write for Socket {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.0.1.lock().write(bytes)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

/// Timely only ever asks for blocking streams, and shuts down only their writing.
impl Stream for Socket {
    fn try_clone(&self) -> io::Result<Self> {
        Ok(self.clone())
    }

    fn set_nonblocking(&self, nonblocking: bool) -> io::Result<()> {
        if nonblocking { Err(io::ErrorKind::Unsupported.into()) } else { Ok(()) }
    }

    fn shutdown(&self, how: Shutdown) -> io::Result<()> {
        if how != Shutdown::Write {
            return Err(io::ErrorKind::Unsupported.into());
        }
        self.0.1.lock().finish();
        Ok(())
    }
}
