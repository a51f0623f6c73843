//! Peers and checks that several topics share.

use std::net::SocketAddr;
use std::task::Poll;
use std::time::{Duration, Instant};
use std::{env, future, io};

use socket2::{Domain, Socket, Type};
use tracing::Level;
use ucx_comm::{Context, Endpoint, Error, Listener, Message, Transport};

pub use crate::support::count;
use crate::support::{Link, MIB, Packets, Peer, Role, assert_pattern, pattern};

/// Many chunks, and large enough that the allocator gives its pages back when it is freed.
pub const LARGE: usize = 64 * MIB;

/// Far longer than anything prompt takes on a loaded machine, and shorter than any default time-out.
pub const PROMPTLY: Duration = Duration::from_secs(5);

/// Any free port, on this machine only.
pub const ANY_PORT: SocketAddr =
    SocketAddr::new(std::net::IpAddr::V4(std::net::Ipv4Addr::LOCALHOST), 0);

/// A free port that the kernel gives to nobody else while the socket lives, even when its listener
/// has gone. A listener can still ask for it by number.
pub fn reserve_port() -> (Socket, SocketAddr) {
    let socket = Socket::new(Domain::IPV4, Type::STREAM, None).unwrap();
    socket.bind(&ANY_PORT.into()).unwrap();
    socket.set_reuse_address(true).unwrap();
    let address = socket.local_addr().unwrap().as_socket().unwrap();
    (socket, address)
}

/// The deadline for a test that `scripts/valgrind` runs, many times slower than usual.
pub fn deadline() -> Duration {
    let under_valgrind = env::var("LD_PRELOAD").is_ok_and(|names| names.contains("vgpreload"));
    Duration::from_secs(if under_valgrind { 900 } else { count(60, 600) })
}

/// A process that listens, tells its address, and echoes each client's messages. It receives no tags.
pub fn echo_server() -> Role<(Link, SocketAddr)> {
    Role::new(async |parent, (link, address): (Link, SocketAddr)| {
        let listener = link.context().listen(address).await.unwrap();
        parent.tell(listener.local_addr());
        serve_echoes(listener).await
    })
}

/// Starts an [`echo_server`] on any port, and connects to it.
pub async fn connect_to_new(
    server: &Role<(Link, SocketAddr)>,
    link: Link,
    context: &Context,
) -> (Peer, Endpoint) {
    let server = server.spawn((link, ANY_PORT));
    let endpoint = context.connect(server.hear::<SocketAddr>().await).await.unwrap();
    assert!(link != Link::Rdma || endpoint.transports().host() == Transport::Rdma);
    (server, endpoint)
}

pub async fn serve_echoes(listener: Listener) -> ! {
    loop {
        tokio::spawn(echo(listener.accept().await.unwrap()));
    }
}

/// Sends every message back, and returns the reason that the connection ended.
pub async fn echo(endpoint: Endpoint) -> Error {
    loop {
        let echoed = async { endpoint.send_message(endpoint.recv_message().await?).await };
        if let Err(error) = echoed.await {
            return error;
        }
    }
}

/// Asserts that a small and a bulk frame come back intact from a peer that is in [`echo`].
pub async fn assert_echoes(endpoint: &Endpoint) {
    let packets = Packets::from_now();
    round_trip(endpoint, 7, &[8, MIB]).await.unwrap();
    if endpoint.transports().host() == Transport::Rdma {
        packets.assert_carried(2 * MIB as u64);
    }
}

/// Has a message echoed. A wrong echo is a panic, and a failed connection an error.
pub async fn round_trip(endpoint: &Endpoint, seed: u64, sizes: &[usize]) -> Result<(), Error> {
    let (_, echoed) =
        tokio::try_join!(endpoint.send_message(message(seed, sizes)), endpoint.recv_message())?;
    assert_eq!(verify(&echoed), seed);
    Ok(())
}

/// A message whose header says what its frames should hold.
pub fn message(seed: u64, sizes: &[usize]) -> Message {
    let frames = (0..).zip(sizes).map(|(index, &len)| pattern(frame_seed(seed, index), len));
    Message::new(&(seed, sizes)).unwrap().with_frames(frames)
}

/// Asserts that a [`message`] is whole, and returns its seed.
#[track_caller]
pub fn verify(message: &Message) -> u64 {
    let (seed, sizes): (u64, Vec<usize>) = message.header().unwrap();
    assert_eq!(message.frames().len(), sizes.len());
    for ((index, frame), len) in (0..).zip(message.frames()).zip(sizes) {
        assert_pattern(frame.as_host().unwrap(), frame_seed(seed, index), len);
    }
    seed
}

fn frame_seed(seed: u64, index: u64) -> u64 {
    seed ^ (index << 48)
}

/// Drops `future` if it takes longer than `limit`, which may be far below tokio's timer resolution.
pub async fn cancel_after<T>(limit: Duration, future: impl Future<Output = T>) -> Option<T> {
    tokio::select! {
        biased;
        output = future => Some(output),
        () = pause(limit) => None,
    }
}

/// Sleeps to the microsecond, by yielding.
pub async fn pause(duration: Duration) {
    let end = Instant::now() + duration;
    future::poll_fn(|cx| {
        if Instant::now() >= end {
            return Poll::Ready(());
        }
        cx.waker().wake_by_ref();
        Poll::Pending
    })
    .await
}

/// Asserts that an error's text has each of `words`.
#[track_caller]
pub fn assert_mentions(error: &Error, words: &[&str]) {
    let text = error.to_string();
    for word in words {
        assert!(text.contains(word), "{word:?} is missing from {text:?}");
    }
}

/// Prints this process's warnings, UCX's included, for [`assert_no_warnings`] to find.
pub fn print_warnings() {
    tracing_subscriber::fmt().with_max_level(Level::WARN).with_writer(io::stderr).init();
}

/// Asserts that a child which has ended had nothing to complain of.
#[track_caller]
pub fn assert_no_warnings(peer: &Peer) {
    let output = peer.output();
    let complaint = output.lines().find(|line| line.contains("WARN") || line.contains("ERROR"));
    assert_eq!(complaint, None);
}
