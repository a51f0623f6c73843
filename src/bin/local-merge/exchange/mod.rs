//! A worker's connections to all the others, and the all-to-all exchange over them.

#[cfg(feature = "cuda")]
mod staging;
mod tcp;

use std::collections::BTreeMap;
use std::future::pending;
use std::net::SocketAddr;
use std::time::Instant;

use anyhow::{Context as _, Error, Result, ensure};
use futures::StreamExt;
use futures::future::try_join_all;
use futures::stream::FuturesUnordered;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpListener, TcpStream};
use tokio::try_join;
use ucx_comm::{Context, Endpoint, ErrorKind, Listener, Message};

use crate::args::{Backend, Memory};
use crate::engine::Part;
use crate::orders::{Arrival, Setup};
use tcp::TcpLink;

/// Starts every error of an exchange. The peer's rank follows.
pub const LOST_PEER: &str = "cannot exchange rows with worker";

pub struct Mesh {
    rank: usize,
    /// By the peer's rank.
    links: BTreeMap<usize, Link>,
}

pub struct Exchanged {
    /// What every worker had for this one, its own part included.
    pub parts: Vec<Part>,
    pub arrivals: Vec<Arrival>,
    pub bytes_sent: usize,
}

impl Mesh {
    /// Calls the workers of lower rank, and is called by the others.
    pub async fn connect(
        setup: &Setup,
        context: &Context,
        door: Door,
        addresses: &[SocketAddr],
    ) -> Result<Self> {
        let Setup { rank, workers, .. } = *setup;
        let calls = addresses[..rank].iter().enumerate().map(async |(peer, &address)| {
            let link = Link::connect(setup, context, address).await;
            anyhow::Ok((peer, link.with_context(|| format!("cannot reach worker {peer}"))?))
        });
        let callers = try_join_all((rank + 1..workers).map(|_| door.accept(context)));
        let (called, callers) = try_join!(try_join_all(calls), callers)?;

        let links: BTreeMap<_, _> = called.into_iter().chain(callers).collect();
        let peers = (0..workers).filter(|&peer| peer != rank);
        ensure!(links.keys().copied().eq(peers), "a stranger connected in place of a worker");
        Ok(Self { rank, links })
    }

    /// Sends `parts[n]` to worker `n` and receives a part from each, all at once.
    pub async fn exchange(&mut self, mut parts: Vec<Part>) -> Result<Exchanged> {
        let start = Instant::now();
        let own = parts.remove(self.rank);
        let bytes_sent = parts.iter().map(|part| part.rows.len()).sum();
        let swaps = self.links.iter_mut().zip(parts).map(async |((&from, link), part)| {
            let swapped = link.swap(part).await;
            let (part, arrived) = swapped.with_context(|| format!("{LOST_PEER} {from}"))?;
            let seconds = (arrived - start).as_secs_f64();
            anyhow::Ok((Arrival { from, bytes: part.rows.len(), seconds }, part))
        });
        let (arrivals, mut parts): (_, Vec<_>) = try_join_all(swaps).await?.into_iter().unzip();
        parts.push(own);
        Ok(Exchanged { parts, arrivals, bytes_sent })
    }

    /// Returns once every worker has called it.
    pub async fn barrier(&mut self) -> Result<()> {
        let nothing = (0..=self.links.len()).map(|_| Part::empty()).collect();
        self.exchange(nothing).await.map(drop)
    }

    /// Waits for a peer to die, between exchanges. One that closes has merely been dismissed first.
    pub async fn loss(&self) -> Error {
        let losses = self.links.iter().map(async |(peer, link)| {
            let Link::Ucx(endpoint) = link else { return pending().await };
            match endpoint.closed().await {
                error if error.kind() == ErrorKind::Closed => pending().await,
                error => Error::new(error).context(format!("{LOST_PEER} {peer}")),
            }
        });
        match FuturesUnordered::from_iter(losses).next().await {
            Some(loss) => loss,
            None => pending().await,
        }
    }

    pub async fn close(self) -> Result<()> {
        try_join_all(self.endpoints().map(Endpoint::close)).await?;
        Ok(())
    }

    /// The path that rows in `memory` take to each peer.
    pub fn transports(&self, memory: Memory) -> Vec<String> {
        let names = self.links.values().map(|link| match (link, memory) {
            (Link::Ucx(endpoint), Memory::Host) => endpoint.transports().host().to_string(),
            (Link::Ucx(endpoint), Memory::Cuda) => {
                endpoint.transports().device().map_or("none".into(), |path| path.to_string())
            }
            (Link::Tcp(_), _) => "tokio TCP".into(),
        });
        names.collect()
    }

    pub fn lent_bytes(&self) -> u64 {
        self.endpoints().map(|endpoint| endpoint.stats().lent_bytes).sum()
    }

    fn endpoints(&self) -> impl Iterator<Item = &Endpoint> {
        self.links.values().filter_map(|link| match link {
            Link::Ucx(endpoint) => Some(endpoint),
            Link::Tcp(_) => None,
        })
    }
}

/// Where a worker waits for the workers of higher rank.
pub enum Door {
    Ucx(Listener),
    Tcp(TcpListener),
}

impl Door {
    pub async fn open(setup: &Setup, context: &Context) -> Result<Self> {
        let address = SocketAddr::new(setup.address, 0);
        let door = async {
            anyhow::Ok(match setup.job.backend {
                Backend::Ucx => Self::Ucx(context.listen(address).await?),
                Backend::Tcp => Self::Tcp(TcpListener::bind(address).await?),
            })
        };
        door.await.with_context(|| format!("cannot use {} as --listen-address", setup.address))
    }

    pub fn address(&self) -> Result<SocketAddr> {
        Ok(match self {
            Self::Ucx(listener) => listener.local_addr(),
            Self::Tcp(listener) => listener.local_addr()?,
        })
    }

    /// The next caller, and the rank that it gives.
    async fn accept(&self, context: &Context) -> Result<(usize, Link)> {
        Ok(match self {
            Self::Ucx(listener) => {
                let endpoint = listener.accept().await?;
                (endpoint.recv_message().await?.header()?, Link::Ucx(endpoint))
            }
            Self::Tcp(listener) => {
                let (mut stream, _) = listener.accept().await?;
                (stream.read_u64_le().await? as usize, Link::Tcp(TcpLink::new(stream, context)?))
            }
        })
    }
}

enum Link {
    Ucx(Endpoint),
    Tcp(Box<TcpLink>),
}

impl Link {
    async fn connect(setup: &Setup, context: &Context, address: SocketAddr) -> Result<Self> {
        Ok(match setup.job.backend {
            Backend::Ucx => {
                let endpoint = context.connect(address).await?;
                endpoint.send_message(Message::new(&setup.rank)?).await?;
                Self::Ucx(endpoint)
            }
            Backend::Tcp => {
                let mut stream = TcpStream::connect(address).await?;
                stream.write_u64_le(setup.rank as u64).await?;
                Self::Tcp(TcpLink::new(stream, context)?)
            }
        })
    }

    /// Sends one part while receiving another, and says when that arrived.
    async fn swap(&mut self, part: Part) -> Result<(Part, Instant)> {
        let endpoint = match self {
            Self::Ucx(endpoint) => endpoint,
            Self::Tcp(link) => return link.swap(part).await,
        };
        let send = endpoint.send_message(Message::new(&part.left_rows)?.with_frame(part.rows));
        let recv = async { Ok((endpoint.recv_message().await?, Instant::now())) };
        let ((), (message, arrived)) = try_join!(send, recv)?;
        let left_rows = message.header()?;
        let rows = message.into_frames().pop().context("received a message without rows")?;
        Ok((Part::received(left_rows, rows)?, arrived))
    }
}
