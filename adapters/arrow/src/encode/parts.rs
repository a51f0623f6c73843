//! What a batch is taken apart into.

use arrow_array::OffsetSizeTrait;
use arrow_buffer::{ArrowNativeType, BooleanBuffer, Buffer, NullBuffer, OffsetBuffer};
use std::ops::Range;
use ucx_comm::Result;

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

    pub(super) fn validity(&mut self, nulls: Option<&NullBuffer>) {
        let nulls = nulls.filter(|nulls| nulls.null_count() > 0);
        self.number(nulls.is_some().into());
        if let Some(nulls) = nulls {
            self.bits(nulls.inner());
        }
    }

    /// Adds the bytes that hold the bits, and where in the first of them they start.
    pub(super) fn bits(&mut self, bits: &BooleanBuffer) {
        let (byte, bit) = (bits.offset() / 8, bits.offset() % 8);
        self.number(bit as u32);
        self.buffer(bits.inner().slice_with_length(byte, (bit + bits.len()).div_ceil(8)));
    }

    /// Adds offsets that count from zero, and returns the range of values that they cover.
    pub(super) fn offsets<O: OffsetSizeTrait>(
        &mut self,
        offsets: &OffsetBuffer<O>,
    ) -> Range<usize> {
        let (first, last) = (offsets[0], offsets[offsets.len() - 1]);
        if first.as_usize() == 0 {
            self.buffer(offsets.inner().inner().clone());
        } else {
            self.values(offsets.iter().map(|&offset| offset - first));
        }
        first.as_usize()..last.as_usize()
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
