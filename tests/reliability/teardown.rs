//! Shutting down in the wrong order. `scripts/valgrind` runs these too.
//!
//! Each subject is a child, so that its exit status and its warnings can be checked.

use std::any::Any;
use std::net::SocketAddr;
use std::time::Duration;
use std::{process, thread};

use bytes::Bytes;
use fastrand::Rng;
use futures::poll;
use tokio::runtime::Runtime;
use ucx_comm::{Context, ErrorKind, Foreign, Message, Tag};

use crate::common::{
    ANY_PORT, LARGE, assert_echoes, assert_no_warnings, cancel_after, count, deadline, echo_server,
    message, print_warnings, verify,
};
use crate::support::{Flavor, KIB, Link, MIB, Role, Runner, assert_pattern, assert_pending, fill};

#[test]
fn handles_can_be_dropped_in_any_order() {
    survive(Flavor::CurrentThread, async |link, address| {
        for seed in 0..count(12, 200) {
            let mut rng = Rng::with_seed(seed);
            let mut handles = one_of_each_handle(link.context(), address).await;
            rng.shuffle(&mut handles);
            for handle in handles {
                drop(handle);
                if rng.bool() {
                    tokio::task::yield_now().await;
                }
            }
        }
    });
}

#[test]
fn handles_can_be_dropped_after_their_runtime_and_on_other_threads() {
    survive(Flavor::NoRuntime, async |link, address| {
        for seed in 0..count(4, 50) {
            let runtime = Runtime::new().unwrap();
            let mut handles =
                runtime.block_on(async { one_of_each_handle(link.context(), address).await });
            drop(runtime);
            Rng::with_seed(seed).shuffle(&mut handles);
            thread::scope(|scope| {
                for handle in handles {
                    scope.spawn(move || drop(handle));
                }
            });
        }
    });
}

/// Everything that a user can hold, with operations under way.
async fn one_of_each_handle(context: Context, echo: SocketAddr) -> Vec<Box<dyn Any + Send>> {
    let listener = context.listen(ANY_PORT).await.unwrap();
    let endpoint = context.connect(echo).await.unwrap();
    let (sender, receiver) = endpoint.open_channel(&()).await.unwrap().split();
    let lent = context.shared_pool().alloc(MIB).unwrap().freeze();
    let echoed = async |message: Message| {
        let (sent, incoming) = tokio::join!(endpoint.send_message(message), endpoint.recv_header());
        sent.and(incoming).unwrap()
    };
    let received = echoed(message(1, &[8, MIB]).with_frame(lent.clone())).await.accept().await;
    let undecided = echoed(message(2, &[MIB])).await;

    let (sending, receiving) = (endpoint.clone(), endpoint.clone());
    let mut send = Box::pin(async move { sending.send(Tag(1), vec![0; MIB]).await.is_ok() });
    let mut receive =
        Box::pin(async move { receiving.recv_into(Tag(2), vec![0; MIB]).await.is_ok() });
    assert!(poll!(&mut send).is_pending() && poll!(&mut receive).is_pending());
    vec![
        Box::new(context.host_pool().alloc(KIB).unwrap()),
        Box::new(context),
        Box::new(listener),
        Box::new(endpoint),
        Box::new(sender),
        Box::new(receiver),
        Box::new(lent),
        Box::new(received.unwrap()),
        Box::new(undecided),
        Box::new(send),
        Box::new(receive),
    ]
}

#[test]
fn calls_fail_once_the_runtime_has_gone() {
    survive(Flavor::NoRuntime, async |link, address| {
        let runtime = Runtime::new().unwrap();
        let context = runtime.block_on(async { link.context() });
        let endpoint = runtime.block_on(context.connect(address)).unwrap();
        let mut pending = Box::pin(endpoint.recv(Tag(1)));
        assert!(poll!(&mut pending).is_pending());
        drop(runtime);

        assert_eq!(pending.await.unwrap_err().kind(), ErrorKind::Shutdown);
        assert_eq!(endpoint.send(Tag(1), "late").await.unwrap_err().kind(), ErrorKind::Shutdown);
        assert_eq!(endpoint.close().await.unwrap_err().kind(), ErrorKind::Shutdown);
        assert_eq!(context.connect(address).await.unwrap_err().kind(), ErrorKind::Shutdown);
        assert_eq!(context.listen(ANY_PORT).await.unwrap_err().kind(), ErrorKind::Shutdown);
    });
}

#[test]
fn received_data_outlives_everything_else() {
    survive(Flavor::NoRuntime, async |link, address| {
        let (copied, lent): (Message, Bytes) = Runtime::new().unwrap().block_on(async {
            let context = link.context();
            let endpoint = context.connect(address).await.unwrap();
            let mut lent = context.shared_pool().alloc(MIB).unwrap();
            fill(2, &mut lent);
            endpoint.send_message(message(1, &[8, MIB])).await.unwrap();
            let copied = endpoint.recv_message().await.unwrap();
            let loan = Message::new(&()).unwrap().with_frame(lent.freeze());
            endpoint.send_message(loan).await.unwrap();
            let frame = endpoint.recv_message().await.unwrap().into_frames().remove(0);
            (copied, frame.into_host().unwrap())
        });
        assert_eq!(verify(&copied), 1);
        assert_pattern(&lent, 2, MIB);
    });
}

#[test]
#[expect(unsafe_code)]
fn registered_memory_outlives_a_context_that_was_sending_it() {
    survive(Flavor::NoRuntime, async |link, address| {
        let mut memory = vec![0; MIB];
        // SAFETY: the vector owns the memory, and nothing else touches it.
        let foreign = unsafe { Foreign::host(memory.as_mut_ptr(), memory.len(), memory) };
        Runtime::new().unwrap().block_on(async {
            let context = link.context();
            foreign.register(&context).unwrap();
            let endpoint = context.connect(address).await.unwrap();
            assert_pending(endpoint.send(Tag(1), foreign.clone())).await;
        });
    });
}

#[test]
fn main_can_return_in_the_middle_of_a_transfer() {
    survive(Flavor::MultiThread, async |link, address| {
        start_transfers(link.context(), address).await;
    });
}

#[test]
fn main_can_return_while_a_dedicated_thread_is_transferring() {
    survive(Flavor::CurrentThread, async |link, address| {
        let context = link.builder().dedicated_thread(true).build().unwrap();
        start_transfers(context, address).await;
    });
}

#[test]
fn the_process_can_exit_in_the_middle_of_a_transfer() {
    survive(Flavor::MultiThread, async |link, address| {
        start_transfers(link.context(), address).await;
        process::exit(0);
    });
}

/// Returns with large messages on their way in both directions.
async fn start_transfers(context: Context, echo: SocketAddr) {
    let endpoint = context.connect(echo).await.unwrap();
    let large = message(1, &[LARGE]);
    endpoint.send_message(large.clone()).await.unwrap();
    let incoming = endpoint.recv_header().await.unwrap();
    let both = async { tokio::join!(incoming.accept(), endpoint.send_message(large)) };
    cancel_after(Duration::from_millis(2), both).await;
}

/// Runs `subject` in a child that must exit cleanly and silently, and leave its server unharmed.
fn survive(flavor: Flavor, subject: impl AsyncFnOnce(Link, SocketAddr)) {
    let server = echo_server();
    let subject = Role::on(flavor, async |_, (link, address)| {
        print_warnings();
        subject(link, address).await;
    });
    for link in Link::all() {
        Runner::new().deadline(deadline()).run(async {
            let server = server.spawn((link, ANY_PORT));
            let address = server.hear().await;
            let subject = subject.spawn((link, address));
            subject.join().await;
            assert_no_warnings(&subject);
            assert_echoes(&link.context().connect(address).await.unwrap()).await;
        });
    }
}
