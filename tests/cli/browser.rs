//! The HTML report, in headless Chromium.

use std::fs;
use std::path::Path;

use serde::Deserialize;
use ucx_comm::tools::Table;
use ucx_comm::tools::page::{Chart, Destination, Page, Phase, Span, Worker};

use crate::program::{program, run, send_recv};

/// What `inspect.js` saw.
#[derive(Debug, Deserialize)]
struct Seen {
    titles: Vec<String>,
    rows: Vec<String>,
    ticks: Vec<String>,
    /// The bars, points or boxes in each chart.
    marks: Vec<usize>,
    /// The label shown over the first chart's first mark.
    hover: String,
    /// The magnification after a drag across the first chart.
    zoom: f64,
    /// Elements that only injected markup could have made.
    foreign: usize,
    requests: Vec<String>,
    problems: Vec<String>,
}

async fn open(report: &Path) -> Seen {
    let probe = format!("<head><script>{}</script>", include_str!("inspect.js"));
    fs::write(report, fs::read_to_string(report).unwrap().replacen("<head>", &probe, 1)).unwrap();
    let profile = tempfile::tempdir().unwrap();
    let output = run(program("chromium")
        .args(["--headless", "--no-sandbox", "--disable-gpu", "--disable-background-networking"])
        .args(["--host-resolver-rules=MAP * ~NOTFOUND", "--window-size=1300,1500"])
        .args(["--virtual-time-budget=10000", "--dump-dom"])
        .arg(format!("--user-data-dir={}", profile.path().display()))
        .arg(format!("file://{}", report.display())))
    .await;
    let json = output.succeeded().stdout.split("SEEN").nth(1).unwrap();
    let seen: Seen = serde_json::from_str(json).expect("the inspection did not finish");
    assert!(seen.requests.is_empty() && seen.problems.is_empty(), "{seen:#?}");
    assert_eq!(seen.foreign, 0);
    assert!(seen.zoom > 2.0, "{seen:#?}");
    seen
}

#[tokio::test]
#[ignore = "needs Chromium; run scripts/test"]
async fn a_sweep_draws_every_size() {
    let folder = tempfile::tempdir().unwrap();
    let report = folder.path().join("<img src=x>.html");
    run(send_recv("--sweep 8..2KiB --report").arg(&report)).await.succeeded();
    let plain = folder.path().join("report.html");
    fs::rename(report, &plain).unwrap();

    let seen = open(&plain).await;
    let charts = ["Latency against size", "Bandwidth against size", "Spread of iterations"];
    assert_eq!(seen.titles[2..5], charts);
    assert_eq!(seen.marks[..2], [5, 5]);
    assert!(seen.marks[2] >= 5);
    assert!(seen.hover.starts_with("8 B") && seen.hover.ends_with("µs"), "{seen:#?}");
    assert!(
        seen.rows.iter().any(|row| row.starts_with("Command") && row.ends_with("<img src=x>.html"))
    );
}

#[tokio::test]
#[ignore = "needs Chromium; run scripts/test"]
async fn outside_text_stays_text_in_every_chart() {
    let name = r#"</script><a href="x">$y$</a><img src=x> &amp; %{x}"#;
    let worker = |name: &str| Worker {
        name: name.into(),
        spans: (0..)
            .zip([Phase::Partition, Phase::Transfer, Phase::Wait, Phase::Join])
            .map(|(i, phase)| Span {
                phase,
                start: i.into(),
                end: (i + 1).into(),
                note: name.into(),
            })
            .collect(),
    };
    let workers = [worker(name), worker("1")];
    let page = Page {
        title: name.into(),
        results: Table::new().row(name, name),
        charts: vec![
            Chart::timeline(&workers),
            Chart::bandwidth_matrix(&workers, &[vec![None, Some(1e9)], vec![Some(2e9), None]]),
            Chart::bandwidth_by_memory(&[(name, 1e9)]),
            Chart::time_by_phase(&workers),
        ],
        settings: Table::new(),
    };
    let folder = tempfile::tempdir().unwrap();
    let report = folder.path().join("report.html");
    Destination::new(&report).unwrap().write(&page).unwrap();

    let seen = open(&report).await;
    assert_eq!(seen.marks, [8, 1, 1, 8]);
    assert_eq!((&seen.titles[0], &seen.rows[0]), (&name.to_owned(), &name.repeat(2)));
    assert_eq!(seen.ticks.iter().filter(|tick| *tick == name).count(), 3, "{seen:#?}");
    assert!(seen.hover.ends_with(&format!("{name}1000.000 ms{name}")), "{seen:#?}");
}
