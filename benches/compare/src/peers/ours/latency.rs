//! A round trip beside a large transfer, and the time to connect.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Instant;

use anyhow::Result;
use tokio::time::sleep;
use ucx_comm::{Endpoint, Tag};

use super::Side;
use crate::job::{Metric, Work};
use crate::payload;
use crate::peers::paced::{self, Pipe};
use crate::usage::quantile;

const BULK: Tag = Tag(2);

/// The large transfers have a task of their own at each end, as they would in a program.
pub async fn beside_bulk(side: &mut Side, work: &Work) -> Result<()> {
    let (endpoint, done) = (side.endpoint.clone(), Arc::new(AtomicBool::new(false)));
    let bulk = match side.member.role.leads {
        true => tokio::spawn(send_bulk(endpoint, payload::pattern(0, work.bulk), done.clone())),
        false => tokio::spawn(recv_bulk(endpoint, payload::blank(work.bulk))),
    };
    paced::round_trips(&mut side.member, work, &side.endpoint).await?;
    done.store(true, Relaxed);
    let time = bulk.await??;
    side.member.outcome.figures.extend(time.map(|time| (Metric::BulkTime, time)));
    Ok(())
}

/// Gives the median time. A short payload tells the receiver that no more will come.
async fn send_bulk(
    endpoint: Endpoint,
    mut from: Vec<u8>,
    done: Arc<AtomicBool>,
) -> Result<Option<f64>> {
    let mut times = Vec::new();
    while times.is_empty() || !done.load(Relaxed) {
        let start = Instant::now();
        from = endpoint.send(BULK, from).await?;
        times.push(start.elapsed().as_secs_f64());
    }
    endpoint.send(BULK, payload::pattern(0, 1)).await?;
    Ok(Some(quantile(&mut times, 0.5)))
}

async fn recv_bulk(endpoint: Endpoint, mut into: Vec<u8>) -> Result<Option<f64>> {
    let mut len = into.len();
    while len == into.len() {
        (into, len) = endpoint.recv_into(BULK, into).await?;
    }
    payload::check(&into, 0)?;
    Ok(None)
}

/// The time includes a first round trip, so that work which `connect` puts off still counts.
pub async fn connect(side: &mut Side, work: &Work) -> Result<()> {
    while side.member.again().await? {
        let (from, into) = (payload::pattern(0, work.size), payload::blank(work.size));
        if side.member.role.leads {
            let mut endpoint = &side.door.open(&side.context, 1).await?[0];
            let received = endpoint.take(into).await?;
            endpoint.give(received).await?;
            side.member.outcome.path = Some(endpoint.transports().host().to_string());
            endpoint.closed().await;
            continue;
        }
        // Both sides are still taking down the last connection.
        sleep(work.pause).await;
        let start = Instant::now();
        let mut endpoint = &side.door.open(&side.context, 1).await?[0];
        endpoint.give(from).await?;
        let received = endpoint.take(into).await?;
        side.member.record(start.elapsed());
        payload::check(&received, 0)?;
        endpoint.close().await?;
    }
    Ok(())
}
