"""The Python half of dask_cluster.rs: a scheduler and two workers that speak UCX.

Prints the scheduler's address, waits for Rust to hand over the array "input", computes
"output" from it on the other worker, and exits once Rust has fetched that.
"""

import argparse
import os
from typing import Any

import dask
from distributed import Client, Event, Future, LocalCluster


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--gpu", action="store_true", help="expect a CuPy array")
    gpu = parser.parse_args().gpu

    # UCX logs to standard output, which is kept for the address.
    os.environ.setdefault("UCX_LOG_FILE", "stderr")
    dask.config.set({"distributed-ucxx.create-cuda-context": gpu})
    cluster = LocalCluster(
        protocol="ucx",
        host="127.0.0.1",
        n_workers=2,
        threads_per_worker=1,
        # Dask serves its health checks here even with no dashboard.
        dashboard_address="127.0.0.1:0",
        scheduler_kwargs={"dashboard": False},
    )
    with cluster, Client(cluster) as client:
        print(cluster.scheduler_address, flush=True)

        Event("input ready").wait()
        source: Future[Any] = Future("input", client)
        idle = client.nthreads().keys() - client.who_has([source])["input"]
        output = client.submit(gram, source, key="output", workers=list(idle))
        error = output.exception()
        Event("output ready").set()
        if error is not None:
            raise error
        Event("output fetched").wait()
        # Rust's claim on the input would otherwise outlast the workers.
        client.cancel([source], force=True)


def gram(matrix: Any) -> Any:
    """Returns matrix.T @ matrix, with NumPy or CuPy as the argument has it."""
    return (matrix[:, :, None] * matrix[:, None, :]).sum(axis=0)


if __name__ == "__main__":
    main()
