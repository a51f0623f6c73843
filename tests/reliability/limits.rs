//! Past a limit comes a refusal that names the setting, and the connection carries on.
//!
//! The side with the limit runs under a cap on its memory, so it cannot have allocated first.

use std::net::SocketAddr;
use std::time::Duration;

use bytes::Bytes;
use futures::future::join_all;
use ucx_comm::{ContextBuilder, ErrorKind, Message, PoolOptions, Tag};

use crate::common::{
    ANY_PORT, PROMPTLY, assert_echoes, assert_mentions, echo, message, print_warnings, round_trip,
    verify,
};
use crate::support::{KIB, Link, MIB, Pair, Role, assert_pending, eventually, pair, run, within};
use crate::usage::cap_memory;

/// More than a capped process can allocate. Untouched, it costs the sender nothing.
const HUGE: usize = 1024 * MIB;

#[test]
fn a_header_that_is_too_large_is_refused() {
    assert_refused(
        |builder| builder,
        "max_header_size",
        || Message::from_raw_header(vec![0; HUGE]),
    );
}

#[test]
fn too_many_frames_are_refused() {
    assert_refused(
        |builder| builder.max_frames(100),
        "max_frames",
        || Message::new(&()).unwrap().with_frames(vec![Bytes::new(); 101]),
    );
}

#[test]
fn a_message_that_is_too_large_is_refused() {
    assert_refused(
        |builder| builder.max_message_size(HUGE - 1),
        "max_message_size",
        || Message::new(&()).unwrap().with_frames(vec![Bytes::from(vec![0; HUGE / 4]); 4]),
    );
}

/// Asserts that the sender learns of its peer's limit, having sent nothing.
fn assert_refused(limit: fn(ContextBuilder) -> ContextBuilder, name: &str, past: fn() -> Message) {
    Pair::new().configure_there(limit).run(
        async |here| {
            here.peer.meet().await;
            let error = within(PROMPTLY, here.endpoint.send_message(past())).await.unwrap_err();
            assert_eq!(error.kind(), ErrorKind::LimitExceeded);
            assert_mentions(&error, &[name]);
            assert_echoes(&here.endpoint).await;
            here.endpoint.close().await.unwrap();
        },
        async |there| {
            cap_memory();
            there.peer.meet().await;
            assert_eq!(echo(there.endpoint.clone()).await.kind(), ErrorKind::Closed);
        },
    );
}

#[test]
fn a_header_nested_too_deeply_does_not_overflow_the_stack() {
    const ARRAY_OF_ONE: u8 = 0x91;
    pair(
        async |here| {
            let nested = [vec![ARRAY_OF_ONE; 500_000], vec![0]].concat();
            here.endpoint.send_message(Message::from_raw_header(nested)).await.unwrap();
            assert_echoes(&here.endpoint).await;
            here.endpoint.close().await.unwrap();
        },
        async |there| {
            let nested = there.endpoint.recv_message().await.unwrap();
            let error = nested.header::<serde_json::Value>().unwrap_err();
            assert_mentions(&error, &["max_header_depth"]);
            echo(there.endpoint.clone()).await;
        },
    );
}

#[test]
fn the_defaults_admit_what_runtimes_really_send() {
    pair(
        async |here| {
            let nested = (0..32).fold(serde_json::json!(0), |inner, _| serde_json::json!([inner]));
            let header = (nested, "k".repeat(4 * MIB));
            let frames = vec![Bytes::from_static(b"frame"); 20_000];
            let message = Message::new(&header).unwrap().with_frames(frames);
            here.endpoint.send_message(message).await.unwrap();
        },
        async |there| {
            let message = there.endpoint.recv_message().await.unwrap();
            assert_eq!(message.header::<(serde_json::Value, &str)>().unwrap().1.len(), 4 * MIB);
            assert_eq!(message.frames().len(), 20_000);
        },
    );
}

#[test]
fn a_message_that_does_not_fit_in_memory_is_an_error_and_can_be_declined() {
    assert_out_of_memory(|builder| builder, HUGE);
}

#[test]
fn a_message_that_does_not_fit_in_the_pool_is_an_error_and_can_be_declined() {
    assert_out_of_memory(
        |builder| builder.host_pool(PoolOptions::new().max_size(8 * MIB)),
        9 * MIB,
    );
}

fn assert_out_of_memory(limit: fn(ContextBuilder) -> ContextBuilder, len: usize) {
    Pair::new().configure_there(limit).run(
        async |here| {
            here.peer.meet().await;
            let large = Message::new(&()).unwrap().with_frame(vec![0; len]);
            here.endpoint.send_message(large).await.unwrap();
            here.endpoint.send_message(message(1, &[MIB])).await.unwrap();
        },
        async |there| {
            cap_memory();
            there.peer.meet().await;
            let error = there.endpoint.recv_message().await.unwrap_err();
            assert_eq!(error.kind(), ErrorKind::OutOfMemory);
            let incoming = there.endpoint.recv_header().await.unwrap();
            assert_eq!(incoming.frames()[0].len(), len);
            incoming.decline();
            assert_eq!(verify(&there.endpoint.recv_message().await.unwrap()), 1);
        },
    );
}

#[test]
fn unread_data_on_many_channels_is_bounded_for_the_connection() {
    const LIMIT: usize = 4 * MIB;
    Pair::new().configure_there(|builder| builder.max_unread(LIMIT)).run(
        async |here| {
            here.peer.meet().await;
            let message = Message::new(&()).unwrap().with_frame(vec![0; 16 * KIB]);
            let flood = (0..64).map(async |_| {
                let channel = here.endpoint.open_channel(&()).await.unwrap();
                loop {
                    channel.send_message(message.clone()).await.unwrap();
                }
            });
            assert!(tokio::time::timeout(Duration::from_secs(1), join_all(flood)).await.is_err());
            let sent = here.endpoint.stats().sent.host_bytes as usize;
            assert!((1..=2 * LIMIT).contains(&sent), "sent {sent} bytes");
        },
        async |there| {
            cap_memory();
            there.peer.meet().await;
        },
    );
}

#[test]
fn a_tag_past_the_message_size_is_refused() {
    Pair::new().configure_there(|builder| builder.max_message_size(MIB)).run(
        async |here| {
            let error = here.endpoint.send(Tag(1), vec![0; MIB + 1]).await.map(drop).unwrap_err();
            assert_eq!(error.kind(), ErrorKind::LimitExceeded);
            here.endpoint.send(Tag(1), vec![0; MIB]).await.unwrap();
        },
        async |there| assert_eq!(there.endpoint.recv(Tag(1)).await.unwrap().len(), MIB),
    );
}

#[test]
fn connections_that_nobody_accepts_are_bounded() {
    const LIMIT: usize = 4;
    let server = Role::new(async |parent, ()| {
        print_warnings();
        let context = Link::Tcp.builder().max_pending_connections(LIMIT).build().unwrap();
        let listener = context.listen(ANY_PORT).await.unwrap();
        parent.tell(listener.local_addr());
        parent.hear::<()>().await;
        for _ in 0..LIMIT {
            tokio::spawn(echo(listener.accept().await.unwrap()));
        }
        assert_pending(listener.accept()).await;
        parent.tell(());
        echo(listener.accept().await.unwrap()).await;
        parent.hear().await
    });
    run(async {
        let server = server.spawn(());
        let address: SocketAddr = server.hear().await;
        let context = Link::Tcp.context();
        let mut waiting = Vec::new();
        for _ in 0..LIMIT {
            waiting.push(context.connect(address).await.unwrap());
        }
        let error = within(PROMPTLY, context.connect(address)).await.unwrap_err();
        assert_eq!(error.kind(), ErrorKind::Unreachable);
        assert_mentions(&error, &["max_pending_connections"]);
        eventually(|| server.output().contains("max_pending_connections")).await;

        server.meet().await;
        waiting.push(context.connect(address).await.unwrap());
        for endpoint in &waiting {
            round_trip(endpoint, 1, &[64]).await.unwrap();
        }
    });
}
