//! The listener answers, but something is in the way of UCX's second connection.

use std::net::SocketAddr;

use futures::future::join_all;

use super::{CLIENT, SERVER, SERVER_ADDRESS, client, refused_client, server};
use crate::support::netns::{Hosts, ip};
use crate::support::run;

const RANGE: (&str, &str) = ("UCX_TCP_PORT_RANGE", "30000-30003");

#[test]
#[ignore = "needs root, ip and nft"]
fn a_firewall_is_named_with_the_port_that_it_closes_whichever_side_dials() {
    let server = server().env(RANGE.0, RANGE.1);
    let refused = refused_client().env(RANGE.0, RANGE.1);
    // The lower address dials the higher.
    let ways = [(0, "192.0.2.1:0", "it has not reached"), (1, "192.0.2.2:0", "cannot reach")];
    run(join_all(ways.map(async |(listens, address, words)| {
        let hosts = Hosts::new();
        let server = hosts.start(listens, &server, address.into());
        let address: SocketAddr = server.hear().await;
        hosts.drop_all_packets();
        hosts.admit_ports(&address.port().to_string());
        let error: String = hosts.start(1 - listens, &refused, address).hear().await;
        assert!(error.contains(&format!("{words} 192.0.2.2:30000")), "{error}");
        assert!(error.contains("firewall") && error.contains(RANGE.0), "{error}");
    })));
}

#[test]
#[ignore = "needs root, ip and nft"]
fn opening_the_port_range_is_enough() {
    let (server, client) = (server().env(RANGE.0, RANGE.1), client().env(RANGE.0, RANGE.1));
    run(async {
        let hosts = Hosts::new();
        let server = hosts.start(SERVER, &server, SERVER_ADDRESS.into());
        let address: SocketAddr = server.hear().await;
        hosts.drop_all_packets();
        hosts.admit_ports(&address.port().to_string());
        hosts.admit_ports(RANGE.1);
        assert_eq!(hosts.start(CLIENT, &client, address).hear::<String>().await, "tcp/wire");
    });
}

#[test]
#[ignore = "needs root, ip and nft"]
fn a_translated_address_is_named_as_a_cause() {
    let (server, refused) = (server(), refused_client());
    run(async {
        let hosts = Hosts::new();
        // The server sees the client at another address, where only replies get through.
        let host = &hosts.0[CLIENT];
        ip(&format!("-n {host} address add 192.0.2.3/24 dev wire"));
        for command in [
            "add table ip router",
            "add chain ip router out { type nat hook postrouting priority 100 ; }",
            "add rule ip router out oifname wire snat to 192.0.2.3",
        ] {
            ip(&format!("netns exec {host} nft {command}"));
        }
        let server = hosts.start(SERVER, &server, SERVER_ADDRESS.into());
        let error: String = hosts.start(CLIENT, &refused, server.hear().await).hear().await;
        assert!(error.contains("NAT"), "{error}");
    });
}
