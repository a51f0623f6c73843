//! A process with nothing to do uses under 1% of a core.

use std::net::SocketAddr;
use std::time::Duration;

use futures::future::join_all;
use tokio::time::{sleep, timeout};
use ucx_comm::{Endpoint, Tag};

use crate::common::{ANY_PORT, LARGE, assert_echoes, count, echo_server};
use crate::support::{Control, KIB, Link, Role, Runner};
use crate::usage::core_share;

#[test]
fn a_fresh_listener_sleeps() {
    let subject = Role::new(async |_, link: Link| {
        let listener = link.context().listen(ANY_PORT).await.unwrap();
        tokio::select! {
            _ = listener.accept() => unreachable!("nobody connects"),
            () = assert_asleep() => {}
        }
    });
    runner()
        .run(join_all(Link::all().into_iter().map(async |link| subject.spawn(link).join().await)));
}

#[test]
fn a_pending_receive_sleeps() {
    watch_client(Server::Running, async |_, endpoint| {
        tokio::select! {
            _ = endpoint.recv_message() => unreachable!("nothing is sent"),
            () = assert_asleep() => {}
        }
    });
}

#[test]
fn a_process_whose_peer_died_with_data_queued_sleeps() {
    watch_client(Server::StoppedThenKilled, async |parent, endpoint| {
        let _ = timeout(Duration::from_millis(200), flood(endpoint)).await;
        parent.tell(());
        endpoint.closed().await;
        assert_asleep().await;
    });
}

#[test]
fn sends_and_a_close_that_wait_for_a_stopped_peer_sleep() {
    watch_client(Server::Stopped, async |_, endpoint| {
        tokio::select! {
            _ = endpoint.send(Tag(2), vec![0; LARGE]) => unreachable!("the peer is stopped"),
            () = async {
                // The flood is over once a send has to wait.
                let send = || endpoint.send(Tag(1), vec![0; 4 * KIB]);
                while timeout(Duration::from_millis(200), send()).await.is_ok() {}
                tokio::select! {
                    _ = endpoint.close() => unreachable!("the peer is stopped"),
                    () = assert_asleep() => {}
                }
            } => {}
        }
    });
}

async fn flood(endpoint: &Endpoint) {
    while endpoint.send(Tag(1), vec![0; 4 * KIB]).await.is_ok() {}
}

#[derive(Clone, Copy, PartialEq)]
enum Server {
    Running,
    Stopped,
    /// Killed when the client says so.
    StoppedThenKilled,
}

/// Runs `client` in a process of its own for each link, with its server in the given state.
fn watch_client(state: Server, client: impl AsyncFnOnce(&Control, &Endpoint)) {
    let server = echo_server();
    let client = Role::new(async |parent, (link, address): (Link, SocketAddr)| {
        let context = link.builder().close_timeout(Duration::from_secs(600)).build().unwrap();
        let endpoint = context.connect(address).await.unwrap();
        assert_echoes(&endpoint).await;
        parent.tell(());
        parent.hear::<()>().await;
        client(&parent, &endpoint).await;
    });
    runner().run(join_all(Link::all().into_iter().map(async |link| {
        let server = server.spawn((link, ANY_PORT));
        let client = client.spawn((link, server.hear().await));
        client.hear::<()>().await;
        if state != Server::Running {
            server.stop();
        }
        client.tell(());
        if state == Server::StoppedThenKilled {
            client.hear::<()>().await;
            server.kill().await;
        }
        client.join().await;
    })));
}

async fn assert_asleep() {
    // What has just happened may leave some tidying to do.
    sleep(Duration::from_millis(500)).await;
    let share = core_share(sleep(Duration::from_secs(count(2, 30)))).await;
    assert!(share < 0.01, "used {:.1}% of a core", 100.0 * share);
}

fn runner() -> Runner {
    Runner::new().deadline(Duration::from_secs(90))
}
