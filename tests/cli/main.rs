//! `local-send-recv`, `ucx-comm-info`, `ucx-comm-run` and the HTML report, run as a user runs them.

mod browser;
#[path = "../support/rdma.rs"]
#[allow(dead_code, reason = "other test binaries use the rest")]
mod device;
mod fetch;
mod info;
mod lifetime;
mod program;
mod python;
#[path = "../support/quick_start.rs"]
mod quick_start;
mod rdma;
mod refusals;
mod release;
mod run;
mod send_recv;
