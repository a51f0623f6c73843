//! The copy kernel's table, while it is written.

use super::{Piece, Span};

/// Adds the next pieces to a table. It fills the table unless it runs out of them.
pub(crate) type NextPieces<'a> = &'a mut dyn FnMut(&mut Table<'_>);

/// A table's rows are seldom in the cache, and waiting for each takes as long as all the other work on
/// it. So they are fetched this many ahead.
const AHEAD: usize = 64;

/// Takes pieces between offsets in two spans, and lists them between addresses.
pub(crate) struct Table<'a> {
    rows: &'a mut [Piece],
    count: usize,
    longest: usize,
    source: Span,
    target: Span,
}

#[cfg_attr(not(feature = "cuda"), allow(dead_code))]
impl<'a> Table<'a> {
    pub(super) fn new(rows: &'a mut [Piece], [source, target]: [Span; 2]) -> Self {
        Self { rows, count: 0, longest: 0, source, target }
    }

    /// How many more pieces it takes.
    pub(crate) fn room(&self) -> usize {
        self.rows.len() - self.count
    }

    pub(super) fn rows(&self) -> &[Piece] {
        &self.rows[..self.count]
    }

    /// The length of the longest piece.
    pub(super) fn longest(&self) -> usize {
        self.longest
    }
}

/// Panics if a piece overruns its span, or there is no room for it.
impl Extend<Piece> for Table<'_> {
    #[inline]
    fn extend<I: IntoIterator<Item = Piece>>(&mut self, pieces: I) {
        // These stay in registers, where the fields would not.
        let Self { ref mut rows, mut count, mut longest, source, target } = *self;
        for Piece { from, to, len } in pieces {
            let from = source.slice(from..from.wrapping_add(len)).address;
            let to = target.slice(to..to.wrapping_add(len)).address;
            prefetch(rows.as_ptr().wrapping_add(count + AHEAD));
            rows[count] = Piece { from, to, len };
            (count, longest) = (count + 1, longest.max(len));
        }
        (self.count, self.longest) = (count, longest);
    }
}

#[inline]
fn prefetch(_row: *const Piece) {
    #[cfg(target_arch = "x86_64")]
    {
        use std::arch::x86_64::{_MM_HINT_T0, _mm_prefetch};
        // SAFETY: every x86-64 processor has SSE, and a prefetch is a hint that no address can fault.
        unsafe { _mm_prefetch::<_MM_HINT_T0>(_row.cast()) }
    }
}

#[cfg(test)]
mod tests {
    use std::panic::catch_unwind;

    use super::*;

    fn list(pieces: &[(usize, usize, usize)]) -> (Vec<(usize, usize, usize)>, usize, usize) {
        let span = |address, len| Span { address, len, device: None, in_place: true };
        let mut rows = [Piece::default(); 3];
        let mut table = Table::new(&mut rows, [span(1000, 10), span(2000, 20)]);
        for &(from, to, len) in pieces {
            table.extend([Piece { from, to, len }]);
        }
        let rows = table.rows().iter().map(|row| (row.from, row.to, row.len));
        (rows.collect(), table.longest(), table.room())
    }

    #[test]
    fn offsets_become_addresses() {
        let rows = vec![(1003, 2000, 7), (1000, 2018, 2)];
        assert_eq!(list(&[(3, 0, 7), (0, 18, 2)]), (rows, 7, 1));
    }

    #[test]
    fn a_piece_that_overruns_either_span_is_never_listed() {
        let max = usize::MAX;
        for piece in [(4, 0, 7), (0, 19, 2), (11, 0, 0), (max, 0, 2), (0, max, 2), (1, 1, max)] {
            assert!(catch_unwind(|| list(&[piece])).is_err(), "{piece:?}");
        }
    }
}
