//! From an address to a connection.

use std::future::poll_fn;
use std::net::SocketAddr;
use std::pin::pin;
use std::sync::Arc;

use tokio::net::ToSocketAddrs;
use tokio::task::JoinSet;

use super::handshake::establish;
use super::network;
use crate::connection::any::Connection;
use crate::connection::descriptors;
use crate::connection::resources::Resources;
use crate::progress::shutdown;
use crate::ucp::Destination;
use crate::{Result, error};

/// Tries in turn each address that `address` resolves to, and reports the first one's failure.
pub(crate) async fn dial(
    resources: &Arc<Resources>,
    address: impl ToSocketAddrs,
) -> Result<Connection> {
    let (first, others) = resolve(resources, address).await?;
    let mut outcome = connect_to(resources, first).await;
    for address in others {
        let Err(error) = outcome else { break };
        outcome = connect_to(resources, address).await.or(Err(error));
    }
    outcome
}

async fn connect_to(resources: &Arc<Resources>, address: SocketAddr) -> Result<Connection> {
    if address.port() == 0 {
        return Err(error!(
            InvalidAddress,
            "cannot connect to {address}; give the listener's port, not 0"
        ));
    }
    // On the context's runtime, which has timers. The set aborts the task if it is dropped.
    let mut task = JoinSet::new();
    let shared = resources.clone();
    let connecting = async move {
        let reservation = descriptors::CONNECTION.reserve(shared.config().connect_timeout).await?;
        establish(shared, Destination::Listener(address), reservation).await
    };
    task.spawn_on(connecting, resources.runtime());
    let joined = task.join_next().await.and_then(Result::ok);
    joined.ok_or_else(shutdown)?
}

/// Addresses of the family that UCX uses come first.
pub(crate) async fn resolve(
    resources: &Arc<Resources>,
    address: impl ToSocketAddrs,
) -> Result<(SocketAddr, Vec<SocketAddr>)> {
    let mut lookup = pin!(tokio::net::lookup_host(address));
    let found = poll_fn(|cx| {
        let _runtime = resources.runtime().enter();
        lookup.as_mut().poll(cx).map_ok(Vec::from_iter)
    });
    let remedy =
        "write it as host:port, such as 127.0.0.1:8786, or parse a ucx:// address as an `Address`";
    let mut found = found.await.map_err(
        |cause| error!(InvalidAddress from cause, "the address is wrong: {cause}; {remedy}"),
    )?;
    if found.is_empty() {
        return Err(error!(InvalidAddress, "the address names no host; {remedy}"));
    }
    let ipv6 = network::uses_ipv6(resources);
    found.sort_by_key(|address| address.is_ipv6() != ipv6);
    let first = found.remove(0);
    if first.is_ipv6() && !ipv6 {
        return Err(error!(
            Unsupported,
            "{first} is an IPv6 address, and UCX is using IPv4; use an IPv4 address, or set \
                 UCX_TCP_AF_PRIO=inet6 on both sides"
        ));
    }
    found.retain(|address| ipv6 || address.is_ipv4());
    Ok((first, found))
}
