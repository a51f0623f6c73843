//! The work on device memory.

use anyhow::{Context as _, Result, bail, ensure};
use ucx_comm::{DeviceBuffer, DevicePool, Error, Frame, Pages, SendBuffer};

use super::{Side, TAG};
use crate::cuda::{self, Gpu};
use crate::job::{Memory, Pattern, Work};

pub async fn run(side: &mut Side, work: &Work, gpu: &Gpu) -> Result<()> {
    let pool = side.context.device_pool()?.clone();
    match (work.pattern, work.memory) {
        (Pattern::Echo, Memory::CudaSlice) => echo_slices(side, work, gpu).await?,
        (Pattern::Echo, Memory::DevicePool) => echo_pooled(side, work, gpu, &pool).await?,
        (Pattern::Echo, Memory::SharedDevice) => echo_lent(side, work, gpu).await?,
        (Pattern::Echo, _) => {
            let (from, into) = regions(work, gpu, &pool)?;
            let into = side.echo(from, into).await?;
            // SAFETY: the buffer is alive and this long.
            unsafe { gpu.check(into.as_ptr(), into.len(), 0) }?;
        }
        (Pattern::Message, _) => messages(side, work, gpu, &pool).await?,
        (Pattern::Pages, _) => pages(side, work, gpu, &pool).await?,
        (pattern, _) => bail!("{pattern:?} is measured on the host only"),
    }
    Ok(())
}

async fn echo_slices(side: &mut Side, work: &Work, gpu: &Gpu) -> Result<()> {
    let (from, into) = (gpu.slice(work.size)?, gpu.slice(work.size)?);
    // SAFETY: both were just allocated with this length.
    unsafe { gpu.prepare(gpu.address(&from), gpu.address(&into), work.size) }?;
    let into = side.echo(from, into).await?;
    // SAFETY: the slice is alive and this long.
    unsafe { gpu.check(gpu.address(&into), into.len(), 0) }
}

/// Takes a new buffer for every send and every receive.
///
/// What a new buffer holds is unknown, so one more round trip, untimed, carries the pattern.
async fn echo_pooled(side: &mut Side, work: &Work, gpu: &Gpu, pool: &DevicePool) -> Result<()> {
    while side.member.again().await? {
        round_trip(side, pool.alloc(work.size)?).await?;
    }
    let (from, _) = regions(work, gpu, pool)?;
    check(gpu, &round_trip(side, from).await?, 0)
}

/// Lends a new buffer for every send. No byte is touched until one more round trip, untimed.
async fn echo_lent(side: &mut Side, work: &Work, gpu: &Gpu) -> Result<()> {
    let pool = side.context.shared_device_pool()?.clone();
    while side.member.again().await? {
        for sending in side.legs() {
            if sending {
                side.endpoint.send(TAG, pool.alloc(work.size)?.freeze()).await?;
            } else {
                let frame = side.endpoint.recv(TAG).await?;
                ensure!(frame.len() == work.size, "the frame has the wrong size");
            }
        }
    }
    let from = pool.alloc(work.size)?;
    // SAFETY: it was just allocated with this length.
    unsafe { gpu.fill(from.as_ptr(), from.len()) }?;
    check(gpu, &round_trip(side, from.freeze()).await?, 0)
}

async fn round_trip(side: &mut Side, buffer: impl SendBuffer) -> Result<Frame> {
    if side.member.role.leads {
        side.endpoint.send(TAG, buffer).await.map_err(Error::from)?;
        return Ok(side.endpoint.recv(TAG).await?);
    }
    let frame = side.endpoint.recv(TAG).await?;
    side.endpoint.send(TAG, buffer).await.map_err(Error::from)?;
    Ok(frame)
}

async fn messages(side: &mut Side, work: &Work, gpu: &Gpu, pool: &DevicePool) -> Result<()> {
    let region = regions(work, gpu, pool)?.0.freeze();
    let frames = work.pieces().into_iter().map(|piece| Frame::Device(region.slice(piece.source)));
    let received = side.echo_messages(work, frames.collect()).await?;
    cuda::sample(received.iter().zip(work.pieces()))
        .try_for_each(|(frame, piece)| check(gpu, frame, piece.source.start))
}

async fn pages(side: &mut Side, work: &Work, gpu: &Gpu, pool: &DevicePool) -> Result<()> {
    let (pieces, (from, into)) = (work.pieces(), regions(work, gpu, pool)?);
    let (sources, destinations): (Vec<_>, Vec<_>) = pieces
        .iter()
        .map(|piece| ((piece.source.start, work.size), (piece.destination.start, work.size)))
        .unzip();
    let from = Pages::new(from, sources)?;
    let into = Pages::new(into, destinations)?;
    let into = side.echo(from, into).await?.into_inner();
    cuda::sample(pieces.iter()).try_for_each(|piece| {
        let address = into.as_ptr() + piece.destination.start as u64;
        // SAFETY: the page lies within the buffer, which is alive.
        unsafe { gpu.check(address, work.size, piece.source.start) }
    })
}

/// A buffer that holds the pattern, and a blank one.
fn regions(work: &Work, gpu: &Gpu, pool: &DevicePool) -> Result<(DeviceBuffer, DeviceBuffer)> {
    let (from, into) = (pool.alloc(work.region())?, pool.alloc(work.region())?);
    // SAFETY: both were just allocated with this length.
    unsafe { gpu.prepare(from.as_ptr(), into.as_ptr(), work.region()) }?;
    Ok((from, into))
}

fn check(gpu: &Gpu, frame: &Frame, offset: usize) -> Result<()> {
    let frame = frame.as_device().context("a device frame arrived on the host")?;
    // SAFETY: the frame is alive and this long.
    unsafe { gpu.check(frame.as_ptr(), frame.len(), offset) }
}
