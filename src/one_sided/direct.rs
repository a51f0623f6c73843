//! A get or a put in which the owner's process takes no part: by the kernel's copy, by one kernel on
//! the GPU, or by the RDMA adapter. Each goes in steps, and asks before each whether it may.

use std::num::NonZeroUsize;
use std::sync::{Arc, LazyLock};

use futures::future::join_all;
use parking_lot::Mutex;

use super::control_link::ControlLink;
use super::operation::{Interest, Operation};
use super::walk::{PageIndex, Pieces, Walk};
use crate::memory::{Cursor, Device, Layout, Piece, Region, Stage, Table};
use crate::progress::{pace, spawn_blocking};
use crate::protocol::Allocation;
use crate::same_host::{PeerGate, Remote};
use crate::transfer::{Direction, Rdma};
use crate::ucp::RemoteMemory;
use crate::{ErrorKind, Result};

const MIB: usize = 1 << 20;
/// The most pieces, and the most bytes, in a step of each kind.
const HOST_STEP: (usize, usize) = (1023, MIB / 2);
const DEVICE_STEP: (usize, usize) = (1 << 17, 4096 * MIB);
const RDMA_STEP: (usize, usize) = (1024, 16 * MIB);
/// How much goes through staging memory at a time.
const STAGED: usize = 4 * MIB;
/// A host copy gets a thread for each so many bytes, if that makes at least two.
const BYTES_PER_THREAD: usize = 4 * MIB;
const MOST_THREADS: usize = 4;

/// A peer's grant that can be reached without its library.
pub(super) struct Reachable {
    /// Where the owner has its buffer.
    pub(super) address: usize,
    pub(super) len: usize,
    pub(super) index: Option<Arc<PageIndex>>,
    pub(super) way: Way,
}

pub(super) enum Way {
    Host(PeerGate),
    Device(PeerGate, Allocation),
    /// With UCX's key.
    Rdma(Vec<u8>),
}

/// On RDMA, in place of a gate: fails if the grant is revoked, and is false once it may have expired.
pub(super) type Standing<'a> = &'a (dyn Fn() -> Result<bool> + Sync);

/// Says whether it could move the data. If not, the operation is to be served from its start.
pub(super) async fn run(
    link: &dyn ControlLink,
    operation: &Operation,
    theirs: &Reachable,
    standing: Standing<'_>,
) -> Result<bool> {
    let (ours, len) = (operation.ours(), operation.len());
    let Some(path) = Path::choose(link, ours.device(), theirs, standing).await? else {
        return Ok(false);
    };
    let copier = Copier { link, operation, address: theirs.address, path };
    let pieces = |ours| {
        let theirs = Walk::new(operation.ranges().clone(), theirs.index.clone());
        Pieces::new(operation.direction(), ours, theirs)
    };
    let whole = |len| Cursor::new([(0, len)].into(), len);

    if copier.reaches_ours() {
        let places =
            ours.pages().map_or_else(|| whole(len), |pages| Cursor::new(pages.clone(), len));
        if copier.copy(ours.region(), &mut pieces(places)).await? {
            return Ok(true);
        }
    }

    let stage = ours.device().or(copier.path.device()).map_or(Stage::Host, Stage::Pinned);
    let staging = link.route().staging.alloc(stage, len.min(STAGED))?;
    let (layout, mut pieces) = (Layout::whole(ours.clone()), pieces(whole(0)));
    for start in (0..len.max(1)).step_by(STAGED) {
        let part = start..len.min(start + STAGED);
        pieces.refill(whole(part.len()));
        if operation.direction() == Direction::Send {
            layout.gather(part.clone(), &staging).await?;
        }
        if !copier.copy(&staging, &mut pieces).await? {
            return Ok(false);
        }
        if operation.direction() == Direction::Receive {
            layout.scatter(part, &staging).await?;
        }
        pace::next_turn().await;
    }
    Ok(true)
}

enum Path<'a> {
    Host(&'a PeerGate, Remote),
    /// With the owner's buffer, as memory of that GPU.
    Device(&'a PeerGate, Device, Region),
    Rdma(&'a Rdma, &'a [u8], Standing<'a>),
}

impl<'a> Path<'a> {
    /// `ours` is the GPU that has this side's buffer.
    async fn choose(
        link: &'a dyn ControlLink,
        ours: Option<Device>,
        theirs: &'a Reachable,
        standing: Standing<'a>,
    ) -> Result<Option<Self>> {
        let route = link.route();
        Ok(match &theirs.way {
            Way::Host(gate) => link.remote().map(|remote| Self::Host(gate, remote)),
            Way::Rdma(key) => route.rdma.as_ref().map(|rdma| Self::Rdma(rdma, key, standing)),
            Way::Device(gate, allocation) => {
                // A process that has no CUDA context is not given one for this.
                let Some(device) = ours.or_else(Device::first) else { return Ok(None) };
                gate.check()?;
                device.kernel_loaded().await?;
                let start = allocation.offset_of(theirs.address, theirs.len);
                let buffer = start.zip(route.ipc.map(allocation, device));
                buffer.map(|(start, all)| {
                    Self::Device(gate, device, all.slice(start..start + theirs.len))
                })
            }
        })
    }

    fn device(&self) -> Option<Device> {
        if let Self::Device(_, device, _) = self { Some(*device) } else { None }
    }
}

struct Copier<'a> {
    link: &'a dyn ControlLink,
    operation: &'a Operation,
    address: usize,
    path: Path<'a>,
}

impl Copier<'_> {
    /// Whether this side's buffer is best used where it lies.
    fn reaches_ours(&self) -> bool {
        let (ours, on_device) = (self.operation.ours(), self.operation.ours().device().is_some());
        match self.path {
            Path::Host(..) => !on_device,
            Path::Device(..) => on_device,
            Path::Rdma(..) if on_device && !self.link.route().adapter_reaches_device() => false,
            Path::Rdma(rdma, ..) => rdma.is_worth_registering(ours),
        }
    }

    /// Copies all that `pieces` has at our end, which lies in `ours`, and says whether it could.
    async fn copy(&self, ours: &Region, pieces: &mut Pieces) -> Result<bool> {
        match &self.path {
            Path::Host(gate, remote) => {
                let Self { operation, address, .. } = *self;
                let (gate, remote, ours) = (PeerGate::clone(gate), remote.clone(), ours.clone());
                let (direction, interest) = (operation.direction(), operation.interest().clone());
                self.on_host(HostCopy { direction, gate, remote, address, ours, interest }, pieces)
                    .await
            }
            Path::Device(gate, device, theirs) => {
                self.on_device(gate, *device, ours, theirs, pieces).await.map(|()| true)
            }
            Path::Rdma(rdma, key, standing) => {
                self.by_rdma(rdma, key, *standing, ours, pieces).await
            }
        }
    }

    async fn on_host(&self, copy: HostCopy, pieces: &mut Pieces) -> Result<bool> {
        static CORES: LazyLock<usize> =
            LazyLock::new(|| std::thread::available_parallelism().map_or(1, NonZeroUsize::get));

        let threads = (pieces.left() / BYTES_PER_THREAD).min(MOST_THREADS);
        if threads < 2 || *CORES < 2 {
            while copy.step(&pieces.step(HOST_STEP))? {
                if pieces.left() == 0 {
                    return Ok(true);
                }
                pace::next_turn().await;
            }
            return Ok(false);
        }
        let shared = Arc::new((copy, Mutex::new(pieces.clone())));
        let start = |_| {
            let shared = shared.clone();
            spawn_blocking(self.link.runtime(), move || shared.0.all_steps(&shared.1))
        };
        let outcomes = join_all((0..threads.min(*CORES)).map(start)).await;
        pieces.clone_from(&shared.1.lock());
        outcomes.into_iter().try_fold(true, |all, outcome| Ok(outcome?? && all))
    }

    async fn on_device(
        &self,
        gate: &PeerGate,
        device: Device,
        ours: &Region,
        theirs: &Region,
        pieces: &mut Pieces,
    ) -> Result<()> {
        self.link.note_gpu_work();
        while pieces.left() > 0 {
            self.operation.interest().check()?;
            let (mut count, mut bytes) = DEVICE_STEP;
            let mut step = |table: &mut Table<'_>| {
                count -= pieces.fill(table.room().min(count), &mut bytes, table);
            };
            if self.operation.direction() == Direction::Send {
                let copying = ours.copy_on(device, theirs, &mut step, gate.enter()?)?;
                copying.await?;
            } else {
                gate.check()?;
                let copying = theirs.copy_on(device, ours, &mut step, ())?;
                copying.await?;
                gate.confirm()?;
            }
        }
        Ok(())
    }

    async fn by_rdma(
        &self,
        rdma: &Rdma,
        key: &[u8],
        standing: Standing<'_>,
        ours: &Region,
        pieces: &mut Pieces,
    ) -> Result<bool> {
        let Some(ours) = rdma.registered(ours).await else { return Ok(false) };
        let theirs = RemoteMemory { key, address: self.address };
        while pieces.left() > 0 {
            self.operation.interest().check()?;
            if !standing()? {
                return Ok(false);
            }
            let step = pieces.step(RDMA_STEP);
            let (mut last, mut failure) = (Ok(0), None);
            for request in self.link.copy_remote(self.operation.direction(), &ours, theirs, &step) {
                last = request.await;
                failure = failure.or(last.err());
            }
            // If the flush has succeeded, the connection is sound and nothing is in flight.
            last.map_err(|status| self.link.lose(status))?;
            if let Some(status) = failure {
                let remedy = "with `UCX_TLS=tcp`, the owner serves it";
                return Err(status.explain(
                    ErrorKind::Other,
                    "UCX cannot get or put this memory",
                    remedy,
                ));
            }
        }
        Ok(true)
    }
}

/// What a thread needs in order to copy on the host.
struct HostCopy {
    direction: Direction,
    gate: PeerGate,
    remote: Remote,
    address: usize,
    ours: Region,
    interest: Interest,
}

impl HostCopy {
    fn all_steps(&self, pieces: &Mutex<Pieces>) -> Result<bool> {
        loop {
            let step = pieces.lock().step(HOST_STEP);
            if step.is_empty() || !self.step(&step)? {
                return Ok(step.is_empty());
            }
        }
    }

    /// Says whether the kernel could.
    fn step(&self, pieces: &[Piece]) -> Result<bool> {
        self.interest.check()?;
        let copied = match self.direction {
            Direction::Send => {
                let _writing = self.gate.enter()?;
                self.remote.put(&self.ours, self.address, pieces)
            }
            Direction::Receive => {
                self.gate.check()?;
                let copied = self.remote.get(&self.ours, self.address, pieces);
                self.gate.confirm()?;
                copied
            }
        };
        Ok(copied
            .inspect_err(|cause| tracing::debug!("a direct copy has to be served: {cause}"))
            .is_ok())
    }
}
