//! String and binary views.
//!
//! Slicing, filtering or taking from a view array keeps all its data buffers, so the rows of a batch
//! often show a small part of them.

use arrow_array::types::ByteViewType;
use arrow_array::{Array, GenericByteViewArray};
use arrow_buffer::Buffer;
use arrow_data::{ByteView, MAX_INLINE_VIEW_LEN};
use ucx_comm::Result;

use super::parts::Parts;

/// One more frame costs about as much as sending this many bytes.
const FRAME_COST: usize = 512;
/// A view's offset is a signed 32-bit number.
const LARGEST_BUFFER: usize = i32::MAX as usize;

pub(super) fn write<T: ByteViewType>(
    parts: &mut Parts,
    array: &GenericByteViewArray<T>,
) -> Result<()> {
    let usage = Usage::of(array);
    let spans = || usage.spans.iter().filter(|span| span.is_used());
    let in_place: usize = spans().map(|span| span.end - span.start + FRAME_COST).sum();
    // Views can share bytes, so gathering can also make them more.
    let gathered = usage.shown + FRAME_COST;
    let (views, buffers) = if gathered + gathered / 8 < in_place {
        gather(array, &usage)
    } else {
        trim(array, &usage)
    };
    parts.buffer(views);
    parts.count(buffers.len())?;
    buffers.into_iter().for_each(|buffer| parts.buffer(buffer));
    Ok(())
}

/// What the views point to.
struct Usage {
    /// For each data buffer, the first and last byte that a valid row shows.
    spans: Vec<Span>,
    /// The bytes that valid rows show of the data buffers, counting repeats.
    shown: usize,
    /// Whether a null row points into a data buffer.
    has_stale_views: bool,
}

#[derive(Clone, Copy)]
struct Span {
    start: usize,
    end: usize,
}

impl Usage {
    fn of<T: ByteViewType>(array: &GenericByteViewArray<T>) -> Self {
        let mut spans = vec![Span { start: usize::MAX, end: 0 }; array.data_buffers().len()];
        let (mut shown, mut has_stale_views) = (0, false);
        // With no data buffers, every value is in its view.
        let views = if spans.is_empty() { &[][..] } else { array.views() };
        for (row, &view) in views.iter().enumerate() {
            let view = ByteView::from(view);
            if view.length <= MAX_INLINE_VIEW_LEN {
                continue;
            }
            if array.is_null(row) {
                has_stale_views = true;
                continue;
            }
            let (start, len) = (view.offset as usize, view.length as usize);
            let span = &mut spans[view.buffer_index as usize];
            *span = Span { start: span.start.min(start), end: span.end.max(start + len) };
            shown += len;
        }
        Self { spans, shown, has_stale_views }
    }
}

impl Span {
    fn is_used(&self) -> bool {
        self.start < self.end
    }
}

/// Cuts each data buffer down to its span, with no copy of the data.
fn trim<T: ByteViewType>(array: &GenericByteViewArray<T>, usage: &Usage) -> (Buffer, Vec<Buffer>) {
    let (mut buffers, mut moves, mut moved) = (Vec::new(), Vec::new(), usage.has_stale_views);
    for (index, (span, buffer)) in usage.spans.iter().zip(array.data_buffers()).enumerate() {
        moves.push((buffers.len() as u32, span.start as u32));
        if span.is_used() {
            moved |= span.start > 0 || index != buffers.len();
            buffers.push(buffer.slice_with_length(span.start, span.end - span.start));
        }
    }
    if !moved {
        return (array.views().inner().clone(), buffers);
    }
    let views = rewrite(array, |view| {
        let (index, start) = moves[view.buffer_index as usize];
        view.with_buffer_index(index).with_offset(view.offset - start)
    });
    (views, buffers)
}

/// Copies the values together.
fn gather<T: ByteViewType>(
    array: &GenericByteViewArray<T>,
    usage: &Usage,
) -> (Buffer, Vec<Buffer>) {
    let (sources, mut buffers) = (array.data_buffers(), Vec::new());
    let mut open = Vec::with_capacity(usage.shown.min(LARGEST_BUFFER));
    let views = rewrite(array, |view| {
        let value =
            &sources[view.buffer_index as usize][view.offset as usize..][..view.length as usize];
        if open.len() + value.len() > LARGEST_BUFFER {
            buffers.push(Buffer::from_vec(std::mem::take(&mut open)));
        }
        let view = view.with_buffer_index(buffers.len() as u32).with_offset(open.len() as u32);
        open.extend_from_slice(value);
        view
    });
    buffers.push(Buffer::from_vec(open));
    (views, buffers)
}

/// New views, in which `relocate` has moved each valid one that points into a data buffer.
fn rewrite<T: ByteViewType>(
    array: &GenericByteViewArray<T>,
    mut relocate: impl FnMut(ByteView) -> ByteView,
) -> Buffer {
    let views = array.views().iter().enumerate().map(|(row, &view)| match ByteView::from(view) {
        ByteView { length: ..=MAX_INLINE_VIEW_LEN, .. } => view,
        _ if array.is_null(row) => 0,
        long => relocate(long).as_u128(),
    });
    Buffer::from_vec(views.collect())
}
