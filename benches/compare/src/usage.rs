//! What a run costs besides time: allocations, CPU, memory, and the delay to other tasks.

use std::alloc::{GlobalAlloc, Layout, System};
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::mpsc;
use std::time::{Duration, Instant};

use anyhow::{Context as _, Result};
use rustix::time::{ClockId, clock_gettime};
use tokio::task::JoinHandle;
use tokio::time::MissedTickBehavior;

use crate::job::{Metric, Outcome};

const TICK: Duration = Duration::from_millis(1);

/// Watches this process for the length of one run.
pub struct Meter {
    ticker: Option<Ticker>,
    start: Instant,
    cpu: f64,
    allocations: u64,
}

impl Meter {
    pub fn start(timer: bool) -> Self {
        Self {
            ticker: timer.then(Ticker::start),
            start: Instant::now(),
            cpu: cpu_seconds(),
            allocations: ALLOCATIONS.load(Relaxed),
        }
    }

    pub fn stop(self, iterations: usize) -> Outcome {
        let allocations = (ALLOCATIONS.load(Relaxed) - self.allocations) as f64 / iterations as f64;
        let cpu = cpu_seconds() - self.cpu;
        let figures = [
            (Metric::Allocations, allocations),
            (Metric::Cpu, cpu / self.start.elapsed().as_secs_f64()),
            (Metric::CpuTime, cpu / iterations as f64),
        ];
        let lateness = self.ticker.map(|ticker| (Metric::Lateness, ticker.stop(self.start)));
        Outcome { figures: figures.into_iter().chain(lateness).collect(), ..Outcome::default() }
    }
}

/// A task that asks to wake every millisecond.
struct Ticker {
    task: JoinHandle<()>,
    wakes: mpsc::Receiver<Instant>,
}

impl Ticker {
    fn start() -> Self {
        let (woke, wakes) = mpsc::channel();
        let task = tokio::spawn(async move {
            let mut interval = tokio::time::interval(TICK);
            interval.set_missed_tick_behavior(MissedTickBehavior::Skip);
            while woke.send(Instant::now()).is_ok() {
                interval.tick().await;
            }
        });
        Self { task, wakes }
    }

    fn stop(self, start: Instant) -> f64 {
        self.task.abort();
        quantile(&mut delays(start, self.wakes.try_iter().chain([Instant::now()])), 0.99)
    }
}

/// How long each millisecond's deadline waited, so that a stall counts once for every tick it held.
fn delays(start: Instant, wakes: impl Iterator<Item = Instant>) -> Vec<f64> {
    let (mut due, mut delays) = (start, Vec::new());
    for wake in wakes {
        while due <= wake {
            delays.push((wake - due).as_secs_f64());
            due += TICK;
        }
    }
    delays
}

/// Interpolates between the two nearest values, of which there must be at least one.
pub fn quantile(values: &mut [f64], fraction: f64) -> f64 {
    values.sort_by(f64::total_cmp);
    let rank = (values.len() - 1) as f64 * fraction;
    let (below, above) = (values[rank.floor() as usize], values[rank.ceil() as usize]);
    below + (above - below) * rank.fract()
}

fn cpu_seconds() -> f64 {
    let time = clock_gettime(ClockId::ProcessCPUTime);
    time.tv_sec as f64 + time.tv_nsec as f64 / 1e9
}

/// The bytes of this process that are in memory now.
pub fn resident() -> Result<f64> {
    let statm = std::fs::read_to_string("/proc/self/statm")?;
    let pages: f64 = statm.split(' ').nth(1).context("/proc/self/statm is too short")?.parse()?;
    Ok(pages * rustix::param::page_size() as f64)
}

/// The bytes of data that this process has in memory, with a shared page divided among its users.
pub fn memory_share() -> Result<f64> {
    let total = |file, fields: &[&str]| {
        let text = std::fs::read_to_string(file).ok()?;
        let sizes = text.lines().filter_map(|line| {
            let size = fields.iter().find_map(|field| line.strip_prefix(field))?;
            size.trim_end_matches("kB").trim().parse::<f64>().ok()
        });
        sizes.reduce(|sum, size| sum + size).map(|kib| kib * 1024.0)
    };
    // Older kernels cannot leave out code, whose share changes as other processes start.
    total("/proc/self/smaps_rollup", &["Pss_Anon:", "Pss_Shmem:"])
        .or_else(|| total("/proc/self/smaps", &["Pss:"]))
        .context("/proc/self/smaps gives no sizes")
}

pub fn descriptors() -> Result<f64> {
    Ok(std::fs::read_dir("/proc/self/fd")?.count() as f64)
}

/// The most that [`resident`] has ever been.
pub fn peak_resident() -> f64 {
    // SAFETY: `rusage` is plain data, and the call only writes to it.
    let usage = unsafe {
        let mut usage: libc::rusage = std::mem::zeroed();
        libc::getrusage(libc::RUSAGE_SELF, &mut usage);
        usage
    };
    usage.ru_maxrss as f64 * 1024.0
}

static ALLOCATIONS: AtomicU64 = AtomicU64::new(0);

#[global_allocator]
static ALLOCATOR: Counting = Counting;

struct Counting;

impl Counting {
    fn count() {
        ALLOCATIONS.fetch_add(1, Relaxed);
    }
}

// SAFETY: every call goes to the system's allocator unchanged.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        Self::count();
        // SAFETY: the caller's promises are the ones that `System` needs.
        unsafe { System.alloc(layout) }
    }

    unsafe fn alloc_zeroed(&self, layout: Layout) -> *mut u8 {
        Self::count();
        // SAFETY: as in `alloc`.
        unsafe { System.alloc_zeroed(layout) }
    }

    unsafe fn realloc(&self, ptr: *mut u8, layout: Layout, size: usize) -> *mut u8 {
        Self::count();
        // SAFETY: as in `alloc`.
        unsafe { System.realloc(ptr, layout, size) }
    }

    unsafe fn dealloc(&self, ptr: *mut u8, layout: Layout) {
        // SAFETY: as in `alloc`.
        unsafe { System.dealloc(ptr, layout) }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn one_long_stall_shows_in_the_percentile() {
        let start = Instant::now();
        let wakes = (0..900).chain([1000]).map(|tick| start + TICK * tick);
        assert!(quantile(&mut delays(start, wakes), 0.99) > 0.08);
    }
}
