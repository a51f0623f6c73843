//! All to all over TCP.

use anyhow::Result;
use futures::future::try_join_all;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpListener, TcpStream};
use tokio::try_join;

use super::{accept, connect};
use crate::member::Member;
use crate::peers::all_to_all::{Swap, in_order};

pub async fn serve(mut member: Member) -> Result<()> {
    let listener = TcpListener::bind("127.0.0.1:0").await?;
    let addresses = member.gather_addresses(listener.local_addr()?.to_string()).await?;
    let mut links = Vec::new();
    for (rank, address) in addresses.iter().enumerate().take(member.role.rank) {
        let mut socket = connect(address).await?;
        socket.write_u8(member.role.rank.try_into()?).await?;
        links.push((rank, socket));
    }
    while links.len() < member.role.followers {
        let mut socket = accept(&listener).await?;
        links.push((socket.read_u8().await?.into(), socket));
    }
    let mut sockets = in_order(&member.role, links);

    while let Some(work) = member.next_work().await? {
        let mut swaps = Swap::all(&member.role, &work);
        while member.again().await? {
            try_join_all(sockets.iter_mut().zip(&mut swaps).map(exchange)).await?;
        }
        swaps.iter().try_for_each(Swap::check)?;
    }
    Ok(())
}

async fn exchange((socket, swap): (&mut TcpStream, &mut Swap)) -> Result<()> {
    let (mut reader, mut writer) = socket.split();
    try_join!(biased; writer.write_all(&swap.from), reader.read_exact(&mut swap.into))?;
    swap.end_round()
}
