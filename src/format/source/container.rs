//! Files that hold datasets, such as HDF5 and TIFF. A path leads on through such a file as it does
//! through a folder: `scan.h5/exchange/data`.

use std::sync::Arc;

use super::site::Site;
use super::{ends_with_any, is_plain_name};
use crate::error::{Result, error, fail};
use crate::format::Node;
use crate::format::file::SourceFile;
use crate::format::metadata::below;
use crate::format::table::{FILE_FORMATS, FileFormat};
use crate::storage::Part;

const SIGNATURE_BYTES: u64 = 4096;

#[derive(Clone)]
pub(super) struct Container {
    format: &'static FileFormat,
    key: String,
}

/// Whether a file of this name shows in its folder.
pub(super) fn is_listed(name: &str) -> bool {
    let lists = |format: &FileFormat| ends_with_any(name, format.listed_endings);
    is_plain_name(name) && FILE_FORMATS.iter().any(lists)
}

impl Container {
    /// The file at `site`, if its name is that of a container.
    pub(super) fn by_name(site: &Site) -> Result<Option<Self>> {
        let names = |format: &&FileFormat| ends_with_any(&site.key, format.endings);
        let Some(format) = FILE_FORMATS.iter().find(names) else {
            return Ok(None);
        };
        if site.storage.stat(&site.key)?.is_none() {
            return Ok(None);
        }
        let key = site.key.clone();
        Ok(Some(Self { format, key }))
    }

    /// The file at `site`, if it begins like a container.
    pub(super) fn by_content(site: &Site) -> Result<Option<Self>> {
        let Some(start) = site
            .storage
            .get(&site.key, Part::Range(0..SIGNATURE_BYTES))?
        else {
            return Ok(None);
        };
        let recognises = |format: &&FileFormat| (format.recognises)(&start.bytes);
        let key = site.key.clone();
        let format = FILE_FORMATS.iter().find(recognises);
        Ok(format.map(|format| Self { format, key }))
    }

    /// What is at `site`, which is this file or lies in it.
    pub(super) fn node(&self, site: &Site) -> Result<Option<Node>> {
        let Some(file) = SourceFile::open(&site.storage, &self.key)? else {
            return Ok(None);
        };
        (self.format.open)(&file, self.inner_path(site))
    }

    pub(super) fn children(&self, site: &Site) -> Result<Vec<String>> {
        (self.format.children)(&self.file(site)?, self.inner_path(site))
    }

    /// Fails unless `site`, which the user named, is a group or a dataset.
    pub(super) fn check_named(&self, site: &Site) -> Result<()> {
        match self.node(site)? {
            Some(Node::Broken(error)) => Err(error),
            Some(_) => Ok(()),
            None if site.key == self.key => fail!(
                Invalid,
                "{}: slicefs finds no dataset in this file; check the path",
                site.address()
            ),
            None => fail!(
                NotFound,
                "{}: it holds nothing at '{}'; `slicefs info` lists what it holds",
                site.storage.address(&self.key),
                self.inner_path(site)
            ),
        }
    }

    fn file(&self, site: &Site) -> Result<Arc<SourceFile>> {
        let address = site.storage.address(&self.key);
        SourceFile::open(&site.storage, &self.key)?
            .ok_or_else(|| error!(NotFound, "{address}: this file is gone; put it back"))
    }

    fn inner_path<'a>(&self, site: &'a Site) -> &'a str {
        below(&site.key, &self.key).unwrap_or_default()
    }
}
