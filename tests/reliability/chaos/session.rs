//! One connection's traffic: numbered items on tags, messages and channels, all at once.

use std::error::Error;
use std::ops::Range;
use std::time::Duration;

use fastrand::Rng;
use futures::future::{join_all, try_join_all};
use serde::{Deserialize, Serialize};
use ucx_comm::{Channel, Endpoint, ErrorKind, Message, Tag};

use super::PATIENCE;
use super::node::{Event, Shared, Target};
use super::payload::Stamp;
use crate::common::cancel_after;

type Outcome<T> = Result<T, Box<dyn Error + Send + Sync>>;

const TAGS: u64 = 2;
const MESSAGES_OUT: u64 = TAGS;
const MESSAGES_BACK: u64 = TAGS + 1;
const FIRST_CHANNEL: u64 = TAGS + 2;
/// Each has one payload, which its receiver gives up on in one way or another.
const UNWANTED_TAGS: Range<u64> = 100..106;
const LARGEST_UNWANTED: usize = 3 << 20;

/// The first message of a session.
#[derive(Clone, Copy, Serialize, Deserialize)]
struct Plan {
    seed: u64,
    channels: u64,
    steady: bool,
}

pub async fn dial(node: &Shared, target: Target, seed: u64) -> Outcome<()> {
    let mut rng = Rng::with_seed(seed);
    let plan = Plan { seed, channels: rng.u64(0..12), steady: target.steady };
    let endpoint = &node.context.connect(target.address).await?;
    endpoint.send_message(Message::new(&plan)?).await?;

    let stream = |index, route| Stream { node, plan, index, route };
    let tags = (0..TAGS).map(|tag| stream(tag, Route::Tag(endpoint, Tag(tag))).produce());
    let channels = (FIRST_CHANNEL..FIRST_CHANNEL + plan.channels).map(|index| async move {
        stream(index, Route::Channel(endpoint.open_channel(&index).await?)).produce().await
    });
    let traffic = async {
        tokio::try_join!(
            try_join_all(tags),
            try_join_all(channels),
            try_join_all(UNWANTED_TAGS.map(|tag| send_unwanted(endpoint, seed, tag))),
            stream(MESSAGES_OUT, Route::Messages(endpoint)).produce(),
            stream(MESSAGES_BACK, Route::Messages(endpoint)).consume(),
        )
    };
    if !plan.steady && rng.u8(0..8) == 0 {
        let _ = tokio::time::timeout(Duration::from_millis(rng.u64(0..20)), traffic).await;
        endpoint.abort();
        return Ok(());
    }
    let ended = tokio::time::timeout(*PATIENCE / 2, traffic).await;
    ended.unwrap_or_else(|_| panic!("{endpoint:?} hung, with {:?}", endpoint.stats()))?;
    endpoint.close().await?;
    node.supervisor.tell(Event::Closed(seed));
    Ok(())
}

pub async fn serve(node: &Shared, endpoint: Endpoint) {
    let endpoint = &endpoint;
    let Ok(first) = endpoint.recv_message().await else { return };
    let plan: Plan = first.header().unwrap();

    let stream = |index, route| Stream { node, plan, index, route };
    let tags = (0..TAGS).map(|tag| stream(tag, Route::Tag(endpoint, Tag(tag))).consume());
    let channels = (0..plan.channels).map(|_| async move {
        let channel = endpoint.accept_channel().await?;
        stream(channel.header().unwrap(), Route::Channel(channel)).consume().await
    });
    let (unwanted, tags, channels, messages, back) = tokio::join!(
        try_join_all(UNWANTED_TAGS.map(|tag| give_up(endpoint, plan.seed, tag))),
        join_all(tags),
        join_all(channels),
        stream(MESSAGES_OUT, Route::Messages(endpoint)).consume(),
        stream(MESSAGES_BACK, Route::Messages(endpoint)).produce(),
    );
    let received = tags.into_iter().chain(channels).chain([messages]).collect::<Result<(), _>>();
    if received.is_err() {
        node.supervisor.tell(Event::CutShort(plan.seed));
    }
    let end = endpoint.closed().await;
    if plan.steady {
        received.and(back).and(unwanted).unwrap();
        assert_eq!(end.kind(), ErrorKind::Closed, "{end}");
    }
}

/// How an unwanted payload is given up on, and its size. One that is only abandoned is small, since a
/// large one would keep its sender waiting.
fn fate(seed: u64, tag: u64) -> (u8, usize) {
    let mut rng = Rng::with_seed(seed ^ tag);
    let way = rng.u8(0..3);
    let largest = if way == 0 || rng.u8(0..4) > 0 { 32 << 10 } else { LARGEST_UNWANTED };
    (way, rng.usize(..=largest))
}

async fn send_unwanted(endpoint: &Endpoint, seed: u64, tag: u64) -> Outcome<()> {
    match endpoint.send(Tag(tag), vec![tag as u8; fate(seed, tag).1]).await {
        Err(error) if error.error().kind() != ErrorKind::Stopped => {
            Err(ucx_comm::Error::from(error).into())
        }
        _ => Ok(()),
    }
}

async fn give_up(endpoint: &Endpoint, seed: u64, tag: u64) -> Outcome<()> {
    match fate(seed, tag) {
        (0, _) => {}
        (1, _) => endpoint.discard(Tag(tag)),
        (_, len) => {
            // So that the stop meets a transfer that is under way.
            endpoint.probe(Tag(tag)).await?;
            let stop = async {
                for _ in 0..seed % 4 {
                    tokio::task::yield_now().await;
                }
            };
            let received = endpoint.recv_into_until(Tag(tag), vec![0; len], stop).await;
            let (buffer, whole) = received.map_err(ucx_comm::Error::from)?;
            assert!(whole.is_none() || buffer == vec![tag as u8; len], "a payload is damaged");
        }
    }
    Ok(())
}

/// An ordered run of items in one direction.
struct Stream<'a> {
    node: &'a Shared,
    plan: Plan,
    index: u64,
    route: Route<'a>,
}

enum Route<'a> {
    Tag(&'a Endpoint, Tag),
    Messages(&'a Endpoint),
    Channel(Channel),
}

impl Stream<'_> {
    async fn produce(self) -> Outcome<()> {
        let mut rng = Rng::with_seed(self.seed());
        let items = rng.u32(1..if self.plan.steady { 60 } else { 30 });
        let mut confirmed = 0;
        for number in 0..items {
            let stamp = Stamp { number, confirmed, last: number == items - 1 };
            let send = sometimes_cancel(&mut rng, !stamp.last, self.send(stamp));
            if send.await.transpose()?.is_some() {
                confirmed = number + 1;
            }
        }
        Ok(())
    }

    async fn consume(mut self) -> Outcome<()> {
        let mut rng = Rng::with_seed(!self.seed());
        let (mut next, mut verified) = (0, 0);
        let result = loop {
            let stamp = match sometimes_cancel(&mut rng, true, self.receive()).await {
                Some(Ok(stamp)) => stamp,
                Some(Err(error)) => break Err(error),
                None => continue,
            };
            assert!(stamp.number >= next, "duplicated or reordered: {stamp:?} after {next} items");
            assert!(stamp.confirmed <= next, "a send was lost: {stamp:?} after {next} items");
            next = stamp.number + 1;
            verified += 1;
            if self.plan.steady {
                self.node.progress.send_replace(());
            }
            if stamp.last {
                break Ok(());
            }
        };
        self.node.supervisor.tell(Event::Verified(verified));
        result
    }

    async fn send(&self, stamp: Stamp) -> Outcome<()> {
        let (payloads, seed) = (&self.node.payloads, self.seed());
        match &self.route {
            Route::Tag(endpoint, tag) => {
                drop(endpoint.send(*tag, payloads.tagged(seed, stamp)).await?)
            }
            Route::Messages(endpoint) => {
                endpoint.send_message(payloads.message(seed, stamp)).await?
            }
            Route::Channel(channel) => channel.send_message(payloads.message(seed, stamp)).await?,
        }
        Ok(())
    }

    async fn receive(&mut self) -> Outcome<Stamp> {
        let (payloads, seed) = (&self.node.payloads, self.seed());
        let message = match &mut self.route {
            Route::Tag(endpoint, tag) => {
                return Ok(payloads.verify_tagged(seed, &endpoint.recv(*tag).await?));
            }
            Route::Messages(endpoint) => endpoint.recv_message().await?,
            Route::Channel(channel) => channel.recv_message().await?.ok_or("finished early")?,
        };
        Ok(payloads.verify_message(seed, &message))
    }

    fn seed(&self) -> u64 {
        self.plan.seed ^ (self.index << 32)
    }
}

async fn sometimes_cancel<T>(
    rng: &mut Rng,
    may: bool,
    future: impl Future<Output = T>,
) -> Option<T> {
    match may && rng.u8(0..8) == 0 {
        true => cancel_after(Duration::from_micros(rng.u64(0..100)), future).await,
        false => Some(future.await),
    }
}
