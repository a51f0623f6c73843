//! A memory pool that watches the adapter's use of it.

use std::fmt;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};

use datafusion::error::Result;
use datafusion::execution::memory_pool::{
    GreedyMemoryPool, MemoryConsumer, MemoryLimit, MemoryPool, MemoryReservation,
};
use datafusion::execution::runtime_env::{RuntimeEnv, RuntimeEnvBuilder};

#[derive(Debug)]
pub struct Pool {
    inner: GreedyMemoryPool,
    producers: AtomicUsize,
    received: AtomicUsize,
}

impl Pool {
    pub fn new(limit: usize) -> Arc<Self> {
        let (producers, received) = Default::default();
        Arc::new(Self { inner: GreedyMemoryPool::new(limit), producers, received })
    }

    pub fn runtime(self: &Arc<Self>) -> Arc<RuntimeEnv> {
        RuntimeEnvBuilder::new().with_memory_pool(self.clone()).build_arc().unwrap()
    }

    /// How many streams are being served.
    pub fn producers(&self) -> usize {
        self.producers.load(SeqCst)
    }

    /// All the bytes that have been reserved for arriving batches.
    pub fn received(&self) -> usize {
        self.received.load(SeqCst)
    }

    fn count(&self, reservation: &MemoryReservation, size: usize) {
        if reservation.consumer().name() == "UcxReceive" {
            self.received.fetch_add(size, SeqCst);
        }
    }
}

impl MemoryPool for Pool {
    fn name(&self) -> &str {
        "watching"
    }

    fn register(&self, consumer: &MemoryConsumer) {
        self.producers.fetch_add((consumer.name() == "UcxSend").into(), SeqCst);
    }

    fn unregister(&self, consumer: &MemoryConsumer) {
        self.producers.fetch_sub((consumer.name() == "UcxSend").into(), SeqCst);
    }

    fn grow(&self, reservation: &MemoryReservation, size: usize) {
        self.inner.grow(reservation, size);
        self.count(reservation, size);
    }

    fn shrink(&self, reservation: &MemoryReservation, size: usize) {
        self.inner.shrink(reservation, size);
    }

    fn try_grow(&self, reservation: &MemoryReservation, size: usize) -> Result<()> {
        self.inner.try_grow(reservation, size).map(|()| self.count(reservation, size))
    }

    fn reserved(&self) -> usize {
        self.inner.reserved()
    }

    fn memory_limit(&self) -> MemoryLimit {
        self.inner.memory_limit()
    }
}

impl fmt::Display for Pool {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.inner.fmt(f)
    }
}
