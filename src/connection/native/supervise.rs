//! The task that owns the endpoints of a connection to a Rust peer.

use std::sync::Arc;

use futures::future::OptionFuture;
use tokio::time::timeout;

use super::grants::GrantLink;
use super::session::Session;
use crate::connection::ending::TEARDOWN_STEP;
use crate::connection::in_flight::{InFlight, Notice};
use crate::connection::landing;
use crate::connection::link::{Link, PeerSession};
use crate::connection::teardown::Endpoints;
use crate::process::fork;
use crate::progress::Endpoint;
use crate::transfer::Carrier;
use crate::ucp::Worker;

pub(crate) async fn supervise(
    link: Arc<Link<Session>>,
    grants: Arc<GrantLink>,
    endpoints: Endpoints,
) {
    let grants = GivesUp(grants);
    let serving = async {
        tokio::select! {
            () = serve(&link, endpoints.data()) => {}
            () = grants.0.stand_by() => {}
        }
    };
    endpoints.supervise(&link, serving).await;
    let notice = Notice::expect(link.route(), endpoints.control(), &link.closed().await);
    let in_flight = stop_device_copies(&link, endpoints.control(), notice.as_ref()).await;
    endpoints.tear_down(&link, in_flight, notice, |is_closed| grants.closed(is_closed)).await;
}

/// Ends the peer's use of grants when it is dropped, by the runtime too.
struct GivesUp(Arc<GrantLink>);

impl GivesUp {
    /// What the peer's adapter could reach is kept until the queue pair has gone.
    fn closed(self, is_closed: bool) {
        if is_closed && self.0.end() {
            tokio::spawn(fork::task(async move {
                let this = self;
                this.0.release_after_flush().await
            }));
        }
    }
}

impl Drop for GivesUp {
    fn drop(&mut self) {
        self.0.give_up();
    }
}

/// Declines what nobody wants, until the connection has ended.
async fn serve(link: &Arc<Link<Session>>, data: &Endpoint) {
    while let Some(unwanted) = link.watch(|session| session.life().next_unwanted()).await {
        landing::receive_nothing(link.clone(), unwanted);
    }
    if link.close_reason().is_none() {
        // The peer has vouched for all but our last record.
        let _ = timeout(TEARDOWN_STEP, data.post(Worker::flush)).await;
        link.session().with(|session, io| session.finish(io.later));
    }
}

/// If the peer may be copying to or from device memory, tells it to stop, and waits until it has
/// failed its requests. Copies that it has queued may still run.
async fn stop_device_copies(
    link: &Link<Session>,
    control: &Endpoint,
    notice: Option<&Notice>,
) -> InFlight {
    let peer_is_there = control.failure().is_none();
    let (in_flight, told) = link.session().with(|session, io| {
        let Some(worker) = &mut io.worker else { return (InFlight::new(Vec::new(), true), false) };
        let in_flight = InFlight::new(worker.take_exposed(Some(link.endpoint())), true);
        let tell = !in_flight.is_empty() && peer_is_there && !session.life().has_peer_aborted();
        if tell {
            worker.abandon(link.endpoint());
        }
        // A notice puts off the hang-up, by which the peer would otherwise learn of the end.
        if tell || (notice.is_some() && peer_is_there) {
            session.life().send_abort();
        }
        (in_flight, tell)
    });
    if told {
        let noticed = OptionFuture::from(notice.map(|notice| notice.arrives(control)));
        tokio::select! {
            _ = control.failed() => {}
            Some(true) = noticed => {}
            () = link.watch(|session| session.life().has_peer_aborted().then_some(())) => {}
        }
    }
    in_flight
}
