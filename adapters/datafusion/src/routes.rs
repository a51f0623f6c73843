//! Chooses between UCX and gRPC for each worker.

use std::collections::{HashMap, HashSet};
use std::sync::{Arc, Weak};

use parking_lot::Mutex;
use ucx_comm::{Context, Endpoint};
use url::Url;
use uuid::Uuid;

use crate::discovery::{Answer, NoListener};
use crate::links::Links;
use crate::query::Query;

/// What the clones of a resolver share. Dropping it lets go of the connections.
pub(crate) struct Routes {
    /// Or why this process has no UCX.
    links: Result<Arc<Links>, String>,
    queries: Mutex<HashMap<Uuid, Weak<Query>>>,
    /// The workers that are reached by gRPC, and have been warned of.
    warned: Mutex<HashSet<Url>>,
}

impl Routes {
    pub fn new(context: Result<Context, String>) -> Self {
        let links = context.map(|context| Arc::new(Links::new(context)));
        Self { links, queries: Mutex::default(), warned: Mutex::default() }
    }

    pub fn links(&self) -> Result<&Arc<Links>, &str> {
        self.links.as_ref().map_err(String::as_str)
    }

    /// What is known of a query. It is forgotten once none of the query's calls and streams is left.
    pub fn query(&self, id: Uuid) -> Arc<Query> {
        let mut queries = self.queries.lock();
        queries.get(&id).and_then(Weak::upgrade).unwrap_or_else(|| {
            queries.retain(|_, query| query.strong_count() > 0);
            let query = Arc::default();
            queries.insert(id, Arc::downgrade(&query));
            query
        })
    }

    /// The connection to the process that gave `answer` at `url`, or `None` if gRPC must do.
    pub async fn find(&self, url: &Url, answer: Answer) -> Option<Endpoint> {
        let links = self.links().ok()?;
        let connected = match answer {
            Ok((peer, address)) => links.to(peer, address).await,
            Err(NoListener::Because(reason)) => Err(reason),
            // The gRPC call that follows will report this in the engine's own words.
            Err(NoListener::NoAnswer) => return None,
        };
        match &connected {
            Ok(_) => drop(self.warned.lock().remove(url)),
            Err(reason) => {
                if self.warned.lock().insert(url.clone()) {
                    tracing::warn!("batches from {url} come by gRPC and not by UCX: {reason}");
                }
            }
        }
        connected.ok()
    }
}

impl Drop for Routes {
    fn drop(&mut self) {
        if let Ok(links) = &self.links {
            links.release();
        }
    }
}
