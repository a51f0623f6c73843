//! The rows of a group: its collectives, its shuffle, forming it, and an engine on top of it.

use super::Job::{self, Example, Fresh};
use super::Rule::{AtMost, Speed, Within};
use super::{GB, KIB, MB, MIB, Row};
use crate::job::Memory::{Host, HostPool, Shared};
use crate::job::Peer::{Group, Mpi, Ours, Tcp};
use crate::job::{Cores, Memory, Metric, Pattern, SHUFFLE_BUDGET, Work};

/// A debug build only shows that the rows run.
const SHUFFLED: usize = if cfg!(debug_assertions) { 400 * MB } else { 4 * GB };
const FORMED: usize = if cfg!(debug_assertions) { 16 } else { 64 };

pub fn rows() -> Vec<Row> {
    [collectives(), shuffles(), vec![forming()], timely()].into_iter().flatten().collect()
}

fn collectives() -> Vec<Row> {
    let row = |name: &str, title: &str, work| {
        Row::new(format!("group-{name}"), format!("Group of 8, {title}"))
            .peers(&[Group], work)
            .cell(Mpi.label(), Job::Mpi(work), Metric::Time)
            .pace(2.0)
    };
    let all_to_all = |size| eight(Pattern::AllToAll, Host, size);
    let broadcast = eight(Pattern::Broadcast, Shared, 100 * MB);
    vec![
        row("barrier", "barrier", eight(Pattern::Barrier, Host, 0))
            .target(Within(2.5, Mpi.label())),
        row("all-to-all-64k", "all to all, 64 KiB a pair", all_to_all(64 * KIB))
            .target(Speed(0.9, Mpi.label())),
        row("all-to-all-1m", "all to all, 1 MiB a pair", all_to_all(MIB))
            .target(Speed(1.2, Mpi.label())),
        row("broadcast", "broadcast of 100 MB, every byte then read", broadcast)
            .target(Speed(3.0, Mpi.label()))
            .pace(5.0),
    ]
}

fn shuffles() -> Vec<Row> {
    const LENT: &str = "ucx-comm, from the shared pool";
    let work = |skewed, size| eight(Pattern::Shuffle { skewed }, HostPool, size);
    let (even, shown) = (work(false, SHUFFLED), SHUFFLED as f64 / GB as f64);

    let title = format!("Group of 8, shuffle of {shown} GB in messages of 64 KiB to 1 MiB");
    let speed = Row::new("group-shuffle", title)
        .peers(&[Group], even)
        .time(LENT, Group, Work { memory: Shared, ..even })
        .peers(&[Tcp], even)
        .target(Speed(3.0, Tcp.label()))
        .target_for(LENT, Speed(3.0, Tcp.label()));

    // A borrower's resident memory would count its lenders' pools too, so these do not lend.
    let cases = [
        ("peak memory", even),
        ("with ten times the data", work(false, 10 * SHUFFLED)),
        ("with 90% going to one rank", work(true, SHUFFLED)),
    ];
    let title = format!("That shuffle with a budget of {} MiB a rank", SHUFFLE_BUDGET / MIB);
    let memory = Row::new("group-shuffle-memory", title).once();
    let memory = cases.into_iter().fold(memory, |row, (label, work)| {
        row.cell(label, Fresh(Group, work), Metric::Growth)
            .target_for(label, AtMost(1.1 * SHUFFLE_BUDGET as f64))
    });
    vec![speed, memory]
}

fn forming() -> Row {
    let work = Work { followers: FORMED - 1, ..eight(Pattern::Barrier, Host, 0) };
    Row::new("group-forming", format!("Forming a group of {FORMED}, and a first all to all"))
        .cell(Group.label(), Fresh(Group, work), Metric::FormingTime)
        .target(AtMost(3.0))
}

fn timely() -> Vec<Row> {
    const BASELINE: &str = "timely on TCP";
    let row = |name: &str, title: &str, arguments: &'static [&str], speed| {
        let job = Example("example-timely", arguments);
        Row::new(format!("group-timely-{name}"), format!("timely, {title}"))
            .cell(Ours.label(), job, Metric::Time)
            .cell(BASELINE, job, Metric::BaselineTime)
            .target(Speed(speed, BASELINE))
    };
    vec![
        row("bulk-8", "8 processes, a bulk exchange", &["bulk", "--ranks=8"], 1.2),
        row("rounds-8", "8 processes, 5,000 small rounds", &["rounds", "--ranks=8"], 2.0),
        row("bulk-2", "2 processes, a bulk exchange", &["bulk", "--ranks=2"], 1.2),
        row("rounds-2", "2 processes, 5,000 small rounds", &["rounds", "--ranks=2"], 2.0),
    ]
}

fn eight(pattern: Pattern, memory: Memory, size: usize) -> Work {
    Work { followers: 7, cores: Cores::All, ..Work::new(pattern, memory, 1, size) }
}
