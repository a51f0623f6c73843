//! Settings that differ between two peers, come from a file, or leave UCX nothing to use.

use std::fs;
use std::net::SocketAddr;

use ucx_comm::{ErrorKind, SetBy, Transport};

use crate::common::{
    ANY_PORT, PROMPTLY, assert_echoes, assert_mentions, echo_server, print_warnings, reserve_port,
    round_trip, serve_echoes,
};
use crate::support::{KIB, Link, Role, eventually, run, within};

/// Connects twice, sends more than a queue holds, and tells the transport or the error.
fn client() -> Role<(Link, SocketAddr)> {
    Role::new(async |parent, (link, address): (Link, SocketAddr)| {
        print_warnings();
        let context = link.context();
        let _first = within(2 * PROMPTLY, context.connect(address)).await;
        match within(2 * PROMPTLY, context.connect(address)).await {
            Ok(endpoint) => {
                for seed in 0..300 {
                    round_trip(&endpoint, seed, &[4 * KIB]).await.unwrap();
                }
                assert_echoes(&endpoint).await;
                parent.tell(endpoint.transports().host().to_string());
            }
            Err(error) => parent.tell(error.to_string()),
        }
    })
}

#[test]
fn tcp_segments_of_another_size_are_refused_with_both_values() {
    let (server, client) = (echo_server(), client());
    run(async {
        let server = server.spawn((Link::SharedMemory, ANY_PORT));
        let address = server.hear().await;
        for (size, bytes) in [("8M", "8388608"), ("16k", "16384")] {
            let client = client.env("UCX_TCP_TX_SEG_SIZE", size).env("UCX_TCP_RX_SEG_SIZE", size);
            let error: String = client.spawn((Link::Tcp, address)).hear().await;
            let expected = format!("UCX_TCP_RX_SEG_SIZE is {bytes} bytes here and 65536 at");
            assert!(error.contains(&expected), "{error}");
            // They do not matter to a connection that leaves TCP.
            let moved = client.spawn((Link::SharedMemory, address));
            assert_eq!(moved.hear::<String>().await, "shared memory");
        }
        let same = client.env("UCX_TCP_RX_SEG_SIZE", "65536").spawn((Link::Tcp, address));
        assert_eq!(same.hear::<String>().await, "TCP");
    });
}

#[test]
fn a_switch_that_only_one_side_has_changed_is_named_and_harms_neither() {
    let client = client();
    let server = Role::new(async |parent, ()| {
        print_warnings();
        let listener = Link::Tcp.context().listen(ANY_PORT).await.unwrap();
        parent.tell(listener.local_addr());
        serve_echoes(listener).await
    });
    run(async {
        let server = server.spawn(());
        let address = server.hear().await;
        for (name, usual, other) in [
            ("UCX_PROTO_ENABLE", "y", "n"),
            ("UCX_CM_USE_ALL_DEVICES", "y", "n"),
            ("UCX_UNIFIED_MODE", "n", "y"),
        ] {
            let error: String = client.env(name, other).spawn((Link::Tcp, address)).hear().await;
            assert!(error.contains(&format!("{name} is {other} here and {usual} at")), "{error}");
            let both = format!("{name} is {usual} here and {other} at");
            eventually(|| server.output().contains(&both)).await;
        }
        assert_eq!(client.spawn((Link::Tcp, address)).hear::<String>().await, "TCP");
    });
}

#[test]
fn settings_that_shape_the_wire_but_need_no_agreement_work_from_either_side() {
    let (server, client) = (echo_server(), client());
    for (name, value) in [
        ("UCX_ADDRESS_VERSION", "v2"),
        ("UCX_SA_DATA_VERSION", "v1"),
        ("UCX_RNDV_SCHEME", "put_zcopy"),
        ("UCX_RNDV_THRESH", "inf"),
        ("UCX_TCP_TX_SEG_SIZE", "8k"),
        ("UCX_TCP_PUT_ENABLE", "n"),
    ] {
        for link in Link::all() {
            run(async {
                let pairs =
                    [(&server.env(name, value), &client), (&server, &client.env(name, value))];
                for (server, client) in pairs {
                    let server = server.spawn((link, ANY_PORT));
                    let told: String = client.spawn((link, server.hear().await)).hear().await;
                    assert!(["TCP", "shared memory"].contains(&&*told), "{name}: {told}");
                }
            });
        }
    }
}

#[test]
fn a_queue_size_in_one_sides_file_is_taken_by_both_unless_the_other_has_its_own() {
    let (server, client) = (echo_server(), client());
    run(async {
        let folder = tempfile::tempdir().unwrap();
        fs::write(folder.path().join("ucx.conf"), "UCX_MM_FIFO_SIZE=16\n").unwrap();
        let client = client.env("UCX_CONFIG_DIR", folder.path());

        let willing = server.spawn((Link::SharedMemory, ANY_PORT));
        let peer = client.spawn((Link::SharedMemory, willing.hear().await));
        assert_eq!(peer.hear::<String>().await, "shared memory");

        let decided = server.env("UCX_SYSV_FIFO_SIZE", "128").spawn((Link::SharedMemory, ANY_PORT));
        let peer = client.spawn((Link::SharedMemory, decided.hear().await));
        assert_eq!(peer.hear::<String>().await, "TCP");
        peer.join().await;
        assert_eq!(peer.output().matches("UCX_MM_FIFO_SIZE is 16 here and 128 there").count(), 1);
    });
}

#[test]
fn a_file_beats_the_library_and_loses_to_the_application() {
    let server = echo_server();
    let client = Role::new(async |_, address: SocketAddr| {
        let context =
            Link::SharedMemory.builder().ucx_option("MAX_RNDV_RAILS", "1").build().unwrap();
        let setting = |name| context.ucx().settings().iter().find(|one| one.name == name).unwrap();
        for (name, value) in [("TLS", "tcp"), ("RNDV_THRESH", "4096")] {
            assert_eq!((&*setting(name).value, setting(name).set_by), (value, SetBy::File));
            assert!(setting(name).file.as_ref().unwrap().ends_with("ucx.conf"));
        }
        assert_eq!(setting("MAX_RNDV_RAILS").set_by, SetBy::Application);
        assert_eq!(context.connect(address).await.unwrap().transports().host(), Transport::Tcp);
    });
    run(async {
        let folder = tempfile::tempdir().unwrap();
        let text = "UCX_TLS=tcp\nUCX_RNDV_THRESH=4096\nUCX_MAX_RNDV_RAILS=2\n\
                    [another machine]\nCPU vendor=Nobody\nUCX_TLS=rc\n";
        fs::write(folder.path().join("ucx.conf"), text).unwrap();
        let server = server.spawn((Link::SharedMemory, ANY_PORT));
        client.env("UCX_CONFIG_DIR", folder.path()).spawn(server.hear().await).join().await;
    });
}

#[test]
fn a_container_is_told_once_which_namespaces_to_share() {
    let (server, client) = (echo_server(), client());
    run(async {
        let server = server.spawn((Link::SharedMemory, ANY_PORT));
        let address = server.hear().await;
        for (flags, words) in [
            ("--ipc", ["another IPC namespace", "`--ipc=host`", "`hostIPC: true`"]),
            (
                "--pid --kill-child --mount-proc",
                ["another PID namespace", "`--pid=host`", "`hostPID: true`"],
            ),
        ] {
            let wrapper = ["unshare", "--map-current-user"].into_iter().chain(flags.split(' '));
            let peer = client.under(wrapper).spawn((Link::SharedMemory, address));
            assert_eq!(peer.hear::<String>().await, "TCP");
            peer.join().await;
            for words in words {
                assert_eq!(peer.output().matches(words).count(), 1, "{words}");
            }
        }
    });
}

#[test]
fn failure_detection_is_taken_from_a_client_that_has_it_and_named_to_one_that_lacks_it() {
    run(async {
        let [on, off] =
            [true, false].map(|on| Link::Tcp.builder().peer_failure_detection(on).build().unwrap());
        let listener = off.listen(ANY_PORT).await.unwrap();
        let address = listener.local_addr();
        tokio::spawn(serve_echoes(listener));
        assert_echoes(&on.connect(address).await.unwrap()).await;

        let listener = on.listen(ANY_PORT).await.unwrap();
        let error = within(PROMPTLY, off.connect(listener.local_addr())).await.unwrap_err();
        assert_mentions(&error, &["peer_failure_detection"]);
    });
}

#[test]
fn transports_that_this_host_lacks_are_named_at_the_start() {
    let starter = Role::new(async |_, allowed: String| {
        let error = Link::SharedMemory.builder().ucx_option("TLS", &allowed).build().unwrap_err();
        assert_eq!(error.kind(), ErrorKind::UcxUnavailable);
        assert_mentions(&error, &[&allowed, "no network transport", "allow `tcp`"]);
    });
    run(async {
        for allowed in ["rc,sm,self", "^tcp", "rc"] {
            starter.spawn(allowed.into()).join().await;
        }
    });
}

#[test]
fn a_setting_with_which_ucx_cannot_connect_is_named() {
    let (server, client) = (echo_server(), client());
    run(async {
        let server = server.spawn((Link::Tcp, ANY_PORT));
        let address = server.hear().await;
        for (name, value, words) in [
            ("UCX_SOCKADDR_TLS_PRIORITY", "sockcm", "UCX_SOCKADDR_TLS_PRIORITY is \"sockcm\""),
            ("UCX_TCP_CM_PRIV_DATA_LEN", "8", "UCX_TCP_CM_PRIV_DATA_LEN"),
            ("UCX_TCP_TX_SEG_SIZE", "1M", "TX segment size"),
        ] {
            let told: String = client.env(name, value).spawn((Link::Tcp, address)).hear().await;
            assert!(told.contains(words), "{told}");
        }
        let second = client.env("UCX_SOCKADDR_TLS_PRIORITY", "sockcm,tcp");
        assert_eq!(second.spawn((Link::Tcp, address)).hear::<String>().await, "TCP");
    });
}

#[test]
fn a_value_that_ucx_cannot_read_is_quoted_from_its_log() {
    let starter = Role::new(async |_, ()| {
        assert_mentions(&Link::Tcp.builder().build().unwrap_err(), &["RNDV_SCHEME", "sideways"]);
    });
    run(async { starter.env("UCX_RNDV_SCHEME", "sideways").spawn(()).join().await });
}

#[test]
fn a_port_range_with_no_free_port_is_named() {
    run(async {
        let (_reserved, taken) = reserve_port();
        let context = Link::Tcp.builder().port_range(taken.port()..=taken.port()).build().unwrap();
        let error = within(PROMPTLY, context.listen(ANY_PORT)).await.unwrap_err();
        assert_eq!(error.kind(), ErrorKind::AddressInUse);
        assert_mentions(&error, &["UCX_TCP_PORT_RANGE", &taken.port().to_string()]);
    });
}

#[test]
fn a_family_that_the_user_has_ruled_out_is_named_and_one_that_is_only_second_works() {
    let server = echo_server();
    run(async {
        let server = server.spawn((Link::Tcp, ANY_PORT));
        let address: SocketAddr = server.hear().await;
        let context = |families| Link::Tcp.builder().ucx_option("TCP_AF_PRIO", families).build();
        assert_echoes(&context("inet6,inet").unwrap().connect(address).await.unwrap()).await;
        let connecting = async { context("inet6")?.connect(address).await };
        assert_mentions(&connecting.await.unwrap_err(), &["UCX_TCP_AF_PRIO"]);
    });
}
