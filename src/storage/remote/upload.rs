//! Replaces an object with one conditional PUT. `object_store`'s multipart uploads have no conditions.

use std::hash::{BuildHasher, RandomState};

use bytes::Bytes;
use object_store::path::Path;
use object_store::{PutMode, PutPayload, UpdateVersion};
use reqwest::StatusCode;
use ring::digest::{Context, SHA256};
use tempfile::SpooledData;

use super::RemoteStorage;
use super::bucket::Bucket;
use super::transport::{Failure, found};
use crate::error::{IoContext, Kind, Result, error, fail};
use crate::limits::MAX_UPLOAD_BYTES;
use crate::storage::{Part, Receipt, Replacement, Storage, Version};

/// A larger object is staged in an unlinked file.
const IN_MEMORY_BYTES: usize = 1 << 20;
/// The transport sees progress piece by piece.
const PIECE_BYTES: usize = 64 << 10;
const READ_BACK_BYTES: u64 = 8 << 20;
pub(super) const PROBE_PREFIX: &str = ".slicefs-probe-";

/// What the server makes of a conditional PUT.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Conditions {
    Honoured,
    /// MinIO lets a PUT with `If-Match` bring a deleted object back.
    IgnoredIfAbsent,
    /// The user vouches that nothing else writes here.
    Unused,
}

impl RemoteStorage {
    pub(super) fn upload(&self, key: &str, replacement: Replacement) -> Result<Version> {
        let (bucket, path) = self.bucket(key, "write")?;
        if let Some(reason) = bucket.read_only_reason {
            fail!(ReadOnly, "{}: {reason}", self.address(key));
        }
        let conditions = self.conditions(bucket, key)?;
        let must_look = match conditions {
            Conditions::Honoured => false,
            Conditions::IgnoredIfAbsent => replacement.expected.is_some(),
            Conditions::Unused => true,
        };
        if must_look && self.stat(key)?.map(|stat| stat.version).as_ref() != replacement.expected {
            fail!(
                Conflict,
                "{}: another writer keeps changing it; try again",
                self.address(key)
            );
        }
        let mode = if conditions == Conditions::Unused {
            PutMode::Overwrite
        } else {
            on_condition(replacement.expected)
        };

        // Unlike /tmp, /var/tmp is hardly ever in memory.
        let directory = std::env::var_os("TMPDIR")
            .filter(|path| !path.is_empty())
            .unwrap_or("/var/tmp".into());
        let mut staged = tempfile::spooled_tempfile_in(IN_MEMORY_BYTES, &directory);
        (replacement.write)(&mut staged)?;
        let body = match staged.into_inner() {
            SpooledData::InMemory(cursor) => Bytes::from(cursor.into_inner()),
            SpooledData::OnDisk(file) => {
                // SAFETY: the file has no name and this is its only descriptor, so nothing changes it.
                let mapping = unsafe { memmap2::Mmap::map(&file) };
                Bytes::from_owner(mapping.at(directory.display())?)
            }
        };
        if body.len() as u64 > MAX_UPLOAD_BYTES {
            fail!(
                TooLarge,
                "{}: one upload holds at most 5 GiB; use smaller shards",
                self.address(key)
            );
        }
        let mut hash = Context::new(&SHA256);
        hash.update(&body);
        let receipt = receipt_of(body.len() as u64, hash);
        (replacement.staged)(receipt.clone());

        let payload: PutPayload = body
            .chunks(PIECE_BYTES)
            .map(|piece| body.slice_ref(piece))
            .collect();
        let mut attempts = 0;
        let outcome = self.request(key, async || {
            attempts += 1;
            put(bucket, &path, payload.clone(), mode.clone()).await
        });
        match outcome {
            // The rival may be an earlier attempt whose answer was lost.
            Err(error) if error.kind() == Kind::Conflict && attempts > 1 => {
                self.version_holding(key, &receipt)?.ok_or(error)
            }
            outcome => outcome,
        }
    }

    /// The object's version, if its content is what the receipt describes.
    pub(super) fn version_holding(&self, key: &str, receipt: &Receipt) -> Result<Option<Version>> {
        let stat = self
            .stat(key)?
            .filter(|stat| receipt.0.starts_with(&format!("{}-", stat.len)));
        let Some(stat) = stat else { return Ok(None) };
        let mut hash = Context::new(&SHA256);
        for start in (0..stat.len).step_by(READ_BACK_BYTES as usize) {
            match self.get(key, Part::Range(start..start + READ_BACK_BYTES))? {
                Some(fetched) if fetched.stat.version == stat.version => {
                    hash.update(&fetched.bytes)
                }
                _ => return Ok(None),
            }
        }
        Ok((receipt_of(stat.len, hash) == *receipt).then_some(stat.version))
    }

    /// Before the first upload, tries false conditions on a scratch object. It lies beside `key`,
    /// since credentials are often good for one prefix only.
    fn conditions(&self, bucket: &Bucket, key: &str) -> Result<Conditions> {
        // A plain lock would queue every thread behind the others' waits for a dead server.
        let patience = self.transport.timeout;
        let mut known = self.request(key, async || {
            self.conditions
                .try_lock_for(patience)
                .ok_or(self.transport.silence())
        })?;
        if let Some(conditions) = *known {
            return Ok(conditions);
        }
        let name = format!("{PROBE_PREFIX}{:x}", RandomState::new().hash_one(key));
        let scratch = crate::storage::join(
            key.rsplit_once('/').map_or("", |(directory, _)| directory),
            &name,
        );
        let (_, path) = self.bucket(&scratch, "write")?;
        let is_taken = |mode: PutMode| {
            self.request(key, async || {
                match put(
                    bucket,
                    &path,
                    PutPayload::from_static(b"probe"),
                    mode.clone(),
                )
                .await
                {
                    Err(failure) if failure.error.kind() == Kind::Conflict => Ok(false),
                    Err(failure) if failure.status == Some(StatusCode::NOT_IMPLEMENTED) => Ok(true),
                    outcome => outcome.map(|_| true),
                }
            })
        };
        let never = Version(
            if bucket.is_google {
                "1"
            } else {
                "\"00000000000000000000000000000000\""
            }
            .into(),
        );
        is_taken(PutMode::Overwrite)?;
        let is_careless = is_taken(on_condition(None))? || is_taken(on_condition(Some(&never)))?;
        // Credentials that cannot delete are no reason not to write.
        let remove = || {
            self.delete(&scratch)
                .unwrap_or_else(|error| log::warn!("a scratch object is left: {error}"))
        };
        remove();
        if is_careless {
            fail!(
                Unsupported,
                "{}: this server does not honour conditional writes, so two writers could undo each other; \
                 if nothing else writes here, set SLICEFS_SINGLE_WRITER=true",
                self.address(key)
            );
        }
        if is_taken(on_condition(Some(&never)))? {
            remove();
            return Ok(*known.insert(Conditions::IgnoredIfAbsent));
        }
        Ok(*known.insert(Conditions::Honoured))
    }
}

fn on_condition(expected: Option<&Version>) -> PutMode {
    match expected.map(|version| version.0.to_string()) {
        None => PutMode::Create,
        // S3 looks at the first and Google at the second.
        Some(version) => PutMode::Update(UpdateVersion {
            e_tag: Some(version.clone()),
            version: Some(version),
        }),
    }
}

async fn put(
    bucket: &Bucket,
    path: &Path,
    payload: PutPayload,
    mode: PutMode,
) -> Result<Version, Failure> {
    let is_update = matches!(mode, PutMode::Update(_));
    let outcome = bucket
        .store
        .put_opts(path, payload, mode.into())
        .await
        .map_err(Failure::from);
    let stored = if is_update {
        found(outcome)?
    } else {
        Some(outcome?)
    };
    let stored =
        stored.ok_or_else(|| error!(Conflict, "another writer has deleted it; try again"))?;
    let version = if bucket.is_google {
        stored.version
    } else {
        stored.e_tag
    };
    Ok(Version(
        version
            .ok_or_else(|| {
                error!(
                    Io,
                    "the server gave the upload no version; check the endpoint"
                )
            })?
            .into(),
    ))
}

fn receipt_of(len: u64, hash: Context) -> Receipt {
    let digits: String = hash
        .finish()
        .as_ref()
        .iter()
        .map(|byte| format!("{byte:02x}"))
        .collect();
    Receipt(format!("{len}-{digits}"))
}
