//! A process that gives up privileges after it has connected.

use std::net::SocketAddr;

use bytes::Bytes;
use rustix::process::{DumpableBehavior, geteuid, set_dumpable_behavior};
use ucx_comm::{Context, Endpoint, Message};

use crate::common::{ANY_PORT, echo, round_trip};
use crate::root::become_user;
use crate::support::{KIB, Link, MIB, Role, assert_pattern, fill, run};

const USER: u32 = 60_003;

/// Root could open the files of any process.
fn give_up_root() {
    if geteuid().is_root() {
        become_user(USER);
    }
}

fn shared(context: &Context, len: usize) -> Bytes {
    let mut buffer = context.shared_pool().alloc(len).unwrap();
    fill(1, &mut buffer);
    buffer.freeze()
}

/// Says whether `bytes` were lent.
async fn assert_echoed(endpoint: &Endpoint, bytes: &Bytes) -> bool {
    let before = endpoint.stats().lent_bytes;
    let send = endpoint.send_message(Message::default().with_frame(bytes.clone()));
    let ((), echoed) = tokio::try_join!(send, endpoint.recv_message()).unwrap();
    assert_pattern(echoed.frames()[0].as_host().unwrap(), 1, bytes.len());
    endpoint.stats().lent_bytes > before
}

/// In a record, through the send buffer, and by what would be a direct copy.
async fn assert_every_path_works(endpoint: &Endpoint) {
    for (seed, len) in (0..30).zip([8, 20 * KIB, 100 * KIB, 16 * MIB].into_iter().cycle()) {
        round_trip(endpoint, seed, &[len]).await.unwrap();
    }
}

#[test]
fn a_process_that_stops_being_dumpable_copies_what_it_cannot_lend() {
    let server = Role::new(async |parent, ()| {
        give_up_root();
        let listener = Link::SharedMemory.context().listen(ANY_PORT).await.unwrap();
        parent.tell(listener.local_addr());
        echo(listener.accept().await.unwrap()).await;
    });
    let client = Role::new(async |_, address: SocketAddr| {
        give_up_root();
        let context = Link::SharedMemory.context();
        let endpoint = context.connect(address).await.unwrap();
        // Each fills a slab of its own.
        let [mapped, unmapped] = [2 * MIB; 2].map(|len| shared(&context, len));
        assert!(assert_echoed(&endpoint, &mapped).await);

        set_dumpable_behavior(DumpableBehavior::NotDumpable).unwrap();
        assert!(!assert_echoed(&endpoint, &unmapped).await);
        assert!(assert_echoed(&endpoint, &mapped).await);
        assert_every_path_works(&endpoint).await;

        set_dumpable_behavior(DumpableBehavior::Dumpable).unwrap();
        assert!(assert_echoed(&endpoint, &unmapped).await);
        endpoint.close().await.unwrap();
    });
    // UCX opens a `posix` queue through /proc too.
    for transports in ["tcp,sm", "tcp,posix,cma"] {
        run(async {
            let server = server.env("UCX_TLS", transports).spawn(());
            client.env("UCX_TLS", transports).spawn(server.hear().await).join().await;
        });
    }
}

#[test]
#[ignore = "needs root"]
fn loans_give_way_to_copies_when_either_side_drops_root() {
    let server = Role::new(async |parent, drops: bool| {
        let listener = Link::SharedMemory.context().listen(ANY_PORT).await.unwrap();
        parent.tell(listener.local_addr());
        let endpoint = listener.accept().await.unwrap();
        if drops {
            become_user(USER);
        }
        parent.tell(());
        echo(endpoint).await;
    });
    let client = Role::new(async |parent, (address, drops): (SocketAddr, bool)| {
        let context = Link::SharedMemory.context();
        let endpoint = context.connect(address).await.unwrap();
        if drops {
            become_user(USER);
        }
        parent.hear::<()>().await;
        assert!(!assert_echoed(&endpoint, &shared(&context, 2 * MIB)).await);
        assert_every_path_works(&endpoint).await;
        endpoint.close().await.unwrap();
    });
    for (server_drops, client_drops) in [(true, false), (false, true), (true, true)] {
        run(async {
            let server = server.spawn(server_drops);
            let client = client.spawn((server.hear().await, client_drops));
            server.hear::<()>().await;
            client.tell(());
            client.join().await;
        });
    }
}
