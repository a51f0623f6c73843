//! Gets and puts in which the owner's process takes no part: on one host, and on RDMA.

use ucx_comm::{Access, Grant, HostBuffer, Pages, Ticket};

use crate::support::pages::{gather, region_len, scrambled};
use crate::*;

fn direct() -> Pair {
    Pair::new().only(if Rdma::chosen().is_some() { Link::Rdma } else { Link::SharedMemory })
}

#[test]
fn a_stopped_owner_is_got_from_and_put_to() {
    let (pages, len) = (scrambled(300, 32 * KIB), 300 * 32 * KIB);
    direct().run(
        async |Here { endpoint, peer, .. }| {
            let ticket = peer.hear::<Ticket>().await;
            endpoint.get(&ticket, 0..1, vec![0]).await.unwrap();
            peer.stop();
            let got = endpoint.get(&ticket, .., vec![0; len]).await.unwrap();
            assert!(got == gather(&pattern(1, region_len(&pages)), &pages));
            endpoint.put_with_note(&ticket, .., pattern(2, len), b"done").await.unwrap();
            assert_pattern(&endpoint.get(&ticket, 0..100, vec![0; 100]).await.unwrap(), 2, 100);
            peer.resume();
        },
        async |There { context, endpoint, peer, .. }| {
            let buffer = Pages::new(pattern(1, region_len(&pages)), pages.clone()).unwrap();
            let grant = context.expose(buffer, Access::ReadWrite).unwrap();
            peer.tell(grant.ticket());
            assert_eq!(grant.completed().await.unwrap().bytes(), b"done");
            assert_pattern(&gather(&grant.revoke().await.unwrap().into_inner(), &pages), 2, len);
            assert_eq!(endpoint.stats().served_bytes, 0);
        },
    );
}

/// Puts to each ticket that it hears of until it is refused, and then says so.
async fn keep_putting(There { endpoint, peer, .. }: &There) {
    while let Some(ticket) = peer.hear::<Option<Ticket>>().await {
        let mut put = endpoint.put_with_note(&ticket, .., vec![1; ticket.len()], b"").await;
        while let Ok(data) = put {
            put = endpoint.put(&ticket, .., data).await;
        }
        peer.tell(());
    }
}

/// Stops the peer, at some point in its puts to a new grant.
async fn stop_writer(Here { context, peer, .. }: &Here) -> Grant<HostBuffer> {
    let grant = context.expose(context.host_pool().alloc(4 * MIB).unwrap(), Access::Write).unwrap();
    peer.tell(Some(grant.ticket()));
    grant.completed().await.unwrap();
    tokio::time::sleep(Duration::from_millis(2)).await;
    peer.stop();
    grant
}

/// A writer that was stopped between two of its steps holds nothing up.
async fn let_go(Here { peer, .. }: &Here) {
    peer.resume();
    peer.hear::<()>().await;
}

#[test]
fn memory_that_a_stopped_peer_is_writing_is_withheld_until_it_resumes() {
    direct().run(
        async |here| {
            let error = loop {
                match stop_writer(here).await.revoke_within(Duration::from_millis(300)).await {
                    Ok(_) => let_go(here).await,
                    Err(error) => break error,
                }
            };
            assert_error(&error, ErrorKind::Withheld, &["300ms", "withheld"]);
            assert_eq!(here.context.host_pool().stats().used, 4 * MIB);
            let_go(here).await;
            eventually(|| here.context.host_pool().stats().used == 0).await;
            here.peer.tell(None::<Ticket>);
        },
        keep_putting,
    );
}

#[test]
fn a_revocation_waits_for_a_stopped_writer_until_that_is_killed() {
    direct().run(
        async |here| {
            let revoking = loop {
                let mut revoking = Box::pin(stop_writer(here).await.revoke());
                match tokio::time::timeout(Duration::from_millis(300), &mut revoking).await {
                    Ok(_) => let_go(here).await,
                    Err(_) => break revoking,
                }
            };
            here.peer.kill().await;
            within(patiently(Duration::from_secs(2)), revoking).await.unwrap();
        },
        keep_putting,
    );
}
