//! tokio's TCP and Unix sockets, with no framing.

pub mod mesh;
pub mod store;

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;

use anyhow::{Result, bail};
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};
use tokio::net::{TcpListener, TcpStream, UnixListener, UnixStream};

use super::byte_stream;
use super::paced::{self, Pipe};
use crate::job::{Pattern, Work};
use crate::member::Member;
use crate::payload;

pub async fn serve_tcp(mut member: Member) -> Result<()> {
    let socket = if member.role.leads {
        let listener = TcpListener::bind("127.0.0.1:0").await?;
        member.swap_addresses(listener.local_addr()?.to_string()).await?;
        accept(&listener).await?
    } else {
        connect(&member.swap_addresses([]).await?).await?
    };
    serve(member, socket).await
}

pub async fn serve_unix(mut member: Member) -> Result<()> {
    let socket = if member.role.leads {
        let folder = tempfile::tempdir()?;
        let path = folder.path().join("socket");
        let listener = UnixListener::bind(&path)?;
        member.swap_addresses(path.as_os_str().as_bytes()).await?;
        listener.accept().await?.0
    } else {
        UnixStream::connect(OsStr::from_bytes(&member.swap_addresses([]).await?)).await?
    };
    serve(member, socket).await
}

async fn accept(listener: &TcpListener) -> Result<TcpStream> {
    let (socket, _) = listener.accept().await?;
    socket.set_nodelay(true)?;
    Ok(socket)
}

async fn connect(address: &[u8]) -> Result<TcpStream> {
    let socket = TcpStream::connect(str::from_utf8(address)?).await?;
    socket.set_nodelay(true)?;
    Ok(socket)
}

async fn serve(mut member: Member, mut socket: impl AsyncRead + AsyncWrite + Unpin) -> Result<()> {
    while let Some(work) = member.next_work().await? {
        let (member, socket) = (&mut member, &mut socket);
        match work.pattern {
            Pattern::Echo => echo(member, &work, socket).await?,
            Pattern::ByteStream => byte_stream::run(member, &work, socket).await?,
            Pattern::Trickle => paced::trickle(member, &work, Socket(socket)).await?,
            Pattern::RoundTrip => paced::round_trips(member, &work, Socket(socket)).await?,
            pattern => bail!("{pattern:?} is not measured on sockets"),
        }
    }
    Ok(())
}

async fn echo(
    member: &mut Member,
    work: &Work,
    mut socket: impl AsyncRead + AsyncWrite + Unpin,
) -> Result<()> {
    let (source, mut destination) = (payload::pattern(0, work.size), payload::blank(work.size));
    while member.again().await? {
        if member.role.leads {
            socket.write_all(&source).await?;
        }
        socket.read_exact(&mut destination).await?;
        if !member.role.leads {
            socket.write_all(&source).await?;
        }
    }
    payload::check(&destination, 0)
}

struct Socket<S>(S);

impl<S: AsyncRead + AsyncWrite + Unpin> Pipe for Socket<S> {
    async fn give(&mut self, from: Vec<u8>) -> Result<Vec<u8>> {
        self.0.write_all(&from).await?;
        Ok(from)
    }

    async fn take(&mut self, mut into: Vec<u8>) -> Result<Vec<u8>> {
        self.0.read_exact(&mut into).await?;
        Ok(into)
    }
}
