//! Dictionaries that are kept, replaced, grown and cut down.

use std::ops::Range;
use std::sync::Arc;

use arrow_array::cast::AsArray;
use arrow_array::{Array, ArrayRef, DictionaryArray, Int32Array, RecordBatch, StringArray};
use fastrand::Rng;

use crate::{Codec, batch_of, random};

/// The bytes that one word takes, with its offset.
const WORD: usize = 10 + 4;

fn words(range: Range<usize>) -> ArrayRef {
    Arc::new(StringArray::from_iter_values(range.map(|word| format!("{word:010}"))))
}

fn keyed(keys: impl IntoIterator<Item = i32>, values: &ArrayRef) -> ArrayRef {
    Arc::new(DictionaryArray::new(Int32Array::from_iter_values(keys), values.clone()))
}

#[test]
fn a_dictionary_travels_once_until_it_changes() {
    let (mut codec, first) = (Codec::default(), words(0..100));
    let keys = 2 * 4;
    assert_eq!(codec.size_of(keyed([0, 99], &first)), keys + 100 * WORD + 4);
    assert_eq!(codec.size_of(keyed([5, 6], &first)), keys, "the same");
    assert_eq!(codec.size_of(keyed([5, 6], &words(0..100))), keys, "an equal one");
    assert_eq!(codec.size_of(keyed([0, 109], &words(0..110))), keys + 10 * WORD + 4, "grown");
    assert_eq!(codec.size_of(keyed([105, 110], &words(0..111))), keys + WORD + 4, "grown again");
    assert_eq!(codec.size_of(keyed([0, 119], &words(1..121))), keys + 120 * WORD + 4, "replaced");
    assert_eq!(codec.size_of(keyed([0, 2], &words(1..4))), keys + 3 * WORD + 4, "shrunk");
}

#[test]
fn values_of_any_type_can_be_kept_grown_and_replaced() {
    let rng = &mut Rng::with_seed(3);
    let mut types = random::leaves();
    types.extend(random::parents(&arrow_schema::DataType::Utf8View, rng));
    for data_type in types.iter().cycle().take(4 * types.len()) {
        let (mut codec, all) = (Codec::default(), random::array(data_type, 30, rng));
        for len in [0, 5, 5, 17, 30, 30, 4] {
            codec.size_of(keyed(0..len, &all.slice(0, len as usize)));
        }
        assert_eq!(codec.size_of(keyed(0..4, &all.slice(0, 4))), 4 * 4, "{data_type}");
        codec.size_of(keyed(0..4, &random::array(data_type, 4, rng)));
    }
}

#[test]
fn each_column_has_its_own() {
    let (mut codec, a, b) = (Codec::default(), words(0..10), words(10..20));
    let batch = |left, right| {
        RecordBatch::try_from_iter([("left", keyed(0..10, left)), ("right", keyed(0..10, right))])
    };
    codec.pass(&batch(&a, &b).unwrap());
    assert_eq!(codec.pass(&batch(&a, &b).unwrap()).1, 2 * 40);
    assert_eq!(codec.pass(&batch(&a, &a).unwrap()).1, 2 * 40 + 10 * WORD + 4);
}

#[test]
fn a_large_dictionary_waits_until_it_has_been_worth_it() {
    let (mut codec, large) = (Codec::default(), words(0..10_000));
    let mut sizes =
        (0..12).map(|first| codec.size_of(keyed((first..).step_by(7).take(1000), &large)));
    for size in sizes.by_ref().take(9) {
        assert_eq!(size, 4000 + 1000 * WORD + 4);
    }
    assert_eq!(sizes.collect::<Vec<_>>(), [4000 + 10_000 * WORD + 4, 4000, 4000]);
}

#[test]
fn a_cut_dictionary_keeps_its_order_and_spares_the_kept_one() {
    let (mut codec, small) = (Codec::default(), words(7..9));
    codec.size_of(keyed([0], &small));
    let (cut, _) = codec.pass(&batch_of(keyed([9000, 3, 500, 3], &words(0..10_000))));
    let keys = cut.column(0).as_any_dictionary().keys();
    assert_eq!(keys.to_data(), Int32Array::from(vec![2, 0, 1, 0]).to_data());
    assert_eq!(codec.size_of(keyed([1], &small)), 4);

    let nulls = DictionaryArray::new(Int32Array::new_null(2), words(0..10_000));
    assert!(codec.size_of(Arc::new(nulls)) < 20);
}
