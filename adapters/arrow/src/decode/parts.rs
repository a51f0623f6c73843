//! The numbers and buffers of a message, handed out in order with their sizes checked.

use std::vec::IntoIter;

use arrow_buffer::{BooleanBuffer, Buffer, MutableBuffer};
use bytes::Bytes;
use ucx_comm::Frame;

use crate::wire::ALIGNMENT;

pub(super) struct Parts {
    numbers: IntoIter<u32>,
    buffers: IntoIter<Bytes>,
}

impl Parts {
    pub(super) fn new(
        numbers: Vec<u32>,
        frames: Vec<Frame>,
        joined: Option<Vec<usize>>,
    ) -> Result<Self, String> {
        let frames: Option<Vec<_>> = frames.into_iter().map(Frame::into_host).collect();
        let frames = frames.ok_or("a frame is not in host memory")?;
        let buffers = match (joined, &frames[..]) {
            (None, _) => frames,
            (Some(lens), [frame, ..]) => {
                split(frame, &lens).ok_or("its buffers overrun their frame")?
            }
            (Some(_), []) => return Err("it has no frame for its joined buffers".into()),
        };
        Ok(Self { numbers: numbers.into_iter(), buffers: buffers.into_iter() })
    }

    pub(super) fn number(&mut self) -> Result<u32, String> {
        Ok(self.numbers.next().ok_or("its header has too few numbers")?)
    }

    pub(super) fn count(&mut self) -> Result<usize, String> {
        Ok(self.number()? as usize)
    }

    /// The next buffer, of any size.
    pub(super) fn bytes(&mut self) -> Result<Buffer, String> {
        Ok(self.buffers.next().ok_or("it has too few buffers")?.into())
    }

    /// The next buffer, which must have exactly `len` bytes.
    pub(super) fn sized(&mut self, len: usize, alignment: usize) -> Result<Buffer, String> {
        let buffer = self.bytes()?;
        if buffer.len() != len {
            return Err(format!("a buffer has {} bytes instead of {len}", buffer.len()));
        }
        if buffer.as_ptr().addr().is_multiple_of(alignment) {
            return Ok(buffer);
        }
        let mut aligned = MutableBuffer::new(len);
        aligned.extend_from_slice(&buffer);
        Ok(aligned.into())
    }

    pub(super) fn bits(&mut self, len: usize) -> Result<BooleanBuffer, String> {
        match self.count()? {
            bit @ ..8 => Ok(BooleanBuffer::new(self.sized((bit + len).div_ceil(8), 1)?, bit, len)),
            bit => Err(format!("a bitmap starts at bit {bit} of its first byte")),
        }
    }

    pub(super) fn finish(self) -> Result<(), String> {
        match (self.numbers.len(), self.buffers.len()) {
            (0, 0) => Ok(()),
            (numbers, buffers) => {
                Err(format!("{numbers} numbers and {buffers} buffers are left over"))
            }
        }
    }
}

fn split(frame: &Bytes, lens: &[usize]) -> Option<Vec<Bytes>> {
    let mut start = 0_usize;
    let buffers = lens.iter().map(|&len| {
        let range = start..start.checked_add(len).filter(|&end| end <= frame.len())?;
        start = range.end.next_multiple_of(ALIGNMENT);
        Some(frame.slice(range))
    });
    buffers.collect()
}
