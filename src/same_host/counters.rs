//! The file that a lender and its borrower both map. It starts with a counter for each loan, and the
//! [`Gate`]. From wire version 3 a page of the borrower's [`Notes`] follows, and the send buffer.

use std::fs::File;
use std::io;
use std::ops::Range;
use std::sync::atomic::{AtomicU32, AtomicU64, Ordering};

use memmap2::MmapRaw;

use super::gate::Gate;
use super::returns::{Returns, UNMARKED};
use crate::memory::shared_file;
use crate::process::fork::Origin;
use crate::protocol::FileId;
use crate::protocol::limits::LARGEST_EAGER_BUDGET;

const SLOTS: usize = 16384;
/// The most loans that one peer can hold. The last counter is the gate.
pub(super) const MOST_LOANS: usize = SLOTS - 1;
const LEN: usize = SLOTS * size_of::<AtomicU32>();
pub(super) const BUFFER_START: usize = LEN + 4096;

/// What the borrower tells the lender. Each part starts a cache line.
#[repr(C)]
struct Notes {
    heartbeat: AtomicU64,
    _unused: [AtomicU64; 7],
    returned_summary: [AtomicU64; SLOTS / 64 / 64],
    _also_unused: [AtomicU64; 4],
    returned: [AtomicU64; SLOTS / 64],
    /// The inodes of slabs that it has mapped, each at its descriptor modulo the length.
    mapped: [AtomicU64; 128],
}

const _: () = assert!(LEN + size_of::<Notes>() <= BUFFER_START);

/// A slot that is for loans and the send buffer, and so not the gate's.
#[derive(Clone, Copy)]
pub(super) struct Slot(u32);

impl Slot {
    pub(super) fn new(number: u32) -> Option<Self> {
        ((number as usize) < MOST_LOANS).then_some(Self(number))
    }

    pub(super) fn number(self) -> u32 {
        self.0
    }
}

pub(super) struct Counters {
    map: MmapRaw,
    /// A forked child has the mapping too, but what it drops is only a copy.
    origin: Origin,
}

impl Counters {
    /// The lender's, with a send buffer of this length, if any.
    pub(super) fn create(buffer: Option<usize>) -> io::Result<(Self, File, FileId)> {
        let len = buffer.map_or(LEN, |buffer| BUFFER_START + buffer);
        let (file, id, map) = shared_file::create(len, len.min(BUFFER_START))?;
        Ok((Self { map, origin: Origin::here() }, file, id))
    }

    /// The borrower's. It locks the file. The mapping holds that lock without a descriptor, and the
    /// kernel releases it if the process dies.
    pub(super) fn open(lender: u32, id: FileId) -> io::Result<Self> {
        let file = shared_file::open(lender, id, true)?;
        file.try_lock_shared()?;
        let map = MmapRaw::map_raw(&file)?;
        let with_buffer = BUFFER_START..=BUFFER_START + LARGEST_EAGER_BUDGET;
        if map.len() != LEN && !with_buffer.contains(&map.len()) {
            return Err(io::Error::other("the ledger has the wrong size"));
        }
        Ok(Self { map, origin: Origin::here() })
    }

    pub(super) fn gate(&self) -> Gate<'_> {
        Gate::new(&self.all()[MOST_LOANS])
    }

    pub(super) fn read(&self, slot: Slot) -> u32 {
        self.all()[slot.0 as usize].load(Ordering::Acquire)
    }

    /// Frees the slot of part of the send buffer.
    pub(super) fn give_back(&self, slot: Slot) {
        if self.origin.is_inherited() {
            return;
        }
        // A slot has one holder at a time, so this needs no atomic addition.
        let counter = &self.all()[slot.0 as usize];
        counter.store(counter.load(Ordering::Relaxed).wrapping_add(1), Ordering::Release);
    }

    /// Frees the slot of a loan.
    pub(super) fn return_loan(&self, slot: Slot) {
        self.give_back(slot);
        if let Some(returns) =
            self.returns().filter(|_| slot.0 >= UNMARKED && !self.origin.is_inherited())
        {
            returns.mark(slot.0);
        }
    }

    /// `None` before wire version 3.
    pub(super) fn returns(&self) -> Option<Returns<'_>> {
        self.notes().map(|notes| Returns::new(&notes.returned_summary, &notes.returned))
    }

    /// Whether the borrower is known to have `slab` mapped.
    pub(super) fn is_mapped(&self, slab: FileId) -> bool {
        self.mapped(slab).is_some_and(|inode| inode.load(Ordering::Relaxed) == slab.inode)
    }

    pub(super) fn note_mapped(&self, slab: FileId) {
        self.mapped(slab).into_iter().for_each(|inode| inode.store(slab.inode, Ordering::Relaxed));
    }

    pub(super) fn note_unmapped(&self, slab: FileId) {
        if let Some(inode) = self.mapped(slab).filter(|_| self.is_mapped(slab)) {
            inode.store(0, Ordering::Relaxed);
        }
    }

    fn mapped(&self, slab: FileId) -> Option<&AtomicU64> {
        self.notes().map(|notes| &notes.mapped[slab.descriptor as usize % notes.mapped.len()])
    }

    /// The borrower changes this for as long as it is polling for a message.
    #[inline]
    pub(super) fn heartbeat(&self) -> Option<&AtomicU64> {
        self.notes().map(|notes| &notes.heartbeat)
    }

    #[inline]
    fn notes(&self) -> Option<&Notes> {
        // SAFETY: the notes are within the mapping and aligned, and both processes reach them only
        // through atomics.
        (self.map.len() >= BUFFER_START).then(|| unsafe { &*self.map.as_ptr().add(LEN).cast() })
    }

    pub(super) fn buffer_len(&self) -> usize {
        self.map.len().saturating_sub(BUFFER_START)
    }

    /// Where `range` of the send buffer starts, if it lies within that.
    pub(super) fn buffer(&self, range: Range<usize>) -> Option<*mut u8> {
        let within = !range.is_empty() && range.end <= self.buffer_len();
        within.then(|| self.map.as_mut_ptr().wrapping_add(BUFFER_START + range.start))
    }

    fn all(&self) -> &[AtomicU32] {
        // SAFETY: the mapping is page-aligned and at least `LEN` long, its file cannot shrink, and
        // both processes reach these only through atomics.
        unsafe { std::slice::from_raw_parts(self.map.as_ptr().cast(), SLOTS) }
    }
}
