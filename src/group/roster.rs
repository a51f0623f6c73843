//! Who is in a group, and where.

use std::net::SocketAddr;

use rustc_hash::FxHashMap;
use serde::{Deserialize, Serialize};

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub(super) struct Member {
    /// Where it listens for links.
    pub(super) address: SocketAddr,
    /// The same for ranks that can share memory.
    pub(super) host: Option<u64>,
}

pub(super) struct Roster {
    /// Tells this group from every other, even of the same job.
    id: u64,
    rank: usize,
    addresses: Vec<SocketAddr>,
    /// The ranks of each host.
    hosts: Vec<Vec<usize>>,
    host_of: Vec<usize>,
}

impl Roster {
    pub(super) fn new(id: u64, rank: usize, members: &[Member]) -> Self {
        let (mut hosts, mut host_of, mut known) = (Vec::new(), Vec::new(), FxHashMap::default());
        for (rank, member) in members.iter().enumerate() {
            let host =
                member.host.map_or(hosts.len(), |key| *known.entry(key).or_insert(hosts.len()));
            hosts.resize(hosts.len().max(host + 1), Vec::new());
            hosts[host].push(rank);
            host_of.push(host);
        }
        let addresses = members.iter().map(|member| member.address).collect();
        Self { id, rank, addresses, hosts, host_of }
    }

    pub(super) fn id(&self) -> u64 {
        self.id
    }

    pub(super) fn rank(&self) -> usize {
        self.rank
    }

    pub(super) fn size(&self) -> usize {
        self.host_of.len()
    }

    pub(super) fn address(&self, rank: usize) -> SocketAddr {
        self.addresses[rank]
    }

    pub(super) fn hosts(&self) -> &[Vec<usize>] {
        &self.hosts
    }

    pub(super) fn host_of(&self, rank: usize) -> usize {
        self.host_of[rank]
    }

    /// The other ranks, from the next one round, so that no rank is everybody's first.
    pub(super) fn others(&self) -> impl Iterator<Item = usize> + use<> {
        (self.rank + 1..self.size()).chain(0..self.rank)
    }

    /// In the binary tree whose links exist from the start, and by which any failure reaches all.
    pub(super) fn parent(&self) -> Option<usize> {
        Some(self.rank.checked_sub(1)? / 2)
    }

    pub(super) fn children(&self) -> std::ops::Range<usize> {
        2 * self.rank + 1..self.size().min(2 * self.rank + 3)
    }
}
