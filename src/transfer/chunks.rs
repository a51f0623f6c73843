//! Bulk data: segments moved in chunks under one UCX tag, a few at a time, staged where they must be.

use std::collections::VecDeque;
use std::ops::Range;
use std::sync::Arc;

use tracing::Instrument;

use super::Connection;
use super::direct::DirectCopy;
use crate::memory::{IoVec, Layout, Region, Stage};
use crate::protocol::Malformed;
use crate::protocol::descriptor::Bulk;
use crate::ucp::{Payload, Request, Status};
use crate::{MemoryKind, Result, Transport};

/// How many whole chunks are in flight, and how many requests if they are smaller.
const CHUNKS_IN_FLIGHT: usize = 4;
const REQUESTS_IN_FLIGHT: usize = 64;
/// Device chunks are large, so only as many are staged as fit in this, or one.
const DEVICE_STAGING: usize = 512 << 20;
/// From this size UCX sends by rendezvous, for which it registers a region.
const RENDEZVOUS: usize = 8 << 10;

/// A segment's memory on this side, and how it travels.
pub(super) struct Run {
    layout: Layout,
    chunk: usize,
    /// UCX is to be given device memory for it.
    on_device: bool,
}

impl Run {
    /// `bulk` is `None` with a Python peer, which sends each frame whole and where it lies.
    pub(super) fn new(layout: Layout, kind: MemoryKind, bulk: Option<Bulk>) -> Self {
        let Some(bulk) = bulk else {
            return Self { chunk: layout.len().max(1), layout, on_device: true };
        };
        let on_device = kind == MemoryKind::Device && !bulk.staged;
        Self {
            layout,
            chunk: 1 << if on_device { bulk.device_chunk } else { bulk.host_chunk },
            on_device,
        }
    }

    /// An empty run has one chunk.
    fn chunks(&self) -> impl Iterator<Item = Range<usize>> + use<> {
        let (len, chunk) = (self.layout.len(), self.chunk);
        (0..len.max(1)).step_by(chunk).map(move |start| start..len.min(start.saturating_add(chunk)))
    }

    /// If `lists`, UCX is left to gather scattered host memory.
    fn way(&self, range: Range<usize>, lists: bool) -> Way {
        if self.layout.is_hole(range.clone()) {
            return Way::Nowhere;
        }
        match (self.layout.in_place(range.clone()), self.layout.device(range)) {
            (Some(region), device) if device.is_none() || self.on_device => Way::Direct(region),
            (_, Some(device)) if self.on_device => Way::Staged(Stage::Device(device)),
            (_, Some(device)) => Way::Staged(Stage::Pinned(device)),
            (_, None) if lists => Way::IoVec,
            (_, None) => Way::Staged(Stage::Host),
        }
    }
}

enum Way {
    /// The chunk is empty or unwanted. Receiving none of it releases its sender.
    Nowhere,
    Direct(Region),
    IoVec,
    Staged(Stage),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Direction {
    Send,
    Receive,
}

/// A transfer that has all the memory that it will need, so that only the connection can fail it.
pub(super) struct Transfer {
    direction: Direction,
    tag: u64,
    runs: Vec<Run>,
    /// What is tried first.
    direct: Option<Box<DirectCopy>>,
    /// UCX copies into a shared-memory queue anyway, and can gather as it does.
    lists: bool,
    /// Staging memory that is not in flight.
    spare: Vec<(Stage, Region)>,
    staged: usize,
    flight: VecDeque<Chunk>,
    /// The sum of the chunks' weights.
    load: usize,
}

enum Mover {
    Kernel,
    Ucx,
}

struct Chunk {
    request: Request,
    run: usize,
    range: Range<usize>,
    wanted: bool,
    staging: Option<(Stage, Region)>,
    weight: usize,
}

impl Transfer {
    pub(super) fn new(
        connection: &Connection,
        direction: Direction,
        tag: u64,
        runs: Vec<Run>,
        bulk: Option<Bulk>,
    ) -> Result<Self> {
        let direct =
            DirectCopy::new(connection, direction, bulk, runs.iter().map(|run| &run.layout))?;
        let lists = direction == Direction::Send
            && connection.route.transports.host() == Transport::SharedMemory;
        // For each kind of staging: how many chunks need it, and the longest.
        let mut needs = Vec::<(Stage, usize, usize)>::new();
        let mut staged = 0;
        for run in runs.iter().filter(|run| !run.layout.is_hole(0..run.layout.len())) {
            for range in run.chunks() {
                let Way::Staged(stage) = run.way(range.clone(), lists) else { continue };
                staged += range.len();
                match needs.iter_mut().find(|(known, ..)| *known == stage) {
                    Some((_, count, longest)) => {
                        (*count, *longest) = (*count + 1, range.len().max(*longest))
                    }
                    None => needs.push((stage, 1, range.len())),
                }
            }
        }
        let mut spare = Vec::new();
        for (stage, count, longest) in needs {
            let depth = match stage {
                Stage::Device(_) => (DEVICE_STAGING / longest).clamp(1, 2),
                _ => CHUNKS_IN_FLIGHT,
            };
            for _ in 0..count.min(depth) {
                spare.push((stage, connection.resources.staging.alloc(stage, longest)?));
            }
        }
        Ok(Self {
            direction,
            tag,
            runs,
            direct,
            lists,
            spare,
            staged,
            flight: VecDeque::new(),
            load: 0,
        })
    }

    /// Moves everything, in a job. The session has already counted it as sending or receiving.
    pub(super) async fn run(mut self, connection: &Arc<Connection>) -> Result<()> {
        let bytes: usize =
            self.runs.iter().fold(0, |sum, run| sum.saturating_add(run.layout.len()));
        let span = tracing::debug_span!("transfer", direction = ?self.direction, bytes, peer = %connection.peer_addr);
        #[cfg(feature = "nvtx")]
        let _range = nvtx::range!("ucx-comm {:?} {bytes} B", self.direction);

        // The peer cannot be told that part of a transfer has failed.
        let outcome = self
            .move_all(connection)
            .instrument(span)
            .await
            .map_err(|error| connection.fail(error));
        // After a failure, the teardown ends these, and then the buffer can go back to its owner.
        for chunk in self.flight.drain(..) {
            let _ = chunk.request.await;
        }
        connection.with(|session, io| {
            match outcome {
                Ok(Mover::Kernel) => session.stats.direct_bytes += bytes as u64,
                _ => session.stats.staged_bytes += self.staged as u64,
            }
            session.transferred(self.direction, self.tag, io);
        });
        outcome.map(drop)
    }

    async fn move_all(&mut self, connection: &Connection) -> Result<Mover> {
        if let Some(direct) = self.direct.take()
            && direct.run(connection).await?
        {
            return Ok(Mover::Kernel);
        }
        for index in 0..self.runs.len() {
            self.runs[index].layout.ready().await?;
            for range in self.runs[index].chunks() {
                self.post(connection, index, range).await?;
            }
        }
        while !self.flight.is_empty() {
            self.land(connection).await?;
        }
        Ok(Mover::Ucx)
    }

    async fn post(
        &mut self,
        connection: &Connection,
        run: usize,
        range: Range<usize>,
    ) -> Result<()> {
        let whole = REQUESTS_IN_FLIGHT / CHUNKS_IN_FLIGHT;
        let weight = range.len().div_ceil(self.runs[run].chunk.div_ceil(whole)).max(1);
        while self.load + weight > REQUESTS_IN_FLIGHT {
            self.land(connection).await?;
        }
        let (mut wanted, mut staging) = (true, None);
        let request = match self.runs[run].way(range.clone(), self.lists) {
            Way::Nowhere => {
                wanted = range.is_empty();
                connection.post_bulk(self.direction, self.tag, Region::empty())
            }
            Way::Direct(region) => connection.post_bulk(self.direction, self.tag, region),
            Way::IoVec => {
                let list = self.runs[run].layout.list(range.clone());
                connection.post(Direction::Send, self.tag, &list.into())
            }
            Way::Staged(stage) => {
                let (_, region) = staging.insert(loop {
                    match self.spare.iter().position(|(kind, _)| *kind == stage) {
                        Some(free) => break self.spare.swap_remove(free),
                        None => self.land(connection).await?,
                    }
                });
                if self.direction == Direction::Send {
                    self.runs[run].layout.gather(range.clone(), region).await?;
                }
                connection.post_bulk(self.direction, self.tag, region.slice(0..range.len()))
            }
        };
        self.load += weight;
        self.flight.push_back(Chunk { request, run, range, wanted, staging, weight });
        Ok(())
    }

    /// Finishes the oldest chunk in flight.
    async fn land(&mut self, connection: &Connection) -> Result<()> {
        let chunk = self.flight.pop_front().expect("what is awaited is in flight");
        let receiving = self.direction == Direction::Receive;
        match chunk.request.await {
            Ok(_) | Err(Status::TRUNCATED) if !chunk.wanted => {}
            Ok(len) if !receiving || len == chunk.range.len() => {}
            Ok(_) | Err(Status::TRUNCATED) => {
                return Err(Malformed("a frame is not of the size announced").into());
            }
            Err(status) => return Err(connection.lose(status)),
        }
        if let (true, Some((_, staging))) = (receiving, &chunk.staging) {
            self.runs[chunk.run].layout.scatter(chunk.range, staging).await?;
        }
        self.load -= chunk.weight;
        self.spare.extend(chunk.staging);
        Ok(())
    }
}

impl Connection {
    pub(super) fn post_bulk(&self, direction: Direction, tag: u64, region: Region) -> Request {
        // UCX's way of revoking a registration crashes unless its cache is working, so it is given
        // nothing to register where that gains nothing.
        let lists = self.route.copies_host_data() && region.len() >= RENDEZVOUS;
        let list = lists.then(|| IoVec::of(&region)).flatten();
        self.post(direction, tag, &list.map_or_else(|| region.into(), Payload::from))
    }

    fn post(&self, direction: Direction, tag: u64, payload: &Payload) -> Request {
        // What a Python peer sent eagerly can be received after it has gone.
        let outlives = direction == Direction::Receive && self.is_python();
        self.with(|session, io| match &mut io.worker {
            Some(worker) if session.failure.is_none() || outlives => match direction {
                Direction::Send => worker.send_tag(self.endpoint, tag, payload),
                Direction::Receive => worker.recv_tag(self.endpoint, tag, payload),
            },
            _ => Request::Done(Err(Status::CANCELED)),
        })
    }
}
