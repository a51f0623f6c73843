//! Whether a network worker uses RDMA, and with which settings.

use std::sync::Once;
use std::time::Duration;

use crate::ucp::rdma::{self, LockedMemory};
use crate::ucp::settings::{self, Options, Scope, Setting};
use crate::{Result, error};

/// The RDMA devices that UCX can use under the user's settings.
pub(super) struct Adapters {
    ports: usize,
    /// The transports that need none of them.
    others: Vec<String>,
    /// The user's settings allow TCP, through some interface.
    has_tcp: bool,
}

impl Adapters {
    /// `None` if there are none among UCX's `resources`, such as `rc_verbs/mlx5_0:1`. Otherwise this
    /// adds the settings that they need.
    pub(super) fn find(
        resources: &[String],
        settings: &mut Vec<Setting>,
        dead_peer: Duration,
    ) -> Option<Self> {
        let ports = rdma::count_ports(resources);
        if ports == 0 {
            return None;
        }
        let transports = distinct(resources.iter().filter_map(|one| Some(one.split_once('/')?.0)));
        let (on_rdma, others): (Vec<_>, Vec<_>) =
            transports.into_iter().partition(|transport| rdma::is_transport(transport));
        tune(settings, on_rdma, &others, dead_peer);
        Some(Self { ports, has_tcp: others.iter().any(|name| name == "tcp"), others })
    }

    pub(super) fn ports(&self) -> usize {
        self.ports
    }

    /// Fails unless UCX can pin the buffers of one more worker.
    pub(super) fn check_room(&self) -> Result<()> {
        let Some(shortage) = LockedMemory::shortage_for(self.ports) else { return Ok(()) };
        Err(error!(LimitExceeded, "{shortage}; {}", LockedMemory::REMEDY))
    }

    /// `None` if a new worker can use RDMA, or else the options with which it does without.
    pub(super) fn fallback(&self) -> Result<Option<Options>> {
        static WARNED: Once = Once::new();
        let Err(cause) = self.check_room() else { return Ok(None) };
        if !self.has_tcp {
            return Err(error!(
                LimitExceeded,
                "UCX_TLS and UCX_NET_DEVICES allow only RDMA, but {cause}"
            ));
        }
        WARNED.call_once(|| tracing::warn!("other hosts are reached by TCP, not RDMA: {cause}"));
        let options = [("TLS", self.others.join(",")), ("SOCKADDR_TLS_PRIORITY", "tcp".into())];
        Ok(Some(options.map(|(name, value)| (name.into(), value)).into()))
    }
}

fn tune(
    settings: &mut Vec<Setting>,
    mut on_rdma: Vec<String>,
    others: &[String],
    dead_peer: Duration,
) {
    // Given the choice, UCX checks on a peer by datagrams, which that process must answer itself, so a
    // stopped one would be taken for dead. On RC and TCP, its adapter or its kernel answers.
    let is_datagram = |name: &String| name.starts_with("ud_");
    if !on_rdma.iter().all(is_datagram) {
        on_rdma.retain(|name| !is_datagram(name));
    }
    // It would check on a peer by DC too, and data on a link with a DC lane has to be copied.
    if on_rdma.iter().any(|name| ["rc_verbs", "rc_mlx5"].contains(&name.as_str())) {
        on_rdma.retain(|name| !name.starts_with("dc_"));
    }
    settings::narrow_network(settings, &[&on_rdma, others].concat());

    let milliseconds = |time: Duration| format!("{}ms", time.as_millis().clamp(1, 1 << 30));
    let mut set = |name, value: &str, unless: &[&str]| {
        settings::tune(settings, name, value, Scope::Network, unless);
    };
    if on_rdma.iter().any(is_datagram) {
        set("UD_TIMEOUT", &milliseconds(dead_peer / 2), &["UD_VERBS_TIMEOUT", "UD_MLX5_TIMEOUT"]);
    } else if on_rdma.iter().any(|name| name != "srd") {
        // Soft-RoCE takes UCX's seven retries to mean "for ever".
        set("RC_RETRY_COUNT", "6", &["RC_VERBS_RETRY_COUNT", "RC_MLX5_RETRY_COUNT"]);
        // A lost packet stalls the link this long, hence the ceiling.
        let each = milliseconds((dead_peer / 20).min(Duration::from_secs(4)));
        set("RC_TIMEOUT", &each, &["RC_VERBS_TIMEOUT", "RC_MLX5_TIMEOUT"]);
    }
    // UCX would register each piece of a record, which has up to 8 KiB. All that is longer comes with a
    // registration of ours.
    set("ZCOPY_THRESH", "8193", &[]);
    // A thread that needs the context while another is registering memory would spin.
    set("USE_MT_MUTEX", "y", &[]);
    // Registrations that UCX keeps for reuse count against the limit too.
    if let Some(limit) = LockedMemory::limit() {
        set("RCACHE_MAX_SIZE", &(limit.bytes() / 8).to_string(), &[]);
    }
}

fn distinct<'a>(names: impl Iterator<Item = &'a str>) -> Vec<String> {
    let names: std::collections::BTreeSet<_> = names.collect();
    names.into_iter().map(String::from).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn rc_is_used_alone_where_there_is_any() {
        for (found, expected) in [
            ("tcp/lo rc_verbs/a:1 ud_verbs/a:1", "rc_verbs,tcp"),
            ("dc_mlx5/a:1 rc_mlx5/a:1 rc_mlx5/b:1 ud_mlx5/a:1 cuda_copy/cuda", "rc_mlx5,cuda_copy"),
            ("dc_mlx5/a:1 ud_mlx5/a:1", "dc_mlx5"),
            ("srd/a:1 ud_verbs/a:1 tcp/eth0", "srd,tcp"),
            ("ud_verbs/a:1", "ud_verbs"),
        ] {
            let (found, mut settings) =
                (Vec::from_iter(found.split(' ').map(String::from)), vec![]);
            Adapters::find(&found, &mut settings, Duration::from_secs(20)).unwrap();
            assert_eq!(settings.iter().find(|one| one.name == "TLS").unwrap().value, expected);
        }
    }
}
