//! Message descriptors: a message's header, its frames' sizes and kinds, and how each frame travels.

use bytes::{Buf, BufMut};

use super::direct::Direct;
use super::limits::LARGEST_MESSAGE;
use super::{FileId, FrameInfo, LoanId, Malformed, MemoryKind, size, take};

/// The most host payload that always goes without waiting for the receiver. Before version 3, the
/// padding between frames counts too.
pub const INLINE: usize = 32 << 10;
/// A frame's entry, with a loan's id.
pub const LONGEST_ENTRY: usize = 8 + LOAN_LEN;
const LOAN_LEN: usize = 24;
/// Chunks are 64 KiB to 1 GiB, as powers of two.
const CHUNK_POWERS: std::ops::RangeInclusive<u8> = 16..=30;

const DEVICE: u64 = 0x80;
const STAGED: u8 = 1;
const SEPARATE: u8 = 2;
const DIRECT: u8 = 4;
const BUFFERED: u8 = 8;

/// Where frames start within the inline bytes and within a pack.
#[inline]
pub fn alignment(kind: MemoryKind) -> usize {
    if kind == MemoryKind::Host { 64 } else { 256 }
}

/// How a frame travels.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum FramePath {
    /// In the record.
    Inline = 0,
    /// It stays in the sender's shared memory.
    Lent = 1,
    /// As a segment of bulk data.
    Alone = 2,
    /// At the start of a new segment, a pack, that later frames of its kind can join.
    NewPack = 3,
    /// In the latest pack of its kind.
    Packed = 4,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Entry {
    pub len: usize,
    pub kind: MemoryKind,
    pub path: FramePath,
}

impl Entry {
    #[inline]
    pub fn info(self) -> FrameInfo {
        FrameInfo::new(self.len, self.kind)
    }
}

/// Sums over a descriptor's entries. They saturate.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Totals {
    /// The bytes in all frames, in those on a device, and in those that are lent.
    pub payload: usize,
    pub on_device: usize,
    pub lent: usize,
    /// Those in host frames that travel as bulk data.
    pub bulk_on_host: usize,
    /// The inline frames, with their padding.
    pub inline: usize,
    pub has_device: bool,
    pub has_bulk: bool,
}

impl Totals {
    /// The totals of frames that each travel alone.
    pub fn of(frames: &[FrameInfo]) -> Self {
        let mut totals = Self::default();
        for frame in frames {
            totals.add(Entry { len: frame.len(), kind: frame.kind(), path: FramePath::Alone });
        }
        totals
    }

    /// The bytes that are at the receiver's disposal as soon as the record is: inline, or lent.
    #[inline]
    pub fn with_record(&self) -> usize {
        self.payload.saturating_sub(self.on_device).saturating_sub(self.bulk_on_host)
    }

    /// Whether every frame is inline, and on the host.
    #[inline]
    pub fn is_all_inline(&self) -> bool {
        !self.has_bulk && !self.has_device && self.lent == 0
    }

    #[inline(always)]
    pub fn add(&mut self, Entry { len, kind, path }: Entry) {
        self.payload = self.payload.saturating_add(len);
        if kind == MemoryKind::Device {
            (self.has_device, self.on_device) = (true, self.on_device.saturating_add(len));
        }
        match path {
            FramePath::Inline if len == 0 => {}
            FramePath::Inline => self.inline = inline_offset(self.inline) + len,
            FramePath::Lent => self.lent = self.lent.saturating_add(len),
            FramePath::Alone | FramePath::NewPack | FramePath::Packed => {
                self.has_bulk = true;
                if kind == MemoryKind::Host {
                    self.bulk_on_host = self.bulk_on_host.saturating_add(len);
                }
            }
        }
    }
}

/// How a descriptor's bulk data is cut up and moved.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Bulk {
    /// The lower half of its UCX tag.
    pub transfer: u32,
    /// Chunks are 2 to these powers.
    pub host_chunk: u8,
    pub device_chunk: u8,
    /// Device frames leave from host memory, in host chunks.
    pub staged: bool,
    /// Each frame should get an allocation of its own.
    pub separate: bool,
    /// A direct copy is tried before UCX is.
    pub direct: Option<Direct>,
}

/// From version 3: where a message's inline frames lie in its sender's send buffer.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Buffered {
    /// The counter in the ledger that frees the room.
    pub slot: u32,
    pub offset: u32,
}

/// A descriptor whose parts are known to agree with each other.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct MessageDescriptor<'a> {
    pub bulk: Bulk,
    table: &'a [[u8; 8]],
    loans: &'a [[u8; LOAN_LEN]],
    pub buffered: Option<Buffered>,
    /// The header, then unless they are `buffered` the inline frames, each aligned from its end.
    pub contents: &'a [u8],
    pub header_len: usize,
    pub totals: Totals,
}

impl<'a> MessageDescriptor<'a> {
    /// Appends a descriptor, up to its inline frames. Unless those are `buffered`, they follow it as
    /// [`padded`] gives them.
    #[inline]
    pub fn encode(
        out: &mut Vec<u8>,
        bulk: Bulk,
        entries: &[Entry],
        loans: impl Iterator<Item = LoanId>,
        header: &[u8],
        buffered: Option<Buffered>,
    ) {
        out.extend_from_slice(&bulk.transfer.to_le_bytes());
        let direct = bulk.direct.map_or(0, |Direct(share)| DIRECT | share << 4);
        let flags = (u8::from(bulk.staged) * STAGED)
            | (u8::from(bulk.separate) * SEPARATE)
            | direct
            | (u8::from(buffered.is_some()) * BUFFERED);
        out.extend_from_slice(&[bulk.host_chunk, bulk.device_chunk, flags]);
        out.extend_from_slice(&(header.len() as u32).to_le_bytes());
        out.extend_from_slice(&(entries.len() as u32).to_le_bytes());
        let table = out.len();
        out.resize(table + 8 * entries.len(), 0);
        for (word, entry) in out[table..].as_chunks_mut().0.iter_mut().zip(entries) {
            let kind = if entry.kind == MemoryKind::Host { 0 } else { DEVICE };
            *word = ((entry.len as u64) << 8 | kind | entry.path as u64).to_le_bytes();
        }
        for loan in loans {
            out.put_u32_le(loan.slot);
            out.put_u32_le(loan.slab.descriptor);
            out.put_u64_le(loan.slab.inode);
            out.put_u64_le(loan.offset as u64);
        }
        if let Some(Buffered { slot, offset }) = buffered {
            out.put_u32_le(slot);
            out.put_u32_le(offset);
        }
        out.extend_from_slice(header);
    }

    pub fn decode(mut bytes: &'a [u8]) -> Result<Self, Malformed> {
        let transfer = bytes.try_get_u32_le()?;
        let (host_chunk, device_chunk, flags) =
            (bytes.try_get_u8()?, bytes.try_get_u8()?, bytes.try_get_u8()?);
        if !CHUNK_POWERS.contains(&host_chunk) || !CHUNK_POWERS.contains(&device_chunk) {
            return Err(Malformed("a chunk size is out of range"));
        }
        let (staged, separate) = (flags & STAGED != 0, flags & SEPARATE != 0);
        let direct = (flags & DIRECT != 0).then_some(Direct(flags >> 4));
        let bulk = Bulk { transfer, host_chunk, device_chunk, staged, separate, direct };
        let header_len = bytes.try_get_u32_le()? as usize;
        let frames = bytes.try_get_u32_le()? as usize;
        let table = take(&mut bytes, frames.saturating_mul(8))?.as_chunks().0;

        let (mut totals, mut lent, mut packs) = (Totals::default(), 0, [false; 2]);
        for word in table {
            // Most frames of a long table are small and on the host.
            if word[0] == FramePath::Inline as u8
                && let len @ 1..=INLINE = size(u64::from_le_bytes(*word) >> 8)
            {
                totals.payload += len;
                totals.inline = inline_offset(totals.inline) + len;
                continue;
            }
            let entry = entry(word).ok_or(Malformed("a frame's path is unknown"))?;
            totals.add(entry);
            let pack = &mut packs[usize::from(entry.kind == MemoryKind::Device)];
            match (entry.path, entry.kind, entry.len) {
                _ if totals.payload > LARGEST_MESSAGE => {
                    return Err(Malformed("a message is too large"));
                }
                (FramePath::Inline, MemoryKind::Host, _)
                | (FramePath::Inline, _, 0)
                | (FramePath::Alone, _, 1..) => {}
                (FramePath::Lent, MemoryKind::Host, 1..) => lent += 1,
                (FramePath::NewPack, _, 1..) => *pack = true,
                (FramePath::Packed, _, 1..) if *pack => {}
                _ => return Err(Malformed("a frame cannot take its path")),
            }
        }
        if totals.payload > LARGEST_MESSAGE {
            return Err(Malformed("a message is too large"));
        }
        let loans = take(&mut bytes, lent * LOAN_LEN)?.as_chunks().0;
        let buffered = match flags & BUFFERED {
            0 => None,
            _ if totals.is_all_inline() => {
                Some(Buffered { slot: bytes.try_get_u32_le()?, offset: bytes.try_get_u32_le()? })
            }
            _ => return Err(Malformed("a buffered message has other frames")),
        };
        if bytes.len() != header_len + if buffered.is_some() { 0 } else { totals.inline } {
            return Err(Malformed("a descriptor's contents do not match its table"));
        }
        Ok(Self { bulk, table, loans, buffered, contents: bytes, header_len, totals })
    }

    #[inline]
    pub fn entries(&self) -> impl ExactSizeIterator<Item = Entry> + use<'a> {
        self.table.iter().map(|word| entry(word).expect("`decode` checked the table"))
    }

    /// One for each lent frame, in order.
    pub fn loans(&self) -> impl Iterator<Item = LoanId> + use<'a> {
        self.loans.iter().map(|loan| {
            let mut loan = &loan[..];
            let slot = loan.get_u32_le();
            let slab = FileId { descriptor: loan.get_u32_le(), inode: loan.get_u64_le() };
            LoanId { slot, slab, offset: size(loan.get_u64_le()) }
        })
    }
}

#[inline(always)]
fn entry(word: &[u8; 8]) -> Option<Entry> {
    let word = u64::from_le_bytes(*word);
    let kind = if word & DEVICE == 0 { MemoryKind::Host } else { MemoryKind::Device };
    let path = match word & 0x7f {
        0 => FramePath::Inline,
        1 => FramePath::Lent,
        2 => FramePath::Alone,
        3 => FramePath::NewPack,
        4 => FramePath::Packed,
        _ => return None,
    };
    Some(Entry { len: size(word >> 8), kind, path })
}

/// The UCX tag of a transfer to the side whose id for the connection is `connection`.
pub fn bulk_tag(connection: u32, transfer: u32) -> u64 {
    u64::from(connection) << 32 | u64::from(transfer)
}

/// Gives `put` the inline frames and the padding between them.
#[inline]
pub fn padded<'a>(frames: impl Iterator<Item = &'a [u8]>, mut put: impl FnMut(&[u8])) {
    let mut used = 0;
    for frame in frames.filter(|frame| !frame.is_empty()) {
        let start = inline_offset(used);
        if start > used {
            put(&[0; 64][..start - used]);
        }
        put(frame);
        used = start + frame.len();
    }
}

/// How much [`padded`] gives for frames of these sizes.
#[inline]
pub fn padded_len(lens: impl Iterator<Item = usize>) -> usize {
    lens.filter(|&len| len > 0).fold(0, |used, len| inline_offset(used) + len)
}

/// Where the next inline frame starts, after `used` bytes of them.
#[inline]
pub fn inline_offset(used: usize) -> usize {
    aligned(used, MemoryKind::Host)
}

/// A mask, since `next_multiple_of` would divide.
#[inline(always)]
pub fn aligned(offset: usize, kind: MemoryKind) -> usize {
    (offset + alignment(kind) - 1) & !(alignment(kind) - 1)
}

/// A run of bulk data: one frame, or a pack of them.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Segment {
    pub kind: MemoryKind,
    pub len: usize,
    /// Each frame's index in the message, and its offset here.
    pub frames: Vec<(usize, usize)>,
}

/// A descriptor's segments, in the order in which they are sent.
pub fn segments(entries: impl Iterator<Item = Entry>) -> Vec<Segment> {
    let mut segments = Vec::<Segment>::new();
    let mut packs = [None; 2];
    for (index, Entry { len, kind, path }) in entries.enumerate() {
        let pack = &mut packs[usize::from(kind == MemoryKind::Device)];
        match (path, *pack) {
            (FramePath::Inline | FramePath::Lent, _) => {}
            (FramePath::Packed, Some(pack)) => {
                let segment: &mut Segment = &mut segments[pack];
                let offset = aligned(segment.len, kind);
                segment.frames.push((index, offset));
                segment.len = offset + len;
            }
            _ => {
                if path != FramePath::Alone {
                    *pack = Some(segments.len());
                }
                segments.push(Segment { kind, len, frames: [(index, 0)].into() });
            }
        }
    }
    segments
}
