//! Partitions and joins on the GPU, with the kernels of `merge.cu`.

#![allow(unsafe_code)]

use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use ucx_comm::cudarc::driver::{
    CudaContext, CudaFunction, CudaSlice, CudaStream, DeviceRepr, LaunchConfig, Profiler,
    PushKernelArg, ValidAsZeroBits,
};
use ucx_comm::cudarc::nvrtc::Ptx;
use ucx_comm::{DevicePool, Frame};

use super::{Engine, Part, cut, offsets};
use crate::workload::{Digest, ROW_BYTES, Row};

const BLOCK: u32 = 512;

pub struct CudaEngine {
    profiler: Option<Profiler>,
    stream: Arc<CudaStream>,
    kernels: Kernels,
    pool: DevicePool,
    /// The left table, then the right.
    tables: CudaSlice<u8>,
    rows: u32,
    /// A left and a right bucket for each worker.
    cursors: CudaSlice<u32>,
    heads: CudaSlice<u32>,
    /// Three words for each left row.
    entries: CudaSlice<u64>,
    /// Three words for each right row, which the unique left keys match once at most.
    joined: CudaSlice<u64>,
    matches: CudaSlice<u64>,
}

struct Kernels {
    count: CudaFunction,
    scatter: CudaFunction,
    build: CudaFunction,
    probe: CudaFunction,
}

impl CudaEngine {
    /// Moves the tables to the GPU of `pool`, from which parts will be allocated.
    pub fn new(tables: Vec<Row>, workers: usize, pool: DevicePool) -> Result<Self> {
        let context = CudaContext::new(pool.ordinal())?;
        let module = context.load_module(Ptx::from_src(include_str!("merge.ptx")))?;
        let stream = context.default_stream();
        Ok(Self {
            profiler: None,
            kernels: Kernels {
                count: module.load_function("count")?,
                scatter: module.load_function("scatter")?,
                build: module.load_function("build")?,
                probe: module.load_function("probe")?,
            },
            pool,
            tables: stream
                .clone_htod(tables.as_flattened().as_flattened())
                .context("cannot move the tables to the GPU; try a smaller --chunk-size")?,
            rows: tables.len().try_into()?,
            cursors: stream.alloc_zeros(2 * workers)?,
            heads: stream.alloc_zeros(1)?,
            entries: stream.alloc_zeros(1)?,
            joined: stream.alloc_zeros(1)?,
            matches: stream.alloc_zeros(1)?,
            stream,
        })
    }

    /// Makes a hash table of the left rows, and returns its number of chains.
    fn build(&mut self, parts: &[Part]) -> Result<u32> {
        let firsts = offsets(parts.iter().map(|part| part.left_rows));
        let total = firsts[parts.len()];
        let chains = u32::try_from(2 * total + 1)?;
        grow(&mut self.heads, chains as usize)?;
        grow(&mut self.entries, 3 * total)?;
        self.stream.memset_zeros(&mut self.heads)?;

        for (part, first) in parts.iter().zip(firsts).filter(|(part, _)| part.left_rows > 0) {
            let (rows, first) = (part.left_rows as u32, first as u32);
            let frame = part.rows.as_device().context(NOT_ON_THE_GPU)?;
            frame.read::<u64, _>(&self.stream, |words| {
                let left = words.slice(..2 * part.left_rows);
                let mut launch = self.stream.launch_builder(&self.kernels.build);
                launch.arg(&left).arg(&rows).arg(&mut self.heads).arg(&chains);
                launch.arg(&mut self.entries).arg(&first);
                // SAFETY: the arguments are those of `build`. There are `chains` heads, and an
                // entry for every left row of every part.
                unsafe { launch.launch(grid(rows, 0)) }
            })??;
        }
        Ok(chains)
    }

    fn probe(&mut self, parts: &[Part], chains: u32) -> Result<()> {
        grow(&mut self.joined, 3 * parts.iter().map(Part::right_rows).sum::<usize>())?;
        let capacity = self.joined.len() as u64 / 3;
        self.stream.memset_zeros(&mut self.matches)?;

        for part in parts.iter().filter(|part| part.right_rows() > 0) {
            let rows = u32::try_from(part.right_rows())?;
            let frame = part.rows.as_device().context(NOT_ON_THE_GPU)?;
            frame.read::<u64, _>(&self.stream, |words| {
                let right = words.slice(2 * part.left_rows..);
                let mut launch = self.stream.launch_builder(&self.kernels.probe);
                launch.arg(&right).arg(&rows).arg(&self.heads).arg(&chains).arg(&self.entries);
                launch.arg(&mut self.joined).arg(&capacity).arg(&mut self.matches);
                // SAFETY: the arguments are those of `probe`. The chains hold only entries that
                // `build` wrote, and the kernel stores no more than `capacity` rows.
                unsafe { launch.launch(grid(rows, 0)) }
            })??;
        }
        Ok(())
    }
}

impl Engine for CudaEngine {
    fn partition(&mut self, stamp: u64) -> Result<Vec<Part>> {
        let buckets = self.cursors.len() as u32;
        let grid = grid(self.rows, buckets);

        self.stream.memset_zeros(&mut self.cursors)?;
        let mut launch = self.stream.launch_builder(&self.kernels.count);
        launch.arg(&self.tables).arg(&self.rows).arg(&buckets).arg(&mut self.cursors);
        // SAFETY: the arguments are those of `count`, and each bucket has a counter in `cursors`
        // and in shared memory.
        unsafe { launch.launch(grid) }?;

        let counts = self.stream.clone_dtoh(&self.cursors)?;
        let offsets = offsets(counts.iter().map(|&count| count as usize));
        let starts: Vec<_> = offsets[..counts.len()].iter().map(|&start| start as u32).collect();
        self.stream.memcpy_htod(&starts, &mut self.cursors)?;

        let mut buffer = self.pool.alloc(self.rows as usize * ROW_BYTES)?;
        buffer.write::<u64, _>(&self.stream, |mut output| {
            let mut launch = self.stream.launch_builder(&self.kernels.scatter);
            launch.arg(&self.tables).arg(&self.rows).arg(&buckets).arg(&mut self.cursors);
            launch.arg(&stamp).arg(&mut output);
            // SAFETY: as for `count`, whose figures give every row its own place in `output`.
            unsafe { launch.launch(grid) }
        })??;
        self.stream.synchronize()?;

        let frame = buffer.freeze();
        Ok(cut(&offsets, |range| Frame::Device(frame.slice(range))))
    }

    fn join(&mut self, parts: &[Part]) -> Result<()> {
        let chains = self.build(parts)?;
        self.probe(parts, chains)?;
        Ok(self.stream.synchronize()?)
    }

    fn digest(&self, stamp: u64) -> Result<Digest> {
        let words = 3 * self.stream.clone_dtoh(&self.matches)?[0] as usize;
        ensure!(words <= self.joined.len(), "received the same left rows more than once");
        let joined = self.stream.clone_dtoh(&self.joined.slice(..words))?;
        Ok(Digest::of(joined.as_chunks().0.iter().copied(), stamp))
    }

    fn start_profile(&mut self) -> Result<()> {
        self.stream.context().bind_to_thread()?;
        self.profiler = Some(Profiler::new()?);
        Ok(())
    }

    fn device_memory(&self) -> usize {
        let table = self.heads.num_bytes() + self.entries.num_bytes();
        self.pool.stats().reserved + self.tables.num_bytes() + table + self.joined.num_bytes()
    }
}

const NOT_ON_THE_GPU: &str = "received rows that are not in device memory";

/// Makes `slice` at least `len` long, discarding its contents if it must.
fn grow<T: DeviceRepr + ValidAsZeroBits>(slice: &mut CudaSlice<T>, len: usize) -> Result<()> {
    if slice.len() < len {
        let larger = slice.stream().alloc_zeros(len);
        *slice = larger.context("the join does not fit the GPU; try a smaller --chunk-size")?;
    }
    Ok(())
}

fn grid(rows: u32, shared_counters: u32) -> LaunchConfig {
    LaunchConfig {
        grid_dim: (rows.div_ceil(BLOCK), 1, 1),
        block_dim: (BLOCK, 1, 1),
        shared_mem_bytes: shared_counters * size_of::<u32>() as u32,
    }
}
