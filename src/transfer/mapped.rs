//! Device data between processes on one host. The receiver maps the sender's memory, and then copies it
//! in one launch, or keeps a view of it if it is lent.
//!
//! The sender sends a map of where the data lies, and the receiver answers with a verdict. If that is
//! bad, the whole transfer goes through UCX after all, as a cancelled one does.

use smallvec::SmallVec;

use super::route::{Carrier, Direction};
use crate::Result;
use crate::memory::{AnyBuffer, Device, Layout, Region, Stage};
use crate::protocol::descriptor::bulk_tag;
use crate::protocol::direct::{self, DeviceMap, MOST_ALLOCATIONS, REPLY};
use crate::protocol::{Allocation, Malformed, MemoryKind};
use crate::same_host::{DeviceLoan, GateGuard};
use crate::ucp::Status;

/// It travels as a message of this many bytes.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Verdict {
    Copied = 0,
    Failed = 1,
    Kept = 2,
}

/// One side's part.
pub(super) struct Mapped {
    direction: Direction,
    layout: Layout,
    /// The UCX tags under which this side sends and receives.
    outgoing: u64,
    incoming: u64,
    /// For the peer's map or verdict.
    room: Region,
    loan: Option<DeviceLoan>,
}

impl Mapped {
    pub(super) fn new(
        carrier: &dyn Carrier,
        direction: Direction,
        transfer: u32,
        layout: Layout,
    ) -> Result<Box<Self>> {
        let route = carrier.route();
        let (outgoing, incoming, room) = match direction {
            Direction::Send => (transfer, transfer | REPLY, Verdict::Kept as usize),
            Direction::Receive => (transfer | REPLY, transfer, DeviceMap::longest(layout.len())),
        };
        Ok(Box::new(Self {
            direction,
            layout,
            outgoing: bulk_tag(route.their_id, outgoing),
            incoming: bulk_tag(route.our_id, incoming),
            room: route.staging.alloc(Stage::Host, room)?,
            loan: None,
        }))
    }

    pub(super) fn lend(&mut self, loan: DeviceLoan) {
        self.loan = Some(loan);
    }

    /// The two sides come to the same verdict on the transfer under `tag`.
    pub(super) async fn run(&mut self, carrier: &dyn Carrier, tag: u64) -> Result<Verdict> {
        carrier.note_gpu_work();
        self.layout.ready().await?;
        if self.direction == Direction::Send {
            return self.offer(carrier).await;
        }
        let (whole, device) = (0..self.layout.len(), self.layout.sole_device());
        let device = device.filter(|_| !carrier.is_cancelled(Direction::Receive, tag));
        let copied = match self.open(carrier, device).await? {
            Some((theirs, _)) => {
                self.layout.fill(whole, &theirs).await.is_ok()
                    && carrier.route().ipc.is_still_kept()
            }
            None => false,
        };
        self.answer(carrier, if copied { Verdict::Copied } else { Verdict::Failed }).await
    }

    /// Views on `device` of the `frames`, each an offset and a length, if they are lent.
    pub(super) async fn borrow(
        &self,
        carrier: &dyn Carrier,
        device: Device,
        frames: impl Iterator<Item = (usize, usize)>,
    ) -> Result<Option<Vec<Region>>> {
        let lent = self.open(carrier, Some(device)).await?.filter(|&(_, is_lent)| is_lent);
        let views = lent.and_then(|(theirs, _)| {
            let view = |(offset, len)| {
                Some(theirs.region_at(offset..offset + len)?).filter(|view| view.len() == len)
            };
            frames.map(view).collect::<Option<Vec<_>>>()
        });
        self.answer(carrier, if views.is_some() { Verdict::Kept } else { Verdict::Failed }).await?;
        Ok(views)
    }

    async fn offer(&mut self, carrier: &dyn Carrier) -> Result<Verdict> {
        let ledger = carrier.route().ledger.as_ref().expect("the planner has seen to a ledger");
        let guard = GateGuard::new(ledger, &self.layout, false);
        // An empty map has the receiver fail.
        let map = self.draw_map().map_or(Vec::new(), |map| map.encode());
        let sent = carrier.post_region(Direction::Send, self.outgoing, map.into());
        let answer = carrier.post_region(Direction::Receive, self.incoming, self.room.clone());
        sent.await.map_err(|status| carrier.lose(status))?;
        let verdict = match answer.await {
            Ok(0) => Verdict::Copied,
            Ok(2) => Verdict::Kept,
            Ok(_) | Err(Status::TRUNCATED) => Verdict::Failed,
            Err(status) => return Err(carrier.lose(status)),
        };
        guard.finished();
        Ok(verdict)
    }

    fn draw_map(&mut self) -> Option<DeviceMap> {
        let (whole, mut allocations) = (0..self.layout.len(), SmallVec::<[Allocation; 1]>::new());
        let most = direct::most_map_entries(whole.end, 4);
        let entries = self.layout.map(whole.clone(), MemoryKind::Device)?;
        for (_, span) in self.layout.within(whole) {
            if !allocations.iter().any(|known| known.offset_of(span.address, span.len).is_some()) {
                allocations.push(span.export().filter(|_| allocations.len() < MOST_ALLOCATIONS)?);
            }
        }
        (entries.len() <= most).then(|| DeviceMap {
            loan: self.loan.take().map(DeviceLoan::sent),
            allocations,
            entries,
        })
    }

    /// Waits for the map. If there is a `device` and that can map it, returns the sender's memory, and
    /// whether that is lent.
    async fn open(
        &self,
        carrier: &dyn Carrier,
        device: Option<Device>,
    ) -> Result<Option<(Layout, bool)>> {
        let len =
            match carrier.post_region(Direction::Receive, self.incoming, self.room.clone()).await {
                Ok(0) => return Ok(None),
                Ok(len) => len,
                Err(Status::TRUNCATED) => return Err(Malformed("a map is too long").into()),
                Err(status) => return Err(carrier.lose(status)),
            };
        let (bytes, ipc) = (AnyBuffer::from(self.room.slice(0..len)), &carrier.route().ipc);
        let map = DeviceMap::decode(&bytes.contiguous().unwrap_or_default(), self.layout.len())?;
        let loan = map.loan.and_then(|slot| ipc.borrow(slot));
        let mapped = map.allocations.iter().map(|one| Some((one, ipc.map(one, device?)?)));
        let Some(mapped) = mapped.collect::<Option<SmallVec<[_; 1]>>>() else { return Ok(None) };
        let places = map.entries.iter().map(|entry| {
            mapped.iter().find_map(|(allocation, region)| {
                let start = allocation.offset_of(entry.address, entry.len)?;
                Some((entry.offset, region, start..start + entry.len))
            })
        });
        let places: Option<Vec<_>> = places.collect();
        let places = places.ok_or(Malformed("a map names memory outside its allocations"))?;
        let is_lent = loan.is_some();
        Ok(Some((Layout::of_parts(self.layout.len(), &places, loan), is_lent)))
    }

    async fn answer(&self, carrier: &dyn Carrier, verdict: Verdict) -> Result<Verdict> {
        let bytes = vec![0; verdict as usize].into();
        let sent = carrier.post_region(Direction::Send, self.outgoing, bytes).await;
        sent.map(|_| verdict).map_err(|status| carrier.lose(status))
    }
}
