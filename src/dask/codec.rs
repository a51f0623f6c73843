//! Values to messages and back.
//!
//! The header is the value as msgpack, but each serialized object in it is a reference such as
//! `{"__Serialized__": 3}`. Dask counts the header as frame 0. The frame referred to describes the
//! object, and says how many frames of data follow it.

use bytes::Bytes;
use rmpv::ValueRef;

use super::opaque::Marker;
use super::{Error, Opaque, Result, Value, object};
use crate::{Frame, Message};

/// Bounds the recursion that a peer can cause.
const MAX_DEPTH: usize = 100;

pub(super) fn decode(message: Message) -> Result<Value> {
    let header = message.raw_header().clone();
    let frames = message.into_frames().into_iter().map(Some).collect();
    Decoder { source: &header, frames: Some(frames) }.run()
}

struct Decoder<'a> {
    source: &'a Bytes,
    /// The frames after the header that no object has claimed. `None` while reading an object's
    /// description, in which references have no meaning.
    frames: Option<Vec<Option<Frame>>>,
}

impl Decoder<'_> {
    fn run(mut self) -> Result<Value> {
        let mut rest = &self.source[..];
        // rmpv counts two for each level of nesting, and up to three for what is innermost.
        let tree = rmpv::decode::read_value_ref_with_max_depth(&mut rest, 2 * MAX_DEPTH + 3)
            .map_err(|error| Error::Malformed(format!("its msgpack does not decode ({error})")))?;
        if !rest.is_empty() {
            return Err(Error::Malformed(format!("{} bytes follow its msgpack", rest.len())));
        }
        self.value(tree)
    }

    fn value(&mut self, tree: ValueRef<'_>) -> Result<Value> {
        Ok(match tree {
            ValueRef::Nil => Value::None,
            ValueRef::Boolean(value) => value.into(),
            ValueRef::Integer(value) => value.as_i64().map_or(value.as_u64().into(), Value::from),
            ValueRef::F32(value) => value.into(),
            ValueRef::F64(value) => value.into(),
            ValueRef::String(text) => match text.as_str() {
                Some(text) => text.into(),
                None => return Err(Error::Malformed("it sent a string that is not UTF-8".into())),
            },
            ValueRef::Binary(data) => self.source.slice_ref(data).into(),
            ValueRef::Ext(kind, data) => Value::Extension(kind, self.source.slice_ref(data)),
            ValueRef::Array(items) => {
                Value::List(items.into_iter().map(|item| self.value(item)).collect::<Result<_>>()?)
            }
            ValueRef::Map(entries) => self.map(entries)?,
        })
    }

    fn map(&mut self, entries: Vec<(ValueRef<'_>, ValueRef<'_>)>) -> Result<Value> {
        let entries = entries.into_iter().map(|(k, v)| Ok((self.value(k)?, self.value(v)?)));
        let map = Value::Map(entries.collect::<Result<_>>()?);
        match (Marker::find(&map), &mut self.frames) {
            (Some(marker), Some(frames)) => claim(marker, &map[marker.key()], frames),
            _ => Ok(map),
        }
    }
}

/// Takes the object that starts at frame `reference`. Each frame is given out once, which keeps
/// the work in proportion to the message.
fn claim(marker: Marker, reference: &Value, frames: &mut [Option<Frame>]) -> Result<Value> {
    let missing = || Error::Malformed("an object's frames are missing, or are another's".into());

    let start = object::size(reference).and_then(|number| number.checked_sub(1));
    let (first, rest) =
        start.and_then(|start| frames.get_mut(start..)?.split_first_mut()).ok_or_else(missing)?;
    let header = first.take().ok_or_else(missing)?.into_host().ok_or_else(|| {
        Error::Malformed("it sent an object's description in device memory".into())
    })?;
    let description = Decoder { source: &header, frames: None }.run()?;

    let frames = object::size(&description["num-sub-frames"])
        .and_then(|count| rest.get_mut(..count)?.iter_mut().map(Option::take).collect())
        .ok_or_else(missing)?;
    object::read(Opaque::new(marker, header, &description, frames), &description)
}

pub(super) fn encode(value: &Value) -> Result<Message> {
    let mut frames = Vec::new();
    let header = pack(value, &mut frames)?;
    Ok(Message::from_raw_header(header).with_frames(frames))
}

/// Returns `value` as msgpack, and appends the frames of its objects.
fn pack(value: &Value, frames: &mut Vec<Frame>) -> Result<Bytes> {
    let mut packed = Vec::new();
    rmpv::encode::write_value_ref(&mut packed, &tree(value, frames, MAX_DEPTH)?)
        .expect("writing to a Vec cannot fail");
    Ok(packed.into())
}

fn tree<'a>(value: &'a Value, frames: &mut Vec<Frame>, levels: usize) -> Result<ValueRef<'a>> {
    let below = || {
        levels.checked_sub(1).ok_or_else(|| {
            Error::InvalidInput(format!("the value nests more than {MAX_DEPTH} levels; flatten it"))
        })
    };
    Ok(match value {
        Value::None => ValueRef::Nil,
        Value::Bool(value) => ValueRef::Boolean(*value),
        Value::Int(value) => match (i64::try_from(*value), u64::try_from(*value)) {
            (Ok(value), _) => value.into(),
            (_, Ok(value)) => value.into(),
            _ => {
                return Err(Error::InvalidInput(format!(
                    "the integer {value} does not fit msgpack's 64 bits; send it as a string"
                )));
            }
        },
        Value::Float(value) => ValueRef::F64(*value),
        Value::Str(text) => text.as_str().into(),
        Value::Bytes(data) => ValueRef::Binary(data),
        Value::Extension(kind, data) => ValueRef::Ext(*kind, data),
        Value::List(items) => {
            let levels = below()?;
            let items = items.iter().map(|item| tree(item, frames, levels));
            ValueRef::Array(items.collect::<Result<_>>()?)
        }
        Value::Map(entries) => {
            if let Some(marker) = Marker::find(value) {
                return Err(Error::InvalidInput(format!(
                    "Dask reserves the map key {:?}; choose another",
                    marker.key()
                )));
            }
            let levels = below()?;
            let entries = entries
                .iter()
                .map(|(k, v)| Ok((tree(k, frames, levels)?, tree(v, frames, levels)?)));
            ValueRef::Map(entries.collect::<Result<_>>()?)
        }
        Value::Array(array) => {
            below()?;
            let header = pack(&object::describe(array), frames)?;
            refer(Marker::Serialized, header, array.frames(), frames)
        }
        Value::Opaque(opaque) => {
            below()?;
            refer(opaque.marker(), opaque.raw_header().clone(), opaque.frames(), frames)
        }
    })
}

/// Appends an object's frames, and returns the reference to them.
fn refer(
    marker: Marker,
    header: Bytes,
    data: &[Frame],
    frames: &mut Vec<Frame>,
) -> ValueRef<'static> {
    frames.push(Frame::Host(header));
    let reference = (marker.key().into(), (frames.len() as u64).into());
    frames.extend_from_slice(data);
    ValueRef::Map(vec![reference])
}

#[cfg(test)]
mod tests {
    use super::*;

    fn nested(levels: usize) -> Value {
        (0..levels).fold("leaf".into(), |inner, _| Value::List(vec![inner]))
    }

    #[test]
    fn nesting_has_one_limit_in_both_directions() {
        let deepest = encode(&nested(MAX_DEPTH)).unwrap();
        let too_deep = [&[0x91], &deepest.raw_header()[..]].concat();
        decode(deepest).unwrap();

        assert!(matches!(encode(&nested(MAX_DEPTH + 1)), Err(Error::InvalidInput(_))));
        for header in [too_deep, vec![0x91; 1 << 20]] {
            assert!(matches!(decode(Message::from_raw_header(header)), Err(Error::Malformed(_))));
        }
    }

    #[test]
    fn a_declared_length_is_not_believed() {
        for marker in [0xc6, 0xc9, 0xdb, 0xdd, 0xdf] {
            let message = Message::from_raw_header(vec![marker, 0xff, 0xff, 0xff, 0xff]);
            assert!(matches!(decode(message), Err(Error::Malformed(_))));
        }
    }

    #[test]
    fn each_frame_belongs_to_one_object() {
        let message = |references: &[u64]| {
            let reference = |&i: &u64| ValueRef::Map(vec![("__Pickled__".into(), i.into())]);
            let references = ValueRef::Array(references.iter().map(reference).collect());
            let mut header = Vec::new();
            rmpv::encode::write_value_ref(&mut header, &references).unwrap();
            let description = pack(&Value::map([("num-sub-frames", 1)]), &mut Vec::new()).unwrap();
            Message::from_raw_header(header).with_frames(vec![description; 3])
        };

        assert_eq!(decode(message(&[2])).unwrap()[0].as_opaque().unwrap().frames().len(), 1);
        for references in [&[0][..], &[3], &[4], &[u64::MAX], &[1, 1], &[1, 2], &[2, 1]] {
            let decoded = decode(message(references));
            assert!(matches!(decoded, Err(Error::Malformed(_))), "{references:?}: {decoded:?}");
        }
    }

    #[test]
    fn what_dask_would_misread_is_not_sent() {
        for value in [
            Value::Int(i128::from(u64::MAX) + 1),
            Value::Int(i128::from(i64::MIN) - 1),
            Value::map([("__Serialized__", 1)]),
            Value::list([Value::map([("__Pickled__", 1)])]),
        ] {
            assert!(matches!(encode(&value), Err(Error::InvalidInput(_))), "{value:?}");
        }
    }
}
