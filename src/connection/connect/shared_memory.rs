//! Moving a connection between two processes on one host to workers of its own.

use std::sync::Arc;

use futures::future::OptionFuture;

use super::agreement;
use super::stream::Stream;
use crate::connection::host::Whereabouts;
use crate::connection::resources::Resources;
use crate::connection::workers::{Ahead, LocalWorker, LocalWorkers, Slot};
use crate::progress::Endpoint;
use crate::protocol::hello::{self, Hello, Invitation, Properties};
use crate::same_host::{Borrower, Ledger, Remote};
use crate::ucp::queue::{Backing, Queue};
use crate::ucp::settings;
use crate::{Error, Result, error};

/// What two processes on one host have agreed to share. The default is nothing.
#[derive(Default)]
pub(super) struct Shared {
    pub(super) local: Option<(Endpoint, LocalWorker)>,
    pub(super) ledger: Option<Arc<Ledger>>,
    pub(super) borrower: Option<Borrower>,
    /// Set if each can reach the other's memory.
    pub(super) remote: Option<Remote>,
}

/// The move, or why the connection stays where it is. Both sides come to the same one.
type Outcome = Result<Shared, Error>;

/// Starts the worker that a peer on this host is likeliest to need, which takes about as long as the
/// handshake up to the move.
pub(super) fn prepare(resources: &Resources) -> Option<Ahead> {
    let (settings, workers) = (resources.settings(), resources.local_workers()?);
    let shape =
        agreement::queue_shape(&agreement::properties(settings), &Properties::new()).ok()?;
    let backings = settings::backings(settings);
    workers.start_ahead(Queue::Agreed(*backings.first()?, shape), backings.get(1).copied())
}

/// Tries the move, if the peer is on this host and both sides want it.
pub(super) async fn negotiate(
    resources: &Resources,
    stream: &Stream<'_>,
    ours: &Hello,
    peer: &Hello,
    ahead: Option<Ahead>,
) -> Result<Shared> {
    let Some(workers) = resources.local_workers().filter(|_| peer.host != 0) else {
        return Ok(Shared::default());
    };
    let negotiation = Negotiation { resources, workers, stream, peer };
    let outcome = match workers.host().locate(&peer.properties) {
        _ if peer.newest_version < 3 && peer.host == ours.host => {
            negotiation.with_stock_queues().await?
        }
        Whereabouts::Here => negotiation.with_agreed_queues(ours, ahead).await?,
        Whereabouts::Isolated(cause) => Err(error!(Unsupported, "{cause}")),
        Whereabouts::Elsewhere => Ok(Shared::default()),
    };
    Ok(outcome.inspect_err(|cause| workers.warn_of_network(cause)).unwrap_or_default())
}

struct Negotiation<'a> {
    resources: &'a Resources,
    workers: &'a Arc<LocalWorkers>,
    stream: &'a Stream<'a>,
    peer: &'a Hello,
}

impl Negotiation<'_> {
    async fn with_stock_queues(&self) -> Result<Outcome> {
        let ready = async {
            let slot = self.workers.take_slot().await?;
            Ok((self.workers.start(Queue::Stock, None).await?, slot))
        };
        match ready.await {
            Ok((worker, slot)) => self.invite(Ok((worker, &slot))).await,
            Err(cause) => self.invite(Err(cause)).await,
        }
    }

    /// Both sides first say whether they have a slot, so that neither holds one for long in vain.
    async fn with_agreed_queues(&self, ours: &Hello, mut ahead: Option<Ahead>) -> Result<Outcome> {
        let ready = match agreement::queue_shape(&ours.properties, &self.peer.properties) {
            Ok(shape) => self.workers.take_slot().await.map(|slot| (slot, shape)),
            Err(cause) => Err(cause),
        };
        let allowed = settings::backings(self.resources.settings());
        let offer = allowed.iter().filter(|_| ready.is_ok()).map(|&backing| bit(backing)).sum();
        let theirs = self.stream.exchange(&[offer]).await?.first().copied().unwrap_or(0);
        let (slot, shape) = match ready {
            Ok(ready) => ready,
            Err(cause) => return Ok(Err(cause)),
        };

        let mut outcome = Err(match theirs {
            0 => declined(),
            _ => error!(
                Unsupported,
                "one side's UCX_TLS lacks `sysv`, and the other's `posix`; allow `sm`"
            ),
        });
        let common: Vec<_> = allowed.into_iter().filter(|&ours| theirs & bit(ours) != 0).collect();
        for (index, &backing) in common.iter().enumerate() {
            let (queue, fallback) = (Queue::Agreed(backing, shape), common.get(index + 1).copied());
            let worker = match OptionFuture::from(ahead.take().map(|ahead| ahead.take(queue))).await
            {
                Some(Some(worker)) => worker,
                _ => self.workers.start(queue, fallback).await,
            };
            outcome = self.invite(worker.map(|worker| (worker, &slot))).await?;
            if outcome.is_ok() {
                break;
            }
        }
        Ok(outcome)
    }

    /// Exchanges invitations to each side's worker, and then answers to them.
    async fn invite(&self, worker: Result<(LocalWorker, &Slot)>) -> Result<Outcome> {
        let Self { resources, workers, stream, peer } = self;
        let name = stream.peer();
        let ledger = worker.as_ref().ok().and_then(|_| {
            let buffer = (peer.newest_version >= 3).then(|| peer.limits.eager_budget());
            let ledger = resources.lender().open_ledger(resources.config().max_lent, buffer);
            ledger.inspect_err(|cause| tracing::debug!("cannot lend to {name}: {cause}")).ok()
        });
        let invitation = worker.as_ref().map_or(Vec::new(), |(worker, _)| {
            let ledger = ledger.as_ref().map(|ledger| ledger.id());
            Invitation { process: std::process::id(), ledger, worker: worker.address() }.encode()
        });
        let theirs = stream.exchange(&invitation).await?;
        let theirs = (!theirs.is_empty()).then(|| Invitation::decode(&theirs)).transpose()?;
        if let Some((ledger, theirs)) = ledger.as_ref().zip(theirs) {
            ledger.note_borrower(theirs.process);
        }

        let local = worker.and_then(|(worker, slot)| {
            workers.attach(worker, slot, theirs.ok_or_else(declined)?.worker)
        });
        let borrower = theirs
            .filter(|_| local.is_ok())
            .and_then(|theirs| Borrower::open(theirs.process, theirs.ledger?).ok());
        let remote =
            borrower.as_ref().filter(|_| workers.guard_page() != 0 && peer.guard_page != 0);
        let remote = remote.and_then(|borrower| {
            Remote::open(borrower, peer.guard_page as usize)
                .inspect_err(|cause| tracing::debug!("no direct copies with {name}: {cause}"))
                .ok()
        });
        let answer = (u8::from(local.is_ok()) * hello::REACHED_WORKER)
            | (u8::from(borrower.is_some()) * hello::OPENED_LEDGER)
            | (u8::from(remote.is_some()) * hello::REACHED_MEMORY);
        let theirs = stream.exchange(&[answer]).await?.first().copied().unwrap_or(0);

        Ok(local.and_then(|local| {
            if theirs & hello::REACHED_WORKER == 0 {
                return Err(declined());
            }
            let ledger = ledger.filter(|_| theirs & hello::OPENED_LEDGER != 0);
            let remote = remote.filter(|_| ledger.is_some() && theirs & hello::REACHED_MEMORY != 0);
            Ok(Shared { local: Some(local), ledger, borrower, remote })
        }))
    }
}

fn bit(backing: Backing) -> u8 {
    match backing {
        Backing::SysV => hello::OFFERS_SYSV,
        Backing::Posix => hello::OFFERS_POSIX,
    }
}

fn declined() -> Error {
    error!(LimitExceeded, "it has declined, and its log says why")
}
