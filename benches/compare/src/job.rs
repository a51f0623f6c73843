//! What can be measured: who does it, what they do, and which figures come out.

use std::collections::BTreeMap;
use std::ops::Range;
use std::time::Duration;

use serde::{Deserialize, Serialize};

/// The bytes that each rank lets its shuffle hold.
pub const SHUFFLE_BUDGET: usize = 256 << 20;

/// A library, with the way that it is set up.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum Peer {
    Ours,
    OursTcp,
    /// In a task on a multi-thread runtime.
    OursSpawned,
    /// Ours, through the collectives of a `Group`.
    Group,
    Tuned,
    TunedTcp,
    /// The same, sending every size at once.
    EagerTcp,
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
    Mpi,
    /// One copy within one process.
    Copy,
    /// One kernel, on another process's memory that is mapped by CUDA IPC.
    Kernel,
}

impl Peer {
    pub const fn label(self) -> &'static str {
        match self {
            Self::Ours | Self::Group => "ucx-comm",
            Self::OursTcp => "ucx-comm, TCP",
            Self::OursSpawned => "ucx-comm, multi-thread",
            Self::Tuned => "tuned UCX",
            Self::TunedTcp => "tuned UCX, TCP",
            Self::EagerTcp => "tuned UCX, TCP, no rendezvous",
            Self::Stock => "stock UCX",
            Self::StockTcp => "stock UCX, TCP",
            Self::Undetected => "UCX without detection",
            Self::Ucxx => "stock ucxx",
            Self::UcxxTuned => "tuned ucxx",
            Self::Nixl => "NIXL",
            Self::Tcp => "tokio TCP",
            Self::Unix => "tokio Unix socket",
            Self::Iceoryx => "iceoryx2",
            Self::Mpi => "Open MPI on UCX",
            Self::Copy => "one copy",
            Self::Kernel => "one kernel",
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
    /// How many more files each process keeps open.
    pub idle_files: usize,
    /// How many processes the leader talks to.
    pub followers: usize,
    /// The time from one timed operation to the next, or for a trickle the period.
    pub pause: Duration,
    /// The bytes in a transfer that repeats in the background, on the same connection.
    pub bulk: usize,
    pub cores: Cores,
    /// Each process's limit on descriptors, if lower than the machine's.
    pub open_files: Option<u64>,
}

impl Work {
    pub fn new(pattern: Pattern, memory: Memory, count: usize, size: usize) -> Self {
        Self {
            pattern,
            memory,
            size,
            count,
            odd: false,
            touch: false,
            timer: false,
            idle_connections: 0,
            idle_files: 0,
            followers: 1,
            pause: Duration::ZERO,
            bulk: 0,
            cores: Cores::Pinned,
            open_files: None,
        }
    }

    /// The bytes that one transfer carries. In a mesh or a store, a transfer is the whole team's.
    pub fn bytes(&self) -> usize {
        match (self.pattern.shape(), self.pattern) {
            (_, Pattern::Expose { .. }) => 0,
            (Shape::Star, _) => self.pieces().iter().map(|piece| piece.source.len()).sum(),
            (Shape::Mesh, Pattern::Broadcast) => self.followers * self.size,
            (Shape::Mesh, Pattern::Shuffle { .. }) => self.size,
            (Shape::Mesh, _) => (self.followers + 1) * self.followers * self.size,
            (Shape::Store, _) => self.followers * self.count * self.size,
        }
    }

    /// How many transfers make an iteration.
    pub fn transfers(&self) -> usize {
        match self.pattern {
            Pattern::Stream | Pattern::ByteStream => self.count,
            Pattern::Idle | Pattern::FanIn | Pattern::FanOut => 1,
            Pattern::Echo | Pattern::Message | Pattern::Pages => 2,
            Pattern::Get | Pattern::Put | Pattern::Expose { .. } => 1,
            Pattern::AllToAll | Pattern::Blocks => 1,
            Pattern::Barrier | Pattern::Broadcast | Pattern::Shuffle { .. } => 1,
            Pattern::Trickle | Pattern::RoundTrip | Pattern::Connect | Pattern::Pile(_) => 1,
        }
    }

    /// The length of a region that holds every piece.
    pub fn region(&self) -> usize {
        if self.pattern.is_one_sided() {
            return self.memory.cache_len();
        }
        let ends = self.pieces().into_iter().map(|p| p.source.end.max(p.destination.end));
        ends.max().unwrap_or(0)
    }

    /// Where the parts of one transfer lie. None follows another at both ends, so none can be merged.
    pub fn pieces(&self) -> Vec<Piece> {
        let Self { size, count, .. } = *self;
        let piece = |from, to, len| Piece { source: from..from + len, destination: to..to + len };
        if self.pattern.is_one_sided() {
            let pairs = self.random_pages(1).zip(self.random_pages(2));
            return pairs.map(|(from, to)| piece(from, to, size)).collect();
        }
        let pieces = (0..count).map(|i| match self.pattern {
            // Multiplying by a prime that does not divide `count` shuffles the pages.
            Pattern::Pages => piece(i * 1021 % count * size, i * 2039 % count * size, size),
            _ if self.odd => {
                let offset = 2 * i * size + 2 * (i % 29) + 1;
                piece(offset, offset, size + 2 * (i % 32) - 31)
            }
            _ => piece(2 * i * size, 2 * i * size, size),
        });
        let listed = matches!(self.pattern, Pattern::Message | Pattern::Pages);
        pieces.take(if listed { count } else { 1 }).collect()
    }

    /// The offsets of `count` different pages of a cache, the same in every process.
    fn random_pages(&self, seed: u64) -> impl Iterator<Item = usize> {
        let mut offsets: Vec<_> = (0..self.region()).step_by(self.size).collect();
        fastrand::Rng::with_seed(seed).shuffle(&mut offsets);
        offsets.into_iter().take(self.count)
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
    /// The leader reads pages of the follower's cache into pages of its own. The follower idles.
    Get,
    /// The same in the other direction.
    Put,
    /// The leader exposes pages of its cache, and revokes the grant.
    Expose { writable: bool },
    /// Many buffers go to the follower, and one comes back.
    Stream,
    /// Every follower sends to the leader without pause.
    FanIn,
    /// One buffer goes to every follower, and each acknowledges it.
    FanOut,
    /// Nothing is sent.
    Idle,
    /// Many writes to a stream of bytes, and one byte back.
    ByteStream,
    /// One buffer goes to the follower at each tick of a timer.
    Trickle,
    /// An echo that is timed by itself, after a pause.
    RoundTrip,
    /// The follower makes a connection, uses it once, and closes it.
    Connect,
    /// Every process sends a buffer to every other, and receives one from each.
    AllToAll,
    /// Every process waits for all the others.
    Barrier,
    /// The leader's buffer goes to all, each reads every byte, and they meet at a barrier.
    Broadcast,
    /// The team's `size` bytes go in messages to processes at random, or nine in ten to the leader.
    Shuffle { skewed: bool },
    /// Every follower asks the leader for scattered blocks, and waits for them.
    Blocks,
    /// Many of something come to exist at once, and are timed together.
    Pile(Pile),
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum Pile {
    /// Probes wait, each for a tag of its own, and then the tags come.
    Probes,
    /// Buffers are allocated and lent, and the borrower keeps them all.
    Loans,
    /// Receives wait for one tag, and are cancelled, the oldest first.
    CancelledReceives,
    /// Connections are made, one after another, and stay open.
    Connections,
}

impl Pattern {
    pub fn shape(self) -> Shape {
        match self {
            Self::AllToAll | Self::Barrier | Self::Broadcast | Self::Shuffle { .. } => Shape::Mesh,
            Self::Blocks => Shape::Store,
            _ => Shape::Star,
        }
    }

    /// Whether the work is on a cache, and the leader's alone.
    pub fn is_one_sided(self) -> bool {
        matches!(self, Self::Get | Self::Put | Self::Expose { .. })
    }

    /// Whether iterations come in bursts, so that the median would hide where the time goes.
    pub fn is_uneven(self) -> bool {
        self.shape() != Shape::Star
            || matches!(self, Self::Trickle | Self::RoundTrip | Self::Connect | Self::Pile(_))
    }
}

/// Who is connected to whom.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum Shape {
    /// Each follower to the leader.
    Star,
    /// The same, with a leader that has a thread for each follower.
    Store,
    /// Everyone to everyone.
    Mesh,
}

/// Where a team's processes run.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum Cores {
    /// Each measuring thread on a core of its own, once connected.
    Pinned,
    /// Wherever the kernel puts them.
    All,
    /// On the first two cores from their start, as under `taskset`.
    Two,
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
    /// A new buffer from the shareable device pool for every transfer.
    SharedDevice,
    /// cudarc's ordinary allocations, reused.
    CudaSlice,
}

impl Memory {
    pub fn is_device(self) -> bool {
        matches!(self, Self::Device | Self::DevicePool | Self::SharedDevice | Self::CudaSlice)
    }

    /// The bytes in each side's cache, for one-sided work.
    pub fn cache_len(self) -> usize {
        if self.is_device() { 1 << 30 } else { 256 << 20 }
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
    /// Seconds of CPU time for one iteration, in all the processes together.
    CpuTime,
    /// Seconds for an operation that is timed by itself.
    Median,
    Percentile99,
    Percentile999,
    /// Seconds for one of the transfers in the background.
    BulkTime,
    /// Seconds from making the context to the end of a new group's first all to all.
    FormingTime,
    /// The fraction of links that use shared memory.
    SharedLinks,
    /// Bytes of memory for one end of a link, once connected.
    NewLinkMemory,
    /// The same after the work, without the work's own buffers.
    LinkMemory,
    /// Descriptors for one end of a link.
    LinkDescriptors,
}

impl Metric {
    /// Makes the team's figure from its members'.
    pub fn combine(self, values: &[f64]) -> f64 {
        let sum = values.iter().sum();
        match self {
            Self::CpuTime => sum,
            Self::SharedLinks | Self::NewLinkMemory | Self::LinkMemory | Self::LinkDescriptors => {
                sum / values.len() as f64
            }
            _ => values.iter().copied().fold(f64::MIN, f64::max),
        }
    }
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
        let follows = |a: &Piece, b: &Piece| {
            a.source.end == b.source.start && a.destination.end == b.destination.start
        };
        let frames = Work::new(Pattern::Message, Memory::Host, 256, 4096);
        let pages = Work::new(Pattern::Pages, Memory::Host, 4096, 32 << 10);
        let get = Work { pattern: Pattern::Get, ..pages };
        for work in [frames, Work { odd: true, ..frames }, pages, get] {
            let mut pieces = work.pieces();
            assert_eq!(work.bytes(), work.count * work.size);
            assert!(pieces.windows(2).all(|p| !follows(&p[0], &p[1])));
            pieces.sort_by_key(|piece| piece.destination.start);
            assert!(pieces.windows(2).all(|p| p[0].destination.end <= p[1].destination.start));
        }
    }
}
