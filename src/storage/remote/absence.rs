//! Decides whether a failed read means that the object is absent.
//!
//! A 404 does. But to a reader who may not list, S3 and CloudFront answer 403 for an absent key,
//! which is also their answer when access has been lost. Taking the one for the other would show
//! fill values in place of voxels. So a 403 counts as absence only if
//!
//! 1. the user has asked for that, or the key is that of a metadata document: a store's format is
//!    found by looking for documents that it mostly lacks; and
//! 2. the read is refused a second time, between two successful reads of a nearby document that is
//!    known to exist. One check after the refusal would not do, since access can return in between.
//!
//! Until some document has been read there is nothing to check with. Refused documents then count
//! as absent, and if the search finds nothing at all, the refusal is reported after all.

use std::num::NonZeroUsize;

use lru::LruCache;
use parking_lot::Mutex;

use super::failure::Failure;
use crate::error::{Error, error};
use crate::storage::is_within;

const REMEMBERED_FOLDERS: NonZeroUsize = NonZeroUsize::new(1024).unwrap();

pub(super) struct Absence {
    /// The key that the user named.
    source: String,
    absent_on_403: bool,
    seen: Mutex<Seen>,
}

/// What the server's answers have shown so far.
struct Seen {
    /// For each folder, the key of a document in it that could be read.
    documents: LruCache<String, String>,
    any_success: bool,
    /// A server that answers 404 within the source does not need 403 to say the same.
    any_404: bool,
    /// The first refusal that was taken for absence without a check.
    unchecked: Option<Failure>,
    has_warned: bool,
}

impl Absence {
    pub(super) fn new(source: String, absent_on_403: bool) -> Self {
        let seen = Seen {
            documents: LruCache::new(REMEMBERED_FOLDERS),
            any_success: false,
            any_404: false,
            unchecked: None,
            has_warned: false,
        };
        Self {
            source,
            absent_on_403,
            seen: Mutex::new(seen),
        }
    }

    /// Runs `read`, and gives `None` if the object at `key` is absent. `check` reads another key.
    pub(super) fn read<T>(
        &self,
        key: &str,
        read: impl Fn() -> Result<T, Failure>,
        check: impl Fn(&str) -> Result<(), Failure>,
    ) -> Result<Option<T>, Failure> {
        let refusal = match self.record(key, read()) {
            Err(failure) if self.may_mean_absent(key, &failure) => failure,
            outcome => return outcome.map_err(|failure| self.with_advice(failure)),
        };
        let Some(document) = self.nearest_document(key) else {
            if !self.is_searched_for(key) {
                return Err(refusal);
            }
            self.seen.lock().unchecked.get_or_insert(refusal);
            return Ok(None);
        };
        let check_access = || match check(&document) {
            Err(failure) if failure.is_not_found() => {
                self.seen.lock().documents.pop(folder_of(&document));
                Err(refusal.clone())
            }
            outcome => outcome,
        };
        check_access()?;
        match self.record(key, read()) {
            Err(failure) if self.may_mean_absent(key, &failure) => {}
            outcome => return outcome,
        }
        check_access()?;
        self.warn_once(key);
        Ok(None)
    }

    /// The refusal to report if the server has let nothing at all be read.
    pub(super) fn total_refusal(&self) -> Option<Failure> {
        let seen = self.seen.lock();
        seen.unchecked.clone().filter(|_| !seen.any_success)
    }

    fn record<T>(&self, key: &str, outcome: Result<T, Failure>) -> Result<Option<T>, Failure> {
        let mut seen = self.seen.lock();
        match outcome {
            Ok(value) => {
                seen.any_success = true;
                if is_document(key) {
                    seen.documents
                        .put(folder_of(key).to_owned(), key.to_owned());
                }
                Ok(Some(value))
            }
            Err(failure) if failure.is_not_found() => {
                seen.any_404 |= is_within(key, &self.source);
                Ok(None)
            }
            // In https://HOST/BUCKET/KEY, a document looked for above the bucket names another bucket.
            Err(failure)
                if failure.has_status(&[404]) && is_document(key) && !key.contains('/') =>
            {
                Ok(None)
            }
            Err(failure) => Err(failure),
        }
    }

    fn may_mean_absent(&self, key: &str, failure: &Failure) -> bool {
        // With credentials that failed, we may see the public metadata of private chunks.
        let is_asked_for = self.absent_on_403 && !failure.is_login_failure;
        is_plain_403(failure)
            && (is_asked_for || (self.is_searched_for(key) && !self.seen.lock().any_404))
    }

    /// Whether `key` is read to find out what the source is: a document, one of slicefs's own
    /// records, or a part of the source's own path, which might be a file.
    fn is_searched_for(&self, key: &str) -> bool {
        is_document(key)
            || key.split('/').any(|name| name.starts_with(".slicefs"))
            || is_within(&self.source, key)
    }

    /// In the folder of `key` or the nearest above it, since access is often given by folder.
    fn nearest_document(&self, key: &str) -> Option<String> {
        let mut seen = self.seen.lock();
        let mut folder = key;
        while !folder.is_empty() {
            folder = folder_of(folder);
            if let Some(document) = seen.documents.get(folder) {
                return Some(document.clone());
            }
        }
        let (_, latest) = seen.documents.peek_mru()?;
        Some(latest.clone())
    }

    fn with_advice(&self, mut failure: Failure) -> Failure {
        let seen = self.seen.lock();
        if is_plain_403(&failure) && seen.any_success && !seen.any_404 && !self.absent_on_403 {
            let message = format!(
                "{}. If this server answers 403 for absent chunks, give --absent-on-403",
                failure.error
            );
            failure.error = Error::new(failure.error.kind(), message);
        }
        failure
    }

    fn warn_once(&self, key: &str) {
        if self.absent_on_403 || !is_within(key, &self.source) {
            return;
        }
        if !std::mem::replace(&mut self.seen.lock().has_warned, true) {
            let warning = error!(
                Denied,
                "{key}: the server answers 403, so this and other such metadata are taken to be \
                 absent; give --absent-on-403 if absent chunks are to read as the fill value"
            );
            log::warn!("{warning}");
        }
    }
}

/// A 403 that gives no more particular reason.
fn is_plain_403(failure: &Failure) -> bool {
    failure.has_status(&[403]) && matches!(&*failure.code, "" | "AccessDenied")
}

/// Whether a key is named as metadata is. No format gives such a name to an object with voxels.
fn is_document(key: &str) -> bool {
    let name = key.rsplit('/').next().unwrap_or(key);
    name.starts_with(".z") || name.ends_with(".json") || matches!(name, "info" | "header.wkw")
}

fn folder_of(key: &str) -> &str {
    key.rsplit_once('/').map_or("", |(folder, _)| folder)
}

#[cfg(test)]
mod tests {
    use std::cell::Cell;
    use std::ops::Range;
    use std::time::Duration;

    use reqwest::StatusCode;

    use super::*;

    fn refusal(code: &str) -> Failure {
        let body = format!("<Code>{code}</Code>");
        Failure::of_reply(StatusCode::FORBIDDEN, body.as_bytes(), Duration::ZERO)
    }

    fn opened(absent_on_403: bool) -> Absence {
        let absence = Absence::new("store".into(), absent_on_403);
        for key in ["store/a/.zarray", "store/b/.zarray"] {
            absence.read(key, || Ok(()), |_| Ok(())).unwrap();
        }
        absence
    }

    /// Reads a chunk from a server that refuses the requests whose numbers are in `outage`.
    fn read_chunk(exists: bool, outage: Range<usize>) -> Result<Option<()>, Failure> {
        let requests = Cell::new(0);
        let answer = |exists: bool| {
            let number = requests.replace(requests.get() + 1);
            if exists && !outage.contains(&number) {
                Ok(())
            } else {
                Err(refusal("AccessDenied"))
            }
        };
        let check = |key: &str| {
            assert_eq!(key, "store/a/.zarray");
            answer(true)
        };
        opened(true).read("store/a/0/0", || answer(exists), check)
    }

    #[test]
    fn no_outage_makes_a_stored_chunk_absent() {
        for start in 0..6 {
            for end in start..7 {
                let outcome = read_chunk(true, start..end);
                assert!(!matches!(outcome, Ok(None)), "outage {start}..{end}");
            }
        }
        assert!(matches!(read_chunk(true, 0..1), Ok(Some(()))));
        assert!(matches!(read_chunk(false, 0..0), Ok(None)));
        assert!(read_chunk(false, 3..4).is_err());
    }

    #[test]
    fn without_the_flag_only_documents_are_absent() {
        let read = |absence: &Absence, key: &str, code: &str| {
            absence.read::<()>(key, || Err(refusal(code)), |_| Ok(()))
        };
        let plain = opened(false);
        assert!(matches!(read(&plain, "store/a/.zattrs", ""), Ok(None)));
        let failure = read(&plain, "store/a/0.0", "AccessDenied").unwrap_err();
        assert!(failure.to_string().contains("--absent-on-403"));
        assert!(read(&opened(true), "store/a/0.0", "InvalidAccessKeyId").is_err());

        let unopened = Absence::new("store".into(), true);
        assert!(matches!(read(&unopened, "store/info", ""), Ok(None)));
        assert!(read(&unopened, "store/0.0", "").is_err());
        assert!(unopened.total_refusal().is_some() && plain.total_refusal().is_none());
    }
}
