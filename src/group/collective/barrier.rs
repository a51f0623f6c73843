//! Waiting for every rank.

use super::round::Round;
use crate::{Message, Result};

/// Recursive doubling, among as many ranks as make a power of two. Each of the rest has one of those
/// stand in for it.
pub(in crate::group) async fn barrier(round: &Round<'_>) -> Result<()> {
    let (rank, size) = (round.roster().rank(), round.roster().size());
    let (core, token) = (1 << size.ilog2(), round.wrap(Message::from_raw_header("")));
    if rank >= core {
        round.send(rank - core, token).await?;
        return round.recv(rank - core).await.map(drop);
    }
    let guest = Some(rank + core).filter(|&guest| guest < size);
    if let Some(guest) = guest {
        round.recv(guest).await?;
    }
    for bit in 0..size.ilog2() {
        round.send(rank ^ (1 << bit), token.clone()).await?;
        round.recv(rank ^ (1 << bit)).await?;
    }
    match guest {
        Some(guest) => round.send(guest, token).await,
        None => Ok(()),
    }
}

/// Takes twice as many hops, but makes no link.
pub(in crate::group) async fn tree_barrier(round: &Round<'_>) -> Result<()> {
    let (roster, token) = (round.roster(), round.wrap(Message::from_raw_header("")));
    for child in roster.children() {
        round.recv(child).await?;
    }
    if let Some(parent) = roster.parent() {
        round.send(parent, token.clone()).await?;
        round.recv(parent).await?;
    }
    for child in roster.children() {
        round.send(child, token.clone()).await?;
    }
    Ok(())
}
