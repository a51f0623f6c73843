//! What one-sided transfers need of their connection.

use std::sync::Arc;

use tokio::runtime::Handle;

use crate::Result;
use crate::memory::Piece;
use crate::progress::Engine;
use crate::protocol::one_sided::Control;
use crate::transfer::{Carrier, Direction};
use crate::ucp::{Payload, RemoteMemory, Request};

/// A connection to a Rust peer of wire version 4 or later.
pub(crate) trait ControlLink: Carrier {
    fn engine(&self) -> &Arc<Engine>;
    fn runtime(&self) -> &Handle;
    /// Fails once the connection is closing or has ended.
    fn check_open(&self) -> Result<()>;
    /// Sends `control` after all earlier records, unless the connection has ended.
    fn tell(&self, control: &Control) -> Result<()>;
    /// Has the RDMA adapter get or put `pieces`. They have arrived once the last request has ended.
    fn copy_remote(
        &self,
        direction: Direction,
        ours: &Payload,
        theirs: RemoteMemory<'_>,
        pieces: &[Piece],
    ) -> Vec<Request>;
    fn count(&self, bytes: Counted);
}

/// Bytes for the connection's counters.
#[derive(Clone, Copy)]
pub(crate) enum Counted {
    Initiated(usize),
    Served(usize),
}
