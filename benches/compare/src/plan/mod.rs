//! The rows of the comparison: who does what, and the targets that we hold ourselves to.

mod gpu;
mod groups;
mod growth;
mod host;
mod latency;
mod one_sided;
mod programs;

use crate::job::{Memory, Metric, Pattern, Peer, Work};
use crate::machine::Machine;

const KIB: usize = 1 << 10;
const MIB: usize = 1 << 20;
const GIB: usize = 1 << 30;
const MB: usize = 1_000_000;
const GB: usize = 1_000_000_000;

pub fn rows() -> Vec<Row> {
    [
        host::speed(),
        host::ping_pong(),
        host::costs(),
        host::loans(),
        latency::rows(),
        growth::rows(),
        programs::all_to_all(),
        programs::blocks(),
        programs::trickle(),
        groups::rows(),
        host::examples(),
        one_sided::host(),
        gpu::speed(),
        one_sided::gpu(),
        gpu::costs(),
    ]
    .into_iter()
    .flatten()
    .collect()
}

pub struct Row {
    pub name: String,
    pub title: String,
    pub cells: Vec<Cell>,
    pub targets: Vec<Target>,
    /// How long a turn is, as a multiple of the usual.
    pub pace: f64,
    /// Whether one round is enough.
    pub once: bool,
    least_cores: usize,
}

impl Row {
    fn new(name: impl Into<String>, title: impl Into<String>) -> Self {
        let (name, title) = (name.into(), title.into());
        let (cells, targets) = (Vec::new(), Vec::new());
        Self { name, title, cells, targets, pace: 1.0, once: false, least_cores: 2 }
    }

    /// Times each contender at each size.
    fn sweep(mut self, contenders: &[(&'static str, Peer, Work)], sizes: &[usize]) -> Self {
        for &size in sizes {
            for &(label, peer, work) in contenders {
                self = self.time(label, peer, Work { size, ..work });
            }
        }
        self.pace(0.3)
    }

    /// Times each peer, under its own name, on the same work.
    fn peers(self, peers: &[Peer], work: Work) -> Self {
        peers.iter().fold(self, |row, &peer| row.time(peer.label(), peer, work))
    }

    fn time(self, label: &'static str, peer: Peer, work: Work) -> Self {
        self.cell(label, Job::Warm(peer, work), Metric::Time)
    }

    fn cell(mut self, label: &'static str, job: Job, metric: Metric) -> Self {
        self.cells.push(Cell { label, job, metric });
        self
    }

    /// Sets a target for the first cell.
    fn target(self, rule: Rule) -> Self {
        let first = self.cells[0].label;
        self.target_for(first, rule)
    }

    fn target_for(mut self, cell: &'static str, rule: Rule) -> Self {
        self.targets.push(Target { cell, rule, size: None });
        self
    }

    /// Sets a target for a sweep's first contender.
    fn target_at_each_size(mut self, rule: Rule) -> Self {
        let cell = self.cells[0].label;
        let sizes = self.cells.iter().filter(|other| other.label == cell).map(Cell::size);
        self.targets.extend(sizes.map(|size| Target { cell, rule, size }));
        self
    }

    fn pace(self, pace: f64) -> Self {
        Self { pace, ..self }
    }

    fn once(self) -> Self {
        Self { once: true, ..self }
    }

    pub fn is_sweep(&self) -> bool {
        self.name.ends_with("-sweep")
    }

    /// Why this machine cannot run the row.
    pub fn obstacle(&self, machine: &Machine) -> Option<String> {
        let mut works = self.cells.iter().filter_map(|cell| cell.job.work());
        if machine.gpu.is_none() && works.any(|work| work.memory.is_device()) {
            return Some("no GPU that UCX can use".into());
        }
        (machine.cores.len() < self.least_cores)
            .then(|| format!("needs {} cores", self.least_cores))
    }
}

/// One figure of a row.
pub struct Cell {
    pub label: &'static str,
    pub job: Job,
    pub metric: Metric,
}

impl Cell {
    pub fn size(&self) -> Option<usize> {
        self.job.work().map(|work| work.size)
    }
}

#[derive(Clone, Copy, PartialEq)]
pub enum Job {
    /// In processes that other rows use too.
    Warm(Peer, Work),
    /// In new processes, for work that needs a clean state or leaves an unclean one.
    Fresh(Peer, Work),
    /// In a C program that `mpirun` starts.
    Mpi(Work),
    /// One of the repository's examples, which times itself and its baseline. The arguments follow
    /// `--bench`.
    Example(&'static str, &'static [&'static str]),
}

impl Job {
    pub fn work(&self) -> Option<&Work> {
        match self {
            Self::Warm(_, work) | Self::Fresh(_, work) | Self::Mpi(work) => Some(work),
            Self::Example(..) => None,
        }
    }
}

pub struct Target {
    pub cell: &'static str,
    pub rule: Rule,
    /// In a sweep, the size whose cells are meant.
    pub size: Option<usize>,
}

/// What a cell's figure has to be. A string is the label of another cell in the row.
#[derive(Clone, Copy)]
pub enum Rule {
    /// At most this multiple of the other figure.
    Within(f64, &'static str),
    /// The same, or else at most the second amount above it.
    WithinOr(f64, f64, &'static str),
    /// At least this multiple of the other's speed.
    Speed(f64, &'static str),
    /// The same against the fastest of several.
    SpeedOfFastest(f64, &'static [&'static str]),
    AtMost(f64),
    AtLeast(f64),
}

impl Rule {
    pub fn others(&self) -> &[&'static str] {
        match self {
            Self::Within(_, other) | Self::WithinOr(_, _, other) | Self::Speed(_, other) => {
                std::slice::from_ref(other)
            }
            Self::SpeedOfFastest(_, others) => others,
            Self::AtMost(_) | Self::AtLeast(_) => &[],
        }
    }
}

fn echo(memory: Memory, size: usize) -> Work {
    Work::new(Pattern::Echo, memory, 1, size)
}

fn message(memory: Memory, count: usize, size: usize) -> Work {
    Work::new(Pattern::Message, memory, count, size)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_target_names_cells_of_its_row() {
        for row in rows() {
            for Target { cell, rule, size } in &row.targets {
                let cells = || row.cells.iter().filter(|c| size.is_none() || c.size() == *size);
                for &label in rule.others().iter().chain([cell]) {
                    let matches = cells().filter(|cell| cell.label == label).count();
                    assert_eq!(matches, 1, "{label:?} in {}", row.name);
                }
            }
        }
    }
}
