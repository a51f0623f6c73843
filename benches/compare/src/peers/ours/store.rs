//! The block store. A reply is one message, with a frame for each block.

use std::sync::Arc;

use anyhow::Result;
use bytes::Bytes;
use tokio::task::JoinSet;
use ucx_comm::{Context, Endpoint, Message};

use crate::member::Member;
use crate::peers::blocks::{self, Requests, Store};

pub async fn serve(mut member: Member) -> Result<()> {
    let context = Context::new()?;
    if !member.role.leads {
        let address = String::from_utf8(member.swap_addresses([]).await?)?;
        return fetch(member, context.connect(address).await?).await;
    }
    let (listener, store) = (context.listen("127.0.0.1:0").await?, Arc::new(Store::new()));
    member.swap_addresses(listener.local_addr().to_string()).await?;
    let mut servers = JoinSet::new();
    for _ in 0..member.role.followers {
        servers.spawn(answer(listener.accept().await?, store.clone()));
    }
    blocks::attend(member, servers, || ()).await
}

async fn answer(client: Endpoint, store: Arc<Store>) -> Result<()> {
    loop {
        let request = client.recv_message().await?;
        let blocks = store.find(request.raw_header()).cloned();
        client.send_message(Message::new(&())?.with_frames(blocks)).await?;
    }
}

async fn fetch(mut member: Member, server: Endpoint) -> Result<()> {
    while let Some(work) = member.next_work().await? {
        let (mut requests, mut last) = (Requests::new(&member.role, &work)?, None);
        while member.again().await? {
            drop(last.take());
            let request = Bytes::copy_from_slice(requests.next());
            server.send_message(Message::from_raw_header(request)).await?;
            requests.glance(frames(last.insert(server.recv_message().await?)))?;
        }
        requests.check(last.iter().flat_map(frames))?;
        member.outcome.path = Some(server.transports().host().to_string());
    }
    Ok(())
}

fn frames(reply: &Message) -> impl Iterator<Item = &[u8]> {
    reply.frames().iter().filter_map(|frame| Some(&frame.as_host()?[..]))
}
