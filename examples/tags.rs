//! Sends buffers under tags, and receives them in another order.

use bytes::Bytes;
use ucx_comm::{Context, ErrorKind, Result, Tag};

const GREETING: Tag = Tag(1);
const PAYLOAD: Tag = Tag(2);

#[tokio::main]
async fn main() -> Result<()> {
    let context = Context::new()?;
    let listener = context.listen("127.0.0.1:0").await?;
    let (client, server) =
        tokio::try_join!(context.connect(listener.local_addr()), listener.accept())?;

    // A small send completes without waiting for its receiver.
    client.send(GREETING, "hello").await?;

    // A large one waits, so the two run together. Each call hands its buffer back.
    let payload: Vec<u8> = (0..1 << 20).map(|i| (i % 251) as u8).collect();
    let (sent, received) =
        tokio::join!(client.send(PAYLOAD, payload), server.recv_into(PAYLOAD, vec![0; 2 << 20]));
    let (payload, (buffer, len)) = (sent?, received?);
    assert_eq!(buffer[..len], payload);
    println!("received {len} bytes into a buffer of {}", buffer.len());

    // A buffer that is too small loses nothing: the data waits for the next receive.
    let error = server.recv_into(GREETING, vec![0; 2]).await.unwrap_err();
    assert_eq!(error.kind(), ErrorKind::BufferTooSmall);

    // `recv` needs no size, since it takes a buffer from the context's pool.
    let greeting = Bytes::try_from(server.recv(GREETING).await?)?;
    assert_eq!(greeting, "hello");
    println!("received {greeting:?} over {}", server.transports().host());

    client.close().await
}
