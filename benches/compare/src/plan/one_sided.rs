//! The rows for gets, puts and grants, on pages at random places in a cache.

use super::Rule::{AtMost, Speed, Within};
use super::{KIB, Row};
use crate::job::Memory::{Device, Host};
use crate::job::Peer::{Kernel, Nixl, Ours};
use crate::job::{Cores, Pattern, Work};

const TRANSFERS: [(&str, Pattern); 2] = [("get", Pattern::Get), ("put", Pattern::Put)];

pub fn host() -> Vec<Row> {
    let transfer = |(verb, pattern)| {
        // The threads of a large copy would inherit the one core of a pinned caller.
        let work = Work { cores: Cores::All, ..Work::new(pattern, Host, 4096, 32 * KIB) };
        Row::new(format!("one-sided-host-{verb}"), format!("Host {verb}, 4,096 x 32 KiB"))
            .peers(&[Ours, Nixl], work)
            .target(Speed(3.0, Nixl.label()))
    };
    let expose = |(name, purpose, writable)| {
        let title = format!("Expose and revoke 4,096 pages of a registered cache, for {purpose}");
        Row::new(format!("one-sided-expose-{name}"), title)
            .peers(&[Ours], Work::new(Pattern::Expose { writable }, Host, 4096, 4 * KIB))
            .target(AtMost(20e-6))
    };
    let grants = [("read", "reading", false), ("write", "writing", true)];
    TRANSFERS.map(transfer).into_iter().chain(grants.map(expose)).collect()
}

pub fn gpu() -> Vec<Row> {
    let shapes = [
        ("4096x32k", "4,096 x 32 KiB", 4096, 32 * KIB, Within(1.5, Kernel.label())),
        ("100000x4k", "100,000 x 4 KiB, listed", 100_000, 4 * KIB, Within(2.5, Kernel.label())),
        ("256x4k", "256 x 4 KiB", 256, 4 * KIB, Within(2.5, Kernel.label())),
        ("1x4k", "one 4 KiB page", 1, 4 * KIB, Speed(1.0, Nixl.label())),
    ];
    let rows = |(verb, pattern)| {
        shapes.map(|(name, shown, count, size, rule)| {
            Row::new(format!("one-sided-gpu-{verb}-{name}"), format!("GPU {verb}, {shown}"))
                .peers(&[Ours, Kernel, Nixl], Work::new(pattern, Device, count, size))
                .target(rule)
        })
    };
    TRANSFERS.into_iter().flat_map(rows).collect()
}
