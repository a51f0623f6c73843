//! The tests of `ucx-comm-arrow`. Those in `streams` and `integration` use real processes.

#[path = "../../../../tests/support/mod.rs"]
mod support;

mod dictionaries;
mod integration;
mod logical;
mod malformed;
mod properties;
mod random;
mod slices;
mod streams;
mod wire;

use arrow_array::{ArrayRef, RecordBatch};
use ucx_comm::{Frame, Message};
use ucx_comm_arrow::{Decoder, Encoder};

fn batch_of(column: ArrayRef) -> RecordBatch {
    RecordBatch::try_from_iter_with_nullable([("column", column, true)]).unwrap()
}

/// The bytes in a message's frames.
fn size(message: &Message) -> usize {
    message.frames().iter().map(Frame::len).sum()
}

/// An encoder and its decoder, with no channel between them.
#[derive(Default)]
struct Codec {
    encoder: Encoder,
    decoder: Decoder,
}

impl Codec {
    /// Asserts that the batch comes through, and returns what came and the bytes that it took.
    #[track_caller]
    fn pass(&mut self, batch: &RecordBatch) -> (RecordBatch, usize) {
        let message = self.encoder.encode(batch).unwrap();
        let size = size(&message);
        let decoded = self.decoder.decode(message).unwrap();
        logical::assert_same(&decoded, batch);
        (decoded, size)
    }

    #[track_caller]
    fn size_of(&mut self, column: ArrayRef) -> usize {
        self.pass(&batch_of(column)).1
    }
}
