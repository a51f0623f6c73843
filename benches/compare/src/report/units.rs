//! Figures as people read them.

use crate::job::Metric;

pub fn figure(metric: Metric, value: f64) -> String {
    match metric {
        Metric::Time | Metric::BaselineTime | Metric::Lateness => seconds(value),
        Metric::Median | Metric::Percentile99 | Metric::Percentile999 => seconds(value),
        Metric::CpuTime | Metric::BulkTime | Metric::FormingTime => seconds(value),
        Metric::NewLinkMemory | Metric::LinkMemory => bytes(value),
        Metric::Growth | Metric::SenderGrowth | Metric::DeviceGrowth => bytes(value),
        Metric::Cpu | Metric::Fairness | Metric::SharedLinks => {
            format!("{}%", number(100.0 * value))
        }
        Metric::Allocations | Metric::LinkDescriptors => number(value),
    }
}

pub fn seconds(value: f64) -> String {
    scaled(value * 1e9, 1000.0, ["ns", "µs", "ms", "s"])
}

pub fn bytes(value: f64) -> String {
    scaled(value, 1000.0, ["B", "kB", "MB", "GB"])
}

pub fn binary_size(value: usize) -> String {
    scaled(value as f64, 1024.0, ["B", "KiB", "MiB", "GiB"])
}

fn scaled(value: f64, step: f64, units: [&str; 4]) -> String {
    let power = (1..4).take_while(|&power| value >= 0.9995 * step.powi(power)).count();
    format!("{} {}", number(value / step.powi(power as i32)), units[power])
}

/// Three significant digits, or all of those before the point.
pub fn number(value: f64) -> String {
    let decimals = (2.0 - value.log10().floor()).clamp(0.0, 9.0) as usize;
    let text = format!("{value:.decimals$}");
    if decimals == 0 { text } else { text.trim_end_matches('0').trim_end_matches('.').into() }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn figures_keep_three_digits() {
        assert_eq!(seconds(150e-9), "150 ns");
        assert_eq!(seconds(1e-3), "1 ms");
        assert_eq!(bytes(12_345_678.0), "12.3 MB");
        assert_eq!(binary_size(64 << 10), "64 KiB");
        assert_eq!([0.0, 0.000_012_34, 10.0, 4321.9].map(number), ["0", "0.0000123", "10", "4322"]);
    }
}
