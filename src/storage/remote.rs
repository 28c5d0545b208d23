//! Buckets and web servers.
//!
//! `object_store` finds and renews credentials, signs, lists, uploads and deletes. Downloads are
//! made in `download`, for all three schemes alike, because `object_store` refuses replies that are
//! gzipped, have no length or ignore `Range`. Every request leaves through `transport`.

mod bucket;
mod download;
pub(super) mod settings;
pub(super) mod transport;
mod upload;

use std::sync::Arc;

use object_store::ObjectStoreExt;
use object_store::list::{PaginatedListOptions, PaginatedListResult};
use object_store::path::Path;
use parking_lot::Mutex;
use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, percent_decode_str, utf8_percent_encode};
use reqwest::header::HeaderMap;
use url::Url;

use super::{
    Deadline, Entry, Fetched, Location, Part, Receipt, Replacement, Stat, Storage, Version,
    check_key,
};
use crate::error::{Error, Kind, Result, error, fail};
use bucket::Bucket;
use settings::Settings;
use transport::{Failure, Transport};
use upload::{Conditions, PROBE_PREFIX};

const ESCAPED: &AsciiSet = &NON_ALPHANUMERIC
    .remove(b'-')
    .remove(b'.')
    .remove(b'_')
    .remove(b'~')
    .remove(b'/');

#[derive(Clone)]
struct RemoteStorage {
    /// `scheme://bucket` or `scheme://host:port`, free of secrets.
    root: String,
    service: Arc<Service>,
    transport: Transport,
    /// Known from the first upload on.
    conditions: Arc<Mutex<Option<Conditions>>>,
}

enum Service {
    Bucket(Bucket),
    /// The query and the login of the URL that was given go with every request.
    Web {
        query: Option<String>,
        login: HeaderMap,
    },
}

/// Opens the bucket or host of a URL, and gives the key within it. No error repeats the URL.
pub(super) fn open(
    scheme: &str,
    rest: &str,
    settings: &Settings,
) -> Result<(Arc<dyn Storage>, String)> {
    let scheme = scheme.to_ascii_lowercase();
    let (root, key, service, transport) = match scheme.as_str() {
        "s3" | "gs" => {
            // As in the services' own tools, the key is literal: `%20` is three characters.
            let (name, key) = rest.split_once('/').unwrap_or((rest, ""));
            if !settings::is_plain_name(name) || key.contains('?') {
                fail!(
                    Invalid,
                    "write {scheme}://BUCKET/PATH with no login or query; credentials go in the environment"
                );
            }
            let root = format!("{scheme}://{name}");
            let transport = Transport::new(settings, false)?;
            let connect = if scheme == "s3" {
                Bucket::s3
            } else {
                Bucket::gcs
            };
            let bucket =
                connect(name, settings, &transport).map_err(|error| error.within(&root))?;
            (root, key.to_owned(), Service::Bucket(bucket), transport)
        }
        "http" | "https" => {
            let url = Url::parse(&format!("{scheme}://{rest}"))
                .map_err(|cause| error!(Invalid, "the {scheme}:// URL is malformed: {cause}"))?;
            let root = url.origin().ascii_serialization();
            let key = percent_decode_str(url.path()).decode_utf8();
            let key = key
                .map_err(|_| error!(Invalid, "{root}: the path in this URL is not UTF-8"))?
                .into_owned();
            let transport = Transport::new(settings, true)?;
            let service = Service::Web {
                query: url.query().map(str::to_owned),
                login: transport.login_in(url)?,
            };
            (root, key, service, transport)
        }
        _ => fail!(
            Unsupported,
            "{scheme}:// is not supported; give a path or an s3://, gs:// or http(s):// URL"
        ),
    };
    let key = key
        .split('/')
        .filter(|part| !matches!(*part, "" | "."))
        .collect::<Vec<_>>()
        .join("/");
    check_key(&key)?;
    let conditions = Mutex::new(
        settings
            .is_on("SLICEFS_SINGLE_WRITER")
            .then_some(Conditions::Unused),
    );
    Ok((
        Arc::new(RemoteStorage {
            root,
            service: Arc::new(service),
            transport,
            conditions: Arc::new(conditions),
        }),
        key,
    ))
}

impl RemoteStorage {
    /// Runs the requests of `attempt`, again if they fail in a way that may pass.
    fn request<T>(&self, key: &str, attempt: impl AsyncFnMut() -> Result<T, Failure>) -> Result<T> {
        check_key(key)?;
        let explain = |failure: Failure| match (&*self.service, failure.status.map(u16::from)) {
            (
                Service::Bucket(Bucket {
                    read_only_reason: Some(reason),
                    ..
                }),
                Some(status @ (401 | 403)),
            ) => Error::new(
                failure.error.kind(),
                format_args!("the server answered {status}, and {reason}"),
            ),
            _ => failure.error,
        };
        self.transport
            .persist(attempt)
            .map_err(|failure| explain(failure).within(self.address(key)))
    }

    fn bucket(&self, key: &str, action: &str) -> Result<(&Bucket, Path)> {
        let Service::Bucket(bucket) = &*self.service else {
            fail!(
                Unsupported,
                "{}: plain HTTP cannot {action}; use an s3:// or gs:// URL",
                self.address(key)
            );
        };
        check_key(key)?;
        let path =
            Path::parse(key).map_err(|cause| error!(Invalid, "{}: {cause}", self.address(key)))?;
        Ok((bucket, path))
    }

    fn page(&self, directory: &str, options: PaginatedListOptions) -> Result<PaginatedListResult> {
        let (bucket, path) = self.bucket(directory, "list a folder")?;
        let prefix = (!directory.is_empty()).then(|| format!("{path}/"));
        self.request(directory, async || {
            match bucket
                .store
                .list_paginated(prefix.as_deref(), options.clone())
                .await
                .map_err(Failure::from)
            {
                // Public buckets often allow reading alone, which makes them as good as a web server.
                Err(failure) if failure.code == "AccessDenied" => {
                    Err(failure.with_kind(Kind::Unsupported))
                }
                outcome => outcome,
            }
        })
    }
}

impl Storage for RemoteStorage {
    fn address(&self, key: &str) -> String {
        match *self.service {
            Service::Bucket(_) => super::join(&self.root, key),
            Service::Web { .. } => {
                super::join(&self.root, &utf8_percent_encode(key, ESCAPED).to_string())
            }
        }
    }

    fn location(&self, key: &str) -> Result<Location> {
        let endpoint = match &*self.service {
            Service::Bucket(bucket) => bucket.endpoint.clone(),
            Service::Web { .. } => None,
        };
        Ok(Location {
            address: self.address(key),
            endpoint,
        })
    }

    fn limited(&self, deadline: &Deadline) -> Option<Arc<dyn Storage>> {
        let mut handle = self.clone();
        handle.transport.deadline = deadline.watch();
        Some(Arc::new(handle))
    }

    fn get(&self, key: &str, part: Part) -> Result<Option<Fetched>> {
        self.request(key, async || self.download(key, &part).await)
    }

    fn stat(&self, key: &str) -> Result<Option<Stat>> {
        if key.is_empty() {
            return Ok(None);
        }
        self.request(key, async || self.measure(key).await)
    }

    fn list(&self, directory: &str) -> Result<Vec<Entry>> {
        let mut entries = Vec::new();
        let mut options = PaginatedListOptions {
            delimiter: Some("/".into()),
            ..Default::default()
        };
        loop {
            let PaginatedListResult { result, page_token } =
                self.page(directory, options.clone())?;
            let folders = result.common_prefixes.iter().map(|path| (path, true));
            for (path, is_directory) in folders.chain(
                result
                    .objects
                    .iter()
                    .map(|object| (&object.location, false)),
            ) {
                // Consoles mark a folder with an empty object of the folder's own name.
                if let Some(name) = path
                    .filename()
                    .filter(|name| path.as_ref() != directory && !name.starts_with(PROBE_PREFIX))
                {
                    entries.push(Entry {
                        name: name.to_owned(),
                        is_directory,
                    });
                }
            }
            match page_token.filter(|token| !token.is_empty()) {
                None => break,
                token if token == options.page_token => {
                    fail!(
                        Io,
                        "{}: the server repeats one page of this listing",
                        self.address(directory)
                    )
                }
                token => options.page_token = token,
            }
        }
        entries.sort_by(|a, b| (&a.name, b.is_directory).cmp(&(&b.name, a.is_directory)));
        entries.dedup_by(|a, b| a.name == b.name);
        Ok(entries)
    }

    fn is_directory(&self, key: &str) -> Result<bool> {
        match self.page(
            key,
            PaginatedListOptions {
                max_keys: Some(1),
                ..Default::default()
            },
        ) {
            Ok(page) => {
                Ok(key.is_empty() || !page.result.objects.is_empty() || page.page_token.is_some())
            }
            Err(error) if error.kind() == Kind::Unsupported => Ok(true),
            Err(error) => Err(error),
        }
    }

    fn replace(&self, key: &str, replacement: Replacement) -> Result<Version> {
        self.upload(key, replacement)
    }

    fn holds(&self, key: &str, receipt: &Receipt) -> Result<bool> {
        Ok(self.version_holding(key, receipt)?.is_some())
    }

    fn delete(&self, key: &str) -> Result<()> {
        let (bucket, path) = self.bucket(key, "delete")?;
        self.request(key, async || {
            transport::found(bucket.store.delete(&path).await.map_err(Failure::from))
        })
        .map(drop)
    }

    fn read_only_reason(&self) -> Option<&'static str> {
        match &*self.service {
            Service::Bucket(bucket) => bucket.read_only_reason,
            Service::Web { .. } => {
                Some("plain HTTP is read-only; use an s3:// or gs:// URL to write")
            }
        }
    }

    fn is_remote(&self) -> bool {
        true
    }
}
