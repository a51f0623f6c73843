//! Mistakes get a typed error, and leave the connection usable.

use std::io;

use serde::{Serialize, Serializer};

use super::*;

#[test]
fn a_buffer_too_small_comes_back_and_the_data_waits() {
    pair(
        async |Side { endpoint, .. }| {
            for len in PATHS {
                let error = endpoint.recv_into(TAG, vec![0xee; len - 1]).await.unwrap_err();
                let sizes = [&*len.to_string(), &*(len - 1).to_string()];
                assert_error(error.error(), ErrorKind::BufferTooSmall, &sizes);
                assert!(error.into_buffer().unwrap() == vec![0xee; len - 1]);
                assert_frame(&endpoint.recv(TAG).await.unwrap(), 1, len);
            }
        },
        async |Side { endpoint, .. }| {
            for len in PATHS {
                endpoint.send(TAG, pattern(1, len)).await.unwrap();
            }
        },
    );
}

#[test]
fn a_vecs_spare_capacity_is_not_room() {
    pair(
        async |here| {
            let error = here.endpoint.recv_into(TAG, Vec::with_capacity(100)).await.unwrap_err();
            assert_eq!(error.kind(), ErrorKind::BufferTooSmall);
        },
        async |there| drop(there.endpoint.send(TAG, pattern(1, 10)).await.unwrap()),
    );
}

#[test]
fn a_header_that_does_not_decode_leaves_its_message_whole() {
    pair(
        async |Side { endpoint, .. }| {
            let wrong_type = endpoint.recv_message().await.unwrap();
            assert_error(
                &wrong_type.header::<String>().unwrap_err(),
                ErrorKind::Header,
                &["header"],
            );
            assert_message(&wrong_type, 1, &PATHS);
            for _ in 0..3 {
                let broken = endpoint.recv_message().await.unwrap();
                assert_eq!(broken.header::<Vec<u64>>().unwrap_err().kind(), ErrorKind::Header);
            }
            assert_usable(endpoint).await;
        },
        async |Side { endpoint, .. }| {
            endpoint.send_message(message(1, &PATHS)).await.unwrap();
            // Nothing, a byte that msgpack never uses, and an array that claims 4 billion items.
            for header in [&b""[..], b"\xc1", b"\xdd\xff\xff\xff\xff"] {
                endpoint.send_message(Message::from_raw_header(header)).await.unwrap();
            }
            assert_usable(endpoint).await;
        },
    );
}

#[test]
fn a_header_that_does_not_encode_is_an_error() {
    struct Stubborn;
    impl Serialize for Stubborn {
        fn serialize<S: Serializer>(&self, _: S) -> Result<S::Ok, S::Error> {
            Err(serde::ser::Error::custom("not today"))
        }
    }
    assert_error(&Message::new(&Stubborn).unwrap_err(), ErrorKind::Header, &["not today"]);
}

#[test]
fn what_is_past_the_receivers_limits_is_refused_by_name() {
    Pair::new()
        .configure_there(|b| b.max_frames(4).max_header_size(100).max_message_size(MIB))
        .run(
            async |Side { endpoint, .. }| {
                for (message, limit) in [
                    (message(1, &[1; 5]), "max_frames"),
                    (Message::from_raw_header(vec![0; 101]), "max_header_size"),
                    (message(1, &[MIB / 2, MIB / 2 + 1]), "max_message_size"),
                ] {
                    let error = endpoint.send_message(message).await.unwrap_err();
                    assert_error(&error, ErrorKind::LimitExceeded, &[limit]);
                }
                let error = endpoint.send(TAG, pattern(1, MIB + 1)).await.unwrap_err();
                assert_error(error.error(), ErrorKind::LimitExceeded, &["max_message_size"]);
                assert_pattern(&error.into_buffer().unwrap(), 1, MIB + 1);
                endpoint.send_message(message(2, &[1; 4])).await.unwrap();
                assert_usable(endpoint).await;
            },
            async |Side { endpoint, .. }| {
                assert_message(&endpoint.recv_message().await.unwrap(), 2, &[1; 4]);
                assert_usable(endpoint).await;
            },
        );
}

#[test]
fn ucxx_calls_are_refused_with_a_rust_peer() {
    pair(
        async |here| {
            assert_error(&here.endpoint.ucxx().unwrap_err(), ErrorKind::Unsupported, &["Python"]);
        },
        async |there| assert!(there.endpoint.ucxx().is_err()),
    );
}

#[test]
fn an_error_converts_to_io_error_and_back() {
    run(async {
        let context = Link::Tcp.context();
        let listener = context.listen(LOOPBACK).await.unwrap();
        let error = context.listen(listener.local_addr()).await.unwrap_err();
        assert_error(&error, ErrorKind::AddressInUse, &[&listener.local_addr().to_string()]);

        let error = io::Error::from(error);
        assert_eq!(error.kind(), io::ErrorKind::AddrInUse);
        assert_eq!(error.downcast::<Error>().unwrap().kind(), ErrorKind::AddressInUse);
    });
}

#[test]
fn an_errors_source_is_that_of_the_system_or_the_codec() {
    use std::error::Error as _;
    let error = Message::new("text").unwrap().header::<u32>().unwrap_err();
    assert!(error.source().unwrap().is::<rmp_serde::decode::Error>());
    let error = run(async { Link::Tcp.context().connect("no port").await.unwrap_err() });
    assert!(error.source().unwrap().is::<std::io::Error>());
    assert!(Error::new(ErrorKind::Other, "mine").source().is_none());
}

#[test]
fn a_wrong_interface_or_port_range_is_refused_by_name() {
    run(async {
        let error = Context::builder().interface("nope0").build().unwrap_err();
        assert_error(&error, ErrorKind::InvalidInput, &["`interface`", "nope0", "lo"]);
        let backwards = std::ops::RangeInclusive::new(41_010, 41_000);
        let error = Context::builder().port_range(backwards).build().unwrap_err();
        assert_error(&error, ErrorKind::InvalidInput, &["port_range", "empty"]);
    });
}
