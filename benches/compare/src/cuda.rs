//! Device memory for the peers, and the payload's pattern on the GPU.

use std::sync::Arc;

use anyhow::Result;
use ucx_comm::cudarc::driver::{CudaContext, CudaSlice, CudaStream, DevicePtr, result};

use crate::payload::{self, BLANK, PERIOD};

/// How much of the pattern crosses the bus, when filling and at each end when checking.
const BLOCK: usize = PERIOD * 1024;

/// The first GPU, current on the thread that opened it.
#[derive(Clone)]
pub struct Gpu {
    pub stream: Arc<CudaStream>,
}

impl Gpu {
    pub fn open() -> Result<Self> {
        Ok(Self { stream: CudaContext::new(0)?.default_stream() })
    }

    /// An allocation as cudarc makes it.
    pub fn slice(&self, len: usize) -> Result<CudaSlice<u8>> {
        Ok(self.stream.alloc_zeros(len)?)
    }

    pub fn address(&self, slice: &CudaSlice<u8>) -> u64 {
        slice.device_ptr(&self.stream).0
    }

    /// Puts the pattern in `source` and blanks `destination`.
    ///
    /// # Safety
    ///
    /// Each must address `len` bytes of device memory that nothing else is using.
    pub unsafe fn prepare(&self, source: u64, destination: u64, len: usize) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe {
            self.blank(destination, len)?;
            self.fill(source, len)
        }
    }

    /// # Safety
    ///
    /// As for [`Self::prepare`].
    pub unsafe fn blank(&self, destination: u64, len: usize) -> Result<()> {
        self.stream.context().synchronize()?;
        // SAFETY: the caller vouches for these bytes.
        unsafe { result::memset_d8_sync(destination, BLANK, len) }?;
        Ok(self.stream.context().synchronize()?)
    }

    /// Puts the pattern in `source`.
    ///
    /// # Safety
    ///
    /// As for [`Self::prepare`].
    pub unsafe fn fill(&self, source: u64, len: usize) -> Result<()> {
        self.stream.context().synchronize()?;
        let mut filled = len.min(BLOCK);
        // SAFETY: every copy stays within the `len` bytes that the caller vouches for.
        unsafe {
            result::memcpy_htod_sync(source, &payload::pattern(0, filled))?;
            while filled < len {
                let more = filled.min(len - filled);
                result::memcpy_dtod_sync(source + filled as u64, source, more)?;
                filled += more;
            }
        }
        Ok(self.stream.context().synchronize()?)
    }

    /// Checks that both ends of a buffer hold the pattern from `offset` on.
    ///
    /// # Safety
    ///
    /// `address` must address `len` bytes of device memory.
    pub unsafe fn check(&self, address: u64, len: usize, offset: usize) -> Result<()> {
        self.stream.context().synchronize()?;
        let mut block = vec![0_u8; len.min(BLOCK)];
        for start in [0, len - block.len()] {
            // SAFETY: the block ends within the `len` bytes that the caller vouches for.
            unsafe { result::memcpy_dtoh_sync(&mut block, address + start as u64) }?;
            payload::check(&block, offset + start)?;
        }
        Ok(())
    }
}

/// Memory from `cuMemAlloc`, which UCX can share through CUDA IPC.
pub struct Allocation(u64);

impl Allocation {
    pub fn new(gpu: &Gpu, len: usize) -> Result<Self> {
        gpu.stream.context().bind_to_thread()?;
        // SAFETY: a context is current, and the memory is written before it is read.
        Ok(Self(unsafe { result::malloc_sync(len) }?))
    }

    pub fn address(&self) -> u64 {
        self.0
    }
}

impl Drop for Allocation {
    fn drop(&mut self) {
        // SAFETY: the address came from `malloc_sync`, and is freed once.
        let _ = unsafe { result::free_sync(self.0) };
    }
}

/// The bytes that no process is using, on the card that is current.
pub fn free_memory() -> Result<f64> {
    Ok(result::mem_get_info()?.0 as f64)
}

/// At most 16 of `items`, evenly spread, since each look at device memory is slow.
pub fn sample<T>(items: impl ExactSizeIterator<Item = T>) -> impl Iterator<Item = T> {
    let step = items.len() / 16 + 1;
    items.step_by(step)
}
