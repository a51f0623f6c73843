//! Seeded data that shows a stale, shifted or untouched buffer.

/// `len` bytes that depend on `seed` and on their position. A shorter pattern is a prefix.
pub fn pattern(seed: u64, len: usize) -> Vec<u8> {
    let mut bytes = vec![0; len];
    fill(seed, &mut bytes);
    bytes
}

/// Overwrites `bytes` with the pattern for `seed`.
pub fn fill(seed: u64, bytes: &mut [u8]) {
    // Repeating a block is fast even without optimization. Its length is a prime, so no chunk or
    // page lines up with it.
    const PERIOD: usize = 10_007;

    let block: Vec<u8> =
        words(seed).flat_map(u64::to_le_bytes).take(PERIOD.min(bytes.len())).collect();
    for chunk in bytes.chunks_mut(PERIOD) {
        chunk.copy_from_slice(&block[..chunk.len()]);
    }
}

/// Asserts that `bytes` is `pattern(seed, len)`, without printing megabytes if it is not.
#[track_caller]
pub fn assert_pattern(bytes: &[u8], seed: u64, len: usize) {
    assert_eq!(bytes.len(), len, "wrong length for pattern {seed}");
    let expected = pattern(seed, len);
    if bytes != expected {
        let offset = bytes.iter().zip(&expected).take_while(|(a, b)| a == b).count();
        panic!("{len} bytes of pattern {seed} first differ at offset {offset}");
    }
}

/// The SplitMix64 sequence, from a scrambled start so that no two seeds' sequences overlap.
fn words(seed: u64) -> impl Iterator<Item = u64> {
    let start = mix(seed);
    (1..).map(move |i: u64| mix(start.wrapping_add(i.wrapping_mul(0x9e37_79b9_7f4a_7c15))))
}

fn mix(x: u64) -> u64 {
    let x = (x ^ (x >> 30)).wrapping_mul(0xbf58_476d_1ce4_e5b9);
    let x = (x ^ (x >> 27)).wrapping_mul(0x94d0_49bb_1331_11eb);
    x ^ (x >> 31)
}
