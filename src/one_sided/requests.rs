//! Our requests to a peer, and the replies that they wait for.

use std::sync::Arc;

use futures::channel::oneshot;
use parking_lot::Mutex;
use rustc_hash::FxHashMap;
use tokio::sync::{Semaphore, SemaphorePermit};

use super::control_link::ControlLink;
use crate::Result;
use crate::memory::Layout;
use crate::progress::shutdown;
use crate::protocol::descriptor::bulk_tag;
use crate::protocol::direct::REPLY;
use crate::protocol::one_sided::{Control, MOST_REQUESTS, Reply};
use crate::transfer::{Chunks, Direction};

pub(super) struct Requests {
    link: Arc<dyn ControlLink>,
    turns: Semaphore,
    waiting: Mutex<FxHashMap<u32, oneshot::Sender<Reply>>>,
}

/// The right to make one request.
pub(super) struct Turn<'a> {
    requests: &'a Requests,
    number: u32,
    _permit: SemaphorePermit<'a>,
}

impl Requests {
    pub(super) fn new(link: Arc<dyn ControlLink>) -> Self {
        Self { link, turns: Semaphore::new(MOST_REQUESTS), waiting: Mutex::default() }
    }

    pub(super) fn link(&self) -> &Arc<dyn ControlLink> {
        &self.link
    }

    pub(super) async fn turn(&self) -> Turn<'_> {
        let _permit = self.turns.acquire().await.expect("the semaphore is never closed");
        Turn { requests: self, number: self.link.route().next_transfer(), _permit }
    }

    /// A reply that nobody waits for is ignored.
    pub(super) fn replied(&self, number: u32, reply: Reply) {
        let waiter = self.waiting.lock().remove(&number);
        if let Some(waiter) = waiter {
            let _ = waiter.send(reply);
        }
    }

    /// The connection has ended, so no more requests can be sent.
    pub(super) fn end(&self) {
        let _waiters = std::mem::take(&mut *self.waiting.lock());
    }
}

impl Turn<'_> {
    pub(super) fn number(&self) -> u32 {
        self.number
    }

    /// Sends `request` at the call. A refusal becomes the error of the future.
    pub(super) fn ask(
        &self,
        request: &Control,
    ) -> Result<impl Future<Output = Result<Reply>> + use<'_>> {
        let Requests { link, waiting, .. } = self.requests;
        let (waiter, reply) = oneshot::channel();
        waiting.lock().insert(self.number, waiter);
        link.tell(request).inspect_err(|_| drop(waiting.lock().remove(&self.number)))?;
        Ok(async {
            match reply.await {
                Ok(Reply::Refused(refusal)) => Err(refusal.into()),
                Ok(reply) => Ok(reply),
                Err(_) => Err(link.check_open().err().unwrap_or_else(shutdown)),
            }
        })
    }

    /// The data that goes with the request, or with its reply.
    pub(super) fn data(&self, direction: Direction, memory: Layout) -> Result<Chunks> {
        let route = self.requests.link.route();
        let tag = match direction {
            Direction::Send => bulk_tag(route.their_id, self.number),
            Direction::Receive => bulk_tag(route.our_id, self.number | REPLY),
        };
        Chunks::single(route, direction, tag, memory)
    }
}
