//! The table of paths.

use super::*;
use crate::protocol::descriptor::FramePath::*;

const LOCAL: Capabilities = Capabilities {
    transport: Transport::SharedMemory,
    version: 3,
    reaches_device: true,
    direct: true,
    maps_device: false,
};
/// On one host, where the kernel refuses direct copies.
const QUEUE: Capabilities = Capabilities { direct: false, ..LOCAL };
const TCP: Capabilities =
    Capabilities { transport: Transport::Tcp, reaches_device: false, ..QUEUE };
const RDMA: Capabilities = Capabilities { transport: Transport::Rdma, ..QUEUE };

const fn host(len: usize) -> Shape {
    Shape { len, kind: Host, pieces: 1, in_place: true }
}

const fn pages(count: usize, len: usize) -> Shape {
    Shape { pieces: count, in_place: false, ..host(count * len) }
}

/// From a device pool.
const fn device(len: usize) -> Shape {
    Shape { kind: Device, ..host(len) }
}

const fn cuda_slice(len: usize) -> Shape {
    Shape { in_place: false, ..device(len) }
}

/// The frames' paths, and how the bulk data among them travels. `shared` frames can be lent.
fn plan(link: Capabilities, frames: &[Shape], shared: bool) -> (Vec<FramePath>, Bulk) {
    let (entries, totals) = message(&link, frames.iter().copied(), |_| shared);
    assert_eq!(totals.payload, frames.iter().map(|frame| frame.len).sum::<usize>());
    let segments = descriptor::segments(entries.iter().copied());
    assert_eq!(totals.has_bulk, !segments.is_empty());
    (
        entries.iter().map(|entry| entry.path).collect(),
        bulk(&link, &segments, |index| frames[index]),
    )
}

#[test]
fn a_tag_is_inline_lent_or_bulk() {
    for (payload, shared, expected) in [
        (host(0), false, Inline),
        (host(32 * KIB), true, Inline),
        (host(32 * KIB + 1), false, Alone),
        (host(64 * KIB - 1), true, Alone),
        (host(64 * KIB), true, Lent),
        (host(64 * KIB), false, Alone),
        (device(0), false, Inline),
        (device(1), false, Alone),
    ] {
        assert_eq!(tag(payload.len, payload.kind, || shared), expected, "{payload:?}");
    }
}

#[test]
fn small_frames_travel_in_the_record_or_in_packs() {
    let table: &[(Capabilities, &[Shape], bool, &[FramePath])] = &[
        (LOCAL, &[host(8), host(0), host(30 * KIB)], false, &[Inline, Inline, Inline]),
        // Small frames fill the record only if they all fit.
        (LOCAL, &[host(20 * KIB), host(MIB)], false, &[Inline, Alone]),
        (LOCAL, &[host(8), host(20 * KIB), host(20 * KIB)], false, &[Inline, Alone, Alone]),
        (LOCAL, &[host(15 * KIB); 3], false, &[NewPack, Packed, Packed]),
        // Padding counts only for a peer of an earlier version.
        (LOCAL, &[host(10_922); 3], false, &[Inline; 3]),
        (LOCAL, &[host(8); 1000], false, &[Inline; 1000]),
        (
            LOCAL,
            &[host(10_922), host(MIB), host(10_922), host(10_922)],
            true,
            &[Inline, Lent, Inline, Inline],
        ),
        (
            Capabilities { version: 2, ..LOCAL },
            &[host(10_922); 3],
            false,
            &[Inline, Inline, NewPack],
        ),
        // TCP packs larger frames, and a pack holds 1 MiB.
        (TCP, &[host(250 * KIB); 5], false, &[NewPack, Packed, Packed, Packed, NewPack]),
        (TCP, &[host(256 * KIB)], false, &[Alone]),
        (LOCAL, &[host(8), host(64 * KIB), host(MIB)], true, &[Inline, Lent, Lent]),
        (LOCAL, &[device(1), host(8), device(MIB)], true, &[NewPack, Inline, Packed]),
        (LOCAL, &[device(0), device(4 * MIB)], false, &[Inline, Alone]),
    ];
    for &(link, frames, shared, expected) in table {
        assert_eq!(plan(link, frames, shared).0, expected, "{frames:?} on {link:?}");
    }
}

#[test]
fn a_mid_size_message_does_not_wait_for_its_receiver() {
    const AWAITED: bool = true;
    for (link, len, awaited, expected) in [
        (LOCAL, 32 * KIB, !AWAITED, Eager::No),
        (LOCAL, 32 * KIB + 1, !AWAITED, Eager::Buffered),
        (LOCAL, 32 * KIB + 1, AWAITED, Eager::No),
        (QUEUE, 32 * KIB + 1, AWAITED, Eager::Buffered),
        (LOCAL, MIB - 1, !AWAITED, Eager::Buffered),
        (LOCAL, MIB, !AWAITED, Eager::No),
        (TCP, 32 * KIB, !AWAITED, Eager::No),
        (TCP, 32 * KIB + 1, AWAITED, Eager::InRecord),
        (TCP, MIB, !AWAITED, Eager::No),
        (RDMA, 64 * KIB, !AWAITED, Eager::InRecord),
        (Capabilities { version: 2, ..LOCAL }, 64 * KIB, !AWAITED, Eager::No),
    ] {
        assert_eq!(eager(&link, len, |_| awaited), expected, "{len} B on {link:?}");
    }
}

#[test]
fn host_data_on_one_host_is_copied_directly_unless_it_is_in_crumbs() {
    let table: &[(Capabilities, &[Shape], Option<u8>)] = &[
        // The receiver copies it all, and then each side half.
        (LOCAL, &[host(95 * KIB)], Some(0)),
        (LOCAL, &[host(10 * MIB)], Some(8)),
        // The sender takes more of what is scattered.
        (LOCAL, &[host(4 * KIB); 256], Some(11)),
        (LOCAL, &[host(KIB); 256], None),
        (LOCAL, &[pages(1024, 32 * KIB)], Some(8)),
        (LOCAL, &[pages(100_000, 32 * KIB)], Some(8)),
        (Capabilities { version: 2, ..LOCAL }, &[pages(1025, 32 * KIB)], None),
        (LOCAL, &[host(MIB), device(MIB)], None),
        (QUEUE, &[host(10 * MIB)], None),
    ];
    for &(link, frames, share) in table {
        assert_eq!(plan(link, frames, false).1.direct, share.map(Direct), "{:?}", frames[0]);
    }
}

#[test]
fn chunks_are_as_large_as_their_path_allows() {
    for (link, frame, expected) in [
        (TCP, host(1 << 30), MIB),
        (QUEUE, host(1 << 30), MIB),
        (RDMA, host(1 << 30), 16 * MIB),
        (TCP, device(1 << 30), MIB),
        (LOCAL, cuda_slice(1 << 30), 256 * MIB),
        (LOCAL, device(1 << 30), 512 * MIB),
        (Capabilities { version: 1, ..LOCAL }, device(1 << 30), 256 * MIB),
    ] {
        let bulk = plan(link, &[frame], false).1;
        assert_eq!(
            chunking(Some(bulk), frame.len, frame.kind).0,
            expected,
            "{frame:?} on {link:?}"
        );
    }
    assert_eq!(chunking(None, 1 << 30, Host).0, 1 << 30);
}

#[test]
fn a_chunk_is_staged_only_if_ucx_cannot_take_it_as_it_lies() {
    const SEND: bool = true;
    for (link, sending, memory, expected) in [
        (TCP, SEND, host(MIB), ChunkPath::InPlace),
        (TCP, SEND, pages(8, KIB), ChunkPath::Gathered),
        (RDMA, SEND, pages(8, KIB), ChunkPath::ViaHost),
        (QUEUE, SEND, pages(8, KIB), ChunkPath::Gathered),
        (QUEUE, !SEND, pages(8, KIB), ChunkPath::ViaHost),
        (QUEUE, !SEND, Shape { pieces: 0, ..host(MIB) }, ChunkPath::Nowhere),
        (LOCAL, SEND, device(MIB), ChunkPath::InPlace),
        (LOCAL, SEND, cuda_slice(MIB), ChunkPath::ViaDevice),
        (TCP, SEND, device(MIB), ChunkPath::ViaPinned),
    ] {
        let on_device = memory.kind == Device && link.reaches_device;
        assert_eq!(chunk(&link, sending, on_device, memory), expected, "{memory:?} on {link:?}");
    }
}

#[test]
fn a_send_with_no_room_to_stage_goes_by_the_host_and_then_in_small_chunks() {
    let best = plan(LOCAL, &[cuda_slice(1 << 30)], false).1;
    let ways = std::iter::successors(Some(best), |&bulk| leaner(bulk));
    let chunks = ways.map(|bulk| chunking(Some(bulk), 1 << 30, Device));
    assert!(chunks.eq([(256 * MIB, true), (MIB, false), (64 * KIB, false)]));
}

#[test]
fn a_receiver_maps_device_data_if_all_of_it_can_be_mapped() {
    let mapping = Capabilities { version: 4, maps_device: true, ..LOCAL };
    for (link, frames, is_mapped) in [
        (mapping, &[device(8), host(100), device(1 << 30)][..], true),
        (mapping, &[Shape { pieces: 4096, ..device(128 * MIB) }], true),
        (mapping, &[Shape { pieces: 4096, ..device(MIB) }], false),
        (mapping, &[device(8), cuda_slice(8)], false),
        (mapping, &[device(8), host(MIB)], false),
        (LOCAL, &[device(8)], false),
    ] {
        assert_eq!(
            plan(link, frames, false).1.direct,
            is_mapped.then_some(Direct(0)),
            "{frames:?}"
        );
    }
}
