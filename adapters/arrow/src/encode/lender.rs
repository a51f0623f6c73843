//! Copies batches into the shared pool, from which a peer on this host reads them in place.

use arrow_buffer::Buffer;
use bytes::Bytes;
use ucx_comm::HostPool;

use crate::wire::ALIGNMENT;

/// The size from which ucx-comm lends a buffer of the shared pool.
const SMALLEST_LOAN: usize = 64 << 10;
/// How far a producer may get ahead of its consumer.
const WINDOW: usize = 4 << 20;
/// A loan takes almost none of a channel's credit, so nothing would stop a producer whose consumer has
/// stalled. This is too long for a record and is not lent, so a message that has it beside a loan
/// waits until it is received.
static BRAKE: [u8; (32 << 10) + 1] = [0; _];

pub(super) struct Lender {
    pool: HostPool,
    /// The bytes lent since the last message that had to wait.
    ahead: usize,
}

impl Lender {
    pub(super) fn new(pool: HostPool) -> Self {
        Self { pool, ahead: 0 }
    }

    /// A message's frames, the first of which holds all the buffers. Apart, the small ones could not
    /// be lent. `None` if they are too small even together, or the pool is full.
    pub(super) fn join(&mut self, buffers: &[Buffer]) -> Option<Vec<Bytes>> {
        let padded = |buffer: &Buffer| buffer.len().next_multiple_of(ALIGNMENT);
        let len = buffers.iter().map(padded).sum();
        if len < SMALLEST_LOAN {
            return None;
        }
        let mut frame = self.pool.alloc(len).ok()?;
        let mut start = 0;
        for buffer in buffers {
            let (bytes, padding) = frame[start..][..padded(buffer)].split_at_mut(buffer.len());
            bytes.copy_from_slice(buffer);
            padding.fill(0);
            start += padded(buffer);
        }

        let mut frames = vec![frame.freeze()];
        self.ahead += len;
        if self.ahead >= WINDOW {
            self.ahead = 0;
            frames.push(Bytes::from_static(&BRAKE));
        }
        Some(frames)
    }
}
