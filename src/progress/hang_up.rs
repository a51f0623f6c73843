//! Keeping a peer's hang-up from overtaking its data.
//!
//! UCX learns of a close through the socket that made the connection, and then closes the data socket,
//! read or not. While it does not listen to the first, it comes to the end of the second, and fails the
//! endpoint only then. The end of an idle lane, on a second network device, still cuts the others short.

use std::convert::Infallible;
use std::io;
use std::sync::Arc;
use std::time::Duration;

use tokio::io::Interest;
use tokio::io::unix::AsyncFd;
use ucx_sys as sys;

use super::sockets::UcxSocket;
use super::{Dispatch, Engine};

/// A hang-up is held back for this many pauses, in case the data socket stays open. They are many and
/// short, so that time in which this process does not run hardly counts.
const PAUSES: u32 = 100;
const PAUSE: Duration = Duration::from_millis(10);

/// Keeps a peer's hang-up from UCX until it is dropped.
pub(crate) struct HeldHangUp<D: Dispatch> {
    engine: Arc<Engine<D>>,
    socket: AsyncFd<UcxSocket>,
}

impl<D: Dispatch> HeldHangUp<D> {
    /// `socket` made a connection of `engine`'s whose data goes by TCP.
    pub(crate) fn new(engine: &Arc<Engine<D>>, socket: UcxSocket) -> io::Result<Self> {
        // SAFETY: the descriptor is the duplicate that `UcxSocket` owns, and so stays open, and the same.
        let socket = unsafe { AsyncFd::register_with_interest(socket, Interest::READABLE) }?;
        let muted = Self { engine: engine.clone(), socket };
        muted.listen_for(0);
        Ok(muted)
    }

    /// Lets UCX hear of the hang-up a second after it came.
    pub(crate) async fn expire(this: Option<Self>) -> Infallible {
        if let Some(muted) = this
            && muted.socket.readable().await.is_ok()
        {
            for _ in 0..PAUSES {
                tokio::time::sleep(PAUSE).await;
            }
        }
        std::future::pending().await
    }

    /// UCX hears of errors, such as a cut link, whatever `events` are.
    fn listen_for(&self, events: sys::ucs_event_set_types_t) {
        let mut core = self.engine.lock();
        if let (Ok(worker), Some(descriptor)) = (core.worker(), self.socket.get_ref().original()) {
            // SAFETY: UCX looks the descriptor up under its own lock, and refuses one that it no
            // longer watches. It then uses its async thread, which the worker's TCP interface keeps
            // alive. The locked worker also shows that the process is not exiting.
            unsafe { (worker.api.ucs_async_modify_handler)(descriptor, events) };
        }
    }
}

impl<D: Dispatch> Drop for HeldHangUp<D> {
    fn drop(&mut self) {
        self.listen_for(sys::UCS_EVENT_SET_EVREAD as _);
    }
}
