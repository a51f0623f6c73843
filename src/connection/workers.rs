//! The workers for peers on this host.
//!
//! A sender that is killed in mid-write blocks a shared-memory queue for good, so no two peers share
//! a worker.

use std::sync::{Arc, Once};
use std::time::Duration;

use parking_lot::Mutex;
use tokio::runtime::Handle;
use tokio::sync::{OwnedSemaphorePermit, Semaphore, watch};
use tokio::task::JoinHandle;
use tokio::time::timeout;

use super::config::Config;
use super::descriptors;
use super::host::Host;
use crate::progress::{Endpoint, Engine, Poller, spawn_blocking};
use crate::ucp::queue::{Backing, Queue};
use crate::ucp::settings::{self, Setting};
use crate::ucp::{self, Destination, Worker};
use crate::{Error, ErrorKind, Result, error, same_host};

/// How many idle turns take about a microsecond. They only read memory.
const BURST: u32 = 32;
/// How many workers are made at one time. Each takes a thread, and UCX's global locks.
const STARTING: usize = 2;
/// How long a handshake waits for what other handshakes may give back. They may be waiting for it.
const CONTENTION: Duration = Duration::from_secs(2);

pub(super) struct LocalWorkers {
    settings: Vec<Setting>,
    runtime: Handle,
    poller: Arc<Poller>,
    /// A context that is kept for later workers with the same queue.
    context: Mutex<Option<(Queue, Arc<ucp::Context>)>>,
    slots: Arc<Semaphore>,
    /// Has a receiver for each slot whose handshake may yet give it back.
    undecided: watch::Sender<()>,
    starting: Semaphore,
    host: Host,
    guard_page: u64,
    warned: Once,
}

/// The right to one worker.
pub(super) struct Slot {
    permit: Arc<OwnedSemaphorePermit>,
    _undecided: watch::Receiver<()>,
}

impl LocalWorkers {
    /// Fails if this host cannot be told from others.
    pub(super) fn new(
        config: &Config,
        settings: &[Setting],
        runtime: &Handle,
        poller: &Arc<Poller>,
    ) -> std::io::Result<Arc<Self>> {
        let direct = settings::allows_direct_copies(settings);
        Ok(Arc::new(Self {
            settings: settings.to_vec(),
            runtime: runtime.clone(),
            poller: poller.clone(),
            context: Mutex::default(),
            slots: Arc::new(Semaphore::new(config.shared_memory_peers.min(Semaphore::MAX_PERMITS))),
            undecided: watch::Sender::default(),
            starting: Semaphore::new(STARTING),
            host: Host::current()?,
            guard_page: if direct { same_host::guard_page() as u64 } else { 0 },
            warned: Once::new(),
        }))
    }

    pub(super) fn host(&self) -> &Host {
        &self.host
    }

    /// See [`Hello::guard_page`](crate::protocol::hello::Hello::guard_page).
    pub(super) fn guard_page(&self) -> u64 {
        self.guard_page
    }

    pub(super) async fn take_slot(&self) -> Result<Slot> {
        let permit = tokio::select! {
            biased;
            permit = self.slots.clone().acquire_owned() => permit.ok(),
            _ = timeout(CONTENTION, self.undecided.closed()) => None,
        };
        let permit = permit.ok_or_else(|| {
            error!(
                LimitExceeded,
                "all workers for such peers are in use; raise `max_shared_memory_peers`"
            )
        })?;
        Ok(Slot { permit: Arc::new(permit), _undecided: self.undecided.subscribe() })
    }

    /// A running worker for one peer, and its address. `fallback` is what would be tried next.
    pub(super) async fn start(
        self: &Arc<Self>,
        slot: &Slot,
        queue: Queue,
        fallback: Option<Backing>,
    ) -> Result<(LocalWorker, Vec<u8>)> {
        let _turn = self.starting.acquire().await;
        if let Queue::Agreed(backing, _) = queue
            && !backing.has_room(fallback)
        {
            return Err(error!(
                LimitExceeded,
                "this host is short of System V segments; raise `kernel.shmmni`, or enlarge /dev/shm"
            ));
        }
        let reservation = descriptors::WORKER.reserve(CONTENTION).await?;
        let (workers, slot) = (self.clone(), slot.permit.clone());
        let starting = spawn_blocking(&self.runtime, move || {
            let _reservation = reservation;
            let mut worker = Worker::new(workers.context(queue)?)?;
            let address = worker.address().map_err(|status| {
                status.explain(ErrorKind::Other, "a worker has no address", "")
            })?;
            let (engine, driver) = Engine::start(worker, &workers.poller, BURST)?;
            Ok((LocalWorker { engine, driver, _slot: slot }, address))
        });
        starting.await?
    }

    /// No two workers share a context at one time. UCX puts off the end of an aborted request until
    /// every request of the context has let go of those pages, and then uses the first one's worker,
    /// whether or not that has been destroyed.
    fn context(&self, queue: Queue) -> Result<Arc<ucp::Context>> {
        if let Some((kept_for, kept)) = &*self.context.lock()
            && *kept_for == queue
            && Arc::strong_count(kept) == 1
        {
            return Ok(kept.clone());
        }
        let context = ucp::Context::new(&queue.options(&self.settings))?;
        // The newest is kept: its connection is the likeliest to be a short one.
        let _older = self.context.lock().replace((queue, context.clone()));
        Ok(context)
    }

    pub(super) fn warn_of_network(&self, cause: &Error) {
        self.warned.call_once(|| {
            tracing::warn!(
                "a peer on this host is reached through the network, far slower than by shared \
                 memory: {cause}"
            );
        });
    }
}

pub(super) struct LocalWorker {
    engine: Arc<Engine>,
    driver: JoinHandle<()>,
    _slot: Arc<OwnedSemaphorePermit>,
}

impl LocalWorker {
    pub(super) fn connect(self, address: &[u8]) -> Result<(Endpoint, Self)> {
        let endpoint = Endpoint::open(&self.engine, Destination::Worker(address), true)
            .map_err(|status| status.explain(ErrorKind::Unreachable, "cannot attach", ""))?;
        // UCX attaches the peer's buffers at the first long record, by when either process may have
        // dropped the privileges for that. This one names no connection, so the peer ignores it.
        if let Ok(worker) = self.engine.lock().worker() {
            worker.send_record(endpoint.id(), &mut vec![0; 1024]);
        }
        Ok((endpoint, self))
    }

    pub(super) async fn destroy(mut self) {
        self.engine.stop();
        let _ = (&mut self.driver).await;
    }
}

impl Drop for LocalWorker {
    fn drop(&mut self) {
        self.engine.stop();
    }
}
