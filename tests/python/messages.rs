//! `send_message` and `recv_message` against Dask's framing, and receives that are dropped.
//!
//! Dask describes an object's frames in one more frame, so the data here starts at index 1.

use std::time::{Duration, Instant};

use futures::future::join_all;
use serde::Serialize;
use serde::de::IgnoredAny;
use tokio::task::yield_now;
use ucx_comm::MemoryKind::{self, Host};
use ucx_comm::dask::{Comm, Value};
use ucx_comm::{Context, ErrorKind, Frame, Message, Pages, Placement, Tag};

use super::memory::{check, frame, pattern};
use super::process::{Listening, peer, run, with_dask, with_ucxx};

#[test]
#[ignore = "needs Python ucxx; run scripts/test"]
fn empty_frames_keep_their_place() {
    empty_frames(Host);
}

/// With device memory, every other frame is a host frame.
pub fn empty_frames(memory: MemoryKind) {
    with_dask("messages.empty_frames", memory, async |comm| {
        let endpoint = comm.endpoint();
        for sizes in [&[0, 5, 9000][..], &[5, 0, 0, 9000], &[9000, 5, 0], &[0], &[0, 0, 0], &[]] {
            let message = endpoint.recv_message().await.unwrap();
            let marker = endpoint.recv_message().await.unwrap();
            assert_eq!(marker.header::<&str>().unwrap(), "marker");
            assert_eq!((message.frames().len(), marker.frames().len()), (1 + sizes.len(), 0));
            for (i, (frame, &size)) in message.frames()[1..].iter().zip(sizes).enumerate() {
                check(frame, if i % 2 == 0 { memory } else { Host }, i, size);
            }

            endpoint.send_message(message).await.unwrap();
            endpoint.send_message(Message::new(&"marker").unwrap()).await.unwrap();
        }
    });
}

#[test]
#[ignore = "needs Python ucxx; run scripts/test"]
fn a_paged_frame_arrives_whole() {
    with_dask("messages.one_echo", Host, async |comm| {
        let endpoint = comm.endpoint();
        let message = endpoint.recv_message().await.unwrap();
        let header = Message::from_raw_header(message.raw_header().clone());
        let [description, data] = message.frames() else { panic!("{message:?}") };
        let (head, tail) = data.as_host().unwrap().split_at(30_001);
        let pages = [(tail.len() + 3, head.len()), (0, tail.len())];
        let pages = Pages::new([tail, &[0; 3], head].concat(), pages).unwrap();
        let reply = header.with_frame(description.clone()).with_frame(pages);
        endpoint.send_message(reply).await.unwrap();
    });
}

#[test]
#[ignore = "needs Python ucxx; run scripts/test"]
fn a_message_is_placed_or_declined_after_its_header() {
    with_dask("messages.two_large_messages", Host, async |comm| {
        let endpoint = comm.endpoint();
        endpoint.recv_header().await.unwrap().put_back();

        let mut incoming = endpoint.recv_header().await.unwrap();
        assert_eq!(incoming.frames()[2].len(), 100_000);
        incoming.place(1, Placement::Nowhere).unwrap();
        let lease = incoming.place_into(2, vec![0; 100_000]).unwrap();
        let message = incoming.accept().await.unwrap();
        assert!(message.frames()[1].is_empty());
        drop(message);
        assert!(lease.into_inner().unwrap() == pattern(1, 100_000));

        endpoint.recv_header().await.unwrap().decline();
        assert_eq!(comm.recv().await.unwrap().as_str(), Some("marker"));
    });
}

#[test]
#[ignore = "needs Python ucxx; run scripts/test"]
fn messages_past_a_limit_are_skipped() {
    run(async {
        let context = Context::builder().max_message_size(150_000).build().unwrap();
        let (python, endpoint) =
            Listening::Rust.connect(&context, peer("messages.two_large_messages")).await;
        let mut comm = Comm::handshake(endpoint.clone()).await.unwrap();
        for _ in 0..2 {
            assert_eq!(endpoint.recv_message().await.unwrap_err().kind(), ErrorKind::LimitExceeded);
        }
        assert_eq!(comm.recv().await.unwrap().as_str(), Some("marker"));
        python.finish().await;
    });
}

#[test]
#[ignore = "needs Python ucxx; run scripts/test"]
fn messages_from_several_tasks_do_not_interleave() {
    #[derive(Serialize)]
    struct Reference {
        #[serde(rename = "__Serialized__")]
        frame: usize,
    }

    with_dask("messages.several_writers", Host, async |comm| {
        let description = Value::map([("num-sub-frames", 2)]).to_message().unwrap();
        let writers = (0..8).map(|writer| {
            let (endpoint, description) = (comm.endpoint().clone(), description.clone());
            tokio::spawn(async move {
                for turn in 0..20 {
                    let data =
                        [10, 50_000].map(|len| frame(Host, pattern(writer * 20 + turn, len)));
                    let message = Message::new(&((writer, turn), Reference { frame: 1 })).unwrap();
                    let message = message.with_frame(description.raw_header().clone());
                    endpoint.send_message(message.with_frames(data)).await.unwrap();
                }
            })
        });
        join_all(writers).await.into_iter().for_each(Result::unwrap);
    });
}

#[test]
#[ignore = "needs Python ucxx; run scripts/test"]
fn closing_ends_dasks_stream_after_the_last_message() {
    with_ucxx("messages.read_until_closed", Host, async |_, endpoint| {
        let mut comm = Comm::handshake(endpoint.clone()).await.unwrap();
        for i in 0..10 {
            comm.send(&i.into()).await.unwrap();
        }
        comm.close().await.unwrap();
    });
}

#[test]
#[ignore = "needs Python ucxx; run scripts/test"]
fn dropped_receives_lose_no_message() {
    with_dask("messages.many_messages", Host, async |comm| {
        let mut impatient = Impatient::default();
        for i in 0..300 {
            let message = impatient.finish(|| comm.endpoint().recv_message()).await.unwrap();
            assert_eq!(message.header::<(usize, IgnoredAny)>().unwrap().0, i);
            let sizes = &[10, 0, 20_000, 300_000][..i % 5];
            check_all(&message.frames()[1..], i, sizes);
        }
        assert!(impatient.dropped >= 100, "only {} receives were dropped", impatient.dropped);
    });
}

#[test]
#[ignore = "needs Python ucxx; run scripts/test"]
fn dropped_receives_lose_no_buffer() {
    with_ucxx("messages.many_buffers", Host, async |_, endpoint| {
        let ucxx = endpoint.ucxx().unwrap();
        let mut impatient = Impatient::default();
        for i in 0..200 {
            let size = [10, 20_000, 300_000][i % 3];
            if i % 2 == 0 {
                check(&impatient.finish(|| ucxx.recv(None)).await.unwrap(), Host, i, size);
            } else {
                let receive = || ucxx.recv_into(None, vec![0; 300_000]);
                let (buffer, len) = impatient.finish(receive).await.unwrap();
                assert!(buffer[..len] == pattern(i, size), "buffer {i} differs");
            }
            check(&impatient.finish(|| ucxx.recv_obj(Tag(1))).await.unwrap(), Host, i, size);
            check_all(&impatient.finish(|| ucxx.recv_multi(Tag(2))).await.unwrap(), i, &[size; 3]);
        }
        assert!(impatient.dropped >= 100, "only {} receives were dropped", impatient.dropped);
    });
}

#[track_caller]
fn check_all(frames: &[Frame], seed: usize, sizes: &[usize]) {
    assert_eq!(frames.len(), sizes.len());
    for (frame, &size) in frames.iter().zip(sizes) {
        check(frame, Host, seed, size);
    }
}

/// Starts a receive over and over, and drops it after a varying while.
#[derive(Default)]
struct Impatient {
    dropped: u64,
}

impl Impatient {
    async fn finish<F: Future>(&mut self, start: impl Fn() -> F) -> F::Output {
        loop {
            // Tokio's timers tick too slowly to land between two frames.
            let deadline = Instant::now() + Duration::from_micros(self.dropped * 37 % 200);
            let patience = async {
                while Instant::now() < deadline {
                    yield_now().await;
                }
            };
            tokio::select! {
                biased;
                output = start() => return output,
                () = patience => self.dropped += 1,
            }
            yield_now().await;
        }
    }
}
