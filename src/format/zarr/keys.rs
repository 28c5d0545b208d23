//! The key of a chunk below its array.
//!
//! Zarr 2 got the field `dimension_separator` only after ome-zarr-py and n5-zarr had long written
//! nested keys such as `0/0/0`. Where the field is missing, the stored chunks decide.

use std::sync::OnceLock;

use serde_json::Value;

use super::metadata::{brief, check_settings, malformed, name_of};
use crate::error::{Result, fail};
use crate::format::{Description, Place};
use crate::storage::{Storage, join};

const FLAT: &str = ".";
const NESTED: &str = "/";
/// How many of the folders `0`, `1` ... are looked for when a local array is opened.
const FOLDERS_TRIED: u64 = 16;

pub(super) struct ChunkKeys {
    /// Whether keys start with `c`, as they do by default in Zarr 3.
    has_prefix: bool,
    /// Unset until the metadata or a stored chunk has shown it.
    separator: OnceLock<&'static str>,
}

fn parse_separator(stated: &Value) -> Result<Option<&'static str>> {
    match stated.as_str() {
        Some(FLAT) => Ok(Some(FLAT)),
        Some(NESTED) => Ok(Some(NESTED)),
        _ if stated.is_null() => Ok(None),
        _ => Err(malformed(format_args!(
            "its chunk key separator {} is neither '.' nor '/'",
            brief(stated)
        ))),
    }
}

impl ChunkKeys {
    pub(super) fn version_2(separator: &Value, rank: usize) -> Result<Self> {
        let separator = match parse_separator(separator)? {
            Some(separator) => OnceLock::from(separator),
            None if rank < 2 => OnceLock::from(FLAT),
            None => OnceLock::new(),
        };
        Ok(Self {
            has_prefix: false,
            separator,
        })
    }

    pub(super) fn version_3(encoding: &Value) -> Result<Self> {
        let (has_prefix, usual) = match name_of(encoding) {
            Some("default") => (true, NESTED),
            Some("v2") => (false, FLAT),
            Some(name) => fail!(
                Unsupported,
                "its chunk key encoding '{name:.100}' is not supported"
            ),
            None => return Err(malformed("its chunk_key_encoding is missing")),
        };
        let settings = &encoding["configuration"];
        check_settings("chunk key encoding", settings, &["separator"])?;
        let separator = parse_separator(&settings["separator"])?.unwrap_or(usual);
        Ok(Self {
            has_prefix,
            separator: OnceLock::from(separator),
        })
    }

    /// The key of `object`, as far as the separator is known.
    pub(super) fn key(&self, object: &[u64]) -> String {
        self.spell(object, self.separator.get().unwrap_or(&FLAT))
    }

    fn spell(&self, object: &[u64], separator: &str) -> String {
        let mut parts: Vec<String> = object.iter().map(u64::to_string).collect();
        if self.has_prefix {
            parts.insert(0, "c".into());
        } else if parts.is_empty() {
            parts.push("0".into());
        }
        parts.join(separator)
    }

    /// Calls `look` with each key that `object` may have, until it finds something.
    pub(super) fn find<T>(
        &self,
        object: &[u64],
        look: impl Fn(&str) -> Result<Option<T>>,
    ) -> Result<Option<T>> {
        if self.separator.get().is_some() {
            return look(&self.key(object));
        }
        for separator in [FLAT, NESTED] {
            if let Some(found) = look(&self.spell(object, separator))? {
                self.separator.get_or_init(|| separator);
                return Ok(Some(found));
            }
        }
        Ok(None)
    }

    /// Looks for nested chunks on a local disk, where that is cheap. They win over flat ones, which
    /// a program that did not see them may have put beside them.
    pub(super) fn look_for_folders(&self, place: &Place, description: &mut Description) {
        let storage = place.storage();
        if self.separator.get().is_some() || storage.is_remote() {
            return;
        }
        let key = |name: &str| join(place.directory(), name);
        let is_folder =
            |index: u64| matches!(storage.is_directory(&key(&index.to_string())), Ok(true));
        if !(0..FOLDERS_TRIED).any(is_folder) {
            return;
        }
        self.separator.get_or_init(|| NESTED);
        let entries = storage.list(place.directory()).unwrap_or_default();
        let is_flat_key = |name: &str| name.split('.').all(|part| part.parse::<u64>().is_ok());
        let stray = entries
            .iter()
            .find(|entry| entry.name.contains('.') && is_flat_key(&entry.name));
        if let Some(stray) = stray {
            description.warn(format_args!(
                "it has chunks in folders, which are shown, and also files such as '{}', which are \
                 not; set dimension_separator in .zarray to choose",
                stray.name
            ));
        }
    }

    /// Decides how a new chunk is named, if no chunk that was read has shown it.
    pub(super) fn settle(&self, storage: &dyn Storage, directory: &str) -> Result<()> {
        if self.separator.get().is_none() {
            let entries = storage.list(directory)?;
            let is_nested = entries
                .iter()
                .any(|entry| entry.is_directory && entry.name.parse::<u64>().is_ok());
            self.separator
                .get_or_init(|| if is_nested { NESTED } else { FLAT });
        }
        Ok(())
    }
}
