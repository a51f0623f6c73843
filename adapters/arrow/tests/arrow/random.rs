//! Random types, and arrays of them that are slices at every level.

use std::collections::HashMap;
use std::sync::Arc;

use arrow_array::builder::{BinaryViewBuilder, StringViewBuilder};
use arrow_array::{Array, ArrayRef, RecordBatch, RecordBatchOptions, make_array};
use arrow_buffer::{BooleanBuffer, Buffer, NullBuffer};
use arrow_data::{ArrayData, layout};
use arrow_schema::DataType::{self, *};
use arrow_schema::IntervalUnit::*;
use arrow_schema::TimeUnit::*;
use arrow_schema::{Field, FieldRef, Schema, SchemaRef, UnionFields, UnionMode};
use fastrand::Rng;

const KEYS: [DataType; 8] = [Int8, Int16, Int32, Int64, UInt8, UInt16, UInt32, UInt64];

/// Every type that has no children.
pub fn leaves() -> Vec<DataType> {
    let mut types = vec![Null, Boolean, Float16, Float32, Float64, Date32, Date64];
    types.extend(KEYS);
    types.extend([Time32(Second), Time32(Millisecond), Time64(Microsecond), Time64(Nanosecond)]);
    for unit in [Second, Millisecond, Microsecond, Nanosecond] {
        types.extend([
            Duration(unit),
            Timestamp(unit, None),
            Timestamp(unit, Some("+01:00".into())),
        ]);
    }
    types.extend([YearMonth, DayTime, MonthDayNano].map(Interval));
    types.extend([Decimal32(9, 2), Decimal64(18, 0), Decimal128(38, -3), Decimal256(76, 10)]);
    types.extend([FixedSizeBinary(0), FixedSizeBinary(3)]);
    types.extend(variable());
    types
}

fn variable() -> [DataType; 6] {
    [Binary, LargeBinary, BinaryView, Utf8, LargeUtf8, Utf8View]
}

/// Every kind of type that has children, each with a child of this type.
pub fn parents(child: &DataType, rng: &mut Rng) -> Vec<DataType> {
    let field =
        |name: &str, data_type: &DataType| Arc::new(Field::new(name, data_type.clone(), true));
    let required = |name: &str, data_type| Arc::new(Field::new(name, data_type, false));
    let item = field("item", child);
    let both = [item.clone(), field("other", &leaf(rng))];
    let members = UnionFields::try_new([7, 2], both.clone()).unwrap();
    let entries = required("entries", Struct([required("key", Int32), item.clone()].into()));
    let ends = required("run_ends", rng.choice([Int16, Int32, Int64]).unwrap());
    vec![
        List(item.clone()),
        LargeList(item.clone()),
        ListView(item.clone()),
        LargeListView(item.clone()),
        FixedSizeList(item.clone(), rng.i32(0..3)),
        Map(entries, false),
        Struct(both[..rng.usize(..3)].into()),
        Union(members.clone(), UnionMode::Sparse),
        Union(members, UnionMode::Dense),
        Dictionary(rng.choice(KEYS).unwrap().into(), child.clone().into()),
        RunEndEncoded(ends, field("values", child)),
    ]
}

fn leaf(rng: &mut Rng) -> DataType {
    if rng.bool() { rng.choice(variable()) } else { rng.choice(leaves()) }.unwrap()
}

fn data_type(depth: usize, rng: &mut Rng) -> DataType {
    if depth == 0 {
        return leaf(rng);
    }
    let parents = parents(&data_type(depth - 1, rng), rng);
    rng.choice(parents).unwrap()
}

pub fn schema(rng: &mut Rng) -> SchemaRef {
    let metadata = |rng: &mut Rng| -> HashMap<_, _> {
        let keys = ["ARROW:extension:name", "ARROW:extension:metadata", "\0"];
        keys[..rng.usize(..4)].iter().map(|&key| (key.into(), text(rng))).collect()
    };
    let fields = (0..rng.usize(..4)).map(|_| {
        let field = Field::new(text(rng), data_type(rng.usize(..4), rng), true);
        field.with_dict_is_ordered(rng.bool()).with_metadata(metadata(rng))
    });
    Arc::new(Schema::new(fields.collect::<Vec<_>>()).with_metadata(metadata(rng)))
}

pub fn batch(schema: &SchemaRef, rows: usize, rng: &mut Rng) -> RecordBatch {
    let columns = schema.fields().iter().map(|field| child(field, rows, rng)).collect();
    let options = RecordBatchOptions::new().with_row_count(Some(rows));
    RecordBatch::try_new_with_options(schema.clone(), columns, &options).unwrap()
}

/// Some batches, of which those that are slices of the one before share its dictionaries.
pub fn stream(seed: u64) -> Vec<RecordBatch> {
    let rng = &mut Rng::with_seed(seed);
    let mut whole = batch(&schema(rng), rng.usize(..40), rng);
    let batches = (0..4).map(|_| {
        match rng.usize(..6) {
            0 => whole = batch(&schema(rng), rng.usize(..40), rng),
            1 | 2 => whole = batch(&whole.schema(), rng.usize(..40), rng),
            _ => {}
        }
        let start = if rng.bool() { 0 } else { rng.usize(..=whole.num_rows()) };
        let most = whole.num_rows() - start;
        whole.slice(start, if rng.bool() { most } else { rng.usize(..=most) })
    });
    batches.collect()
}

pub fn array(data_type: &DataType, len: usize, rng: &mut Rng) -> ArrayRef {
    child(&Field::new("", data_type.clone(), true), len, rng)
}

fn child(field: &Field, len: usize, rng: &mut Rng) -> ArrayRef {
    let (before, after) = if rng.bool() { (0, 0) } else { (rng.usize(..11), rng.usize(..4)) };
    make_array(whole(field, before + len + after, rng)).slice(before, len)
}

fn whole(field: &Field, len: usize, rng: &mut Rng) -> ArrayData {
    let data_type = field.data_type();
    let mut array = ArrayData::builder(data_type.clone()).len(len);
    if field.is_nullable() && layout(data_type).can_contain_null_mask && rng.bool() {
        array = array.nulls(Some(validity(len, rng)));
    }
    let large = matches!(data_type, LargeBinary | LargeUtf8 | LargeList(_) | LargeListView(_));
    let offsets = |values: &[usize]| integers(if large { &Int64 } else { &Int32 }, values);
    let data = |field: &FieldRef, len, rng: &mut Rng| child(field, len, rng).to_data();
    let array = match data_type {
        Null => array,
        Boolean => array.add_buffer(BooleanBuffer::collect_bool(len, |_| rng.bool()).into_inner()),
        Binary | LargeBinary | Utf8 | LargeUtf8 => {
            let texts = texts(len, rng);
            let ends = running(texts.iter().map(String::len));
            array.add_buffer(offsets(&ends)).add_buffer(texts.concat().as_bytes().into())
        }
        BinaryView | Utf8View => array.buffers(views(data_type, len, rng)),
        List(item) | LargeList(item) | Map(item, _) => {
            let ends = running((0..len).map(|_| rng.usize(..3)));
            array.add_buffer(offsets(&ends)).add_child_data(data(item, ends[len], rng))
        }
        ListView(item) | LargeListView(item) => {
            let items = rng.usize(..=2 * len);
            let starts: Vec<_> = (0..len).map(|_| rng.usize(..=items)).collect();
            let sizes: Vec<_> =
                starts.iter().map(|start| rng.usize(..4).min(items - start)).collect();
            array
                .add_buffers([offsets(&starts), offsets(&sizes)])
                .add_child_data(data(item, items, rng))
        }
        FixedSizeList(item, size) => array.add_child_data(data(item, len * *size as usize, rng)),
        Struct(fields) => {
            array.child_data(fields.iter().map(|field| data(field, len, rng)).collect())
        }
        Union(fields, mode) => {
            let ids: Vec<_> = fields.iter().map(|(id, _)| id as usize).collect();
            let ids: Vec<_> = (0..len).map(|_| ids[rng.usize(..ids.len())]).collect();
            array = array.add_buffer(integers(&Int8, &ids));
            let mut lens = [len; 128];
            if *mode == UnionMode::Dense {
                let gaps = rng.usize(..2);
                lens.fill(0);
                let slots = ids.iter().map(|&id| {
                    lens[id] += 1 + rng.usize(..=gaps);
                    lens[id] - 1
                });
                array = array.add_buffer(offsets(&slots.collect::<Vec<_>>()));
            }
            array.child_data(
                fields.iter().map(|(id, field)| data(field, lens[id as usize], rng)).collect(),
            )
        }
        Dictionary(key, values) => {
            let most = if key.primitive_width() == Some(1) { 127 } else { 30_000 };
            let count = rng.usize(1..=most.min(2 * len + 1));
            let keys: Vec<_> = (0..len).map(|_| rng.usize(..count)).collect();
            array
                .add_buffer(integers(key, &keys))
                .add_child_data(self::array(values, count, rng).to_data())
        }
        RunEndEncoded(ends_field, values) => {
            let ends: Vec<_> = (1..=len).filter(|&end| end == len || rng.bool()).collect();
            let kind = ends_field.data_type();
            let run_ends = ArrayData::builder(kind.clone()).add_buffer(integers(kind, &ends));
            array.child_data(vec![
                run_ends.len(ends.len()).build().unwrap(),
                data(values, ends.len(), rng),
            ])
        }
        fixed => {
            let width = if let FixedSizeBinary(size) = fixed { Some(*size as usize) } else { None };
            let mut bytes = vec![0; len * width.or(fixed.primitive_width()).unwrap()];
            rng.fill(&mut bytes);
            array.add_buffer(Buffer::from_slice_ref(bytes))
        }
    };
    array.build().unwrap()
}

/// It may start at another bit than the values do. The spare byte at its end, which is not sent, is for
/// Arrow's validation, which measures it from the values' offset.
fn validity(len: usize, rng: &mut Rng) -> NullBuffer {
    let start = if rng.bool() { 0 } else { rng.usize(..8) };
    BooleanBuffer::collect_bool(start + len + 8, |_| rng.u8(..4) > 0).slice(start, len).into()
}

/// Views in many small buffers, in order or shuffled with repeats.
fn views(data_type: &DataType, len: usize, rng: &mut Rng) -> Vec<Buffer> {
    let (block, texts) = (rng.choice([32, 4096]).unwrap(), texts(len, rng));
    let data = if *data_type == Utf8View {
        let mut builder = StringViewBuilder::new().with_fixed_block_size(block);
        texts.iter().for_each(|text| builder.append_value(text));
        builder.finish().into_data()
    } else {
        let mut builder = BinaryViewBuilder::new().with_fixed_block_size(block);
        texts.iter().for_each(|text| builder.append_value(text));
        builder.finish().into_data()
    };
    let mut buffers = data.buffers().to_vec();
    if rng.bool() {
        let views = data.buffer::<u128>(0);
        buffers[0] =
            Buffer::from_vec((0..len).map(|_| views[rng.usize(..len)]).collect::<Vec<_>>());
    }
    buffers
}

/// All in ASCII, or not.
fn texts(len: usize, rng: &mut Rng) -> Vec<String> {
    let ascii = rng.bool();
    let texts = (0..len).map(|_| text(rng));
    texts.map(|text| if ascii { text.replace('é', "e") } else { text }).collect()
}

fn text(rng: &mut Rng) -> String {
    (0..rng.usize(..24)).map(|_| if rng.u8(..8) == 0 { 'é' } else { rng.alphanumeric() }).collect()
}

fn running(sizes: impl Iterator<Item = usize>) -> Vec<usize> {
    let mut ends = vec![0];
    sizes.for_each(|size| ends.push(ends[ends.len() - 1] + size));
    ends
}

fn integers(data_type: &DataType, values: &[usize]) -> Buffer {
    let width = data_type.primitive_width().unwrap();
    let bytes = values.iter().flat_map(|value| value.to_le_bytes().into_iter().take(width));
    Buffer::from_slice_ref(bytes.collect::<Vec<_>>())
}
