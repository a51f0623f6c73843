//! One payload, on the host or on a GPU.

use std::fmt;

use bytes::Bytes;

use super::{DeviceFrame, PagedFrame, Shape, Span};
use crate::protocol::{FrameInfo, MemoryKind};
use crate::{Error, Result, error};

/// An immutable payload that is cheap to clone.
#[derive(Clone)]
#[non_exhaustive]
pub enum Frame {
    /// Host memory. A received frame starts on a 64-byte boundary, unless it was placed in your own
    /// buffer, or is a loan of a slice that its sender cut elsewhere.
    Host(Bytes),
    /// GPU memory.
    Device(DeviceFrame),
    /// Scattered memory of either kind, to be sent. No received frame is this, and nor are host
    /// pages of up to 32 KiB, which are copied at once into a [`Host`](Self::Host) frame.
    Paged(PagedFrame),
}

impl Frame {
    /// The size in bytes.
    #[inline]
    pub fn len(&self) -> usize {
        match self {
            Self::Host(bytes) => bytes.len(),
            Self::Device(frame) => frame.len(),
            Self::Paged(frame) => frame.shape().len,
        }
    }

    /// Whether the size is zero.
    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    /// Where the bytes are.
    #[inline]
    pub fn kind(&self) -> MemoryKind {
        match self {
            Self::Host(_) => MemoryKind::Host,
            Self::Device(_) => MemoryKind::Device,
            Self::Paged(frame) => frame.shape().kind,
        }
    }

    /// The bytes, if they are contiguous and on the host.
    #[inline]
    pub fn as_host(&self) -> Option<&Bytes> {
        if let Self::Host(bytes) = self { Some(bytes) } else { None }
    }

    /// The bytes, if they are contiguous and on the host.
    pub fn into_host(self) -> Option<Bytes> {
        if let Self::Host(bytes) = self { Some(bytes) } else { None }
    }

    /// The bytes, if they are contiguous and on a GPU.
    pub fn as_device(&self) -> Option<&DeviceFrame> {
        if let Self::Device(frame) = self { Some(frame) } else { None }
    }

    /// The bytes, if they are contiguous and on a GPU.
    pub fn into_device(self) -> Option<DeviceFrame> {
        if let Self::Device(frame) = self { Some(frame) } else { None }
    }

    #[inline]
    pub(crate) fn shape(&self) -> Shape {
        match self {
            Self::Host(bytes) => Span::host(bytes.as_ptr(), bytes.len()).shape(),
            Self::Device(frame) => frame.span().shape(),
            Self::Paged(frame) => frame.shape(),
        }
    }

    pub(crate) fn info(&self) -> FrameInfo {
        FrameInfo::new(self.len(), self.kind())
    }

    /// The bytes, if they are on the host. Pages are copied together.
    pub(crate) fn to_host(&self) -> Option<Bytes> {
        match self {
            Self::Paged(frame) => frame.buffer().to_vec().map(Bytes::from),
            _ => self.as_host().cloned(),
        }
    }

    /// Part of a frame that was received.
    #[inline]
    pub(crate) fn slice(&self, range: std::ops::Range<usize>) -> Self {
        match self {
            Self::Host(bytes) => Self::Host(bytes.slice(range)),
            Self::Device(frame) => Self::Device(frame.slice(range)),
            Self::Paged(_) => unreachable!("a received frame is contiguous"),
        }
    }
}

/// An empty host frame.
impl Default for Frame {
    #[inline]
    fn default() -> Self {
        Self::Host(super::aligned_copy(&[], 0))
    }
}

impl From<Bytes> for Frame {
    fn from(bytes: Bytes) -> Self {
        Self::Host(bytes)
    }
}

impl From<DeviceFrame> for Frame {
    fn from(frame: DeviceFrame) -> Self {
        Self::Device(frame)
    }
}

impl TryFrom<Frame> for Bytes {
    type Error = Error;

    fn try_from(frame: Frame) -> Result<Self> {
        match frame {
            Frame::Host(bytes) => Ok(bytes),
            Frame::Device(_) => Err(error!(
                InvalidInput,
                "the frame is on a GPU; receive it into a host buffer, or place it on the host"
            )),
            Frame::Paged(_) => Err(error!(
                InvalidInput,
                "the frame is made of pages, which can only be sent; read the buffer that holds them"
            )),
        }
    }
}

impl fmt::Debug for Frame {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Frame").field("kind", &self.kind()).field("len", &self.len()).finish()
    }
}
