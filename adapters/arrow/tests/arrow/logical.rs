//! Compares batches row by row. Arrow's `==` goes by the encoding for some types.

use arrow_array::cast::AsArray;
use arrow_array::types::{Int16Type, Int32Type, Int64Type, RunEndIndexType};
use arrow_array::{Array, RecordBatch, downcast_dictionary_array, downcast_primitive_array};
use arrow_buffer::ToByteSlice;
use arrow_schema::DataType::*;

#[derive(Debug, PartialEq)]
pub enum Value {
    Null,
    Bytes(Vec<u8>),
    List(Vec<Value>),
    Member(i8, Box<Value>),
}

/// Also asserts that Arrow finds `found` valid.
#[track_caller]
pub fn assert_same(found: &RecordBatch, expected: &RecordBatch) {
    assert_eq!(found.schema(), expected.schema());
    assert_eq!(found.num_rows(), expected.num_rows());
    let fields = found.schema_ref().fields().iter().zip(expected.schema_ref().fields());
    for (index, (field, expected_field)) in fields.enumerate() {
        assert_eq!(field.dict_is_ordered(), expected_field.dict_is_ordered());
        let (found, expected) = (found.column(index), expected.column(index));
        found.to_data().validate_full().unwrap();
        for row in 0..expected.len() {
            assert_eq!(value(found, row), value(expected, row), "row {row} of {field}");
        }
    }
}

pub fn value(array: &dyn Array, row: usize) -> Value {
    if array.is_null(row) {
        return Value::Null;
    }
    let bytes = |bytes: &[u8]| Value::Bytes(bytes.to_vec());
    let list =
        |items: &dyn Array| Value::List((0..items.len()).map(|at| value(items, at)).collect());
    match array.data_type() {
        Null => Value::Null,
        Boolean => bytes(&[array.as_boolean().value(row).into()]),
        Binary => bytes(array.as_binary::<i32>().value(row)),
        LargeBinary => bytes(array.as_binary::<i64>().value(row)),
        BinaryView => bytes(array.as_binary_view().value(row)),
        FixedSizeBinary(_) => bytes(array.as_fixed_size_binary().value(row)),
        Utf8 => bytes(array.as_string::<i32>().value(row).as_bytes()),
        LargeUtf8 => bytes(array.as_string::<i64>().value(row).as_bytes()),
        Utf8View => bytes(array.as_string_view().value(row).as_bytes()),
        List(_) => list(&array.as_list::<i32>().value(row)),
        LargeList(_) => list(&array.as_list::<i64>().value(row)),
        ListView(_) => list(&array.as_list_view::<i32>().value(row)),
        LargeListView(_) => list(&array.as_list_view::<i64>().value(row)),
        FixedSizeList(..) => list(&array.as_fixed_size_list().value(row)),
        Map(..) => list(&array.as_map().value(row)),
        Struct(_) => {
            Value::List(array.as_struct().columns().iter().map(|child| value(child, row)).collect())
        }
        Union(..) => {
            let (union, id) = (array.as_union(), array.as_union().type_id(row));
            Value::Member(id, value(union.child(id), union.value_offset(row)).into())
        }
        Dictionary(..) => downcast_dictionary_array!(
            array => value(array.values(), array.key(row).unwrap()),
            _ => unreachable!(),
        ),
        RunEndEncoded(ends, _) => match ends.data_type() {
            Int16 => run::<Int16Type>(array, row),
            Int32 => run::<Int32Type>(array, row),
            _ => run::<Int64Type>(array, row),
        },
        _ => downcast_primitive_array!(
            array => bytes(array.value(row).to_byte_slice()),
            other => panic!("{other} is not covered"),
        ),
    }
}

fn run<R: RunEndIndexType>(array: &dyn Array, row: usize) -> Value {
    let runs = array.as_run::<R>();
    value(runs.values(), runs.get_physical_index(row))
}
