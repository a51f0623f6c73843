//! Validates an array whose children are valid.
//!
//! Arrow checks text and keys a value at a time, which can take longer than the transfer. So the usual
//! cases are first tried a buffer at a time. Whatever does not pass is left to Arrow, which accepts
//! it or says what is wrong.

use arrow_buffer::ArrowNativeType;
use arrow_data::{ArrayData, ArrayDataBuilder, ByteView, MAX_INLINE_VIEW_LEN};
use arrow_schema::ArrowError;
use arrow_schema::DataType::*;

#[derive(Clone, Copy, Debug, Default)]
pub(super) enum Validation {
    #[default]
    Full,
    /// The caller of an `unsafe` constructor has vouched for the sender.
    Vouched,
}

impl Validation {
    #[allow(unsafe_code, reason = "Arrow has no way to hand it a check of the values")]
    pub(super) fn build(self, array: ArrayDataBuilder) -> Result<ArrayData, ArrowError> {
        // SAFETY: the array leaves this function only after the three checks that `build` would have
        // made, or with the promise given to `Decoder::without_validation`. `is_plainly_valid` holds
        // only of values that `validate_values` accepts. `validate_nulls` can refuse only a child's
        // nulls or a wrong count of the array's own, and `NullBuffer::new` has counted those.
        let array = unsafe { array.skip_validation(true) }.build()?;
        if let Self::Full = self {
            array.validate()?;
            if has_child_with_nulls(&array) {
                array.validate_nulls()?;
            }
            if !is_plainly_valid(&array) {
                array.validate_values()?;
            }
        }
        Ok(array)
    }
}

/// Without one there are no nulls to check. Arrow would still make a mask with a bit for each item of a
/// fixed-size list, and items such as those of type null take no bytes of the message.
fn has_child_with_nulls(array: &ArrayData) -> bool {
    array.child_data().iter().any(|child| child.null_count() > 0)
}

/// `validate` has checked the sizes and alignment of the buffers, and that the first and last offset
/// are in bounds.
fn is_plainly_valid(array: &ArrayData) -> bool {
    match array.data_type() {
        Binary | List(_) | Map(..) => ascend(array.buffer::<i32>(0)),
        LargeBinary | LargeList(_) => ascend(array.buffer::<i64>(0)),
        Utf8 => ascend(array.buffer::<i32>(0)) && array.buffers()[1].is_ascii(),
        LargeUtf8 => ascend(array.buffer::<i64>(0)) && array.buffers()[1].is_ascii(),
        Utf8View => are_ascii_views(array),
        Dictionary(keys, _) => match **keys {
            Int8 => are_keys::<i8>(array),
            Int16 => are_keys::<i16>(array),
            Int32 => are_keys::<i32>(array),
            Int64 => are_keys::<i64>(array),
            UInt8 => are_keys::<u8>(array),
            UInt16 => are_keys::<u16>(array),
            UInt32 => are_keys::<u32>(array),
            UInt64 => are_keys::<u64>(array),
            _ => false,
        },
        _ => false,
    }
}

// The folds below do not stop early, which lets the compiler use vector instructions.

fn ascend<O: ArrowNativeType>(offsets: &[O]) -> bool {
    let pairs = offsets.iter().zip(offsets.get(1..).unwrap_or_default());
    pairs.fold(true, |so_far, (start, end)| so_far & (start <= end))
}

/// Whether every key is in bounds, even those of null rows.
fn are_keys<K: ArrowNativeType>(array: &ArrayData) -> bool {
    let last = array.child_data()[0].len().checked_sub(1).and_then(K::from_usize);
    last.is_some_and(|last| {
        let keys = array.buffer::<K>(0).iter();
        keys.fold(true, |so_far, &key| so_far & (K::default() <= key) & (key <= last))
    })
}

fn are_ascii_views(array: &ArrayData) -> bool {
    /// By the length of a value that is in its view: the bits of its padding, and the top bit of each
    /// of its bytes.
    const MUST_BE_ZERO: [u128; MAX_INLINE_VIEW_LEN as usize + 1] = {
        let mut masks = [u128::from_le_bytes([0x80; 16]) << 32; _];
        let mut len = 0;
        while len < MAX_INLINE_VIEW_LEN as usize {
            masks[len] |= u128::MAX << (32 + 8 * len);
            len += 1;
        }
        masks
    };

    let buffers = &array.buffers()[1..];
    let is_valid = |&bits: &u128| {
        let view = ByteView::from(bits);
        let (start, len) = (view.offset as usize, view.length as usize);
        if let Some(mask) = MUST_BE_ZERO.get(len) {
            return bits & mask == 0;
        }
        let buffer = buffers.get(view.buffer_index as usize);
        let value = buffer.and_then(|buffer| buffer.get(start..)?.get(..len));
        value.is_some_and(|value| value.starts_with(&view.prefix.to_le_bytes()))
    };
    buffers.iter().all(|buffer| buffer.is_ascii()) && array.buffer::<u128>(0).iter().all(is_valid)
}
