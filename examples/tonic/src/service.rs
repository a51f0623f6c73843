//! An ordinary tonic service. Nothing here knows which transport carries it.

use std::collections::BTreeMap;
use std::sync::Arc;

use futures::stream::{self, BoxStream, StreamExt, TryStreamExt};
use prost::bytes::Bytes;
use tokio::sync::RwLock;
use tonic::{Request, Response, Status, Streaming};

use crate::proto::store_server::Store;
use crate::proto::{Entry, Key, Loaded, Prefix};

type Reply<T> = Result<Response<T>, Status>;
type Entries = BoxStream<'static, Result<Entry, Status>>;

#[derive(Clone, Default)]
pub struct MemoryStore {
    blobs: Arc<RwLock<BTreeMap<String, Bytes>>>,
}

#[tonic::async_trait]
impl Store for MemoryStore {
    type ScanStream = Entries;
    type GetEachStream = Entries;

    async fn get(&self, request: Request<Key>) -> Reply<Entry> {
        self.clone().look_up(request.into_inner()).await.map(Response::new)
    }

    async fn load(&self, request: Request<Streaming<Entry>>) -> Reply<Loaded> {
        let mut incoming = request.into_inner();
        let mut entries = 0;
        while let Some(Entry { key, value }) = incoming.message().await? {
            self.blobs.write().await.insert(key, value);
            entries += 1;
        }
        Ok(Response::new(Loaded { entries }))
    }

    async fn scan(&self, request: Request<Prefix>) -> Reply<Entries> {
        let Prefix { prefix } = request.into_inner();
        let blobs = self.blobs.read().await;
        let found: Vec<_> = blobs
            .range(prefix.clone()..)
            .take_while(|(key, _)| key.starts_with(&prefix))
            .map(|(key, value)| Ok(Entry { key: key.clone(), value: value.clone() }))
            .collect();
        Ok(Response::new(stream::iter(found).boxed()))
    }

    async fn get_each(&self, request: Request<Streaming<Key>>) -> Reply<Entries> {
        let store = self.clone();
        let entries = request.into_inner().and_then(move |key| store.clone().look_up(key));
        Ok(Response::new(entries.boxed()))
    }
}

impl MemoryStore {
    async fn look_up(self, Key { key }: Key) -> Result<Entry, Status> {
        match self.blobs.read().await.get(&key) {
            Some(value) => Ok(Entry { key, value: value.clone() }),
            None => Err(Status::not_found(key)),
        }
    }
}
