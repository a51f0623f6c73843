//! Bulk data through UCX: segments cut into chunks, a few in flight under one tag, and staged where
//! they must be. Both sides count on the same number of chunks, so what remains of a cancelled transfer
//! is sent and received as empty ones.

use std::collections::VecDeque;
use std::ops::Range;

use super::plan::{self, CHUNKS_IN_FLIGHT, Capabilities, ChunkPath, REQUESTS_IN_FLIGHT};
use super::route::{Carrier, Direction, Route};
use crate::Result;
use crate::memory::{Device, Layout, Region, Stage, Staging};
use crate::protocol::descriptor::Bulk;
use crate::protocol::{Malformed, MemoryKind};
use crate::ucp::{self, Payload, Request, Status};

pub(crate) struct Chunks {
    direction: Direction,
    tag: u64,
    segments: Vec<SegmentMemory>,
    /// Of them all.
    len: usize,
    /// Staging memory that is not in flight.
    spare: Vec<(Stage, Region)>,
    staged: usize,
    flight: VecDeque<Chunk>,
    /// The sum of the chunks' weights.
    load: usize,
}

struct Chunk {
    request: Request,
    segment: usize,
    range: Range<usize>,
    wanted: bool,
    staging: Option<Region>,
    /// The kind of its staging, if that is to be used again.
    spare: Option<Stage>,
    weight: usize,
}

impl Chunks {
    /// Takes all the staging memory that will be needed.
    pub(super) fn new(
        route: &Route,
        direction: Direction,
        tag: u64,
        segments: Vec<(Layout, MemoryKind)>,
        bulk: Option<Bulk>,
    ) -> Result<Self> {
        let segment = |(layout, kind): (Layout, _)| {
            let (chunk, on_device) = plan::chunking(bulk, layout.len(), kind);
            let is_served =
                |device: Device| !ucp::serves_one_gpu() || Device::first() == Some(device);
            let on_device = on_device && layout.device(0..layout.len()).is_none_or(is_served);
            SegmentMemory { layout, chunk, on_device }
        };
        let capped = direction == Direction::Send && bulk.and_then(plan::leaner).is_some();
        Self::with_staging(
            route,
            direction,
            tag,
            segments.into_iter().map(segment).collect(),
            capped,
        )
    }

    /// One chunk that is no part of a message, and that UCX gets as host memory.
    pub(crate) fn single(
        route: &Route,
        direction: Direction,
        tag: u64,
        layout: Layout,
    ) -> Result<Self> {
        let segment = SegmentMemory { chunk: layout.len().max(1), layout, on_device: false };
        Self::with_staging(route, direction, tag, vec![segment], false)
    }

    /// Moves a [`single`](Self::single) chunk. The peer cannot be told of a failure, so that ends the
    /// connection.
    pub(crate) async fn finish(mut self, carrier: &dyn Carrier) -> Result<()> {
        let moved = self.run(carrier).await.map_err(|error| carrier.fail(error));
        self.drain().await;
        moved.map(drop)
    }

    fn with_staging(
        route: &Route,
        direction: Direction,
        tag: u64,
        segments: Vec<SegmentMemory>,
        capped: bool,
    ) -> Result<Self> {
        // For each kind of staging: how many chunks need it, and the longest.
        let mut needs = Vec::<(Stage, usize, usize)>::new();
        for segment in segments.iter().filter(|one| !one.layout.is_hole(0..one.layout.len())) {
            for range in segment.chunks() {
                let path = segment.path(&route.link, direction, range.clone());
                let Some(stage) = segment.stage(path, range.clone()) else { continue };
                match needs.iter_mut().find(|(known, ..)| *known == stage) {
                    Some((_, count, longest)) => {
                        (*count, *longest) = (*count + 1, range.len().max(*longest))
                    }
                    None => needs.push((stage, 1, range.len())),
                }
            }
        }
        let alloc = if capped { Staging::alloc_within_cap } else { Staging::alloc };
        let mut spare = Vec::new();
        for (stage, count, longest) in needs {
            for _ in 0..count.min(plan::staged_chunks(stage, longest)) {
                spare.push((stage, alloc(&route.staging, stage, longest)?));
            }
        }
        let len = segments.iter().fold(0usize, |sum, one| sum.saturating_add(one.layout.len()));
        Ok(Self {
            direction,
            tag,
            segments,
            len,
            spare,
            staged: 0,
            flight: VecDeque::new(),
            load: 0,
        })
    }

    pub(super) fn len(&self) -> usize {
        self.len
    }

    /// Moves everything, and says how much of it was staged.
    pub(super) async fn run(&mut self, carrier: &dyn Carrier) -> Result<usize> {
        for index in 0..self.segments.len() {
            self.segments[index].layout.ready().await?;
            for range in self.segments[index].chunks() {
                self.post(carrier, index, range).await?;
            }
        }
        while !self.flight.is_empty() {
            self.land(carrier).await?;
        }
        Ok(self.staged)
    }

    /// Waits for what a failure has left in flight.
    pub(super) async fn drain(&mut self) {
        for chunk in self.flight.drain(..) {
            let _ = chunk.request.await;
        }
    }

    async fn post(
        &mut self,
        carrier: &dyn Carrier,
        segment: usize,
        range: Range<usize>,
    ) -> Result<()> {
        let whole = REQUESTS_IN_FLIGHT / CHUNKS_IN_FLIGHT;
        let weight = range.len().div_ceil(self.segments[segment].chunk.div_ceil(whole)).max(1);
        let crowds_others = || carrier.is_shared();
        let most = plan::requests_in_flight(&carrier.route().link, self.len, crowds_others);
        while self.load + weight > most {
            self.land(carrier).await?;
        }
        let Self { direction, tag, .. } = *self;
        let path = match carrier.is_cancelled(direction, tag) {
            true => ChunkPath::Nowhere,
            false => self.segments[segment].path(&carrier.route().link, direction, range.clone()),
        };
        let mut spare = self.segments[segment].stage(path, range.clone());
        let mut staging = match spare {
            Some(stage) => Some(self.take_spare(carrier, stage).await?),
            None => None,
        };
        let route = carrier.route();
        let payload = loop {
            let layout = &self.segments[segment].layout;
            let region = match (&staging, path) {
                (Some(region), _) => region.slice(0..range.len()),
                (None, ChunkPath::InPlace) => {
                    layout.region_at(range.clone()).expect("it is one piece")
                }
                (None, ChunkPath::Gathered) => break layout.list(range.clone()).into(),
                (None, _) => break Payload::from(Region::empty()),
            };
            let Some(rdma) = &route.rdma else { break route.unregistered(region) };
            if let Some(payload) = Box::pin(rdma.payload(region)).await {
                break payload;
            }
            // The adapter cannot reach this device memory. Chunks are large, so they go one at a time.
            while !self.flight.is_empty() {
                self.land(carrier).await?;
            }
            let pinned = self.segments[segment].stage(ChunkPath::ViaPinned, range.clone());
            let pinned = route.staging.alloc(pinned.expect("it is on a GPU"), range.len())?;
            self.spare.extend(spare.take().zip(staging.replace(pinned)));
        };
        if let Some(region) = &staging {
            self.staged += range.len();
            if direction == Direction::Send {
                self.segments[segment].layout.gather(range.clone(), region).await?;
            }
        }
        let request = carrier.post(direction, tag, &payload);
        let wanted = path != ChunkPath::Nowhere || range.is_empty();
        self.load += weight;
        self.flight.push_back(Chunk { request, segment, range, wanted, staging, spare, weight });
        Ok(())
    }

    async fn take_spare(&mut self, carrier: &dyn Carrier, stage: Stage) -> Result<Region> {
        loop {
            match self.spare.iter().position(|(kind, _)| *kind == stage) {
                Some(free) => return Ok(self.spare.swap_remove(free).1),
                None => self.land(carrier).await?,
            }
        }
    }

    /// Finishes the oldest chunk in flight.
    async fn land(&mut self, carrier: &dyn Carrier) -> Result<()> {
        let chunk = self.flight.pop_front().expect("what is awaited is in flight");
        let mut receiving = self.direction == Direction::Receive;
        match chunk.request.await {
            Ok(_) | Err(Status::TRUNCATED) if !chunk.wanted => {}
            Ok(len) if !receiving || len == chunk.range.len() => {}
            Ok(0) if carrier.is_cancelled(self.direction, self.tag) => receiving = false,
            Ok(_) | Err(Status::TRUNCATED) => {
                return Err(Malformed("a frame is not of the size announced").into());
            }
            Err(status) => return Err(carrier.lose(status)),
        }
        if let (true, Some(staging)) = (receiving, &chunk.staging) {
            self.segments[chunk.segment].layout.scatter(chunk.range, staging).await?;
        }
        self.load -= chunk.weight;
        self.spare.extend(chunk.spare.zip(chunk.staging));
        Ok(())
    }
}

/// A segment's memory on this side, and how it is cut.
struct SegmentMemory {
    layout: Layout,
    chunk: usize,
    /// UCX is to be given device memory for it.
    on_device: bool,
}

impl SegmentMemory {
    /// An empty segment has one chunk.
    fn chunks(&self) -> impl Iterator<Item = Range<usize>> + use<> {
        let (len, chunk) = (self.layout.len(), self.chunk);
        (0..len.max(1)).step_by(chunk).map(move |start| start..len.min(start.saturating_add(chunk)))
    }

    fn path(&self, link: &Capabilities, direction: Direction, range: Range<usize>) -> ChunkPath {
        plan::chunk(link, direction == Direction::Send, self.on_device, self.layout.shape(range))
    }

    /// The staging memory that `range` needs on `path`, if any.
    fn stage(&self, path: ChunkPath, range: Range<usize>) -> Option<Stage> {
        match path {
            ChunkPath::ViaHost => Some(Stage::Host),
            ChunkPath::ViaPinned => self.layout.device(range).map(Stage::Pinned),
            ChunkPath::ViaDevice => self.layout.device(range).map(Stage::Device),
            ChunkPath::Nowhere | ChunkPath::InPlace | ChunkPath::Gathered => None,
        }
    }
}
