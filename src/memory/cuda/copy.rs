//! Copies that involve a GPU, on a stream of our own.

use std::ffi::c_void;
use std::sync::Arc;

use cudarc::driver::{result, sys};

use super::Event;
use super::driver::Doing;
use super::kernel::{Function, Kernel};
use crate::Result;
use crate::memory::arena::Arena;
use crate::memory::layout::Move;
use crate::memory::options::Bounds;
use crate::memory::{Device, Keep, Region};

/// Up to this many moves, the copy engines beat a kernel.
const FEW: usize = 2;
// These two match `copy.cu`.
const THREADS: u32 = 256;
const TILE: usize = 32 << 10;
/// Pieces are split among blocks until there are about this many.
const BLOCKS: usize = 8192;

/// A GPU's stream and kernel.
pub(super) struct Copier {
    pub(super) stream: sys::CUstream,
    pub(super) kernel: Kernel,
    /// Pinned memory for the kernel's tables.
    tables: Arc<Arena>,
}

impl Copier {
    /// The device's context is current.
    pub(super) fn new(device: Device) -> Result<Self> {
        let stream = result::stream::create(result::stream::StreamKind::NonBlocking);
        Ok(Self {
            kernel: Kernel::new(device),
            stream: stream.doing("creating a stream")?,
            tables: Arena::new("table pool", Bounds::NONE, move |len| device.pinned_slab(len))?,
        })
    }

    /// Queues the moves, and returns what the GPU needs besides their memory.
    ///
    /// # Safety
    ///
    /// As for [`copy`], and the context is current.
    unsafe fn queue(&self, moves: &[Move], kernel: Option<Function>) -> Result<Option<Region>> {
        let Some(Function(kernel)) = kernel else {
            for Move { from, to } in moves {
                // SAFETY: the caller vouches for both spans.
                unsafe {
                    sys::cuMemcpyAsync(
                        to.address as u64,
                        from.address as u64,
                        from.len,
                        self.stream,
                    )
                }
                .result()
                .doing("copying a buffer")?;
            }
            return Ok(None);
        };
        let table = Region::from(self.tables.alloc(moves.len() * size_of::<[u64; 3]>())?);
        let rows = table.as_ptr().cast::<[u64; 3]>();
        for (index, Move { from, to }) in moves.iter().enumerate() {
            // SAFETY: the block is aligned, ours alone, and has a row for each move.
            unsafe {
                rows.add(index).write([from.address, to.address, from.len].map(|n| n as u64))
            };
        }
        let tiles = moves.iter().map(|piece| piece.from.len.div_ceil(TILE)).max().unwrap_or(1);
        let grid = (moves.len() as u32, tiles.min(BLOCKS.div_ceil(moves.len())) as u32, 1);
        let mut arguments = [(&raw const rows).cast_mut().cast::<c_void>()];
        // SAFETY: the kernel takes one pointer to such a table, and touches only its spans.
        unsafe {
            result::launch_kernel(kernel, grid, (THREADS, 1, 1), 0, self.stream, &mut arguments)
        }
        .doing("launching the copy kernel")?;
        Ok(Some(table))
    }
}

/// Performs `moves`, each with device memory on at least one side. If `pinned`, kernels can reach
/// all of their host memory.
///
/// # Safety
///
/// `keep` keeps every span alive, and nothing else uses the targets while it does.
pub(in crate::memory) async unsafe fn copy(
    moves: Vec<Move>,
    pinned: bool,
    keep: Keep,
) -> Result<()> {
    let sides = || moves.iter().flat_map(|piece| [piece.from.device, piece.to.device]);
    let Some(device) = sides().flatten().next() else { return Ok(()) };
    let by_kernel =
        moves.len() > FEW && sides().all(|side| side.map_or(pinned, |gpu| gpu == device));
    let gpu = device.gpu()?;
    let kernel = if by_kernel { Some(gpu.copier.kernel.loaded().await?) } else { None };
    let (queued, running) = {
        let copier = &gpu.copier;
        let _context = device.enter()?;
        // SAFETY: the caller's promise, and `Running` holds `keep` until the GPU has finished.
        let queued = unsafe { copier.queue(&moves, kernel) };
        let keep: Keep = Arc::new((keep, queued.as_ref().ok().cloned()));
        // SAFETY: the stream is never destroyed, and the context is current.
        let end =
            unsafe { Event::record(device, copier.stream).or_wait(copier.stream, || keep.clone()) };
        (queued, Running { end, keep })
    };
    running.end.fired().await.and(queued.map(drop))
}

/// Keeps a copy's memory alive even if its future is dropped.
struct Running {
    end: Event,
    keep: Keep,
}

impl Drop for Running {
    fn drop(&mut self) {
        self.end.clone().keep_until_fired(self.keep.clone());
    }
}
