//! Everything that touches UCX, done in child processes so that a crash or a hang is a finding.

use std::fmt;
use std::fs::File;
use std::net::SocketAddr;
use std::process::Command;
use std::time::{Duration, Instant};

use anyhow::{Context as _, Result, bail, ensure};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use tokio::time::timeout;
use ucx_comm::tools::{Children, Installation, Inventory, Parent, Pattern, own_address};
use ucx_comm::{Context, Endpoint, ErrorKind, Frame, Tag, Transport};

/// Longer than `connect_timeout`, whose error says more.
const DEADLINE: Duration = Duration::from_secs(40);
/// How long each of latency and bandwidth is measured.
const MEASURING: Duration = Duration::from_millis(500);
const TAG: Tag = Tag(0);
/// One size that travels inside a record, and one that waits for its receiver.
const SIZES: [usize; 2] = [8, 4 << 20];

#[derive(Debug, Serialize, Deserialize)]
enum Task {
    Survey,
    Echo(SocketAddr),
    /// Answers once when it has connected, and again with the speed.
    Measure(SocketAddr),
    Send {
        address: SocketAddr,
        device: bool,
    },
}

/// The loaded UCX, and what it can do.
#[derive(Debug, Serialize, Deserialize)]
pub struct Ucx {
    #[serde(flatten)]
    pub installation: Installation,
    #[serde(flatten)]
    pub inventory: Inventory,
}

/// The way that verified data went.
#[derive(Debug, Serialize, Deserialize)]
pub struct Route {
    pub transport: String,
    pub lanes: Vec<String>,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct Speed {
    #[serde(flatten)]
    pub route: Route,
    pub latency_seconds: f64,
    pub bytes_per_second: f64,
}

impl fmt::Display for Route {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} ({})", self.transport, self.lanes.join(", "))
    }
}

impl Route {
    pub fn is(&self, transport: Transport) -> bool {
        self.transport == transport.to_string()
    }
}

pub async fn survey() -> Result<Ucx> {
    ask(&mut Children::default(), "the UCX survey", Task::Survey, |_| {}).await
}

/// Sends host or device data to another process and back.
pub async fn self_test(device: bool) -> Result<Route> {
    let mut children = Children::default();
    let task = Task::Echo((own_address()?, 0).into());
    let address = ask(&mut children, "the server", task, |_| {}).await?;
    ask(&mut children, "the client", Task::Send { address, device }, |_| {}).await
}

/// Starts a process that echoes one client, and writes its warnings to `log`.
pub async fn serve(children: &mut Children, address: SocketAddr, log: File) -> Result<SocketAddr> {
    let prepare = |command: &mut Command| _ = command.stderr(log);
    ask(children, "the listener", Task::Echo(address), prepare).await
}

/// Starts a process that connects, and goes on to measure the [`speed`].
pub async fn connect(children: &mut Children, address: SocketAddr) -> Result<()> {
    ask(children, "the client", Task::Measure(address), |_| {}).await
}

pub async fn speed(children: &mut Children) -> Result<Speed> {
    answer(children, "the client").await
}

async fn ask<A: DeserializeOwned>(
    children: &mut Children,
    name: &str,
    task: Task,
    prepare: impl FnOnce(&mut Command),
) -> Result<A> {
    let child = children.spawn(name, prepare)?;
    children.send(child, &task).await?;
    answer(children, name).await
}

async fn answer<A: DeserializeOwned>(children: &mut Children, name: &str) -> Result<A> {
    let Ok(answer) = timeout(DEADLINE, children.next()).await else {
        bail!("{name} did not answer within {DEADLINE:?}");
    };
    Ok(answer?.with_context(|| format!("{name} ended without an answer"))?.1)
}

/// A child's `main`.
pub async fn run(parent: &mut Parent) -> Result<()> {
    let task = parent.recv().await?;
    let context = Context::new()?;
    match task {
        Task::Survey => {
            let ucx = Ucx {
                installation: context.ucx().into(),
                inventory: Inventory::take(context.ucx())?,
            };
            parent.send(&ucx).await
        }
        Task::Echo(address) => {
            let listener = context.listen(address).await?;
            parent.send(&listener.local_addr()).await?;
            let endpoint = listener.accept().await?;
            loop {
                match endpoint.recv(TAG).await {
                    Err(error) if error.kind() == ErrorKind::Closed => return Ok(()),
                    frame => drop(endpoint.send(TAG, frame?).await?),
                }
            }
        }
        Task::Measure(address) => {
            let endpoint = context.connect(address).await?;
            parent.send(&()).await?;
            let route = send(&endpoint, false).await?;
            let [small, large] = SIZES;
            let latency_seconds = one_way_seconds(&endpoint, small).await?;
            let bytes_per_second = large as f64 / one_way_seconds(&endpoint, large).await?;
            endpoint.close().await?;
            parent.send(&Speed { route, latency_seconds, bytes_per_second }).await
        }
        Task::Send { address, device } => {
            let endpoint = context.connect(address).await?;
            let route = send(&endpoint, device).await?;
            endpoint.close().await?;
            parent.send(&route).await
        }
    }
}

async fn send(endpoint: &Endpoint, device: bool) -> Result<Route> {
    for (round, len) in (0..).zip(SIZES) {
        let (pattern, mut bytes) = (Pattern::new(round, 0), vec![0; len]);
        pattern.fill(&mut bytes);
        let echo = match device {
            true => device_round_trip(endpoint, bytes).await?,
            false => host_round_trip(endpoint, bytes).await?,
        };
        ensure!(echo.len() == len, "sent {len} bytes and received {}", echo.len());
        pattern.check(&echo).context("the echo differs")?;
    }
    let transports = endpoint.transports();
    let transport = transports.device().filter(|_| device).unwrap_or(transports.host());
    Ok(Route { transport: transport.to_string(), lanes: transports.lanes().to_vec() })
}

/// Half of the mean round trip.
async fn one_way_seconds(endpoint: &Endpoint, len: usize) -> Result<f64> {
    let (mut buffer, mut trips, start) = (vec![1; len], 0, Instant::now());
    while trips == 0 || start.elapsed() < MEASURING {
        buffer = endpoint.send(TAG, buffer).await?;
        buffer = endpoint.recv_into(TAG, buffer).await?.0;
        trips += 1;
    }
    Ok(start.elapsed().as_secs_f64() / f64::from(2 * trips))
}

async fn host_round_trip(endpoint: &Endpoint, bytes: Vec<u8>) -> Result<Vec<u8>> {
    endpoint.send(TAG, bytes).await?;
    let echo = endpoint.recv(TAG).await.map(Frame::into_host)?;
    Ok(echo.context("host data came back on the device")?.into())
}

#[cfg(feature = "cuda")]
async fn device_round_trip(endpoint: &Endpoint, bytes: Vec<u8>) -> Result<Vec<u8>> {
    ensure!(ucx_comm::cuda_device_count()? > 0, "CUDA finds no GPU");
    let stream = ucx_comm::cudarc::driver::CudaContext::new(0)?.default_stream();
    endpoint.send(TAG, stream.clone_htod(&bytes)?).await?;
    let echo = endpoint.recv(TAG).await.map(Frame::into_device)?;
    let echo = echo.context("device data came back on the host")?;
    Ok(echo.read::<u8, _>(&stream, |view| stream.clone_dtoh(&view))??)
}

#[cfg(not(feature = "cuda"))]
async fn device_round_trip(_: &Endpoint, _: Vec<u8>) -> Result<Vec<u8>> {
    bail!("this build lacks the `cuda` feature")
}
