//! Links, which are made on first use.

use std::time::Duration;

use futures::FutureExt;
use futures::future::{join_all, try_join_all};
use ucx_comm::{Message, Tag};

use crate::network::Network;
use crate::ranks::{Ranks, Seat, on_each, rank, run};
use crate::support::{Flavor, Role, assert_pending, assert_usable, eventually};
use crate::work;

#[test]
fn a_ring_holds_a_few_links_a_rank() {
    let role = rank(Flavor::CurrentThread, async |group, parent| {
        let (rank, size) = (group.rank(), group.size());
        assert!(group.links().len() <= 3);
        parent.meet().await;
        let next = group.peer((rank + 1) % size).await.unwrap();
        next.send_message(Message::new(&rank).unwrap()).await.unwrap();
        let (from, message) = group.recv_any().await.unwrap();
        assert_eq!((from, message.header().unwrap()), ((rank + size - 1) % size, from));
        group.close().await.unwrap();
        assert!(group.links().len() <= 5);
    });
    run(async {
        let ranks = Ranks::start(&role, 16, Network::Remote);
        ranks.meet().await;
        ranks.join().await;
    });
}

#[test]
fn ranks_that_dial_at_once_get_one_link() {
    let role = rank(Flavor::MultiThread, async |group, parent| {
        let others = Vec::from_iter((0..group.size()).filter(|&rank| rank != group.rank()));
        parent.meet().await;
        let peers = try_join_all(others.iter().map(|&rank| group.peer(rank))).await.unwrap();
        for (&rank, peer) in others.iter().zip(&peers) {
            assert_eq!(group.peer(rank).await.unwrap().id(), peer.id());
            peer.send(Tag(1), vec![group.rank() as u8]).await.unwrap();
        }
        // With two links, each end would listen on the other.
        for (&rank, peer) in others.iter().zip(&peers) {
            assert_eq!(peer.recv(Tag(1)).await.unwrap().as_host().unwrap()[..], [rank as u8]);
        }
        assert_eq!(group.links().len(), others.len());
        group.close().await.unwrap();
        group.context().wait_idle().await;
    });
    run(async {
        for network in Network::ALL {
            let ranks = Ranks::start(&role, 6, network);
            ranks.meet().await;
            ranks.join().await;
        }
    });
}

#[test]
fn a_link_is_an_ordinary_endpoint() {
    on_each(&[2], async |group| {
        let peer = group.peer(1 - group.rank()).await.unwrap();
        // None of the group's own traffic shows on it.
        tokio::select! {
            message = peer.recv_message() => panic!("{message:?}"),
            channel = peer.accept_channel() => panic!("{channel:?}"),
            () = work::everything(group) => {}
        }
        assert_pending(peer.accept_channel()).await;
        assert_usable(&peer).await;
        let _ours = peer.open_channel("ours").await.unwrap();
        assert_eq!(peer.accept_channel().await.unwrap().header::<&str>().unwrap(), "ours");
    });
}

#[test]
fn a_dial_that_is_dropped_harms_nothing() {
    on_each(&[4], async |group| {
        if group.rank() == 3 {
            assert!(group.peer(2).now_or_never().is_none());
        }
        group.close().await.unwrap();
        let linked = |with| group.links().iter().any(|&(rank, _)| rank == with);
        assert_eq!(linked(3), [1, 2].contains(&group.rank()));
    });
}

#[test]
fn a_rank_that_is_slow_to_answer_is_dialled_again() {
    let role = Role::new(async |parent, seat: Seat| {
        tracing_subscriber::fmt().with_max_level(tracing::Level::WARN).init();
        let builder = seat.network.builder().connect_timeout(Duration::from_secs(3));
        let group = seat.join_with(&builder.build().unwrap()).await;
        parent.meet().await;
        if seat.rank > 0 {
            assert_usable(&group.peer(3 - seat.rank).await.unwrap()).await;
        }
        group.close().await.unwrap();
    });
    run(async {
        let ranks = Ranks::start(&role, 3, Network::Remote);
        join_all(ranks.peers.iter().map(|peer| peer.hear::<()>())).await;
        ranks.peers[2].stop();
        ranks.peers.iter().for_each(|peer| peer.tell(()));
        eventually(|| ranks.peers[1].output().contains("rank 2 has not answered")).await;
        ranks.peers[2].resume();
        ranks.join().await;
    });
}
