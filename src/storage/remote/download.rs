//! GET and HEAD. Lengths and ranges count an object's bytes after any `Content-Encoding` is undone.

use std::io::{self, Write};
use std::ops::Range;
use std::time::SystemTime;

use bytes::Bytes;
use flate2::write::MultiGzDecoder;
use object_store::client::HttpRequestBody;
use percent_encoding::utf8_percent_encode;
use reqwest::header::{ACCEPT_ENCODING, RANGE};
use reqwest::{Method, Response, StatusCode};

use super::transport::{Failure, found};
use super::{ESCAPED, RemoteStorage, Service};
use crate::error::{Error, Result, error, fail};
use crate::limits::MAX_UPLOAD_BYTES;
use crate::storage::{Fetched, Part, Stat, Storage, Version};

impl RemoteStorage {
    pub(super) async fn measure(&self, key: &str) -> Result<Option<Stat>, Failure> {
        match self.ask(Method::HEAD, key, None).await {
            Ok(None) => return Ok(None),
            Ok(Some(reply)) => {
                if let Some(len) = plain_len(&reply, key)? {
                    return Ok(Some(self.stat_of(&reply, len)));
                }
            }
            Err(failure) if matches!(failure.status.map(u16::from), Some(405 | 501)) => {}
            Err(failure) => return Err(failure),
        }
        Ok(self
            .download_unranged(key, &Part::Range(0..0))
            .await?
            .map(|fetched| fetched.stat))
    }

    pub(super) async fn download(
        &self,
        key: &str,
        part: &Part,
    ) -> Result<Option<Fetched>, Failure> {
        let range = match part {
            Part::Whole { .. } => return self.download_unranged(key, part).await,
            Part::Range(range) => {
                (!range.is_empty()).then(|| format!("bytes={}-{}", range.start, range.end - 1))
            }
            Part::Tail(count) => (*count > 0).then(|| format!("bytes=-{count}")),
        };
        if range.is_some() {
            match self.ask(Method::GET, key, range).await {
                Ok(None) => return Ok(None),
                Ok(Some(reply)) if reply.status() == StatusCode::OK => {
                    return self.cut(reply, key, part).await.map(Some);
                }
                Ok(Some(reply)) => match content_range(&reply) {
                    Some((sent, len)) if sent == within(part, len) && !is_gzipped(&reply, key)? => {
                        return self.take(reply, sent.start, sent, len).await.map(Some);
                    }
                    // Some other range, or a piece of a gzip stream.
                    _ => return self.download_unranged(key, part).await,
                },
                Err(failure) if failure.status == Some(StatusCode::RANGE_NOT_SATISFIABLE) => {}
                Err(failure) => return Err(failure),
            }
        }
        match self.measure(key).await? {
            Some(stat) if !within(part, stat.len).is_empty() => {
                self.download_unranged(key, part).await
            }
            stat => Ok(stat.map(|stat| Fetched {
                bytes: Bytes::new(),
                stat,
            })),
        }
    }

    async fn download_unranged(&self, key: &str, part: &Part) -> Result<Option<Fetched>, Failure> {
        let Some(reply) = self.ask(Method::GET, key, None).await? else {
            return Ok(None);
        };
        self.cut(reply, key, part).await.map(Some)
    }

    async fn ask(
        &self,
        method: Method,
        key: &str,
        range: Option<String>,
    ) -> Result<Option<Response>, Failure> {
        let (url, is_google) = match &*self.service {
            Service::Bucket(bucket) => (
                format!("{}/{}", bucket.url, utf8_percent_encode(key, ESCAPED)),
                bucket.is_google,
            ),
            Service::Web { query, .. } => {
                let query = query
                    .as_ref()
                    .map_or(String::new(), |query| format!("?{query}"));
                (
                    self.address(key) + &query,
                    self.root == "https://storage.googleapis.com",
                )
            }
        };
        // Signing must see the URL as it will be sent.
        let url = url::Url::parse(&url)
            .map_err(|cause| error!(Invalid, "this makes no valid URL: {cause}"))?;
        let mut request = http::Request::builder()
            .method(method)
            .uri(url.as_str())
            .body(HttpRequestBody::empty())?;
        match &*self.service {
            Service::Bucket(bucket) => bucket.sign(&mut request).await?,
            Service::Web { login, .. } => request.headers_mut().extend(login.clone()),
        }
        // Google would inflate a gzipped object before sending it. Others would compress on the fly
        // and change the ETag. These headers are left unsigned because proxies rewrite them.
        let encoding = if is_google { "gzip" } else { "identity" };
        request
            .headers_mut()
            .insert(ACCEPT_ENCODING, http::HeaderValue::from_static(encoding));
        let is_ranged = range.is_some();
        if let Some(range) = range {
            request
                .headers_mut()
                .insert(RANGE, range.try_into().map_err(http::Error::from)?);
        }
        let reply = found(
            self.transport
                .accept(self.transport.exchange(request).await?)
                .await,
        )?;
        match reply.as_ref().map(Response::status) {
            None | Some(StatusCode::OK) => Ok(reply),
            Some(StatusCode::PARTIAL_CONTENT) if is_ranged => Ok(reply),
            Some(status) => Err(error!(
                Io,
                "the server answered {status} and not with the file; check the address"
            )
            .into()),
        }
    }

    /// Keeps `part` of a reply that carries the whole object.
    async fn cut(&self, mut reply: Response, key: &str, part: &Part) -> Result<Fetched, Failure> {
        let at_most = if let Part::Whole { at_most } = part {
            *at_most
        } else {
            u64::MAX
        };
        if let Some(len) = plain_len(&reply, key)? {
            if len > at_most {
                return Err(too_long(at_most).into());
            }
            return self.take(reply, 0, within(part, len), len).await;
        }
        // Only the end of the body tells its length, and something must stop one that has no end.
        let at_most = at_most.min(MAX_UPLOAD_BYTES);
        let mut window = Window {
            part: part.clone(),
            at_most,
            seen: 0,
            kept: Vec::new(),
        };
        let mut inflater = None;
        let sink: &mut dyn Write = if is_gzipped(&reply, key)? {
            inflater.insert(MultiGzDecoder::new(&mut window))
        } else {
            &mut window
        };
        let corrupt = |cause: io::Error| {
            cause.downcast().unwrap_or_else(|cause| {
                error!(
                    Corrupt,
                    "its gzip encoding is damaged: {cause}; upload it again"
                )
            })
        };
        while let Some(piece) = self.transport.piece(&mut reply).await? {
            sink.write_all(&piece).map_err(corrupt)?;
        }
        inflater
            .map(MultiGzDecoder::finish)
            .transpose()
            .map_err(corrupt)?;
        let wanted = within(part, window.seen);
        let surplus = window.kept.len() - (wanted.end - wanted.start) as usize;
        Ok(Fetched {
            bytes: Bytes::from(window.kept).slice(surplus..),
            stat: self.stat_of(&reply, window.seen),
        })
    }

    /// Keeps `wanted` of a plain body that starts at byte `at` of an object of `len` bytes.
    async fn take(
        &self,
        mut reply: Response,
        mut at: u64,
        wanted: Range<u64>,
        len: u64,
    ) -> Result<Fetched, Failure> {
        // The length is only the server's claim until the bytes arrive.
        let mut bytes = Vec::with_capacity((wanted.end - wanted.start).min(64 << 20) as usize);
        while at < wanted.end && !wanted.is_empty() {
            let Some(piece) = self.transport.piece(&mut reply).await? else {
                return Err(Failure::passing(error!(
                    Io,
                    "the reply ended {} bytes early; check the server",
                    wanted.end - at
                )));
            };
            bytes.extend_from_slice(overlap(&piece, at, &wanted));
            at = at.saturating_add(piece.len() as u64);
        }
        Ok(Fetched {
            bytes: bytes.into(),
            stat: self.stat_of(&reply, len),
        })
    }

    fn stat_of(&self, reply: &Response, len: u64) -> Stat {
        let modified = header(reply, "last-modified");
        let tag = match &*self.service {
            Service::Bucket(bucket) => header(
                reply,
                if bucket.is_google {
                    "x-goog-generation"
                } else {
                    "etag"
                },
            ),
            Service::Web { .. } => header(reply, "etag"),
        };
        let version = match tag {
            // A proxy that compresses marks the tag as weak.
            Some(tag) => tag.trim_start_matches("W/").into(),
            None => format!("{len} {}", modified.unwrap_or_default()).into(),
        };
        let modified = modified.and_then(|date| httpdate::parse_http_date(date).ok());
        Stat {
            version: Version(version),
            len,
            modified: modified.unwrap_or(SystemTime::UNIX_EPOCH),
        }
    }
}

fn header<'a>(reply: &'a Response, name: &str) -> Option<&'a str> {
    reply.headers().get(name)?.to_str().ok()
}

fn is_gzipped(reply: &Response, key: &str) -> Result<bool> {
    let encodings = header(reply, "content-encoding")
        .unwrap_or_default()
        .to_ascii_lowercase();
    // Some servers keep `aws-chunked` from the upload, though it no longer applies.
    let applied = encodings
        .split(',')
        .map(str::trim)
        .filter(|name| !matches!(*name, "" | "identity" | "aws-chunked"));
    match applied.collect::<Vec<_>>()[..] {
        [] => Ok(false),
        // Whoever asks for a `.gz` file expects gzip, however the server labels it.
        ["gzip" | "x-gzip"] => Ok(!key.ends_with(".gz")),
        _ => fail!(
            Unsupported,
            "its Content-Encoding '{encodings}' is not supported; store it plain or with gzip"
        ),
    }
}

/// The object's length, if the reply states it.
fn plain_len(reply: &Response, key: &str) -> Result<Option<u64>> {
    Ok(if is_gzipped(reply, key)? {
        None
    } else {
        header(reply, "content-length").and_then(|len| len.parse().ok())
    })
}

/// The range that was sent, and the object's length.
fn content_range(reply: &Response) -> Option<(Range<u64>, u64)> {
    let (range, len) = header(reply, "content-range")?
        .strip_prefix("bytes ")?
        .split_once('/')?;
    let (first, last) = range.split_once('-')?;
    Some((
        first.parse().ok()?..last.parse::<u64>().ok()?.checked_add(1)?,
        len.parse().ok()?,
    ))
}

fn within(part: &Part, len: u64) -> Range<u64> {
    match part {
        Part::Whole { .. } => 0..len,
        Part::Range(range) => range.start.min(len)..range.end.max(range.start).min(len),
        Part::Tail(count) => len.saturating_sub(*count)..len,
    }
}

/// What lies in `wanted` of a piece that starts at `at`.
fn overlap<'a>(piece: &'a [u8], at: u64, wanted: &Range<u64>) -> &'a [u8] {
    let index = |offset: u64| offset.saturating_sub(at).min(piece.len() as u64) as usize;
    &piece[index(wanted.start)..index(wanted.end)]
}

fn too_long(at_most: u64) -> Error {
    error!(
        Corrupt,
        "it is over the limit of {at_most} bytes for such a file"
    )
}

/// Takes a stream of unknown length. In the end, `kept` ends with the bytes of `part`.
struct Window {
    part: Part,
    at_most: u64,
    seen: u64,
    kept: Vec<u8>,
}

impl Write for Window {
    fn write(&mut self, piece: &[u8]) -> io::Result<usize> {
        let at = self.seen;
        self.seen += piece.len() as u64;
        if self.seen > self.at_most {
            return Err(io::Error::other(too_long(self.at_most)));
        }
        self.kept
            .extend_from_slice(overlap(piece, at, &within(&self.part, self.seen)));
        if let Part::Tail(count) = self.part
            && self.kept.len() as u64 / 2 > count
        {
            self.kept.drain(..self.kept.len() - count as usize);
        }
        Ok(piece.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
