//! One side's memory for gets and puts.

use std::slice;

use anyhow::Result;

use crate::cuda::{self, Allocation, Gpu};
use crate::job::{Memory, Pattern, Work};
use crate::payload::{self, BLANK, PERIOD};

/// A member keeps one for all its turns, since a peer's mapping would keep each old one allocated.
pub struct Cache {
    pub address: u64,
    pub len: usize,
    leads: bool,
    owner: Owner,
}

enum Owner {
    Host { _bytes: Vec<u8> },
    Device { gpu: Gpu, _allocation: Allocation },
}

impl Cache {
    /// On the heap, or from `cuMemAlloc` if there is a `gpu`.
    pub fn new(leads: bool, gpu: Option<&Gpu>) -> Result<Self> {
        let Some(gpu) = gpu else {
            let mut bytes = payload::blank(Memory::Host.cache_len());
            let (address, len) = (bytes.as_mut_ptr() as u64, bytes.len());
            return Ok(Self { address, len, leads, owner: Owner::Host { _bytes: bytes } });
        };
        let len = Memory::Device.cache_len();
        let allocation = Allocation::new(gpu, len)?;
        let address = allocation.address();
        let owner = Owner::Device { gpu: gpu.clone(), _allocation: allocation };
        Ok(Self { address, len, leads, owner })
    }

    /// Fills it with the pattern if `work` copies from it, and otherwise blanks it.
    ///
    /// # Safety
    ///
    /// Nothing else is using it, in either process.
    pub unsafe fn prepare(&self, work: &Work) -> Result<()> {
        let Self { address, len, .. } = *self;
        // SAFETY: the memory is alive and this long, and by the caller's promise unused.
        unsafe {
            match (&self.owner, self.is_source(work)) {
                (Owner::Device { gpu, .. }, true) => gpu.fill(address, len)?,
                (Owner::Device { gpu, .. }, false) => gpu.blank(address, len)?,
                (Owner::Host { .. }, true) => {
                    let block = payload::pattern(0, PERIOD * 256);
                    let bytes = slice::from_raw_parts_mut(address as *mut u8, len);
                    for chunk in bytes.chunks_mut(block.len()) {
                        chunk.copy_from_slice(&block[..chunk.len()]);
                    }
                }
                (Owner::Host { .. }, false) => (address as *mut u8).write_bytes(BLANK, len),
            }
        }
        Ok(())
    }

    /// Checks that the pages have arrived, if `work` copies to it.
    ///
    /// # Safety
    ///
    /// Nothing is writing to it, in either process.
    pub unsafe fn check(&self, work: &Work) -> Result<()> {
        if self.is_source(work) {
            return Ok(());
        }
        let pieces = work.pieces();
        match &self.owner {
            Owner::Host { .. } => {
                // SAFETY: the memory is alive and this long, and by the caller's promise at rest.
                let bytes = unsafe { slice::from_raw_parts(self.address as *const u8, self.len) };
                pieces.into_iter().try_for_each(|piece| {
                    payload::check(&bytes[piece.destination], piece.source.start)
                })
            }
            // From the end, which a transfer that stopped short would leave out.
            Owner::Device { gpu, .. } => cuda::sample(pieces.iter().rev()).try_for_each(|piece| {
                let address = self.address + piece.destination.start as u64;
                // SAFETY: every piece lies within the cache.
                unsafe { gpu.check(address, work.size, piece.source.start) }
            }),
        }
    }

    fn is_source(&self, work: &Work) -> bool {
        self.leads == (work.pattern == Pattern::Put)
    }
}
