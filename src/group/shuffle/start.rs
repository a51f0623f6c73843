//! Starting a shuffle.

use std::pin::pin;
use std::sync::Arc;
use std::task::{Poll, ready};

use futures::{Stream, StreamExt, stream};
use tokio::sync::mpsc::unbounded_channel;

use super::budget;
use super::driver::Driver;
use super::exchange::Exchange;
use super::{ShuffleReader, ShuffleWriter};
use crate::group::Group;
use crate::group::collective::{Round, all_to_all};
use crate::{Error, Message, Result, error};

pub(in crate::group) async fn start(
    group: &Group,
    round: &Round<'_>,
    partitions: usize,
    budget: usize,
) -> Result<(ShuffleWriter, ShuffleReader)> {
    let (mesh, rank, size) = (group.mesh(), group.rank(), group.size());
    let exchange = Exchange::new(round.number(), rank, size, partitions, budget::half(budget));
    let exchange = Arc::new(exchange);
    // A rank that has our terms may start at once, so the shuffle must be known here before they go.
    let driver = Driver::new(mesh.clone(), exchange.clone());
    let terms = round.run(async {
        let terms = all_to_all(round, vec![Message::new(&(partitions, budget))?; size]).await?;
        terms.iter().map(Message::header).collect::<Result<Vec<_>>>()
    });
    let room = budget::half(agree(&terms.await?)?);

    let (mut senders, mut queues) = (vec![None; size], Vec::new());
    for other in mesh.roster().others() {
        let (sender, queue) = unbounded_channel();
        senders[other] = Some(sender);
        queues.push((other, queue));
    }
    mesh.spawn(driver.run(queues, room));
    let writer = ShuffleWriter::new(group.clone(), exchange.clone(), senders, room);
    Ok((writer, ShuffleReader::new(group.clone(), exchange)))
}

/// Checks each rank's partitions and budget, with the same outcome on all. Returns the least budget.
fn agree(terms: &[(usize, usize)]) -> Result<usize> {
    let first = terms[0].0;
    for (rank, &(partitions, budget)) in terms.iter().enumerate() {
        if partitions != first {
            return Err(error!(
                InvalidInput,
                "rank 0 shuffles into {first} partitions, and rank {rank} into {partitions}; give \
                 every rank the same number"
            ));
        }
        if budget < budget::SMALLEST {
            return Err(error!(
                InvalidInput,
                "rank {rank} gave the shuffle a budget of {budget} bytes; give it at least {}, and \
                 more than twice the largest message",
                budget::SMALLEST
            ));
        }
    }
    if first == 0 {
        return Err(error!(InvalidInput, "the shuffle has no partitions; give it at least one"));
    }
    Ok(terms.iter().fold(usize::MAX, |least, &(_, budget)| least.min(budget)))
}

/// Feeds `input` to the writer whenever the result is polled. It ends after its first error.
pub(in crate::group) fn stream<S, E>(
    writer: ShuffleWriter,
    reader: ShuffleReader,
    input: S,
) -> impl Stream<Item = Result<(usize, Message), E>> + Unpin
where
    S: Stream<Item = Result<(usize, Message), E>>,
    E: From<Error>,
{
    let mut feeding = Some(Box::pin(async move {
        let mut input = pin!(input);
        loop {
            let Some(next) = input.next().await else { break };
            let (partition, message) = next.inspect_err(|_| writer.abort("its input failed"))?;
            let inserted = writer.insert(partition, message).await;
            inserted.inspect_err(|error| writer.abort(&error.to_string()))?;
        }
        Ok::<_, E>(writer.finish().await?)
    }));
    let mut reader = Some(reader);
    stream::poll_fn(move |cx| {
        let Some(reading) = &mut reader else { return Poll::Ready(None) };
        // Reading comes first, so that when feeding yields, the task does.
        let next = match (reading.poll_next_unpin(cx), &mut feeding) {
            (Poll::Ready(Some(next)), _) => Some(next.map_err(E::from)),
            (read, Some(feed)) => match ready!(feed.as_mut().poll(cx)) {
                Err(error) => Some(Err(error)),
                Ok(()) => {
                    feeding = None;
                    ready!(read.map(|_| None))
                }
            },
            (read, None) => ready!(read.map(|_| None)),
        };
        if !matches!(next, Some(Ok(_))) {
            (feeding, reader) = (None, None);
        }
        Poll::Ready(next)
    })
}
