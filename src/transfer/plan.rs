//! Chooses the path of every frame, from what the link can do and what the message holds.
//!
//! Nothing here does I/O, and every size at which the path changes is here. Its tests are
//! the table of paths.

use std::time::Duration;

use smallvec::SmallVec;

use super::transport::Transport;
use crate::memory::{Shape, Stage, collect_small};
use crate::protocol::MemoryKind::{self, Device, Host};
use crate::protocol::descriptor::{self, Bulk, Entry, FramePath, INLINE, Segment, Totals};
use crate::protocol::direct::{self, Direct};

const KIB: usize = 1 << 10;
const MIB: usize = 1 << 20;

/// Below this, a copy costs less than the receiver's cache misses on the sender's memory.
pub(crate) const SMALLEST_LOAN: usize = 64 * KIB;
/// What a message that has to wait for its receiver anyway carries in its record.
const INLINE_BESIDE_BULK: usize = KIB;
const DEVICE_PACKING: Packing = Packing { below: 4 * MIB, up_to: 64 * MIB };

/// As a power of two. Each chunk can cost a switch between two processes on one GPU, so it is large.
const DEVICE_CHUNK: u8 = 28;
/// Larger still for memory that the sender need not stage.
const UNSTAGED_DEVICE_CHUNK: u8 = 29;
/// Only as many device chunks are staged as fit in this, or one.
const DEVICE_STAGING: usize = 512 * MIB;
/// As a power of two, for a send that finds no room to stage. No smaller chunk can be announced.
const LEANEST_CHUNK: u8 = 16;
/// How many whole chunks are in flight, and how many requests if they are smaller.
pub(super) const CHUNKS_IN_FLIGHT: usize = 4;
pub(super) const REQUESTS_IN_FLIGHT: usize = 64;
/// From this size UCX sends by rendezvous, for which it registers a region.
const RENDEZVOUS: usize = 8 * KIB;

/// Below this, sharing a direct copy saves less than the second exchange costs.
const SMALLEST_SPLIT: usize = 96 * KIB;
/// Pinning one piece of the peer's memory takes the kernel as long as copying about this much.
const PINNING: usize = 4 * KIB;
/// So pieces that are smaller than this, on average, go faster through UCX's queue.
const SMALLEST_PIECES: usize = PINNING / 2;
/// A transfer of this size keeps a link busy for long enough to make way for small messages.
const LONG_TRANSFER: usize = 32 * MIB;

/// From this size a message waits for its receiver: one copy beats two by more than a round trip.
const SMALLEST_WAITING: usize = MIB;
/// A shorter write to a byte stream fits one piece of UCX's queue, and gains nothing by the send buffer.
const SMALLEST_BUFFERED_WRITE: usize = 8 * KIB;

/// What a link can do.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Capabilities {
    /// What carries host data.
    pub(crate) transport: Transport,
    /// The newest wire version that both sides speak.
    pub(crate) version: u16,
    /// Device data goes from GPU to GPU. Otherwise we copy it to the host before UCX sees it.
    pub(crate) reaches_device: bool,
    /// Each side can have the kernel copy to and from the other's memory.
    pub(crate) direct: bool,
    /// The peer can map our device memory, and return a loan of it.
    pub(crate) maps_device: bool,
}

/// The sizes at which packing pays.
#[derive(Clone, Copy)]
struct Packing {
    /// Smaller frames are packed.
    below: usize,
    /// Packs grow to this size.
    up_to: usize,
}

/// The longest active message that the transport carries in one piece.
pub(crate) fn longest_piece(link: &Capabilities) -> usize {
    if link.transport == Transport::Tcp { 60 * KIB } else { 8 * KIB }
}

/// A write to a byte stream takes at most this much, as messages of up to [`INLINE`] bytes.
pub(crate) const LONGEST_WRITE: usize = MIB;

/// What is best for a message whose frames are all on the host, and none lent.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Eager {
    /// It takes the paths that [`tag`] or [`message`] gave it.
    No,
    /// The frames are copied to the connection's send buffer, which the peer maps, if it has room.
    Buffered,
    /// The frames follow in the record, if the peer's budget has room.
    InRecord,
}

/// Whether to send at once a message that would otherwise wait for its receiver. Its frames take `len`
/// bytes with their padding. `awaited` says whether a receive is being polled for it right now, and
/// may take the given time to find out.
#[inline]
pub(crate) fn eager(
    link: &Capabilities,
    len: usize,
    awaited: impl FnOnce(Duration) -> bool,
) -> Eager {
    // A small part of what copying the message twice would cost.
    let patience = || Duration::from_micros(2 + (len / (32 * KIB)).min(12) as u64);
    match link.transport {
        _ if len <= INLINE || len >= SMALLEST_WAITING || link.version < 3 => Eager::No,
        // That receive takes it in one copy, with no wait worth avoiding.
        Transport::SharedMemory if link.direct && awaited(patience()) => Eager::No,
        Transport::SharedMemory => Eager::Buffered,
        Transport::Tcp | Transport::Rdma => Eager::InRecord,
        _ => Eager::No,
    }
}

/// Whether one message of a byte stream goes through the send buffer. A stream cares for throughput,
/// and UCX's queue copies twice more.
pub(crate) fn buffers_write(link: &Capabilities, len: usize) -> bool {
    link.transport == Transport::SharedMemory && len >= SMALLEST_BUFFERED_WRITE
}

/// The entries of a message that is sent eagerly.
#[inline]
pub(crate) fn all_inline(lens: impl Iterator<Item = usize>) -> SmallVec<[Entry; 2]> {
    collect_small(lens.map(|len| Entry { len, kind: Host, path: FramePath::Inline }))
}

/// The path of a tag's payload. `lend` reserves it as a loan if that can be done.
#[inline(always)]
pub(crate) fn tag(len: usize, kind: MemoryKind, lend: impl FnOnce() -> bool) -> FramePath {
    match kind {
        Host if len <= INLINE => FramePath::Inline,
        Host if len >= SMALLEST_LOAN && lend() => FramePath::Lent,
        _ if len == 0 => FramePath::Inline,
        _ => FramePath::Alone,
    }
}

/// The path of each frame of a message. `lend` reserves the one at an index as a loan if that can be
/// done.
#[inline]
pub(crate) fn message(
    link: &Capabilities,
    frames: impl Iterator<Item = Shape> + Clone,
    mut lend: impl FnMut(usize) -> bool,
) -> (SmallVec<[Entry; 2]>, Totals) {
    // What would be copied for certain, and the room that it would take in the record.
    let (mut copied, mut inline, mut all_small) = (0, 0, true);
    for frame in frames.clone() {
        match (frame.kind, frame.len) {
            (Host, 0) => {}
            (Host, len @ ..SMALLEST_LOAN) => {
                (copied, inline) = (copied + len, descriptor::inline_offset(inline) + len)
            }
            _ => all_small = false,
        }
    }
    // From version 3 the padding takes nothing from what is sent without waiting.
    let ignores_padding = link.version >= 3 && copied <= INLINE;
    if all_small && (inline <= INLINE || ignores_padding) {
        let totals = Totals { payload: copied, inline, ..Totals::default() };
        return (all_inline(frames.map(|frame| frame.len)), totals);
    }

    let below = if link.transport == Transport::Tcp { 256 * KIB } else { 16 * KIB };
    let mut packer = Packer {
        inline: 0,
        most_inline: match copied {
            _ if ignores_padding => inline,
            ..=INLINE => INLINE,
            _ => INLINE_BESIDE_BULK,
        },
        packs: [(Packing { below, up_to: MIB }, 0), (DEVICE_PACKING, 0)],
    };
    let mut totals = Totals::default();
    let entries = collect_small(frames.enumerate().map(|(index, Shape { len, kind, .. })| {
        let lent = kind == Host && len >= SMALLEST_LOAN && lend(index);
        let entry =
            Entry { len, kind, path: if lent { FramePath::Lent } else { packer.place(len, kind) } };
        totals.add(entry);
        entry
    }));
    (entries, totals)
}

/// Places the frames that are not lent, one after another.
struct Packer {
    inline: usize,
    most_inline: usize,
    /// For host and device frames: the policy, and the size of the open pack.
    packs: [(Packing, usize); 2],
}

impl Packer {
    #[inline(always)]
    fn place(&mut self, len: usize, kind: MemoryKind) -> FramePath {
        if len == 0 {
            return FramePath::Inline;
        }
        let fits = descriptor::inline_offset(self.inline) + len <= self.most_inline;
        if kind == Host && len <= INLINE && fits {
            self.inline = descriptor::inline_offset(self.inline) + len;
            return FramePath::Inline;
        }
        let (packing, used) = &mut self.packs[usize::from(kind == Device)];
        let end = descriptor::aligned(*used, kind) + len;
        if len >= packing.below {
            FramePath::Alone
        } else if *used == 0 || end > packing.up_to {
            *used = len;
            FramePath::NewPack
        } else {
            *used = end;
            FramePath::Packed
        }
    }
}

/// What the descriptor of a message without bulk data says of it.
#[inline]
pub(crate) fn no_bulk(link: &Capabilities) -> Bulk {
    Bulk {
        transfer: 0,
        host_chunk: if link.transport == Transport::Rdma { 24 } else { 20 },
        device_chunk: DEVICE_CHUNK,
        staged: !link.reaches_device,
        separate: false,
        direct: None,
    }
}

/// How a message's `segments` of bulk data travel. `frame` describes one by its index.
/// The caller numbers the transfer.
#[inline]
pub(crate) fn bulk(
    link: &Capabilities,
    segments: &[Segment],
    frame: impl Fn(usize) -> Shape,
) -> Bulk {
    let mut bulk = no_bulk(link);
    let len = || segments.iter().map(|segment| segment.len).sum::<usize>();
    let frames =
        || segments.iter().flat_map(|segment| &segment.frames).map(|&(index, _)| frame(index));
    let pieces = || frames().map(|frame| frame.pieces).sum::<usize>();
    if segments.iter().any(|segment| segment.kind == Device) {
        if link.maps_device
            && frames().all(|frame| frame.kind == Device && frame.in_place)
            && pieces() <= direct::most_map_entries(len(), link.version)
        {
            bulk.direct = Some(Direct(0));
        }
        let unstaged = |segment: &Segment| match segment.frames[..] {
            [(index, _)] => matches!(frame(index), Shape { in_place: true, pieces: 1, .. }),
            _ => false,
        };
        let mut long = segments.iter().filter(|segment| segment.len > 1 << DEVICE_CHUNK);
        // A peer of version 1 stages two chunks, however large.
        if link.version >= 2 && long.all(unstaged) {
            bulk.device_chunk = UNSTAGED_DEVICE_CHUNK;
        }
    } else if link.direct && !segments.is_empty() {
        let (len, pieces) = (len(), pieces());
        if pieces <= direct::most_map_entries(len, link.version) && len >= pieces * SMALLEST_PIECES
        {
            let share = if len < SMALLEST_SPLIT { 0 } else { senders_share(len, pieces) };
            bulk.direct = Some(Direct(share));
        }
    }
    bulk
}

/// The next best way to send bulk data that has found no room to stage: device data by way of the
/// host, and then in small chunks. `None` for that last way, to which the cap does not apply.
pub(super) fn leaner(bulk: Bulk) -> Option<Bulk> {
    match bulk {
        Bulk { staged: false, .. } => Some(Bulk { staged: true, ..bulk }),
        Bulk { host_chunk: LEANEST_CHUNK, .. } => None,
        _ => Some(Bulk { host_chunk: LEANEST_CHUNK, ..bulk }),
    }
}

/// The sixteenths at which both sides finish together. Reading scattered pieces is slow, as the kernel
/// pins each; writing them to the one buffer in which a pack lands is not.
fn senders_share(len: usize, pieces: usize) -> u8 {
    let reading = len + pieces * PINNING;
    ((16 * reading + len) / (reading + len)).min(15) as u8
}

/// The most that a direct copy moves before other jobs and tasks get a turn. Each step costs a system
/// call, and a small message on a `shared` connection waits for one at each end.
pub(super) fn direct_step(shared: bool) -> usize {
    if shared { 96 * KIB } else { 512 * KIB }
}

/// How many requests' worth of a transfer of `len` bytes may be in flight. On TCP a small message
/// queues behind it all.
pub(super) fn requests_in_flight(
    link: &Capabilities,
    len: usize,
    shared: impl FnOnce() -> bool,
) -> usize {
    let makes_way = link.transport == Transport::Tcp && len >= LONG_TRANSFER && shared();
    if makes_way { REQUESTS_IN_FLIGHT / CHUNKS_IN_FLIGHT } else { REQUESTS_IN_FLIGHT }
}

/// The size of the chunks of a segment of `len` bytes that is sent from memory of this `kind`, and
/// whether UCX may be given device memory for it. A Python peer, with no `bulk`, takes it whole.
pub(super) fn chunking(bulk: Option<Bulk>, len: usize, kind: MemoryKind) -> (usize, bool) {
    match bulk {
        None => (len.max(1), true),
        Some(bulk) if kind == Device && !bulk.staged => (1 << bulk.device_chunk, true),
        Some(bulk) => (1 << bulk.host_chunk, false),
    }
}

/// What UCX is given for one chunk on one side. The two sides choose apart.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum ChunkPath {
    /// Nothing, since it is empty or unwanted. Receiving none of it releases its sender.
    Nowhere,
    /// The memory as it lies.
    InPlace,
    /// A list of its pieces, which UCX gathers as they are copied into a queue or a socket.
    Gathered,
    /// Staging memory, which we copy it to or from.
    ViaHost,
    ViaPinned,
    ViaDevice,
}

/// `on_device` is from [`chunking`].
pub(super) fn chunk(
    link: &Capabilities,
    sending: bool,
    on_device: bool,
    memory: Shape,
) -> ChunkPath {
    match memory.kind {
        _ if memory.pieces == 0 => ChunkPath::Nowhere,
        Device if !on_device => ChunkPath::ViaPinned,
        _ if memory.in_place => ChunkPath::InPlace,
        Device => ChunkPath::ViaDevice,
        Host if sending && is_copied(link) => ChunkPath::Gathered,
        Host => ChunkPath::ViaHost,
    }
}

/// How many chunks of up to `longest` bytes one transfer stages at a time.
pub(super) fn staged_chunks(stage: Stage, longest: usize) -> usize {
    match stage {
        Stage::Device(_) => (DEVICE_STAGING / longest).clamp(1, 2),
        Stage::Host | Stage::Pinned(_) => CHUNKS_IN_FLIGHT,
    }
}

/// Whether `len` bytes of host memory go to UCX as a list, which it does not register. Its way of
/// revoking a registration crashes unless its cache is working, and where it has to copy the data
/// anyway, registering gains nothing.
pub(super) fn goes_as_list(link: &Capabilities, len: usize) -> bool {
    is_copied(link) && len >= RENDEZVOUS
}

/// Whether RDMA reads `len` bytes of host memory where they lie. Less is copied.
pub(super) fn is_worth_registering(len: usize) -> bool {
    len >= RENDEZVOUS
}

/// Whether registering `len` bytes holds up a runtime's thread no longer than starting another would.
pub(super) fn registers_quickly(len: usize) -> bool {
    len <= MIB
}

/// Whether the link copies host data on its way, and so needs no memory to be registered.
fn is_copied(link: &Capabilities) -> bool {
    matches!(link.transport, Transport::SharedMemory | Transport::Tcp)
}

#[cfg(test)]
mod tests;
