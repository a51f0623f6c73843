//! Keeping some of the process's file descriptors free.
//!
//! UCX closes a worker's data port if it once has no descriptor to accept with, so connections are
//! refused while there are still some left. What is about to open descriptors reserves them first.

use std::sync::LazyLock;
use std::time::Duration;

use rustix::process::{Resource, getrlimit};
use tokio::sync::{Mutex, watch};
use tokio::time::timeout;

use crate::ucp::has_free_descriptors;
use crate::{Result, error};

/// How many descriptors are reserved, in all contexts.
static RESERVED: LazyLock<watch::Sender<usize>> = LazyLock::new(watch::Sender::default);

/// UCX's two sockets, our duplicate of one, and one for listing the interfaces.
pub(super) static CONNECTION: Need = Need::new("another connection", 4, 48);
/// A worker without which a connection cannot be made. It may dip into the spare ones.
pub(super) static FIRST_WORKER: Need = Need::new("a worker", 12, 16);
/// Other workers are given up well before connections are, since they take most of the descriptors.
pub(super) static WORKER: Need = Need::new("another worker", 12, 128);

pub(super) struct Need {
    purpose: &'static str,
    count: usize,
    /// How many must be left over.
    spare: usize,
    /// Held by the first of those who wait, so that a release wakes only one.
    queue: Mutex<()>,
}

impl Need {
    const fn new(purpose: &'static str, count: usize, spare: usize) -> Self {
        Self { purpose, count, spare, queue: Mutex::const_new(()) }
    }

    /// A reservation is an estimate, and counts twice as it is used. So before it refuses, this waits
    /// for the others to be released, for `limit` at most.
    pub(super) async fn reserve(&self, limit: Duration) -> Result<Reservation> {
        if let Ok(reservation) = self.try_reserve() {
            return Ok(reservation);
        }
        let waiting = async {
            let _first = self.queue.lock().await;
            let mut reserved = RESERVED.subscribe();
            loop {
                let alone = *reserved.borrow_and_update() == 0;
                match self.try_reserve() {
                    Err(_) if !alone => drop(reserved.changed().await),
                    outcome => return outcome,
                }
            }
        };
        timeout(limit, waiting).await.unwrap_or_else(|_| self.try_reserve())
    }

    pub(super) fn try_reserve(&self) -> Result<Reservation> {
        let limit = getrlimit(Resource::Nofile).current.unwrap_or(u64::MAX);
        let mut granted = false;
        RESERVED.send_if_modified(|reserved| {
            granted = has_free_descriptors(*reserved + self.count + self.spare, limit);
            *reserved += if granted { self.count } else { 0 };
            // Only a release is news to those who wait.
            false
        });
        granted.then(|| Reservation(self.count)).ok_or_else(|| {
            error!(
                LimitExceeded,
                "this process is too near its limit of {limit} open files for {}; close some, or \
                 raise `ulimit -n`",
                self.purpose
            )
        })
    }
}

/// To be dropped once the descriptors have been opened.
pub(super) struct Reservation(usize);

impl Drop for Reservation {
    fn drop(&mut self) {
        RESERVED.send_modify(|reserved| *reserved -= self.0);
    }
}
