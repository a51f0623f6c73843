//! One payload, on the host or on a GPU.

use std::fmt;

use bytes::Bytes;

use super::{DeviceFrame, Shape, Span};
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
}

impl Frame {
    /// The size in bytes.
    #[inline]
    pub fn len(&self) -> usize {
        match self {
            Self::Host(bytes) => bytes.len(),
            Self::Device(frame) => frame.len(),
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
        }
    }

    /// The bytes, if they are on the host.
    #[inline]
    pub fn as_host(&self) -> Option<&Bytes> {
        if let Self::Host(bytes) = self { Some(bytes) } else { None }
    }

    /// The bytes, if they are on the host.
    pub fn into_host(self) -> Option<Bytes> {
        if let Self::Host(bytes) = self { Some(bytes) } else { None }
    }

    /// The bytes, if they are on a GPU.
    pub fn as_device(&self) -> Option<&DeviceFrame> {
        if let Self::Device(frame) = self { Some(frame) } else { None }
    }

    /// The bytes, if they are on a GPU.
    pub fn into_device(self) -> Option<DeviceFrame> {
        if let Self::Device(frame) = self { Some(frame) } else { None }
    }

    #[inline]
    pub(crate) fn shape(&self) -> Shape {
        match self {
            Self::Host(bytes) => Span::host(bytes.as_ptr(), bytes.len()).shape(),
            Self::Device(frame) => frame.span().shape(),
        }
    }

    pub(crate) fn info(&self) -> FrameInfo {
        FrameInfo::new(self.len(), self.kind())
    }

    #[inline]
    pub(crate) fn slice(&self, range: std::ops::Range<usize>) -> Self {
        match self {
            Self::Host(bytes) => Self::Host(bytes.slice(range)),
            Self::Device(frame) => Self::Device(frame.slice(range)),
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
        frame.into_host().ok_or_else(|| {
            error!(
                InvalidInput,
                "the frame is on a GPU; receive it into a host buffer, or place it on the host"
            )
        })
    }
}

impl fmt::Debug for Frame {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Frame").field("kind", &self.kind()).field("len", &self.len()).finish()
    }
}
