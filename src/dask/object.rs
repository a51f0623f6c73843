//! The descriptions that Dask's serializers give NumPy and CuPy arrays.

use bytes::Bytes;

use super::opaque::Marker;
use super::{Array, DType, Error, Opaque, Order, Result, Value};
use crate::MemoryKind;

/// Returns the array that `object` is, or else the object itself.
pub(super) fn read(object: Opaque, description: &Value) -> Result<Value> {
    let Some((dtype, shape, order)) = layout(&object, description) else {
        return Ok(object.into());
    };
    match Array::from_frames(dtype, shape, order, object.frames().to_vec()) {
        Ok(array) => Ok(array.into()),
        Err(error) => Err(Error::Malformed(format!("it sent an impossible array ({error})"))),
    }
}

fn layout(object: &Opaque, description: &Value) -> Option<(DType, Vec<usize>, Order)> {
    let compressed = description["compression"].as_list().is_some_and(|codecs| {
        codecs.iter().any(|codec| !matches!(codec, Value::None | Value::Bool(false)))
    });
    if compressed
        || object.marker() != Marker::Serialized
        || !matches!(object.serializer(), "dask" | "cuda")
    {
        return None;
    }

    let class = description["type-serialized"].as_bytes()?;
    let fields = &description["sub-header"];
    let dtype = if NUMPY.is(class) && fields["dtype"][0].as_int() == Some(0) {
        &fields["dtype"][1]
    } else if CUPY.is(class) {
        &fields["typestr"]
    } else {
        return None;
    };
    let dtype = dtype.as_str()?.parse::<DType>().ok()?;

    // Dask calls any array with a zero stride broadcast, which takes in empty ones and `x[None]`.
    let shape = fields.get("broadcast_to").unwrap_or(&fields["shape"]);
    let shape = shape.as_list()?.iter().map(size).collect::<Option<Vec<_>>>()?;
    let strides = fields["strides"].as_list().filter(|strides| strides.len() == shape.len())?;
    let order = [Order::C, Order::Fortran].into_iter().find(|order| {
        // The stride of an axis that is never stepped along means nothing.
        let mut axes = shape.iter().zip(strides).zip(order.strides(&shape, dtype.item_size()));
        shape.contains(&0)
            || axes.all(|((&len, stride), dense)| len == 1 || size(stride) == Some(dense))
    })?;
    Some((dtype, shape, order))
}

/// The description from which Dask rebuilds `array`: with NumPy if it is in host memory, with CuPy
/// if it is on a device.
pub(super) fn describe(array: &Array) -> Value {
    let mut fields = vec![
        ("shape", Value::list(array.shape().iter().copied())),
        ("strides", Value::list(array.strides())),
    ];
    let dtype = Value::from(array.dtype().as_str());
    let (serializer, class) = if array.kind() == MemoryKind::Host {
        fields.extend([
            ("dtype", Value::list([0.into(), dtype])),
            ("writeable", Value::list([true])),
        ]);
        ("dask", NUMPY)
    } else {
        fields.push(("typestr", dtype));
        ("cuda", CUPY)
    };

    let count = array.frames().len();
    let mut description = vec![
        ("serializer", serializer.into()),
        ("type-serialized", Bytes::from_static(class.plain).into()),
        ("sub-header", Value::map(fields)),
        ("num-sub-frames", count.into()),
    ];
    if count != 1 {
        description.push(("split-num-sub-frames", Value::list([count])));
        description.push(("split-offsets", Value::list([0])));
    }
    Value::map(description)
}

pub(super) fn size(value: &Value) -> Option<usize> {
    value.as_int()?.try_into().ok()
}

/// A Python class, which Dask names by pickling it. Such pickles are compared here, never run.
struct Class {
    /// Its pickle in protocol 0, which every Python reads.
    plain: &'static [u8],
    /// Its pickle in protocols 4 and 5, which Dask writes, after the version and the frame length.
    framed: &'static [u8],
}

impl Class {
    fn is(&self, pickle: &[u8]) -> bool {
        match pickle {
            [0x80, 4 | 5, 0x95, rest @ ..] => rest.get(size_of::<u64>()..) == Some(self.framed),
            _ => pickle == self.plain,
        }
    }
}

const NUMPY: Class = Class {
    plain: b"cnumpy\nndarray\n.",
    framed: b"\x8c\x05numpy\x94\x8c\x07ndarray\x94\x93\x94.",
};
const CUPY: Class =
    Class { plain: b"ccupy\nndarray\n.", framed: b"\x8c\x04cupy\x94\x8c\x07ndarray\x94\x93\x94." };
