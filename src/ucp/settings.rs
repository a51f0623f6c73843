//! UCX's settings: the environment's first, then the application's, then its files', then our tuning.

use std::path::PathBuf;
use std::time::Duration;

use super::config_files;
use super::queue::{self, Backing};
use crate::{Result, error};

/// A UCX option that differs from UCX's default.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Setting {
    /// Its name, without `UCX_`.
    pub name: String,
    /// Its value.
    pub value: String,
    /// Who chose it.
    pub set_by: SetBy,
    /// Where it applies. One for a narrower scope takes the place of one for [`Scope::All`].
    pub scope: Scope,
    /// The file, if it was set by [one](SetBy::File).
    pub file: Option<PathBuf>,
}

/// Who chose a [`Setting`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum SetBy {
    /// A `UCX_*` variable.
    Environment,
    /// The [`ContextBuilder`](crate::ContextBuilder).
    Application,
    /// This crate.
    Library,
    /// One of UCX's `ucx.conf` files. The environment and the application override those.
    File,
}

/// The connections that a [`Setting`] applies to.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Scope {
    /// Every one.
    All,
    /// Those on the context's network workers, which have no shared memory.
    Network,
    /// Those with a worker of their own, for a Rust peer on this host.
    SharedMemory,
}

/// Names without `UCX_`, and their values. Of two for one name, the later counts.
pub(crate) type Options = Vec<(String, String)>;

const SHARED_MEMORY: [&str; 8] = ["sm", "shm", "mm", "posix", "sysv", "cma", "knem", "xpmem"];

/// All but the settings for shared memory, which [`add_shared_memory`] adds.
pub(crate) fn choose(
    options: &[(String, String)],
    dead_peer: Duration,
    detect_failure: bool,
) -> Result<Vec<Setting>> {
    let mut settings = Vec::new();
    for (name, value) in std::env::vars_os() {
        if let Some(name) = name.to_string_lossy().strip_prefix("UCX_") {
            add(&mut settings, name, &value.to_string_lossy(), SetBy::Environment, Scope::All);
        }
    }
    // Of two for one name, the later counts.
    for (name, value) in options.iter().rev() {
        if !has(&settings, name) {
            add(&mut settings, name, value, SetBy::Application, Scope::All);
        }
    }
    for (name, (value, file)) in config_files::read(super::load()?) {
        if !has(&settings, name) {
            let (name, value, file) = (name.clone(), value.clone(), Some(file.clone()));
            settings.push(Setting { name, value, set_by: SetBy::File, scope: Scope::All, file });
        }
    }

    let step = format!("{}s", (dead_peer.as_secs() / 5).clamp(1, 32767));
    let mut tune = |name, value: &str, scope, unless: &[&str]| {
        tune(&mut settings, name, value, scope, unless);
    };
    // An eager message in several fragments can never be cancelled if its sender dies.
    tune("RNDV_THRESH", "8192", Scope::All, &[]);
    // The cache takes device memory that it missed for host memory. We tell UCX when it is host.
    tune("MEMTYPE_CACHE", "n", Scope::All, &[]);
    tune("KEEPALIVE_INTERVAL", &step, Scope::Network, &[]);
    // Otherwise each round checks on only 128 peers.
    tune("KEEPALIVE_NUM_EPS", "inf", Scope::Network, &[]);
    if !detect_failure {
        // Otherwise a stale message can name an endpoint that has been freed.
        tune("PROTO_INDIRECT_ID", "y", Scope::Network, &[]);
    }
    // The most that a peer with UCX's defaults can receive.
    tune(
        "TCP_TX_SEG_SIZE",
        "64k",
        Scope::Network,
        &["TX_SEG_SIZE", "TCP_RX_SEG_SIZE", "RX_SEG_SIZE"],
    );
    // Otherwise UCX blocks the thread while it connects, for minutes if a firewall drops packets.
    tune("TCP_CONN_NB", "y", Scope::Network, &["CONN_NB"]);
    tune("TCP_CM_REUSEADDR", "y", Scope::Network, &["CM_REUSEADDR"]);
    // UCX spins for good on a stray client's request that does not fit in this.
    tune("TCP_CM_PRIV_DATA_LEN", "32k", Scope::Network, &[]);
    tune("TCP_KEEPIDLE", &step, Scope::Network, &["KEEPIDLE"]);
    tune("TCP_KEEPINTVL", &step, Scope::Network, &["KEEPINTVL"]);
    tune("TCP_KEEPCNT", "3", Scope::Network, &["KEEPCNT"]);

    let network = Allowed::read(&settings).without_shared_memory()?;
    add(&mut settings, "TLS", &network, SetBy::Library, Scope::Network);
    Ok(settings)
}

/// Adds a setting of this crate's, unless the user has chosen it, or one of its other names.
pub(crate) fn tune(
    settings: &mut Vec<Setting>,
    name: &str,
    value: &str,
    scope: Scope,
    unless: &[&str],
) {
    if users_choice(settings, &[&[name], unless].concat()).is_none() {
        add(settings, name, value, SetBy::Library, scope);
    }
}

/// Keeps network workers to `transports`, which the user's `TLS` allows.
pub(crate) fn narrow_network(settings: &mut Vec<Setting>, transports: &[String]) {
    settings.retain(|setting| setting.name != "TLS" || setting.scope != Scope::Network);
    add(settings, "TLS", &transports.join(","), SetBy::Library, Scope::Network);
}

/// Returns false if the user's `TLS` rules shared memory out.
pub(crate) fn add_shared_memory(settings: &mut Vec<Setting>, cuda: bool) -> bool {
    let (allowed, backings) = (Allowed::read(settings), backings(settings));
    if backings.is_empty() {
        return false;
    }
    let devices = ["cuda_copy", "cuda_ipc"].into_iter();
    let devices = devices.filter(|name| cuda && allowed.has(name, &["cuda"])).map(String::from);
    let transports: Vec<_> = backings.iter().map(Backing::to_string).chain(devices).collect();
    add(settings, "TLS", &transports.join(","), SetBy::Library, Scope::SharedMemory);

    let mut tune = |name: &str, value: &str, unless: &[&str]| {
        tune(settings, name, value, Scope::SharedMemory, unless);
    };
    // Without this, failure detection rules shared memory out.
    for backing in backings {
        let name = format!("{}ERROR_HANDLING", backing.prefix());
        tune(&name, "y", &["MM_ERROR_HANDLING", "ERROR_HANDLING"]);
    }
    // The socket that made the connection reports the peer's death, and the timer takes a descriptor.
    tune("KEEPALIVE_INTERVAL", "inf", &[]);
    // These workers never listen or dial, and the RDMA connection manager takes a descriptor.
    tune("SOCKADDR_TLS_PRIORITY", "tcp", &[]);
    // A context looks every interface up once for each family, even if it has no use for TCP.
    add(settings, "TCP_AF_PRIO", "", SetBy::Library, Scope::SharedMemory);
    let (name, length) = queue::DIMENSIONS[0];
    if queue::users_choice(settings, name).is_none() {
        let (name, length) = (format!("MM_{name}"), length.to_string());
        add(settings, &name, &length, SetBy::Library, Scope::SharedMemory);
    }
    true
}

/// The kinds of queue that the user's `TLS` allows, in order of preference.
pub(crate) fn backings(settings: &[Setting]) -> Vec<Backing> {
    let allowed = Allowed::read(settings);
    let has = |backing: &Backing| allowed.has(&backing.to_string(), &["sm", "shm", "mm"]);
    Backing::ALL.into_iter().filter(has).collect()
}

pub(crate) fn allows_tcp(settings: &[Setting]) -> bool {
    Allowed::read(settings).has("tcp", &[])
}

pub(crate) fn allows_device_copies(settings: &[Setting]) -> bool {
    Allowed::read(settings).has("cuda_copy", &["cuda"])
}

/// Direct copies use the system calls of UCX's `cma` transport, so the user's `TLS` rules on them.
pub(crate) fn allows_direct_copies(settings: &[Setting]) -> bool {
    Allowed::read(settings).has("cma", &["sm", "shm"])
}

/// What to set on top of the environment and the files, which UCX reads for itself.
pub(crate) fn to_apply(settings: &[Setting], scope: Scope) -> Options {
    let applied = settings.iter().filter(|setting| {
        [SetBy::Application, SetBy::Library].contains(&setting.set_by)
            && [Scope::All, scope].contains(&setting.scope)
    });
    applied.map(|setting| (setting.name.clone(), setting.value.clone())).collect()
}

/// What anyone but this crate has set, under the first of `names` that is set.
pub(crate) fn users_choice<'a>(settings: &'a [Setting], names: &[&str]) -> Option<&'a Setting> {
    names.iter().find_map(|name| {
        settings.iter().find(|setting| setting.name == *name && setting.set_by != SetBy::Library)
    })
}

/// Whether the user has switched a setting on or off, under the first of `names` that is set.
pub(crate) fn switch(settings: &[Setting], names: &[&str]) -> Option<bool> {
    let value = users_choice(settings, names)?.value.trim();
    Some(["y", "yes", "on", "1"].iter().any(|word| value.eq_ignore_ascii_case(word)))
}

/// A count or a size as UCX writes them, such as `256`, `64k` or `8MB`.
pub(crate) fn size(value: &str) -> Option<u64> {
    let value = value.trim().to_ascii_lowercase();
    let (digits, unit) = value.split_at(value.bytes().take_while(u8::is_ascii_digit).count());
    let unit = unit.strip_suffix('b').unwrap_or(unit);
    let power = ["", "k", "m", "g", "t"].iter().position(|known| *known == unit)?;
    digits.parse::<u64>().ok()?.checked_mul(1 << (10 * power))
}

fn add(settings: &mut Vec<Setting>, name: &str, value: &str, set_by: SetBy, scope: Scope) {
    settings.push(Setting { name: name.into(), value: value.into(), set_by, scope, file: None });
}

fn has(settings: &[Setting], name: &str) -> bool {
    settings.iter().any(|setting| setting.name == name)
}

/// The user's `TLS`.
struct Allowed {
    names: Vec<String>,
    /// The names are those that are not allowed.
    negated: bool,
}

impl Allowed {
    fn read(settings: &[Setting]) -> Self {
        let setting =
            settings.iter().find(|setting| setting.name == "TLS" && setting.scope == Scope::All);
        let text = setting.map_or("all", |setting| setting.value.trim());
        let names: Vec<_> = text.trim_start_matches('^').split(',').map(String::from).collect();
        match names.iter().any(|name| name == "all") {
            true => Self { names: Vec::new(), negated: true },
            false => Self { names, negated: text.starts_with('^') },
        }
    }

    fn has(&self, transport: &str, aliases: &[&str]) -> bool {
        self.names.iter().any(|name| name == transport || aliases.contains(&name.as_str()))
            != self.negated
    }

    fn without_shared_memory(&self) -> Result<String> {
        let mut names: Vec<_> = self
            .names
            .iter()
            .map(String::as_str)
            .filter(|name| !SHARED_MEMORY.contains(name))
            .collect();
        if self.negated {
            names.push("sm");
            return Ok(format!("^{}", names.join(",")));
        }
        if names
            .iter()
            .all(|name| name.starts_with("cuda") || ["self", "gdr_copy", ""].contains(name))
        {
            return Err(error!(
                UcxUnavailable,
                "UCX_TLS is {:?}, which has no network transport, and every connection starts on one; add `tcp`",
                self.names.join(",")
            ));
        }
        Ok(names.join(","))
    }
}
