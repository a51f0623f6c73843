//! The kinds of memory that `-o` names, behind one trait.

use anyhow::{Context, Result};
use ucx_comm::{Frame, HostBuffer, HostPool, RecvBuffer, SendBuffer};

pub trait Memory {
    type Buffer: SendBuffer + RecvBuffer;

    /// A buffer to receive into.
    fn alloc(&self, len: usize) -> Result<Self::Buffer>;

    /// A frame to send, holding what `write` writes.
    fn frame(&self, len: usize, write: impl FnOnce(&mut [u8])) -> Result<Frame>;

    /// Shows a buffer's contents to `read`.
    fn read<R>(&self, buffer: &Self::Buffer, read: impl FnOnce(&[u8]) -> R) -> Result<R>;

    /// Shows a received frame's contents to `read`.
    fn read_frame<R>(&self, frame: &Frame, read: impl FnOnce(&[u8]) -> R) -> Result<R>;

    /// Starts or stops the CUDA profiler, if this memory has anything to do with it.
    fn profile(&self, _on: bool) -> Result<()> {
        Ok(())
    }
}

/// One received transfer.
#[derive(Debug)]
pub enum Payload<B> {
    /// In a buffer of ours.
    Buffer(B),
    /// In the library's pools, or on loan.
    Frames(Vec<Frame>),
}

impl<B> Payload<B> {
    /// Shows each buffer's index and contents to `read`.
    pub fn read(
        &self,
        memory: &impl Memory<Buffer = B>,
        mut read: impl FnMut(usize, &[u8]) -> Result<()>,
    ) -> Result<()> {
        match self {
            Self::Buffer(buffer) => memory.read(buffer, |bytes| read(0, bytes))?,
            Self::Frames(frames) => frames.iter().enumerate().try_for_each(|(index, frame)| {
                memory.read_frame(frame, |bytes| read(index, bytes))?
            }),
        }
    }

    pub fn into_buffer(self) -> Option<B> {
        match self {
            Self::Buffer(buffer) => Some(buffer),
            Self::Frames(_) => None,
        }
    }
}

impl Memory for HostPool {
    type Buffer = HostBuffer;

    fn alloc(&self, len: usize) -> Result<HostBuffer> {
        Ok(HostPool::alloc(self, len)?)
    }

    fn frame(&self, len: usize, write: impl FnOnce(&mut [u8])) -> Result<Frame> {
        let mut buffer = HostPool::alloc(self, len)?;
        write(&mut buffer);
        Ok(Frame::Host(buffer.freeze()))
    }

    fn read<R>(&self, buffer: &HostBuffer, read: impl FnOnce(&[u8]) -> R) -> Result<R> {
        Ok(read(buffer))
    }

    fn read_frame<R>(&self, frame: &Frame, read: impl FnOnce(&[u8]) -> R) -> Result<R> {
        Ok(read(frame.as_host().context("received device memory instead of host memory")?))
    }
}
