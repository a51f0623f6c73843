//! What two processes on one host can do without UCX: lend memory, and copy to and from each other's.

#![allow(unsafe_code)]

mod access;
mod borrower;
mod counters;
mod exit;
mod gate;
mod grant_gates;
mod ipc;
mod ledger;
mod lender;
mod remote;
mod returns;
mod send_buffer;

pub(crate) use borrower::Borrower;
pub(crate) use exit::exited_or;
pub(crate) use grant_gates::{Deadline, OwnGate, OwnGates, PeerGate, PeerGates};
pub(crate) use ipc::Ipc;
pub(crate) use ledger::{DeviceLoan, GateGuard, Ledger, Loan, Room};
pub(crate) use lender::Lender;
pub(crate) use remote::{Remote, guard_page};
