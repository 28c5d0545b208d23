//! TIFF, MRC, NRRD, MetaImage, NIfTI and `.npy` files as read-only sources.
//!
//! The `image` layer parses them and says where each tile lies. This module gives it the bytes,
//! through [`SourceFile`], and presents a file as a group of levels `0`, `1` ..., or with several
//! images as the groups `s00`, `s01` ... of such levels. What was parsed is kept for as long as the
//! file is unchanged.

mod advice;
mod array;
mod stored;

use std::cell::RefCell;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::sync::Arc;

use self::array::ImageArray;
use self::stored::{Links, NotingLinks, StoredFile};
use super::table::FileFormat;
use super::{Node, Pyramid, SourceFile};
use crate::error::{Result, error};
use crate::image::{ByteSource, FileKind, ImageFile, Level, Options};
use crate::storage::join;
pub(super) use advice::{explain_file, explain_folder, is_remote_file};

/// The pages of a TIFF that are looked at when it is opened, if its description counts them. On a
/// server, each may take a request.
const LOCAL_PAGES_TO_SCAN: u64 = 4096;
const REMOTE_PAGES_TO_SCAN: u64 = 16;

pub(super) const fn format(kind: FileKind) -> FileFormat {
    FileFormat {
        endings: kind.endings(),
        listed_endings: &[],
        recognises: |start| FileKind::of_start(start).is_some_and(FileKind::is_mountable),
        open: |file, path| Opened::new(file)?.node(path),
        children: |file, path| Opened::new(file)?.children(path),
    }
}

struct Parsed {
    images: ImageFile,
    /// The other files that were asked for to describe them, such as OME's companion file.
    description_files: Vec<String>,
}

impl Parsed {
    /// `number` tells apart the outcomes for one version of the file.
    fn cached(file: &StoredFile, kind: FileKind, number: u64) -> Result<Arc<Self>> {
        let options = Options {
            follows_sets: true,
            pages_to_scan: if file.source().storage().is_remote() {
                REMOTE_PAGES_TO_SCAN
            } else {
                LOCAL_PAGES_TO_SCAN
            },
        };
        file.source().parsed(number, || {
            let noting = NotingLinks {
                file,
                names: RefCell::default(),
            };
            let images = ImageFile::parse(kind, &noting, options);
            let images = images.map_err(|error| file.blame(error))?;
            file.keep_page_index()?;
            let bytes = images.heap_bytes();
            let parsed = Self {
                images,
                description_files: noting.names.into_inner(),
            };
            Ok((parsed, bytes))
        })
    }
}

fn hash_of(value: impl Hash) -> u64 {
    let mut hasher = DefaultHasher::new();
    value.hash(&mut hasher);
    hasher.finish()
}

struct Opened {
    file: Arc<StoredFile>,
    kind: FileKind,
    parsed: Arc<Parsed>,
    /// Differs once a file that describes the images has changed.
    description_version: String,
}

impl Opened {
    fn new(source: &Arc<SourceFile>) -> Result<Self> {
        let file = StoredFile::new(source.clone())?;
        let kind = match FileKind::of_name(file.name()).filter(|kind| kind.is_mountable()) {
            Some(kind) => Some(kind),
            None => FileKind::of_start(&file.start(4096)?),
        };
        let kind = kind.ok_or_else(|| error!(Stale, "{}: it has changed", source.address()))?;
        let mut parsed = Parsed::cached(&file, kind, 0)?;
        // Those files may have changed since, while this one has not.
        let description_version = Links::new(&file, parsed.description_files.clone())?.summary();
        if !parsed.description_files.is_empty() {
            parsed = Parsed::cached(&file, kind, hash_of(&description_version))?;
        }
        Ok(Self {
            file,
            kind,
            parsed,
            description_version,
        })
    }

    /// The folder of an image's levels. A lone image has the file's own.
    fn image_name(&self, image: usize) -> String {
        match self.parsed.images.image_count() {
            1 => String::new(),
            _ => format!("s{image:02}"),
        }
    }

    /// The image that `path` lies in, and the rest of the path.
    fn find<'a>(&self, path: &'a str) -> Option<(usize, &'a str)> {
        if self.parsed.images.image_count() == 1 {
            return Some((0, path));
        }
        let (name, rest) = path.split_once('/').unwrap_or((path, ""));
        let image = name.strip_prefix('s')?.parse().ok()?;
        let exists = image < self.parsed.images.image_count() && self.image_name(image) == name;
        exists.then_some((image, rest))
    }

    fn levels(&self, image: usize) -> Result<(Arc<Vec<Level>>, Links)> {
        let mut names = self.parsed.images.linked_names(image);
        names.extend_from_slice(&self.parsed.description_files);
        let links = Links::new(&self.file, names)?;
        // The first page may lie in a linked file, so the levels hold only while that is unchanged.
        let number = hash_of((image, links.summary(), &self.description_version));
        let levels = self.file.source().parsed(number, || {
            let levels = self.parsed.images.levels(&*self.file, image);
            let levels = levels.map_err(|error| self.file.blame(error))?;
            let bytes = levels.iter().map(Level::heap_bytes).sum();
            Ok((levels, bytes))
        })?;
        Ok((levels, links))
    }

    fn node(&self, path: &str) -> Result<Option<Node>> {
        let Some((image, rest)) = self.find(path) else {
            return Ok(path.is_empty().then_some(Node::Group));
        };
        let (levels, links) = self.levels(image)?;
        let folder = join(self.file.source().key(), &self.image_name(image));
        let keys = (0..levels.len()).map(|level| join(&folder, &level.to_string()));
        // The group is checked through its finest level, so that mounting a bad file fails at once.
        let name = if rest.is_empty() { "0" } else { rest };
        let Some(level) = (0..levels.len()).find(|level| level.to_string() == name) else {
            return Ok(None);
        };
        let pyramid = Pyramid {
            levels: keys.collect(),
            level,
        };
        let array = ImageArray::open(&self.file, self.kind, levels[level].clone(), links, pyramid)?;
        Ok(Some(match rest {
            "" => Node::Group,
            _ => Node::Array(Arc::new(array)),
        }))
    }

    fn children(&self, path: &str) -> Result<Vec<String>> {
        Ok(match self.find(path) {
            Some((image, "")) => {
                let levels = 0..self.levels(image)?.0.len();
                levels.map(|level| level.to_string()).collect()
            }
            None if path.is_empty() => {
                let images = 0..self.parsed.images.image_count();
                images.map(|image| self.image_name(image)).collect()
            }
            _ => Vec::new(),
        })
    }
}
