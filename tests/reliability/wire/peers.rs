//! Peers from a later release, and peers with bugs.

use std::net::SocketAddr;
use std::time::Duration;

use serde::{Deserialize, Serialize};
use ucx_comm::protocol::record::{Prefix, Record};
use ucx_comm::{ErrorKind, Tag};

use super::mock::Mock;
use crate::common::{ANY_PORT, PROMPTLY, assert_echoes, print_warnings, serve_echoes};
use crate::support::{Link, Role, eventually, run, within};
use crate::usage::cap_memory;

#[test]
fn an_older_or_newer_peer_gets_the_common_version() {
    let mock = mock();
    run(async {
        let listener = Link::Tcp.context().listen(ANY_PORT).await.unwrap();
        for newest in [1, 9] {
            let record = encode(Record::Tag { tag: 7, payload: b"hi" });
            let _mock = mock.spawn((listener.local_addr(), Script::Send(newest, vec![record])));
            let endpoint = listener.accept().await.unwrap();
            assert_eq!(endpoint.recv(Tag(7)).await.unwrap().as_host().unwrap(), "hi");
        }
    });
}

#[test]
fn a_peer_from_before_grants_is_not_asked_for_one() {
    let mock = mock();
    run(async {
        let context = Link::Tcp.context();
        let listener = context.listen(ANY_PORT).await.unwrap();
        let ticket = context.expose_read_only("text").unwrap().ticket();
        for newest in [1, 2, 3] {
            let _mock = mock.spawn((listener.local_addr(), Script::Send(newest, Vec::new())));
            let endpoint = listener.accept().await.unwrap();
            let error = endpoint.get(&ticket, .., vec![0; 4]).await.unwrap_err();
            assert_eq!(error.kind(), ErrorKind::Unsupported, "{error}");
            assert!(error.to_string().contains("upgrade") && !endpoint.is_closed());
        }
    });
}

#[test]
fn a_peer_with_no_common_version_is_refused_with_the_reason() {
    assert_turned_away(Script::SpeakOnlyLaterVersions, "wire versions 8 to 9");
}

#[test]
fn a_client_that_stays_silent_times_out_alone() {
    assert_turned_away(Script::StaySilent, "did not finish the handshake");
}

fn assert_turned_away(script: Script, warning: &str) {
    let mock = mock();
    let server = Role::new(async |parent, ()| {
        print_warnings();
        let context = Link::Tcp.builder().connect_timeout(Duration::from_secs(3)).build().unwrap();
        let listener = context.listen(ANY_PORT).await.unwrap();
        parent.tell(listener.local_addr());
        serve_echoes(listener).await
    });
    run(async {
        let server = server.spawn(());
        let address = server.hear().await;
        let mock = mock.spawn((address, script));
        mock.hear::<()>().await;
        let endpoint = Link::Tcp.context().connect(address).await.unwrap();
        eventually(|| server.output().contains(warning)).await;
        assert_echoes(&endpoint).await;
    });
}

#[test]
fn a_bad_record_fails_its_connection_and_allocates_nothing() {
    // A transfer number, two chunk sizes, flags, a header's length, and 2^32 - 1 frames.
    let endless = [0, 0, 0, 0, 20, 20, 0, 0, 0, 0, 0, 0xff, 0xff, 0xff, 0xff];
    let large = encode(Record::Tag { tag: 1, payload: &[0; 7_000] });
    let cases = [
        vec![vec![0xee]],
        vec![vec![1, 2, 3]],
        vec![encode(Record::First { len: u32::MAX, align: 0, bytes: b"x" })],
        vec![encode(Record::More { bytes: b"x" })],
        vec![encode(Record::Message { channel: 0, descriptor: &endless })],
        vec![encode(Record::Credit { flow: 0, window: u64::MAX, connection: u64::MAX })],
        // A batch that is cut short, and one within another.
        vec![encode(Record::Batch { records: &[9, 0, 1] })],
        vec![encode(Record::Batch { records: &[1, 0, 14] })],
        // More than its credit.
        vec![large; 3],
    ];

    let mock = mock();
    let server = Role::new(async |parent, cases: usize| {
        let context = Link::Tcp.builder().max_unread_per_channel(16_000).build().unwrap();
        let listener = context.listen(ANY_PORT).await.unwrap();
        cap_memory();
        parent.tell(listener.local_addr());
        for _ in 0..cases {
            let error = within(PROMPTLY, listener.accept().await.unwrap().closed()).await;
            eprintln!("{error}");
            assert!(matches!(error.kind(), ErrorKind::Protocol | ErrorKind::LimitExceeded));
            parent.tell(());
        }
        serve_echoes(listener).await
    });
    run(async {
        let server = server.spawn(cases.len());
        let address = server.hear().await;
        for records in cases {
            let _mock = mock.spawn((address, Script::Send(2, records)));
            server.hear::<()>().await;
        }
        assert_echoes(&Link::Tcp.context().connect(address).await.unwrap()).await;
    });
}

#[derive(Serialize, Deserialize)]
enum Script {
    StaySilent,
    SpeakOnlyLaterVersions,
    /// Speaks versions from 1 to this, and sends these records.
    Send(u16, Vec<Vec<u8>>),
}

/// Tells its parent once it has been greeted.
fn mock() -> Role<(SocketAddr, Script)> {
    let role = Role::new(async |parent, (address, script)| {
        let mock = Mock::connect(address);
        let connection = mock.read_greeting();
        parent.tell(());
        match script {
            Script::StaySilent => {}
            Script::SpeakOnlyLaterVersions => mock.offer_versions(8, 9),
            Script::Send(newest, records) => {
                mock.offer_versions(1, newest);
                mock.exchange(&[]);
                for (sequence, record) in (0..).zip(records) {
                    mock.send_record(
                        &[&Prefix { connection, sequence }.encode(), &*record].concat(),
                    );
                }
            }
        }
        mock.linger()
    });
    role.env("UCX_TLS", "tcp").env("UCX_NET_DEVICES", "lo")
}

fn encode(record: Record<'_>) -> Vec<u8> {
    let mut bytes = Vec::new();
    record.encode(&mut bytes);
    bytes
}
