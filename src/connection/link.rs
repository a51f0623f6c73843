//! What a connection is, whichever kind of peer it has.

use std::future::poll_fn;
use std::sync::Arc;
use std::task::{Context, Poll};

use super::census::Counted;
use super::delivery::{Delivery, Refusal};
use super::ending::Ending;
use super::inbox::Source;
use super::resources::Resources;
use super::stats::EndpointStats;
use crate::progress::{Deferred, Endpoint, Engine, Inert, Job, SessionRef, Waitable, shutdown};
use crate::same_host::Remote;
use crate::transfer::{ByKind, Carrier, Direction, Moved, Route, Transfer};
use crate::ucp::{EndpointId, Payload, Request, Status};
use crate::{Error, ErrorKind, Result, error};

/// The most turns spent on what a dead peer left behind. A shared-memory queue needs far fewer.
const LAST_TURNS: usize = 4096;

/// What a [`Link`] asks of its session.
pub(crate) trait PeerSession: Waitable {
    /// The reason for which the [`Ending`]'s watchers wait.
    const ENDING: Self::Reason;

    fn ending(&mut self) -> &mut Ending;
    fn stats(&mut self) -> &mut EndpointStats;
    /// Starts a graceful close.
    fn close(&mut self, later: &mut Deferred);
    /// Ends the connection in the ordinary way.
    fn finish(&mut self, later: &mut Deferred) -> Error;
    /// Ends the connection, and returns its first reason for ending.
    fn fail(&mut self, error: Error, later: &mut Deferred) -> Error;
    /// Whether this failure of the endpoint is only the peer's ordinary way of going.
    fn expects(&self, status: Status) -> bool;
    /// Whether UCX may still be given bulk data to move.
    fn may_post(&self, direction: Direction) -> bool;
    fn remote(&self) -> Option<Remote>;
    /// Whether small messages have lately had to pass bulk data.
    fn is_shared(&self) -> bool;
    /// Counts bulk data that the peer holds ready as being received, if it still can be. The `declined`
    /// part of it goes nowhere.
    fn start_receiving(&mut self, tag: u64, declined: ByKind) -> Result<()>;
    /// Stops bulk data that is being received, as far as the peer allows.
    fn cancel(&mut self, tag: u64, refusal: Refusal);
    fn is_cancelled(&self, direction: Direction, tag: u64) -> bool;
    /// Fails if the transfer was cancelled.
    fn transferred(
        &mut self,
        direction: Direction,
        tag: u64,
        moved: Moved,
        later: &mut Deferred,
    ) -> Result<()>;
    /// Returns a delivery that was taken to its place in its queue.
    fn put_back(&mut self, source: Source, delivery: Delivery, later: &mut Deferred);
    /// Tells a peer that has sent a probe that its device memory cannot be mapped.
    fn refuse_ipc(&mut self) {}
}

/// Unlike a [`Peer`](super::peer::Peer), this does not keep the connection open.
pub(crate) struct Link<S: PeerSession> {
    resources: Arc<Resources>,
    session: SessionRef<S>,
    /// The endpoint that carries the data, on the session's worker.
    endpoint: EndpointId,
    route: Route,
}

/// A [`Link`] as receiving needs it, with the kind of peer left out.
pub(crate) trait AnyLink: Carrier {
    fn resources(&self) -> &Arc<Resources>;
    fn engine(&self) -> &Arc<Engine>;
    fn start_receiving(&self, tag: u64, declined: ByKind) -> Result<()>;
    fn cancel(&self, tag: u64, refusal: Refusal);
    fn put_back(&self, source: Source, delivery: Delivery);
    /// Tries CUDA IPC, if the peer is waiting to hear of that and it can be tried.
    fn try_ipc(&self);
}

impl<S: PeerSession> Link<S> {
    pub(super) fn new(
        resources: Arc<Resources>,
        data: &Endpoint,
        route: Route,
        session: S,
    ) -> Arc<Self> {
        let session = SessionRef::new(data.engine(), route.our_id, session);
        let link = Arc::new(Self { resources, session, endpoint: data.id(), route });
        link.resources.census().add(link.route.our_id, Arc::<Self>::downgrade(&link));
        link
    }

    #[inline(always)]
    pub(super) fn session(&self) -> &SessionRef<S> {
        &self.session
    }

    pub(super) fn endpoint(&self) -> EndpointId {
        self.endpoint
    }

    pub(super) fn start_closing(&self) {
        self.session.with(|session, io| {
            if session.ending().request() {
                session.close(io.later);
            }
        });
    }

    pub(super) async fn close(&self) -> Result<()> {
        self.start_closing();
        self.watch(|session| session.ending().outcome()).await
    }

    pub(super) fn name_peer(&self, name: String) {
        self.session.with(|session, _| session.ending().name_peer(name));
    }

    pub(super) fn abort(&self) {
        self.fail(self.session.with(|session, _| {
            let peer = session.ending().peer();
            error!(Aborted, "the connection to {peer} was aborted on this side")
        }));
    }

    pub(super) async fn closed(&self) -> Error {
        self.watch(|session| session.ending().reason().cloned()).await
    }

    pub(super) fn close_reason(&self) -> Option<Error> {
        self.session.with(|session, _| Ok(session.ending().reason().cloned())).unwrap_or_else(Some)
    }

    /// Starts a committed transfer at the call, and returns a future that observes it.
    pub(super) fn send_bulk(
        self: &Arc<Self>,
        transfer: Box<Transfer>,
    ) -> impl Future<Output = Result<()>> {
        let carrier = self.clone();
        let mut job = self.engine().spawn(async move { transfer.run(&*carrier).await });
        poll_fn(move |cx| poll_job(&**self, cx, &mut job))
    }

    /// Waits until `check` gives a value, which it may after each step towards the end.
    pub(super) async fn watch<T: Inert>(&self, mut check: impl FnMut(&mut S) -> Option<T>) -> T {
        self.session.wait(S::ENDING, |session, _, _| check(session)).await
    }

    /// Fails unless device memory can be sent, and warns once if that is slow.
    pub(super) fn check_device_route(&self) -> Result<()> {
        self.resources.check_cuda()?;
        if !self.route.device_link().reaches_device {
            self.resources.warn_of_staging(&self.route);
        }
        Ok(())
    }
}

impl<S: PeerSession> Counted for Link<S> {
    fn stats(&self) -> EndpointStats {
        let loans_outstanding =
            self.route.ledger.as_ref().map_or(0, |ledger| ledger.outstanding() as u64);
        EndpointStats { loans_outstanding, ..self.session.with(|session, _| *session.stats()) }
    }
}

impl<S: PeerSession> Drop for Link<S> {
    fn drop(&mut self) {
        let last = self.session.with(|session, _| *session.stats());
        self.resources.census().remove(self.route.our_id, &last);
    }
}

impl<S: PeerSession> Carrier for Link<S> {
    #[inline(always)]
    fn route(&self) -> &Route {
        &self.route
    }

    fn post(&self, direction: Direction, tag: u64, payload: &Payload) -> Request {
        self.session.with(|session, io| match &mut io.worker {
            Some(worker) if session.may_post(direction) => match direction {
                Direction::Send => worker.send_tag(self.endpoint, tag, payload),
                Direction::Receive => worker.recv_tag(self.endpoint, tag, payload),
            },
            _ => Request::Done(Err(Status::CANCELED)),
        })
    }

    fn remote(&self) -> Option<Remote> {
        self.session.with(|session, _| session.remote())
    }

    fn is_shared(&self) -> bool {
        self.session.with(|session, _| session.is_shared())
    }

    fn note_gpu_work(&self) {
        self.session
            .with(|_, io| io.worker.iter_mut().for_each(|worker| worker.note_used_device()));
    }

    fn fail(&self, error: Error) -> Error {
        self.session.with(|session, io| session.fail(error, io.later))
    }

    /// First takes in the records that the peer sent before it went.
    fn lose(&self, status: Status) -> Error {
        for _ in 0..LAST_TURNS {
            if !self.session.engine().lock().turn() {
                break;
            }
        }
        let shutting_down = self.engine().is_shutting_down();
        self.session.with(|session, io| {
            if session.expects(status) {
                return session.finish(io.later);
            }
            // The tasks that the runtime drops close their endpoints, which UCX reports as failures.
            if shutting_down {
                return session.fail(shutdown(), io.later);
            }
            let peer = session.ending().peer().to_owned();
            let what = format_args!(
                "the connection to {peer} was lost: it ended without a close, or became unreachable"
            );
            session.fail(status.explain(ErrorKind::ConnectionLost, what, ""), io.later)
        })
    }

    fn is_cancelled(&self, direction: Direction, tag: u64) -> bool {
        self.session.with(|session, _| session.is_cancelled(direction, tag))
    }

    fn transferred(&self, direction: Direction, tag: u64, moved: Moved) -> Result<()> {
        self.session.with(|session, io| session.transferred(direction, tag, moved, io.later))
    }
}

impl<S: PeerSession> AnyLink for Link<S> {
    #[inline(always)]
    fn resources(&self) -> &Arc<Resources> {
        &self.resources
    }

    fn engine(&self) -> &Arc<Engine> {
        self.session.engine()
    }

    fn start_receiving(&self, tag: u64, declined: ByKind) -> Result<()> {
        self.session.with(|session, _| session.start_receiving(tag, declined))
    }

    fn cancel(&self, tag: u64, refusal: Refusal) {
        self.session.with(|session, _| session.cancel(tag, refusal));
    }

    fn put_back(&self, source: Source, delivery: Delivery) {
        self.session.with(|session, io| session.put_back(source, delivery, io.later));
    }

    fn try_ipc(&self) {
        if self.route.ipc.fails_probe() {
            self.session.with(|session, _| session.refuse_ipc());
        }
    }
}

/// Waits for one of the link's jobs, progressing its worker meanwhile.
pub(super) fn poll_job<T>(
    link: &dyn AnyLink,
    cx: &mut Context<'_>,
    job: &mut Job<Result<T>>,
) -> Poll<Result<T>> {
    link.engine().poll_job(cx, job).map(|outcome| outcome.unwrap_or_else(|| Err(shutdown())))
}
