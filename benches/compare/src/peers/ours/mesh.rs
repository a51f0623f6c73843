//! All to all, and what its links cost.

use std::collections::BTreeSet;
use std::mem::take;

use anyhow::Result;
use futures::future::try_join_all;
use futures::{StreamExt, TryStreamExt, stream};
use tokio::try_join;
use ucx_comm::{Context, Endpoint, Listener, Transport};

use super::TAG;
use crate::job::Metric;
use crate::link::Role;
use crate::member::Member;
use crate::peers::all_to_all::{Swap, in_order};
use crate::peers::paced::Pipe;
use crate::usage::{descriptors, memory_share};

/// Each listener still meets a burst. With no limit, a large mesh on few cores takes so long over
/// all its handshakes together that they time out.
const CALLS_AT_ONCE: usize = 4;

pub async fn serve(mut member: Member) -> Result<()> {
    let context = Context::new()?;
    let listener = context.listen("127.0.0.1:0").await?;
    let (memory_before, descriptors_before) = (memory_share()?, descriptors()?);
    let addresses = member.gather_addresses(listener.local_addr().to_string()).await?;
    let endpoints = connect(&context, &listener, &member.role, &addresses).await?;
    let links = endpoints.len() as f64;
    let new_link_memory = (memory_share()? - memory_before) / links;

    while let Some(work) = member.next_work().await? {
        let mut swaps = Swap::all(&member.role, &work);
        while member.again().await? {
            try_join_all(endpoints.iter().zip(&mut swaps).map(exchange)).await?;
        }
        swaps.iter().try_for_each(Swap::check)?;

        let paths: Vec<_> = endpoints.iter().map(|endpoint| endpoint.transports().host()).collect();
        let shared = paths.iter().filter(|&&path| path == Transport::SharedMemory).count();
        member.outcome.figures.extend([
            (Metric::SharedLinks, shared as f64 / links),
            (Metric::NewLinkMemory, new_link_memory),
            (
                Metric::LinkMemory,
                (memory_share()? - memory_before) / links - 2.0 * work.size as f64,
            ),
            (Metric::LinkDescriptors, (descriptors()? - descriptors_before) / links),
        ]);
        let names: BTreeSet<_> = paths.iter().map(Transport::to_string).collect();
        member.outcome.path = Some(Vec::from_iter(names).join(", "));
    }
    Ok(())
}

/// Calls the lower ranks, and answers the higher ones.
async fn connect(
    context: &Context,
    listener: &Listener,
    role: &Role,
    addresses: &[Vec<u8>],
) -> Result<Vec<Endpoint>> {
    let calls = (0..role.rank).map(|rank| async move {
        let endpoint = context.connect(str::from_utf8(&addresses[rank])?).await?;
        (&endpoint).give(vec![role.rank.try_into()?]).await?;
        anyhow::Ok((rank, endpoint))
    });
    let calls = stream::iter(calls).buffer_unordered(CALLS_AT_ONCE).try_collect::<Vec<_>>();
    let answers = (role.rank..role.followers).map(|_| async {
        let endpoint = listener.accept().await?;
        let rank = (&endpoint).take(vec![0]).await?[0];
        anyhow::Ok((rank.into(), endpoint))
    });
    let (mut links, higher) = try_join!(calls, try_join_all(answers))?;
    links.extend(higher);
    Ok(in_order(role, links))
}

async fn exchange((endpoint, swap): (&Endpoint, &mut Swap)) -> Result<()> {
    let (from, into) = (take(&mut swap.from), take(&mut swap.into));
    (swap.from, (swap.into, _)) =
        try_join!(biased; endpoint.send(TAG, from), endpoint.recv_into(TAG, into))?;
    swap.end_round()
}
