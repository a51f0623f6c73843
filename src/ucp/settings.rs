//! UCX's settings: the environment's first, then the application's, then our tuning.

use std::time::Duration;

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
}

/// The connections that a [`Setting`] applies to.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Scope {
    /// Every one.
    All,
    /// Those on the context's main worker, which has no shared memory.
    Network,
    /// Those with a worker of their own, for a Rust peer on this host.
    SharedMemory,
}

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
        if !has(&settings, &[name]) {
            add(&mut settings, name, value, SetBy::Application, Scope::All);
        }
    }

    let step = format!("{}s", (dead_peer.as_secs() / 5).clamp(1, 32767));
    let mut tune = |name, value: &str, scope, unless: &[&str]| {
        if !has(&settings, &[name]) && !has(&settings, unless) {
            add(&mut settings, name, value, SetBy::Library, scope);
        }
    };
    // An eager message in several fragments can never be cancelled if its sender dies.
    tune("RNDV_THRESH", "8192", Scope::All, &[]);
    // The cache takes device memory that it missed for host memory. We tell UCX when it is host.
    tune("MEMTYPE_CACHE", "n", Scope::All, &[]);
    tune("KEEPALIVE_INTERVAL", &step, Scope::Network, &[]);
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

/// Returns false if the user's `TLS` rules shared memory out.
pub(crate) fn add_shared_memory(settings: &mut Vec<Setting>, cuda: bool) -> bool {
    let allowed = Allowed::read(settings);
    let mut transports: Vec<_> = ["posix", "sysv"]
        .into_iter()
        .filter(|name| allowed.has(name, &["sm", "shm", "mm"]))
        .collect();
    if transports.is_empty() {
        return false;
    }
    transports.extend(
        ["cuda_copy", "cuda_ipc"].into_iter().filter(|name| cuda && allowed.has(name, &["cuda"])),
    );
    let transports = transports.join(",");
    add(settings, "TLS", &transports, SetBy::Library, Scope::SharedMemory);
    // Without this, failure detection rules shared memory out.
    for (transport, name) in [("posix", "POSIX_ERROR_HANDLING"), ("sysv", "SYSV_ERROR_HANDLING")] {
        if transports.contains(transport)
            && !has(settings, &[name, "MM_ERROR_HANDLING", "ERROR_HANDLING"])
        {
            add(settings, name, "y", SetBy::Library, Scope::SharedMemory);
        }
    }
    true
}

/// Direct copies use the system calls of UCX's `cma` transport, so the user's `TLS` rules on them.
pub(crate) fn allows_direct_copies(settings: &[Setting]) -> bool {
    Allowed::read(settings).has("cma", &["sm", "shm"])
}

/// What to set on top of the environment, which UCX reads for itself.
pub(crate) fn to_apply(settings: &[Setting], scope: Scope) -> impl Iterator<Item = (&str, &str)> {
    settings
        .iter()
        .filter(move |setting| {
            setting.set_by != SetBy::Environment && [Scope::All, scope].contains(&setting.scope)
        })
        .map(|setting| (setting.name.as_str(), setting.value.as_str()))
}

/// The settings on which two processes must agree in order to share a queue.
pub(crate) fn queue_geometry(settings: &[Setting]) -> String {
    let shapes = |name: &str| {
        !name.starts_with("TCP_") && (name.contains("FIFO_") || name.ends_with("SEG_SIZE"))
    };
    let mut found: Vec<_> = settings
        .iter()
        .filter(|s| shapes(&s.name))
        .map(|s| format!("{}={}", s.name, s.value))
        .collect();
    found.sort();
    found.join(",")
}

fn add(settings: &mut Vec<Setting>, name: &str, value: &str, set_by: SetBy, scope: Scope) {
    settings.push(Setting { name: name.into(), value: value.into(), set_by, scope });
}

fn has(settings: &[Setting], names: &[&str]) -> bool {
    settings.iter().any(|setting| names.contains(&setting.name.as_str()))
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
