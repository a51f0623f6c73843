//! The owner of an endpoint on an engine's worker.

use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use tokio::sync::SetOnce;

use super::Engine;
use crate::ucp::{Destination, EndpointId, Lane, Request, Status, UcxSocket, Worker};

/// Owns an endpoint, and closes it when dropped.
pub(crate) struct Endpoint {
    engine: Arc<Engine>,
    id: EndpointId,
    failure: Arc<SetOnce<Status>>,
}

impl Endpoint {
    /// Starts to connect. With `detect`, UCX reports the peer's death.
    pub(crate) fn open(
        engine: &Arc<Engine>,
        to: Destination<'_>,
        detect: bool,
    ) -> Result<Self, Status> {
        let failure = Arc::new(SetOnce::new());
        let id = engine.lock().worker()?.open_endpoint(to, detect, failure.clone())?;
        Ok(Self { engine: engine.clone(), id, failure })
    }

    pub(crate) fn engine(&self) -> &Arc<Engine> {
        &self.engine
    }

    pub(crate) fn id(&self) -> EndpointId {
        self.id
    }

    /// Waits until the endpoint has failed, or the peer has closed it.
    pub(crate) async fn failed(&self) -> Status {
        *self.failure.wait().await
    }

    pub(crate) fn failure(&self) -> Option<Status> {
        self.failure.get().copied()
    }

    /// Posts an operation on this endpoint.
    pub(crate) fn post(
        &self,
        operation: impl FnOnce(&mut Worker, EndpointId) -> Request,
    ) -> Request {
        self.engine.post(|worker| operation(worker, self.id))
    }

    /// Closes at once, dropping whatever has not been sent.
    pub(crate) fn close(&self) -> Request {
        self.post(Worker::close_endpoint)
    }

    pub(crate) fn lanes(&self) -> Result<Vec<Lane>, Status> {
        self.engine.lock().worker()?.lanes(self.id)
    }

    /// The local and the remote address of the socket that made the connection.
    pub(crate) fn addresses(&self) -> Result<(SocketAddr, SocketAddr), Status> {
        self.engine.lock().worker()?.addresses(self.id)
    }

    /// Has the peer's endpoint fail as soon as this process dies, and this one within `timeout` of
    /// losing the link to another host. Returns the socket that made the connection.
    pub(crate) fn watch_link(&self, timeout: Duration) -> Option<UcxSocket> {
        let (local, peer) = self.addresses().ok()?;
        let warn = |cause: &std::io::Error| {
            tracing::warn!("a cut link to {peer} may go unnoticed: cannot set keep-alive: {cause}");
        };
        let socket = UcxSocket::at(local, Some(peer)).inspect_err(warn).ok()??;
        socket.keep_from_children();
        if local.ip() != peer.ip()
            && let Err(cause) = socket.keep_alive(timeout)
        {
            warn(&cause);
        }
        Some(socket)
    }
}

impl Drop for Endpoint {
    fn drop(&mut self) {
        if let Ok(worker) = self.engine.lock().worker() {
            // Nobody is left to learn when the peer has stopped copying.
            std::mem::forget(worker.take_exposed(Some(self.id)));
            worker.close_endpoint(self.id);
            worker.abandon(self.id);
        }
    }
}
