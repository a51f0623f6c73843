//! From an address to a listener, and from its connection requests to connections.

use std::net::SocketAddr;
use std::sync::Arc;

use async_channel::Sender;
use tokio::task::JoinSet;

use super::diagnosis::{Diagnosis, Side};
use super::handshake::{self, Start};
use super::refusal::Refusal;
use super::socket;
use crate::connection::any::Connection;
use crate::connection::descriptors;
use crate::connection::devices::{self, Interfaces};
use crate::connection::resources::Resources;
use crate::process::fork;
use crate::progress::{Listener, Request, shutdown};
use crate::protocol::hello::ClientId;
use crate::ucp::{Complaints, Status, UcxSocket};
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
    // The obstacles are to TCP, which the RDMA connection manager may make needless.
    if let Some(obstacle) =
        interfaces.obstacle(address.ip()).filter(|_| worker.registrar().is_none())
    {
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
                        shed(address, &request, Refusal::Backlog);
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
    let reservation = descriptors::CONNECTION
        .try_reserve()
        .inspect_err(|_| shed(listening, &request, Refusal::Descriptors))?;
    let (busy, client) = (resources.census().busy(), request.client());
    let socket = socket::adopt(&resources, listening.port(), client).await;
    let (ours, client_id) =
        (resources.network().client_id(), ClientId::decode(request.client_id()));
    // Any other client would take the status for one of UCX's.
    let tell = |refusal: Option<Refusal>| {
        if let (Some(refusal), Some(socket), Some(_)) = (refusal, &socket, client_id) {
            refusal.send(socket);
        }
    };
    if let Some(theirs) = client_id
        && let Some(refusal) = Refusal::between(ours, theirs)
    {
        tell(Refusal::between(theirs, ours));
        return Err(refusal.explain(ours, client));
    }

    let source = devices::source_for(client).ok();
    let bound = Some(listening.ip()).filter(|ip| !ip.is_unspecified());
    let local = bound
        .or_else(|| socket.as_ref()?.local_ip())
        .or(source)
        .ok_or_else(|| error!(Unreachable, "this host has no route to {client}; see `ip route`"))?;
    let worker = handshake::assign(&resources, local, source.unwrap_or(local), client)
        .await
        .inspect_err(|error| tell(Refusal::for_lack_of_worker(error)))?;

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

/// Tells a client why an overloaded listener refuses it, if that takes no search for its socket.
fn shed(listening: SocketAddr, request: &Request, refusal: Refusal) {
    if ClientId::decode(request.client_id()).is_some()
        && let Some(socket) = UcxSocket::guess((listening.port(), request.client()))
    {
        refusal.send(&socket);
    }
}
