//! One copy within one process: the limit for any transport that copies.

use std::hint::black_box;

use anyhow::Result;
use ucx_comm::cudarc::driver::result;

use super::regions::Regions;
use crate::cuda::Gpu;
use crate::member::Member;

pub async fn serve(mut member: Member) -> Result<()> {
    let gpu = member.role.gpu.then(Gpu::open).transpose()?;
    member.swap_addresses([]).await?;
    while let Some(work) = member.next_work().await? {
        let regions = Regions::new(&work, gpu.as_ref())?;
        let (from, to, len) = (regions.source, regions.destination, work.region());
        while member.again().await? {
            if let Some(gpu) = &gpu {
                // SAFETY: the regions are distinct and this long, and outlive the wait below.
                unsafe { result::memcpy_dtod_async(to, from, len, gpu.stream.cu_stream()) }?;
                gpu.stream.synchronize()?;
            } else {
                // SAFETY: the regions are distinct and this long.
                unsafe { black_box(to as *mut u8).copy_from_nonoverlapping(from as _, len) };
            }
        }
        regions.check()?;
    }
    Ok(())
}
