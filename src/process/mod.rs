//! Living in someone else's process: it may fork, and it may poll our futures on any executor.

pub(crate) mod fork;
pub(crate) mod yielding;
