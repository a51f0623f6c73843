//! `local-merge`, run as its users run it.

mod browser;
mod cluster;
mod failures;
mod gpu;
mod netns;
mod one_host;
#[path = "../support/quick_start.rs"]
mod quick_start;
mod run;
