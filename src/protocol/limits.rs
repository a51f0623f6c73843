//! What a context is willing to receive. Rust peers learn it in the hello, and refuse to send more.

use super::MemoryKind;
use super::descriptor::{self, INLINE};
use crate::{Result, error};

/// Sizes on the wire have 56 bits.
pub const LARGEST_MESSAGE: usize = (1 << 56) - 1;
/// These two keep a record's length within 32 bits.
pub const LARGEST_HEADER: usize = 1 << 30;
pub const MOST_FRAMES: usize = 1 << 26;

pub const LARGEST_EAGER_BUDGET: usize = 4 << 20;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Limits {
    pub header_size: usize,
    pub frames: usize,
    pub message_size: usize,
    /// Unread bytes on one channel, or under all tags together.
    pub window: usize,
    /// Unread bytes on the connection.
    pub unread: usize,
    /// Open channels that the peer started.
    pub channels: usize,
}

impl Default for Limits {
    fn default() -> Self {
        Self {
            header_size: 64 << 20,
            frames: 1 << 20,
            message_size: 256 << 30,
            window: 4 << 20,
            unread: 64 << 20,
            channels: 1 << 16,
        }
    }
}

impl Limits {
    /// Checks a message of `frames` frames that hold `payload` bytes in all.
    #[inline]
    pub fn check(&self, header: usize, frames: usize, payload: usize) -> Result<()> {
        let refuse = |what, found, limit, setting| {
            Err(error!(
                LimitExceeded,
                "{what} is {found}, past the receiver's limit of {limit}; send less, or raise its `{setting}`"
            ))
        };
        if header > self.header_size {
            refuse("the header's size", header, self.header_size, "max_header_size")
        } else if frames > self.frames {
            refuse("the number of frames", frames, self.frames, "max_frames")
        } else if payload > self.message_size {
            refuse("the payload's size", payload, self.message_size, "max_message_size")
        } else {
            Ok(())
        }
    }

    /// From version 3: how much of a connection's messages above 32 KiB may have been sent before they
    /// are received. It is also the size of the sender's buffer on shared memory.
    pub fn eager_budget(&self) -> usize {
        LARGEST_EAGER_BUDGET.min(self.window).min(self.unread)
    }

    /// The longest record that a peer within these limits can send.
    pub fn longest_record(&self) -> usize {
        self.header_size
            + self.frames * descriptor::LONGEST_ENTRY
            + 2 * INLINE
            // Every frame that holds a byte may be padded.
            + self.frames.min(INLINE) * descriptor::alignment(MemoryKind::Host)
            + self.eager_budget()
    }
}
