//! The part of every rank but 0 in forming a group.

use std::io;
use std::pin::{Pin, pin};
use std::time::Duration;

use tokio::io::AsyncWriteExt;
use tokio::net::TcpStream;
use tokio::time::{Sleep, sleep, timeout};

use super::place::{Absent, Place, unspecified};
use super::wire::{self, Answer, Greeting, Join, LONGEST_ANSWER, Report};
use super::{Terms, link_up, listen, never_came, this_process};
use crate::group::Group;
use crate::group::roster::{Member, Roster};
use crate::group::wire::VERSION;
use crate::{Context, Error, Result, error};

/// The pause between calls to a rank 0 that is not there doubles from the first to the second.
const PAUSES: (Duration, Duration) = (Duration::from_millis(5), Duration::from_millis(200));
/// How long rank 0 has to say who is missing.
const LAST_WORDS: Duration = Duration::from_secs(5);

pub(super) async fn join(context: &Context, terms: &Terms, place: &Place) -> Result<Group> {
    let mut deadline = pin!(sleep(terms.timeout));
    let (mut stream, greeting) = find(terms, place, deadline.as_mut()).await?;
    let ours = stream.local_addr().map_err(lost)?.ip();
    let theirs = stream.peer_addr().map_err(lost)?.ip();
    // On rank 0's host, this rank must be as easy to reach as that.
    let ours = if greeting.is_everywhere && ours.is_loopback() { unspecified(ours) } else { ours };
    let listener = listen(context, terms, ours).await?;

    let (rank, size) = (terms.rank, terms.size);
    let member = Member { address: listener.local_addr(), host: context.host() };
    let join = Join {
        version: VERSION,
        job: terms.job.clone(),
        rank,
        size,
        process: this_process(),
        member,
    };
    stream.write_all(&wire::encode(&join)).await.map_err(lost)?;
    let mut members = match first_answer(&mut stream, deadline).await? {
        Answer::Members(members) if members.len() == size => members,
        other => return Err(failure(other, terms)),
    };
    for member in members.iter_mut().filter(|member| member.address.ip().is_unspecified()) {
        member.address.set_ip(theirs);
    }
    let roster = Roster::new(greeting.group, rank, &members);
    let group = Group::start(context, roster, Some(listener), terms.timeout);

    let (mut reader, mut writer) = stream.split();
    let report = async {
        let linked = link_up(&group).await;
        let report =
            linked.map_or_else(|error| Report::Failed(error.to_string()), |()| Report::Linked);
        let _ = writer.write_all(&wire::encode(&report)).await;
        sleep(terms.timeout.saturating_add(LAST_WORDS)).await;
    };
    let answer = tokio::select! {
        answer = wire::read(&mut reader, LONGEST_ANSWER) => answer.map_err(lost)?,
        () = report => return Err(silent()),
    };
    match answer {
        Answer::Formed => Ok(group),
        other => Err(failure(other, terms)),
    }
}

async fn find(
    terms: &Terms,
    place: &Place,
    deadline: Pin<&mut Sleep>,
) -> Result<(TcpStream, Greeting)> {
    let (mut pause, mut last) = (PAUSES.0, String::from("no answer"));
    let calls = async {
        loop {
            match place.call(&terms.job).await {
                Ok(found) => return Ok(found),
                Err(Absent::ForGood(error)) => return Err(error),
                Err(Absent::NotYet(cause)) => last = cause,
            }
            sleep(pause).await;
            pause = PAUSES.1.min(pause * 2);
        }
    };
    tokio::select! {
        found = calls => return found,
        () = deadline => {}
    }
    Err(error!(
        TimedOut,
        "rank 0 never came to {} ({last}); check that it was started with the same job, give all ranks \
         an address that they can reach or a folder that they share (UCXCOMM_ADDRESS, \
         UCXCOMM_FOLDER), or raise the group's `timeout`",
        place.locate(&terms.job)
    ))
}

async fn first_answer(stream: &mut TcpStream, deadline: Pin<&mut Sleep>) -> Result<Answer> {
    let (mut reader, mut writer) = stream.split();
    let mut answer = pin!(wire::read(&mut reader, LONGEST_ANSWER));
    tokio::select! {
        biased;
        answer = &mut answer => return answer.map_err(lost),
        () = deadline => {}
    }
    let _ = writer.write_all(&wire::encode(&Report::Leaving)).await;
    match timeout(LAST_WORDS, answer).await.map_err(|_| silent())?.map_err(lost)? {
        Answer::Members(_) => {
            Err(error!(TimedOut, "the last rank came just too late; raise the group's `timeout`"))
        }
        answer => Ok(answer),
    }
}

fn failure(answer: Answer, terms: &Terms) -> Error {
    match answer {
        Answer::Refused(reason) => error!(InvalidInput, "the group refused this process: {reason}"),
        Answer::Missing(ranks) => never_came(&ranks, terms.size),
        Answer::Failed(text) => error!(ConnectionLost, "{text}"),
        Answer::Members(_) | Answer::Formed => {
            error!(Protocol, "rank 0 answered out of turn; run the same program on every rank")
        }
    }
}

fn lost(cause: io::Error) -> Error {
    error!(ConnectionLost from cause, "lost rank 0 while the group was forming: {cause}")
}

fn silent() -> Error {
    error!(
        TimedOut,
        "rank 0 has stopped answering; see what it is doing, or raise the group's `timeout`"
    )
}
