//! From offsets in a grant to offsets in its owner's buffer, and pairing those with our own.

use std::sync::Arc;

use crate::memory::{Cursor, PageList, Piece};
use crate::transfer::Direction;

/// The pages that a grant covers. Its offsets run through them end to end.
pub(super) struct PageIndex {
    pages: PageList,
    len: usize,
    lookup: Lookup,
}

enum Lookup {
    /// All pages are of this size.
    Size(usize),
    /// The grant's offset at the end of each.
    Ends(Vec<usize>),
}

impl PageIndex {
    pub(super) fn new(pages: PageList) -> Arc<Self> {
        let lens = || pages.iter().map(|&(_, len)| len);
        let add = |end: &mut usize, len| {
            *end += len;
            Some(*end)
        };
        let lookup = match lens().next() {
            Some(size @ 1..) if lens().all(|len| len == size) => Lookup::Size(size),
            _ => Lookup::Ends(lens().scan(0, add).collect()),
        };
        Arc::new(Self { len: lens().sum(), pages, lookup })
    }

    pub(super) fn len(&self) -> usize {
        self.len
    }

    /// The page that holds `offset`, which is within the grant, and what is left of it from there.
    #[inline]
    fn find(&self, offset: usize) -> (usize, usize) {
        match &self.lookup {
            Lookup::Size(size) => (offset / size, size - offset % size),
            Lookup::Ends(ends) => {
                let page = ends.partition_point(|&end| end <= offset);
                (page, ends[page] - offset)
            }
        }
    }
}

/// Goes through ranges that lie within a grant, as offsets in its owner's buffer.
#[derive(Clone)]
pub(super) struct Walk {
    ranges: Cursor,
    index: Option<Arc<PageIndex>>,
}

impl Walk {
    pub(super) fn new(ranges: Cursor, index: Option<Arc<PageIndex>>) -> Self {
        Self { ranges, index }
    }

    /// The offset and length of the next bytes that lie together, up to `most` of them.
    #[inline(always)]
    pub(super) fn next(&mut self, most: usize) -> Option<(usize, usize)> {
        let (offset, len) = self.ranges.peek().filter(|_| most > 0)?;
        let (offset, room) = self.index.as_ref().map_or((offset, len), |index| {
            let (page, left) = index.find(offset);
            (index.pages[page].0 + index.pages[page].1 - left, left)
        });
        let len = len.min(room).min(most);
        self.ranges.advance(len);
        Some((offset, len))
    }

    /// Like [`Cursor::run`], for the ranges or for the pages in one, and how many bytes that holds for.
    #[inline]
    fn run(&mut self) -> (&[(usize, usize)], usize, usize) {
        let Some(index) = &self.index else {
            let (list, shift) = self.ranges.run();
            return (list, shift, usize::MAX);
        };
        match self.ranges.peek().map(|(offset, len)| (index.find(offset), len)) {
            Some(((page, left), len)) if left == index.pages[page].1 => {
                (&index.pages[page..], 0, len)
            }
            _ => (&[], 0, 0),
        }
    }

    #[inline]
    fn skip(&mut self, count: usize, len: usize) {
        if self.index.is_some() { self.ranges.advance(len) } else { self.ranges.skip(count, len) }
    }
}

/// The copies that a get or a put comes to.
#[derive(Clone)]
pub(super) struct Pieces {
    direction: Direction,
    ours: Cursor,
    theirs: Walk,
}

impl Pieces {
    /// `theirs` has at least as many bytes as `ours`.
    pub(super) fn new(direction: Direction, ours: Cursor, theirs: Walk) -> Self {
        Self { direction, ours, theirs }
    }

    /// Goes on with other memory at our end.
    pub(super) fn refill(&mut self, ours: Cursor) {
        self.ours = ours;
    }

    pub(super) fn left(&self) -> usize {
        self.ours.left()
    }

    /// The next pieces, up to `count` of them and `bytes` in all.
    pub(super) fn step(&mut self, (count, mut bytes): (usize, usize)) -> Vec<Piece> {
        let mut step = Vec::new();
        self.fill(count, &mut bytes, &mut step);
        step
    }

    /// Adds up to `room` more pieces to `list`, takes their bytes from `budget`, and says how many.
    pub(super) fn fill(
        &mut self,
        room: usize,
        budget: &mut usize,
        list: &mut impl Extend<Piece>,
    ) -> usize {
        let (mut count, puts) = (0, self.direction == Direction::Send);
        let piece = move |ours, theirs, len| {
            let (from, to) = if puts { (ours, theirs) } else { (theirs, ours) };
            Piece { from, to, len }
        };
        loop {
            // Pages of one size on both sides, which is the usual case, need no cutting.
            let (ours, our_shift) = self.ours.run();
            let (theirs, their_shift, most) = self.theirs.run();
            let (most, mut paired, mut bytes) = (most.min(*budget).min(self.ours.left()), 0, 0);
            let pairs = ours[..ours.len().min(room - count)].iter().zip(theirs);
            list.extend(pairs.map_while(|(&(here, len), &(there, size))| {
                if len != size || len == 0 || len > most - bytes {
                    return None;
                }
                (paired, bytes) = (paired + 1, bytes + len);
                Some(piece(here + our_shift, there + their_shift, len))
            }));
            self.ours.skip(paired, bytes);
            self.theirs.skip(paired, bytes);
            (count, *budget) = (count + paired, *budget - bytes);

            let Some((here, len)) = self.ours.peek().filter(|_| count < room) else {
                return count;
            };
            let Some((there, len)) = self.theirs.next(len.min(*budget)) else { return count };
            self.ours.advance(len);
            list.extend([piece(here, there, len)]);
            (count, *budget) = (count + 1, *budget - len);
        }
    }
}

#[cfg(test)]
mod tests {
    use proptest::collection::vec;
    use proptest::prelude::*;

    use super::*;

    fn bytes(list: &[(usize, usize)]) -> Vec<usize> {
        list.iter().flat_map(|&(offset, len)| offset..offset + len).collect()
    }

    proptest! {
        #[test]
        fn pieces_pair_each_byte_with_its_own(
            pages in proptest::option::of(vec((0..99usize, prop_oneof![9 => Just(2), 1 => 0..4usize]), 30..40)),
            ranges in vec((0..20usize, prop_oneof![Just(2), 0..20usize]), 0..9),
            ours in vec((0..99usize, prop_oneof![9 => Just(2), 1 => 0..4usize]), 0..30),
            step in (1..20usize, 1..30usize),
        ) {
            let granted = pages.as_deref().map_or_else(|| Vec::from_iter(0..40), bytes);
            prop_assume!(granted.len() >= 40);
            let theirs = bytes(&ranges).into_iter().map(|offset| granted[offset]);
            let expected = Vec::from_iter(theirs.zip(bytes(&ours)));

            let index = pages.map(|pages| PageIndex::new(pages.into()));
            let theirs = Walk::new(Cursor::new(ranges.into(), expected.len()), index);
            let mut pieces = Pieces::new(Direction::Receive, Cursor::new(ours.into(), expected.len()), theirs);
            let mut found = Vec::new();
            while pieces.left() > 0 {
                let (some, before) = (pieces.step(step), found.len());
                found.extend(some.iter().flat_map(|one| (one.from..).zip(one.to..one.to + one.len)));
                prop_assert!((1..=step.0).contains(&some.len()) && found.len() - before <= step.1);
            }
            prop_assert_eq!(found, expected);
        }
    }
}
