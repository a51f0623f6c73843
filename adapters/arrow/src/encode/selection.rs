//! The values of a child array that its parent points to.

use std::ops::Range;

use arrow_array::{Array, ArrayRef, UInt64Array};
use ucx_comm::Result;

use crate::wire::unsendable;

/// A set of indices. Finding it takes time by the size of the parent, however large the child is.
pub(super) struct Selection {
    /// Ascending, apart and not empty, each with the number of indices before it.
    ranges: Vec<(Range<usize>, usize)>,
    len: usize,
}

impl Selection {
    /// The ranges may overlap, and come in any order.
    pub(super) fn of(ranges: impl IntoIterator<Item = Range<usize>>) -> Self {
        let mut sorted: Vec<_> = ranges.into_iter().filter(|range| !range.is_empty()).collect();
        sorted.sort_unstable_by_key(|range| range.start);
        let (mut ranges, mut len) = (Vec::<(Range<usize>, usize)>::new(), 0);
        for range in sorted {
            match ranges.last_mut() {
                Some((last, _)) if range.start <= last.end => {
                    len += range.end.saturating_sub(last.end);
                    last.end = last.end.max(range.end);
                }
                _ => {
                    ranges.push((range.clone(), len));
                    len += range.len();
                }
            }
        }
        Self { ranges, len }
    }

    pub(super) fn len(&self) -> usize {
        self.len
    }

    /// Where a selected index ends up. Index 0 gives 0, selected or not.
    pub(super) fn position(&self, index: usize) -> usize {
        let after = self.ranges.partition_point(|(range, _)| range.start <= index);
        self.ranges[..after].last().map_or(0, |(range, before)| before + index - range.start)
    }

    /// The selected values, which are copied only if there are gaps between them.
    pub(super) fn take(&self, values: &ArrayRef) -> Result<ArrayRef> {
        match &self.ranges[..] {
            [] => Ok(values.slice(0, 0)),
            [(range, _)] => Ok(values.slice(range.start, range.len())),
            ranges => {
                let indices = ranges.iter().flat_map(|(range, _)| range.clone());
                let indices = UInt64Array::from_iter_values(indices.map(|index| index as u64));
                arrow_select::take::take(values, &indices, None).map_err(|cause| {
                    let cause = format_args!("Arrow cannot select the values in use: {cause}");
                    unsendable(cause, "check that its arrays are valid")
                })
            }
        }
    }
}
