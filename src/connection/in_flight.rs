//! Device memory that was in flight when a connection ended.
//!
//! A GPU copy runs on, whatever becomes of the request that queued it, and with CUDA IPC either side
//! may have queued it. So the memory is freed only on proof that no copy can touch it:
//!
//! | Copies | Proof |
//! |---|---|
//! | ours | this process's GPUs have finished all that was queued before the endpoint closed |
//! | the peer's, by RDMA | our endpoint has closed, and the peer has given up |
//! | the peer's, by CUDA IPC | it has sent a [`Notice`], or its process has exited |
//!
//! Memory that a peer can only read is also freed once the peer will deliver nothing that it reads.

use std::mem::ManuallyDrop;

use futures::FutureExt;
use futures::future::Shared;
use tokio::runtime::Handle;
use tokio::time::timeout;

use super::ending::TEARDOWN_STEP;
use crate::memory::{self, Region};
use crate::process::fork;
use crate::progress::{Endpoint, Inert, spawn_blocking};
use crate::protocol::descriptor::bulk_tag;
use crate::same_host::exited_or;
use crate::transfer::{Route, Transport};
use crate::ucp::{Exposed, Request, Worker};
use crate::{Error, ErrorKind};

/// Dropping this withholds the memory for good.
pub(super) struct InFlight {
    memory: ManuallyDrop<Vec<Exposed>>,
    /// The peer has failed its receives, and so will deliver nothing that it reads.
    peer_discards_reads: bool,
}

impl InFlight {
    pub(super) fn new(memory: Vec<Exposed>, peer_discards_reads: bool) -> Self {
        Self { memory: ManuallyDrop::new(memory), peer_discards_reads }
    }

    pub(super) fn is_empty(&self) -> bool {
        self.memory.is_empty()
    }

    /// Waits for our own copies, of which UCX can start no more, and says if they have ended.
    pub(super) async fn our_copies_ended(&self) -> bool {
        self.is_empty()
            || spawn_blocking(&Handle::current(), memory::finish_gpu_work).await.unwrap_or(false)
    }

    /// Frees the memory as soon as the peer cannot touch it. Our own copies have ended, and so have
    /// the peer's if it has `vouched` for that.
    pub(super) fn release(mut self, route: &Route, vouched: bool) {
        if vouched || !uses_ipc(route) {
            return self.free();
        }
        if self.peer_discards_reads {
            self.memory.retain(Exposed::is_writable);
        }
        match route.peer_process {
            _ if self.is_empty() => self.free(),
            Some(process) => {
                drop(tokio::spawn(fork::task(exited_or(process, || false).map(|()| self.free()))))
            }
            None => self.withhold(route),
        }
    }

    pub(super) fn withhold(self, route: &Route) {
        if self.is_empty() {
            return self.free();
        }
        tracing::warn!(
            "the connection to {} ended while device memory was in flight, and nothing shows that the \
             copies have ended, so that memory is never freed; let transfers finish before closing",
            route.peer_addr
        );
    }

    fn free(self) {
        drop(ManuallyDrop::into_inner(self.memory));
    }
}

impl Inert for InFlight {
    fn inert() -> Self {
        Self::new(Vec::new(), false)
    }
}

fn uses_ipc(route: &Route) -> bool {
    route.transports.device() == Some(Transport::CudaIpc)
}

/// An empty message by which each side tells the other that its GPU copies have ended. It goes on the
/// endpoint that made the connection, since the one for data has to be closed first.
pub(super) struct Notice {
    outgoing: u64,
    theirs: Shared<Request>,
}

impl Notice {
    /// Starts to listen for the peer's. `None` unless a connection that ended for this `reason` has them.
    pub(super) fn expect(route: &Route, control: &Endpoint, reason: &Error) -> Option<Self> {
        let has_own_worker = route.transports.host() == Transport::SharedMemory;
        if !(uses_ipc(route) && has_own_worker && route.link.version >= 3) {
            return None;
        }
        // Posted whatever the reason, or one that the peer does send would stay in UCX.
        let (incoming, nothing) = (bulk_tag(route.our_id, u32::MAX), Region::empty().into());
        let theirs = control.post(|worker, id| worker.recv_tag(id, incoming, &nothing)).shared();
        // A close leaves nothing in flight, and a shutdown may have lost track of what is.
        let due = !matches!(reason.kind(), ErrorKind::Closed | ErrorKind::Shutdown);
        due.then_some(Self { outgoing: bulk_tag(route.their_id, u32::MAX), theirs })
    }

    pub(super) async fn send(&self, control: &Endpoint) {
        if control.failure().is_none() {
            control.post(|worker, id| worker.send_tag(id, self.outgoing, &Region::empty().into()));
            let _ = timeout(TEARDOWN_STEP, control.post(Worker::flush)).await;
        }
    }

    /// Waits for the peer's. False if it has hung up without one.
    pub(super) async fn arrives(&self, control: &Endpoint) -> bool {
        tokio::select! {
            biased;
            outcome = self.theirs.clone() => outcome.is_ok(),
            _ = control.failed() => false,
        }
    }
}
