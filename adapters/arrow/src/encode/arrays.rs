//! Takes arrays apart, leaving behind what they do not show.

use arrow_array::cast::AsArray;
use arrow_array::types::{ByteArrayType, Int16Type, Int32Type, Int64Type, RunEndIndexType};
use arrow_array::{
    Array, GenericByteArray, GenericListViewArray, OffsetSizeTrait, RecordBatch, RunArray,
    UnionArray, downcast_dictionary_array,
};
use arrow_buffer::{ArrowNativeType, OffsetBuffer};
use arrow_schema::{DataType, Field, UnionFields};
use ucx_comm::Result;

use super::dictionary::{self, Sent};
use super::parts::Parts;
use super::selection::Selection;
use super::views;

/// One walk over some arrays. Each parent tells its children which of their rows it shows.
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
        let rows = Selection::range(0..batch.num_rows());
        writer.parts.count(rows.len())?;
        for (column, field) in batch.columns().iter().zip(batch.schema_ref().fields()) {
            writer.array(column, &rows, field.data_type())?;
        }
        Ok(writer.parts)
    }

    /// The parts of some of a dictionary's values.
    pub(super) fn values(all: &dyn Array, rows: &Selection, data_type: &DataType) -> Result<Parts> {
        let mut writer = Writer { parts: Parts::default(), dictionaries: None, next_dictionary: 0 };
        writer.array(all, rows, data_type)?;
        Ok(writer.parts)
    }

    /// The receiver goes by the schema's type, so this does too. An array's own can list the members
    /// of a union in another order.
    fn array(&mut self, array: &dyn Array, rows: &Selection, data_type: &DataType) -> Result<()> {
        let parts = &mut self.parts;
        parts.start(rows, array.nulls())?;
        match data_type {
            DataType::Null => {}
            DataType::Boolean => parts.bits(&rows.bits(array.as_boolean().values())),
            DataType::Binary => bytes(parts, array.as_binary::<i32>(), rows),
            DataType::LargeBinary => bytes(parts, array.as_binary::<i64>(), rows),
            DataType::Utf8 => bytes(parts, array.as_string::<i32>(), rows),
            DataType::LargeUtf8 => bytes(parts, array.as_string::<i64>(), rows),
            DataType::BinaryView => views::write(parts, rows.take(array)?.as_binary_view())?,
            DataType::Utf8View => views::write(parts, rows.take(array)?.as_string_view())?,
            DataType::List(item) => {
                let lists = array.as_list::<i32>();
                self.list(lists.offsets(), lists.values(), rows, item)?;
            }
            DataType::LargeList(item) => {
                let lists = array.as_list::<i64>();
                self.list(lists.offsets(), lists.values(), rows, item)?;
            }
            DataType::Map(entries, _) => {
                self.list(array.as_map().offsets(), array.as_map().entries(), rows, entries)?;
            }
            DataType::ListView(item) => self.list_view(array.as_list_view::<i32>(), rows, item)?,
            DataType::LargeListView(item) => {
                self.list_view(array.as_list_view::<i64>(), rows, item)?
            }
            DataType::FixedSizeList(item, size) => {
                let items = rows.scaled(size.as_usize());
                self.array(array.as_fixed_size_list().values(), &items, item.data_type())?;
            }
            DataType::Struct(fields) => {
                for (column, field) in array.as_struct().columns().iter().zip(fields) {
                    self.array(column, rows, field.data_type())?;
                }
            }
            DataType::Union(fields, _) => self.union(array.as_union(), rows, fields)?,
            DataType::Dictionary(_, values) => self.dictionary(&rows.take(array)?, values)?,
            DataType::RunEndEncoded(ends, values) => match ends.data_type() {
                DataType::Int16 => self.runs(array.as_run::<Int16Type>(), rows, values)?,
                DataType::Int32 => self.runs(array.as_run::<Int32Type>(), rows, values)?,
                _ => self.runs(array.as_run::<Int64Type>(), rows, values)?,
            },
            DataType::FixedSizeBinary(size) => {
                parts.buffer(
                    rows.scaled(size.as_usize()).bytes(array.as_fixed_size_binary().values()),
                );
            }
            primitive => {
                let width = primitive.primitive_width().expect("every other type is primitive");
                let data = array.to_data();
                parts.buffer(
                    rows.scaled(width).bytes(&data.buffers()[0].slice(data.offset() * width)),
                );
            }
        }
        Ok(())
    }

    fn list<O: OffsetSizeTrait>(
        &mut self,
        offsets: &OffsetBuffer<O>,
        items: &dyn Array,
        rows: &Selection,
        item: &Field,
    ) -> Result<()> {
        let shown = self.parts.offsets(offsets, rows);
        self.array(items, &shown, item.data_type())
    }

    fn list_view<O: OffsetSizeTrait>(
        &mut self,
        lists: &GenericListViewArray<O>,
        rows: &Selection,
        item: &Field,
    ) -> Result<()> {
        let ranges = rows.indices().map(|row| {
            let (start, size) = (lists.offsets()[row].as_usize(), lists.sizes()[row].as_usize());
            if size > 0 && lists.is_valid(row) { start..start + size } else { 0..0 }
        });
        let shown = Selection::of(ranges.clone());
        if shown.len() == lists.values().len() {
            self.parts.buffer(rows.values(lists.offsets()));
            self.parts.buffer(rows.values(lists.sizes()));
        } else {
            self.parts.values(ranges.clone().map(|range| O::usize_as(shown.position(range.start))));
            self.parts.values(ranges.map(|range| O::usize_as(range.len())));
        }
        self.array(lists.values(), &shown, item.data_type())
    }

    fn union(&mut self, union: &UnionArray, rows: &Selection, fields: &UnionFields) -> Result<()> {
        let ids = union.type_ids();
        self.parts.buffer(rows.values(ids));
        let Some(offsets) = union.offsets() else {
            let mut members = fields.iter();
            return members
                .try_for_each(|(id, field)| self.array(union.child(id), rows, field.data_type()));
        };
        let slots = rows.indices().map(|row| (ids[row].as_usize(), offsets[row].as_usize()));
        let mut used =
            vec![Vec::new(); fields.iter().map(|(id, _)| id.as_usize() + 1).max().unwrap_or(0)];
        slots.clone().for_each(|(id, at)| used[id].push(at..at + 1));
        let shown: Vec<_> = used.into_iter().map(Selection::of).collect();

        if fields.iter().all(|(id, _)| shown[id.as_usize()].len() == union.child(id).len()) {
            self.parts.buffer(rows.values(offsets));
        } else {
            self.parts.values(slots.map(|(id, at)| i32::usize_as(shown[id].position(at))));
        }
        fields.iter().try_for_each(|(id, field)| {
            self.array(union.child(id), &shown[id.as_usize()], field.data_type())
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

    fn runs<R: RunEndIndexType>(
        &mut self,
        array: &RunArray<R>,
        rows: &Selection,
        values: &Field,
    ) -> Result<()> {
        let ends = array.run_ends();
        let run = |row| ends.get_physical_index(row);
        let shown = Selection::of(rows.ranges().map(|rows| run(rows.start)..run(rows.end - 1) + 1));
        // The run ends are an array of their own, with no nulls.
        self.parts.start(&shown, None)?;
        if ends.offset() == 0 && rows.len() == ends.max_value() {
            self.parts.buffer(shown.values(ends.inner()));
        } else {
            let moved = shown
                .indices()
                .map(|run| rows.position(ends.values()[run].as_usize() - ends.offset()));
            self.parts.values(moved.map(R::Native::usize_as));
        }
        self.array(array.values(), &shown, values.data_type())
    }
}

fn bytes<T: ByteArrayType>(parts: &mut Parts, array: &GenericByteArray<T>, rows: &Selection) {
    let shown = parts.offsets(array.offsets(), rows);
    parts.buffer(shown.bytes(array.values()));
}
