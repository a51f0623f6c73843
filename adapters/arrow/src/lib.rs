//! Arrow record batches over ucx-comm.
