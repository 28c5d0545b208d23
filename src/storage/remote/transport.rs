//! Sends requests, with time limits and retries.
//!
//! A request waits on its caller's thread and on a connection of its own. Nothing here is rationed,
//! so requests that stall never hold up others.

use std::path::Path;
use std::sync::{Arc, LazyLock};
use std::time::{Duration, Instant};

use bytes::Bytes;
use http_body_util::BodyExt;
use object_store::ClientOptions;
use object_store::client::{
    HttpClient, HttpConnector, HttpError, HttpErrorKind, HttpRequest, HttpResponse, HttpService,
};
use parking_lot::Mutex;
use reqwest::header::HeaderMap;
use reqwest::{Certificate, Response, redirect};
use tokio::runtime::Runtime;

use super::failure::{Failure, root_cause};
use crate::error::{Error, IoContext, Result, error};
use crate::random;
use crate::storage::deadline::DeadlineWatch;
use crate::storage::settings::Settings;

const FIRST_PAUSE: Duration = Duration::from_millis(50);
const LONGEST_PAUSE: Duration = Duration::from_secs(4);
/// A request under a deadline has a tenth of the timeout, but at least this long.
const SHORTEST_DEADLINE: Duration = Duration::from_secs(2);
/// Ample for a reply that holds an error, a token or an ACL.
pub(super) const SMALL_REPLY_BYTES: u64 = 1 << 20;

/// Its threads only move bytes. Signing, hashing and decoding happen on the caller's.
static RUNTIME: LazyLock<Result<Runtime>> = LazyLock::new(|| {
    let cores = std::thread::available_parallelism().map_or(1, usize::from);
    tokio::runtime::Builder::new_multi_thread()
        .worker_threads(cores.div_ceil(2).min(4))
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
    /// When and how a request under a deadline last failed, unless the server has answered since.
    outage: Arc<Mutex<Option<(Instant, Failure)>>>,
}

impl Transport {
    pub(super) fn for_web(settings: &Settings) -> Result<Self> {
        Self::new(settings, redirect::Policy::default(), Vec::new())
    }

    /// `ca_bundle` holds certificate authorities to trust beside the system's.
    pub(super) fn for_bucket(settings: &Settings, ca_bundle: Option<&Path>) -> Result<Self> {
        let authorities = match ca_bundle {
            Some(path) => read_authorities(path)?,
            None => Vec::new(),
        };
        // A PUT that is redirected could come back as a successful GET.
        Self::new(settings, redirect::Policy::none(), authorities)
    }

    fn new(
        settings: &Settings,
        redirects: redirect::Policy,
        authorities: Vec<Certificate>,
    ) -> Result<Self> {
        // This fails only if the program already has a provider, which then serves as well.
        #[allow(deprecated, reason = "ring lacks only post-quantum key exchange")]
        let _ = rustls::crypto::ring::default_provider().install_default();
        let client = reqwest::Client::builder()
            .user_agent(concat!("slicefs/", env!("CARGO_PKG_VERSION")))
            .redirect(redirects)
            .referer(false)
            .tls_certs_merge(authorities)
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
        match self.client.get(url).build() {
            Ok(request) => Ok(request.headers().clone()),
            Err(cause) => Err(Failure::from(cause).error),
        }
    }

    /// Blocks on `attempt`, and repeats it while its failure may pass and there is time.
    pub(super) fn run<T>(
        &self,
        attempt: impl AsyncFnMut() -> Result<T, Failure>,
    ) -> Result<T, Failure> {
        if !self.deadline.applies() {
            return self.runtime.block_on(self.repeat(attempt));
        }
        if let Some((since, failure)) = &*self.outage.lock()
            && since.elapsed() < self.timeout
        {
            return Err(failure.clone());
        }
        let limit = (self.timeout / 10).max(SHORTEST_DEADLINE);
        let limited = async { tokio::time::timeout(limit, self.repeat(attempt)).await };
        let outcome = self.runtime.block_on(limited).unwrap_or_else(|_| {
            Err(Failure::passing(error!(
                Io,
                "the server is slow or down; check it"
            )))
        });
        if let Err(failure) = &outcome
            && failure.may_pass
        {
            *self.outage.lock() = Some((Instant::now(), failure.clone()));
        }
        outcome
    }

    async fn repeat<T>(
        &self,
        mut attempt: impl AsyncFnMut() -> Result<T, Failure>,
    ) -> Result<T, Failure> {
        let mut pause = FIRST_PAUSE;
        let mut first_failed = None;
        loop {
            let failure = match attempt().await {
                Err(failure) if failure.may_pass => failure,
                outcome => {
                    *self.outage.lock() = None;
                    return outcome;
                }
            };
            let spent = first_failed.get_or_insert_with(Instant::now).elapsed();
            let left = self.retry_time.saturating_sub(spent);
            if left.is_zero() {
                return Err(failure);
            }
            // Between a half and the whole of the pause, so that clients do not retry in step.
            let share = 0.5 + (random::number() % 512) as f64 / 1024.0;
            tokio::time::sleep(pause.mul_f64(share).max(failure.retry_after).min(left)).await;
            pause = (pause * 2).min(LONGEST_PAUSE);
        }
    }

    /// Gives the head of a successful reply. Any other status is a failure.
    pub(super) async fn send(&self, request: HttpRequest) -> Result<Response, Failure> {
        let reply = self.exchange(request).await?;
        if reply.status().is_success() {
            Ok(reply)
        } else {
            Err(self.failure_of(reply).await)
        }
    }

    /// Gives the head of the reply, whatever its status. An upload may take any time while it moves.
    pub(super) async fn exchange(&self, request: HttpRequest) -> Result<Response, Failure> {
        let (head, body) = request.into_parts();
        let last_progress = Arc::new(Mutex::new(Instant::now()));
        let body = match body.as_bytes() {
            Some(bytes) => reqwest::Body::from(bytes.clone()),
            None => {
                let last_progress = last_progress.clone();
                reqwest::Body::wrap(body.map_frame(move |frame| {
                    *last_progress.lock() = Instant::now();
                    frame
                }))
            }
        };
        let request = self.client.request(head.method, head.uri.to_string());
        let mut reply = std::pin::pin!(request.headers(head.headers).body(body).send());
        loop {
            let silent = last_progress.lock().elapsed();
            let Some(left) = self.timeout.checked_sub(silent) else {
                return Err(self.silence());
            };
            if let Ok(reply) = tokio::time::timeout(left, &mut reply).await {
                return Ok(reply?);
            }
        }
    }

    pub(super) async fn failure_of(&self, mut reply: Response) -> Failure {
        let body = self.body(&mut reply, SMALL_REPLY_BYTES).await;
        let seconds = header(reply.headers(), "retry-after").and_then(|text| text.parse().ok());
        Failure::of_reply(
            reply.status(),
            &body.unwrap_or_default(),
            Duration::from_secs(seconds.unwrap_or(0)),
        )
    }

    /// The next piece of a body. A body that ends before its stated length is a failure.
    pub(super) async fn piece(&self, reply: &mut Response) -> Result<Option<Bytes>, Failure> {
        match tokio::time::timeout(self.timeout, reply.chunk()).await {
            Ok(piece) => Ok(piece?),
            Err(_) => Err(self.silence()),
        }
    }

    /// The whole of a body, as it was sent.
    pub(super) async fn body(
        &self,
        reply: &mut Response,
        at_most: u64,
    ) -> Result<Vec<u8>, Failure> {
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

    fn silence(&self) -> Failure {
        let seconds = self.timeout.as_secs_f64();
        Failure::passing(error!(
            Io,
            "the server was silent for {seconds} s; check it, or raise SLICEFS_REQUEST_TIMEOUT"
        ))
    }
}

/// A header's value, if it is there and is plain text.
pub(super) fn header<'a>(headers: &'a HeaderMap, name: &str) -> Option<&'a str> {
    headers.get(name)?.to_str().ok()
}

fn read_authorities(path: &Path) -> Result<Vec<Certificate>> {
    let name = format!("AWS_CA_BUNDLE: {}", path.display());
    match Certificate::from_pem_bundle(&std::fs::read(path).at(&name)?) {
        Ok(authorities) if !authorities.is_empty() => Ok(authorities),
        _ => Err(error!(
            Invalid,
            "{name}: it holds no certificate; name a PEM file"
        )),
    }
}

// `object_store` asks token services for credentials through these two.

impl HttpConnector for Transport {
    fn connect(&self, _: &ClientOptions) -> object_store::Result<HttpClient> {
        Ok(HttpClient::new(self.clone()))
    }
}

#[async_trait::async_trait]
impl HttpService for Transport {
    async fn call(&self, request: HttpRequest) -> Result<HttpResponse, HttpError> {
        let wrap = |failure: Failure| HttpError::new(HttpErrorKind::Unknown, failure);
        let mut reply = self.send(request).await.map_err(wrap)?;
        let body = self.body(&mut reply, SMALL_REPLY_BYTES).await;
        let mut whole = HttpResponse::new(body.map_err(wrap)?.into());
        *whole.status_mut() = reply.status();
        *whole.headers_mut() = std::mem::take(reply.headers_mut());
        Ok(whole)
    }
}
