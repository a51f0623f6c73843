//! A header and its frames.

use std::borrow::Cow;
use std::fmt;
use std::sync::Arc;

use bytes::Bytes;
use serde::{Deserialize, Serialize};
use smallvec::{Array, SmallVec};

use super::{AnyBuffer, Frame, IntoFrame, Layout};
use crate::protocol::descriptor::Segment;
use crate::{Result, error};

pub(crate) const DEFAULT_DEPTH: usize = 128;

pub(crate) type Frames = SmallVec<[Frame; 1]>;

/// A `Vec` is filled several times as fast as a `SmallVec`, which checks its mode for each item.
#[inline(always)]
pub(crate) fn collect_small<A: Array>(items: impl Iterator<Item = A::Item>) -> SmallVec<A> {
    if items.size_hint().0 > A::size() {
        SmallVec::from_vec(items.collect())
    } else {
        items.collect()
    }
}

/// A msgpack header and any number of host and device frames, which arrive whole and in order.
///
/// Cloning it copies nothing.
///
/// ```
/// # fn main() -> ucx_comm::Result<()> {
/// let message = ucx_comm::Message::new(&("batch", 7))?.with_frame(vec![0u8; 1024]);
/// assert_eq!(message.header::<(&str, u32)>()?, ("batch", 7));
/// assert_eq!(message.frames()[0].len(), 1024);
/// # Ok(()) }
/// ```
#[derive(Clone)]
pub struct Message(Arc<Parts>);

#[derive(Clone)]
struct Parts {
    header: Bytes,
    frames: Frames,
    depth: usize,
}

impl Message {
    /// A message with no frames yet. Structs in `header` become maps, as Python expects.
    ///
    /// # Errors
    ///
    /// [`Header`](crate::ErrorKind::Header) if its `Serialize` fails.
    pub fn new<T: Serialize + ?Sized>(header: &T) -> Result<Self> {
        let mut bytes = Vec::with_capacity(128);
        rmp_serde::encode::write_named(&mut bytes, header).map_err(
            |cause| error!(Header from cause, "the header cannot be encoded as msgpack: {cause}"),
        )?;
        Ok(Self::from_raw_header(bytes))
    }

    /// A message whose header is already encoded, in whatever way its receiver expects.
    pub fn from_raw_header(header: impl Into<Bytes>) -> Self {
        Self::from_parts(header.into(), Frames::new(), DEFAULT_DEPTH)
    }

    /// Adds a frame, with no copy unless [`IntoFrame`] says so. A device frame is ordered after the
    /// work that is queued on its stream at this call.
    #[must_use]
    pub fn with_frame(mut self, frame: impl IntoFrame) -> Self {
        self.push_frame(frame);
        self
    }

    /// Adds frames, as [`with_frame`](Self::with_frame) does.
    #[must_use]
    pub fn with_frames(mut self, frames: impl IntoIterator<Item: IntoFrame>) -> Self {
        let added = frames.into_iter().map(IntoFrame::into_frame);
        match &mut Arc::make_mut(&mut self.0).frames {
            frames if frames.is_empty() => *frames = collect_small(added),
            frames => frames.extend(added),
        }
        self
    }

    /// Adds a frame, as [`with_frame`](Self::with_frame) does.
    pub fn push_frame(&mut self, frame: impl IntoFrame) {
        Arc::make_mut(&mut self.0).frames.push(frame.into_frame());
    }

    /// Decodes the header.
    ///
    /// # Errors
    ///
    /// [`Header`](crate::ErrorKind::Header) if it is not a `T`, or nests more deeply than
    /// [`max_header_depth`](crate::ContextBuilder::max_header_depth).
    pub fn header<'a, T: Deserialize<'a>>(&'a self) -> Result<T> {
        let mut decoder = rmp_serde::Deserializer::from_read_ref(&self.0.header[..]);
        // The decoder refuses the level at which its count reaches zero.
        decoder.set_max_depth(self.0.depth + 1);
        T::deserialize(&mut decoder).map_err(|cause| match cause {
            rmp_serde::decode::Error::DepthLimitExceeded => error!(
                Header,
                "the header nests more than {} deep; flatten it, or raise `max_header_depth`",
                self.0.depth
            ),
            cause => error!(
                Header from cause,
                "the header is not a msgpack `{}`: {cause}; use the sender's type, or `raw_header`",
                std::any::type_name::<T>()
            ),
        })
    }

    /// The header's bytes.
    #[inline]
    pub fn raw_header(&self) -> &Bytes {
        &self.0.header
    }

    /// The frames. Small ones may share an allocation, which any one of them keeps alive; see
    /// [`packing`](crate::ContextBuilder::packing).
    #[inline]
    pub fn frames(&self) -> &[Frame] {
        &self.0.frames
    }

    /// The frames.
    pub fn into_frames(self) -> Vec<Frame> {
        Arc::unwrap_or_clone(self.0).frames.into_vec()
    }

    pub(crate) fn from_parts(header: Bytes, frames: Frames, depth: usize) -> Self {
        Self(Arc::new(Parts { header, frames, depth }))
    }

    /// The same frames with another header.
    pub(crate) fn with_header(mut self, header: Bytes) -> Self {
        Arc::make_mut(&mut self.0).header = header;
        self
    }

    /// The same header with other frames.
    pub(crate) fn with_only(&self, frames: Frames) -> Self {
        Self::from_parts(self.0.header.clone(), frames, self.0.depth)
    }

    /// The same message, with the pages of each host frame copied together.
    pub(crate) fn contiguous(&self) -> Cow<'_, Self> {
        if !self.frames().iter().any(|frame| matches!(frame, Frame::Paged(_))) {
            return Cow::Borrowed(self);
        }
        let whole = |frame: &Frame| frame.to_host().map_or_else(|| frame.clone(), Frame::Host);
        Cow::Owned(self.with_only(collect_small(self.frames().iter().map(whole))))
    }

    /// The frames of a segment of bulk data, each at its offset.
    pub(crate) fn layout(&self, segment: &Segment) -> Layout {
        Layout::of_frames(segment.len, &self.0, |parts| &parts.frames, &segment.frames)
    }

    pub(crate) fn buffer(&self, index: usize) -> AnyBuffer {
        AnyBuffer::of_frame(&self.0, |parts| &parts.frames[index])
    }
}

/// No frames, and the header `()`.
impl Default for Message {
    fn default() -> Self {
        Self::from_raw_header(&[0xc0][..])
    }
}

impl fmt::Debug for Message {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let frames: Vec<_> = self.frames().iter().map(Frame::info).collect();
        f.debug_struct("Message")
            .field("header_len", &self.0.header.len())
            .field("frames", &frames)
            .finish()
    }
}
