//! What a session answers in a forked child, where its state is out of reach.

use crate::process::fork;
use crate::protocol::Malformed;
use crate::ucp::{Request, Status};
use crate::{Error, Result};

/// The result of a call on a session that has done nothing, because the session is inherited.
pub(crate) trait Inert {
    fn inert() -> Self;
}

impl Inert for Error {
    fn inert() -> Self {
        fork::refusal()
    }
}

impl<T> Inert for Result<T> {
    fn inert() -> Self {
        Err(fork::refusal())
    }
}

impl Inert for Result<(), Malformed> {
    fn inert() -> Self {
        Ok(())
    }
}

impl Inert for Request {
    fn inert() -> Self {
        Self::Done(Err(Status::CANCELED))
    }
}

impl<T> Inert for Option<T> {
    fn inert() -> Self {
        None
    }
}

impl<A: Inert, B: Inert> Inert for (A, B) {
    fn inert() -> Self {
        (A::inert(), B::inert())
    }
}

impl<T> Inert for Vec<T> {
    fn inert() -> Self {
        Self::new()
    }
}

macro_rules! by_default {
    ($($answer:ty),+) => {$(
        impl Inert for $answer {
            fn inert() -> Self {
                Self::default()
            }
        }
    )+};
}
by_default!((), bool, u32);
