//! Byte ranges, listed or strided, and walking through them.

use std::ops::{Range, RangeFrom, RangeFull, RangeTo};
use std::sync::Arc;

use smallvec::{SmallVec, smallvec};

use super::region::PageList;

/// The bytes of a grant that a [`get`](crate::Endpoint::get) or a [`put`](crate::Endpoint::put) moves,
/// in the order in which they travel.
///
/// It is made from a range, such as `..`, `8..` or `8..16`, or from a list of (offset, length) in bytes, and can then be
/// [repeated](Self::repeat). It also serves as the list of [`Pages`](super::Pages).
///
/// ```
/// # use ucx_comm::{Pages, Ranges};
/// // Pages 7 and 2 of each of 32 layers, where a layer holds 1,000 pages of 4 KiB.
/// let ranges = Ranges::from([(7 * 4096, 4096), (2 * 4096, 4096)]).repeat(32, 1000 * 4096);
/// let pages = Pages::new(vec![0u8; 32 * 1000 * 4096], ranges)?;
/// # Ok::<(), ucx_comm::Error>(())
/// ```
#[derive(Clone, Debug)]
pub struct Ranges {
    base: Base,
    /// Each count and stride, the innermost first.
    repeats: SmallVec<[(usize, usize); 2]>,
}

#[derive(Clone, Debug)]
enum Base {
    List(PageList),
    /// To the end of a grant.
    From(usize),
}

impl Base {
    fn list(self, whole: usize) -> PageList {
        match self {
            Self::List(list) => list,
            Self::From(start) => [(start, whole.saturating_sub(start))].into(),
        }
    }
}

impl Ranges {
    /// These ranges `count` times over, each time `stride` bytes further on. Repeating the result adds
    /// a dimension. A get or a put walks through them without listing them, but
    /// [`Pages`](super::Pages) lists them all, in 16 bytes each.
    #[must_use]
    pub fn repeat(mut self, count: usize, stride: usize) -> Self {
        self.repeats.push((count, stride));
        self
    }

    /// Starts to walk through them in a grant of `whole` bytes. If they overrun it, says where they end.
    /// That and their total saturate.
    pub(crate) fn walk(self, whole: usize) -> Result<Cursor, usize> {
        let list = self.base.list(whole);
        let (mut times, mut reach) = (1usize, 0usize);
        for &(count, stride) in &self.repeats {
            times = times.saturating_mul(count);
            reach = reach.saturating_add(count.saturating_sub(1).saturating_mul(stride));
        }
        let once = match whole.checked_sub(reach) {
            _ if times == 0 || list.is_empty() => Some(0),
            room => room.and_then(|room| total_within(&list, room)),
        };
        let ends = list.iter().map(|&(offset, len)| offset.saturating_add(len));
        let once = once.ok_or_else(|| ends.max().unwrap_or(0).saturating_add(reach))?;
        let rounds = smallvec![0; self.repeats.len()];
        Ok(Cursor {
            repeats: self.repeats,
            rounds,
            ..Cursor::new(list, once.saturating_mul(times))
        })
    }
}

/// The total length of `list`, unless a range ends past `size` or that total overflows.
pub(super) fn total_within(list: &[(usize, usize)], size: usize) -> Option<usize> {
    // Below half of the address space a top bit shows an overrun, and that needs no branch.
    let (mut total, mut bits) = (0usize, 0);
    for &(offset, len) in list {
        let end = offset.wrapping_add(len);
        total = total.wrapping_add(len);
        bits |= offset | len | end | size.wrapping_sub(end);
    }
    if bits.cast_signed() < 0 {
        return None;
    }
    match size.checked_mul(list.len()) {
        Some(_) => Some(total),
        None => list.iter().try_fold(0usize, |total, &(_, len)| total.checked_add(len)),
    }
}

impl From<RangeFull> for Ranges {
    fn from(_: RangeFull) -> Self {
        (0..).into()
    }
}

impl From<RangeFrom<usize>> for Ranges {
    fn from(range: RangeFrom<usize>) -> Self {
        Self { base: Base::From(range.start), repeats: SmallVec::new() }
    }
}

impl From<RangeTo<usize>> for Ranges {
    fn from(range: RangeTo<usize>) -> Self {
        (0..range.end).into()
    }
}

impl From<Range<usize>> for Ranges {
    fn from(range: Range<usize>) -> Self {
        [(range.start, range.len())].into()
    }
}

macro_rules! from_list {
    ($($list:ty $(where $count:ident)?),+) => {$(
        impl$(<const $count: usize>)? From<$list> for Ranges {
            fn from(list: $list) -> Self {
                Self { base: Base::List(list.into()), repeats: SmallVec::new() }
            }
        }
    )+};
}
from_list!(
    Arc<[(usize, usize)]>,
    Vec<(usize, usize)>,
    &[(usize, usize)],
    [(usize, usize); N] where N
);

impl FromIterator<(usize, usize)> for Ranges {
    fn from_iter<I: IntoIterator<Item = (usize, usize)>>(list: I) -> Self {
        PageList::from_iter(list).into()
    }
}

/// Lists every range. One with no end overruns any buffer.
impl From<Ranges> for Arc<[(usize, usize)]> {
    fn from(Ranges { base, repeats }: Ranges) -> Self {
        let repeat = |list: Self, (count, stride): (usize, usize)| {
            let shifted = |round: usize| {
                let shift = round.saturating_mul(stride);
                list.iter().map(move |&(offset, len)| (offset.saturating_add(shift), len))
            };
            (0..if list.is_empty() { 0 } else { count }).flat_map(shifted).collect()
        };
        repeats.into_iter().fold(base.list(usize::MAX), repeat)
    }
}

/// Lists every range, as for [`Foreign::ranges_released`](super::Foreign::ranges_released).
impl IntoIterator for Ranges {
    type Item = (usize, usize);
    type IntoIter = std::vec::IntoIter<(usize, usize)>;

    fn into_iter(self) -> Self::IntoIter {
        Vec::from(&*PageList::from(self)).into_iter()
    }
}

/// A place within some ranges, none of which ends past `usize::MAX`.
#[derive(Clone)]
pub(crate) struct Cursor {
    list: PageList,
    repeats: SmallVec<[(usize, usize); 2]>,
    /// How often each repeat has come round, and the offset that they add up to.
    rounds: SmallVec<[usize; 2]>,
    shift: usize,
    /// The entry of the list that follows `rest`.
    next: usize,
    rest: (usize, usize),
    left: usize,
}

impl Cursor {
    /// The lengths in `list` come to at least `total`.
    pub(crate) fn new(list: PageList, total: usize) -> Self {
        let (repeats, rounds) = Default::default();
        Self { list, repeats, rounds, shift: 0, next: 0, rest: (0, 0), left: total }
    }

    /// How many bytes are still to come.
    #[inline]
    pub(crate) fn left(&self) -> usize {
        self.left
    }

    /// The offset and length of what remains of the present range, which is never empty.
    #[inline(always)]
    pub(crate) fn peek(&mut self) -> Option<(usize, usize)> {
        if self.left == 0 {
            return None;
        }
        while self.rest.1 == 0 {
            if self.next == self.list.len() {
                self.come_round();
            }
            let (offset, len) = self.list[self.next];
            (self.rest, self.next) = ((offset + self.shift, len.min(self.left)), self.next + 1);
        }
        Some(self.rest)
    }

    /// Passes `len` bytes of what [`peek`](Self::peek) gave.
    #[inline(always)]
    pub(crate) fn advance(&mut self, len: usize) {
        self.rest = (self.rest.0 + len, self.rest.1 - len);
        self.left -= len;
    }

    /// The ranges that come next, whole and in a row, and what to add to their offsets.
    #[inline]
    pub(crate) fn run(&self) -> (&[(usize, usize)], usize) {
        (if self.rest.1 == 0 { &self.list[self.next..] } else { &[] }, self.shift)
    }

    /// Passes `count` of those, which have `len` bytes.
    #[inline]
    pub(crate) fn skip(&mut self, count: usize, len: usize) {
        (self.next, self.left) = (self.next + count, self.left - len);
    }

    fn come_round(&mut self) {
        self.next = 0;
        for (&(count, stride), round) in self.repeats.iter().zip(&mut self.rounds) {
            if *round + 1 < count {
                (*round, self.shift) = (*round + 1, self.shift + stride);
                return;
            }
            self.shift -= std::mem::take(round) * stride;
        }
    }
}

#[cfg(test)]
mod tests {
    use proptest::collection::vec;
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #[test]
        fn a_walk_visits_the_bytes_that_listing_gives(
            list in vec((0..50usize, 0..6usize), 0..4),
            repeats in vec((0..4usize, 0..100usize), 0..4),
            most in 1..8usize,
        ) {
            let repeat = |ranges: Ranges, (count, stride)| ranges.repeat(count, stride);
            let ranges = repeats.into_iter().fold(Ranges::from(list), repeat);
            let listed = PageList::from(ranges.clone());
            let end = listed.iter().map(|(offset, len)| offset + len).max().unwrap_or(0);
            if end > 0 {
                prop_assert_eq!(ranges.clone().walk(end - 1).err(), Some(end));
            }
            let mut cursor = ranges.walk(end).unwrap();
            let mut walked = Vec::new();
            while let Some((offset, len)) = cursor.peek() {
                walked.extend(offset..offset + len.min(most));
                cursor.advance(len.min(most));
            }
            let bytes = listed.iter().flat_map(|&(offset, len)| offset..offset + len);
            prop_assert_eq!(walked, Vec::from_iter(bytes));
        }
    }
}
