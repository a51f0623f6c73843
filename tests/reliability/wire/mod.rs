//! What is made of a peer's bytes.

mod frozen;
mod invariants;
mod mock;
mod parsers;
mod peers;

use proptest::test_runner::{Config, RngSeed};

/// The same cases on every run. `PROPTEST_CASES` asks for more of them.
fn seeded() -> Config {
    Config { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Config::default() }
}
