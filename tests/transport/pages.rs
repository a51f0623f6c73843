//! Gathering from one list of pages and scattering into another.

use ucx_comm::Pages;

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
