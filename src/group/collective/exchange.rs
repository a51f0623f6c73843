//! From every rank to every rank.

use futures::TryStreamExt;
use futures::future::{try_join, try_join_all};
use futures::stream::{FuturesOrdered, FuturesUnordered};

use super::gather::recv_many;
use super::round::{Round, Wrapped};
use crate::{Message, Result};

/// Up to this many ranks send straight to each other. More relay, so that each needs few links.
const RADIX: usize = 8;

/// Bruck's algorithm: in each step, what a rank holds grows by a factor of [`RADIX`].
pub(in crate::group) async fn all_gather(round: &Round<'_>, own: Message) -> Result<Vec<Message>> {
    let (rank, size) = (round.roster().rank(), round.roster().size());
    // The messages of this rank and of those after it.
    let mut held = vec![own];
    while held.len() < size {
        let wrapped = Vec::from_iter(held.iter().map(|message| round.wrap(message.clone())));
        let (mut sends, mut receives) = (Vec::new(), Vec::new());
        for distance in (held.len()..size).step_by(held.len()).take(RADIX - 1) {
            let count = held.len().min(size - distance);
            sends.push(send_many(round, (rank + size - distance) % size, &wrapped[..count]));
            receives.push(recv_many(round, (rank + distance) % size, count));
        }
        let (_, received) = try_join(try_join_all(sends), try_join_all(receives)).await?;
        held.extend(received.into_iter().flatten());
    }
    held.rotate_right(rank);
    Ok(held)
}

async fn send_many(round: &Round<'_>, to: usize, messages: &[Wrapped]) -> Result<()> {
    for message in messages {
        round.send(to, message.clone()).await?;
    }
    Ok(())
}

/// There is a message for each rank.
pub(in crate::group) async fn all_to_all(
    round: &Round<'_>,
    mut messages: Vec<Message>,
) -> Result<Vec<Message>> {
    let rank = round.roster().rank();
    messages.rotate_left(rank);
    let sends: FuturesUnordered<_> = (round.roster().others().zip(messages.drain(1..)))
        .map(|(to, message)| round.send(to, round.wrap(message)))
        .collect();
    let mut receives: FuturesOrdered<_> =
        round.roster().others().map(|from| round.recv(from)).collect();
    let received = async {
        while let Some(message) = receives.try_next().await? {
            messages.push(message);
        }
        Ok(())
    };
    try_join(sends.try_collect::<()>(), received).await?;
    messages.rotate_right(rank);
    Ok(messages)
}
