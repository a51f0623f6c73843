//! The two directions of a byte stream, which its async and its blocking form share.

use std::sync::Arc;
use std::task::{Context, Poll, ready};

use bytes::{Buf, Bytes};

use crate::Result;
use crate::channel::Half;
use crate::progress::WaitKey;

pub(super) struct ReadHalf {
    half: Arc<Half>,
    key: WaitKey,
    unread: Bytes,
}

impl ReadHalf {
    pub(super) fn new(half: Arc<Half>) -> Self {
        Self { half, key: WaitKey::default(), unread: Bytes::new() }
    }

    pub(super) fn channel(&self) -> &Half {
        &self.half
    }

    /// Waits until there are bytes to read, or the stream has ended.
    pub(super) fn poll_fill(&mut self, cx: &mut Context<'_>) -> Poll<Result<()>> {
        let Self { half, key, unread } = self;
        while unread.is_empty() {
            match ready!(half.peer.receiver().poll_read(cx, half.id, key))? {
                Some(bytes) => *unread = bytes,
                None => break,
            }
        }
        Poll::Ready(Ok(()))
    }

    /// Says whether there are bytes to read, and does not wait for any.
    pub(super) fn try_fill(&mut self) -> bool {
        if self.unread.is_empty() {
            self.unread = self.half.peer.receiver().try_read(self.half.id).unwrap_or_default();
        }
        !self.unread.is_empty()
    }

    /// Gives `put` the bytes that have arrived, up to `room` of them, and says how many that was.
    pub(super) fn drain(&mut self, room: usize, mut put: impl FnMut(&[u8])) -> usize {
        let mut left = room;
        while left > 0 && self.try_fill() {
            let len = self.unread.len().min(left);
            put(&self.unread[..len]);
            self.consume(len);
            left -= len;
        }
        room - left
    }

    pub(super) fn unread(&self) -> &[u8] {
        &self.unread
    }

    pub(super) fn consume(&mut self, len: usize) {
        if len < self.unread.len() {
            self.unread.advance(len);
        } else {
            // This lets go of the piece, which may lie in the peer's send buffer.
            self.unread = Bytes::new();
        }
    }

    pub(super) fn stop_waiting(&mut self) {
        self.half.peer.receiver().stop_reading(self.half.id, &mut self.key);
    }
}

impl Drop for ReadHalf {
    fn drop(&mut self) {
        self.stop_waiting();
    }
}

pub(super) struct WriteHalf {
    half: Arc<Half>,
    key: WaitKey,
}

impl WriteHalf {
    pub(super) fn new(half: Arc<Half>) -> Self {
        Self { half, key: WaitKey::default() }
    }

    pub(super) fn channel(&self) -> &Half {
        &self.half
    }

    pub(super) fn poll_write(&mut self, cx: &mut Context<'_>, bytes: &[u8]) -> Poll<Result<usize>> {
        self.half.peer.sender().poll_write(cx, self.half.id, &mut self.key, bytes)
    }

    pub(super) fn finish(&self) {
        self.half.peer.finish_channel(self.half.id);
    }

    pub(super) fn reset(&self, reason: &str) {
        self.half.peer.reset_channel(self.half.id, reason);
    }

    pub(super) fn stop_waiting(&mut self) {
        self.half.peer.sender().stop_writing(self.half.id, &mut self.key);
    }
}

impl Drop for WriteHalf {
    fn drop(&mut self) {
        self.stop_waiting();
    }
}
