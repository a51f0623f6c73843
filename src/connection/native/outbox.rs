//! Putting records on the wire, in order and in pieces that the transport carries whole.

use crate::memory::HOST_ALIGN;
use crate::protocol::descriptor;
use crate::protocol::record::{self, Prefix, Record};
use crate::transfer::{Route, plan};
use crate::ucp::{EndpointId, Worker};

/// A scratch buffer that has grown past this is not kept.
const SCRATCH_KEPT: usize = 128 << 10;
/// Longer records gain nothing from sharing an active message.
const LONGEST_BATCHED: usize = 1 << 10;

pub(super) struct Outbox {
    endpoint: EndpointId,
    next: Prefix,
    fragment: usize,
    /// The peer takes batches.
    batches: bool,
    /// Control records, which often arise where UCX cannot be called, and where each ends.
    queued: (Vec<u8>, Vec<usize>),
    record: Vec<u8>,
    piece: Vec<u8>,
}

impl Outbox {
    pub(super) fn new(endpoint: EndpointId, route: &Route) -> Self {
        Self {
            endpoint,
            next: Prefix { connection: route.their_id, sequence: 0 },
            fragment: plan::longest_piece(&route.link),
            batches: route.link.version >= 2,
            queued: Default::default(),
            record: Vec::new(),
            piece: Vec::new(),
        }
    }

    /// Queues a record for the next [`flush`](Self::flush), which comes before the lock is released.
    pub(super) fn queue(&mut self, record: Record<'_>) {
        let (bytes, ends) = &mut self.queued;
        record.encode(bytes);
        ends.push(bytes.len());
    }

    #[inline]
    pub(super) fn has_queued(&self) -> bool {
        !self.queued.1.is_empty()
    }

    #[inline]
    pub(super) fn flush(&mut self, worker: Option<&mut Worker>) {
        if self.has_queued() {
            self.send_queued(worker);
        }
    }

    fn send_queued(&mut self, worker: Option<&mut Worker>) {
        let (mut bytes, mut ends) = std::mem::take(&mut self.queued);
        if let Some(worker) = worker {
            let mut start = 0;
            for &end in &ends {
                self.begin().extend_from_slice(&bytes[std::mem::replace(&mut start, end)..end]);
                // Never in a batch, which a peer that has failed does not look into.
                self.send_alone(worker);
            }
        }
        bytes.clear();
        ends.clear();
        self.queued = (bytes, ends);
    }

    /// Sends the record that `encode` appends, followed by `frames`, which take `len` bytes with their
    /// padding.
    #[inline(always)]
    pub(super) fn send<'a>(
        &mut self,
        worker: &mut Worker,
        encode: impl FnOnce(&mut Vec<u8>),
        frames: impl Iterator<Item = &'a [u8]>,
        len: usize,
    ) {
        encode(self.begin());
        if self.record.len() + len > self.fragment {
            return self.send_in_pieces(worker, frames, len);
        }
        descriptor::padded(frames, |bytes| self.record.extend_from_slice(bytes));
        if !(worker.is_backed_up() && self.join_batch(worker)) {
            self.send_alone(worker);
        }
    }

    #[inline(always)]
    fn begin(&mut self) -> &mut Vec<u8> {
        self.record.clear();
        self.record.extend_from_slice(&self.next.encode());
        &mut self.record
    }

    #[inline(always)]
    fn send_alone(&mut self, worker: &mut Worker) {
        self.next.sequence = self.next.sequence.wrapping_add(1);
        worker.send_record(self.endpoint, &mut self.record);
    }

    /// Records that would only queue behind others go together, in one active message.
    fn join_batch(&mut self, worker: &mut Worker) -> bool {
        let record = &self.record[Prefix::LEN..];
        if !self.batches || record.len() > LONGEST_BATCHED {
            return false;
        }
        let Some(backlog) = worker.backlog(self.endpoint, self.fragment - LONGEST_BATCHED - 2)
        else {
            return false;
        };
        if backlog.is_empty() {
            backlog.extend_from_slice(&self.next.encode());
            Record::Batch { records: &[] }.encode(backlog);
            self.next.sequence = self.next.sequence.wrapping_add(1);
        }
        record::batch(backlog, record);
        true
    }

    /// Copies the frames only once, straight into the pieces.
    fn send_in_pieces<'a>(
        &mut self,
        worker: &mut Worker,
        frames: impl Iterator<Item = &'a [u8]>,
        len: usize,
    ) {
        let start = std::mem::take(&mut self.record);
        let head = &start[Prefix::LEN..];
        let (whole, align) = (head.len() + len, (head.len() % HOST_ALIGN) as u8);
        // Pieces of one size, so that the receiver has something to work on sooner.
        let pieces = whole.div_ceil(self.fragment - Record::FRAGMENT_OVERHEAD);
        let longest = whole.div_ceil(pieces) + Record::FRAGMENT_OVERHEAD;
        self.begin_piece(Record::First { len: whole as u32, align, bytes: &[] }, longest);
        let mut put = |mut bytes: &[u8]| {
            while let Some(part) = bytes.split_off(..bytes.len().min(longest - self.piece.len())) {
                self.piece.extend_from_slice(part);
                if bytes.is_empty() {
                    break;
                }
                worker.send_record(self.endpoint, &mut self.piece);
                self.begin_piece(Record::More { bytes: &[] }, longest);
            }
        };
        put(head);
        descriptor::padded(frames, put);
        worker.send_record(self.endpoint, &mut self.piece);
        if start.capacity() <= SCRATCH_KEPT {
            self.record = start;
        }
    }

    fn begin_piece(&mut self, kind: Record<'_>, longest: usize) {
        self.piece.clear();
        self.piece.reserve(longest);
        self.piece.extend_from_slice(&self.next.encode());
        self.next.sequence = self.next.sequence.wrapping_add(1);
        kind.encode(&mut self.piece);
    }
}
