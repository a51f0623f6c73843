//! The rows for device memory. Both processes use the first GPU.

use super::Job::{Fresh, Warm};
use super::Rule::{AtMost, Speed, Within, WithinOr};
use super::{GB, GIB, KIB, MB, MIB, Row, echo, message};
use crate::job::Memory::{CudaSlice, Device, DevicePool, Host, SharedDevice};
use crate::job::Peer::*;
use crate::job::{Metric, Pattern, Work};

pub fn speed() -> Vec<Row> {
    let frames = message(Device, 256, 4 * KIB);
    vec![
        Row::new("gpu-1gib", "GPU, 1 GiB pool buffer")
            .peers(&[Ours, Tuned, Stock, Ucxx, Copy], echo(Device, GIB))
            .target(Speed(0.95, Tuned.label())),
        Row::new("gpu-slice", "GPU, 256 MiB `CudaSlice` at both ends")
            .peers(&[Ours, Stock, Undetected], echo(CudaSlice, 256 * MIB))
            .target(Speed(500.0, Stock.label()))
            .target(Speed(2.0, Undetected.label())),
        Row::new("gpu-256x4k", "GPU, 256 x 4 KiB")
            .peers(&[Ours, Tuned, Ucxx], frames)
            .target(Speed(30.0, Ucxx.label())),
        Row::new("gpu-odd", "GPU, 256 x 4 KiB, odd sizes and offsets")
            .peers(&[Ours, Tuned, Ucxx], Work { odd: true, ..frames })
            .target(Speed(30.0, Ucxx.label())),
        Row::new("gpu-fresh", "GPU, 10 MB in new buffers")
            .time("new buffers", Ours, echo(DevicePool, 10 * MB))
            .time("reused buffers", Ours, echo(Device, 10 * MB))
            .target(Within(1.2, "reused buffers")),
        Row::new("gpu-tcp", "GPU over TCP only, 100 MB")
            .peers(&[OursTcp, TunedTcp, StockTcp], echo(Device, 100 * MB))
            .time("ucx-comm on host memory", OursTcp, echo(Host, 100 * MB))
            .target(Speed(5.0, StockTcp.label()))
            .target(Speed(0.8, "ucx-comm on host memory")),
        Row::new("gpu-pages", "GPU, 4,096 pages of 32 KiB")
            .peers(&[Ours, Tuned], Work::new(Pattern::Pages, Device, 4096, 32 * KIB))
            .target(Speed(50.0, Tuned.label())),
        Row::new("gpu-loan", "GPU loan, delivery of 1 GiB")
            .peers(&[Ours], echo(SharedDevice, GIB))
            .target(AtMost(20e-6)),
        Row::new("gpu-sweep", "GPU memory")
            .sweep(
                &[Ours, Tuned, Stock, Ucxx, Copy].map(|peer| (peer.label(), peer, echo(Device, 8))),
                &[8, 4 * KIB, 64 * KIB, MIB, 16 * MIB, 256 * MIB, GIB],
            )
            .target_at_each_size(Speed(0.95, Tuned.label())),
    ]
}

pub fn costs() -> Vec<Row> {
    let timed = |work| Warm(Ours, Work { timer: true, ..work });
    vec![
        Row::new("gpu-timer", "GPU, lateness of a 1 ms timer, 99th percentile")
            .cell("during 1 GiB", timed(echo(Device, GIB)), Metric::Lateness)
            .target(AtMost(2e-3))
            .pace(8.0)
            .once(),
        Row::new("gpu-memory", "GPU, device memory that stages a `CudaSlice`, both sides")
            .cell("2 GiB", Fresh(Ours, echo(CudaSlice, 2 * GIB)), Metric::DeviceGrowth)
            .cell("1 GiB", Fresh(Ours, echo(CudaSlice, GIB)), Metric::DeviceGrowth)
            .target(WithinOr(1.0, 8e6, "1 GiB"))
            .once(),
        Row::new("gpu-pinned", "GPU over TCP only, host memory that stages it")
            .cell("500 MB", Fresh(OursTcp, echo(Device, 500 * MB)), Metric::Growth)
            .cell("100 MB", Fresh(OursTcp, echo(Device, 100 * MB)), Metric::Growth)
            .target(WithinOr(1.0, 8e6, "100 MB"))
            .once(),
        Row::new("gpu-linear-bytes", "GPU, ten times the bytes")
            .time("1 GB", Ours, echo(Device, GB))
            .time("100 MB", Ours, echo(Device, 100 * MB))
            .target(Within(13.0, "100 MB")),
        Row::new("gpu-linear-frames", "GPU, ten times the 256 B frames")
            .time("10,000 frames", Ours, message(Device, 10_000, 256))
            .time("1,000 frames", Ours, message(Device, 1000, 256))
            .target(Within(13.0, "1,000 frames")),
    ]
}
