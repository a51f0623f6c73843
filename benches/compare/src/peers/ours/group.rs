//! A group's collectives, and its shuffle.

use std::hint::black_box;
use std::net::TcpListener;
use std::time::Instant;

use anyhow::{Context as _, Result, bail, ensure};
use bytes::Bytes;
use futures::{TryStreamExt, stream};
use ucx_comm::{Context, Frame, Group, Message};

use crate::job::{Memory, Metric, Pattern, SHUFFLE_BUDGET, Work};
use crate::member::Member;
use crate::payload;
use crate::peers::shuffle::Share;

const LEFT_IN_PLACE_BELOW: usize = 1 << 20;

pub async fn serve(mut member: Member) -> Result<()> {
    let listener = TcpListener::bind("127.0.0.1:0")?;
    let addresses = member.gather_addresses(listener.local_addr()?.to_string()).await?;

    let start = Instant::now();
    let group = Group::builder(member.role.rank, addresses.len());
    let group = match member.role.leads {
        true => group.listener(listener),
        false => group.address(str::from_utf8(&addresses[0])?.parse()?),
    };
    let group = group.join(&Context::new()?).await?;
    exchange(&group, &vec![Bytes::from_static(&[0; 8]); group.size()], 0).await?;
    let forming = start.elapsed().as_secs_f64();

    while let Some(work) = member.next_work().await? {
        let lent = group.context().stats().lent_bytes;
        match work.pattern {
            Pattern::Barrier => barrier(&mut member, &group).await?,
            Pattern::AllToAll => all_to_all(&mut member, &group, &work).await?,
            Pattern::Broadcast => broadcast(&mut member, &group, &work).await?,
            Pattern::Shuffle { .. } => shuffle(&mut member, &group, &work).await?,
            pattern => bail!("{pattern:?} is not measured on a group"),
        }
        let lends = work.memory == Memory::Shared && group.context().stats().lent_bytes > lent;
        let path = group.links().first().map(|(_, link)| link.transports().host().to_string());
        member.outcome.path = if lends { Some("lent, and read".into()) } else { path };
        member.outcome.figures.insert(Metric::FormingTime, forming);
    }
    Ok(group.close().await?)
}

async fn barrier(member: &mut Member, group: &Group) -> Result<()> {
    while member.again().await? {
        group.barrier().await?;
    }
    Ok(())
}

async fn all_to_all(member: &mut Member, group: &Group, work: &Work) -> Result<()> {
    let (rank, size) = (group.rank(), group.size());
    let frames = (0..size).map(|to| payload::pattern(rank * size + to, work.size).into());
    let (frames, mut round, mut last) = (Vec::from_iter(frames), 0, Vec::new());
    while member.again().await? {
        round += 1;
        last.clear();
        last = exchange(group, &frames, round).await?;
        // These may still lie with their senders, and Open MPI's time includes fetching them.
        if work.size < LEFT_IN_PLACE_BELOW {
            (0..size).filter(|&from| from != rank).for_each(|from| fetch(&last[from]));
        }
    }
    (0..size).try_for_each(|from| check(&last[from], work.size, from * size + rank))
}

/// Reads every byte, and so brings it to this core.
fn fetch(message: &Message) {
    for bytes in message.frames().iter().filter_map(Frame::as_host) {
        black_box(bytes.iter().fold(0, |all, byte| all | byte));
    }
}

async fn exchange(group: &Group, frames: &[Bytes], round: u64) -> Result<Vec<Message>> {
    let messages = frames.iter().map(|frame| Ok(Message::new(&round)?.with_frame(frame.clone())));
    let received = group.all_to_all(messages.collect::<Result<_>>()?).await?;
    for message in &received {
        ensure!(message.header::<u64>()? == round, "a message is from another round");
    }
    Ok(received)
}

/// The barrier keeps the root from running ahead of those who read.
async fn broadcast(member: &mut Member, group: &Group, work: &Work) -> Result<()> {
    let table = member.role.leads.then(|| {
        let mut buffer = group.context().shared_pool().alloc(work.size)?;
        buffer.copy_from_slice(&payload::pattern(0, work.size));
        anyhow::Ok(buffer.freeze())
    });
    let (table, empty) = (table.transpose()?, || Message::from_raw_header(Vec::new()));
    while member.again().await? {
        let message = table.clone().map(|table| empty().with_frame(table));
        check(&group.broadcast(0, message).await?, work.size, 0)?;
        group.barrier().await?;
    }
    Ok(())
}

async fn shuffle(member: &mut Member, group: &Group, work: &Work) -> Result<()> {
    let (share, context) = (Share::new(group.rank(), work), group.context());
    let pool =
        if work.memory == Memory::Shared { context.shared_pool() } else { context.host_pool() };
    while member.again().await? {
        let messages = stream::iter(share.blocks.iter().map(|block| {
            let mut buffer = pool.alloc(block.len)?;
            share.write(block.offset, &mut buffer);
            anyhow::Ok((block.to, Message::new(&block.offset)?.with_frame(buffer.freeze())))
        }));
        let mut arrivals = group.shuffle_stream(group.size(), SHUFFLE_BUDGET, messages).await?;
        let mut received = 0;
        while let Some((_, message)) = arrivals.try_next().await? {
            received += share.read(message.header()?, only_frame(&message)?)?;
        }
        share.check_total(received)?;
    }
    Ok(())
}

fn check(message: &Message, len: usize, offset: usize) -> Result<()> {
    let bytes = only_frame(message)?;
    ensure!(bytes.len() == len, "the frame has the wrong size");
    payload::check(bytes, offset)
}

fn only_frame(message: &Message) -> Result<&Bytes> {
    message.frames().first().and_then(|frame| frame.as_host()).context("no host frame arrived")
}
