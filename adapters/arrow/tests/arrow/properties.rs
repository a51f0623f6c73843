//! Seeded random batches. `UCX_COMM_TEST_SEEDS=FIRST..END` runs other seeds.

use std::ops::Range;

use fastrand::Rng;
use ucx_comm::{ErrorKind, Message};
use ucx_comm_arrow::{Decoder, Encoder};

use crate::{Codec, logical, random};

/// Names the seed of a case that fails.
fn for_seeds(default: Range<u64>, case: fn(u64)) {
    let seeds = std::env::var("UCX_COMM_TEST_SEEDS").map_or(default, |range| {
        let (first, end) = range.split_once("..").expect("UCX_COMM_TEST_SEEDS is FIRST..END");
        first.parse().unwrap()..end.parse().unwrap()
    });
    for seed in seeds {
        assert!(std::panic::catch_unwind(|| case(seed)).is_ok(), "seed {seed} failed");
    }
}

#[test]
fn any_stream_comes_through() {
    for_seeds(0..2000, |seed| {
        let (mut codec, mut relay) = (Codec::default(), Codec::default());
        for batch in random::stream(seed) {
            relay.pass(&codec.pass(&batch).0);
        }
    });
}

#[test]
fn any_stream_comes_through_unvalidated() {
    for_seeds(0..300, |seed| {
        #[allow(unsafe_code)]
        // SAFETY: its messages come straight from one encoder.
        let decoder = unsafe { Decoder::without_validation() };
        let mut codec = Codec { decoder, encoder: Encoder::new() };
        random::stream(seed).iter().for_each(|batch| drop(codec.pass(batch)));
    });
}

#[test]
fn a_damaged_message_is_refused_or_makes_a_valid_batch() {
    for_seeds(0..1000, |seed| {
        let (rng, mut encoder) = (&mut Rng::with_seed(seed), Encoder::new());
        let batches = random::stream(seed);
        let messages: Vec<_> = batches.iter().map(|batch| encoder.encode(batch).unwrap()).collect();
        for _ in 0..8 {
            let (mut decoder, victim) = (Decoder::new(), rng.usize(..messages.len()));
            for (index, message) in messages.iter().enumerate() {
                let message = if index == victim { damage(message, rng) } else { message.clone() };
                match decoder.decode(message) {
                    Err(error) => assert_eq!(error.kind(), ErrorKind::Protocol, "{error}"),
                    Ok(batch) if index >= victim => batch.columns().iter().for_each(|column| {
                        column.to_data().validate_full().unwrap();
                        (0..column.len()).for_each(|row| drop(logical::value(column, row)));
                    }),
                    Ok(_) => {}
                }
            }
        }
    });
}

fn damage(message: &Message, rng: &mut Rng) -> Message {
    let mut header = message.raw_header().to_vec();
    let mut frames: Vec<_> =
        message.frames().iter().map(|frame| frame.as_host().unwrap().to_vec()).collect();
    let index = rng.usize(..frames.len().max(1));
    match rng.usize(..8) {
        0..3 => damage_bytes(&mut header, rng),
        _ if frames.is_empty() => frames.push(vec![0]),
        3 if rng.bool() => drop(frames.remove(index)),
        3 => frames.swap(0, index),
        _ => damage_bytes(&mut frames[index], rng),
    }
    Message::from_raw_header(header).with_frames(frames)
}

fn damage_bytes(bytes: &mut Vec<u8>, rng: &mut Rng) {
    if bytes.is_empty() {
        return bytes.push(0);
    }
    let at = rng.usize(..bytes.len());
    match rng.usize(..8) {
        0 => bytes.truncate(at),
        1 => bytes.insert(at, rng.u8(..)),
        2 | 3 => bytes[at] = rng.u8(..),
        4 => bytes[at] = bytes[at].wrapping_add(1),
        _ => bytes[at] ^= 1 << rng.u8(..8),
    }
}
