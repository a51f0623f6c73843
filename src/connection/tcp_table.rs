//! This process's TCP connections, as the kernel lists them.

use std::fs;
use std::net::{IpAddr, SocketAddr};

use rustc_hash::FxHashSet;

pub(super) struct TcpConnection {
    pub(super) local: SocketAddr,
    pub(super) peer: SocketAddr,
    pub(super) state: State,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum State {
    /// Its first packet has had no answer.
    Connecting,
    Established,
}

/// This reads all of the process's descriptors, and all of the host's sockets.
pub(super) fn connections() -> Vec<TcpConnection> {
    let entries = fs::read_dir("/proc/self/fd").into_iter().flatten().flatten();
    let ours: FxHashSet<_> = entries.filter_map(|entry| fs::read_link(entry.path()).ok()).collect();
    let tables = ["tcp", "tcp6"].map(|name| fs::read_to_string(format!("/proc/self/net/{name}")));
    let parse = |row: &str| {
        let fields: Vec<_> = row.split_whitespace().collect();
        let [_, local, peer, state, _, _, _, _, _, inode, ..] = fields[..] else { return None };
        ours.get(std::path::Path::new(&format!("socket:[{inode}]")))?;
        let state = match state {
            "01" => State::Established,
            "02" => State::Connecting,
            _ => return None,
        };
        Some(TcpConnection { local: address(local)?, peer: address(peer)?, state })
    };
    tables.iter().flatten().flat_map(|table| table.lines()).filter_map(parse).collect()
}

/// The kernel prints an address as 32-bit words in its own byte order.
fn address(text: &str) -> Option<SocketAddr> {
    let (words, port) = text.split_once(':')?;
    let mut bytes = Vec::new();
    for start in (0..words.len()).step_by(8) {
        bytes.extend(u32::from_str_radix(words.get(start..start + 8)?, 16).ok()?.to_ne_bytes());
    }
    let ip = match <[u8; 4]>::try_from(&*bytes) {
        Ok(bytes) => IpAddr::from(bytes),
        Err(_) => IpAddr::from(<[u8; 16]>::try_from(&*bytes).ok()?),
    };
    Some((ip, u16::from_str_radix(port, 16).ok()?).into())
}
