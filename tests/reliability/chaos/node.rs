//! One process of the cluster. It accepts sessions, and dials whom it is told to, again and again.

use std::collections::HashMap;
use std::mem;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use fastrand::Rng;
use serde::{Deserialize, Serialize};
use tokio::sync::{oneshot, watch};
use tokio::task::JoinSet;
use ucx_comm::{Context, Error, ErrorKind, Listener};

use super::payload::Payloads;
use super::{PATIENCE, session};
use crate::common::{ANY_PORT, cancel_after, reserve_port};
use crate::support::{Control, Link, eventually, within};

#[derive(Serialize, Deserialize)]
pub struct Setup {
    pub link: Link,
    pub seed: u64,
    pub device: bool,
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub enum Command {
    /// Replaces the slot's earlier target.
    Dial {
        slot: usize,
        target: Target,
    },
    StopDialling,
    /// Answered when another message has arrived on a steady connection.
    AwaitProgress,
    /// Answered when the sessions that this node dialled have ended.
    AwaitDials,
    /// Answered when all sessions have ended and the pools have their buffers back.
    AwaitIdle,
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Target {
    pub address: SocketAddr,
    /// Neither end will be disturbed, so any error is a failure.
    pub steady: bool,
}

#[derive(Serialize, Deserialize)]
pub enum Event {
    Done,
    /// A stream ended after this many good messages.
    Verified(u64),
    /// The dialling end closed this session with success.
    Closed(u64),
    /// The accepting end did not get all of this session.
    CutShort(u64),
}

/// What a node's sessions share.
pub struct Shared {
    pub context: Context,
    pub payloads: Payloads,
    pub supervisor: Control,
    /// Signalled for each message on a steady connection.
    pub progress: watch::Sender<()>,
}

pub async fn run(supervisor: Control, setup: Setup) {
    let context = setup.link.context();
    let payloads = Payloads::new(&context, setup.device);
    let listener = context.listen(ANY_PORT).await.unwrap();
    supervisor.tell(listener.local_addr());
    let node = Arc::new(Shared { context, payloads, supervisor, progress: watch::Sender::new(()) });
    tokio::spawn(accept(node.clone(), listener));

    let mut rng = Rng::with_seed(setup.seed);
    let mut dials = JoinSet::new();
    let mut keep_dialling = HashMap::new();
    loop {
        match node.supervisor.hear().await {
            Command::Dial { slot, target } => {
                let (keep, stop) = oneshot::channel();
                keep_dialling.insert(slot, keep);
                dials.spawn(dial(node.clone(), target, rng.fork(), stop));
                continue;
            }
            Command::StopDialling => {
                keep_dialling.clear();
                continue;
            }
            Command::AwaitProgress => node.progress.subscribe().changed().await.unwrap(),
            Command::AwaitDials => drop(mem::take(&mut dials).join_all().await),
            Command::AwaitIdle => {
                // One is ours and one the accept loop's.
                eventually(|| Arc::strong_count(&node) == 2).await;
                node.payloads.drain_pools().await;
            }
        }
        node.supervisor.tell(Event::Done);
    }
}

async fn accept(node: Arc<Shared>, listener: Listener) {
    loop {
        // A client that dies in its handshake is no concern of the listener's user.
        let endpoint = listener.accept().await.unwrap();
        let node = node.clone();
        tokio::spawn(async move { within(*PATIENCE, session::serve(&node, endpoint)).await });
    }
}

/// Runs sessions until told to stop, or until the target has died.
async fn dial(node: Arc<Shared>, target: Target, mut rng: Rng, mut stop: oneshot::Receiver<()>) {
    while stop.try_recv() == Err(oneshot::error::TryRecvError::Empty) {
        if rng.u8(0..8) == 0 {
            within(*PATIENCE, drop_a_listener(&node.context, &mut rng)).await;
        }
        let session = session::dial(&node, target, rng.u64(..));
        if let Err(error) = within(*PATIENCE, session).await {
            assert!(!target.steady, "a connection between healthy peers failed: {error}");
            let kind = error.downcast_ref().map(Error::kind);
            assert_ne!(kind, Some(ErrorKind::TimedOut), "a death went unnoticed: {error}");
            return;
        }
    }
}

/// Drops a listener at some point of a client's handshake, which must then end, one way or the other.
async fn drop_a_listener(context: &Context, rng: &mut Rng) {
    let (_reserved, address) = reserve_port();
    let listener = context.listen(address).await.unwrap();
    let delay = Duration::from_micros(rng.u64(0..3_000));
    let (connected, ()) = tokio::join!(context.connect(address), async move {
        cancel_after(delay, std::future::pending::<()>()).await;
        drop(listener);
    });
    match connected {
        Ok(endpoint) => drop(endpoint.closed().await),
        Err(error) => assert_ne!(error.kind(), ErrorKind::TimedOut, "{error}"),
    }
}
