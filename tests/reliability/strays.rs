//! Programs that reach a UCX port by mistake, and UCX clients that reach another program's.

use std::net::SocketAddr;
use std::time::Duration;

use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpListener, TcpStream};
use tokio::time::sleep;
use ucx_comm::ErrorKind;

use crate::common::{ANY_PORT, PROMPTLY, assert_echoes, echo_server, serve_echoes};
use crate::support::{Link, Role, eventually, run, within};
use crate::usage::{core_share, descriptors};

const HEALTH_CHECK: &str = "GET /healthz HTTP/1.1\r\nHost: localhost\r\nUser-Agent: probe\r\n\r\n";

#[test]
fn health_checks_do_not_harm_a_listener() {
    let server = echo_server();
    run(async {
        let server = server.spawn((Link::Tcp, ANY_PORT));
        let address: SocketAddr = server.hear().await;
        let context = Link::Tcp.context();
        let earlier = context.connect(address).await.unwrap();
        assert_echoes(&earlier).await;
        let base = descriptors(server.id());

        for request in ["", HEALTH_CHECK].repeat(25) {
            let mut stream = TcpStream::connect(address).await.unwrap();
            stream.write_all(request.as_bytes()).await.unwrap();
        }
        assert_echoes(&earlier).await;
        let later = context.connect(address).await.unwrap();
        assert_echoes(&later).await;
        later.close().await.unwrap();
        eventually(|| descriptors(server.id()) <= base).await;
    });
}

#[test]
fn a_long_http_request_does_not_keep_a_listener_busy() {
    let server = Role::new(async |parent, ()| {
        let listener = Link::Tcp.context().listen(ANY_PORT).await.unwrap();
        parent.tell(listener.local_addr());
        tokio::spawn(serve_echoes(listener));
        parent.hear::<()>().await;
        parent.tell(core_share(sleep(Duration::from_secs(1))).await);
        parent.hear().await
    });
    run(async {
        let server = server.spawn(());
        let address: SocketAddr = server.hear().await;
        let request = format!("GET / HTTP/1.1\r\nCookie: {}\r\n\r\n", "a".repeat(8_000));
        let mut stream = TcpStream::connect(address).await.unwrap();
        stream.write_all(request.as_bytes()).await.unwrap();
        let endpoint = Link::Tcp.context().connect(address).await.unwrap();
        assert_echoes(&endpoint).await;

        server.tell(());
        let share: f64 = server.hear().await;
        assert!(share < 0.05, "used {:.0}% of a core", 100.0 * share);
        assert_echoes(&endpoint).await;
    });
}

#[test]
fn connecting_to_a_server_that_says_nothing_times_out() {
    const LIMIT: Duration = Duration::from_millis(500);
    run(async {
        let silent = TcpListener::bind(ANY_PORT).await.unwrap();
        let context = Link::Tcp.builder().connect_timeout(LIMIT).build().unwrap();
        let connect = context.connect(silent.local_addr().unwrap());
        assert_eq!(within(PROMPTLY, connect).await.unwrap_err().kind(), ErrorKind::TimedOut);
    });
}

#[test]
fn connecting_to_an_http_server_fails() {
    let client = Role::new(async |_, address: SocketAddr| {
        let error = within(PROMPTLY, Link::Tcp.context().connect(address)).await.unwrap_err();
        assert_eq!(error.kind(), ErrorKind::Unreachable);
    });
    run(async {
        let server = TcpListener::bind(ANY_PORT).await.unwrap();
        let client = client.spawn(server.local_addr().unwrap());
        let (mut stream, _) = server.accept().await.unwrap();
        assert!(stream.read(&mut [0; 4096]).await.unwrap() > 0);
        stream.write_all(b"HTTP/1.1 400 Bad Request\r\nConnection: close\r\n\r\n").await.unwrap();
        drop(stream);
        client.join().await;
    });
}
