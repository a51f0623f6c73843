//! Waiting on a session, in turn.

use std::collections::VecDeque;
use std::future::poll_fn;
use std::task::{Context, Poll, Waker};

use super::Connection;
use super::session::{Io, Session};
use super::sessions::Sessions;
use crate::pace;
use crate::ucp::{Deferred, WaitMode};

/// A queue of what has arrived. With a Python peer a tag is UCX's, not the user's.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Source {
    Tag(u64),
    Channel(u32),
}

/// What a task can wait for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum WaitFor {
    Inbox(Source),
    /// Room to send on a lane.
    Credit(u32),
    /// The end of the send that has a Python tag.
    Turn(u64),
    /// Anything under any tag.
    Probe,
    /// A channel from the peer.
    Accept,
    /// The end of sending on a channel.
    Stopped(u32),
    /// A step towards the end of the connection.
    State,
}

impl WaitFor {
    /// Whether it is worth spinning for, and a millisecond's delay would be felt.
    #[inline]
    fn is_urgent(self) -> bool {
        !matches!(self, Self::Stopped(_) | Self::State)
    }

    /// Senders yield after they have sent, since one that is in line holds up all behind it.
    #[inline]
    fn yields_first(self) -> bool {
        matches!(self, Self::Inbox(_) | Self::Probe | Self::Accept)
    }
}

/// A task's place in a line, once it has had to sleep.
#[derive(Debug, Default)]
pub(crate) struct WaitKey(Option<u64>);

/// Sleeping tasks, in the order in which they came.
#[derive(Default)]
pub(super) struct WaitQueue(VecDeque<(u64, Waker)>);

impl WaitQueue {
    #[inline]
    pub(super) fn len(&self) -> usize {
        self.0.len()
    }

    #[inline]
    pub(super) fn wake(&self, position: usize, later: &mut Deferred) {
        if let Some((_, waker)) = self.0.get(position) {
            later.wake(waker);
        }
    }

    #[inline(always)]
    pub(super) fn wake_all(&self, later: &mut Deferred) {
        if !self.0.is_empty() {
            self.0.iter().for_each(|(_, waker)| later.wake(waker));
        }
    }

    /// How many are ahead of `key`. A newcomer is behind them all.
    #[inline]
    pub(super) fn position(&self, key: &WaitKey) -> usize {
        key.0.map_or(self.len(), |number| self.0.partition_point(|(other, _)| *other < number))
    }

    fn sleep(&mut self, number: u64, waker: &Waker, later: &mut Deferred) {
        let position = self.position(&WaitKey(Some(number)));
        match self.0.get_mut(position) {
            None => self.0.push_back((number, waker.clone())),
            Some((_, old)) if old.will_wake(waker) => {}
            Some((_, old)) => later.discard(std::mem::replace(old, waker.clone())),
        }
    }
}

impl Connection {
    /// Waits until `check` gives a value. It is told how many tasks are ahead of it at `place`.
    pub(super) async fn wait<T>(
        &self,
        place: WaitFor,
        mut check: impl FnMut(&mut Session, &mut Io<'_>, usize) -> Option<T>,
    ) -> T {
        let mut waiter = Waiter::new(self, place);
        let mode = if place.is_urgent() { WaitMode::Spin } else { WaitMode::Sleep };
        poll_fn(|cx| self.poll_wait(cx, place, mode, &mut waiter.key, &mut check)).await
    }

    /// A caller that gives up while this is pending must [`leave`](Self::leave).
    #[inline(always)]
    pub(super) fn poll_wait<T>(
        &self,
        cx: &mut Context<'_>,
        place: WaitFor,
        mode: WaitMode,
        key: &mut WaitKey,
        mut check: impl FnMut(&mut Session, &mut Io<'_>, usize) -> Option<T>,
    ) -> Poll<T> {
        if key.0.is_none() && place.yields_first() && pace::poll_proceed(cx).is_pending() {
            // A task that must yield takes its key first, so that nobody overtakes it.
            self.with(|session, io| sleep(session, io, place, key, cx.waker()));
            return Poll::Pending;
        }
        self.engine.poll_until(cx, mode, |core, waker| {
            Sessions::with(core, self.key, |session, io| {
                let ahead = if *io.sleepers == 0 { 0 } else { session.position(place, key) };
                let value = check(session, io, ahead);
                match (&value, waker) {
                    (Some(_), _) if key.0.is_some() => leave(session, io, place, key),
                    (None, Some(waker)) => sleep(session, io, place, key, waker),
                    _ => {}
                }
                value
            })
        })
    }

    #[inline]
    pub(super) fn leave(&self, place: WaitFor, key: &mut WaitKey) {
        if key.0.is_some() {
            self.with(|session, io| leave(session, io, place, key));
        }
    }
}

fn sleep(session: &mut Session, io: &mut Io<'_>, place: WaitFor, key: &mut WaitKey, waker: &Waker) {
    let number = *key.0.get_or_insert_with(|| {
        *io.sleepers += usize::from(place.is_urgent());
        session.tickets += 1;
        session.tickets
    });
    if let Some(line) = session.line(place) {
        line.sleep(number, waker, io.later);
    }
}

fn leave(session: &mut Session, io: &mut Io<'_>, place: WaitFor, key: &mut WaitKey) {
    *io.sleepers -= usize::from(place.is_urgent());
    if let Some(line) = session.line(place) {
        line.0.remove(line.position(key));
    }
    key.0 = None;
    session.left(place, io);
}

/// Leaves the line when dropped.
pub(super) struct Waiter<'a> {
    connection: &'a Connection,
    place: WaitFor,
    pub(super) key: WaitKey,
}

impl<'a> Waiter<'a> {
    #[inline]
    pub(super) fn new(connection: &'a Connection, place: WaitFor) -> Self {
        Self { connection, place, key: WaitKey::default() }
    }
}

impl Drop for Waiter<'_> {
    #[inline]
    fn drop(&mut self) {
        self.connection.leave(self.place, &mut self.key);
    }
}
