//! Uses the crate from plain threads, in a program that starts no tokio runtime.

use std::thread;

use bytes::Bytes;
use futures::executor::block_on;
use ucx_comm::{Context, Listener, Result, Tag};

const ECHO: Tag = Tag(0);

fn main() -> Result<()> {
    // Made outside a runtime, a context drives UCX on a thread of its own. Any executor can then
    // poll its futures.
    let context = Context::new()?;
    let listener = block_on(context.listen("127.0.0.1:0"))?;
    let address = listener.local_addr();
    let server = thread::spawn(|| block_on(echo_once(listener)));

    let endpoint = block_on(context.connect(address))?;
    let sent = block_on(endpoint.send(ECHO, vec![42_u8; 1 << 20]))?;
    let echoed = Bytes::try_from(block_on(endpoint.recv(ECHO))?)?;
    assert_eq!(echoed, sent);
    println!("{} bytes came back", echoed.len());

    block_on(endpoint.close())?;
    server.join().expect("the server does not panic")
}

async fn echo_once(listener: Listener) -> Result<()> {
    let endpoint = listener.accept().await?;
    let frame = endpoint.recv(ECHO).await?;
    endpoint.send(ECHO, frame).await?;
    endpoint.closed().await;
    Ok(())
}
