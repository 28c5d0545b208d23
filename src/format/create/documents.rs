//! Changes to metadata documents, collected before any is stored.

use serde_json::Value;

use super::object;
use crate::error::{Result, error, fail};
use crate::format::metadata::parent;
use crate::format::{MetadataEdit, json};
use crate::storage::{Storage, Version};

pub(crate) struct Documents<'a> {
    storage: &'a dyn Storage,
    /// The version that each document had when it was first read.
    versions: Vec<(String, Option<Version>)>,
    /// In the order to store them: a level before the group that lists it.
    changed: Vec<MetadataEdit>,
}

impl<'a> Documents<'a> {
    pub(crate) fn new(storage: &'a dyn Storage) -> Self {
        Self {
            storage,
            versions: Vec::new(),
            changed: Vec::new(),
        }
    }

    pub(crate) fn into_edits(self) -> Vec<MetadataEdit> {
        self.changed
    }

    pub(in crate::format) fn storage(&self) -> &'a dyn Storage {
        self.storage
    }

    fn version(&mut self, key: &str) -> Result<Option<Version>> {
        if let Some((_, version)) = self.versions.iter().find(|(known, _)| known == key) {
            return Ok(version.clone());
        }
        let version = self.storage.version(key)?;
        self.versions.push((key.to_owned(), version.clone()));
        Ok(version)
    }

    /// A JSON object, with the changes so far.
    pub(in crate::format) fn get(&mut self, key: &str) -> Result<Option<Value>> {
        if let Some(edit) = self.changed.iter().find(|edit| edit.key == key) {
            return Ok(serde_json::from_slice(&edit.bytes).ok());
        }
        self.version(key)?;
        let mut document = json::read(self.storage, key)?;
        if document.is_some() {
            object(document.as_mut()).map_err(|error| error.within(self.storage.address(key)))?;
        }
        Ok(document)
    }

    pub(in crate::format) fn require(&mut self, key: &str) -> Result<Value> {
        self.get(key)?.ok_or_else(|| {
            error!(
                NotFound,
                "{}: it is missing; restore it",
                self.storage.address(key)
            )
        })
    }

    pub(in crate::format) fn set(&mut self, key: &str, document: &Value) -> Result<()> {
        if self.get(key)?.as_ref() == Some(document) {
            return Ok(());
        }
        self.set_bytes(key, format!("{document:#}\n").into_bytes())
    }

    /// For the array of a new level, which must not replace one that the image does not list.
    pub(in crate::format) fn add(&mut self, key: &str, document: &Value) -> Result<()> {
        if self.get(key)?.is_some_and(|old| old != *document) {
            fail!(
                Exists,
                "{} is in the way of a new level; move it away",
                self.storage.address(parent(key))
            );
        }
        self.set(key, document)
    }

    pub(in crate::format) fn set_bytes(&mut self, key: &str, bytes: Vec<u8>) -> Result<()> {
        let expected = self.version(key)?;
        self.changed.retain(|edit| edit.key != key);
        self.changed.push(MetadataEdit {
            key: key.to_owned(),
            expected,
            bytes,
        });
        Ok(())
    }
}
