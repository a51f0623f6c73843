//! Sends a typed header with several frames as one message.

use bytes::Bytes;
use serde::{Deserialize, Serialize};
use ucx_comm::{Context, ErrorKind, Frame, Message, Result};

#[derive(Debug, PartialEq, Serialize, Deserialize)]
struct Partition<'a> {
    table: &'a str,
    index: u32,
}

#[tokio::main]
async fn main() -> Result<()> {
    let context = Context::new()?;
    let listener = context.listen("127.0.0.1:0").await?;
    let (client, server) =
        tokio::try_join!(context.connect(listener.local_addr()), listener.accept())?;

    // Small frames are packed together, and large ones are sent from where they lie.
    let header = Partition { table: "orders", index: 3 };
    let columns = [100, 0, 4 << 20].map(|len| (0..len).map(|i| (i % 251) as u8).collect::<Bytes>());
    let message = Message::new(&header)?.with_frames(columns.clone());
    let ((), received) = tokio::try_join!(client.send_message(message), server.recv_message())?;

    // The header can borrow from the message.
    assert_eq!(received.header::<Partition>()?, header);
    let frames: Vec<_> = received.into_frames().into_iter().filter_map(Frame::into_host).collect();
    assert_eq!(frames, columns);
    println!("received {header:?} with {} frames", frames.len());

    // The error's kind tells a goodbye from a failure.
    client.close().await?;
    assert_eq!(server.recv_message().await.unwrap_err().kind(), ErrorKind::Closed);
    Ok(())
}
