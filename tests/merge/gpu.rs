#![cfg(feature = "cuda")]

use serde_json::json;
use ucx_comm::gpus;

use crate::run::{CI_LINE, Run, command, report};

#[tokio::test]
#[ignore = "needs a GPU; run scripts/test-gpu"]
async fn ucx_pys_ci_line_runs_on_the_gpu_by_default() {
    let report = report(CI_LINE).await;
    assert_eq!(report["object_type"], "cuda");
    assert_eq!(report["transports"], json!(["CUDA IPC"]));
    assert_eq!(report["rows_joined"], 12_000);
}

#[tokio::test]
#[ignore = "needs a GPU; run scripts/test-gpu"]
async fn odd_shapes_join_correctly() {
    for backend in ["ucx", "tcp"] {
        for (flags, rows) in [
            ("--chunks-per-dev 3 -c 1 --frac-match 1", 3),
            ("--chunks-per-dev 3 -c 300001 --frac-match 1", 900_003),
            ("-c 513 --frac-match 0 --cuda-profile", 0),
        ] {
            let report = report(&format!("-o cuda --backend {backend} {flags}")).await;
            assert_eq!(report["rows_joined"], rows, "{backend} {flags}");
        }
    }
}

#[tokio::test]
#[ignore = "needs a GPU; run scripts/test-gpu"]
async fn a_gpu_that_is_not_there_is_refused() {
    Run::start(&mut command("--devs 0,99")).finish().await.failed_with("--devs names GPU 99");
}

#[test]
#[ignore = "needs a GPU; run scripts/test-gpu"]
fn discovery_agrees_with_nvidia_smi() {
    let query = ["--query-gpu=index,name,uuid,memory.total", "--format=csv,noheader,nounits"];
    let listing = std::process::Command::new("nvidia-smi").args(query).output().unwrap().stdout;
    let all = gpus::all().unwrap();
    let lines = all.iter().map(|gpu| {
        let mebibytes = gpu.memory().unwrap() >> 20;
        format!("{}, {}, {}, {mebibytes}\n", gpu.index(), gpu.name(), gpu.uuid())
    });
    assert_eq!(lines.collect::<String>(), String::from_utf8(listing).unwrap());

    assert_eq!(gpus::select("0").unwrap(), all[..1]);
    assert_eq!(gpus::select(&all[0].uuid()[..12]).unwrap(), all[..1]);
    for nothing in ["", "NoDevFiles", "MIG-00000000-0000-0000-0000-000000000000", "MIG-x"] {
        assert_eq!(gpus::select(nothing).unwrap(), [], "{nothing:?}");
    }
}
