//! The words that a lender and its borrower both map: a counter for each loan, and the [`Gate`].

use std::fs::File;
use std::io;
use std::sync::atomic::{AtomicU32, Ordering};

use memmap2::MmapRaw;

use super::gate::Gate;
use crate::memory::shared_file;
use crate::protocol::FileId;

pub(super) const SLOTS: usize = 16384;
/// The most loans that one peer can hold.
pub(super) const MOST_LOANS: usize = SLOTS - 1;
const LEN: usize = SLOTS * size_of::<AtomicU32>();

pub(super) struct Counters {
    map: MmapRaw,
    file: File,
}

impl Counters {
    /// The lender's.
    pub(super) fn create() -> io::Result<(Self, FileId)> {
        let (file, id, map) = shared_file::create(LEN)?;
        Ok((Self { map, file }, id))
    }

    /// The borrower's. It holds a lock on the file, which the kernel releases if it dies.
    pub(super) fn open(lender: u32, id: FileId) -> io::Result<Self> {
        let file = shared_file::open(lender, id, true)?;
        file.try_lock_shared()?;
        let map = MmapRaw::map_raw(&file)?;
        if map.len() != LEN {
            return Err(io::Error::other("the ledger has the wrong size"));
        }
        Ok(Self { map, file })
    }

    pub(super) fn gate(&self) -> Gate<'_> {
        Gate::new(&self.all()[MOST_LOANS])
    }

    /// For the lender to ask.
    pub(super) fn peer_has_gone(&self) -> bool {
        self.file.try_lock().is_ok()
    }

    pub(super) fn read(&self, slot: u32) -> u32 {
        self.all()[slot as usize].load(Ordering::Acquire)
    }

    pub(super) fn give_back(&self, slot: u32) {
        // A slot has one holder at a time, so this needs no atomic addition.
        let counter = &self.all()[slot as usize];
        counter.store(counter.load(Ordering::Relaxed).wrapping_add(1), Ordering::Release);
    }

    fn all(&self) -> &[AtomicU32] {
        // SAFETY: the mapping is page-aligned and `LEN` long, its file cannot shrink, and both
        // processes reach it only through atomics.
        unsafe { std::slice::from_raw_parts(self.map.as_ptr().cast(), SLOTS) }
    }
}
