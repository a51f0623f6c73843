//! The rows of an array that are to be sent.

use std::ops::Range;

use arrow_array::{Array, ArrayRef, UInt64Array};
use arrow_buffer::{
    ArrowNativeType, BooleanBuffer, BooleanBufferBuilder, Buffer, MutableBuffer, ScalarBuffer,
};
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

    pub(super) fn range(range: Range<usize>) -> Self {
        Self::of([range])
    }

    /// The parts of the selected rows, where each has `size` of them.
    pub(super) fn scaled(&self, size: usize) -> Self {
        Self::of(self.ranges().map(|range| range.start * size..range.end * size))
    }

    pub(super) fn len(&self) -> usize {
        self.len
    }

    /// How many selected indices come before this one, which is where it ends up if it is selected.
    pub(super) fn position(&self, index: usize) -> usize {
        let after = self.ranges.partition_point(|(range, _)| range.start <= index);
        self.ranges[..after]
            .last()
            .map_or(0, |(range, before)| before + index.min(range.end) - range.start)
    }

    pub(super) fn ranges(&self) -> impl Iterator<Item = Range<usize>> + Clone {
        self.ranges.iter().map(|(range, _)| range.clone())
    }

    pub(super) fn indices(&self) -> impl Iterator<Item = usize> + Clone {
        self.ranges().flatten()
    }

    /// The indices as one range, if there are no gaps between them. Only then is nothing copied.
    pub(super) fn as_range(&self) -> Option<Range<usize>> {
        match &self.ranges[..] {
            [] => Some(0..0),
            [(range, _)] => Some(range.clone()),
            _ => None,
        }
    }

    pub(super) fn bits(&self, bits: &BooleanBuffer) -> BooleanBuffer {
        if let Some(range) = self.as_range() {
            return bits.slice(range.start, range.len());
        }
        let mut selected = BooleanBufferBuilder::new(self.len);
        self.indices().for_each(|index| selected.append(bits.value(index)));
        selected.finish()
    }

    pub(super) fn bytes(&self, bytes: &Buffer) -> Buffer {
        if let Some(range) = self.as_range() {
            return bytes.slice_with_length(range.start, range.len());
        }
        let mut selected = MutableBuffer::new(self.len);
        self.ranges().for_each(|range| selected.extend_from_slice(&bytes[range]));
        selected.into()
    }

    pub(super) fn values<T: ArrowNativeType>(&self, values: &ScalarBuffer<T>) -> Buffer {
        self.scaled(size_of::<T>()).bytes(values.inner())
    }

    /// The selected rows of a view or dictionary array. Arrow's kernel is not right for every type: it
    /// loses the length of an array whose values have a size of zero.
    pub(super) fn take(&self, array: &dyn Array) -> Result<ArrayRef> {
        if let Some(range) = self.as_range() {
            return Ok(array.slice(range.start, range.len()));
        }
        let indices = UInt64Array::from_iter_values(self.indices().map(|index| index as u64));
        arrow_select::take::take(array, &indices, None).map_err(|cause| {
            let cause = format_args!("Arrow cannot select the values in use: {cause}");
            unsendable(cause, "check that its arrays are valid")
        })
    }
}
