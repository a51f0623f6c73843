//! Dropping a listener while clients are on their way in.

use std::net::SocketAddr;
use std::time::Duration;

use futures::future::join_all;
use tokio::net::{TcpListener, TcpStream};
use ucx_comm::{Context, ErrorKind};

use crate::common::{
    ANY_PORT, PROMPTLY, assert_echoes, deadline, echo, echo_server, pause, reserve_port,
};
use crate::support::{Flavor, Link, Role, Runner, eventually, run, within};
use crate::usage::descriptors;

#[test]
fn a_request_that_comes_after_the_listener_has_gone_is_refused() {
    let server = Role::new(async |parent, address: SocketAddr| {
        let context = Link::Tcp.context();
        let listener = context.listen(address).await.unwrap();
        parent.tell(());
        tokio::spawn(echo(listener.accept().await.unwrap()));
        parent.hear::<()>().await;
        drop(listener);
        parent.meet().await;
    });
    run(async {
        let (_reserved, address) = reserve_port();
        let (server, context) = (server.spawn(address), Link::Tcp.context());
        server.hear::<()>().await;
        let accepted = context.connect(address).await.unwrap();
        assert_echoes(&accepted).await;
        let base = descriptors(server.id());

        // A relay connects for the client, and passes its request on only after the drop.
        let relay = TcpListener::bind(ANY_PORT).await.unwrap();
        let relayed = async {
            let (mut inbound, _) = relay.accept().await.unwrap();
            let mut outbound = TcpStream::connect(address).await.unwrap();
            eventually(|| descriptors(server.id()) > base).await;
            server.meet().await;
            let _ = tokio::io::copy_bidirectional(&mut inbound, &mut outbound).await;
        };
        let (late, ()) = tokio::join!(context.connect(relay.local_addr().unwrap()), relayed);
        assert_eq!(late.unwrap_err().kind(), ErrorKind::Unreachable);
        assert_echoes(&accepted).await;
        eventually(|| descriptors(server.id()) < base).await;
    });
}

#[test]
fn a_second_listener_on_a_port_leaves_the_first_ones_connections_alone() {
    let client = Role::new(async |parent, address: SocketAddr| {
        parent.meet().await;
        echo(Link::Tcp.context().connect(address).await.unwrap()).await;
    });
    run(async {
        let (_reserved, address) = reserve_port();
        let (client, first) = (client.spawn(address), Link::Tcp.context());
        let listener = first.listen(address).await.unwrap();
        client.meet().await;
        let endpoint = listener.accept().await.unwrap();
        drop(listener);
        drop(Link::Tcp.context().listen(address).await.unwrap());
        assert_echoes(&endpoint).await;
    });
}

#[test]
fn listeners_can_come_and_go_while_clients_connect() {
    come_and_go(Flavor::CurrentThread);
}

#[test]
fn listeners_can_come_and_go_while_other_workers_accept_their_clients() {
    come_and_go(Flavor::MultiThread);
}

fn come_and_go(flavor: Flavor) {
    const ROUNDS: u64 = 500;
    let clients = Role::new(async |parent, address: SocketAddr| {
        let context = Link::Tcp.context();
        for _ in 0..ROUNDS {
            parent.hear::<()>().await;
            parent.tell(());
            join_all([(); 4].map(|()| assert_is_turned_away(&context, address))).await;
            parent.tell(());
        }
    });
    let server = Role::on(flavor, async |parent, address: SocketAddr| {
        let context = Link::Tcp.context();
        for round in 0..ROUNDS {
            // The same port each time, which shows that the last listener has freed it.
            let listener = context.listen(address).await.unwrap();
            parent.meet().await;
            pause(Duration::from_micros(round % 50 * 10)).await;
            drop(listener);
            parent.hear::<()>().await;
        }
    });
    let echo = echo_server();
    Runner::new().deadline(3 * deadline()).run(async {
        let (_reserved, address) = reserve_port();
        let (server, clients) = (server.spawn(address), clients.spawn(address));
        for _ in 0..ROUNDS {
            server.hear::<()>().await;
            clients.meet().await;
            server.tell(());
            clients.hear::<()>().await;
            server.tell(());
        }
        tokio::join!(server.join(), clients.join());
        let successor = echo.spawn((Link::Tcp, address));
        let address: SocketAddr = successor.hear().await;
        assert_echoes(&Link::Tcp.context().connect(address).await.unwrap()).await;
    });
}

/// A client that finished its handshake in time is never accepted, and so is closed.
async fn assert_is_turned_away(context: &Context, address: SocketAddr) {
    let attempt = async { context.connect(address).await?.recv_message().await };
    let error = within(PROMPTLY, attempt).await.unwrap_err();
    let expected = [ErrorKind::Unreachable, ErrorKind::Closed, ErrorKind::ConnectionLost];
    assert!(expected.contains(&error.kind()), "{error:?}");
}
