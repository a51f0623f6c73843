//! How the end of an operation reaches whoever waits for it.

use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll};

use futures::channel::oneshot;
use tokio::sync::SetOnce;

use super::Status;
use super::listeners::ConnectionRequest;
use crate::memory::Keep;

/// The bytes received, or zero for other operations.
pub(super) type Outcome = Result<usize, Status>;

/// Observes an operation. Dropping it changes nothing.
pub(crate) enum Request {
    Done(Outcome),
    Pending(oneshot::Receiver<Outcome>),
}

impl Future for Request {
    type Output = Outcome;

    fn poll(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Outcome> {
        match self.get_mut() {
            Self::Done(outcome) => Poll::Ready(*outcome),
            Self::Pending(end) => {
                Pin::new(end).poll(cx).map(|end| end.unwrap_or(Err(Status::CANCELED)))
            }
        }
    }
}

/// What must wait until the worker's lock is released, because it runs wakers or destructors.
pub(crate) enum Completion {
    Request(Option<Keep>, Option<oneshot::Sender<Outcome>>, Outcome),
    Failure(Arc<SetOnce<Status>>, Status),
    Connection(async_channel::Sender<ConnectionRequest>, ConnectionRequest),
}

impl Completion {
    pub(crate) fn run(self) {
        match self {
            Self::Request(memory, observer, outcome) => {
                // First, so that the observer finds itself the buffer's only owner.
                drop(memory);
                let _ = observer.map(|observer| observer.send(outcome));
            }
            Self::Failure(failure, status) => drop(failure.set(status)),
            Self::Connection(listener, pending) => drop(listener.try_send(pending)),
        }
    }
}
