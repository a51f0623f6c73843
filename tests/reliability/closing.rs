//! The last messages of a connection, and peers that will not answer a close.

use std::process;
use std::time::{Duration, Instant};

use ucx_comm::{ErrorKind, Tag};

use crate::common::{
    LARGE, PROMPTLY, assert_echoes, connect_to_new, count, echo_server, message, verify,
};
use crate::support::{Link, Pair, Role, assert_pending, run, within};

#[test]
fn all_that_precedes_a_close_arrives_though_the_sender_exits_at_once() {
    let sender = Role::new(async |parent, link: Link| {
        let endpoint = parent.connect(&link.context()).await;
        for seed in 0..1_000 {
            endpoint.send_message(message(seed, &[64])).await.unwrap();
        }
        endpoint.send_message(message(1_000, &[LARGE])).await.unwrap();
        endpoint.send_message(message(1_001, &[64])).await.unwrap();
        endpoint.close().await.unwrap();
        process::exit(0);
    });
    for link in Link::all() {
        for _ in 0..count(2, 200) {
            run(async {
                let sender = sender.spawn(link);
                let endpoint = sender.accept(&link.context()).await;
                for seed in 0..=1_001 {
                    assert_eq!(verify(&endpoint.recv_message().await.unwrap()), seed);
                }
                assert_eq!(endpoint.recv_message().await.unwrap_err().kind(), ErrorKind::Closed);
                sender.join().await;
            });
        }
    }
}

#[test]
fn messages_outlive_a_sender_that_closed_and_exited() {
    receive_after_exit(true, ErrorKind::Closed);
}

#[test]
fn messages_that_had_arrived_outlive_a_sender_that_exited_without_closing() {
    receive_after_exit(false, ErrorKind::ConnectionLost);
}

fn receive_after_exit(close: bool, end: ErrorKind) {
    let sender = Role::new(async |parent, link: Link| {
        let endpoint = parent.connect(&link.context()).await;
        for seed in 0..10 {
            endpoint.send_message(message(seed, &[64])).await.unwrap();
        }
        endpoint.send(Tag(1), "last").await.unwrap();
        match close {
            true => endpoint.close().await.unwrap(),
            false => parent.hear().await,
        }
        process::exit(0);
    });
    for link in Link::all() {
        run(async {
            let sender = sender.spawn(link);
            let endpoint = sender.accept(&link.context()).await;
            endpoint.probe(Tag(1)).await.unwrap();
            sender.tell(());
            sender.join().await;
            assert_eq!(endpoint.closed().await.kind(), end);

            for seed in 0..10 {
                assert_eq!(verify(&endpoint.recv_message().await.unwrap()), seed);
            }
            assert_eq!(endpoint.recv(Tag(1)).await.unwrap().as_host().unwrap(), "last");
            assert_eq!(endpoint.recv_message().await.unwrap_err().kind(), end);
        });
    }
}

#[test]
fn closing_on_a_stopped_peer_times_out() {
    const LIMIT: Duration = Duration::from_secs(1);
    let server = echo_server();
    for link in Link::all() {
        run(async {
            let context = link.builder().close_timeout(LIMIT).build().unwrap();
            let (server, endpoint) = connect_to_new(&server, link, &context).await;
            server.stop();
            endpoint.send(Tag(1), "small").await.unwrap();
            let mut large = Box::pin(endpoint.send(Tag(1), vec![0; LARGE]));
            assert_pending(&mut large).await;

            let start = Instant::now();
            let error = within(LIMIT + PROMPTLY, endpoint.close()).await.unwrap_err();
            assert_eq!(error.kind(), ErrorKind::TimedOut);
            assert!(start.elapsed() >= LIMIT);
            assert!(within(PROMPTLY, large).await.is_err());
        });
    }
}

#[test]
fn dropping_a_connection_to_a_stopped_peer_does_not_block() {
    let server = echo_server();
    for link in Link::all() {
        run(async {
            let context = link.builder().close_timeout(Duration::from_secs(600)).build().unwrap();
            let (stopped, endpoint) = connect_to_new(&server, link, &context).await;
            let (_healthy, other) = connect_to_new(&server, link, &context).await;
            stopped.stop();
            assert_pending(endpoint.send(Tag(1), vec![0; LARGE])).await;

            let start = Instant::now();
            drop(endpoint);
            assert_echoes(&other).await;
            assert!(start.elapsed() < PROMPTLY);
        });
    }
}

#[test]
fn close_works_with_peer_failure_detection_off() {
    Pair::new().configure(|builder| builder.peer_failure_detection(false)).run(
        async |here| {
            here.endpoint.send_message(message(1, &[8, LARGE])).await.unwrap();
            here.endpoint.close().await.unwrap();
        },
        async |there| {
            assert_eq!(verify(&there.endpoint.recv_message().await.unwrap()), 1);
            assert_eq!(there.endpoint.closed().await.kind(), ErrorKind::Closed);
        },
    );
}
