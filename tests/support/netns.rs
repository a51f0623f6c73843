//! Two hosts, played by two network namespaces with a cable between them. It needs root and `ip`.

use std::process::{self, Command};
use std::sync::atomic::{AtomicUsize, Ordering};
use std::thread;
use std::time::Instant;

/// The namespaces' names. They are 192.0.2.1 and 192.0.2.2 on the device `wire`, have no route to
/// anywhere but each other, and are deleted on drop.
pub struct Hosts(pub [String; 2]);

impl Hosts {
    pub fn new() -> Self {
        static NEXT: AtomicUsize = AtomicUsize::new(0);
        let hosts = Self([(); 2].map(|()| {
            format!("ucx-comm-test-{}-{}", process::id(), NEXT.fetch_add(1, Ordering::Relaxed))
        }));
        let [first, second] = &hosts.0;
        ip(&format!("netns add {first}"));
        ip(&format!("netns add {second}"));
        ip(&format!("-n {first} link add wire type veth peer name wire netns {second}"));
        for (host, number) in hosts.0.iter().zip(1..) {
            ip(&format!("-n {host} address add 192.0.2.{number}/24 dev wire"));
            ip(&format!("-n {host} link set wire up"));
            ip(&format!("-n {host} link set lo up"));
        }
        hosts.0.iter().for_each(|host| await_link(host, "wire"));
        hosts
    }
}

impl Drop for Hosts {
    fn drop(&mut self) {
        for host in &self.0 {
            let _ = Command::new("ip").args(["netns", "delete", host]).status();
        }
    }
}

/// Runs `ip`, which must succeed, and returns what it printed.
pub fn ip(arguments: &str) -> String {
    let output =
        Command::new("ip").args(arguments.split_whitespace()).output().expect("cannot run ip");
    assert!(output.status.success(), "ip {arguments}: {}", String::from_utf8_lossy(&output.stderr));
    String::from_utf8(output.stdout).unwrap()
}

/// The kernel can take a second to report a link as running, and UCX ignores it until then.
pub fn await_link(host: &str, device: &str) {
    let start = Instant::now();
    while !ip(&format!("-n {host} link show {device}")).contains("state UP") {
        assert!(start.elapsed().as_secs() < 20, "{device} did not come up in {host}");
        thread::yield_now();
    }
}
