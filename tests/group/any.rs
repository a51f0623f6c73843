//! Receiving from anyone.

use std::net::SocketAddr;
use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use futures::FutureExt;
use tokio::time::timeout;
use ucx_comm::{EndpointSet, ErrorKind, Message, Tag};

use crate::network::Network;
use crate::ranks::{Ranks, on_each, rank, run};
use crate::support::{Flavor, MIB, Role, assert_error, assert_pending};
use crate::work::{LENGTHS, check, message};

#[test]
fn cancelled_receives_lose_nothing_and_keep_each_senders_order() {
    const COUNT: usize = 24;
    let len = |index: usize| LENGTHS[index % LENGTHS.len()];
    on_each(&[5], async |group| {
        // Rank 4 starts with one link, and gets the others while it waits.
        if group.rank() != 4 {
            let peer = group.peer(4).await.unwrap();
            for index in 0..COUNT {
                let message = message(100 * group.rank() + index, len(index));
                peer.send_message(message).await.unwrap();
            }
            return;
        }
        let mut next = [0; 4];
        while next != [COUNT; 4] {
            let received = match group.recv_any().now_or_never() {
                Some(received) => Ok(received),
                None => timeout(Duration::from_millis(1), group.recv_any()).await,
            };
            let Ok((from, message)) = received.map(Result::unwrap) else { continue };
            check(&message, 100 * from + next[from], len(next[from]));
            next[from] += 1;
        }
    });
}

#[test]
fn senders_take_turns() {
    const COUNT: usize = 100;
    on_each(&[4], async |group| {
        for rank in 1..4 {
            if group.rank() == rank {
                let peer = group.peer(0).await.unwrap();
                for _ in 0..COUNT {
                    peer.send_message(Message::default()).await.unwrap();
                }
                peer.send(Tag(0), "that is all").await.unwrap();
            } else if group.rank() == 0 {
                group.peer(rank).await.unwrap().recv(Tag(0)).await.unwrap();
            }
        }
        let mut counts = [0_usize; 3];
        for _ in 0..if group.rank() == 0 { 3 * COUNT } else { 0 } {
            counts[group.recv_any().await.unwrap().0 - 1] += 1;
            assert!(counts.iter().max().unwrap() - counts.iter().min().unwrap() <= 2, "{counts:?}");
        }
    });
}

#[test]
fn a_call_that_has_ended_keeps_no_claim_on_a_message() {
    on_each(&[2], async |group| {
        let peer = group.peer(1 - group.rank()).await.unwrap();
        assert_pending(group.recv_any()).await;
        assert_pending(group.accept_any()).await;
        group.barrier().await.unwrap();
        peer.send_message(message(1, 10)).await.unwrap();
        peer.send_message(message(2, 10)).await.unwrap();
        let _channel = peer.open_channel(&3).await.unwrap();
        check(&peer.recv_message().await.unwrap(), 1, 10);
        check(&group.recv_any().await.unwrap().1, 2, 10);
        assert_eq!(peer.accept_channel().await.unwrap().header::<u8>().unwrap(), 3);
    });
}

#[test]
fn a_stopped_sender_holds_up_no_other() {
    let role = rank(Flavor::CurrentThread, async |group, parent| match group.rank() {
        0 => {
            group.peer(1).await.unwrap().recv(Tag(0)).await.unwrap();
            parent.meet().await;
            let mut first = pin!(group.recv_any());
            assert_pending(&mut first).await;
            group.peer(2).await.unwrap().send(Tag(0), "go").await.unwrap();
            assert_eq!(first.await.unwrap().0, 2);
            parent.meet().await;
            check(&group.recv_any().await.unwrap().1, 1, 8 * MIB);
        }
        1 => {
            let peer = group.peer(0).await.unwrap();
            let send = peer.send_message(message(1, 8 * MIB));
            let (sent, told) = futures::join!(send, peer.send(Tag(0), "it is announced"));
            sent.and(told.map_err(Into::into)).unwrap();
        }
        _ => {
            let peer = group.peer(0).await.unwrap();
            peer.recv(Tag(0)).await.unwrap();
            peer.send_message(Message::default()).await.unwrap();
        }
    });
    run(async {
        let ranks = Ranks::start(&role, 3, Network::Remote);
        ranks.peers[0].hear::<()>().await;
        ranks.peers[1].stop();
        ranks.peers[0].tell(());
        ranks.peers[0].meet().await;
        ranks.peers[1].resume();
        ranks.join().await;
    });
}

#[test]
fn channels_are_accepted_from_anyone() {
    on_each(&[4], async |group| {
        if group.rank() != 3 {
            let peer = group.peer(3).await.unwrap();
            let mut channel = peer.open_channel(&group.rank()).await.unwrap();
            return check(&channel.recv_message().await.unwrap().unwrap(), group.rank(), MIB);
        }
        for _ in 0..3 {
            let (from, channel) = group.accept_any().await.unwrap();
            assert_eq!(channel.header::<usize>().unwrap(), from);
            channel.send_message(message(from, MIB)).await.unwrap();
        }
    });
}

#[test]
fn a_set_serves_a_listeners_clients() {
    const CLIENTS: usize = 200;
    let network = Network::Remote;
    let clients = Role::new(async |parent, address: SocketAddr| {
        let (context, mut endpoints) = (network.context(), Vec::new());
        for _ in 0..CLIENTS {
            endpoints.push(context.connect(address).await.unwrap());
        }
        parent.meet().await;
        for (index, endpoint) in endpoints.iter().enumerate() {
            endpoint.send_message(Message::new(&index).unwrap()).await.unwrap();
        }
        let _channel = endpoints[7].open_channel("a channel").await.unwrap();
        parent.meet().await;
        endpoints[3].close().await.unwrap();
        // The server has removed this one, and so holds it no more.
        assert_eq!(endpoints[4].closed().await.kind(), ErrorKind::Closed);
        parent.meet().await;
    });
    crate::support::Runner::new()
        .flavor(Flavor::MultiThread)
        .deadline(Duration::from_secs(240))
        .run(async {
            let listener = network.context().listen((network.ip(), 0)).await.unwrap();
            let (clients, set) =
                (clients.spawn(listener.local_addr()), Arc::new(EndpointSet::new()));
            // They wait on an empty set at first.
            let receivers = [(); 4].map(|()| set.clone()).map(|set| {
                tokio::spawn(async move {
                    for _ in 0..CLIENTS / 4 {
                        let (key, message): (usize, _) = set.recv_any().await;
                        assert_eq!(message.unwrap().header::<usize>().unwrap(), key);
                    }
                })
            });
            for index in 0..CLIENTS {
                assert!(set.insert(index, listener.accept().await.unwrap()).is_none());
            }
            clients.meet().await;
            futures::future::try_join_all(receivers).await.unwrap();
            assert_eq!(set.accept_any().await.0, 7);

            clients.meet().await;
            let (key, ended) = set.recv_any().await;
            assert_eq!(key, 3);
            assert_error(&ended.unwrap_err(), ErrorKind::Closed, &[]);
            assert_pending(set.recv_any()).await;
            assert!(set.get(&3).is_some() && set.remove(&4).is_some());
            assert_eq!(set.len(), CLIENTS - 1);
            clients.meet().await;
            clients.join().await;
        });
}
