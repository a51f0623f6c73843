//! The streaming shuffle.

use std::cell::Cell;
use std::pin::pin;
use std::sync::Arc;

use futures::future::join_all;
use futures::{StreamExt, TryStreamExt, stream};
use ucx_comm::{Error, ErrorKind, Group, Message, PoolOptions, ShuffleReader, ShuffleWriter};

use crate::network::Network;
use crate::ranks::{Ranks, Seat, on_each, rank, run, run_each};
use crate::support::{Flavor, KIB, MIB, Role, assert_error, assert_pending, eventually};
use crate::work::{self, message};

#[test]
fn every_message_reaches_its_partition_in_order() {
    on_each(&[1, 2, 3, 8], async |group| {
        work::shuffle(group, 60).await;
        work::shuffle(group, 0).await;
    });
}

#[test]
fn several_run_at_once_beside_collectives() {
    on_each(&[3], async |group| {
        let shuffles = join_all((0..3).map(|index| work::shuffle(group, 30 + index)));
        futures::join!(shuffles, work::all_to_all(group, MIB));
    });
}

#[test]
fn the_budget_holds_whatever_the_skew() {
    const BUDGET: usize = 8 * MIB;
    const COUNT: usize = 200;
    // Nine tenths go to rank 0, which is also the slowest.
    let owner = |index: usize| if index.is_multiple_of(10) { 1 + index % 3 } else { 0 };
    on_each(&[4], async |group| {
        let pool = group.context().host_pool();
        // Both what is inserted and what arrives is in this pool.
        let input = (0..COUNT).map(|index| {
            let buffer = pool.alloc((64 * KIB) << (index % 5))?;
            Ok::<_, Error>((owner(index), Message::default().with_frame(buffer.freeze())))
        });
        let mut output = group.shuffle_stream(4, BUDGET, stream::iter(input)).await.unwrap();
        let mut count = 0;
        while output.try_next().await.unwrap().is_some() {
            count += 1;
            tokio::time::sleep(std::time::Duration::from_millis(1)).await;
        }
        assert_eq!(count, 4 * (0..COUNT).filter(|&index| owner(index) == group.rank()).count());
        // The input has made one message that waits to be inserted, and one is being read.
        let peak = pool.stats().peak_used;
        assert!(peak <= BUDGET + 2 * MIB, "rank {} held {peak} bytes", group.rank());
    });
}

#[test]
fn one_that_is_not_read_stops_its_writers_and_nothing_else() {
    const BUDGET: usize = 64 * KIB;
    on_each(&[3], async |group| {
        let (writer, reader) = group.shuffle(1, BUDGET).await.unwrap();
        let inserted = Cell::new(0);
        let mut feeding = pin!(async {
            for _ in 0..2000 {
                writer.insert(0, Message::default()).await.unwrap();
                inserted.set(inserted.get() + 1);
            }
            writer.finish().await.unwrap();
        });
        tokio::select! {
            () = &mut feeding => panic!("the writer did not wait"),
            () = work::everything(group) => {}
        }
        assert_pending(&mut feeding).await;
        assert!((1..=BUDGET / 256).contains(&inserted.get()), "{inserted:?}");
        group.barrier().await.unwrap();

        let ((), read) = futures::join!(feeding, reader.try_collect::<Vec<_>>());
        assert_eq!(read.unwrap().len(), if group.rank() == 0 { 6000 } else { 0 });
    });
}

#[test]
fn tasks_can_share_a_writer() {
    let role = rank(Flavor::MultiThread, async |group, _| {
        let (writer, reader) = group.shuffle(3, 256 * KIB).await.unwrap();
        let (writer, read) = (Arc::new(writer), tokio::spawn(reader.try_collect::<Vec<_>>()));
        let tasks = (0..4).map(|_| writer.clone()).map(|writer| {
            tokio::spawn(async move {
                for index in 0..900 {
                    writer.insert(index % 3, message(1, index * 50)).await.unwrap();
                }
            })
        });
        join_all(tasks).await.into_iter().for_each(Result::unwrap);
        tokio::spawn(Arc::into_inner(writer).unwrap().finish()).await.unwrap().unwrap();
        assert_eq!(read.await.unwrap().unwrap().len(), 3 * 4 * 300);
    });
    run_each(&role, &[3]);
}

#[test]
fn a_dropped_writer_fails_every_reader() {
    on_each(&[1, 3], async |group| {
        let (writer, mut reader) = group.shuffle(group.size(), MIB).await.unwrap();
        let last = group.size() - 1;
        if group.rank() == last {
            writer.insert(0, message(0, 100)).await.unwrap();
            drop(writer);
        } else {
            // Either outcome is right: this rank may have sent all before it hears.
            let _ = writer.finish().await;
        }
        let words = [&*format!("rank {last}"), "before `finish`"];
        assert_error(&read_to_error(&mut reader).await, ErrorKind::Reset, &words);
        assert_error(&reader.recv().await.unwrap_err(), ErrorKind::Reset, &words);
        work::shuffle(group, 10).await;
    });
}

#[test]
fn an_input_that_fails_fails_every_rank() {
    on_each(&[3], async |group| {
        let ours = (group.rank() == 1).then(|| Err(std::io::Error::other("the disk is on fire")));
        let input = stream::iter((0..9).map(|to| Ok((to % 3, message(to, KIB)))).chain(ours));
        let output: Vec<_> = group.shuffle_stream(3, MIB, input).await.unwrap().collect().await;
        let error = output.last().unwrap().as_ref().unwrap_err().to_string();
        let expected = if group.rank() == 1 {
            "on fire"
        } else {
            "rank 1 cut the shuffle short: its input failed"
        };
        assert!(error.contains(expected), "{error}");

        let ours = (group.rank() == 1).then(|| Ok::<_, Error>((7, Message::default())));
        let output = group.shuffle_stream(3, MIB, stream::iter(ours)).await.unwrap();
        let kind = if group.rank() == 1 { ErrorKind::InvalidInput } else { ErrorKind::Reset };
        assert_error(&output.try_collect::<Vec<_>>().await.unwrap_err(), kind, &["no partition 7"]);
    });
}

#[test]
fn a_dropped_reader_holds_up_nobody() {
    on_each(&[3], async |group| {
        let (writer, reader) = group.shuffle(3, MIB).await.unwrap();
        let reader = Some(reader).filter(|_| group.rank() != 1);
        let read = async {
            if let Some(reader) = reader {
                assert_eq!(reader.try_collect::<Vec<_>>().await.unwrap().len(), 3 * 20);
            }
        };
        futures::join!(feed(writer, 60, 3, 200 * KIB), read).0.unwrap();
    });
}

#[test]
fn wrong_terms_and_messages_are_refused_by_name() {
    on_each(&[2], async |group| {
        for (partitions, budget, words) in [
            (4 + group.rank(), MIB, "4 partitions, and rank 1 into 5"),
            (0, MIB, "no partitions"),
            (2, MIB * group.rank(), "rank 0 gave the shuffle a budget of 0"),
        ] {
            let error = group.shuffle(partitions, budget).await.unwrap_err();
            assert_error(&error, ErrorKind::InvalidInput, &[words]);
        }
        let (writer, reader) = group.shuffle(2, [MIB, usize::MAX][group.rank()]).await.unwrap();
        let error = writer.insert(2, Message::default()).await.unwrap_err();
        assert_error(&error, ErrorKind::InvalidInput, &["no partition 2"]);
        let error = writer.insert(0, message(0, MIB / 2)).await.unwrap_err();
        assert_error(&error, ErrorKind::LimitExceeded, &["raise the budget"]);
        let fed = feed(writer, 6, 2, MIB / 2 - 512);
        let ((), read) = futures::try_join!(fed, reader.try_collect::<Vec<_>>()).unwrap();
        assert_eq!(read.len(), 6);
    });
}

#[test]
fn a_full_pool_fails_one_shuffle_and_not_the_group() {
    let role = Role::new(async |_, seat: Seat| {
        let builder = seat.network.builder().host_pool(PoolOptions::new().max_size(2 * MIB));
        let group = seat.join_with(&builder.build().unwrap()).await;
        let (writer, mut reader) = group.shuffle(2, 64 * MIB).await.unwrap();
        if group.rank() == 0 {
            writer.insert(1, message(0, 4 * MIB)).await.unwrap();
        }
        let kind = [ErrorKind::Reset, ErrorKind::OutOfMemory][group.rank()];
        assert_error(&read_to_error(&mut reader).await, kind, &["max_size"]);
        work::shuffle(&group, 6).await;
        group.close().await.unwrap();
    });
    run_each(&role, &[2]);
}

#[test]
fn a_writer_sends_without_being_polled() {
    let role = rank(Flavor::CurrentThread, async |group: &Group, _| {
        let (writer, mut reader) = group.shuffle(2, 8 * MIB).await.unwrap();
        writer.insert(1 - group.rank(), message(0, 2 * MIB)).await.unwrap();
        eventually(|| group.context().stats().received.host_bytes >= 2 * MIB as u64).await;
        work::check(&reader.recv().await.unwrap().unwrap().1, 0, 2 * MIB);
        writer.finish().await.unwrap();
        assert!(reader.recv().await.unwrap().is_none());
    });
    run(async { Ranks::start(&role, 2, Network::SharedMemory).join().await });
}

/// On one host, some of them lie in their sender's buffer for the link.
#[test]
fn messages_that_are_kept_stay_intact_and_leave_room_to_send() {
    const LEN: usize = 100 * KIB;
    const COUNT: usize = 80;
    let role = Role::new(async |_, seat: Seat| {
        let (group, other) = (seat.join().await, 1 - seat.rank);
        let input = (0..COUNT).map(|seed| Ok::<_, Error>((other, message(seed, LEN))));
        let output = group.shuffle_stream(2, MIB, stream::iter(input)).await.unwrap();
        let kept: Vec<_> = output.try_collect().await.unwrap();
        let copied = group.context().host_pool().stats().used;
        assert!((COUNT / 2 * LEN..COUNT * 3 / 4 * LEN).contains(&copied), "{copied} bytes");

        // Neither rank has begun to receive this, so it needs that buffer.
        group.barrier().await.unwrap();
        let peer = group.peer(other).await.unwrap();
        peer.send_message(message(COUNT, 900 * KIB)).await.unwrap();
        group.barrier().await.unwrap();
        work::check(&peer.recv_message().await.unwrap(), COUNT, 900 * KIB);

        group.close().await.unwrap();
        drop((group, peer));
        assert_eq!(kept.len(), COUNT);
        kept.iter().enumerate().for_each(|(seed, (_, kept))| work::check(kept, seed, LEN));
    });
    run(async { Ranks::start(&role, 2, Network::SharedMemory).join().await });
}

pub async fn feed(
    writer: ShuffleWriter,
    count: usize,
    partitions: usize,
    len: usize,
) -> ucx_comm::Result<()> {
    let message = message(0, len);
    for index in 0..count {
        writer.insert(index % partitions, message.clone()).await?;
    }
    writer.finish().await
}

pub async fn read_to_error(reader: &mut ShuffleReader) -> Error {
    loop {
        match reader.recv().await {
            Ok(next) => assert!(next.is_some(), "the shuffle looks complete"),
            Err(error) => return error,
        }
    }
}
