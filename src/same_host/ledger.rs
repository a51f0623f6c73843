//! What has been lent to one peer.
//!
//! Each loan has a counter that both sides map, and that the borrower advances when it drops its
//! view. So a loan is returned without a message, even after the connection has gone.

use std::fs::File;
use std::io;
use std::ops::Range;
use std::sync::atomic::Ordering;
use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};

use bytes::Bytes;
use parking_lot::Mutex;
use rustc_hash::FxHashMap;

use super::access::Access;
use super::counters::{BUFFER_START, Counters, MOST_LOANS, Slot};
use super::gate::Gate;
use super::returns::UNMARKED;
use super::send_buffer::{SendBuffer, Used};
use crate::memory::{Arena, DevicePool, Frame, Frames, Keep, Layout, Returning, shared_file};
use crate::process::fork::ProcessBound;
use crate::protocol::descriptor::Buffered;
use crate::protocol::{FileId, LoanId};

/// Returned loans are looked for at least once in this many.
const COLLECT_EVERY: usize = 32;

/// The loans made to one peer.
pub(crate) struct Ledger {
    counters: Counters,
    file: File,
    id: FileId,
    arena: Arc<Arena>,
    cap: usize,
    /// The peer's process, and how things stood when it opened the ledger.
    borrower: OnceLock<(u32, Access)>,
    book: ProcessBound<Mutex<Book>>,
}

#[derive(Default)]
struct Book {
    /// By the number of their slot.
    loans: FxHashMap<u32, Entry>,
    buffer: SendBuffer,
    /// Free slots, each with the value of its counter.
    spare: Vec<(Slot, u32)>,
    slots_used: u32,
    lent: usize,
    since_collect: usize,
    /// Buffers that the peer was writing to when the gate closed.
    held: Vec<Keep>,
    ended: bool,
}

impl Book {
    fn has_slot(&self) -> bool {
        !self.spare.is_empty() || (self.slots_used as usize) < MOST_LOANS
    }

    /// A free slot, and the value of its counter.
    fn take_slot(&mut self) -> (Slot, u32) {
        self.spare.pop().unwrap_or_else(|| {
            self.slots_used += 1;
            (Slot::new(self.slots_used - 1).expect("the caller has checked `has_slot`"), 0)
        })
    }
}

struct Entry {
    slot: Slot,
    /// The counter's value until the loan is returned.
    counter: u32,
    frames: Frames,
    len: usize,
    /// Where they lie, unless that is the shared pool on the host.
    arena: Option<Arc<Arena>>,
}

impl Ledger {
    /// The peer may hold `cap` bytes of `arena` at a time. One of wire version 3 gets a send `buffer`.
    pub(super) fn new(arena: Arc<Arena>, cap: usize, buffer: Option<usize>) -> io::Result<Self> {
        let (counters, file, id) = Counters::create(buffer)?;
        Ok(Self {
            counters,
            file,
            id,
            arena,
            cap,
            borrower: OnceLock::new(),
            book: ProcessBound::default(),
        })
    }

    /// Names the process that is about to open the ledger.
    pub(crate) fn note_borrower(&self, process: u32) {
        self.borrower.get_or_init(|| (process, Access::of(process)));
    }

    pub(crate) fn id(&self) -> FileId {
        self.id
    }

    /// Reserves `bytes` for the peer, if they are shareable, and the peer can map them and is under its
    /// cap.
    pub(crate) fn lend(&self, bytes: Bytes) -> Option<Loan<'_>> {
        let (slab, offset) = self.arena.locate(&bytes).filter(|&(slab, _)| self.can_map(slab))?;
        let slot = self.enter(Frames::from_buf([Frame::Host(bytes)]), None)?;
        Some(Loan { ledger: Some(self), slot, slab, offset })
    }

    /// Reserves `frames` for the peer as one loan, if they lie in `pool` and it is under its cap.
    pub(crate) fn lend_device(
        self: &Arc<Self>,
        frames: Frames,
        pool: &DevicePool,
    ) -> Option<DeviceLoan> {
        let in_pool = |frame: &Frame| frame.as_device().is_some_and(|frame| pool.holds(frame));
        let slot = frames
            .iter()
            .all(in_pool)
            .then(|| self.enter(frames, Some(pool.arena().clone())))??;
        Some(DeviceLoan { ledger: Some(self.clone()), slot })
    }

    #[inline]
    fn enter(&self, frames: Frames, arena: Option<Arc<Arena>>) -> Option<Slot> {
        let len = frames.iter().map(Frame::len).sum();
        // Dropped after the lock is released, since `Bytes` can have any owner.
        let mut returned = Vec::new();
        let mut book = self.book.lock();
        let full = |book: &Book| len > self.cap - book.lent || !book.has_slot();
        book.since_collect += 1;
        if full(&book) || book.since_collect > COLLECT_EVERY.max(book.loans.len() / 2) {
            self.collect(&mut book, &mut returned);
        }
        if full(&book) || book.ended {
            return None;
        }
        let (slot, counter) = book.take_slot();
        book.lent += len;
        book.loans.insert(slot.number(), Entry { slot, counter, frames, len, arena });
        Some(slot)
    }

    /// A process that drops its privileges, or just stops being dumpable, keeps only what is mapped.
    fn can_map(&self, slab: FileId) -> bool {
        self.counters.is_mapped(slab)
            || self.borrower.get().is_some_and(|(process, then)| Access::of(*process) == *then)
    }

    /// Reserves `len` bytes of the send buffer, if it has room.
    pub(crate) fn room(&self, len: usize) -> Option<Room<'_>> {
        let book = &mut *self.book.own()?.lock();
        let read = book.buffer.collect(|used| self.counters.read(used.slot) != used.counter);
        book.spare.extend(read.map(|used| (used.slot, used.counter.wrapping_add(1))));
        let range = book.buffer.find(len, self.counters.buffer_len())?;
        let reserve = |more: Range<usize>| {
            shared_file::reserve(&self.file, BUFFER_START + more.start..BUFFER_START + more.end)
                .is_ok()
        };
        if len == 0 || book.ended || !book.has_slot() || !book.buffer.grow(range.end, reserve) {
            return None;
        }
        let (slot, counter) = book.take_slot();
        book.buffer.take(Used { range: range.clone(), slot, counter });
        Some(Room { counters: Some(&self.counters), slot, range })
    }

    /// Whether the peer is polling, right now, for the message that has this `mark`. If it is not,
    /// finding that out takes all of `patience`.
    pub(crate) fn is_awaited(&self, mark: u32, patience: Duration) -> bool {
        let Some(heartbeat) = self.counters.heartbeat() else { return false };
        let (first, start) = (heartbeat.load(Ordering::Relaxed), Instant::now());
        while start.elapsed() < patience {
            let beat = heartbeat.load(Ordering::Relaxed);
            if beat != first && (beat >> 32) as u32 == mark {
                return true;
            }
            std::hint::spin_loop();
        }
        false
    }

    pub(crate) fn outstanding(&self) -> usize {
        let mut returned = Vec::new();
        let Some(mut book) = self.book.own().map(Mutex::lock) else { return 0 };
        self.collect(&mut book, &mut returned);
        book.loans.len()
    }

    /// Takes back what has been returned, and says whether anything is still to come back. The caller
    /// drops what is added to `returned` and `released`.
    pub(super) fn is_needed(
        &self,
        connected: bool,
        returned: &mut Vec<Returning>,
        released: &mut Vec<Keep>,
    ) -> bool {
        let Some(mut book) = self.book.own().map(Mutex::lock) else { return false };
        book.ended |= !connected;
        self.collect(&mut book, returned);
        !book.ended || self.release(&mut book, released) || !book.loans.is_empty()
    }

    /// The peer holds a lock on the file for as long as it has the connection or any view.
    fn peer_has_gone(&self) -> bool {
        self.file.try_lock().is_ok()
    }

    fn gate(&self) -> Gate<'_> {
        self.counters.gate()
    }

    /// Keeps `memory` until the peer has come out of the gate, which is closed.
    fn hold(&self, memory: Keep) {
        self.book.lock().held.push(memory);
        self.is_being_written();
    }

    /// Whether the peer is still inside the gate, which is closed. If not, what is held is freed.
    pub(crate) fn is_being_written(&self) -> bool {
        let mut released = Vec::new();
        self.release(&mut self.book.lock(), &mut released)
    }

    fn release(&self, book: &mut Book, released: &mut Vec<Keep>) -> bool {
        let inside = !self.gate().is_empty() && !self.peer_has_gone();
        if !inside {
            released.append(&mut book.held);
        }
        inside
    }

    /// Notes that the connection has gone, so the borrower may have too.
    pub(super) fn end(&self) {
        self.gate().close();
        self.book.lock().ended = true;
    }

    fn collect(&self, book: &mut Book, returned: &mut Vec<Returning>) {
        let gone = book.ended && !book.loans.is_empty() && self.peer_has_gone();
        let is_back = |loan: &Entry| gone || self.counters.read(loan.slot) != loan.counter;
        let unmarked = 0..UNMARKED.min(book.slots_used);
        let Book { loans, lent, spare, .. } = book;
        let mut take_back = |loan: Entry| {
            *lent -= loan.len;
            spare.push((loan.slot, loan.counter.wrapping_add(1)));
            returned.push(loan.arena.as_ref().unwrap_or(&self.arena).returning(loan.frames));
        };
        match self.counters.returns().filter(|_| !gone) {
            Some(marked) => unmarked.chain(marked.take()).for_each(|slot| {
                if loans.get(&slot).is_some_and(is_back) {
                    loans.remove(&slot).into_iter().for_each(&mut take_back);
                }
            }),
            None => loans.extract_if(|_, loan| is_back(loan)).for_each(|(_, loan)| take_back(loan)),
        }
        book.since_collect = 0;
    }
}

/// A loan that is reserved. Dropping it before it is [`sent`](Self::sent) takes it back.
pub(crate) struct Loan<'a> {
    ledger: Option<&'a Ledger>,
    slot: Slot,
    slab: FileId,
    offset: usize,
}

impl Loan<'_> {
    pub(crate) fn id(&self) -> LoanId {
        LoanId { slot: self.slot.number(), slab: self.slab, offset: self.offset }
    }

    pub(crate) fn sent(mut self) {
        self.ledger = None;
    }
}

impl Drop for Loan<'_> {
    fn drop(&mut self) {
        if let Some(ledger) = self.ledger {
            ledger.counters.return_loan(self.slot);
        }
    }
}

/// The same for device memory.
pub(crate) struct DeviceLoan {
    ledger: Option<Arc<Ledger>>,
    slot: Slot,
}

impl DeviceLoan {
    /// The number of its slot, which only the peer can now free.
    pub(crate) fn sent(mut self) -> u32 {
        self.ledger = None;
        self.slot.number()
    }
}

impl Drop for DeviceLoan {
    fn drop(&mut self) {
        self.ledger.iter().for_each(|ledger| ledger.counters.return_loan(self.slot));
    }
}

/// Part of the send buffer. Dropping it before it is [`sent`](Self::sent) frees it.
pub(crate) struct Room<'a> {
    counters: Option<&'a Counters>,
    slot: Slot,
    range: Range<usize>,
}

impl Room<'_> {
    pub(crate) fn bytes(&mut self) -> &mut [u8] {
        let start = self.counters.and_then(|counters| counters.buffer(self.range.clone()));
        // SAFETY: the range is mapped and has memory. Nothing else in this process was given it, and
        // the peer has finished with its last use and does not know of this one.
        unsafe {
            std::slice::from_raw_parts_mut(start.expect("it was found there"), self.range.len())
        }
    }

    pub(crate) fn place(&self) -> Buffered {
        Buffered { slot: self.slot.number(), offset: self.range.start as u32 }
    }

    pub(crate) fn sent(mut self) {
        self.counters = None;
    }
}

impl Drop for Room<'_> {
    fn drop(&mut self) {
        self.counters.into_iter().for_each(|counters| counters.give_back(self.slot));
    }
}

/// Keeps memory whose addresses the peer knows. Unless the peer [has finished](Self::finished) with
/// it, dropping this closes the gate first.
pub(crate) struct GateGuard<'a> {
    ledger: &'a Ledger,
    memory: Option<Keep>,
    writable: bool,
}

impl<'a> GateGuard<'a> {
    pub(crate) fn new(ledger: &'a Ledger, layout: &Layout, writable: bool) -> Self {
        Self { ledger, memory: Some(layout.keep()), writable }
    }

    pub(crate) fn finished(mut self) {
        self.memory = None;
    }
}

impl Drop for GateGuard<'_> {
    fn drop(&mut self) {
        let Some(memory) = self.memory.take() else { return };
        if self.ledger.book.is_inherited() {
            return;
        }
        self.ledger.gate().close();
        if self.writable {
            self.ledger.hold(memory);
        }
    }
}
