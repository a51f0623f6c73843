//! Lending host memory to a process on the same host.
//!
//! Shareable slabs are anonymous files, which a borrower opens through `/proc` and maps read-only.
//! Each connection also shares a ledger: one counter per loan, which the borrower advances when it
//! drops the view. So a loan is returned without a message, even after the connection has gone. The
//! borrower holds a file lock on the ledger, which tells the lender when it has died. The last counter
//! is the [`Gate`] for direct copies.

use std::fs::{File, OpenOptions};
use std::io;
use std::os::fd::AsRawFd;
use std::os::unix::fs::MetadataExt;
use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering};

use bytes::Bytes;
use memmap2::{Mmap, MmapRaw};
use parking_lot::Mutex;
use rustix::fs::{FallocateFlags, MemfdFlags, SealFlags};

use super::Keep;
use super::arena::Arena;
use super::gate::Gate;

const SLOTS: usize = 16384;
/// The most loans that one peer can hold.
const MOST_LOANS: usize = SLOTS - 1;
const LEDGER_LEN: usize = SLOTS * size_of::<AtomicU32>();
/// Returned loans are looked for at least once in this many.
const COLLECT_EVERY: usize = 32;
/// A borrower keeps about this many unused slabs mapped.
const MAPPINGS_KEPT: usize = 16;

/// Names an open file of a known process.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct FileId {
    /// The descriptor in that process.
    pub descriptor: u32,
    /// Tells the file from a later one with the same descriptor.
    pub inode: u64,
}

/// What a borrower needs in order to find and return a loan.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct LoanId {
    /// Its counter in the ledger.
    pub slot: u32,
    /// The file that holds it.
    pub slab: FileId,
    /// Where it starts in that file.
    pub offset: usize,
}

/// A pool's ledgers. They outlive their connections for as long as a peer holds a view.
#[derive(Default)]
pub(super) struct Ledgers(Mutex<Vec<Arc<Ledger>>>);

impl Ledgers {
    pub(super) fn open(&self, arena: Arc<Arena>, cap: usize) -> io::Result<Arc<Ledger>> {
        let (file, id, map) = create_file(LEDGER_LEN)?;
        let counters = Counters { map, file };
        let ledger = Arc::new(Ledger { counters, id, arena, cap, book: Mutex::default() });
        ORPHANS.collect();
        self.collect();
        self.0.lock().push(ledger.clone());
        Ok(ledger)
    }

    /// Gives the pool back whatever its borrowers have returned.
    pub(super) fn collect(&self) {
        let (mut returned, mut released) = (Vec::new(), Vec::new());
        self.0.lock().retain(|ledger| {
            let connected = Arc::strong_count(ledger) > 1;
            let mut book = ledger.book.lock();
            book.ended |= !connected;
            ledger.collect(&mut book, &mut returned);
            !book.ended || ledger.release(&mut book, &mut released) || !book.loans.is_empty()
        });
    }
}

/// The ledgers of pools that have gone. Their loans stay pinned, since whoever shares a lent buffer's
/// owner could otherwise take it back and write to it.
static ORPHANS: Ledgers = Ledgers(Mutex::new(Vec::new()));

impl Drop for Ledgers {
    fn drop(&mut self) {
        if !self.0.get_mut().is_empty() {
            ORPHANS.0.lock().append(self.0.get_mut());
            ORPHANS.collect();
        }
    }
}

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
        Some(Loan { ledger: Some(self), note: LoanId { slot, slab, offset } })
    }

    pub(crate) fn outstanding(&self) -> usize {
        let mut returned = Vec::new();
        let mut book = self.book.lock();
        self.collect(&mut book, &mut returned);
        book.loans.len()
    }

    pub(super) fn gate(&self) -> Gate<'_> {
        self.counters.gate()
    }

    /// Keeps `memory` until the peer has come out of the gate, which is closed.
    pub(super) fn hold(&self, memory: Keep) {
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
        let counters = self.counters.all();
        let is_back = |loan: &mut Entry| {
            gone || counters[loan.slot as usize].load(Ordering::Acquire) != loan.counter
        };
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
    pub(crate) note: LoanId,
}

impl Loan<'_> {
    pub(crate) fn sent(mut self) {
        self.ledger = None;
    }
}

impl Drop for Loan<'_> {
    fn drop(&mut self) {
        if let Some(ledger) = self.ledger {
            ledger.counters.give_back(self.note.slot);
        }
    }
}

/// The receiving side of a [`Ledger`].
pub(crate) struct Borrower {
    lender: u32,
    counters: Arc<Counters>,
    slabs: Vec<(FileId, Arc<Mmap>)>,
}

impl Borrower {
    pub(crate) fn open(lender: u32, ledger: FileId) -> io::Result<Self> {
        let file = open_file(lender, ledger, true)?;
        file.try_lock_shared()?;
        let map = MmapRaw::map_raw(&file)?;
        if map.len() != LEDGER_LEN {
            return Err(io::Error::other("the ledger has the wrong size"));
        }
        Ok(Self { lender, counters: Arc::new(Counters { map, file }), slabs: Vec::new() })
    }

    /// The lender's process and ledger.
    pub(super) fn lender(&self) -> (u32, Arc<Counters>) {
        (self.lender, self.counters.clone())
    }

    /// The lent bytes, in place. Dropping the last clone returns the loan.
    pub(crate) fn view(&mut self, note: LoanId, len: usize) -> io::Result<Bytes> {
        let slab = self.slab(note.slab)?;
        let range = note.offset..note.offset.saturating_add(len);
        if note.slot as usize >= SLOTS || range.end > slab.len() {
            return Err(io::Error::other("the loan is out of bounds"));
        }
        let counters = self.counters.clone();
        Ok(Bytes::from_owner(View { slab, range, counters, slot: note.slot }))
    }

    fn slab(&mut self, id: FileId) -> io::Result<Arc<Mmap>> {
        if let Some((_, slab)) = self.slabs.iter().find(|(known, _)| *known == id) {
            return Ok(slab.clone());
        }
        // A descriptor with a new file shows that the lender has released the old one.
        let crowded = self.slabs.len() >= MAPPINGS_KEPT;
        self.slabs.retain(|(known, slab)| {
            known.descriptor != id.descriptor && (!crowded || Arc::strong_count(slab) > 1)
        });
        // SAFETY: the file is sealed against shrinking, and views cover only what the lender has
        // frozen and leaves alone until the loan is returned. That much is trusted of a peer.
        let slab = Arc::new(unsafe { Mmap::map(&open_file(self.lender, id, false)?) }?);
        self.slabs.push((id, slab.clone()));
        Ok(slab)
    }
}

struct View {
    slab: Arc<Mmap>,
    range: std::ops::Range<usize>,
    counters: Arc<Counters>,
    slot: u32,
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
        self.counters.give_back(self.slot);
    }
}

pub(super) struct Counters {
    map: MmapRaw,
    file: File,
}

impl Counters {
    fn all(&self) -> &[AtomicU32] {
        // SAFETY: the mapping is page-aligned and `LEDGER_LEN` long, its file cannot shrink, and
        // both processes reach it only through atomics.
        unsafe { std::slice::from_raw_parts(self.map.as_ptr().cast(), SLOTS) }
    }

    pub(super) fn gate(&self) -> Gate<'_> {
        Gate(&self.all()[MOST_LOANS])
    }

    /// For the lender to ask.
    fn peer_has_gone(&self) -> bool {
        self.file.try_lock().is_ok()
    }

    fn give_back(&self, slot: u32) {
        // A slot has one holder at a time, so this needs no atomic addition.
        let counter = &self.all()[slot as usize];
        counter.store(counter.load(Ordering::Relaxed).wrapping_add(1), Ordering::Release);
    }
}

/// Makes and maps an anonymous file. It has no name, so nothing is left when its users die.
pub(super) fn create_file(len: usize) -> io::Result<(File, FileId, MmapRaw)> {
    // Passing this limit would raise a signal, not an error.
    let limit = rustix::process::getrlimit(rustix::process::Resource::Fsize).current;
    if limit.is_some_and(|limit| len as u64 > limit) {
        return Err(io::ErrorKind::FileTooLarge.into());
    }
    let flags = MemfdFlags::CLOEXEC | MemfdFlags::ALLOW_SEALING;
    let file = File::from(rustix::fs::memfd_create("ucx-comm", flags)?);
    // Reserved now, so that a lack of room cannot become a bus error later.
    rustix::io::retry_on_intr(|| {
        rustix::fs::fallocate(&file, FallocateFlags::empty(), 0, len as u64)
    })?;
    rustix::fs::fcntl_add_seals(&file, SealFlags::SHRINK | SealFlags::GROW | SealFlags::SEAL)?;
    let id = FileId { descriptor: file.as_raw_fd() as u32, inode: file.metadata()?.ino() };
    let map = MmapRaw::map_raw(&file)?;
    Ok((file, id, map))
}

fn open_file(process: u32, id: FileId, write: bool) -> io::Result<File> {
    let path = format!("/proc/{process}/fd/{}", id.descriptor);
    let file = OpenOptions::new().read(true).write(write).open(path)?;
    if file.metadata()?.ino() != id.inode
        || !rustix::fs::fcntl_get_seals(&file)?.contains(SealFlags::SHRINK)
    {
        return Err(io::Error::other("the descriptor names another file"));
    }
    Ok(file)
}
