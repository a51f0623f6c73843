//! Zero-copy async transport for host and GPU buffers over UCX.
