//! The sessions on one worker.

use rustc_hash::FxHashMap;

use super::session::{Io, Session};
use crate::protocol::record::Prefix;
use crate::ucp::{Core, Dispatch, Later, Worker};

#[derive(Default)]
pub(crate) struct Sessions {
    by_id: FxHashMap<u32, Box<Session>>,
    /// Those with records to send once the worker's turn is over.
    replying: Vec<u32>,
    /// Those with Python peers, whose messages arrive without notice.
    python: Vec<u32>,
    /// How many tasks are asleep until something arrives.
    sleepers: usize,
}

impl Sessions {
    pub(super) fn insert(core: &mut Core<Self>, id: u32, session: Session) {
        core.state.python.extend(session.python.is_some().then_some(id));
        core.state.by_id.insert(id, Box::new(session));
    }

    pub(super) fn remove(core: &mut Core<Self>, id: u32) {
        core.state.python.retain(|&other| other != id);
        let Some(session) = core.state.by_id.remove(&id) else { return };
        if let (Some(python), Some(worker)) = (&session.python, &mut core.worker) {
            python.discard_unread(worker);
        }
        core.later.discard(session);
    }

    /// Runs `action`, and then sends the records that it queued.
    #[inline]
    pub(super) fn with<T>(
        core: &mut Core<Self>,
        id: u32,
        action: impl FnOnce(&mut Session, &mut Io<'_>) -> T,
    ) -> T {
        let session =
            core.state.by_id.get_mut(&id).expect("a session lives as long as its connection");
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
    fn record(&mut self, bytes: &[u8], later: &mut Later) {
        // What names no session is left over from a closed one, or is not ours.
        let Ok((prefix, record)) = Prefix::decode(bytes) else { return };
        let Some(session) = self.by_id.get_mut(&prefix.connection) else { return };
        session.arrive(prefix.sequence, record, later);
        if session.outbox.has_queued() {
            self.replying.push(prefix.connection);
        }
    }

    #[inline]
    fn after_progress(&mut self, worker: &mut Worker, later: &mut Later) {
        while let Some(id) = self.replying.pop() {
            if let Some(session) = self.by_id.get_mut(&id) {
                session.outbox.flush(Some(worker));
            }
        }
        for id in &self.python {
            self.by_id[id].look_for_python(worker, later);
        }
    }

    fn is_awaited(&self) -> bool {
        self.sleepers > 0
    }

    fn stopped(&mut self, later: &mut Later) {
        for session in self.by_id.values_mut() {
            session.torn_down = true;
            session.fail(super::shutdown(), later);
        }
    }
}
