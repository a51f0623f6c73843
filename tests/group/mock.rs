//! A rank that is played by hand, from the wire format in `docs/groups.md`. These bytes are version 1.

use std::net::SocketAddr;

use serde::Serialize;
use serde_json::{Value, json};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpListener, TcpStream};
use ucx_comm::{Channel, Context, Endpoint, ErrorKind, Group, Message};

use crate::network::Network;
use crate::ranks::run;
use crate::shuffle::read_to_error;
use crate::support::{LOOPBACK, MIB, assert_error};

/// Rank 1 of 2.
struct Mock {
    control: Channel,
    collectives: Channel,
    shuffles: Channel,
}

/// Also returns the real rank 0. `before` is given the meeting's address first.
async fn form(context: &Context, before: impl AsyncFnOnce(SocketAddr)) -> (Group, Mock) {
    let socket = std::net::TcpListener::bind(LOOPBACK).unwrap();
    let address = socket.local_addr().unwrap();
    let mock = async {
        before(address).await;
        let (mut stream, group) = call(address).await;
        write(&mut stream, &join(1, 1)).await;
        let members = read(&mut stream).await;
        let (ip, port) = serde_json::from_value::<([u8; 4], u16)>(
            members["Members"][0]["address"]["V4"].clone(),
        )
        .unwrap();
        let dial = async || context.connect(SocketAddr::from((ip, port))).await.unwrap();

        for (group, from) in [(!group, 1), (group, 0), (group, 2)] {
            let [mut control, ..] = open(&dial().await, group, from).await;
            assert_error(&control.recv_message().await.unwrap_err(), ErrorKind::Reset, &["not in"]);
        }
        let [mut control, collectives, shuffles] = open(&dial().await, group, 1).await;
        assert_eq!(hear(&mut control).await, "Accepted");
        assert_eq!(hear(&mut open(&dial().await, group, 1).await[0]).await, "Crossed");
        write(&mut stream, &"Linked").await;
        assert_eq!(read(&mut stream).await, "Formed");
        Mock { control, collectives, shuffles }
    };
    let (group, mock) = futures::join!(Group::builder(0, 2).listener(socket).join(context), mock);
    (group.unwrap(), mock)
}

async fn call(address: SocketAddr) -> (TcpStream, u64) {
    let (mut stream, mut greeting) = (TcpStream::connect(address).await.unwrap(), [0; 19]);
    stream.read_exact(&mut greeting).await.unwrap();
    assert_eq!((&greeting[..10], greeting[18]), (&b"UCXGROUP\x01\x00"[..], 0));
    (stream, u64::from_le_bytes(greeting[10..18].try_into().unwrap()))
}

fn join(version: u16, rank: usize) -> Value {
    // Nobody dials it.
    let member = json!({"address": {"V4": [[127, 0, 0, 1], 0]}, "host": null});
    json!({"version": version, "job": "", "rank": rank, "size": 2, "process": "a mock", "member": member})
}

async fn write(stream: &mut TcpStream, value: &impl Serialize) {
    let bytes = Message::new(value).unwrap().raw_header().clone();
    stream.write_all(&[&(bytes.len() as u32).to_le_bytes()[..], &bytes].concat()).await.unwrap();
}

async fn read(stream: &mut TcpStream) -> Value {
    let mut bytes = vec![0; stream.read_u32_le().await.unwrap() as usize];
    stream.read_exact(&mut bytes).await.unwrap();
    Message::from_raw_header(bytes).header().unwrap()
}

async fn open(endpoint: &Endpoint, group: u64, from: usize) -> [Channel; 3] {
    let hello = json!({"group": group, "from": from, "to": 0});
    let open = async || endpoint.open_channel(&hello).await.unwrap();
    [open().await, open().await, open().await]
}

async fn hear(channel: &mut Channel) -> Value {
    channel.recv_message().await.unwrap().unwrap().header().unwrap()
}

async fn say(channel: &Channel, value: Value) {
    channel.send_message(Message::new(&value).unwrap()).await.unwrap();
}

async fn send(channel: &Channel, parts: &[&[u8]]) {
    channel.send_message(Message::from_raw_header(parts.concat())).await.unwrap();
}

/// Starts shuffle 0, of two partitions, with a budget of 1 MiB.
async fn start_shuffle(mock: &mut Mock) {
    let terms: [&[u8]; 3] = [&[5], &[0; 12], b"\x92\x02\xce\x00\x10\x00\x00"];
    send(&mock.collectives, &terms).await;
    assert_eq!(
        mock.collectives.recv_message().await.unwrap().unwrap().raw_header(),
        &terms.concat()
    );
}

#[test]
fn the_documented_format_is_spoken() {
    run(async {
        let (group, mut mock) = form(&Network::Remote.context(), async |_| ()).await;
        let (shuffle, ()) = futures::join!(group.shuffle(2, MIB), start_shuffle(&mut mock));
        let (writer, mut reader) = shuffle.unwrap();
        say(&mock.control, json!({"Request": {"shuffle": 0, "units": 2}})).await;
        assert_eq!(hear(&mut mock.control).await, json!({"Grant": {"shuffle": 0}}));
        send(&mock.shuffles, &[&[0; 16], b"hello"]).await;
        send(&mock.shuffles, &[&[0; 8], &[255; 8]]).await;
        writer.finish().await.unwrap();
        assert_eq!(reader.recv().await.unwrap().unwrap().1.raw_header(), "hello");
        assert!(reader.recv().await.unwrap().is_none());

        say(&mock.control, json!({"Failed": {"rank": 1, "cause": "GaveUp", "text": "why"}})).await;
        assert_error(&group.failed().await, ErrorKind::Reset, &["why"]);
    });
}

#[test]
fn callers_that_make_no_sense_do_not_disturb_the_meeting() {
    run(async {
        let mut silent = None;
        form(&Network::Remote.context(), async |address| {
            silent = Some(call(address).await);
            for bytes in [&b"GET / HTTP/1.1\r\n\r\n"[..], b"\x02\0\0\0\xc1\xc1", b"\x09\0"] {
                call(address).await.0.write_all(bytes).await.unwrap();
            }
            for (join, words) in [(join(2, 1), "version 2"), (join(1, 7), "rank 7 of 2")] {
                let (mut stream, _) = call(address).await;
                write(&mut stream, &join).await;
                assert!(read(&mut stream).await["Refused"].as_str().unwrap().contains(words));
            }
        })
        .await;
    });
}

#[test]
fn a_rank_that_makes_no_sense_fails_the_group_by_name() {
    run(async {
        let context = Network::Remote.context();
        for case in 0..7 {
            let (group, mut mock) = form(&context, async |_| ()).await;
            let (shuffle, ()) = futures::join!(group.shuffle(2, MIB), start_shuffle(&mut mock));
            let (_writer, mut reader) = shuffle.unwrap();
            match case {
                0 => say(&mock.control, json!("Nonsense")).await,
                1 => {
                    say(&mock.control, json!({"Failed": {"rank": 9, "cause": "Lost", "text": ""}}))
                        .await
                }
                2 => {
                    say(&mock.control, json!({"Request": {"shuffle": 0, "units": u32::MAX}})).await
                }
                3 => send(&mock.shuffles, &[b"short"]).await,
                4 => send(&mock.shuffles, &[&[0; 16], b"with no grant"]).await,
                5 => send(&mock.collectives, &[b"short"]).await,
                _ => mock.collectives.finish(),
            }
            assert_error(
                &group.barrier().await.unwrap_err(),
                ErrorKind::Protocol,
                &["rank 1 sent"],
            );
            assert_error(&read_to_error(&mut reader).await, ErrorKind::Protocol, &["rank 1 sent"]);
        }
    });
}

#[test]
fn a_rank_that_leaves_before_its_link_is_made_is_named() {
    run(async {
        let (context, socket) =
            (Network::Remote.context(), std::net::TcpListener::bind(LOOPBACK).unwrap());
        let address = socket.local_addr().unwrap();
        let mock = async {
            let (mut stream, _) = call(address).await;
            write(&mut stream, &join(1, 1)).await;
            read(&mut stream).await;
        };
        let (group, ()) =
            futures::join!(Group::builder(0, 2).listener(socket).join(&context), mock);
        assert_error(&group.unwrap_err(), ErrorKind::ConnectionLost, &["lost rank 1"]);
    });
}

#[test]
fn what_is_not_rank_0_is_named_and_sent_nothing() {
    run(async {
        let context = Network::Remote.context();
        for (greeting, rank, kind, words) in [
            (&b"UCXGROUP\x02\0........\0"[..], 1, ErrorKind::Protocol, "version 2"),
            (b"220 some other server is ready", 1, ErrorKind::Protocol, "not rank 0"),
            (b"220 some other server is ready", 0, ErrorKind::AddressInUse, "UCXCOMM_ADDRESS"),
        ] {
            let server = TcpListener::bind(LOOPBACK).await.unwrap();
            let builder = Group::builder(rank, 2).address(server.local_addr().unwrap().into());
            let serve = async {
                let (mut stream, _) = server.accept().await.unwrap();
                stream.write_all(greeting).await.unwrap();
                assert!(stream.read_u8().await.is_err());
            };
            assert_error(
                &futures::join!(builder.join(&context), serve).0.unwrap_err(),
                kind,
                &[words],
            );
        }
    });
}
