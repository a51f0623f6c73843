//! The same exchanges with CuPy on one side and device memory on the other.

use ucx_comm::MemoryKind::Device;

use super::{buffers, cluster, messages, values};

#[test]
#[ignore = "needs a GPU, Python ucxx and CuPy; run scripts/test-gpu"]
fn cupy_buffers_go_both_ways() {
    buffers::send_and_recv(Device);
}

#[test]
#[ignore = "needs a GPU, Python ucxx and CuPy; run scripts/test-gpu"]
fn cupy_objects_go_both_ways() {
    buffers::objects(Device);
}

#[test]
#[ignore = "needs a GPU, Python ucxx and CuPy; run scripts/test-gpu"]
fn lists_of_cupy_buffers_go_both_ways() {
    buffers::multi(Device);
}

#[test]
#[ignore = "needs a GPU, Python ucxx and CuPy; run scripts/test-gpu"]
fn empty_frames_keep_their_place_and_kind() {
    messages::empty_frames(Device);
}

#[test]
#[ignore = "needs a GPU, Python ucxx and CuPy; run scripts/test-gpu"]
fn cupy_arrays_keep_their_layout() {
    values::arrays(Device);
}

#[test]
#[ignore = "needs a GPU, Python ucxx and CuPy; run scripts/test-gpu"]
fn a_cluster_computes_on_a_cupy_array() {
    cluster::compute(true);
}
