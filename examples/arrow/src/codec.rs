//! A record batch as a message: its shape is the header, and each Arrow buffer is a frame.

use anyhow::{Context as _, Result, ensure};
use arrow_array::{RecordBatch, make_array};
use arrow_buffer::{BooleanBuffer, Buffer, NullBuffer};
use arrow_data::ArrayData;
use arrow_schema::{DataType, SchemaRef};
use bytes::Bytes;
use serde::{Deserialize, Serialize};
use ucx_comm::{Frame, Message};

/// An array without its buffers. They follow as frames: validity, its own, then its children's.
#[derive(Serialize, Deserialize)]
struct Shape {
    data_type: DataType,
    len: usize,
    offset: usize,
    /// The bit at which the validity bitmap starts, if there is one.
    validity_offset: Option<usize>,
    buffers: usize,
    children: Vec<Shape>,
}

/// Makes a message whose frames share the batch's memory.
pub fn encode(batch: &RecordBatch) -> ucx_comm::Result<Message> {
    let mut buffers = Vec::new();
    let shapes: Vec<_> =
        batch.columns().iter().map(|column| take_apart(&column.to_data(), &mut buffers)).collect();
    Ok(Message::new(&shapes)?.with_frames(buffers.into_iter().map(Bytes::from)))
}

/// Makes a batch whose buffers are the message's frames. Arrow validates them where they lie.
pub fn decode(message: Message, schema: SchemaRef) -> Result<RecordBatch> {
    let shapes: Vec<Shape> = message.header()?;
    let mut frames = message.into_frames().into_iter();
    let columns = shapes.into_iter().map(|shape| assemble(shape, &mut frames).map(make_array));
    Ok(RecordBatch::try_new(schema, columns.collect::<Result<_>>()?)?)
}

fn take_apart(array: &ArrayData, buffers: &mut Vec<Buffer>) -> Shape {
    let validity_offset = array.nulls().map(|nulls| {
        let (byte, bit) = (nulls.offset() / 8, nulls.offset() % 8);
        buffers.push(nulls.buffer().slice_with_length(byte, (bit + nulls.len()).div_ceil(8)));
        bit
    });
    let (offset, own) = trim(array);
    let count = own.len();
    buffers.extend(own);
    Shape {
        data_type: array.data_type().clone(),
        len: array.len(),
        offset,
        validity_offset,
        buffers: count,
        children: array.child_data().iter().map(|child| take_apart(child, buffers)).collect(),
    }
}

/// The array's offset and buffers, less what a slice of booleans or strings does not use.
///
/// Arrow has already trimmed fixed-width values and dictionary keys. Other types travel whole.
fn trim(array: &ArrayData) -> (usize, Vec<Buffer>) {
    match array.data_type() {
        DataType::Boolean => {
            let (byte, bit) = (array.offset() / 8, array.offset() % 8);
            let len = (bit + array.len()).div_ceil(8);
            (bit, vec![array.buffers()[0].slice_with_length(byte, len)])
        }
        DataType::Utf8 | DataType::Binary => {
            let offsets = &array.buffer::<i32>(0)[..=array.len()];
            let (start, end) = (offsets[0], offsets[array.len()]);
            // The one buffer that is rewritten: offsets must count from the first byte sent.
            let offsets: Vec<_> = offsets.iter().map(|offset| offset - start).collect();
            let values = array.buffers()[1].slice_with_length(start as _, (end - start) as _);
            (0, vec![Buffer::from_vec(offsets), values])
        }
        _ => (array.offset(), array.buffers().to_vec()),
    }
}

fn assemble(shape: Shape, frames: &mut impl Iterator<Item = Frame>) -> Result<ArrayData> {
    let mut array = ArrayData::builder(shape.data_type).len(shape.len).offset(shape.offset);
    if let Some(offset) = shape.validity_offset {
        let bitmap = next_buffer(frames)?;
        ensure!(offset + shape.len <= bitmap.len() * 8, "a validity bitmap is too short");
        array = array.nulls(Some(NullBuffer::new(BooleanBuffer::new(bitmap, offset, shape.len))));
    }
    for _ in 0..shape.buffers {
        array = array.add_buffer(next_buffer(frames)?);
    }
    for child in shape.children {
        array = array.add_child_data(assemble(child, frames)?);
    }
    // Without `align_buffers`, a misaligned frame is an error rather than a hidden copy.
    Ok(array.build()?)
}

fn next_buffer(frames: &mut impl Iterator<Item = Frame>) -> Result<Buffer> {
    let frame = frames.next().context("the message has fewer frames than its header describes")?;
    Ok(Bytes::try_from(frame)?.into())
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::table;

    #[test]
    fn decoded_buffers_are_the_frames_themselves() -> Result<()> {
        let batch = table::partition(0, 1, 1).pop().unwrap();
        let message = encode(&batch)?;
        let frames: Vec<_> =
            message.frames().iter().map(|frame| frame.as_host().unwrap().as_ptr()).collect();

        let decoded = decode(message, batch.schema())?;
        assert_eq!(decoded, batch);
        for column in decoded.columns() {
            let data = column.to_data();
            for buffer in data.buffers().iter().chain(data.nulls().map(NullBuffer::buffer)) {
                assert!(frames.contains(&buffer.as_ptr()), "{} was copied", data.data_type());
            }
        }
        Ok(())
    }

    #[test]
    fn a_slice_leaves_the_rest_of_its_table_behind() -> Result<()> {
        let tail = table::partition(0, 1, 1).pop().unwrap();
        let sent: usize = encode(&tail)?.frames().iter().map(Frame::len).sum();
        assert!(sent < 100 * tail.num_rows(), "{sent} bytes for {} rows", tail.num_rows());
        Ok(())
    }
}
