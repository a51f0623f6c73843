//! The block store over TCP. A reply is the blocks alone, in vectored writes.

use std::io::IoSlice;
use std::sync::Arc;

use anyhow::{Result, ensure};
use tokio::io::{AsyncReadExt, AsyncWriteExt, BufReader};
use tokio::net::{TcpListener, TcpStream};
use tokio::task::JoinSet;

use super::{accept, connect};
use crate::member::Member;
use crate::payload;
use crate::peers::blocks::{self, Requests, Store};

pub async fn serve(mut member: Member) -> Result<()> {
    if !member.role.leads {
        let server = connect(&member.swap_addresses([]).await?).await?;
        return fetch(member, server).await;
    }
    let (listener, store) = (TcpListener::bind("127.0.0.1:0").await?, Arc::new(Store::new()));
    member.swap_addresses(listener.local_addr()?.to_string()).await?;
    let mut servers = JoinSet::new();
    for _ in 0..member.role.followers {
        servers.spawn(answer(accept(&listener).await?, store.clone()));
    }
    blocks::attend(member, servers, || ()).await
}

async fn answer(client: TcpStream, store: Arc<Store>) -> Result<()> {
    let (mut client, mut request) = (BufReader::new(client), vec![0; blocks::LONGEST]);
    let mut slices = Vec::new();
    loop {
        client.read_exact(&mut request[..2]).await?;
        let len = blocks::request_len(&request);
        client.read_exact(&mut request[2..len]).await?;
        slices.clear();
        slices.extend(store.find(&request).map(|block| IoSlice::new(block)));
        let mut unsent = &mut slices[..];
        while !unsent.is_empty() {
            let written = client.write_vectored(unsent).await?;
            ensure!(written > 0, "the client has gone");
            IoSlice::advance_slices(&mut unsent, written);
        }
    }
}

async fn fetch(mut member: Member, mut server: TcpStream) -> Result<()> {
    while let Some(work) = member.next_work().await? {
        let mut requests = Requests::new(&member.role, &work)?;
        let mut reply = payload::blank(work.count * work.size);
        while member.again().await? {
            server.write_all(requests.next()).await?;
            server.read_exact(&mut reply).await?;
            requests.glance(reply.chunks(work.size))?;
        }
        requests.check(reply.chunks(work.size))?;
    }
    Ok(())
}
