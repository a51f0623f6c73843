//! The task that owns the endpoint of a connection to a Python peer.

use std::sync::Arc;

use super::session::Session;
use crate::connection::in_flight::InFlight;
use crate::connection::link::{AnyLink, Link, PeerSession};
use crate::connection::teardown::Endpoints;
use crate::progress::{Endpoint, HeldHangUp};
use crate::protocol::python::dask_prelude;
use crate::transfer::{Carrier, Direction, Transport};
use crate::ucp::{UcxSocket, Worker};

/// `plain_tag` is from the peer's greeting, and `socket` made the connection.
pub(crate) fn supervise(
    link: Arc<Link<Session>>,
    endpoints: Endpoints,
    plain_tag: u64,
    socket: Option<UcxSocket>,
) -> impl Future<Output = ()> {
    let held = socket.and_then(|socket| hold_back_hang_up(&link, socket));
    async move {
        tokio::select! {
            () = endpoints.supervise(&link, serve(&link, endpoints.data(), plain_tag)) => {}
            never = HeldHangUp::expire(held) => match never {},
        }
        let in_flight = device_memory_in_flight(&link, endpoints.control());
        endpoints.tear_down(&link, in_flight, None, drop).await;
    }
}

/// ucxx closes without a flush, so its last messages may still be in the data socket.
fn hold_back_hang_up(link: &Link<Session>, socket: UcxSocket) -> Option<HeldHangUp> {
    // Without failure detection it does flush, and then waits for an answer to its hang-up.
    let needed = link.resources().config().detect_failure
        && link.route().transports.host() == Transport::Tcp;
    let held = needed.then(|| HeldHangUp::new(link.engine(), socket))?;
    let peer = link.route().peer_addr;
    held.inspect_err(|cause| tracing::warn!("{peer}'s close may cut off its data: {cause}")).ok()
}

/// Runs until the connection has ended.
async fn serve(link: &Link<Session>, data: &Endpoint, plain_tag: u64) {
    let owes_goodbye =
        link.watch(|session| session.is_over().then(|| session.owes_dask_goodbye())).await;
    if link.close_reason().is_some() {
        return;
    }
    if owes_goodbye {
        let _ = link.post_region(Direction::Send, plain_tag, dask_prelude(None).into()).await;
    }
    // The peer acknowledges nothing, so this is the only proof that its UCX has the data.
    if let Err(status) = data.post(Worker::flush).await {
        link.lose(data.failure().unwrap_or(status));
    }
    link.session().with(|session, io| session.finish(io.later));
}

fn device_memory_in_flight(link: &Link<Session>, control: &Endpoint) -> InFlight {
    let mut in_flight = link.session().with(|_, io| {
        io.worker.as_mut().map_or_else(Vec::new, |ucx| ucx.take_exposed(Some(link.endpoint())))
    });
    if control.failure().is_none() && link.route().link.reaches_device {
        // The peer cannot be asked to stop, and may write whenever it next runs.
        in_flight.extract_if(.., |memory| memory.is_writable()).for_each(std::mem::forget);
    }
    InFlight::new(in_flight, false)
}
