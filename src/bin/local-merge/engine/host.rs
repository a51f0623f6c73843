//! Partitions and joins on one CPU core.

use anyhow::{Context, Result};
use ucx_comm::{Frame, HostPool};

use super::{Engine, Part, cut, offsets};
use crate::workload::{Digest, JoinedRow, ROW_BYTES, Row, scramble};

/// The join splits its input into pieces of about this many left rows. Each piece's hash table
/// fits the CPU's cache, which keeps the time per row level as the tables grow.
const PIECE_ROWS: usize = 32 * 1024;

const END: u32 = u32::MAX;

pub struct HostEngine {
    /// The left table, then the right.
    tables: Vec<Row>,
    workers: usize,
    pool: HostPool,
    pieces: Vec<Row>,
    joined: Vec<JoinedRow>,
}

impl HostEngine {
    /// Parts will be allocated from `pool`.
    pub fn new(tables: Vec<Row>, workers: usize, pool: HostPool) -> Self {
        Self { tables, workers, pool, pieces: Vec::new(), joined: Vec::new() }
    }
}

impl Engine for HostEngine {
    fn partition(&mut self, stamp: u64) -> Result<Vec<Part>> {
        let mut buffer = self.pool.alloc(self.tables.len() * ROW_BYTES)?;
        let output = buffer.as_chunks_mut().0.as_chunks_mut().0;
        let (left, right) = self.tables.split_at(self.tables.len() / 2);
        let owner = |key| reduce(scramble(key) >> 32, self.workers);
        let offsets = scatter(&[[left, right]], self.workers, owner, stamp, output);
        let bytes = buffer.freeze();
        Ok(cut(&offsets, |range| Frame::Host(bytes.slice(range))))
    }

    fn join(&mut self, parts: &[Part]) -> Result<()> {
        let inputs = parts.iter().filter(|part| !part.rows.is_empty()).map(|part| {
            let bytes = part.rows.as_host().context("received rows that are not in host memory")?;
            Ok(bytes.as_chunks().0.as_chunks().0.split_at(part.left_rows).into())
        });
        let inputs: Vec<[&[Row]; 2]> = inputs.collect::<Result<_>>()?;
        let left_rows: usize = parts.iter().map(|part| part.left_rows).sum();
        let right_rows: usize = parts.iter().map(Part::right_rows).sum();

        // The hash's high half chose this worker, so its low half chooses the piece.
        let count = left_rows / PIECE_ROWS + 1;
        let piece = |key| reduce(scramble(key) & 0xffff_ffff, count);
        self.pieces.resize(left_rows + right_rows, Row::default());
        let offsets = scatter(&inputs, count, piece, 0, &mut self.pieces);

        self.joined.clear();
        let mut table = HashTable::default();
        for bounds in offsets.windows(3).step_by(2) {
            let left = &self.pieces[bounds[0]..bounds[1]];
            table.join(left, &self.pieces[bounds[1]..bounds[2]], &mut self.joined);
        }
        Ok(())
    }

    fn digest(&self, stamp: u64) -> Result<Digest> {
        Ok(Digest::of(self.joined.iter().copied(), stamp))
    }
}

/// Copies pairs of left and right rows to `output`, ordered by `group` and then by table, and
/// returns the offsets of those buckets.
fn scatter(
    inputs: &[[&[Row]; 2]],
    groups: usize,
    group: impl Fn(u64) -> usize,
    stamp: u64,
    output: &mut [Row],
) -> Vec<usize> {
    let tables = || inputs.iter().flat_map(|pair| pair.iter().enumerate());
    let mut counts = vec![0; 2 * groups];
    for (side, rows) in tables() {
        for [key, _] in *rows {
            counts[2 * group(u64::from_le_bytes(*key)) + side] += 1;
        }
    }

    let offsets = offsets(counts);
    let mut cursors = offsets.clone();
    for (side, rows) in tables() {
        for &[key, payload] in *rows {
            let cursor = &mut cursors[2 * group(u64::from_le_bytes(key)) + side];
            output[*cursor] = [key, (u64::from_le_bytes(payload) + stamp).to_le_bytes()];
            *cursor += 1;
        }
    }
    offsets
}

/// Maps a 32-bit hash evenly onto `0..count`.
fn reduce(hash: u64, count: usize) -> usize {
    ((hash * count as u64) >> 32) as usize
}

/// Chains of indices into the left rows.
#[derive(Default)]
struct HashTable {
    heads: Vec<u32>,
    next: Vec<u32>,
}

impl HashTable {
    fn join(&mut self, left: &[Row], right: &[Row], joined: &mut Vec<JoinedRow>) {
        let slots = 2 * left.len() + 1;
        let slot = |key: u64| reduce(key.wrapping_mul(0x9e37_79b9_7f4a_7c15) >> 32, slots);
        self.heads.clear();
        self.heads.resize(slots, END);
        self.next.clear();
        for (index, [key, _]) in (0..).zip(left) {
            let head = &mut self.heads[slot(u64::from_le_bytes(*key))];
            self.next.push(std::mem::replace(head, index));
        }

        for &[key, payload] in right {
            let mut index = self.heads[slot(u64::from_le_bytes(key))];
            while index != END {
                let [left_key, left_payload] = left[index as usize];
                if left_key == key {
                    joined.push([key, left_payload, payload].map(u64::from_le_bytes));
                }
                index = self.next[index as usize];
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn repeated_keys_join_in_every_combination() {
        let rows = |rows: [[u64; 2]; 3]| rows.map(|row| row.map(u64::to_le_bytes));
        let (left, right) = (rows([[7, 1], [7, 2], [8, 3]]), rows([[7, 4], [9, 5], [7, 6]]));
        let mut joined = Vec::new();
        HashTable::default().join(&left, &right, &mut joined);
        joined.sort_unstable();
        assert_eq!(joined, [[7, 1, 4], [7, 1, 6], [7, 2, 4], [7, 2, 6]]);
    }
}
