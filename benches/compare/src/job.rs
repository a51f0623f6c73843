//! What can be measured: who does it, what they do, and which figures come out.

use std::collections::BTreeMap;
use std::ops::Range;

use serde::{Deserialize, Serialize};

/// A library, with the way that it is set up.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum Peer {
    Ours,
    OursTcp,
    /// In a task on a multi-thread runtime.
    OursSpawned,
    Tuned,
    TunedTcp,
    Stock,
    StockTcp,
    /// Stock UCX without peer-failure detection.
    Undetected,
    Ucxx,
    UcxxTuned,
    Nixl,
    Tcp,
    Unix,
    Iceoryx,
    /// One copy within one process.
    Copy,
}

impl Peer {
    pub fn label(self) -> &'static str {
        match self {
            Self::Ours => "ucx-comm",
            Self::OursTcp => "ucx-comm, TCP",
            Self::OursSpawned => "ucx-comm, multi-thread",
            Self::Tuned => "tuned UCX",
            Self::TunedTcp => "tuned UCX, TCP",
            Self::Stock => "stock UCX",
            Self::StockTcp => "stock UCX, TCP",
            Self::Undetected => "UCX without detection",
            Self::Ucxx => "stock ucxx",
            Self::UcxxTuned => "tuned ucxx",
            Self::Nixl => "NIXL",
            Self::Tcp => "tokio TCP",
            Self::Unix => "tokio Unix socket",
            Self::Iceoryx => "iceoryx2",
            Self::Copy => "one copy",
        }
    }
}

/// What the processes do in each iteration.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Work {
    pub pattern: Pattern,
    pub memory: Memory,
    /// The bytes in each buffer, frame or page.
    pub size: usize,
    /// How many of them.
    pub count: usize,
    /// Whether frames have odd sizes and offsets.
    pub odd: bool,
    /// Whether the sender writes, and the receiver reads, every byte.
    pub touch: bool,
    /// Whether a 1 ms timer runs on the same runtime.
    pub timer: bool,
    /// How many more connections stay open, unused.
    pub idle_connections: usize,
    /// How many processes the leader talks to.
    pub followers: usize,
}

impl Work {
    pub fn new(pattern: Pattern, memory: Memory, count: usize, size: usize) -> Self {
        let (odd, touch, timer) = (false, false, false);
        Self { pattern, memory, size, count, odd, touch, timer, idle_connections: 0, followers: 1 }
    }

    /// The bytes that one transfer carries.
    pub fn bytes(&self) -> usize {
        self.pieces().iter().map(|piece| piece.source.len()).sum()
    }

    /// How many transfers make an iteration.
    pub fn transfers(&self) -> usize {
        match self.pattern {
            Pattern::Stream => self.count,
            Pattern::Idle | Pattern::FanIn | Pattern::FanOut => 1,
            Pattern::Echo | Pattern::Message | Pattern::Pages => 2,
        }
    }

    /// The length of a region that holds every piece.
    pub fn region(&self) -> usize {
        let ends = self.pieces().into_iter().map(|p| p.source.end.max(p.destination.end));
        ends.max().unwrap_or(0)
    }

    /// Where the parts of one transfer lie. No two are adjacent, so none can be merged.
    pub fn pieces(&self) -> Vec<Piece> {
        let Self { size, count, .. } = *self;
        let piece = |from, to, len| Piece { source: from..from + len, destination: to..to + len };
        let pieces = (0..count).map(|i| match self.pattern {
            // Multiplying by a prime that does not divide `count` shuffles the pages.
            Pattern::Pages => piece(i * 1021 % count * size, i * 2039 % count * size, size),
            _ if self.odd => {
                let offset = 2 * i * size + 2 * (i % 29) + 1;
                piece(offset, offset, size + 2 * (i % 32) - 31)
            }
            _ => piece(2 * i * size, 2 * i * size, size),
        });
        pieces.take(if self.pattern == Pattern::Stream { 1 } else { count }).collect()
    }
}

#[derive(Clone, Debug, Serialize)]
pub struct Piece {
    pub source: Range<usize>,
    pub destination: Range<usize>,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum Pattern {
    /// One buffer goes to the follower, and one comes back.
    Echo,
    /// The same with a header and frames. A peer that has no messages sends each frame.
    Message,
    /// The same from one list of pages into another.
    Pages,
    /// Many buffers go to the follower, and one comes back.
    Stream,
    /// Every follower sends to the leader without pause.
    FanIn,
    /// One buffer goes to every follower, and each acknowledges it.
    FanOut,
    /// Nothing is sent.
    Idle,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum Memory {
    /// Heap buffers, reused.
    Host,
    /// New buffers from the host pool for every transfer.
    HostPool,
    /// A new buffer from the shareable pool for every transfer.
    Shared,
    /// Buffers from the device pool, or for a peer from `cuMemAlloc`, reused.
    Device,
    /// New buffers from the device pool for every transfer.
    DevicePool,
    /// cudarc's ordinary allocations, reused.
    CudaSlice,
}

impl Memory {
    pub fn is_device(self) -> bool {
        matches!(self, Self::Device | Self::DevicePool | Self::CudaSlice)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum Metric {
    /// Seconds for one transfer.
    Time,
    /// The same for the transport that an example compares itself with.
    BaselineTime,
    /// Rust heap allocations in one iteration.
    Allocations,
    /// The fraction of one core in use.
    Cpu,
    /// Seconds by which a timer is late, at the 99th percentile.
    Lateness,
    /// Bytes by which resident memory peaks above where it stood with the buffers ready.
    Growth,
    /// The same, for the leader alone.
    SenderGrowth,
    /// Bytes by which the card's free memory falls from where it stood with the buffers ready.
    DeviceGrowth,
    /// What the slowest sender delivers, as a fraction of the mean.
    Fairness,
}

/// The figures of one run or one turn.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Outcome {
    pub figures: BTreeMap<Metric, f64>,
    /// How the bytes travelled, where the peer can tell.
    pub path: Option<String>,
    /// The bytes in one transfer, if a rate means anything.
    pub bytes: Option<usize>,
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn pieces_neither_overlap_nor_follow_one_another() {
        let frames = Work::new(Pattern::Message, Memory::Host, 256, 4096);
        let pages = Work::new(Pattern::Pages, Memory::Host, 4096, 32 << 10);
        for work in [frames, Work { odd: true, ..frames }, pages] {
            let mut pieces = work.pieces();
            assert_eq!(work.bytes(), work.count * work.size);
            assert!(pieces.windows(2).all(|p| p[0].source.end != p[1].source.start));
            pieces.sort_by_key(|piece| piece.destination.start);
            assert!(pieces.windows(2).all(|p| p[0].destination.end <= p[1].destination.start));
        }
    }
}
