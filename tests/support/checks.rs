//! Assertions about errors and connections.

use ucx_comm::{Endpoint, Error, ErrorKind, Tag};

use super::{MIB, assert_pattern, pattern};

/// Asserts an error's kind, and that its message has each of `words`.
#[track_caller]
pub fn assert_error(error: &Error, kind: ErrorKind, words: &[&str]) {
    assert_eq!(error.kind(), kind, "{error}");
    for word in words {
        assert!(error.to_string().contains(word), "no `{word}` in: {error}");
    }
}

/// Shows that a connection still carries data both ways. Both ends call it.
pub async fn assert_usable(endpoint: &Endpoint) {
    const CHECK: Tag = Tag(0xc4ec);
    let (sent, received) =
        tokio::join!(endpoint.send(CHECK, pattern(99, MIB)), endpoint.recv(CHECK));
    sent.unwrap();
    assert_pattern(received.unwrap().as_host().unwrap(), 99, MIB);
}
