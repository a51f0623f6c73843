//! A get or a put as requests to the owner's library, a few at a time.

use futures::StreamExt;
use futures::stream::FuturesUnordered;

use super::operation::Operation;
use super::requests::Requests;
use super::walk::Walk;
use crate::Result;
use crate::memory::Layout;
use crate::protocol::one_sided::{Control, LONGEST_REQUEST, MOST_RANGES, Request};
use crate::transfer::Direction;

const IN_FLIGHT: usize = 4;

/// Even an empty operation makes one request, which checks its ticket.
pub(super) async fn run(requests: &Requests, operation: &Operation) -> Result<()> {
    let ours = Layout::whole(operation.ours().clone());
    let mut walk = Walk::new(operation.ranges().clone(), None);
    let (mut flight, mut outcome, mut next) = (FuturesUnordered::new(), Ok(()), Some(0));
    loop {
        while let Some(start) = next.filter(|_| flight.len() < IN_FLIGHT && outcome.is_ok()) {
            let mut room = LONGEST_REQUEST;
            let ranges = std::iter::from_fn(|| walk.next(room).inspect(|(_, len)| room -= len));
            let (ranges, end) =
                (ranges.take(MOST_RANGES).collect(), start + LONGEST_REQUEST - room);
            flight.push(request(requests, operation, ranges, ours.part(start..end)));
            next = (end < ours.len()).then_some(end);
        }
        // After a failure, those in flight are still seen to their end.
        match flight.next().await {
            Some(ended) => outcome = outcome.and(ended),
            None => return outcome,
        }
    }
}

async fn request(
    requests: &Requests,
    operation: &Operation,
    ranges: Vec<(usize, usize)>,
    ours: Layout,
) -> Result<()> {
    let (turn, link) = (requests.turn().await, &**requests.link());
    operation.interest().check()?;
    let data = turn.data(operation.direction(), ours)?;
    let request = Request { number: turn.number(), grant: operation.grant(), ranges };
    match operation.direction() {
        Direction::Send => {
            let reply = turn.ask(&Control::Put(request))?;
            data.finish(link).await?;
            reply.await.map(drop)
        }
        Direction::Receive => {
            let reply = turn.ask(&Control::Get(request))?;
            reply.await?;
            data.finish(link).await
        }
    }
}
