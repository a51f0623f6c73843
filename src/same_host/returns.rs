//! Which loans the borrower has returned since the lender last looked, so that finding them does not
//! take longer for the many that it still holds.

use std::sync::atomic::{AtomicU64, Ordering};

/// These first slots get no mark, and the lender looks at them all. Their counters share a cache line,
/// so a peer that holds few loans is spared the two lines that a mark would take.
pub(super) const UNMARKED: u32 = 16;

/// A bit for each slot, and a summary with a bit for each word of those. Both sides map them.
pub(super) struct Returns<'a> {
    summary: &'a [AtomicU64],
    slots: &'a [AtomicU64],
}

impl<'a> Returns<'a> {
    pub(super) fn new(summary: &'a [AtomicU64], slots: &'a [AtomicU64]) -> Self {
        assert_eq!(summary.len() * 64, slots.len());
        Self { summary, slots }
    }

    /// Follows the change to the slot's counter.
    pub(super) fn mark(&self, slot: u32) {
        let word = slot as usize / 64;
        self.slots[word].fetch_or(1 << (slot % 64), Ordering::Release);
        self.summary[word / 64].fetch_or(1 << (word % 64), Ordering::Release);
    }

    /// Clears the marks, and gives their slots. A peer can mark any slot, lent or not.
    pub(super) fn take(self) -> impl Iterator<Item = u32> {
        let words = (0..).zip(self.summary).flat_map(|(index, word)| take_bits(index, word));
        words.flat_map(move |index| take_bits(index, &self.slots[index as usize]))
    }
}

/// Clears the word at `index`, and gives the numbers of the bits that were set.
fn take_bits(index: u32, word: &AtomicU64) -> impl Iterator<Item = u32> + use<> {
    let mut bits = match word.load(Ordering::Relaxed) {
        0 => 0,
        _ => word.swap(0, Ordering::Acquire),
    };
    std::iter::from_fn(move || {
        let lowest = (bits != 0).then(|| bits.trailing_zeros())?;
        bits &= bits - 1;
        Some(index * 64 + lowest)
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_mark_is_taken_once() {
        let words: Vec<_> = (0..130).map(|_| AtomicU64::new(0)).collect();
        let returns = || Returns::new(&words[..2], &words[2..]);
        [8191, 0, 63, 64, 4096, 63].into_iter().for_each(|slot| returns().mark(slot));
        assert_eq!(Vec::from_iter(returns().take()), [0, 63, 64, 4096, 8191]);
        assert_eq!(returns().take().count(), 0);
    }
}
