//! What has been lent to one peer.
//!
//! Each loan has a counter that both sides map, and that the borrower advances when it drops its
//! view. So a loan is returned without a message, even after the connection has gone.

use std::io;
use std::sync::Arc;

use bytes::Bytes;
use parking_lot::Mutex;

use super::counters::{Counters, MOST_LOANS};
use super::gate::Gate;
use crate::memory::{Arena, Keep, Layout};
use crate::protocol::{FileId, LoanId};

/// Returned loans are looked for at least once in this many.
const COLLECT_EVERY: usize = 32;

/// The loans made to one peer.
pub(crate) struct Ledger {
    counters: Counters,
    id: FileId,
    arena: Arc<Arena>,
    cap: usize,
    book: Mutex<Book>,
}

#[derive(Default)]
struct Book {
    loans: Vec<Entry>,
    /// Free slots, each with the value of its counter.
    spare: Vec<(u32, u32)>,
    slots_used: u32,
    lent: usize,
    since_collect: usize,
    /// Buffers that the peer was writing to when the gate closed.
    held: Vec<Keep>,
    ended: bool,
}

struct Entry {
    slot: u32,
    /// The counter's value until the loan is returned.
    counter: u32,
    bytes: Bytes,
}

impl Ledger {
    /// The peer may hold `cap` bytes of `arena` at a time.
    pub(super) fn new(arena: Arc<Arena>, cap: usize) -> io::Result<Self> {
        let (counters, id) = Counters::create()?;
        Ok(Self { counters, id, arena, cap, book: Mutex::default() })
    }

    pub(crate) fn id(&self) -> FileId {
        self.id
    }

    /// Reserves `bytes` for the peer, if they are shareable and the peer is under its cap.
    pub(crate) fn lend(&self, bytes: Bytes) -> Option<Loan<'_>> {
        let (slab, offset) = self.arena.locate(&bytes)?;
        // Dropped after the lock is released, since `Bytes` can have any owner.
        let mut returned = Vec::new();
        let mut book = self.book.lock();
        let full =
            |book: &Book| bytes.len() > self.cap - book.lent || book.loans.len() == MOST_LOANS;
        book.since_collect += 1;
        if full(&book) || book.since_collect > COLLECT_EVERY.max(book.loans.len() / 2) {
            self.collect(&mut book, &mut returned);
        }
        if full(&book) || book.ended {
            return None;
        }
        let (slot, counter) = book.spare.pop().unwrap_or_else(|| {
            book.slots_used += 1;
            (book.slots_used - 1, 0)
        });
        book.lent += bytes.len();
        book.loans.push(Entry { slot, counter, bytes });
        Some(Loan { ledger: Some(self), id: LoanId { slot, slab, offset } })
    }

    pub(crate) fn outstanding(&self) -> usize {
        let mut returned = Vec::new();
        let mut book = self.book.lock();
        self.collect(&mut book, &mut returned);
        book.loans.len()
    }

    /// Takes back what has been returned, and says whether anything is still to come back. The caller
    /// drops what is added to `returned` and `released`.
    pub(super) fn is_needed(
        &self,
        connected: bool,
        returned: &mut Vec<Bytes>,
        released: &mut Vec<Keep>,
    ) -> bool {
        let mut book = self.book.lock();
        book.ended |= !connected;
        self.collect(&mut book, returned);
        !book.ended || self.release(&mut book, released) || !book.loans.is_empty()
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
        let inside = !self.gate().is_empty() && !self.counters.peer_has_gone();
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

    fn collect(&self, book: &mut Book, returned: &mut Vec<Bytes>) {
        let gone = book.ended && !book.loans.is_empty() && self.counters.peer_has_gone();
        let is_back = |loan: &mut Entry| gone || self.counters.read(loan.slot) != loan.counter;
        for loan in book.loans.extract_if(.., is_back) {
            book.lent -= loan.bytes.len();
            book.spare.push((loan.slot, loan.counter.wrapping_add(1)));
            returned.push(loan.bytes);
        }
        book.since_collect = 0;
    }
}

/// A loan that is reserved. Dropping it before it is [`sent`](Self::sent) takes it back.
pub(crate) struct Loan<'a> {
    ledger: Option<&'a Ledger>,
    id: LoanId,
}

impl Loan<'_> {
    pub(crate) fn id(&self) -> LoanId {
        self.id
    }

    pub(crate) fn sent(mut self) {
        self.ledger = None;
    }
}

impl Drop for Loan<'_> {
    fn drop(&mut self) {
        if let Some(ledger) = self.ledger {
            ledger.counters.give_back(self.id.slot);
        }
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
        self.ledger.gate().close();
        if self.writable {
            self.ledger.hold(memory);
        }
    }
}
