//! Direct copies: which side copies which bytes, and the maps that tell it where they lie.

use std::ops::Range;

use bytes::{Buf, BufMut};
use smallvec::SmallVec;

use super::descriptor::alignment;
use super::{Allocation, Malformed, MemoryKind, size};

pub const MAP_ENTRY_LEN: usize = 24;
/// Set in the transfer number of what a receiver sends back.
pub const REPLY: u32 = 1 << 31;

/// Where some of a transfer's bytes lie in one side's memory.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct MapEntry {
    /// Their place in the transfer.
    pub offset: usize,
    /// Where they start.
    pub address: usize,
    /// How many there are.
    pub len: usize,
}

/// Who copies a descriptor's bulk data, if UCX does not: the sender writes the last so many sixteenths,
/// fewer than 16, and the receiver reads the rest. Device data is all the receiver's to copy.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Direct(pub u8);

impl Direct {
    /// From version 4, for device data: the receiver may keep a view of it.
    pub const LENDS: Self = Self(1);

    /// The receiver's share of `len` bytes, and the sender's.
    pub fn shares(self, len: usize) -> (Range<usize>, Range<usize>) {
        let middle = len - len / 16 * usize::from(self.0);
        (0..middle, middle..len)
    }
}

/// The most entries in a map for a transfer of `len` bytes, with a peer of wire `version`.
pub fn most_map_entries(len: usize, version: u16) -> usize {
    if version < 3 { 1024 } else { (len / 2048).clamp(1024, 1 << 20) }
}

pub fn encode_map(entries: &[MapEntry]) -> Vec<u8> {
    let mut out = Vec::with_capacity(entries.len() * MAP_ENTRY_LEN);
    for &MapEntry { offset, address, len } in entries {
        [offset, address, len].into_iter().for_each(|word| out.put_u64_le(word as u64));
    }
    out
}

/// The entries are in order, within `share`, and end within the address space.
pub fn decode_map(bytes: &[u8], share: Range<usize>) -> Result<SmallVec<[MapEntry; 1]>, Malformed> {
    let (rows, []) = bytes.as_chunks::<MAP_ENTRY_LEN>() else {
        return Err(Malformed("a map is cut short"));
    };
    let (mut entries, mut end) = (SmallVec::with_capacity(rows.len()), share.start);
    for row in rows {
        let mut row = &row[..];
        let [offset, address, len] = [(); 3].map(|()| size(row.get_u64_le()));
        if !(end..share.end).contains(&offset)
            || !(1..=share.end - offset).contains(&len)
            || address.checked_add(len).is_none()
        {
            return Err(Malformed("a map is out of order or out of bounds"));
        }
        entries.push(MapEntry { offset, address, len });
        end = offset + len;
    }
    Ok(entries)
}

/// Whether a map leaves out nothing of `share` but the padding between frames, as a sender's must.
pub fn covers(entries: &[MapEntry], share: Range<usize>, kind: MemoryKind) -> bool {
    let ends = [share.start].into_iter().chain(entries.iter().map(|last| last.offset + last.len));
    let starts = entries.iter().map(|next| next.offset).chain([share.end]);
    ends.zip(starts).all(|(end, start)| start - end < alignment(kind))
}

/// The most allocations in a [`DeviceMap`].
pub const MOST_ALLOCATIONS: usize = 64;

/// From version 4: where all of a transfer lies on its sender's GPU.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct DeviceMap {
    /// The slot in the ledger that keeps the memory, until the receiver frees it.
    pub loan: Option<u32>,
    pub allocations: SmallVec<[Allocation; 1]>,
    pub entries: SmallVec<[MapEntry; 1]>,
}

impl DeviceMap {
    /// The longest that one can be, for a transfer of `len` bytes.
    pub fn longest(len: usize) -> usize {
        8 + MOST_ALLOCATIONS * Allocation::LEN + most_map_entries(len, 4) * MAP_ENTRY_LEN
    }

    pub fn encode(&self) -> Vec<u8> {
        let mut out = Vec::new();
        out.put_u32_le(self.loan.unwrap_or(u32::MAX));
        out.put_u32_le(self.allocations.len() as u32);
        self.allocations.iter().for_each(|allocation| allocation.encode(&mut out));
        out.extend(encode_map(&self.entries));
        out
    }

    /// The entries cover a transfer of `len` bytes.
    pub fn decode(mut bytes: &[u8], len: usize) -> Result<Self, Malformed> {
        let loan = Some(bytes.try_get_u32_le()?).filter(|&slot| slot != u32::MAX);
        let count = bytes.try_get_u32_le()? as usize;
        if count > MOST_ALLOCATIONS {
            return Err(Malformed("a map is too long"));
        }
        let allocations = (0..count).map(|_| Allocation::decode(&mut bytes));
        let allocations = allocations.collect::<Result<_, _>>()?;
        let entries = decode_map(bytes, 0..len)?;
        if !covers(&entries, 0..len, MemoryKind::Device) {
            return Err(Malformed("a map leaves out some of the data"));
        }
        Ok(Self { loan, allocations, entries })
    }
}
