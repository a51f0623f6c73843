//! Keeping a peer's hang-up from overtaking its data.
//!
//! UCX learns of a close through the socket that made the connection, and then closes the data socket,
//! read or not. While it does not listen to the first, it comes to the end of the second, and fails the
//! endpoint only then. The end of an idle lane, on a second network device, still cuts the others short.

use std::convert::Infallible;
use std::io;
use std::sync::Arc;
use std::time::Duration;

use tokio::io::unix::AsyncFd;

use super::Engine;
use crate::ucp::UcxSocket;

/// A hang-up is held back for this many pauses, in case the data socket stays open. They are many and
/// short, so that time in which this process does not run hardly counts.
const PAUSES: u32 = 100;
const PAUSE: Duration = Duration::from_millis(10);

/// Keeps a peer's hang-up from UCX until it is dropped.
pub(crate) struct HeldHangUp {
    engine: Arc<Engine>,
    socket: AsyncFd<UcxSocket>,
}

impl HeldHangUp {
    /// `socket` made a connection of `engine`'s whose data goes by TCP.
    pub(crate) fn new(engine: &Arc<Engine>, socket: UcxSocket) -> io::Result<Self> {
        let held = Self { engine: engine.clone(), socket: socket.watch()? };
        held.let_ucx_hear(false);
        Ok(held)
    }

    /// Lets UCX hear of the hang-up a second after it came.
    pub(crate) async fn expire(this: Option<Self>) -> Infallible {
        if let Some(held) = this
            && held.socket.readable().await.is_ok()
        {
            for _ in 0..PAUSES {
                tokio::time::sleep(PAUSE).await;
            }
        }
        std::future::pending().await
    }

    fn let_ucx_hear(&self, on: bool) {
        if let Ok(worker) = self.engine.lock().worker() {
            worker.watch_socket(self.socket.get_ref(), on);
        }
    }
}

impl Drop for HeldHangUp {
    fn drop(&mut self) {
        self.let_ucx_hear(true);
    }
}
