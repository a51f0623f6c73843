//! A streaming shuffle within a budget.
//!
//! Half of a rank's budget holds what has been inserted and not sent, and half what is on its way here
//! or unread. A sender asks for room, and sends once it is granted. So the task that reads a link can
//! always take the next message, and a shuffle that is not being read holds up no other.

mod budget;
mod driver;
mod exchange;
mod reader;
mod receive;
mod start;
mod writer;

pub(super) use driver::{cut_short, flush};
pub(super) use exchange::Exchange;
pub use reader::ShuffleReader;
pub(super) use receive::receive;
pub(super) use start::{start, stream};
pub use writer::ShuffleWriter;
