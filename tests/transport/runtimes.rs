//! Either flavour of tokio runtime, or none.

use std::fmt::Debug;
use std::thread;

use rustix::thread::{CpuSet, sched_getaffinity, sched_setaffinity};
use ucx_comm::{ByteStream, Channel, ChannelReceiver, ChannelSender, HostPool, Incoming, Listener};

use super::*;

#[test]
fn current_thread_runtime() {
    Pair::new().flavor(Flavor::CurrentThread).run(ask, answer);
}

#[test]
fn multi_thread_runtime() {
    Pair::new().flavor(Flavor::MultiThread).run(ask, answer);
}

#[test]
fn no_runtime() {
    Pair::new().flavor(Flavor::NoRuntime).run(ask, answer);
}

#[test]
fn dedicated_thread() {
    Pair::new().configure(|builder| builder.dedicated_thread(true)).run(ask, answer);
}

#[test]
fn no_spinning() {
    Pair::new().configure(|builder| builder.spin(Duration::ZERO)).run(ask, answer);
}

async fn ask(Side { endpoint, .. }: &Here) {
    let mut channel = endpoint.open_channel(&()).await.unwrap();
    for (seed, len) in (0..30).zip(PATHS.into_iter().cycle()) {
        endpoint.send(TAG, pattern(seed, len)).await.unwrap();
        assert_message(&channel.recv_message().await.unwrap().unwrap(), seed, &[len]);
    }
    endpoint.close().await.unwrap();
}

async fn answer(Side { endpoint, .. }: &There) {
    let channel = endpoint.accept_channel().await.unwrap();
    for (seed, len) in (0..30).zip(PATHS.into_iter().cycle()) {
        assert_frame(&endpoint.recv(TAG).await.unwrap(), seed, len);
        channel.send_message(message(seed, &[len])).await.unwrap();
    }
    assert_eq!(endpoint.closed().await.kind(), ErrorKind::Closed);
}

/// Whichever side finishes its handshake first no longer answers the other.
#[test]
fn connecting_does_not_need_the_driver_of_a_peer_that_has_connected() {
    const ROUNDS: usize = 4;
    // On one core, the side that is woken overtakes the one that woke it.
    let share_a_core = || {
        let (allowed, mut first) = (sched_getaffinity(None).unwrap(), CpuSet::new());
        first.set((0..).find(|&core| allowed.is_set(core)).unwrap());
        sched_setaffinity(None, &first).unwrap();
    };
    pair(
        async |Side { context, peer, .. }| {
            share_a_core();
            for _ in 0..ROUNDS {
                let endpoint = peer.accept(context).await;
                futures::executor::block_on(peer.meet());
                assert_eq!(endpoint.recv(TAG).await.unwrap().as_host().unwrap(), "hello");
            }
        },
        async |Side { context, peer, .. }| {
            share_a_core();
            for _ in 0..ROUNDS {
                let endpoint = peer.connect(context).await;
                futures::executor::block_on(peer.meet());
                endpoint.send(TAG, "hello").await.unwrap();
                assert_eq!(endpoint.closed().await.kind(), ErrorKind::Closed);
            }
        },
    );
}

#[test]
fn a_dedicated_thread_works_while_the_runtime_is_blocked() {
    Pair::new().configure_here(|builder| builder.dedicated_thread(true)).run(
        // `close` needs the peer's driver to answer.
        async |here| futures::executor::block_on(here.peer.meet()),
        async |there| {
            there.endpoint.close().await.unwrap();
            there.peer.meet().await;
        },
    );
}

#[test]
fn an_endpoint_works_from_other_threads_and_runtimes() {
    pair(
        async |Side { endpoint, peer, .. }| {
            let endpoint = endpoint.clone();
            let user = thread::spawn(move || {
                for flavor in [Flavor::NoRuntime, Flavor::CurrentThread, Flavor::MultiThread] {
                    flavor.block_on(assert_usable(&endpoint));
                }
            });
            peer.meet().await;
            tokio::task::spawn_blocking(|| user.join().unwrap()).await.unwrap();
        },
        async |Side { endpoint, peer, .. }| {
            for _ in 0..3 {
                assert_usable(endpoint).await;
            }
            peer.meet().await;
        },
    );
}

#[test]
fn calls_fail_once_the_drivers_runtime_has_gone() {
    let idle = Role::new(async |parent, link: Link| {
        let _endpoint = parent.connect(&link.context()).await;
        parent.meet().await;
    });
    for link in Link::all() {
        let (_peer, endpoint) = run(async {
            let peer = idle.spawn(link);
            let endpoint = peer.accept(&link.context()).await;
            (peer, endpoint)
        });
        run(async {
            assert_error(&endpoint.recv(TAG).await.unwrap_err(), ErrorKind::Shutdown, &["runtime"]);
        });
    }
}

/// Checked by the compiler.
const _: fn(Context, Listener, Endpoint, Channel, Incoming, Message) =
    |context, listener, endpoint, mut channel, incoming, message| {
        fn handle<T: Send + Sync + Debug + 'static>() {}
        fn shared<T: Clone + Send + Sync + Debug + 'static>() {}
        fn send(_: impl Future + Send) {}

        shared::<(Context, Listener, Endpoint, ChannelSender, HostPool, Message, Frame, Error)>();
        handle::<(Channel, ChannelReceiver, ByteStream, Incoming)>();
        send(context.listen(LOOPBACK));
        send(context.connect(LOOPBACK));
        send(listener.accept());
        send(endpoint.send(TAG, Bytes::new()));
        send(endpoint.recv(TAG));
        send(endpoint.recv_into(TAG, Vec::new()));
        send(endpoint.probe(TAG));
        send(endpoint.send_message(message));
        send(endpoint.recv_message());
        send(endpoint.recv_header());
        send(endpoint.open_channel(&()));
        send(endpoint.accept_channel());
        send(endpoint.close());
        send(endpoint.closed());
        send(channel.recv_message());
        send(incoming.accept());
    };

/// The runtime drops its tasks in no order, while its other threads may still run some.
#[test]
fn calls_under_way_at_both_ends_fail_with_shutdown_when_the_runtime_is_dropped() {
    type Call = futures::future::BoxFuture<'static, Result<(), Error>>;

    fn calls(endpoint: Endpoint) -> [Call; 3] {
        let [sender, receiver, idle] = [endpoint.clone(), endpoint.clone(), endpoint];
        let large = Bytes::from(vec![1; 2 * MIB]);
        [
            Box::pin(async move {
                loop {
                    sender.send(TAG, large.clone()).await?;
                }
            }),
            Box::pin(async move {
                loop {
                    receiver.recv(TAG).await?;
                }
            }),
            Box::pin(async move { idle.recv(Tag(8)).await.map(drop) }),
        ]
    }

    for link in Link::all() {
        Runner::new().flavor(Flavor::NoRuntime).run(async {
            for round in 0..count(30, 600) {
                let mut builder = tokio::runtime::Builder::new_multi_thread();
                let runtime = builder.worker_threads(4).enable_all().build().unwrap();
                let ends = runtime.block_on(async {
                    let (server, client) = (link.context(), link.context());
                    let listener = server.listen(LOOPBACK).await.unwrap();
                    tokio::try_join!(listener.accept(), client.connect(listener.local_addr()))
                });
                let calls = <[_; 2]>::from(ends.unwrap()).into_iter().flat_map(calls);
                let dropper = std::thread::spawn(move || {
                    std::thread::sleep(Duration::from_micros(100 * (round % 30)));
                    drop(runtime);
                });
                for outcome in join_all(calls).await {
                    assert_error(&outcome.unwrap_err(), ErrorKind::Shutdown, &["runtime"]);
                }
                dropper.join().unwrap();
            }
        });
    }
}

/// A waker may own its task, whose destructor may use the connection.
#[test]
fn a_waker_is_not_dropped_under_the_lock() {
    struct Task(Endpoint, std::sync::mpsc::Sender<bool>);
    impl std::task::Wake for Task {
        fn wake(self: std::sync::Arc<Self>) {}
    }
    impl Drop for Task {
        fn drop(&mut self) {
            let (endpoint, (done, finished)) = (self.0.clone(), std::sync::mpsc::channel());
            std::thread::spawn(move || done.send(endpoint.stats()).is_ok());
            self.1.send(finished.recv_timeout(Duration::from_secs(10)).is_ok()).unwrap();
        }
    }
    pair(
        async |Side { endpoint, .. }| {
            let (report, was_unlocked) = std::sync::mpsc::channel();
            let waker = std::sync::Arc::new(Task(endpoint.clone(), report)).into();
            // It never yields first, so only its queue keeps the waker.
            let mut closed = Box::pin(endpoint.closed());
            assert!(closed.as_mut().poll(&mut std::task::Context::from_waker(&waker)).is_pending());
            drop(waker);
            drop(closed);
            assert_eq!(was_unlocked.try_recv(), Ok(true));
        },
        async |_| {},
    );
}
