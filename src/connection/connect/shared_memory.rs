//! Moving a connection between two processes on one host to workers of its own.

use std::sync::Arc;

use super::stream::Stream;
use crate::connection::resources::Resources;
use crate::connection::workers::{LocalWorker, LocalWorkers};
use crate::progress::Endpoint;
use crate::protocol::hello::{self, Hello, Invitation};
use crate::same_host::{Borrower, Ledger, Remote};
use crate::{Result, error};

/// What two processes on one host have agreed to share. The default is nothing.
#[derive(Default)]
pub(super) struct Shared {
    pub(super) local: Option<(Endpoint, LocalWorker)>,
    pub(super) ledger: Option<Arc<Ledger>>,
    pub(super) borrower: Option<Borrower>,
    /// Set if each can reach the other's memory.
    pub(super) remote: Option<Remote>,
}

/// Tries the move. Both sides learn whether both could.
pub(super) async fn negotiate(
    resources: &Resources,
    workers: &Arc<LocalWorkers>,
    stream: &Stream<'_>,
    peer: &Hello,
) -> Result<Shared> {
    let (worker, name) = (workers.start().await, stream.name());
    let ledger = worker.as_ref().ok().and_then(|_| {
        let buffer = (peer.newest_version >= 3).then(|| peer.limits.eager_budget());
        let ledger = resources.lender().open_ledger(resources.config().max_lent, buffer);
        ledger.inspect_err(|cause| tracing::debug!("cannot lend to {name}: {cause}")).ok()
    });
    let invitation = worker.as_ref().map_or(Vec::new(), |(_, address)| {
        let ledger = ledger.as_ref().map(|ledger| ledger.id());
        Invitation { process: std::process::id(), ledger, worker: address }.encode()
    });
    let theirs = stream.exchange(&invitation).await?;
    let theirs = (!theirs.is_empty()).then(|| Invitation::decode(&theirs)).transpose()?;

    let local = worker.and_then(|(worker, _)| {
        let theirs =
            theirs.ok_or_else(|| error!(LimitExceeded, "the peer has no worker to spare"))?;
        worker.connect(theirs.worker)
    });
    let borrower = theirs
        .filter(|_| local.is_ok())
        .and_then(|theirs| Borrower::open(theirs.process, theirs.ledger?).ok());
    let remote = borrower.as_ref().filter(|_| workers.guard_page() != 0 && peer.guard_page != 0);
    let remote = remote.and_then(|borrower| {
        Remote::open(borrower, peer.guard_page as usize)
            .inspect_err(|cause| tracing::debug!("no direct copies with {name}: {cause}"))
            .ok()
    });
    let answer = (u8::from(local.is_ok()) * hello::REACHED_WORKER)
        | (u8::from(borrower.is_some()) * hello::OPENED_LEDGER)
        | (u8::from(remote.is_some()) * hello::REACHED_MEMORY);
    let theirs = stream.exchange(&[answer]).await?.first().copied().unwrap_or(0);

    match local {
        Ok(local) if theirs & hello::REACHED_WORKER != 0 => {
            let ledger = ledger.filter(|_| theirs & hello::OPENED_LEDGER != 0);
            let remote = remote.filter(|_| ledger.is_some() && theirs & hello::REACHED_MEMORY != 0);
            return Ok(Shared { local: Some(local), ledger, borrower, remote });
        }
        Ok(_) => workers.warn_of_network("the peer cannot attach"),
        Err(error) => workers.warn_of_network(&error.to_string()),
    }
    Ok(Shared::default())
}
