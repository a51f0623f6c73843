//! A channel as tokio's `AsyncRead` and `AsyncWrite`.

use tokio::io::{self, AsyncReadExt, AsyncWriteExt};
use ucx_comm::ByteStream;

use super::*;

async fn open(endpoint: &Endpoint) -> ByteStream {
    endpoint.open_channel(&()).await.unwrap().into_byte_stream()
}

async fn accept(endpoint: &Endpoint) -> ByteStream {
    endpoint.accept_channel().await.unwrap().into_byte_stream()
}

#[test]
fn bytes_are_echoed_whatever_the_sizes_of_writes_and_reads() {
    const LEN: usize = 20 * MIB + 1;
    pair(
        async |Side { endpoint, .. }| {
            let (mut reader, mut writer) = io::split(open(endpoint).await);
            let write = async {
                let data = pattern(1, LEN);
                let mut rest = &data[..];
                for len in [1, 0, 100, 8 * KIB + 1, 3 * MIB].into_iter().cycle().take(25) {
                    writer.write_all(rest.split_off(..len).unwrap()).await.unwrap();
                }
                writer.write_all(rest).await.unwrap();
                writer.shutdown().await.unwrap();
            };
            let mut echo = Vec::new();
            join!(write, reader.read_to_end(&mut echo)).1.unwrap();
            assert_pattern(&echo, 1, LEN);
        },
        async |Side { endpoint, .. }| {
            let (mut reader, mut writer) = io::split(accept(endpoint).await);
            assert_eq!(io::copy(&mut reader, &mut writer).await.unwrap(), LEN as u64);
            writer.shutdown().await.unwrap();
        },
    );
}

#[test]
fn shutting_down_closes_only_the_writing_half() {
    pair(
        async |Side { endpoint, .. }| {
            let mut stream = open(endpoint).await;
            stream.write_all(b"question").await.unwrap();
            stream.shutdown().await.unwrap();
            assert!(stream.write_all(b"more").await.is_err());
            let mut answer = String::new();
            stream.read_to_string(&mut answer).await.unwrap();
            assert_eq!(answer, "answer to question");
        },
        async |Side { endpoint, .. }| {
            let mut stream = accept(endpoint).await;
            let mut text = String::from("answer to ");
            stream.read_to_string(&mut text).await.unwrap();
            // Dropping the stream delivers what was written, as a socket would.
            stream.write_all(text.as_bytes()).await.unwrap();
        },
    );
}

#[test]
fn a_write_is_sent_without_a_flush() {
    pair(
        async |Side { endpoint, .. }| {
            let mut stream = open(endpoint).await;
            for i in 0..100 {
                stream.write_u32(i).await.unwrap();
                assert_eq!(stream.read_u32().await.unwrap(), i + 1);
            }
        },
        async |Side { endpoint, .. }| {
            let mut stream = accept(endpoint).await;
            while let Ok(i) = stream.read_u32().await {
                stream.write_u32(i + 1).await.unwrap();
            }
        },
    );
}

#[test]
fn a_writer_waits_for_its_reader_and_fails_when_it_goes() {
    pair(
        async |Side { endpoint, peer, .. }| {
            let mut stream = open(endpoint).await;
            let data = vec![0; 128 * MIB];
            let mut write = pin!(stream.write_all(&data));
            assert_pending(&mut write).await;
            peer.meet().await;
            assert_eq!(write.await.unwrap_err().kind(), io::ErrorKind::BrokenPipe);
        },
        async |Side { endpoint, peer, .. }| {
            let _unread = accept(endpoint).await;
            peer.meet().await;
        },
    );
}

#[test]
fn a_reset_is_an_error_and_not_the_end_of_the_file() {
    pair(
        async |here| {
            let error = accept(&here.endpoint).await.read_u8().await.unwrap_err();
            assert_eq!(error.kind(), io::ErrorKind::ConnectionReset);
            assert_eq!(error.downcast::<Error>().unwrap().reset_reason(), Some("no"));
        },
        async |there| there.endpoint.open_channel(&()).await.unwrap().reset("no"),
    );
}
