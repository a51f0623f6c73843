//! What cannot be sent or received, and the error for each.

use std::sync::{Arc, mpsc};
use std::thread;
use std::time::Duration;

use arrow_array::{Int32Array, NullArray, new_empty_array};
use arrow_schema::DataType;
use serde_json::{Value, json};
use ucx_comm::{ErrorKind, Message};
use ucx_comm_arrow::{Decoder, Encoder};

use crate::support::assert_error;
use crate::wire::{field, message};
use crate::{Codec, batch_of};

fn ints(values: &[i32]) -> Vec<u8> {
    values.iter().flat_map(|value| value.to_le_bytes()).collect()
}

/// Messages that start a stream, each with words from its error.
pub fn messages() -> Vec<(Message, &'static str)> {
    let first = |fields: &[Value], numbers: &[u32], frames: &[&[u8]]| {
        message(json!([0, [{}, fields], numbers, null]), frames)
    };
    let leaf = |kind| field("a", kind, &[], 0);
    let one = |kind, frames: &[&[u8]]| first(&[leaf(kind)], &[1, 1, 0], frames);
    let typed = |fields: &[Value]| first(fields, &[0], &[]);
    let view = |view: &[u8], data: &[u8]| first(&[leaf("utf8_view")], &[1, 1, 0, 1], &[view, data]);
    let joined = |lens: Value, frames: &[&[u8]]| {
        message(json!([0, [{}, [leaf("int8")]], [1, 1, 0], lens]), frames)
    };
    let dictionary = [field("a", "dictionary", &[0], 2), leaf("int8"), leaf("int8")];
    let list = [field("a", "list", &[], 1), leaf("null")];
    let union = [field("a", "dense_union", &[3], 1), leaf("null")];
    let runs = [
        field("a", "run_ends", &[], 2),
        json!(["e", "int32", [], null, false, {}, 0]),
        leaf("null"),
    ];
    let required = json!(["a", "int8", [], null, false, {}, 0]);
    let required_items = [field("a", "fixed_list", &[1], 1), required.clone()];
    let abcd = i32::from_le_bytes(*b"abcd");
    vec![
        (Message::default(), "not a record batch"),
        (Message::from_raw_header(&b"\xc1A\x02"[..]), "version 2"),
        (Message::from_raw_header(&b"\xc1A\x01\x94"[..]), "does not parse"),
        (
            Message::from_raw_header([&b"\xc1A\x01\x81\xa1x"[..], &[0x91; 20_000]].concat()),
            "does not parse",
        ),
        (message(json!([5, null, [0], null]), &[]), "batch 5"),
        // Types.
        (typed(&[leaf("int7")]), "invalid type"),
        (typed(&[field("a", "fixed_binary", &[-1], 0)]), "invalid type"),
        (typed(&[field("a", "decimal128", &[300, 0], 0)]), "invalid type"),
        (typed(&[field("a", "map", &[0], 1), leaf("int8")]), "invalid type"),
        (typed(&[field("a", "dictionary", &[0], 2), leaf("utf8"), leaf("utf8")]), "invalid type"),
        (typed(&[field("a", "run_ends", &[], 2), leaf("int8"), leaf("utf8")]), "invalid type"),
        (
            typed(&[field("a", "dense_union", &[1, 1], 2), leaf("int8"), leaf("int8")]),
            "invalid type",
        ),
        (typed(&[field("a", "dense_union", &[-1], 1), leaf("int8")]), "invalid type"),
        (typed(&[field("a", "dense_union", &[1, 2], 1), leaf("int8")]), "invalid type"),
        (typed(&[field("a", "struct", &[], usize::MAX)]), "middle of a field"),
        (typed(&vec![field("a", "list", &[], 1); 1000]), "64 deep"),
        // Sizes.
        (one("int32", &[]), "too few buffers"),
        (one("int32", &[&[0; 5]]), "5 bytes instead of 4"),
        (one("int32", &[&[0; 4], &[]]), "left over"),
        (first(&[leaf("int8")], &[1, 1], &[&[0]]), "too few numbers"),
        (first(&[leaf("int8")], &[2, 1, 0], &[&[0]]), "1 values instead of 2"),
        (first(&[leaf("int8")], &[1, 1, 1, 8], &[&[0; 2], &[0]]), "bit 8"),
        (first(&[leaf("int8")], &[9, 9, 1, 0], &[&[0], &[0; 9]]), "1 bytes instead of 2"),
        (first(&[leaf("null")], &[1, 1, 1, 0], &[&[0]]), "validity"),
        (first(&[leaf("int64")], &[u32::MAX, u32::MAX, 0], &[&[0; 8]]), "8 bytes instead"),
        (joined(json!([2]), &[&[0]]), "overrun"),
        (joined(json!([1, usize::MAX]), &[&[0; 128]]), "overrun"),
        (joined(json!([1]), &[]), "no frame"),
        // Values.
        (first(&[required], &[1, 1, 1, 0], &[&[0], &[0]]), "non-nullable"),
        (first(&required_items, &[2, 2, 1, 0, 2, 1, 0], &[&[1], &[0], &[0; 2]]), "non-nullable"),
        (one("utf8", &[&ints(&[0, 1]), &[0xff]]), "UTF8"),
        (one("utf8", &[&ints(&[0, 2]), b"a"]), "offset"),
        (one("utf8", &[&ints(&[-1, 1]), b"a"]), "offset"),
        (one("utf8", &[&ints(&[0, 1]), "é".as_bytes()]), "utf-8"),
        (first(&[leaf("utf8")], &[2, 2, 0], &[&ints(&[0, 9, 1]), b"a"]), "offset"),
        (first(&list, &[2, 2, 0, 1, 0], &[&ints(&[0, 9, 1])]), "offset"),
        (view(&ints(&[1, 0xff, 0, 0]), b""), "UTF-8"),
        (view(&ints(&[12, 0, 0, i32::MIN]), b""), "UTF-8"),
        (view(&ints(&[1, 0x0141, 0, 0]), b""), "padding"),
        (view(&ints(&[13, abcd, 1, 0]), b"abcdefghijklm"), "buffer index"),
        (view(&ints(&[13, abcd, 0, 1]), b"abcdefghijklm"), "buffer slice"),
        (view(&ints(&[13, abcd, 0, 0]), b"bbcdefghijklm"), "prefix"),
        (view(&ints(&[13, abcd, 0, 0]), b"abcdefghijkl\xff"), "UTF-8"),
        (first(&dictionary, &[1, 1, 0, 1, 1, 0], &[&[1], &[0]]), "out of bounds"),
        (first(&dictionary, &[1, 1, 0, 1, 1, 0], &[&[0xff], &[0]]), "out of bounds"),
        (first(&dictionary, &[1, 1, 0, 1, 0, 0], &[&[0], &[]]), "out of bounds"),
        (first(&dictionary, &[1, 1, 0, 2], &[&[0]]), "never sent"),
        (first(&dictionary, &[1, 1, 0, 9], &[&[0]]), "mode 9"),
        (first(&union, &[1, 1, 0, 1, 0], &[&[4], &ints(&[0])]), "Type id"),
        (first(&union, &[1, 1, 0, 1, 0], &[&[3], &ints(&[1])]), "Offsets"),
        (first(&runs, &[3, 3, 0, 1, 0, 1, 0], &[&ints(&[2])]), "run_ends"),
    ]
}

#[test]
fn a_lost_message_is_noticed_and_a_new_encoder_recovers() {
    let (mut codec, batch) = (Codec::default(), batch_of(Arc::new(Int32Array::from(vec![1]))));
    codec.pass(&batch);
    let lost = codec.encoder.encode(&batch).unwrap();
    let error = codec.decoder.decode(codec.encoder.encode(&batch).unwrap()).unwrap_err();
    assert_error(&error, ErrorKind::Protocol, &["batch 2", "batch 1 was due", "in order"]);
    codec.decoder.decode(lost).unwrap_err();
    codec.encoder = Encoder::new();
    codec.pass(&batch);
}

#[test]
fn what_the_format_cannot_hold_is_refused_by_the_encoder() {
    let nested = |depth| (1..depth).fold(DataType::Int8, |item, _| DataType::new_list(item, true));
    let mut codec = Codec::default();
    codec.size_of(new_empty_array(&nested(64)));
    let error = codec.encoder.encode(&batch_of(new_empty_array(&nested(65)))).unwrap_err();
    assert_error(&error, ErrorKind::InvalidInput, &["64 deep", "cast"]);

    let error = codec.encoder.encode(&batch_of(Arc::new(NullArray::new(1 << 32)))).unwrap_err();
    assert_error(&error, ErrorKind::InvalidInput, &["4294967296 values", "slices"]);
    codec.size_of(Arc::new(NullArray::new(3)));
}

/// These lists have 2⁴⁰ items in all, which take no bytes. To visit each would take hours.
#[test]
fn items_that_take_no_bytes_take_no_work() {
    const COLUMNS: usize = 256;
    const ROWS: u32 = 1 << 16;
    let list =
        [field("a", "fixed_list", &[65_535], 1), json!(["b", "null", [], null, false, {}, 0])];
    let fields = vec![list; COLUMNS].concat();
    let numbers = [vec![ROWS], [ROWS, 1, 0, ROWS * 65_535, 0].repeat(COLUMNS)].concat();
    let mut validity = [0xff; ROWS as usize / 8];
    validity[0] = 0xfe;
    let message = message(json!([0, [{}, fields], numbers, null]), &[&validity[..]; COLUMNS]);

    let (done, decoded) = mpsc::channel();
    thread::spawn(move || drop(done.send(Decoder::new().decode(message))));
    let batch = decoded.recv_timeout(Duration::from_secs(60)).expect("decoding goes on").unwrap();
    assert!(batch.columns().iter().all(|column| column.null_count() == 1));
}

#[test]
fn a_misaligned_frame_is_copied() {
    let batch = batch_of(Arc::new(Int32Array::from(vec![7])));
    let header = Encoder::new().encode(&batch).unwrap().raw_header().clone();
    let aligned = arrow_buffer::Buffer::from_slice_ref([0_u8, 7, 0, 0, 0]);
    let frame =
        bytes::Bytes::from_owner(arrow_buffer::ScalarBuffer::<u8>::from(aligned)).slice(1..);
    let decoded = Decoder::new().decode(Message::from_raw_header(header).with_frame(frame));
    assert_eq!(decoded.unwrap(), batch);
}
