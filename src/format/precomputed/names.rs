//! The names of unsharded chunks. cloud-volume compresses chunk files, and says so only by the
//! ending of their names. Where two programs have stored one chunk under two names, the newer counts.

use std::sync::OnceLock;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed};

use crate::error::{Kind, Result, fail};
use crate::format::compression::Compression;
use crate::storage::{Stat, Storage};

const ENDINGS: [&str; 7] = ["", ".gz", ".zstd", ".zst", ".xz", ".bz2", ".br"];
/// The first of [`ENDINGS`], which nearly all stores keep to.
const USUAL_ENDINGS: usize = 2;
/// A server is asked for every name of a chunk until this many chunks have had only one.
const CHUNKS_COMPARED: usize = 2;

#[derive(Default)]
pub(super) struct ChunkNames {
    has_usual_ending: AtomicBool,
    has_two_names: AtomicBool,
    compared: AtomicUsize,
    new_ending: OnceLock<&'static str>,
}

impl ChunkNames {
    /// Calls `look` with the key of the chunk whose name without an ending is `bare`, and gives
    /// that key with what `look` found.
    pub(super) fn find<T>(
        &self,
        storage: &dyn Storage,
        bare: &str,
        look: impl Fn(&str) -> Result<Option<T>>,
    ) -> Result<Option<(String, T)>> {
        // A remote scale that is known to use the usual names is spared five requests per absent chunk.
        let endings = if storage.is_remote() && self.has_usual_ending.load(Relaxed) {
            &ENDINGS[..USUAL_ENDINGS]
        } else {
            &ENDINGS[..]
        };
        for (number, ending) in endings.iter().enumerate() {
            let key = format!("{bare}{ending}");
            let Some(found) = look(&key)? else {
                continue;
            };
            self.has_usual_ending
                .fetch_or(number < USUAL_ENDINGS, Relaxed);
            if let Some(newer) = self.newer_copy(storage, bare, number)?
                && let Some(found) = look(&newer)?
            {
                return Ok(Some((newer, found)));
            }
            return Ok(Some((key, found)));
        }
        Ok(None)
    }

    /// The key of a copy that is newer than the one with ending number `first`.
    fn newer_copy(
        &self,
        storage: &dyn Storage,
        bare: &str,
        first: usize,
    ) -> Result<Option<String>> {
        let mut later = &ENDINGS[first + 1..];
        if storage.is_remote() {
            if !self.has_two_names.load(Relaxed) && self.compared.load(Relaxed) >= CHUNKS_COMPARED {
                return Ok(None);
            }
            later = ENDINGS.get(first + 1..USUAL_ENDINGS).unwrap_or_default();
        }
        let mut copies: Vec<(String, Stat)> = Vec::new();
        for ending in later {
            let key = format!("{bare}{ending}");
            match storage.stat(&key) {
                Ok(Some(stat)) => copies.push((key, stat)),
                Ok(None) => {}
                // To a reader who may not list, S3 answers 403 for a name that does not exist.
                Err(error) if error.kind() == Kind::Denied && storage.is_remote() => {}
                Err(error) => return Err(error),
            }
        }
        let Some((key, newest)) = copies.into_iter().max_by_key(|(_, stat)| stat.modified) else {
            self.compared.fetch_add(1, Relaxed);
            return Ok(None);
        };
        self.has_two_names.store(true, Relaxed);
        let found = storage.stat(&format!("{bare}{}", ENDINGS[first]))?;
        let is_newer = found.is_none_or(|found| newest.modified > found.modified);
        Ok(is_newer.then_some(key))
    }

    /// New chunks are named like the first stored one of `sample`, a fixed list of names without
    /// endings. Writing them does not change that answer, so racing writers agree on the file that
    /// they contend for.
    pub(super) fn new_ending(
        &self,
        storage: &dyn Storage,
        sample: impl Iterator<Item = String>,
    ) -> Result<&'static str> {
        // In a bucket, cloud-volume uses bare names.
        if storage.is_remote() {
            return Ok("");
        }
        if let Some(ending) = self.new_ending.get() {
            return Ok(ending);
        }
        let mut ending = "";
        for bare in sample {
            if let Some((key, _)) = self.find(storage, &bare, |key| storage.stat(key))? {
                if compression(&key).is_ok() {
                    ending = ending_of(&key);
                }
                break;
            }
        }
        Ok(self.new_ending.get_or_init(|| ending))
    }
}

fn ending_of(key: &str) -> &'static str {
    let found = ENDINGS.into_iter().rfind(|ending| key.ends_with(ending));
    found.unwrap_or_default()
}

/// How a chunk file with this name is compressed.
pub(super) fn compression(key: &str) -> Result<Compression> {
    Ok(match ending_of(key) {
        ".gz" => Compression::Gzip { level: 6 },
        ".zstd" | ".zst" => Compression::Zstd {
            level: 3,
            checksum: false,
        },
        ".xz" => Compression::Xz { preset: 6 },
        ".bz2" => Compression::Bzip2 { level: 9 },
        ".br" => fail!(
            Io,
            "Brotli (.br) chunks are not supported; recompress them with gzip"
        ),
        _ => Compression::None,
    })
}
