//! Work that piles up. The leader times it, and the follower does the other end's part.

use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use futures::FutureExt;
use futures::future::try_join_all;
use tokio::task::{JoinSet, yield_now};
use ucx_comm::{Endpoint, Tag};

use super::{Side, TAG};
use crate::job::{Pile, Work};

pub async fn run(side: &mut Side, work: &Work, pile: Pile) -> Result<()> {
    while side.member.again().await? {
        let time = match pile {
            Pile::Probes => probes(side, work).await?,
            Pile::Loans => loans(side, work).await?,
            Pile::CancelledReceives => cancelled_receives(side, work).await?,
            Pile::Connections => connections(side, work).await?,
        };
        if side.member.role.leads {
            side.member.record(time);
        }
        side.endpoint.send(TAG, "done").await?;
        side.endpoint.recv(TAG).await?;
    }
    Ok(())
}

/// Each tag is sent only when the one before has been taken, so that they cannot share a wake-up.
async fn probes(Side { member, endpoint, .. }: &mut Side, work: &Work) -> Result<Duration> {
    let (start, tags) = (Instant::now(), (2..).map(Tag).take(work.count));
    if !member.role.leads {
        for tag in tags {
            endpoint.recv(TAG).await?;
            endpoint.send(tag, vec![0; work.size]).await?;
        }
        endpoint.recv(TAG).await?;
        return Ok(start.elapsed());
    }
    let probe = async |endpoint: Endpoint, tag| {
        endpoint.probe(tag).await?;
        endpoint.recv(tag).await?;
        anyhow::Ok(endpoint.send(TAG, "next").await?)
    };
    let mut tasks: JoinSet<_> = tags.map(|tag| probe(endpoint.clone(), tag)).collect();
    yield_now().await;
    endpoint.send(TAG, "first").await?;
    while let Some(outcome) = tasks.join_next().await {
        outcome??;
    }
    Ok(start.elapsed())
}

async fn loans(Side { member, context, endpoint, .. }: &mut Side, work: &Work) -> Result<Duration> {
    let (start, lent, mut held) = (Instant::now(), endpoint.stats().lent_bytes, Vec::new());
    for _ in 0..work.count {
        if member.role.leads {
            endpoint.send(TAG, context.shared_pool().alloc(work.size)?.freeze()).await?;
        } else {
            held.push(endpoint.recv(TAG).await?);
        }
    }
    let (time, lent) = (start.elapsed(), endpoint.stats().lent_bytes - lent);
    ensure!(!member.role.leads || lent == (work.count * work.size) as u64, "some were copied");
    Ok(time)
}

async fn cancelled_receives(
    Side { member, endpoint, .. }: &mut Side,
    work: &Work,
) -> Result<Duration> {
    let start = Instant::now();
    if member.role.leads {
        let mut receives: Vec<_> =
            (0..work.count).map(|_| Box::pin(endpoint.recv(Tag(2)))).collect();
        let waiting = receives.iter_mut().all(|receive| receive.now_or_never().is_none());
        ensure!(waiting, "a receive ended");
    }
    Ok(start.elapsed())
}

async fn connections(
    Side { context, door, endpoint, .. }: &mut Side,
    work: &Work,
) -> Result<Duration> {
    let start = Instant::now();
    let endpoints = door.open(context, work.count).await?;
    let time = start.elapsed();
    // Neither side closes while the other is still connecting.
    endpoint.send(TAG, "connected").await?;
    endpoint.recv(TAG).await?;
    try_join_all(endpoints.iter().map(Endpoint::close)).await?;
    Ok(time)
}
