//! A Python peer: plain UCX tags, with ucxx's and Dask's framings on top.
//!
//! A message is several UCX messages under one tag, so each tag has one sender and one receiver at a
//! time. Nothing announces them, so receivers probe.

mod announce;
mod framing;
mod peer;
mod session;
mod supervise;

pub(crate) use framing::Framing;
pub(crate) use peer::PythonPeer;

pub(super) use session::Session;
pub(super) use supervise::supervise;
