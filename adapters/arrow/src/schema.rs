//! A schema as a flat list of fields, and back.
//!
//! Arrow's own serde form follows its Rust types from release to release, and its arrays panic on
//! some types that those can express. This form is fixed, and only sound types come out of it.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;

use arrow_schema::DataType::{self, *};
use arrow_schema::IntervalUnit::{DayTime, MonthDayNano, YearMonth};
use arrow_schema::TimeUnit::{self, Microsecond, Millisecond, Nanosecond, Second};
use arrow_schema::{Field, FieldRef, Schema, UnionFields, UnionMode};
use serde::{Deserialize, Serialize};

/// Arrow walks a type by recursion, and so does this crate.
const MOST_DEPTH: usize = 64;

/// The types with no parameters and no children.
static PLAIN: [(&str, DataType); 32] = [
    ("null", Null),
    ("bool", Boolean),
    ("int8", Int8),
    ("int16", Int16),
    ("int32", Int32),
    ("int64", Int64),
    ("uint8", UInt8),
    ("uint16", UInt16),
    ("uint32", UInt32),
    ("uint64", UInt64),
    ("float16", Float16),
    ("float32", Float32),
    ("float64", Float64),
    ("date32", Date32),
    ("date64", Date64),
    ("time_s", Time32(Second)),
    ("time_ms", Time32(Millisecond)),
    ("time_us", Time64(Microsecond)),
    ("time_ns", Time64(Nanosecond)),
    ("duration_s", Duration(Second)),
    ("duration_ms", Duration(Millisecond)),
    ("duration_us", Duration(Microsecond)),
    ("duration_ns", Duration(Nanosecond)),
    ("year_month", Interval(YearMonth)),
    ("day_time", Interval(DayTime)),
    ("month_day_nano", Interval(MonthDayNano)),
    ("binary", Binary),
    ("large_binary", LargeBinary),
    ("binary_view", BinaryView),
    ("utf8", Utf8),
    ("large_utf8", LargeUtf8),
    ("utf8_view", Utf8View),
];

const TIMESTAMPS: [(&str, TimeUnit); 4] = [
    ("timestamp_s", Second),
    ("timestamp_ms", Millisecond),
    ("timestamp_us", Microsecond),
    ("timestamp_ns", Nanosecond),
];

#[derive(Serialize, Deserialize)]
pub(crate) struct Description {
    metadata: BTreeMap<String, String>,
    /// Each field is followed by its descendants.
    fields: Vec<Node>,
}

#[derive(Serialize, Deserialize)]
struct Node {
    name: String,
    kind: String,
    parameters: Vec<i32>,
    time_zone: Option<String>,
    nullable: bool,
    metadata: BTreeMap<String, String>,
    children: usize,
}

impl Description {
    /// Fails for a schema that [`into_schema`](Self::into_schema) would refuse.
    pub(crate) fn of(schema: &Schema) -> Result<Self, String> {
        let mut fields = Vec::new();
        schema.fields().iter().try_for_each(|field| describe(field, 1, &mut fields))?;
        Ok(Self { metadata: sorted(schema.metadata()), fields })
    }

    pub(crate) fn into_schema(self) -> Result<Schema, String> {
        let (mut nodes, mut fields) = (self.fields.into_iter(), Vec::new());
        while nodes.len() > 0 {
            fields.push(rebuild(&mut nodes, 1)?);
        }
        Ok(Schema::new_with_metadata(fields, self.metadata.into_iter().collect()))
    }
}

fn describe(field: &Field, depth: usize, nodes: &mut Vec<Node>) -> Result<(), String> {
    check_depth(depth)?;
    let data_type = field.data_type();
    let refuse = || format!("field {:?} has the invalid type {data_type}", field.name());
    let unnamed = |data_type: &DataType| Arc::new(Field::new("", data_type.clone(), true));
    let mut time_zone = None;
    let (kind, parameters, children): (_, Vec<i32>, Vec<FieldRef>) = match data_type {
        Timestamp(unit, zone) => {
            time_zone = zone.as_deref().map(str::to_owned);
            (name_in(&TIMESTAMPS, unit).ok_or_else(refuse)?, vec![], vec![])
        }
        &Decimal32(digits, scale) => ("decimal32", vec![digits.into(), scale.into()], vec![]),
        &Decimal64(digits, scale) => ("decimal64", vec![digits.into(), scale.into()], vec![]),
        &Decimal128(digits, scale) => ("decimal128", vec![digits.into(), scale.into()], vec![]),
        &Decimal256(digits, scale) => ("decimal256", vec![digits.into(), scale.into()], vec![]),
        FixedSizeBinary(size) => ("fixed_binary", vec![*size], vec![]),
        List(item) => ("list", vec![], vec![item.clone()]),
        LargeList(item) => ("large_list", vec![], vec![item.clone()]),
        ListView(item) => ("list_view", vec![], vec![item.clone()]),
        LargeListView(item) => ("large_list_view", vec![], vec![item.clone()]),
        FixedSizeList(item, size) => ("fixed_list", vec![*size], vec![item.clone()]),
        Map(entries, sorted) => ("map", vec![i32::from(*sorted)], vec![entries.clone()]),
        Struct(fields) => ("struct", vec![], fields.to_vec()),
        Union(fields, mode) => (
            if *mode == UnionMode::Dense { "dense_union" } else { "sparse_union" },
            fields.iter().map(|(id, _)| id.into()).collect(),
            fields.iter().map(|(_, field)| field.clone()).collect(),
        ),
        Dictionary(keys, values) => {
            let ordered = field.dict_is_ordered() == Some(true);
            ("dictionary", vec![ordered.into()], vec![unnamed(keys), unnamed(values)])
        }
        RunEndEncoded(ends, values) => ("run_ends", vec![], vec![ends.clone(), values.clone()]),
        plain => (name_in(&PLAIN, plain).ok_or_else(refuse)?, vec![], vec![]),
    };
    let node = Node {
        name: field.name().clone(),
        kind: kind.to_owned(),
        parameters,
        time_zone,
        nullable: field.is_nullable(),
        metadata: sorted(field.metadata()),
        children: children.len(),
    };
    type_of(&node, &children).ok_or_else(refuse)?;
    nodes.push(node);
    children.iter().try_for_each(|child| describe(child, depth + 1, nodes))
}

fn rebuild(nodes: &mut std::vec::IntoIter<Node>, depth: usize) -> Result<FieldRef, String> {
    check_depth(depth)?;
    let node = nodes.next().ok_or("its schema ends in the middle of a field")?;
    let mut children = Vec::new();
    for _ in 0..node.children {
        children.push(rebuild(nodes, depth + 1)?);
    }
    let Some(data_type) = type_of(&node, &children) else {
        let Node { name, kind, parameters, children, .. } = node;
        return Err(format!(
            "field {name:?} has the invalid type {kind:?}, with parameters {parameters:?} and \
             {children} children"
        ));
    };
    let ordered = matches!(data_type, Dictionary(..)) && node.parameters == [1];
    let field = Field::new(node.name, data_type, node.nullable).with_dict_is_ordered(ordered);
    Ok(Arc::new(field.with_metadata(node.metadata.into_iter().collect())))
}

/// The type that a node describes, if Arrow has arrays of it.
fn type_of(node: &Node, children: &[FieldRef]) -> Option<DataType> {
    let decimal = |new: fn(u8, i8) -> DataType, digits: i32, scale: i32| {
        Some(new(digits.try_into().ok()?, scale.try_into().ok()?))
    };
    let union = |ids: &[i32], mode| {
        let ids: Option<Vec<i8>> = ids.iter().map(|&id| id.try_into().ok()).collect();
        let fields = UnionFields::try_new(ids?, children.iter().cloned()).ok()?;
        Some(Union(fields, mode))
    };
    Some(match (node.kind.as_str(), &node.parameters[..], children) {
        ("decimal32", &[digits, scale], []) => decimal(Decimal32, digits, scale)?,
        ("decimal64", &[digits, scale], []) => decimal(Decimal64, digits, scale)?,
        ("decimal128", &[digits, scale], []) => decimal(Decimal128, digits, scale)?,
        ("decimal256", &[digits, scale], []) => decimal(Decimal256, digits, scale)?,
        ("fixed_binary", &[size @ 0..=i32::MAX], []) => FixedSizeBinary(size),
        ("list", [], [item]) => List(item.clone()),
        ("large_list", [], [item]) => LargeList(item.clone()),
        ("list_view", [], [item]) => ListView(item.clone()),
        ("large_list_view", [], [item]) => LargeListView(item.clone()),
        ("fixed_list", &[size @ 0..=i32::MAX], [item]) => FixedSizeList(item.clone(), size),
        ("map", &[sorted @ (0 | 1)], [entries]) => match entries.data_type() {
            Struct(pair) if pair.len() == 2 => Map(entries.clone(), sorted == 1),
            _ => return None,
        },
        ("struct", [], fields) => Struct(fields.into()),
        ("sparse_union", ids, _) => union(ids, UnionMode::Sparse)?,
        ("dense_union", ids, _) => union(ids, UnionMode::Dense)?,
        ("dictionary", [0 | 1], [keys, values]) if keys.data_type().is_dictionary_key_type() => {
            Dictionary(keys.data_type().clone().into(), values.data_type().clone().into())
        }
        ("run_ends", [], [ends, values]) if ends.data_type().is_run_ends_type() => {
            RunEndEncoded(ends.clone(), values.clone())
        }
        (kind, [], []) => match named(&TIMESTAMPS, kind) {
            Some(unit) => Timestamp(unit, node.time_zone.as_deref().map(Arc::from)),
            None => named(&PLAIN, kind)?,
        },
        _ => return None,
    })
}

fn check_depth(depth: usize) -> Result<(), String> {
    if depth > MOST_DEPTH {
        return Err(format!("its types nest more than {MOST_DEPTH} deep"));
    }
    Ok(())
}

fn name_in<T: PartialEq>(table: &[(&'static str, T)], wanted: &T) -> Option<&'static str> {
    table.iter().find(|(_, value)| value == wanted).map(|&(name, _)| name)
}

fn named<T: Clone>(table: &[(&str, T)], wanted: &str) -> Option<T> {
    table.iter().find(|(name, _)| *name == wanted).map(|(_, value)| value.clone())
}

fn sorted(metadata: &HashMap<String, String>) -> BTreeMap<String, String> {
    metadata.clone().into_iter().collect()
}
