//! Deciding how each frame of a descriptor travels: in the record, as a loan, or as bulk data.

use std::sync::atomic::Ordering;

use bytes::Bytes;
use smallvec::SmallVec;

use super::transfer::{Direction, Run, Transfer};
use super::{Connection, Peer};
use crate::memory::{Layout, Loan};
use crate::message::collect_small;
use crate::protocol::descriptor::{self, Entry, FramePath, INLINE, Segment, Totals};
use crate::protocol::direct::REPLY;
use crate::{Frame, MemoryKind, Result};

/// Below this, a copy costs less than the receiver's cache misses on the sender's memory.
const SMALLEST_LOAN: usize = 64 << 10;

/// A descriptor that is ready to be committed.
#[derive(Default)]
pub(super) struct Outgoing<'a> {
    pub(super) header: &'a [u8],
    /// Read only for the entries that are inline.
    pub(super) frames: &'a [Frame],
    pub(super) entries: SmallVec<[Entry; 2]>,
    pub(super) totals: Totals,
    pub(super) loans: SmallVec<[Loan<'a>; 1]>,
}

impl Connection {
    /// Fills in all but the header and the frames.
    pub(super) fn route_frames<'a>(&'a self, outgoing: &mut Outgoing<'a>) {
        let Outgoing { frames, entries, totals, loans, .. } = outgoing;
        // What would be copied for certain, and the room that it would take in the record.
        let (mut copied, mut inline, mut all_small) = (0, 0, true);
        for frame in *frames {
            match frame.as_host().map(Bytes::len) {
                Some(0) => {}
                Some(len @ ..SMALLEST_LOAN) => {
                    (copied, inline) = (copied + len, descriptor::inline_offset(inline) + len)
                }
                _ => all_small = false,
            }
        }
        if all_small && inline <= INLINE {
            let entry = |frame: &Frame| Entry {
                len: frame.len(),
                kind: MemoryKind::Host,
                path: FramePath::Inline,
            };
            *entries = collect_small(frames.iter().map(entry));
            *totals = Totals { payload: copied, inline, ..Totals::default() };
            return;
        }
        let mut router = self.route.router(copied);
        *entries = collect_small(frames.iter().map(|frame| {
            let (len, kind) = (frame.len(), frame.kind());
            let path = match self.lend(len, || frame.as_host().cloned()) {
                Some(loan) => {
                    loans.push(loan);
                    FramePath::Lent
                }
                None => router.route(len, kind),
            };
            Entry { len, kind, path }
        }));
        *totals = entries.iter().fold(Totals::default(), |mut totals, &entry| {
            totals.add(entry);
            totals
        });
    }

    #[inline(always)]
    pub(super) fn lend(
        &self,
        len: usize,
        bytes: impl FnOnce() -> Option<Bytes>,
    ) -> Option<Loan<'_>> {
        self.ledger.as_ref().filter(|_| len >= SMALLEST_LOAN)?.lend(bytes()?)
    }

    /// Numbers the transfer, and settles in `bulk` how it travels.
    pub(super) fn prepare(
        &self,
        bulk: &mut descriptor::Bulk,
        entries: &[Entry],
        lay_out: impl Fn(&Segment) -> Layout,
    ) -> Result<Box<Transfer>> {
        let segments = descriptor::segments(entries.iter().copied());
        let layouts: SmallVec<[_; 1]> =
            segments.iter().map(|segment| (lay_out(segment), segment.kind)).collect();
        bulk.transfer = self.transfers.fetch_add(1, Ordering::Relaxed) & !REPLY;
        let Peer::Rust { id, version, .. } = self.peer else {
            unreachable!("descriptors go to Rust peers")
        };
        self.route.suit(bulk, version, &layouts);
        let runs =
            layouts.into_iter().map(|(layout, kind)| Run::new(layout, kind, Some(*bulk))).collect();
        Transfer::new(
            self,
            Direction::Send,
            descriptor::bulk_tag(id, bulk.transfer),
            runs,
            Some(*bulk),
        )
        .map(Box::new)
    }
}
