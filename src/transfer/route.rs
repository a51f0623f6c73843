//! What a transfer knows of its connection, and what it needs that connection to do.

use std::net::SocketAddr;
use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering};

use super::plan::{self, Capabilities};
use super::registration::Rdma;
use super::transport::{Transport, Transports};
use crate::memory::{IoVec, Region, Staging};
use crate::protocol::descriptor::Totals;
use crate::protocol::direct::REPLY;
use crate::protocol::{FrameInfo, MemoryKind};
use crate::same_host::{Ipc, Ledger, Remote};
use crate::ucp::{Payload, Request, Status};
use crate::{Error, Result};

/// What the handshake has settled about the way to one peer.
pub(crate) struct Route {
    pub(crate) local_addr: SocketAddr,
    pub(crate) peer_addr: SocketAddr,
    pub(crate) transports: Transports,
    pub(crate) link: Capabilities,
    /// Each side's id for the connection. A Python peer's is zero.
    pub(crate) our_id: u32,
    pub(crate) their_id: u32,
    /// The peer's process id, if it is known and means the same here.
    pub(crate) peer_process: Option<u32>,
    /// Set if the peer can map our shared pool.
    pub(crate) ledger: Option<Arc<Ledger>>,
    /// Set if host data goes by RDMA.
    pub(crate) rdma: Option<Rdma>,
    pub(crate) staging: Arc<Staging>,
    pub(crate) ipc: Arc<Ipc>,
    /// How many transfers this side has numbered.
    pub(crate) transfers: AtomicU32,
}

impl Route {
    pub(crate) fn next_transfer(&self) -> u32 {
        self.transfers.fetch_add(1, Ordering::Relaxed) & !REPLY
    }

    /// What the link can do for device data, which a probe may have changed since the handshake.
    pub(crate) fn device_link(&self) -> Capabilities {
        match self.ipc.has_failed() {
            true => Capabilities { reaches_device: false, maps_device: false, ..self.link },
            false => self.link,
        }
    }

    /// Whether UCX would give device memory to an RDMA adapter, and that can reach it.
    pub(crate) fn adapter_reaches_device(&self) -> bool {
        self.link.reaches_device && self.transports.device() == Some(Transport::Rdma)
    }

    /// The paths that data takes, by the same token.
    pub(crate) fn working_transports(&self) -> Transports {
        let transports = self.transports.clone();
        if self.ipc.has_failed() { transports.without_ipc() } else { transports }
    }

    /// `region` in a form that keeps UCX from registering host memory.
    pub(super) fn unregistered(&self, region: Region) -> Payload {
        if self.rdma.is_some() {
            return Payload::copied(region);
        }
        let list = plan::goes_as_list(&self.link, region.len()).then(|| IoVec::of(&region));
        list.flatten().map_or_else(|| region.into(), Payload::from)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Direction {
    Send,
    Receive,
}

/// Bytes of payload, by the kind of memory that they are sent from.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub(crate) struct ByKind {
    pub(crate) host: usize,
    pub(crate) device: usize,
}

impl ByKind {
    /// A message's bulk data.
    pub(crate) fn of(totals: &Totals) -> Self {
        Self { host: totals.bulk_on_host, device: totals.on_device }
    }

    pub(crate) fn add(&mut self, frame: FrameInfo) {
        let sum = if frame.kind() == MemoryKind::Host { &mut self.host } else { &mut self.device };
        *sum = sum.saturating_add(frame.len());
    }
}

/// What a transfer has done.
#[derive(Clone, Copy, Default)]
pub(crate) struct Moved {
    pub(crate) payload: ByKind,
    /// It was a direct copy.
    pub(crate) direct: bool,
    /// The receiver has kept a view of device data.
    pub(crate) lent: bool,
    pub(crate) staged: usize,
}

/// The connection that a transfer belongs to.
pub(crate) trait Carrier: Send + Sync {
    fn route(&self) -> &Route;
    /// Posts a tagged send or receive, unless the connection has ended.
    fn post(&self, direction: Direction, tag: u64, payload: &Payload) -> Request;
    /// The peer's memory, for as long as direct copies may reach it.
    fn remote(&self) -> Option<Remote>;
    /// Whether small messages have lately had to pass bulk data.
    fn is_shared(&self) -> bool;
    /// Notes that a GPU, which answers slowly, is about to be waited for.
    fn note_gpu_work(&self);
    /// Ends the connection, and returns its first reason for ending.
    fn fail(&self, error: Error) -> Error;
    /// Like `fail`, for a failure that UCX reported.
    fn lose(&self, status: Status) -> Error;
    /// Whether the receiver wants no more of the transfer.
    fn is_cancelled(&self, direction: Direction, tag: u64) -> bool;
    /// Notes that a transfer is over, in whatever way. Fails if it was cancelled.
    fn transferred(&self, direction: Direction, tag: u64, moved: Moved) -> Result<()>;

    /// Posts a region that is not worth registering.
    fn post_region(&self, direction: Direction, tag: u64, region: Region) -> Request {
        self.post(direction, tag, &self.route().unregistered(region))
    }
}
