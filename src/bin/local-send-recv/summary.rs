//! The figures for one size, by ucx-py's formulas.

use serde::Serialize;
use ucx_comm::tools::page::Series;

use crate::job::Timing;
use crate::workload::Workload;

/// The most iterations that a chart shows one by one.
const CHART_POINTS: usize = 1001;

#[derive(Debug, Serialize)]
pub struct Summary {
    pub n_bytes: usize,
    pub latency_average_ns: u64,
    pub latency_median_ns: u64,
    pub bandwidth_average: Option<f64>,
    pub bandwidth_median: Option<f64>,
    /// Of the bytes that the client sent while timed.
    pub lent_bytes: u64,
    #[serde(skip)]
    pub sent_bytes: u64,
    #[serde(skip)]
    pub round_trips_ns: Vec<u64>,
    /// `None` for a loan that nobody reads, which takes the same time at any size.
    #[serde(skip)]
    moved_each_way: Option<usize>,
}

impl Summary {
    pub fn new(timing: Timing, workload: &Workload) -> Self {
        let Timing { n_bytes, round_trips_ns, lent_bytes } = timing;
        let sorted = sorted(&round_trips_ns);
        let median = (sorted[(sorted.len() - 1) / 2] + sorted[sorted.len() / 2]) as f64 / 2.0;
        let average = sorted.iter().sum::<u64>() as f64 / sorted.len() as f64;
        let transfer = n_bytes * workload.n_buffers;
        let moved_each_way = (lent_bytes == 0 || workload.touch).then_some(transfer);
        Self {
            n_bytes,
            latency_average_ns: (average / 2.0) as u64,
            latency_median_ns: (median / 2.0) as u64,
            bandwidth_average: moved_each_way.map(|bytes| bandwidth(bytes, average)),
            bandwidth_median: moved_each_way.map(|bytes| bandwidth(bytes, median)),
            lent_bytes,
            sent_bytes: transfer as u64 * workload.n_iter,
            round_trips_ns,
            moved_each_way,
        }
    }

    /// Each iteration's bandwidth and latency.
    pub fn iterations(&self) -> impl Iterator<Item = (Option<f64>, u64)> {
        self.round_trips_ns
            .iter()
            .map(|&ns| (self.moved_each_way.map(|bytes| bandwidth(bytes, ns as f64)), ns / 2))
    }

    pub fn series(&self) -> Series {
        let sorted = sorted(&self.round_trips_ns);
        let points = sorted.len().min(CHART_POINTS);
        let quantile = |point| sorted[point * (sorted.len() - 1) / (points - 1).max(1)];
        Series {
            bytes: self.n_bytes,
            latency: self.latency_median_ns as f64 / 1e9,
            bandwidth: self.bandwidth_median,
            spread: (0..points).map(|point| quantile(point) as f64 / 2e9).collect(),
        }
    }
}

fn bandwidth(bytes_each_way: usize, round_trip_ns: f64) -> f64 {
    2e9 * bytes_each_way as f64 / round_trip_ns
}

fn sorted(values: &[u64]) -> Vec<u64> {
    let mut sorted = values.to_vec();
    sorted.sort_unstable();
    sorted
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::workload::Object;

    fn summary(round_trips_ns: Vec<u64>) -> Summary {
        let workload = Workload {
            sizes: vec![500],
            n_buffers: 2,
            n_iter: round_trips_ns.len() as u64,
            n_warmup_iter: 0,
            object_type: Object::Host,
            reuse_alloc: false,
            touch: false,
        };
        Summary::new(Timing { n_bytes: 500, round_trips_ns, lent_bytes: 0 }, &workload)
    }

    #[test]
    fn the_average_bandwidth_is_total_bytes_over_total_time() {
        let summary = summary(vec![11_000, 1000, 3000, 1000]);
        assert_eq!((summary.latency_median_ns, summary.bandwidth_median), (1000, Some(1e9)));
        assert_eq!((summary.latency_average_ns, summary.bandwidth_average), (2000, Some(5e8)));
    }

    #[test]
    fn a_long_runs_chart_keeps_its_extremes() {
        let spread = summary((1..=100_000).rev().map(|n| 2 * n).collect()).series().spread;
        assert_eq!((spread.len(), spread[0], spread[CHART_POINTS - 1]), (CHART_POINTS, 1e-9, 1e-4));
    }
}
