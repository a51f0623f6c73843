//! From every rank to one.

use futures::future::try_join_all;

use super::round::Round;
use super::tree;
use crate::{Message, Result};

/// Up to this many ranks send straight to the root. More relay, so that it needs few links.
const RADIX: usize = 8;

pub(in crate::group) async fn gather(
    round: &Round<'_>,
    root: usize,
    own: Message,
) -> Result<Option<Vec<Message>>> {
    let size = round.roster().size();
    let (node, rank_of) =
        ((round.roster().rank() + size - root) % size, |node| (node + root) % size);
    let subtrees = tree::subtrees(node, size, RADIX);
    if let Some(parent) = tree::parent(node, RADIX).map(rank_of) {
        round.send(parent, round.wrap(own)).await?;
        for subtree in subtrees {
            for _ in subtree.clone() {
                let relayed = round.recv(rank_of(subtree.start)).await?;
                round.send(parent, round.wrap(relayed)).await?;
            }
        }
        return Ok(None);
    }
    let receives =
        subtrees.into_iter().map(|part| recv_many(round, rank_of(part.start), part.len()));
    let received = try_join_all(Vec::from_iter(receives)).await?;
    let mut messages = Vec::from_iter([own].into_iter().chain(received.into_iter().flatten()));
    messages.rotate_right(root);
    Ok(Some(messages))
}

pub(super) async fn recv_many(
    round: &Round<'_>,
    from: usize,
    count: usize,
) -> Result<Vec<Message>> {
    let mut messages = Vec::with_capacity(count);
    for _ in 0..count {
        messages.push(round.recv(from).await?);
    }
    Ok(messages)
}
