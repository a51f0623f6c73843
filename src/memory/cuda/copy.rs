//! Copies that involve a GPU, on a stream of our own.

use std::ffi::c_void;
use std::mem::ManuallyDrop;
use std::ops::RangeInclusive;
use std::sync::Arc;

use cudarc::driver::{result, sys};
use futures::future::BoxFuture;

use super::Event;
use super::driver::Doing;
use super::kernel::{Function, Kernel};
use crate::Result;
use crate::memory::arena::Arena;
use crate::memory::layout::Move;
use crate::memory::options::Bounds;
use crate::memory::{Device, Keep, NextPieces, Piece, Region};

/// Up to this many moves, the copy engines beat a kernel.
const FEW: usize = 2;
// These two match `copy.cu`.
const THREADS: u32 = 256;
const TILE: usize = 32 << 10;
/// Pieces are split among blocks until there are about this many.
const BLOCKS: usize = 8192;
/// The fewest and the most pieces in a full launch. The GPU copies those of one while the table of the
/// next is written, so the first is short.
const LAUNCH: RangeInclusive<usize> = 1024..=16384;
/// So many rows of a table are written at a time, and stay in the cache meanwhile.
const ROWS: usize = 256;

const _: () = assert!(size_of::<Piece>() == 24);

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

    /// Queues the copies, between addresses, and adds what the GPU needs for that to `tables`.
    ///
    /// # Safety
    ///
    /// As for [`start`], and the context is current.
    unsafe fn queue(
        &self,
        pieces: NextPieces<'_>,
        kernel: Option<Function>,
        tables: &mut Vec<Region>,
    ) -> Result<()> {
        let Some(Function(kernel)) = kernel else {
            let mut some = [Piece::default(); FEW + 1];
            loop {
                let count = pieces(&mut some);
                for &Piece { from, to, len } in &some[..count] {
                    // SAFETY: the caller vouches for both ranges.
                    unsafe { sys::cuMemcpyAsync(to as u64, from as u64, len, self.stream) }
                        .result()
                        .doing("copying a buffer")?;
                }
                if count < some.len() {
                    return Ok(());
                }
            }
        };
        let mut room = *LAUNCH.start();
        loop {
            let table = Region::from(self.tables.alloc(room * size_of::<Piece>())?);
            let (start, mut count, mut longest) = (table.as_ptr().cast::<Piece>(), 0, 1);
            // SAFETY: the block is aligned, initialized, ours alone, and has that many rows.
            for rows in unsafe { std::slice::from_raw_parts_mut(start, room) }.chunks_mut(ROWS) {
                let written = pieces(rows);
                longest = rows[..written].iter().fold(longest, |most, row| row.len.max(most));
                count += written;
                if written < ROWS {
                    break;
                }
            }
            if count > 0 {
                let grid =
                    (count as u32, longest.div_ceil(TILE).min(BLOCKS.div_ceil(count)) as u32, 1);
                let mut arguments = [(&raw const start).cast_mut().cast::<c_void>()];
                tables.push(table);
                // SAFETY: the kernel takes one pointer to such a table, and touches only its ranges.
                unsafe {
                    result::launch_kernel(
                        kernel,
                        grid,
                        (THREADS, 1, 1),
                        0,
                        self.stream,
                        &mut arguments,
                    )
                }
                .doing("launching the copy kernel")?;
            }
            if count < room {
                return Ok(());
            }
            room = (room * 4).min(*LAUNCH.end());
        }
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
    let kernel = if by_kernel { Some(device.gpu()?.copier.kernel.loaded().await?) } else { None };
    let finishing = {
        let mut rest = moves.iter();
        let pieces = &mut |rows: &mut [Piece]| {
            let write = |(row, Move { from, to }): (&mut Piece, &Move)| {
                *row = Piece { from: from.address, to: to.address, len: from.len }
            };
            let count = rows.len().min(rest.len());
            rows.iter_mut().zip(&mut rest).for_each(write);
            count
        };
        // SAFETY: the caller's promise, and a kernel is given only what it can reach.
        unsafe { start(device, pieces, kernel, keep) }?
    };
    finishing.await
}

/// Starts to copy `pieces`, between addresses. It blocks unless the kernel has been loaded.
///
/// # Safety
///
/// As for [`start`], with a kernel.
pub(in crate::memory) unsafe fn copy_pieces(
    device: Device,
    pieces: NextPieces<'_>,
    keep: Keep,
) -> Result<Finishing> {
    let mut first = [Piece::default(); FEW + 1];
    let count = pieces(&mut first);
    let (mut first, has_more) = (&first[..count], count > FEW);
    let kernel = has_more.then(|| device.gpu()?.copier.kernel.load()).transpose()?;
    let all = &mut |rows: &mut [Piece]| {
        let (head, rest) = rows.split_at_mut(first.len());
        head.copy_from_slice(std::mem::take(&mut first));
        head.len() + if has_more { pieces(rest) } else { 0 }
    };
    // SAFETY: the caller's promise.
    unsafe { start(device, all, kernel, keep) }
}

/// Queues the copies, and returns a future that observes them.
///
/// # Safety
///
/// `keep` keeps the memory of every piece alive, and no reference to a target is used while it does.
/// With a `kernel`, all of it is pinned or on `device`.
unsafe fn start(
    device: Device,
    pieces: NextPieces<'_>,
    kernel: Option<Function>,
    keep: Keep,
) -> Result<Finishing> {
    let (copier, _context, mut tables) = (&device.gpu()?.copier, device.enter()?, Vec::new());
    // Should `pieces` panic, the GPU may have begun.
    let keep = ManuallyDrop::new(keep);
    // SAFETY: the caller's promise, and `Running` holds `keep` until the GPU has finished.
    let queued = unsafe { copier.queue(pieces, kernel, &mut tables) };
    let keep: Keep = Arc::new((ManuallyDrop::into_inner(keep), tables));
    // SAFETY: the stream is never destroyed, and the context is current.
    let end =
        unsafe { Event::record(device, copier.stream).or_wait(copier.stream, || keep.clone()) };
    let running = Running { end, keep };
    Ok(Box::pin(async move { running.finished().await.and(queued) }))
}

type Finishing = BoxFuture<'static, Result<()>>;

/// Keeps a copy's memory alive even if its future is dropped.
struct Running {
    end: Event,
    keep: Keep,
}

impl Running {
    async fn finished(self) -> Result<()> {
        self.end.fired().await
    }
}

impl Drop for Running {
    fn drop(&mut self) {
        self.end.clone().keep_until_fired(self.keep.clone());
    }
}
