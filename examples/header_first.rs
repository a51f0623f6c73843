//! Looks at each message's header and sizes before choosing where its frames land.

use ucx_comm::{Context, Endpoint, Message, Placement, Result};

const MIB: usize = 1 << 20;
const BUDGET: usize = 8 * MIB;

#[tokio::main]
async fn main() -> Result<()> {
    let context = Context::new()?;
    let listener = context.listen("127.0.0.1:0").await?;
    let (client, server) =
        tokio::try_join!(context.connect(listener.local_addr()), listener.accept())?;

    tokio::try_join!(send(&client), receive(&server))?;
    client.close().await
}

async fn send(endpoint: &Endpoint) -> Result<()> {
    endpoint.send_message(Message::new(&"huge")?.with_frame(vec![9_u8; 2 * BUDGET])).await?;
    let columns = [1_u8, 2, 3].map(|value| vec![value; MIB]);
    endpoint.send_message(Message::new(&"columns")?.with_frames(columns)).await
}

async fn receive(endpoint: &Endpoint) -> Result<()> {
    // Declining releases the sender, and the frames never travel.
    let incoming = endpoint.recv_header().await?;
    let size: usize = incoming.frames().iter().map(|frame| frame.len()).sum();
    assert!(size > BUDGET);
    println!("declined {:?}, of {size} bytes", incoming.header::<&str>()?);
    incoming.decline();

    // Frame 0 lands in our own buffer, frame 1 nowhere, and frame 2 in the context's pool.
    let mut incoming = endpoint.recv_header().await?;
    assert_eq!(incoming.header::<&str>()?, "columns");
    let lease = incoming.place_into(0, vec![0_u8; MIB])?;
    incoming.place(1, Placement::Nowhere)?;
    let message = incoming.accept().await?;
    assert!(message.frames()[1].is_empty());
    assert_eq!(message.frames()[2].as_host().expect("it was sent from the host"), &vec![3; MIB]);

    // The message views our buffer, which is ours again once the message has gone.
    drop(message);
    let column = lease.into_inner().expect("no frame views the buffer now");
    assert_eq!(column, vec![1; MIB]);
    println!("received one column in place, skipped one, and pooled one");
    Ok(())
}
