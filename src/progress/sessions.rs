//! The state of the connections on one worker, which shares its lock.

use std::any::Any;

use rustc_hash::FxHashMap;
use slab::Slab;

use super::deferred::Deferred;
use crate::protocol::record::Prefix;
use crate::ucp::Worker;

/// The part of a connection that changes, as its worker sees it.
pub(crate) trait Session: Any + Send {
    /// Acts on a record, inside UCX's progress call. Says whether it now has something to send.
    fn record(&mut self, sequence: u8, record: &[u8], later: &mut Deferred) -> bool;
    /// Runs after a turn in which `record` asked for it, or after every busy turn if `is_polled`.
    fn after_progress(&mut self, worker: &mut Worker, later: &mut Deferred);
    /// Runs, if it has its worker to itself, whenever a thread has polled that and found nothing.
    fn polled_in_vain(&mut self) {}
    /// Whether its messages arrive without notice.
    fn is_polled(&self) -> bool;
    /// Drops what its peer sent that still waits in UCX. The session is about to be removed.
    fn discard_unread(&self, worker: &mut Worker);
    /// The worker has gone.
    fn stopped(&mut self, later: &mut Deferred);
}

#[derive(Default)]
pub(super) struct Sessions {
    all: Slab<Box<dyn Session>>,
    /// The key in `all` for each connection id.
    keys: FxHashMap<u32, usize>,
    /// The entry of `keys` that was used last. On shared memory it is the only one.
    latest: Option<(u32, usize)>,
    /// Those with records to send once the worker's turn is over.
    replying: Vec<usize>,
    polled: Vec<usize>,
    sleepers: Sleepers,
}

/// The tasks that are in the sessions' wait queues.
#[derive(Default)]
pub(super) struct Sleepers {
    /// How many are asleep until something arrives.
    pub(super) urgent: usize,
    /// How many there have ever been.
    pub(super) ever: u64,
}

impl Sessions {
    /// Returns the session's key.
    pub(super) fn insert(&mut self, id: u32, session: Box<dyn Session>) -> usize {
        let key = self.all.vacant_key();
        self.polled.extend(session.is_polled().then_some(key));
        self.keys.insert(id, key);
        self.all.insert(session)
    }

    pub(super) fn remove(&mut self, id: u32, worker: Option<&mut Worker>, later: &mut Deferred) {
        let Some(key) = self.keys.remove(&id) else { return };
        self.latest = None;
        self.polled.retain(|&other| other != key);
        let session = self.all.remove(key);
        if let Some(worker) = worker {
            session.discard_unread(worker);
            // What a Python peer sent under a tag that nobody asked for cannot be traced to it.
            if self.all.is_empty() && !worker.has_endpoints() {
                worker.discard_unexpected(0, 0);
            }
        }
        later.discard(session);
    }

    #[inline(always)]
    pub(super) fn get<S: Session>(&mut self, key: usize) -> (&mut S, &mut Sleepers) {
        let session: &mut dyn Any = &mut *self.all[key];
        (session.downcast_mut().expect("a key is kept with its type"), &mut self.sleepers)
    }

    #[inline]
    pub(super) fn record(&mut self, bytes: &[u8], later: &mut Deferred) {
        // What names no session is left over from a closed one, or is not ours.
        let Ok((prefix, record)) = Prefix::decode(bytes) else { return };
        let key = match self.latest {
            Some((id, key)) if id == prefix.connection => key,
            _ => {
                let Some(&key) = self.keys.get(&prefix.connection) else { return };
                self.latest.insert((prefix.connection, key)).1
            }
        };
        if self.all[key].record(prefix.sequence, record, later) {
            self.replying.push(key);
        }
    }

    /// Runs after each turn in which something happened.
    #[inline]
    pub(super) fn after_progress(&mut self, worker: &mut Worker, later: &mut Deferred) {
        while let Some(key) = self.replying.pop() {
            if let Some(session) = self.all.get_mut(key) {
                session.after_progress(worker, later);
            }
        }
        for &key in &self.polled {
            self.all[key].after_progress(worker, later);
        }
    }

    #[inline]
    pub(super) fn polled_in_vain(&mut self) {
        if self.all.len() == 1 {
            self.all.iter_mut().for_each(|(_, session)| session.polled_in_vain());
        }
    }

    /// Whether a task is asleep until something arrives.
    pub(super) fn is_awaited(&self) -> bool {
        self.sleepers.urgent > 0
    }

    pub(super) fn stopped(&mut self, later: &mut Deferred) {
        self.all.iter_mut().for_each(|(_, session)| session.stopped(later));
    }
}
