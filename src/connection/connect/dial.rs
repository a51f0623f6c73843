//! From an address to a connection.

use std::future::poll_fn;
use std::net::SocketAddr;
use std::pin::pin;
use std::sync::Arc;

use tokio::net::ToSocketAddrs;
use tokio::task::JoinSet;

use super::diagnosis::{Diagnosis, Side};
use super::handshake::{self, Start};
use crate::connection::any::Connection;
use crate::connection::resources::Resources;
use crate::connection::{descriptors, devices};
use crate::process::fork;
use crate::progress::{Endpoint, shutdown};
use crate::ucp::{Complaints, Destination};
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
    task.spawn_on(fork::task(connect(resources.clone(), address)), resources.runtime());
    let joined = task.join_next().await.and_then(Result::ok);
    joined.ok_or_else(shutdown)?
}

async fn connect(resources: Arc<Resources>, address: SocketAddr) -> Result<Connection> {
    let (busy, config) = (resources.census().busy(), resources.config());
    let reservation = descriptors::CONNECTION.reserve(config.connect_timeout).await?;
    let local = devices::source_for(address).map_err(
        |cause| error!(Unreachable from cause, "cannot connect to {address}: {cause}; see `ip route`"),
    )?;
    let worker = handshake::assign(&resources, local, local, address).await?;

    let (diagnosis, complaints) =
        (Diagnosis::new(&resources, local, address, Side::Client), Complaints::from_now());
    let control =
        Endpoint::open(worker.engine(), Destination::Listener(address), config.detect_failure)
            .map_err(|status| diagnosis.refused(status, complaints))?;
    let start = Start { control, worker, socket: None, diagnosis, reservation, busy };
    handshake::establish(resources, start).await
}

/// IPv4 addresses come first, since a Python peer has no other unless it is set to.
pub(crate) async fn resolve(
    resources: &Arc<Resources>,
    address: impl ToSocketAddrs,
) -> Result<(SocketAddr, Vec<SocketAddr>)> {
    let mut lookup = pin!(tokio::net::lookup_host(address));
    let found = poll_fn(|cx| {
        let _runtime = resources.runtime().enter();
        lookup.as_mut().poll(cx).map_ok(|found| Vec::from_iter(found.map(devices::canonical)))
    });
    let remedy =
        "write it as host:port, such as 127.0.0.1:8786, or parse a ucx:// address as an `Address`";
    let mut found = found.await.map_err(
        |cause| error!(InvalidAddress from cause, "the address is wrong: {cause}; {remedy}"),
    )?;
    if found.is_empty() {
        return Err(error!(InvalidAddress, "the address names no host; {remedy}"));
    }
    found.sort_by_key(SocketAddr::is_ipv6);
    found.dedup();
    Ok((found.remove(0), found))
}
