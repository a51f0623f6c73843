//! One kernel on the other process's cache, mapped by CUDA IPC: the limit for a get or a put.

use std::ffi::{CStr, c_void};
use std::ptr::from_mut;
use std::slice;

use anyhow::{Context as _, Result, ensure};
use ucx_comm::cudarc::driver::{result, sys};

use super::cache::Cache;
use crate::cuda::{Allocation, Gpu};
use crate::job::{Pattern, Work};
use crate::member::Member;

/// Each block copies one page of `size` bytes, and each of its threads 16 bytes at a time.
const KERNEL: &CStr = c"
.version 7.0
.target sm_70
.address_size 64
.visible .entry copy_pages(.param .u64 from, .param .u64 to, .param .u64 list, .param .u64 size) {
    .reg .pred %done;
    .reg .u32 %block, %thread, %threads;
    .reg .u64 %from, %to, %list, %size, %source, %destination, %at, %step, %place, %low, %high;
    ld.param.u64 %from, [from];
    ld.param.u64 %to, [to];
    ld.param.u64 %list, [list];
    ld.param.u64 %size, [size];
    mov.u32 %block, %ctaid.x;
    mov.u32 %thread, %tid.x;
    mov.u32 %threads, %ntid.x;
    mad.wide.u32 %list, %block, 8, %list;
    ld.global.v2.u32 {%source, %destination}, [%list];
    mad.lo.u64 %from, %source, %size, %from;
    mad.lo.u64 %to, %destination, %size, %to;
    mul.wide.u32 %at, %thread, 16;
    mul.wide.u32 %step, %threads, 16;
again:
    setp.ge.u64 %done, %at, %size;
    @%done ret;
    add.u64 %place, %from, %at;
    ld.global.v2.u64 {%low, %high}, [%place];
    add.u64 %place, %to, %at;
    st.global.v2.u64 [%place], {%low, %high};
    add.u64 %at, %at, %step;
    bra again;
}";

const THREADS: u32 = 256;

/// The index of a page in the source, and in the destination.
type Entry = [u32; 2];

pub async fn serve(mut member: Member) -> Result<()> {
    let gpu = Gpu::open()?;
    let cache = Cache::new(member.role.leads, Some(&gpu))?;
    let handle = member.swap_addresses(export(&cache)?).await?;
    let copier = member.role.leads.then(|| Copier::new(&gpu, &cache, &handle)).transpose()?;
    while let Some(work) = member.next_work().await? {
        // SAFETY: the leader copies only during a run, and waits for each copy.
        unsafe { cache.prepare(&work) }?;
        match &copier {
            Some(copier) => copier.run(&mut member, &work).await?,
            None => while member.again().await? {},
        }
        // SAFETY: the last run has ended.
        unsafe { cache.check(&work) }?;
    }
    Ok(())
}

fn export(cache: &Cache) -> Result<[u8; 64]> {
    let mut handle = [0; 64];
    // SAFETY: a handle is 64 bytes with no alignment, and CUDA checks the address.
    unsafe { sys::cuIpcGetMemHandle(handle.as_mut_ptr().cast(), cache.address) }
        .result()
        .context("cannot export the cache by CUDA IPC")?;
    Ok(handle)
}

/// The kernel and the mapping last as long as the process.
struct Copier<'a> {
    gpu: &'a Gpu,
    ours: &'a Cache,
    theirs: u64,
    kernel: sys::CUfunction,
}

impl<'a> Copier<'a> {
    fn new(gpu: &'a Gpu, ours: &'a Cache, handle: &[u8]) -> Result<Self> {
        let reserved = <[u8; 64]>::try_from(handle)?.map(|byte| byte as _);
        let flags = sys::CUipcMem_flags::CU_IPC_MEM_LAZY_ENABLE_PEER_ACCESS as u32;
        let mut theirs = 0;
        // SAFETY: `gpu`'s context is current, CUDA checks the handle, and the PTX ends with a zero.
        let kernel = unsafe {
            sys::cuIpcOpenMemHandle_v2(&mut theirs, sys::CUipcMemHandle { reserved }, flags)
                .result()
                .context("cannot map the owner's cache by CUDA IPC")?;
            let module = result::module::load_data(KERNEL.as_ptr().cast());
            result::module::get_function(
                module.context("cannot load the kernel")?,
                c"copy_pages".into(),
            )?
        };
        Ok(Self { gpu, ours, theirs, kernel })
    }

    /// Each iteration fills a pinned list, copies it to the device, launches, and waits.
    async fn run(&self, member: &mut Member, work: &Work) -> Result<()> {
        ensure!(work.size.is_multiple_of(16), "the kernel needs pages of whole 16-byte words");
        let index = |offset| (offset / work.size) as u32;
        let pieces = work.pieces().into_iter();
        let entries: Vec<Entry> = pieces
            .map(|piece| [index(piece.source.start), index(piece.destination.start)])
            .collect();
        let mut pinned = Pinned::new(entries.len())?;
        let list = Allocation::new(self.gpu, size_of_val(&entries[..]))?;

        let (from, to) = match work.pattern {
            Pattern::Put => (self.ours.address, self.theirs),
            _ => (self.theirs, self.ours.address),
        };
        let mut values = [from, to, list.address(), work.size as u64];
        let mut arguments = values.each_mut().map(|value| from_mut(value).cast::<c_void>());
        let (grid, stream) = ((entries.len() as u32, 1, 1), self.gpu.stream.cu_stream());
        while member.again().await? {
            pinned.entries().copy_from_slice(&entries);
            // SAFETY: both lists have an entry for each block, and stay as they are until the wait
            // ends. Every page lies within its cache, and the arguments are the kernel's.
            unsafe {
                result::memcpy_htod_async(list.address(), pinned.entries(), stream)?;
                result::launch_kernel(
                    self.kernel,
                    grid,
                    (THREADS, 1, 1),
                    0,
                    stream,
                    &mut arguments,
                )?;
                result::stream::synchronize(stream)?;
            }
        }
        Ok(())
    }
}

/// A list in pinned host memory.
struct Pinned {
    start: *mut Entry,
    len: usize,
}

impl Pinned {
    fn new(len: usize) -> Result<Self> {
        // SAFETY: the memory is zeroed as soon as it has been allocated.
        unsafe {
            let start = result::malloc_host(len * size_of::<Entry>(), 0)?.cast::<Entry>();
            start.write_bytes(0, len);
            Ok(Self { start, len })
        }
    }

    fn entries(&mut self) -> &mut [Entry] {
        // SAFETY: `self` owns this many initialized entries.
        unsafe { slice::from_raw_parts_mut(self.start, self.len) }
    }
}

impl Drop for Pinned {
    fn drop(&mut self) {
        // SAFETY: the address came from `malloc_host`, and is freed once.
        let _ = unsafe { result::free_host(self.start.cast()) };
    }
}
