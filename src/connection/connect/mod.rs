//! Making connections: listening, dialling, the handshake, and the move to shared memory.

mod agreement;
mod dial;
mod handshake;
mod listen;
mod network;
mod shared_memory;
mod socket;
mod stream;

pub(crate) use dial::{dial, resolve};
pub(crate) use listen::admit;
