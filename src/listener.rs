//! Accepting connections.

use std::fmt;
use std::net::SocketAddr;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll};

use async_channel::{Receiver, Sender};
use futures::Stream;
use tokio::task::JoinSet;

use crate::connection::{Resources, Sessions, check_descriptors, establish, shutdown};
use crate::ucp::{self, ConnectionRequest, Destination, Status};
use crate::{Endpoint, ErrorKind, Result, error};

/// Accepts Rust and Python peers alike. It is also a [`Stream`] of them.
///
/// Handshakes run in the background, side by side, and one that fails is logged and not reported
/// here. Dropping the last clone frees the port, and leaves accepted connections open.
pub struct Listener {
    bound: Arc<Bound>,
    endpoints: Pin<Box<Receiver<Endpoint>>>,
}

struct Bound {
    address: SocketAddr,
    _socket: ucp::Listener<Sessions>,
    _task: JoinSet<()>,
}

impl Listener {
    pub(crate) fn bind(resources: &Arc<Resources>, address: SocketAddr) -> Result<Self> {
        let socket = ucp::Listener::bind(&resources.engine, address).map_err(|status| {
            let (kind, remedy) = match status {
                Status::CANCELED => return shutdown(),
                Status::BUSY => {
                    (ErrorKind::AddressInUse, "it is in use, so pick another port, or 0 for any")
                }
                _ => (
                    ErrorKind::InvalidAddress,
                    "check that the address is this host's, and the limit on open files",
                ),
            };
            status.explain(kind, format_args!("cannot listen on {address}"), remedy)
        })?;
        let (address, requests) = (socket.address, socket.requests.clone());
        let (accepted, endpoints) = async_channel::unbounded();
        let mut task = JoinSet::new();
        task.spawn_on(admit(resources.clone(), requests, accepted), &resources.runtime);
        let bound = Arc::new(Bound { address, _socket: socket, _task: task });
        Ok(Self { bound, endpoints: Box::pin(endpoints) })
    }

    /// The address that it is bound to, with the real port.
    pub fn local_addr(&self) -> SocketAddr {
        self.bound.address
    }

    /// Waits for a peer that has finished its handshake.
    ///
    /// # Errors
    ///
    /// Only [`Shutdown`](ErrorKind::Shutdown), once the context's runtime has gone.
    ///
    /// # Cancel safety
    ///
    /// Cancel-safe: no connection is lost.
    pub async fn accept(&self) -> Result<Endpoint> {
        self.endpoints.recv().await.map_err(|_| shutdown())
    }
}

/// Ends when the context's runtime has gone.
impl Stream for Listener {
    type Item = Result<Endpoint>;

    fn poll_next(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Option<Self::Item>> {
        self.endpoints.as_mut().poll_next(cx).map(|endpoint| endpoint.map(Ok))
    }
}

impl Clone for Listener {
    fn clone(&self) -> Self {
        Self { bound: self.bound.clone(), endpoints: Box::pin(Receiver::clone(&self.endpoints)) }
    }
}

impl fmt::Debug for Listener {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Listener").field(&self.local_addr()).finish()
    }
}

async fn admit(
    resources: Arc<Resources>,
    requests: Receiver<ConnectionRequest>,
    accepted: Sender<Endpoint>,
) {
    let mut handshakes = JoinSet::new();
    loop {
        tokio::select! {
            biased;
            Some(Ok(outcome)) = handshakes.join_next() => match outcome {
                Ok(handle) => drop(accepted.try_send(Endpoint::new(handle))),
                Err(error) => tracing::warn!("a client was not accepted: {error}"),
            },
            pending = requests.recv() => {
                let Ok(pending) = pending else { return };
                match check_room(&resources, handshakes.len() + accepted.len()) {
                    Ok(()) => drop(handshakes.spawn(establish(resources.clone(), Destination::ConnectionRequest(pending)))),
                    Err(error) => {
                        tracing::warn!("a client was refused: {error}");
                        let _ = resources.engine.lock().worker().map(|worker| worker.reject(pending));
                    }
                }
            }
        }
    }
}

fn check_room(resources: &Resources, pending: usize) -> Result<()> {
    if pending >= resources.config.pending_connections {
        let remedy = "accept sooner, or raise `max_pending_connections`";
        return Err(error!(LimitExceeded, "{pending} are waiting already; {remedy}"));
    }
    check_descriptors()
}
