//! Lent memory is reused when no process can read it, and never before.

use std::fs;
use std::future::pending;

use serde::{Deserialize, Serialize};

use super::loans::{mapping, recv_bytes, same_host, shared};
use super::*;

const LEN: usize = 4 * MIB;

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
enum Ending {
    Close,
    Abort,
    Exit,
    Kill,
}

/// Overwrites all the memory that the shared pool is willing to hand out again.
fn scribble(context: &Context) {
    let pool = context.shared_pool();
    let count = pool.stats().reserved / LEN + 1;
    let mut buffers: Vec<_> = (0..count).map(|_| pool.alloc(LEN).unwrap()).collect();
    buffers.iter_mut().for_each(|buffer| buffer.fill(0));
}

/// Receives a loan, and holds it until told to check it and let go.
async fn borrow(parent: Control, (): ()) {
    let endpoint = parent.connect(&Link::SharedMemory.context()).await;
    let view = recv_bytes(&endpoint).await;
    parent.tell(mapping(&view).1);
    parent.meet().await;
    assert_pattern(&view, 1, LEN);
    drop(view);
    pending().await
}

#[test]
fn memory_returns_when_the_last_holder_drops_it() {
    same_host().run(
        async |Side { context, endpoint, peer, .. }| {
            let pool = context.shared_pool();
            let kept = endpoint.send(TAG, shared(context, 1, LEN)).await.unwrap();
            peer.meet().await;
            eventually(|| endpoint.stats().loans_outstanding == 0).await;
            assert_eq!(pool.stats().used, LEN);

            drop(endpoint.send(TAG, kept).await.unwrap());
            peer.meet().await;
            assert_eq!((pool.stats().used, endpoint.stats().loans_outstanding), (LEN, 1));
            scribble(context);
            peer.meet().await;
            eventually(|| pool.stats().used == 0).await;
        },
        async |Side { endpoint, peer, .. }| {
            drop(recv_bytes(endpoint).await);
            peer.meet().await;
            let part = recv_bytes(endpoint).await.slice(..100);
            peer.meet().await;
            peer.meet().await;
            assert_pattern(&part, 1, 100);
        },
    );
}

#[test]
fn one_buffer_is_lent_to_three_peers_and_returns_after_the_last() {
    let borrower = Role::new(borrow);
    run(async {
        let context = Link::SharedMemory.context();
        let bytes = shared(&context, 1, LEN);
        let mut loans = Vec::new();
        for _ in 0..3 {
            let peer = borrower.spawn(());
            let endpoint = peer.accept(&context).await;
            endpoint.send(TAG, bytes.clone()).await.unwrap();
            assert_eq!(peer.try_hear().await, Some(mapping(&bytes).1));
            loans.push((peer, endpoint));
        }
        drop(bytes);
        assert_eq!(context.shared_pool().stats().peak_used, LEN);

        for (peer, endpoint) in &loans {
            assert_eq!(context.shared_pool().stats().used, LEN);
            scribble(&context);
            peer.meet().await;
            eventually(|| endpoint.stats().loans_outstanding == 0).await;
        }
        assert_eq!(context.shared_pool().stats().used, 0);
    });
}

#[test]
fn a_view_outlives_its_sender_however_that_ends() {
    let lender = Role::new(async |parent, ending: Ending| {
        let context = Link::SharedMemory.context();
        let endpoint = parent.connect(&context).await;
        endpoint.send(TAG, shared(&context, 1, LEN)).await.unwrap();
        assert_eq!(endpoint.stats().lent_bytes as usize, LEN);
        parent.meet().await;
        match ending {
            Ending::Close => endpoint.close().await.unwrap(),
            Ending::Abort => endpoint.abort(),
            Ending::Exit => return,
            Ending::Kill => pending().await,
        }
        drop(endpoint);
        parent.meet().await;
        scribble(&context);
        context.shared_pool().trim();
    });
    for ending in [Ending::Close, Ending::Abort, Ending::Exit, Ending::Kill] {
        let view = run(async {
            let peer = lender.spawn(ending);
            let endpoint = peer.accept(&Link::SharedMemory.context()).await;
            let view = recv_bytes(&endpoint).await;
            peer.meet().await;
            if ending == Ending::Kill {
                peer.kill().await;
            }
            endpoint.closed().await;
            peer.tell(());
            peer.status().await;
            view
        });
        // The receiver's own context and runtime have gone too.
        assert_pattern(&view, 1, LEN);
    }
}

#[test]
fn an_unread_loan_outlives_its_sender() {
    same_host().run(
        async |Side { endpoint, peer, .. }| {
            endpoint.probe(TAG).await.unwrap();
            peer.kill().await;
            endpoint.closed().await;
            assert_pattern(&recv_bytes(endpoint).await, 1, LEN);
        },
        async |Side { context, endpoint, .. }| {
            endpoint.send(TAG, shared(context, 1, LEN)).await.unwrap();
            pending().await
        },
    );
}

#[test]
fn a_view_outlives_the_receivers_context_and_is_then_returned() {
    let borrower = Role::on(Flavor::NoRuntime, async |parent, ()| {
        let view = thread_with_runtime(async {
            recv_bytes(&parent.connect(&Link::SharedMemory.context()).await).await
        });
        parent.meet().await;
        parent.meet().await;
        assert_pattern(&view, 1, LEN);
        drop(view);
        pending().await
    });
    run(async {
        let context = Link::SharedMemory.context();
        let peer = borrower.spawn(());
        let endpoint = peer.accept(&context).await;
        endpoint.send(TAG, shared(&context, 1, LEN)).await.unwrap();
        peer.meet().await;
        endpoint.closed().await;
        drop(endpoint);
        assert_eq!(context.shared_pool().stats().used, LEN);
        scribble(&context);
        peer.meet().await;
        eventually(|| context.shared_pool().stats().used == 0).await;
        assert!(peer.is_running());
    });
}

fn thread_with_runtime<T: Send>(future: impl Future<Output = T> + Send) -> T {
    std::thread::scope(|scope| scope.spawn(|| Flavor::CurrentThread.block_on(future)).join())
        .unwrap()
}

#[test]
fn a_dead_receivers_loans_are_recovered_read_or_not() {
    let borrower = Role::new(borrow);
    run(async {
        let context = Link::SharedMemory.context();
        let peer = borrower.spawn(());
        let endpoint = peer.accept(&context).await;
        for seed in 1..4 {
            endpoint.send(TAG, shared(&context, seed, LEN)).await.unwrap();
        }
        peer.hear::<(u64, usize)>().await;
        assert_eq!(endpoint.stats().loans_outstanding, 3);
        peer.kill().await;
        eventually(|| context.shared_pool().stats().used == 0).await;
        assert_eq!(endpoint.stats().loans_outstanding, 0);
    });
}

#[test]
fn a_stopped_receiver_keeps_its_loan_after_the_connection_is_given_up() {
    let borrower = Role::new(borrow);
    run(async {
        let context = Link::SharedMemory.context();
        let peer = borrower.spawn(());
        let endpoint = peer.accept(&context).await;
        endpoint.send(TAG, shared(&context, 1, LEN)).await.unwrap();
        peer.hear::<(u64, usize)>().await;
        peer.stop();
        endpoint.abort();
        drop(endpoint);
        scribble(&context);
        peer.resume();
        peer.meet().await;
        eventually(|| context.shared_pool().stats().used == 0).await;
        assert!(peer.is_running());
    });
}

#[test]
fn no_segment_is_left_when_both_sides_are_killed() {
    let lender = Role::new(async |parent, ()| {
        let context = Link::SharedMemory.context();
        let endpoint = parent.accept(&context).await;
        endpoint.send(TAG, shared(&context, 1, LEN)).await.unwrap();
        pending().await
    });
    let borrower = Role::new(borrow);
    run(async {
        let peers = [lender.spawn(()), borrower.spawn(())];
        peers[1].tell(peers[0].hear::<String>().await);
        peers[1].hear::<(u64, usize)>().await;

        for peer in &peers {
            // The kernel frees a segment that has no name once nothing maps it.
            let maps = fs::read_to_string(format!("/proc/{}/maps", peer.id())).unwrap();
            let segments: Vec<_> = maps.lines().filter(|line| line.contains("w-s ")).collect();
            assert!(!segments.is_empty());
            assert!(segments.iter().all(|line| line.ends_with("(deleted)")), "{segments:#?}");
        }
        join_all(peers.iter().map(Peer::kill)).await;

        let system_v = fs::read_to_string("/proc/sysvipc/shm").unwrap();
        for creator in system_v.lines().filter_map(|line| line.split_whitespace().nth(4)) {
            assert!(peers.iter().all(|peer| peer.id().to_string() != creator), "{system_v}");
        }
    });
}
