//! From record batches to messages.

mod arrays;
mod dictionary;
mod lender;
mod parts;
mod selection;
mod views;

use std::fmt;
use std::sync::Arc;

use arrow_array::RecordBatch;
use arrow_buffer::Buffer;
use arrow_schema::SchemaRef;
use bytes::Bytes;
use ucx_comm::{Context, Endpoint, Message, Result, Transport};

use self::arrays::Writer;
use self::dictionary::Sent;
use self::lender::Lender;
use crate::schema::Description;
use crate::wire::{Header, unsendable};

/// Turns the batches of one stream into messages, for one [`Decoder`](crate::Decoder).
///
/// The schema and the dictionaries travel only when they change, so the decoder must be given every
/// message, in order. If one is lost, go on with a new encoder. An encoder keeps the last dictionary
/// of each column alive.
#[derive(Default)]
pub struct Encoder {
    lender: Option<Lender>,
    stream: Option<Stream>,
}

/// What the decoder knows.
struct Stream {
    schema: SchemaRef,
    next: u64,
    dictionaries: Vec<Sent>,
}

impl Encoder {
    /// An encoder whose frames share the memory of the batches.
    pub fn new() -> Self {
        Self::default()
    }

    /// The best encoder for the link to `peer`, which must belong to `context`.
    ///
    /// On shared memory it copies each batch of 64 KiB or more into one buffer of the context's
    /// [shared pool](Context::shared_pool), which the peer reads in place. That takes the place of
    /// the kernel's slower copy, and only one send in each 4 MiB waits for its receiver. The buffer
    /// returns to the pool when the peer has dropped every array of the batch. If the pool is full,
    /// and on any other link, this is the same as [`new`](Self::new).
    pub fn for_peer(context: &Context, peer: &Endpoint) -> Self {
        let lends = peer.transports().host() == Transport::SharedMemory;
        Self { lender: lends.then(|| Lender::new(context.shared_pool().clone())), stream: None }
    }

    /// Makes the stream's next message. The schema may differ from that of the batch before.
    ///
    /// # Errors
    ///
    /// [`InvalidInput`](ucx_comm::ErrorKind::InvalidInput) if an array has 2³² values or more, or a
    /// type is invalid or nests more than 64 deep. The encoder stays usable.
    pub fn encode(&mut self, batch: &RecordBatch) -> Result<Message> {
        let schema = batch.schema_ref();
        // An error leaves no stream, so the next message depends on nothing.
        let (mut stream, description) = match self.stream.take() {
            Some(stream) if Arc::ptr_eq(&stream.schema, schema) || stream.schema == *schema => {
                (stream, None)
            }
            _ => {
                let description = Description::of(schema)
                    .map_err(|cause| unsendable(cause, "cast the column to another type"))?;
                (
                    Stream { schema: schema.clone(), next: 0, dictionaries: vec![] },
                    Some(description),
                )
            }
        };
        let parts = Writer::batch(batch, &mut stream.dictionaries)?;
        let (numbers, buffers) = parts.into_inner();
        let mut header =
            Header { sequence: stream.next, schema: description, numbers, joined: None };
        stream.next += 1;
        self.stream = Some(stream);

        if let Some(frames) = self.lender.as_mut().and_then(|lender| lender.join(&buffers)) {
            header.joined = Some(buffers.iter().map(Buffer::len).collect());
            return Ok(Message::from_raw_header(header.to_bytes()).with_frames(frames));
        }
        let frames = buffers.into_iter().map(|buffer| Bytes::from_owner(Owner(buffer)));
        Ok(Message::from_raw_header(header.to_bytes()).with_frames(frames))
    }

    /// Makes the next message depend on none before it.
    pub(crate) fn restart(&mut self) {
        self.stream = None;
    }
}

impl fmt::Debug for Encoder {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Encoder").field("lends", &self.lender.is_some()).finish_non_exhaustive()
    }
}

struct Owner(Buffer);

impl AsRef<[u8]> for Owner {
    fn as_ref(&self) -> &[u8] {
        &self.0
    }
}
