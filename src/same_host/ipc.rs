//! A peer's GPU memory: whether CUDA IPC can map it, and the mappings that have been made.
//!
//! UCX offers CUDA IPC to any peer on its host. But where each process is confined to its own GPU, as
//! under Slurm and Kubernetes, mapping fails, and UCX then crawls without saying so. So we try it first.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use parking_lot::Mutex;

use super::borrower::Borrower;
use super::counters::{Counters, Slot};
use crate::memory::{Device, Region};
use crate::protocol::Allocation;

/// A mapping keeps its allocation alive, and the owner does not say when it has freed that.
const MAPPINGS_KEPT: usize = 64;

#[derive(Default)]
pub(crate) struct Ipc {
    has_failed: AtomicBool,
    has_sent_probe: AtomicBool,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    /// The peer's, until it has been tried.
    probe: Option<Allocation>,
    /// The peer's ledger, while the connection lasts. Nothing is mapped without it.
    counters: Option<Arc<Counters>>,
    /// The last to be used comes last.
    mappings: Vec<(Allocation, Region)>,
}

impl Ipc {
    /// Whether either side has found that it cannot map the other's memory.
    #[inline]
    pub(crate) fn has_failed(&self) -> bool {
        self.has_failed.load(Ordering::Relaxed)
    }

    pub(crate) fn note_failure(&self) {
        self.has_failed.store(true, Ordering::Relaxed);
    }

    /// Our probe, the first time that this is called with a GPU open.
    pub(crate) fn probe_to_send(&self) -> Option<Allocation> {
        let device = Device::first()?;
        if self.has_sent_probe.swap(true, Ordering::Relaxed) { None } else { device.probe() }
    }

    pub(crate) fn note_probe(&self, probe: Allocation) {
        self.state.lock().probe = Some(probe);
    }

    /// Tries the peer's probe, if one is waiting and a GPU is open. True if the peer is to be told that
    /// it has failed.
    pub(crate) fn fails_probe(&self) -> bool {
        let Some(device) = Device::first() else { return false };
        let Some(probe) = self.state.lock().probe.take() else { return false };
        let Err(cause) = device.try_mapping(&probe) else { return false };
        tracing::debug!("no CUDA IPC with a peer: {cause}");
        self.note_failure();
        true
    }

    pub(crate) fn start(&self, borrower: &Borrower) {
        self.state.lock().counters = Some(borrower.lender().1);
    }

    /// Lets go of the peer's memory, but for what is still in use.
    pub(crate) fn end(&self) {
        let _state = std::mem::take(&mut *self.state.lock());
    }

    /// All of `allocation`, as memory of `device`. The first call for one takes a third of a millisecond.
    pub(crate) fn map(&self, allocation: &Allocation, device: Device) -> Option<Region> {
        // Dropped after the lock is released, since unmapping can take long.
        let mut unwanted = Vec::new();
        let mut state = self.state.lock();
        state.counters.as_ref().filter(|_| !self.has_failed())?;
        let mappings = &mut state.mappings;
        let is_wanted = |(known, region): &(Allocation, Region)| {
            known == allocation && region.device() == Some(device)
        };
        let region = match mappings.iter().rposition(is_wanted) {
            Some(index) => mappings.remove(index).1,
            None => {
                // A new allocation in the place of an old one shows that the owner has freed that.
                unwanted.extend(mappings.extract_if(.., |(known, _)| {
                    known.id != allocation.id && known.overlaps(allocation)
                }));
                unwanted.extend((mappings.len() >= MAPPINGS_KEPT).then(|| mappings.remove(0)));
                device.map(allocation).inspect_err(|cause| tracing::debug!("{cause}")).ok()?
            }
        };
        mappings.push((*allocation, region.clone()));
        Some(region)
    }

    /// Whether the peer has kept, up to now, the memory that its maps have named.
    pub(crate) fn is_still_kept(&self) -> bool {
        let state = self.state.lock();
        state.counters.as_ref().is_some_and(|counters| counters.gate().read(|| ()).is_some())
    }

    /// Takes on the loan in `slot` of the peer's ledger.
    pub(crate) fn borrow(&self, slot: u32) -> Option<Borrowed> {
        Some(Borrowed { counters: self.state.lock().counters.clone()?, slot: Slot::new(slot)? })
    }
}

/// Dropping it returns a loan of device memory.
pub(crate) struct Borrowed {
    counters: Arc<Counters>,
    slot: Slot,
}

impl Drop for Borrowed {
    fn drop(&mut self) {
        self.counters.return_loan(self.slot);
    }
}
