//! Dask's connection handshake, its requests and replies, and its NumPy and CuPy arrays.
//!
//! A [`Comm`] is what `distributed` calls a comm: a connection that carries Python values. They
//! arrive as [`Value`]s, in which a contiguous array is an [`Array`] that views the received
//! frames. Whatever else Dask serialized, such as a pickle, is [`Opaque`]: it can be passed on, and
//! is never executed.
//!
//! ```no_run
//! use ucx_comm::dask::{Array, Comm, Value};
//!
//! # async fn scatter(context: &ucx_comm::Context) -> ucx_comm::dask::Result<()> {
//! let mut scheduler = Comm::connect(context, "ucx://127.0.0.1:8786").await?;
//! let identity = scheduler.request("identity", []).await?;
//! println!("{:?} workers", identity["n_workers"].as_int());
//!
//! let array = Array::from_vec([2, 3], vec![1.0f64, 2.0, 3.0, 4.0, 5.0, 6.0])?;
//! let data = Value::map([("x", array)]);
//! let arguments = [("data", data), ("workers", Value::None), ("client", "rust".into())];
//! scheduler.request("scatter", arguments).await?;
//! scheduler.close().await
//! # }
//! ```

#![forbid(unsafe_code)]

mod array;
mod codec;
mod comm;
mod dtype;
mod error;
mod object;
mod opaque;
#[cfg(test)]
mod properties;
mod value;

pub use array::{Array, Order};
pub use comm::{Comm, Request};
pub use dtype::{DType, Element};
pub use error::{Error, Result};
pub use opaque::Opaque;
pub use value::Value;
