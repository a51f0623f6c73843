//! What two processes on one host can do without UCX: lend memory, and copy to and from each other's.

#![allow(unsafe_code)]

mod access;
mod borrower;
mod counters;
mod gate;
mod ledger;
mod lender;
mod remote;
mod returns;
mod send_buffer;

pub(crate) use borrower::Borrower;
pub(crate) use ledger::{GateGuard, Ledger, Loan, Room};
pub(crate) use lender::Lender;
pub(crate) use remote::{Remote, guard_page};
