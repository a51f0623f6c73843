//! tokio's TCP and Unix sockets, with no framing.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;

use anyhow::Result;
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};
use tokio::net::{TcpListener, TcpStream, UnixListener, UnixStream};

use crate::member::Member;
use crate::payload;

pub async fn serve_tcp(mut member: Member) -> Result<()> {
    let socket = if member.role.leads {
        let listener = TcpListener::bind("127.0.0.1:0").await?;
        member.swap_addresses(listener.local_addr()?.to_string()).await?;
        listener.accept().await?.0
    } else {
        TcpStream::connect(String::from_utf8(member.swap_addresses([]).await?)?).await?
    };
    socket.set_nodelay(true)?;
    echo(member, socket).await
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
    echo(member, socket).await
}

async fn echo(mut member: Member, mut socket: impl AsyncRead + AsyncWrite + Unpin) -> Result<()> {
    while let Some(work) = member.next_work().await? {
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
        payload::check(&destination, 0)?;
    }
    Ok(())
}
