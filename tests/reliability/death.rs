//! Peers that are killed. `netns` has the one whose link is cut.

use std::future::pending;
use std::net::SocketAddr;
use std::process::{Command, Stdio};
use std::time::Duration;

use fastrand::Rng;
use futures::future::join_all;
use serde::{Deserialize, Serialize};
use tokio::time::{sleep, timeout};
use ucx_comm::{Endpoint, ErrorKind, Tag};

use crate::common::{
    ANY_PORT, LARGE, PROMPTLY, assert_echoes, connect_to_new, count, deadline, echo_server,
    message, reserve_port, verify,
};
use crate::support::{Flavor, KIB, Link, MIB, Role, Runner, assert_pending, run, within};

/// The promised time in which a killed peer is noticed.
const NOTICED: Duration = Duration::from_secs(2);

#[test]
fn killing_an_idle_peer_fails_every_pending_call() {
    kill_while(Activity::Idle, None);
}

#[test]
fn killing_a_peer_between_frames_fails_every_pending_call() {
    kill_while(Activity::SendingManyFrames, None);
}

#[test]
fn killing_a_peer_in_a_rendezvous_fails_every_pending_call() {
    kill_while(Activity::SendingLargeFrames, None);
}

#[test]
fn killing_a_peer_in_a_long_eager_send_fails_every_pending_call() {
    kill_while(Activity::SendingLargeFrames, Some("inf"));
}

#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
enum Activity {
    Idle,
    SendingManyFrames,
    SendingLargeFrames,
}

fn kill_while(activity: Activity, rendezvous_threshold: Option<&str>) {
    let bystander = echo_server();
    let mut victim = Role::new(async |parent, link: Link| {
        let endpoint = parent.connect(&link.context()).await;
        let repeated = match activity {
            Activity::Idle => pending().await,
            Activity::SendingManyFrames => message(1, &[128 * KIB; 256]),
            Activity::SendingLargeFrames => message(1, &[LARGE]),
        };
        loop {
            endpoint.send_message(repeated.clone()).await.unwrap();
        }
    });
    if let Some(threshold) = rendezvous_threshold {
        victim = victim.env("UCX_RNDV_THRESH", threshold);
    }

    for link in Link::all() {
        run(async {
            let context = link.context();
            let (_bystander, healthy) = connect_to_new(&bystander, link, &context).await;
            let victim = victim.spawn(link);
            let endpoint = victim.accept(&context).await;
            assert_eq!(endpoint.transports().host(), link.transport());
            let mut channel = endpoint.open_channel(&()).await.unwrap();
            let incoming = match activity {
                Activity::Idle => None,
                _ => Some(endpoint.recv_header().await.unwrap()),
            };

            let messages = async {
                if let Some(incoming) = incoming {
                    verify(&incoming.accept().await?);
                }
                loop {
                    verify(&endpoint.recv_message().await?);
                }
            };
            let mut calls = Box::pin(async {
                let ends: (Result<(), ucx_comm::Error>, _, _, _, _, _, _) = tokio::join!(
                    messages,
                    endpoint.recv(Tag(1)),
                    endpoint.recv_into(Tag(2), vec![0; MIB]),
                    endpoint.send(Tag(3), vec![0; MIB]),
                    endpoint.accept_channel(),
                    channel.recv_message(),
                    endpoint.closed(),
                );
                [
                    ends.0.unwrap_err().kind(),
                    ends.1.unwrap_err().kind(),
                    ends.2.map(drop).unwrap_err().kind(),
                    ends.3.map(drop).unwrap_err().kind(),
                    ends.4.unwrap_err().kind(),
                    ends.5.unwrap_err().kind(),
                    ends.6.kind(),
                ]
            });
            // Long enough for a transfer to start, and too short for it to finish.
            let started = timeout(Duration::from_millis(3), &mut calls);
            assert!(started.await.is_err());
            victim.kill().await;

            assert_eq!(within(NOTICED, calls).await, [ErrorKind::ConnectionLost; 7]);
            assert_eq!(endpoint.close().await.unwrap_err().kind(), ErrorKind::ConnectionLost);
            assert_echoes(&healthy).await;
            healthy.close().await.unwrap();
        });
    }
}

#[test]
fn killing_a_peer_in_its_handshakes_fails_them_at_once() {
    let server = echo_server();
    let mut rng = Rng::with_seed(1);
    for link in Link::all() {
        Runner::new().deadline(deadline()).run(async {
            let context = link.context();
            for _ in 0..count(8, 200) {
                let server = server.spawn((link, ANY_PORT));
                let address: SocketAddr = server.hear().await;
                let clients = (0..8).map(|index| {
                    let context = context.clone();
                    tokio::spawn(async move {
                        sleep(Duration::from_millis(2 * index)).await;
                        match context.connect(address).await {
                            Ok(endpoint) => endpoint.closed().await.kind(),
                            Err(error) => error.kind(),
                        }
                    })
                });
                let clients = join_all(clients);
                sleep(Duration::from_millis(rng.u64(0..30))).await;
                server.kill().await;
                for end in within(PROMPTLY, clients).await {
                    assert!(matches!(end, Ok(ErrorKind::Unreachable | ErrorKind::ConnectionLost)));
                }
            }
        });
    }
}

#[test]
fn a_buffer_on_its_way_to_two_peers_survives_the_death_of_one() {
    let server = echo_server();
    for link in Link::all() {
        run(async {
            let context = link.context();
            let (victim, lost) = connect_to_new(&server, link, &context).await;
            let (survivor, kept) = connect_to_new(&server, link, &context).await;
            victim.stop();
            survivor.stop();
            let shared = message(1, &[MIB]);
            assert_pending(lost.send_message(shared.clone())).await;
            assert_pending(kept.send_message(shared)).await;

            victim.kill().await;
            assert_eq!(lost.close().await.unwrap_err().kind(), ErrorKind::ConnectionLost);
            drop(lost);
            assert_pending(kept.closed()).await;
            survivor.resume();
            assert_eq!(verify(&kept.recv_message().await.unwrap()), 1);
        });
    }
}

#[test]
fn a_program_that_a_peer_started_neither_hides_its_death_nor_keeps_its_port() {
    let victim = Role::new(async |parent, (link, address): (Link, SocketAddr)| {
        let listener = link.context().listen(address).await.unwrap();
        parent.tell(());
        let _endpoint = listener.accept().await.unwrap();
        // It reads from the test's end of our input, and so lives for as long as the test.
        let mut cat =
            Command::new("cat").stdout(Stdio::null()).stderr(Stdio::null()).spawn().unwrap();
        parent.tell(());
        pending::<()>().await;
        cat.wait().unwrap();
    });
    for link in Link::all() {
        run(async {
            let (context, (_reserved, address)) = (link.context(), reserve_port());
            let victim = victim.spawn((link, address));
            victim.hear::<()>().await;
            let endpoint = context.connect(address).await.unwrap();
            victim.hear::<()>().await;
            victim.kill().await;
            assert_eq!(within(NOTICED, endpoint.closed()).await.kind(), ErrorKind::ConnectionLost);
            context.listen(address).await.unwrap();
        });
    }
}

#[test]
fn a_stopped_peer_is_not_dead() {
    const LIMIT: Duration = Duration::from_secs(2);
    let server = echo_server();
    let outlast = async |link: Link| {
        let context = link.builder().dead_peer_timeout(LIMIT).build().unwrap();
        let (server, endpoint) = connect_to_new(&server, link, &context).await;
        server.stop();
        // More than the sockets hold, so that the peer's receive window closes.
        let flood = async {
            loop {
                endpoint.send(Tag(1), vec![0; 4 * KIB]).await.unwrap();
            }
        };
        assert!(timeout(2 * LIMIT, flood).await.is_err());
        assert_pending(endpoint.closed()).await;
        server.resume();
        assert_echoes(&endpoint).await;
    };
    run(join_all(Link::all().into_iter().map(outlast)));
}

#[test]
fn a_peer_restarts_on_its_port_while_tasks_share_the_connection() {
    let server = echo_server();
    for link in Link::all() {
        let runner = Runner::new().flavor(Flavor::MultiThread);
        runner.deadline(Duration::from_secs(count(60, 600))).run(async {
            let context = link.context();
            let mut rng = Rng::with_seed(1);
            let (_reserved, address) = reserve_port();
            for life in 0..count(6, 100) {
                let server = server.spawn((link, address));
                assert_eq!(server.hear::<SocketAddr>().await, address);
                let endpoint = context.connect(address).await.unwrap();
                assert_echoes(&endpoint).await;

                let tasks: Vec<_> =
                    (0..8).map(|_| tokio::spawn(chatter(endpoint.clone(), life))).collect();
                sleep(Duration::from_millis(rng.u64(0..30))).await;
                server.kill().await;
                for end in within(NOTICED, join_all(tasks)).await {
                    assert_eq!(end.unwrap(), ErrorKind::ConnectionLost);
                }
            }
        });
    }
}

/// Has messages echoed until the connection ends. They must all be from this `life` of the peer.
async fn chatter(endpoint: Endpoint, life: u64) -> ErrorKind {
    loop {
        let send = endpoint.send_message(message(life, &[64, 100 * KIB]));
        match tokio::try_join!(send, endpoint.recv_message()) {
            Ok(((), echoed)) => assert_eq!(verify(&echoed), life),
            Err(error) => return error.kind(),
        }
    }
}
