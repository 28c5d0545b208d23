//! Replaces an object with one conditional PUT.
//!
//! The replacement is stored as the old object was: with its `Content-Encoding`, its other headers
//! and its ACL. Before the first upload, a scratch object shows whether the server honours conditions.

use std::num::NonZeroUsize;
use std::sync::OnceLock;

use lru::LruCache;
use parking_lot::Mutex;
use reqwest::Method;
use reqwest::header::{CONTENT_ENCODING, CONTENT_TYPE, HeaderMap, HeaderValue};
use ring::digest::{Context, Digest, SHA256};

use super::acl::{Acl, Acls};
use super::bucket::Bucket;
use super::client::{Body, Client, Request};
use super::encoding::Encoding;
use super::failure::Failure;
use super::transport::header;
use super::{RemoteStorage, staging};
use crate::error::{IoContext, Kind, Result, error, fail};
use crate::limits::MAX_UPLOAD_BYTES;
use crate::random;
use crate::storage::{Part, Receipt, Replacement, Storage, Version, conflict, join};

pub(super) const PROBE_PREFIX: &str = ".slicefs-probe-";
const READ_BACK_BYTES: u64 = 8 << 20;
const REMEMBERED_OBJECTS: NonZeroUsize = NonZeroUsize::new(1024).unwrap();
/// Metadata of the user's own is not among these, since it often holds a checksum of the old content.
const KEPT_HEADERS: [&str; 9] = [
    "cache-control",
    "content-disposition",
    "content-encoding",
    "content-language",
    "content-type",
    "x-amz-server-side-encryption",
    "x-amz-server-side-encryption-aws-kms-key-id",
    "x-amz-storage-class",
    "x-goog-storage-class",
];

/// What the server makes of a conditional PUT.
#[derive(Clone, Copy, PartialEq)]
enum Conditions {
    Honoured,
    /// MinIO lets a PUT with `If-Match` bring a deleted object back.
    IgnoredIfAbsent,
    /// The user vouches that nothing else writes here.
    Unused,
}

#[derive(Clone, Copy)]
enum Condition<'a> {
    Always,
    IfAbsent,
    IfVersion(&'a Version),
}

pub(super) struct Uploader {
    conditions: OnceLock<Conditions>,
    /// Held while `conditions` is being found out.
    probing: Mutex<()>,
    /// The headers to keep, of objects that were looked at lately. A writer looks before it
    /// replaces, so this saves asking twice.
    headers: Mutex<LruCache<String, (Version, HeaderMap)>>,
    acls: Acls,
}

impl Uploader {
    pub(super) fn new(is_single_writer: bool) -> Self {
        let conditions = if is_single_writer {
            OnceLock::from(Conditions::Unused)
        } else {
            OnceLock::new()
        };
        Self {
            conditions,
            probing: Mutex::new(()),
            headers: Mutex::new(LruCache::new(REMEMBERED_OBJECTS)),
            acls: Acls::default(),
        }
    }

    pub(super) fn remember(&self, key: &str, version: &Version, headers: &HeaderMap) {
        let kept = (version.clone(), kept_headers(headers));
        self.headers.lock().put(key.to_owned(), kept);
    }

    pub(super) fn replace(
        &self,
        storage: &RemoteStorage,
        bucket: &Bucket,
        key: &str,
        replacement: Replacement,
    ) -> Result<Version> {
        let client = &storage.client;
        let conditions = self.conditions(storage, bucket, key)?;
        let mut headers = self.old_headers(storage, key, replacement.expected, conditions)?;
        let encoding = Encoding::of(&headers, key);
        let encoding = encoding.map_err(|error| error.within(client.address(key)))?;
        if !bucket.encryption.is_empty() {
            headers.remove("x-amz-server-side-encryption-aws-kms-key-id");
            headers.extend(bucket.encryption.clone());
        }
        let acl = match replacement.expected {
            Some(_) => self.acls.read(client, key)?,
            None => Acl::default(),
        };

        let mut staged = staging::file();
        (replacement.write)(&mut staged)?;
        let mut body = Body::new(staging::into_bytes(staged)?);
        if body.bytes.len() as u64 > MAX_UPLOAD_BYTES {
            fail!(
                TooLarge,
                "{}: one upload holds at most 5 GiB; use smaller shards",
                client.address(key)
            );
        }
        let receipt = receipt_of(body.bytes.len() as u64, body.digest);
        if let Some(encoding) = encoding {
            body = encode(&body, encoding)?;
        }
        (replacement.staged)(receipt.clone());

        let condition = match (conditions, replacement.expected) {
            (Conditions::Unused, _) => Condition::Always,
            (_, None) => Condition::IfAbsent,
            (_, Some(version)) => Condition::IfVersion(version),
        };
        let mut attempts = 0;
        let outcome = client.transport.run(async || {
            attempts += 1;
            let mut with_acl = headers.clone();
            with_acl.extend(acl.headers.clone());
            match put(client, key, &body, condition, with_acl).await {
                Err(failure) if !acl.headers.is_empty() && failure.has_status(&[400, 403]) => {
                    let version = put(client, key, &body, condition, headers.clone()).await?;
                    self.acls.warn(client, key, &failure);
                    Ok(version)
                }
                outcome => outcome,
            }
        });
        let version = match outcome.map_err(|failure| client.explain(key, failure)) {
            // The rival may be an earlier attempt whose answer was lost.
            Err(error) if error.kind() == Kind::Conflict && attempts > 1 => {
                version_holding(storage, key, &receipt)?.ok_or(error)?
            }
            outcome => outcome?,
        };
        self.acls.complete(client, key, acl, &version);
        Ok(version)
    }

    /// The headers to keep from the object that is replaced. Where the PUT's condition cannot be
    /// relied on, this also checks that object's version.
    fn old_headers(
        &self,
        storage: &RemoteStorage,
        key: &str,
        expected: Option<&Version>,
        conditions: Conditions,
    ) -> Result<HeaderMap> {
        if expected.is_none() && conditions != Conditions::Unused {
            return Ok(HeaderMap::new());
        }
        if conditions == Conditions::Honoured
            && let Some((version, headers)) = self.headers.lock().pop(key)
            && expected == Some(&version)
        {
            return Ok(headers);
        }
        let (version, headers) = storage.look_at(key)?.unzip();
        if version.as_ref() != expected {
            return Err(conflict(storage.address(key)));
        }
        Ok(kept_headers(&headers.unwrap_or_default()))
    }

    fn conditions(
        &self,
        storage: &RemoteStorage,
        bucket: &Bucket,
        key: &str,
    ) -> Result<Conditions> {
        if let Some(conditions) = self.conditions.get() {
            return Ok(*conditions);
        }
        // Another thread's probe may be stuck beside another dataset. Then we make our own.
        let _probing = self.probing.try_lock_for(storage.client.transport.timeout);
        if let Some(conditions) = self.conditions.get() {
            return Ok(*conditions);
        }
        let found = probe_conditions(storage, bucket, key)?;
        Ok(*self.conditions.get_or_init(|| found))
    }
}

/// Tries false conditions on a scratch object. It lies beside `key`, since credentials are often
/// good for one prefix only.
fn probe_conditions(storage: &RemoteStorage, bucket: &Bucket, key: &str) -> Result<Conditions> {
    let client = &storage.client;
    let folder = key.rsplit_once('/').map_or("", |(folder, _)| folder);
    let name = format!("{PROBE_PREFIX}{:x}", random::number());
    let scratch = join(folder, &name);
    let body = Body::new("probe".into());
    let is_taken = |condition: Condition| {
        let attempt = async || {
            put(
                client,
                &scratch,
                &body,
                condition,
                bucket.encryption.clone(),
            )
            .await
        };
        match client.transport.run(attempt) {
            Ok(_) => Ok(true),
            Err(failure) if failure.error.kind() == Kind::Conflict => Ok(false),
            // "Not implemented" is no better than ignoring the condition.
            Err(failure) if failure.has_status(&[501]) => Ok(true),
            Err(failure) => Err(client.explain(key, failure)),
        }
    };
    let remove = || {
        // Credentials that cannot delete are no reason not to write.
        if let Err(error) = storage.delete(&scratch) {
            log::warn!("a scratch object is left: {error}");
        }
    };
    let wrong_version = if bucket.is_google() {
        Version("1".into())
    } else {
        Version("\"00000000000000000000000000000000\"".into())
    };
    let never = Condition::IfVersion(&wrong_version);

    is_taken(Condition::Always)?;
    let ignores_conditions = is_taken(Condition::IfAbsent)? || is_taken(never)?;
    remove();
    if ignores_conditions {
        fail!(
            Unsupported,
            "{}: this server does not honour conditional writes, so two writers could undo each \
             other; if nothing else writes here, set SLICEFS_SINGLE_WRITER=true",
            client.address(key)
        );
    }
    match is_taken(never) {
        Ok(true) => {
            remove();
            Ok(Conditions::IgnoredIfAbsent)
        }
        // To a writer who may not list, S3 says 403 for "no such object".
        Err(error) if error.kind() != Kind::Denied => Err(error),
        _ => Ok(Conditions::Honoured),
    }
}

/// The object's version, if its content is what the receipt describes.
pub(super) fn version_holding(
    storage: &RemoteStorage,
    key: &str,
    receipt: &Receipt,
) -> Result<Option<Version>> {
    let Some(stat) = storage.stat(key)? else {
        return Ok(None);
    };
    if !receipt.0.starts_with(&format!("{}-", stat.len)) {
        return Ok(None);
    }
    let mut hash = Context::new(&SHA256);
    for start in (0..stat.len).step_by(READ_BACK_BYTES as usize) {
        match storage.get(key, Part::Range(start..start + READ_BACK_BYTES))? {
            Some(fetched) if fetched.stat.version == stat.version => hash.update(&fetched.bytes),
            _ => return Ok(None),
        }
    }
    Ok((receipt_of(stat.len, hash.finish()) == *receipt).then_some(stat.version))
}

fn kept_headers(old: &HeaderMap) -> HeaderMap {
    let mut kept = HeaderMap::new();
    for name in KEPT_HEADERS {
        // A copy, since the old value keeps the whole buffer of its connection alive.
        if let Some(Ok(value)) = header(old, name).map(HeaderValue::from_str) {
            kept.insert(name, value);
        }
    }
    // An encoding that a proxy or the upload added on the way is not how the object is stored.
    let is_added = header(old, "etag").is_some_and(|tag| tag.starts_with("W/"))
        || header(old, "x-goog-stored-content-encoding") == Some("identity");
    match Encoding::of(old, "") {
        Ok(Some(encoding)) if !is_added => {
            kept.insert(CONTENT_ENCODING, HeaderValue::from_static(encoding.name()));
        }
        _ => {
            kept.remove(CONTENT_ENCODING);
        }
    }
    kept
}

fn encode(plain: &Body, encoding: Encoding) -> Result<Body> {
    let mut encoded = staging::file();
    let mut encoder = encoding.encoder(&plain.bytes).at(encoding.name())?;
    std::io::copy(&mut encoder, &mut encoded).at(staging::NAME)?;
    Ok(Body::new(staging::into_bytes(encoded)?))
}

async fn put(
    client: &Client,
    key: &str,
    body: &Body,
    condition: Condition<'_>,
    mut headers: HeaderMap,
) -> Result<Version, Failure> {
    let is_google = client.bucket().is_some_and(Bucket::is_google);
    let condition_header = match (condition, is_google) {
        (Condition::Always, _) => None,
        (Condition::IfAbsent, false) => Some(("if-none-match", "*")),
        (Condition::IfAbsent, true) => Some(("x-goog-if-generation-match", "0")),
        (Condition::IfVersion(version), false) => Some(("if-match", &*version.0)),
        (Condition::IfVersion(version), true) => Some(("x-goog-if-generation-match", &*version.0)),
    };
    if let Some((name, value)) = condition_header {
        headers.insert(name, value.parse().map_err(http::Error::from)?);
    }
    headers
        .entry(CONTENT_TYPE)
        .or_insert(HeaderValue::from_static("application/octet-stream"));
    let request = Request {
        headers,
        body: Some(body),
        ..Request::new(Method::PUT, key)
    };
    let reply = match client.send(&request).await {
        Err(failure) if failure.is_not_found() && matches!(condition, Condition::IfVersion(_)) => {
            return Err(error!(Conflict, "another writer has deleted it; try again").into());
        }
        reply => reply?,
    };
    client.version_in(reply.headers()).ok_or_else(|| {
        error!(
            Io,
            "the server gave the upload no version; check the endpoint"
        )
        .into()
    })
}

/// The length and the SHA-256 of the content, before any encoding.
fn receipt_of(len: u64, digest: Digest) -> Receipt {
    let mut text = format!("{len}-");
    for byte in digest.as_ref() {
        text += &format!("{byte:02x}");
    }
    Receipt(text)
}
