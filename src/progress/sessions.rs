//! The sessions on one worker.

use rustc_hash::FxHashMap;
use slab::Slab;

use super::session::{Io, Session};
use crate::protocol::record::Prefix;
use crate::ucp::{Core, Deferred, Dispatch, Worker};

#[derive(Default)]
pub(crate) struct Sessions {
    all: Slab<Box<Session>>,
    /// The key in `all` for each connection id.
    keys: FxHashMap<u32, usize>,
    /// The entry of `keys` that was used last. On shared memory it is the only one.
    latest: Option<(u32, usize)>,
    /// Those with records to send once the worker's turn is over.
    replying: Vec<usize>,
    /// Those with Python peers, whose messages arrive without notice.
    python: Vec<usize>,
    /// How many tasks are asleep until something arrives.
    sleepers: usize,
}

impl Sessions {
    /// Returns the session's key.
    pub(super) fn insert(&mut self, id: u32, session: Session) -> usize {
        let key = self.all.vacant_key();
        self.python.extend(session.python.is_some().then_some(key));
        self.keys.insert(id, key);
        self.all.insert(Box::new(session))
    }

    pub(super) fn remove(core: &mut Core<Self>, id: u32) {
        let Some(key) = core.state.keys.remove(&id) else { return };
        core.state.latest = None;
        core.state.python.retain(|&other| other != key);
        let session = core.state.all.remove(key);
        if let (Some(python), Some(worker)) = (&session.python, &mut core.worker) {
            python.discard_unread(worker);
        }
        // What a Python peer sent under a tag that nobody asked for cannot be traced to it.
        if let Some(worker) = &mut core.worker
            && core.state.all.is_empty()
            && !worker.has_endpoints()
        {
            worker.discard_unexpected(0, 0);
        }
        core.later.discard(session);
    }

    /// Runs `action`, and then sends the records that it queued.
    #[inline(always)]
    pub(super) fn with<T>(
        core: &mut Core<Self>,
        key: usize,
        action: impl FnOnce(&mut Session, &mut Io<'_>) -> T,
    ) -> T {
        let session = &mut core.state.all[key];
        let mut io = Io {
            worker: core.worker.as_mut(),
            later: &mut core.later,
            sleepers: &mut core.state.sleepers,
        };
        let value = action(session, &mut io);
        session.outbox.flush(io.worker);
        value
    }
}

impl Dispatch for Sessions {
    #[inline]
    fn record(&mut self, bytes: &[u8], later: &mut Deferred) {
        // What names no session is left over from a closed one, or is not ours.
        let Ok((prefix, record)) = Prefix::decode(bytes) else { return };
        let key = match self.latest {
            Some((id, key)) if id == prefix.connection => key,
            _ => {
                let Some(&key) = self.keys.get(&prefix.connection) else { return };
                self.latest.insert((prefix.connection, key)).1
            }
        };
        let session = &mut self.all[key];
        session.arrive(prefix.sequence, record, later);
        if session.outbox.has_queued() {
            self.replying.push(key);
        }
    }

    #[inline]
    fn after_progress(&mut self, worker: &mut Worker, later: &mut Deferred) {
        while let Some(key) = self.replying.pop() {
            if let Some(session) = self.all.get_mut(key) {
                session.outbox.flush(Some(worker));
            }
        }
        for &key in &self.python {
            self.all[key].look_for_python(worker, later);
        }
    }

    fn is_awaited(&self) -> bool {
        self.sleepers > 0
    }

    fn stopped(&mut self, later: &mut Deferred) {
        for (_, session) in &mut self.all {
            session.torn_down = true;
            session.fail(super::shutdown(), later);
        }
    }
}
