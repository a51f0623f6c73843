//! UCX with nothing on top: tagged sends and receives in a loop that polls without pause.
//!
//! Its settings come from the environment, which the coordinator fills in.

pub mod mesh;
pub mod store;
mod worker;

use anyhow::Result;

use self::worker::Worker;
use super::regions::Regions;
use crate::cuda::Gpu;
use crate::job::{Pattern, Peer};
use crate::member::Member;

/// How many operations of a stream are posted at once.
const WINDOW: usize = 50;

pub async fn serve(mut member: Member) -> Result<()> {
    let gpu = member.role.gpu.then(Gpu::open).transpose()?;
    let mut worker = Worker::new(gpu.is_some())?;
    let leads = member.role.leads;
    let detection = member.role.peer != Peer::Undetected;
    // As in the library, shared memory is reached by worker address, and all else by socket.
    if member.role.peer == Peer::Tuned {
        let address = member.swap_addresses(worker.address()?).await?;
        // SAFETY: the other member's `Worker::address` made it.
        unsafe { worker.connect_to_worker(&address) }?;
    } else if leads {
        member.swap_addresses(worker.listen()?.to_be_bytes()).await?;
        worker.accept(detection)?;
    } else {
        let port = member.swap_addresses([]).await?;
        worker.connect(u16::from_be_bytes(port[..].try_into()?), detection)?;
    }
    worker.greet()?;

    while let Some(work) = member.next_work().await? {
        let regions = Regions::new(&work, gpu.as_ref())?;
        let burst = if work.pattern == Pattern::Stream { work.count } else { 1 };
        while member.again_polling(|| worker.progress()).await? {
            transfer(&mut worker, &regions, leads, burst)?;
            transfer(&mut worker, &regions, !leads, 1)?;
        }
        regions.check()?;
        member.outcome.path = worker.lanes().ok();
    }
    Ok(())
}

/// Sends or receives all the pieces at once, `times` over.
#[inline]
fn transfer(worker: &mut Worker, regions: &Regions, sending: bool, times: usize) -> Result<()> {
    for time in 1..=times {
        for piece in &regions.pieces {
            let len = piece.source.len();
            // SAFETY: the piece lies within its region, and nothing else uses that until the wait
            // ends. If the wait fails, the worker is never polled again.
            unsafe {
                match sending {
                    true => worker.send(regions.source + piece.source.start as u64, len),
                    false => worker.recv(regions.destination + piece.destination.start as u64, len),
                }
            }
        }
        if time % WINDOW == 0 {
            worker.wait()?;
        }
    }
    worker.wait()
}
