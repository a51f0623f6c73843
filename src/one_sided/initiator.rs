//! Our gets and puts on one connection, and what we have learnt of the peer's grants.

use std::collections::VecDeque;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed};
use std::time::Duration;

use parking_lot::Mutex;
use rustc_hash::FxHashMap;

use super::control_link::{ControlLink, Counted};
use super::direct::{self, Reachable, Way};
use super::operation::Operation;
use super::requests::{Requests, Turn};
use super::served;
use super::walk::PageIndex;
use crate::memory::{AnyBuffer, Layout, Stage};
use crate::protocol::one_sided::{self, Attachment, Control, GateId, MOST_NOTES, Refusal, Reply};
use crate::protocol::ticket::GrantId;
use crate::same_host::{Deadline, PeerGate, PeerGates};
use crate::transfer::Direction;
use crate::{Result, error};

/// So many revoked grants are remembered, so that a late use of one fails even if its owner is stopped.
const REVOKED_KEPT: usize = 256;

pub(super) struct Initiator {
    requests: Requests,
    unread_notes: AtomicUsize,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    /// An entry is here from before the owner is asked, so that no word of its revocation can miss it.
    grants: FxHashMap<GrantId, Arc<Entry>>,
    revoked: VecDeque<GrantId>,
    gates: Option<PeerGates>,
}

/// One of the peer's grants. Each operation on it holds this.
struct Entry {
    link: Arc<dyn ControlLink>,
    grant: GrantId,
    is_revoked: AtomicBool,
    /// What the owner has said of its deadline no longer holds.
    is_shortened: AtomicBool,
    /// `None` until the owner has answered.
    terms: futures::lock::Mutex<Option<Arc<Terms>>>,
}

struct Terms {
    /// `None` if it is served. Otherwise with whether it may be read, and written.
    direct: Option<(Reachable, [bool; 2])>,
    /// When the owner has to be asked again. It may have renewed the grant.
    until: Deadline,
}

impl Initiator {
    pub(super) fn new(link: Arc<dyn ControlLink>) -> Arc<Self> {
        let (unread_notes, state) = Default::default();
        Arc::new(Self { requests: Requests::new(link), unread_notes, state })
    }

    pub(super) fn requests(&self) -> &Requests {
        &self.requests
    }

    /// It runs as a job, so that nothing that the caller does can leave it inside a gate.
    pub(super) async fn run(&self, operation: Operation) -> Result<()> {
        let Some(bytes) = operation.note().cloned() else { return self.transfer(&operation).await };
        let add = |unread| (unread < MOST_NOTES).then_some(unread + 1);
        self.unread_notes.fetch_update(Relaxed, Relaxed, add).map_err(|_| {
            error!(
                LimitExceeded,
                "the peer has {MOST_NOTES} notes unread; have it await `Grant::completed`, or send none"
            )
        })?;
        let transferred =
            self.transfer(&operation).await.and_then(|()| operation.interest().check());
        let note = Control::Note { grant: operation.grant(), bytes };
        transferred.and_then(|()| self.requests.link().tell(&note)).inspect_err(|_| self.noted())
    }

    async fn transfer(&self, operation: &Operation) -> Result<()> {
        let link = &**self.requests.link();
        operation.ours().ready().await?;
        let may_be_direct = link.route().rdma.is_some() || link.route().peer_process.is_some();
        if !(may_be_direct && self.transfer_directly(operation).await?) {
            served::run(&self.requests, operation).await?;
        }
        link.count(Counted::Initiated(operation.len()));
        Ok(())
    }

    /// Says whether it could.
    async fn transfer_directly(&self, operation: &Operation) -> Result<bool> {
        let entry = self.entry(operation.grant())?;
        let terms = match self.terms(&entry).await {
            Ok(terms) => terms,
            Err(error) => {
                self.forget_if_unused(entry);
                return Err(error);
            }
        };
        let Some((theirs, [readable, writable])) = &terms.direct else { return Ok(false) };
        let is_allowed = if operation.direction() == Direction::Send { writable } else { readable };
        if !is_allowed {
            return Err(Refusal::Denied.into());
        }
        if operation.grant_len() > theirs.index.as_ref().map_or(theirs.len, |index| index.len()) {
            return Err(Refusal::OutOfBounds.into());
        }
        let standing = || match entry.is_revoked.load(Relaxed) {
            true => Err(Refusal::Revoked.into()),
            false => Ok(!entry.is_shortened.load(Relaxed) && !terms.until.has_passed()),
        };
        direct::run(&**self.requests.link(), operation, theirs, &standing).await
    }

    fn entry(&self, grant: GrantId) -> Result<Arc<Entry>> {
        let mut state = self.state.lock();
        if let Some(entry) = state.grants.get(&grant) {
            return Ok(entry.clone());
        }
        if state.revoked.contains(&grant) {
            return Err(Refusal::Revoked.into());
        }
        let (link, (is_revoked, is_shortened, terms)) =
            (self.requests.link().clone(), Default::default());
        let entry = Arc::new(Entry { link, grant, is_revoked, is_shortened, terms });
        state.grants.insert(grant, entry.clone());
        Ok(entry)
    }

    /// The owner will not say when a grant is revoked unless we have attached to it.
    fn forget_if_unused(&self, entry: Arc<Entry>) {
        let mut state = self.state.lock();
        let (grant, is_listed) = (entry.grant, !entry.is_revoked.load(Relaxed));
        if is_listed && Arc::strong_count(&entry) == 2 {
            state.grants.remove(&grant);
        }
        drop(state);
    }

    async fn terms(&self, entry: &Entry) -> Result<Arc<Terms>> {
        let mut known = entry.terms.lock().await;
        let is_shortened = entry.is_shortened.swap(false, Relaxed);
        if let Some(terms) = known.take().filter(|terms| !is_shortened && !terms.until.has_passed())
        {
            return Ok(known.insert(terms).clone());
        }
        let (turn, asked) = (self.requests.turn().await, Deadline::now());
        let reply = turn.ask(&Control::Attach { number: turn.number(), grant: entry.grant })?;
        let terms = match reply.await? {
            Reply::Attached(attachment) => self.take_on(&turn, attachment, asked).await?,
            _ => Terms { direct: None, until: Deadline::NEVER },
        };
        Ok(known.insert(Arc::new(terms)).clone())
    }

    async fn take_on(
        &self,
        turn: &Turn<'_>,
        attachment: Attachment,
        asked: Deadline,
    ) -> Result<Terms> {
        let Attachment { readable, writable, address, len, pages, way } = attachment;
        let index = match pages {
            Some(count) => Some(self.receive_pages(turn, count, len).await?),
            None => None,
        };
        let mut until = Deadline::NEVER;
        let way = match way {
            one_sided::Way::Host(gate) => self.gate(gate).map(Way::Host),
            one_sided::Way::Device(gate, allocation) => {
                self.gate(gate).map(|gate| Way::Device(gate, allocation))
            }
            one_sided::Way::Rdma(key, lives) => {
                until = lives.map_or(until, |lives| asked.after(Duration::from_micros(lives)));
                Some(Way::Rdma(key))
            }
        };
        let direct = way.map(|way| (Reachable { address, len, index, way }, [readable, writable]));
        Ok(Terms { direct, until })
    }

    /// The list of `count` pages, in a buffer of `len` bytes.
    async fn receive_pages(
        &self,
        turn: &Turn<'_>,
        count: usize,
        len: usize,
    ) -> Result<Arc<PageIndex>> {
        let (link, size) = (&**self.requests.link(), count * one_sided::PAGE_ENTRY_LEN);
        let room = link.route().staging.alloc(Stage::Host, size).map(AnyBuffer::from);
        // If there is no room, it is received into nothing.
        let into = Layout::new(size, room.iter().map(|room| (0, room.clone())));
        turn.data(Direction::Receive, into)?.finish(link).await?;
        let pages = one_sided::decode_pages(&room?.contiguous().unwrap_or_default(), len)?;
        Ok(PageIndex::new(pages.into()))
    }

    fn gate(&self, id: GateId) -> Option<PeerGate> {
        let gates = &mut self.state.lock().gates;
        if gates.is_none() {
            let opened = PeerGates::open(self.requests.link().route().peer_process?, id.file);
            *gates = opened
                .inspect_err(|cause| tracing::debug!("gets and puts are served: {cause}"))
                .ok();
        }
        gates.as_ref()?.gate(id)
    }

    pub(super) fn noted(&self) {
        let _ = self.unread_notes.fetch_update(Relaxed, Relaxed, |unread| unread.checked_sub(1));
    }

    pub(super) fn shortened(&self, grant: GrantId) {
        if let Some(entry) = self.state.lock().grants.get(&grant) {
            entry.is_shortened.store(true, Relaxed);
        }
    }

    pub(super) fn revoked(&self, grant: GrantId) {
        let mut state = self.state.lock();
        if state.revoked.len() == REVOKED_KEPT {
            state.revoked.pop_front();
        }
        state.revoked.push_back(grant);
        let entry =
            state.grants.remove(&grant).inspect(|entry| entry.is_revoked.store(true, Relaxed));
        drop(state);
        if entry.is_none() {
            release(&**self.requests.link(), grant);
        }
    }

    pub(super) fn end(&self) {
        self.requests.end();
        let _state = std::mem::take(&mut *self.state.lock());
    }
}

impl Drop for Entry {
    fn drop(&mut self) {
        if *self.is_revoked.get_mut() {
            release(&*self.link, self.grant);
        }
    }
}

/// Tells the owner that no operation on `grant` is left, if that is what it waits for.
fn release(link: &dyn ControlLink, grant: GrantId) {
    if link.route().rdma.is_some() {
        let _ = link.tell(&Control::Released(grant));
    }
}
