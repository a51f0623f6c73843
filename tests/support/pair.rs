//! Two connected processes.

use std::time::Duration;

use ucx_comm::{Context, ContextBuilder, Endpoint};

use super::{Control, Flavor, Link, Packets, Peer, Role, Runner};

/// Runs `here` in the test's process and `there` in a child, connected by each [`Link`] in turn.
#[track_caller]
pub fn pair(here: impl AsyncFn(&Here), there: impl AsyncFnOnce(&There)) {
    Pair::new().run(here, there);
}

/// One end of a connection. It stays open until both ends have finished.
#[derive(Debug)]
pub struct Side<P> {
    pub context: Context,
    pub endpoint: Endpoint,
    pub link: Link,
    /// The other process.
    pub peer: P,
}

/// The end in the test's process, which accepted the connection.
pub type Here = Side<Peer>;
/// The end in the child, which made the connection.
pub type There = Side<Control>;

/// [`pair`], with options.
#[derive(Debug)]
pub struct Pair {
    links: Vec<Link>,
    runner: Runner,
    flavor: Flavor,
    here: Configure,
    there: Configure,
    env: Vec<(String, String)>,
}

type Configure = fn(ContextBuilder) -> ContextBuilder;

impl Pair {
    pub fn new() -> Self {
        Self {
            links: Link::all(),
            runner: Runner::new(),
            flavor: Flavor::CurrentThread,
            here: |builder| builder,
            there: |builder| builder,
            env: Vec::new(),
        }
    }

    pub fn only(self, link: Link) -> Self {
        Self { links: vec![link], ..self }
    }

    /// Sets the deadline for each link.
    pub fn deadline(self, deadline: Duration) -> Self {
        Self { runner: self.runner.deadline(deadline), ..self }
    }

    /// Sets both processes' executor.
    pub fn flavor(self, flavor: Flavor) -> Self {
        Self { runner: self.runner.flavor(flavor), flavor, ..self }
    }

    pub fn configure(self, both: Configure) -> Self {
        Self { here: both, there: both, ..self }
    }

    pub fn configure_here(self, here: Configure) -> Self {
        Self { here, ..self }
    }

    pub fn configure_there(self, there: Configure) -> Self {
        Self { there, ..self }
    }

    /// Sets a variable in the child's environment.
    pub fn env(mut self, name: &str, value: &str) -> Self {
        self.env.push((name.into(), value.into()));
        self
    }

    #[track_caller]
    pub fn run(self, here: impl AsyncFn(&Here), there: impl AsyncFnOnce(&There)) {
        let role = Role::on(self.flavor, async |peer, link: Link| {
            let context = (self.there)(link.builder()).build().unwrap();
            let endpoint = peer.connect(&context).await;
            let side = Side { context, endpoint, link, peer };
            there(&side).await;
            side.peer.meet().await;
        });
        let role = self.env.iter().fold(role, |role, (name, value)| role.env(name, value));

        for link in self.links {
            eprintln!("over {link:?}");
            self.runner.run(async {
                let (peer, packets) = (role.spawn(link), Packets::from_now());
                let context = (self.here)(link.builder()).build().unwrap();
                let endpoint = peer.accept(&context).await;
                assert_eq!(endpoint.transports().host(), link.transport());
                let side = Side { context, endpoint, link, peer };
                here(&side).await;
                if side.peer.is_running() {
                    side.peer.meet().await;
                }
                side.peer.status().await;
                if link == Link::Rdma {
                    packets.assert_carried(side.endpoint.stats().received.host_bytes);
                }
            });
        }
    }
}
