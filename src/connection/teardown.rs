//! The life of a connection's UCX endpoints: watching for their failure, timing the close, and
//! tearing down.

use std::sync::Arc;
use std::time::Duration;

use tokio::time::{sleep, timeout};

use super::census::Busy;
use super::ending::TEARDOWN_STEP;
use super::in_flight::{InFlight, Notice};
use super::link::{AnyLink, Link, PeerSession};
use super::network::Assignment;
use super::workers::LocalWorker;
use crate::error;
use crate::process::fork;
use crate::progress::Endpoint;
use crate::protocol::descriptor::bulk_tag;
use crate::same_host::{Ledger, Lender};
use crate::transfer::Carrier;

pub(crate) struct Endpoints {
    /// Carries the data, if the peer is on this host.
    local: Option<(Endpoint, LocalWorker)>,
    /// The endpoint that made the connection. Its socket reports a killed peer at once.
    control: Endpoint,
    /// Its place on a network worker.
    _assignment: Assignment,
    busy: Busy,
}

impl Endpoints {
    pub(super) fn new(
        control: Endpoint,
        local: Option<(Endpoint, LocalWorker)>,
        assignment: Assignment,
        busy: Busy,
    ) -> Self {
        Self { local, control, _assignment: assignment, busy }
    }

    pub(super) fn control(&self) -> &Endpoint {
        &self.control
    }

    pub(super) fn data(&self) -> &Endpoint {
        self.local.as_ref().map_or(&self.control, |(endpoint, _)| endpoint)
    }

    /// Runs `serve` until the connection has ended, and ends it if an endpoint fails or the close
    /// takes too long.
    pub(super) async fn supervise<S: PeerSession>(
        &self,
        link: &Link<S>,
        serve: impl Future<Output = ()>,
    ) {
        tokio::select! {
            () = serve => {}
            status = self.control.failed() => drop(link.lose(status)),
            status = self.data().failed() => drop(link.lose(status)),
            () = time_the_close(link) => {}
        }
        let reason = link.closed().await;
        tracing::debug!(peer = %link.route().peer_addr, "{reason}");
    }

    /// `on_closed` is told whether UCX has taken the close of the endpoint for data.
    pub(super) async fn tear_down<S: PeerSession>(
        self,
        link: &Link<S>,
        in_flight: InFlight,
        notice: Option<Notice>,
        on_closed: impl FnOnce(bool),
    ) {
        let closed = self.data().close();
        let (stopped, notice) = if let Some((endpoint, worker)) = self.local {
            drop(endpoint);
            // Without a notice to exchange, this hangs up.
            let notice = notice.zip(Some(self.control));
            // Destroying the worker frees even the requests that UCX would never end.
            worker.destroy().await;
            (true, notice)
        } else {
            let stopped = timeout(TEARDOWN_STEP, closed).await.is_ok();
            drop(self.control);
            (stopped, None)
        };
        on_closed(stopped);
        link.route().ipc.end();
        if let Some(ledger) = &link.route().ledger {
            let lender = link.resources().lender();
            lender.close_ledger(ledger);
            if ledger.is_being_written() {
                tokio::spawn(fork::task(release_when_quiet(ledger.clone(), lender.clone())));
            }
        }
        link.session().with(|session, io| {
            if let Some(worker) = &mut io.worker {
                worker.discard_unexpected(bulk_tag(link.route().our_id, 0), bulk_tag(u32::MAX, 0));
            }
            session.ending().note_torn_down(io.later);
        });
        if !stopped || !in_flight.our_copies_ended().await {
            return in_flight.withhold(link.route());
        }
        let mut vouched = false;
        if let Some((notice, control)) = notice {
            notice.send(&control).await;
            vouched = !in_flight.is_empty() && notice.arrives(&control).await;
        }
        in_flight.release(link.route(), vouched);
        drop(self.busy);
    }
}

async fn time_the_close<S: PeerSession>(link: &Link<S>) {
    link.watch(|session| session.ending().is_requested().then_some(())).await;
    let limit = link.resources().config().close_timeout;
    sleep(limit).await;
    link.fail(error!(
        TimedOut,
        "{} did not take all that was sent within {limit:?} of the close, so the connection was \
         aborted; check that it is running and receiving, or raise `close_timeout`",
        link.route().peer_addr
    ));
}

/// Frees the buffers that a peer was writing to when the connection failed, once it no longer is.
async fn release_when_quiet(ledger: Arc<Ledger>, lender: Lender) {
    let mut pause = Duration::from_millis(1);
    while ledger.is_being_written() {
        sleep(pause).await;
        pause = TEARDOWN_STEP.min(pause * 2);
    }
    lender.close_ledger(&ledger);
}
