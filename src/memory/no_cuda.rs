//! Takes the place of `cuda` without that feature. No [`Device`] can be opened, so no event exists.

use std::ffi::c_void;

use super::arena::Slab;
use super::layout::Move;
use super::{Keep, NextPieces, Region, Span};
use crate::protocol::Allocation;
use crate::{Result, error};

fn unsupported<T>() -> Result<T> {
    Err(error!(Unsupported, "device memory needs ucx-comm's `cuda` feature; enable it"))
}

pub(crate) fn bind_thread() {}

pub(crate) fn finish_gpu_work() -> bool {
    true
}

pub(super) fn drop_finished() {}

pub(super) async unsafe fn copy(_: Vec<Move>, _: bool, _: Keep) -> Result<()> {
    unsupported()
}

pub(super) unsafe fn copy_pieces(
    _: Device,
    _: [Span; 2],
    _: NextPieces<'_>,
    _: Keep,
) -> Result<futures::future::BoxFuture<'static, Result<()>>> {
    unsupported()
}

/// A GPU, by its CUDA ordinal.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Device(usize);

impl Device {
    pub(crate) fn ordinal(self) -> usize {
        self.0
    }

    pub(crate) fn open(_: usize) -> Result<Self> {
        unsupported()
    }

    pub(crate) fn check(_: usize) -> Result<()> {
        unsupported()
    }

    pub(crate) fn first() -> Option<Self> {
        None
    }

    pub(crate) fn enter(self) -> Result<()> {
        unsupported()
    }

    pub(super) fn load_kernel(self) -> Result<()> {
        unsupported()
    }

    pub(super) fn total_memory(self) -> Result<usize> {
        unsupported()
    }

    pub(super) fn slab(self, _: usize) -> Result<Slab> {
        unsupported()
    }

    pub(super) fn pinned_slab(self, _: usize) -> Result<Slab> {
        unsupported()
    }

    pub(crate) async fn kernel_loaded(self) -> Result<()> {
        unsupported()
    }

    pub(super) fn export(self, _: usize) -> Option<Allocation> {
        None
    }

    pub(crate) fn map(self, _: &Allocation) -> Result<Region> {
        unsupported()
    }

    pub(crate) fn probe(self) -> Option<Allocation> {
        None
    }

    pub(crate) fn try_mapping(self, _: &Allocation) -> Result<()> {
        unsupported()
    }
}

#[derive(Clone)]
pub(super) struct Event;

impl Event {
    pub(super) unsafe fn mark(_: Device, _: *mut c_void) -> Option<Self> {
        None
    }

    pub(super) unsafe fn borrow(_: Device, _: *mut c_void, _: Keep) -> Self {
        Self
    }

    pub(super) fn has_fired(&self) -> Result<bool> {
        unsupported()
    }

    pub(super) async fn fired(&self) -> Result<()> {
        unsupported()
    }

    pub(super) fn keep_until_fired(self, _: Keep) {}
}
