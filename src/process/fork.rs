//! Keeping a forked child away from what belongs to its parent.
//!
//! The child shares its parent's sockets, `epoll` sets and shared memory, and has copies of locks whose
//! holders did not come along. So what it inherits is never used there, and never dropped.

#![allow(unsafe_code)]

use std::mem::ManuallyDrop;
use std::ops::{Deref, DerefMut};
use std::pin::Pin;
use std::sync::Once;
use std::sync::atomic::{AtomicBool, AtomicU32, AtomicUsize, Ordering};
use std::task::{Context, Poll};

use crate::{Error, Result, error};

/// How many forks lie between this process and the first that asked for an [`Origin`].
static FORKS: AtomicU32 = AtomicU32::new(0);
static UCX_USERS: AtomicUsize = AtomicUsize::new(0);
static UCX_IS_INHERITED: AtomicBool = AtomicBool::new(false);

/// The process in which something was made.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Origin(u32);

impl Origin {
    pub(crate) fn here() -> Self {
        extern "C" fn in_child() {
            FORKS.fetch_add(1, Ordering::Relaxed);
            UCX_IS_INHERITED.fetch_or(UCX_USERS.load(Ordering::Relaxed) > 0, Ordering::Relaxed);
        }
        static WATCHING: Once = Once::new();
        // SAFETY: the handler is a plain function, which touches only atomics.
        WATCHING.call_once(|| _ = unsafe { libc::pthread_atfork(None, None, Some(in_child)) });
        Self(FORKS.load(Ordering::Relaxed))
    }

    #[inline(always)]
    pub(crate) fn is_inherited(self) -> bool {
        self.0 != FORKS.load(Ordering::Relaxed)
    }
}

/// A value that a forked child does not drop. As a future, it is not polled there either.
pub(crate) struct ProcessBound<T> {
    value: ManuallyDrop<T>,
    origin: Origin,
}

impl<T> ProcessBound<T> {
    pub(crate) fn new(value: T) -> Self {
        Self { value: ManuallyDrop::new(value), origin: Origin::here() }
    }

    #[inline(always)]
    pub(crate) fn is_inherited(&self) -> bool {
        self.origin.is_inherited()
    }

    /// `None` in a forked child.
    #[inline(always)]
    pub(crate) fn own(&self) -> Option<&T> {
        (!self.is_inherited()).then_some(&*self.value)
    }
}

impl<T: Default> Default for ProcessBound<T> {
    fn default() -> Self {
        Self::new(T::default())
    }
}

impl<T> Deref for ProcessBound<T> {
    type Target = T;

    #[inline(always)]
    fn deref(&self) -> &T {
        &self.value
    }
}

impl<T> DerefMut for ProcessBound<T> {
    fn deref_mut(&mut self) -> &mut T {
        &mut self.value
    }
}

impl<F: Future + Unpin> Future for ProcessBound<F> {
    type Output = F::Output;

    fn poll(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<F::Output> {
        if self.is_inherited() { Poll::Pending } else { Pin::new(&mut *self.value).poll(cx) }
    }
}

impl<T> Drop for ProcessBound<T> {
    fn drop(&mut self) {
        if !self.is_inherited() {
            // SAFETY: nothing uses the value after this.
            unsafe { ManuallyDrop::drop(&mut self.value) }
        }
    }
}

/// Wraps every future that is spawned, since a child can run or drop its copy of the runtime.
pub(crate) fn task<F: Future>(future: F) -> ProcessBound<Pin<Box<F>>> {
    ProcessBound::new(Box::pin(future))
}

/// Held by each UCX context. UCX has one thread and one `epoll` set for them all, so a child that is
/// forked while any exists cannot use UCX at all.
pub(crate) struct UcxUser(());

impl UcxUser {
    pub(crate) fn new() -> Self {
        Origin::here();
        UCX_USERS.fetch_add(1, Ordering::SeqCst);
        Self(())
    }
}

impl Drop for UcxUser {
    fn drop(&mut self) {
        UCX_USERS.fetch_sub(1, Ordering::SeqCst);
    }
}

/// Whether this process was forked from one that had a context. Every context in it is then inherited.
#[inline]
pub(crate) fn has_inherited_ucx() -> bool {
    UCX_IS_INHERITED.load(Ordering::Relaxed)
}

/// Fails if [`has_inherited_ucx`].
#[inline]
pub(crate) fn check() -> Result<()> {
    if has_inherited_ucx() { Err(refusal()) } else { Ok(()) }
}

/// The error of a call in a forked child.
#[cold]
pub(crate) fn refusal() -> Error {
    error!(
        Shutdown,
        "this process is a fork of one that was using ucx-comm, and can use neither what it \
         inherited nor UCX; fork before making any context or pool, or `exec` in the child"
    )
}
