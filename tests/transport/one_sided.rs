//! Gets and puts: what they move, what they refuse, and their notes.

use tokio::time::sleep;
use ucx_comm::{Access, BufferError, Pages, Ranges, Slice, Ticket};

use crate::support::pages::{gather, region_len, scatter, scrambled};
use crate::*;

#[test]
fn ranges_of_any_size_are_got_and_put() {
    const LEN: usize = 10 * MIB;
    let ranges = [0..0, 5..6, 100..9000, 3..MIB + 4, 1..LEN];
    pair(
        async |here| {
            let grant = here.context.expose(pattern(0, LEN), Access::ReadWrite).unwrap();
            let packets = Packets::from_now();
            here.peer.tell(grant.ticket());
            here.peer.meet().await;
            let mut expected = pattern(0, LEN);
            (1..).zip(ranges.clone()).for_each(|(seed, range)| fill(seed, &mut expected[range]));
            assert!(grant.revoke().await.unwrap() == expected);

            let moved = 2 * ranges.iter().map(|range| range.len() as u64).sum::<u64>();
            assert_eq!(here.peer.hear::<u64>().await, moved);
            match here.link {
                Link::Tcp => assert_eq!(here.endpoint.stats().served_bytes, moved),
                Link::Rdma => packets.assert_carried(moved),
                Link::SharedMemory => {}
            }
        },
        async |There { endpoint, peer, .. }| {
            let (ticket, mut expected) = (peer.hear::<Ticket>().await, pattern(0, LEN));
            assert_eq!((ticket.len(), ticket.kind()), (LEN, MemoryKind::Host));
            for (seed, range) in (1..).zip(ranges.clone()) {
                let blank = vec![0xee; range.len() + 3];
                let got = endpoint.get(&ticket, range.clone(), blank).await.unwrap();
                assert!(got == [&expected[range.clone()], &[0xee; 3]].concat(), "{range:?}");
                fill(seed, &mut expected[range.clone()]);
                endpoint.put(&ticket, range.clone(), pattern(seed, range.len())).await.unwrap();
            }
            peer.meet().await;
            peer.tell(endpoint.stats().one_sided_bytes);
        },
    );
}

#[test]
fn three_different_lists_meet_in_one_transfer() {
    // The grant's pages, the ranges within those, and the pages at the other end.
    let cases = [
        (scrambled(600, 4 * KIB), scrambled(2000, 1000), scrambled(125, 16_000)),
        (vec![(90, 7), (3, 0), (0, 50), (200, 3000)], scrambled(30, 70), scrambled(7, 300)),
    ];
    pair(
        async |here| {
            for (granted, ranges, _) in &cases {
                let mut buffer = pattern(1, region_len(granted));
                let pages = Pages::new(buffer.clone(), granted.clone()).unwrap();
                let grant = here.context.expose(pages, Access::ReadWrite).unwrap();
                here.peer.tell(grant.ticket());
                here.peer.meet().await;

                let places = Vec::from_iter(granted.iter().flat_map(|&(at, len)| at..at + len));
                for &(offset, len) in ranges {
                    places[offset..][..len].iter().for_each(|&place| buffer[place] ^= 0xff);
                }
                assert!(grant.revoke().await.unwrap().into_inner() == buffer);
            }
        },
        async |There { endpoint, peer, .. }| {
            for (granted, ranges, ours) in &cases {
                let ticket = peer.hear::<Ticket>().await;
                let data = gather(&gather(&pattern(1, region_len(granted)), granted), ranges);
                let pages = Pages::new(vec![0xee; region_len(ours)], ours.clone()).unwrap();
                let got = endpoint.get(&ticket, ranges.clone(), pages).await.unwrap().into_inner();
                assert!(got == scatter(&data, ours));

                let inverted = Vec::from_iter(got.iter().map(|byte| !byte));
                let pages = Pages::new(inverted, ours.clone()).unwrap();
                endpoint.put(&ticket, ranges.clone(), pages).await.unwrap();
                peer.meet().await;
            }
        },
    );
}

#[test]
fn strided_ranges_and_immutable_buffers_serve_too() {
    static TEXT: [u8; 64 * KIB] = [b'x'; 64 * KIB];
    let strided = Ranges::from([(300, 20), (100, 20)]).repeat(3, 1000).repeat(4, 10_000);
    pair(
        async |Here { context, peer, .. }| {
            let part = Slice::new(Bytes::from(pattern(1, MIB)), 77..).unwrap();
            let (part, text) =
                (context.expose_read_only(part), context.expose_read_only(&TEXT[..]));
            let blank = context.expose(vec![0; TEXT.len()], Access::Write).unwrap();
            let (part, text) = (part.unwrap(), text.unwrap());
            peer.tell([part.ticket(), text.ticket(), blank.ticket()]);
            peer.meet().await;
            assert!(blank.revoke().await.unwrap() == TEXT);
        },
        async |There { endpoint, peer, .. }| {
            let [part, text, blank] = peer.hear::<[Ticket; 3]>().await;
            let list = Vec::from_iter(strided.clone());
            assert_eq!((list.len(), list[23]), (24, (32_100, 20)));
            let got = endpoint.get(&part, strided.clone(), vec![0; 480]).await.unwrap();
            assert_eq!(got, gather(&pattern(1, MIB)[77..], &list));
            assert!(endpoint.get(&text, .., vec![0; text.len()]).await.unwrap() == TEXT);
            endpoint.put(&blank, ..5, &TEXT[..5]).await.unwrap();
            endpoint.put(&blank, 5.., &TEXT[5..]).await.unwrap();
            peer.meet().await;
        },
    );
}

#[track_caller]
fn assert_refused(outcome: Result<Vec<u8>, BufferError<Vec<u8>>>, kind: ErrorKind, word: &str) {
    let (error, buffer) = outcome.map(drop).unwrap_err().into_parts();
    assert_error(&error, kind, &[word]);
    assert!(buffer.is_some(), "{error}");
}

/// The ticket with one byte changed, and a checksum to match.
fn forged(ticket: &Ticket, index: usize, byte: u8) -> Ticket {
    let mut bytes = ticket.to_bytes()[..27].to_vec();
    bytes[index] = byte;
    bytes.extend(&sha1_smol::Sha1::from(&bytes).digest().bytes()[..4]);
    Ticket::from_bytes(&bytes).unwrap()
}

#[test]
fn each_refusal_has_its_kind_and_leaves_the_connection_usable() {
    use ErrorKind::*;
    pair(
        async |Here { context, endpoint, peer, link }| {
            let expose = |access| context.expose(pattern(1, 100), access).unwrap();
            let [read, write, used, unused] =
                [Access::Read, Access::Write, Access::Read, Access::Read].map(expose);
            let expired = expose(Access::ReadWrite).with_ttl(Duration::ZERO);
            let foreign = link.context().expose(vec![0; 100], Access::Read).unwrap();
            peer.tell([&read, &write, &used, &unused, &expired, &foreign].map(|one| one.ticket()));
            peer.meet().await;
            used.revoke().await.unwrap();
            drop(unused);
            peer.meet().await;
            assert_usable(endpoint).await;
            for grant in [read, write, expired] {
                assert_pattern(&grant.revoke().await.unwrap(), 1, 100);
            }
        },
        async |There { endpoint, peer, .. }| {
            let [read, write, used, unused, expired, foreign] = peer.hear::<[Ticket; 6]>().await;
            let get = |ticket, ranges: Ranges, len| endpoint.get(ticket, ranges, vec![0; len]);
            let put = |ticket, ranges: Ranges, len| endpoint.put(ticket, ranges, vec![0; len]);
            get(&used, (..).into(), 100).await.unwrap();
            peer.meet().await;
            peer.meet().await;
            for range in [0..100, 0..0] {
                let (all, len) = (|| range.clone().into(), range.len());
                assert_refused(get(&used, all(), len).await, Revoked, "revoked");
                assert_refused(get(&unused, all(), len).await, Revoked, "revoked");
                assert_refused(get(&expired, all(), len).await, Expired, "time to live");
                assert_refused(put(&expired, all(), len).await, Expired, "time to live");
                assert_refused(get(&foreign, all(), len).await, InvalidTicket, "restarted");
            }
            assert_refused(put(&read, (..).into(), 100).await, AccessDenied, "`Access`");
            assert_refused(get(&write, (..).into(), 100).await, AccessDenied, "`Access`");
            assert_refused(get(&read, (1..101).into(), 100).await, OutOfBounds, "101");
            assert_refused(get(&read, [(usize::MAX, 2)].into(), 2).await, OutOfBounds, "100 bytes");
            let endless = Ranges::from(0..1).repeat(usize::MAX, usize::MAX);
            assert_refused(put(&write, endless, 1).await, OutOfBounds, "100 bytes");
            assert_refused(get(&read, (..).into(), 99).await, BufferTooSmall, "99");
            assert_refused(put(&write, (0..5).into(), 6).await, InvalidInput, "`Slice`");
            let long = endpoint.get_with_note(&read, .., vec![0; 100], &[0; 257]);
            assert_refused(long.await, InvalidInput, "256");

            // What a ticket claims is not what the owner goes by.
            let (writable, longer) = (forged(&read, 1, 3), forged(&write, 19, 200));
            assert_refused(put(&writable, (..).into(), 100).await, AccessDenied, "`Access`");
            assert_refused(put(&longer, (..).into(), 200).await, OutOfBounds, "outside");
            assert_pattern(&get(&read, (..).into(), 100).await.unwrap(), 1, 100);
            assert_usable(endpoint).await;
        },
    );
}

#[test]
fn overlapping_pages_can_be_exposed_only_for_reading() {
    run(async {
        let context = Link::Tcp.context();
        for list in [vec![(0, 16), (32, 16), (0, 16)], vec![(0, 16), (8, 16)]] {
            let pages = Pages::new(vec![0; 64], list).unwrap();
            let (error, pages) = context.expose(pages, Access::Write).unwrap_err().into_parts();
            assert_error(&error, ErrorKind::InvalidInput, &["overlap"]);
            let grant = context.expose(pages.unwrap(), Access::Read).unwrap();
            assert_eq!(grant.revoke().await.unwrap().into_inner().len(), 64);
        }
    });
}

#[test]
fn a_grant_that_is_in_use_expires_on_time() {
    let ttl = patiently(Duration::from_millis(500));
    pair(
        async |Here { context, peer, .. }| {
            let expose = || context.expose(pattern(1, 100), Access::Read).unwrap();
            let (renewed, shortened) = (expose(), expose());
            peer.tell([renewed.ticket(), shortened.ticket()]);
            peer.meet().await;
            renewed.renew(Duration::from_secs(3600)).unwrap();
            shortened.renew(ttl).unwrap();
            assert_eq!(shortened.completed().await.unwrap_err().kind(), ErrorKind::Expired);
            assert_eq!(shortened.renew(ttl).unwrap_err().kind(), ErrorKind::Expired);
            peer.meet().await;
            peer.meet().await;
            assert_pattern(&shortened.revoke().await.unwrap(), 1, 100);
        },
        async |There { endpoint, peer, .. }| {
            let [renewed, shortened] = peer.hear::<[Ticket; 2]>().await;
            let get = |ticket| endpoint.get(ticket, .., vec![0; 100]);
            get(&renewed).await.and(get(&shortened).await).unwrap();
            peer.meet().await;
            peer.meet().await;
            assert_refused(get(&shortened).await, ErrorKind::Expired, "renew");
            assert_pattern(&get(&renewed).await.unwrap(), 1, 100);
            peer.meet().await;
        },
    );
}

#[test]
fn a_peer_does_not_hold_to_a_deadline_that_has_been_put_off() {
    let ttl = patiently(Duration::from_secs(2));
    pair(
        async |Here { context, peer, .. }| {
            let grant = context.expose(pattern(1, 100), Access::Read).unwrap().with_ttl(ttl);
            peer.tell(grant.ticket());
            grant.completed().await.unwrap();
            grant.renew(Duration::MAX).unwrap();
            assert_eq!(grant.completed().await.unwrap().bytes(), b"late");
        },
        async |There { endpoint, peer, .. }| {
            let ticket = peer.hear::<Ticket>().await;
            endpoint.get_with_note(&ticket, .., vec![0; 100], b"early").await.unwrap();
            sleep(ttl).await;
            endpoint.get_with_note(&ticket, .., vec![0; 100], b"late").await.unwrap();
        },
    );
}

#[test]
fn several_peers_share_a_ticket_and_each_note_names_its_sender() {
    const PART: usize = 300 * KIB;
    let writer = Role::new(async |owner, (link, index): (Link, u8)| {
        let endpoint = owner.connect(&link.context()).await;
        let (ticket, start) = (owner.hear::<Ticket>().await, usize::from(index) * PART);
        let data = pattern(index.into(), PART);
        endpoint.put_with_note(&ticket, start..start + PART, data, &[index]).await.unwrap();
        endpoint.close().await.unwrap();
    });
    for link in Link::all() {
        run(async {
            let context = link.context();
            let grant = context.expose(vec![0; 3 * PART], Access::Write).unwrap();
            let mut peers = Vec::new();
            for index in 0..3 {
                let peer = writer.spawn((link, index));
                peers.push((peer.accept(&context).await, peer));
            }
            peers.iter().for_each(|(_, peer)| peer.tell(grant.ticket()));
            // A note outlives its sender.
            join_all(peers.iter().map(|(_, peer)| peer.join())).await;
            let mut senders = Vec::new();
            for _ in 0..3 {
                let note = grant.completed().await.unwrap();
                assert_eq!(peers[usize::from(note.bytes()[0])].0.id(), note.endpoint_id());
                senders.push(note.bytes()[0]);
            }
            senders.sort_unstable();
            assert_eq!(senders, [0, 1, 2]);
            assert_pending(grant.completed()).await;
            let buffer = grant.revoke().await.unwrap();
            (0..)
                .zip(buffer.chunks(PART))
                .for_each(|(seed, part)| assert_pattern(part, seed, PART));
        });
    }
}

#[test]
fn many_transfers_run_at_once_in_both_directions() {
    async fn both(context: &Context, endpoint: &Endpoint, peer: &Control) {
        let len = 20 * KIB;
        let expose = |seed| context.expose(pattern(seed, len), Access::Read).unwrap();
        let grants = Vec::from_iter((0..100).map(expose));
        peer.tell(Vec::from_iter(grants.iter().map(|grant| grant.ticket())));
        let tickets = peer.hear::<Vec<Ticket>>().await;
        let gets = tickets.iter().chain(&tickets).map(|one| endpoint.get(one, .., vec![0; len]));
        for (index, got) in (0..).zip(try_join_all(gets).await.unwrap()) {
            assert_pattern(&got, index % 100, len);
        }
        peer.meet().await;
        try_join_all(grants.into_iter().map(|grant| grant.revoke())).await.unwrap();
    }
    Pair::new().flavor(Flavor::MultiThread).run(
        async |here| both(&here.context, &here.endpoint, &here.peer).await,
        async |there| both(&there.context, &there.endpoint, &there.peer).await,
    );
}

#[test]
fn an_owner_that_is_closing_still_answers() {
    pair(
        async |Here { context, endpoint, peer, .. }| {
            let grant = context.expose(pattern(1, 8 * MIB), Access::Read).unwrap();
            peer.tell(grant.ticket());
            let (sent, closed) = join!(biased; endpoint.send(TAG, pattern(2, 2 * MIB)), async {
                peer.meet().await;
                endpoint.close().await
            });
            sent.unwrap();
            closed.unwrap();
        },
        async |There { endpoint, peer, .. }| {
            let ticket = peer.hear::<Ticket>().await;
            endpoint.probe(TAG).await.unwrap();
            let (got, ()) = join!(biased; endpoint.get(&ticket, .., vec![0; 8 * MIB]), peer.meet());
            assert_pattern(&got.unwrap(), 1, 8 * MIB);
            assert_frame(&endpoint.recv(TAG).await.unwrap(), 2, 2 * MIB);
        },
    );
}

#[test]
fn a_dropped_or_forgotten_transfer_holds_nobody_up() {
    const LEN: usize = 6 * MIB;
    pair(
        async |Here { context, endpoint, peer, .. }| {
            let grant = context.expose(vec![0; LEN], Access::ReadWrite).unwrap();
            peer.tell(grant.ticket());
            assert_eq!(grant.completed().await.unwrap().bytes(), b"forgotten");
            assert_pattern(&grant.revoke().await.unwrap(), 2, LEN);
            assert_usable(endpoint).await;
        },
        async |There { context, endpoint, peer, .. }| {
            let (ticket, pool) = (peer.hear::<Ticket>().await, context.host_pool());
            endpoint.get(&ticket, 0..1, vec![0]).await.unwrap();
            for _ in 0..5 {
                let get = endpoint.get(&ticket, .., pool.alloc(LEN).unwrap());
                let put = endpoint.put(&ticket, .., pool.alloc(LEN).unwrap());
                let _ = futures::poll!(pin!(futures::future::join(get, put)));
                eventually(|| pool.stats().used == 0).await;
            }
            let mut put =
                Box::pin(endpoint.put_with_note(&ticket, .., pattern(2, LEN), b"forgotten"));
            let _ = futures::poll!(&mut put);
            std::mem::forget(put);
            assert_usable(endpoint).await;
        },
    );
}
