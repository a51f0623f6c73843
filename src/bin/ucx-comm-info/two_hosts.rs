//! `--listen` and `--connect`: a test between two hosts.
//!
//! The two sides talk over a plain socket, so each can report on the other even if UCX cannot connect.

use std::fs;
use std::net::{IpAddr, SocketAddr};
use std::time::Duration;

use anyhow::{Context as _, Result, ensure};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use tempfile::NamedTempFile;
use tokio::io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader};
use tokio::net::{TcpListener, TcpStream};
use tokio::time::timeout;
use ucx_comm::tools::{self, Children, Installation};

use crate::comparison::{Comparison, Failure, Step};
use crate::probe::{self, Speed};

/// The plain socket's. UCX listens on the next one.
const DEFAULT_PORT: u16 = 13338;
const CONNECT_WAIT: Duration = Duration::from_secs(10);
/// Longer than the other side gives its own processes.
const ANSWER_WAIT: Duration = Duration::from_secs(90);
const LONGEST_LINE: u64 = 1 << 20;
/// How long the listening process gets to log the end of a handshake that its client has seen.
const LOG_DELAY: Duration = Duration::from_millis(200);

/// What the listening side says first.
#[derive(Serialize, Deserialize)]
struct Welcome {
    ucx: Result<Installation, String>,
    /// UCX's listener.
    port: Result<u16, String>,
}

/// Serves one client, and returns what that found.
pub async fn listen(address: &str) -> Result<Comparison> {
    let address = with_port(address);
    let listener = TcpListener::bind(&address).await;
    let listener = listener.with_context(|| format!("cannot listen on {address}"))?;
    let is_any_port = address.ends_with(":0");
    eprintln!("Listening at {}", listener.local_addr()?);
    let mut client = Line::new(listener.accept().await?.0);

    let mut local = client.0.get_ref().local_addr()?;
    local.set_port(if is_any_port { 0 } else { local.port().wrapping_add(1) });
    let (mut children, log) = (Children::default(), NamedTempFile::new()?);
    let ucx = survey().await;
    let port = probe::serve(&mut children, local, log.reopen()?).await;
    let port = port.map(|address| address.port()).map_err(|error| tools::describe(&error));
    client.send(&Welcome { ucx, port }).await?;

    client.recv::<()>().await?;
    let ending = timeout(LOG_DELAY, children.wait()).await.ok().and_then(Result::err);
    let log = String::from_utf8_lossy(&fs::read(log.path())?).into_owned();
    let lines = log.lines().map(|line| line.trim().to_owned());
    client.send(&Vec::from_iter(lines.chain(ending.as_ref().map(tools::describe)))).await?;
    client.recv().await
}

pub async fn connect(host: &str) -> Result<Comparison> {
    let address = with_port(host);
    let connecting = timeout(CONNECT_WAIT, TcpStream::connect(&address)).await;
    let socket = connecting.ok().with_context(|| {
        format!("nothing answers at {address}; check that the host is up, and that no firewall closes that port")
    })?;
    let socket = socket.with_context(|| {
        format!("no plain connection to {address}, where `ucx-comm-info --listen` must be running")
    })?;
    let peer = socket.peer_addr()?;
    let mut listener = Line::new(socket);
    let (ours, Welcome { ucx: theirs, port }) = (survey().await, listener.recv().await?);

    let outcome = test(&ours, &theirs, peer.ip(), port).await;
    listener.send(&()).await?;
    let comparison = Comparison::new(ours.ok(), theirs.ok(), outcome, listener.recv().await?);
    listener.send(&comparison).await?;
    Ok(comparison)
}

async fn test(
    ours: &Result<Installation, String>,
    theirs: &Result<Installation, String>,
    host: IpAddr,
    port: Result<u16, String>,
) -> Result<Speed, Failure> {
    let failed = |step| move |error: &String| Failure { step, error: error.clone() };
    ours.as_ref().map_err(failed(Step::StartingOnTheClient))?;
    theirs.as_ref().map_err(failed(Step::StartingOnTheListener))?;
    let port = *port.as_ref().map_err(failed(Step::Listening))?;

    let failed = |step| move |error| Failure { step, error: tools::describe(&error) };
    let mut children = Children::default();
    let connecting = probe::connect(&mut children, SocketAddr::new(host, port));
    connecting.await.map_err(failed(Step::Connecting))?;
    probe::speed(&mut children).await.map_err(failed(Step::Transferring))
}

async fn survey() -> Result<Installation, String> {
    probe::survey().await.map(|ucx| ucx.installation).map_err(|error| tools::describe(&error))
}

fn with_port(address: &str) -> String {
    match address.trim_matches(['[', ']']).parse::<IpAddr>() {
        Ok(ip) => SocketAddr::new(ip, DEFAULT_PORT).to_string(),
        Err(_) if address.contains(':') => address.into(),
        Err(_) => format!("{address}:{DEFAULT_PORT}"),
    }
}

/// The plain socket, which carries a line of JSON for each value.
struct Line(BufReader<TcpStream>);

impl Line {
    fn new(socket: TcpStream) -> Self {
        Self(BufReader::new(socket))
    }

    async fn send(&mut self, value: &impl Serialize) -> Result<()> {
        let line = serde_json::to_string(value)? + "\n";
        self.0.write_all(line.as_bytes()).await.context("the other side has gone")
    }

    async fn recv<T: DeserializeOwned>(&mut self) -> Result<T> {
        let (mut line, mut socket) = (Vec::new(), (&mut self.0).take(LONGEST_LINE));
        let read = timeout(ANSWER_WAIT, socket.read_until(b'\n', &mut line)).await;
        ensure!(read.context("the other side does not answer")?? > 0, "the other side has gone");
        serde_json::from_slice(&line).context("the other side is not this release of ucx-comm-info")
    }
}
