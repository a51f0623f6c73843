//! Accepting connections.

use std::fmt;
use std::net::SocketAddr;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll};

use async_channel::Receiver;
use futures::Stream;
use tokio::task::JoinSet;

use crate::connection::{Connection, Resources, admit, bind};
use crate::process::fork::{self, ProcessBound};
use crate::progress::{self, shutdown};
use crate::{Endpoint, Result};

/// Accepts Rust and Python peers alike. It is also a [`Stream`] of them.
///
/// Handshakes run in the background, side by side, and one that fails is logged and not reported
/// here. Dropping the last clone frees the port, and leaves accepted connections open.
pub struct Listener {
    bound: Arc<Bound>,
    connections: ProcessBound<Pin<Box<Receiver<Connection>>>>,
    /// As a stream, it has told a forked child that it cannot be used.
    refused: bool,
}

struct Bound {
    socket: progress::Listener,
    _task: ProcessBound<JoinSet<()>>,
}

impl Listener {
    pub(crate) async fn bind(resources: &Arc<Resources>, address: SocketAddr) -> Result<Self> {
        let socket = bind(resources, address).await?;
        let (accepted, connections) = async_channel::unbounded();
        let mut task = JoinSet::new();
        task.spawn_on(fork::task(admit(resources.clone(), &socket, accepted)), resources.runtime());
        let bound = Arc::new(Bound { socket, _task: ProcessBound::new(task) });
        Ok(Self { bound, connections: ProcessBound::new(Box::pin(connections)), refused: false })
    }

    /// The address that it is bound to, with the real port.
    pub fn local_addr(&self) -> SocketAddr {
        self.bound.socket.address()
    }

    /// Waits for a peer that has finished its handshake.
    ///
    /// # Errors
    ///
    /// Only [`Shutdown`](crate::ErrorKind::Shutdown), once the context's runtime has gone, or in a
    /// forked child.
    ///
    /// # Cancel safety
    ///
    /// Cancel-safe: no connection is lost.
    pub async fn accept(&self) -> Result<Endpoint> {
        fork::check()?;
        self.connections.recv().await.map(Endpoint::new).map_err(|_| shutdown())
    }
}

/// Ends when the context's runtime has gone.
impl Stream for Listener {
    type Item = Result<Endpoint>;

    fn poll_next(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Option<Self::Item>> {
        if let Err(refusal) = fork::check() {
            return Poll::Ready(
                (!std::mem::replace(&mut self.refused, true)).then_some(Err(refusal)),
            );
        }
        self.connections.as_mut().poll_next(cx).map(|accepted| accepted.map(Endpoint::new).map(Ok))
    }
}

impl Clone for Listener {
    fn clone(&self) -> Self {
        Self {
            bound: self.bound.clone(),
            connections: ProcessBound::new(Box::pin(Receiver::clone(&self.connections))),
            refused: false,
        }
    }
}

impl fmt::Debug for Listener {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Listener").field(&self.local_addr()).finish()
    }
}
