//! Everything that touches UCX, done in child processes so that a crash or a hang is a finding.

use std::net::SocketAddr;
use std::time::Duration;

use anyhow::{Context as _, Result, bail, ensure};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use tokio::time::timeout;
use ucx_comm::tools::{Children, Installation, Inventory, Parent, Pattern};
use ucx_comm::{Context, Endpoint, Frame, Tag, Transport};

const DEADLINE: Duration = Duration::from_secs(30);
const TAG: Tag = Tag(0);
/// One size that travels inside a record, and one that waits for its receiver.
const SIZES: [usize; 2] = [8, 4 << 20];

#[derive(Debug, Serialize, Deserialize)]
enum Task {
    Survey,
    Echo,
    Send { address: SocketAddr, device: bool },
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

impl Route {
    pub fn is(&self, transport: Transport) -> bool {
        self.transport == transport.to_string()
    }
}

pub async fn survey() -> Result<Ucx> {
    ask(&mut Children::default(), "the UCX survey", Task::Survey).await
}

/// Sends host or device data to another process and back.
pub async fn self_test(device: bool) -> Result<Route> {
    let mut children = Children::default();
    let address = ask(&mut children, "the server", Task::Echo).await?;
    ask(&mut children, "the client", Task::Send { address, device }).await
}

async fn ask<A: DeserializeOwned>(children: &mut Children, name: &str, task: Task) -> Result<A> {
    let child = children.spawn(name, |_| {})?;
    children.send(child, &task).await?;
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
        Task::Echo => {
            let listener = context.listen("127.0.0.1:0").await?;
            parent.send(&listener.local_addr()).await?;
            let endpoint = listener.accept().await?;
            for _ in SIZES {
                let frame = endpoint.recv(TAG).await?;
                endpoint.send(TAG, frame).await?;
            }
            endpoint.closed().await;
            Ok(())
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
