//! Transfers that are cut short while the peer can still reach their memory. `scripts/valgrind` runs
//! these too.

use std::fs;
use std::pin::pin;

use futures::poll;

use ucx_comm::{ErrorKind, Tag};

use crate::common::{ANY_PORT, LARGE, deadline};
use crate::support::{
    KIB, Link, MIB, Pair, Peer, Role, Runner, assert_usable, eventually, pattern,
};

const TAG: Tag = Tag(1);

fn local() -> Pair {
    Pair::new().only(Link::SharedMemory).deadline(deadline())
}

/// What follows this, up to the next yield, runs before the process can learn of anything new.
#[expect(unsafe_code)]
fn stop_self() {
    // SAFETY: this touches no memory. Unlike `kill`, it stops this thread before it returns.
    assert_eq!(unsafe { libc::raise(libc::SIGSTOP) }, 0);
}

async fn stopped(peer: &Peer) {
    let status = format!("/proc/{}/status", peer.id());
    eventually(|| fs::read_to_string(&status).unwrap().contains("State:\tT")).await;
}

#[test]
fn a_sender_cannot_write_to_the_buffer_of_an_aborted_receive() {
    local().run(
        async |here| {
            assert_usable(&here.endpoint).await;
            here.peer.meet().await;
            stopped(&here.peer).await;
            here.endpoint.probe(TAG).await.unwrap();
            let mut receive = pin!(here.endpoint.recv_into(TAG, vec![0; MIB]));
            for _ in 0..2 {
                assert!(poll!(&mut receive).is_pending());
            }
            here.endpoint.abort();
            let mut buffer = receive.await.map(drop).unwrap_err().into_buffer().unwrap();
            buffer.fill(0xca);

            here.peer.resume();
            here.peer.hear::<()>().await;
            assert!(buffer.iter().all(|&byte| byte == 0xca), "the buffer was written to");
        },
        async |there| {
            assert_usable(&there.endpoint).await;
            there.peer.meet().await;
            let mut send = pin!(there.endpoint.send(TAG, pattern(1, MIB)));
            assert!(poll!(&mut send).is_pending());
            stop_self();
            assert_eq!(send.await.map(drop).unwrap_err().kind(), ErrorKind::ConnectionLost);
            there.peer.tell(());
        },
    );
}

#[test]
fn a_receiver_does_not_take_what_it_reads_from_an_aborted_send() {
    // With no room for an eager message, the receiver reads all of this one by itself.
    local().configure(|builder| builder.max_unread(32 * KIB)).run(
        async |here| {
            let mut send = pin!(here.endpoint.send(TAG, pattern(1, 64 * KIB)));
            assert!(poll!(&mut send).is_pending());
            stopped(&here.peer).await;
            here.endpoint.abort();
            let mut buffer = send.await.map(drop).unwrap_err().into_buffer().unwrap();
            buffer.fill(0xca);

            here.peer.resume();
            here.peer.hear::<()>().await;
        },
        async |there| {
            there.endpoint.probe(TAG).await.unwrap();
            stop_self();
            assert_eq!(
                there.endpoint.recv(TAG).await.unwrap_err().kind(),
                ErrorKind::ConnectionLost
            );
            there.peer.tell(());
        },
    );
}

/// A signal takes effect when a system call returns, so the sender is often stopped in mid-write.
#[test]
fn a_buffer_that_a_stopped_sender_was_writing_to_is_freed_once_it_dies() {
    let sender = Role::new(async |parent, ()| {
        let endpoint = parent.connect(&Link::SharedMemory.context()).await;
        let mut buffer = vec![1; LARGE];
        loop {
            buffer = endpoint.send(TAG, buffer).await.unwrap();
        }
    });
    Runner::new().deadline(deadline()).run(async {
        let context = Link::SharedMemory.context();
        let sender = sender.spawn(());
        let endpoint = sender.accept(&context).await;
        endpoint.probe(TAG).await.unwrap();
        let receive = async {
            loop {
                if let Err(error) = endpoint.recv(TAG).await {
                    break error.kind();
                }
            }
        };
        let interrupt = async {
            eventually(|| endpoint.stats().direct_bytes > 0).await;
            sender.stop();
            endpoint.abort();
        };
        assert_eq!(tokio::join!(receive, interrupt).0, ErrorKind::Aborted);
        sender.kill().await;
        drop(endpoint);
        eventually(|| context.host_pool().stats().used == 0).await;
    });
}

/// UCX has no cache under valgrind, nor wherever its memory hooks fail.
#[test]
fn ucx_needs_no_registration_cache_to_cut_a_transfer_short() {
    let subject = Role::new(async |_, link: Link| {
        let context = link.context();
        let listener = context.listen(ANY_PORT).await.unwrap();
        let (a, b) =
            tokio::try_join!(context.connect(listener.local_addr()), listener.accept()).unwrap();
        let mut send = pin!(a.send(TAG, vec![1; LARGE]));
        assert!(poll!(&mut send).is_pending());
        b.probe(TAG).await.unwrap();
        let mut receive = pin!(b.recv(TAG));
        assert!(poll!(&mut receive).is_pending());
        a.abort();
        assert_eq!(send.await.map(drop).unwrap_err().kind(), ErrorKind::Aborted);
        assert_eq!(receive.await.unwrap_err().kind(), ErrorKind::ConnectionLost);
    });
    let subject = subject.env("UCX_RCACHE_ENABLE", "n").env("UCX_TLS", "^cma");
    for link in Link::all() {
        Runner::new().deadline(deadline()).run(async { subject.spawn(link).join().await });
    }
}
