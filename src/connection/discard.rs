//! Giving up on what comes under a tag.

use std::pin::pin;
use std::sync::Arc;
use std::task::{Context, Waker};

use futures::StreamExt;

use super::link::AnyLink;
use super::peer::Payloads;
use super::taken::Taken;
use crate::BufferError;
use crate::memory::RecvBuffer;
use crate::process::fork;

/// Receives the first of `payloads` into `buffer`, or discards it if `stop` comes first.
pub(super) fn recv_into_until<B: RecvBuffer>(
    link: Arc<dyn AnyLink>,
    mut payloads: Payloads,
    mut buffer: B,
    stop: impl Future<Output = ()> + Send,
) -> impl Future<Output = Result<(B, Option<usize>), BufferError<B>>> + Send {
    // A stream's position is marked now, on the caller's thread.
    let location = buffer.location_mut();
    async move {
        let mut has_come = false;
        let next = async {
            let taken = payloads.next().await.expect("it never ends");
            has_come = true;
            taken
        };
        let landed = Taken::land_in_until(&*link, next, buffer, location, pin!(stop)).await?;
        if !has_come {
            // This keeps the receive's place among those under the tag.
            discard(&*link, payloads, 1);
        }
        Ok(landed)
    }
}

/// Discards `count` of the `payloads`, or as many as come before the connection ends.
pub(super) fn discard(link: &dyn AnyLink, payloads: Payloads, count: usize) {
    let mut payloads = payloads.take(count);
    let mut task = Box::pin(async move {
        while let Some(Ok(taken)) = payloads.next().await
            && taken.discard().await.is_ok()
        {}
    });
    // Polled here, so that it is ahead of the caller's next receive.
    if task.as_mut().poll(&mut Context::from_waker(Waker::noop())).is_pending() {
        link.resources().runtime().spawn(fork::task(task));
    }
}
