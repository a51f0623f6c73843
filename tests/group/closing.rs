//! Closing a group.

use futures::{FutureExt, TryStreamExt};
use ucx_comm::{ErrorKind, Message};

use crate::ranks::{Seat, on_each, run_each};
use crate::shuffle::read_to_error;
use crate::support::{KIB, MIB, Role, assert_error, assert_pending};
use crate::work::{self, check, message};

#[test]
fn all_that_was_sent_outlives_its_senders() {
    const COUNT: usize = 100;
    let role = Role::new(async |_, seat: Seat| {
        let group = seat.join().await;
        if seat.rank != 4 {
            let peer = group.peer(4).await.unwrap();
            for index in 0..COUNT {
                peer.send_message(message(index, 20 * KIB)).await.unwrap();
            }
            group.close().await.unwrap();
            std::process::exit(0);
        }
        group.close().await.unwrap();
        let mut next = [0; 4];
        let end = loop {
            match group.recv_any().await {
                Ok((from, message)) => {
                    check(&message, next[from], 20 * KIB);
                    next[from] += 1;
                }
                Err(end) => break end,
            }
        };
        assert_error(&end, ErrorKind::Closed, &["group"]);
        assert_eq!((next, group.failed_rank()), ([COUNT; 4], None));
    });
    run_each(&role, &[5]);
}

#[test]
fn it_waits_for_every_rank_and_then_refuses_calls() {
    on_each(&[1, 4], async |group| {
        let mut closing = std::pin::pin!(group.close());
        match group.rank() {
            0 if group.size() > 1 => {
                assert_pending(&mut closing).await;
                group.peer(1).await.unwrap().send_message(Message::default()).await.unwrap();
            }
            1 => drop(group.recv_any().await.unwrap()),
            _ => {}
        }
        closing.await.unwrap();
        assert_error(&group.barrier().await.unwrap_err(), ErrorKind::Closed, &["group"]);
        assert_error(&group.accept_any().await.unwrap_err(), ErrorKind::Closed, &["group"]);
        if group.rank() == 3 {
            assert_error(&group.peer(2).await.unwrap_err(), ErrorKind::Closed, &["group"]);
        }
    });
}

#[test]
fn it_completes_a_finished_shuffle_and_cuts_short_another() {
    on_each(&[3], async |group| {
        let (finished, complete) = group.shuffle(3, 64 * MIB).await.unwrap();
        let (_unfinished, mut short) = group.shuffle(3, MIB).await.unwrap();
        for partition in 0..12 {
            finished.insert(partition % 3, message(0, partition * 200 * KIB)).await.unwrap();
        }
        assert!(finished.finish().now_or_never().is_none());
        group.close().await.unwrap();
        assert_eq!(complete.try_collect::<Vec<_>>().await.unwrap().len(), 12);
        assert_error(&read_to_error(&mut short).await, ErrorKind::Reset, &["closed the group"]);
    });
}

#[test]
fn another_group_can_form_in_its_place() {
    let role = Role::new(async |_, seat: Seat| {
        let context = seat.network.context();
        for _ in 0..4 {
            let group = seat.join_with(&context).await;
            work::all_to_all(&group, 100).await;
            group.close().await.unwrap();
        }
        assert_eq!(std::fs::read_dir(&seat.folder).unwrap().count(), 0);
    });
    run_each(&role, &[4]);
}
