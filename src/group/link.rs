//! A connection to another rank, and the group's three channels on it.

use std::sync::atomic::{AtomicBool, Ordering};
use std::task::{Context, Waker};

use futures::lock::{Mutex, MutexGuard};
use tokio::runtime::Handle;
use tokio::sync::SetOnce;

use super::wire::Control;
use crate::process::fork;
use crate::{Channel, ChannelReceiver, ChannelSender, Endpoint, Error, ErrorKind, Message, Result};

/// The channels are opened before the application gets the endpoint, so it never sees them.
pub(super) struct Link {
    rank: usize,
    endpoint: Endpoint,
    runtime: Handle,
    control: ChannelSender,
    collectives: ChannelSender,
    from_collectives: Mutex<ChannelReceiver>,
    shuffles: ChannelSender,
    /// All that the peer said on the control channel has been acted on.
    silent: SetOnce<()>,
    is_closing: AtomicBool,
}

/// What a link's tasks read.
pub(super) struct Inputs {
    pub(super) control: ChannelReceiver,
    pub(super) shuffles: ChannelReceiver,
}

impl Link {
    pub(super) fn new(
        rank: usize,
        endpoint: Endpoint,
        channels: [Channel; 3],
        runtime: Handle,
    ) -> (Self, Inputs) {
        endpoint.name_peer(format!("rank {rank}"));
        channels.iter().for_each(|channel| channel.set_strict(true));
        let [control, collectives, shuffles] = channels.map(Channel::split);
        collectives.1.read_in_place();
        shuffles.1.read_in_place();
        let link = Self {
            rank,
            endpoint,
            runtime,
            control: control.0,
            collectives: collectives.0,
            from_collectives: Mutex::new(collectives.1),
            shuffles: shuffles.0,
            silent: SetOnce::new(),
            is_closing: AtomicBool::new(false),
        };
        (link, Inputs { control: control.1, shuffles: shuffles.1 })
    }

    pub(super) fn rank(&self) -> usize {
        self.rank
    }

    pub(super) fn endpoint(&self) -> &Endpoint {
        &self.endpoint
    }

    pub(super) fn collectives(&self) -> &ChannelSender {
        &self.collectives
    }

    pub(super) async fn collectives_receiver(&self) -> MutexGuard<'_, ChannelReceiver> {
        self.from_collectives.lock().await
    }

    pub(super) fn shuffles(&self) -> &ChannelSender {
        &self.shuffles
    }

    /// Sends `control` now if it can, since the process may be about to exit. It fails only with the
    /// link, which the reader of the control channel reports.
    pub(super) fn tell(&self, control: &Control) {
        let Ok(message) = Message::new(control) else { return };
        let sender = self.control.clone();
        let mut send = Box::pin(async move { sender.send_message(message).await });
        if send.as_mut().poll(&mut Context::from_waker(Waker::noop())).is_pending() {
            self.runtime.spawn(fork::task(send));
        }
    }

    pub(super) fn note_silent(&self) {
        let _ = self.silent.set(());
    }

    /// If `error` means that the link has gone, waits for the peer's last words: it may have left
    /// because of another rank, which is then the one to name. Says whether it had gone.
    pub(super) async fn hear_out(&self, error: &Error) -> bool {
        use ErrorKind::{Aborted, Closed, ConnectionLost, Protocol, Reset, Stopped};
        let is_gone =
            matches!(error.kind(), Aborted | Closed | ConnectionLost | Protocol | Reset | Stopped);
        if is_gone {
            self.silent.wait().await;
        }
        is_gone
    }

    /// Ends the link in a way that the peer does not take for a failure.
    pub(super) async fn close(&self) -> Result<()> {
        self.is_closing.store(true, Ordering::SeqCst);
        self.control.finish();
        self.endpoint.close().await
    }

    /// Whether this side has begun to [`close`](Self::close) it.
    pub(super) fn is_closing(&self) -> bool {
        self.is_closing.load(Ordering::SeqCst)
    }
}
