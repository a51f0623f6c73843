//! Two hosts, played by two network namespaces with a cable between them.

mod addresses;
mod blocked;

use std::net::SocketAddr;
use std::time::Duration;

use futures::future::join_all;
use ucx_comm::{Context, ErrorKind, Tag};

use crate::common::{LARGE, PROMPTLY, assert_mentions, round_trip, serve_echoes};
use crate::support::netns::{Hosts, await_link, ip};
use crate::support::{MIB, Peer, Role, run, within};

#[test]
#[ignore = "needs root and ip"]
fn a_device_that_leads_nowhere_is_not_used() {
    let (server, client) = (server(), client());
    run(async {
        let hosts = Hosts::new().with_dead_ends();
        let server = hosts.start(SERVER, &server, SERVER_ADDRESS.into());
        let client = hosts.start(CLIENT, &client, server.hear().await);
        assert_eq!(client.hear::<String>().await, "tcp/wire");
    });
}

#[test]
#[ignore = "needs root and ip"]
fn choosing_the_wrong_device_names_it_and_the_setting() {
    let server = server();
    let client = Role::new(async |_, address: SocketAddr| {
        let context = Context::builder().interface("deadend").build().unwrap();
        let error = within(PROMPTLY, context.connect(address)).await.unwrap_err();
        assert_mentions(&error, &["NET_DEVICES", "deadend"]);
    });
    run(async {
        let hosts = Hosts::new().with_dead_ends();
        let server = hosts.start(SERVER, &server, SERVER_ADDRESS.into());
        hosts.start(CLIENT, &client, server.hear().await).join().await;
    });
}

#[test]
#[ignore = "needs root and ip"]
fn a_client_is_told_that_the_listener_is_confined_to_another_interface() {
    let (client, refused) = (client(), refused_client());
    let server = Role::new(async |parent, interface: String| {
        let context = Context::builder().interface(interface).build().unwrap();
        let listener = context.listen("0.0.0.0:0").await.unwrap();
        parent.tell(SocketAddr::from(([192, 0, 2, 1], listener.local_addr().port())));
        serve_echoes(listener).await
    });
    run(async {
        let hosts = Hosts::new().with_dead_ends();
        let here = hosts.start(SERVER, &server, "wire".into());
        let client = hosts.start(CLIENT, &client, here.hear().await);
        assert_eq!(client.hear::<String>().await, "tcp/wire");

        let elsewhere = hosts.start(SERVER, &server, "deadend".into());
        let error: String = hosts.start(CLIENT, &refused, elsewhere.hear().await).hear().await;
        assert!(error.contains("its UCX_NET_DEVICES"), "{error}");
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

/// Exchanges small and large messages with a [`server`], and tells its lanes.
fn client() -> Role<SocketAddr> {
    Role::new(async |parent, address: SocketAddr| {
        let endpoint = Context::new().unwrap().connect(address).await.unwrap();
        round_trip(&endpoint, 1, &[8, 4 * MIB]).await.unwrap();
        endpoint.close().await.unwrap();
        parent.tell(endpoint.transports().lanes().join(","));
    })
}

/// Fails to connect, well before `connect_timeout`, and tells the error.
fn refused_client() -> Role<SocketAddr> {
    Role::new(async |parent, address: SocketAddr| {
        let connecting = async { Context::new()?.connect(address).await };
        parent.tell(within(3 * PROMPTLY, connecting).await.unwrap_err().to_string());
    })
}

fn server() -> Role<String> {
    Role::new(async |parent, address: String| {
        let context = Context::builder().build().unwrap();
        let listener = context.listen(address).await.unwrap();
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

    /// Admits connections to `ports` on either host, and their replies.
    fn admit_ports(&self, ports: &str) {
        for host in &self.0 {
            for end in ["dport", "sport"] {
                ip(&format!(
                    "netns exec {host} nft add rule inet cut input tcp {end} {ports} accept"
                ));
            }
        }
    }
}
