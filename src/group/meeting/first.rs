//! Rank 0's part in forming a group.

use std::collections::BTreeMap;
use std::io;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};
use std::pin::pin;
use std::time::Duration;

use futures::future::{BoxFuture, join_all};
use futures::stream::FuturesUnordered;
use futures::{FutureExt, StreamExt};
use tokio::io::AsyncWriteExt;
use tokio::net::TcpStream;
use tokio::net::tcp::OwnedWriteHalf;
use tokio::time::{sleep, timeout};

use super::place::Opened;
use super::wire::{self, Answer, Greeting, Join, LONGEST_REPORT, Report};
use super::{Terms, listen, name_ranks, never_came, this_process};
use crate::group::Group;
use crate::group::roster::{Member, Roster};
use crate::group::wire::VERSION;
use crate::{Context, Result, error};

/// How long a caller has to say who it is, or to take an answer.
const PATIENCE: Duration = Duration::from_secs(60);
/// The pause after the socket has failed to accept, as it does when descriptors run out.
const PAUSE: Duration = Duration::from_millis(100);

pub(super) async fn lead(context: &Context, terms: Terms, opened: Opened) -> Result<Group> {
    let listener = listen(context, &terms, opened.ip()).await?;
    let (id, limit) = (opened.greeting().group, terms.timeout);
    let mut meeting = Meeting::new(terms, opened);
    meeting.gather().await?;

    let own = Member { address: listener.local_addr(), host: context.host() };
    let mut members = vec![own];
    members.extend(meeting.joined.values().map(|joined| joined.member));
    meeting.tell_all(&Answer::Members(members.clone())).await;
    for member in members.iter_mut().filter(|member| member.address.ip().is_unspecified()) {
        member.address.set_ip(loopback(member.address.ip()));
    }
    let group = Group::start(context, Roster::new(id, 0, &members), Some(listener), limit);

    if let Err(text) = meeting.await_links().await {
        meeting.tell_all(&Answer::Failed(text.clone())).await;
        return Err(error!(ConnectionLost, "{text}"));
    }
    meeting.tell_all(&Answer::Formed).await;
    group.keep_meeting(meeting.refuse_latecomers());
    Ok(group)
}

struct Meeting {
    terms: Terms,
    opened: Opened,
    /// Those who have yet to say who they are, or to be told of their refusal.
    callers: FuturesUnordered<BoxFuture<'static, Option<(TcpStream, Join)>>>,
    joined: BTreeMap<usize, Joined>,
    reports: FuturesUnordered<BoxFuture<'static, (usize, io::Result<Report>)>>,
}

struct Joined {
    process: String,
    member: Member,
    /// `None` once there is no more to say.
    stream: Option<OwnedWriteHalf>,
}

enum Event {
    Joined,
    Report(usize, io::Result<Report>),
}

impl Meeting {
    fn new(terms: Terms, opened: Opened) -> Self {
        let (callers, joined, reports) = Default::default();
        Self { terms, opened, callers, joined, reports }
    }

    /// Waits until all ranks are here at once.
    async fn gather(&mut self) -> Result<()> {
        let mut deadline = pin!(sleep(self.terms.timeout));
        while self.joined.len() + 1 < self.terms.size {
            let event = tokio::select! {
                biased;
                () = &mut deadline => {
                    let missing = self.missing();
                    self.tell_all(&Answer::Missing(missing.clone())).await;
                    return Err(never_came(&missing, self.terms.size));
                }
                event = self.next() => event,
            };
            // Whatever it says, it has left, and its rank is free again.
            if let Event::Report(rank, _) = event {
                let answer = wire::encode(&Answer::Missing(self.missing()));
                if let Some(Joined { stream: Some(mut stream), .. }) = self.joined.remove(&rank) {
                    let _ = timeout(PATIENCE, stream.write_all(&answer)).await;
                }
            }
        }
        Ok(())
    }

    /// Waits until the tree is whole, so that from then on any loss is noticed.
    async fn await_links(&mut self) -> Result<(), String> {
        let mut deadline = pin!(sleep(self.terms.timeout));
        let mut unlinked = Vec::from_iter(1..self.terms.size);
        while !unlinked.is_empty() {
            let event = tokio::select! {
                event = self.next() => event,
                () = &mut deadline => return Err(format!(
                    "{} came, but made no link in time; check that the ranks can reach each other, \
                     or raise the group's `timeout`",
                    name_ranks(&unlinked)
                )),
            };
            match event {
                Event::Joined => {}
                Event::Report(rank, Ok(Report::Linked)) => {
                    unlinked
                        .binary_search(&rank)
                        .into_iter()
                        .for_each(|at| _ = unlinked.remove(at));
                }
                Event::Report(_, Ok(Report::Failed(text))) => return Err(text),
                Event::Report(rank, _) => {
                    return Err(format!("lost rank {rank}: it left while the group was forming"));
                }
            }
        }
        Ok(())
    }

    async fn refuse_latecomers(mut self) {
        self.joined.values_mut().for_each(|joined| joined.stream = None);
        loop {
            self.next().await;
        }
    }

    /// Cancel-safe.
    async fn next(&mut self) -> Event {
        loop {
            tokio::select! {
                // A rank that has left comes before the process that replaces it.
                biased;
                Some((rank, report)) = self.reports.next() => return Event::Report(rank, report),
                Some(caller) = self.callers.next() => {
                    if caller.is_some_and(|(stream, join)| self.admit(stream, join)) {
                        return Event::Joined;
                    }
                }
                accepted = self.opened.socket().accept() => match accepted {
                    Ok((stream, _)) => self.callers.push(greet(stream, self.opened.greeting()).boxed()),
                    Err(cause) => {
                        tracing::warn!("rank 0 cannot take a call: {cause}; check `ulimit -n`");
                        sleep(PAUSE).await;
                    }
                },
            }
        }
    }

    fn admit(&mut self, mut stream: TcpStream, join: Join) -> bool {
        if let Some(reason) = self.objection(&join) {
            tracing::warn!("rank 0 refused {}: {reason}", join.process);
            self.callers.push(Box::pin(async move {
                let answer = wire::encode(&Answer::Refused(reason));
                let _ = timeout(PATIENCE, stream.write_all(&answer)).await;
                None
            }));
            return false;
        }
        let Join { rank, process, mut member, .. } = join;
        // An address that is left unspecified in the table stands for rank 0's host.
        if let Ok(from) = stream.peer_addr().map(|from| from.ip().to_canonical())
            && member.address.ip().is_unspecified()
            && !from.is_loopback()
        {
            member.address.set_ip(from);
        }
        let (mut reader, stream) = stream.into_split();
        self.reports
            .push(Box::pin(async move { (rank, wire::read(&mut reader, LONGEST_REPORT).await) }));
        self.joined.insert(rank, Joined { process, member, stream: Some(stream) });
        true
    }

    fn objection(&self, Join { version, job, rank, size, .. }: &Join) -> Option<String> {
        let ours = &self.terms;
        let holder = match rank {
            0 => Some(this_process()),
            _ => self.joined.get(rank).map(|joined| joined.process.clone()),
        };
        Some(if *version != VERSION {
            format!(
                "it speaks version {version} of the group's protocol, and the group version {VERSION}; run the same program on every rank"
            )
        } else if *job != ours.job {
            format!(
                "it is rank {rank} of job {job:?}, and this is job {:?}; give each job its own address",
                ours.job
            )
        } else if *size != ours.size || rank >= size {
            format!(
                "it is rank {rank} of {size}, and the group has {} ranks; give every rank the same size",
                ours.size
            )
        } else {
            format!(
                "rank {rank} is taken by {}; give each process its own rank, and each group its own job and address",
                holder?
            )
        })
    }

    fn missing(&self) -> Vec<usize> {
        (1..self.terms.size).filter(|rank| !self.joined.contains_key(rank)).collect()
    }

    /// A rank that cannot be told has gone, which its report or its links will show.
    async fn tell_all(&mut self, answer: &Answer) {
        let (bytes, mut writes) = (wire::encode(answer), Vec::new());
        for joined in self.joined.values_mut() {
            writes.extend(joined.stream.as_mut().map(|stream| stream.write_all(&bytes)));
        }
        let _ = timeout(PATIENCE, join_all(writes)).await;
    }
}

async fn greet(mut stream: TcpStream, greeting: Greeting) -> Option<(TcpStream, Join)> {
    let join = timeout(PATIENCE, async {
        stream.set_nodelay(true)?;
        greeting.write(&mut stream).await?;
        wire::read(&mut stream, LONGEST_REPORT).await
    });
    let join = join.await.ok()?.ok()?;
    Some((stream, join))
}

fn loopback(like: IpAddr) -> IpAddr {
    if like.is_ipv4() { Ipv4Addr::LOCALHOST.into() } else { Ipv6Addr::LOCALHOST.into() }
}
