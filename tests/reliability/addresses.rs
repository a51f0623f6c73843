//! Binding, rebinding, and addresses that lead nowhere.

use std::fs;
use std::net::SocketAddr;

use ucx_comm::ErrorKind;

use crate::common::{
    ANY_PORT, PROMPTLY, assert_echoes, assert_mentions, connect_to_new, echo_server, reserve_port,
    serve_echoes,
};
use crate::support::{Link, Role, run, within};

#[test]
fn a_killed_servers_port_can_be_bound_again_at_once() {
    let server = echo_server();
    run(async {
        let context = Link::Tcp.context();
        let (_reserved, address) = reserve_port();
        let first = server.spawn((Link::Tcp, address));
        let endpoint = context.connect(first.hear::<SocketAddr>().await).await.unwrap();
        assert_echoes(&endpoint).await;
        first.kill().await;

        let listener = context.listen(endpoint.peer_addr()).await.unwrap();
        assert_eq!(listener.local_addr(), endpoint.peer_addr());
    });
}

#[test]
fn a_live_servers_port_is_in_use() {
    let server = echo_server();
    run(async {
        let context = Link::Tcp.context();
        let (_server, endpoint) = connect_to_new(&server, Link::Tcp, &context).await;
        let error = context.listen(endpoint.peer_addr()).await.unwrap_err();
        assert_eq!(error.kind(), ErrorKind::AddressInUse);
        assert_mentions(&error, &[&endpoint.peer_addr().to_string()]);
        assert_echoes(&endpoint).await;
    });
}

#[test]
fn connecting_to_a_listener_that_was_just_dropped_fails_promptly() {
    run(async {
        let context = Link::Tcp.context();
        let (_reserved, address) = reserve_port();
        drop(context.listen(address).await.unwrap());
        let error = within(PROMPTLY, context.connect(address)).await.unwrap_err();
        assert_eq!(error.kind(), ErrorKind::Unreachable);
        assert_mentions(&error, &[&address.to_string()]);
    });
}

#[test]
fn a_listener_binds_only_the_address_that_was_asked_for() {
    run(async {
        let listener = Link::Tcp.context().listen(ANY_PORT).await.unwrap();
        let address = listener.local_addr();
        assert_eq!(address.ip(), ANY_PORT.ip());

        const LISTENING: &str = "0A";
        let port = format!(":{:04X}", address.port());
        let tables = ["tcp", "tcp6"].map(|name| fs::read_to_string(format!("/proc/net/{name}")));
        let rows = tables.iter().flatten().flat_map(|table| table.lines());
        let bound: Vec<_> = rows
            .map(|row| row.split_whitespace().collect::<Vec<_>>())
            .filter(|row| row[1].ends_with(&port) && row[3] == LISTENING)
            .map(|row| row[1])
            .collect();
        assert_eq!(bound, [format!("0100007F{port}")]);
    });
}

#[test]
fn a_host_name_works_on_both_sides() {
    let server = Role::new(async |parent, link: Link| {
        let listener = link.context().listen("localhost:0").await.unwrap();
        parent.tell(listener.local_addr().port());
        serve_echoes(listener).await
    });
    for link in Link::all() {
        run(async {
            let server = server.spawn(link);
            let address = ("localhost", server.hear::<u16>().await);
            assert_echoes(&link.context().connect(address).await.unwrap()).await;
        });
    }
}

#[test]
fn other_spellings_of_the_loopback_address_work() {
    run(async {
        let context = Link::Tcp.context();
        let listener = context.listen("127.0.1.1:0").await.unwrap();
        let port = listener.local_addr().port();
        tokio::spawn(serve_echoes(listener));
        for host in ["127.0.1.1", "127.0.0.1", "::ffff:127.0.0.1"] {
            assert_echoes(&context.connect((host, port)).await.unwrap()).await;
        }
    });
}

#[test]
fn a_device_that_does_not_exist_is_named_with_its_setting() {
    let server = echo_server();
    let client = Role::new(async |_, address: SocketAddr| {
        let connect = async { Link::Tcp.builder().build()?.connect(address).await };
        let error = within(PROMPTLY, connect).await.unwrap_err();
        assert_mentions(&error, &["UCX_NET_DEVICES", "absent0"]);
    });
    run(async {
        let server = server.spawn((Link::Tcp, ANY_PORT));
        client.env("UCX_NET_DEVICES", "absent0").spawn(server.hear().await).join().await;
    });
}
