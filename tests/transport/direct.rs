//! Large host data between local peers, which the kernel copies from buffer to buffer.

use ucx_comm::{Pages, Placement};

use super::*;
use crate::support::pages::{gather, region_len, scrambled};

/// Read by the receiver alone, then shared by the two sides, and then in several steps each.
const SIZES: [usize; 4] = [32 * KIB + 1, 96 * KIB + 7, MIB, 5 * MIB + 3];

/// With no room for eager messages, so that all of those sizes are bulk data.
fn local() -> Pair {
    Pair::new().only(Link::SharedMemory).configure(|builder| builder.max_unread(32 * KIB))
}

fn direct_bytes(endpoint: &Endpoint) -> usize {
    endpoint.stats().direct_bytes as usize
}

/// Both sides send and receive each size at once, into a longer buffer.
async fn swap(endpoint: &Endpoint) {
    for len in SIZES {
        let (send, receive) =
            (endpoint.send(TAG, pattern(1, len)), endpoint.recv_into(TAG, vec![0xee; len + 9]));
        let (sent, received) = join!(send, receive);
        assert_pattern(&sent.unwrap(), 1, len);
        let (buffer, received) = received.unwrap();
        assert_pattern(&buffer[..received], 1, len);
        assert_eq!(buffer[len..], [0xee; 9]);
    }
}

async fn swap_directly(endpoint: &Endpoint) {
    swap(endpoint).await;
    assert_eq!(direct_bytes(endpoint), 2 * SIZES.iter().sum::<usize>());
}

async fn swap_through_ucx(endpoint: &Endpoint) {
    let before = direct_bytes(endpoint);
    swap(endpoint).await;
    assert_eq!(direct_bytes(endpoint), before);
}

#[test]
fn large_tags_are_copied_directly_in_both_directions() {
    local().run(
        async |here| swap_directly(&here.endpoint).await,
        async |there| swap_directly(&there.endpoint).await,
    );
}

#[test]
fn either_side_can_rule_them_out() {
    local().configure_there(|builder| builder.ucx_option("TLS", "^cma")).run(
        async |here| swap_through_ucx(&here.endpoint).await,
        async |there| swap_through_ucx(&there.endpoint).await,
    );
}

#[test]
fn a_kernel_that_refuses_them_from_the_start_leaves_shared_memory() {
    let refuse = |builder| {
        refuse_direct_copies();
        builder
    };
    local().configure_there(refuse).run(
        async |here| swap_through_ucx(&here.endpoint).await,
        async |there| swap_through_ucx(&there.endpoint).await,
    );
}

#[test]
fn a_kernel_that_starts_to_refuse_them_loses_nothing() {
    local().run(
        async |Side { endpoint, peer, .. }| {
            swap_directly(endpoint).await;
            peer.meet().await;
            swap(endpoint).await;
        },
        async |Side { endpoint, peer, .. }| {
            swap_directly(endpoint).await;
            refuse_direct_copies();
            peer.meet().await;
            let before = direct_bytes(endpoint);
            swap(endpoint).await;
            // Only the payload that the peer reads by itself.
            assert_eq!(direct_bytes(endpoint) - before, SIZES[0]);
        },
    );
}

#[test]
fn each_frame_lands_where_it_was_placed() {
    let sizes: Vec<_> =
        (0..600).map(|i| if i % 100 == 7 { 300 * KIB } else { 3_000 + i }).collect();
    local().run(
        async |Side { endpoint, .. }| {
            for _ in 0..2 {
                endpoint.send_message(message(1, &sizes)).await.unwrap();
            }
            let declined: usize = sizes.iter().step_by(3).sum();
            assert_eq!(direct_bytes(endpoint), 2 * sizes.iter().sum::<usize>() - declined);
        },
        async |Side { endpoint, .. }| {
            assert_message(&endpoint.recv_message().await.unwrap(), 1, &sizes);

            let mut incoming = endpoint.recv_header().await.unwrap();
            for (index, &len) in sizes.iter().enumerate() {
                match index % 3 {
                    0 => incoming.place(index, Placement::Nowhere).unwrap(),
                    1 => drop(incoming.place_into(index, vec![0; len]).unwrap()),
                    _ => {}
                }
            }
            let received = incoming.accept().await.unwrap();
            for ((index, frame), &len) in (0..).zip(received.frames()).zip(&sizes) {
                assert_frame(frame, frame_seed(1, index), if index % 3 == 0 { 0 } else { len });
            }
        },
    );
}

#[test]
fn pages_too_many_for_a_map_go_through_ucx() {
    let (few, many) = (scrambled(256, 4 * KIB), scrambled(4_096, 256));
    local().run(
        async |Side { endpoint, .. }| {
            for _ in 0..2 {
                endpoint.send(TAG, pattern(1, MIB)).await.unwrap();
                assert_eq!(direct_bytes(endpoint), MIB);
            }
        },
        async |Side { endpoint, .. }| {
            for pages in [&few, &many] {
                let into = Pages::new(vec![0; region_len(pages)], &pages[..]).unwrap();
                let region = endpoint.recv_into(TAG, into).await.unwrap().0.into_inner();
                assert_pattern(&gather(&region, pages), 1, MIB);
                assert_eq!(direct_bytes(endpoint), MIB);
            }
        },
    );
}

#[test]
fn many_thousands_of_frames_or_pages_are_copied_directly() {
    static SHAPE: [usize; 3_000] = [4 * KIB; 3_000];
    const TOTAL: usize = 3_000 * 4 * KIB;
    let pages = scrambled(3_000, 4 * KIB);
    local().run(
        async |Side { endpoint, .. }| {
            endpoint.send_message(message(1, &SHAPE)).await.unwrap();
            endpoint.send(TAG, pattern(2, TOTAL)).await.unwrap();
            assert!(direct_bytes(endpoint) > 2 * TOTAL - 4 * KIB);
        },
        async |Side { endpoint, .. }| {
            assert_message(&endpoint.recv_message().await.unwrap(), 1, &SHAPE);
            let into = Pages::new(vec![0; region_len(&pages)], &pages[..]).unwrap();
            let region = endpoint.recv_into(TAG, into).await.unwrap().0.into_inner();
            assert_pattern(&gather(&region, &pages), 2, TOTAL);
        },
    );
}

/// Has both system calls fail with `EPERM` on this thread, as a container's filter would.
#[expect(unsafe_code)]
fn refuse_direct_copies() {
    use libc::{BPF_ABS, BPF_JEQ, BPF_JMP, BPF_LD, BPF_RET, BPF_W, sock_filter, sock_fprog};

    let step = |code: u32, jt, k| sock_filter { code: code as u16, jt, jf: 0, k };
    let mut steps = [
        step(BPF_LD | BPF_W | BPF_ABS, 0, 0),
        step(BPF_JMP | BPF_JEQ, 2, libc::SYS_process_vm_readv as u32),
        step(BPF_JMP | BPF_JEQ, 1, libc::SYS_process_vm_writev as u32),
        step(BPF_RET, 0, libc::SECCOMP_RET_ALLOW),
        step(BPF_RET, 0, libc::SECCOMP_RET_ERRNO | libc::EPERM as u32),
    ];
    let filter = sock_fprog { len: steps.len() as u16, filter: steps.as_mut_ptr() };
    // SAFETY: the kernel copies the filter during the call.
    unsafe {
        assert_eq!(libc::prctl(libc::PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0), 0);
        assert_eq!(libc::prctl(libc::PR_SET_SECCOMP, libc::SECCOMP_MODE_FILTER, &filter), 0);
    }
}
