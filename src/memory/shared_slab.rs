//! A slab of the shared pool: a file that peers map, and that a forked child would share too.

use std::cell::Cell;
use std::collections::BTreeMap;
use std::fs::File;
use std::io;
use std::mem::ManuallyDrop;
use std::os::fd::{AsRawFd, BorrowedFd, RawFd};
use std::sync::{Mutex, MutexGuard, Once, PoisonError};

use memmap2::MmapRaw;
use rustix::fs::FallocateFlags;
use rustix::mm::{self, MapFlags, ProtFlags};

use super::shared_file;
use crate::protocol::FileId;

/// The length and file of the slab at each address.
type Slabs = BTreeMap<usize, (usize, RawFd)>;

/// The standard lock, which a forked child can release whoever was waiting for it.
static SLABS: Mutex<Slabs> = Mutex::new(BTreeMap::new());

thread_local! {
    /// Holds the lock while this thread forks.
    static FORKING: Cell<Option<ManuallyDrop<MutexGuard<'static, Slabs>>>> = const { Cell::new(None) };
}

/// It is dropped once no part of it is in use or on loan, and only in the process that made it.
pub(super) struct SharedSlab {
    file: File,
    map: MmapRaw,
}

impl SharedSlab {
    pub(super) fn new(len: usize) -> io::Result<(Self, FileId)> {
        static WATCHING: Once = Once::new();
        WATCHING.call_once(|| {
            // SAFETY: the handlers are plain functions.
            unsafe { libc::pthread_atfork(Some(before_fork), Some(in_parent), Some(in_child)) };
        });
        let (file, id, map) = shared_file::create(len, len)?;
        slabs().insert(map.as_mut_ptr().expose_provenance(), (len, file.as_raw_fd()));
        Ok((Self { file, map }, id))
    }

    pub(super) fn as_ptr(&self) -> *mut u8 {
        self.map.as_mut_ptr()
    }
}

impl Drop for SharedSlab {
    fn drop(&mut self) {
        slabs().remove(&self.as_ptr().addr());
        // Borrowers keep their mappings, which would keep the memory.
        let hole = FallocateFlags::PUNCH_HOLE | FallocateFlags::KEEP_SIZE;
        let len = self.map.len() as u64;
        let _ = rustix::io::retry_on_intr(|| rustix::fs::fallocate(&self.file, hole, 0, len));
    }
}

fn slabs() -> MutexGuard<'static, Slabs> {
    SLABS.lock().unwrap_or_else(PoisonError::into_inner)
}

extern "C" fn before_fork() {
    FORKING.set(Some(ManuallyDrop::new(slabs())));
}

extern "C" fn in_parent() {
    drop(FORKING.take().map(ManuallyDrop::into_inner));
}

/// Makes the child's mappings private, so that what it writes to a buffer stays out of the parent's.
extern "C" fn in_child() {
    let Some(mut slabs) = FORKING.take().map(ManuallyDrop::into_inner) else { return };
    for (&address, &(len, file)) in slabs.iter() {
        let start = std::ptr::with_exposed_provenance_mut(address);
        let flags = MapFlags::PRIVATE | MapFlags::FIXED | MapFlags::NORESERVE;
        let access = ProtFlags::READ | ProtFlags::WRITE;
        // SAFETY: a slab in the list has its file open and mapped there. The child has no other
        // thread, and the new mapping shows the same bytes at the same addresses, until the parent
        // changes them: the caller of `fork` answers for that, as the docs say.
        let _ = unsafe { mm::mmap(start, len, access, flags, BorrowedFd::borrow_raw(file), 0) };
    }
    // The child may close the files before it forks in its turn. It may not free memory here.
    std::mem::forget(std::mem::take(&mut *slabs));
}
