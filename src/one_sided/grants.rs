//! The memory that a context has exposed.

use std::collections::VecDeque;
use std::hash::{BuildHasher, RandomState};
use std::pin::pin;
use std::sync::{Arc, OnceLock, Weak};
use std::time::Duration;

use futures::channel::oneshot;
use parking_lot::Mutex;
use rustc_hash::FxHashMap;
use tokio::runtime::Handle;
use tokio::sync::{Notify, RwLock};

use super::walk::PageIndex;
use crate::memory::{AnyBuffer, Device, Keep, PageList};
use crate::process::fork::{self, ProcessBound};
use crate::protocol::one_sided::Refusal;
use crate::protocol::ticket::{Access, GrantId, Ticket};
use crate::same_host::Deadline;
use crate::{Result, error};

/// What a peer attached to a get or a put that has [completed](crate::Grant::completed).
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Note {
    endpoint_id: u64,
    bytes: Vec<u8>,
}

impl Note {
    /// The [`id`](crate::Endpoint::id) of this side's endpoint to that peer.
    pub fn endpoint_id(&self) -> u64 {
        self.endpoint_id
    }

    /// The note itself.
    pub fn bytes(&self) -> &[u8] {
        &self.bytes
    }
}

/// A connection whose peer has attached to a grant.
pub(super) trait Holder: Send + Sync {
    /// It is called under the grant's lock.
    fn set_deadline(&self, grant: GrantId, deadline: Deadline);
    fn shortened(&self, grant: GrantId);
    /// Keeps the peer out from now on, and lets go of the memory as soon as that is safe.
    fn revoke(&self, grant: GrantId);
}

/// A context's grants.
pub(crate) struct Grants {
    owner: u64,
    /// How many there have been, and those that are not revoked.
    table: Mutex<(u64, FxHashMap<u64, Arc<Exposure>>)>,
}

impl Grants {
    pub(crate) fn new() -> Arc<Self> {
        let owner = RandomState::new().hash_one(std::process::id());
        Arc::new(Self { owner, table: Mutex::default() })
    }

    pub(crate) fn expose(
        self: &Arc<Self>,
        memory: AnyBuffer,
        access: Access,
        runtime: Handle,
    ) -> Exposed {
        let (info, (memory, released)) = (memory.info(), memory.watched());
        let (made, live) = &mut *self.table.lock();
        let id = GrantId { owner: self.owner, serial: std::mem::replace(made, *made + 1) };
        let exposure = Arc::new(Exposure {
            ticket: Ticket::new(id, info.len(), access, info.kind()),
            device: memory.device(),
            pages: memory.pages().cloned(),
            index: OnceLock::new(),
            state: Mutex::new(State {
                memory: Some(memory),
                deadline: Deadline::NEVER,
                holders: Vec::new(),
                notes: VecDeque::new(),
                is_withheld: false,
            }),
            changed: Notify::new(),
            copying: RwLock::new(()),
        });
        live.insert(id.serial, exposure.clone());
        Exposed(ProcessBound::new(Revoker { grants: self.clone(), exposure, released, runtime }))
    }

    pub(super) fn find(&self, id: GrantId) -> Result<Arc<Exposure>, Refusal> {
        let (made, live) = &*self.table.lock();
        if id.owner != self.owner || id.serial >= *made {
            return Err(Refusal::Unknown);
        }
        live.get(&id.serial).cloned().ok_or(Refusal::Revoked)
    }
}

/// One grant, as its connections see it.
pub(super) struct Exposure {
    ticket: Ticket,
    device: Option<Device>,
    pages: Option<PageList>,
    index: OnceLock<Arc<PageIndex>>,
    state: Mutex<State>,
    /// A note has come, the deadline has moved, or the memory has been withheld.
    changed: Notify,
    copying: RwLock<()>,
}

struct State {
    /// `None` once it is revoked.
    memory: Option<AnyBuffer>,
    deadline: Deadline,
    holders: Vec<Weak<dyn Holder>>,
    /// Each with what tells its sender that it has been read.
    notes: VecDeque<(Note, Keep)>,
    is_withheld: bool,
}

impl State {
    fn memory(&self) -> Result<&AnyBuffer, Refusal> {
        let memory = self.memory.as_ref().ok_or(Refusal::Revoked)?;
        if self.deadline.has_passed() { Err(Refusal::Expired) } else { Ok(memory) }
    }
}

impl Exposure {
    pub(super) fn ticket(&self) -> &Ticket {
        &self.ticket
    }

    pub(super) fn device(&self) -> Option<Device> {
        self.device
    }

    pub(super) fn pages(&self) -> Option<&PageList> {
        self.pages.as_ref()
    }

    pub(super) fn index(&self) -> Option<Arc<PageIndex>> {
        let pages = self.pages.as_ref()?;
        Some(self.index.get_or_init(|| PageIndex::new(pages.clone())).clone())
    }

    /// Held for each copy that this process makes, so that two of its threads never race.
    pub(super) fn copying(&self) -> &RwLock<()> {
        &self.copying
    }

    /// A share in the memory. Revoking waits until it has been dropped.
    pub(super) fn memory(&self) -> Result<AnyBuffer, Refusal> {
        self.state.lock().memory().cloned()
    }

    /// Calls `attach` with the deadline, and sees to it that `holder` hears of all that happens later.
    pub(super) fn add_holder<T>(
        &self,
        holder: Weak<dyn Holder>,
        attach: impl FnOnce(Deadline) -> T,
    ) -> Result<T, Refusal> {
        let mut state = self.state.lock();
        state.memory()?;
        state.holders.retain(|other| other.strong_count() > 0 && !other.ptr_eq(&holder));
        state.holders.push(holder);
        Ok(attach(state.deadline))
    }

    pub(super) fn add_note(&self, endpoint_id: u64, bytes: Vec<u8>, receipt: Keep) {
        let mut state = self.state.lock();
        if state.memory.is_some() {
            state.notes.push_back((Note { endpoint_id, bytes }, receipt));
        }
        drop(state);
        self.changed.notify_waiters();
    }

    /// Notes that a share in the memory will never be dropped.
    pub(super) fn withhold(&self) {
        self.state.lock().is_withheld = true;
        self.changed.notify_waiters();
    }
}

/// One grant, as its owner sees it. Dropping this revokes it.
pub(crate) struct Exposed(ProcessBound<Revoker>);

struct Revoker {
    grants: Arc<Grants>,
    exposure: Arc<Exposure>,
    /// It ends with the last share in the memory.
    released: oneshot::Receiver<()>,
    runtime: Handle,
}

impl Exposed {
    pub(crate) fn ticket(&self) -> &Ticket {
        &self.0.exposure.ticket
    }

    pub(crate) fn renew(&self, ttl: Duration) -> Result<()> {
        let Revoker { exposure, .. } = self.0.own().ok_or_else(fork::refusal)?;
        let (id, deadline) = (exposure.ticket.id(), Deadline::now().after(ttl));
        let mut state = exposure.state.lock();
        state.memory()?;
        let is_sooner = deadline < std::mem::replace(&mut state.deadline, deadline);
        let holders = Vec::from_iter(state.holders.iter().filter_map(Weak::upgrade));
        holders.iter().for_each(|holder| holder.set_deadline(id, deadline));
        drop(state);
        if is_sooner {
            holders.iter().for_each(|holder| holder.shortened(id));
            exposure.changed.notify_waiters();
        }
        Ok(())
    }

    pub(crate) async fn completed(&self) -> Result<Note> {
        let Revoker { exposure, runtime, .. } = self.0.own().ok_or_else(fork::refusal)?;
        loop {
            let changed = exposure.changed.notified();
            let (note, left) = {
                let mut state = exposure.state.lock();
                (state.notes.pop_front(), state.deadline.left())
            };
            match (note, left) {
                (Some((note, _receipt)), _) => return Ok(note),
                (None, Some(Duration::ZERO)) => return Err(Refusal::Expired.into()),
                (None, _) => tokio::select! {
                    biased;
                    () = changed => {}
                    slept = sleep(runtime, left) => slept?,
                },
            }
        }
    }

    /// Keeps peers out from the call on, and then waits until nothing can touch the memory.
    pub(crate) fn revoke(
        mut self,
        limit: Option<Duration>,
    ) -> impl Future<Output = Result<()>> + Send {
        self.0.own().into_iter().for_each(Revoker::revoke);
        async move {
            fork::check()?;
            let Revoker { exposure, released, runtime, .. } = &mut *self.0;
            let mut timer = pin!(sleep(runtime, limit));
            loop {
                let changed = exposure.changed.notified();
                if exposure.state.lock().is_withheld {
                    return Err(error!(
                        Withheld,
                        "nothing can show that a peer has finished with the buffer, so it is never \
                         freed; revoke grants while the context's runtime is running"
                    ));
                }
                tokio::select! {
                    biased;
                    _ = &mut *released => return Ok(()),
                    () = changed => {}
                    _ = &mut timer => return Err(error!(
                        Withheld,
                        "a peer has not let go of the buffer within {:?}, so it is withheld, and \
                         freed once that peer has resumed or died; check that it is running",
                        limit.unwrap_or_default()
                    )),
                }
            }
        }
    }
}

impl Revoker {
    fn revoke(&self) {
        let id = self.exposure.ticket.id();
        let mut state = self.exposure.state.lock();
        let Some(memory) = state.memory.take() else { return };
        let (holders, _notes) =
            (std::mem::take(&mut state.holders), std::mem::take(&mut state.notes));
        drop(state);
        self.grants.table.lock().1.remove(&id.serial);
        holders.iter().filter_map(Weak::upgrade).for_each(|holder| holder.revoke(id));
        drop(memory);
    }
}

impl Drop for Revoker {
    fn drop(&mut self) {
        self.revoke();
    }
}

/// Sleeps for `time`, or for ever, on any executor. Fails if `runtime` shuts down first.
async fn sleep(runtime: &Handle, time: Option<Duration>) -> Result<()> {
    let Some(time) = time else { return std::future::pending().await };
    let (mut alarm, rung) = oneshot::channel();
    runtime.spawn(fork::task(async move {
        if tokio::time::timeout(time, alarm.cancellation()).await.is_err() {
            let _ = alarm.send(());
        }
    }));
    rung.await.map_err(|_| crate::progress::shutdown())
}
