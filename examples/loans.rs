//! Lends a buffer to another process on the same host, which reads it in place.
//!
//! The program starts a copy of itself as the lender, and keeps the view after that has exited.

use std::env;
use std::error::Error;

use bytes::Bytes;
use tokio::process::Command;
use ucx_comm::{Context, Tag};

const TABLE: Tag = Tag(1);
const LEN: usize = 10_000_000;

#[tokio::main]
async fn main() -> Result<(), Box<dyn Error>> {
    match env::args().nth(1) {
        None => borrow().await,
        Some(address) => lend(&address).await,
    }
}

async fn borrow() -> Result<(), Box<dyn Error>> {
    let context = Context::new()?;
    let listener = context.listen("127.0.0.1:0").await?;
    let mut lender = Command::new(env::current_exe()?)
        .arg(listener.local_addr().to_string())
        .kill_on_drop(true)
        .spawn()?;
    let endpoint = tokio::select! {
        biased;
        endpoint = listener.accept() => endpoint?,
        status = lender.wait() => return Err(format!("the lender left early: {}", status?).into()),
    };

    // The receiver does nothing special, and gets ordinary `Bytes`.
    let table = Bytes::try_from(endpoint.recv(TABLE).await?)?;

    assert!(lender.wait().await?.success());
    assert!(table.iter().copied().eq(contents()));
    println!("read {} bytes after their lender had exited", table.len());
    Ok(())
}

async fn lend(address: &str) -> Result<(), Box<dyn Error>> {
    let context = Context::new()?;
    let endpoint = context.connect(address).await?;

    // Only memory from the shared pool is lent. To a peer on another host, this code copies.
    let mut buffer = context.shared_pool().alloc(LEN)?;
    buffer.iter_mut().zip(contents()).for_each(|(byte, value)| *byte = value);
    endpoint.send(TABLE, buffer.freeze()).await?;

    let lent = endpoint.stats().lent_bytes;
    assert_eq!(lent, LEN as u64, "the buffer was copied over {}", endpoint.transports().host());
    println!("lent {lent} bytes");
    Ok(endpoint.close().await?)
}

fn contents() -> impl Iterator<Item = u8> {
    (0..LEN).map(|i| (i % 251) as u8)
}
