//! The options that connections use.

use std::time::Duration;

use crate::memory::{DEFAULT_DEPTH, PoolOptions};
use crate::protocol::limits::Limits;

/// The options of [`ContextBuilder`](crate::ContextBuilder) that connections use.
#[derive(Clone, Debug)]
pub(crate) struct Config {
    pub(crate) connect_timeout: Duration,
    pub(crate) close_timeout: Duration,
    pub(crate) dead_peer_timeout: Duration,
    pub(crate) spin: Duration,
    pub(crate) detect_failure: bool,
    pub(crate) shared_memory: bool,
    pub(crate) shared_memory_peers: usize,
    pub(crate) packing: bool,
    pub(crate) strict_channels: bool,
    pub(crate) skip_abandoned_channels: bool,
    pub(crate) device: usize,
    pub(crate) host_pool: PoolOptions,
    pub(crate) shared_pool: PoolOptions,
    pub(crate) shared_device_pool: PoolOptions,
    pub(crate) device_pool: Option<PoolOptions>,
    pub(crate) max_lent: usize,
    pub(crate) max_staging: usize,
    pub(crate) header_depth: usize,
    pub(crate) pending_connections: usize,
    pub(crate) limits: Limits,
}

impl Default for Config {
    fn default() -> Self {
        Self {
            connect_timeout: Duration::from_secs(30),
            close_timeout: Duration::from_secs(30),
            dead_peer_timeout: Duration::from_secs(20),
            spin: Duration::from_micros(20),
            detect_failure: true,
            shared_memory: true,
            shared_memory_peers: 1024,
            packing: true,
            strict_channels: false,
            skip_abandoned_channels: false,
            device: 0,
            host_pool: PoolOptions::new(),
            shared_pool: PoolOptions::new(),
            shared_device_pool: PoolOptions::new(),
            device_pool: None,
            max_lent: 4 << 30,
            max_staging: 2 << 30,
            header_depth: DEFAULT_DEPTH,
            pending_connections: 1024,
            limits: Limits::default(),
        }
    }
}
