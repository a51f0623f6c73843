//! Streams between two processes, on shared memory and on TCP.

use std::sync::Arc;
use std::time::Duration;

use arrow_array::{DictionaryArray, Int8Array, Int64Array, RecordBatch, StringArray};
use arrow_schema::{DataType, Field, Schema};
use fastrand::Rng;
use futures::{FutureExt, StreamExt, TryStreamExt};
use ucx_comm::{ErrorKind, Message, PoolOptions};
use ucx_comm_arrow::{Arrival, BatchReceiver, BatchSender, Decoder, Encoder};

use crate::logical::assert_same;
use crate::support::{Link, MIB, Pair, Side, assert_error, eventually, pair};
use crate::{batch_of, malformed, random, slices};

/// The producer's end of a new stream.
pub async fn open<P>(side: &Side<P>, lending: bool) -> BatchSender {
    let (sender, _) = side.endpoint.open_channel_when_ready(&()).await.unwrap().split();
    let encoder =
        if lending { Encoder::for_peer(&side.context, &side.endpoint) } else { Encoder::new() };
    BatchSender::with_encoder(sender, encoder)
}

pub async fn accept<P>(side: &Side<P>) -> BatchReceiver {
    BatchReceiver::new(side.endpoint.accept_channel().await.unwrap().split().1)
}

/// A batch of about `size` bytes.
fn numbers(first: i64, size: usize) -> RecordBatch {
    batch_of(Arc::new(Int64Array::from_iter_values((first..).take(size / 8))))
}

/// Every kind of type, in frames that take each of ucx-comm's paths.
fn wide(rows: usize) -> RecordBatch {
    let rng = &mut Rng::with_seed(rows as u64);
    let mut types = random::leaves();
    types.extend(random::parents(&DataType::Utf8View, rng));
    let fields: Vec<_> = types.into_iter().map(|kind| Field::new("", kind, true)).collect();
    random::batch(&Schema::new(fields).into(), rows, rng)
}

#[test]
fn random_batches_arrive() {
    let batches = || (0..150).flat_map(random::stream).chain([0, 1, 300, 4200].map(wide));
    Pair::new().deadline(Duration::from_secs(180)).run(
        async |here| {
            let (mut plain, mut lent) = (accept(here).await, accept(here).await);
            for expected in batches() {
                assert_same(&plain.recv().await.unwrap().unwrap(), &expected);
                assert_same(&lent.recv().await.unwrap().unwrap(), &expected);
            }
            assert!(plain.recv().await.unwrap().is_none());
            assert!(lent.recv().await.unwrap().is_none());
        },
        async |there| {
            let (mut plain, mut lent) = (open(there, false).await, open(there, true).await);
            for batch in batches() {
                plain.send(&batch).await.unwrap();
                lent.send(&batch).await.unwrap();
            }
            plain.finish();
            lent.finish();
            assert_eq!(there.endpoint.stats().lent_bytes > 0, there.link == Link::SharedMemory);
        },
    );
}

#[test]
fn buffers_are_the_frames_that_arrived() {
    const CASES: [(usize, bool); 4] = [(3, false), (300, false), (4200, false), (4200, true)];
    pair(
        async |here| {
            for _ in CASES {
                let mut channel = here.endpoint.accept_channel().await.unwrap();
                let message = channel.recv_message().await.unwrap().unwrap();
                let batch = Decoder::new().decode(message.clone()).unwrap();
                let frames = || message.frames().iter().map(|frame| frame.as_host().unwrap());
                for column in batch.columns() {
                    for buffer in slices::buffers(&column.to_data()) {
                        let in_place =
                            frames().any(|frame| frame.as_ptr_range().contains(&buffer.as_ptr()));
                        assert!(in_place, "a buffer of {} was copied", column.data_type());
                    }
                }
            }
        },
        async |there| {
            for (rows, lending) in CASES {
                open(there, lending).await.send(&wide(rows)).await.unwrap();
            }
        },
    );
}

#[test]
fn the_size_is_known_first_and_other_messages_pass() {
    pair(
        async |here| {
            let mut batches = accept(here).await;
            let before = here.context.host_pool().stats().used;
            for accepting in [false, true] {
                let Some(Arrival::Batch(batch)) = batches.recv_header().await.unwrap() else {
                    panic!("a batch was due");
                };
                assert_eq!(batch.size(), 2 * MIB);
                assert_eq!(here.context.host_pool().stats().used, before);
                if accepting {
                    let batch = batch.accept().await.unwrap();
                    assert_eq!(batch, numbers(0, 2 * MIB));
                    assert_eq!(batch.column(0).get_buffer_memory_size(), 2 * MIB);
                }
            }
            let Some(Arrival::Other(other)) = batches.recv_header().await.unwrap() else {
                panic!("the producer's own message was due");
            };
            assert_eq!(other.accept().await.unwrap().header::<&str>().unwrap(), "halfway");
            assert_eq!(batches.recv().await.unwrap(), Some(numbers(1, 8)));
            assert!(batches.recv_header().await.unwrap().is_none());
        },
        async |there| {
            let mut batches = open(there, false).await;
            assert_eq!(batches.send(&numbers(0, 2 * MIB)).await.unwrap(), 2 * MIB);
            batches.channel().send_message(Message::new("halfway").unwrap()).await.unwrap();
            batches.send(&numbers(1, 8)).await.unwrap();
            batches.finish();
        },
    );
}

#[test]
fn only_a_finished_stream_looks_complete() {
    pair(
        async |here| {
            for words in ["dropped", "the disk is full", "panicked"] {
                let mut batches = accept(here).await.into_stream();
                assert_eq!(batches.try_next().await.unwrap(), Some(numbers(0, 80)));
                assert_error(&batches.try_next().await.unwrap_err(), ErrorKind::Reset, &[words]);
                assert!(batches.next().await.is_none());
            }
            let mut batches = accept(here).await;
            batches.recv().await.unwrap().unwrap();
            here.peer.kill().await;
            assert_error(&batches.recv().await.unwrap_err(), ErrorKind::ConnectionLost, &[]);
        },
        async |there| {
            let started = async || {
                let mut batches = open(there, true).await;
                batches.send(&numbers(0, 80)).await.unwrap();
                batches
            };
            drop(started().await);
            started().await.channel().reset("the disk is full");
            let batches = started().await;
            let panicking = async move {
                let _batches = batches;
                std::panic::resume_unwind(Box::new(()));
            };
            tokio::spawn(panicking).await.unwrap_err();
            let _batches = started().await;
            std::future::pending().await
        },
    );
}

#[test]
fn a_consumer_can_say_why_it_gives_up() {
    pair(
        async |here| {
            let mut batches = accept(here).await;
            batches.recv().await.unwrap().unwrap();
            batches.channel().reset("enough rows");
        },
        async |there| {
            let mut batches = open(there, true).await;
            batches.send(&numbers(0, 80)).await.unwrap();
            batches.channel().stopped().await;
            let error = batches.send(&numbers(0, 80)).await.unwrap_err();
            assert_error(&error, ErrorKind::Reset, &["enough rows"]);
        },
    );
}

#[test]
fn a_stalled_consumer_holds_up_its_producer_and_a_dropped_one_stops_it() {
    const SIZE: usize = 128 << 10;
    pair(
        async |here| {
            for _ in [false, true] {
                let stalled = accept(here).await;
                let other: Vec<_> = accept(here).await.into_stream().try_collect().await.unwrap();
                assert_eq!(other.len(), 100);
                drop(stalled);
            }
        },
        async |there| {
            let batch = numbers(0, SIZE);
            for lending in [false, true] {
                let (mut stalled, mut other) =
                    (open(there, lending).await, open(there, lending).await);
                let mut sent = 0;
                let flood = async {
                    loop {
                        match stalled.send(&batch).await {
                            Ok(size) => sent += size,
                            Err(error) => break error,
                        }
                        assert!(sent <= 8 * MIB, "nothing holds the producer up");
                    }
                };
                let flow = async {
                    for _ in 0..100 {
                        other.send(&batch).await.unwrap();
                    }
                    other.finish();
                };
                assert_error(&tokio::join!(flood, flow).0, ErrorKind::Stopped, &[]);
            }
            eventually(|| there.context.shared_pool().stats().used == 0).await;
        },
    );
}

#[test]
fn a_full_shared_pool_only_stops_the_lending() {
    let small = |builder: ucx_comm::ContextBuilder| {
        builder.shared_pool(PoolOptions::new().max_size(4 * MIB))
    };
    Pair::new().only(Link::SharedMemory).configure_there(small).run(
        async |here| {
            let batches: Vec<_> = accept(here).await.into_stream().try_collect().await.unwrap();
            assert_eq!(batches, (0..8).map(|first| numbers(first, MIB)).collect::<Vec<_>>());
        },
        async |there| {
            let mut batches = open(there, true).await;
            for first in 0..8 {
                batches.send(&numbers(first, MIB)).await.unwrap();
            }
            batches.finish();
            assert!((MIB..=4 * MIB).contains(&(there.endpoint.stats().lent_bytes as usize)));
        },
    );
}

#[test]
fn batches_go_on_after_a_send_that_failed_or_was_cancelled() {
    fn keyed(word: &str, rows: usize) -> RecordBatch {
        let values = Arc::new(StringArray::from(vec![word]));
        batch_of(Arc::new(DictionaryArray::new(Int8Array::from(vec![0; rows]), values)))
    }
    Pair::new().configure_here(|builder| builder.max_message_size(4 * MIB)).run(
        async |here| {
            let batches = accept(here).await;
            here.peer.meet().await;
            let mut batches: Vec<_> = batches.into_stream().try_collect().await.unwrap();
            batches.retain(|batch| *batch != keyed("cancelled", 2 * MIB));
            assert_eq!(batches, [keyed("first", 1), keyed("refused", 1), keyed("cancelled", 1)]);
        },
        async |there| {
            let mut batches = open(there, false).await;
            batches.send(&keyed("first", 1)).await.unwrap();
            let error = batches.send(&keyed("refused", 5 * MIB)).await.unwrap_err();
            assert_eq!(error.kind(), ErrorKind::LimitExceeded);
            batches.send(&keyed("refused", 1)).await.unwrap();
            assert!(batches.send(&keyed("cancelled", 2 * MIB)).now_or_never().is_none());
            there.peer.meet().await;
            batches.send(&keyed("cancelled", 1)).await.unwrap();
            batches.finish();
        },
    );
}

#[test]
fn a_peers_malformed_batches_are_errors() {
    pair(
        async |here| {
            let mut batches = accept(here).await;
            for (_, words) in malformed::messages() {
                let error = batches.recv().await.expect_err(words);
                assert_error(&error, ErrorKind::Protocol, &[words]);
            }
            assert_eq!(batches.recv().await.unwrap(), Some(numbers(0, 8)));
        },
        async |there| {
            let mut batches = open(there, false).await;
            for (message, _) in malformed::messages() {
                batches.channel().send_message(message).await.unwrap();
            }
            batches.send(&numbers(0, 8)).await.unwrap();
            batches.finish();
        },
    );
}
