//! Scratch memory for the chunks that UCX cannot move where they lie.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use parking_lot::Mutex;

use super::arena::Arena;
use super::options::Bounds;
use super::{Device, PoolStats, Region, host};
use crate::Result;
use crate::process::fork;

/// A context's staging memory, through which it copies what UCX cannot move where it lies.
///
/// Each GPU has pools of its own, whose figures are added up here, their peaks too.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct StagingStats {
    /// On the host, pinned or not.
    pub host: PoolStats,
    /// On GPUs.
    pub device: PoolStats,
    /// Sends that took a slower path, because of [`max_staging`](crate::ContextBuilder::max_staging)
    /// or a full GPU.
    pub slowed_sends: u64,
}

/// A kind of staging memory.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Stage {
    Host,
    /// Host memory that GPUs reach at full speed.
    Pinned(Device),
    Device(Device),
}

/// A pool for each [`Stage`], apart from the user's so that their limits count only their buffers.
pub(crate) struct Staging {
    arenas: Mutex<Vec<(Stage, Arc<Arena>)>>,
    /// For each pool.
    cap: usize,
    slowed_sends: AtomicU64,
}

impl Staging {
    pub(crate) fn new(cap: usize) -> Self {
        Self { arenas: Mutex::default(), cap, slowed_sends: AtomicU64::new(0) }
    }

    /// For what has no other way. It counts towards the cap, and may pass it.
    pub(crate) fn alloc(&self, stage: Stage, len: usize) -> Result<Region> {
        Ok(self.arena(stage)?.alloc(len)?.into())
    }

    /// Fails at once if the cap leaves no room. To wait could be to deadlock: the sends that hold
    /// the memory may be those that their receiver wants last.
    pub(crate) fn alloc_within_cap(&self, stage: Stage, len: usize) -> Result<Region> {
        Ok(self.arena(stage)?.alloc_within(len, self.cap)?.into())
    }

    pub(crate) fn note_slowed_send(&self) {
        if self.slowed_sends.fetch_add(1, Ordering::Relaxed) == 0 {
            tracing::warn!(
                "a send found no room for its staging, within a `max_staging` of {} bytes, and takes \
                 a slower path; send from pool buffers, send less at a time, or raise `max_staging`",
                self.cap
            );
        }
    }

    pub(crate) fn stats(&self) -> StagingStats {
        if fork::has_inherited_ucx() {
            return StagingStats::default();
        }
        let slowed_sends = self.slowed_sends.load(Ordering::Relaxed);
        let mut stats = StagingStats { slowed_sends, ..StagingStats::default() };
        let arenas = self.arenas.lock().clone();
        for (stage, arena) in arenas {
            let sum =
                if let Stage::Device(_) = stage { &mut stats.device } else { &mut stats.host };
            let PoolStats { used, peak_used, reserved, allocations } = arena.stats();
            sum.used += used;
            sum.peak_used += peak_used;
            sum.reserved += reserved;
            sum.allocations += allocations;
        }
        stats
    }

    fn arena(&self, stage: Stage) -> Result<Arc<Arena>> {
        fork::check()?;
        let mut arenas = self.arenas.lock();
        if let Some((_, arena)) = arenas.iter().find(|(known, _)| *known == stage) {
            return Ok(arena.clone());
        }
        let arena = Arena::new("staging pool", Bounds::NONE, move |len| match stage {
            Stage::Host => host::private_slab(len),
            Stage::Pinned(device) => device.pinned_slab(len),
            Stage::Device(device) => device.slab(len),
        })?;
        arenas.push((stage, arena.clone()));
        Ok(arena)
    }
}
