//! Taking back memory that a peer has been invited to copy from or to.
//!
//! The kernel lets the peer in whatever we do, so the two agree through a word that both map. A reader
//! looks at it afterwards, and distrusts what it read if the gate has closed. A writer counts itself
//! in beforehand, and the owner keeps the memory until it has come out or died.

use std::sync::atomic::{AtomicU32, Ordering, fence};

const CLOSED: u32 = 1;
const WRITER: u32 = 2;

/// Guards one side's memory for one connection. Once closed, it never opens.
pub(super) struct Gate<'a>(&'a AtomicU32);

impl<'a> Gate<'a> {
    pub(super) fn new(word: &'a AtomicU32) -> Self {
        Self(word)
    }

    /// `None` if the memory may have changed before `read` was done with it.
    pub(super) fn read<T>(&self, read: impl FnOnce() -> T) -> Option<T> {
        let output = read();
        fence(Ordering::SeqCst);
        (self.0.load(Ordering::Relaxed) & CLOSED == 0).then_some(output)
    }

    /// `None`, without a call of `write`, if the gate is closed.
    pub(super) fn write<T>(&self, write: impl FnOnce() -> T) -> Option<T> {
        let enter = |word: u32| (word & CLOSED == 0).then(|| word.wrapping_add(WRITER));
        self.0.fetch_update(Ordering::SeqCst, Ordering::Relaxed, enter).ok()?;
        let output = write();
        self.0.fetch_sub(WRITER, Ordering::SeqCst);
        Some(output)
    }

    pub(super) fn is_empty(&self) -> bool {
        self.0.load(Ordering::Acquire) < WRITER
    }

    pub(super) fn close(&self) {
        self.0.fetch_or(CLOSED, Ordering::SeqCst);
        fence(Ordering::SeqCst);
    }
}
