//! Runs independent streams of messages on one connection.

use futures::TryStreamExt;
use ucx_comm::{Channel, Context, Endpoint, Error, ErrorKind, Message, Result};

#[tokio::main]
async fn main() -> Result<()> {
    let context = Context::builder().strict_channels(true).build()?;
    let listener = context.listen("127.0.0.1:0").await?;
    let (client, server) =
        tokio::try_join!(context.connect(listener.local_addr()), listener.accept())?;

    // Nobody reads this channel, so its producer soon stalls. That holds up no other channel.
    let endless = client.open_channel(&u64::MAX).await?;
    let stalled = tokio::spawn(count(server.accept_channel().await?));
    tokio::spawn(serve(server));

    let five = client.open_channel(&5).await?;
    let numbers: Vec<_> =
        five.and_then(async |message| message.header::<u64>()).try_collect().await?;
    assert_eq!(numbers, [0, 1, 2, 3, 4]);
    println!("one channel gave {numbers:?} while another was stalled");

    // A reset fails one channel, with a reason, and leaves the connection open.
    let mut refused = client.open_channel(&"many").await?;
    let error = refused.recv_message().await.unwrap_err();
    assert_eq!(error.reset_reason(), Some("the header must be a number"));
    println!("a bad request: {error}");

    // Dropping the reading end tells the producer to stop.
    drop(endless);
    let error = stalled.await.expect("the producer does not panic").unwrap_err();
    assert_eq!(error.kind(), ErrorKind::Stopped);
    println!("the stalled producer: {error}");

    client.close().await
}

/// Gives each channel a task, and returns the reason that the connection ended.
async fn serve(endpoint: Endpoint) -> Error {
    loop {
        match endpoint.accept_channel().await {
            Ok(channel) => tokio::spawn(count(channel)),
            Err(reason) => return reason,
        };
    }
}

/// Counts up to the number that the channel was opened with.
async fn count(channel: Channel) -> Result<()> {
    let Ok(end) = channel.header::<u64>() else {
        channel.reset("the header must be a number");
        return Ok(());
    };
    for number in 0..end {
        channel.send_message(Message::new(&number)?).await?;
    }
    channel.finish();
    Ok(())
}
