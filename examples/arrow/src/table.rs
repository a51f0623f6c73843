//! The data to shuffle. It depends only on the ranks, so a receiver can tell what it should get.

use std::sync::Arc;

use arrow_array::types::Int32Type;
use arrow_array::{
    ArrayRef, BooleanArray, Decimal128Array, DictionaryArray, Float64Array, Int64Array,
    RecordBatch, StringArray,
};

/// Not a multiple of eight, so that slices start in the middle of a bitmap's bytes.
const BATCH_ROWS: usize = 30_001;
/// The rows of a partition's last batch, whose buffers are small enough to be packed.
const TAIL_ROWS: usize = 37;
const CITIES: [&str; 5] = ["Accra", "Kraków", "Lima", "Osaka", "Tromsø"];

/// What worker `from` has for worker `to`: `batches` full slices of one table, and a short one.
pub fn partition(from: usize, to: usize, batches: usize) -> Vec<RecordBatch> {
    let rows = batches * BATCH_ROWS + TAIL_ROWS;
    let table = table((from * crate::WORKERS + to) * rows, rows);
    (0..rows).step_by(BATCH_ROWS).map(|row| table.slice(row, BATCH_ROWS.min(rows - row))).collect()
}

fn table(first_id: usize, rows: usize) -> RecordBatch {
    let all = || first_id..first_id + rows;
    let null_every = |nth| all().map(move |id| (id % nth != 0).then_some(id));

    let id = Int64Array::from_iter_values(all().map(|id| id as i64));
    let weight: Float64Array = null_every(7).map(|id| Some(id? as f64 / 4.0)).collect();
    let price = Decimal128Array::from_iter_values(all().map(|id| id as i128 * 199));
    let paid: BooleanArray = null_every(5).map(|id| Some(id? % 3 == 0)).collect();
    let note: StringArray =
        null_every(11).map(|id| Some(format!("order number {}", id?))).collect();
    let city: DictionaryArray<Int32Type> =
        null_every(13).map(|id| Some(CITIES[id? % CITIES.len()])).collect();

    let columns: [(_, ArrayRef); _] = [
        ("id", Arc::new(id)),
        ("weight", Arc::new(weight)),
        ("price", Arc::new(price)),
        ("paid", Arc::new(paid)),
        ("note", Arc::new(note)),
        ("city", Arc::new(city)),
    ];
    RecordBatch::try_from_iter(columns).expect("the columns have the same length")
}
