//! The five collectives.

use tokio::task::coop;
use ucx_comm::{ErrorKind, Group, Message, PoolOptions};

use crate::network::Network;
use crate::ranks::{Ranks, Seat, on_each, rank, run, run_each};
use crate::support::{Flavor, MIB, Role, assert_error, fill};
use crate::work::{self, LENGTHS};

const SIZES: &[usize] = &[1, 2, 3, 8];

#[test]
fn a_barrier_waits_for_every_rank() {
    // Each rank leaves a file before each barrier, and finds everybody's after it.
    let role = Role::new(async |_, seat: Seat| {
        let group = seat.join().await;
        for round in 0..4 * seat.size {
            let file = |rank| seat.folder.join(format!("{round}-{rank}"));
            if round % seat.size == seat.rank {
                tokio::time::sleep(std::time::Duration::from_millis(10)).await;
            }
            std::fs::write(file(seat.rank), "").unwrap();
            group.barrier().await.unwrap();
            assert!((0..seat.size).all(|rank| file(rank).exists()), "round {round}");
        }
        group.close().await.unwrap();
    });
    run_each(&role, &[1, 2, 3, 6, 8]);
}

#[test]
fn broadcast_from_every_root() {
    on_each(SIZES, async |group| {
        for (root, len) in roots_and_lengths(group) {
            work::broadcast(group, root, len).await;
        }
    });
}

#[test]
fn gather_to_every_root() {
    on_each(SIZES, async |group| {
        for (root, len) in roots_and_lengths(group) {
            work::gather(group, root, len).await;
        }
    });
}

fn roots_and_lengths(group: &Group) -> impl Iterator<Item = (usize, usize)> {
    (0..group.size()).flat_map(|root| LENGTHS.map(|len| (root, len)))
}

#[test]
fn all_gather() {
    on_each(SIZES, async |group| {
        for len in LENGTHS {
            work::all_gather(group, len).await;
        }
    });
}

#[test]
fn all_to_all() {
    on_each(SIZES, async |group| {
        for len in LENGTHS {
            work::all_to_all(group, len).await;
        }
    });
}

#[test]
fn a_larger_group_relays() {
    let role = rank(Flavor::CurrentThread, async |group, _| {
        work::gather(group, 5, MIB).await;
        work::broadcast(group, 11, MIB).await;
        assert!(group.links().len() < group.size() - 1);
        group.barrier().await.unwrap();
        work::all_gather(group, 100).await;
    });
    run(async { Ranks::start(&role, 19, Network::Remote).join().await });
}

#[test]
fn a_broadcast_is_lent_within_a_host() {
    const LEN: usize = 2 * MIB;
    let role = rank(Flavor::CurrentThread, async |group, _| {
        let pool = group.context().shared_pool();
        let mut buffer = pool.alloc(LEN).unwrap();
        fill(7, &mut buffer);
        let pooled = Message::new(&7).unwrap().with_frame(buffer.freeze());
        let held = pool.stats().peak_used;
        let pooled = pooled.with_frame("and a small frame");
        work::check(&group.broadcast(1, Some(pooled)).await.unwrap(), 7, LEN);
        assert_eq!(pool.stats().peak_used, held, "what was in the pool has been copied");
        work::broadcast(group, 1, LEN).await;
        let lent = if group.rank() == 1 { 2 * 3 * LEN } else { 0 };
        assert_eq!(group.context().stats().lent_bytes, lent as u64);
    });
    run(async { Ranks::start(&role, 4, Network::SharedMemory).join().await });
}

#[test]
fn a_broadcast_is_copied_if_the_shared_pool_is_full() {
    let role = Role::new(async |_, seat: Seat| {
        let builder = seat.network.builder().shared_pool(PoolOptions::new().max_size(MIB));
        let group = seat.join_with(&builder.build().unwrap()).await;
        work::broadcast(&group, 0, 2 * MIB).await;
        assert_eq!(group.context().stats().lent_bytes, 0);
        group.close().await.unwrap();
    });
    run(async { Ranks::start(&role, 3, Network::SharedMemory).join().await });
}

#[test]
fn wrong_arguments_leave_the_group_usable() {
    on_each(&[2], async |group| {
        let wrong = |error, word| assert_error(&error, ErrorKind::InvalidInput, &[word]);
        wrong(group.broadcast(2, None).await.unwrap_err(), "no rank 2");
        wrong(group.broadcast(group.rank(), None).await.unwrap_err(), "give it a message");
        wrong(group.gather(9, Message::default()).await.unwrap_err(), "no rank 9");
        wrong(group.all_to_all(Vec::new()).await.unwrap_err(), "0 messages for 2 ranks");
        wrong(group.peer(2).await.unwrap_err(), "no rank 2");
        wrong(group.peer(group.rank()).await.unwrap_err(), "this process");
        work::everything(group).await;
    });
}

#[test]
fn collectives_that_overlap_run_in_the_order_of_their_first_polls() {
    on_each(&[3], async |group| {
        futures::join!(
            work::all_to_all(group, MIB),
            work::broadcast(group, 2, 100),
            work::gather(group, 1, MIB)
        );
    });
}

#[test]
fn any_executor_can_use_a_group() {
    let threads = rank(Flavor::MultiThread, async |group, _| {
        let group = group.clone();
        let spawned = tokio::spawn(async move {
            work::everything(&group).await;
            let next = group.peer((group.rank() + 1) % group.size()).await.unwrap();
            next.send_message(Message::default()).await.unwrap();
            group.recv_any().await.unwrap();
            group.close().await.unwrap();
        });
        spawned.await.unwrap();
    });
    let bare = rank(Flavor::NoRuntime, async |group, _| work::everything(group).await);
    run_each(&threads, &[3]);
    run_each(&bare, &[3]);
}

#[test]
fn the_least_credit_is_enough() {
    let role = Role::new(async |_, seat: Seat| {
        let context = seat.network.builder().max_unread_per_channel(1).max_unread(1).build();
        let group = seat.join_with(&context.unwrap()).await;
        work::everything(&group).await;
        group.close().await.unwrap();
    });
    run_each(&role, &[3]);
}

#[test]
fn another_executor_can_use_a_group_in_a_task_that_has_spent_its_budget() {
    let role = Role::on(Flavor::NoRuntime, async |_, seat: Seat| {
        let context = seat.network.context();
        let every_operation = async move {
            let group = seat.join_with(&context).await;
            work::everything(&group).await;
            let peer = group.peer(1 - seat.rank).await.unwrap();
            peer.send_message(Message::default()).await.unwrap();
            let _channel = peer.open_channel(&()).await.unwrap();
            group.recv_any().await.unwrap();
            group.accept_any().await.unwrap();
            group.close().await.unwrap();
        };
        let task = async move {
            while coop::has_budget_remaining() {
                coop::consume_budget().await;
            }
            futures::executor::block_on(every_operation);
        };
        let run = move || Flavor::CurrentThread.block_on(async { tokio::spawn(task).await });
        std::thread::spawn(run).join().unwrap().unwrap();
    });
    run(async { Ranks::start(&role, 2, Network::SharedMemory).join().await });
}

/// The one that `scripts/test-rdma` runs.
#[test]
fn every_operation_works_as_between_hosts() {
    let role = rank(Flavor::CurrentThread, async |group, _| work::everything(group).await);
    run(async { Ranks::start(&role, 3, Network::Remote).join().await });
}
