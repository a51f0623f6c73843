//! The owner of a listener on an engine's worker.

use std::net::SocketAddr;
use std::sync::Arc;

use super::Engine;
use crate::ucp::{ConnectionRequest, Status, UcxSocket};

/// Owns a listener, and frees its port when dropped.
pub(crate) struct Listener {
    engine: Arc<Engine>,
    key: usize,
    address: SocketAddr,
    requests: async_channel::Receiver<ConnectionRequest>,
}

impl Listener {
    pub(crate) fn bind(engine: &Arc<Engine>, address: SocketAddr) -> Result<Self, Status> {
        let (sender, requests) = async_channel::unbounded();
        let (key, address) = engine.lock().worker()?.listen(address, sender)?;
        if let Ok(Some(socket)) = UcxSocket::listening_at(address) {
            socket.keep_from_children();
        }
        Ok(Self { engine: engine.clone(), key, address, requests })
    }

    pub(crate) fn address(&self) -> SocketAddr {
        self.address
    }

    pub(crate) fn requests(&self) -> async_channel::Receiver<ConnectionRequest> {
        self.requests.clone()
    }
}

impl Drop for Listener {
    fn drop(&mut self) {
        if let Ok(worker) = self.engine.lock().worker() {
            worker.close_listener(self.key);
        }
    }
}
