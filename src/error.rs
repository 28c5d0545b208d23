//! The one error type of the crate: a kind that picks the errno, and a message for a person.

use std::fmt::Display;
use std::io;
use std::sync::Arc;

/// The result of any fallible slicefs call.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// A failure. Its message names the file, the cause and, where there is one, the remedy.
#[derive(Clone, Debug, thiserror::Error)]
#[error("{message}")]
pub struct Error {
    kind: Kind,
    message: String,
    #[source]
    cause: Option<Arc<io::Error>>,
}

/// What went wrong, for a program to act on. Later releases may add kinds.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Kind {
    /// There is no such store, dataset or file.
    NotFound,
    /// The request or a saved file is wrong.
    Invalid,
    /// The command line is wrong.
    Usage,
    /// Well-formed, but not something slicefs handles, or over a stated limit.
    Unsupported,
    /// Stored bytes do not decode.
    Corrupt,
    /// A disk or a server failed, or could not be reached.
    Io,
    /// Permissions or credentials do not allow it.
    Denied,
    /// A disk or a quota is full.
    NoSpace,
    /// The store, the dataset or the view cannot be written.
    ReadOnly,
    /// Another writer changed an object between reading and replacing it.
    Conflict,
    /// The dataset's metadata changed under an open file.
    Stale,
    /// Something else is using it.
    Busy,
    /// A write goes past the end of its file.
    TooLarge,
    /// The operation has no meaning for this file.
    NotPermitted,
    /// A shared mount's user lacks the right to it.
    Forbidden,
    /// A folder has things in it.
    NotEmpty,
    /// The name is taken.
    Exists,
    /// A folder was needed.
    NotDirectory,
    /// A file was needed.
    IsDirectory,
    /// Whoever asked for it has stopped waiting.
    Interrupted,
}

impl Error {
    pub(crate) fn new(kind: Kind, message: impl Display) -> Self {
        Self {
            kind,
            message: printable(&message.to_string()),
            cause: None,
        }
    }

    /// An operating system error on `subject`, usually a path.
    pub(crate) fn io(subject: impl Display, cause: io::Error) -> Self {
        use io::ErrorKind::*;
        let (kind, remedy) = match cause.kind() {
            StorageFull | QuotaExceeded => (Kind::NoSpace, "; free some space on that disk"),
            PermissionDenied => (Kind::Denied, "; check its owner and mode"),
            _ => (Kind::Io, ""),
        };
        let error = Self::new(kind, format_args!("{subject}: {cause}{remedy}"));
        Self {
            cause: Some(Arc::new(cause)),
            ..error
        }
    }

    /// What went wrong, for a program to act on.
    pub fn kind(&self) -> Kind {
        self.kind
    }

    /// Whether trying again later may succeed with nobody having mended anything.
    pub(crate) fn may_pass(&self) -> bool {
        matches!(self.kind, Kind::Io | Kind::Conflict | Kind::Busy)
    }

    /// Puts the name of the thing that failed in front of the message.
    pub(crate) fn within(self, subject: impl Display) -> Self {
        Self {
            message: printable(&format!("{subject}: {}", self.message)),
            ..self
        }
    }

    pub(crate) fn with_kind(self, kind: Kind) -> Self {
        Self { kind, ..self }
    }
}

/// Escapes control characters, so that text from a store cannot steer a terminal or forge a line.
pub(crate) fn printable(text: &str) -> String {
    let mut shown = String::with_capacity(text.len());
    for character in text.chars() {
        if character.is_control() {
            shown.extend(character.escape_default());
        } else {
            shown.push(character);
        }
    }
    shown
}

/// `error!(Corrupt, "...", args)` builds an [`Error`] of that kind.
macro_rules! error {
    ($kind:ident, $($message:tt)+) => {
        $crate::error::Error::new($crate::error::Kind::$kind, format_args!($($message)+))
    };
}

/// `fail!(Corrupt, "...", args)` returns such an error.
macro_rules! fail {
    ($($error:tt)+) => { return Err($crate::error::error!($($error)+)) };
}

pub(crate) use {error, fail};

/// Names the subject of an `io::Result`.
pub(crate) trait IoContext<T> {
    fn at(self, subject: impl Display) -> Result<T>;
}

impl<T, E: Into<io::Error>> IoContext<T> for Result<T, E> {
    fn at(self, subject: impl Display) -> Result<T> {
        self.map_err(|cause| Error::io(subject, cause.into()))
    }
}
