//! Peers on different UCX releases.

use std::env;
use std::net::SocketAddr;
use std::time::Duration;

use crate::common::{
    ANY_PORT, LARGE, PROMPTLY, assert_mentions, print_warnings, round_trip, serve_echoes,
};
use crate::support::{Link, Role, eventually, run, within};

/// The variables that hold the other releases' prefixes.
const OLDEST: &str = "UCX_COMM_TEST_UCX_1_18";
const FAULTY: &str = "UCX_COMM_TEST_UCX_1_20";
const NEWEST: &str = "UCX_COMM_TEST_UCX_1_22";

#[test]
#[ignore = "needs UCX 1.20"]
fn the_loopback_fault_of_1_20_is_named() {
    let both = Role::new(async |_, ()| {
        let context = Link::Tcp.context();
        let listener = context.listen(ANY_PORT).await.unwrap();
        let error = within(PROMPTLY, context.connect(listener.local_addr())).await.unwrap_err();
        assert_mentions(&error, &["UCX 1.20 cannot connect through `lo` alone"]);
    });
    let prefix = env::var_os(FAULTY).expect(FAULTY);
    run(async { both.env("LIBUCX_DIR", prefix).spawn(()).join().await });
}

#[test]
#[ignore = "needs UCX 1.18 and 1.22"]
fn different_releases_work_together_or_fail_quickly_and_say_why() {
    const QUICKLY: Duration = Duration::from_secs(8);
    let server = Role::new(async |parent, (link, address): (Link, SocketAddr)| {
        print_warnings();
        let listener = link.context().listen(address).await.unwrap();
        parent.tell(listener.local_addr());
        serve_echoes(listener).await
    });
    let client = Role::new(async |parent, (link, address): (Link, SocketAddr)| {
        // A connection that is made must go on to work.
        match within(QUICKLY, link.context().connect(address)).await {
            Ok(endpoint) => {
                within(QUICKLY, round_trip(&endpoint, 1, &[8, 20_000, LARGE])).await.unwrap();
                endpoint.close().await.unwrap();
                parent.tell(true);
            }
            Err(error) => {
                eprintln!("{error}");
                assert_mentions(&error, &[" runs UCX 1.", "this process runs 1.", "release"]);
                parent.tell(false);
            }
        }
    });

    let releases = [Some(OLDEST), None, Some(NEWEST)];
    let on = |role: &Role<_>, release: Option<&str>| match release {
        Some(name) => role.env("LIBUCX_DIR", env::var_os(name).expect(name)),
        None => role.clone(),
    };
    for link in Link::all() {
        for listens in releases {
            run(async {
                let server = on(&server, listens).spawn((link, ANY_PORT));
                let address = server.hear().await;
                // Its own release comes last, to show that the others did the server no harm.
                let others = releases.into_iter().filter(|&release| release != listens);
                for connects in others.chain([listens]) {
                    eprintln!("{connects:?} connects to {listens:?} over {link:?}");
                    let client = on(&client, connects).spawn((link, address));
                    let worked: bool = client.hear().await;
                    assert!(worked || connects != listens);
                    client.join().await;
                }
                eventually(|| server.output().matches(" runs UCX 1.").count() == 2).await;
            });
        }
    }
}
