//! Receiving from any rank, and knowing when to stop waiting.

use std::future::pending;
use std::sync::Arc;

use futures::future::join_all;
use tokio::sync::Mutex;

use super::connect;
use super::mesh::{self, Mesh};
use super::set::is_final;
use super::wire::Cause;
use crate::process::fork;
use crate::{Error, ErrorKind, Result};

const FIRST_DIALS: usize = 4;

/// For one kind of receive, which endings the application has been told of.
#[derive(Default)]
pub(super) struct Arrivals(Mutex<Told>);

#[derive(Default)]
struct Told {
    /// How many links have given all that they had.
    drained: usize,
    of_failure: bool,
}

impl Arrivals {
    /// `receive` is that of the mesh's endpoints. This draws on the task's budget with tokio.
    pub(super) async fn next<T, F: Future<Output = (usize, Result<T>)>>(
        &self,
        mesh: &Arc<Mesh>,
        receive: impl Fn() -> F,
    ) -> Result<(usize, T)> {
        fork::check()?;
        let mut told = self.0.lock().await;
        loop {
            let (rank, received) = tokio::select! {
                biased;
                received = receive() => received,
                error = unlinked_loss(mesh), if !told.of_failure => {
                    told.of_failure = error.kind() != ErrorKind::Shutdown;
                    return Err(error);
                }
                error = nobody_is_left(mesh, told.drained) => return Err(error),
            };
            let error = match received {
                Ok(value) => return Ok((rank, value)),
                Err(error) => error,
            };
            told.drained += usize::from(is_final(&error));
            if error.kind() != ErrorKind::Closed || !mesh.is_closing() {
                return Err(error);
            }
        }
    }
}

/// The loss of a rank that has a link is reported by that, after its last message.
async fn unlinked_loss(mesh: &Mesh) -> Error {
    let error = mesh.failed().await;
    match mesh.failure() {
        Some(failure) if failure.cause != Cause::Lost => pending().await,
        Some(failure) if failure.rank == mesh.roster().rank() => pending().await,
        Some(failure) if mesh.link(failure.rank).is_some() => pending().await,
        _ => error,
    }
}

async fn nobody_is_left(mesh: &Arc<Mesh>, drained: usize) -> Error {
    tokio::select! {
        biased;
        error = mesh.failed() => match Box::pin(has_survivor(mesh, drained)).await {
            true => pending().await,
            false => error,
        },
        _ = mesh.closed().wait() => match drained < mesh.links().len() {
            true => pending().await,
            false => mesh.error().unwrap_or_else(mesh::closed),
        },
    }
}

/// Only links bring news, so once all have ended, the other ranks must be dialled. Each round dials
/// twice as many, to be quick if all are dead and to make few links if not.
async fn has_survivor(mesh: &Arc<Mesh>, drained: usize) -> bool {
    let mut unknown = mesh.roster().others().filter(|&rank| !mesh.is_decided(rank));
    let mut count = FIRST_DIALS;
    while drained >= mesh.links().len() {
        let ranks = Vec::from_iter(unknown.by_ref().take(count));
        if ranks.is_empty() {
            // A rank may have dialled this one meanwhile.
            return drained < mesh.links().len();
        }
        join_all(Vec::from_iter(ranks.into_iter().map(|rank| connect::link(mesh, rank)))).await;
        count *= 2;
    }
    true
}
