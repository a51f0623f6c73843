//! Two hosts, played by two network namespaces with a cable between them.

use std::net::SocketAddr;
use std::time::Duration;

use futures::future::join_all;
use ucx_comm::{Context, ErrorKind, Tag, Transport};

use crate::common::{LARGE, PROMPTLY, assert_echoes, assert_mentions, round_trip, serve_echoes};
use crate::support::netns::{Hosts, await_link, ip};
use crate::support::{Link, Peer, Role, run, within};

#[test]
#[ignore = "needs root and ip"]
fn a_device_that_leads_nowhere_is_avoided_or_named() {
    let server = server();
    let client = Role::new(async |_, address: SocketAddr| {
        let builder = Context::builder().connect_timeout(PROMPTLY);
        match within(2 * PROMPTLY, builder.clone().build().unwrap().connect(address)).await {
            Ok(endpoint) => assert_echoes(&endpoint).await,
            Err(error) => assert_mentions(&error, &["UCX_NET_DEVICES", "deadend"]),
        }

        let context = builder.ucx_option("NET_DEVICES", "wire").build().unwrap();
        let endpoint = context.connect(address).await.unwrap();
        assert_eq!(endpoint.transports().host(), Transport::Tcp);
        round_trip(&endpoint, 1, &[8, LARGE]).await.unwrap();
        endpoint.close().await.unwrap();
    });
    run(async {
        let hosts = Hosts::new().with_dead_ends();
        let server = hosts.start(SERVER, &server, ());
        hosts.start(CLIENT, &client, server.hear().await).join().await;
    });
}

#[test]
#[ignore = "needs root, ip and nft"]
fn a_firewall_that_admits_only_the_listeners_port_is_a_time_out() {
    let server = server();
    let client = Role::new(async |_, address: SocketAddr| {
        let context = Context::builder().connect_timeout(Duration::from_secs(2)).build().unwrap();
        let error = within(2 * PROMPTLY, context.connect(address)).await.unwrap_err();
        assert_eq!(error.kind(), ErrorKind::TimedOut);
        assert_mentions(&error, &["port"]);
    });
    run(async {
        let hosts = Hosts::new();
        let server = hosts.start(SERVER, &server, ());
        let address: SocketAddr = server.hear().await;
        hosts.drop_all_packets();
        hosts.admit_port(address.port());
        hosts.start(CLIENT, &client, address).join().await;
    });
}

#[test]
#[ignore = "needs root and ip"]
fn ipv6_works_once_ucx_is_set_to_use_it() {
    let both = Role::new(async |_, ()| {
        let context = || Link::Tcp.builder().ucx_option("TCP_AF_PRIO", "inet6").build().unwrap();
        let listener = context().listen("[::1]:0").await.unwrap();
        let address = listener.local_addr();
        tokio::spawn(serve_echoes(listener));
        let endpoint = context().connect(address).await.unwrap();
        assert!(endpoint.peer_addr().is_ipv6());
        assert_echoes(&endpoint).await;
    });
    // A new namespace has `::1` even if the machine has switched it off.
    run(async {
        let hosts = Hosts::new();
        hosts.start(SERVER, &both, ()).join().await;
    });
}

#[test]
#[ignore = "needs root and ip"]
fn choosing_the_wrong_device_names_it_and_the_setting() {
    let server = server();
    let client = Role::new(async |_, address: SocketAddr| {
        let context = Context::builder().ucx_option("NET_DEVICES", "deadend").build().unwrap();
        let error = within(PROMPTLY, context.connect(address)).await.unwrap_err();
        assert_mentions(&error, &["NET_DEVICES", "deadend"]);
    });
    run(async {
        let hosts = Hosts::new().with_dead_ends();
        let server = hosts.start(SERVER, &server, ());
        hosts.start(CLIENT, &client, server.hear().await).join().await;
    });
}

#[test]
#[ignore = "needs root, ip and nft"]
fn a_cut_link_is_noticed_in_the_time_that_was_set() {
    cut_link(Some(Duration::from_secs(5)), Duration::from_secs(6));
}

#[test]
#[ignore = "needs root, ip and nft"]
fn a_cut_link_is_noticed_in_thirty_seconds_by_default() {
    cut_link(None, Duration::from_secs(30));
}

/// Cuts the link under an idle connection and a busy one, at the connecting and the accepting end.
fn cut_link(setting: Option<Duration>, noticed: Duration) {
    let end = Role::new(async |parent, (busy, address): (bool, Option<SocketAddr>)| {
        let builder = Context::builder();
        let context = setting.into_iter().fold(builder, |b, t| b.dead_peer_timeout(t)).build();
        let endpoint = match address {
            Some(address) => context.unwrap().connect(address).await,
            None => {
                let listener = context.unwrap().listen(SERVER_ADDRESS).await.unwrap();
                parent.tell(listener.local_addr());
                listener.accept().await
            }
        };
        let endpoint = endpoint.unwrap();
        let send = async { while busy && endpoint.send(Tag(1), vec![0; LARGE]).await.is_ok() {} };
        let receive = async {
            loop {
                if let Err(error) = endpoint.recv(Tag(1)).await {
                    break error;
                }
            }
        };
        parent.tell(());
        assert_eq!(tokio::join!(send, receive).1.kind(), ErrorKind::ConnectionLost);
        parent.tell(());
    });
    run(async {
        let hosts = Hosts::new();
        let mut ends = Vec::new();
        for busy in [false, true] {
            let server = hosts.start(SERVER, &end, (busy, None));
            let client = hosts.start(CLIENT, &end, (busy, Some(server.hear().await)));
            ends.extend([server, client]);
        }
        join_all(ends.iter().map(|end| end.hear::<()>())).await;
        hosts.drop_all_packets();
        within(noticed, join_all(ends.iter().map(|end| end.hear::<()>()))).await;
        join_all(ends.iter().map(Peer::join)).await;
    });
}

fn server() -> Role<()> {
    Role::new(async |parent, ()| {
        let context = Context::builder().build().unwrap();
        let listener = context.listen(SERVER_ADDRESS).await.unwrap();
        parent.tell(listener.local_addr());
        serve_echoes(listener).await
    })
}

const SERVER: usize = 0;
const CLIENT: usize = 1;
const SERVER_ADDRESS: &str = "192.0.2.1:0";

impl Hosts {
    /// Gives each host a device like `docker0`: both in one subnet, with nothing between them.
    fn with_dead_ends(self) -> Self {
        for (host, number) in self.0.iter().zip(1..) {
            ip(&format!("-n {host} link add deadend type veth peer name stub"));
            ip(&format!("-n {host} address add 198.51.100.{number}/24 dev deadend"));
            ip(&format!("-n {host} link set deadend up"));
            ip(&format!("-n {host} link set stub up"));
            await_link(host, "deadend");
        }
        self
    }

    fn start<A: serde::Serialize + serde::de::DeserializeOwned>(
        &self,
        host: usize,
        role: &Role<A>,
        argument: A,
    ) -> Peer {
        let role = role.env_remove("UCX_NET_DEVICES");
        role.under(["ip", "netns", "exec", &self.0[host]]).spawn(argument)
    }

    /// Drops packets as they arrive, so that no sender gets an error.
    fn drop_all_packets(&self) {
        for host in &self.0 {
            ip(&format!("netns exec {host} nft add table inet cut"));
            ip(&format!(
                "netns exec {host} nft add chain inet cut input \
                 {{ type filter hook input priority 0 ; policy drop ; }}"
            ));
        }
    }

    fn admit_port(&self, port: u16) {
        for (host, end) in self.0.iter().zip(["dport", "sport"]) {
            ip(&format!("netns exec {host} nft add rule inet cut input tcp {end} {port} accept"));
        }
    }
}
