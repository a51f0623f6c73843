//! The types that can be sent from and received into.

use bytes::{Bytes, BytesMut};

use super::cuda::Event;
use super::region::{PageList, Span};
use super::uses::Use;
use super::{DeviceFrame, Frame, HostBuffer, Lease};
use crate::Result;

/// Memory that can be sent. The trait is sealed; wrap other memory in `Bytes::from_owner` or in a
/// [`Foreign`](super::Foreign).
///
/// Operations own their buffers, because UCX cannot be told to stop using one.
pub trait SendBuffer: Readable {}

/// Memory that can be received into. The trait is sealed.
///
/// Its capacity is its length in bytes, which a receive leaves unchanged.
pub trait RecvBuffer: SendBuffer + Writable {}

/// Memory that can become a [`Frame`]: every [`SendBuffer`]. Nothing is copied, except host
/// [`Pages`](super::Pages) of up to 32 KiB in all.
pub trait IntoFrame: SendBuffer {
    /// Freezes the buffer. The frame is ordered after the work now queued on its CUDA stream.
    fn into_frame(mut self) -> Frame {
        let location = self.location();
        Lease::new(self, location).1.into_frame()
    }
}

/// Addresses that this gives out must survive a move of the value.
pub trait Readable: Send + Sized + 'static {
    /// The bytes, if the CPU can read them at once.
    fn host(&self) -> Option<&[u8]> {
        None
    }

    /// The same bytes, if they can outlive the operation unchanged.
    fn shared(&self) -> Option<Bytes> {
        None
    }

    /// The same for device memory.
    fn frozen(&self) -> Option<DeviceFrame> {
        None
    }

    /// The size of the contiguous memory, if that is what this is.
    fn byte_len(&self) -> Option<usize>;

    /// Where the memory is. For device memory this marks the stream's present position.
    fn location(&mut self) -> Location;
}

pub trait Writable: Readable {
    fn host_mut(&mut self) -> Option<&mut [u8]> {
        None
    }

    /// Like `location`, but waits for readers too.
    fn location_mut(&mut self) -> Result<Location> {
        Ok(self.location())
    }
}

/// Where a buffer's memory is, and the GPU work that must finish before it is touched.
#[allow(missing_debug_implementations, reason = "not nameable outside the crate")]
pub struct Location {
    pub(super) span: Span,
    pub(super) pages: Option<PageList>,
    pub(super) ready: Vec<Event>,
    /// Held for as long as the memory may be touched.
    pub(super) in_use: Option<Box<Use>>,
}

impl Location {
    pub(super) fn new(span: Span, ready: Vec<Event>) -> Self {
        Self { span, pages: None, ready, in_use: None }
    }

    /// Keeps only `span`, which lies within the present one, or only `pages` of that.
    pub(super) fn narrow(self, span: Span, pages: Option<PageList>) -> Self {
        if let Some(in_use) = &self.in_use {
            in_use.narrow(span, pages.clone());
        }
        Self { span, pages, ..self }
    }
}

macro_rules! immutable {
    ($($buffer:ty),+) => {$(
        impl Readable for $buffer {
            #[inline]
            fn host(&self) -> Option<&[u8]> {
                Some(self.as_ref())
            }

            fn byte_len(&self) -> Option<usize> {
                Some(self.len())
            }

            fn location(&mut self) -> Location {
                Location::new(Span::host(self.as_ptr(), self.len()), Vec::new())
            }
        }

        impl SendBuffer for $buffer {}

        impl IntoFrame for $buffer {
            fn into_frame(self) -> Frame {
                Frame::Host(self.into())
            }
        }
    )+};
}
immutable!(String, &'static str, &'static [u8]);

macro_rules! mutable {
    ($($buffer:ty),+) => {$(
        impl Readable for $buffer {
            #[inline]
            fn host(&self) -> Option<&[u8]> {
                Some(self)
            }

            fn byte_len(&self) -> Option<usize> {
                Some(self.len())
            }

            fn location(&mut self) -> Location {
                Location::new(Span::host(self.as_mut_ptr(), self.len()), Vec::new())
            }
        }

        impl Writable for $buffer {
            #[inline]
            fn host_mut(&mut self) -> Option<&mut [u8]> {
                Some(self)
            }
        }

        impl SendBuffer for $buffer {}
        impl RecvBuffer for $buffer {}

        impl IntoFrame for $buffer {
            fn into_frame(self) -> Frame {
                Frame::Host(self.into())
            }
        }
    )+};
}
mutable!(Vec<u8>, BytesMut, HostBuffer);

impl Readable for Bytes {
    #[inline]
    fn host(&self) -> Option<&[u8]> {
        Some(self)
    }

    fn shared(&self) -> Option<Bytes> {
        Some(self.clone())
    }

    fn byte_len(&self) -> Option<usize> {
        Some(self.len())
    }

    fn location(&mut self) -> Location {
        Location::new(Span::host(self.as_ptr(), self.len()), Vec::new())
    }
}

impl SendBuffer for Bytes {}

impl IntoFrame for Bytes {
    #[inline]
    fn into_frame(self) -> Frame {
        Frame::Host(self)
    }
}

impl Readable for Frame {
    #[inline]
    fn host(&self) -> Option<&[u8]> {
        self.as_host().map(Bytes::as_ref)
    }

    fn shared(&self) -> Option<Bytes> {
        self.as_host().cloned()
    }

    fn frozen(&self) -> Option<DeviceFrame> {
        self.as_device().cloned()
    }

    fn byte_len(&self) -> Option<usize> {
        (!matches!(self, Self::Paged(_))).then(|| self.len())
    }

    fn location(&mut self) -> Location {
        match self {
            Self::Host(bytes) => bytes.location(),
            Self::Device(frame) => frame.location(),
            Self::Paged(frame) => frame.location(),
        }
    }
}

impl SendBuffer for Frame {}

impl IntoFrame for Frame {
    #[inline]
    fn into_frame(self) -> Frame {
        self
    }
}
