//! Large writes in one direction, on anything that behaves as a socket.

use anyhow::Result;
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};

use crate::job::Work;
use crate::member::Member;
use crate::payload;

pub async fn run(
    member: &mut Member,
    work: &Work,
    mut stream: impl AsyncRead + AsyncWrite + Unpin,
) -> Result<()> {
    if member.role.leads {
        let source = payload::pattern(0, work.size);
        while member.again().await? {
            for _ in 0..work.count {
                stream.write_all(&source).await?;
            }
            stream.flush().await?;
            stream.read_u8().await?;
        }
        return Ok(());
    }
    let mut destination = payload::blank(work.size);
    while member.again().await? {
        for _ in 0..work.count {
            stream.read_exact(&mut destination).await?;
        }
        stream.write_u8(0).await?;
        stream.flush().await?;
    }
    payload::check(&destination, 0)
}
