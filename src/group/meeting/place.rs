//! Where rank 0 waits, and how the others find it there.

use std::hash::{BuildHasher, RandomState};
use std::io::{self, Write};
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::ops::Range;
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};
use std::{fmt, fs};

use bytes::Buf;
use tokio::net::{TcpListener, TcpSocket, TcpStream, lookup_host};
use tokio::time::{sleep, timeout};

use super::Terms;
use super::wire::Greeting;
use crate::group::wire::VERSION;
use crate::{Address, Error, Result, default_ip, error};

/// Below those that the kernel hands out, and torchrun's usual ones.
const PORTS: Range<u16> = 20_000..29_000;
/// How long one call waits to be greeted.
const PATIENCE: Duration = Duration::from_secs(5);
/// How long a file may be seen without its contents.
const TIME_TO_WRITE: Duration = Duration::from_millis(200);
const BACKLOG: u32 = 4096;

#[derive(Clone, Debug, PartialEq)]
pub(in crate::group) enum Place {
    Address(Address),
    /// On this host, at a port that follows from the job's name.
    Host(String),
    Folder(PathBuf),
}

/// Why a call to rank 0 came to nothing.
pub(super) enum Absent {
    NotYet(String),
    ForGood(Error),
}

impl Place {
    /// Starts to listen as rank 0. `None` if another process is doing so.
    pub(super) async fn open(&self, terms: &Terms) -> Result<Option<Opened>> {
        let address = match self.locate(&terms.job) {
            Location::Socket(address) => address,
            Location::File(path) => return self.open_file(terms, path).await,
        };
        let found = lookup_host(&address).await.map_err(|cause| {
            error!(InvalidAddress from cause, "cannot look up {address}, where rank 0 is to listen: {cause}; check the name")
        })?;
        let mut found = Vec::from_iter(found);
        found.sort_by_key(SocketAddr::is_ipv6);
        let mut outcome = Err(io::ErrorKind::AddrNotAvailable.into());
        for one in found {
            outcome = bind(widen(&address, one));
            if !outcome.as_ref().is_err_and(|error| error.kind() != io::ErrorKind::AddrInUse) {
                break;
            }
        }
        match outcome {
            Ok(socket) => Ok(Some(Opened::new(socket))),
            Err(_) if self.call(&terms.job).await.is_ok() => Ok(None),
            Err(cause) => Err(cannot_listen(&address, cause)),
        }
    }

    async fn open_file(&self, terms: &Terms, path: PathBuf) -> Result<Option<Opened>> {
        let loopback = Ipv4Addr::LOCALHOST.into();
        let ip = match terms.ip {
            Some(ip) => ip,
            None if terms.is_one_host => loopback,
            None => default_ip().unwrap_or(loopback),
        };
        let socket = bind((ip, 0).into()).map_err(|cause| cannot_listen(ip, cause))?;
        let mut address = socket.local_addr().map_err(|cause| cannot_listen(ip, cause))?;
        if ip.is_unspecified() {
            address.set_ip(default_ip().unwrap_or(loopback));
        }
        let mut opened = Opened::new(socket);
        let text = format!("{address} {}\n", opened.group);
        let unwritable = |cause: io::Error| error!(InvalidInput from cause, "cannot write {}: {cause}; give the group a `folder` that exists and that all ranks share, or set UCXCOMM_FOLDER", path.display());
        loop {
            match fs::File::create_new(&path) {
                Ok(mut file) => {
                    opened.file = Some((path.clone(), text.clone()));
                    file.write_all(text.as_bytes()).map_err(unwritable)?;
                    return Ok(Some(opened));
                }
                Err(cause) if cause.kind() == io::ErrorKind::AlreadyExists => {}
                Err(cause) => return Err(unwritable(cause)),
            }
            if read_file(&path).is_err() {
                sleep(TIME_TO_WRITE).await;
            }
            let before = read_file(&path).ok();
            if !matches!(self.call(&terms.job).await, Err(Absent::NotYet(_))) {
                return Ok(None);
            }
            // A rank 0 that was killed has left it.
            if read_file(&path).ok() == before
                && let Err(cause) = fs::remove_file(&path)
                && cause.kind() != io::ErrorKind::NotFound
            {
                return Err(unwritable(cause));
            }
        }
    }

    /// Calls rank 0 once.
    pub(super) async fn call(&self, job: &str) -> Result<(TcpStream, Greeting), Absent> {
        let not_yet = |cause: io::Error| Absent::NotYet(cause.to_string());
        let (address, group) = match self.locate(job) {
            Location::Socket(address) => (address, None),
            Location::File(path) => {
                read_file(&path).map(|(address, group)| (address, Some(group))).map_err(not_yet)?
            }
        };
        let greeted = timeout(PATIENCE, async {
            let mut stream = TcpStream::connect(&address).await?;
            // A socket that is given the very port that it calls is connected to itself.
            if stream.local_addr()? == stream.peer_addr()? {
                return Err(io::ErrorKind::ConnectionRefused.into());
            }
            stream.set_nodelay(true)?;
            let greeting = Greeting::read(&mut stream).await?;
            Ok((stream, greeting))
        });
        let greeted = greeted.await.unwrap_or_else(|_| Err(io::ErrorKind::TimedOut.into()));
        let (stream, greeting) =
            greeted.map_err(|cause: io::Error| Absent::NotYet(format!("{address}: {cause}")))?;
        if group.is_some() && group != greeting.map(|greeting| greeting.group) {
            return Err(Absent::NotYet("the file is from an earlier run".into()));
        }
        match greeting {
            Some(greeting) if greeting.version == VERSION => Ok((stream, greeting)),
            Some(Greeting { version, .. }) => Err(Absent::ForGood(error!(
                Protocol,
                "rank 0 speaks version {version} of the group's protocol, and this process version \
                 {VERSION}; run the same program on every rank"
            ))),
            None => Err(Absent::ForGood(error!(
                Protocol,
                "what listens on {address} is not rank 0 of a group; choose a free port with the \
                 group's `address`, or UCXCOMM_ADDRESS"
            ))),
        }
    }

    pub(super) fn locate(&self, job: &str) -> Location {
        let hash = sha1_smol::Sha1::from(job).digest().bytes().as_slice().get_u64();
        match self {
            Self::Address(address) => Location::Socket(address.as_str().into()),
            Self::Host(host) => {
                let port = PORTS.start + (hash % PORTS.len() as u64) as u16;
                let is_ipv6 = host.parse::<Ipv6Addr>().is_ok();
                Location::Socket(if is_ipv6 {
                    format!("[{host}]:{port}")
                } else {
                    format!("{host}:{port}")
                })
            }
            Self::Folder(folder) => {
                let user = rustix::process::geteuid().as_raw();
                let path = folder.join(format!("ucx-comm-group-{user}-{hash:016x}"));
                Location::File(std::path::absolute(&path).unwrap_or(path))
            }
        }
    }
}

/// A [`Place`], for one job.
pub(super) enum Location {
    Socket(String),
    File(PathBuf),
}

impl fmt::Display for Location {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Socket(address) => address.fmt(f),
            Self::File(path) => path.display().fmt(f),
        }
    }
}

/// Rank 0's socket. Dropping it removes the file that leads there.
pub(super) struct Opened {
    socket: TcpListener,
    group: u64,
    /// With what was written to it.
    file: Option<(PathBuf, String)>,
}

impl Opened {
    pub(super) fn given(socket: std::net::TcpListener) -> Result<Self> {
        let socket = socket.set_nonblocking(true).and_then(|()| TcpListener::from_std(socket));
        socket.map(Self::new).map_err(|cause| cannot_listen("the given socket", cause))
    }

    fn new(socket: TcpListener) -> Self {
        let group = RandomState::new().hash_one((SystemTime::now(), std::process::id()));
        Self { socket, group, file: None }
    }

    pub(super) fn socket(&self) -> &TcpListener {
        &self.socket
    }

    pub(super) fn ip(&self) -> IpAddr {
        self.socket.local_addr().map_or(Ipv4Addr::LOCALHOST.into(), |address| address.ip())
    }

    pub(super) fn greeting(&self) -> Greeting {
        Greeting { version: VERSION, group: self.group, is_everywhere: self.ip().is_unspecified() }
    }
}

impl Drop for Opened {
    fn drop(&mut self) {
        if let Some((path, ours)) = &self.file
            && fs::read_to_string(path).is_ok_and(|text| ours.starts_with(&text))
        {
            let _ = fs::remove_file(path);
        }
    }
}

/// Rank 0's address, and the number of its group.
fn read_file(path: &Path) -> io::Result<(String, u64)> {
    let text = fs::read_to_string(path)?;
    let fields = text.strip_suffix('\n').and_then(|line| line.split_once(' '));
    let parsed = fields.and_then(|(address, group)| {
        Some((address.parse::<SocketAddr>().ok()?.to_string(), group.parse().ok()?))
    });
    parsed.ok_or_else(|| io::Error::other("the file is incomplete"))
}

/// Many hosts know their own name as a loopback address, while the others know it as a real one.
fn widen(given: &str, found: SocketAddr) -> SocketAddr {
    let is_name = given.parse::<SocketAddr>().is_err() && !given.starts_with("localhost:");
    let everywhere = (is_name && found.ip().is_loopback()).then(|| unspecified(found.ip()));
    SocketAddr::new(everywhere.unwrap_or(found.ip()), found.port())
}

/// All the host's addresses of the same family.
pub(super) fn unspecified(like: IpAddr) -> IpAddr {
    if like.is_ipv4() { Ipv4Addr::UNSPECIFIED.into() } else { Ipv6Addr::UNSPECIFIED.into() }
}

fn bind(address: SocketAddr) -> io::Result<TcpListener> {
    let socket = if address.is_ipv4() { TcpSocket::new_v4() } else { TcpSocket::new_v6() }?;
    socket.set_reuseaddr(true)?;
    socket.bind(address)?;
    socket.listen(BACKLOG)
}

fn cannot_listen(address: impl fmt::Display, cause: io::Error) -> Error {
    let text = format!("rank 0 cannot listen on {address}: {cause}");
    if cause.kind() == io::ErrorKind::AddrInUse {
        error!(AddressInUse from cause, "{text}; choose a free port with the group's `address`, or UCXCOMM_ADDRESS")
    } else {
        error!(InvalidAddress from cause, "{text}; give an address of the host on which rank 0 runs")
    }
}
