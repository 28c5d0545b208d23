//! What tells one place in storage from another: where it is, who owns it, and when it was made.

use std::fmt;
use std::path::Path;
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::Storage;
use super::settings::{Endpoint, Settings};
use crate::error::Result;

/// Where a key really is. Every path or URL that leads to one place gives the same location.
#[derive(Clone, Debug, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize)]
pub(crate) struct Location {
    /// An absolute path with its links resolved, or a URL without secrets.
    pub(crate) address: String,
    /// The server of a bucket, unless that is Amazon's or Google's own.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(crate) endpoint: Option<String>,
}

impl Location {
    /// Like [`super::open`], but on this location's endpoint, whichever one the environment names.
    pub(crate) fn open(&self) -> Result<(Arc<dyn Storage>, String)> {
        let mut settings = Settings::from_environment();
        settings.endpoint = Endpoint::Recorded(self.endpoint.clone());
        super::open_with(&self.address, &settings)
    }

    /// Whether `other` is this place, or lies within it.
    pub(crate) fn contains(&self, other: &Self) -> bool {
        self.endpoint == other.endpoint && Path::new(&other.address).starts_with(&self.address)
    }
}

impl fmt::Display for Location {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        match &self.endpoint {
            Some(endpoint) => write!(formatter, "{} (at {endpoint})", self.address),
            None => formatter.write_str(&self.address),
        }
    }
}

/// Tells a local folder or file from an earlier one of the same name.
///
/// A folder keeps it while its content changes, so one that was emptied and filled again looks the
/// same. A file gets a new one whenever it is replaced by a rename.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub(crate) struct Creation {
    pub(crate) inode: u64,
    /// Nanoseconds since 1970. Where the file system keeps no birth times, as with NFS 3, equal
    /// creations prove little, because inode numbers are used again.
    pub(crate) born: Option<u64>,
}

/// The owner, group and permission bits of a local folder or file.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Access {
    pub(crate) uid: u32,
    pub(crate) gid: u32,
    pub(crate) mode: u32,
}

#[cfg(test)]
mod tests {
    use super::Location;

    #[test]
    fn a_location_contains_whole_names_on_its_own_server() {
        let at = |address: &str| Location {
            address: address.into(),
            endpoint: None,
        };
        for (outer, inner, expected) in [
            ("/a/b", "/a/b", true),
            ("/a/b", "/a/b/c", true),
            ("/", "/a", true),
            ("s3://bucket/", "s3://bucket/a", true),
            ("/a/b", "/a/bc", false),
            ("/a/b", "/a", false),
            ("s3://bucket", "s3://bucket2/a", false),
        ] {
            assert_eq!(at(outer).contains(&at(inner)), expected, "{outer} {inner}");
        }
        let elsewhere = Location {
            endpoint: Some("http://localhost:9000".into()),
            ..at("s3://bucket/a")
        };
        assert!(!at("s3://bucket").contains(&elsewhere));
    }
}
