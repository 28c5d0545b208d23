//! Turns a request for a key into one for a URL, and sends it with the right credentials.
//!
//! A request that a bucket refuses gets two more chances. A read is first sent without credentials,
//! so that bad ones never keep public data out of reach. Then the credentials are renewed.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use bytes::Bytes;
use object_store::PutPayload;
use object_store::client::{HttpRequest, HttpRequestBody};
use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};
use reqwest::header::{ACCEPT_ENCODING, CONTENT_LENGTH, HeaderMap, HeaderValue, RANGE};
use reqwest::{Method, Response};
use ring::digest::{Digest, SHA256};
use url::Url;

use super::bucket::Bucket;
use super::credentials::{Credentials, Grant, Secret};
use super::failure::Failure;
use super::transport::{Transport, header};
use crate::error::{Error, Result, error};
use crate::random;
use crate::storage::{Version, join};

/// What is escaped in a query, and with `/` left out, in a path.
pub(super) const ESCAPED: &AsciiSet = &NON_ALPHANUMERIC
    .remove(b'-')
    .remove(b'.')
    .remove(b'_')
    .remove(b'~');
const ESCAPED_IN_PATH: &AsciiSet = &ESCAPED.remove(b'/');
/// The transport sees an upload's progress piece by piece.
const PIECE_BYTES: usize = 64 << 10;

#[derive(Clone)]
pub(super) struct Client {
    server: Arc<Server>,
    pub(super) transport: Transport,
}

struct Server {
    /// `scheme://bucket` or `scheme://host:port`, free of secrets.
    root: String,
    service: Service,
    /// A read has succeeded without the credentials.
    has_public_objects: AtomicBool,
}

pub(super) enum Service {
    Bucket(Box<Bucket>),
    /// The query and the login of the URL that was given go with every request.
    Web {
        query: Option<String>,
        login: HeaderMap,
    },
}

pub(super) struct Request<'a> {
    pub(super) method: Method,
    pub(super) key: &'a str,
    /// For a bucket's API, already escaped.
    pub(super) query: String,
    pub(super) headers: HeaderMap,
    /// The value of `Range`.
    pub(super) range: Option<String>,
    pub(super) body: Option<&'a Body>,
}

/// The content of an upload, with the hash that signs it.
pub(super) struct Body {
    pub(super) bytes: Bytes,
    pub(super) digest: Digest,
}

impl<'a> Request<'a> {
    pub(super) fn new(method: Method, key: &'a str) -> Self {
        Self {
            method,
            key,
            query: String::new(),
            headers: HeaderMap::new(),
            range: None,
            body: None,
        }
    }

    fn is_read(&self) -> bool {
        self.method == Method::GET || self.method == Method::HEAD
    }
}

impl Body {
    pub(super) fn new(bytes: Bytes) -> Self {
        Self {
            digest: ring::digest::digest(&SHA256, &bytes),
            bytes,
        }
    }

    fn in_pieces(&self) -> HttpRequestBody {
        let pieces = self.bytes.chunks(PIECE_BYTES);
        let payload: PutPayload = pieces.map(|piece| self.bytes.slice_ref(piece)).collect();
        payload.into()
    }
}

impl Client {
    pub(super) fn new(root: String, service: Service, transport: Transport) -> Self {
        let server = Server {
            root,
            service,
            has_public_objects: AtomicBool::new(false),
        };
        Self {
            server: Arc::new(server),
            transport,
        }
    }

    /// `None` for a plain web server.
    pub(super) fn bucket(&self) -> Option<&Bucket> {
        match &self.server.service {
            Service::Bucket(bucket) => Some(bucket),
            Service::Web { .. } => None,
        }
    }

    pub(super) fn address(&self, key: &str) -> String {
        match self.server.service {
            Service::Bucket(_) => join(&self.server.root, key),
            Service::Web { .. } => join(&self.server.root, &escape_path(key)),
        }
    }

    /// Words a failure for the user, who needs to know which object it concerns.
    pub(super) fn explain(&self, key: &str, failure: Failure) -> Error {
        failure.error.within(self.address(key))
    }

    /// The version of the object that a reply concerns, if the server gives one.
    pub(super) fn version_in(&self, headers: &HeaderMap) -> Option<Version> {
        let name = match self.bucket() {
            Some(bucket) if bucket.is_google() => "x-goog-generation",
            _ => "etag",
        };
        // A proxy that compresses marks the tag as weak.
        Some(Version(
            header(headers, name)?.trim_start_matches("W/").into(),
        ))
    }

    /// Makes one attempt, and gives the head of a successful reply.
    pub(super) async fn send(&self, request: &Request<'_>) -> Result<Response, Failure> {
        let Some(bucket) = self.bucket() else {
            return self.send_with(request, None).await;
        };
        if let Some(credentials) = &bucket.credentials {
            return self.send_until_accepted(request, credentials).await;
        }
        let mut outcome = self.send_with(request, None).await;
        if let Err(failure) = &mut outcome
            && let (Some(status), Some(reason)) = (failure.status, bucket.read_only_reason)
            && failure.has_status(&[401, 403])
        {
            let status = status.as_u16();
            failure.error = error!(Denied, "the server answered {status}, and {reason}");
        }
        outcome
    }

    async fn send_until_accepted(
        &self,
        request: &Request<'_>,
        credentials: &Arc<Credentials>,
    ) -> Result<Response, Failure> {
        let grant = credentials.current().await;
        let mut refusal = None;
        if grant.is_usable() {
            match self.send_signed(request, credentials, &grant).await {
                Err(failure) if failure.is_refusal() => refusal = Some(failure),
                outcome => return outcome,
            }
        }

        let mut anonymous_failure = None;
        if request.is_read() {
            // A server may answer 404 to hide a private object from strangers.
            let may_be_hiding =
                credentials.ever_accepted() && !self.server.has_public_objects.load(Relaxed);
            match self.send_with(request, None).await {
                Ok(reply) => {
                    self.server.has_public_objects.store(true, Relaxed);
                    return Ok(reply);
                }
                Err(failure) if failure.is_not_found() && !may_be_hiding => return Err(failure),
                Err(failure) if failure.may_pass || failure.has_status(&[416]) => {
                    return Err(failure);
                }
                Err(failure) => anonymous_failure = Some(failure),
            }
        }

        // Without a refusal, the grant was of no use to begin with.
        let is_login_failure = refusal.as_ref().is_none_or(|it| it.is_login_failure);
        let renewed = credentials.renew(&grant, is_login_failure).await;
        let mut refusal = match refusal {
            Some(refusal) if Arc::ptr_eq(&renewed, &grant) => refusal,
            _ => match self.send_signed(request, credentials, &renewed).await {
                Err(failure) if failure.is_refusal() => failure,
                outcome => return outcome,
            },
        };
        // Credentials that never worked leave us a stranger, so the answer to a stranger is the
        // one to act on. The message still says what is wrong with them.
        if let Some(anonymous) = anonymous_failure
            && refusal.is_login_failure
            && !credentials.ever_accepted()
        {
            refusal.status = anonymous.status;
            refusal.code = anonymous.code;
        }
        Err(refusal)
    }

    async fn send_signed(
        &self,
        request: &Request<'_>,
        credentials: &Credentials,
        grant: &Grant,
    ) -> Result<Response, Failure> {
        let secret = grant.secret.as_ref().map_err(Failure::clone)?;
        let outcome = self.send_with(request, Some(secret)).await;
        credentials.record(grant, outcome.as_ref().err());
        outcome
    }

    async fn send_with(
        &self,
        request: &Request<'_>,
        secret: Option<&Secret>,
    ) -> Result<Response, Failure> {
        self.transport.send(self.build(request, secret)?).await
    }

    fn build(&self, request: &Request, secret: Option<&Secret>) -> Result<HttpRequest, Failure> {
        let mut url = self.url_of(request)?;
        let is_google = self.bucket().is_some_and(Bucket::is_google) || is_google_host(&url);
        // Google keeps public objects in a cache for an hour, under their URLs. A URL that has a
        // query already may be signed, and is then neither cached nor ours to change.
        if is_google && request.is_read() && url.query().is_none() {
            let unique = random::number();
            url.set_query(Some(&format!("slicefs={unique:016x}")));
        }
        let body = request
            .body
            .map_or_else(HttpRequestBody::empty, Body::in_pieces);
        let mut built = http::Request::builder()
            .method(request.method.clone())
            .uri(url.as_str())
            .body(body)?;
        *built.headers_mut() = request.headers.clone();
        match (&self.server.service, secret) {
            (Service::Bucket(bucket), Some(secret)) => {
                let digest = request.body.map(|body| body.digest.as_ref());
                bucket.sign(&mut built, secret, digest)?;
            }
            (Service::Bucket(_), None) => {}
            (Service::Web { login, .. }, _) => built.headers_mut().extend(login.clone()),
        }

        // These headers are left unsigned because proxies rewrite them.
        let headers = built.headers_mut();
        // Google would inflate a gzipped object before sending it. Others would compress on the
        // fly, and change the ETag.
        let accepted = if is_google { "gzip" } else { "identity" };
        headers.insert(ACCEPT_ENCODING, HeaderValue::from_static(accepted));
        if let Some(range) = &request.range {
            headers.insert(RANGE, range.parse().map_err(http::Error::from)?);
        }
        if let Some(body) = request.body {
            headers.insert(CONTENT_LENGTH, body.bytes.len().into());
        }
        Ok(built)
    }

    fn url_of(&self, request: &Request) -> Result<Url> {
        let (base, query) = match &self.server.service {
            Service::Bucket(bucket) => (&bucket.url, &*request.query),
            Service::Web { query, .. } => (&self.server.root, query.as_deref().unwrap_or("")),
        };
        let mut url = Url::parse(&join(base, &escape_path(request.key)))
            .map_err(|cause| error!(Invalid, "this makes no valid URL: {cause}"))?;
        if !query.is_empty() {
            url.set_query(Some(query));
        }
        Ok(url)
    }
}

fn escape_path(key: &str) -> String {
    utf8_percent_encode(key, ESCAPED_IN_PATH).to_string()
}

fn is_google_host(url: &Url) -> bool {
    let host = url.host_str().unwrap_or_default();
    host == "storage.googleapis.com" || host.ends_with(".storage.googleapis.com")
}
