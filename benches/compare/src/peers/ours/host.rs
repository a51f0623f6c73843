//! The work on host memory.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::{Duration, Instant};

use anyhow::{Context as _, Result, bail};
use bytes::Bytes;
use tokio::task::JoinSet;
use tokio::time::sleep;
use ucx_comm::Frame;

use super::{Side, TAG, latency, piles};
use crate::job::{Memory, Metric, Pattern, Work};
use crate::payload::{self, Stamp};
use crate::peers::{byte_stream, paced};

pub async fn run(side: &mut Side, work: &Work) -> Result<()> {
    match (work.pattern, work.memory) {
        (Pattern::Echo, Memory::Host) if work.touch => echo_touched(side, work).await,
        (Pattern::Echo, Memory::Host) => {
            let (from, into) = (payload::pattern(0, work.size), payload::blank(work.size));
            payload::check(&side.echo(from, into).await?, 0)
        }
        (Pattern::Echo, _) => echo_pooled(side, work).await,
        (Pattern::Message, _) => messages(side, work).await,
        (Pattern::Stream, _) => stream(side, work).await,
        (Pattern::FanIn, _) if side.member.role.leads => drain_senders(side, work).await,
        (Pattern::FanIn, _) => flood(side, work).await,
        (Pattern::FanOut, _) => fan_out(side, work).await,
        (Pattern::Idle, _) => {
            while side.member.again().await? {
                sleep(Duration::from_millis(100)).await;
            }
            Ok(())
        }
        (Pattern::ByteStream, _) => {
            let channel = match side.member.role.leads {
                true => side.endpoint.open_channel(&()).await?,
                false => side.endpoint.accept_channel().await?,
            };
            byte_stream::run(&mut side.member, work, channel.into_byte_stream()).await
        }
        (Pattern::Trickle, _) => paced::trickle(&mut side.member, work, &side.endpoint).await,
        (Pattern::RoundTrip, _) if work.bulk > 0 => latency::beside_bulk(side, work).await,
        (Pattern::RoundTrip, _) => paced::round_trips(&mut side.member, work, &side.endpoint).await,
        (Pattern::Connect, _) => latency::connect(side, work).await,
        (Pattern::Pile(pile), _) => piles::run(side, work, pile).await,
        (Pattern::AllToAll | Pattern::Blocks, _) => bail!("this work needs another kind of team"),
        (Pattern::Barrier | Pattern::Broadcast | Pattern::Shuffle { .. }, _) => {
            bail!("this work needs a group")
        }
        (Pattern::Get | Pattern::Put | Pattern::Expose { .. }, _) => {
            bail!("this work needs a cache")
        }
        (Pattern::Pages, _) => bail!("pages are measured on the GPU only"),
    }
}

async fn echo_touched(side: &mut Side, work: &Work) -> Result<()> {
    let (mut from, mut into) = (payload::blank(work.size), payload::blank(work.size));
    let mut stamp = Stamp::new(true);
    while side.member.again().await? {
        for sending in side.legs() {
            if sending {
                stamp.write(&mut from);
                from = side.endpoint.send(TAG, from).await?;
            } else {
                (into, _) = side.endpoint.recv_into(TAG, into).await?;
                stamp.read(&into)?;
            }
        }
    }
    Ok(())
}

async fn echo_pooled(side: &mut Side, work: &Work) -> Result<()> {
    let shared = work.memory == Memory::Shared;
    let pool = if shared { side.context.shared_pool() } else { side.context.host_pool() };
    // Unwritten pages all map to one page of zeros, which would be too quick to copy from.
    if !shared {
        pool.alloc(work.size)?.fill(payload::BLANK);
    }
    let mut stamp = Stamp::new(work.touch);
    while side.member.again().await? {
        for sending in side.legs() {
            if sending {
                let mut buffer = pool.alloc(work.size)?;
                stamp.write(&mut buffer);
                side.endpoint.send(TAG, buffer.freeze()).await?;
            } else {
                stamp.read(host(&side.endpoint.recv(TAG).await?)?)?;
            }
        }
    }
    Ok(())
}

async fn messages(side: &mut Side, work: &Work) -> Result<()> {
    let region = Bytes::from(payload::pattern(0, work.region()));
    let frames = work.pieces().into_iter().map(|piece| Frame::Host(region.slice(piece.source)));
    let received = side.echo_messages(work, frames.collect()).await?;
    let mut pairs = received.iter().zip(work.pieces());
    pairs.try_for_each(|(frame, piece)| payload::check(host(frame)?, piece.source.start))
}

async fn stream(side: &mut Side, work: &Work) -> Result<()> {
    let (mut from, mut into) = (payload::pattern(0, work.size), payload::blank(work.size));
    while side.member.again().await? {
        for (sending, times) in side.legs().into_iter().zip([work.count, 1]) {
            for _ in 0..times {
                if sending {
                    from = side.endpoint.send(TAG, from).await?;
                } else {
                    (into, _) = side.endpoint.recv_into(TAG, into).await?;
                }
            }
        }
    }
    payload::check(&into, 0)
}

/// Receives from each sender in a task of its own, and counts what the last run delivered.
async fn drain_senders(side: &mut Side, work: &Work) -> Result<()> {
    let mut tasks = JoinSet::<Result<()>>::new();
    let mut counters = Vec::new();
    for endpoint in side.endpoints.clone() {
        let (counter, mut into) = (Arc::new(AtomicU64::new(0)), payload::blank(work.size));
        counters.push(counter.clone());
        tasks.spawn(async move {
            loop {
                (into, _) = endpoint.recv_into(TAG, into).await?;
                if counter.fetch_add(1, Relaxed) == 0 {
                    payload::check(&into, 0)?;
                }
            }
        });
    }
    let read = || counters.iter().map(|counter| counter.load(Relaxed) as f64).collect::<Vec<_>>();
    let (mut start, mut before) = (Instant::now(), read());
    while side.member.again().await? {
        if side.member.starts_run() {
            (start, before) = (Instant::now(), read());
        }
        sleep(Duration::from_millis(10)).await;
    }
    let (elapsed, after) = (start.elapsed(), read());
    tasks.try_join_next().transpose()?.transpose()?;

    let delivered: Vec<_> =
        after.iter().zip(before).map(|(after, before)| after - before).collect();
    let total: f64 = delivered.iter().sum();
    let least = delivered.iter().copied().fold(total, f64::min);
    side.member.outcome.figures.extend([
        (Metric::Time, elapsed.as_secs_f64() / total),
        (Metric::Fairness, least * delivered.len() as f64 / total),
    ]);
    Ok(())
}

async fn flood(side: &mut Side, work: &Work) -> Result<()> {
    let (endpoint, mut from) = (side.endpoint.clone(), payload::pattern(0, work.size));
    let mut task = JoinSet::<Result<()>>::new();
    task.spawn(async move {
        loop {
            from = endpoint.send(TAG, from).await?;
        }
    });
    while side.member.again().await? {}
    task.try_join_next().transpose()?.unwrap_or(Ok(()))
}

async fn fan_out(side: &mut Side, work: &Work) -> Result<()> {
    let mut stamp = Stamp::new(work.touch);
    while side.member.again().await? {
        if !side.member.role.leads {
            stamp.read(host(&side.endpoint.recv(TAG).await?)?)?;
            side.endpoint.send(TAG, "done").await?;
            continue;
        }
        let mut buffer = side.context.shared_pool().alloc(work.size)?;
        stamp.write(&mut buffer);
        let bytes = buffer.freeze();
        for endpoint in &side.endpoints {
            endpoint.send(TAG, bytes.clone()).await?;
        }
        for endpoint in &side.endpoints {
            endpoint.recv(TAG).await?;
        }
    }
    Ok(())
}

fn host(frame: &Frame) -> Result<&Bytes> {
    frame.as_host().context("a host frame arrived on the device")
}
