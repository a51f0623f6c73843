//! From messages to record batches.

mod arrays;
mod parts;
mod validation;

use std::fmt;
use std::sync::Arc;

use arrow_array::{RecordBatch, RecordBatchOptions, make_array};
use arrow_data::ArrayData;
use arrow_schema::SchemaRef;
use ucx_comm::{Error, ErrorKind, Message, Result};

use self::arrays::Reader;
use self::parts::Parts;
use self::validation::Validation;
use crate::wire::{Header, malformed};

/// Turns the messages of an [`Encoder`](crate::Encoder) back into batches, whose buffers are the
/// messages' frames. It keeps the last dictionary of each column.
#[derive(Default)]
pub struct Decoder {
    validation: Validation,
    stream: Option<Stream>,
}

/// What earlier messages have left.
struct Stream {
    schema: SchemaRef,
    next: u64,
    dictionaries: Vec<Option<ArrayData>>,
}

impl Decoder {
    /// A decoder that validates every array, so that no message can make an unsound one.
    pub fn new() -> Self {
        Self::default()
    }

    /// A decoder that checks the types and the sizes of buffers, but not the offsets, keys and text
    /// in them.
    ///
    /// # Safety
    ///
    /// Each message must be one that an [`Encoder`](crate::Encoder) made of valid arrays, unchanged,
    /// and those since the last schema must come from the same encoder. Arrow reads out of bounds if
    /// an array is not valid.
    #[allow(unsafe_code, reason = "the caller vouches for the sender")]
    pub unsafe fn without_validation() -> Self {
        Self { validation: Validation::Vouched, stream: None }
    }

    /// Decodes the stream's next message. It copies only a dictionary that grows, Booleans that
    /// span more bytes than their validity, and a frame that you have placed at an address that does
    /// not suit its values.
    ///
    /// # Errors
    ///
    /// [`Protocol`](ErrorKind::Protocol) if the message is no batch, is of another version, is
    /// malformed, or does not follow the one before. Once a batch has been refused, so are those that
    /// follow it, until one brings a schema.
    pub fn decode(&mut self, message: Message) -> Result<RecordBatch> {
        let Header { sequence, schema, numbers, joined } = Header::parse(message.raw_header())?;
        let mut stream = match (schema, self.stream.take()) {
            (Some(schema), _) if sequence == 0 => {
                let schema = Arc::new(schema.into_schema().map_err(malformed)?);
                Stream { schema, next: 0, dictionaries: Vec::new() }
            }
            (None, Some(stream)) if sequence == stream.next => stream,
            (_, stream) => return Err(out_of_order(sequence, stream.map_or(0, |old| old.next))),
        };
        let mut parts = Parts::new(numbers, message.into_frames(), joined).map_err(malformed)?;
        let rows = parts.count().map_err(malformed)?;

        let mut reader = Reader::new(&mut parts, &mut stream.dictionaries, self.validation);
        let columns = stream.schema.fields().iter().map(|field| {
            let column = reader.child(field, Some(rows)).map_err(malformed)?;
            Ok(make_array(column))
        });
        let columns = columns.collect::<Result<_>>()?;
        parts.finish().map_err(malformed)?;

        let options = RecordBatchOptions::new().with_row_count(Some(rows));
        let batch = RecordBatch::try_new_with_options(stream.schema.clone(), columns, &options)
            .map_err(malformed)?;
        stream.next += 1;
        self.stream = Some(stream);
        Ok(batch)
    }
}

impl fmt::Debug for Decoder {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Decoder").field("validation", &self.validation).finish_non_exhaustive()
    }
}

fn out_of_order(sequence: u64, expected: u64) -> Error {
    Error::new(
        ErrorKind::Protocol,
        format!(
            "batch {sequence} of a stream came where batch {expected} was due; give one decoder \
             every message of one encoder, in order"
        ),
    )
}
