//! The crate's error types.

use std::panic::{RefUnwindSafe, UnwindSafe};
use std::sync::Arc;
use std::{fmt, io};

/// The result of this crate's operations.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// A failure. Its text names the cause and, where there is one, the remedy.
///
/// If the system, the header's codec or CUDA reported the cause, their error is this one's
/// [`source`](std::error::Error::source), to downcast. For UCX's, see [`ucx_status`](Self::ucx_status).
#[derive(Clone)]
pub struct Error(Arc<Details>);

struct Details {
    kind: ErrorKind,
    text: String,
    status: Option<i32>,
    reason: Option<String>,
    source: Option<Source>,
}

type Source = Box<dyn std::error::Error + Send + Sync>;

/// Builds an [`Error`] of the given kind from a format string, and with `from`, its source.
macro_rules! error {
    ($kind:ident from $source:expr, $($text:tt)+) => {{
        let text = format!($($text)+);
        $crate::Error::caused_by($crate::ErrorKind::$kind, text, $source.into())
    }};
    ($kind:ident, $($text:tt)+) => {
        $crate::Error::new($crate::ErrorKind::$kind, format!($($text)+))
    };
}
pub(crate) use error;

impl Error {
    /// An error of your own, such as that of an allocator or a layer above this crate.
    #[cold]
    pub fn new(kind: ErrorKind, text: impl Into<String>) -> Self {
        Self(Arc::new(Details {
            kind,
            text: text.into(),
            status: None,
            reason: None,
            source: None,
        }))
    }

    #[cold]
    pub(crate) fn from_ucx(kind: ErrorKind, status: i32, text: String) -> Self {
        Self(Arc::new(Details { kind, text, status: Some(status), reason: None, source: None }))
    }

    #[cold]
    pub(crate) fn caused_by(kind: ErrorKind, text: String, source: Source) -> Self {
        Self(Arc::new(Details { kind, text, status: None, reason: None, source: Some(source) }))
    }

    pub(crate) fn reset(reason: &str) -> Self {
        let text = format!("the channel was reset: {reason}");
        let reason = Some(reason.to_owned());
        Self(Arc::new(Details { kind: ErrorKind::Reset, text, status: None, reason, source: None }))
    }

    /// What went wrong, to match on.
    pub fn kind(&self) -> ErrorKind {
        self.0.kind
    }

    /// The `ucs_status_t` behind this error, if UCX reported it.
    pub fn ucx_status(&self) -> Option<i32> {
        self.0.status
    }

    /// The reason given for an [`ErrorKind::Reset`].
    pub fn reset_reason(&self) -> Option<&str> {
        self.0.reason.as_deref()
    }
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0.text)
    }
}

impl fmt::Debug for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:?}: {self}", self.kind())
    }
}

// The source is only ever read, so a panic cannot leave it half changed.
impl UnwindSafe for Error {}
impl RefUnwindSafe for Error {}

impl std::error::Error for Error {
    fn source(&self) -> Option<&(dyn std::error::Error + 'static)> {
        Some(self.0.source.as_deref()?)
    }
}

impl From<Error> for io::Error {
    fn from(error: Error) -> Self {
        use io::ErrorKind as Io;
        let kind = match error.kind() {
            ErrorKind::UcxUnavailable => Io::NotFound,
            ErrorKind::InvalidInput | ErrorKind::InvalidAddress | ErrorKind::BufferTooSmall => {
                Io::InvalidInput
            }
            ErrorKind::AddressInUse => Io::AddrInUse,
            ErrorKind::Unreachable => Io::ConnectionRefused,
            ErrorKind::TimedOut => Io::TimedOut,
            ErrorKind::Closed | ErrorKind::Stopped => Io::BrokenPipe,
            ErrorKind::Aborted | ErrorKind::Shutdown => Io::ConnectionAborted,
            ErrorKind::ConnectionLost | ErrorKind::Reset => Io::ConnectionReset,
            ErrorKind::Header | ErrorKind::Protocol => Io::InvalidData,
            ErrorKind::LimitExceeded => Io::QuotaExceeded,
            ErrorKind::OutOfMemory => Io::OutOfMemory,
            ErrorKind::Unsupported => Io::Unsupported,
            ErrorKind::InvalidTicket | ErrorKind::OutOfBounds => Io::InvalidInput,
            ErrorKind::Revoked | ErrorKind::Expired | ErrorKind::AccessDenied => {
                Io::PermissionDenied
            }
            ErrorKind::Withheld => Io::ResourceBusy,
            ErrorKind::Cuda | ErrorKind::Other => Io::Other,
        };
        Self::new(kind, error)
    }
}

/// The kinds of [`Error`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum ErrorKind {
    /// UCX is missing, too old, or cannot start with its settings.
    UcxUnavailable,
    /// An argument or option is wrong.
    InvalidInput,
    /// An address does not parse or resolve, or is not this host's to listen on.
    InvalidAddress,
    /// Something else listens on the address.
    AddressInUse,
    /// The peer could not be reached, or refused the connection.
    Unreachable,
    /// Connecting or closing took too long.
    TimedOut,
    /// The connection or channel was closed gracefully, by either side. A Python peer has no way to
    /// say goodbye, so its death looks like this too.
    Closed,
    /// This side aborted the connection.
    Aborted,
    /// The peer died or aborted, or its link was cut.
    ConnectionLost,
    /// The channel was reset, or its strict sender was dropped unfinished; see [`Error::reset_reason`].
    Reset,
    /// The peer dropped its reading end of the channel, or discarded what was being sent.
    Stopped,
    /// The buffer cannot hold the payload, which stays queued.
    BufferTooSmall,
    /// A header could not be encoded or decoded.
    Header,
    /// A limit of this context or of the peer's was passed.
    LimitExceeded,
    /// A pool or the machine has no room.
    OutOfMemory,
    /// This build, the loaded UCX or this kind of peer cannot do that.
    Unsupported,
    /// The peer sent something that makes no sense, or speaks another version.
    Protocol,
    /// CUDA is missing or reported a failure.
    Cuda,
    /// The runtime that drove the context has shut down, or this process is a fork of the one that it
    /// runs in.
    Shutdown,
    /// Anything else that UCX or the system reported.
    Other,
    /// A [`Ticket`](crate::Ticket) is damaged, another peer's, or from before its owner's restart.
    InvalidTicket,
    /// The ticket's grant has been revoked or dropped.
    Revoked,
    /// The grant's time to live has passed.
    Expired,
    /// A range lies outside the grant.
    OutOfBounds,
    /// The grant's [`Access`](crate::Access) does not allow that transfer.
    AccessDenied,
    /// A peer may still touch a revoked grant's buffer, so it is not given back.
    Withheld,
}

/// The failure of an operation that took a buffer. It converts to [`Error`] under `?`.
pub struct BufferError<B> {
    error: Error,
    buffer: Option<B>,
}

impl<B> BufferError<B> {
    pub(crate) fn new(error: Error, buffer: Option<B>) -> Self {
        Self { error, buffer }
    }

    /// What went wrong, to match on.
    pub fn kind(&self) -> ErrorKind {
        self.error.kind()
    }

    /// The failure itself.
    pub fn error(&self) -> &Error {
        &self.error
    }

    /// The buffer, unless UCX or the peer may still touch it. It is then freed once they cannot.
    pub fn into_buffer(self) -> Option<B> {
        self.buffer
    }

    /// The failure, and the buffer as [`into_buffer`](Self::into_buffer) gives it.
    pub fn into_parts(self) -> (Error, Option<B>) {
        (self.error, self.buffer)
    }
}

impl<B> fmt::Display for BufferError<B> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(&self.error, f)
    }
}

impl<B> fmt::Debug for BufferError<B> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Debug::fmt(&self.error, f)
    }
}

impl<B> std::error::Error for BufferError<B> {
    fn source(&self) -> Option<&(dyn std::error::Error + 'static)> {
        self.error.source()
    }
}

impl<B> From<BufferError<B>> for Error {
    fn from(failure: BufferError<B>) -> Self {
        failure.error
    }
}

impl<B> From<BufferError<B>> for io::Error {
    fn from(failure: BufferError<B>) -> Self {
        failure.error.into()
    }
}
