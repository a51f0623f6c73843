//! Tests against Python's ucxx and Dask. Each module's Python side is in `peers/`.
//!
//! `scripts/test` installs the packages and runs these. To run some by hand, source
//! `scripts/test-env` first.

#[path = "../support/mod.rs"]
mod support;

// `scripts/test` picks ignored tests by the modules in their path.
#[path = "."]
mod python {
    mod buffers;
    mod cluster;
    mod comms;
    mod failures;
    mod gpu;
    mod memory;
    mod messages;
    mod process;
    mod settings;
    mod values;
    mod versions;
}
