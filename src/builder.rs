//! A context's options.

use std::ops::RangeInclusive;
use std::time::Duration;

use crate::connection::{Config, check_interface};
use crate::protocol::limits::{LARGEST_HEADER, LARGEST_MESSAGE, MOST_FRAMES};
use crate::ucp::settings;
use crate::{Context, PoolOptions, Result, error};

/// rmp-serde counts depth in 16 bits, and recurses.
const DEEPEST_HEADER: usize = 1024;

/// Options for a [`Context`]. The defaults suit most uses.
///
/// The `max_` limits on messages and channels are on what this context receives. A Rust peer learns them when it connects,
/// and its sends that would pass them fail with [`LimitExceeded`](crate::ErrorKind::LimitExceeded).
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct ContextBuilder {
    config: Config,
    dedicated_thread: bool,
    options: Vec<(String, String)>,
    dask: Switches,
    ports: Option<RangeInclusive<u16>>,
    interface: Option<String>,
}

#[derive(Clone, Copy, Debug, Default)]
struct Switches {
    tcp: bool,
    nvlink: bool,
    infiniband: bool,
    rdmacm: bool,
    cuda_copy: bool,
}

macro_rules! setters {
    ($($(#[$doc:meta])+ $name:ident($value:ident: $type:ty) => $($field:ident).+;)+) => {$(
        $(#[$doc])+
        pub fn $name(mut self, $value: $type) -> Self {
            self.$($field).+ = $value;
            self
        }
    )+};
}

impl ContextBuilder {
    /// Loads UCX and starts the context. This blocks for some milliseconds, or for a second if it
    /// has to start CUDA.
    ///
    /// # Errors
    ///
    /// [`UcxUnavailable`](crate::ErrorKind::UcxUnavailable) if UCX is missing, too old or cannot
    /// start, and [`InvalidInput`](crate::ErrorKind::InvalidInput) for a wrong option.
    pub fn build(mut self) -> Result<Context> {
        self.check()?;
        // For these, `usize::MAX` is a fair way to say "no limit".
        let limits = &mut self.config.limits;
        for limit in
            [&mut limits.message_size, &mut limits.window, &mut limits.unread, &mut limits.channels]
        {
            *limit = LARGEST_MESSAGE.min(*limit);
        }
        let switched = self.dask.options();
        if self.config.shared_memory && !switched.is_empty() {
            tracing::warn!(
                "Dask's `tcp`, `nvlink` and `infiniband` switches rule out shared memory, so peers on \
                 this host are reached through the network; leave them off unless you must match a Dask \
                 cluster, or say `shared_memory(false)`"
            );
        }
        let options = [switched, self.options].concat();
        let settings =
            settings::choose(&options, self.config.dead_peer_timeout, self.config.detect_failure)?;
        Context::start(self.config, settings, self.dedicated_thread)
    }

    setters! {
        /// How long connecting may take, and an accepted client's handshake. 30 s by default.
        connect_timeout(limit: Duration) => config.connect_timeout;
        /// How long a graceful close may take before it becomes an abort. 30 s by default.
        close_timeout(limit: Duration) => config.close_timeout;
        /// How soon a peer is given up when its host or link goes silent. 20 s by default, and at
        /// least 5 s. A killed process is noticed at once; one that is busy or stopped is not dead.
        dead_peer_timeout(limit: Duration) => config.dead_peer_timeout;
        /// How long the context polls UCX after something has happened, before it sleeps. 20 µs by
        /// default, and up to 25 times that while work is under way. It polls only while recent waits
        /// have been this short, and no other thread wants the core. Zero saves the most CPU, and
        /// costs a wake-up per message.
        spin(time: Duration) => config.spin;
        /// Whether UCX reports a dead peer. On by default, and free here; switch it off only to
        /// match a peer that has. A listener with it on refuses a client with it off.
        peer_failure_detection(on: bool) => config.detect_failure;
        /// Whether Rust peers on this host are reached through shared memory. On by default.
        shared_memory(on: bool) => config.shared_memory;
        /// How many peers at a time get shared memory; the rest use the network. 1,024 by default.
        /// Each costs a UCX worker: under 2 MB, and at most 10 descriptors on a host without a GPU.
        max_shared_memory_peers(count: usize) => config.shared_memory_peers;
        /// Whether the small frames of a message may share one allocation at its receiver, which any
        /// one of them then keeps alive. On by default. Off on either side, each gets its own, at
        /// the cost of a copy.
        packing(on: bool) => config.packing;
        /// Whether this side's channels start out [strict](crate::ChannelSender::set_strict), so that a
        /// producer that fails never looks finished. Off by default; turn it on in new programs.
        strict_channels(on: bool) => config.strict_channels;
        /// Whether a channel that its opener drops or resets before it has been accepted is thrown
        /// away, with all that was sent on it, even if it was finished. Off by default. It suits a
        /// server that answers every channel. A client that sends and does not wait for an answer
        /// would lose its requests, and its `close` would still succeed.
        skip_abandoned_channels(on: bool) => config.skip_abandoned_channels;
        /// Runs the driver on a thread of its own even inside a tokio runtime, so that transfers go
        /// on while that runtime is blocked, and after it has shut down. Off by default.
        dedicated_thread(on: bool) => dedicated_thread;
        /// The GPU of the context's device pool, where device frames land. 0 by default.
        device(ordinal: usize) => config.device;
        /// The options of [`Context::host_pool`].
        host_pool(options: PoolOptions) => config.host_pool;
        /// The options of [`Context::shared_pool`].
        shared_pool(options: PoolOptions) => config.shared_pool;
        /// The options of [`Context::shared_device_pool`].
        shared_device_pool(options: PoolOptions) => config.shared_device_pool;
        /// How many bytes one peer may hold on loan; past that, sends copy. 4 GiB by default.
        max_lent(bytes: usize) => config.max_lent;
        /// How much staging memory may be in use, on each GPU and on the host, before sends to Rust
        /// peers make do with less. They neither wait nor fail: device data goes by way of the host,
        /// and if that is full too, a send stages 256 KiB at a time. 2 GiB by default.
        max_staging(bytes: usize) => config.max_staging;
        /// The largest header. 64 MiB by default, and at most 1 GiB.
        max_header_size(bytes: usize) => config.limits.header_size;
        /// How deeply a header may nest when it is decoded. 128 by default, and at most 1,024.
        max_header_depth(levels: usize) => config.header_depth;
        /// The most frames in a message. 2^20 by default, and at most 2^26.
        max_frames(count: usize) => config.limits.frames;
        /// The largest tag, or total of a message's frames. 256 GiB by default.
        max_message_size(bytes: usize) => config.limits.message_size;
        /// How much may wait unread on one channel, or under all tags together, before its sender
        /// waits. 4 MiB by default. Payloads above 32 KiB count for little. As much again, and at most
        /// 4 MiB on a connection, is the budget for those below 1 MiB that are sent ahead.
        max_unread_per_channel(bytes: usize) => config.limits.window;
        /// How much may wait unread on a connection. 64 MiB by default. So that stalled channels
        /// stop no other, each may have one message beyond this.
        max_unread(bytes: usize) => config.limits.unread;
        /// How many channels a peer may have opened and not closed. 65,536 by default.
        max_channels(count: usize) => config.limits.channels;
        /// How many clients a listener holds in their handshake or unaccepted; it refuses more.
        /// 1,024 by default.
        max_pending_connections(count: usize) => config.pending_connections;
        /// Dask's `tcp` switch. **It switches shared memory off**, as it does in Dask, and so is only
        /// for matching a Dask cluster: TCP is used where it is needed without it.
        tcp(on: bool) => dask.tcp;
        /// Dask's `nvlink` switch, which allows only `tcp`, `cuda_copy` and `cuda_ipc`. **It switches
        /// shared memory off.** NVLink is used without it.
        nvlink(on: bool) => dask.nvlink;
        /// Dask's `infiniband` switch, which allows only `tcp` and `rc`. **It switches shared memory
        /// off.** InfiniBand is used without it.
        infiniband(on: bool) => dask.infiniband;
        /// Dask's `rdmacm` switch, which connects through the RDMA connection manager.
        rdmacm(on: bool) => dask.rdmacm;
        /// Dask's `cuda-copy` switch, which adds `cuda_copy`.
        cuda_copy(on: bool) => dask.cuda_copy;
    }

    /// The options of [`Context::device_pool`]. With this, [`build`](Self::build) starts the GPU.
    pub fn device_pool(mut self, options: PoolOptions) -> Self {
        self.config.device_pool = Some(options);
        self
    }

    /// Sets one of UCX's options, such as `("NET_DEVICES", "mlx5_0:1")`. It overrides this crate's
    /// tuning and `ucx.conf`, and the environment's `UCX_*` variable overrides it.
    pub fn ucx_option(mut self, name: impl AsRef<str>, value: impl Into<String>) -> Self {
        let name = name.as_ref();
        self.options.push((name.strip_prefix("UCX_").unwrap_or(name).into(), value.into()));
        self
    }

    /// The ports on which UCX accepts data over TCP, for a firewall to open in both directions. Each
    /// process on a host needs one, clients too. Any free port by default; `UCX_TCP_PORT_RANGE` overrides it.
    pub fn port_range(mut self, ports: RangeInclusive<u16>) -> Self {
        self.ports = Some(ports.clone());
        self.ucx_option("TCP_PORT_RANGE", format!("{}-{}", ports.start(), ports.end()))
    }

    /// Confines UCX to one interface or RDMA port, or to several with commas between them, such as
    /// `"eth0,mlx5_0:1"`. By default a connection has the interface of its own address, and every RDMA
    /// port. `UCX_NET_DEVICES` overrides it.
    pub fn interface(mut self, name: impl Into<String>) -> Self {
        let name = self.interface.insert(name.into()).clone();
        self.ucx_option("NET_DEVICES", name)
    }

    fn check(&self) -> Result<()> {
        let Config { limits, header_depth, pending_connections, .. } = self.config;
        for (name, value, range) in [
            ("max_header_size", limits.header_size, 0..=LARGEST_HEADER),
            ("max_header_depth", header_depth, 0..=DEEPEST_HEADER),
            ("max_frames", limits.frames, 0..=MOST_FRAMES),
            ("max_pending_connections", pending_connections, 1..=1 << 24),
        ] {
            if !range.contains(&value) {
                let (least, most) = range.into_inner();
                return Err(error!(
                    InvalidInput,
                    "{name} is {value}; set it between {least} and {most}"
                ));
            }
        }
        if let Some(ports) = self.ports.as_ref().filter(|ports| ports.is_empty()) {
            return Err(error!(
                InvalidInput,
                "port_range is {ports:?}, which is empty; put the lower port first"
            ));
        }
        self.interface.as_deref().map_or(Ok(()), check_interface)
    }
}

impl Switches {
    fn options(self) -> Vec<(String, String)> {
        if !(self.tcp || self.nvlink || self.infiniband) {
            return Vec::new();
        }
        let transports = [
            (self.infiniband, "rc"),
            (true, "tcp"),
            (self.nvlink || self.cuda_copy, "cuda_copy"),
            (self.nvlink, "cuda_ipc"),
        ];
        let transports: Vec<_> =
            transports.into_iter().filter_map(|(on, name)| on.then_some(name)).collect();
        let manager = if self.rdmacm { "rdmacm" } else { "tcp" };
        vec![("TLS".into(), transports.join(",")), ("SOCKADDR_TLS_PRIORITY".into(), manager.into())]
    }
}
