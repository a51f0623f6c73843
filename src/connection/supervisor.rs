//! The task that owns a connection's UCX endpoints: it watches for their failure, declines what
//! nobody wants, times the close, and tears down.

use std::mem::ManuallyDrop;
use std::sync::Arc;
use std::time::Duration;

use tokio::sync::OwnedSemaphorePermit;
use tokio::task::JoinHandle;
use tokio::time::{sleep, timeout};

use super::wait::WaitFor;
use super::{Connection, Engine, Sessions};
use crate::memory::Ledger;
use crate::protocol::descriptor::bulk_tag;
use crate::protocol::record::Record;
use crate::ucp::{self, Destination, HeldHangUp, Status, Worker};
use crate::{HostPool, error};

/// How long UCX gets to close an endpoint, or a peer to acknowledge our last record.
const TEARDOWN_STEP: Duration = Duration::from_secs(1);
/// How long a GPU copy that a peer has already queued may take.
const COPY_GRACE: Duration = Duration::from_secs(1);

pub(super) type Link = ucp::Endpoint<Sessions>;

pub(super) struct Links {
    /// Carries the data, if the peer is on this host.
    pub(super) local: Option<Local>,
    /// The endpoint that made the connection. Its socket reports a killed peer at once.
    pub(super) control: Link,
}

pub(super) struct Local {
    pub(super) link: Link,
    worker: LocalWorker,
}

/// A worker for one peer. A sender that is killed mid-write blocks a shared-memory queue for good, so
/// no two peers share one.
pub(super) struct LocalWorker {
    pub(super) engine: Arc<Engine>,
    pub(super) driver: JoinHandle<()>,
    pub(super) _slot: OwnedSemaphorePermit,
}

impl LocalWorker {
    pub(super) fn connect(self, address: &[u8]) -> Result<Local, Status> {
        Ok(Local {
            link: Link::open(&self.engine, Destination::Worker(address), true)?,
            worker: self,
        })
    }
}

impl Drop for LocalWorker {
    fn drop(&mut self) {
        self.engine.stop();
    }
}

pub(super) async fn supervise(
    connection: Arc<Connection>,
    links: Links,
    muted: Option<HeldHangUp<Sessions>>,
) {
    let data = links.local.as_ref().map_or(&links.control, |local| &local.link);
    tokio::select! {
        () = connection.serve(data) => {}
        status = links.control.failed() => drop(connection.lose(status)),
        status = data.failed() => drop(connection.lose(status)),
        () = connection.time_the_close() => {}
        never = HeldHangUp::expire(muted) => match never {},
    }
    connection.tear_down(links).await;
}

/// Frees the buffers that a peer was writing to when the connection failed, once it no longer is.
async fn release_when_quiet(ledger: Arc<Ledger>, pool: HostPool) {
    let mut pause = Duration::from_millis(1);
    while ledger.is_being_written() {
        sleep(pause).await;
        pause = TEARDOWN_STEP.min(pause * 2);
    }
    pool.close_ledger(&ledger);
}

impl Connection {
    /// Runs until the connection has ended, in whatever way.
    async fn serve(self: &Arc<Self>, data: &Link) {
        loop {
            let unwanted = self.wait(WaitFor::State, |session, _, _| {
                let closed = match &session.python {
                    Some(_) => session.sent_goodbye && session.sending + session.receiving == 0,
                    None => {
                        session.is_settled() && (session.sending == 0 || !session.all_arrived())
                    }
                };
                match session.unwanted.pop() {
                    None if session.failure.is_none() && !closed => None,
                    unwanted => Some(unwanted),
                }
            });
            match unwanted.await {
                Some(offer) => self.receive_nothing(offer),
                None => break,
            }
        }
        let (failed, owes_dask) = self.with(|session, _| {
            let spoke_dask = session.python.as_ref().is_some_and(|turns| turns.spoke_dask);
            (session.failure.is_some(), spoke_dask && !session.got_goodbye)
        });
        if failed {
            return;
        }
        if owes_dask {
            self.send_dask_goodbye().await;
        }
        // A Rust peer has vouched for all but our last record. For a Python one this is the proof.
        let flush = data.post(Worker::flush);
        if !self.is_python() {
            let _ = timeout(TEARDOWN_STEP, flush).await;
        } else if let Err(status) = flush.await {
            self.lose(data.failure().unwrap_or(status));
        }
        self.with(|session, io| session.finish(io.later));
    }

    async fn time_the_close(&self) {
        self.wait(WaitFor::State, |session, _, _| session.closing.then_some(())).await;
        let limit = self.resources.config.close_timeout;
        sleep(limit).await;
        self.fail(error!(
            TimedOut,
            "{} did not take all that was sent within {limit:?} of the close, so the connection was \
             aborted; check that it is running and receiving, or raise `close_timeout`",
            self.peer_addr
        ));
    }

    async fn tear_down(&self, Links { local, control }: Links) {
        let data = local.as_ref().map_or(&control, |local| &local.link);
        let failure = self.closed().await;
        tracing::debug!(peer = %self.peer_addr, "{failure}");

        // With CUDA IPC the peer copies by itself, whatever becomes of our requests. So their memory
        // is held until it has closed its end, and is leaked if this task does not get that far.
        let peer_is_there = control.failure().is_none();
        let (exposed, warned) = self.with(|session, io| {
            let Some(worker) = &mut io.worker else { return Default::default() };
            let mut exposed = worker.take_exposed(Some(self.endpoint));
            if self.is_python() && peer_is_there && !self.route.stages_device {
                // It cannot be asked to stop, and may write whenever it next runs.
                exposed.extract_if(.., |memory| memory.writable).for_each(std::mem::forget);
            }
            let warned =
                !exposed.is_empty() && !self.is_python() && peer_is_there && !session.got_abort;
            if warned {
                worker.abandon(self.endpoint);
                session.outbox.queue(Record::Abort);
            }
            (ManuallyDrop::new(exposed), warned)
        });
        if warned {
            tokio::select! {
                _ = control.failed() => {}
                () = self.wait(WaitFor::State, |session, _, _| session.got_abort.then_some(())) => {}
            }
        }

        let closed = data.close();
        if let Some(Local { link, mut worker }) = local {
            drop((link, control));
            // Destroying the worker frees even the requests that UCX would never end.
            worker.engine.stop();
            let _ = (&mut worker.driver).await;
        } else {
            let _ = timeout(TEARDOWN_STEP, closed).await;
            drop(control);
        }
        if let Some(ledger) = &self.ledger {
            self.resources.shared_pool.close_ledger(ledger);
            if ledger.is_being_written() {
                tokio::spawn(release_when_quiet(
                    ledger.clone(),
                    self.resources.shared_pool.clone(),
                ));
            }
        }
        self.with(|session, io| {
            if let Some(worker) = &mut io.worker {
                worker.discard_unexpected(bulk_tag(self.id, 0), bulk_tag(u32::MAX, 0));
            }
            session.torn_down = true;
            session.watchers.wake_all(io.later);
        });
        if !exposed.is_empty() {
            sleep(COPY_GRACE).await;
        }
        drop(ManuallyDrop::into_inner(exposed));
    }
}
