//! Hosts whose addresses are not where UCX expects them.

use std::net::SocketAddr;

use ucx_comm::{Context, ErrorKind};

use super::{CLIENT, SERVER, SERVER_ADDRESS, client, refused_client, server};
use crate::common::{assert_echoes, assert_mentions, serve_echoes};
use crate::support::netns::{Hosts, await_link, ip};
use crate::support::{Role, run};

#[test]
#[ignore = "needs root and ip"]
fn an_address_on_a_bridge_works_unless_the_user_rules_bridges_out() {
    let (server, client, refused) = (server(), client(), refused_client());
    run(async {
        let hosts = Hosts::new();
        for (host, number) in hosts.0.iter().zip(1..) {
            ip(&format!("-n {host} address flush dev wire"));
            ip(&format!("-n {host} link add switch up type bridge"));
            ip(&format!("-n {host} link set wire master switch"));
            ip(&format!("-n {host} address add 192.0.2.{number}/24 dev switch"));
            await_link(host, "switch");
        }
        let server = hosts.start(SERVER, &server, SERVER_ADDRESS.into());
        let address = server.hear().await;
        assert_eq!(hosts.start(CLIENT, &client, address).hear::<String>().await, "tcp/switch");

        let refused = hosts.start(CLIENT, &refused.env("UCX_TCP_BRIDGE_ENABLE", "n"), address);
        assert!(refused.hear::<String>().await.contains("UCX_TCP_BRIDGE_ENABLE"));
    });
}

#[test]
#[ignore = "needs root and ip"]
fn a_wildcard_listener_serves_any_of_many_interfaces_and_one_that_comes_later() {
    let (server, client) = (server(), client());
    run(async {
        let hosts = Hosts::new();
        let [first, second] = &hosts.0;
        for number in 0..70 {
            ip(&format!("-n {first} link add pod{number} up type veth peer name end{number}"));
            ip(&format!("-n {first} link set end{number} up"));
            ip(&format!("-n {first} address add 198.18.{number}.1/24 dev pod{number}"));
            ip(&format!("-n {first} address add 198.19.{number}.1/24 dev end{number}"));
        }
        await_link(first, "end69");
        let server = hosts.start(SERVER, &server, "0.0.0.0:0".into());
        let port = server.hear::<SocketAddr>().await.port();

        ip(&format!("-n {first} link add late up type veth peer name late netns {second}"));
        ip(&format!("-n {second} link set late up"));
        for (host, number) in hosts.0.iter().zip(1..) {
            ip(&format!("-n {host} address add 198.51.100.{number}/24 dev late"));
            await_link(host, "late");
        }
        for (host, address, lane) in [
            (CLIENT, [192, 0, 2, 1], "tcp/wire"),
            (CLIENT, [198, 51, 100, 1], "tcp/late"),
            (SERVER, [198, 18, 69, 1], "sysv/memory"),
            (SERVER, [127, 0, 1, 1], "sysv/memory"),
        ] {
            let client = hosts.start(host, &client, (address, port).into());
            assert_eq!(client.hear::<String>().await, lane);
        }
    });
}

#[test]
#[ignore = "needs root and ip"]
fn one_context_serves_ipv4_and_ipv6() {
    let client = client();
    let server = Role::new(async |parent, ()| {
        let context = Context::new().unwrap();
        for address in [SERVER_ADDRESS, "[2001:db8::1]:0"] {
            let listener = context.listen(address).await.unwrap();
            parent.tell(listener.local_addr());
            tokio::spawn(serve_echoes(listener));
        }
        let listener = context.listen("[::1]:0").await.unwrap();
        let address = listener.local_addr();
        tokio::spawn(serve_echoes(listener));
        assert_echoes(&context.connect(address).await.unwrap()).await;
        parent.meet().await;
    });
    run(async {
        let hosts = Hosts::new();
        for (host, number) in hosts.0.iter().zip(1..) {
            ip(&format!("-n {host} address add 2001:db8::{number}/64 dev wire nodad"));
        }
        let server = hosts.start(SERVER, &server, ());
        for _ in 0..2 {
            let client = hosts.start(CLIENT, &client, server.hear().await);
            assert_eq!(client.hear::<String>().await, "tcp/wire");
        }
        server.meet().await;
    });
}

#[test]
#[ignore = "needs root and ip"]
fn an_interfaces_second_address_is_named_as_the_cause() {
    let (server, refused) = (server(), refused_client());
    run(async {
        let hosts = Hosts::new();
        ip(&format!("-n {} address add 198.51.100.1/24 dev wire", hosts.0[SERVER]));
        ip(&format!("-n {} address add 198.51.100.2/24 dev wire", hosts.0[CLIENT]));
        let server = hosts.start(SERVER, &server, "198.51.100.1:0".into());
        let error: String = hosts.start(CLIENT, &refused, server.hear().await).hear().await;
        assert!(error.contains("only on the first; use 192.0.2.2"), "{error}");
    });
}

#[test]
#[ignore = "needs root and ip"]
fn an_address_with_no_route_is_refused_at_once() {
    let client = Role::new(async |_, ()| {
        let error = Context::new().unwrap().connect("198.51.100.1:1").await.unwrap_err();
        assert_eq!(error.kind(), ErrorKind::Unreachable);
        assert_mentions(&error, &["198.51.100.1:1", "ip route"]);
    });
    run(async { Hosts::new().start(CLIENT, &client, ()).join().await });
}
