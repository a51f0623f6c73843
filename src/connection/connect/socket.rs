//! The socket that makes a connection.

use std::net::SocketAddr;

use crate::connection::resources::Resources;
use crate::progress::spawn_blocking;
use crate::ucp::UcxSocket;

/// Finds the one that joins our `port` to `peer`. Has it end as soon as this process dies, or within
/// the context's time-out of losing the link to another host.
pub(super) async fn adopt(resources: &Resources, port: u16, peer: SocketAddr) -> Option<UcxSocket> {
    let warn = |cause: &std::io::Error| {
        tracing::warn!("a cut link to {peer} may go unnoticed: cannot set keep-alive: {cause}");
    };
    let socket = match UcxSocket::guess((port, peer)) {
        Some(socket) => socket,
        None => {
            let search =
                spawn_blocking(resources.runtime(), move || UcxSocket::search((port, peer)));
            search.await.ok()?.inspect_err(warn).ok()??
        }
    };
    socket.keep_from_children();
    if socket.local_ip() != Some(peer.ip())
        && let Err(cause) = socket.keep_alive(resources.config().dead_peer_timeout)
    {
        warn(&cause);
    }
    Some(socket)
}
