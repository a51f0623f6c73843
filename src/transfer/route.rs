//! What a transfer knows of its connection, and what it needs that connection to do.

use std::net::SocketAddr;
use std::sync::Arc;

use super::plan::{self, Capabilities};
use super::transport::Transports;
use crate::Error;
use crate::memory::{IoVec, Region, Staging};
use crate::same_host::{Ledger, Remote};
use crate::ucp::{Payload, Request, Status};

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
    pub(crate) staging: Arc<Staging>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Direction {
    Send,
    Receive,
}

/// How many of a transfer's bytes took the paths that have counters.
#[derive(Clone, Copy, Default)]
pub(crate) struct Moved {
    pub(crate) direct: usize,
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
    /// Ends the connection, and returns its first reason for ending.
    fn fail(&self, error: Error) -> Error;
    /// Like `fail`, for a failure that UCX reported.
    fn lose(&self, status: Status) -> Error;
    /// Notes that a transfer is over, in whatever way.
    fn transferred(&self, direction: Direction, tag: u64, moved: Moved);

    /// Posts one region, in the form that suits the link.
    fn post_region(&self, direction: Direction, tag: u64, region: Region) -> Request {
        let unregistered = plan::avoids_registration(&self.route().link, region.len());
        let list = unregistered.then(|| IoVec::of(&region)).flatten();
        self.post(direction, tag, &list.map_or_else(|| region.into(), Payload::from))
    }
}
