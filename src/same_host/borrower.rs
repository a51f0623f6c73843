//! Mapping the memory that a peer has lent.

use std::io;
use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::Ordering;

use bytes::Bytes;
use memmap2::Mmap;

use super::counters::{Counters, Slot};
use crate::memory::shared_file;
use crate::protocol::descriptor::Buffered;
use crate::protocol::{FileId, LoanId};

/// A borrower keeps about this many unused slabs mapped.
const MAPPINGS_KEPT: usize = 16;

/// The receiving side of a [`Ledger`](super::Ledger).
pub(crate) struct Borrower {
    lender: u32,
    counters: Arc<Counters>,
    slabs: Vec<(FileId, Arc<Mmap>)>,
}

impl Borrower {
    pub(crate) fn open(lender: u32, ledger: FileId) -> io::Result<Self> {
        Ok(Self { lender, counters: Arc::new(Counters::open(lender, ledger)?), slabs: Vec::new() })
    }

    /// The lender's.
    pub(crate) fn process(&self) -> u32 {
        self.lender
    }

    /// The lender's process and ledger.
    pub(super) fn lender(&self) -> (u32, Arc<Counters>) {
        (self.lender, self.counters.clone())
    }

    /// The lent bytes, in place. Dropping the last clone returns the loan.
    pub(crate) fn view(&mut self, loan: LoanId, len: usize) -> io::Result<Bytes> {
        let out_of_bounds = || io::Error::other("the loan is out of bounds");
        let slot = Slot::new(loan.slot).ok_or_else(out_of_bounds)?;
        let slab = self.slab(loan.slab)?;
        let range = loan.offset..loan.offset.saturating_add(len);
        if range.end > slab.len() {
            return Err(out_of_bounds());
        }
        let counters = self.counters.clone();
        Ok(Bytes::from_owner(View { slab, range, counters, slot }))
    }

    /// The `len` bytes that the peer has put in its send buffer. Dropping the last clone frees the room.
    pub(crate) fn buffered(
        &self,
        Buffered { slot, offset }: Buffered,
        len: usize,
    ) -> Option<Bytes> {
        let range = offset as usize..(offset as usize).checked_add(len)?;
        let slot = self.counters.buffer(range.clone()).and(Slot::new(slot))?;
        Some(Bytes::from_owner(BufferView { counters: self.counters.clone(), range, slot }))
    }

    /// Shows the peer that this side is polling for the message that has this `mark`.
    #[inline]
    pub(crate) fn beat(&self, mark: u32) {
        if let Some(heartbeat) = self.counters.heartbeat() {
            let beats = (heartbeat.load(Ordering::Relaxed) as u32).wrapping_add(1);
            heartbeat.store(u64::from(mark) << 32 | u64::from(beats), Ordering::Relaxed);
        }
    }

    fn slab(&mut self, id: FileId) -> io::Result<Arc<Mmap>> {
        if let Some((_, slab)) = self.slabs.iter().find(|(known, _)| *known == id) {
            return Ok(slab.clone());
        }
        // A descriptor with a new file shows that the lender has released the old one.
        let crowded = self.slabs.len() >= MAPPINGS_KEPT;
        let unwanted = self.slabs.extract_if(.., |(known, slab)| {
            known.descriptor == id.descriptor || (crowded && Arc::strong_count(slab) == 1)
        });
        unwanted.for_each(|(known, _)| self.counters.note_unmapped(known));
        // SAFETY: the file is sealed against shrinking, and views cover only what the lender has
        // frozen and leaves alone until the loan is returned. That much is trusted of a peer.
        let slab = Arc::new(unsafe { Mmap::map(&shared_file::open(self.lender, id, false)?) }?);
        self.slabs.push((id, slab.clone()));
        self.counters.note_mapped(id);
        Ok(slab)
    }
}

struct View {
    slab: Arc<Mmap>,
    range: Range<usize>,
    counters: Arc<Counters>,
    slot: Slot,
}

impl AsRef<[u8]> for View {
    fn as_ref(&self) -> &[u8] {
        // SAFETY: `Borrower::view` checked the range against the mapping.
        unsafe {
            std::slice::from_raw_parts(self.slab.as_ptr().add(self.range.start), self.range.len())
        }
    }
}

impl Drop for View {
    fn drop(&mut self) {
        self.counters.return_loan(self.slot);
    }
}

struct BufferView {
    counters: Arc<Counters>,
    range: Range<usize>,
    slot: Slot,
}

impl AsRef<[u8]> for BufferView {
    fn as_ref(&self) -> &[u8] {
        let start = self.counters.buffer(self.range.clone()).expect("`buffered` checked the range");
        // SAFETY: the range is mapped, and the peer leaves it alone until it is given back. That much
        // is trusted of a peer.
        unsafe { std::slice::from_raw_parts(start, self.range.len()) }
    }
}

impl Drop for BufferView {
    fn drop(&mut self) {
        self.counters.give_back(self.slot);
    }
}

#[cfg(test)]
mod tests {
    use super::super::counters::MOST_LOANS;
    use super::*;

    #[test]
    fn a_peer_cannot_name_a_reserved_slot() {
        for buffer in [None, Some(4096)] {
            let (counters, _file, id) = Counters::create(buffer).unwrap();
            let (_slab_file, slab, _) = shared_file::create(4096, 4096).unwrap();
            let mut borrower = Borrower::open(std::process::id(), id).unwrap();
            // The last one for loans, the gate, and those that would lie in the notes and beyond.
            let last = MOST_LOANS as u32 - 1;
            for slot in [last, last + 1, last + 2, last + 2000, u32::MAX] {
                let lent = borrower.view(LoanId { slot, slab, offset: 0 }, 8);
                assert_eq!(lent.is_ok(), slot == last);
                let buffered = borrower.buffered(Buffered { slot, offset: 0 }, 8);
                assert_eq!(buffered.is_some(), slot == last && buffer.is_some());
            }
            assert!(counters.gate().is_empty() && counters.gate().read(|| ()).is_some());
        }
    }
}
