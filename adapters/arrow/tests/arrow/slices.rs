//! What a batch does not show stays behind, and what it shows is not copied.

use std::sync::Arc;

use arrow_array::{Array, ArrayRef, BooleanArray, StringViewArray, StructArray, UInt32Array};
use arrow_buffer::{BooleanBuffer, Buffer, NullBuffer};
use arrow_data::ArrayData;
use arrow_schema::DataType;
use arrow_select::take::take;
use fastrand::Rng;
use ucx_comm_arrow::Encoder;

use crate::{Codec, batch_of, random};

#[test]
fn a_slice_of_any_type_leaves_the_rest_behind() {
    let rng = &mut Rng::with_seed(1);
    let mut types = random::leaves();
    types.extend(random::parents(&DataType::Utf8View, rng));
    types.extend(random::parents(&DataType::Decimal256(40, 0), rng));
    // A small dictionary travels whole, so those have tests of their own.
    types.retain(|data_type| !matches!(data_type, DataType::Dictionary(..)));
    for data_type in types {
        let large = random::array(&data_type, 20_000, rng);
        for start in [0, 9_999, 19_990] {
            let size = Codec::default().size_of(large.slice(start, 10));
            assert!(size < 2000, "10 rows of {data_type} from {start} took {size} bytes");
        }
    }
}

/// A dictionary is large enough to be cut down, whatever its values are.
#[test]
fn the_used_values_of_any_type_are_selected() {
    let rng = &mut Rng::with_seed(2);
    let mut types = random::parents(&DataType::Utf8, rng);
    types.extend(random::leaves());
    types.retain(|data_type| !data_type.to_string().contains("Int16"));
    for data_type in types {
        let keys = UInt32Array::from(vec![Some(32_999), None, Some(5), Some(20_000), Some(5)]);
        let array = arrow_array::DictionaryArray::new(keys, random::array(&data_type, 33_000, rng));
        let size = Codec::default().size_of(Arc::new(array));
        assert!(size < 4000, "5 keys of {data_type} took {size} bytes");
    }
}

#[test]
fn booleans_and_their_validity_may_start_at_different_bits() {
    let bits = BooleanBuffer::collect_bool(24, |bit| bit % 3 > 0);
    for (values, validity, len) in (0..8 * 8 * 17).map(|case| (case % 8, case / 8 % 8, case / 64)) {
        let nulls = NullBuffer::new(bits.slice(validity, len));
        let column: ArrayRef = Arc::new(BooleanArray::new(bits.slice(values, len), Some(nulls)));
        let parent = StructArray::try_from(vec![("flag", column.clone())]).unwrap();
        Codec::default().size_of(column);
        Codec::default().size_of(Arc::new(parent));
    }
}

fn comments(rows: usize) -> StringViewArray {
    StringViewArray::from_iter_values((0..rows).map(|row| format!("{row:030}")))
}

#[test]
fn views_send_only_the_bytes_that_they_show() {
    let all = comments(8000);
    let exact = |rows: usize| rows * (16 + 30);
    let every_fourth = UInt32Array::from_iter_values((0..8000).step_by(4));
    assert_eq!(Codec::default().size_of(take(&all, &every_fourth, None).unwrap()), exact(2000));
    assert_eq!(Codec::default().size_of(Arc::new(all.slice(3000, 2000))), exact(2000));

    let (views, buffers, _) = all.into_parts();
    let nulls = NullBuffer::from_iter((0..8000).map(|row| row % 100 == 0));
    let mostly_null = StringViewArray::new(views, buffers, Some(nulls));
    assert_eq!(Codec::default().size_of(Arc::new(mostly_null)), 8000 * 16 + 1000 + 80 * 30);
}

#[test]
fn views_of_one_value_send_it_once() {
    let repeated = take(&comments(8000), &UInt32Array::from(vec![77; 5000]), None).unwrap();
    assert_eq!(Codec::default().size_of(repeated), 5000 * 16 + 30);
}

#[test]
fn a_whole_array_is_encoded_without_a_copy() {
    let views: ArrayRef = Arc::new(comments(8000));
    let strings = Arc::new(arrow_array::StringArray::from(vec![Some("a"), None, Some("bc")]));
    for array in [views, strings, Arc::new(UInt32Array::from(vec![1, 2]))] {
        let own = buffers(&array.to_data());
        for frame in Encoder::new().encode(&batch_of(array)).unwrap().frames() {
            assert!(own.iter().any(|buffer| buffer.as_ptr() == frame.as_host().unwrap().as_ptr()));
        }
    }
}

/// Those of the array and its descendants that are not empty.
pub fn buffers(array: &ArrayData) -> Vec<Buffer> {
    let own = array.buffers().iter().chain(array.nulls().map(NullBuffer::buffer));
    let own = own.filter(|buffer| !buffer.is_empty()).cloned();
    own.chain(array.child_data().iter().flat_map(buffers)).collect()
}
