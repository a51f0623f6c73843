//! A child that is forked without `exec` inherits handles that do nothing.

use std::net::SocketAddr;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::atomic::{AtomicBool, Ordering};
use std::{process, thread};

use bytes::Bytes;
use futures::future::BoxFuture;
use futures::{FutureExt, SinkExt, StreamExt};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::runtime::{Builder, Runtime};
use ucx_comm::{
    ByteStream, Channel, Context, Endpoint, Error, ErrorKind, HostBuffer, Incoming, Listener,
    Message, Tag,
};

use crate::common::{ANY_PORT, assert_echoes, echo_server, message, round_trip, verify};
use crate::support::{
    Flavor, KIB, Link, MIB, Pair, Role, Side, assert_error, assert_pattern, fill, run,
};

/// Runs `child` in a fork, which then exits as a program does, and waits for that.
#[expect(unsafe_code)]
#[track_caller]
fn in_fork(child: impl FnOnce()) {
    // SAFETY: glibc's allocator works in a child, which is all that it needs besides the subject.
    let pid = unsafe { libc::fork() };
    if pid == 0 {
        // SAFETY: this takes an integer. It ends a child that hangs.
        unsafe { libc::alarm(20) };
        process::exit(catch_unwind(AssertUnwindSafe(child)).is_err().into());
    }
    let mut status = 0;
    // SAFETY: the status is written to a live integer.
    assert_eq!(unsafe { libc::waitpid(pid, &mut status, 0) }, pid);
    assert_eq!(status, 0, "the forked child failed");
}

fn runtime() -> Runtime {
    Builder::new_current_thread().enable_all().build().unwrap()
}

/// Runs `subject` in a process of its own, with no runtime, against an echo server on each link.
fn with_server(subject: fn(Link, SocketAddr)) {
    let server = echo_server();
    let subject = Role::on(Flavor::NoRuntime, async |_, (link, address)| subject(link, address));
    for link in Link::all() {
        run(async {
            let server = server.spawn((link, ANY_PORT));
            subject.spawn((link, server.hear().await)).join().await;
        });
    }
}

struct Handles {
    context: Context,
    listener: Listener,
    endpoint: Endpoint,
    channel: Channel,
    stream: ByteStream,
    undecided: Incoming,
    receive: BoxFuture<'static, Result<(), Error>>,
    buffer: HostBuffer,
}

impl Handles {
    async fn new(context: Context, echo: SocketAddr) -> Self {
        let endpoint = context.connect(echo).await.unwrap();
        let (sent, undecided) =
            tokio::join!(endpoint.send_message(message(1, &[MIB])), endpoint.recv_header());
        let receiving = endpoint.clone();
        let mut receive = async move { receiving.recv(Tag(1)).await.map(drop) }.boxed();
        assert!(futures::poll!(&mut receive).is_pending());
        let mut buffer = context.shared_pool().alloc(MIB).unwrap();
        fill(2, &mut buffer);
        Self {
            listener: context.listen(ANY_PORT).await.unwrap(),
            channel: endpoint.open_channel(&()).await.unwrap(),
            stream: endpoint.open_channel(&()).await.unwrap().into_byte_stream(),
            undecided: sent.and(undecided).unwrap(),
            context,
            endpoint,
            receive,
            buffer,
        }
    }

    async fn assert_working(self) {
        assert_pattern(&self.buffer, 2, MIB);
        assert_eq!(verify(&self.undecided.accept().await.unwrap()), 1);
        assert_echoes(&self.endpoint).await;
        self.channel.send_message(message(3, &[8])).await.unwrap();
        let (client, server) =
            tokio::join!(self.context.connect(self.listener.local_addr()), self.listener.accept());
        let (client, server) = (client.unwrap(), server.unwrap());
        client.send(Tag(1), "hello").await.unwrap();
        assert_eq!(server.recv(Tag(1)).await.unwrap().len(), 5);
        self.endpoint.close().await.unwrap();
    }

    fn assert_inert(self) {
        #[track_caller]
        fn refused<T, E: Into<Error>>(call: impl Future<Output = Result<T, E>>) {
            let error = call.now_or_never().expect("it waited").err().expect("it worked").into();
            assert_error(&error, ErrorKind::Shutdown, &["fork", "exec"]);
        }
        let Self { context, mut listener, endpoint, mut channel, mut stream, mut buffer, .. } =
            self;
        buffer.fill(0);
        refused(self.receive);
        refused(self.undecided.accept());
        refused(async { Context::new() });
        refused(context.listen(ANY_PORT));
        refused(context.connect(listener.local_addr()));
        refused(async { context.host_pool().alloc(8) });
        refused(async { context.shared_pool().alloc(8) });
        refused(async { context.device_pool() });
        context.shared_pool().trim();
        context.wait_idle().now_or_never().unwrap();
        assert_eq!(context.stats().sent.host_messages + endpoint.stats().sent.host_messages, 0);
        refused(listener.accept());
        refused(listener.next().map(Option::unwrap));
        for len in [8, 100 * KIB, 4 * MIB] {
            refused(endpoint.send(Tag(1), vec![0; len]));
            refused(endpoint.send_message(message(4, &[len])));
            refused(channel.send(message(4, &[len])));
        }
        refused(endpoint.send(Tag(1), buffer.freeze()));
        refused(endpoint.recv(Tag(1)));
        refused(endpoint.recv_into(Tag(1), vec![0; 8]));
        refused(endpoint.probe(Tag(1)));
        refused(async { endpoint.try_probe(Tag(1)) });
        refused(endpoint.recv_into_until(Tag(1), vec![0; 8], std::future::pending::<()>()));
        endpoint.discard(Tag(1));
        refused(endpoint.open_channel_when_ready(&()));
        refused(endpoint.recv_message());
        refused(endpoint.open_channel(&()));
        refused(endpoint.accept_channel());
        refused(channel.recv_message());
        refused(channel.stopped().map(Err::<(), _>));
        stream.write(&[0; 16 * KIB]).now_or_never().unwrap().unwrap_err();
        stream.read(&mut [0]).now_or_never().unwrap().unwrap_err();
        channel.reset("by the child");
        endpoint.abort();
        refused(endpoint.close());
        refused(endpoint.closed().map(Err::<(), _>));
        assert!(endpoint.is_closed());
    }
}

#[test]
fn a_child_can_drop_everything_and_return_from_main() {
    with_server(|link, echo| {
        for dedicated in [false, true] {
            let runtime = runtime();
            let context =
                runtime.block_on(async { link.builder().dedicated_thread(dedicated).build() });
            let handles = runtime.block_on(Handles::new(context.unwrap(), echo));
            let mut all = Some((handles, runtime));
            in_fork(|| all = None);
            let (handles, runtime) = all.unwrap();
            runtime.block_on(handles.assert_working());
        }
    });
}

#[test]
fn calls_in_a_child_fail_whatever_locks_other_threads_held() {
    with_server(|link, echo| {
        let (context, runtime) = (link.context(), runtime());
        let mut handles = Some(runtime.block_on(Handles::new(context.clone(), echo)));
        let endpoint = handles.as_ref().unwrap().endpoint.clone();
        let busy = runtime.block_on(context.connect(echo)).unwrap();
        let done = AtomicBool::new(false);
        thread::scope(|scope| {
            scope.spawn(|| {
                while !done.load(Ordering::Relaxed) {
                    futures::executor::block_on(round_trip(&busy, 5, &[100 * KIB])).unwrap();
                    for _ in 0..100 {
                        drop((context.shared_pool().alloc(8), context.host_pool().alloc(8)));
                        let _ = (context.stats(), endpoint.try_probe(Tag(2)));
                    }
                }
            });
            for _ in 0..30 {
                in_fork(|| handles.take().unwrap().assert_inert());
            }
            done.store(true, Ordering::Relaxed);
        });
        runtime.block_on(handles.unwrap().assert_working());
    });
}

#[test]
fn a_child_that_drops_a_borrowed_frame_does_not_return_it() {
    Pair::new().only(Link::SharedMemory).run(
        async |Side { context, endpoint, peer, .. }| {
            let mut lent = context.shared_pool().alloc(MIB).unwrap();
            fill(1, &mut lent);
            endpoint.send_message(Message::default().with_frame(lent.freeze())).await.unwrap();
            peer.meet().await;
            assert_eq!(endpoint.stats().loans_outstanding, 1);
            context.shared_pool().alloc(MIB).unwrap().fill(0);
            peer.meet().await;
        },
        async |Side { endpoint, peer, .. }| {
            let frame = endpoint.recv_message().await.unwrap().into_frames().remove(0);
            let mut view: Option<Bytes> = frame.into_host();
            in_fork(|| assert_pattern(&view.take().unwrap(), 1, MIB));
            peer.meet().await;
            peer.meet().await;
            assert_pattern(&view.unwrap(), 1, MIB);
        },
    );
}

#[test]
fn a_child_can_build_a_context_if_its_parent_has_none_left() {
    with_server(|link, echo| {
        let connect_and_echo = || {
            runtime().block_on(async {
                let endpoint = link.context().connect(echo).await.unwrap();
                assert_echoes(&endpoint).await;
                endpoint.close().await.unwrap();
            });
        };
        connect_and_echo();
        in_fork(connect_and_echo);
        connect_and_echo();
    });
}
