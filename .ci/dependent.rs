//! The program of a crate outside this repository, which `.ci/run` builds against its git URL.

use ucx_comm::{Context, Tag};

#[tokio::main]
async fn main() -> ucx_comm::Result<()> {
    let context = Context::new()?;
    let listener = context.listen("127.0.0.1:0").await?;
    let (client, server) =
        tokio::try_join!(context.connect(listener.local_addr()), listener.accept())?;

    client.send(Tag(7), "hello").await?;
    let frame = server.recv(Tag(7)).await?;
    assert_eq!(frame.into_host().as_deref(), Some(&b"hello"[..]));
    client.close().await
}
