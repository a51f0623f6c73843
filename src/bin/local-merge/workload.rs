//! The two tables, and what joining them must give.

use serde::{Deserialize, Serialize};

/// A 64-bit key and a 64-bit payload, little-endian, as they lie in memory and cross the wire.
pub type Row = [[u8; 8]; 2];

pub const ROW_BYTES: usize = size_of::<Row>();

/// A key, the left table's payload and the right table's.
pub type JoinedRow = [u64; 3];

/// Defines both tables of every worker.
///
/// Rows are numbered across the workers. The left table's keys are those numbers, scrambled. In
/// each right table the first `matches` rows take keys from all the left tables in turn, and the
/// rest have keys that occur nowhere else.
#[derive(Clone, Copy, Debug)]
pub struct Workload {
    workers: u64,
    rows: u64,
    matches: u64,
}

impl Workload {
    pub fn new(workers: usize, rows: usize, frac_match: f64) -> Self {
        let matches = (rows as f64 * frac_match).round() as u64;
        Self { workers: workers as u64, rows: rows as u64, matches }
    }

    /// One worker's left table, followed by its right table of the same length.
    pub fn tables(&self, rank: usize) -> Vec<Row> {
        let first = rank as u64 * self.rows;
        let left = (first..first + self.rows).map(|number| [scramble(number), number]);
        let right = (0..self.rows).map(|index| {
            let number = self.right_number(rank as u64, index);
            let source =
                if index < self.matches { self.partner(rank as u64, index) } else { number };
            [scramble(source), number]
        });
        left.chain(right).map(|row| row.map(u64::to_le_bytes)).collect()
    }

    /// The digest of the join, from the definition alone: no table is built and no key compared.
    pub fn expected(&self) -> Digest {
        let pairs = (0..self.workers).flat_map(|rank| (0..self.matches).map(move |i| (rank, i)));
        let rows = pairs.map(|(rank, index)| {
            let partner = self.partner(rank, index);
            [scramble(partner), partner, self.right_number(rank, index)]
        });
        Digest::of(rows, 0)
    }

    fn right_number(&self, rank: u64, index: u64) -> u64 {
        (self.workers + rank) * self.rows + index
    }

    /// The number of the left row that a matching right row joins.
    fn partner(&self, rank: u64, index: u64) -> u64 {
        (rank + index) % self.workers * self.rows + index
    }
}

/// The count and checksum of some joined rows, whatever their order.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Digest {
    pub rows: u64,
    pub checksum: u64,
}

impl Digest {
    /// Digests rows to whose payloads `stamp` was added.
    ///
    /// Every round has its own stamp, so that what an earlier one left in a buffer cannot pass.
    pub fn of(rows: impl Iterator<Item = JoinedRow>, stamp: u64) -> Self {
        let digests = rows.map(|[key, left, right]| {
            let payloads = [left, right].map(|payload| payload.wrapping_sub(stamp));
            let checksum = payloads.iter().fold(scramble(key), |sum, word| scramble(sum ^ word));
            Self { rows: 1, checksum }
        });
        digests.sum()
    }
}

impl std::iter::Sum for Digest {
    fn sum<I: Iterator<Item = Self>>(digests: I) -> Self {
        digests.fold(Self::default(), |a, b| Self {
            rows: a.rows + b.rows,
            checksum: a.checksum.wrapping_add(b.checksum),
        })
    }
}

/// SplitMix64's output function, which maps distinct numbers to distinct numbers.
pub fn scramble(x: u64) -> u64 {
    let x = (x ^ (x >> 30)).wrapping_mul(0xbf58_476d_1ce4_e5b9);
    let x = (x ^ (x >> 27)).wrapping_mul(0x94d0_49bb_1331_11eb);
    x ^ (x >> 31)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_nested_loop_join_gives_the_expected_digest() {
        for (workers, rows, frac_match, count) in
            [(1, 10, 0.3, 3), (3, 50, 0.5, 75), (4, 7, 1.0, 28), (2, 9, 0.0, 0), (5, 0, 0.3, 0)]
        {
            let workload = Workload::new(workers, rows, frac_match);
            let (mut left, mut right) = (Vec::new(), Vec::new());
            for rank in 0..workers {
                let table = workload.tables(rank).into_iter().map(|r| r.map(u64::from_le_bytes));
                left.extend(table.clone().take(rows));
                right.extend(table.skip(rows));
            }
            let pairs = left.iter().flat_map(|l| right.iter().map(move |r| (l, r)));
            let joined = pairs.filter(|(l, r)| l[0] == r[0]).map(|(l, r)| [l[0], l[1], r[1]]);
            assert_eq!(Digest::of(joined, 0), workload.expected());
            assert_eq!(workload.expected().rows, count);
        }
    }

    #[test]
    fn the_checksum_ignores_order_and_nothing_else() {
        let digest = |rows: [JoinedRow; 2], stamp| Digest::of(rows.into_iter(), stamp);
        let good = digest([[1, 2, 3], [4, 5, 6]], 0);
        assert_eq!(digest([[4, 6, 7], [1, 3, 4]], 1), good);
        assert_ne!(digest([[1, 2, 3], [4, 5, 6]], 1), good, "stale rows");
        assert_ne!(digest([[1, 2, 6], [4, 5, 3]], 0), good, "wrong partners");
        assert_ne!(digest([[1, 3, 2], [4, 5, 6]], 0), good, "swapped columns");
        assert_ne!(digest([[1, 2, 3], [1, 2, 3]], 0), good, "one row twice");
    }
}
