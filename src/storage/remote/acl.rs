//! Carries an object's access control list (ACL) over to its replacement.
//!
//! A PUT resets the ACL, so a chunk that anybody could read would turn private when it is saved. S3
//! takes any ACL in the headers of the PUT. Google takes only a few there, and the whole list in a
//! second request. An ACL that cannot be kept is a warning, because the voxels matter more.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use reqwest::Method;
use reqwest::header::{HeaderMap, HeaderValue};
use serde::Deserialize;

use super::client::{Body, Client, Request};
use super::failure::Failure;
use super::transport::SMALL_REPLY_BYTES;
use crate::error::Result;
use crate::storage::Version;

const EVERYBODY: &str = "http://acs.amazonaws.com/groups/global/AllUsers";

/// What it takes to give a new object the ACL of the old one.
#[derive(Default)]
pub(super) struct Acl {
    /// For the PUT.
    pub(super) headers: HeaderMap,
    /// For Google's second request.
    document: Option<String>,
}

/// The ACLs of one bucket.
#[derive(Default)]
pub(super) struct Acls {
    /// The server or the bucket has none, so there is no need to ask.
    are_off: AtomicBool,
    has_warned: AtomicBool,
}

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct S3Policy {
    #[serde(default)]
    owner: Grantee,
    access_control_list: S3Grants,
}

#[derive(Deserialize)]
struct S3Grants {
    #[serde(default, rename = "Grant")]
    grants: Vec<S3Grant>,
}

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct S3Grant {
    grantee: Grantee,
    permission: String,
}

/// An account or a group.
#[derive(Default, Deserialize, PartialEq)]
struct Grantee {
    #[serde(default, rename = "ID")]
    id: String,
    #[serde(default, rename = "URI")]
    uri: String,
}

impl Acls {
    pub(super) fn read(&self, client: &Client, key: &str) -> Result<Acl> {
        if self.are_off.load(Relaxed) {
            return Ok(Acl::default());
        }
        let mut request = Request::new(Method::GET, key);
        request.query = "acl".to_owned();
        let outcome = client.transport.run(async || {
            let mut reply = client.send(&request).await?;
            client.transport.body(&mut reply, SMALL_REPLY_BYTES).await
        });
        let acl = match outcome {
            Ok(body) => parse(&String::from_utf8_lossy(&body)),
            Err(failure) if failure.may_pass || failure.is_login_failure => {
                return Err(client.explain(key, failure));
            }
            // The condition of the PUT will find that the object is gone.
            Err(failure) if failure.is_not_found() => Some(Acl::default()),
            Err(failure) if failure.has_status(&[403]) => {
                self.warn(client, key, &failure);
                Some(Acl::default())
            }
            // Such as Google's 400 for a bucket with uniform access.
            Err(_) => None,
        };
        if acl.is_none() {
            self.are_off.store(true, Relaxed);
        }
        Ok(acl.unwrap_or_default())
    }

    /// Sets what the headers of the PUT could not, on the version that it made.
    pub(super) fn complete(&self, client: &Client, key: &str, acl: Acl, version: &Version) {
        let Some(document) = acl.document else { return };
        let body = Body::new(document.into());
        let request = Request {
            query: format!("acl&generation={}", version.0),
            body: Some(&body),
            ..Request::new(Method::PUT, key)
        };
        if let Err(failure) = client.transport.run(async || client.send(&request).await) {
            self.warn(client, key, &failure);
        }
    }

    pub(super) fn warn(&self, client: &Client, key: &str, failure: &Failure) {
        if !self.has_warned.swap(true, Relaxed) {
            log::warn!(
                "{}: its ACL cannot be kept, so this and other saved objects get the bucket's \
                 default ({failure})",
                client.address(key)
            );
        }
    }
}

/// `None` if the text is neither service's ACL.
pub(super) fn parse(text: &str) -> Option<Acl> {
    if text.contains("<AccessControlPolicy") {
        return s3_acl(quick_xml::de::from_str(text).ok()?);
    }
    let (_, list) = text.split_once("<AccessControlList")?;
    let (_, entries) = list.split_once("<Entries>")?;
    let (entries, _) = entries.split_once("</Entries>")?;
    // The owner is left out: Google does not let it be set, and it may be another account now.
    let document = format!("<AccessControlList><Entries>{entries}</Entries></AccessControlList>");
    let mut headers = HeaderMap::new();
    if entries.contains("\"AllUsers\"") || entries.contains("'AllUsers'") {
        // So that it is not private between the two requests.
        headers.insert("x-goog-acl", HeaderValue::from_static("public-read"));
    }
    Some(Acl {
        headers,
        document: Some(document),
    })
}

fn s3_acl(policy: S3Policy) -> Option<Acl> {
    let grants = &policy.access_control_list.grants;
    let to_others: Vec<&S3Grant> = grants
        .iter()
        .filter(|grant| grant.grantee != policy.owner)
        .collect();
    let mut acl = Acl::default();
    match to_others[..] {
        [] => {}
        // More servers know this name than the headers for single grants.
        [grant] if grant.grantee.uri == EVERYBODY && grant.permission == "READ" => {
            let name = HeaderValue::from_static("public-read");
            acl.headers.insert("x-amz-acl", name);
        }
        _ => {
            for (permission, name) in [
                ("READ", "x-amz-grant-read"),
                ("READ_ACP", "x-amz-grant-read-acp"),
                ("WRITE_ACP", "x-amz-grant-write-acp"),
                ("FULL_CONTROL", "x-amz-grant-full-control"),
            ] {
                let grantees: Vec<String> = grants
                    .iter()
                    .filter(|grant| grant.permission == permission)
                    .map(|grant| grant.grantee.in_header())
                    .collect();
                if !grantees.is_empty() {
                    acl.headers.insert(name, grantees.join(", ").parse().ok()?);
                }
            }
        }
    }
    Some(acl)
}

impl Grantee {
    fn in_header(&self) -> String {
        if self.uri.is_empty() {
            format!("id=\"{}\"", self.id)
        } else {
            format!("uri=\"{}\"", self.uri)
        }
    }
}
