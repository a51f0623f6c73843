//! Scattered memory seen as one run of bytes, and the copies in and out of it.

use std::ops::Range;
use std::sync::Arc;

use smallvec::{SmallVec, smallvec};

use super::cuda::{self, Event};
use super::region::Span;
use super::{AnyBuffer, Device, DeviceFrame, Frame, Keep, Region, Shape};
use crate::Result;
use crate::protocol::{MapEntry, MemoryKind};

/// The most that the CPU copies before it lets other tasks run.
const COPY_STEP: usize = 1 << 20;

/// Maps a run of bytes onto memory. It can have holes: padding, or frames that nobody wants.
pub(crate) struct Layout {
    len: usize,
    /// Offsets in the run, ascending, and the non-empty memory at each.
    pieces: SmallVec<[(usize, Span); 1]>,
    ready: Vec<Event>,
    keep: Keep,
}

type Keeps = SmallVec<[Keep; 1]>;

fn as_one(keeps: Keeps) -> Keep {
    keeps.into_inner().map_or_else(|several| Arc::new(several) as Keep, |[only]| only)
}

/// Live host memory, as the addresses and lengths of an `iovec` array.
pub(crate) struct IoVec {
    entries: SmallVec<[[usize; 2]; 1]>,
    _keep: Keep,
}

impl IoVec {
    /// `region` as a list of one entry, if it is on the host.
    pub(crate) fn of(region: &Region) -> Option<Self> {
        let Span { address, len, device: None, .. } = region.span else { return None };
        Some(Self { entries: smallvec![[address, len]], _keep: region.keep() })
    }

    pub(crate) fn entries(&self) -> &[[usize; 2]] {
        &self.entries
    }
}

/// One copy between two live spans of the same length.
#[derive(Clone, Copy)]
pub(super) struct Move {
    pub(super) from: Span,
    pub(super) to: Span,
}

impl Layout {
    /// Puts each area at its offset. They must be in order, and within `len`.
    pub(crate) fn new(len: usize, areas: impl IntoIterator<Item = (usize, AnyBuffer)>) -> Self {
        let areas = areas.into_iter();
        let mut pieces = SmallVec::with_capacity(areas.size_hint().0);
        let (mut ready, mut keeps) = (Vec::new(), Keeps::new());
        let mut end = 0;
        for (offset, area) in areas {
            assert!(offset >= end, "areas are in order");
            end = offset;
            area.spans().filter(|span| span.len > 0).for_each(|span| {
                pieces.push((end, span));
                end += span.len;
            });
            if !area.ready.is_empty() {
                ready.extend(area.ready);
            }
            if !keeps.last().is_some_and(|last| Arc::ptr_eq(last, &area.region.keep)) {
                keeps.push(area.region.keep);
            }
        }
        assert!(end <= len, "areas fit the layout");
        Self { len, pieces, ready, keep: as_one(keeps) }
    }

    /// Puts some of the frames in `owner` each at its offset, as [`new`](Self::new) does with areas.
    pub(crate) fn of_frames<'a, T: Send + Sync + 'static>(
        len: usize,
        owner: &'a Arc<T>,
        frames_of: impl FnOnce(&'a T) -> &'a [Frame],
        places: &[(usize, usize)],
    ) -> Self {
        let (frames, mut ready, mut end) = (frames_of(owner), Vec::new(), 0);
        let mut last: Option<&DeviceFrame> = None;
        let mut pieces = SmallVec::with_capacity(places.len());
        for &(index, offset) in places {
            assert!(
                offset >= end && !frames[index].is_empty(),
                "frames are in order, and not empty"
            );
            end = offset;
            let mut add = |span: Span| {
                pieces.push((end, span));
                end += span.len;
            };
            match &frames[index] {
                Frame::Host(bytes) => add(Span::host(bytes.as_ptr(), bytes.len())),
                Frame::Device(frame) => {
                    if !last
                        .replace(frame)
                        .is_some_and(|last| Arc::ptr_eq(&last.memory, &frame.memory))
                    {
                        ready.extend(frame.pending(false));
                    }
                    add(frame.span());
                }
                Frame::Paged(frame) => {
                    ready.extend_from_slice(&frame.buffer().ready);
                    frame.buffer().spans().filter(|span| span.len > 0).for_each(add);
                }
            }
        }
        assert!(end <= len, "frames fit the layout");
        Self { len, pieces, ready, keep: owner.clone() }
    }

    /// Puts a range of each region at its offset, as [`new`](Self::new) does with areas. `also` is kept
    /// for as long as they are.
    pub(crate) fn of_parts(
        len: usize,
        parts: &[(usize, &Region, Range<usize>)],
        also: impl Send + Sync + 'static,
    ) -> Self {
        let (mut keeps, mut end) = (Keeps::new(), 0);
        let pieces = parts.iter().map(|(offset, region, range)| {
            assert!(*offset >= end && !range.is_empty(), "parts are in order, and not empty");
            end = offset + range.len();
            if !keeps.iter().any(|keep| Arc::ptr_eq(keep, &region.keep)) {
                keeps.push(region.keep());
            }
            (*offset, region.span.slice(range.clone()))
        });
        let pieces = pieces.collect();
        assert!(end <= len, "parts fit the layout");
        Self { len, pieces, ready: Vec::new(), keep: Arc::new((keeps, also)) }
    }

    pub(crate) fn whole(area: AnyBuffer) -> Self {
        Self::new(area.len(), [(0, area)])
    }

    /// The layouts, end to end.
    pub(crate) fn join<'a>(layouts: impl Iterator<Item = &'a Self>) -> Self {
        let (mut len, mut pieces, mut ready) = (0, SmallVec::new(), Vec::new());
        let mut keeps = Keeps::new();
        for layout in layouts {
            pieces.extend(layout.pieces.iter().map(|&(offset, span)| (len + offset, span)));
            ready.extend_from_slice(&layout.ready);
            keeps.push(layout.keep.clone());
            len += layout.len;
        }
        Self { len, pieces, ready, keep: as_one(keeps) }
    }

    pub(crate) fn len(&self) -> usize {
        self.len
    }

    pub(crate) fn keep(&self) -> Keep {
        self.keep.clone()
    }

    /// Waits for the GPU work that was queued on the memory.
    pub(crate) async fn ready(&self) -> Result<()> {
        for event in &self.ready {
            event.fired().await?;
        }
        Ok(())
    }

    pub(crate) fn is_hole(&self, range: Range<usize>) -> bool {
        self.within(range).next().is_none()
    }

    /// The GPU that holds the first device memory in `range`.
    pub(crate) fn device(&self, range: Range<usize>) -> Option<Device> {
        self.within(range).find_map(|(_, span)| span.device)
    }

    /// The shape of `range`. It counts no more than two pieces.
    pub(crate) fn shape(&self, range: Range<usize>) -> Shape {
        let spans = || self.within(range.clone()).map(|(_, span)| span);
        let on_device = spans().any(|span| span.device.is_some());
        Shape {
            len: range.len(),
            kind: if on_device { MemoryKind::Device } else { MemoryKind::Host },
            pieces: spans().take(2).count(),
            in_place: spans().next().is_some_and(|span| span.in_place && span.len == range.len()),
        }
    }

    /// The first piece of memory in `range`.
    pub(crate) fn region_at(&self, range: Range<usize>) -> Option<Region> {
        let (_, span) = self.within(range).next()?;
        Some(Region { span, keep: self.keep.clone() })
    }

    /// `range` alone.
    pub(crate) fn part(&self, range: Range<usize>) -> Self {
        let (len, pieces) = (range.len(), self.within(range).collect());
        Self { len, pieces, ready: self.ready.clone(), keep: self.keep() }
    }

    /// The GPU that holds all of it.
    pub(crate) fn sole_device(&self) -> Option<Device> {
        let device = self.pieces.first()?.1.device;
        device.filter(|_| self.pieces.iter().all(|(_, span)| span.device == device))
    }

    /// Where `range` lies, if it is all in memory of this `kind`.
    pub(crate) fn map(
        &self,
        range: Range<usize>,
        kind: MemoryKind,
    ) -> Option<SmallVec<[MapEntry; 1]>> {
        let mut entries = SmallVec::<[MapEntry; 1]>::new();
        for (offset, span) in self.within(range.clone()) {
            let next =
                MapEntry { offset: range.start + offset, address: span.address, len: span.len };
            match entries.last_mut() {
                _ if span.kind() != kind => return None,
                // Neighbours on a GPU may be in two allocations.
                Some(last)
                    if kind == MemoryKind::Host
                        && (last.offset + last.len, last.address + last.len)
                            == (next.offset, next.address) =>
                {
                    last.len += next.len
                }
                _ => entries.push(next),
            }
        }
        Some(entries)
    }

    /// `range`, which is all on the host, as a list for UCX to gather. Padding reads as zeros.
    pub(crate) fn list(&self, range: Range<usize>) -> IoVec {
        static ZEROS: [u8; 256] = [0; 256];
        let (mut entries, mut end) = (SmallVec::new(), 0);
        for (offset, span) in
            self.within(range.clone()).chain([(range.len(), Span::host(ZEROS.as_ptr(), 0))])
        {
            assert!(span.device.is_none(), "a list holds only host memory");
            let padding = &ZEROS[..offset - end];
            let both = [Span::host(padding.as_ptr(), padding.len()), span];
            entries.extend(
                both.into_iter().filter(|span| span.len > 0).map(|span| [span.address, span.len]),
            );
            end = offset + span.len;
        }
        IoVec { entries, _keep: self.keep.clone() }
    }

    /// Copies `range` to the start of `into`. On the host, holes become zeros.
    pub(crate) async fn gather(&self, range: Range<usize>, into: &Region) -> Result<()> {
        let (mut moves, mut end) = (Vec::new(), 0);
        let zero = |gap: Range<usize>| {
            if !gap.is_empty() && into.device().is_none() {
                // SAFETY: the gap lies in a host region that this transfer may write.
                unsafe { into.span.slice(gap.clone()).as_ptr().write_bytes(0, gap.len()) };
            }
        };
        for (offset, from) in self.within(range.clone()) {
            zero(end..offset);
            end = offset + from.len;
            moves.push(Move { from, to: into.span.slice(offset..end) });
        }
        zero(end..range.len());
        self.run(moves, into.keep(), true).await
    }

    /// Copies the start of `from` to `range`.
    pub(crate) async fn scatter(&self, range: Range<usize>, from: &Region) -> Result<()> {
        let moves = self
            .within(range)
            .map(|(offset, to)| Move { from: from.span.slice(offset..offset + to.len), to });
        self.run(moves.collect(), from.keep(), true).await
    }

    /// Copies `from` into `to`, which is as long, whatever their kinds.
    pub(crate) async fn copy(from: AnyBuffer, to: AnyBuffer) -> Result<()> {
        let on_gpu = from.device().is_some() && to.device().is_some();
        let (from, to) = (Self::whole(from), Self::whole(to));
        from.ready().await?;
        to.ready().await?;
        let step = if on_gpu { from.len.max(1) } else { COPY_STEP };
        for start in (0..from.len).step_by(step) {
            if start > 0 {
                crate::process::yielding::yield_now().await;
            }
            to.fill(start..from.len.min(start + step), &from).await?;
        }
        Ok(())
    }

    /// Copies the bytes of `range` that both this and `from` have a place for. Both are ready.
    pub(crate) async fn fill(&self, range: Range<usize>, from: &Self) -> Result<()> {
        let mut moves = Vec::new();
        let mut targets = self.within(range.clone()).peekable();
        for (start, source) in from.within(range) {
            let end = start + source.len;
            while let Some(&(offset, target)) = targets.peek().filter(|(offset, _)| *offset < end) {
                let both = start.max(offset)..end.min(offset + target.len);
                if !both.is_empty() {
                    let from = source.slice(both.start - start..both.end - start);
                    moves.push(Move {
                        from,
                        to: target.slice(both.start - offset..both.end - offset),
                    });
                }
                if offset + target.len > end {
                    break;
                }
                targets.next();
            }
        }
        drop(targets);
        self.run(moves, from.keep(), false).await
    }

    /// `other` owns the spans that are not this layout's. If `pinned`, kernels can reach those that
    /// are on the host.
    async fn run(&self, mut moves: Vec<Move>, other: Keep, pinned: bool) -> Result<()> {
        moves.retain(|Move { from, to }| {
            let on_host = from.device.is_none() && to.device.is_none();
            if on_host {
                // SAFETY: both spans are live host memory of this length, and the target is a
                // region that this transfer may write.
                unsafe { std::ptr::copy(from.as_ptr(), to.as_ptr(), from.len) };
            }
            !on_host
        });
        if moves.is_empty() {
            return Ok(());
        }
        let all_on_gpu = self.pieces.iter().all(|(_, span)| span.device.is_some());
        // SAFETY: the two owners keep every span alive, and the targets may be written.
        unsafe { cuda::copy(moves, pinned && all_on_gpu, Arc::new((self.keep.clone(), other))) }
            .await
    }

    /// The memory within `range`, with offsets from its start.
    pub(crate) fn within(&self, range: Range<usize>) -> impl Iterator<Item = (usize, Span)> {
        let Range { start, end } = range;
        let first = self.pieces.partition_point(|(offset, span)| offset + span.len <= start);
        self.pieces[first..].iter().take_while(move |(offset, _)| *offset < end).map(
            move |&(offset, span)| {
                let part = start.saturating_sub(offset)..span.len.min(end - offset);
                (offset + part.start - start, span.slice(part))
            },
        )
    }
}
