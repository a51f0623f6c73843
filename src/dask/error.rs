/// The result of a call in this module.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Why talking to Dask failed.
#[derive(Clone, Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// The connection underneath failed, or has closed.
    #[error(transparent)]
    Transport(#[from] crate::Error),
    /// The peer sent what Dask never does. The whole message was consumed, so the next one can
    /// still be read.
    #[error("the peer is not speaking Dask's protocol: {0}")]
    Malformed(String),
    /// The peer's handler raised an exception.
    #[error("the peer's handler failed: {exception}")]
    #[non_exhaustive]
    Remote {
        /// Python's `repr` of the exception.
        exception: String,
        /// Python's traceback, as text. It may be empty.
        traceback: String,
    },
    /// The worker has too many transfers under way.
    #[error("the worker is busy with other transfers; ask again later, or ask another holder")]
    Busy,
    /// An earlier exchange stopped halfway, so a reply could be taken for another request's.
    #[error("an earlier request on this comm was dropped before it finished; connect again")]
    OutOfStep,
    /// An argument cannot be used.
    #[error("{0}")]
    InvalidInput(String),
}
