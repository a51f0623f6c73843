//! What goes wrong only on RDMA. `scripts/test-rdma` runs these.

use std::collections::BTreeSet;
use std::io::Write;
use std::net::SocketAddr;
use std::process::Command;
use std::time::Duration;

use bytes::Bytes;
use futures::future::join_all;
use rustix::process::{Resource, Rlimit, setrlimit};
use rustix::thread::{CapabilitySet, capabilities, set_capabilities};
use tokio::time::{sleep, timeout};
use ucx_comm::{Context, ErrorKind, Foreign, Message, Slice, Tag, Transport};

use crate::common::{
    assert_echoes, assert_mentions, assert_no_warnings, echo, print_warnings, round_trip,
};
use crate::support::{
    KIB, Link, MIB, Packets, Pair, Rdma, Role, Side, assert_pattern, assert_pending, pattern, run,
};

const TAG: Tag = Tag(1);

#[test]
#[ignore = "needs RDMA"]
fn read_only_memory_can_be_sent() {
    const LEN: usize = 2 * MIB;
    static CONSTANT: [u8; LEN] = [7; LEN];
    Pair::new().only(Link::Rdma).run(
        async |Side { endpoint, context, peer, .. }| {
            let mut file = tempfile::tempfile().unwrap();
            file.write_all(&CONSTANT).unwrap();
            #[expect(unsafe_code)]
            // SAFETY: nothing else has the file, and the constant is only sent.
            let (mapped, foreign) = unsafe {
                let foreign = Foreign::host(CONSTANT.as_ptr().cast_mut(), LEN, ());
                (memmap2::Mmap::map(&file).unwrap(), foreign)
            };
            let lender = peer.accept(&Link::SharedMemory.context()).await;
            let loan = lender.recv(TAG).await.unwrap().as_host().unwrap().clone();
            foreign.register(context).unwrap();

            endpoint.send(TAG, foreign).await.unwrap();
            let all = [Bytes::from_static(&CONSTANT), Bytes::from_owner(mapped), loan];
            for bytes in &all {
                endpoint.send(TAG, bytes.clone()).await.unwrap();
            }
            endpoint.send_message(Message::new(&()).unwrap().with_frames(all)).await.unwrap();
        },
        async |Side { endpoint, peer, .. }| {
            let local = Link::SharedMemory.context();
            let borrower = peer.connect(&local).await;
            let mut buffer = local.shared_pool().alloc(LEN).unwrap();
            buffer.fill(7);
            borrower.send(TAG, buffer.freeze()).await.unwrap();
            assert_eq!(borrower.stats().lent_bytes, LEN as u64);

            let mut frames = Vec::new();
            for _ in 0..4 {
                frames.push(endpoint.recv(TAG).await.unwrap());
            }
            frames.extend_from_slice(endpoint.recv_message().await.unwrap().frames());
            assert_eq!(frames.len(), 7);
            assert!(frames.iter().all(|frame| frame.as_host().unwrap()[..] == CONSTANT));
        },
    );
}

#[test]
#[ignore = "needs RDMA"]
fn pools_and_registered_memory_take_no_registration_in_a_transfer() {
    const SLICES: usize = 8;
    Pair::new().only(Link::Rdma).run(
        async |Side { endpoint, context, .. }| {
            let mut memory = pattern(1, SLICES * MIB + 1);
            #[expect(unsafe_code)]
            // SAFETY: the vector goes with its address, which is made odd, and the slices take turns.
            let foreign = unsafe { Foreign::host(memory[1..].as_mut_ptr(), SLICES * MIB, memory) };
            foreign.register(context).unwrap();
            let mut pooled = context.host_pool().alloc(SLICES * MIB).unwrap();
            pooled.copy_from_slice(&pattern(2, SLICES * MIB));
            let (pooled, mut landing) = (pooled.freeze(), context.host_pool().alloc(MIB).unwrap());
            // UCX registers its own buffers as it first needs them.
            endpoint.send(TAG, pattern(3, MIB)).await.unwrap();
            endpoint.recv_into(TAG, vec![0; MIB]).await.unwrap();

            let before = registrations();
            for range in (0..SLICES).map(|index| index * MIB..(index + 1) * MIB) {
                let slice = Slice::new(foreign.clone(), range.clone()).unwrap();
                let slice = endpoint.send(TAG, slice).await.unwrap();
                endpoint.recv_into(TAG, slice).await.unwrap();
                endpoint.send(TAG, pooled.slice(range.clone())).await.unwrap();
                (landing, _) = endpoint.recv_into(TAG, landing).await.unwrap();
                assert!(landing[..] == pooled[range]);
            }
            assert_eq!(registrations(), before);
            foreign.released().await;

            let other = endpoint.send(TAG, pattern(4, 3 * MIB)).await.unwrap();
            assert_ne!(registrations(), before, "a registration does not show");
            assert_pattern(&endpoint.recv_into(TAG, other).await.unwrap().0, 4, 3 * MIB);
        },
        async |Side { endpoint, .. }| {
            for _ in 0..2 * SLICES + 2 {
                endpoint.send(TAG, endpoint.recv(TAG).await.unwrap()).await.unwrap();
            }
        },
    );
}

/// Those in this process's protection domain, which is the one that this thread has registered in.
fn registrations() -> BTreeSet<String> {
    let listed = Command::new("rdma").args(["--json", "resource", "show", "mr"]).output().unwrap();
    let all: Vec<serde_json::Value> = serde_json::from_slice(&listed.stdout).unwrap();
    let thread = rustix::thread::gettid().as_raw_pid();
    let domain = &all.iter().find(|one| one["pid"] == thread).unwrap()["pdn"];
    let own = all.iter().filter(|one| one["pdn"] == *domain);
    own.map(|one| format!("{}: {} bytes", one["mrn"], one["mrlen"])).collect()
}

#[test]
#[ignore = "needs RDMA"]
fn with_little_locked_memory_the_other_transports_are_used() {
    let server = Role::new(async |parent, limit: usize| {
        limit_locked_memory(limit);
        print_warnings();
        let context = Link::Rdma.builder().shared_memory(true).build().unwrap();
        for _ in 0..2 {
            echo(parent.accept(&context).await).await;
        }
    });
    run(async {
        for limit in [64 * KIB, 8 * MIB] {
            let server = server.spawn(limit);
            for (shared, transport) in [(true, Transport::SharedMemory), (false, Transport::Tcp)] {
                let context = Link::Rdma.builder().shared_memory(shared).build().unwrap();
                let endpoint = server.connect(&context).await;
                assert_eq!(endpoint.transports().host(), transport);
                round_trip(&endpoint, 1, &[2 * MIB]).await.unwrap();
                endpoint.close().await.unwrap();
            }
            server.join().await;
            let output = server.output();
            let [warning] = Vec::from_iter(output.lines())[..] else { panic!("{output}") };
            assert!(warning.contains(&format!("`ulimit -l` is {} KiB", limit / KIB)));
            assert!(warning.contains("ulimit -l unlimited"));
        }
    });
}

#[test]
#[ignore = "needs RDMA"]
fn with_little_locked_memory_rdma_alone_is_refused_by_name() {
    let role = Role::new(async |_, ()| {
        limit_locked_memory(8 * MIB);
        for (name, value) in [("TLS", "rc,ud"), ("NET_DEVICES", &Rdma::get().port)] {
            let error = Link::Rdma.builder().ucx_option(name, value).build().unwrap_err();
            assert_eq!(error.kind(), ErrorKind::LimitExceeded);
            assert_mentions(&error, &["only RDMA", "`ulimit -l` is 8192 KiB", "unlimited"]);
        }
    });
    run(role.spawn(()).join());
}

#[test]
#[ignore = "needs RDMA"]
fn on_rdma_alone_loopback_is_refused_with_the_remedy() {
    run(async {
        let listener = Link::Rdma.context().listen("127.0.0.1:0").await.unwrap();
        let context = Link::Rdma.builder().ucx_option("TLS", "rc").build().unwrap();
        let error = context.connect(listener.local_addr()).await.unwrap_err();
        assert!(error.to_string().contains("the adapter's address"), "{error}");
    });
}

#[test]
#[ignore = "needs RDMA"]
fn what_cannot_be_pinned_is_sent_and_received_all_the_same() {
    let server = Role::new(async |parent, ()| {
        limit_locked_memory(90_000 * KIB);
        print_warnings();
        echo(parent.accept(&Link::Rdma.context()).await).await;
    });
    run(async {
        let (server, packets) = (server.spawn(()), Packets::from_now());
        let endpoint = server.connect(&Link::Rdma.context()).await;
        round_trip(&endpoint, 1, &[48 * MIB]).await.unwrap();
        packets.assert_carried(96 * MIB as u64);
        assert_echoes(&endpoint).await;
        endpoint.close().await.unwrap();
        server.join().await;
        assert_eq!(server.output().matches("no room to register").count(), 1);
    });
}

/// For this thread, and those that it starts.
fn limit_locked_memory(limit: usize) {
    let mut sets = capabilities(None).unwrap();
    sets.effective -= CapabilitySet::IPC_LOCK;
    set_capabilities(None, sets).unwrap();
    let limit = Some(limit as u64);
    setrlimit(Resource::Memlock, Rlimit { current: limit, maximum: limit }).unwrap();
}

/// UCX crashes in this case if the registration is its own.
#[test]
#[ignore = "needs RDMA"]
fn a_transfer_can_be_cut_short_without_the_registration_cache() {
    let pair = Pair::new().only(Link::Rdma);
    pair.configure(|builder| builder.ucx_option("RCACHE_ENABLE", "n")).run(
        async |Side { endpoint, peer, .. }| {
            let mut send = Box::pin(endpoint.send(TAG, vec![0; 2 * MIB]));
            peer.hear::<()>().await;
            assert_pending(&mut send).await;
            endpoint.abort();
            assert_eq!(send.await.map(drop).unwrap_err().kind(), ErrorKind::Aborted);
        },
        async |Side { endpoint, peer, .. }| {
            peer.tell(());
            assert_eq!(endpoint.closed().await.kind(), ErrorKind::ConnectionLost);
        },
    );
}

/// Without failure detection, no keep-alive timer wakes a worker that has slept through a message.
#[test]
#[ignore = "needs RDMA"]
fn a_message_that_arrives_as_its_receiver_falls_asleep_wakes_it() {
    const ROUNDS: u32 = 5000;
    let pair = Pair::new().only(Link::Rdma);
    pair.configure(|builder| builder.peer_failure_detection(false).spin(Duration::ZERO)).run(
        async |Side { endpoint, .. }| {
            for round in 0..ROUNDS {
                endpoint.send(TAG, round.to_le_bytes().to_vec()).await.unwrap();
                let answer = endpoint.recv(TAG).await.unwrap();
                assert_eq!(answer.as_host().unwrap()[..], round.to_le_bytes());
            }
        },
        async |Side { endpoint, .. }| {
            for _ in 0..ROUNDS {
                endpoint.send(TAG, endpoint.recv(TAG).await.unwrap()).await.unwrap();
            }
        },
    );
}

/// UCX's datagrams give up on a peer after 30 s.
#[test]
#[ignore = "needs RDMA"]
fn a_peer_that_is_stopped_for_long_is_kept() {
    let context = |(name, value): &(String, String)| {
        let builder = Link::Rdma.builder().dead_peer_timeout(Duration::from_secs(5));
        builder.ucx_option(name, value).build().unwrap()
    };
    let server = Role::new(async |parent, option| {
        print_warnings();
        echo(parent.accept(&context(&option)).await).await;
    });
    let outlast = async |(name, value): (&str, &str)| {
        let option = (name.into(), value.into());
        let server = server.spawn(option.clone());
        let endpoint = server.connect(&context(&option)).await;
        assert_echoes(&endpoint).await;
        server.stop();
        assert!(timeout(Duration::from_secs(40), endpoint.closed()).await.is_err(), "{option:?}");
        server.resume();
        assert_echoes(&endpoint).await;
        endpoint.close().await.unwrap();
        server.join().await;
        assert_no_warnings(&server);
    };
    let options = [("TLS", "all"), ("TLS", "rc,ud"), ("SOCKADDR_TLS_PRIORITY", "tcp")];
    run(join_all(options.map(outlast)));
}

/// These change the machine, so they run only in the emulated one.
mod emulated {
    use std::fs;

    use super::*;
    use crate::support::within;

    #[test]
    #[ignore = "needs the emulated RDMA machine"]
    fn a_cut_link_is_noticed_in_the_time_that_was_set() {
        const LIMIT: Duration = Duration::from_secs(10);
        let end = Role::new(
            async |parent, (devices, busy, server): (String, bool, Option<SocketAddr>)| {
                let builder = Context::builder().shared_memory(false).dead_peer_timeout(LIMIT);
                let context = builder.ucx_option("NET_DEVICES", devices).build().unwrap();
                let endpoint = match server {
                    Some(server) => context.connect(server).await.unwrap(),
                    None => {
                        let listener = context.listen("198.51.100.1:0").await.unwrap();
                        parent.tell(listener.local_addr());
                        listener.accept().await.unwrap()
                    }
                };
                assert_eq!(endpoint.transports().host(), Transport::Rdma);
                let send =
                    async { while busy && endpoint.send(TAG, vec![0; MIB]).await.is_ok() {} };
                let receive = async { while endpoint.recv(TAG).await.is_ok() {} };
                parent.meet().await;
                tokio::join!(send, receive);
                parent.tell(endpoint.closed().await.kind() == ErrorKind::ConnectionLost);
            },
        );
        let link = |verb| {
            let script = concat!(env!("CARGO_MANIFEST_DIR"), "/scripts/two-roce-devices");
            assert!(Command::new(script).arg(verb).status().unwrap().success());
        };
        run(async {
            link("up");
            let mut ends = Vec::new();
            for (here, there, busy) in [
                ("rxea:1", "rxeb:1", false),
                ("rxea:1", "rxeb:1", true),
                ("rxea:1,va", "rxeb:1,vb", false),
            ] {
                let server = end.spawn((here.into(), busy, None));
                let client = end.spawn((there.into(), busy, Some(server.hear().await)));
                ends.extend([server, client]);
            }
            join_all(ends.iter().map(|end| end.meet())).await;
            // Time for the busy ones to be in mid-transfer.
            sleep(Duration::from_secs(1)).await;
            link("cut");
            let lost = within(LIMIT, join_all(ends.iter().map(|end| end.hear::<bool>()))).await;
            assert_eq!(lost, [true; 6]);
            join_all(ends.iter().map(|end| end.join())).await;
            link("down");
        });
    }

    /// Direct copies are let through because UCX's `cma` module has told Yama to.
    #[test]
    #[ignore = "needs the emulated RDMA machine"]
    fn under_yama_copies_are_direct_or_fall_back() {
        let end = Role::new(async |parent, server: Option<SocketAddr>| {
            let context = Link::SharedMemory.context();
            let Some(server) = server else {
                return drop(echo(parent.accept(&context).await).await);
            };
            let endpoint = context.connect(server).await.unwrap();
            round_trip(&endpoint, 1, &[2 * MIB]).await.unwrap();
            parent.tell(endpoint.stats().direct_bytes > 0);
            endpoint.close().await.unwrap();
        });
        run(async {
            for (scope, modules, direct) in
                [("1", "all", true), ("1", "^cma", false), ("0", "^cma", true)]
            {
                fs::write("/proc/sys/kernel/yama/ptrace_scope", scope).unwrap();
                let end = end
                    .under(["setpriv", "--bounding-set=-sys_ptrace"])
                    .env("UCX_MODULES", modules);
                let server = end.spawn(None);
                let client = end.spawn(Some(server.hear().await));
                assert_eq!(client.hear::<bool>().await, direct, "scope {scope}, modules {modules}");
                tokio::join!(server.join(), client.join());
            }
        });
    }
}
