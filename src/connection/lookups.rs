//! Looking through all of the process's sockets, which takes long if there are many.
//!
//! One look serves a burst of handshakes, and they wait for it without a thread each.

use std::io;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::{Duration, Instant};

use tokio::runtime::Handle;
use tokio::sync::Mutex;

use super::tcp_table::{self, TcpConnection};
use crate::progress::spawn_blocking;
use crate::ucp::UcxSocket;

/// For how long a list of the connections is used.
const FRESH: Duration = Duration::from_secs(1);

/// Each context has its own, so that one whose runtime stands still holds up no other.
#[derive(Default)]
pub(super) struct Lookups {
    searching: Mutex<()>,
    listed: Mutex<Option<(Instant, Arc<[TcpConnection]>)>>,
}

impl Lookups {
    /// UCX's socket that joins our `port` to `peer`, if there is one.
    pub(super) async fn socket(
        &self,
        port: u16,
        peer: SocketAddr,
    ) -> io::Result<Option<UcxSocket>> {
        if let Some(socket) = UcxSocket::guess((port, peer)) {
            return Ok(Some(socket));
        }
        let _turn = self.searching.lock().await;
        if let Some(socket) = UcxSocket::guess((port, peer)) {
            return Ok(Some(socket));
        }
        spawn_blocking(&Handle::current(), move || UcxSocket::search((port, peer)))
            .await
            .unwrap_or(Ok(None))
    }

    /// The process's TCP connections, as they were a moment ago.
    pub(super) async fn connections(&self) -> Option<Arc<[TcpConnection]>> {
        let mut listed = self.listed.lock().await;
        if listed.as_ref().is_none_or(|(at, _)| at.elapsed() > FRESH) {
            let connections =
                spawn_blocking(&Handle::current(), tcp_table::connections).await.ok()?;
            *listed = Some((Instant::now(), connections.into()));
        }
        listed.as_ref().map(|(_, connections)| connections.clone())
    }
}
