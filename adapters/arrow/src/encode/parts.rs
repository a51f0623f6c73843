//! What a batch is taken apart into.

use arrow_array::OffsetSizeTrait;
use arrow_buffer::{ArrowNativeType, BooleanBuffer, Buffer, NullBuffer, OffsetBuffer};
use ucx_comm::Result;

use super::selection::Selection;
use crate::wire::unsendable;

/// The numbers for a message's header, and the buffers for its frames.
#[derive(Default)]
pub(super) struct Parts {
    numbers: Vec<u32>,
    buffers: Vec<Buffer>,
}

impl Parts {
    pub(super) fn number(&mut self, number: u32) {
        self.numbers.push(number);
    }

    pub(super) fn count(&mut self, count: usize) -> Result<()> {
        self.number(count.try_into().map_err(|_| {
            let cause = format_args!("it holds {count} values in one array, and 2^32 - 1 fit");
            unsendable(cause, "send it in slices")
        })?);
        Ok(())
    }

    pub(super) fn buffer(&mut self, buffer: Buffer) {
        self.buffers.push(buffer);
    }

    pub(super) fn values<T: ArrowNativeType>(&mut self, values: impl Iterator<Item = T>) {
        self.buffer(Buffer::from_vec(values.collect()));
    }

    /// Adds the length of an array that holds these rows, and their validity.
    pub(super) fn start(&mut self, rows: &Selection, nulls: Option<&NullBuffer>) -> Result<()> {
        self.count(rows.len())?;
        let nulls = nulls.filter(|nulls| nulls.null_count() > 0);
        self.number(nulls.is_some().into());
        if let Some(nulls) = nulls {
            self.bits(&rows.bits(nulls.inner()));
        }
        Ok(())
    }

    /// Adds the bytes that hold the bits, and where in the first of them they start.
    pub(super) fn bits(&mut self, bits: &BooleanBuffer) {
        let (byte, bit) = (bits.offset() / 8, bits.offset() % 8);
        self.number(bit as u32);
        self.buffer(bits.inner().slice_with_length(byte, (bit + bits.len()).div_ceil(8)));
    }

    /// Adds offsets for these rows that count from zero, and returns the values that they cover.
    pub(super) fn offsets<O: OffsetSizeTrait>(
        &mut self,
        offsets: &OffsetBuffer<O>,
        rows: &Selection,
    ) -> Selection {
        match rows.as_range().map(|rows| offsets.inner().slice(rows.start, rows.len() + 1)) {
            Some(part) if part[0] == O::default() => self.buffer(part.into_inner()),
            Some(part) => {
                let first = part[0];
                self.values(part.iter().map(|&offset| offset - first));
            }
            None => {
                let ends = rows.indices().scan(O::default(), |end, row| {
                    *end += offsets[row + 1] - offsets[row];
                    Some(*end)
                });
                self.values([O::default()].into_iter().chain(ends));
            }
        }
        Selection::of(
            rows.ranges().map(|rows| offsets[rows.start].as_usize()..offsets[rows.end].as_usize()),
        )
    }

    pub(super) fn append(&mut self, other: Self) {
        self.numbers.extend(other.numbers);
        self.buffers.extend(other.buffers);
    }

    /// The bytes in the buffers.
    pub(super) fn size(&self) -> usize {
        self.buffers.iter().map(Buffer::len).sum()
    }

    pub(super) fn into_inner(self) -> (Vec<u32>, Vec<Buffer>) {
        (self.numbers, self.buffers)
    }
}
