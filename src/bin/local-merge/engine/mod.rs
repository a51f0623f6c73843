//! The computing half of a worker: it holds the tables, partitions them and joins.

#[cfg(feature = "cuda")]
mod cuda;
mod host;

use anyhow::{Result, ensure};
use bytes::Bytes;
use ucx_comm::Frame;

#[cfg(feature = "cuda")]
pub use cuda::CudaEngine;
pub use host::HostEngine;

use crate::workload::{Digest, ROW_BYTES};

/// Every method has finished its work, on the GPU too, when it returns.
pub trait Engine {
    /// Splits both tables by key into one part for each worker, adding `stamp` to each payload.
    fn partition(&mut self, stamp: u64) -> Result<Vec<Part>>;

    /// Joins the left rows of `parts` with their right rows, and keeps the result.
    fn join(&mut self, parts: &[Part]) -> Result<()>;

    /// Digests the last result.
    fn digest(&self, stamp: u64) -> Result<Digest>;

    /// Tells a CUDA profiler to record until this engine is dropped.
    fn start_profile(&mut self) -> Result<()> {
        Ok(())
    }

    /// The GPU memory that it holds, in bytes.
    fn device_memory(&self) -> usize {
        0
    }
}

/// All that one worker has for another: rows of the left table, then rows of the right.
#[derive(Debug)]
pub struct Part {
    pub left_rows: usize,
    pub rows: Frame,
}

impl Part {
    pub fn received(left_rows: usize, rows: Frame) -> Result<Self> {
        let whole = rows.len().is_multiple_of(ROW_BYTES) && left_rows <= rows.len() / ROW_BYTES;
        ensure!(whole, "received {} bytes that claim to hold {left_rows} left rows", rows.len());
        Ok(Self { left_rows, rows })
    }

    pub fn empty() -> Self {
        Self { left_rows: 0, rows: Frame::Host(Bytes::new()) }
    }

    fn right_rows(&self) -> usize {
        self.rows.len() / ROW_BYTES - self.left_rows
    }
}

/// Where each bucket starts if they lie end to end, and lastly where they end.
fn offsets(counts: impl IntoIterator<Item = usize>) -> Vec<usize> {
    let ends = counts.into_iter().scan(0, |end, count| {
        *end += count;
        Some(*end)
    });
    [0].into_iter().chain(ends).collect()
}

/// Cuts a buffer into parts, given the [`offsets`] of each worker's left and right buckets.
fn cut(offsets: &[usize], slice: impl Fn(std::ops::Range<usize>) -> Frame) -> Vec<Part> {
    let parts = offsets.windows(3).step_by(2).map(|bounds| Part {
        left_rows: bounds[1] - bounds[0],
        rows: slice(bounds[0] * ROW_BYTES..bounds[2] * ROW_BYTES),
    });
    parts.collect()
}
