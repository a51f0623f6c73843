//! A gate for each grant that a peer has attached to, in a file that both map.
//!
//! As with a connection's [`Gate`](super::gate::Gate), a reader looks afterwards and a writer counts
//! itself in beforehand. But these are used again: a gate's word holds a serial number above its count of
//! writers, and closing the gate advances that.

use std::fs::File;
use std::io;
use std::sync::Arc;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicU64, fence};
use std::time::Duration;

use memmap2::MmapRaw;
use parking_lot::Mutex;
use rustix::time::{ClockId, clock_gettime};

use crate::memory::shared_file;
use crate::protocol::FileId;
use crate::protocol::one_sided::{GateId, Refusal};
use crate::{Result, error};

const GATES: usize = 1 << 18;
const LEN: usize = GATES * size_of::<Words>();
const PAGE: usize = 4096;
const WRITER_BITS: u32 = 24;

/// A moment, in nanoseconds of the monotonic clock that the processes of one host share.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Deadline(u64);

impl Deadline {
    pub(crate) const NEVER: Self = Self(u64::MAX);

    pub(crate) fn now() -> Self {
        let time = clock_gettime(ClockId::Monotonic);
        Self(time.tv_sec as u64 * 1_000_000_000 + time.tv_nsec as u64)
    }

    pub(crate) fn after(self, time: Duration) -> Self {
        Self(self.0.saturating_add(time.as_nanos().try_into().unwrap_or(u64::MAX)))
    }

    /// `None` if it never comes.
    pub(crate) fn left(self) -> Option<Duration> {
        (self != Self::NEVER).then(|| Duration::from_nanos(self.0.saturating_sub(Self::now().0)))
    }

    pub(crate) fn has_passed(self) -> bool {
        self.left() == Some(Duration::ZERO)
    }
}

#[repr(C)]
struct Words {
    state: AtomicU64,
    deadline: AtomicU64,
}

/// The first gate is no grant's. Its state is set once the connection has ended.
struct Table(MmapRaw);

impl Table {
    fn words(&self, index: usize) -> &Words {
        assert!(index < GATES);
        // SAFETY: the mapping is page-aligned and `LEN` long, its file cannot shrink, and both processes
        // reach it only through atomics.
        unsafe { &*self.0.as_ptr().cast::<Words>().add(index) }
    }
}

/// The gates to this process's grants, for one peer.
pub(crate) struct OwnGates {
    table: Table,
    file: File,
    id: FileId,
    /// The gates that are free again, and how many have ever been used.
    spare: Mutex<(Vec<usize>, usize)>,
}

impl OwnGates {
    pub(crate) fn create() -> io::Result<Arc<Self>> {
        let (file, id, map) = shared_file::create(LEN, PAGE)?;
        Ok(Arc::new(Self { table: Table(map), file, id, spare: Mutex::new((Vec::new(), 1)) }))
    }

    /// `None` if there is no room for another.
    pub(crate) fn open(self: &Arc<Self>, deadline: Deadline) -> Option<OwnGate> {
        let (spare, used) = &mut *self.spare.lock();
        let index = spare.pop().or_else(|| {
            let start = Some(*used).filter(|&used| used < GATES)? * size_of::<Words>();
            if start.is_multiple_of(PAGE) {
                shared_file::reserve(&self.file, start..start + PAGE).ok()?;
            }
            Some(std::mem::replace(used, *used + 1))
        })?;
        let serial = self.table.words(index).state.load(SeqCst) >> WRITER_BITS;
        let gate = OwnGate { gates: self.clone(), index, serial };
        gate.set_deadline(deadline);
        Some(gate)
    }

    /// Tells the peer why its gates are about to close.
    pub(crate) fn end(&self) {
        self.table.words(0).state.store(1, SeqCst);
    }
}

/// Dropping it closes it.
pub(crate) struct OwnGate {
    gates: Arc<OwnGates>,
    index: usize,
    serial: u64,
}

impl OwnGate {
    pub(crate) fn id(&self) -> GateId {
        GateId { file: self.gates.id, index: self.index, serial: self.serial }
    }

    pub(crate) fn set_deadline(&self, deadline: Deadline) {
        self.words().deadline.store(deadline.0, SeqCst);
    }

    /// Closes it, if it is open, and says whether every writer has come out.
    pub(crate) fn close(&self) -> bool {
        let state = &self.words().state;
        let is_open = |word: u64| word >> WRITER_BITS == self.serial;
        let advance = |word: u64| is_open(word).then(|| word.wrapping_add(1 << WRITER_BITS));
        let (Ok(word) | Err(word)) = state.fetch_update(SeqCst, SeqCst, advance);
        fence(SeqCst);
        word.is_multiple_of(1 << WRITER_BITS)
    }

    fn words(&self) -> &Words {
        self.gates.table.words(self.index)
    }
}

impl Drop for OwnGate {
    fn drop(&mut self) {
        if self.close() {
            self.gates.spare.lock().0.push(self.index);
        }
    }
}

/// The gates to a peer's grants.
pub(crate) struct PeerGates {
    table: Arc<Table>,
    id: FileId,
}

impl PeerGates {
    pub(crate) fn open(process: u32, id: FileId) -> io::Result<Self> {
        let map = MmapRaw::map_raw(&shared_file::open(process, id, true)?)?;
        if map.len() != LEN {
            return Err(io::Error::other("the file of gates has the wrong size"));
        }
        Ok(Self { table: Arc::new(Table(map)), id })
    }

    pub(crate) fn gate(&self, GateId { file, index, serial }: GateId) -> Option<PeerGate> {
        let exists = file == self.id && (1..GATES).contains(&index);
        exists.then(|| PeerGate { table: self.table.clone(), index, serial })
    }
}

#[derive(Clone)]
pub(crate) struct PeerGate {
    table: Arc<Table>,
    index: usize,
    serial: u64,
}

impl PeerGate {
    /// Fails unless a copy may start.
    pub(crate) fn check(&self) -> Result<()> {
        let has_expired = Deadline(self.words().deadline.load(SeqCst)).has_passed();
        self.confirm()?;
        if has_expired { Err(Refusal::Expired.into()) } else { Ok(()) }
    }

    /// Fails if the memory may have changed hands before the reads up to here.
    pub(crate) fn confirm(&self) -> Result<()> {
        fence(SeqCst);
        if self.is_open(self.words().state.load(SeqCst)) { Ok(()) } else { Err(self.closed()) }
    }

    /// The owner keeps the memory until the result is dropped, or this process has exited.
    pub(crate) fn enter(&self) -> Result<Writing> {
        self.check()?;
        let enter = |word: u64| self.is_open(word).then(|| word.wrapping_add(1));
        self.words().state.fetch_update(SeqCst, Relaxed, enter).map_err(|_| self.closed())?;
        Ok(Writing(self.clone()))
    }

    fn is_open(&self, word: u64) -> bool {
        word >> WRITER_BITS == self.serial
    }

    fn closed(&self) -> crate::Error {
        match self.table.words(0).state.load(SeqCst) {
            0 => Refusal::Revoked.into(),
            _ => error!(ConnectionLost, "the grant's owner has ended the connection"),
        }
    }

    fn words(&self) -> &Words {
        self.table.words(self.index)
    }
}

pub(crate) struct Writing(PeerGate);

impl Drop for Writing {
    fn drop(&mut self) {
        self.0.words().state.fetch_sub(1, SeqCst);
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::ErrorKind;

    #[test]
    fn a_gate_is_used_again_only_once_its_writers_are_out() {
        let own = OwnGates::create().unwrap();
        let first = own.open(Deadline::NEVER).unwrap();
        let peer = PeerGates::open(std::process::id(), first.id().file).unwrap();
        let (stale, index) = (peer.gate(first.id()).unwrap(), first.id().index);
        let writing = stale.enter().unwrap();
        assert!(!first.close() && !first.close());
        assert_eq!(stale.enter().err().unwrap().kind(), ErrorKind::Revoked);
        drop(writing);
        assert!(first.close());
        drop(first);

        let second = own.open(Deadline::now()).unwrap();
        assert_eq!(second.id().index, index);
        assert_eq!(stale.check().unwrap_err().kind(), ErrorKind::Revoked);
        let gate = peer.gate(second.id()).unwrap();
        assert_eq!(gate.check().unwrap_err().kind(), ErrorKind::Expired);
        second.set_deadline(Deadline::NEVER);
        let _writing = gate.enter().unwrap();
        drop(second);
        assert_ne!(own.open(Deadline::NEVER).unwrap().id().index, index);
    }
}
