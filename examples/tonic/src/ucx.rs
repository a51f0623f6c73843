//! All that tonic needs to run over ucx-comm: each HTTP/2 connection is one channel's byte stream.

use std::io;
use std::net::SocketAddr;
use std::pin::Pin;
use std::task::{Context, Poll};

use futures::{Stream, StreamExt, stream};
use hyper_util::rt::TokioIo;
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};
use tonic::transport::{self, server::Connected};
use ucx_comm::{ByteStream, Endpoint, Listener};

/// Makes a tonic channel to the server at the other end of `endpoint`.
pub async fn connect(endpoint: Endpoint) -> Result<transport::Channel, transport::Error> {
    let connector = tower::service_fn(move |_uri| {
        let endpoint = endpoint.clone();
        async move {
            let channel = endpoint.open_channel(&"grpc").await?;
            Ok::<_, ucx_comm::Error>(TokioIo::new(channel.into_byte_stream()))
        }
    });
    // tonic wants a URI for its `:authority` header. It is never resolved.
    transport::Endpoint::from_static("http://localhost").connect_with_connector(connector).await
}

/// Every channel that any client opens, for tonic's `serve_with_incoming`.
pub fn incoming(listener: Listener) -> impl Stream<Item = io::Result<Connection>> {
    listener.flat_map_unordered(None, |accepted| match accepted {
        Ok(endpoint) => connections(endpoint).map(Ok).boxed(),
        Err(error) => stream::iter([Err(error.into())]).boxed(),
    })
}

/// The channels that one client opens, until it goes away.
fn connections(endpoint: Endpoint) -> impl Stream<Item = Connection> {
    stream::unfold(endpoint, |endpoint| async move {
        let channel = endpoint.accept_channel().await.ok()?;
        Some((Connection(channel.into_byte_stream()), endpoint))
    })
}

/// A byte stream that implements tonic's `Connected`, which the orphan rule makes us wrap.
pub struct Connection(ByteStream);

impl Connected for Connection {
    type ConnectInfo = SocketAddr;

    fn connect_info(&self) -> SocketAddr {
        self.0.peer_addr()
    }
}

impl AsyncRead for Connection {
    fn poll_read(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        buf: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        Pin::new(&mut self.0).poll_read(cx, buf)
    }
}

impl AsyncWrite for Connection {
    fn poll_write(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        buf: &[u8],
    ) -> Poll<io::Result<usize>> {
        Pin::new(&mut self.0).poll_write(cx, buf)
    }

    fn poll_flush(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.0).poll_flush(cx)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.0).poll_shutdown(cx)
    }
}
