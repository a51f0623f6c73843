//! What a rank's tasks share: its links, its shuffles, and how the group has ended.

use std::fmt::Display;
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use parking_lot::Mutex;
use rustc_hash::{FxHashMap, FxHashSet};
use tokio::sync::{Semaphore, SetOnce};
use tokio::task::JoinSet;

use super::link::Link;
use super::roster::Roster;
use super::set::EndpointSet;
use super::shuffle::Exchange;
use super::wire::{Cause, Control, Failure};
use crate::process::fork;
use crate::progress::shutdown;
use crate::{Context, Error, Result, error};

/// How many connections a rank makes at one time. If all ranks began all theirs at once, on a busy host
/// none would finish within its time-out.
const DIALS: usize = 4;

pub(super) struct Mesh {
    context: Context,
    roster: Roster,
    /// How long a rank may take to answer a dial.
    timeout: Duration,
    dials: Semaphore,
    /// By rank.
    links: Vec<SetOnce<Result<Box<Link>>>>,
    endpoints: EndpointSet<usize>,
    state: Mutex<State>,
    /// The first failure. It is passed on to the other ranks before `error` shows it to this one.
    failure: OnceLock<Failure>,
    error: SetOnce<Error>,
    closed: SetOnce<Result<()>>,
    /// `None` once the group has been dropped.
    tasks: Mutex<Option<JoinSet<()>>>,
}

#[derive(Default)]
struct State {
    /// The ranks to which a link exists, or is being made.
    claimed: FxHashSet<usize>,
    linked: Vec<usize>,
    shuffles: FxHashMap<u64, Arc<Exchange>>,
    /// How many collectives this rank has begun, not counting the close.
    collectives: u64,
    closing: bool,
    /// A rank that is closing, and after how many collectives.
    closer: Option<(usize, u64)>,
}

impl Mesh {
    pub(super) fn new(context: Context, roster: Roster, timeout: Duration) -> Self {
        Self {
            context,
            timeout,
            dials: Semaphore::new(DIALS),
            links: (0..roster.size()).map(|_| SetOnce::new()).collect(),
            roster,
            endpoints: EndpointSet::new(),
            state: Mutex::default(),
            failure: OnceLock::new(),
            error: SetOnce::new(),
            closed: SetOnce::new(),
            tasks: Mutex::new(Some(JoinSet::new())),
        }
    }

    pub(super) fn context(&self) -> &Context {
        &self.context
    }

    pub(super) fn roster(&self) -> &Roster {
        &self.roster
    }

    pub(super) fn timeout(&self) -> Duration {
        self.timeout
    }

    /// Runs `task` until it ends, or the group is dropped.
    pub(super) fn spawn(&self, task: impl Future<Output = ()> + Send + 'static) {
        if let Some(tasks) = &mut *self.tasks.lock() {
            while tasks.try_join_next().is_some() {}
            tasks.spawn_on(fork::task(task), self.context.runtime());
        }
    }

    pub(super) fn stop_tasks(&self) {
        let tasks = self.tasks.lock().take();
        drop(tasks);
    }

    // Links.

    pub(super) fn dials(&self) -> &Semaphore {
        &self.dials
    }

    pub(super) fn endpoints(&self) -> &EndpointSet<usize> {
        &self.endpoints
    }

    pub(super) fn link(&self, rank: usize) -> Option<&Link> {
        self.links.get(rank)?.get()?.as_deref().ok()
    }

    pub(super) fn links(&self) -> Vec<&Link> {
        self.state.lock().linked.iter().filter_map(|&rank| self.link(rank)).collect()
    }

    /// Waits for the link that one of the two ranks is sure to make.
    pub(super) async fn linked(&self, rank: usize) -> Result<&Link> {
        self.links[rank].wait().await.as_deref().map_err(Error::clone)
    }

    /// Whether there is a link, or never will be.
    pub(super) fn is_decided(&self, rank: usize) -> bool {
        self.links[rank].initialized()
    }

    /// Says whether the caller is to dial, being the first to want the link.
    pub(super) fn claim_to_dial(&self, rank: usize) -> Result<bool> {
        let mut state = self.state.lock();
        if state.closing && !state.claimed.contains(&rank) {
            return Err(closed());
        }
        Ok(state.claimed.insert(rank))
    }

    /// Says whether a connection from `rank` is to be the link. If both dial, the lower rank's is.
    pub(super) fn claim_to_accept(&self, rank: usize) -> bool {
        let is_first = self.state.lock().claimed.insert(rank);
        (is_first || rank < self.roster.rank()) && !self.is_decided(rank)
    }

    /// Ends the wait for each link that does not exist, and lets none be made.
    pub(super) fn refuse_links(&self, error: &Error) {
        self.links.iter().for_each(|link| drop(link.set(Err(error.clone()))));
    }

    pub(super) fn claimed(&self) -> Vec<usize> {
        self.state.lock().claimed.iter().copied().collect()
    }

    /// Says whether the link was still wanted.
    pub(super) fn add(&self, link: Link) -> bool {
        let (rank, endpoint) = (link.rank(), link.endpoint().clone());
        let mut state = self.state.lock();
        if let Err(unwanted) = self.links[rank].set(Ok(Box::new(link))) {
            drop((state, unwanted));
            return false;
        }
        state.linked.push(rank);
        drop(state);
        self.endpoints.insert(rank, endpoint);
        if let (Some(failure), Some(link)) = (self.failure.get(), self.link(rank)) {
            link.tell(&Control::Failed(failure.clone()));
        }
        true
    }

    pub(super) fn tell_all(&self, control: &Control) {
        self.links().into_iter().for_each(|link| link.tell(control));
    }

    // Shuffles.

    pub(super) fn add_shuffle(&self, exchange: Arc<Exchange>) {
        self.state.lock().shuffles.insert(exchange.id(), exchange);
    }

    pub(super) fn remove_shuffle(&self, id: u64) -> Option<Arc<Exchange>> {
        self.state.lock().shuffles.remove(&id)
    }

    pub(super) fn shuffle(&self, id: u64) -> Option<Arc<Exchange>> {
        self.state.lock().shuffles.get(&id).cloned()
    }

    pub(super) fn shuffles(&self) -> Vec<Arc<Exchange>> {
        self.state.lock().shuffles.values().cloned().collect()
    }

    // The order of collectives.

    /// Returns its number.
    pub(super) fn begin_collective(&self) -> Result<u64> {
        let mut state = self.state.lock();
        if state.closing {
            return Err(self.error().unwrap_or_else(closed));
        }
        state.collectives += 1;
        let (begun, closer) = (state.collectives, state.closer);
        drop(state);
        self.check_step(begun, closer);
        self.error().map_or(Ok(begun - 1), Err)
    }

    /// Returns its number among the collectives.
    pub(super) fn begin_closing(&self) -> u64 {
        let mut state = self.state.lock();
        state.closing = true;
        state.collectives
    }

    pub(super) fn is_closing(&self) -> bool {
        self.state.lock().closing
    }

    pub(super) fn note_closer(&self, rank: usize, after: u64) {
        let mut state = self.state.lock();
        state.closer = Some((rank, after));
        let begun = state.collectives;
        drop(state);
        self.check_step(begun, Some((rank, after)));
    }

    /// A rank that closes early would otherwise leave the others waiting for ever.
    fn check_step(&self, begun: u64, closer: Option<(usize, u64)>) {
        if let Some((rank, after)) = closer.filter(|&(_, after)| begun > after) {
            let text = format!(
                "rank {rank} closed the group after {after} collectives, and rank {} has begun \
                 another; call the same ones on every rank",
                self.roster.rank()
            );
            self.fail(Failure { rank, cause: Cause::OutOfStep, text });
        }
    }

    // The end.

    pub(super) fn lose(&self, rank: usize, cause: impl Display) {
        let text = format!("lost rank {rank}: {cause}");
        self.fail(Failure { rank, cause: Cause::Lost, text });
    }

    pub(super) fn reject(&self, rank: usize, what: &str) {
        let text = format!("rank {rank} sent {what}; run the same program on every rank");
        self.fail(Failure { rank, cause: Cause::Malformed, text });
    }

    /// Fails the group here, and through every link on all the other ranks.
    pub(super) fn fail(&self, failure: Failure) {
        let error = failure.to_error();
        if self.failure.set(failure.clone()).is_ok() {
            self.tell_all(&Control::Failed(failure.clone()));
            let _ = self.error.set(error.clone());
        }
        if let Some(link) = self.links.get(failure.rank).filter(|_| failure.cause == Cause::Lost) {
            let _ = link.set(Err(error));
        }
    }

    /// Releases all who wait for the group's tasks, which have gone.
    pub(super) fn note_shutdown(&self) {
        let error = shutdown();
        let _ = self.error.set(error.clone());
        self.refuse_links(&error);
        self.links().into_iter().for_each(Link::note_silent);
    }

    pub(super) fn failure(&self) -> Option<&Failure> {
        self.failure.get()
    }

    pub(super) fn error(&self) -> Option<Error> {
        self.error.get().cloned()
    }

    pub(super) async fn failed(&self) -> Error {
        self.error.wait().await.clone()
    }

    /// How `close` ended.
    pub(super) fn closed(&self) -> &SetOnce<Result<()>> {
        &self.closed
    }
}

pub(super) fn closed() -> Error {
    error!(Closed, "the group has been closed")
}
