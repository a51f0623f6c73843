//! Trying CUDA IPC as two processes connect, if both already have a CUDA context. Otherwise it is tried
//! with the first device data.

use super::stream::Stream;
use crate::Result;
use crate::protocol::Allocation;
use crate::transfer::{Route, Transport};

/// The hello's property that says that a side has one.
pub(super) const GPU_OPEN: &str = "gpu_open";

pub(super) async fn exchange(stream: &Stream<'_>, route: &Route) -> Result<()> {
    let mut ours = Vec::new();
    if route.transports.device() == Some(Transport::CudaIpc) {
        route.ipc.probe_to_send().into_iter().for_each(|probe| probe.encode(&mut ours));
    }
    let theirs = stream.exchange(&ours).await?;
    if !theirs.is_empty() {
        route.ipc.note_probe(Allocation::decode(&mut &theirs[..])?);
    }
    if stream.exchange(&[route.ipc.fails_probe().into()]).await?[..] != [0] {
        route.ipc.note_failure();
    }
    Ok(())
}
