//! The bytes that are sent, and the checks that they arrived.

use std::hint::black_box;

use anyhow::{Result, ensure};

/// The pattern's period: a prime, so that a piece in the wrong place differs.
pub const PERIOD: usize = 251;

/// What a region holds before anything arrives. The pattern has no such byte, and unlike zeros it
/// makes the kernel back every page.
pub const BLANK: u8 = 255;

/// `len` bytes of the pattern, from `offset` on.
pub fn pattern(offset: usize, len: usize) -> Vec<u8> {
    let period: Vec<_> = (0..PERIOD).map(|i| ((offset + i) % PERIOD) as u8).collect();
    let mut bytes = period.repeat(len.div_ceil(PERIOD));
    bytes.truncate(len);
    bytes
}

pub fn blank(len: usize) -> Vec<u8> {
    vec![BLANK; len]
}

/// Checks that `received` is the pattern from `offset` on.
pub fn check(received: &[u8], offset: usize) -> Result<()> {
    let block = pattern(offset, received.len().min(PERIOD * 256));
    ensure!(!block.is_empty(), "nothing arrived");
    let intact = received.chunks(block.len()).all(|chunk| block.starts_with(chunk));
    ensure!(intact, "the bytes received differ from the bytes sent");
    Ok(())
}

/// Marks each buffer with the number of its transfer, for work that has a new buffer each time.
pub struct Stamp {
    every_byte: bool,
    written: u8,
    read: u8,
}

impl Stamp {
    /// Uses every byte of a buffer, or else only the first.
    pub fn new(every_byte: bool) -> Self {
        Self { every_byte, written: 0, read: 0 }
    }

    pub fn write(&mut self, buffer: &mut [u8]) {
        self.written = self.written.wrapping_add(1);
        let len = self.span(buffer);
        buffer[..len].fill(self.written);
    }

    pub fn read(&mut self, buffer: &[u8]) -> Result<()> {
        self.read = self.read.wrapping_add(1);
        let bytes = black_box(&buffer[..self.span(buffer)]);
        let difference = bytes.iter().fold(0, |bits, byte| bits | (byte ^ self.read));
        ensure!(difference == 0, "the bytes received differ from the bytes sent");
        Ok(())
    }

    fn span(&self, buffer: &[u8]) -> usize {
        if self.every_byte { buffer.len() } else { 1 }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn check_notices_a_wrong_byte_and_a_wrong_place() {
        let mut bytes = pattern(0, 200_000);
        check(&bytes[4096..], 4096).unwrap();
        check(&bytes[4096..], 8192).unwrap_err();
        bytes[199_999] = BLANK;
        check(&bytes, 0).unwrap_err();
    }
}
