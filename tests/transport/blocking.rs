//! A byte stream's halves as `std::io`'s `Read` and `Write`.

use std::io::{self, BufRead, Read, Write};
use std::thread;
use std::time::Instant;

use tokio::io::{AsyncReadExt, AsyncWriteExt};
use ucx_comm::{BlockingReader, BlockingWriter};

use super::*;

const SHORT: Duration = Duration::from_millis(50);

/// Two processes with no runtime, so that each context has a thread of its own.
fn threads() -> Pair {
    Pair::new().flavor(Flavor::NoRuntime)
}

async fn open(endpoint: &Endpoint) -> (BlockingReader, BlockingWriter) {
    endpoint.open_channel(&()).await.unwrap().into_byte_stream().into_blocking()
}

async fn accept(endpoint: &Endpoint) -> (BlockingReader, BlockingWriter) {
    endpoint.accept_channel().await.unwrap().into_byte_stream().into_blocking()
}

fn read_byte(reader: &mut BlockingReader) -> io::Result<u8> {
    let mut byte = [0];
    reader.read_exact(&mut byte).map(|()| byte[0])
}

/// Writes `data` until a write fails, and says how far it came.
fn write_until_error(writer: &mut BlockingWriter, data: &[u8]) -> (usize, io::Error) {
    let mut written = 0;
    loop {
        assert!(written < data.len(), "the writer never had to wait");
        match writer.write(&data[written..]) {
            Ok(len) => written += len,
            Err(error) => return (written, error),
        }
    }
}

#[test]
fn one_thread_writes_while_another_reads_the_echo() {
    const LEN: usize = 40 * MIB + 1;
    threads().run(
        async |here| {
            let (mut reader, mut writer) = open(&here.endpoint).await;
            let writing = thread::spawn(move || {
                let data = pattern(1, LEN);
                let mut rest = &data[..];
                for len in [1, 0, 100, 8 * KIB + 1, 3 * MIB].into_iter().cycle().take(25) {
                    writer.write_all(rest.split_off(..len).unwrap()).unwrap();
                }
                writer.write_all(rest).unwrap();
                writer.finish();
                assert_eq!(writer.write(b"more").unwrap_err().kind(), io::ErrorKind::BrokenPipe);
            });
            assert_eq!(reader.read(&mut []).unwrap(), 0);
            let mut echo = Vec::new();
            reader.read_to_end(&mut echo).unwrap();
            assert_pattern(&echo, 1, LEN);
            writing.join().unwrap();
        },
        async |there| {
            let (mut reader, mut writer) = accept(&there.endpoint).await;
            assert_eq!(io::copy(&mut reader, &mut writer).unwrap(), LEN as u64);
        },
    );
}

/// Each side blocks the only thread of the runtime that its driver is on.
#[test]
fn calls_progress_the_connection_without_the_driver() {
    const LEN: usize = 20 * MIB;
    pair(
        async |here| {
            let (mut reader, mut writer) = open(&here.endpoint).await;
            for round in 0..100 {
                writer.write_all(&[round]).unwrap();
                assert_eq!(read_byte(&mut reader).unwrap(), round + 1);
            }
            writer.write_all(&pattern(2, LEN)).unwrap();
            assert_eq!(read_byte(&mut reader).unwrap(), 0);
        },
        async |there| {
            let (mut reader, mut writer) = accept(&there.endpoint).await;
            for _ in 0..100 {
                writer.write_all(&[read_byte(&mut reader).unwrap() + 1]).unwrap();
            }
            let mut data = vec![0; LEN];
            reader.read_exact(&mut data).unwrap();
            assert_pattern(&data, 2, LEN);
            writer.write_all(&[0]).unwrap();
        },
    );
}

#[test]
fn tasks_are_served_while_a_thread_reads_the_same_connection() {
    threads().run(
        async |Side { endpoint, .. }| {
            let (mut reader, mut writer) = open(endpoint).await;
            let rounds = thread::spawn(move || {
                for round in (0..=255).cycle().take(2000) {
                    writer.write_all(&[round]).unwrap();
                    assert_eq!(read_byte(&mut reader).unwrap(), round);
                }
            });
            for seed in 0..20 {
                assert_message(&endpoint.recv_message().await.unwrap(), seed, &PATHS);
            }
            rounds.join().unwrap();
        },
        async |Side { endpoint, .. }| {
            let (mut reader, mut writer) = accept(endpoint).await;
            let echo = thread::spawn(move || io::copy(&mut reader, &mut writer).unwrap());
            for seed in 0..20 {
                endpoint.send_message(message(seed, &PATHS)).await.unwrap();
            }
            assert_eq!(echo.join().unwrap(), 2000);
        },
    );
}

/// After many quick reads a thread sleeps on the worker itself, and the loop stands by.
#[test]
fn the_loop_takes_over_whenever_a_busy_reader_stops() {
    const PHASES: u64 = 10;
    const ROUNDS: u8 = 200;
    threads().configure(|builder| builder.spin(Duration::ZERO)).run(
        async |Side { endpoint, .. }| {
            let (mut reader, mut writer) = open(endpoint).await;
            let rounds = |reader: &mut BlockingReader, writer: &mut BlockingWriter| {
                for round in 0..ROUNDS {
                    writer.write_all(&[round]).unwrap();
                    assert_eq!(read_byte(reader).unwrap(), round);
                }
            };
            for seed in 0..PHASES {
                // It is asleep from before the reads, so nothing that it does calls the loop.
                let mut waiting = std::pin::pin!(endpoint.recv_message());
                assert!(futures::poll!(&mut waiting).is_pending());
                rounds(&mut reader, &mut writer);
                writer.write_all(&[0]).unwrap();
                assert_message(&waiting.await.unwrap(), seed, &PATHS);
            }
            rounds(&mut reader, &mut writer);
            reader.set_timeout(Some(SHORT));
            assert_eq!(read_byte(&mut reader).unwrap_err().kind(), io::ErrorKind::TimedOut);
            reader.set_timeout(None);
            writer.write_all(&[0]).unwrap();
            rounds(&mut reader, &mut writer);
            // Nothing arrives to wake this read.
            let resetting = thread::spawn(move || writer.reset("enough"));
            assert_eq!(read_byte(&mut reader).unwrap_err().kind(), io::ErrorKind::ConnectionReset);
            resetting.join().unwrap();
        },
        async |Side { endpoint, .. }| {
            let (mut reader, mut writer) = accept(endpoint).await;
            for phase in 0..PHASES + 2 {
                for _ in 0..ROUNDS {
                    writer.write_all(&[read_byte(&mut reader).unwrap()]).unwrap();
                }
                assert_eq!(read_byte(&mut reader).is_ok(), phase <= PHASES);
                if phase < PHASES {
                    endpoint.send_message(message(phase, &PATHS)).await.unwrap();
                }
            }
        },
    );
}

#[test]
fn a_stream_that_was_read_as_async_keeps_its_unread_bytes() {
    threads().run(
        async |here| {
            let mut stream = here.endpoint.accept_channel().await.unwrap().into_byte_stream();
            assert_eq!(stream.read_u8().await.unwrap(), b'>');
            let lines: io::Result<Vec<_>> = stream.into_blocking().0.lines().collect();
            assert_eq!(lines.unwrap(), ["one", "two"]);
        },
        async |there| {
            let mut stream = there.endpoint.open_channel(&()).await.unwrap().into_byte_stream();
            stream.write_all(b">one\ntw").await.unwrap();
            stream.write_all(b"o\n").await.unwrap();
        },
    );
}

#[test]
fn a_read_times_out_and_the_next_succeeds() {
    threads().run(
        async |here| {
            let (mut reader, _writer) = open(&here.endpoint).await;
            for timeout in [Duration::ZERO, SHORT] {
                let start = Instant::now();
                reader.set_timeout(Some(timeout));
                let error = read_byte(&mut reader).unwrap_err();
                assert!(start.elapsed() >= timeout);
                assert_eq!(error.kind(), io::ErrorKind::TimedOut);
                assert_eq!(error.downcast::<Error>().unwrap().kind(), ErrorKind::TimedOut);
            }
            here.peer.meet().await;
            reader.set_timeout(Some(Duration::MAX));
            assert_eq!(read_byte(&mut reader).unwrap(), 7);
            assert_eq!(reader.read(&mut [0]).unwrap(), 0);
            reader.set_timeout(Some(Duration::ZERO));
            assert_eq!(reader.read(&mut [0]).unwrap(), 0);
        },
        async |there| {
            let (_reader, mut writer) = accept(&there.endpoint).await;
            there.peer.meet().await;
            writer.write_all(&[7]).unwrap();
        },
    );
}

#[test]
fn a_write_that_times_out_has_written_nothing() {
    const LEN: usize = 64 * MIB;
    threads().run(
        async |here| {
            let ((_reader, mut writer), data) = (open(&here.endpoint).await, pattern(3, LEN));
            writer.set_timeout(Some(SHORT));
            let (written, error) = write_until_error(&mut writer, &data);
            assert_eq!(error.kind(), io::ErrorKind::TimedOut);
            here.peer.meet().await;
            writer.set_timeout(None);
            writer.write_all(&data[written..]).unwrap();
        },
        async |there| {
            let ((mut reader, _writer), mut data) = (accept(&there.endpoint).await, Vec::new());
            there.peer.meet().await;
            reader.read_to_end(&mut data).unwrap();
            assert_pattern(&data, 3, LEN);
        },
    );
}

#[test]
fn a_write_fails_once_the_reader_has_gone() {
    threads().run(
        async |here| {
            let (_reader, mut writer) = open(&here.endpoint).await;
            let (_, error) = write_until_error(&mut writer, &vec![0; 128 * MIB]);
            assert_eq!(error.kind(), io::ErrorKind::BrokenPipe);
        },
        async |there| assert_eq!(read_byte(&mut accept(&there.endpoint).await.0).unwrap(), 0),
    );
}

#[test]
fn a_reset_fails_the_reads_at_both_ends() {
    threads().run(
        async |here| {
            let (mut reader, writer) = open(&here.endpoint).await;
            let reading = thread::spawn(move || read_byte(&mut reader).unwrap_err());
            here.peer.meet().await;
            writer.reset("enough");
            assert_eq!(reading.join().unwrap().kind(), io::ErrorKind::ConnectionReset);
        },
        async |there| {
            let (mut reader, _writer) = accept(&there.endpoint).await;
            there.peer.meet().await;
            let error = read_byte(&mut reader).unwrap_err();
            assert_eq!(error.downcast::<Error>().unwrap().reset_reason(), Some("enough"));
        },
    );
}

#[test]
fn a_strict_writer_that_is_dropped_is_not_a_clean_end() {
    threads().configure(|builder| builder.strict_channels(true)).run(
        async |here| {
            let mut text = Vec::new();
            let error = accept(&here.endpoint).await.0.read_to_end(&mut text).unwrap_err();
            assert_eq!((error.kind(), &text[..]), (io::ErrorKind::ConnectionReset, &b"part"[..]));
        },
        async |there| open(&there.endpoint).await.1.write_all(b"part").unwrap(),
    );
}

#[test]
fn a_killed_peer_fails_a_waiting_read_and_write() {
    Pair::new().configure(|builder| builder.dedicated_thread(true)).run(
        async |here| {
            let (mut reader, mut writer) = open(&here.endpoint).await;
            let threads = [
                thread::spawn(move || read_byte(&mut reader).unwrap_err()),
                thread::spawn(move || write_until_error(&mut writer, &vec![0; 128 * MIB]).1),
            ];
            here.peer.meet().await;
            here.peer.kill().await;
            for thread in threads {
                assert_eq!(thread.join().unwrap().kind(), io::ErrorKind::ConnectionReset);
            }
        },
        async |there| {
            let _unread = accept(&there.endpoint).await;
            there.peer.meet().await;
            std::future::pending().await
        },
    );
}

/// Engines that hand work to an I/O thread wake it so, and would hang if a call took the token.
#[test]
fn a_wait_leaves_the_threads_unpark_token_alone() {
    threads().deadline(Duration::from_secs(30)).run(
        async |here| {
            let (mut reader, _writer) = open(&here.endpoint).await;
            reader.set_timeout(Some(SHORT));
            let parks = thread::spawn(move || {
                thread::current().unpark();
                assert_eq!(read_byte(&mut reader).unwrap_err().kind(), io::ErrorKind::TimedOut);
                let (start, limit) = (Instant::now(), Duration::from_secs(20));
                thread::park_timeout(limit);
                assert!(start.elapsed() < limit, "the token was taken");
            });
            parks.join().unwrap();
            here.peer.meet().await;
        },
        async |there| {
            let _silent = accept(&there.endpoint).await;
            there.peer.meet().await;
        },
    );
}
