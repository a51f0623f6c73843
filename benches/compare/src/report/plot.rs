//! Latency and bandwidth against size, one pair of charts for each sweep.

use anyhow::Result;
use plotters::coord::Shift;
use plotters::prelude::*;

use super::units::{binary_size, bytes, seconds};
use super::{Figures, Report, RowReport};

const CHART: (u32, u32) = (500, 360);
const LEGEND: u32 = 190;
const FONT: (&str, u32) = ("sans-serif", 15);

/// Ours comes first. The rest are from Paul Tol's palettes, which suit colour-blind readers.
const COLORS: [RGBColor; 9] = [
    RGBColor(204, 51, 17),
    RGBColor(51, 34, 136),
    RGBColor(17, 119, 51),
    RGBColor(51, 187, 238),
    RGBColor(153, 153, 51),
    RGBColor(170, 68, 153),
    RGBColor(68, 170, 153),
    RGBColor(238, 119, 51),
    RGBColor(136, 136, 136),
];

pub fn draw(report: &Report) -> Result<String> {
    let measured = |row: &&RowReport| row.sweep && row.cells.iter().any(|c| c.figures().is_ok());
    let sweeps: Vec<_> = report.rows.iter().filter(measured).collect();
    let size = (2 * CHART.0 + LEGEND, (CHART.1 * sweeps.len() as u32).max(40));
    let mut svg = String::new();
    {
        let page = SVGBackend::with_string(&mut svg, size).into_drawing_area();
        page.fill(&WHITE)?;
        if sweeps.is_empty() {
            page.draw(&Text::new("This run had no size sweep.", (12, 12), FONT))?;
        }
        for (row, strip) in sweeps.iter().zip(page.split_evenly((sweeps.len().max(1), 1))) {
            let areas = strip.split_by_breakpoints([CHART.0, 2 * CHART.0], [0_u32; 0]);
            chart(&areas[0], row, "half a round trip", |_, figures| figures.median, seconds)?;
            let rate = |size, figures: &Figures| size / figures.median;
            chart(&areas[1], row, "bandwidth", rate, |rate| format!("{}/s", bytes(rate)))?;
            legend(&areas[2], row)?;
        }
        page.present()?;
    }
    Ok(svg)
}

fn chart(
    area: &DrawingArea<SVGBackend, Shift>,
    row: &RowReport,
    quantity: &str,
    value: impl Fn(f64, &Figures) -> f64,
    unit: impl Fn(f64) -> String,
) -> Result<()> {
    let points = |label| {
        let cells = row.cells.iter().filter(|cell| cell.label == label);
        let sized = cells.filter_map(|cell| Some((cell.size? as f64, cell.figures().ok()?)));
        sized.map(|(size, figures)| (size, value(size, figures))).collect::<Vec<_>>()
    };
    let lines: Vec<_> = row.series().map(points).collect();
    let span = |pick: fn(&(f64, f64)) -> f64| {
        let values = || lines.iter().flatten().map(pick);
        values().fold(f64::MAX, f64::min) / 1.5..values().fold(0.0, f64::max) * 1.5
    };
    let mut chart = ChartBuilder::on(area)
        .caption(format!("{}: {quantity}", row.title), (FONT.0, 19))
        .margin(14)
        .x_label_area_size(26)
        .y_label_area_size(70)
        .build_cartesian_2d(span(|p| p.0).log_scale().base(2.0), span(|p| p.1).log_scale())?;
    chart
        .configure_mesh()
        .max_light_lines(0)
        .bold_line_style(BLACK.mix(0.1))
        .label_style(FONT)
        .x_labels(8)
        .x_label_formatter(&|&size| binary_size(size.round() as usize))
        .y_label_formatter(&|&value| unit(value))
        .draw()?;
    for (i, line) in lines.into_iter().enumerate().rev() {
        chart.draw_series(LineSeries::new(line, style(i)).point_size(2))?;
    }
    Ok(())
}

fn legend(area: &DrawingArea<SVGBackend, Shift>, row: &RowReport) -> Result<()> {
    for (i, label) in row.series().enumerate() {
        let y = 60 + 24 * i as i32;
        area.draw(&PathElement::new([(0, y), (22, y)], style(i)))?;
        area.draw(&Text::new(label, (30, y - 5), FONT))?;
    }
    Ok(())
}

fn style(series: usize) -> ShapeStyle {
    COLORS[series % COLORS.len()].filled().stroke_width(if series == 0 { 3 } else { 1 })
}
