//! The owner of an endpoint on an engine's worker.

use std::net::SocketAddr;
use std::sync::Arc;

use tokio::sync::SetOnce;

use super::Engine;
use crate::ucp::{Destination, EndpointId, Lane, Request, Status, Worker};

/// Owns an endpoint, and closes it when dropped.
pub(crate) struct Endpoint {
    engine: Arc<Engine>,
    id: EndpointId,
    failure: Arc<SetOnce<Status>>,
    closes_on_drop: bool,
}

impl Endpoint {
    /// Starts to connect. With `detect`, UCX reports the peer's death.
    pub(crate) fn open(
        engine: &Arc<Engine>,
        to: Destination<'_>,
        detect: bool,
    ) -> Result<Self, Status> {
        Self::open_with(engine, |failure| {
            engine.lock().worker()?.open_endpoint(to, detect, failure)
        })
    }

    /// `open` makes an endpoint on `engine`'s worker.
    pub(super) fn open_with(
        engine: &Arc<Engine>,
        open: impl FnOnce(Arc<SetOnce<Status>>) -> Result<EndpointId, Status>,
    ) -> Result<Self, Status> {
        let failure = Arc::new(SetOnce::new());
        let id = open(failure.clone())?;
        Ok(Self { engine: engine.clone(), id, failure, closes_on_drop: true })
    }

    /// If it is dropped without a [`close`](Self::close), it stays open until its worker is destroyed.
    pub(crate) fn leave_to_worker(&mut self) {
        self.closes_on_drop = false;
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
}

impl Drop for Endpoint {
    fn drop(&mut self) {
        if let Ok(worker) = self.engine.lock().worker() {
            // Nobody is left to learn when the peer has stopped copying.
            std::mem::forget(worker.take_exposed(Some(self.id)));
            if self.closes_on_drop {
                worker.close_endpoint(self.id);
            }
            worker.abandon(self.id);
        }
    }
}
