//! Dask's switches and addresses, and ucx-py's default address, compared with Python's answers.

use std::collections::BTreeSet;

use ucx_comm::dask::Comm;
use ucx_comm::{Context, Scope, SetBy, default_ip};

use super::process::{Python, peer, run};
use crate::support::Role;

#[test]
#[ignore = "needs Python ucxx; run scripts/test"]
fn dasks_switches_choose_the_same_transports() {
    let compare = Role::new(async |_, ()| {
        let mut python = Python::start(peer("settings.transports"));
        for _ in 0..32 {
            let line = python.hear().await;
            let [on, transports, manager] = line.split(';').collect::<Vec<_>>()[..] else {
                panic!("{line}");
            };
            let is_on = |switch| on.split(',').any(|name| name == switch);
            let context = Context::builder()
                .tcp(is_on("tcp"))
                .nvlink(is_on("nvlink"))
                .infiniband(is_on("infiniband"))
                .rdmacm(is_on("rdmacm"))
                .cuda_copy(is_on("cuda-copy"))
                .build()
                .unwrap_or_else(|error| panic!("{on}: {error}"));

            for (name, expected) in [("TLS", transports), ("SOCKADDR_TLS_PRIORITY", manager)] {
                let ours = context.ucx().settings().iter().find(|setting| {
                    setting.name == name
                        && setting.set_by == SetBy::Application
                        && setting.scope != Scope::SharedMemory
                });
                let ours = ours.map_or("", |setting| &setting.value);
                assert_eq!(set(ours), set(expected), "{name} with [{on}]");
            }
        }
        python.finish().await;
    });
    run(async { compare.env_remove("UCX_TLS").spawn(()).join().await });
}

fn set(list: &str) -> BTreeSet<&str> {
    list.split(',').collect()
}

#[test]
#[ignore = "needs Python ucxx; run scripts/test"]
fn the_default_address_is_ucxxs() {
    let compare = Role::new(async |_, ()| {
        let mut python = Python::start(peer("settings.default_address"));
        let ours = default_ip().map_or("none".into(), |ip| ip.to_string());
        assert_eq!(ours, python.hear().await);
        python.finish().await;
    });
    run(async {
        compare.env_remove("UCXPY_IFNAME").spawn(()).join().await;
        for interface in ["lo", "no-such-one"] {
            compare.env("UCXPY_IFNAME", interface).spawn(()).join().await;
        }
    });
}

#[test]
#[ignore = "needs Python ucxx; run scripts/test"]
fn both_of_dasks_schemes_are_dialled() {
    run(async {
        let context = Context::new().unwrap();
        let mut python = Python::start(peer("settings.both_schemes"));
        for scheme in ["ucx://", "ucxx://"] {
            let address = python.hear().await;
            assert!(address.starts_with(scheme), "{address}");
            let mut comm = Comm::connect(&context, &address).await.unwrap();
            assert_eq!(comm.recv().await.unwrap().as_str(), Some(scheme));
        }
        python.finish().await;
    });
}
