//! Why a request failed, in words for a person and in facts for the caller.
//!
//! Secrets stay out of messages because none repeats a request's URL or a reply's body: S3 quotes
//! keys and tokens in its errors, so only the error's code is kept.

use std::error::Error as StdError;
use std::time::Duration;

use reqwest::StatusCode;

use crate::error::{Error, Kind, error};

/// The codes by which S3, Google and their imitators say that credentials are no good at all.
const REJECTIONS: [&str; 8] = [
    "ExpiredToken",
    "InvalidAccessKeyId",
    "InvalidClientTokenId",
    "InvalidSecurity",
    "InvalidToken",
    "InvalidTokenId",
    "SignatureDoesNotMatch",
    "TokenRefreshRequired",
];

/// Why one attempt failed.
#[derive(Clone, Debug, thiserror::Error)]
#[error("{error}")]
pub(super) struct Failure {
    pub(super) error: Error,
    pub(super) status: Option<StatusCode>,
    /// The service's name for the error, such as `NoSuchKey`.
    pub(super) code: String,
    /// Another attempt may succeed.
    pub(super) may_pass: bool,
    /// How long the server asks us to wait before that.
    pub(super) retry_after: Duration,
    /// Credentials could not be had, or the server does not know them.
    pub(super) is_login_failure: bool,
}

impl Failure {
    pub(super) fn passing(error: Error) -> Self {
        Self {
            may_pass: true,
            ..error.into()
        }
    }

    /// From the status and the body of a reply that is no success.
    pub(super) fn of_reply(status: StatusCode, body: &[u8], retry_after: Duration) -> Self {
        let code = error_code(&String::from_utf8_lossy(body)).to_owned();
        let is_login_failure = status == StatusCode::UNAUTHORIZED || REJECTIONS.contains(&&*code);
        let (kind, may_pass, remedy) = match (status.as_u16(), &*code) {
            (_, "NoSuchBucket") => (Kind::Io, false, "check the bucket's name and the endpoint"),
            (_, "RequestTimeTooSkewed") => (Kind::Denied, false, "set this machine's clock"),
            // This says nothing about the file. Like an outage, it ends without a change to the store.
            _ if is_login_failure => (Kind::Io, false, "correct or renew the credentials"),
            // Some servers answer a failed `If-None-Match` with 304 even for a PUT.
            (304 | 409 | 412, _) => (
                Kind::Conflict,
                false,
                "another writer keeps changing it; try again",
            ),
            (300..=399, _) | (_, "AuthorizationHeaderMalformed") => {
                (Kind::Io, false, "check the region and the endpoint")
            }
            (403, _) => (Kind::Denied, false, "check the address and the credentials"),
            (507, _) => (Kind::NoSpace, false, "free some space on the server"),
            (408 | 429 | 500 | 502.., _) | (_, "RequestTimeout") => {
                (Kind::Io, true, "try again later")
            }
            _ => (Kind::Io, false, "check the address"),
        };
        let answer = if code.is_empty() {
            status.to_string()
        } else {
            format!("{status} ({code})")
        };
        Self {
            error: Error::new(kind, format_args!("the server answered {answer}; {remedy}")),
            status: Some(status),
            code,
            may_pass,
            retry_after,
            is_login_failure,
        }
    }

    /// This failure as the reason why there are no credentials. It has no status, so that a 404
    /// from a token service is never taken for an absent object.
    pub(super) fn of_login(self) -> Self {
        Self {
            may_pass: self.may_pass,
            is_login_failure: true,
            ..error!(Io, "getting credentials: {}", self.error).into()
        }
    }

    pub(super) fn has_status(&self, statuses: &[u16]) -> bool {
        self.status
            .is_some_and(|status| statuses.contains(&status.as_u16()))
    }

    /// Whether the server said that there is no such object.
    pub(super) fn is_not_found(&self) -> bool {
        self.has_status(&[404]) && self.code != "NoSuchBucket"
    }

    /// Whether other credentials, or none, might fare better.
    pub(super) fn is_refusal(&self) -> bool {
        // S3 answers an expired token with 400, and a reply to HEAD has no body to give the code.
        self.is_login_failure
            || self.has_status(&[403])
            || (self.has_status(&[400]) && self.code.is_empty())
    }
}

/// The text of `<Code>`, if it looks like a code.
fn error_code(body: &str) -> &str {
    let after_tag = body.split_once("<Code>").map_or("", |(_, rest)| rest);
    let code = after_tag.split_once('<').map_or("", |(code, _)| code);
    if code.len() <= 64 && code.bytes().all(|byte| byte.is_ascii_alphanumeric()) {
        code
    } else {
        ""
    }
}

fn causes<'a>(
    error: &'a (dyn StdError + 'static),
) -> impl Iterator<Item = &'a (dyn StdError + 'static)> {
    std::iter::successors(Some(error), |&error| error.source())
}

pub(super) fn root_cause(error: &(dyn StdError + 'static)) -> String {
    causes(error).last().unwrap_or(error).to_string()
}

impl From<Error> for Failure {
    fn from(error: Error) -> Self {
        Self {
            error,
            status: None,
            code: String::new(),
            may_pass: false,
            retry_after: Duration::ZERO,
            is_login_failure: false,
        }
    }
}

impl From<http::Error> for Failure {
    fn from(cause: http::Error) -> Self {
        error!(Invalid, "this makes no valid request: {cause}").into()
    }
}

impl From<reqwest::Error> for Failure {
    fn from(cause: reqwest::Error) -> Self {
        let is_final = cause.is_builder() || cause.is_redirect();
        let cause = root_cause(&cause.without_url());
        // rustls' error arrives boxed in I/O errors that hide its type.
        if cause.contains("certificate") {
            return error!(
                Denied,
                "{cause}; if the server is trusted, name its authority in SSL_CERT_FILE"
            )
            .into();
        }
        if cause.contains("InvalidContentType") {
            return error!(
                Io,
                "the server does not speak TLS; check the port, or write http:// for https://"
            )
            .into();
        }
        let error = error!(
            Io,
            "the request failed: {cause}; check the server and the network"
        );
        Self {
            may_pass: !is_final,
            ..error.into()
        }
    }
}

impl From<object_store::Error> for Failure {
    fn from(cause: object_store::Error) -> Self {
        // A failure of the transport travels through `object_store` as the source of its error.
        if let Some(failure) = causes(&cause).find_map(|cause| cause.downcast_ref::<Self>()) {
            return failure.clone();
        }
        error!(
            Io,
            "{}; check the endpoint and the credentials",
            root_cause(&cause)
        )
        .into()
    }
}
