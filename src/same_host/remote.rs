//! Having the kernel copy straight between our memory and that of another process on this host.

use std::hash::{BuildHasher, RandomState};
use std::io;
use std::ops::Range;
use std::ptr::without_provenance_mut;
use std::sync::Arc;

use libc::iovec;
use parking_lot::Mutex;
use rustix::mm::{self, Advice, MapFlags, ProtFlags};
use smallvec::{SmallVec, smallvec};

use super::borrower::Borrower;
use super::counters::Counters;
use crate::memory::{Layout, Piece, Region, Span};
use crate::process::fork::Origin;
use crate::protocol::MapEntry;

/// The most entries that one system call takes.
const MOST_ENTRIES: usize = libc::UIO_MAXIOV as usize;

/// The address of a page that holds nothing, or zero if none could be had.
///
/// A process id can pass to another process while a peer is on its way into a copy. So each copy
/// touches this page first, in the same system call, and its address is random: in any other process
/// the call fails there, having done nothing.
pub(crate) fn guard_page() -> usize {
    // A forked child does not inherit the page. It makes a context only if none was in use at the fork,
    // so it does not find this locked.
    static GUARD_PAGE: Mutex<Option<(Origin, usize)>> = Mutex::new(None);
    let mut known = GUARD_PAGE.lock();
    known.take_if(|(origin, _)| origin.is_inherited());
    let (_, address) = known.get_or_insert_with(|| {
        let wish = without_provenance_mut(RandomState::new().hash_one(()) as usize >> 18 & !0xffff);
        let access = ProtFlags::READ | ProtFlags::WRITE;
        // SAFETY: the address is only a hint, so nothing is replaced, and the page is never used.
        let page = unsafe {
            mm::mmap_anonymous(wish, 1, access, MapFlags::PRIVATE)
                .and_then(|page| mm::madvise(page, 1, Advice::LinuxDontFork).map(|()| page))
        };
        (Origin::here(), page.map_or(0, <*mut _>::addr))
    });
    *address
}

/// A process on this host, and the gate to its memory.
#[derive(Clone)]
pub(crate) struct Remote {
    process: libc::pid_t,
    guard_page: usize,
    counters: Arc<Counters>,
}

#[derive(Clone, Copy)]
enum Way {
    Read,
    Write,
}

impl Remote {
    /// Fails if the kernel does not let this process reach the lender's memory.
    pub(crate) fn open(borrower: &Borrower, guard_page: usize) -> io::Result<Self> {
        let (process, counters) = borrower.lender();
        let remote = Self { process: process.cast_signed(), guard_page, counters };
        Call::new(&remote, Way::Read).make()?;
        Call::new(&remote, Way::Write).make()?;
        Ok(remote)
    }

    /// Fills `range` of `into`, a destination, from the peer's memory.
    pub(crate) fn read(
        &self,
        into: &Layout,
        theirs: &[MapEntry],
        range: Range<usize>,
    ) -> io::Result<()> {
        let copied = self.counters.gate().read(|| self.copy(Way::Read, into, theirs, range));
        copied.unwrap_or(Err(io::ErrorKind::ConnectionAborted.into()))
    }

    /// Copies `range` of `from` to the peer's memory.
    pub(crate) fn write(
        &self,
        from: &Layout,
        theirs: &[MapEntry],
        range: Range<usize>,
    ) -> io::Result<()> {
        let copied = self.counters.gate().write(|| self.copy(Way::Write, from, theirs, range));
        copied.unwrap_or(Err(io::ErrorKind::ConnectionAborted.into()))
    }

    /// Copies `pieces` from the peer's memory at `address` to `into`, a destination. The caller sees to
    /// the gate.
    pub(crate) fn get(&self, into: &Region, address: usize, pieces: &[Piece]) -> io::Result<()> {
        let spans = pieces.iter().map(|&Piece { from, to, len }| (to, address + from, len));
        self.copy_pieces(Way::Read, into, spans)
    }

    /// The reverse.
    pub(crate) fn put(&self, from: &Region, address: usize, pieces: &[Piece]) -> io::Result<()> {
        let spans = pieces.iter().map(|&Piece { from, to, len }| (from, address + to, len));
        self.copy_pieces(Way::Write, from, spans)
    }

    /// Each piece is an offset in `ours`, an address of the peer's, and a length.
    fn copy_pieces(
        &self,
        way: Way,
        ours: &Region,
        pieces: impl Iterator<Item = (usize, usize, usize)>,
    ) -> io::Result<()> {
        let mut call = Call::new(self, way);
        for (offset, address, len) in pieces {
            call.add(self, ours.span().slice(offset..offset + len), address)?;
        }
        call.make()
    }

    /// Copies the bytes of `range` that both sides have a place for. `theirs` are in order.
    fn copy(
        &self,
        way: Way,
        ours: &Layout,
        theirs: &[MapEntry],
        range: Range<usize>,
    ) -> io::Result<()> {
        let mut call = Call::new(self, way);
        let first = theirs.partition_point(|entry| entry.offset + entry.len <= range.start);
        for entry in theirs[first..].iter().take_while(|entry| entry.offset < range.end) {
            let part = entry.offset.max(range.start)..range.end.min(entry.offset + entry.len);
            let address = entry.address + (part.start - entry.offset);
            for (offset, span) in ours.within(part) {
                call.add(self, span, address + offset)?;
            }
        }
        if call.len == 0 { Ok(()) } else { call.make() }
    }
}

/// The arguments of one system call. Each list starts with the visit to the guard page.
struct Call {
    process: libc::pid_t,
    way: Way,
    ours: SmallVec<[iovec; 2]>,
    theirs: SmallVec<[iovec; 2]>,
    len: usize,
}

impl Call {
    fn new(remote: &Remote, way: Way) -> Self {
        let guard_page = iovec { iov_base: without_provenance_mut(remote.guard_page), iov_len: 1 };
        let (ours, theirs) = (smallvec![guard_page], smallvec![guard_page]);
        Self { process: remote.process, way, ours, theirs, len: 0 }
    }

    /// Makes the call first, if it is full.
    #[inline]
    fn add(&mut self, remote: &Remote, ours: Span, theirs: usize) -> io::Result<()> {
        let Span { len, device: None, .. } = ours else {
            return Err(io::ErrorKind::Unsupported.into());
        };
        if self.ours.len().max(self.theirs.len()) == MOST_ENTRIES {
            std::mem::replace(self, Self::new(remote, self.way)).make()?;
        }
        self.ours.push(iovec { iov_base: ours.as_ptr().cast(), iov_len: len });
        // The kernel pins each of the peer's entries by itself, so neighbours are merged.
        match self.theirs[1..].last_mut() {
            Some(last) if last.iov_base.addr() + last.iov_len == theirs => last.iov_len += len,
            _ => self.theirs.push(iovec { iov_base: without_provenance_mut(theirs), iov_len: len }),
        }
        self.len += len;
        Ok(())
    }

    fn make(mut self) -> io::Result<()> {
        let mut byte = 0u8;
        self.ours[0].iov_base = (&raw mut byte).cast();
        let copy = match self.way {
            Way::Read => libc::process_vm_readv,
            Way::Write => libc::process_vm_writev,
        };
        let Self { process, ours, theirs, .. } = &self;
        // SAFETY: our entries are `byte` and parts of live memory on the host, which for a read is a
        // destination. The peer keeps its entries until it has our verdict or has closed their gate.
        let copied = unsafe {
            copy(*process, ours.as_ptr(), ours.len() as _, theirs.as_ptr(), theirs.len() as _, 0)
        };
        match usize::try_from(copied) {
            Ok(copied) if copied == 1 + self.len => Ok(()),
            Ok(_) => Err(io::Error::from_raw_os_error(libc::EFAULT)),
            Err(_) => Err(io::Error::last_os_error()),
        }
    }
}
