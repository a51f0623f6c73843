//! What the writer, the reader and the tasks of one shuffle share.

use std::collections::VecDeque;
use std::pin::pin;
use std::sync::atomic::{AtomicBool, Ordering};
use std::task::{Context, Poll};

use futures::future::{Either, select};
use futures::task::AtomicWaker;
use parking_lot::Mutex;
use tokio::sync::{Notify, Semaphore, SetOnce};
use tokio::task::coop::unconstrained;

use super::budget;
use crate::{Error, Message, Result};

pub(in crate::group) struct Exchange {
    id: u64,
    rank: usize,
    partitions: usize,
    /// Half of the budget. The two semaphores start with as many units.
    half: u32,
    room_to_insert: Semaphore,
    room_to_receive: Semaphore,
    /// For each rank, how many of our requests it has granted.
    grants: Vec<Semaphore>,
    inbox: Mutex<Inbox>,
    reader: AtomicWaker,
    granter: Notify,
    is_finishing: AtomicBool,
    sent: SetOnce<()>,
    failure: SetOnce<Error>,
}

struct Inbox {
    /// `None` once nobody will read them.
    messages: Option<VecDeque<Item>>,
    /// The ranks that wait for room, and how much.
    requests: VecDeque<(usize, u32)>,
    /// How much each rank may send. `None` once it has sent all.
    allowed: Vec<Option<u64>>,
    unfinished: usize,
}

/// A message that holds part of the budget.
pub(super) struct Item {
    pub(super) partition: usize,
    pub(super) message: Message,
    pub(super) units: u32,
    /// It was inserted on this rank.
    pub(super) is_ours: bool,
}

impl Exchange {
    pub(super) fn new(id: u64, rank: usize, size: usize, partitions: usize, half: u32) -> Self {
        let inbox = Inbox {
            messages: Some(VecDeque::new()),
            requests: VecDeque::new(),
            allowed: vec![Some(0); size],
            unfinished: size,
        };
        Self {
            id,
            rank,
            partitions,
            half,
            room_to_insert: Semaphore::new(half as usize),
            room_to_receive: Semaphore::new(half as usize),
            grants: (0..size).map(|_| Semaphore::new(0)).collect(),
            inbox: Mutex::new(inbox),
            reader: AtomicWaker::new(),
            granter: Notify::new(),
            is_finishing: AtomicBool::new(false),
            sent: SetOnce::new(),
            failure: SetOnce::new(),
        }
    }

    pub(in crate::group) fn id(&self) -> u64 {
        self.id
    }

    /// `None` if there is no such partition.
    pub(super) fn owner(&self, partition: usize) -> Option<usize> {
        (partition < self.partitions).then(|| partition % self.grants.len())
    }

    pub(super) fn partitions(&self) -> usize {
        self.partitions
    }

    // Sending.

    /// Takes room for a message that is being inserted, until it is [released](Self::release).
    pub(super) async fn reserve(&self, units: u32) -> Result<()> {
        match unconstrained(self.room_to_insert.acquire_many(units)).await {
            Ok(room) => room.forget(),
            Err(_) => return Err(self.failed().await),
        }
        Ok(())
    }

    pub(super) fn release(&self, units: u32, is_ours: bool) {
        let room = if is_ours { &self.room_to_insert } else { &self.room_to_receive };
        room.add_permits(units as usize);
    }

    pub(in crate::group) fn note_grant(&self, from: usize) {
        self.grants[from].add_permits(1);
    }

    /// Waits until `rank` has granted one more request.
    pub(super) async fn granted(&self, rank: usize) {
        self.grants[rank].acquire().await.into_iter().for_each(|grant| grant.forget());
    }

    /// The writer has inserted its last message.
    pub(super) fn note_finishing(&self) {
        self.is_finishing.store(true, Ordering::SeqCst);
        self.end(self.rank);
    }

    pub(super) fn is_finishing(&self) -> bool {
        self.is_finishing.load(Ordering::SeqCst)
    }

    pub(super) fn note_sent(&self) {
        let _ = self.sent.set(());
    }

    /// Waits until all that was inserted has been sent.
    pub(super) async fn sent(&self) -> Result<()> {
        match select(pin!(self.sent.wait()), pin!(self.failed())).await {
            Either::Left(_) => Ok(()),
            Either::Right((error, _)) => Err(error),
        }
    }

    // Receiving.

    /// Says whether there can ever be that much room.
    pub(in crate::group) fn request(&self, from: usize, units: u32) -> bool {
        if units <= self.half {
            self.inbox.lock().requests.push_back((from, units));
            self.granter.notify_one();
        }
        units <= self.half
    }

    /// Takes room for the oldest request, and says whose it is. `None` once all have finished.
    pub(super) async fn next_grant(&self) -> Option<usize> {
        loop {
            let (request, unfinished) = {
                let mut inbox = self.inbox.lock();
                (inbox.requests.pop_front(), inbox.unfinished)
            };
            match request {
                _ if unfinished == 0 => return None,
                None => self.granter.notified().await,
                Some((rank, units)) => {
                    self.room_to_receive.acquire_many(units).await.ok()?.forget();
                    if let Some(allowed) = &mut self.inbox.lock().allowed[rank] {
                        *allowed += u64::from(units);
                    }
                    return Some(rank);
                }
            }
        }
    }

    /// Takes another rank's message, if it was allowed to send that.
    pub(super) fn arrive(&self, from: usize, partition: usize, message: Message) -> bool {
        let units = budget::units(&message);
        let mut inbox = self.inbox.lock();
        let left = inbox.allowed[from].and_then(|allowed| allowed.checked_sub(units.into()));
        if left.is_none() || self.owner(partition) != Some(self.rank) {
            return false;
        }
        inbox.allowed[from] = left;
        drop(inbox);
        self.deliver(Item { partition, message, units, is_ours: false });
        true
    }

    pub(super) fn deliver(&self, item: Item) {
        if let Some(messages) = &mut self.inbox.lock().messages {
            messages.push_back(item);
        } else {
            return self.release(item.units, item.is_ours);
        }
        self.reader.wake();
    }

    /// Notes that `rank` has sent all that it has for this one.
    pub(super) fn end(&self, rank: usize) {
        let mut inbox = self.inbox.lock();
        // What is dropped after a failure must not be followed by an end.
        if !self.failure.initialized() && inbox.allowed[rank].take().is_some() {
            inbox.unfinished -= 1;
        }
        drop(inbox);
        self.reader.wake();
        self.granter.notify_one();
    }

    pub(super) fn poll_next(&self, cx: &mut Context<'_>) -> Poll<Result<Option<(usize, Message)>>> {
        self.reader.register(cx.waker());
        let mut inbox = self.inbox.lock();
        let Some(item) = inbox.messages.as_mut().and_then(VecDeque::pop_front) else {
            return match self.failure.get() {
                _ if inbox.unfinished == 0 && inbox.messages.is_some() => Poll::Ready(Ok(None)),
                Some(error) => Poll::Ready(Err(error.clone())),
                None => Poll::Pending,
            };
        };
        drop(inbox);
        self.release(item.units, item.is_ours);
        Poll::Ready(Ok(Some((item.partition, item.message))))
    }

    /// Drops what has arrived, and all that will.
    pub(super) fn stop_reading(&self) {
        let unread = self.inbox.lock().messages.take();
        unread.into_iter().flatten().for_each(|item| self.release(item.units, item.is_ours));
    }

    // Failing.

    /// A reader for which all has arrived can still read it.
    pub(in crate::group) fn fail(&self, error: Error) {
        let _ = self.failure.set(error);
        self.room_to_insert.close();
        if self.inbox.lock().unfinished > 0 {
            self.stop_reading();
        }
        self.reader.wake();
    }

    pub(super) fn has_failed(&self) -> bool {
        self.failure.initialized()
    }

    pub(super) async fn failed(&self) -> Error {
        self.failure.wait().await.clone()
    }
}
