//! The one error type of the crate: a kind that picks the errno, and a message for a person.

use std::fmt::Display;
use std::io;

/// The result of any fallible slicefs call.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// A failure. Its message names the file, the cause and, where there is one, the remedy.
#[derive(Clone, Debug, thiserror::Error)]
#[error("{message}")]
pub struct Error {
    kind: Kind,
    message: String,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Kind {
    NotFound,
    /// The request or a saved file is wrong.
    Invalid,
    /// The command line is wrong.
    Usage,
    /// Well-formed, but not something slicefs handles, or over a stated limit.
    Unsupported,
    /// Stored bytes do not decode.
    Corrupt,
    Io,
    Denied,
    NoSpace,
    ReadOnly,
    /// An object changed between reading and replacing it; the caller tries again.
    Conflict,
    /// The dataset's metadata changed under an open file.
    Stale,
    Busy,
    TooLarge,
    NotPermitted,
    Exists,
    NotDirectory,
    IsDirectory,
}

impl Error {
    pub(crate) fn new(kind: Kind, message: impl Display) -> Self {
        Self {
            kind,
            message: printable(&message.to_string()),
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
        Self::new(kind, format_args!("{subject}: {cause}{remedy}"))
    }

    pub(crate) fn kind(&self) -> Kind {
        self.kind
    }

    /// Puts the name of the thing that failed in front of the message.
    pub(crate) fn within(self, subject: impl Display) -> Self {
        Self::new(self.kind, format_args!("{subject}: {}", self.message))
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
