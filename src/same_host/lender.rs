//! The shared pools, and the ledgers of all the peers that they lend to.

use std::io;
use std::sync::{Arc, OnceLock};

use parking_lot::Mutex;

use super::ledger::Ledger;
use crate::Result;
use crate::memory::{DevicePool, HostPool, PoolOptions, Reclaim};
use crate::process::fork::Origin;

#[derive(Clone)]
pub(crate) struct Lender {
    pool: HostPool,
    device_pool: Arc<OnceLock<DevicePool>>,
    ledgers: Arc<Ledgers>,
}

impl Lender {
    pub(crate) fn new(options: &PoolOptions) -> Result<Self> {
        let ledgers = Arc::new(Ledgers(Mutex::default(), Some(Origin::here())));
        let pool = HostPool::shareable(options, ledgers.clone())?;
        Ok(Self { pool, device_pool: Arc::default(), ledgers })
    }

    pub(crate) fn pool(&self) -> &HostPool {
        &self.pool
    }

    /// The one on a GPU, if it has been opened.
    pub(crate) fn device_pool(&self) -> Option<&DevicePool> {
        self.device_pool.get()
    }

    pub(crate) fn open_device_pool(
        &self,
        gpu: usize,
        options: &PoolOptions,
    ) -> Result<&DevicePool> {
        if let Some(pool) = self.device_pool() {
            return Ok(pool);
        }
        let pool = DevicePool::new(gpu, options.clone())?.shareable(self.ledgers.clone());
        Ok(self.device_pool.get_or_init(|| pool))
    }

    /// Starts a record of what is lent to one peer, which may hold `cap` bytes at a time. One
    /// of wire version 3 also gets a send `buffer` of so many bytes.
    pub(crate) fn open_ledger(&self, cap: usize, buffer: Option<usize>) -> io::Result<Arc<Ledger>> {
        let ledger = Arc::new(Ledger::new(self.pool.arena().clone(), cap, buffer)?);
        ORPHANS.reclaim();
        self.ledgers.reclaim();
        self.ledgers.0.lock().push(ledger.clone());
        Ok(ledger)
    }

    /// Notes that the ledger's connection has gone, and forgets it unless loans are outstanding.
    pub(crate) fn close_ledger(&self, ledger: &Ledger) {
        ledger.end();
        self.ledgers.reclaim();
    }
}

/// A pool's ledgers. They outlive their connections for as long as a peer holds a view.
struct Ledgers(Mutex<Vec<Arc<Ledger>>>, Option<Origin>);

impl Ledgers {
    fn is_inherited(&self) -> bool {
        self.1.is_some_and(Origin::is_inherited)
    }
}

/// The ledgers of pools that have gone. Their loans stay pinned, since whoever shares a lent buffer's
/// owner could otherwise take it back and write to it.
static ORPHANS: Ledgers = Ledgers(Mutex::new(Vec::new()), None);

impl Reclaim for Ledgers {
    fn reclaim(&self) {
        if self.is_inherited() {
            return;
        }
        // Dropped after the lock is released, since they can have any owner.
        let (mut returned, mut released) = (Vec::new(), Vec::new());
        self.0.lock().retain(|ledger| {
            ledger.is_needed(Arc::strong_count(ledger) > 1, &mut returned, &mut released)
        });
    }
}

impl Drop for Ledgers {
    fn drop(&mut self) {
        if !self.is_inherited() && !self.0.get_mut().is_empty() {
            ORPHANS.0.lock().append(self.0.get_mut());
            ORPHANS.reclaim();
        }
    }
}
