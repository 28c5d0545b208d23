//! Buckets and web servers.
//!
//! `download`, `listing` and `upload` make requests for keys. `client` gives each its URL and its
//! credentials, and `transport` sends it. `object_store` only signs requests and talks to some token
//! services: its own stores refuse replies that are compressed, have no length or ignore `Range`,
//! and cannot keep an ACL.

mod absence;
mod acl;
mod bucket;
mod client;
mod credentials;
mod download;
mod encoding;
mod failure;
#[cfg(any(test, fuzzing))]
pub(super) mod fuzzing;
mod listing;
mod profile;
mod staging;
mod transport;
mod upload;

use std::sync::Arc;

use percent_encoding::percent_decode_str;
use reqwest::Method;
use reqwest::header::HeaderMap;
use url::Url;

use super::settings::Settings;
use super::{
    Deadline, Entry, Fetched, Location, Part, Receipt, Replacement, Stat, Storage, Version,
    check_key, is_within, linked_key, outside_source,
};
use crate::error::{Result, error, fail};
use absence::Absence;
use bucket::Bucket;
use client::{Client, Request, Service};
use download::{Download, Quirks};
use failure::Failure;
use transport::Transport;
use upload::Uploader;

/// One handle. Handles with different deadlines share everything else.
struct RemoteStorage {
    client: Client,
    shared: Arc<Shared>,
}

struct Shared {
    quirks: Quirks,
    absence: Absence,
    uploader: Uploader,
    /// The key that links may not lead out of.
    boundary: Option<String>,
}

/// Opens the bucket or host of a URL, and gives the key within it. No error repeats the URL.
pub(super) fn open(
    scheme: &str,
    rest: &str,
    settings: &Settings,
) -> Result<(Arc<dyn Storage>, String)> {
    let scheme = scheme.to_ascii_lowercase();
    let (client, path) = match scheme.as_str() {
        "s3" | "gs" => connect_to_bucket(&scheme, rest, settings)?,
        "http" | "https" => connect_to_web(&scheme, rest, settings)?,
        _ => fail!(
            Unsupported,
            "{scheme}:// is not supported; give a path or an s3://, gs:// or http(s):// URL"
        ),
    };
    let names: Vec<&str> = path
        .split('/')
        .filter(|name| !matches!(*name, "" | "."))
        .collect();
    let key = names.join("/");
    check_key(&key)?;
    let shared = Arc::new(Shared {
        quirks: Quirks::default(),
        absence: Absence::new(key.clone(), settings.policy.absent_on_403),
        uploader: Uploader::new(settings.is_single_writer()),
        boundary: settings.policy.confined_to.is_some().then(|| key.clone()),
    });
    Ok((Arc::new(RemoteStorage { client, shared }), key))
}

fn connect_to_bucket(scheme: &str, rest: &str, settings: &Settings) -> Result<(Client, String)> {
    // As in the services' own tools, the key is literal: `%20` is three characters.
    let (name, path) = rest.split_once('/').unwrap_or((rest, ""));
    if !bucket::is_plain_name(name) || path.contains('?') {
        fail!(
            Invalid,
            "write {scheme}://BUCKET/PATH with no login or query; credentials go in the environment"
        );
    }
    let root = format!("{scheme}://{name}");
    let connected = if scheme == "s3" {
        Bucket::s3(name, settings)
    } else {
        Bucket::google(name, settings)
    };
    let (bucket, transport) = connected.map_err(|error| error.within(&root))?;
    let client = Client::new(root, Service::Bucket(Box::new(bucket)), transport);
    Ok((client, path.to_owned()))
}

fn connect_to_web(scheme: &str, rest: &str, settings: &Settings) -> Result<(Client, String)> {
    let url = Url::parse(&format!("{scheme}://{rest}"))
        .map_err(|cause| error!(Invalid, "the {scheme}:// URL is malformed: {cause}"))?;
    let root = url.origin().ascii_serialization();
    let Ok(path) = percent_decode_str(url.path()).decode_utf8() else {
        fail!(Invalid, "{root}: the path in this URL is not UTF-8");
    };
    let path = path.into_owned();
    let transport = Transport::for_web(settings)?;
    let service = Service::Web {
        query: url.query().map(str::to_owned),
        login: transport.login_in(url)?,
    };
    Ok((Client::new(root, service, transport), path))
}

impl RemoteStorage {
    fn download<'a>(&'a self, key: &'a str) -> Download<'a> {
        Download {
            client: &self.client,
            quirks: &self.shared.quirks,
            key,
        }
    }

    /// Runs a read of `key` with retries, and gives `None` if the object is absent.
    fn read<T>(
        &self,
        key: &str,
        attempt: impl AsyncFn() -> Result<T, Failure>,
    ) -> Result<Option<T>> {
        check_key(key)?;
        if key.is_empty() {
            return Ok(None);
        }
        let transport = &self.client.transport;
        let read = || transport.run(async || attempt().await);
        let check = |other: &str| {
            transport.run(async || self.download(other).head().await)?;
            Ok(())
        };
        let outcome = self.shared.absence.read(key, read, check);
        outcome.map_err(|failure| self.client.explain(key, failure))
    }

    /// An object's version and headers. Unlike its length, they never need it to be decoded.
    fn look_at(&self, key: &str) -> Result<Option<(Version, HeaderMap)>> {
        self.read(key, async || {
            let download = self.download(key);
            let headers = download.head().await?.headers;
            let version = match self.client.version_in(&headers) {
                Some(version) => version,
                None => download.stat().await?.version,
            };
            Ok((version, headers))
        })
    }

    fn bucket_to_write(&self, key: &str) -> Result<&Bucket> {
        check_key(key)?;
        match (self.client.bucket(), self.read_only_reason()) {
            (Some(bucket), None) => Ok(bucket),
            (_, reason) => fail!(
                ReadOnly,
                "{}: {}",
                self.address(key),
                reason.unwrap_or_default()
            ),
        }
    }
}

impl Storage for RemoteStorage {
    fn address(&self, key: &str) -> String {
        self.client.address(key)
    }

    fn location(&self, key: &str) -> Result<Location> {
        Ok(Location {
            address: self.address(key),
            endpoint: self
                .client
                .bucket()
                .and_then(|bucket| bucket.endpoint.clone()),
        })
    }

    fn limited(&self, deadline: &Deadline) -> Option<Arc<dyn Storage>> {
        let mut client = self.client.clone();
        client.transport.deadline = deadline.watch();
        let shared = self.shared.clone();
        Some(Arc::new(Self { client, shared }))
    }

    fn follow_link(&self, from: &str, target: &str) -> Result<String> {
        let key = linked_key(from, target, false);
        let key = key.map_err(|error| error.within(self.address(from)))?;
        if key != from {
            self.check_linked(&key)?;
        }
        Ok(key)
    }

    fn check_linked(&self, key: &str) -> Result<()> {
        match &self.shared.boundary {
            Some(boundary) if !is_within(key, boundary) => Err(outside_source(self.address(key))),
            _ => Ok(()),
        }
    }

    fn get(&self, key: &str, part: Part) -> Result<Option<Fetched>> {
        self.read(key, async || self.download(key).get(&part).await)
    }

    fn stat(&self, key: &str) -> Result<Option<Stat>> {
        self.read(key, async || self.download(key).stat().await)
    }

    fn version(&self, key: &str) -> Result<Option<Version>> {
        let Some((version, headers)) = self.look_at(key)? else {
            return Ok(None);
        };
        if self.read_only_reason().is_none() {
            self.shared.uploader.remember(key, &version, &headers);
        }
        Ok(Some(version))
    }

    fn list(&self, directory: &str) -> Result<Vec<Entry>> {
        check_key(directory)?;
        if let Some(entries) = listing::list(&self.client, directory)? {
            return Ok(entries);
        }
        let reason = match self.client.bucket() {
            Some(_) => "the server answered 403 to a listing; use credentials that allow listing",
            None => "plain HTTP cannot list a folder; use an s3:// or gs:// URL",
        };
        fail!(Unsupported, "{}: {reason}", self.address(directory))
    }

    fn is_directory(&self, key: &str) -> Result<bool> {
        check_key(key)?;
        if let Some(has_entries) = listing::has_entries(&self.client, key)? {
            return Ok(has_entries || key.is_empty());
        }
        match self.shared.absence.total_refusal() {
            Some(refusal) => Err(self.client.explain(key, refusal)),
            None => Ok(true),
        }
    }

    fn replace(&self, key: &str, replacement: Replacement) -> Result<Version> {
        let bucket = self.bucket_to_write(key)?;
        self.shared.uploader.replace(self, bucket, key, replacement)
    }

    fn holds(&self, key: &str, receipt: &Receipt) -> Result<bool> {
        Ok(upload::version_holding(self, key, receipt)?.is_some())
    }

    fn delete(&self, key: &str) -> Result<()> {
        self.bucket_to_write(key)?;
        // With no key, the request would be for the bucket itself.
        if key.is_empty() {
            return Ok(());
        }
        let request = Request::new(Method::DELETE, key);
        match self
            .client
            .transport
            .run(async || self.client.send(&request).await)
        {
            Err(failure) if !failure.is_not_found() => Err(self.client.explain(key, failure)),
            _ => Ok(()),
        }
    }

    fn read_only_reason(&self) -> Option<&'static str> {
        match self.client.bucket() {
            Some(bucket) => bucket.read_only_reason,
            None => Some("plain HTTP is read-only; use an s3:// or gs:// URL to write"),
        }
    }

    fn is_remote(&self) -> bool {
        true
    }
}

/// Takes the bytes for an AWS profile, an ACL and the body of an error.
#[cfg(any(test, fuzzing))]
pub(crate) fn fuzz(data: &[u8]) {
    let text = String::from_utf8_lossy(data);
    profile::read_section(&text, "lab");
    acl::parse(&text);
    let failure = Failure::of_reply(reqwest::StatusCode::FORBIDDEN, data, Default::default());
    // The rest of a reply can quote secrets, so a message has room for its code alone.
    assert!(failure.to_string().len() < 200);
}
