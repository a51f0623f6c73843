//! Sends the partitions of a worker's tasks, each from a tokio task of its own.

use std::any::Any;
use std::collections::VecDeque;
use std::panic::AssertUnwindSafe;

use datafusion::common::exec_datafusion_err;
use datafusion::error::{DataFusionError, Result};
use datafusion::execution::memory_pool::{MemoryConsumer, MemoryReservation};
use datafusion_distributed::Worker;
use futures::{FutureExt, TryStreamExt};
use tokio::runtime::Handle;
use tokio::sync::watch;
use ucx_comm::{Channel, ChannelReceiver, ChannelSender, Context, Endpoint, Frame, Message};
use ucx_comm_arrow::Encoder;

use crate::failure::Failure;
use crate::wire::Fetch;

pub(crate) struct Producers {
    worker: Worker,
    runtime: Handle,
}

impl Producers {
    /// They will run on the current runtime.
    pub fn new(worker: Worker) -> Self {
        Self { worker, runtime: Handle::current() }
    }

    pub fn start(&self, channel: Channel, context: &Context, peer: &Endpoint) {
        // Whatever the context's default, a producer that is aborted must not look finished.
        channel.set_strict(true);
        self.runtime.spawn(answer(self.worker.clone(), channel, Encoder::for_peer(context, peer)));
    }
}

async fn answer(worker: Worker, channel: Channel, encoder: Encoder) {
    let fetch = channel.header::<Fetch>();
    let (sender, receiver) = channel.split();
    let window = Window::default();
    let send = async {
        let produced =
            async { produce(&worker, fetch.map_err(external)?, encoder, &sender, &window).await };
        let outcome = AssertUnwindSafe(produced).catch_unwind().await;
        match outcome.unwrap_or_else(|panic| Err(panicked(&*panic))) {
            Ok(()) => sender.finish(),
            Err(error) => {
                let told =
                    async { sender.send_message(Message::new(&Failure::from(&error))?).await };
                let _ = told.await;
                sender.reset("the producer failed");
            }
        }
        window.emptied().await;
    };
    // A consumer that leaves ends `produce` wherever it waits. The engine learns that nobody wants
    // the partition only from its stream being dropped, so that stream must have been made first.
    let left = async {
        window.follow(receiver).await;
        window.opened().await;
    };
    tokio::select! {
        () = send => {}
        () = left => {}
    }
}

async fn produce(
    worker: &Worker,
    fetch: Fetch,
    mut encoder: Encoder,
    sender: &ChannelSender,
    window: &Window,
) -> Result<()> {
    let limit = fetch.window();
    let malformed = || exec_datafusion_err!("a request by UCX is malformed; check its sender");
    let (mut streams, context) =
        worker.execute_task(fetch.into_request().ok_or_else(malformed)?).await?;
    let mut batches = streams.pop().ok_or_else(malformed)?;
    let reservation = MemoryConsumer::new("UcxSend").register(context.memory_pool());
    window.open().await;

    let mut next = batches.try_next().await?;
    while let Some(batch) = next {
        window.has_room(limit).await;
        let message = encoder.encode(&batch).map_err(external)?;
        drop(batch);
        window.add(reservation.new_empty(), message.frames().iter().map(Frame::len).sum()).await;
        // A large send waits for its receiver, and the next batch is computed meanwhile.
        let (sent, computed) = tokio::join!(sender.send_message(message), batches.try_next());
        sent.map_err(external)?;
        next = computed?;
    }
    Ok(())
}

/// How far a producer and its consumer have got.
#[derive(Default)]
struct Window(watch::Sender<Progress>);

#[derive(Default)]
struct Progress {
    /// The engine has made the stream.
    opened: bool,
    /// The consumer has polled it.
    started: bool,
    /// Batches count against the producer's pool until they count against the consumer's.
    unacknowledged: VecDeque<MemoryReservation>,
}

impl Window {
    /// Takes in the consumer's signals until it has gone.
    async fn follow(&self, mut receiver: ChannelReceiver) {
        while let Ok(Some(_)) = receiver.recv_header().await {
            self.0.send_modify(|progress| {
                progress.started = true;
                progress.unacknowledged.pop_front();
            });
        }
        self.0.send_modify(|progress| progress.unacknowledged.clear());
    }

    /// Notes that the stream has been made, and waits until it is wanted.
    async fn open(&self) {
        self.0.send_modify(|progress| progress.opened = true);
        self.until(|progress| progress.started).await;
    }

    async fn opened(&self) {
        self.until(|progress| progress.opened).await;
    }

    async fn has_room(&self, limit: usize) {
        self.until(|progress| progress.unacknowledged.len() < limit).await;
    }

    async fn emptied(&self) {
        self.has_room(1).await;
    }

    /// Counts a batch. A pool that is full narrows the window to one batch, for which it is overdrawn.
    async fn add(&self, reservation: MemoryReservation, size: usize) {
        if reservation.try_grow(size).is_err() {
            self.emptied().await;
            reservation.grow(size);
        }
        self.0.send_modify(|progress| progress.unacknowledged.push_back(reservation));
    }

    async fn until(&self, is_met: impl FnMut(&Progress) -> bool) {
        // It fails only without a sender, and `self` is one.
        let _ = self.0.subscribe().wait_for(is_met).await;
    }
}

fn external(error: ucx_comm::Error) -> DataFusionError {
    DataFusionError::External(Box::new(error))
}

fn panicked(panic: &(dyn Any + Send)) -> DataFusionError {
    let text = panic.downcast_ref::<String>().map(String::as_str);
    let text = text.or(panic.downcast_ref::<&str>().copied()).unwrap_or("see the worker's log");
    exec_datafusion_err!("a producer panicked: {text}")
}
