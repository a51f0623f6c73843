//! Seeded property tests of everything here that reads a peer's bytes.

use bytes::Bytes;
use proptest::collection::vec;
use proptest::prelude::*;
use proptest::sample::{Index, select};
use proptest::test_runner::RngSeed;

use super::{Array, DType, Error, Order, Value, object};
use crate::{Frame, Message};

proptest! {
    #![proptest_config(ProptestConfig {
        cases: 1024,
        rng_seed: RngSeed::Fixed(0xda5c),
        failure_persistence: None,
        ..ProptestConfig::default()
    })]

    #[test]
    fn values_survive_the_wire(value in value()) {
        let read = Value::from_message(value.to_message().unwrap()).unwrap();
        prop_assert_eq!(format!("{read:?}"), format!("{value:?}"));
    }

    #[test]
    fn noise_is_read_or_refused(frames in vec(vec(any::<u8>(), 0..24), 1..4)) {
        read_or_refuse(frames);
    }

    #[test]
    fn damaged_messages_are_read_or_refused(
        value in value(),
        damage in vec((any::<Index>(), any::<Index>(), any::<Option<u8>>()), 1..4),
    ) {
        let mut frames = flatten(&value.to_message().unwrap());
        for (frame, offset, replacement) in damage {
            let frame = frame.get_mut(&mut frames);
            match replacement {
                Some(byte) if !frame.is_empty() => *offset.get_mut(frame) = byte,
                _ => frame.truncate(offset.index(frame.len() + 1)),
            }
        }
        read_or_refuse(frames);
    }

    #[test]
    fn an_array_never_outgrows_its_data(
        array in array(),
        field in select(&["shape", "strides", "broadcast_to"][..]),
        numbers in vec(prop_oneof![0..4u64, any::<u64>(), Just(u64::MAX)], 0..4),
    ) {
        let mut description = object::describe(&array);
        let mut fields = description.remove("sub-header").unwrap();
        fields.remove(field);
        let description = with(description, "sub-header", with(fields, field, Value::list(numbers)));

        let mut frames = flatten(&Value::from(array).to_message().unwrap());
        frames[1] = description.to_message().unwrap().raw_header().to_vec();
        if let Some(Value::Array(array)) = read_or_refuse(frames) {
            let needed = array.shape().iter().product::<usize>() * array.dtype().item_size();
            prop_assert_eq!(array.frames().iter().map(Frame::len).sum::<usize>(), needed);
        }
    }

    #[test]
    fn a_dtype_is_refused_or_has_a_size(text in r"[<>|=]?[biufcmMSUVOé][0-9+]{0,21}(\[.{0,3}\]?)?") {
        match text.parse::<DType>() {
            Ok(dtype) => prop_assert!(dtype.item_size() > 0 && dtype.as_str() == text),
            Err(error) => prop_assert!(matches!(error, Error::InvalidInput(_))),
        }
    }
}

/// Checks that a message is either malformed, or a value that can be passed on without change.
fn read_or_refuse(mut frames: Vec<Vec<u8>>) -> Option<Value> {
    let message = Message::from_raw_header(frames.remove(0)).with_frames(frames);
    let value = match Value::from_message(message) {
        Ok(value) => value,
        Err(Error::Malformed(_)) => return None,
        Err(error) => panic!("the wrong kind of error: {error:?}"),
    };
    let passed_on = value.to_message().unwrap();
    let again = Value::from_message(passed_on.clone()).unwrap().to_message().unwrap();
    assert_eq!(flatten(&again), flatten(&passed_on));
    Some(value)
}

fn flatten(message: &Message) -> Vec<Vec<u8>> {
    let frames = message.frames().iter().map(|frame| frame.as_host().unwrap());
    [message.raw_header()].into_iter().chain(frames).map(|frame| frame.to_vec()).collect()
}

fn with(map: Value, key: &str, value: Value) -> Value {
    Value::map(map.as_map().unwrap().iter().cloned().chain([(key.into(), value)]))
}

fn value() -> impl Strategy<Value = Value> {
    let bytes = || vec(any::<u8>(), 0..20).prop_map(Bytes::from);
    let leaf = prop_oneof![
        1 => any::<Option<bool>>().prop_map(Value::from),
        1 => any::<i64>().prop_map(Value::from),
        1 => any::<u64>().prop_map(Value::from),
        1 => any::<f64>().prop_map(Value::from),
        1 => ".{0,8}".prop_map(Value::from),
        1 => bytes().prop_map(Value::from),
        1 => (0..=i8::MAX, bytes()).prop_map(|(kind, data)| Value::Extension(kind, data)),
        4 => array().prop_map(Value::from),
    ];
    leaf.prop_recursive(4, 24, 4, |inner| {
        prop_oneof![
            vec(inner.clone(), 0..4).prop_map(Value::List),
            vec((inner.clone(), inner), 0..4).prop_map(Value::Map),
        ]
    })
}

fn array() -> impl Strategy<Value = Array> {
    let dtype = select(&["|b1", "<i2", ">u4", "<f8", "<c16", "<M8[ns]", "<U3"][..]);
    (dtype, vec(0..4usize, 0..4), any::<bool>(), vec(any::<Index>(), 0..3)).prop_map(
        |(dtype, shape, fortran, cuts)| {
            let dtype = dtype.parse::<DType>().unwrap();
            let len = shape.iter().product::<usize>() * dtype.item_size();
            let mut rest = (0..len).map(|i| i as u8).collect::<Bytes>();
            let cut = |cut: &Index| Frame::Host(rest.split_to(cut.index(rest.len() + 1)));
            let mut frames = cuts.iter().map(cut).collect::<Vec<_>>();
            frames.push(Frame::Host(rest));

            let orders_differ = len > 0 && shape.iter().filter(|&&len| len > 1).count() > 1;
            let order = if fortran && orders_differ { Order::Fortran } else { Order::C };
            Array::from_frames(dtype, shape, order, frames).unwrap()
        },
    )
}
