//! From an address to a listener, and from its connection requests to connections.

use std::net::SocketAddr;
use std::sync::Arc;

use async_channel::Sender;
use tokio::task::JoinSet;

use super::diagnosis::{Diagnosis, Side};
use super::handshake::{self, Start};
use super::{agreement, socket};
use crate::connection::any::Connection;
use crate::connection::descriptors;
use crate::connection::devices::{self, Interfaces};
use crate::connection::resources::Resources;
use crate::process::fork;
use crate::progress::{Listener, Request, shutdown};
use crate::protocol::hello::ClientId;
use crate::ucp::{Complaints, Status};
use crate::{ErrorKind, Result, error};

pub(crate) async fn bind(resources: &Resources, address: SocketAddr) -> Result<Listener> {
    let interfaces = Interfaces::list(resources.settings())?;
    let devices = interfaces.devices_for(address.ip(), address.ip())?;
    let worker = resources.network().assign(devices, false).await?;
    let complaints = Complaints::from_now();
    let listener = Listener::bind(worker.engine(), address).map_err(|status| {
        let (kind, remedy) = match status {
            Status::CANCELED => return shutdown(),
            Status::BUSY => {
                (ErrorKind::AddressInUse, "it is in use, so pick another port, or 0 for any".into())
            }
            _ => (ErrorKind::InvalidAddress, complaints.on_this_thread().unwrap_or_default()),
        };
        status.explain(kind, format_args!("cannot listen on {address}"), &remedy)
    })?;
    if let Some(obstacle) = interfaces.obstacle(address.ip()) {
        tracing::warn!("clients of {} may fail to connect: {obstacle}", listener.address());
    }
    Ok(listener)
}

/// Runs the handshakes side by side, until the listener has gone.
pub(crate) fn admit(
    resources: Arc<Resources>,
    listener: &Listener,
    accepted: Sender<Connection>,
) -> impl Future<Output = ()> + use<> {
    let (requests, address) = (listener.requests(), listener.address());
    let mut handshakes = JoinSet::new();
    async move {
        loop {
            tokio::select! {
                biased;
                Some(Ok(outcome)) = handshakes.join_next() => match outcome {
                    Ok(connection) => drop(accepted.try_send(connection)),
                    Err(error) => tracing::warn!("a client was not accepted: {error}"),
                },
                request = requests.next() => {
                    let Some(request) = request else { return };
                    let pending = handshakes.len() + accepted.len();
                    if pending < resources.config().pending_connections {
                        handshakes.spawn(fork::task(accept(resources.clone(), address, request)));
                    } else {
                        tracing::warn!(
                            "a client was refused: {pending} are waiting already; accept sooner, \
                             or raise `max_pending_connections`"
                        );
                    }
                }
            }
        }
    }
}

async fn accept(
    resources: Arc<Resources>,
    listening: SocketAddr,
    request: Request,
) -> Result<Connection> {
    // To wait for room would be to hold the client's socket, and so to make the shortage worse.
    let reservation = descriptors::CONNECTION.try_reserve()?;
    let (busy, client) = (resources.census().busy(), request.client());
    let client_id = ClientId::decode(request.client_id());
    if let Some(theirs) = client_id {
        agreement::check_request(resources.network().client_id(), theirs, client)?;
    }
    let socket = socket::adopt(&resources, listening.port(), client).await;

    let source = devices::source_for(client).ok();
    let bound = Some(listening.ip()).filter(|ip| !ip.is_unspecified());
    let local = bound
        .or_else(|| socket.as_ref()?.local_ip())
        .or(source)
        .ok_or_else(|| error!(Unreachable, "this host has no route to {client}; see `ip route`"))?;
    let worker = handshake::assign(&resources, local, source.unwrap_or(local), client).await?;

    let (diagnosis, complaints) = (
        Diagnosis::new(&resources, local, client, Side::Listener(client_id)),
        Complaints::from_now(),
    );
    let control = request
        .accept(worker.engine(), resources.config().detect_failure)
        .map_err(|status| diagnosis.refused(status, complaints))?;
    handshake::establish(resources, Start { control, worker, socket, diagnosis, reservation, busy })
        .await
}
