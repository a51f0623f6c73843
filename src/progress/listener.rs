//! The owner of a listener on an engine's worker, and of each of its connection requests.

use std::net::SocketAddr;
use std::sync::Arc;

use super::{Endpoint, Engine};
use crate::ucp::{ConnectionRequest, Status, UcxSocket};

/// Owns a listener, and frees its port when dropped.
pub(crate) struct Listener {
    key: usize,
    address: SocketAddr,
    requests: Requests,
}

impl Listener {
    pub(crate) fn bind(engine: &Arc<Engine>, address: SocketAddr) -> Result<Self, Status> {
        let (sender, queue) = async_channel::unbounded();
        let (key, address) = engine.lock().worker()?.listen(address, sender)?;
        if let Ok(Some(socket)) = UcxSocket::listening_at(address) {
            socket.keep_from_children();
        }
        Ok(Self { key, address, requests: Requests { engine: engine.clone(), queue } })
    }

    pub(crate) fn address(&self) -> SocketAddr {
        self.address
    }

    pub(crate) fn requests(&self) -> Requests {
        self.requests.clone()
    }
}

impl Drop for Listener {
    fn drop(&mut self) {
        if let Ok(worker) = self.requests.engine.lock().worker() {
            worker.close_listener(self.key);
        }
    }
}

/// A listener's connection requests. This does not keep it open.
#[derive(Clone)]
pub(crate) struct Requests {
    engine: Arc<Engine>,
    queue: async_channel::Receiver<ConnectionRequest>,
}

impl Requests {
    /// `None` once the listener has gone. This is cancel-safe.
    pub(crate) async fn next(&self) -> Option<Request> {
        Some(Request { request: self.queue.recv().await.ok()?, engine: self.engine.clone() })
    }
}

/// Owns a connection request, and rejects it when dropped.
pub(crate) struct Request {
    engine: Arc<Engine>,
    request: ConnectionRequest,
}

impl Request {
    pub(crate) fn client(&self) -> SocketAddr {
        self.request.client()
    }

    pub(crate) fn client_id(&self) -> u64 {
        self.request.client_id()
    }

    /// Makes the endpoint on `engine`, which need not be the listener's.
    pub(crate) fn accept(self, engine: &Arc<Engine>, detect: bool) -> Result<Endpoint, Status> {
        let (listeners, request) = (&self.engine, &self.request);
        Endpoint::open_with(engine, |failure| {
            if Arc::ptr_eq(engine, listeners) {
                return engine.lock().worker()?.accept(request, None, detect, failure);
            }
            // Only here are two engines locked at once, and always in the order of their addresses.
            let (mut ours, mut theirs);
            if Arc::as_ptr(engine) < Arc::as_ptr(listeners) {
                (ours, theirs) = (engine.lock(), listeners.lock());
            } else {
                (theirs, ours) = (listeners.lock(), engine.lock());
            }
            ours.worker()?.accept(request, Some(theirs.worker()?), detect, failure)
        })
    }
}

impl Drop for Request {
    fn drop(&mut self) {
        if let Ok(worker) = self.engine.lock().worker() {
            worker.reject(&self.request);
        }
    }
}
