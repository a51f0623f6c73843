//! How one process names a file, or a loan, to another on its host.

use serde::{Deserialize, Serialize};

/// Names an open file of a known process.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct FileId {
    /// The descriptor in that process.
    pub descriptor: u32,
    /// Tells the file from a later one with the same descriptor.
    pub inode: u64,
}

/// What a borrower needs in order to find and return a loan.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct LoanId {
    /// Its counter in the ledger.
    pub slot: u32,
    /// The file that holds it.
    pub slab: FileId,
    /// Where it starts in that file.
    pub offset: usize,
}
