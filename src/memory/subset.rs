//! Parts of a buffer that act as buffers.

use std::ops::{Bound, Range, RangeBounds};
use std::sync::Arc;

use bytes::Bytes;

use super::buffer::{Readable, Writable};
use super::ranges::total_within;
use super::region::PageList;
use super::{DeviceFrame, Frame, IntoFrame, Lease, Location, PagedFrame, RecvBuffer, SendBuffer};
use crate::{BufferError, Result, error};

/// A byte range of a buffer, to send from or receive into.
#[derive(Clone, Debug)]
pub struct Slice<B> {
    buffer: B,
    range: Range<usize>,
}

impl<B: SendBuffer> Slice<B> {
    /// Selects `range`, which counts bytes whatever the buffer's element type.
    ///
    /// # Errors
    ///
    /// [`InvalidInput`](crate::ErrorKind::InvalidInput), with the buffer, if the range overruns it.
    pub fn new(buffer: B, range: impl RangeBounds<usize>) -> Result<Self, BufferError<B>> {
        match contiguous_len(&buffer).and_then(|len| within(range, len)) {
            Ok(range) => Ok(Self { buffer, range }),
            Err(error) => Err(BufferError::new(error, Some(buffer))),
        }
    }

    /// The whole buffer.
    pub fn into_inner(self) -> B {
        self.buffer
    }

    fn narrow(&self, location: Location) -> Location {
        let span = location.span.slice(self.range.clone());
        location.narrow(span, None)
    }
}

impl<B: SendBuffer> Readable for Slice<B> {
    fn host(&self) -> Option<&[u8]> {
        Some(&self.buffer.host()?[self.range.clone()])
    }

    fn shared(&self) -> Option<Bytes> {
        Some(self.buffer.shared()?.slice(self.range.clone()))
    }

    fn frozen(&self) -> Option<DeviceFrame> {
        Some(self.buffer.frozen()?.slice(self.range.clone()))
    }

    fn byte_len(&self) -> Option<usize> {
        Some(self.range.len())
    }

    fn location(&mut self) -> Location {
        let whole = self.buffer.location();
        self.narrow(whole)
    }
}

impl<B: RecvBuffer> Writable for Slice<B> {
    fn host_mut(&mut self) -> Option<&mut [u8]> {
        Some(&mut self.buffer.host_mut()?[self.range.clone()])
    }

    fn location_mut(&mut self) -> Result<Location> {
        let whole = self.buffer.location_mut()?;
        Ok(self.narrow(whole))
    }
}

impl<B: SendBuffer> SendBuffer for Slice<B> {}
impl<B: RecvBuffer> RecvBuffer for Slice<B> {}
impl<B: SendBuffer> IntoFrame for Slice<B> {}

/// Many byte ranges of one buffer, which travel as one payload in the order listed.
///
/// The two sides' lists need only have the same total; either side may be a plain buffer instead.
/// On a GPU, one kernel gathers the pages and one scatters them. A receive is refused if its pages
/// overlap or if their total is not the payload's size, and the payload stays queued.
///
/// As a frame of a [`Message`](super::Message), it arrives contiguous, unless the receiver
/// [places](crate::Incoming::place_into) it into pages.
#[derive(Clone, Debug)]
pub struct Pages<B> {
    buffer: B,
    pages: PageList,
}

impl<B: SendBuffer> Pages<B> {
    /// Selects `pages`, each an (offset, length) in bytes.
    ///
    /// # Errors
    ///
    /// [`InvalidInput`](crate::ErrorKind::InvalidInput), with the buffer, if a page overruns it.
    pub fn new(buffer: B, pages: impl Into<Arc<[(usize, usize)]>>) -> Result<Self, BufferError<B>> {
        let pages = pages.into();
        match contiguous_len(&buffer).and_then(|len| check_bounds(&pages, len)) {
            Ok(()) => Ok(Self { buffer, pages }),
            Err(error) => Err(BufferError::new(error, Some(buffer))),
        }
    }

    /// The whole buffer.
    pub fn into_inner(self) -> B {
        self.buffer
    }

    fn narrow(&self, location: Location) -> Location {
        let span = location.span;
        location.narrow(span, Some(self.pages.clone()))
    }
}

impl<B: SendBuffer> Readable for Pages<B> {
    fn byte_len(&self) -> Option<usize> {
        None
    }

    fn location(&mut self) -> Location {
        let whole = self.buffer.location();
        self.narrow(whole)
    }
}

impl<B: RecvBuffer> Writable for Pages<B> {
    fn location_mut(&mut self) -> Result<Location> {
        check_disjoint(&self.pages, contiguous_len(&self.buffer)?)?;
        let whole = self.buffer.location_mut()?;
        Ok(self.narrow(whole))
    }
}

impl<B: SendBuffer> SendBuffer for Pages<B> {}
impl<B: RecvBuffer> RecvBuffer for Pages<B> {}

impl<B: SendBuffer> IntoFrame for Pages<B> {
    fn into_frame(mut self) -> Frame {
        let location = self.location();
        PagedFrame::freeze(Lease::new(self, location).1)
    }
}

fn contiguous_len(buffer: &impl Readable) -> Result<usize> {
    buffer.byte_len().ok_or_else(|| {
        error!(InvalidInput, "pages cannot be subdivided; select from the underlying buffer")
    })
}

pub(super) fn within(range: impl RangeBounds<usize>, len: usize) -> Result<Range<usize>> {
    let start = match range.start_bound() {
        Bound::Included(&start) => start,
        Bound::Excluded(&start) => start.saturating_add(1),
        Bound::Unbounded => 0,
    };
    let end = match range.end_bound() {
        Bound::Included(&end) => end.saturating_add(1),
        Bound::Excluded(&end) => end,
        Bound::Unbounded => len,
    };
    if start > end || end > len {
        return Err(error!(InvalidInput, "the range {start}..{end} is not within {len} bytes"));
    }
    Ok(start..end)
}

fn check_bounds(pages: &[(usize, usize)], size: usize) -> Result<()> {
    if total_within(pages, size).is_some() {
        return Ok(());
    }
    let overruns = |&(offset, len): &(usize, usize)| offset > size || len > size - offset;
    let Some(index) = pages.iter().position(overruns) else {
        return Err(error!(InvalidInput, "the pages' total length overflows"));
    };
    let (offset, len) = pages[index];
    Err(error!(
        InvalidInput,
        "page {index} (offset {offset}, length {len}) overruns the buffer of {size} bytes"
    ))
}

fn check_disjoint(pages: &[(usize, usize)], within: usize) -> Result<()> {
    if are_distinct_slots(pages, within) {
        return Ok(());
    }
    let mut sorted: Vec<_> = pages.iter().copied().filter(|&(_, len)| len > 0).collect();
    sorted.sort_unstable_by_key(|&(offset, _)| offset);
    match sorted.array_windows().find(|[(offset, len), (next, _)]| offset + len > *next) {
        Some([first, second]) => Err(error!(
            InvalidInput,
            "the destination pages {first:?} and {second:?} overlap; give each byte one page"
        )),
        None => Ok(()),
    }
}

/// Whether the pages are of one size, and each in its own slot of that size, as a cache's are. For
/// many pages that is far quicker to see than sorting them.
fn are_distinct_slots(pages: &[(usize, usize)], within: usize) -> bool {
    let Some(&(_, size @ 1..)) = pages.first() else { return false };
    let words = within / size / 64 + 1;
    if words > 32 * pages.len() {
        return false;
    }
    let (mut taken, shift) = (vec![0u64; words], size.trailing_zeros());
    let mut take = |(offset, len): (usize, usize), slot: usize| {
        let (word, bit) = (&mut taken[slot / 64], 1 << (slot % 64));
        let was_free = *word & bit == 0;
        *word |= bit;
        was_free & (len == size) & (slot * size == offset)
    };
    match size.is_power_of_two() {
        true => pages.iter().all(|&page| take(page, page.0 >> shift)),
        false => pages.iter().all(|&page| take(page, page.0 / size)),
    }
}
