//! Listening, connecting and closing.

use futures::StreamExt;
use ucx_comm::{PeerKind, Transport};

use super::*;

#[test]
fn both_ends_agree_on_the_addresses() {
    pair(
        async |Side { endpoint, peer, .. }| {
            let listening = Rdma::chosen().map_or([127, 0, 0, 1].into(), |rdma| rdma.address);
            assert_eq!(endpoint.local_addr().ip(), listening);
            assert_eq!(peer.try_hear().await, Some((endpoint.peer_addr(), endpoint.local_addr())));
        },
        async |Side { endpoint, peer, .. }| {
            peer.tell((endpoint.local_addr(), endpoint.peer_addr()))
        },
    );
}

#[test]
fn both_ends_name_the_transport() {
    fn check<P>(Side { endpoint, link, .. }: &Side<P>) {
        let transports = endpoint.transports();
        assert_eq!(endpoint.peer_kind(), PeerKind::Rust);
        assert_eq!(transports.host(), link.transport());
        assert!(transports.to_string().contains(&link.transport().to_string()));
        let uses_tcp = transports.lanes().iter().any(|lane| lane == "tcp/lo");
        // On RDMA, UCX may keep a TCP lane to check on the peer.
        assert!(
            uses_tcp == (*link == Link::Tcp) || *link == Link::Rdma,
            "{:?}",
            transports.lanes()
        );
    }
    pair(async |here| check(here), async |there| check(there));
}

#[test]
fn either_end_can_refuse_shared_memory() {
    let client = Role::new(async |parent, allow: bool| {
        let context = Link::SharedMemory.builder().shared_memory(allow).build().unwrap();
        assert_usable(&parent.connect(&context).await).await;
        parent.meet().await;
    });
    run(async {
        for allow in [true, false] {
            let peer = client.spawn(!allow);
            let context = Link::SharedMemory.builder().shared_memory(allow).build().unwrap();
            let endpoint = peer.accept(&context).await;
            assert_eq!(endpoint.transports().host(), Transport::Tcp);
            assert_usable(&endpoint).await;
            peer.meet().await;
            peer.join().await;
        }
    });
}

#[test]
fn peers_past_the_shared_memory_cap_use_tcp() {
    Pair::new().only(Link::SharedMemory).configure_here(|b| b.max_shared_memory_peers(1)).run(
        async |Side { context, peer, .. }| {
            let second = peer.accept(context).await;
            assert_eq!(second.transports().host(), Transport::Tcp);
            assert_usable(&second).await;
        },
        async |Side { context, peer, .. }| assert_usable(&peer.connect(context).await).await,
    );
}

#[test]
fn a_listener_is_a_stream_of_endpoints() {
    pair(
        async |Side { context, peer, .. }| {
            let listener = context.listen(LOOPBACK).await.unwrap();
            peer.tell(listener.local_addr());
            let endpoints: Vec<_> = listener.take(3).map(Result::unwrap).collect().await;
            for (seed, endpoint) in (0..).zip(&endpoints) {
                assert_frame(&endpoint.recv(TAG).await.unwrap(), seed, 10);
            }
        },
        async |Side { context, peer, .. }| {
            let address: String = peer.hear().await;
            for seed in 0..3 {
                let endpoint = context.connect(&address).await.unwrap();
                endpoint.send(TAG, pattern(seed, 10)).await.unwrap();
            }
        },
    );
}

#[test]
fn a_context_can_connect_to_itself() {
    for link in Link::all() {
        run(async {
            let context = link.context();
            let listener = context.listen(LOOPBACK).await.unwrap();
            let (client, server) = join!(context.connect(listener.local_addr()), listener.accept());
            let (client, server) = (client.unwrap(), server.unwrap());
            join!(assert_usable(&client), assert_usable(&server));
        });
    }
}

#[test]
fn what_was_sent_before_a_close_is_received_after_it() {
    pair(
        async |Side { endpoint, .. }| {
            endpoint.send(TAG, pattern(1, 100)).await.unwrap();
            endpoint.send_message(message(2, &[100])).await.unwrap();
            endpoint.close().await.unwrap();
            endpoint.close().await.unwrap();
            assert_eq!(endpoint.send(TAG, "late").await.unwrap_err().kind(), ErrorKind::Closed);
        },
        async |Side { endpoint, .. }| {
            assert_eq!(endpoint.closed().await.kind(), ErrorKind::Closed);
            assert_frame(&endpoint.recv(TAG).await.unwrap(), 1, 100);
            assert_message(&endpoint.recv_message().await.unwrap(), 2, &[100]);
            assert_eq!(endpoint.recv(TAG).await.unwrap_err().kind(), ErrorKind::Closed);
            assert_eq!(endpoint.recv_message().await.unwrap_err().kind(), ErrorKind::Closed);
            endpoint.close().await.unwrap();
        },
    );
}

#[test]
fn both_ends_can_close_at_once() {
    async fn close(endpoint: &Endpoint, peer: &Control) {
        peer.meet().await;
        endpoint.close().await.unwrap();
        assert_eq!(endpoint.closed().await.kind(), ErrorKind::Closed);
    }
    pair(
        async |here| close(&here.endpoint, &here.peer).await,
        async |there| close(&there.endpoint, &there.peer).await,
    );
}

#[test]
fn dropping_the_last_handle_closes_gracefully() {
    pair(
        async |Side { context, peer, .. }| {
            let endpoint = peer.accept(context).await;
            let clone = endpoint.clone();
            drop(endpoint);
            clone.send(TAG, pattern(1, 20 * KIB)).await.unwrap();
        },
        async |Side { context, peer, .. }| {
            let endpoint = peer.connect(context).await;
            assert_eq!(endpoint.closed().await.kind(), ErrorKind::Closed);
            assert_frame(&endpoint.recv(TAG).await.unwrap(), 1, 20 * KIB);
        },
    );
}

#[test]
fn an_abort_fails_pending_calls_at_both_ends() {
    pair(
        async |Side { endpoint, peer, .. }| {
            let mut receive = pin!(endpoint.recv_into(TAG, vec![0; 10]));
            assert_pending(&mut receive).await;
            peer.meet().await;
            endpoint.abort();
            let error = receive.await.unwrap_err();
            assert_eq!(error.kind(), ErrorKind::Aborted);
            assert_eq!(error.into_buffer(), Some(vec![0; 10]));
            assert_eq!(endpoint.closed().await.kind(), ErrorKind::Aborted);
        },
        async |Side { endpoint, peer, .. }| {
            let (received, ()) = join!(endpoint.recv_message(), peer.meet());
            assert_eq!(received.unwrap_err().kind(), ErrorKind::ConnectionLost);
        },
    );
}

#[test]
fn an_endpoint_has_an_id_and_says_whether_it_has_closed() {
    pair(
        async |Side { context, endpoint, peer, .. }| {
            let second = peer.accept(context).await;
            assert_eq!(endpoint.clone().id(), endpoint.id());
            assert_ne!(second.id(), endpoint.id());
            assert!(!second.is_closed() && second.close_reason().is_none());
            peer.meet().await;
            second.closed().await;
            assert_eq!(second.close_reason().unwrap().kind(), ErrorKind::Closed);
            assert!(second.is_closed() && !endpoint.is_closed());
        },
        async |Side { context, peer, .. }| {
            let second = peer.connect(context).await;
            peer.meet().await;
            second.close().await.unwrap();
        },
    );
}

#[test]
fn wait_idle_lets_a_close_in_the_background_finish_before_the_process_exits() {
    let client = Role::new(async |parent, link: Link| {
        let context = link.context();
        context.wait_idle().await;
        let endpoint = parent.connect(&context).await;
        assert_pending(context.wait_idle()).await;
        for seed in 0..100 {
            endpoint.send(TAG, pattern(seed, 20 * KIB)).await.unwrap();
        }
        drop(endpoint);
        context.wait_idle().await;
        std::process::exit(0);
    });
    for link in Link::all() {
        run(async {
            let peer = client.spawn(link);
            let endpoint = peer.accept(&link.context()).await;
            peer.join().await;
            for seed in 0..100 {
                assert_frame(&endpoint.recv(TAG).await.unwrap(), seed, 20 * KIB);
            }
            assert_eq!(endpoint.closed().await.kind(), ErrorKind::Closed);
        });
    }
}
