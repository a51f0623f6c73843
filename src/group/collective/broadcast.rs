//! From one rank to every rank: along a binomial tree of hosts, and by loans within each.

use futures::future::try_join_all;

use super::round::Round;
use super::tree;
use crate::transfer::plan::SMALLEST_LOAN;
use crate::{Frame, HostPool, Incoming, MemoryKind, Message, Result};

/// Only the root has a message of its `own`.
pub(in crate::group) async fn broadcast(
    round: &Round<'_>,
    root: usize,
    own: Option<Message>,
) -> Result<Message> {
    let (roster, pool) = (round.roster(), round.context().shared_pool());
    let (rank, hosts, first) = (roster.rank(), roster.hosts(), roster.host_of(root));
    // Each host is a node of the tree, and has a rank that receives for it.
    let node = (roster.host_of(rank) + hosts.len() - first) % hosts.len();
    let leader =
        |node: usize| if node == 0 { root } else { hosts[(node + first) % hosts.len()][0] };
    if rank != leader(node) {
        return round.recv(leader(node)).await;
    }
    let neighbours = &hosts[roster.host_of(rank)];
    let (lends, parent) = (neighbours.len() > 1, leader(tree::parent(node, 2).unwrap_or(0)));
    let message = match own {
        Some(own) if lends => copy_to_pool(own, pool),
        Some(own) => own,
        None if lends => {
            round.recv_placed(parent, |incoming| place_in_pool(incoming, pool)).await?
        }
        None => round.recv(parent).await?,
    };
    let wrapped = round.wrap(message.clone());
    let mut sends = Vec::new();
    // The largest subtree has furthest to go.
    for subtree in tree::subtrees(node, hosts.len(), 2).into_iter().rev() {
        sends.push(round.send(leader(subtree.start), wrapped.clone()));
    }
    for &neighbour in neighbours.iter().filter(|&&neighbour| neighbour != rank) {
        sends.push(round.send(neighbour, wrapped.clone()));
    }
    try_join_all(sends).await?;
    Ok(message)
}

/// A frame that finds no room in the shared pool stays where it is, and is copied to each rank.
fn copy_to_pool(message: Message, pool: &HostPool) -> Message {
    let is_outside = |frame: &Frame| {
        frame.len() >= SMALLEST_LOAN
            && frame.as_host().is_some_and(|bytes| pool.arena().locate(bytes).is_none())
    };
    if !message.frames().iter().any(is_outside) {
        return message;
    }
    let copy = |frame: &Frame| {
        let bytes = frame.as_host().filter(|_| is_outside(frame))?;
        let mut buffer = pool.alloc(bytes.len()).ok()?;
        buffer.copy_from_slice(bytes);
        Some(Frame::Host(buffer.freeze()))
    };
    let frames = message.frames().iter().map(|frame| copy(frame).unwrap_or_else(|| frame.clone()));
    message.with_only(frames.collect())
}

/// A frame that finds no room in the shared pool lands in the host pool, and is copied to each rank.
fn place_in_pool(incoming: &mut Incoming, pool: &HostPool) {
    for index in 0..incoming.frames().len() {
        let frame = incoming.frames()[index];
        if frame.kind() == MemoryKind::Host
            && frame.len() >= SMALLEST_LOAN
            && let Ok(buffer) = pool.alloc(frame.len())
        {
            let _ = incoming.place_into(index, buffer);
        }
    }
}
