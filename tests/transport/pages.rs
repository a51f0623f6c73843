//! Gathering from one list of pages and scattering into another.

use ucx_comm::{IntoFrame, Pages, Slice};

use super::foreign::echo;
use super::support::pages::{List, gather, region_len, scatter, scrambled};
use super::*;

#[test]
fn pages_move_between_different_lists() {
    let cases = [
        (vec![], vec![]),
        (scrambled(4, 25), scrambled(10, 10)),
        (scrambled(20, 1000), scrambled(1, 20_000)),
        (scrambled(1024, 32 * KIB), scrambled(2048, 16 * KIB)),
        (scrambled(3, 3 * MIB + 1), scrambled(3 * MIB / 1024 + 1, 1024 * 3)),
        (vec![(0, 50), (10, 0), (0, 50), (25, 50)], vec![(100, 150), (0, 0)]),
    ];
    let cases = cases.map(|(from, mut to)| {
        // Trim the destination to the source's total.
        let total = |pages: &List| pages.iter().map(|page| page.1).sum::<usize>();
        let excess = total(&to) - total(&from);
        to.last_mut().into_iter().for_each(|page| page.1 -= excess);
        (from, to)
    });
    pair(
        async |Side { endpoint, .. }| {
            for (from, _) in &cases {
                let pages = Pages::new(pattern(1, region_len(from)), from.clone()).unwrap();
                let region = endpoint.send(TAG, pages).await.unwrap().into_inner();
                assert_pattern(&region, 1, region_len(from));
            }
        },
        async |Side { endpoint, .. }| {
            for (from, to) in &cases {
                let data = gather(&pattern(1, region_len(from)), from);
                let pages = Pages::new(vec![0xee; region_len(to)], to.clone()).unwrap();
                let (pages, len) = endpoint.recv_into(TAG, pages).await.unwrap();
                assert_eq!(len, data.len());
                assert!(pages.into_inner() == scatter(&data, to), "{} pages", to.len());
            }
        },
    );
}

#[test]
fn pages_and_plain_buffers_meet() {
    pair(
        async |Side { endpoint, .. }| {
            for len in PATHS {
                let list = scrambled(4, len / 4);
                let region = pattern(1, region_len(&list));
                let data = gather(&region, &list);
                let blank = vec![0xee; region.len()];
                endpoint.send(TAG, Pages::new(region, list.clone()).unwrap()).await.unwrap();
                let target = Pages::new(blank, list.clone()).unwrap();
                let (target, _) = endpoint.recv_into(TAG, target).await.unwrap();
                assert!(target.into_inner() == scatter(&data, &list));
            }
            endpoint.close().await.unwrap();
        },
        echo,
    );
}

#[test]
fn a_destination_that_overlaps_or_differs_in_total_is_refused() {
    pair(
        async |Side { endpoint, .. }| {
            for len in PATHS {
                let half = len / 2;
                for list in [
                    vec![(half - 1, half), (0, half)],
                    vec![(0, half), (half, half + 1)],
                    vec![(0, half), (half, half - 1)],
                ] {
                    let pages = Pages::new(vec![0xee; 2 * len], list).unwrap();
                    let error = endpoint.recv_into(TAG, pages).await.unwrap_err();
                    assert_eq!(error.kind(), ErrorKind::InvalidInput, "{error}");
                    assert!(error.into_buffer().unwrap().into_inner() == vec![0xee; 2 * len]);
                }
                assert_frame(&endpoint.recv(TAG).await.unwrap(), 1, len);
            }
        },
        async |Side { endpoint, .. }| {
            for len in PATHS {
                endpoint.send(TAG, pattern(1, len)).await.unwrap();
            }
        },
    );
}

#[test]
fn a_page_that_overruns_its_region_is_refused() {
    for page in [(0, 101), (100, 1), (101, 0), (usize::MAX, 2), (2, usize::MAX)] {
        let error = Pages::new(vec![1; 100], [(0, 10), page]).unwrap_err();
        assert_error(error.error(), ErrorKind::InvalidInput, &["100"]);
        assert_eq!(error.into_buffer(), Some(vec![1; 100]));
    }
}

/// Lists that go inline, eagerly, packed, alone, and in pieces too small for a direct copy.
fn frame_lists() -> [List; 7] {
    [(0, 0), (4, 25), (32, KIB), (33, KIB), (50, 4001), (96, 32 * KIB), (30_000, 50)]
        .map(|(count, len)| scrambled(count, len))
}

fn paged(seed: u64, list: &List) -> Frame {
    Pages::new(pattern(seed, region_len(list)), list.clone()).unwrap().into_frame()
}

fn gathered(seed: u64, list: &List) -> Vec<u8> {
    gather(&pattern(seed, region_len(list)), list)
}

#[test]
fn a_paged_frame_arrives_contiguous_among_other_frames() {
    pair(
        async |Side { endpoint, .. }| {
            let channel = endpoint.open_channel(&()).await.unwrap();
            for list in frame_lists() {
                for beside in [10, MIB] {
                    let frames =
                        [paged(1, &list), pattern(2, beside).into_frame(), paged(3, &list)];
                    channel.send_message(Message::default().with_frames(frames)).await.unwrap();
                }
                endpoint.send(TAG, paged(4, &list)).await.unwrap();
            }
        },
        async |Side { endpoint, .. }| {
            let mut channel = endpoint.accept_channel().await.unwrap();
            for list in frame_lists() {
                for beside in [10, MIB] {
                    let frames = channel.recv_message().await.unwrap().unwrap().into_frames();
                    let expected = [gathered(1, &list), pattern(2, beside), gathered(3, &list)];
                    assert!(frames.iter().map(|frame| frame.as_host().unwrap()).eq(&expected));
                }
                let frame = endpoint.recv(TAG).await.unwrap();
                assert!(*frame.as_host().unwrap() == gathered(4, &list));
            }
        },
    );
}

#[test]
fn a_paged_frame_is_placed_into_other_pages() {
    pair(
        async |Side { endpoint, .. }| {
            for list in frame_lists() {
                endpoint
                    .send_message(Message::default().with_frame(paged(1, &list)))
                    .await
                    .unwrap();
            }
        },
        async |Side { endpoint, .. }| {
            for from in frame_lists() {
                let to: List = from.iter().rev().copied().collect();
                let mut incoming = endpoint.recv_header().await.unwrap();
                let pages = Pages::new(vec![0xee; region_len(&to)], to.clone()).unwrap();
                let lease = incoming.place_into(0, pages).unwrap();
                drop(incoming.accept().await.unwrap());
                let region = lease.into_inner().unwrap().into_inner();
                assert!(region == scatter(&gathered(1, &from), &to), "{} pages", to.len());
            }
        },
    );
}

#[test]
fn a_paged_message_of_middling_size_does_not_wait_for_its_receiver() {
    let list = scrambled(50, 4001);
    pair(
        async |Side { endpoint, peer, .. }| {
            endpoint.send_message(Message::default().with_frame(paged(1, &list))).await.unwrap();
            peer.meet().await;
        },
        async |Side { endpoint, peer, .. }| {
            peer.meet().await;
            let message = endpoint.recv_message().await.unwrap();
            assert!(*message.frames()[0].as_host().unwrap() == gathered(1, &list));
        },
    );
}

#[test]
fn a_paged_frame_can_only_be_sent() {
    let frame = paged(1, &scrambled(2, MIB));
    assert_eq!((frame.len(), frame.kind(), frame.as_host()), (2 * MIB, MemoryKind::Host, None));
    assert_error(&Bytes::try_from(frame.clone()).unwrap_err(), ErrorKind::InvalidInput, &["pages"]);
    assert_error(Slice::new(frame, ..1).unwrap_err().error(), ErrorKind::InvalidInput, &["pages"]);
}
