//! Every size, frame count and buffer type, over every transport.

use bytes::BytesMut;
use serde::{Deserialize, Serialize};
use ucx_comm::{RecvBuffer, SendBuffer};

use super::*;

/// Both sides of each size at which the library or UCX changes its method.
fn sizes() -> impl Iterator<Item = usize> {
    let thresholds = [32, 8 * KIB, 16 * KIB, 32 * KIB, 60 * KIB, 64 * KIB, 256 * KIB, 512 * KIB];
    let edges = thresholds.into_iter().flat_map(|size| [size - 1, size, size + 1]);
    [0, 1, 8].into_iter().chain(edges).chain([MIB + 3, 10_000_000, 64 * MIB])
}

#[test]
fn tags_of_every_size_are_echoed() {
    pair(
        async |Side { endpoint, .. }| {
            for (seed, len) in (0..).zip(sizes()) {
                let sent = endpoint.send(TAG, pattern(seed, len)).await.unwrap();
                assert_pattern(&sent, seed, len);
                let (echo, received) = endpoint.recv_into(TAG, vec![0; len]).await.unwrap();
                assert_eq!(received, len);
                assert_pattern(&echo, seed, len);
            }
        },
        async |Side { endpoint, .. }| {
            for (seed, len) in (0..).zip(sizes()) {
                let frame = endpoint.recv(TAG).await.unwrap();
                assert_frame(&frame, seed, len);
                assert_aligned(&frame);
                endpoint.send(TAG, frame).await.unwrap();
            }
        },
    );
}

#[test]
fn frames_of_every_size_are_echoed() {
    echo_messages(Pair::new(), sizes().map(|len| vec![len]).collect());
}

#[test]
fn messages_of_every_frame_count_are_echoed() {
    let shapes = [0, 1, 2, 3, 100, 101, 256]
        .into_iter()
        .flat_map(|count| [0, 1, 64, 4 * KIB, 70_001].map(|len| vec![len; count]));
    echo_messages(Pair::new(), shapes.chain([vec![33; 10_000]]).collect());
}

#[test]
fn mixed_and_empty_frames_keep_their_order() {
    echo_messages(Pair::new(), mixed_shapes());
}

#[test]
fn mixed_frames_arrive_without_packing() {
    echo_messages(Pair::new().configure(|builder| builder.packing(false)), mixed_shapes());
}

#[test]
fn mixed_frames_arrive_without_peer_failure_detection() {
    let pair = Pair::new().configure(|builder| builder.peer_failure_detection(false));
    echo_messages(pair, mixed_shapes());
}

fn mixed_shapes() -> Vec<Vec<usize>> {
    vec![
        vec![0, 5, MIB],
        vec![MIB, 0, 5],
        vec![5, MIB, 0],
        vec![0, 0, 3 * MIB + 1, 0, 63, 65, 9 * KIB, 0],
        sizes().filter(|&len| len < 2 * MIB).collect(),
    ]
}

fn echo_messages(pair: Pair, shapes: Vec<Vec<usize>>) {
    pair.run(
        async |Side { endpoint, .. }| {
            for (seed, shape) in (0..).zip(&shapes) {
                endpoint.send_message(message(seed, shape)).await.unwrap();
                assert_message(&endpoint.recv_message().await.unwrap(), seed, shape);
            }
        },
        async |Side { endpoint, .. }| {
            for (seed, shape) in (0..).zip(&shapes) {
                let received = endpoint.recv_message().await.unwrap();
                assert_message(&received, seed, shape);
                received.frames().iter().for_each(assert_aligned);
                endpoint.send_message(received).await.unwrap();
            }
        },
    );
}

fn assert_aligned(frame: &Frame) {
    let bytes = frame.as_host().unwrap();
    assert!(bytes.is_empty() || bytes.as_ptr().addr().is_multiple_of(64), "{} bytes", bytes.len());
}

#[test]
fn headers_of_every_size_arrive() {
    let lengths = || sizes().filter(|&len| len <= 512 * KIB);
    pair(
        async |Side { endpoint, .. }| {
            for len in lengths() {
                let message = Message::from_raw_header(pattern(1, len)).with_frame(pattern(2, 100));
                endpoint.send_message(message).await.unwrap();
            }
        },
        async |Side { endpoint, .. }| {
            for len in lengths() {
                let received = endpoint.recv_message().await.unwrap();
                assert_pattern(received.raw_header(), 1, len);
                assert_frame(&received.frames()[0], 2, 100);
            }
        },
    );
}

#[test]
fn a_header_is_a_msgpack_map_and_can_be_borrowed() {
    #[derive(Debug, PartialEq, Serialize, Deserialize)]
    struct Header<'a> {
        op: &'a str,
        n: Option<u8>,
    }
    const HEADER: Header = Header { op: "put", n: Some(3) };

    pair(
        async |here| here.endpoint.send_message(Message::new(&HEADER).unwrap()).await.unwrap(),
        async |there| {
            let received = there.endpoint.recv_message().await.unwrap();
            assert_eq!(received.raw_header(), &b"\x82\xa2op\xa3put\xa1n\x03"[..]);
            assert_eq!(received.header::<Header>().unwrap(), HEADER);
        },
    );
}

#[test]
fn every_buffer_type_is_sent_and_comes_back() {
    async fn send<B: SendBuffer + AsRef<[u8]>>(endpoint: &Endpoint, buffer: B) {
        let address = buffer.as_ref().as_ptr();
        let returned = endpoint.send(TAG, buffer).await.map_err(Error::from).unwrap();
        assert_eq!(returned.as_ref().as_ptr(), address);
    }

    pair(
        async |Side { context, endpoint, .. }| {
            for len in PATHS {
                let text = "x".repeat(len);
                send(endpoint, text.clone()).await;
                send(endpoint, text.clone().into_bytes()).await;
                send(endpoint, Bytes::from(text.clone())).await;
                send(endpoint, BytesMut::from(&*text)).await;
                send(endpoint, &*text.clone().leak()).await;
                send(endpoint, text.clone().leak().as_bytes()).await;
                let mut pooled = context.host_pool().alloc(len).unwrap();
                pooled.copy_from_slice(text.as_bytes());
                send(endpoint, pooled).await;
            }
        },
        async |Side { endpoint, .. }| {
            for len in PATHS.into_iter().flat_map(|len| [len; 7]) {
                let frame = endpoint.recv(TAG).await.unwrap();
                assert!(frame.into_host().unwrap() == "x".repeat(len));
            }
        },
    );
}

#[test]
fn every_buffer_type_is_received_into_in_place() {
    const SPARE: usize = 9;

    async fn recv<B: RecvBuffer + AsMut<[u8]>>(endpoint: &Endpoint, mut buffer: B, len: usize) {
        buffer.as_mut().fill(0xee);
        let address = buffer.as_mut().as_ptr();
        let (mut buffer, received) =
            endpoint.recv_into(TAG, buffer).await.map_err(Error::from).unwrap();
        assert_eq!(buffer.as_mut().as_ptr(), address);
        let (filled, spare) = buffer.as_mut().split_at(received);
        assert_pattern(filled, 1, len);
        assert_eq!(spare, [0xee; SPARE]);
    }

    pair(
        async |Side { context, endpoint, .. }| {
            for len in PATHS {
                recv(endpoint, vec![0; len + SPARE], len).await;
                recv(endpoint, BytesMut::zeroed(len + SPARE), len).await;
                recv(endpoint, context.host_pool().alloc(len + SPARE).unwrap(), len).await;
            }
        },
        async |Side { endpoint, .. }| {
            for len in PATHS.into_iter().flat_map(|len| [len; 3]) {
                endpoint.send(TAG, pattern(1, len)).await.unwrap();
            }
        },
    );
}

#[test]
fn one_message_holds_frames_of_every_buffer_type() {
    pair(
        async |Side { context, endpoint, .. }| {
            for len in PATHS {
                let data = |i| pattern(frame_seed(1, i), len);
                let mut pooled = context.host_pool().alloc(len).unwrap();
                pooled.copy_from_slice(&data(3));
                let mut message = Message::new(&1)
                    .unwrap()
                    .with_frame(data(0))
                    .with_frame(Bytes::from(data(1)))
                    .with_frame(BytesMut::from(&data(2)[..]))
                    .with_frame(pooled);
                message.push_frame(Frame::Host(data(4).into()));
                endpoint.send_message(message).await.unwrap();
            }
        },
        async |Side { endpoint, .. }| {
            for len in PATHS {
                assert_message(&endpoint.recv_message().await.unwrap(), 1, &[len; 5]);
            }
        },
    );
}
