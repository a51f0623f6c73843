//! Memory and descriptors stay bounded, and come back.

use std::net::SocketAddr;
use std::time::Duration;

use tokio::time::timeout;
use ucx_comm::Tag;

use crate::common::{
    ANY_PORT, assert_echoes, assert_mentions, assert_no_warnings, count, echo_server,
    print_warnings, round_trip,
};
use crate::support::{KIB, Link, MIB, Pair, Role, Runner, eventually, run};
use crate::usage::{attached_segments, descriptors, resident};

#[test]
fn a_receiver_that_does_not_read_holds_up_its_sender_and_does_not_grow() {
    const FLOOD: u64 = 1_000_000;
    Pair::new().deadline(Duration::from_secs(count(60, 600))).run(
        async |here| {
            let base = resident(here.peer.id());
            let send = |index: u64| here.endpoint.send(Tag(1), index.to_le_bytes().repeat(8));
            let mut sent = 0;
            while let Ok(result) = timeout(Duration::from_millis(500), send(sent)).await {
                result.unwrap();
                sent += 1;
                assert!(sent < FLOOD, "nothing held the sender up");
            }
            let grown = resident(here.peer.id()).saturating_sub(base);
            assert!(grown < 32 * MIB, "{sent} unread messages took {grown} bytes");

            let total = count(2 * sent, FLOOD);
            here.peer.tell(total);
            for index in sent..total {
                send(index).await.unwrap();
            }
        },
        async |there| {
            for index in 0..there.peer.hear::<u64>().await {
                let frame = there.endpoint.recv(Tag(1)).await.unwrap();
                assert_eq!(frame.as_host().unwrap()[..8], index.to_le_bytes());
            }
        },
    );
}

#[test]
fn connections_that_end_with_unread_data_leave_nothing_behind() {
    const WARM_UP: usize = 10;
    let cycles = count(50, 1_000);
    let server = Role::new(async |parent, link: Link| {
        print_warnings();
        let listener = link.context().listen(ANY_PORT).await.unwrap();
        parent.tell(listener.local_addr());
        for _ in 0..WARM_UP + cycles {
            let endpoint = listener.accept().await.unwrap();
            endpoint.probe(Tag(3)).await.unwrap();
            // The client's last send is abandoned, so its close may report that.
            let _ = endpoint.close().await;
        }
        parent.meet().await;
    });
    for link in Link::all() {
        long().run(async {
            let server = server.spawn(link);
            let address: SocketAddr = server.hear().await;
            let context = link.context();
            let mut base = 0;
            for cycle in 0..WARM_UP + cycles {
                if cycle == WARM_UP {
                    base = resident(server.id());
                }
                let endpoint = context.connect(address).await.unwrap();
                for _ in 0..16 {
                    endpoint.send(Tag(1), vec![1; 32 * KIB]).await.unwrap();
                }
                let _ = tokio::join!(
                    endpoint.send(Tag(2), vec![2; MIB]),
                    endpoint.send(Tag(3), "that is all"),
                );
                endpoint.closed().await;
            }
            let grown = resident(server.id()).saturating_sub(base);
            assert!(grown < 12 * MIB, "grew by {grown} bytes");
            server.meet().await;
            server.join().await;
            assert_no_warnings(&server);
        });
    }
}

const FEW_DESCRIPTORS: [&str; 2] = ["prlimit", "--nofile=256"];

#[test]
fn descriptors_and_segments_come_back_after_each_connection() {
    let server = echo_server().under(FEW_DESCRIPTORS);
    for link in Link::all() {
        long().run(async {
            let server = server.spawn((link, ANY_PORT));
            let address: SocketAddr = server.hear().await;
            let context = link.context();
            let usage = || (descriptors(server.id()), attached_segments(server.id()));
            let mut peak = usage();
            for cycle in 0..count(45, 3_000) {
                let endpoint = context.connect(address).await.unwrap();
                round_trip(&endpoint, cycle, &[64]).await.unwrap();
                if cycle == 0 {
                    peak = usage();
                }
                match cycle % 3 {
                    0 => drop(endpoint),
                    1 => endpoint.abort(),
                    _ => endpoint.close().await.unwrap(),
                }
            }
            // With no connection, it holds less than it did with one.
            eventually(|| usage().0 < peak.0 && usage().1 <= peak.1).await;
        });
    }
}

#[test]
fn a_client_that_runs_out_of_descriptors_is_told_so_and_recovers() {
    let server = echo_server();
    let client = Role::new(async |_, (link, address): (Link, SocketAddr)| {
        let context = link.context();
        let base = descriptors(std::process::id());
        let mut held = Vec::new();
        let error = loop {
            match context.connect(address).await {
                Ok(endpoint) => held.push(endpoint),
                Err(error) => break error,
            }
        };
        assert_mentions(&error, &["ulimit -n"]);
        for endpoint in held {
            round_trip(&endpoint, 1, &[64]).await.unwrap();
            endpoint.close().await.unwrap();
        }
        eventually(|| descriptors(std::process::id()) < base + 16).await;
        assert_echoes(&context.connect(address).await.unwrap()).await;
    });
    for link in Link::all() {
        run(async {
            let server = server.spawn((link, ANY_PORT));
            client.under(FEW_DESCRIPTORS).spawn((link, server.hear().await)).join().await;
        });
    }
}

#[test]
fn a_server_that_runs_out_of_descriptors_recovers() {
    let server = echo_server().under(FEW_DESCRIPTORS);
    for link in Link::all() {
        run(async {
            let server = server.spawn((link, ANY_PORT));
            let address: SocketAddr = server.hear().await;
            let base = descriptors(server.id());
            let context = link.context();
            let mut held = Vec::new();
            while let Ok(endpoint) = context.connect(address).await {
                held.push(endpoint);
            }
            assert!(held.len() >= 8, "only {} connections fitted", held.len());
            for endpoint in held {
                round_trip(&endpoint, 1, &[64]).await.unwrap();
                endpoint.close().await.unwrap();
            }
            eventually(|| descriptors(server.id()) < base + 16).await;
            assert_echoes(&context.connect(address).await.unwrap()).await;
        });
    }
}

fn long() -> Runner {
    Runner::new().deadline(Duration::from_secs(count(60, 900)))
}
