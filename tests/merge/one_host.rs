use serde_json::json;

use crate::run::{CI_LINE, Run, command, report};

#[tokio::test]
async fn ucx_pys_ci_line_prints_its_report() {
    let mut command = command(CI_LINE);
    let text = Run::start(command.env("CUDA_VISIBLE_DEVICES", "")).finish().await.succeeded();
    for (key, value) in [
        ("Device(s)", "[0]"),
        ("Chunks per device", "4"),
        ("Rows per chunk", "10000"),
        ("Total data processed", "1.22 MiB"),
        ("Row matching fraction", "0.3"),
        ("Object type", "host"),
        ("Rows joined", "12000 of 12000, verified"),
        ("Wall-clock", ""),
        ("Bandwidth", ""),
        ("Throughput", ""),
        ("0", ""),
    ] {
        assert!(text.contains(&format!("\n{key:<25} | {value}")), "no {key} in\n{text}");
    }
}

#[tokio::test]
async fn every_path_moves_the_same_rows_to_the_same_result() {
    let job = "-o host --chunks-per-dev 3 -c 100000 --warmup-iter 1 --iter 2";
    let lent = report(job).await;
    let copied = report(&format!("{job} --no-loans")).await;
    let tcp = report(&format!("{job} --backend tcp")).await;
    assert_eq!(lent["transports"], json!(["shared memory"]));
    assert_eq!(tcp["transports"], json!(["tokio TCP"]));
    assert_eq!(lent["rows_joined"], 90_000);
    assert_eq!(lent["iterations"].as_array().unwrap().len(), 2);

    // Two rows in three belong to another worker.
    let sent = lent["bytes_sent"].as_f64().unwrap();
    assert!((sent / lent["bytes_processed"].as_f64().unwrap() - 2.0 / 3.0).abs() < 0.01);
    assert_eq!(lent["bytes_lent"].as_f64().unwrap(), sent * 1.5);
    for other in [copied, tcp] {
        assert_eq!(other["bytes_lent"], 0);
        assert_eq!(other["bytes_sent"], lent["bytes_sent"]);
        assert_eq!(other["checksum"], lent["checksum"]);
    }
}

#[tokio::test]
async fn odd_shapes_join_correctly() {
    for backend in ["ucx", "tcp"] {
        for (flags, workers, rows) in [
            ("", 1, 1),
            ("--chunks-per-dev 5 -c 1 --frac-match 1", 5, 5),
            ("-d 0,1 -c 999 --frac-match 0", 2, 0),
            ("-d 0,1,2 --chunks-per-dev 2 -c 1001 --frac-match 1", 6, 6006),
        ] {
            let report = report(&format!("-o host --backend {backend} {flags}")).await;
            assert_eq!(report["workers"], workers, "{backend} {flags}");
            assert_eq!(report["rows_joined"], rows, "{backend} {flags}");
        }
    }
}
