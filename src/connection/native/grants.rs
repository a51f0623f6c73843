//! Joining a connection to the one-sided transfers that run on it.

use std::future::poll_fn;
use std::iter::empty;
use std::sync::{Arc, Once};

use tokio::runtime::Handle;

use super::session::Session;
use super::waiting::WaitFor;
use crate::connection::link::{AnyLink, Link, PeerSession, poll_job};
use crate::memory::Piece;
use crate::one_sided::{ControlLink, Counted, OneSided, Operation};
use crate::progress::{Engine, WaitKey, WaitMode, pace, shutdown};
use crate::protocol::one_sided::Control;
use crate::protocol::record::Record;
use crate::transfer::{Carrier, Direction};
use crate::ucp::{Payload, RemoteMemory, Request, Status, Worker};
use crate::{Result, error};

pub(crate) struct GrantLink {
    link: Arc<Link<Session>>,
    sides: OneSided,
    reading: Once,
}

impl GrantLink {
    pub(crate) fn new(link: Arc<Link<Session>>) -> Arc<Self> {
        let resources = link.resources();
        let (grants, detects_failure) =
            (resources.grants().clone(), resources.config().detect_failure);
        let sides = OneSided::new(link.clone(), grants, detects_failure);
        Arc::new(Self { link, sides, reading: Once::new() })
    }

    pub(crate) async fn run(self: &Arc<Self>, operation: Operation) -> Result<()> {
        let route = self.link.route();
        if route.link.version < 4 {
            return Err(error!(
                Unsupported,
                "{} runs a ucx-comm from before get and put; upgrade it, or send messages",
                route.peer_addr
            ));
        }
        self.link.check_open()?;
        self.start_reading();
        let _stop = operation.stop_on_drop();
        let mut job = self.sides.start(operation);
        pace::after(poll_fn(|cx| poll_job(&*self.link, cx, &mut job))).await
    }

    /// Starts to read the peer's records about grants once one has come. It never ends.
    pub(super) async fn stand_by(self: &Arc<Self>) {
        self.link.watch(|session| session.life().controls().is_used().then_some(())).await;
        self.start_reading();
        std::future::pending().await
    }

    /// A job reads them, so that whoever progresses the worker answers at once.
    fn start_reading(self: &Arc<Self>) {
        self.reading.call_once(|| drop(AnyLink::engine(&*self.link).spawn(self.clone().read())));
    }

    async fn read(self: Arc<Self>) {
        let (session, mut key) = (self.link.session(), WaitKey::default());
        // What has come before the end is still read, for the notes in it.
        let mut next = |cx: &mut std::task::Context<'_>| {
            session.poll_wait(cx, WaitFor::Control, WaitMode::Sleep, &mut key, |session, _, _| {
                let record = session.life().controls().pop();
                (record.is_some() || session.life().has_ended()).then_some(record)
            })
        };
        while let Some(record) = poll_fn(&mut next).await {
            if let Err(malformed) = self.sides.handle(&record) {
                self.link.fail(malformed.into());
                break;
            }
        }
        self.sides.end();
    }

    /// See [`OneSided::end`].
    pub(super) fn end(&self) -> bool {
        self.sides.end()
    }

    /// Follows the close of the endpoint.
    pub(super) async fn release_after_flush(&self) {
        let flushed = AnyLink::engine(&*self.link).post(Worker::flush_all);
        self.sides.give_up(flushed.await.is_ok());
    }

    pub(super) fn give_up(&self) {
        self.sides.give_up(false);
    }
}

impl ControlLink for Link<Session> {
    fn engine(&self) -> &Arc<Engine> {
        AnyLink::engine(self)
    }

    fn runtime(&self) -> &Handle {
        self.resources().runtime()
    }

    fn check_open(&self) -> Result<()> {
        self.session().with(|session, _| session.life().check_open())
    }

    fn tell(&self, control: &Control) -> Result<()> {
        let control = &control.encode();
        self.session().with(|session, io| {
            let life = session.life();
            // Even after its Settled, a side answers the requests that the other may be waiting on.
            if life.has_ended() {
                return life.check_open();
            }
            let encode = |out: &mut _| Record::OneSided { control }.encode(out);
            life.outbox().send(io.worker.as_mut().ok_or_else(shutdown)?, encode, empty(), 0);
            Ok(())
        })
    }

    fn copy_remote(
        &self,
        direction: Direction,
        ours: &Payload,
        theirs: RemoteMemory<'_>,
        pieces: &[Piece],
    ) -> Vec<Request> {
        let (endpoint, puts) = (self.endpoint(), direction == Direction::Send);
        self.session().with(|session, io| match &mut io.worker {
            Some(worker) if session.may_post(direction) => {
                let mut requests = worker.copy_remote(endpoint, puts, ours, theirs, pieces);
                requests.push(worker.flush(endpoint));
                requests
            }
            _ => vec![Request::Done(Err(Status::CANCELED))],
        })
    }

    fn count(&self, bytes: Counted) {
        self.session().with(|session, _| match bytes {
            Counted::Initiated(bytes) => session.stats().one_sided_bytes += bytes as u64,
            Counted::Served(bytes) => session.stats().served_bytes += bytes as u64,
        });
    }
}
