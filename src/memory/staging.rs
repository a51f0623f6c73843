//! Scratch memory for the chunks that UCX cannot move where they lie.

use std::sync::Arc;

use parking_lot::Mutex;

use super::arena::Arena;
use super::options::Bounds;
use super::{Device, Region, host};
use crate::Result;
use crate::process::fork;

/// A kind of staging memory.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Stage {
    Host,
    /// Host memory that GPUs reach at full speed.
    Pinned(Device),
    Device(Device),
}

/// A pool for each [`Stage`], apart from the user's so that their limits count only their buffers.
#[derive(Default)]
pub(crate) struct Staging(Mutex<Vec<(Stage, Arc<Arena>)>>);

impl Staging {
    pub(crate) fn alloc(&self, stage: Stage, len: usize) -> Result<Region> {
        fork::check()?;
        Ok(self.arena(stage)?.alloc(len)?.into())
    }

    fn arena(&self, stage: Stage) -> Result<Arc<Arena>> {
        let mut arenas = self.0.lock();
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
