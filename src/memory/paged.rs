//! Pages as a frame.

use std::fmt;
use std::sync::Arc;

use super::{AnyBuffer, Frame, Location, Shape};
use crate::protocol::descriptor::INLINE;

/// [`Pages`](super::Pages) that have become a [`Frame`], on the host or on a GPU.
///
/// It can only be sent. It arrives as one contiguous frame, unless the receiver
/// [places](crate::Incoming::place_into) it into pages of its own.
#[derive(Clone)]
pub struct PagedFrame(Arc<(AnyBuffer, Shape)>);

impl PagedFrame {
    /// Pages that are few enough bytes to travel in their message's record are copied together
    /// now, so that only contiguous frames ever do.
    pub(super) fn freeze(pages: AnyBuffer) -> Frame {
        let shape = pages.shape();
        if shape.len == 0 {
            return pages.into_frame();
        }
        match (shape.len <= INLINE).then(|| pages.to_vec()).flatten() {
            Some(bytes) => Frame::Host(bytes.into()),
            None => Frame::Paged(Self(Arc::new((pages, shape)))),
        }
    }

    pub(super) fn buffer(&self) -> &AnyBuffer {
        &self.0.0
    }

    pub(super) fn shape(&self) -> Shape {
        self.0.1
    }

    pub(super) fn location(&self) -> Location {
        let AnyBuffer { region, pages, ready } = self.buffer();
        Location::new(region.span, ready.clone()).narrow(region.span, pages.clone())
    }
}

impl fmt::Debug for PagedFrame {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Shape { kind, len, .. } = self.shape();
        f.debug_struct("PagedFrame").field("kind", &kind).field("len", &len).finish()
    }
}
