//! Charts of round trips, against message size.

use plotly::box_plot::BoxPoints;
use plotly::common::{Marker, Mode};
use plotly::layout::{Axis, AxisType, RangeMode};
use plotly::{BoxPlot, Layout, Scatter, Trace};

use super::{Chart, axis};
use crate::tools::{format_bytes, format_rate};

const COLOUR: &str = "#0072b2";
const LATENCY: &str = "µs, half a round trip";

/// The round trips timed at one message size.
#[derive(Clone, Debug)]
pub struct Series {
    /// The bytes in one message.
    pub bytes: usize,
    /// The median latency in seconds.
    pub latency: f64,
    /// The median bandwidth in bytes a second, where there is one to speak of.
    pub bandwidth: Option<f64>,
    /// Latencies in seconds: each iteration's, or evenly spaced quantiles of a long run's.
    pub spread: Vec<f64>,
}

impl Chart {
    /// Median latency against size.
    pub fn latency_by_size(series: &[Series]) -> Self {
        let points =
            series.iter().map(|s| (s, s.latency * 1e6, format!("{:.3} µs", s.latency * 1e6)));
        Self::curve("Latency against size", logarithmic(LATENCY), points.collect())
    }

    /// Median bandwidth against size.
    pub fn bandwidth_by_size(series: &[Series]) -> Self {
        let points = series.iter().filter_map(|s| {
            s.bandwidth.map(|rate| (s, rate / f64::from(1 << 30), format_rate(rate)))
        });
        Self::curve(
            "Bandwidth against size",
            axis("GiB/s").range_mode(RangeMode::ToZero),
            points.collect(),
        )
    }

    /// A box of the iterations' latencies at each size.
    pub fn spread(series: &[Series]) -> Self {
        let boxes = series.iter().map(|series| -> Box<dyn Trace> {
            BoxPlot::new(series.spread.iter().map(|seconds| seconds * 1e6).collect())
                .name(size(series))
                .box_points(BoxPoints::Outliers)
                .marker(Marker::new().color(COLOUR).size(3))
        });
        let layout = Layout::new()
            .x_axis(axis("message size").type_(AxisType::Category))
            .y_axis(logarithmic(LATENCY))
            .show_legend(false);
        Self { wide: true, ..Self::new("Spread of iterations", boxes.collect(), layout) }
    }

    fn curve(title: &'static str, y: Axis, points: Vec<(&Series, f64, String)>) -> Self {
        // A logarithmic axis has no zero, so an empty message stands at half a byte.
        let x: Vec<_> = points.iter().map(|(series, ..)| (series.bytes as f64).max(0.5)).collect();
        let sizes: Vec<_> = points.iter().map(|(series, ..)| size(series)).collect();
        let notes = points.iter().map(|(series, _, value)| format!("{}<br>{value}", size(series)));
        let line = Scatter::new(x.clone(), points.iter().map(|(_, y, _)| *y).collect())
            .mode(Mode::LinesMarkers)
            .marker(Marker::new().color(COLOUR))
            .hover_text_array(notes.collect())
            .hover_template("%{hovertext}<extra></extra>");
        let layout = Layout::new()
            .x_axis(logarithmic("message size").tick_values(x).tick_text(sizes))
            .y_axis(y);
        Self::new(title, vec![line], layout)
    }
}

fn logarithmic(title: &str) -> Axis {
    axis(title).type_(AxisType::Log)
}

fn size(series: &Series) -> String {
    format_bytes(series.bytes as f64).replace(".00", "")
}
