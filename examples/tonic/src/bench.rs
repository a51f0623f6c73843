//! The round trip of a small unary call, over ucx-comm and over loopback TCP.
//!
//! Both have tonic's default settings, `TCP_NODELAY`, and a single-threaded runtime on each side.

use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use futures::stream;
use tonic::transport::Channel;
use ucx_comm::Context;

use crate::proto::store_client::StoreClient;
use crate::proto::{Entry, Key};
use crate::server::Server;
use crate::ucx;

const VALUE_LEN: usize = 64;
const TURNS: usize = 10;
const TURN: Duration = Duration::from_millis(200);

/// Prints the median round trips as JSON.
pub async fn run() -> Result<()> {
    let ucx_server = Server::spawn("--serve-ucx").await?;
    let context = Context::builder().strict_channels(true).build()?;
    let endpoint = context.connect(ucx_server.address).await?;
    let mut ours = Caller::new(ucx::connect(endpoint.clone()).await?).await?;

    let tcp_server = Server::spawn("--serve-tcp").await?;
    let tcp = Channel::from_shared(format!("http://{}", tcp_server.address))?.tcp_nodelay(true);
    let mut baseline = Caller::new(tcp.connect().await?).await?;

    // They take turns, so that a change in the machine's load falls on both.
    for _ in 0..TURNS {
        ours.take_turn().await?;
        baseline.take_turn().await?;
    }
    println!(
        r#"{{"ours_seconds":{},"baseline_seconds":{},"bytes":{VALUE_LEN}}}"#,
        ours.median().as_secs_f64(),
        baseline.median().as_secs_f64(),
    );

    endpoint.close().await?;
    ucx_server.stop().await?;
    tcp_server.stop().await
}

struct Caller {
    client: StoreClient<Channel>,
    entry: Entry,
    round_trips: Vec<Duration>,
}

impl Caller {
    /// Stores the entry that the timed calls will get, and warms up.
    async fn new(channel: Channel) -> Result<Self> {
        let mut client = StoreClient::new(channel);
        let entry = Entry { key: "key".into(), value: vec![7; VALUE_LEN].into() };
        client.load(stream::iter([entry.clone()])).await?;

        let mut caller = Self { client, entry, round_trips: Vec::new() };
        caller.take_turn().await?;
        caller.round_trips.clear();
        Ok(caller)
    }

    async fn take_turn(&mut self) -> Result<()> {
        let turn = Instant::now();
        while turn.elapsed() < TURN {
            let key = Key { key: self.entry.key.clone() };
            let start = Instant::now();
            let answer = self.client.get(key).await?;
            self.round_trips.push(start.elapsed());
            ensure!(*answer.get_ref() == self.entry, "Get returned the wrong entry");
        }
        Ok(())
    }

    fn median(mut self) -> Duration {
        self.round_trips.sort();
        self.round_trips[self.round_trips.len() / 2]
    }
}
