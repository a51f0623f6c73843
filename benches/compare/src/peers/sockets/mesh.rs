//! All to all, and a shuffle, over TCP.

use anyhow::{Context as _, Result};
use bytes::Buf;
use futures::future::try_join_all;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpListener, TcpStream};
use tokio::try_join;

use super::{accept, connect};
use crate::job::{Pattern, Work};
use crate::member::Member;
use crate::payload;
use crate::peers::all_to_all::{Swap, in_order, others};
use crate::peers::shuffle::{LONGEST, Share};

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
        match work.pattern {
            Pattern::Shuffle { .. } => shuffle(&mut member, &work, &mut sockets).await?,
            _ => all_to_all(&mut member, &work, &mut sockets).await?,
        }
    }
    Ok(())
}

async fn all_to_all(member: &mut Member, work: &Work, sockets: &mut [TcpStream]) -> Result<()> {
    let mut swaps = Swap::all(&member.role, work);
    while member.again().await? {
        try_join_all(sockets.iter_mut().zip(&mut swaps).map(exchange)).await?;
    }
    swaps.iter().try_for_each(Swap::check)
}

async fn exchange((socket, swap): (&mut TcpStream, &mut Swap)) -> Result<()> {
    let (mut reader, mut writer) = socket.split();
    try_join!(biased; writer.write_all(&swap.from), reader.read_exact(&mut swap.into))?;
    swap.end_round()
}

/// Each socket has one buffer for either direction, and goes at its own pace.
async fn shuffle(member: &mut Member, work: &Work, sockets: &mut [TcpStream]) -> Result<()> {
    let (rank, share) = (member.role.rank, Share::new(member.role.rank, work));
    let mut buffers: Vec<_> = sockets.iter().map(|_| [LONGEST; 2].map(payload::blank)).collect();
    let mut own = payload::blank(LONGEST);
    while member.again().await? {
        let links = others(&member.role).zip(&mut *sockets).zip(&mut buffers);
        let swaps =
            links.map(|((peer, socket), buffers)| swap_blocks(&share, peer, socket, buffers));
        let mut received: usize = try_join_all(swaps).await?.into_iter().sum();
        for block in share.blocks.iter().filter(|block| block.to == rank) {
            share.write(block.offset, &mut own[..block.len]);
            received += share.read(block.offset, &own[..block.len])?;
        }
        share.check_total(received)?;
    }
    Ok(())
}

/// A block follows a word that holds its length and offset, and a zero ends them. Gives the bytes received.
async fn swap_blocks(
    share: &Share,
    peer: usize,
    socket: &mut TcpStream,
    [from, into]: &mut [Vec<u8>; 2],
) -> Result<usize> {
    let (mut reader, mut writer) = socket.split();
    let send = async {
        for block in share.blocks.iter().filter(|block| block.to == peer) {
            let word = ((block.len as u32) << 8 | u32::from(block.offset)).to_be_bytes();
            share.write(block.offset, &mut from[..block.len]);
            writer.write_all_buf(&mut Buf::chain(&word[..], &from[..block.len])).await?;
        }
        anyhow::Ok(writer.write_u32(0).await?)
    };
    let receive = async {
        let mut received = 0;
        while let word @ 1.. = reader.read_u32().await? {
            let bytes = into.get_mut(..word as usize >> 8).context("a block is too long")?;
            reader.read_exact(bytes).await?;
            received += share.read(word as u8, bytes)?;
        }
        Ok(received)
    };
    Ok(try_join!(send, receive)?.1)
}
