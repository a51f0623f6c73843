//! A producer that fails does not look finished.

use std::future::pending;
use std::io;

use futures::{StreamExt, stream};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::time::timeout;
use ucx_comm::{Channel, ChannelSender};

use super::*;

fn strict() -> Pair {
    Pair::new().configure_here(|builder| builder.strict_channels(true))
}

async fn send_three(endpoint: &Endpoint) -> ChannelSender {
    let (sender, _) = endpoint.open_channel(&()).await.unwrap().split();
    for seed in 0..3 {
        sender.send_message(message(seed, &[10])).await.unwrap();
    }
    sender
}

/// How the next channel ends, after its three messages.
async fn end_after_three(endpoint: &Endpoint) -> Result<Channel, Error> {
    let mut channel = endpoint.accept_channel().await.unwrap();
    for seed in 0..3 {
        assert_message(&channel.recv_message().await.unwrap().unwrap(), seed, &[10]);
    }
    assert!(channel.recv_message().await?.is_none());
    Ok(channel)
}

#[test]
fn only_finish_ends_a_strict_channel_cleanly() {
    strict().run(
        async |Side { endpoint, .. }| {
            let hold = async |_sender: ChannelSender| pending::<()>().await;
            tokio::spawn(hold(send_three(endpoint).await)).abort();
            timeout(Duration::ZERO, hold(send_three(endpoint).await)).await.unwrap_err();
            let failure = endpoint.ucxx().unwrap_err();
            stream::iter([Err(failure)]).forward(send_three(endpoint).await).await.unwrap_err();

            send_three(endpoint).await.finish();
            stream::empty().forward(send_three(endpoint).await).await.unwrap();
            send_three(endpoint).await.set_strict(false);
        },
        async |Side { endpoint, .. }| {
            for _ in 0..3 {
                let error = end_after_three(endpoint).await.unwrap_err();
                assert_error(&error, ErrorKind::Reset, &["dropped before it had finished"]);
            }
            for _ in 0..3 {
                end_after_three(endpoint).await.unwrap();
            }
        },
    );
}

#[test]
fn one_channel_is_strict_and_its_other_direction_goes_on() {
    pair(
        async |Side { endpoint, .. }| {
            let (sender, mut receiver) = endpoint.open_channel(&()).await.unwrap().split();
            sender.clone().set_strict(true);
            drop(sender);
            assert_message(&receiver.recv_message().await.unwrap().unwrap(), 1, &PATHS);
        },
        async |Side { endpoint, .. }| {
            let mut channel = endpoint.accept_channel().await.unwrap();
            assert_eq!(channel.recv_message().await.unwrap_err().kind(), ErrorKind::Reset);
            channel.send_message(message(1, &PATHS)).await.unwrap();
        },
    );
}

#[test]
fn a_producer_whose_runtime_is_dropped_does_not_look_finished() {
    strict().run(
        async |Side { endpoint, .. }| {
            let sender = send_three(endpoint).await;
            let runtime = tokio::runtime::Builder::new_current_thread().build().unwrap();
            runtime.spawn(async move { sender.stopped().await });
            runtime.shutdown_background();
        },
        async |Side { endpoint, .. }| {
            assert_eq!(end_after_three(endpoint).await.unwrap_err().kind(), ErrorKind::Reset);
        },
    );
}

#[test]
fn a_panic_resets_a_channel_of_which_another_clone_lives() {
    pair(
        async |Side { endpoint, .. }| {
            let sender = send_three(endpoint).await;
            let clone = sender.clone();
            let producer = tokio::spawn(async move {
                let _clone = clone;
                panic!("this is meant to happen");
            });
            assert!(producer.await.unwrap_err().is_panic());
            sender.finish();
        },
        async |Side { endpoint, .. }| {
            assert_error(
                &end_after_three(endpoint).await.unwrap_err(),
                ErrorKind::Reset,
                &["panicked"],
            );
        },
    );
}

#[test]
fn a_byte_stream_that_is_dropped_or_reset_is_an_error_to_its_reader() {
    strict().run(
        async |Side { endpoint, .. }| {
            for way in 0..3 {
                let mut stream = endpoint.open_channel(&()).await.unwrap().into_byte_stream();
                stream.write_all(b"part").await.unwrap();
                match way {
                    0 => stream.shutdown().await.unwrap(),
                    1 => stream.reset("the disk is full"),
                    _ => {}
                }
            }
        },
        async |Side { endpoint, .. }| {
            for cause in [None, Some("the disk is full"), Some("dropped")] {
                let mut stream = endpoint.accept_channel().await.unwrap().into_byte_stream();
                let mut bytes = Vec::new();
                let error = stream.read_to_end(&mut bytes).await.err();
                assert_eq!((&bytes[..], error.is_some()), (&b"part"[..], cause.is_some()));
                if let Some((error, cause)) = error.zip(cause) {
                    assert_eq!(error.kind(), io::ErrorKind::ConnectionReset);
                    assert!(error.to_string().contains(cause), "{error}");
                }
            }
        },
    );
}
