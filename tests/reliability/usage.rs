//! What a process is using, according to the kernel.
//!
//! Tests share their own process, so they measure children.

use std::collections::BTreeSet;
use std::time::Duration;
use std::{fs, process};

use rustix::process::{Resource, Rlimit, setrlimit};
use rustix::time::{ClockId, clock_gettime};

use crate::support::{KIB, MIB};

/// The share of one core that this process uses while `work` runs.
pub async fn core_share(work: impl Future<Output = ()>) -> f64 {
    let read = |clock| Duration::try_from(clock_gettime(clock)).unwrap();
    let (cpu, wall) = (read(ClockId::ProcessCPUTime), read(ClockId::Monotonic));
    work.await;
    (read(ClockId::ProcessCPUTime) - cpu).div_duration_f64(read(ClockId::Monotonic) - wall)
}

pub fn descriptors(pid: u32) -> usize {
    fs::read_dir(format!("/proc/{pid}/fd")).unwrap().count()
}

/// The IPv4 ports on which the process listens. Each network worker has one.
pub fn listening_ports(pid: u32) -> BTreeSet<u16> {
    const LISTENING: &str = "0A";
    let files = fs::read_dir(format!("/proc/{pid}/fd")).unwrap();
    let own: Vec<_> = files.filter_map(|file| fs::read_link(file.ok()?.path()).ok()).collect();
    let table = fs::read_to_string(format!("/proc/{pid}/net/tcp")).unwrap();
    let rows = table.lines().map(|row| row.split_whitespace().collect::<Vec<_>>());
    rows.filter(|row| row[3] == LISTENING && own.contains(&format!("socket:[{}]", row[9]).into()))
        .map(|row| u16::from_str_radix(row[1].split_once(':').unwrap().1, 16).unwrap())
        .collect()
}

/// Bytes of private memory in RAM.
pub fn resident(pid: u32) -> usize {
    status_bytes(pid, "RssAnon:")
}

/// Bytes in RAM that are not from a program's files, with each shared page counted once overall.
pub fn footprint(pid: u32) -> usize {
    ["Pss_Anon:", "Pss_Shmem:"].map(|field| bytes_in(pid, "smaps_rollup", field)).iter().sum()
}

/// Lets this process map only 256 MiB more than it already has.
pub fn cap_memory() {
    let limit = Some((status_bytes(process::id(), "VmSize:") + 256 * MIB) as u64);
    setrlimit(Resource::As, Rlimit { current: limit, maximum: limit }).unwrap();
}

fn status_bytes(pid: u32, field: &str) -> usize {
    bytes_in(pid, "status", field)
}

fn bytes_in(pid: u32, file: &str, field: &str) -> usize {
    let status = fs::read_to_string(format!("/proc/{pid}/{file}")).unwrap();
    let value = status.lines().find_map(|line| line.strip_prefix(field)).unwrap();
    value.trim_end_matches("kB").trim().parse::<usize>().unwrap() * KIB
}

/// How many shared-memory segments the process has mapped, its peers' included.
pub fn attached_segments(pid: u32) -> usize {
    let maps = fs::read_to_string(format!("/proc/{pid}/maps")).unwrap();
    maps.lines().filter(|line| line.contains("/SYSV") || line.contains("/dev/shm/")).count()
}

/// The process that made each System V segment on this machine that holds any memory.
///
/// UCX marks a segment for removal just after making it, and before touching it. A process that is
/// killed in between leaves an empty one, which nothing above UCX can prevent.
pub fn segment_creators() -> Vec<u32> {
    let table = fs::read_to_string("/proc/sysvipc/shm").unwrap();
    let mut rows = table.lines().map(|row| row.split_whitespace().collect::<Vec<_>>());
    let names = rows.next().unwrap();
    let [creator, resident] =
        ["cpid", "rss"].map(|column| names.iter().position(|&name| name == column).unwrap());
    rows.filter(|row| row[resident] != "0").map(|row| row[creator].parse().unwrap()).collect()
}
