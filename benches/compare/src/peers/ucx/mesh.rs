//! All to all on one worker, with a tag for each sender.

use anyhow::Result;

use super::worker::Worker;
use crate::member::Member;
use crate::peers::all_to_all::{Swap, others};

pub async fn serve(mut member: Member) -> Result<()> {
    let mut worker = Worker::new(false)?;
    let addresses = member.gather_addresses(worker.address()?).await?;
    for rank in others(&member.role) {
        // SAFETY: that member's `Worker::address` made it.
        unsafe { worker.connect_to_worker(&addresses[rank]) }?;
    }
    worker.greet()?;

    while let Some(work) = member.next_work().await? {
        let mut swaps = Swap::all(&member.role, &work);
        while member.again_polling(|| worker.progress()).await? {
            // SAFETY: the buffers are this long, and nothing else uses them until the wait ends. If
            // the wait fails, the worker is never polled again.
            unsafe {
                for (rank, swap) in others(&member.role).zip(&mut swaps) {
                    worker.recv_tagged(tag(rank), swap.into.as_mut_ptr() as u64, work.size);
                }
                for (endpoint, swap) in swaps.iter().enumerate() {
                    worker.send_to(
                        endpoint,
                        tag(member.role.rank),
                        swap.from.as_ptr() as u64,
                        work.size,
                    );
                }
            }
            worker.wait()?;
            swaps.iter_mut().try_for_each(Swap::end_round)?;
        }
        swaps.iter().try_for_each(Swap::check)?;
        member.outcome.path = worker.lanes().ok();
    }
    Ok(())
}

/// Clear of the tag that the greeting has.
fn tag(sender: usize) -> u64 {
    (1 << 32) + sender as u64
}
