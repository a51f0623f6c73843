//! The allocator behind every pool: best fit within a few long-lived slabs.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::{Condvar, Mutex, MutexGuard};

use super::lasting::Lasting;
use super::options::Bounds;
use super::region::Span;
use super::{Frames, Keep, Region};
use crate::process::fork::{self, ProcessBound};
use crate::protocol::FileId;
use crate::{Error, Result, error};

/// Blocks are aligned as `cuMemAlloc` aligns.
const GRANULE: usize = 256;
/// Slabs are whole huge pages.
const SLAB_STEP: usize = 2 << 20;
/// A pool doubles until it grows by this much at a time.
const LARGEST_STEP: usize = 256 << 20;
/// How long a full pool waits for memory that another thread is returning. That may run a user's
/// destructor, which could be waiting for the thread that allocates.
pub(super) const RETURN_WAIT: Duration = Duration::from_secs(2);

/// A pool's use of memory, in bytes. Each allocation is rounded up to 256.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct PoolStats {
    /// In live buffers, including those that a transfer, a GPU or a peer still uses.
    pub used: usize,
    /// The most that `used` has been.
    pub peak_used: usize,
    /// Taken from the system.
    pub reserved: usize,
    /// The number of buffers handed out so far.
    pub allocations: u64,
}

/// One allocation from the system. Its contents are initialized.
pub(super) struct Slab {
    pub(super) span: Span,
    /// The file through which a peer can map it.
    pub(super) file: Option<FileId>,
    pub(super) _owner: Keep,
}

pub(crate) struct Arena {
    name: &'static str,
    source: Box<dyn Fn(usize) -> Result<Slab> + Send + Sync>,
    bounds: Bounds,
    state: ProcessBound<Mutex<State>>,
    returned: Condvar,
}

#[derive(Default)]
struct State {
    /// Each is unlisted before it is freed.
    slabs: BTreeMap<usize, (Lasting, Slab)>,
    initial: Option<usize>,
    /// Free ranges, by address and as (length, address). None crosses slabs.
    free: BTreeMap<usize, usize>,
    by_size: BTreeSet<(usize, usize)>,
    /// The block that was freed last, and its size. It is likely to be wanted again as it is, so it
    /// joins the free ranges only when something else is.
    recent: Option<(Span, usize)>,
    /// How many [`Returning`]s there are.
    returning: usize,
    stats: PoolStats,
}

impl Arena {
    pub(super) fn new(
        name: &'static str,
        bounds: Bounds,
        source: impl Fn(usize) -> Result<Slab> + Send + Sync + 'static,
    ) -> Result<Arc<Self>> {
        let mut state = State::default();
        if bounds.initial >= GRANULE {
            state.initial = Some(state.add(source(bounds.initial / GRANULE * GRANULE)?));
        }
        let (state, returned) = (ProcessBound::new(Mutex::new(state)), Condvar::new());
        Ok(Arc::new(Self { name, source: Box::new(source), bounds, state, returned }))
    }

    pub(super) fn alloc(self: &Arc<Self>, len: usize) -> Result<Block> {
        self.alloc_within(len, self.bounds.max)
    }

    /// Fails if more than `max` bytes would be in use, or the pool would have to grow past that.
    #[inline]
    pub(super) fn alloc_within(self: &Arc<Self>, len: usize, max: usize) -> Result<Block> {
        let size = len.max(1).checked_next_multiple_of(GRANULE).unwrap_or(usize::MAX);
        let mut state = self.state.own().ok_or_else(fork::refusal)?.lock();
        let allowed = size <= max.saturating_sub(state.stats.used);
        let span = match state.recent.take_if(|(_, recent)| allowed && *recent == size) {
            Some((span, _)) => Span { len, ..span },
            None => Span { len, ..self.carve_or_wait(&mut state, size, max)? },
        };
        state.stats.used += size;
        state.stats.peak_used = state.stats.peak_used.max(state.stats.used);
        state.stats.allocations += 1;
        Ok(Block { arena: self.clone(), span, size })
    }

    /// Fails only if the memory that is on its way back does not make room.
    fn carve_or_wait(
        &self,
        state: &mut MutexGuard<'_, State>,
        size: usize,
        max: usize,
    ) -> Result<Span> {
        let mut deadline = None;
        loop {
            let carved = self.carve(state, size, max);
            if carved.is_ok() || state.returning == 0 {
                return carved;
            }
            let deadline = *deadline.get_or_insert_with(|| Instant::now() + RETURN_WAIT);
            if self.returned.wait_until(state, deadline).timed_out() {
                return self.carve(state, size, max);
            }
        }
    }

    /// Takes the smallest free range that fits.
    fn carve(&self, state: &mut State, size: usize, max: usize) -> Result<Span> {
        if size > max.saturating_sub(state.stats.used) {
            return Err(self.full(state, size, max));
        }
        state.free_recent();
        let address = match state.by_size.range((size, 0)..).next() {
            Some(&(_, address)) => address,
            None => self.grow(state, size, max)?,
        };
        let found = state.take_free(address);
        if found > size {
            state.put_free(address + size, found - size);
        }
        Ok(Span { address, ..state.slab_of(address).expect("it was free").span })
    }

    /// Adds a slab of at least `size` bytes, and returns its address.
    fn grow(&self, state: &mut State, size: usize, max: usize) -> Result<usize> {
        let step = state.stats.reserved.min(LARGEST_STEP);
        // Unused slabs are all too small. Device slabs stay while there is room, because a peer's
        // mapping would keep them alive anyway.
        let on_host = state.slabs.values().all(|(_, slab)| slab.span.device.is_none());
        if on_host || size > max.saturating_sub(state.stats.reserved) {
            state.release_down_to(0);
        }
        let room = max.saturating_sub(state.stats.reserved) / GRANULE * GRANULE;
        if size > room {
            return Err(self.full(state, size, max));
        }
        let roomy = size.max(step).checked_next_multiple_of(SLAB_STEP).unwrap_or(size).min(room);
        let slab = (self.source)(roomy).or_else(|_| {
            state.release_down_to(0);
            (self.source)(size)
        })?;
        Ok(state.add(slab))
    }

    fn full(&self, state: &State, size: usize, max: usize) -> Error {
        error!(
            OutOfMemory,
            "the {} has no room for {size} bytes: {} of its max_size of {max} are in use; drop some \
             buffers or raise max_size",
            self.name,
            state.stats.used
        )
    }

    /// Notes that `frames`, which lie in this pool, are about to be dropped.
    pub(crate) fn returning(self: &Arc<Self>, frames: Frames) -> Returning {
        self.state.lock().returning += 1;
        Returning { _frames: frames, _count: Counted(self.clone()) }
    }

    /// The file and offset of `bytes`, if they lie in a slab that a peer can map.
    pub(crate) fn locate(&self, bytes: &[u8]) -> Option<(FileId, usize)> {
        let state = self.state.own()?.lock();
        let slab = state.slab_of(bytes.as_ptr().addr())?;
        let offset = bytes.as_ptr().addr() - slab.span.address;
        (offset + bytes.len() <= slab.span.len).then_some((slab.file?, offset))
    }

    pub(super) fn holds(&self, span: Span) -> bool {
        let slab =
            self.state.own().and_then(|state| Some(state.lock().slab_of(span.address)?.span));
        slab.is_some_and(|slab| span.address + span.len <= slab.address + slab.len)
    }

    pub(super) fn trim(&self) {
        if let Some(state) = self.state.own() {
            state.lock().release_down_to(0);
        }
    }

    pub(super) fn stats(&self) -> PoolStats {
        self.state.own().map(|state| state.lock().stats).unwrap_or_default()
    }
}

impl State {
    fn add(&mut self, slab: Slab) -> usize {
        let Span { address, len, .. } = slab.span;
        self.slabs.insert(address, (Lasting::new(slab.span), slab));
        self.put_free(address, len);
        self.stats.reserved += len;
        address
    }

    fn slab_of(&self, address: usize) -> Option<&Slab> {
        self.slabs.range(..=address).next_back().map(|(_, (_, slab))| slab)
    }

    fn free_recent(&mut self) {
        let Some((Span { mut address, .. }, mut len)) = self.recent.take() else { return };
        let end = address + len;
        if self.free.contains_key(&end) && !self.slabs.contains_key(&end) {
            len += self.take_free(end);
        }
        if let Some((&before, &gap)) = self.free.range(..address).next_back()
            && before + gap == address
            && !self.slabs.contains_key(&address)
        {
            len += self.take_free(before);
            address = before;
        }
        self.put_free(address, len);
    }

    fn release_down_to(&mut self, reserved: usize) {
        while self.stats.reserved > reserved {
            self.free_recent();
            let unused = self.slabs.iter().find(|&(address, (_, slab))| {
                self.free.get(address) == Some(&slab.span.len) && self.initial != Some(*address)
            });
            let Some((&address, _)) = unused else { return };
            self.stats.reserved -= self.take_free(address);
            self.slabs.remove(&address);
        }
    }

    fn put_free(&mut self, address: usize, len: usize) {
        self.free.insert(address, len);
        self.by_size.insert((len, address));
    }

    fn take_free(&mut self, address: usize) -> usize {
        let len = self.free.remove(&address).expect("the range is free");
        self.by_size.remove(&(len, address));
        len
    }
}

/// Frames that one thread has taken back from a borrower, where no other can find them. Until they are
/// dropped, an allocation that finds the pool full waits.
pub(crate) struct Returning {
    _frames: Frames,
    /// Declared after the frames, so that it is dropped after them.
    _count: Counted,
}

struct Counted(Arc<Arena>);

impl Drop for Counted {
    fn drop(&mut self) {
        self.0.state.lock().returning -= 1;
        self.0.returned.notify_all();
    }
}

/// Sole ownership of part of a slab.
pub(super) struct Block {
    arena: Arc<Arena>,
    pub(super) span: Span,
    size: usize,
}

impl From<Block> for Region {
    fn from(block: Block) -> Self {
        Self { span: block.span, keep: Arc::new(block) }
    }
}

impl Drop for Block {
    fn drop(&mut self) {
        let Some(mut state) = self.arena.state.own().map(Mutex::lock) else { return };
        state.free_recent();
        state.recent = Some((self.span, self.size));
        state.stats.used -= self.size;
        state.release_down_to(self.arena.bounds.release_threshold);
    }
}
