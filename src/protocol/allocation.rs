//! How one process names an allocation on a GPU to another on its host.

use bytes::{Buf, BufMut};
use serde::{Deserialize, Serialize};

use super::{Malformed, size};

/// All that CUDA IPC needs in order to map an allocation.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Allocation {
    /// Tells it from every other that its process has had, at whatever address.
    pub id: u64,
    /// Where its owner has it.
    pub address: usize,
    pub len: usize,
    /// A `CUipcMemHandle`.
    pub handle: [u64; 8],
}

impl Allocation {
    pub const LEN: usize = 88;

    pub fn encode(&self, out: &mut Vec<u8>) {
        let place = [self.id, self.address as u64, self.len as u64];
        place.into_iter().chain(self.handle).for_each(|word| out.put_u64_le(word));
    }

    /// Takes one off the front.
    pub fn decode(bytes: &mut &[u8]) -> Result<Self, Malformed> {
        let mut bytes = super::take(bytes, Self::LEN)?;
        let [id, address, len] = [(); 3].map(|()| bytes.get_u64_le());
        let handle = [(); 8].map(|()| bytes.get_u64_le());
        Ok(Self { id, address: size(address), len: size(len), handle })
    }

    pub fn overlaps(&self, other: &Self) -> bool {
        let ends_after = |one: &Self, start| one.address.saturating_add(one.len) > start;
        ends_after(self, other.address) && ends_after(other, self.address)
    }

    /// Where in it the `len` bytes at `address` start, if it holds them all.
    pub fn offset_of(&self, address: usize, len: usize) -> Option<usize> {
        let offset = address.checked_sub(self.address)?;
        (offset.checked_add(len)? <= self.len).then_some(offset)
    }
}
