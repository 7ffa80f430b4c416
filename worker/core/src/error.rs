//! The library's error type.

use std::fmt;
use std::sync::Arc;

use ringleader_shared::call::Signature;
use ringleader_shared::failure::{Failure, Identity};
use ringleader_shared::ids::JobName;
use ringleader_shared::message::Refusal;
use ringleader_shared::token::TokenError;

/// The result of a call.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// The error of a call. `Debug` prints the same message as `Display`, so `main` can return it.
#[derive(Clone, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// The group has failed on every rank. The contents of the call's output buffer are undefined.
    #[error("{}", .failure.describe(.call.as_deref()))]
    Failed {
        /// The cause of the group's failure.
        failure: Box<Failure>,
        /// The signature of the call that was in progress on this rank, if any.
        call: Option<Box<Signature>>,
    },
    /// An invalid argument; no data was sent. The group remains usable if every rank's call was rejected.
    #[error("{0}")]
    Argument(String),
    /// A setting or the token is missing or invalid.
    #[error("{0}")]
    Setting(String),
    /// The coordinator is unavailable, or the rendezvous timed out.
    #[error("{0}")]
    Join(String),
    /// The coordinator rejected or evicted this rank.
    #[error("cannot join job {}: {}", .0.0, .0.1)]
    Refused(Box<(JobName, Refusal)>),
    /// The communicator was closed, or its epoch has ended.
    #[error("the communicator cannot be used: {0}")]
    Closed(&'static str),
    /// The hook passed to `Config::interrupt` interrupted a blocking call.
    #[error("interrupted")]
    Interrupted,
    /// A system call or a memory allocation failed.
    #[error("{0}")]
    System(String),
    /// CUDA or NCCL failed or is not installed.
    #[error("{0}")]
    Gpu(String),
    /// A custom `Backend` failed.
    #[error("{0}")]
    Backend(String),
    /// An error of the caller's own code that passes through the library, such as a Python exception.
    #[error("{0}")]
    External(Arc<dyn std::error::Error + Send + Sync>),
}

impl Error {
    /// Returns the cause of the group's failure if this is [`Error::Failed`].
    pub fn failure(&self) -> Option<&Failure> {
        if let Self::Failed { failure, .. } = self { Some(failure) } else { None }
    }

    /// Returns the rank that died, left, aborted or timed out, if the failure identifies one.
    pub fn culprit(&self) -> Option<&Identity> {
        self.failure()?.culprit()
    }

    #[doc(hidden)]
    pub const FORKED: Self = Self::Closed("it belongs to the parent of this forked process");

    /// Returns a `map_err` callback that converts an I/O error to "cannot `action`: cause".
    #[doc(hidden)]
    pub fn wrap_system_error<E: Into<std::io::Error>>(action: &str) -> impl FnOnce(E) -> Self {
        move |cause| {
            let cause = cause.into();
            let remediation =
                if cause.raw_os_error() == Some(libc::EMFILE) { "; raise `ulimit -n`" } else { "" };
            Self::System(format!("cannot {action}: {cause}{remediation}"))
        }
    }

    #[doc(hidden)]
    pub fn with_call(self, signature: &Signature) -> Self {
        match self {
            Self::Failed { failure, call: None } => {
                Self::Failed { failure, call: Some(Box::new(*signature)) }
            }
            other => other,
        }
    }
}

impl From<Failure> for Error {
    fn from(failure: Failure) -> Self {
        Self::Failed { failure: Box::new(failure), call: None }
    }
}

impl From<TokenError> for Error {
    fn from(error: TokenError) -> Self {
        Self::Setting(error.to_string())
    }
}

impl fmt::Debug for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

/// Reports `message` as a `tracing` warning if the application has installed a subscriber, and otherwise
/// writes it to standard error.
pub fn warn_user(message: fmt::Arguments<'_>) {
    if tracing::dispatcher::get_default(|dispatcher| dispatcher.is::<tracing::subscriber::NoSubscriber>()) {
        _ = std::io::Write::write_all(&mut std::io::stderr(), format!("ringleader: {message}\n").as_bytes());
    } else {
        tracing::warn!("{message}");
    }
}
