#![doc = include_str!("../README.md")]

mod channel;
mod consume;
mod discovery;
mod failure;
mod links;
mod metrics;
mod produce;
mod query;
mod resolver;
mod routes;
mod service;
mod sweep;
mod wire;

pub use resolver::UcxResolver;
pub use service::UcxService;
/// The release of ucx-comm whose types this crate takes.
pub use ucx_comm;
