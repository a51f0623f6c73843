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
use crate::memory::{Device, Keep, NextPieces, Piece, Region, Span, Table};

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
/// A table between these takes addresses for its offsets.
const ADDRESSES: [Span; 2] =
    [Span { address: 0, len: usize::MAX, device: None, in_place: false }; 2];

const _: () = assert!(size_of::<Piece>() == 24);

/// A GPU's stream and kernel.
pub(super) struct Copier {
    pub(super) stream: sys::CUstream,
    pub(super) kernel: Kernel,
    /// Pinned memory for the kernel's tables.
    pub(super) tables: Arc<Arena>,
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

    /// Queues the copies, and adds what the GPU needs for that to `tables`.
    ///
    /// # Safety
    ///
    /// As for [`start`], and the context is current.
    unsafe fn queue(
        &self,
        ends: [Span; 2],
        pieces: NextPieces<'_>,
        kernel: Option<Function>,
        tables: &mut Vec<Region>,
    ) -> Result<()> {
        let Some(Function(kernel)) = kernel else {
            let mut some = [Piece::default(); FEW + 1];
            loop {
                let mut table = Table::new(&mut some, ends);
                pieces(&mut table);
                for &Piece { from, to, len } in table.rows() {
                    // SAFETY: the table lists only ranges within `ends`, which the caller vouches for.
                    unsafe { sys::cuMemcpyAsync(to as u64, from as u64, len, self.stream) }
                        .result()
                        .doing("copying a buffer")?;
                }
                if table.room() > 0 {
                    return Ok(());
                }
            }
        };
        let mut room = *LAUNCH.start();
        loop {
            let block = Region::from(self.tables.alloc(room * size_of::<Piece>())?);
            let start = block.as_ptr().cast::<Piece>();
            // SAFETY: the block is aligned, initialized, ours alone, and has that many rows.
            let mut table =
                Table::new(unsafe { std::slice::from_raw_parts_mut(start, room) }, ends);
            pieces(&mut table);
            let (count, longest) = (table.rows().len(), table.longest().max(1));
            if count > 0 {
                let grid =
                    (count as u32, longest.div_ceil(TILE).min(BLOCKS.div_ceil(count)) as u32, 1);
                let mut arguments = [(&raw const start).cast_mut().cast::<c_void>()];
                tables.push(block);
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
        let mut rest = moves.iter().map(|Move { from, to }| Piece {
            from: from.address,
            to: to.address,
            len: from.len,
        });
        let pieces = &mut |table: &mut Table<'_>| table.extend(rest.by_ref().take(table.room()));
        // SAFETY: the caller's promise, and a kernel is given only what it can reach.
        unsafe { start(device, ADDRESSES, pieces, kernel, keep) }?
    };
    finishing.await
}

/// Starts to copy `pieces` of the first of `ends` to the second. It blocks unless the kernel has been loaded.
///
/// # Safety
///
/// As for [`start`], with a kernel.
pub(in crate::memory) unsafe fn copy_pieces(
    device: Device,
    ends: [Span; 2],
    pieces: NextPieces<'_>,
    keep: Keep,
) -> Result<Finishing> {
    let mut first = [Piece::default(); FEW + 1];
    // These stay offsets, and are checked when they go into the real table.
    let mut first = Table::new(&mut first, ADDRESSES);
    pieces(&mut first);
    let (mut first, has_more) = (first.rows(), first.room() == 0);
    let kernel = has_more.then(|| device.gpu()?.copier.kernel.load()).transpose()?;
    let all = &mut |table: &mut Table<'_>| {
        table.extend(std::mem::take(&mut first).iter().copied());
        if has_more {
            pieces(table);
        }
    };
    // SAFETY: the caller's promise.
    unsafe { start(device, ends, all, kernel, keep) }
}

/// Queues the copies, between offsets in the two `ends`, and returns a future that observes them.
///
/// # Safety
///
/// `keep` keeps the memory of every piece that lies within `ends` alive, and no reference to a target is
/// used while it does. With a `kernel`, all of it is pinned or on `device`.
unsafe fn start(
    device: Device,
    ends: [Span; 2],
    pieces: NextPieces<'_>,
    kernel: Option<Function>,
    keep: Keep,
) -> Result<Finishing> {
    let (copier, _context) = (&device.gpu()?.copier, device.enter()?);
    // Should `pieces` panic, the GPU may have begun, and may still read the tables.
    let mut in_use = ManuallyDrop::new((keep, Vec::new()));
    // SAFETY: the caller's promise, and `Running` holds `keep` until the GPU has finished.
    let queued = unsafe { copier.queue(ends, pieces, kernel, &mut in_use.1) };
    let keep: Keep = Arc::new(ManuallyDrop::into_inner(in_use));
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
