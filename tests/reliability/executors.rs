//! Another executor inside a tokio task, which keeps tokio's scheduler from running until it is done.

use std::net::SocketAddr;

use futures::executor::block_on;
use futures::future::poll_fn;
use futures::{SinkExt, StreamExt};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::task::coop;
use ucx_comm::{Context, Tag};

use crate::common::{ANY_PORT, assert_echoes, echo_server, message, round_trip, verify};
use crate::support::{Flavor, KIB, Link, MIB, Pair, Role, Side, pattern, run};

#[test]
fn small_sends_go_on_with_the_drivers_own_runtime_blocked() {
    const COUNT: usize = 2000;
    Pair::new().run(
        async |Side { endpoint, .. }| {
            for _ in 0..COUNT {
                assert_eq!(endpoint.recv(Tag(1)).await.unwrap().len(), 8);
            }
        },
        async |Side { endpoint, .. }| {
            let endpoint = endpoint.clone();
            let sends = async move {
                for _ in 0..COUNT {
                    block_on(endpoint.send(Tag(1), "8 bytes.")).unwrap();
                }
            };
            tokio::spawn(sends).await.unwrap();
        },
    );
}

#[test]
fn every_operation_finishes_in_a_task_that_has_spent_its_budget() {
    let server = echo_server();
    let subject = Role::on(Flavor::NoRuntime, async |_, (link, echo): (Link, SocketAddr)| {
        for flavor in [Flavor::CurrentThread, Flavor::MultiThread] {
            let context = link.context();
            let blocking = async move {
                spend_budget().await;
                block_on(every_operation(context, echo));
            };
            let task = async { tokio::spawn(blocking).await.unwrap() };
            std::thread::spawn(move || flavor.block_on(task)).join().unwrap();
        }
    });
    for link in Link::all() {
        run(async {
            let server = server.spawn((link, ANY_PORT));
            subject.spawn((link, server.hear().await)).join().await;
        });
    }
}

async fn spend_budget() {
    while coop::has_budget_remaining() {
        poll_fn(|cx| coop::poll_proceed(cx).map(|proceed| proceed.made_progress())).await;
    }
}

async fn every_operation(context: Context, echo: SocketAddr) {
    let echoing = context.connect(format!("localhost:{}", echo.port())).await.unwrap();
    assert_echoes(&echoing).await;
    for seed in 0..500 {
        round_trip(&echoing, seed, &[8]).await.unwrap();
    }
    echoing.close().await.unwrap();

    let listener = context.listen(ANY_PORT).await.unwrap();
    let (client, server) =
        futures::try_join!(context.connect(listener.local_addr()), listener.accept()).unwrap();

    // Long enough to be copied in several steps, between processes and then out of the loan.
    let len = 9 * MIB;
    let lent = context.shared_pool().alloc(len).unwrap().freeze();
    for bytes in [pattern(1, len).into(), lent] {
        let receive = async {
            let mut incoming = server.recv_header().await?;
            let _lease = incoming.place_into(0, vec![1; len])?;
            incoming.accept().await
        };
        let send = client.send_message(message(1, &[]).with_frame(bytes.clone()));
        let ((), received) = futures::try_join!(send, receive).unwrap();
        assert!(received.frames()[0].as_host().unwrap() == &bytes);
    }

    let mut ours = client.open_channel(&()).await.unwrap();
    let mut theirs = server.accept_channel().await.unwrap();
    for (seed, len) in (0..).zip([8, 100 * KIB, 4 * MIB]) {
        let (sent, received) = futures::join!(ours.send(message(seed, &[len])), theirs.next());
        assert_eq!(verify(&sent.and(received.unwrap()).unwrap()), seed);
    }
    let (mut ours, mut theirs) = (ours.into_byte_stream(), theirs.into_byte_stream());
    let (sent, mut received) = (pattern(2, 8 * MIB), vec![0; 8 * MIB]);
    futures::try_join!(ours.write_all(&sent), theirs.read_exact(&mut received)).unwrap();
    assert!(sent == received);

    client.close().await.unwrap();
    drop((echoing, listener, client, server, ours, theirs));
    context.wait_idle().await;
}
