//! What a context knows of all its connections together.

use std::sync::{Arc, Weak};

use parking_lot::Mutex;
use rustc_hash::FxHashMap;
use tokio::sync::watch;

use super::stats::EndpointStats;

pub(super) trait Counted: Send + Sync {
    fn stats(&self) -> EndpointStats;
}

/// Held from the start of a handshake to the end of the teardown.
pub(super) type Busy = watch::Receiver<()>;

#[derive(Default)]
pub(crate) struct Census {
    counters: Mutex<Counters>,
    busy: watch::Sender<()>,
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
        self.busy.closed().await;
    }

    /// The connection must be removed as it is dropped.
    pub(super) fn add(&self, id: u32, connection: Weak<dyn Counted>) {
        self.counters.lock().live.insert(id, connection);
    }

    pub(super) fn remove(&self, id: u32, last: &EndpointStats) {
        let mut counters = self.counters.lock();
        counters.live.remove(&id);
        counters.gone.add(last);
    }

    pub(crate) fn stats(&self) -> EndpointStats {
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
