//! A rank that dies, gives up or falls out of step.

use std::collections::HashSet;
use std::future::pending;
use std::time::{Duration, Instant};

use futures::FutureExt;
use futures::future::join_all;
use tempfile::TempDir;
use ucx_comm::{Error, ErrorKind, Group, Message, Result, Tag};

use crate::network::Network;
use crate::ranks::{Ranks, Seat, run, run_each};
use crate::shuffle::{feed, read_to_error};
use crate::support::{KIB, MIB, Peer, Role, assert_error, assert_usable, within};
use crate::work::{check, message};

const SIZE: usize = 5;
/// The promise is 2 s; the rest is for a machine on which five processes wait for a core.
const PROMPTLY: Duration = Duration::from_secs(10);

/// Every rank repeats `operation` until it fails. The first, an inner and a last rank of the tree are
/// killed in turn while they do.
#[track_caller]
fn kill_during(operation: impl AsyncFn(&Group) -> Result<()>) {
    let role = Role::new(async |parent, seat: Seat| {
        let group = seat.join().await;
        let victim: usize = parent.hear().await;
        let running = async {
            loop {
                if let Err(error) = operation(&group).await {
                    return error;
                }
            }
        };
        let under_way = async {
            tokio::time::sleep(Duration::from_millis(50)).await;
            parent.tell(());
        };
        let (error, ()) = futures::join!(running, under_way);
        parent.tell(());
        assert_lost(&error, victim);
        assert_lost(&group.barrier().await.unwrap_err(), victim);
        assert_eq!(group.failed_rank(), Some(victim));

        // The survivors form a ring, for which some need new links.
        let others = Vec::from_iter((0..SIZE).filter(|&rank| rank != victim));
        let place = others.binary_search(&seat.rank).unwrap();
        let neighbours = [1, 3].map(|step| others[(place + step) % 4]);
        join_all(
            neighbours.map(async |rank| assert_usable(&group.peer(rank).await.unwrap()).await),
        )
        .await;
        parent.meet().await;
        assert_lost(&group.close().await.unwrap_err(), victim);
    });
    run(async {
        for (victim, network) in
            [(0, Network::Remote), (1, Network::SharedMemory), (4, Network::Remote)]
        {
            let mut ranks = Ranks::start(&role, SIZE, network);
            ranks.peers.iter().for_each(|peer| peer.tell(victim));
            join_all(ranks.peers.iter().map(|peer| peer.hear::<()>())).await;
            let start = Instant::now();
            ranks.peers.remove(victim).kill().await;
            within(PROMPTLY, join_all(ranks.peers.iter().map(|peer| peer.hear::<()>()))).await;
            eprintln!("rank {victim}, {network:?}: all had failed after {:?}", start.elapsed());
            ranks.meet().await;
            ranks.join().await;
        }
    });
}

#[track_caller]
fn assert_lost(error: &Error, rank: usize) {
    assert_error(error, ErrorKind::ConnectionLost, &[&format!("lost rank {rank}")]);
}

#[test]
fn killed_during_a_barrier() {
    kill_during(async |group| group.barrier().await);
}

#[test]
fn killed_during_a_broadcast() {
    kill_during(async |group| group.broadcast(1, Some(message(0, 2 * MIB))).await.map(drop));
}

#[test]
fn killed_during_a_gather() {
    kill_during(async |group| group.gather(1, message(0, 2 * MIB)).await.map(drop));
}

#[test]
fn killed_during_an_all_gather() {
    kill_during(async |group| group.all_gather(message(0, 2 * MIB)).await.map(drop));
}

#[test]
fn killed_during_an_all_to_all() {
    kill_during(async |group| group.all_to_all(vec![message(0, 2 * MIB); SIZE]).await.map(drop));
}

#[test]
fn killed_during_a_shuffle() {
    kill_during(async |group| {
        let (writer, mut reader) = group.shuffle(SIZE, 8 * MIB).await?;
        let fed = feed(writer, usize::MAX, SIZE, 300 * KIB);
        let (fed, error) = futures::join!(fed, read_to_error(&mut reader));
        assert_eq!(fed.unwrap_err().to_string(), error.to_string());
        Err(error)
    });
}

#[test]
fn killed_during_a_close() {
    let role = Role::new(async |parent, seat: Seat| {
        let group = seat.join().await;
        parent.tell(());
        if seat.rank == 3 {
            pending::<()>().await;
        }
        assert_lost(&group.close().await.unwrap_err(), 3);
    });
    run(async {
        let mut ranks = Ranks::start(&role, SIZE, Network::SharedMemory);
        join_all(ranks.peers.iter().map(|peer| peer.hear::<()>())).await;
        ranks.peers.remove(3).kill().await;
        within(PROMPTLY, ranks.join()).await;
    });
}

/// The victim has attached the survivor's queue, and written to it. The survivor finds that message from
/// a process whose own queue has gone, and which it has or has not attached in time.
#[test]
fn killed_while_a_link_moves_to_shared_memory() {
    let role = Role::new(async |parent, seat: Seat| {
        let context = seat.network.builder().ucx_option("TLS", "posix,tcp").build().unwrap();
        parent.hear::<()>().await;
        let error = seat.builder().join(&context).await.unwrap_err();
        assert_lost(&error, 1 - seat.rank);
    });
    let queues = |peer: &Peer| {
        let maps = std::fs::read_to_string(format!("/proc/{}/maps", peer.id())).unwrap();
        let files = maps.lines().filter_map(|line| line.split_once("ucx_shm_posix"));
        HashSet::<String>::from_iter(files.map(|(_, name)| name.to_owned()))
    };
    let take_turn = async |peer: &Peer, time| {
        peer.resume();
        tokio::time::sleep(Duration::from_millis(time)).await;
        peer.stop();
    };
    run(async {
        for victim in [0, 1] {
            // They run in turns, so that the first to attach does so while the other is stopped.
            let mut ranks = Ranks::start(&role, 2, Network::SharedMemory);
            ranks.peers.iter().for_each(Peer::stop);
            ranks.peers.iter().for_each(|peer| peer.tell(()));
            while queues(&ranks.peers[0]).is_disjoint(&queues(&ranks.peers[1])) {
                ranks.peers.swap(0, 1);
                take_turn(&ranks.peers[0], 20).await;
            }
            for peer in &ranks.peers[..=victim] {
                take_turn(peer, 300).await;
            }
            ranks.peers.remove(victim).kill().await;
            ranks.peers[0].resume();
            ranks.join().await;
        }
    });
}

#[test]
fn ranks_with_no_link_to_the_dead_one_name_it_though_all_exit_at_once() {
    let role = Role::new(async |parent, seat: Seat| {
        let group = seat.join().await;
        parent.tell(());
        assert_lost(&group.failed().await, 7);
        if seat.rank != 3 {
            assert!(group.links().iter().all(|&(rank, _)| rank != 7));
            assert_lost(&group.peer(7).await.unwrap_err(), 7);
        }
        std::process::exit(0);
    });
    run(async {
        for network in Network::ALL {
            let mut ranks = Ranks::start(&role, 8, network);
            join_all(ranks.peers.iter().map(|peer| peer.hear::<()>())).await;
            ranks.peers.remove(7).kill().await;
            within(PROMPTLY, ranks.join()).await;
        }
    });
}

#[test]
fn receiving_from_anyone_names_the_dead_rank_once_and_goes_on() {
    let role = Role::new(async |parent, seat: Seat| {
        let group = seat.join().await;
        // Only rank 0 has a link to rank 2.
        if seat.rank == 2 {
            let peer = group.peer(0).await.unwrap();
            peer.send_message(message(2, 10)).await.unwrap();
            peer.send(Tag(0), "sent").await.unwrap();
            return pending().await;
        }
        if seat.rank == 0 {
            let peer = group.peer(2).await.unwrap();
            peer.recv(Tag(0)).await.unwrap();
            parent.tell(());
            let error = peer.recv(Tag(0)).await.unwrap_err();
            assert_error(&error, ErrorKind::ConnectionLost, &["rank 2"]);
            assert!(!error.to_string().contains(&peer.peer_addr().to_string()), "{error}");
            check(&group.recv_any().await.unwrap().1, 2, 10);
        }
        assert_error(&group.recv_any().await.unwrap_err(), ErrorKind::ConnectionLost, &["rank 2"]);
        assert_error(
            &group.accept_any().await.unwrap_err(),
            ErrorKind::ConnectionLost,
            &["rank 2"],
        );
        let survivor = group.peer(1 - seat.rank).await.unwrap();
        assert_usable(&survivor).await;
        survivor.send_message(Message::default()).await.unwrap();
        assert_eq!(group.recv_any().await.unwrap().0, 1 - seat.rank);
        assert_lost(&group.close().await.unwrap_err(), 2);
        assert_lost(&group.recv_any().await.unwrap_err(), 2);
    });
    run(async {
        let mut ranks = Ranks::start(&role, 3, Network::SharedMemory);
        ranks.peers[0].hear::<()>().await;
        ranks.peers.remove(2).kill().await;
        ranks.join().await;
    });
}

/// All the ranks of a group, in this process.
async fn form<const SIZE: usize>() -> [Group; SIZE] {
    let (network, folder) = (Network::Remote, TempDir::new().unwrap());
    let context = network.context();
    let seats =
        (0..SIZE).map(|rank| Seat { rank, size: SIZE, folder: folder.path().into(), network });
    join_all(seats.map(async |seat| seat.join_with(&context).await)).await.try_into().unwrap()
}

#[test]
fn receiving_from_anyone_ends_with_the_last_rank_though_that_had_no_link() {
    run(async {
        // Rank 3 has a link only to rank 1.
        let [zero, one, two, three] = form().await;
        drop(one);
        assert_lost(&zero.failed().await, 1);
        drop(zero);
        assert_error(&three.recv_any().await.unwrap_err(), ErrorKind::Closed, &["rank 1"]);

        let send = async { two.peer(3).await?.send_message(Message::default()).await };
        let (received, sent) = futures::join!(three.recv_any(), send);
        assert_eq!((received.unwrap().0, sent.unwrap()), (2, ()));
        drop(two);
        assert_error(&three.recv_any().await.unwrap_err(), ErrorKind::Closed, &["rank 2"]);
        let last = tokio::spawn(async move { three.recv_any().await });
        assert_lost(&last.await.unwrap().unwrap_err(), 1);
    });
}

#[test]
fn a_rank_that_is_taken_for_lost_is_refused_a_link() {
    run(async {
        let [zero, one, two] = form().await;
        zero.peer(2).await.unwrap().abort();
        assert_lost(&one.failed().await, 2);
        assert_lost(&two.failed().await, 0);
        assert_lost(&two.peer(1).await.unwrap_err(), 1);
    });
}

#[test]
fn no_link_is_made_after_the_close_of_a_group_that_has_failed() {
    run(async {
        let [zero, one, _two] = form().await;
        assert!(zero.barrier().now_or_never().is_none());
        one.failed().await;
        let (dialled, closed) = futures::join!(one.peer(2), one.close());
        assert_error(&dialled.unwrap_err(), ErrorKind::Closed, &["group"]);
        assert_error(&closed.unwrap_err(), ErrorKind::Reset, &["rank 0 gave up"]);
        assert_error(&one.recv_any().await.unwrap_err(), ErrorKind::Reset, &["rank 0 gave up"]);
    });
}

/// The last of three ranks does `odd`, and all the others' barriers fail with `kind` and `words`.
#[track_caller]
fn one_rank_does(odd: impl AsyncFnOnce(Group), kind: ErrorKind, words: &[&str]) {
    let role = Role::new(async |parent, seat: Seat| {
        let group = seat.join().await;
        if seat.rank == 2 {
            odd(group).await;
        } else {
            assert_error(&group.barrier().await.unwrap_err(), kind, words);
            assert_eq!(group.failed_rank(), Some(2));
        }
        parent.meet().await;
    });
    run(async {
        let ranks = Ranks::start(&role, 3, Network::SharedMemory);
        ranks.meet().await;
        ranks.join().await;
    });
}

#[test]
fn a_rank_that_drops_its_group() {
    one_rank_does(async |group| drop(group), ErrorKind::ConnectionLost, &["rank 2", "`close`"]);
}

#[test]
fn a_rank_that_drops_a_collective() {
    one_rank_does(
        // It waits for rank 1 to dial, and so has sent nothing.
        async |group| assert!(group.broadcast(1, None).now_or_never().is_none()),
        ErrorKind::Reset,
        &["rank 2 gave up `broadcast`", "cancelled"],
    );
}

#[test]
fn a_rank_that_closes_early() {
    one_rank_does(
        async |group| assert_eq!(group.close().await.unwrap_err().kind(), ErrorKind::InvalidInput),
        ErrorKind::InvalidInput,
        &["rank 2"],
    );
}

#[test]
fn a_rank_that_calls_another_collective() {
    one_rank_does(
        async |group| {
            group.gather(0, Message::default()).await.unwrap();
            assert_eq!(group.failed().await.kind(), ErrorKind::InvalidInput);
        },
        ErrorKind::InvalidInput,
        &["rank 2 called `gather` with root 0", "`barrier`"],
    );
}

#[test]
fn a_message_that_cannot_be_sent_fails_the_collective_on_every_rank() {
    let role = Role::new(async |_, seat: Seat| {
        let context = seat.network.builder().max_message_size(KIB).build().unwrap();
        let group = seat.join_with(&context).await;
        let error = group.broadcast(0, Some(message(0, MIB))).await.unwrap_err();
        let kind = if seat.rank == 0 { ErrorKind::LimitExceeded } else { ErrorKind::Reset };
        assert_error(&error, kind, &["max_message_size"]);
        assert_error(&group.close().await.unwrap_err(), ErrorKind::Reset, &["rank 0 gave up"]);
    });
    run_each(&role, &[3]);
}

#[test]
fn calls_fail_once_the_contexts_runtime_has_gone() {
    let role = Role::on(crate::support::Flavor::NoRuntime, async |parent, seat: Seat| {
        let runtime = tokio::runtime::Runtime::new().unwrap();
        let group = runtime.block_on(seat.join());
        let (_writer, mut reader) = runtime.block_on(group.shuffle(2, MIB)).unwrap();
        parent.meet().await;
        if seat.rank == 1 {
            return assert_lost(&group.failed().await, 0);
        }
        drop(runtime);
        assert_eq!(group.barrier().await.unwrap_err().kind(), ErrorKind::Shutdown);
        assert_eq!(reader.recv().await.unwrap_err().kind(), ErrorKind::Shutdown);
        assert_eq!(group.recv_any().await.unwrap_err().kind(), ErrorKind::Shutdown);
        assert_eq!(group.close().await.unwrap_err().kind(), ErrorKind::Shutdown);
    });
    run(async {
        let ranks = Ranks::start(&role, 2, Network::SharedMemory);
        ranks.meet().await;
        ranks.join().await;
    });
}
