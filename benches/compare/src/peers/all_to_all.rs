//! What every contender sends in an all-to-all exchange, and the checks on it.

use anyhow::{Result, ensure};

use crate::job::Work;
use crate::link::Role;
use crate::payload;

/// The other members' ranks, from the next one round, so that not everyone starts with the same.
pub fn others(role: &Role) -> impl Iterator<Item = usize> + use<> {
    let (rank, ranks) = (role.rank, role.followers + 1);
    (1..ranks).map(move |step| (rank + step) % ranks)
}

/// Puts links in the order of [`others`], given the rank at the far end of each.
pub fn in_order<T>(role: &Role, mut links: Vec<(usize, T)>) -> Vec<T> {
    links.sort_by_key(|&(rank, _)| (rank < role.rank, rank));
    links.into_iter().map(|(_, link)| link).collect()
}

/// The two buffers for one other member. Their first byte is the number of the round.
pub struct Swap {
    pub from: Vec<u8>,
    pub into: Vec<u8>,
    /// Where in the pattern the other member's buffer starts.
    offset: usize,
}

impl Swap {
    /// One for each of [`others`].
    pub fn all(role: &Role, work: &Work) -> Vec<Self> {
        let offset = |sender, receiver| sender * (role.followers + 1) + receiver;
        let swap = |other| {
            let mut from = payload::pattern(offset(role.rank, other), work.size);
            from[0] = 0;
            Self { from, into: payload::blank(work.size), offset: offset(other, role.rank) }
        };
        others(role).map(swap).collect()
    }

    pub fn end_round(&mut self) -> Result<()> {
        ensure!(self.into[0] == self.from[0], "a buffer is from another round");
        self.from[0] = self.from[0].wrapping_add(1);
        Ok(())
    }

    pub fn check(&self) -> Result<()> {
        payload::check(&self.into[1..], self.offset + 1)
    }
}
