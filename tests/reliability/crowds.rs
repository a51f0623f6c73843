//! Many connections at once: what each costs, and what happens when they do not all fit.

use std::fs::File;
use std::net::SocketAddr;
use std::process;
use std::time::Duration;

use futures::future::join_all;
use ucx_comm::{Context, Endpoint, ErrorKind, Transport};

use crate::common::{
    ANY_PORT, assert_echoes, assert_mentions, count, echo, echo_server, round_trip,
};
use crate::support::{KIB, Link, Peer, Role, Runner, eventually, run};
use crate::usage::{descriptors, footprint};

const USUAL_LIMIT: [&str; 2] = ["prlimit", "--nofile=1024"];

#[test]
fn every_link_among_many_processes_gets_shared_memory_and_is_cheap() {
    let member = Role::new(async |parent, size: usize| {
        // Thousands of handshakes share however few cores there are.
        let context = Link::SharedMemory.builder().connect_timeout(Duration::MAX).build().unwrap();
        let listener = context.listen(ANY_PORT).await.unwrap();
        parent.tell(listener.local_addr());
        let earlier: Vec<SocketAddr> = parent.hear().await;
        let dialled = join_all(earlier.iter().map(async |&address| {
            let endpoint = context.connect(address).await.unwrap();
            round_trip(&endpoint, 1, &[8, 20 * KIB]).await.unwrap();
            endpoint
        }));
        let accepted = join_all((earlier.len() + 1..size).map(async |_| {
            let endpoint = listener.accept().await.unwrap();
            tokio::spawn(echo(endpoint.clone()));
            endpoint
        }));
        let links: Vec<_> = <[_; 2]>::from(tokio::join!(dialled, accepted)).concat();
        parent.tell(links.iter().filter(|link| is_shared(link)).count());
        parent.hear().await
    });
    Runner::new().deadline(Duration::from_secs(count(120, 600))).run(async {
        let size = count(20, 64);
        let members: Vec<_> = (0..size).map(|_| member.under(USUAL_LIMIT).spawn(size)).collect();
        let addresses = join_all(members.iter().map(|member| member.hear::<SocketAddr>())).await;
        let total =
            |usage: fn(u32) -> usize| members.iter().map(Peer::id).map(usage).sum::<usize>();
        let before = [descriptors, footprint].map(total);
        members.iter().enumerate().for_each(|(rank, member)| member.tell(&addresses[..rank]));
        for member in &members {
            assert_eq!(member.hear::<usize>().await, size - 1);
        }

        let ends = size * (size - 1);
        let (files, bytes) = (total(descriptors) - before[0], total(footprint) - before[1]);
        eprintln!(
            "an end takes {} descriptors and {} bytes",
            files as f64 / ends as f64,
            bytes / ends
        );
        assert!(files <= 10 * ends && bytes <= 2_000_000 * ends);
    });
}

#[test]
fn links_take_files_once_half_of_the_system_v_segments_are_in_use() {
    let both = Role::new(async |_, ()| {
        std::fs::write("/proc/sys/kernel/shmmni", "16").unwrap();
        let context = Link::SharedMemory.context();
        let listener = context.listen(ANY_PORT).await.unwrap();
        let mut links = Vec::new();
        for _ in 0..6 {
            links.push(context.connect(listener.local_addr()).await.unwrap());
            tokio::spawn(echo(listener.accept().await.unwrap()));
            assert_echoes(links.last().unwrap()).await;
        }
        assert_eq!(links[0].transports().lanes(), ["sysv/memory"]);
        assert_eq!(links[5].transports().lanes(), ["posix/memory"]);
    });
    run(async { both.under(["unshare", "--map-root-user", "--ipc"]).spawn(()).join().await });
}

#[test]
fn a_peer_that_has_no_room_does_not_use_up_ours() {
    let server = Role::new(async |parent, room: usize| {
        let context = Link::SharedMemory.builder().max_shared_memory_peers(room).build().unwrap();
        let listener = context.listen(ANY_PORT).await.unwrap();
        parent.tell(listener.local_addr());
        parent.hear().await
    });
    run(async {
        let (full, open) = (server.spawn(0), server.spawn(8));
        let addresses = [[full.hear::<SocketAddr>().await; 4], [open.hear().await; 4]].concat();
        let context = Link::SharedMemory.builder().max_shared_memory_peers(4).build().unwrap();
        let links = join_all(addresses.iter().map(|address| context.connect(address))).await;
        let shared: Vec<_> = links.iter().map(|link| is_shared(link.as_ref().unwrap())).collect();
        assert_eq!(shared, [[false; 4], [true; 4]].concat());
    });
}

#[test]
fn a_client_that_makes_too_many_connections_at_once_is_refused_some_and_recovers() {
    let server = echo_server();
    let client = Role::new(async |_, address: SocketAddr| {
        let context = Link::Tcp.context();
        let links = flood(&context, address, 600, ErrorKind::LimitExceeded).await;
        assert!(links.len() > 400, "only {} connections fitted", links.len());
        let threads = std::fs::read_dir("/proc/self/task").unwrap().count();
        assert!(threads < 20, "the handshakes took {threads} threads");
        join_all(links.iter().map(Endpoint::close)).await;
        eventually(|| descriptors(process::id()) < 100).await;
        assert_echoes(&context.connect(address).await.unwrap()).await;
    });
    run(async {
        let server = server.under(["prlimit", "--nofile=4096"]).spawn((Link::Tcp, ANY_PORT));
        client.under(USUAL_LIMIT).spawn(server.hear().await).join().await;
    });
}

#[test]
fn a_server_that_gets_too_many_connections_at_once_refuses_some_and_recovers() {
    let server = echo_server();
    let client = Role::new(async |parent, address: SocketAddr| {
        let context = Link::Tcp.context();
        let links = flood(&context, address, 600, ErrorKind::Unreachable).await;
        join_all(links.iter().map(Endpoint::close)).await;
        parent.meet().await;
        assert_echoes(&context.connect(address).await.unwrap()).await;
    });
    run(async {
        let server = server.under(USUAL_LIMIT).spawn((Link::Tcp, ANY_PORT));
        let client = client.under(["prlimit", "--nofile=4096"]).spawn(server.hear().await);
        client.hear::<()>().await;
        eventually(|| descriptors(server.id()) < 100).await;
        client.tell(());
        client.join().await;
    });
}

#[test]
fn connecting_with_no_descriptor_free_is_refused_and_does_no_harm() {
    let server = echo_server();
    let client = Role::new(async |_, address: SocketAddr| {
        let context = Link::Tcp.context();
        let files: Vec<_> = std::iter::from_fn(|| File::open("/dev/null").ok()).collect();
        let error = context.connect(address).await.unwrap_err();
        assert_eq!(error.kind(), ErrorKind::LimitExceeded);
        assert_mentions(&error, &["ulimit -n"]);
        drop(files);
        assert_echoes(&context.connect(address).await.unwrap()).await;
    });
    run(async {
        let server = server.spawn((Link::Tcp, ANY_PORT));
        client.under(USUAL_LIMIT).spawn(server.hear().await).join().await;
    });
}

#[test]
fn connecting_does_not_list_the_open_files() {
    let server = echo_server();
    let client = Role::new(async |_, address: SocketAddr| {
        use rustix::fs::inotify;

        let context = Link::SharedMemory.context();
        let first = context.connect(address).await.unwrap();
        let _files: Vec<_> = (0..500).map(|_| File::open("/dev/null").unwrap()).collect();
        // Held open, so that the kernel keeps the inode that is watched.
        let _folder = File::open("/proc/self/fd").unwrap();
        let mut events = File::from(inotify::init(inotify::CreateFlags::NONBLOCK).unwrap());
        inotify::add_watch(&events, "/proc/self/fd", inotify::WatchFlags::ACCESS).unwrap();
        let mut was_listed = || std::io::Read::read(&mut events, &mut [0; 4096]).is_ok();

        let mut links = vec![first];
        for _ in 0..10 {
            links.push(context.connect(address).await.unwrap());
        }
        assert!(!was_listed());
        descriptors(process::id());
        assert!(was_listed(), "the test cannot see a listing");
    });
    run(async {
        let server = server.spawn((Link::SharedMemory, ANY_PORT));
        client.spawn(server.hear().await).join().await;
    });
}

/// Returns the connections that were made, having tried each. Some must have met with `refusal`.
async fn flood(
    context: &Context,
    address: SocketAddr,
    size: usize,
    refusal: ErrorKind,
) -> Vec<Endpoint> {
    let mut links = Vec::new();
    for outcome in join_all((0..size).map(|_| context.connect(address))).await {
        match outcome {
            Ok(link) => links.push(link),
            Err(error) => assert_eq!(error.kind(), refusal, "{error}"),
        }
    }
    assert!(links.len() < size);
    for link in &links {
        round_trip(link, 1, &[8]).await.unwrap();
    }
    links
}

fn is_shared(link: &Endpoint) -> bool {
    link.transports().host() == Transport::SharedMemory
}
