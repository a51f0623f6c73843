//! Messages written out from `WIRE.md`. A frozen sample never changes.

use std::sync::Arc;

use arrow_array::{
    ArrayRef, DictionaryArray, Int8Array, Int16Array, RecordBatch, RecordBatchOptions, StringArray,
    UnionArray,
};
use arrow_schema::{DataType, Field, Schema, UnionFields, UnionMode};
use serde_json::{Value, json};
use ucx_comm::Message;
use ucx_comm_arrow::{Decoder, Encoder, is_batch};

use crate::{Codec, logical};

pub fn message(header: Value, frames: &[&[u8]]) -> Message {
    let header = [b"\xc1A\x01", &Message::new(&header).unwrap().raw_header()[..]].concat();
    Message::from_raw_header(header).with_frames(frames.iter().map(|frame| frame.to_vec()))
}

pub fn field(name: &str, kind: &str, parameters: &[i32], children: usize) -> Value {
    json!([name, kind, parameters, null, true, {}, children])
}

fn sample(id: [Option<i16>; 2], keys: [i8; 2], cities: &[&str]) -> RecordBatch {
    let cities = Arc::new(StringArray::from(cities.to_vec()));
    let city = DictionaryArray::new(Int8Array::from(keys.to_vec()), cities);
    let id: ArrayRef = Arc::new(Int16Array::from(id.to_vec()));
    RecordBatch::try_from_iter_with_nullable([("id", id, true), ("city", Arc::new(city), true)])
        .unwrap()
}

fn schema() -> Value {
    let id = field("id", "int16", &[], 0);
    let city = field("city", "dictionary", &[0], 2);
    json!([{}, [id, city, field("", "int8", &[], 0), field("", "utf8", &[], 0)]])
}

#[test]
fn version_1_is_frozen() {
    let stream = [
        (
            sample([Some(7), None], [0, 0], &["Lima"]),
            message(
                json!([0, schema(), [2, 2, 1, 0, 2, 0, 1, 1, 0], null]),
                &[&[1], &[7, 0, 0, 0], &[0, 0], &[0, 0, 0, 0, 4, 0, 0, 0], b"Lima"],
            ),
        ),
        (
            sample([Some(8), Some(9)], [1, 0], &["Lima", "Accra"]),
            message(
                json!([1, null, [2, 2, 0, 2, 0, 3, 1, 0], null]),
                &[&[8, 0, 9, 0], &[1, 0], &[0, 0, 0, 0, 5, 0, 0, 0], b"Accra"],
            ),
        ),
        (
            sample([Some(1), Some(2)], [1, 1], &["Lima", "Accra"]),
            message(json!([2, null, [2, 2, 0, 2, 0, 2], null]), &[&[1, 0, 2, 0], &[1, 1]]),
        ),
    ];
    let frames = |message: &Message| -> Vec<_> {
        message.frames().iter().map(|frame| frame.as_host().unwrap().clone()).collect()
    };
    let (mut encoder, mut decoder) = (Encoder::new(), Decoder::new());
    for (batch, frozen) in stream {
        let encoded = encoder.encode(&batch).unwrap();
        assert_eq!(encoded.raw_header(), frozen.raw_header());
        assert_eq!(frames(&encoded), frames(&frozen));
        logical::assert_same(&decoder.decode(frozen).unwrap(), &batch);
    }

    let mut joined = [0; 66];
    (joined[0], joined[2], joined[64]) = (3, 4, 1);
    let frozen = message(json!([3, null, [2, 2, 0, 2, 0, 2], [4, 2]]), &[&joined, b"ignored"]);
    let batch = sample([Some(3), Some(4)], [1, 0], &["Lima", "Accra"]);
    logical::assert_same(&decoder.decode(frozen).unwrap(), &batch);
}

#[test]
fn the_format_names_every_type() {
    let (format, rng) = (include_str!("../../WIRE.md"), &mut fastrand::Rng::with_seed(0));
    let mut types = crate::random::leaves();
    types.extend(crate::random::parents(&DataType::Null, rng));
    for data_type in types {
        let batch = crate::batch_of(arrow_array::new_empty_array(&data_type));
        let encoded = Encoder::new().encode(&batch).unwrap();
        let header: Value =
            Message::from_raw_header(encoded.raw_header().slice(3..)).header().unwrap();
        let kind = header[1][1][0][1].as_str().unwrap();
        assert!(format.contains(&format!("`{kind}`")), "{kind} is not in WIRE.md");
    }
}

#[test]
fn a_batch_needs_no_rows_and_no_columns() {
    let mut codec = Codec::default();
    for rows in [0, 5] {
        let options = RecordBatchOptions::new().with_row_count(Some(rows));
        let batch = RecordBatch::try_new_with_options(Schema::empty().into(), vec![], &options);
        assert_eq!(codec.pass(&batch.unwrap()).0.num_rows(), rows);
    }
    let schema = sample([None; 2], [0; 2], &[""]).schema();
    assert_eq!(codec.pass(&RecordBatch::new_empty(schema.clone())).0.schema(), schema);
}

#[test]
fn a_batch_can_be_told_from_other_messages() {
    let batch = Encoder::new().encode(&sample([None; 2], [0; 2], &[""])).unwrap();
    assert!(is_batch(batch.raw_header()));
    assert!(!is_batch(Message::new(&batch.raw_header()[..]).unwrap().raw_header()));
    assert!(!is_batch(&[]));
}

#[test]
fn a_union_goes_by_the_schemas_order_of_members() {
    let members =
        [(0, Field::new("a", DataType::Int8, true)), (1, Field::new("b", DataType::Utf8, true))];
    let members = members.map(|(id, field)| (id, Arc::new(field)));
    let children: Vec<ArrayRef> =
        vec![Arc::new(Int8Array::from(vec![1, 2])), Arc::new(StringArray::from(vec!["x", "y"]))];
    let union = UnionArray::try_new(
        UnionFields::from_iter(members.clone()),
        vec![0, 1].into(),
        None,
        children,
    );

    let reversed = DataType::Union(members.into_iter().rev().collect(), UnionMode::Sparse);
    let schema = Schema::new(vec![Field::new("union", reversed, true)]).into();
    let options = RecordBatchOptions::new().with_match_field_names(false);
    let batch = RecordBatch::try_new_with_options(schema, vec![Arc::new(union.unwrap())], &options);
    Codec::default().pass(&batch.unwrap());
}
