//! What a task can wait for on a connection to a Rust peer.

use std::time::{Duration, Instant};

use crate::connection::inbox::Source;
use crate::progress::WaitReason;

#[derive(Clone, Copy, Debug)]
pub(crate) enum WaitFor {
    Inbox(Source),
    /// Room to send. All tags share one queue.
    Credit(Source),
    /// Anything under a tag.
    Probe(u64),
    /// Any message outside the channels.
    AnyMessage,
    /// Room to open a channel.
    Open,
    /// A channel from the peer.
    Accept,
    /// The end of sending on a channel.
    Stopped(u32),
    /// A record about a grant.
    Control,
    /// A step towards the end of the connection.
    Ending,
}

impl WaitReason for WaitFor {
    #[inline]
    fn is_urgent(self) -> bool {
        !matches!(self, Self::Stopped(_) | Self::Ending)
    }

    #[inline]
    fn yields_first(self) -> bool {
        matches!(self, Self::Inbox(_) | Self::Probe(_) | Self::Accept)
    }
}

/// Adds up the time that tasks wait, while they do.
#[derive(Default)]
pub(super) struct Stopwatch {
    tasks: u32,
    /// When `total` was last brought up to date.
    since: Option<Instant>,
    total: Duration,
}

impl Stopwatch {
    pub(super) fn start(&mut self) {
        self.total();
        self.tasks += 1;
        self.since.get_or_insert_with(Instant::now);
    }

    pub(super) fn stop(&mut self) {
        self.total();
        self.tasks -= 1;
        self.since.take_if(|_| self.tasks == 0);
    }

    pub(super) fn total(&mut self) -> Duration {
        if let Some(since) = &mut self.since {
            let now = Instant::now();
            let waited = (now - std::mem::replace(since, now)).saturating_mul(self.tasks);
            self.total = self.total.saturating_add(waited);
        }
        self.total
    }
}
