//! Ways to name a peer.

use std::net::{Ipv4Addr, TcpListener};

use ucx_comm::{Address, default_ip};

use super::*;

#[test]
fn addresses_parse_with_or_without_a_scheme() {
    for bare in ["127.0.0.1:8786", "[::1]:1", "node-1.cluster:65535"] {
        for scheme in ["", "ucx://", "ucxx://"] {
            let address: Address = format!("{scheme}{bare}").parse().unwrap();
            assert_eq!(address.as_str(), bare);
            assert_eq!(address.to_string(), format!("ucx://{bare}"));
        }
    }
}

#[test]
fn a_malformed_address_is_quoted_in_its_error() {
    for text in ["", "ucx://", "host", "host:", "host:65536", "host:http", "tcp://host:1"] {
        assert_error(&text.parse::<Address>().unwrap_err(), ErrorKind::InvalidAddress, &[text]);
    }
}

#[test]
fn connect_takes_every_form_of_address() {
    pair(
        async |Side { context, peer, .. }| {
            let listener = context.listen((Ipv4Addr::LOCALHOST, 0)).await.unwrap();
            assert_ne!(listener.local_addr().port(), 0);
            peer.tell(listener.local_addr().port());
            for _ in 0..6 {
                assert_usable(&listener.accept().await.unwrap()).await;
            }
        },
        async |Side { context, peer, .. }| {
            let port: u16 = peer.hear().await;
            let dask: Address = format!("ucx://127.0.0.1:{port}").parse().unwrap();
            assert_usable(&context.connect((Ipv4Addr::LOCALHOST, port)).await.unwrap()).await;
            assert_usable(&context.connect(("127.0.0.1", port)).await.unwrap()).await;
            assert_usable(&context.connect(format!("localhost:{port}")).await.unwrap()).await;
            assert_usable(&context.connect(dask.as_str()).await.unwrap()).await;
            assert_usable(&context.connect(&dask).await.unwrap()).await;
            assert_usable(&context.connect(dask).await.unwrap()).await;
        },
    );
}

#[test]
fn an_address_without_a_usable_port_is_refused() {
    run(async {
        let context = Link::Tcp.context();
        for text in ["", "127.0.0.1", "127.0.0.1:99999"] {
            assert_eq!(context.listen(text).await.unwrap_err().kind(), ErrorKind::InvalidAddress);
            assert_eq!(context.connect(text).await.unwrap_err().kind(), ErrorKind::InvalidAddress);
        }
    });
}

#[test]
fn connecting_where_nothing_listens_names_the_address() {
    run(async {
        // A bound socket keeps the port from other tests, and refuses connections.
        let socket = tokio::net::TcpSocket::new_v4().unwrap();
        socket.bind(LOOPBACK.parse().unwrap()).unwrap();
        let address = socket.local_addr().unwrap();
        let error = Link::Tcp.context().connect(address).await.unwrap_err();
        assert_error(&error, ErrorKind::Unreachable, &[&address.to_string()]);
    });
}

#[test]
fn connecting_to_a_silent_server_times_out() {
    run(async {
        let silent = TcpListener::bind(LOOPBACK).unwrap();
        let context = Link::Tcp.builder().connect_timeout(Duration::from_millis(300)).build();
        let error = context.unwrap().connect(silent.local_addr().unwrap()).await.unwrap_err();
        assert_error(&error, ErrorKind::TimedOut, &["connect_timeout"]);
    });
}

#[test]
fn the_default_ip_is_that_of_the_named_interface() {
    let asker = Role::new(async |parent, ()| parent.tell(default_ip().map_err(|e| e.to_string())));
    run(async {
        let ask = async |name| -> Result<Ipv4Addr, String> {
            asker.env("UCXPY_IFNAME", name).spawn(()).hear().await
        };
        assert_eq!(ask("lo").await, Ok(Ipv4Addr::LOCALHOST));
        let error = ask("nowhere0").await.unwrap_err();
        assert!(error.contains("UCXPY_IFNAME") && error.contains("nowhere0"), "{error}");
    });
}
