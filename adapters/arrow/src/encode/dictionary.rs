//! Decides how much of a dictionary travels with a batch.
//!
//! The receiver keeps the last whole dictionary of each column, so a batch needs only what that
//! lacks. If that is much more than the batch has rows, it gets the values that it uses instead. The
//! whole follows once such batches have had as many rows together, which bounds what either choice
//! can waste.

use arrow_array::types::ArrowDictionaryKeyType;
use arrow_array::{Array, ArrayRef, DictionaryArray};
use arrow_buffer::ArrowNativeType;
use arrow_schema::DataType;
use ucx_comm::Result;

use super::arrays::Writer;
use super::parts::Parts;
use super::selection::Selection;
use crate::wire::values::{self, GROW, KEPT, ONCE, REPLACE};

/// Values of up to this many bytes are sent whether they are used or not.
const SMALL: usize = 32 << 10;

/// What has been sent of one column's dictionaries.
#[derive(Default)]
pub(super) struct Sent {
    /// What the receiver keeps.
    values: Option<ArrayRef>,
    /// The rows that have come with values of their own since then.
    rows: usize,
}

/// With no `sent`, the receiver keeps nothing.
pub(super) fn write<K: ArrowDictionaryKeyType>(
    parts: &mut Parts,
    array: &DictionaryArray<K>,
    value_type: &DataType,
    sent: Option<&mut Sent>,
) -> Result<()> {
    let all = array.values();
    let (mode, known) = match sent.as_ref().map(|sent| &sent.values) {
        None => (ONCE, 0),
        Some(Some(kept)) if kept.len() == all.len() && starts_with(all, kept) => (KEPT, all.len()),
        Some(Some(kept)) if values::can_grow(value_type) && starts_with(all, kept) => {
            (GROW, kept.len())
        }
        Some(_) => (REPLACE, 0),
    };
    let rows = array.len() + sent.as_ref().map_or(0, |sent| sent.rows);
    let missing = match mode {
        KEPT => Some(Parts::default()),
        _ => if_worth_sending(all, &Selection::range(known..all.len()), value_type, rows)?,
    };
    let Some(missing) = missing else {
        sent.into_iter().for_each(|sent| sent.rows = rows);
        return write_used(parts, array, value_type);
    };
    // Also when they are equal, since the next comparison is then one of addresses.
    sent.into_iter().for_each(|sent| *sent = Sent { values: Some(all.clone()), rows: 0 });
    parts.buffer(array.keys().values().inner().clone());
    parts.number(mode);
    parts.append(missing);
    Ok(())
}

fn starts_with(all: &ArrayRef, start: &ArrayRef) -> bool {
    if all.len() < start.len() {
        return false;
    }
    let (head, start) = (all.slice(0, start.len()).to_data(), start.to_data());
    // Arrow compares some nested types by their encoding, and others not at all.
    head.ptr_eq(&start) || values::can_grow(start.data_type()) && head == start
}

fn if_worth_sending(
    all: &ArrayRef,
    values: &Selection,
    data_type: &DataType,
    rows: usize,
) -> Result<Option<Parts>> {
    if values.len() > rows.max(SMALL) {
        return Ok(None);
    }
    let parts = Writer::values(all, values, data_type)?;
    Ok((values.len() <= rows || parts.size() <= SMALL).then_some(parts))
}

/// Writes the values that the keys use, in their order, and keys for those.
fn write_used<K: ArrowDictionaryKeyType>(
    parts: &mut Parts,
    array: &DictionaryArray<K>,
    value_type: &DataType,
) -> Result<()> {
    let used = Selection::of(array.keys_iter().flatten().map(|key| key..key + 1));
    let keys = array.keys_iter().map(|key| used.position(key.unwrap_or(0)));
    parts.values(keys.map(K::Native::usize_as));
    parts.number(ONCE);
    parts.append(Writer::values(array.values(), &used, value_type)?);
    Ok(())
}
