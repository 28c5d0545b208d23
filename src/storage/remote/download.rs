//! GET and HEAD, for buckets and web servers alike.
//!
//! Lengths and ranges count an object's bytes after any `Content-Encoding` is undone. Servers differ:
//! some ignore `Range` or only its suffix form, refuse HEAD, or state no length. Each request asks
//! for the least that would do, and falls back on the whole object.

use std::io::{Read, Seek, Write};
use std::ops::Range;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::SystemTime;

use bytes::Bytes;
use reqwest::header::HeaderMap;
use reqwest::{Method, Response, StatusCode};

use super::client::{Client, Request};
use super::encoding::Encoding;
use super::failure::Failure;
use super::staging;
use super::transport::header;
use crate::error::{Error, IoContext, Result, error};
use crate::limits::MAX_UPLOAD_BYTES;
use crate::storage::{Fetched, Part, Stat, Version};

/// Reading on through this much costs less than asking again.
const WORTH_SKIPPING_BYTES: u64 = 64 << 10;

/// What the server has been found not to do. Knowing it only saves requests.
#[derive(Default)]
pub(super) struct Quirks {
    /// As with a URL that is signed for GET.
    refuses_head: AtomicBool,
    /// As Azure does.
    ignores_suffix_ranges: AtomicBool,
}

/// The reads of one object. An absent object is a failure with the server's status.
pub(super) struct Download<'a> {
    pub(super) client: &'a Client,
    pub(super) quirks: &'a Quirks,
    pub(super) key: &'a str,
}

/// What a server says of an object without sending it.
pub(super) struct Head {
    pub(super) headers: HeaderMap,
    /// As it is stored, before any encoding is undone.
    stored_len: Option<u64>,
}

impl Download<'_> {
    pub(super) async fn head(&self) -> Result<Head, Failure> {
        if !self.quirks.refuses_head.load(Relaxed) {
            match self.ask(Method::HEAD, None).await {
                Ok(reply) => return Ok(Head::of(&reply)),
                // A GET may be allowed. If not, its reply has a body that says why.
                Err(failure) if failure.is_refusal() || failure.has_status(&[405, 501]) => {}
                Err(failure) => return Err(failure),
            }
        }
        let mut reply = match self.ask(Method::GET, Some("bytes=0-0".into())).await {
            // An empty object has no first byte.
            Err(failure) if failure.has_status(&[416]) => self.ask(Method::GET, None).await?,
            reply => reply?,
        };
        self.quirks.refuses_head.store(true, Relaxed);
        if reply.status() == StatusCode::PARTIAL_CONTENT {
            // Taking the byte lets the connection be used again.
            self.client.transport.piece(&mut reply).await?;
        }
        Ok(Head::of(&reply))
    }

    pub(super) async fn stat(&self) -> Result<Stat, Failure> {
        let head = self.head().await?;
        match (head.stored_len, Encoding::of(&head.headers, self.key)?) {
            (Some(len), None) => Ok(self.stat_of(&head.headers, len)),
            _ => Ok(self.get_unranged(&Part::Range(0..0)).await?.stat),
        }
    }

    pub(super) async fn get(&self, part: &Part) -> Result<Fetched, Failure> {
        let range = match part {
            Part::Whole { .. } => return self.get_unranged(part).await,
            Part::Range(range) if !range.is_empty() => range_header(range),
            Part::Tail(count) if *count > 0 && !self.quirks.ignores_suffix_ranges.load(Relaxed) => {
                format!("bytes=-{count}")
            }
            Part::Range(_) | Part::Tail(_) => return self.get_after_stat(part).await,
        };
        let reply = match self.ask(Method::GET, Some(range)).await {
            Err(failure) if failure.has_status(&[416]) => return self.get_after_stat(part).await,
            reply => reply?,
        };
        if let Part::Tail(count) = part
            && reply.status() == StatusCode::OK
            && let Some(len) = self.plain_len(&reply)?
            && len.saturating_sub(*count) > WORTH_SKIPPING_BYTES
        {
            // Hanging up stops the server from sending the rest.
            drop(reply);
            self.quirks.ignores_suffix_ranges.store(true, Relaxed);
            return self.get_range(part, len - count..len).await;
        }
        self.receive(reply, part).await
    }

    /// Finds the object's length first, so as to ask only for bytes that exist.
    async fn get_after_stat(&self, part: &Part) -> Result<Fetched, Failure> {
        let stat = self.stat().await?;
        let range = part.within(stat.len)?;
        if range.is_empty() {
            let bytes = Bytes::new();
            return Ok(Fetched { bytes, stat });
        }
        self.get_range(part, range).await
    }

    /// Gets `part`, which is expected at `range`. The object may have changed since that was found.
    async fn get_range(&self, part: &Part, range: Range<u64>) -> Result<Fetched, Failure> {
        match self.ask(Method::GET, Some(range_header(&range))).await {
            Err(failure) if failure.has_status(&[416]) => self.get_unranged(part).await,
            reply => self.receive(reply?, part).await,
        }
    }

    async fn get_unranged(&self, part: &Part) -> Result<Fetched, Failure> {
        let reply = self.ask(Method::GET, None).await?;
        self.receive_whole(reply, part).await
    }

    async fn ask(&self, method: Method, range: Option<String>) -> Result<Response, Failure> {
        let request = Request {
            range,
            ..Request::new(method, self.key)
        };
        let reply = self.client.send(&request).await?;
        match reply.status() {
            StatusCode::OK => Ok(reply),
            StatusCode::PARTIAL_CONTENT if request.range.is_some() => Ok(reply),
            status => Err(error!(
                Io,
                "the server answered {status} and not with the file; check the address"
            )
            .into()),
        }
    }

    /// Takes `part` from the reply to a request for a range.
    async fn receive(&self, reply: Response, part: &Part) -> Result<Fetched, Failure> {
        if reply.status() == StatusCode::OK {
            return self.receive_whole(reply, part).await;
        }
        let is_plain = Encoding::of(reply.headers(), self.key)?.is_none();
        match content_range(reply.headers()) {
            Some((sent, len)) if is_plain && sent == part.within(len)? => {
                self.receive_plain(reply, sent.start, sent, len).await
            }
            // Some other range, or a piece of a compressed stream.
            _ => self.get_unranged(part).await,
        }
    }

    /// Takes `part` from a reply that carries the whole object.
    async fn receive_whole(&self, mut reply: Response, part: &Part) -> Result<Fetched, Failure> {
        if let Some(len) = self.plain_len(&reply)? {
            return self.receive_plain(reply, 0, part.within(len)?, len).await;
        }
        let mut window = Window::new(part);
        match Encoding::of(reply.headers(), self.key)? {
            Some(encoding) => {
                self.receive_encoded(&mut reply, encoding, &mut window)
                    .await?
            }
            None => {
                while let Some(piece) = self.client.transport.piece(&mut reply).await? {
                    window.push(&piece)?;
                }
            }
        }
        let stat = self.stat_of(reply.headers(), window.seen);
        let bytes = window.finish()?;
        Ok(Fetched { bytes, stat })
    }

    async fn receive_encoded(
        &self,
        reply: &mut Response,
        encoding: Encoding,
        window: &mut Window<'_>,
    ) -> Result<(), Failure> {
        // No encoder adds more than this to bytes that it cannot compress.
        let at_most = window.at_most + window.at_most / 64 + 1024;
        let mut encoded = staging::file();
        let mut received = 0;
        while let Some(piece) = self.client.transport.piece(reply).await? {
            received += piece.len() as u64;
            if received > at_most {
                return Err(too_long(window.at_most).into());
            }
            encoded.write_all(&piece).at(staging::NAME)?;
        }
        encoded.rewind().at(staging::NAME)?;
        let damaged = |cause: std::io::Error| {
            let name = encoding.name();
            error!(
                Corrupt,
                "its {name} encoding is damaged: {cause}; upload it again"
            )
        };
        let mut decoder = encoding.decoder(encoded).map_err(damaged)?;
        let mut buffer = vec![0; 64 << 10];
        loop {
            match decoder.read(&mut buffer).map_err(damaged)? {
                0 => return Ok(()),
                count => window.push(&buffer[..count])?,
            }
        }
    }

    /// Takes `wanted` from a plain body that starts at byte `at` of an object of `len` bytes.
    async fn receive_plain(
        &self,
        mut reply: Response,
        mut at: u64,
        wanted: Range<u64>,
        len: u64,
    ) -> Result<Fetched, Failure> {
        // The length is only the server's claim until the bytes arrive.
        let mut bytes = Vec::with_capacity((wanted.end - wanted.start).min(64 << 20) as usize);
        while at < wanted.end && !wanted.is_empty() {
            let Some(piece) = self.client.transport.piece(&mut reply).await? else {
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
            stat: self.stat_of(reply.headers(), len),
        })
    }

    /// The object's length, if a reply with the whole of it states that.
    fn plain_len(&self, reply: &Response) -> Result<Option<u64>> {
        match Encoding::of(reply.headers(), self.key)? {
            Some(_) => Ok(None),
            None => Ok(content_length(reply.headers())),
        }
    }

    fn stat_of(&self, headers: &HeaderMap, len: u64) -> Stat {
        let date = header(headers, "last-modified").unwrap_or_default();
        let version = self.client.version_in(headers);
        Stat {
            version: version.unwrap_or_else(|| Version(format!("{len} {date}").into())),
            len,
            modified: httpdate::parse_http_date(date).unwrap_or(SystemTime::UNIX_EPOCH),
        }
    }
}

impl Head {
    fn of(reply: &Response) -> Self {
        let stored_len = if reply.status() == StatusCode::PARTIAL_CONTENT {
            content_range(reply.headers()).map(|(_, len)| len)
        } else {
            content_length(reply.headers())
        };
        Self {
            headers: reply.headers().clone(),
            stored_len,
        }
    }
}

fn range_header(range: &Range<u64>) -> String {
    format!("bytes={}-{}", range.start, range.end - 1)
}

fn content_length(headers: &HeaderMap) -> Option<u64> {
    header(headers, "content-length")?.parse().ok()
}

/// The range that was sent, and the object's length.
fn content_range(headers: &HeaderMap) -> Option<(Range<u64>, u64)> {
    let text = header(headers, "content-range")?.strip_prefix("bytes ")?;
    let (range, len) = text.split_once('/')?;
    let (first, last) = range.split_once('-')?;
    let end = last.parse::<u64>().ok()?.checked_add(1)?;
    Some((first.parse().ok()?..end, len.parse().ok()?))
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

/// Keeps one part of a stream whose length is known only at its end.
struct Window<'a> {
    part: &'a Part,
    /// Something must stop a stream that has no end.
    at_most: u64,
    seen: u64,
    /// Ends with the bytes that `part` would stand for if the stream ended here.
    kept: Vec<u8>,
}

impl<'a> Window<'a> {
    fn new(part: &'a Part) -> Self {
        let at_most = match part {
            Part::Whole { at_most } => MAX_UPLOAD_BYTES.min(*at_most),
            Part::Range(_) | Part::Tail(_) => MAX_UPLOAD_BYTES,
        };
        Self {
            part,
            at_most,
            seen: 0,
            kept: Vec::new(),
        }
    }

    fn push(&mut self, piece: &[u8]) -> Result<()> {
        let at = self.seen;
        self.seen += piece.len() as u64;
        if self.seen > self.at_most {
            return Err(too_long(self.at_most));
        }
        let wanted = self.part.within(self.seen)?;
        self.kept.extend_from_slice(overlap(piece, at, &wanted));
        if let Part::Tail(count) = *self.part
            && self.kept.len() as u64 / 2 > count
        {
            self.kept.drain(..self.kept.len() - count as usize);
        }
        Ok(())
    }

    fn finish(self) -> Result<Bytes> {
        let wanted = self.part.within(self.seen)?;
        let surplus = self.kept.len() - (wanted.end - wanted.start) as usize;
        Ok(Bytes::from(self.kept).slice(surplus..))
    }
}
