//! The rows that resemble whole programs: many peers, busy cores, and light traffic.

use std::time::Duration;

use super::Job::{self, Warm};
use super::Rule::{AtLeast, AtMost, Speed, Within};
use super::{KIB, Row};
use crate::job::Memory::Host;
use crate::job::Peer::*;
use crate::job::{Cores, Metric, Pattern, Peer, Work};

const OUR_CPU: &str = "ucx-comm's CPU time";
const TCP_CPU: &str = "tokio TCP's CPU time";

pub fn all_to_all() -> Vec<Row> {
    let eight =
        Work { followers: 7, cores: Cores::All, ..Work::new(Pattern::AllToAll, Host, 1, 64 * KIB) };
    let confined = Work { cores: Cores::Two, ..eight };
    let many = Work { followers: 63, open_files: Some(1024), ..eight };
    let row =
        |name, title| Row::new(name, format!("All to all, 64 KiB, {title}, per round")).pace(2.0);
    let beside_mpi = |row: Row, work| {
        let row = row.peers(&[Ours, Tcp], work).cell(Mpi.label(), Job::Mpi(work), Metric::Time);
        cpu_times(row, Ours, work).cell("Open MPI's CPU time", Job::Mpi(work), Metric::CpuTime)
    };
    let crowd = row("all-to-all-64", "64 processes, 1,024 open files").peers(&[Ours, Tcp], many);
    let tcp = row("all-to-all-tcp", "8 processes, TCP only")
        .peers(&[OursTcp, Tcp, TunedTcp, EagerTcp], eight);
    vec![
        beside_mpi(row("all-to-all-8", "8 processes"), eight)
            .target(Speed(2.0, Tcp.label()))
            .target_for(OUR_CPU, Within(0.5, TCP_CPU)),
        beside_mpi(row("all-to-all-2-cores", "8 processes on 2 cores"), confined)
            .target(Speed(1.3, Tcp.label())),
        cpu_times(crowd, Ours, many)
            .cell("links on shared memory", Warm(Ours, many), Metric::SharedLinks)
            .cell("memory for a link's end, when new", Warm(Ours, many), Metric::NewLinkMemory)
            .cell("memory for a link's end", Warm(Ours, many), Metric::LinkMemory)
            .cell("descriptors for a link's end", Warm(Ours, many), Metric::LinkDescriptors)
            .target(Speed(1.3, Tcp.label()))
            .target_for("links on shared memory", AtLeast(1.0))
            .target_for("memory for a link's end", AtMost(2e6))
            .target_for("descriptors for a link's end", AtMost(10.0))
            .pace(3.0),
        cpu_times(tcp, OursTcp, eight).target(Speed(0.8, Tcp.label())).pace(1.0),
    ]
}

pub fn blocks() -> Vec<Row> {
    let rows = |name, title, peers: &[Peer], cores, speed| {
        [(1, "1"), (16, "16"), (256, "256"), (2048, "2,048")].map(|(count, shown)| {
            let work =
                Work { followers: 3, cores, ..Work::new(Pattern::Blocks, Host, count, 32 * KIB) };
            let title = format!("Block store{title}, 3 clients each fetch {shown} x 32 KiB");
            Row::new(format!("blocks-{name}-{count}x32k"), title)
                .peers(peers, work)
                .target(Speed(speed, Tcp.label()))
        })
    };
    let groups = [
        rows("all-cores", "", &[Ours, Tcp], Cores::All, 1.5),
        rows("2-cores", " on 2 cores", &[Ours, Tcp], Cores::Two, 1.0),
        rows("tcp", ", TCP only", &[OursTcp, Tcp, EagerTcp], Cores::All, 0.8),
    ];
    groups.into_iter().flatten().collect()
}

pub fn trickle() -> Vec<Row> {
    let row = |(name, shown, rate)| {
        let work = Work {
            pause: Duration::from_secs(1) / rate,
            ..Work::new(Pattern::Trickle, Host, 1, 64)
        };
        let row = Row::new(name, format!("{shown} messages of 64 B a second, per message"));
        cpu_times(row, Ours, work)
            .cell("ucx-comm's use of a core", Warm(Ours, work), Metric::Cpu)
            .cell("tokio TCP's use of a core", Warm(Tcp, work), Metric::Cpu)
            .target(Within(1.3, TCP_CPU))
            .pace(2.0)
    };
    [("trickle-1k", "1,000", 1000), ("trickle-10k", "10,000", 10_000)].map(row).into()
}

fn cpu_times(row: Row, ours: Peer, work: Work) -> Row {
    let row = row.cell(OUR_CPU, Warm(ours, work), Metric::CpuTime);
    row.cell(TCP_CPU, Warm(Tcp, work), Metric::CpuTime)
}
