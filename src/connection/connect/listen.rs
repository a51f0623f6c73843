//! From a listener's connection requests to connections.

use std::sync::Arc;

use async_channel::{Receiver, Sender};
use tokio::task::JoinSet;

use super::handshake::establish;
use crate::connection::any::Connection;
use crate::connection::descriptors::{self, Reservation};
use crate::connection::resources::Resources;
use crate::ucp::{ConnectionRequest, Destination};
use crate::{Result, error};

/// Runs the handshakes side by side, until the listener has gone.
pub(crate) async fn admit(
    resources: Arc<Resources>,
    requests: Receiver<ConnectionRequest>,
    accepted: Sender<Connection>,
) {
    let mut handshakes = JoinSet::new();
    loop {
        tokio::select! {
            biased;
            Some(Ok(outcome)) = handshakes.join_next() => match outcome {
                Ok(connection) => drop(accepted.try_send(connection)),
                Err(error) => tracing::warn!("a client was not accepted: {error}"),
            },
            request = requests.recv() => {
                let Ok(request) = request else { return };
                match check_room(&resources, handshakes.len() + accepted.len()) {
                    Ok(reservation) => drop(handshakes.spawn(establish(resources.clone(), Destination::Client(request), reservation))),
                    Err(error) => {
                        tracing::warn!("a client was refused: {error}");
                        let _ = resources.engine().lock().worker().map(|worker| worker.reject(request));
                    }
                }
            }
        }
    }
}

fn check_room(resources: &Resources, pending: usize) -> Result<Reservation> {
    if pending >= resources.config().pending_connections {
        let remedy = "accept sooner, or raise `max_pending_connections`";
        return Err(error!(LimitExceeded, "{pending} are waiting already; {remedy}"));
    }
    descriptors::CONNECTION.try_reserve()
}
