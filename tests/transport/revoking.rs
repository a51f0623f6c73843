//! What a revocation promises, on every path.

use ucx_comm::{Access, Ticket};

use crate::*;

const CANARY: u8 = 0xca;

#[test]
fn nothing_gets_past_a_revocation_under_fire() {
    const LEN: usize = 48 * KIB;
    let rounds = if Rdma::chosen().is_some() { 100 } else { 10_000 };
    Pair::new().deadline(patiently(Duration::from_secs(240))).run(
        async |Here { context, endpoint, .. }| {
            let (mut buffer, canary) = (vec![0; LEN], vec![CANARY; LEN]);
            for _ in 0..rounds {
                buffer.fill(1);
                let grant = context.expose(buffer, Access::ReadWrite).unwrap();
                endpoint.send(TAG, grant.ticket().to_bytes()).await.unwrap();
                grant.completed().await.unwrap();
                buffer = grant.revoke().await.unwrap();
                buffer.copy_from_slice(&canary);
                // The peer goes on until it is refused.
                endpoint.recv(TAG).await.unwrap();
                assert!(buffer == canary, "a put came after the revocation");
            }
        },
        async |There { endpoint, .. }| {
            let ones = Bytes::from(vec![1; LEN]);
            for _ in 0..rounds {
                let ticket = endpoint.recv(TAG).await.unwrap();
                let ticket = &Ticket::from_bytes(ticket.as_host().unwrap()).unwrap();
                let puts = async {
                    let mut put = endpoint.put_with_note(ticket, .., ones.clone(), b"").await;
                    while let Ok(ones) = put {
                        put = endpoint.put(ticket, .., ones).await;
                    }
                    put.unwrap_err().kind()
                };
                let gets = async {
                    loop {
                        match endpoint.get(ticket, .., vec![0; LEN]).await {
                            Ok(got) => assert!(got == ones, "a get holds what came later"),
                            Err(error) => break error.kind(),
                        }
                    }
                };
                assert_eq!(join!(puts, gets), (ErrorKind::Revoked, ErrorKind::Revoked));
                endpoint.send(TAG, "refused").await.unwrap();
            }
        },
    );
}

#[test]
fn a_dropped_grant_frees_its_buffer_and_a_forgotten_one_stays_exposed() {
    pair(
        async |Here { context, peer, .. }| {
            let pool = context.host_pool();
            let dropped = context.expose(pool.alloc(MIB).unwrap(), Access::Write).unwrap();
            let forgotten = context.expose(pattern(1, MIB), Access::Read).unwrap();
            peer.tell([dropped.ticket(), forgotten.ticket()]);
            std::mem::forget(forgotten);
            dropped.completed().await.unwrap();
            drop(dropped);
            eventually(|| pool.stats().used == 0).await;
        },
        async |There { endpoint, peer, .. }| {
            let [dropped, forgotten] = peer.hear::<[Ticket; 2]>().await;
            let mut put = endpoint.put_with_note(&dropped, .., vec![1; MIB], b"").await;
            while let Ok(data) = put {
                put = endpoint.put(&dropped, .., data).await;
            }
            assert_eq!(put.unwrap_err().kind(), ErrorKind::Revoked);
            assert_pattern(&endpoint.get(&forgotten, .., vec![0; MIB]).await.unwrap(), 1, MIB);
        },
    );
}

#[test]
fn the_end_of_a_connection_ends_its_puts() {
    pair(
        async |Here { context, endpoint, peer, .. }| {
            let grant = context.expose(vec![0; MIB], Access::Write).unwrap();
            peer.tell(grant.ticket());
            grant.completed().await.unwrap();
            endpoint.abort();
            let mut buffer = grant.revoke().await.unwrap();
            buffer.fill(CANARY);
            peer.meet().await;
            assert!(buffer == vec![CANARY; MIB]);
        },
        async |There { endpoint, peer, .. }| {
            let ticket = peer.hear::<Ticket>().await;
            let mut put = endpoint.put_with_note(&ticket, .., vec![1; MIB], b"").await;
            while let Ok(data) = put {
                put = endpoint.put(&ticket, .., data).await;
            }
            let kind = put.unwrap_err().kind();
            assert!([ErrorKind::ConnectionLost, ErrorKind::Revoked].contains(&kind), "{kind:?}");
            peer.meet().await;
        },
    );
}

#[test]
fn a_get_from_an_owner_that_dies_fails() {
    pair(
        async |Here { endpoint, peer, .. }| {
            let ticket = peer.hear::<Ticket>().await;
            let buffer = endpoint.get(&ticket, .., vec![0; MIB]).await.unwrap();
            peer.kill().await;
            let error = endpoint.get(&ticket, .., buffer).await.map(drop).unwrap_err();
            assert_eq!(error.kind(), ErrorKind::ConnectionLost, "{error}");
        },
        async |There { context, peer, .. }| {
            let grant = context.expose(vec![0; MIB], Access::Read).unwrap();
            peer.tell(grant.ticket());
            std::future::pending().await
        },
    );
}

#[test]
fn a_stopped_peer_never_holds_up_a_grant_that_is_served() {
    Pair::new().only(Link::Tcp).run(
        async |Here { context, peer, .. }| {
            let grant = context.expose(vec![0; 8 * MIB], Access::Write).unwrap();
            peer.tell(grant.ticket());
            grant.completed().await.unwrap();
            peer.stop();
            let mut buffer = grant.revoke().await.unwrap();
            buffer.fill(CANARY);
            peer.resume();
            peer.meet().await;
            assert!(buffer == vec![CANARY; 8 * MIB]);
        },
        async |There { endpoint, peer, .. }| {
            let (ticket, data) = (peer.hear::<Ticket>().await, Bytes::from(vec![1; 8 * MIB]));
            while endpoint.put_with_note(&ticket, .., data.clone(), b"").await.is_ok() {}
            peer.meet().await;
        },
    );
}
