//! The rows that need no GPU.

use super::Job::{Example, Fresh, Warm};
use super::Rule::{AtLeast, AtMost, Speed, SpeedOfFastest, Within, WithinOr};
use super::{GB, GIB, KIB, MB, MIB, Row, echo, message};
use crate::job::Memory::{Host, HostPool, Shared};
use crate::job::Peer::*;
use crate::job::{Metric, Pattern, Work};

pub fn speed() -> Vec<Row> {
    let everyone = [Ours, Tuned, Stock, Undetected, Ucxx, UcxxTuned, Tcp, Unix, Copy];
    let small = echo(Host, 8);
    let fan_in =
        |followers| Fresh(Ours, Work { followers, ..Work::new(Pattern::FanIn, Host, 1, 64 * KIB) });
    vec![
        Row::new("host-8b", "Host, 8 B tag, `recv_into`")
            .peers(&[Ours, Tuned, Stock, Undetected, Ucxx, UcxxTuned, Tcp, Unix], small)
            .cell("allocations in a round trip", Warm(Ours, small), Metric::Allocations)
            .target(WithinOr(1.3, 150e-9, Tuned.label()))
            .target_for("allocations in a round trip", AtMost(0.0)),
        Row::new("host-message", "Host, a small header and one 64 B frame")
            .peers(&[Ours, Tuned], message(Host, 1, 64))
            .target(Within(3.0, Tuned.label())),
        Row::new("host-10mb", "Host, 10 MB")
            .peers(&everyone, echo(Host, 10 * MB))
            .time("ucx-comm, from the pool", Ours, echo(HostPool, 10 * MB))
            .target(Speed(0.95, Tuned.label()))
            .target(Speed(1.5, Undetected.label()))
            .target_for("ucx-comm, from the pool", Speed(0.95, Tuned.label()))
            .target_for("ucx-comm, from the pool", Speed(1.5, Undetected.label())),
        Row::new("host-256x4k", "Host, 256 x 4 KiB")
            .peers(&[Ours, Tuned, Ucxx, UcxxTuned], message(Host, 256, 4 * KIB))
            .target(Speed(20.0, Ucxx.label())),
        Row::new("host-256x64", "Host, 256 x 64 B")
            .peers(&[Ours, Tuned], message(Host, 256, 64))
            .target(Speed(2.0, Tuned.label())),
        Row::new("host-stream", "Host, a one-way stream of 8 B, per message")
            .peers(&[Ours, Tuned], stream())
            .target(Speed(0.7, Tuned.label())),
        Row::new("byte-stream", "`ByteStream`, 1 MiB writes, per write")
            .peers(&[Ours, Unix, Tcp], Work::new(Pattern::ByteStream, Host, 16, MIB))
            .target(Speed(1.5, Unix.label())),
        Row::new("host-tcp", "TCP only, 10 MB")
            .peers(&[OursTcp, TunedTcp, StockTcp, Tcp], echo(Host, 10 * MB))
            .target(Speed(2.0, StockTcp.label())),
        Row::new("host-crowd", "8 B, with 1,000 idle connections added")
            .cell("crowded", Fresh(Ours, Work { idle_connections: 1000, ..small }), Metric::Time)
            .time("alone", Ours, small)
            .target(Within(1.5, "alone")),
        Row { least_cores: 4, ..Row::new("host-fan-in", "Senders streaming 64 KiB, per message") }
            .cell("16 senders", fan_in(16), Metric::Time)
            .cell("one sender", fan_in(1), Metric::Time)
            .cell("slowest sender against the mean", fan_in(16), Metric::Fairness)
            .target(Speed(0.7, "one sender"))
            .target_for("slowest sender against the mean", AtLeast(0.5))
            .pace(3.0),
        Row::new("host-spawned", "8 B, from tasks on a multi-thread runtime")
            .peers(&[OursSpawned, Ours], small)
            .target(Within(2.0, Ours.label())),
        Row::new("host-sweep", "Host memory").sweep(
            &everyone.map(|peer| (peer.label(), peer, small)),
            &[8, 512, 4 * KIB, 16 * KIB, 64 * KIB, MIB, 16 * MIB],
        ),
    ]
}

/// Stock UCX is left out: with detection on it uses TCP, and is never the fastest.
pub fn ping_pong() -> Vec<Row> {
    const RAW: &[&str] = &[Tuned.label(), Undetected.label()];
    let row = |(count, unit, bytes): (usize, &str, usize)| {
        let name = format!("ping-pong-{count}{}", unit.to_lowercase());
        Row::new(name, format!("Ping-pong, {count} {unit}"))
            .peers(&[Ours, Tuned, Undetected], echo(Host, count * bytes))
            .target(SpeedOfFastest(0.8, RAW))
            .pace(0.3)
    };
    let sizes = [(512, "B", 1)]
        .into_iter()
        .chain([1, 2, 4, 8, 16, 32, 64, 128, 256, 512].map(|count| (count, "KiB", KIB)))
        .chain([1, 2, 4, 16].map(|count| (count, "MiB", MIB)))
        .chain([(100, "MB", MB), (1, "GB", GB)]);
    sizes.map(row).collect()
}

pub fn costs() -> Vec<Row> {
    let idle = Work::new(Pattern::Idle, Host, 1, 1);
    let timed = |work| Warm(Ours, Work { timer: true, ..work });
    vec![
        Row::new("host-idle", "An idle connection's use of one core")
            .cell(Ours.label(), Warm(Ours, idle), Metric::Cpu)
            .target(AtMost(0.01))
            .pace(30.0)
            .once(),
        Row::new("host-timer", "Lateness of a 1 ms timer, 99th percentile")
            .cell("during a flood of 8 B", timed(stream()), Metric::Lateness)
            .cell("during 1 GiB", timed(echo(Host, GIB)), Metric::Lateness)
            .cell("when idle", timed(idle), Metric::Lateness)
            .target(WithinOr(1.0, 1e-3, "when idle"))
            .target_for("during 1 GiB", WithinOr(1.0, 1e-3, "when idle"))
            .pace(8.0)
            .once(),
        Row::new("host-memory", "Host, memory beyond the buffers")
            .cell("1 GB", Fresh(Ours, echo(Host, GB)), Metric::Growth)
            .cell("100 MB", Fresh(Ours, echo(Host, 100 * MB)), Metric::Growth)
            .target(WithinOr(1.0, 8e6, "100 MB"))
            .once(),
        Row::new("host-linear-bytes", "Host, ten times the bytes")
            .time("1 GB", Ours, echo(Host, GB))
            .time("100 MB", Ours, echo(Host, 100 * MB))
            .target(Within(13.0, "100 MB")),
        Row::new("host-linear-frames", "Host, ten times the 256 B frames")
            .time("10,000 frames", Ours, message(Host, 10_000, 256))
            .time("1,000 frames", Ours, message(Host, 1000, 256))
            .target(Within(13.0, "1,000 frames")),
    ]
}

pub fn loans() -> Vec<Row> {
    let touched = |memory| Work { touch: true, ..echo(memory, 10 * MB) };
    let fan_out =
        |followers| Fresh(Ours, Work { pattern: Pattern::FanOut, followers, ..touched(Shared) });
    let delivery = |name, title, size| {
        Row::new(name, title)
            .peers(&[Ours, Iceoryx], echo(Shared, size))
            .time("ucx-comm at 8 B", Ours, echo(Host, 8))
            .target(Within(2.5, "ucx-comm at 8 B"))
            .target(Within(1.0, Iceoryx.label()))
    };
    vec![
        delivery("lend-10mb", "Loan, delivery of 10 MB", 10 * MB)
            .peers(&[Tuned], echo(Host, 10 * MB))
            .target(Speed(500.0, Tuned.label())),
        delivery("lend-1gb", "Loan, delivery of 1 GB", GB),
        Row::new("lend-touch", "Loan, 10 MB, every byte written and read")
            .peers(&[Ours, Iceoryx], touched(Shared))
            .time("ucx-comm copying", Ours, touched(Host))
            .target(Speed(1.5, "ucx-comm copying")),
        Row::new("lend-fan-out", "Loan, the sender's memory for 10 MB")
            .cell("three receivers", fan_out(3), Metric::SenderGrowth)
            .cell("one receiver", fan_out(1), Metric::SenderGrowth)
            .target(WithinOr(1.0, 5e6, "one receiver"))
            .once(),
        Row::new("lend-sweep", "Every byte written and read").sweep(
            &[
                ("shareable pool", Ours, touched(Shared)),
                ("heap", Ours, touched(Host)),
                (Iceoryx.label(), Iceoryx, touched(Shared)),
            ],
            &[4 * KIB, 16 * KIB, 32 * KIB, 64 * KIB, 256 * KIB, MIB, 4 * MIB, 16 * MIB],
        ),
    ]
}

pub fn examples() -> Vec<Row> {
    let example = |row: Row, program, baseline, speed| {
        row.cell(Ours.label(), Example(program, &[]), Metric::Time)
            .cell(baseline, Example(program, &[]), Metric::BaselineTime)
            .target(Speed(speed, baseline))
    };
    vec![
        example(Row::new("example-arrow", "Arrow exchange"), "example-arrow", "Arrow Flight", 4.0),
        example(Row::new("example-grpc", "gRPC round trip"), "example-tonic", "TCP", 1.0),
    ]
}

fn stream() -> Work {
    Work::new(Pattern::Stream, Host, 10_000, 8)
}
