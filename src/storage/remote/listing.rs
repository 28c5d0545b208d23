//! Lists a bucket. Google's XML API takes the same request as S3.

use std::io::Read;

use percent_encoding::utf8_percent_encode;
use reqwest::Method;
use serde::Deserialize;

use super::client::{Client, ESCAPED, Request};
use super::encoding::Encoding;
use super::failure::Failure;
use super::upload::PROBE_PREFIX;
use crate::error::{IoContext, Result, error, fail};
use crate::limits::MAX_METADATA_BYTES;
use crate::storage::{Entry, folder_prefix};

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct Page {
    #[serde(default)]
    contents: Vec<Object>,
    #[serde(default)]
    common_prefixes: Vec<Folder>,
    #[serde(default)]
    next_continuation_token: String,
}

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct Object {
    key: String,
}

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct Folder {
    prefix: String,
}

/// The entries of `directory`, sorted; `None` if the reader may not list.
pub(super) fn list(client: &Client, directory: &str) -> Result<Option<Vec<Entry>>> {
    let prefix = folder_prefix(directory);
    let mut entries = Vec::new();
    let mut token = String::new();
    loop {
        let parameters = [("delimiter", "/"), ("continuation-token", &*token)];
        let Some(page) = page(client, directory, &parameters)? else {
            return Ok(None);
        };
        for folder in &page.common_prefixes {
            let key = folder.prefix.strip_suffix('/').unwrap_or(&folder.prefix);
            entries.extend(entry(key, &prefix, true));
        }
        for object in &page.contents {
            entries.extend(entry(&object.key, &prefix, false));
        }
        if page.next_continuation_token.is_empty() {
            break;
        }
        if page.next_continuation_token == token {
            fail!(
                Io,
                "{}: the server repeats one page of this listing",
                client.address(directory)
            );
        }
        token = page.next_continuation_token;
    }
    // Where an object and a folder share a name, the folder is kept.
    entries.sort_by(|a, b| (&a.name, !a.is_directory).cmp(&(&b.name, !b.is_directory)));
    entries.dedup_by(|later, earlier| later.name == earlier.name);
    Ok(Some(entries))
}

/// Whether any key lies under `directory`; `None` if the reader may not list.
pub(super) fn has_entries(client: &Client, directory: &str) -> Result<Option<bool>> {
    let page = page(client, directory, &[("max-keys", "1")])?;
    Ok(page.map(|page| !page.contents.is_empty() || !page.next_continuation_token.is_empty()))
}

/// `None` for what no path can name: the empty name in `a//b`, `.` and `..`, and the empty object by
/// which consoles mark a folder.
fn entry(key: &str, prefix: &str, is_directory: bool) -> Option<Entry> {
    let name = key.strip_prefix(prefix)?;
    if matches!(name, "" | "." | "..") || name.contains('/') || name.starts_with(PROBE_PREFIX) {
        return None;
    }
    Some(Entry {
        name: name.to_owned(),
        is_directory,
    })
}

fn page(client: &Client, directory: &str, parameters: &[(&str, &str)]) -> Result<Option<Page>> {
    if client.bucket().is_none() {
        return Ok(None);
    }
    let prefix = folder_prefix(directory);
    let mut request = Request::new(Method::GET, "");
    request.query = "list-type=2".to_owned();
    for (name, value) in parameters.iter().chain(&[("prefix", &*prefix)]) {
        if !value.is_empty() {
            request.query += &format!("&{name}={}", utf8_percent_encode(value, ESCAPED));
        }
    }
    match client.transport.run(async || fetch(client, &request).await) {
        Ok(page) => Ok(Some(page)),
        // Public buckets often allow reading alone, which makes them as good as a web server.
        Err(failure) if failure.code == "AccessDenied" => Ok(None),
        Err(failure) => Err(client.explain(directory, failure)),
    }
}

async fn fetch(client: &Client, request: &Request<'_>) -> Result<Page, Failure> {
    let mut reply = client.send(request).await?;
    let mut body = client
        .transport
        .body(&mut reply, MAX_METADATA_BYTES)
        .await?;
    // A proxy may compress a listing unasked.
    if let Some(encoding) = Encoding::of(reply.headers(), "")? {
        let encoded = std::mem::take(&mut body);
        let decoder = encoding.decoder(&encoded[..]).at("its listing")?;
        let mut decoder = decoder.take(MAX_METADATA_BYTES);
        decoder.read_to_end(&mut body).at("its listing")?;
    }
    let text = String::from_utf8_lossy(&body);
    match quick_xml::de::from_str(&text) {
        Ok(page) if text.contains("ListBucketResult") => Ok(page),
        _ => Err(error!(Io, "the server's reply is no listing; check the endpoint").into()),
    }
}
