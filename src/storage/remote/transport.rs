//! Sends requests, with time limits and retries, and words their failures.
//!
//! Secrets stay out of messages because none repeats a request's URL or a reply's body: S3 quotes
//! keys and tokens in its errors, so only the error's code is kept.

use std::cell::Cell;
use std::error::Error as StdError;
use std::hash::{BuildHasher, RandomState};
use std::io::Read;
use std::sync::{Arc, LazyLock};
use std::time::{Duration, Instant};

use bytes::Bytes;
use flate2::read::MultiGzDecoder;
use http_body_util::BodyExt;
use object_store::ClientOptions;
use object_store::client::{
    HttpClient, HttpConnector, HttpError, HttpErrorKind, HttpRequest, HttpResponse, HttpService,
};
use parking_lot::Mutex;
use reqwest::header::{CONTENT_ENCODING, HeaderMap, RETRY_AFTER};
use reqwest::{Response, StatusCode, redirect};
use tokio::runtime::Runtime;

use super::settings::Settings;
use crate::error::{Error, IoContext, Kind, Result, error};
use crate::limits::MAX_METADATA_BYTES;
use crate::storage::deadline::DeadlineWatch;

const FIRST_PAUSE: Duration = Duration::from_millis(50);
const LONGEST_PAUSE: Duration = Duration::from_secs(4);
/// A brief request has a tenth of the timeout, but at least this long.
const SHORTEST_BRIEF: Duration = Duration::from_secs(2);

thread_local! {
    static IS_BRIEF: Cell<bool> = const { Cell::new(false) };
}

/// Runs a check that the caller can do without. Each request that it makes on this thread gives up
/// within seconds, or at once if the server has just failed another such request.
pub(crate) fn briefly<T>(check: impl FnOnce() -> T) -> T {
    struct Restore(bool);
    impl Drop for Restore {
        fn drop(&mut self) {
            IS_BRIEF.set(self.0);
        }
    }
    let _restore = Restore(IS_BRIEF.replace(true));
    check()
}

/// Its threads only move bytes; signing, hashing and gunzipping happen on the caller's.
static RUNTIME: LazyLock<Result<Runtime>> = LazyLock::new(|| {
    let threads =
        std::thread::available_parallelism().map_or(1, |cores| cores.get().div_ceil(2).min(4));
    let mut builder = tokio::runtime::Builder::new_multi_thread();
    builder
        .worker_threads(threads)
        .thread_name("network")
        .enable_all()
        .build()
        .at("starting the network threads")
});

#[derive(Clone, Debug)]
pub(super) struct Transport {
    client: reqwest::Client,
    runtime: &'static Runtime,
    /// How long a connection may make no progress.
    pub(super) timeout: Duration,
    /// For how long after its first failure a request is tried again.
    retry_time: Duration,
    pub(super) deadline: DeadlineWatch,
    /// When and how a brief request last failed, unless the server has answered since.
    outage: Arc<Mutex<Option<(Instant, Failure)>>>,
}

/// Why one attempt failed.
#[derive(Clone, Debug, thiserror::Error)]
#[error("{error}")]
pub(super) struct Failure {
    pub(super) error: Error,
    pub(super) status: Option<StatusCode>,
    /// The service's name for the error, such as `NoSuchKey`.
    pub(super) code: String,
    pub(super) may_pass: bool,
    retry_after: Duration,
}

impl Transport {
    /// Buckets must not follow redirects: a PUT could come back as a successful GET.
    pub(super) fn new(settings: &Settings, follow_redirects: bool) -> Result<Self> {
        // This fails only if the program already has a provider, which then serves as well.
        #[allow(deprecated, reason = "ring lacks only post-quantum key exchange")]
        let _ = rustls::crypto::ring::default_provider().install_default();
        let client = reqwest::Client::builder()
            .user_agent(concat!("slicefs/", env!("CARGO_PKG_VERSION")))
            .redirect(if follow_redirects {
                redirect::Policy::default()
            } else {
                redirect::Policy::none()
            })
            .referer(false)
            // One HTTP/2 connection carries less than many plain ones.
            .http1_only()
            .build()
            .map_err(|cause| {
                error!(
                    Io,
                    "HTTPS cannot be set up: {}; install ca-certificates",
                    root_cause(&cause)
                )
            })?;
        Ok(Self {
            client,
            runtime: RUNTIME.as_ref().map_err(Error::clone)?,
            timeout: settings.seconds("SLICEFS_REQUEST_TIMEOUT", 20.0)?,
            retry_time: settings.seconds("SLICEFS_RETRY_TIME", 20.0)?,
            deadline: DeadlineWatch::default(),
            outage: Arc::default(),
        })
    }

    /// The header that stands for `user:password@` in a URL.
    pub(super) fn login_in(&self, url: url::Url) -> Result<HeaderMap> {
        let request = self
            .client
            .get(url)
            .build()
            .map_err(|cause| Failure::from(cause).error)?;
        Ok(request.headers().clone())
    }

    /// Blocks on `attempt`, and repeats it with growing pauses while its failure may pass.
    pub(super) fn persist<T>(
        &self,
        attempt: impl AsyncFnMut() -> Result<T, Failure>,
    ) -> Result<T, Failure> {
        if !IS_BRIEF.get() && !self.deadline.applies() {
            return self.runtime.block_on(self.repeat(attempt));
        }
        if let Some((_, failure)) = self
            .outage
            .lock()
            .clone()
            .filter(|(since, _)| since.elapsed() < self.timeout)
        {
            return Err(failure);
        }
        let limit = (self.timeout / 10).max(SHORTEST_BRIEF);
        let outcome = self
            .runtime
            .block_on(async { tokio::time::timeout(limit, self.repeat(attempt)).await });
        let outcome = outcome.unwrap_or_else(|_| {
            Err(Failure::passing(error!(
                Io,
                "the server is slow or down; check it"
            )))
        });
        if let Some(failure) = outcome.as_ref().err().filter(|failure| failure.may_pass) {
            *self.outage.lock() = Some((Instant::now(), failure.clone()));
        }
        outcome
    }

    async fn repeat<T>(
        &self,
        mut attempt: impl AsyncFnMut() -> Result<T, Failure>,
    ) -> Result<T, Failure> {
        let (mut pause, mut deadline) = (FIRST_PAUSE, None);
        loop {
            let failure = match attempt().await {
                Err(failure) if failure.may_pass => failure,
                outcome => {
                    *self.outage.lock() = None;
                    return outcome;
                }
            };
            let now = Instant::now();
            let left = deadline
                .get_or_insert(now + self.retry_time)
                .saturating_duration_since(now);
            if left.is_zero() {
                return Err(failure);
            }
            let share = 0.5 + (RandomState::new().hash_one(now) % 512) as f64 / 1024.0;
            tokio::time::sleep(pause.mul_f64(share).max(failure.retry_after).min(left)).await;
            pause = (pause * 2).min(LONGEST_PAUSE);
        }
    }

    /// Gives the head of the reply, whatever its status. An upload may take any time while it moves.
    pub(super) async fn exchange(&self, request: HttpRequest) -> Result<Response, Failure> {
        let (head, body) = request.into_parts();
        let mut request = self
            .client
            .request(head.method, head.uri.to_string())
            .headers(head.headers);
        let moved = Arc::new(Mutex::new(Instant::now()));
        if let Some(bytes) = body.as_bytes() {
            request = request.body(bytes.clone());
        } else {
            let moved = moved.clone();
            request = request.body(reqwest::Body::wrap(body.map_frame(move |frame| {
                *moved.lock() = Instant::now();
                frame
            })));
        }
        let mut reply = std::pin::pin!(request.send());
        loop {
            let left = self
                .timeout
                .checked_sub(moved.lock().elapsed())
                .ok_or_else(|| self.silence())?;
            if let Ok(reply) = tokio::time::timeout(left, &mut reply).await {
                return Ok(reply?);
            }
        }
    }

    /// Turns any status but success into a failure.
    pub(super) async fn accept(&self, mut reply: Response) -> Result<Response, Failure> {
        let status = reply.status();
        if status.is_success() {
            return Ok(reply);
        }
        let body = self
            .small_body(&mut reply, 1 << 16)
            .await
            .unwrap_or_default();
        let body = String::from_utf8_lossy(&body);
        let code = body
            .split_once("<Code>")
            .and_then(|(_, rest)| rest.split_once('<'))
            .map_or("", |(code, _)| code);
        let code = if code.len() <= 64 && code.bytes().all(|byte| byte.is_ascii_alphanumeric()) {
            code
        } else {
            ""
        };
        let (kind, may_pass, remedy) = match (status.as_u16(), code) {
            (_, "NoSuchBucket") => (Kind::Io, false, "check the bucket's name and the endpoint"),
            (_, "RequestTimeTooSkewed") => (Kind::Denied, false, "set this machine's clock"),
            (_, "ExpiredToken") => (Kind::Denied, false, "renew the credentials and start again"),
            // Some servers answer a failed `If-None-Match` with 304 even for a PUT.
            (304 | 409 | 412, _) => (
                Kind::Conflict,
                false,
                "another writer keeps changing it; try again",
            ),
            (300..=399, _) | (_, "AuthorizationHeaderMalformed") => {
                (Kind::Io, false, "check the region and the endpoint")
            }
            (401 | 403, _) => (
                Kind::Denied,
                false,
                "check the credentials, and that they allow listing too",
            ),
            (507, _) => (Kind::NoSpace, false, "free some space on the server"),
            (408 | 429 | 500 | 502.., _) | (_, "RequestTimeout") => {
                (Kind::Io, true, "try again later")
            }
            _ => (Kind::Io, false, "check the address"),
        };
        let wait = reply
            .headers()
            .get(RETRY_AFTER)
            .and_then(|value| value.to_str().ok()?.parse().ok());
        let named = if code.is_empty() {
            String::new()
        } else {
            format!(" ({code})")
        };
        Err(Failure {
            error: Error::new(
                kind,
                format_args!("the server answered {status}{named}; {remedy}"),
            ),
            status: Some(status),
            code: code.to_owned(),
            may_pass,
            retry_after: Duration::from_secs(wait.unwrap_or(0)),
        })
    }

    /// The next piece of a body. One that ends before its stated length is a failure.
    pub(super) async fn piece(&self, reply: &mut Response) -> Result<Option<Bytes>, Failure> {
        Ok(tokio::time::timeout(self.timeout, reply.chunk())
            .await
            .map_err(|_| self.silence())??)
    }

    async fn small_body(&self, reply: &mut Response, at_most: u64) -> Result<Vec<u8>, Failure> {
        let mut body = Vec::new();
        while let Some(piece) = self.piece(reply).await? {
            body.extend_from_slice(&piece);
            if body.len() as u64 > at_most {
                return Err(error!(
                    Corrupt,
                    "the server's reply is over {at_most} bytes; check the endpoint"
                )
                .into());
            }
        }
        Ok(body)
    }

    pub(super) fn silence(&self) -> Failure {
        let seconds = self.timeout.as_secs_f64();
        Failure::passing(error!(
            Io,
            "the server was silent for {seconds} s; check it, or raise SLICEFS_REQUEST_TIMEOUT"
        ))
    }
}

impl HttpConnector for Transport {
    fn connect(&self, _: &ClientOptions) -> object_store::Result<HttpClient> {
        Ok(HttpClient::new(self.clone()))
    }
}

/// A [`Failure`] travels through `object_store` as the source of its error.
#[async_trait::async_trait]
impl HttpService for Transport {
    async fn call(&self, request: HttpRequest) -> Result<HttpResponse, HttpError> {
        let reply = async {
            let mut reply = self.accept(self.exchange(request).await?).await?;
            let mut body = self.small_body(&mut reply, MAX_METADATA_BYTES).await?;
            // A proxy may compress a listing unasked.
            if !body.is_empty()
                && reply
                    .headers()
                    .get(CONTENT_ENCODING)
                    .is_some_and(|name| name == "gzip")
            {
                let gzipped = std::mem::take(&mut body);
                MultiGzDecoder::new(&gzipped[..])
                    .take(MAX_METADATA_BYTES)
                    .read_to_end(&mut body)
                    .at("its reply")?;
            }
            let mut whole = HttpResponse::new(body.into());
            *whole.status_mut() = reply.status();
            *whole.headers_mut() = std::mem::take(reply.headers_mut());
            Ok(whole)
        };
        reply
            .await
            .map_err(|failure: Failure| HttpError::new(HttpErrorKind::Unknown, failure))
    }
}

impl Failure {
    pub(super) fn passing(error: Error) -> Self {
        Self {
            may_pass: true,
            ..error.into()
        }
    }

    pub(super) fn with_kind(self, kind: Kind) -> Self {
        Self {
            error: self.error.with_kind(kind),
            ..self
        }
    }

    /// Drops the status, so that a 404 from a token service is never taken for an absent object.
    pub(super) fn of_login(cause: object_store::Error) -> Self {
        let failure = Self::from(cause);
        Self {
            error: failure.error.within("getting credentials"),
            status: None,
            ..failure
        }
    }
}

/// Turns "no such object", and nothing else, into `None`.
pub(super) fn found<T>(outcome: Result<T, Failure>) -> Result<Option<T>, Failure> {
    match outcome {
        Err(failure)
            if failure.status == Some(StatusCode::NOT_FOUND) && failure.code != "NoSuchBucket" =>
        {
            Ok(None)
        }
        outcome => outcome.map(Some),
    }
}

fn causes<'a>(
    error: &'a (dyn StdError + 'static),
) -> impl Iterator<Item = &'a (dyn StdError + 'static)> {
    std::iter::successors(Some(error), |&error| error.source())
}

fn root_cause(error: &(dyn StdError + 'static)) -> String {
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
        Self {
            may_pass: !is_final,
            ..error!(
                Io,
                "the request failed: {cause}; check the server and the network"
            )
            .into()
        }
    }
}

impl From<object_store::Error> for Failure {
    fn from(cause: object_store::Error) -> Self {
        let ours = causes(&cause).find_map(|cause| cause.downcast_ref::<Self>().cloned());
        ours.unwrap_or_else(|| {
            error!(
                Io,
                "{}; check the endpoint and the credentials",
                root_cause(&cause)
            )
            .into()
        })
    }
}
