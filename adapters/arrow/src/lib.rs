#![doc = include_str!("../README.md")]

mod decode;
mod encode;
mod receiver;
mod schema;
mod sender;
mod wire;

pub use decode::Decoder;
pub use encode::Encoder;
pub use receiver::{Arrival, BatchReceiver, IncomingBatch};
pub use sender::BatchSender;
pub use wire::{WIRE_VERSION, is_batch};
