//! The workers for peers on this host.
//!
//! A sender that is killed in mid-write blocks a shared-memory queue for good, so no two peers share
//! a worker.

use std::collections::VecDeque;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Once};
use std::time::Duration;

use parking_lot::Mutex;
use tokio::runtime::Handle;
use tokio::sync::{OwnedSemaphorePermit, Semaphore, watch};
use tokio::task::{JoinHandle, JoinSet};
use tokio::time::timeout;

use super::config::Config;
use super::descriptors;
use super::host::Host;
use crate::process::fork;
use crate::progress::{Endpoint, Engine, Poller, spawn_blocking};
use crate::ucp::queue::{Backing, Queue};
use crate::ucp::settings::{self, Setting};
use crate::ucp::{self, Complaints, Destination, Worker};
use crate::{Error, ErrorKind, Result, error, same_host};

/// How many idle turns take about a microsecond. They only read memory.
const BURST: u32 = 32;
/// How many workers are made at one time. Each takes a thread, and UCX's global locks.
const STARTING: usize = 2;
/// One for the next connection, and one whose worker may still be going down.
const CONTEXTS_KEPT: usize = 2;
/// How long a handshake waits for what other handshakes may give back. They may be waiting for it.
const CONTENTION: Duration = Duration::from_secs(2);

pub(super) struct LocalWorkers {
    settings: Vec<Setting>,
    runtime: Handle,
    poller: Arc<Poller>,
    /// Kept for later workers with the same queue.
    contexts: Mutex<VecDeque<(Queue, Arc<ucp::Context>)>>,
    slots: Arc<Semaphore>,
    /// Has a receiver for each slot whose handshake may yet give it back.
    undecided: watch::Sender<()>,
    starting: Semaphore,
    /// A worker has found its peer since one was last started ahead.
    attached: AtomicBool,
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
            contexts: Mutex::default(),
            slots: Arc::new(Semaphore::new(config.shared_memory_peers.min(Semaphore::MAX_PERMITS))),
            undecided: watch::Sender::default(),
            starting: Semaphore::new(STARTING),
            attached: AtomicBool::new(false),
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

    /// Starts a worker in the background, while the rest of a handshake runs, if the last one that was
    /// started this way, or any since, has found its peer.
    pub(super) fn start_ahead(
        self: &Arc<Self>,
        queue: Queue,
        fallback: Option<Backing>,
    ) -> Option<Ahead> {
        let is_likely_needed =
            self.slots.available_permits() > 0 && self.attached.swap(false, Ordering::Relaxed);
        is_likely_needed.then(|| {
            let (workers, mut task) = (self.clone(), JoinSet::new());
            let start = async move { workers.start(queue, fallback).await };
            task.spawn_on(fork::task(start), &self.runtime);
            Ahead { queue, task }
        })
    }

    /// A running worker for one peer. `fallback` is what would be tried next.
    pub(super) async fn start(
        self: &Arc<Self>,
        queue: Queue,
        fallback: Option<Backing>,
    ) -> Result<LocalWorker> {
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
        let workers = self.clone();
        let starting = spawn_blocking(&self.runtime, move || {
            let _reservation = reservation;
            let mut worker = Worker::new(workers.context(queue)?)?;
            let address = worker.address().map_err(|status| {
                status.explain(ErrorKind::Other, "a worker has no address", "")
            })?;
            let (engine, driver) = Engine::start(worker, &workers.poller, BURST)?;
            // Until it has its endpoint. For a peer's first message UCX would make one itself, and it
            // crashes if that peer's queue can no longer be opened.
            engine.lock().hold(true);
            Ok(LocalWorker { engine, driver, address, slot: None })
        });
        starting.await?
    }

    /// No two workers share a context at one time. UCX puts off the end of an aborted request until
    /// every request of the context has let go of those pages, and then uses the first one's worker,
    /// whether or not that has been destroyed.
    fn context(&self, queue: Queue) -> Result<Arc<ucp::Context>> {
        let is_idle =
            |(kept_for, kept): &&(Queue, _)| *kept_for == queue && Arc::strong_count(kept) == 1;
        if let Some((_, idle)) = self.contexts.lock().iter().find(is_idle) {
            return Ok(idle.clone());
        }
        // It would warn that the user's network devices, which it does not look for, are absent.
        let context = ucp::quietly(|| ucp::Context::new(&queue.options(&self.settings)))?;
        // The newest are kept: their connections are the likeliest to be short ones.
        let _oldest = {
            let mut kept = self.contexts.lock();
            kept.push_back((queue, context.clone()));
            if kept.len() > CONTEXTS_KEPT { kept.pop_front() } else { None }
        };
        Ok(context)
    }

    /// Connects `worker` to its peer's, at `address`.
    pub(super) fn attach(
        &self,
        mut worker: LocalWorker,
        slot: &Slot,
        address: &[u8],
    ) -> Result<(Endpoint, LocalWorker)> {
        let complaints = Complaints::from_now();
        let mut endpoint = Endpoint::open(&worker.engine, Destination::Worker(address), true)
            .map_err(|status| {
                let cause = complaints.on_this_thread().unwrap_or_default();
                status.explain(ErrorKind::Unreachable, "cannot attach to its queue", &cause)
            })?;
        // The peer's first message may still come after a handshake has failed.
        endpoint.leave_to_worker();
        worker.engine.lock().hold(false);
        // UCX attaches the peer's buffers at the first long record, by when either process may have
        // dropped the privileges for that. This one names no connection, so the peer ignores it.
        if let Ok(worker) = worker.engine.lock().worker() {
            worker.send_record(endpoint.id(), &mut vec![0; 1024]);
        }
        worker.slot = Some(slot.permit.clone());
        self.attached.store(true, Ordering::Relaxed);
        Ok((endpoint, worker))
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

/// A worker that is being started before it is known to be needed.
pub(super) struct Ahead {
    queue: Queue,
    task: JoinSet<Result<LocalWorker>>,
}

impl Ahead {
    /// The worker, if it has `queue`.
    pub(super) async fn take(mut self, queue: Queue) -> Option<Result<LocalWorker>> {
        if self.queue != queue {
            return None;
        }
        self.task.join_next().await?.ok()
    }
}

pub(super) struct LocalWorker {
    engine: Arc<Engine>,
    driver: JoinHandle<()>,
    address: Vec<u8>,
    /// Held from when it has a peer.
    slot: Option<Arc<OwnedSemaphorePermit>>,
}

impl LocalWorker {
    pub(super) fn address(&self) -> &[u8] {
        &self.address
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
