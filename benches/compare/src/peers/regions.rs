//! The memory of a peer that takes plain addresses.

use anyhow::{Context as _, Result};
use ucx_comm::cudarc::driver::CudaSlice;

use crate::cuda::{self, Allocation, Gpu};
use crate::job::{Memory, Piece, Work};
use crate::payload;

/// A region to send from and one to receive into, each of [`Work::region`] bytes.
pub struct Regions<'a> {
    pub source: u64,
    pub destination: u64,
    pub pieces: Vec<Piece>,
    owner: Owner<'a>,
}

enum Owner<'a> {
    Host { _source: Vec<u8>, destination: Vec<u8> },
    Device { gpu: &'a Gpu, _allocations: Vec<Allocation>, _slices: Vec<CudaSlice<u8>> },
}

impl<'a> Regions<'a> {
    pub fn new(work: &Work, gpu: Option<&'a Gpu>) -> Result<Self> {
        let (len, pieces) = (work.region(), work.pieces());
        if !work.memory.is_device() {
            let (from, mut to) = (payload::pattern(0, len), payload::blank(len));
            let (source, destination) = (from.as_ptr() as u64, to.as_mut_ptr() as u64);
            let owner = Owner::Host { _source: from, destination: to };
            return Ok(Self { source, destination, pieces, owner });
        }
        let gpu = gpu.context("this team has no GPU")?;
        let (mut allocations, mut slices) = (Vec::new(), Vec::new());
        let [source, destination] = if work.memory == Memory::CudaSlice {
            slices = vec![gpu.slice(len)?, gpu.slice(len)?];
            [0, 1].map(|i| gpu.address(&slices[i]))
        } else {
            allocations = vec![Allocation::new(gpu, len)?, Allocation::new(gpu, len)?];
            [0, 1].map(|i| allocations[i].address())
        };
        // SAFETY: both were just allocated with this length.
        unsafe { gpu.prepare(source, destination, len) }?;
        let owner = Owner::Device { gpu, _allocations: allocations, _slices: slices };
        Ok(Self { source, destination, pieces, owner })
    }

    /// Checks that each piece has arrived.
    pub fn check(&self) -> Result<()> {
        match &self.owner {
            Owner::Host { destination, .. } => self.pieces.iter().try_for_each(|piece| {
                payload::check(&destination[piece.destination.clone()], piece.source.start)
            }),
            Owner::Device { gpu, .. } => cuda::sample(self.pieces.iter()).try_for_each(|piece| {
                let address = self.destination + piece.destination.start as u64;
                // SAFETY: every piece lies within the region, which `self` keeps alive.
                unsafe { gpu.check(address, piece.source.len(), piece.source.start) }
            }),
        }
    }
}
