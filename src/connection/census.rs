//! What a context knows of all its connections together.

use std::sync::{Arc, Weak};

use parking_lot::Mutex;
use rustc_hash::FxHashMap;
use tokio::sync::watch;
use tokio::task::coop::unconstrained;

use super::stats::EndpointStats;
use crate::process::fork::ProcessBound;
use crate::progress::Inert;

pub(super) trait Counted: Send + Sync {
    fn stats(&self) -> EndpointStats;
}

impl Inert for EndpointStats {
    fn inert() -> Self {
        Self::default()
    }
}

/// Held from the start of a handshake to the end of the teardown.
pub(super) type Busy = watch::Receiver<()>;

#[derive(Default)]
pub(crate) struct Census {
    counters: ProcessBound<Mutex<Counters>>,
    busy: ProcessBound<watch::Sender<()>>,
}

#[derive(Default)]
struct Counters {
    live: FxHashMap<u32, Weak<dyn Counted>>,
    gone: EndpointStats,
}

impl Census {
    pub(super) fn busy(&self) -> Busy {
        self.busy.subscribe()
    }

    pub(crate) async fn idle(&self) {
        if let Some(busy) = self.busy.own() {
            unconstrained(busy.closed()).await;
        }
    }

    /// The connection must be removed as it is dropped.
    pub(super) fn add(&self, id: u32, connection: Weak<dyn Counted>) {
        self.counters.lock().live.insert(id, connection);
    }

    pub(super) fn remove(&self, id: u32, last: &EndpointStats) {
        let Some(mut counters) = self.counters.own().map(Mutex::lock) else { return };
        counters.live.remove(&id);
        counters.gone.add(last);
    }

    pub(crate) fn stats(&self) -> EndpointStats {
        if self.counters.is_inherited() {
            return EndpointStats::inert();
        }
        loop {
            let (mut total, live) = {
                let counters = self.counters.lock();
                (counters.gone, counters.live.values().map(Weak::upgrade).collect::<Vec<_>>())
            };
            // One that is being dropped is about to be counted among those that have gone.
            if let Some(live) = live.into_iter().collect::<Option<Vec<Arc<dyn Counted>>>>() {
                live.iter().for_each(|connection| total.add(&connection.stats()));
                return total;
            }
            std::thread::yield_now();
        }
    }
}
