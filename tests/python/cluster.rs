//! The two halves of the Dask example: a scheduler and two workers, and a Rust client.

use tokio::process::Command;
use ucx_comm::Context;
use ucx_comm::dask::Comm;

use super::process::{Python, required, run};

#[path = "../../examples/dask_cluster.rs"]
#[expect(dead_code, reason = "only the example calls its `main`")]
mod example;

#[test]
#[ignore = "needs Python ucxx; run scripts/test"]
fn a_cluster_computes_on_a_numpy_array() {
    compute(false);
}

pub fn compute(gpu: bool) {
    run(async {
        let mut command = Command::new(required("UCX_COMM_TEST_PYTHON"));
        command.arg("examples/dask_cluster.py").args(gpu.then_some("--gpu"));
        let mut cluster = Python::start(command);
        let address = cluster.hear().await;

        let context = Context::new().unwrap();
        let mut scheduler = Comm::connect(&context, &address).await.unwrap();
        let identity = scheduler.request("identity", []).await.unwrap();
        assert_eq!(identity["type"].as_str(), Some("Scheduler"));
        assert_eq!(identity["address"].as_str(), Some(&*address));
        let workers = identity["workers"].as_map().unwrap();
        assert_eq!(workers.len(), 2);
        for (address, _) in workers {
            let mut worker = Comm::connect(&context, address.as_str().unwrap()).await.unwrap();
            assert!(worker.get_data("output").await.unwrap().is_none());
            let identity = worker.request("identity", []).await.unwrap();
            assert_eq!(identity["type"].as_str(), Some("Worker"));
            worker.close().await.unwrap();
        }
        scheduler.close().await.unwrap();

        example::run(&address, gpu).await.unwrap();
        cluster.exit().await;
    });
}
