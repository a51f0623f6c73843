//! How tasks and jobs reach a session under its worker's lock, and wait for it to change.

use std::future::poll_fn;
use std::marker::PhantomData;
use std::sync::Arc;
use std::task::{Context, Poll, Waker};

use super::core::Core;
use super::deferred::Deferred;
use super::engine::{Engine, WaitMode};
use super::inert::Inert;
use super::pace;
use super::sessions::{Session, Sleepers};
use super::wait::{WaitKey, WaitQueue};
use crate::ucp::Worker;

/// What a session can use while its worker is locked.
pub(crate) struct Io<'a> {
    /// `None` once the worker has been destroyed.
    pub(crate) worker: Option<&'a mut Worker>,
    pub(crate) later: &'a mut Deferred,
}

/// A session that tasks can wait on, in one queue for each reason.
pub(crate) trait Waitable: Session {
    type Reason: WaitReason;

    /// `None` if what it belonged to has gone.
    fn queue(&mut self, reason: Self::Reason) -> Option<&mut WaitQueue>;
    /// How many tasks are ahead of `key` in that queue. Unlike `queue`, this makes none.
    fn position(&mut self, reason: Self::Reason, key: &WaitKey) -> usize;
    /// A task has joined a queue.
    fn joined(&mut self, _: Self::Reason, _: &WaitKey) {}
    /// Passes on the turn of a task that has left a queue.
    fn left(&mut self, reason: Self::Reason, key: &WaitKey, io: &mut Io<'_>);
    /// Sends what has been queued. It is called before the lock is released.
    fn flush(&mut self, worker: Option<&mut Worker>);
}

/// What a task can wait for.
pub(crate) trait WaitReason: Copy + Send + Sync {
    /// Whether it is worth spinning for, and a millisecond's delay would be felt.
    fn is_urgent(self) -> bool;
    /// Senders yield after they have sent, since one that is in the queue holds up all behind it.
    fn yields_first(self) -> bool;
}

/// Owns a session, and removes it from its worker when dropped.
pub(crate) struct SessionRef<S> {
    engine: Arc<Engine>,
    id: u32,
    key: usize,
    kind: PhantomData<fn() -> S>,
}

impl<S: Waitable> SessionRef<S> {
    /// From now on the session is given the records that name `id`.
    pub(crate) fn new(engine: &Arc<Engine>, id: u32, session: S) -> Self {
        let key = engine.lock().parts().0.insert(id, Box::new(session));
        Self { engine: engine.clone(), id, key, kind: PhantomData }
    }

    pub(crate) fn engine(&self) -> &Arc<Engine> {
        &self.engine
    }

    pub(crate) fn with<T: Inert>(&self, action: impl FnOnce(&mut S, &mut Io<'_>) -> T) -> T {
        if self.engine.is_inherited() {
            return T::inert();
        }
        self.within(&mut self.engine.lock(), |session, io, _| action(session, io))
    }

    /// Waits until `check` gives a value. It is told how many tasks are ahead of it in the queue.
    pub(crate) async fn wait<T: Inert>(
        &self,
        reason: S::Reason,
        mut check: impl FnMut(&mut S, &mut Io<'_>, usize) -> Option<T>,
    ) -> T {
        let mut waiter = Waiter::new(self, reason);
        poll_fn(|cx| waiter.poll(cx, &mut check)).await
    }

    /// A caller that gives up while this is pending must [`leave`](Self::leave).
    #[inline(always)]
    pub(crate) fn poll_wait<T: Inert>(
        &self,
        cx: &mut Context<'_>,
        reason: S::Reason,
        mode: WaitMode,
        key: &mut WaitKey,
        check: impl FnMut(&mut S, &mut Io<'_>, usize) -> Option<T>,
    ) -> Poll<T> {
        self.poll_in_queue::<T, true>(cx, reason, mode, key, check)
    }

    /// Unless the task `LEAVES` the queue with its value, it keeps its place.
    #[inline(always)]
    fn poll_in_queue<T: Inert, const LEAVES: bool>(
        &self,
        cx: &mut Context<'_>,
        reason: S::Reason,
        mode: WaitMode,
        key: &mut WaitKey,
        mut check: impl FnMut(&mut S, &mut Io<'_>, usize) -> Option<T>,
    ) -> Poll<T> {
        if self.engine.is_inherited() {
            return Poll::Ready(T::inert());
        }
        if key.is_queued() {
            pace::resumed();
        } else if reason.yields_first() && pace::poll_proceed(cx).is_pending() {
            // A task that must yield joins the queue first, so that nobody overtakes it.
            self.within(&mut self.engine.lock(), |session, io, sleepers| {
                sleep(session, io, sleepers, reason, key, cx.waker());
            });
            return Poll::Pending;
        }
        self.engine.poll_until(cx, mode, |core, waker| {
            self.within(core, |session, io, sleepers| {
                let ahead = if sleepers.urgent == 0 { 0 } else { session.position(reason, key) };
                let value = check(session, io, ahead);
                match (&value, waker) {
                    (Some(_), _) if LEAVES && key.is_queued() => {
                        leave(session, io, sleepers, reason, key)
                    }
                    (None, Some(waker)) => sleep(session, io, sleepers, reason, key, waker),
                    _ => {}
                }
                value
            })
        })
    }

    #[inline(always)]
    pub(crate) fn leave(&self, reason: S::Reason, key: &mut WaitKey) {
        if key.is_queued() && !self.engine.is_inherited() {
            self.leave_queue(reason, key);
        }
    }

    #[inline(never)]
    fn leave_queue(&self, reason: S::Reason, key: &mut WaitKey) {
        self.within(&mut self.engine.lock(), |session, io, sleepers| {
            leave(session, io, sleepers, reason, key);
        });
    }

    #[inline(always)]
    fn within<T>(
        &self,
        core: &mut Core,
        action: impl FnOnce(&mut S, &mut Io<'_>, &mut Sleepers) -> T,
    ) -> T {
        let (sessions, worker, later) = core.parts();
        let ((session, sleepers), mut io) = (sessions.get::<S>(self.key), Io { worker, later });
        let value = action(session, &mut io, sleepers);
        session.flush(io.worker);
        value
    }
}

impl<S> Drop for SessionRef<S> {
    fn drop(&mut self) {
        let mut core = self.engine.lock();
        let (sessions, worker, later) = core.parts();
        sessions.remove(self.id, worker, later);
    }
}

#[inline(never)]
fn sleep<S: Waitable>(
    session: &mut S,
    io: &mut Io<'_>,
    sleepers: &mut Sleepers,
    reason: S::Reason,
    key: &mut WaitKey,
    waker: &Waker,
) {
    if !key.is_queued() {
        sleepers.urgent += usize::from(reason.is_urgent());
        sleepers.ever += 1;
        key.set(sleepers.ever);
        session.joined(reason, key);
    }
    if let Some(queue) = session.queue(reason) {
        queue.sleep(key, waker, io.later);
    }
}

#[inline(never)]
fn leave<S: Waitable>(
    session: &mut S,
    io: &mut Io<'_>,
    sleepers: &mut Sleepers,
    reason: S::Reason,
    key: &mut WaitKey,
) {
    sleepers.urgent -= usize::from(reason.is_urgent());
    if let Some(queue) = session.queue(reason) {
        queue.remove(key, io.later);
    }
    session.left(reason, &std::mem::take(key), io);
}

/// One task's wait. It leaves the queue when dropped.
pub(crate) struct Waiter<'a, S: Waitable> {
    session: &'a SessionRef<S>,
    reason: S::Reason,
    key: WaitKey,
}

impl<'a, S: Waitable> Waiter<'a, S> {
    #[inline]
    pub(crate) fn new(session: &'a SessionRef<S>, reason: S::Reason) -> Self {
        Self { session, reason, key: WaitKey::default() }
    }

    #[inline(always)]
    pub(crate) fn poll<T: Inert>(
        &mut self,
        cx: &mut Context<'_>,
        check: impl FnMut(&mut S, &mut Io<'_>, usize) -> Option<T>,
    ) -> Poll<T> {
        let mode = if self.reason.is_urgent() { WaitMode::Spin } else { WaitMode::Sleep };
        self.session.poll_wait(cx, self.reason, mode, &mut self.key, check)
    }

    /// Like [`poll`](Self::poll), but the task keeps its place for another wait.
    pub(crate) fn poll_and_stay<T: Inert>(
        &mut self,
        cx: &mut Context<'_>,
        check: impl FnMut(&mut S, &mut Io<'_>, usize) -> Option<T>,
    ) -> Poll<T> {
        self.session.poll_in_queue::<T, false>(
            cx,
            self.reason,
            WaitMode::Spin,
            &mut self.key,
            check,
        )
    }
}

impl<S: Waitable> Drop for Waiter<'_, S> {
    #[inline(always)]
    fn drop(&mut self) {
        self.session.leave(self.reason, &mut self.key);
    }
}
