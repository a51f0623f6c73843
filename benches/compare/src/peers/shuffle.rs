//! What every contender sends in a shuffle, and the checks on it.

use anyhow::{Result, ensure};

use crate::job::{Pattern, Work};
use crate::payload::{self, PERIOD};

const SHORTEST: usize = 64 << 10;
pub const LONGEST: usize = 1 << 20;

/// One message. Its bytes are the pattern from `offset` on.
#[derive(Clone, Copy)]
pub struct Block {
    pub to: usize,
    pub offset: u8,
    pub len: usize,
}

/// One member's share of a shuffle. It writes every byte that it sends, and reads every byte that it
/// receives.
pub struct Share {
    pub blocks: Vec<Block>,
    expected: usize,
    pattern: Vec<u8>,
}

impl Share {
    pub fn new(rank: usize, work: &Work) -> Self {
        let incoming = (0..=work.followers).flat_map(|sender| blocks(sender, work));
        Self {
            blocks: blocks(rank, work),
            expected: incoming.filter(|block| block.to == rank).map(|block| block.len).sum(),
            pattern: payload::pattern(0, LONGEST + PERIOD),
        }
    }

    pub fn write(&self, offset: u8, buffer: &mut [u8]) {
        buffer.copy_from_slice(&self.pattern[offset.into()..][..buffer.len()]);
    }

    /// Gives the length.
    pub fn read(&self, offset: u8, bytes: &[u8]) -> Result<usize> {
        let intact = self.pattern[offset.into()..].starts_with(bytes);
        ensure!(intact, "the bytes received differ from the bytes sent");
        Ok(bytes.len())
    }

    pub fn check_total(&self, received: usize) -> Result<()> {
        ensure!(received == self.expected, "{received} bytes arrived, of {}", self.expected);
        Ok(())
    }
}

/// The same on every member, so each knows what to expect.
fn blocks(sender: usize, work: &Work) -> Vec<Block> {
    let (ranks, mut state) = (work.followers + 1, sender as u64);
    let mut below = |limit: usize| {
        state = state.wrapping_add(1).wrapping_mul(0x9e37_79b9_7f4a_7c15).rotate_left(29);
        (state >> 8) as usize % limit
    };
    let (mut left, mut blocks) = (work.size / ranks, Vec::new());
    while left > 0 {
        let to = match work.pattern {
            Pattern::Shuffle { skewed: true } if below(10) > 0 => 0,
            Pattern::Shuffle { skewed: true } => 1 + below(ranks - 1),
            _ => below(ranks),
        };
        let len = left.min(SHORTEST + below(LONGEST - SHORTEST + 1));
        blocks.push(Block { to, offset: below(PERIOD) as u8, len });
        left -= len;
    }
    blocks
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::job::Memory;

    #[test]
    fn all_the_bytes_are_shared_out_with_the_skew_that_was_asked_for() {
        for (skewed, first) in [(false, 0.125), (true, 0.9)] {
            let work = Work::new(Pattern::Shuffle { skewed }, Memory::HostPool, 1, 4_000_000_000);
            let work = Work { followers: 7, ..work };
            let shares: Vec<_> = (0..8).map(|rank| Share::new(rank, &work).expected).collect();
            assert_eq!(shares.iter().sum::<usize>(), work.size);
            assert!((shares[0] as f64 / work.size as f64 - first).abs() < 0.02, "{shares:?}");
        }
    }
}
