//! Takes arrays apart, leaving behind what they do not show.

use std::ops::Range;

use arrow_array::cast::AsArray;
use arrow_array::types::{ByteArrayType, Int16Type, Int32Type, Int64Type, RunEndIndexType};
use arrow_array::{
    Array, ArrayRef, GenericByteArray, GenericListViewArray, OffsetSizeTrait, RecordBatch,
    RunArray, UnionArray, downcast_dictionary_array,
};
use arrow_buffer::ArrowNativeType;
use arrow_schema::{DataType, Field, UnionFields};
use ucx_comm::Result;

use super::dictionary::{self, Sent};
use super::parts::Parts;
use super::selection::Selection;
use super::views;

/// One walk over some arrays.
pub(super) struct Writer<'a> {
    parts: Parts,
    /// What the receiver keeps of each dictionary. It keeps none within the values of another.
    dictionaries: Option<&'a mut Vec<Sent>>,
    next_dictionary: usize,
}

impl Writer<'_> {
    pub(super) fn batch(batch: &RecordBatch, dictionaries: &mut Vec<Sent>) -> Result<Parts> {
        let mut writer = Writer {
            parts: Parts::default(),
            dictionaries: Some(dictionaries),
            next_dictionary: 0,
        };
        writer.parts.count(batch.num_rows())?;
        for (column, field) in batch.columns().iter().zip(batch.schema_ref().fields()) {
            writer.array(column, field.data_type())?;
        }
        Ok(writer.parts)
    }

    /// The parts of a dictionary's values.
    pub(super) fn values(values: &dyn Array, data_type: &DataType) -> Result<Parts> {
        let mut writer = Writer { parts: Parts::default(), dictionaries: None, next_dictionary: 0 };
        writer.array(values, data_type)?;
        Ok(writer.parts)
    }

    /// The receiver goes by the schema's type, so this does too. An array's own can list the members
    /// of a union in another order.
    fn array(&mut self, array: &dyn Array, data_type: &DataType) -> Result<()> {
        let (parts, len) = (&mut self.parts, array.len());
        parts.count(len)?;
        parts.validity(array.nulls());
        match data_type {
            DataType::Null => {}
            DataType::Boolean => parts.bits(array.as_boolean().values()),
            DataType::Binary => bytes(parts, array.as_binary::<i32>()),
            DataType::LargeBinary => bytes(parts, array.as_binary::<i64>()),
            DataType::Utf8 => bytes(parts, array.as_string::<i32>()),
            DataType::LargeUtf8 => bytes(parts, array.as_string::<i64>()),
            DataType::BinaryView => views::write(parts, array.as_binary_view())?,
            DataType::Utf8View => views::write(parts, array.as_string_view())?,
            DataType::List(item) => self.list::<i32>(array, item)?,
            DataType::LargeList(item) => self.list::<i64>(array, item)?,
            DataType::ListView(item) => self.list_view(array.as_list_view::<i32>(), item)?,
            DataType::LargeListView(item) => self.list_view(array.as_list_view::<i64>(), item)?,
            DataType::FixedSizeList(item, size) => {
                self.part(array.as_fixed_size_list().values(), 0..len * size.as_usize(), item)?;
            }
            DataType::Map(entries, _) => {
                let shown = parts.offsets(array.as_map().offsets());
                let shown = array.as_map().entries().slice(shown.start, shown.len());
                self.array(&shown, entries.data_type())?;
            }
            DataType::Struct(fields) => {
                for (column, field) in array.as_struct().columns().iter().zip(fields) {
                    self.part(column, 0..len, field)?;
                }
            }
            DataType::Union(fields, _) => self.union(array.as_union(), fields)?,
            DataType::Dictionary(_, values) => self.dictionary(array, values)?,
            DataType::RunEndEncoded(ends, values) => match ends.data_type() {
                DataType::Int16 => self.runs(array.as_run::<Int16Type>(), values)?,
                DataType::Int32 => self.runs(array.as_run::<Int32Type>(), values)?,
                _ => self.runs(array.as_run::<Int64Type>(), values)?,
            },
            DataType::FixedSizeBinary(size) => {
                let values = array.as_fixed_size_binary().values();
                parts.buffer(values.slice_with_length(0, len * size.as_usize()));
            }
            primitive => {
                let width = primitive.primitive_width().expect("every other type is primitive");
                let data = array.to_data();
                parts.buffer(
                    data.buffers()[0].slice_with_length(data.offset() * width, len * width),
                );
            }
        }
        Ok(())
    }

    fn part(&mut self, array: &ArrayRef, range: Range<usize>, field: &Field) -> Result<()> {
        if range == (0..array.len()) {
            return self.array(array, field.data_type());
        }
        self.array(&array.slice(range.start, range.len()), field.data_type())
    }

    fn list<O: OffsetSizeTrait>(&mut self, array: &dyn Array, item: &Field) -> Result<()> {
        let lists = array.as_list::<O>();
        let shown = self.parts.offsets(lists.offsets());
        self.part(lists.values(), shown, item)
    }

    fn list_view<O: OffsetSizeTrait>(
        &mut self,
        lists: &GenericListViewArray<O>,
        item: &Field,
    ) -> Result<()> {
        let ranges = (0..lists.len()).map(|row| {
            let (start, size) = (lists.offsets()[row].as_usize(), lists.sizes()[row].as_usize());
            if size > 0 && lists.is_valid(row) { start..start + size } else { 0..0 }
        });
        let shown = Selection::of(ranges.clone());
        if shown.len() == lists.values().len() {
            self.parts.buffer(lists.offsets().inner().clone());
            self.parts.buffer(lists.sizes().inner().clone());
        } else {
            self.parts.values(ranges.clone().map(|range| O::usize_as(shown.position(range.start))));
            self.parts.values(ranges.map(|range| O::usize_as(range.len())));
        }
        self.array(&shown.take(lists.values())?, item.data_type())
    }

    fn union(&mut self, union: &UnionArray, fields: &UnionFields) -> Result<()> {
        self.parts.buffer(union.type_ids().inner().clone());
        let Some(offsets) = union.offsets() else {
            let mut members = fields.iter();
            return members
                .try_for_each(|(id, field)| self.part(union.child(id), 0..union.len(), field));
        };
        let slots =
            || union.type_ids().iter().zip(offsets).map(|(id, at)| (id.as_usize(), at.as_usize()));
        let ids = fields.iter().map(|(id, _)| id.as_usize() + 1).max().unwrap_or(0);
        let mut used = vec![Vec::new(); ids];
        slots().for_each(|(id, at)| used[id].push(at..at + 1));
        let shown: Vec<_> = used.into_iter().map(Selection::of).collect();

        if fields.iter().all(|(id, _)| shown[id.as_usize()].len() == union.child(id).len()) {
            self.parts.buffer(offsets.inner().clone());
        } else {
            self.parts.values(slots().map(|(id, at)| i32::usize_as(shown[id].position(at))));
        }
        fields.iter().try_for_each(|(id, field)| {
            self.array(&shown[id.as_usize()].take(union.child(id))?, field.data_type())
        })
    }

    fn dictionary(&mut self, array: &dyn Array, values: &DataType) -> Result<()> {
        let index = self.next_dictionary;
        self.next_dictionary += 1;
        let sent = self.dictionaries.as_mut().map(|all| {
            all.resize_with(all.len().max(index + 1), Sent::default);
            &mut all[index]
        });
        downcast_dictionary_array!(
            array => dictionary::write(&mut self.parts, array, values, sent),
            other => unreachable!("the schema has a dictionary where the batch has {other}"),
        )
    }

    fn runs<R: RunEndIndexType>(&mut self, array: &RunArray<R>, values: &Field) -> Result<()> {
        let (ends, len) = (array.run_ends(), array.len());
        let shown = match len {
            0 => 0..0,
            _ => ends.get_start_physical_index()..ends.get_end_physical_index() + 1,
        };
        // The run ends are an array of their own, with no nulls.
        self.parts.count(shown.len())?;
        self.parts.validity(None);
        let kept = ends.inner().slice(shown.start, shown.len());
        if ends.offset() == 0 && kept.last().is_none_or(|end| end.as_usize() == len) {
            self.parts.buffer(kept.into_inner());
        } else {
            let moved = kept.iter().map(|end| (end.as_usize() - ends.offset()).min(len));
            self.parts.values(moved.map(R::Native::usize_as));
        }
        self.part(array.values(), shown, values)
    }
}

fn bytes<T: ByteArrayType>(parts: &mut Parts, array: &GenericByteArray<T>) {
    let shown = parts.offsets(array.offsets());
    parts.buffer(array.values().slice_with_length(shown.start, shown.len()));
}
