//! Requests and replies, with Dask's `Server` and its `rpc`.

use ucx_comm::dask::{Array, Comm, Error, Value};
use ucx_comm::{Context, ErrorKind, MemoryKind};

use super::process::{Python, peer, run, with_ucxx};
use crate::support::LOOPBACK;

#[test]
#[ignore = "needs Python ucxx; run scripts/test"]
fn rust_calls_a_dask_server() {
    run(async {
        let context = Context::new().unwrap();
        let mut python = Python::start(peer("comms.serve"));
        let address = python.hear().await;
        let mut comm = Comm::connect(&context, &address).await.unwrap();
        let operands = || [("a", Value::from(40)), ("b", Value::from(2))];

        let error = comm.request("fail", []).await.unwrap_err();
        let Error::Remote { exception, traceback, .. } = &error else { panic!("{error:?}") };
        assert_eq!(exception, "ValueError('no <such> luck')");
        assert!(traceback.contains("in fail"), "{traceback}");

        assert!(comm.request("unknown", []).await.unwrap().is_none());
        let error = comm.request("add", [("reply", false.into())]).await.unwrap_err();
        assert!(matches!(error, Error::InvalidInput(_)), "{error:?}");
        let error = comm.get_data("x").await.unwrap_err();
        assert!(matches!(error, Error::Malformed(_)), "{error:?}");
        assert_eq!(comm.request("add", operands()).await.unwrap().as_int(), Some(42));

        // The reply to a dropped request must not be taken for the next one's.
        tokio::select! {
            reply = comm.request("stall", []) => panic!("{reply:?}"),
            line = python.hear() => assert_eq!(line, "stalled"),
        }
        let error = comm.request("add", operands()).await.unwrap_err();
        assert!(matches!(error, Error::OutOfStep), "{error:?}");
        let mut comm = Comm::connect(&context, &address).await.unwrap();
        assert_eq!(comm.request("add", operands()).await.unwrap().as_int(), Some(42));
        comm.close().await.unwrap();

        python.tell("").await;
        python.finish().await;
    });
}

#[test]
#[ignore = "needs Python ucxx; run scripts/test"]
fn dask_calls_a_rust_server() {
    run(async {
        let context = Context::new().unwrap();
        let listener = context.listen(LOOPBACK).await.unwrap();
        let python = Python::dial(peer("comms.call"), listener.local_addr());

        let mut notes = Vec::new();
        for expected in [&["double", "note", "notes", "notes"][..], &["notes", "nonsense"]] {
            let mut comm = Comm::handshake(listener.accept().await.unwrap()).await.unwrap();
            let mut ops = Vec::new();
            while let Some(request) = comm.next_request().await.unwrap() {
                ops.push(request.op().to_owned());
                let reply = match request.op() {
                    "double" => {
                        let x = request.arguments()["x"].as_array().unwrap();
                        let doubled = x.to_vec::<f64>().unwrap().iter().map(|x| 2.0 * x).collect();
                        Array::from_vec(x.shape(), doubled).unwrap().into()
                    }
                    "note" => {
                        assert_eq!(request.arguments().as_map().unwrap().len(), 1);
                        notes.push(request.arguments()["text"].clone());
                        "never sent".into()
                    }
                    "notes" => Value::List(notes.clone()),
                    op => {
                        let reason = format!("no handler for {op}");
                        request.fail(&reason).await.unwrap();
                        continue;
                    }
                };
                request.reply(reply).await.unwrap();
            }
            assert_eq!(ops, expected);
        }
        python.finish().await;
    });
}

#[test]
#[ignore = "needs Python ucxx; run scripts/test"]
fn a_peer_that_does_not_greet_is_refused() {
    with_ucxx("failures.broken_msgpack", MemoryKind::Host, async |_, endpoint| {
        // The first message does not decode, and the second is a list.
        for _ in 0..2 {
            let error = Comm::handshake(endpoint.clone()).await.unwrap_err();
            assert!(matches!(error, Error::Malformed(_)), "{error:?}");
        }
    });
}

#[test]
fn another_of_dasks_schemes_is_refused() {
    run(async {
        let context = Context::new().unwrap();
        let error = Comm::connect(&context, "tcp://127.0.0.1:0").await.unwrap_err();
        assert!(matches!(&error, Error::Transport(e) if e.kind() == ErrorKind::InvalidAddress));
    });
}
