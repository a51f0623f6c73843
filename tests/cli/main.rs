//! `local-send-recv`, `ucx-comm-info`, `ucx-comm-run` and the HTML report, run as a user runs them.

mod browser;
mod fetch;
mod info;
mod lifetime;
mod program;
mod python;
#[path = "../support/quick_start.rs"]
mod quick_start;
mod refusals;
mod release;
mod run;
mod send_recv;
