//! Which parts of a connection's send buffer are in use.
//!
//! The lowest gap that fits is taken, so a peer that keeps up has the same few pages used again and
//! again, and the rest of the buffer never gets any memory.

use std::ops::Range;

use super::counters::Slot;

/// Messages start on their own cache lines.
const ALIGN: usize = 64;

#[derive(Default)]
pub(super) struct SendBuffer {
    /// In order of address.
    used: Vec<Used>,
    /// How much of it has memory.
    reserved: usize,
}

pub(super) struct Used {
    pub(super) range: Range<usize>,
    pub(super) slot: Slot,
    /// The counter's value until the peer has read the message.
    pub(super) counter: u32,
}

impl SendBuffer {
    /// The lowest free range of `len` bytes, in a buffer of `capacity`.
    pub(super) fn find(&self, len: usize, capacity: usize) -> Option<Range<usize>> {
        let mut start = 0;
        for Used { range, .. } in &self.used {
            if start + len <= range.start {
                break;
            }
            start = range.end.next_multiple_of(ALIGN);
        }
        (start + len <= capacity).then_some(start..start + len)
    }

    /// Has `reserve` give memory to what has none before `end`, and says whether it could.
    pub(super) fn grow(&mut self, end: usize, reserve: impl FnOnce(Range<usize>) -> bool) -> bool {
        let grown = end <= self.reserved || reserve(self.reserved..end);
        if grown {
            self.reserved = self.reserved.max(end);
        }
        grown
    }

    /// `used` is from [`find`](Self::find).
    pub(super) fn take(&mut self, used: Used) {
        let place = self.used.partition_point(|other| other.range.start < used.range.start);
        self.used.insert(place, used);
    }

    /// Frees what `is_read`.
    pub(super) fn collect(
        &mut self,
        is_read: impl FnMut(&mut Used) -> bool,
    ) -> impl Iterator<Item = Used> {
        self.used.extract_if(.., is_read)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_lowest_gap_that_fits_is_taken() {
        let mut buffer = SendBuffer::default();
        for (slot, len) in [100, 200, 100].into_iter().enumerate() {
            let range = buffer.find(len, 600).unwrap();
            buffer.take(Used { range, slot: Slot::new(slot as u32).unwrap(), counter: 0 });
        }
        assert_eq!(buffer.find(100, 600), None);
        assert_eq!(buffer.collect(|used| used.slot.number() == 1).count(), 1);
        assert_eq!(buffer.find(256, 600), Some(128..384));
        assert_eq!(buffer.find(257, 600), None);
        assert_eq!(buffer.find(257, 1000), Some(512..769));
    }
}
