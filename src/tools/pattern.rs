//! Bytes that show a stale, untouched, shifted or swapped buffer.

use anyhow::{Result, bail};

/// Odd, so that neither whole words nor their low bytes repeat sooner than they must.
const STEP: u64 = 0x9e37_79b9_7f4a_7c15;

/// The contents of one frame in one round: no two of its words are alike, and even its first byte
/// differs from that of the neighbouring rounds and frames.
#[derive(Clone, Copy, Debug)]
pub struct Pattern(u64);

impl Pattern {
    /// The pattern for `frame` in `round`.
    pub fn new(round: u64, frame: usize) -> Self {
        let round = round.wrapping_add(1).wrapping_mul(0xbf58_476d_1ce4_e5b9);
        Self(round.wrapping_add((frame as u64).wrapping_mul(0x94d0_49bb_1331_11eb)))
    }

    /// Writes every byte.
    pub fn fill(self, bytes: &mut [u8]) {
        let (words, tail) = bytes.as_chunks_mut();
        tail.copy_from_slice(&self.word(words.len()).to_le_bytes()[..tail.len()]);
        let mut next = self.0;
        for word in words {
            *word = next.to_le_bytes();
            next = next.wrapping_add(STEP);
        }
    }

    /// Reads every byte. The error names the first that is wrong.
    pub fn check(self, bytes: &[u8]) -> Result<()> {
        // No branch in this loop, so that it runs at the speed of memory.
        let (words, _) = bytes.as_chunks();
        let (mut next, mut difference) = (self.0, 0);
        for word in words {
            difference |= u64::from_le_bytes(*word) ^ next;
            next = next.wrapping_add(STEP);
        }
        let suspect = if difference == 0 { words.len() * 8 } else { 0 };
        for (offset, &found) in bytes.iter().enumerate().skip(suspect) {
            let expected = self.word(offset / 8).to_le_bytes()[offset % 8];
            if found != expected {
                bail!("byte {offset} is {found:#04x} instead of {expected:#04x}");
            }
        }
        Ok(())
    }

    fn word(self, index: usize) -> u64 {
        self.0.wrapping_add((index as u64).wrapping_mul(STEP))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn filled(pattern: Pattern, len: usize) -> Vec<u8> {
        let mut bytes = vec![0; len];
        pattern.fill(&mut bytes);
        bytes
    }

    #[test]
    fn any_wrong_byte_is_named() {
        let pattern = Pattern::new(3, 1);
        for len in 0..40 {
            pattern.check(&filled(pattern, len)).unwrap();
            for offset in 0..len {
                let mut bytes = filled(pattern, len);
                bytes[offset] ^= 1;
                let error = pattern.check(&bytes).unwrap_err().to_string();
                assert!(error.starts_with(&format!("byte {offset} ")), "{error}");
            }
        }
    }

    #[test]
    fn stale_untouched_swapped_and_shifted_buffers_fail() {
        let pattern = Pattern::new(1, 0);
        for len in [1, 8, 4096] {
            assert!(pattern.check(&filled(Pattern::new(0, 0), len)).is_err());
            assert!(pattern.check(&vec![0; len]).is_err());
            assert!(pattern.check(&filled(Pattern::new(1, 1), len)).is_err());
        }
        assert!(pattern.check(&filled(pattern, 8192)[4096..]).is_err());
    }
}
