//! The rows in which each operation is timed by itself.

use std::time::Duration;

use super::Job::{Fresh, Warm};
use super::Rule::AtMost;
use super::{MB, Row};
use crate::job::Memory::Host;
use crate::job::Metric::{BulkTime, Median, Percentile99, Percentile999};
use crate::job::Peer::{Ours, OursTcp, Tcp};
use crate::job::{Pattern, Peer, Work};

pub fn rows() -> Vec<Row> {
    let (busy, sleepy) = (round_trip(0), round_trip(20));
    let connect = Fresh(Ours, Work { pattern: Pattern::Connect, ..round_trip(5) });
    vec![
        Row::new("tail-percentiles", "A whole round trip of 8 B")
            .cell("ucx-comm, median", Warm(Ours, busy), Median)
            .cell("tokio TCP, median", Warm(Tcp, busy), Median)
            .cell("ucx-comm, 99th percentile", Warm(Ours, busy), Percentile99)
            .cell("tokio TCP, 99th percentile", Warm(Tcp, busy), Percentile99)
            .cell("ucx-comm, 99.9th percentile", Warm(Ours, busy), Percentile999)
            .cell("tokio TCP, 99.9th percentile", Warm(Tcp, busy), Percentile999)
            .pace(2.0),
        Row::new("tail-after-sleep", "A whole round trip of 8 B, after 20 ms of sleep")
            .cell(Ours.label(), Warm(Ours, sleepy), Median)
            .cell(Tcp.label(), Warm(Tcp, sleepy), Median)
            .pace(4.0),
        beside_bulk("beside-bulk-shared", "A whole round trip of 8 B, beside 256 MB", Ours)
            .target(AtMost(100e-6)),
        beside_bulk(
            "beside-bulk-tcp",
            "TCP only, a whole round trip of 8 B, beside 256 MB",
            OursTcp,
        )
        .target(AtMost(500e-6)),
        Row::new("connect", "Connecting on one host")
            .cell(Ours.label(), connect, Median)
            .cell("99th percentile", connect, Percentile99)
            .target(AtMost(4e-3))
            .pace(6.0)
            .once(),
    ]
}

fn beside_bulk(name: &str, title: &str, peer: Peer) -> Row {
    // Without a pause, most round trips would fall in the gaps between the large transfers.
    let job = Warm(peer, Work { bulk: 256 * MB, ..round_trip(1) });
    Row::new(name, title)
        .cell(peer.label(), job, Median)
        .cell("99th percentile", job, Percentile99)
        .cell("the 256 MB", job, BulkTime)
        .pace(3.0)
}

fn round_trip(pause_millis: u64) -> Work {
    Work { pause: Duration::from_millis(pause_millis), ..Work::new(Pattern::RoundTrip, Host, 1, 8) }
}
