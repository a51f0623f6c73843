//! Whether a borrower can still open the lender's files.
//!
//! It opens a slab through `/proc` at its first loan. The kernel allowed that at the handshake, but
//! decides anew each time, by the ids of both processes and by whether the lender is dumpable.

use std::os::unix::fs::MetadataExt;

use rustix::process::{DumpableBehavior, dumpable_behavior, getegid, geteuid};

/// What the kernel's decision depends on. While it stays the same, so does the decision.
#[derive(Debug, PartialEq, Eq)]
pub(super) struct Access {
    dumpable: bool,
    /// The user and the group.
    lender: (u32, u32),
    borrower: Option<(u32, u32)>,
}

impl Access {
    /// As things stand between this process and `borrower`.
    pub(super) fn of(borrower: u32) -> Self {
        // A process's folder belongs to its effective ids, dumpable or not.
        let folder = std::fs::metadata(format!("/proc/{borrower}"));
        Self {
            dumpable: dumpable_behavior() == Ok(DumpableBehavior::Dumpable),
            lender: (geteuid().as_raw(), getegid().as_raw()),
            borrower: folder.ok().map(|folder| (folder.uid(), folder.gid())),
        }
    }
}
