//! Making connections: listening, dialling, the handshake, and the move to shared memory.

mod agreement;
mod diagnosis;
mod dial;
mod handshake;
mod listen;
mod probe;
mod refusal;
mod shared_memory;
mod socket;
mod stream;

pub(crate) use dial::{dial, resolve};
pub(crate) use listen::{admit, bind};
