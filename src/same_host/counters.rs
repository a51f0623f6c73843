//! The file that a lender and its borrower both map. It starts with a counter for each loan, and the
//! [`Gate`]. From wire version 3 a page with the borrower's heartbeat follows, and the send buffer.

use std::fs::File;
use std::io;
use std::ops::Range;
use std::sync::atomic::{AtomicU32, AtomicU64, Ordering};

use memmap2::MmapRaw;

use super::gate::Gate;
use crate::memory::shared_file;
use crate::protocol::FileId;
use crate::protocol::limits::LARGEST_EAGER_BUDGET;

const SLOTS: usize = 16384;
/// The most loans that one peer can hold. The last counter is the gate.
pub(super) const MOST_LOANS: usize = SLOTS - 1;
const LEN: usize = SLOTS * size_of::<AtomicU32>();
pub(super) const BUFFER_START: usize = LEN + 4096;

pub(super) struct Counters {
    map: MmapRaw,
}

impl Counters {
    /// The lender's, with a send buffer of this length, if any.
    pub(super) fn create(buffer: Option<usize>) -> io::Result<(Self, File, FileId)> {
        let len = buffer.map_or(LEN, |buffer| BUFFER_START + buffer);
        let (file, id, map) = shared_file::create(len, len.min(BUFFER_START))?;
        Ok((Self { map }, file, id))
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
        Ok(Self { map })
    }

    pub(super) fn gate(&self) -> Gate<'_> {
        Gate::new(&self.all()[MOST_LOANS])
    }

    pub(super) fn read(&self, slot: u32) -> u32 {
        self.all()[slot as usize].load(Ordering::Acquire)
    }

    pub(super) fn give_back(&self, slot: u32) {
        // A slot has one holder at a time, so this needs no atomic addition.
        let counter = &self.all()[slot as usize];
        counter.store(counter.load(Ordering::Relaxed).wrapping_add(1), Ordering::Release);
    }

    /// The borrower changes this for as long as it is polling for a message.
    #[inline]
    pub(super) fn heartbeat(&self) -> Option<&AtomicU64> {
        // SAFETY: the word is within the mapping and aligned, and both processes reach it only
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
