//! What two processes must have in common in order to share memory.

use std::os::unix::fs::MetadataExt;
use std::{fs, io};

use bytes::Buf;

use crate::protocol::hello::Properties;
use crate::ucp::queue;
use crate::ucp::settings::Setting;

/// Each namespace that must be shared, and how containers come to share it. UCX's segments live in
/// the first, it wakes a peer through an abstract socket, and files and memory are found by process id.
const NAMESPACES: [(&str, &str, &str, &str); 3] = [
    ("ipc", "IPC", "--ipc=host", "hostIPC"),
    ("net", "network", "--network=host", "hostNetwork"),
    ("pid", "PID", "--pid=host", "hostPID"),
];

pub(super) struct Host {
    boot_id: String,
    /// The inode of each of [`NAMESPACES`].
    namespaces: [u64; 3],
    user: u32,
}

/// Where a peer runs.
pub(super) enum Whereabouts {
    Here,
    /// On this host, but kept apart for this reason, which comes with its remedy.
    Isolated(String),
    Elsewhere,
}

impl Host {
    pub(super) fn current() -> io::Result<Self> {
        let mut namespaces = [0; 3];
        for (inode, (name, ..)) in namespaces.iter_mut().zip(NAMESPACES) {
            *inode = fs::metadata(format!("/proc/self/ns/{name}"))?.ino();
        }
        let boot_id = fs::read_to_string("/proc/sys/kernel/random/boot_id")?;
        Ok(Self { boot_id, namespaces, user: rustix::process::geteuid().as_raw() })
    }

    /// See [`Hello::host`](crate::protocol::hello::Hello::host).
    pub(super) fn hash(&self, settings: &[Setting]) -> u64 {
        let mut hash = sha1_smol::Sha1::from(&self.boot_id);
        self.namespaces.iter().for_each(|inode| hash.update(&inode.to_le_bytes()));
        hash.update(&self.user.to_le_bytes());
        hash.update(queue::stock_geometry(settings).as_bytes());
        hash.digest().bytes().as_slice().get_u64() | 1
    }

    pub(super) fn properties(&self) -> Properties {
        let boot = sha1_smol::Sha1::from(&self.boot_id).digest().bytes().as_slice().get_u64();
        let namespaces = NAMESPACES.into_iter().map(|(name, ..)| name).zip(self.namespaces);
        let all = namespaces.chain([("boot", boot), ("user", self.user.into())]);
        all.map(|(name, value)| (name.to_owned(), value)).collect()
    }

    pub(super) fn locate(&self, peer: &Properties) -> Whereabouts {
        let ours = self.properties();
        let differs = |name: &str| ours.get(name) != peer.get(name);
        if differs("boot") {
            return Whereabouts::Elsewhere;
        }
        let (mut kinds, mut flags, mut fields) = (Vec::new(), Vec::new(), Vec::new());
        for (_, kind, flag, field) in NAMESPACES.into_iter().filter(|(name, ..)| differs(name)) {
            kinds.push(kind);
            flags.push(flag);
            fields.push(format!("`{field}: true`"));
        }
        if !kinds.is_empty() {
            return Whereabouts::Isolated(format!(
                "it is in another {} namespace; give both containers Docker's `{}`, or both pods {}, \
                 or put both in one pod with `shareProcessNamespace: true`",
                kinds.join(" and "),
                flags.join(" "),
                fields.join(" and ")
            ));
        }
        if differs("user") {
            let cause =
                "it runs as another user; run both as one (Docker's `--user`, a pod's `runAsUser`)";
            return Whereabouts::Isolated(cause.into());
        }
        Whereabouts::Here
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_what_differs_is_named() {
        let host =
            |boot_id: &str, namespaces, user| Host { boot_id: boot_id.into(), namespaces, user };
        let locate = |peer: Host| match host("a", [1, 2, 3], 0).locate(&peer.properties()) {
            Whereabouts::Here => "here".into(),
            Whereabouts::Elsewhere => "elsewhere".into(),
            Whereabouts::Isolated(cause) => cause,
        };
        assert_eq!(locate(host("a", [1, 2, 3], 0)), "here");
        assert_eq!(locate(host("b", [1, 2, 9], 0)), "elsewhere");
        assert!(
            locate(host("a", [1, 2, 9], 0)).contains("`--pid=host`, or both pods `hostPID: true`,")
        );
        assert!(locate(host("a", [9, 2, 9], 0)).contains("`--ipc=host --pid=host`"));
        assert!(locate(host("a", [1, 2, 3], 7)).contains("another user"));
    }
}
