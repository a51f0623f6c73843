//! Python peers that leave, die, flood or break the framing.

use std::time::Duration;

use tokio::time::sleep;
use tokio::try_join;
use ucx_comm::ErrorKind::{self, Closed, LimitExceeded, Protocol};
use ucx_comm::MemoryKind::Host;
use ucx_comm::dask::Comm;
use ucx_comm::{Context, Tag, Transport};

use super::memory::{check, pattern};
use super::process::{Listening, Python, peer, run, with_ucxx};
use crate::support::{LOOPBACK, MIB, Role, assert_pending, count, within};

const PROMPTLY: Duration = Duration::from_secs(10);

#[test]
#[ignore = "needs Python ucxx; run scripts/test"]
fn buffers_outlive_the_peer_that_sent_them() {
    run(async {
        for listening in Listening::BOTH {
            let context = Context::new().unwrap();
            let (python, endpoint) =
                listening.connect(&context, peer("failures.send_and_leave")).await;
            python.finish().await;
            sleep(Duration::from_secs(1)).await;

            let ucxx = endpoint.ucxx().unwrap();
            for seed in 0..10 {
                check(&ucxx.recv(None).await.unwrap(), Host, seed, 100);
            }
            assert_eq!(ucxx.recv(None).await.unwrap_err().kind(), Closed);
        }
    });
}

#[test]
#[ignore = "needs Python ucxx; run scripts/test"]
fn no_brief_visit_is_missed() {
    run(async {
        let context = Context::new().unwrap();
        let listener = context.listen(LOOPBACK).await.unwrap();
        let mut python = Python::dial(peer("failures.come_and_go"), listener.local_addr());
        for visit in 0..count(20, 1000) {
            eprintln!("visit {visit}");
            python.tell("again").await;
            let ucxx = listener.accept().await.unwrap().ucxx().unwrap();
            for seed in 0..10 {
                check(&ucxx.recv(None).await.unwrap(), Host, seed, 100);
            }
            assert_eq!(ucxx.recv(None).await.unwrap_err().kind(), Closed);
        }
        python.tell("").await;
        python.finish().await;
    });
}

#[test]
#[ignore = "needs Python ucxx; run scripts/test"]
fn a_peer_that_comes_and_goes_while_the_listener_is_stopped_is_heard() {
    let server = Role::new(async |parent, messages| {
        let context = Context::new().unwrap();
        let listener = context.listen(LOOPBACK).await.unwrap();
        parent.tell(listener.local_addr());
        let endpoint = listener.accept().await.unwrap();
        assert_eq!(endpoint.transports().host(), Transport::Tcp);
        parent.tell(());
        let ucxx = endpoint.ucxx().unwrap();
        for seed in 0..messages {
            check(&ucxx.recv(None).await.unwrap(), Host, seed, 4000);
        }
        assert_eq!(ucxx.recv(None).await.unwrap_err().kind(), Closed);
    });
    run(async {
        // UCX reads 64 KiB at a turn, and a hang-up can be held back only after the handshake.
        for (in_handshake, messages) in [(false, 200), (true, 10)] {
            eprintln!("stopped in the handshake: {in_handshake}");
            let server = server.spawn(messages);
            let command = peer("failures.send_and_leave_when_told");
            let mut python = Python::dial(command, server.hear().await);
            python.tell(&in_handshake.to_string()).await;
            python.tell(&messages.to_string()).await;
            assert_eq!(python.hear().await, "waiting");
            if !in_handshake {
                server.hear::<()>().await;
            }
            server.stop();
            python.tell("go").await;
            python.finish().await;
            server.resume();
            within(PROMPTLY, server.join()).await;
        }
    });
}

#[test]
#[ignore = "needs Python ucxx; run scripts/test"]
fn messages_outlive_the_peer_that_sent_them() {
    run(async {
        for listening in Listening::BOTH {
            let context = Context::new().unwrap();
            let (python, endpoint) =
                listening.connect(&context, peer("failures.write_and_leave")).await;
            let _comm = Comm::handshake(endpoint.clone()).await.unwrap();
            python.finish().await;
            sleep(Duration::from_secs(1)).await;

            for i in 0..10 {
                assert_eq!(endpoint.recv_message().await.unwrap().header::<u8>().unwrap(), i);
            }
            assert_eq!(endpoint.recv_message().await.unwrap_err().kind(), Closed);
        }
    });
}

#[test]
#[ignore = "needs Python ucxx; run scripts/test"]
fn a_killed_peer_fails_every_pending_call() {
    run(async {
        for listening in Listening::BOTH {
            let context = Context::new().unwrap();
            let (mut python, endpoint) =
                listening.connect(&context, peer("failures.stall_between_frames")).await;
            python.done().await;

            let mut calls = Box::pin(async {
                tokio::join!(
                    async { endpoint.recv_message().await.unwrap_err().kind() },
                    async { endpoint.recv(Tag(1)).await.unwrap_err().kind() },
                    async { endpoint.send(Tag(2), vec![0; MIB]).await.unwrap_err().kind() },
                    async { endpoint.closed().await.kind() },
                )
            });
            assert_pending(&mut calls).await;
            python.kill().await;
            // ucxx has no goodbye, so its death looks like its close.
            assert_eq!(<[_; 4]>::from(within(PROMPTLY, calls).await), [Closed; 4]);
        }
    });
}

#[test]
#[ignore = "needs Python ucxx; run scripts/test"]
fn a_local_peer_is_reached_by_tcp_and_closed() {
    with_ucxx("buffers.echo", Host, async |_, endpoint| {
        let ucxx = endpoint.ucxx().unwrap();
        ucxx.send_obj(None, pattern(1, 1000)).await.unwrap();
        check(&ucxx.recv_obj(None).await.unwrap(), Host, 1, 1000);
        assert_eq!(endpoint.transports().host(), Transport::Tcp);
        assert!(endpoint.transports().to_string().contains("TCP"));

        within(PROMPTLY, endpoint.close()).await.unwrap();
        assert_eq!(endpoint.closed().await.kind(), Closed);
        assert_eq!(ucxx.send(None, "late").await.unwrap_err().kind(), Closed);
    });
}

#[test]
#[ignore = "needs Python ucxx; run scripts/test"]
fn close_works_without_peer_failure_detection() {
    run(async {
        let context = Context::builder().peer_failure_detection(false).build().unwrap();
        // ucxx's listener keeps detection on whatever it is told.
        let (python, endpoint) =
            Listening::Rust.connect(&context, peer("failures.without_error_handling")).await;
        let ucxx = endpoint.ucxx().unwrap();
        ucxx.send_obj(None, pattern(1, MIB)).await.unwrap();
        check(&ucxx.recv_obj(None).await.unwrap(), Host, 1, MIB);
        within(PROMPTLY, endpoint.close()).await.unwrap();
        python.finish().await;
    });
}

#[test]
#[ignore = "needs Python ucxx; run scripts/test"]
fn broken_framing_gives_a_typed_error_and_releases_the_endpoint() {
    run(async {
        // A close waits this long for frames that were announced and never sent.
        let context = Context::builder().close_timeout(Duration::from_secs(1)).build().unwrap();
        let listener = context.listen(LOOPBACK).await.unwrap();
        let mut python = Python::dial(peer("failures.broken_framing"), listener.local_addr());
        for (fault, expected) in [
            ("short frame", Protocol),
            ("long frame", Protocol),
            ("short count", Protocol),
            ("short sizes", Protocol),
            ("no frames", Protocol),
            ("2^60 frames", LimitExceeded),
            ("2^60 bytes", LimitExceeded),
            ("sizes overflow", LimitExceeded),
            ("2^60-byte object", LimitExceeded),
            ("short multi header", Protocol),
            ("101 frames in a multi header", Protocol),
        ] {
            eprintln!("{fault}");
            python.tell(fault).await;
            let endpoint = listener.accept().await.unwrap();
            let ucxx = endpoint.ucxx().unwrap();
            let receive = async {
                match fault {
                    _ if fault.contains("object") => ucxx.recv_obj(None).await.unwrap_err(),
                    _ if fault.contains("multi") => ucxx.recv_multi(None).await.unwrap_err(),
                    _ => endpoint.recv_message().await.unwrap_err(),
                }
            };
            let error = within(PROMPTLY, receive).await;
            assert_eq!(error.kind(), expected, "{error}");

            drop(ucxx);
            drop(endpoint);
            assert_eq!(within(PROMPTLY, python.hear()).await, "released");
        }
        assert!(context.host_pool().stats().peak_used < MIB as _);
        python.tell("").await;
        python.finish().await;
    });
}

#[test]
#[ignore = "needs Python ucxx; run scripts/test"]
fn broken_msgpack_costs_only_its_own_message() {
    with_ucxx("failures.broken_msgpack", Host, async |_, endpoint| {
        let broken = endpoint.recv_message().await.unwrap();
        assert_eq!(broken.header::<(u8, u8)>().unwrap_err().kind(), ErrorKind::Header);
        assert_eq!(endpoint.recv_message().await.unwrap().header::<(u8, u8)>().unwrap(), (1, 2));
    });
}

#[test]
#[ignore = "needs Python ucxx; run scripts/test"]
fn cuda_frames_reach_a_process_with_no_gpu() {
    let receiver = Role::new(async |_, ()| {
        let context = Context::new().unwrap();
        let (python, endpoint) =
            Listening::Rust.connect(&context, peer("failures.cuda_flags")).await;
        let message = endpoint.recv_message().await.unwrap();
        check(&message.frames()[0], Host, 0, 0);
        check(&message.frames()[1], Host, 1, 100_000);
        python.finish().await;
    });
    run(async { receiver.env("CUDA_VISIBLE_DEVICES", "").spawn(()).join().await });
}

/// Python has no credits, so UCX holds what is unread.
#[test]
#[ignore = "needs Python ucxx; run scripts/test"]
fn a_flood_waits_for_a_sleeping_receiver() {
    run(async {
        let context = Context::new().unwrap();
        let (mut python, endpoint) =
            Listening::Rust.connect(&context, peer("failures.flood")).await;
        python.done().await;
        let ucxx = endpoint.ucxx().unwrap();
        for i in 0..20_000u64 {
            let frame = ucxx.recv(None).await.unwrap();
            assert_eq!(frame.as_host().unwrap()[..], i.to_ne_bytes().repeat(8));
        }
        python.exit().await;
    });
}

#[test]
#[ignore = "needs Python ucxx; run scripts/test"]
fn unread_data_goes_with_its_connection() {
    let server = Role::new(async |_, has_other_connections| {
        let context = Context::new().unwrap();
        let listener = context.listen(LOOPBACK).await.unwrap();
        let _others = match has_other_connections {
            true => {
                Some(try_join!(context.connect(listener.local_addr()), listener.accept()).unwrap())
            }
            false => None,
        };

        let mut python = Python::dial(peer("failures.leave_unread_data"), listener.local_addr());
        let mut resident = Vec::new();
        for _ in 0..50 {
            python.tell("another").await;
            let endpoint = listener.accept().await.unwrap();
            endpoint.recv(Tag(99)).await.unwrap();
            // Python hashes its tags, so data can be told from other peers' only by asking for it.
            for tag in (1..4).filter(|_| has_other_connections) {
                assert!(endpoint.try_probe(Tag(tag)).unwrap().is_some());
            }
            endpoint.close().await.unwrap();
            resident.push(resident_bytes());
        }
        python.tell("").await;
        python.finish().await;

        let growth = resident[49].saturating_sub(resident[9]);
        assert!(growth < 10 * MIB, "grew by {growth} bytes as 40 MB went unread");
    });
    run(async {
        for has_other_connections in [false, true] {
            let server = server.env("UCX_WARN_UNUSED_ENV_VARS", "n").spawn(has_other_connections);
            server.join().await;
            let output = server.output();
            let mut ours = output.lines().filter(|line| !line.starts_with("[python]"));
            assert!(!ours.any(|line| line.contains("WARN")), "{output}");
        }
    });
}

fn resident_bytes() -> usize {
    let status = std::fs::read_to_string("/proc/self/status").unwrap();
    let line = status.lines().find_map(|line| line.strip_prefix("VmRSS:")).unwrap();
    line.trim_end_matches("kB").trim().parse::<usize>().unwrap() * 1024
}
