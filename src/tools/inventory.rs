//! Asks UCX what it can use on this machine, apart from any choice that this library makes.

use anyhow::Result;
use serde::{Deserialize, Serialize};

use crate::{UcxInfo, ucp};

/// UCX crashes if it is left to find many more interfaces than this.
const MOST_INTERFACES: usize = 32;

/// `ucs_memory_type_t`, in order.
const MEMORY_TYPES: [&str; 9] = [
    "host",
    "cuda",
    "cuda-managed",
    "rocm",
    "rocm-managed",
    "rdma",
    "ze-host",
    "ze-device",
    "ze-managed",
];

/// What a plain UCX context finds, within the limits that the environment sets.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Inventory {
    /// Each transport with its device, such as `tcp/lo`.
    pub transports: Vec<String>,
    /// UCX's names for the kinds of memory that it can move.
    pub memory_types: Vec<String>,
}

impl Inventory {
    /// Makes a context, asks it, and destroys it.
    pub fn take(ucx: &UcxInfo) -> Result<Self> {
        let mut names: Vec<_> = if_addrs::get_if_addrs()?.into_iter().map(|one| one.name).collect();
        names.sort_by_key(|name| (name != "lo", name.clone()));
        names.dedup();
        let is_set = |name| ucx.settings().iter().any(|setting| setting.name == name);
        let mut options = Vec::new();
        if names.len() > MOST_INTERFACES && !is_set("NET_DEVICES") {
            names.truncate(MOST_INTERFACES);
            names.extend(ucp::rdma::Host::this().ports());
            options.push(("NET_DEVICES".into(), names.join(",")));
        }
        if !is_set("TCP_BRIDGE_ENABLE") {
            options.push(("TCP_BRIDGE_ENABLE".into(), "y".into()));
        }
        let context = ucp::Context::new(&options)?;
        let types = context.memory_types();
        let supported = MEMORY_TYPES.iter().enumerate().filter(|(bit, _)| types & (1 << bit) != 0);
        Ok(Self {
            transports: context.transports()?,
            memory_types: supported.map(|(_, name)| name.to_string()).collect(),
        })
    }
}
