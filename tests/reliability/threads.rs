//! The network workers of a context on a multi-thread runtime.

use std::net::SocketAddr;
use std::{fs, process};

use futures::future::join_all;
use ucx_comm::{Context, Endpoint};

use crate::common::{ANY_PORT, assert_echoes, echo, print_warnings, serve_echoes};
use crate::support::netns::Hosts;
use crate::support::{Control, Flavor, Link, Role, eventually, run};
use crate::usage::listening_ports;

/// More than the threads of [`Flavor::MultiThread`].
const LINKS: usize = 6;

#[test]
fn connections_are_spread_over_a_worker_for_each_thread_and_outlive_their_listener() {
    let body = async |parent: Control, link: Link| {
        let context = link.context();
        let listener = context.listen(ANY_PORT).await.unwrap();
        parent.tell(listener.local_addr());
        for _ in 0..LINKS {
            tokio::spawn(echo(listener.accept().await.unwrap()));
        }
        drop(listener);
        parent.tell(listening_ports(process::id()).len());
        parent.hear().await
    };
    let one = Role::new(body);
    let many = Role::on(Flavor::MultiThread, body);
    run(async {
        // A connection that moves to shared memory needs no network worker of its own.
        for (server, link, workers) in
            [(&many, Link::Tcp, 4), (&one, Link::Tcp, 1), (&many, Link::SharedMemory, 1)]
        {
            let (server, context) = (server.spawn(link), link.context());
            let links = connect_all(&context, server.hear().await).await;
            assert_eq!(server.hear::<usize>().await, workers);
            join_all(links.iter().map(assert_echoes)).await;
        }
    });
}

#[test]
fn a_contexts_own_thread_ends_with_it_whether_or_not_it_made_a_worker() {
    let user = Role::on(Flavor::NoRuntime, async |parent, listens: bool| {
        let context = Link::Tcp.context();
        let listener = if listens { context.listen(ANY_PORT).await.ok() } else { None };
        parent.meet().await;
        drop((context, listener));
        parent.hear().await
    });
    run(async {
        for listens in [false, true] {
            let user = user.spawn(listens);
            let has_thread = || {
                let mut threads =
                    fs::read_dir(format!("/proc/{}/task", user.id())).unwrap().flatten();
                threads.any(|one| {
                    fs::read(one.path().join("comm")).is_ok_and(|name| name == b"ucx-comm\n")
                })
            };
            user.hear::<()>().await;
            assert!(has_thread());
            user.tell(());
            eventually(|| !has_thread()).await;
        }
    });
}

#[test]
fn a_worker_whose_port_ucx_has_closed_is_replaced() {
    let server = Role::new(async |parent, ()| {
        print_warnings();
        let context = Link::Tcp.context();
        let listener = context.listen(ANY_PORT).await.unwrap();
        let port = listening_ports(process::id())
            .into_iter()
            .find(|&port| port != listener.local_addr().port());
        let files: Vec<_> = std::iter::from_fn(|| fs::File::open("/dev/null").ok()).collect();
        parent.tell((listener.local_addr(), port.unwrap()));
        parent.hear::<()>().await;
        drop(files);
        parent.tell(());
        serve_echoes(listener).await
    });
    run(async {
        let server = server.under(["prlimit", "--nofile=256"]).spawn(());
        let (address, port): (SocketAddr, u16) = server.hear().await;
        let _unaccepted = std::net::TcpStream::connect((address.ip(), port));
        eventually(|| server.output().contains("UCX closed its port")).await;
        server.meet().await;
        for link in connect_all(&Link::Tcp.context(), address).await {
            assert_echoes(&link).await;
        }
    });
}

async fn connect_all(context: &Context, address: SocketAddr) -> Vec<Endpoint> {
    join_all([(); LINKS].map(async |()| context.connect(address).await.unwrap())).await
}

mod netns {
    use super::*;

    #[test]
    #[ignore = "needs root and ip"]
    fn a_narrow_port_range_makes_do_with_fewer_workers() {
        let both = Role::on(Flavor::MultiThread, async |_, (last, expected): (u16, Vec<u16>)| {
            let context = Link::Tcp.builder().port_range(30000..=last).build().unwrap();
            let listener = context.listen(ANY_PORT).await.unwrap();
            let links = connect_all(&context, listener.local_addr()).await;
            for _ in 0..LINKS {
                tokio::spawn(echo(listener.accept().await.unwrap()));
            }
            drop(listener);
            join_all(links.iter().map(assert_echoes)).await;
            assert_eq!(Vec::from_iter(listening_ports(process::id())), expected);
        });
        run(async {
            let hosts = Hosts::new();
            let cases = [(30000, vec![30000]), (30003, vec![30000, 30001])];
            for (host, case) in hosts.0.iter().zip(cases) {
                both.under(["ip", "netns", "exec", host]).spawn(case).join().await;
            }
        });
    }
}
