//! The place that `create` and `import` write to, and the record of an import there.
//!
//! `.slicefs/import/record.json` is written before any voxel. `.slicefs/import/done/<slab>-<stamp>`
//! is the *mark* that follows each slab, and holds its largest id. The stamp stands for the files
//! or the stored objects that the slab was made from.

use std::collections::BTreeSet;
use std::ops::RangeInclusive;
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::design::Design;
use super::images::find_image;
use super::layer::Layer;
use crate::error::{Error, Kind, Result, error, fail};
use crate::format::create::{Documents, Format, IMPORT_RECORD, NewImage, layer_names};
use crate::format::{Array, Node, Source, json};
use crate::storage::{self, Location, Part, Storage, Version, join};

const RECORD_VERSION: u64 = 1;
const RECORDS: &str = ".slicefs/import";
const DONE: &str = ".slicefs/import/done";

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(super) struct Record {
    version: u64,
    /// The same for runs that write the same voxels. Empty while old data is being deleted.
    pub(super) request: String,
    /// The number of sections that the image had, if the import adds to them.
    pub(super) grows_from: Option<u64>,
    /// The stamp of the whole input, once it is in. Parts that start late or run again go by it.
    pub(super) finished: Option<u32>,
    /// The finest level is finished, and the import has gone on to the coarser ones.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub(super) lacks_levels: bool,
}

impl Record {
    pub(super) fn new(request: String, grows_from: Option<u64>) -> Self {
        Self {
            version: RECORD_VERSION,
            request,
            grows_from,
            finished: None,
            lacks_levels: false,
        }
    }
}

/// Says that a slab is stored, and was made from the input that has this stamp.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Mark {
    pub(super) slab: u64,
    pub(super) stamp: u32,
}

impl Mark {
    /// Every mark that a slab can have.
    pub(super) fn all_of(slab: u64) -> RangeInclusive<Self> {
        let with = |stamp| Self { slab, stamp };
        with(0)..=with(u32::MAX)
    }

    fn from_name(name: &str) -> Option<Self> {
        let (slab, stamp) = name.split_once('-')?;
        Some(Self {
            slab: slab.parse().ok()?,
            stamp: u32::from_str_radix(stamp, 16).ok()?,
        })
    }
}

pub(super) struct Destination {
    pub(super) storage: Arc<dyn Storage>,
    pub(super) root: String,
    /// Of the store that was there when it was opened.
    pub(super) format: Option<Format>,
    /// Of what is to be made.
    pub(super) new_format: Format,
    /// Set if this place is a layer of the Zarr or N5 store that the user named.
    pub(super) layer: Option<Layer>,
    pub(super) record: Option<Record>,
    record_version: Option<Version>,
}

impl Destination {
    pub(super) fn open(text: &str, design: &Design, append: bool, overwrite: bool) -> Result<Self> {
        let (storage, root) = storage::open(text)?;
        let named = Self::at(storage, root)?;
        // Forgetting --format must not cost a webKnossos dataset its other layers.
        let has_others = named.lists_layers() && named.has_layer_besides(design.layer())?;
        let kept = named
            .format
            .filter(|_| append || has_others || design.layer.is_some());
        let new_format = design.format.or(kept).unwrap_or(design.default_format());
        if design.format.or(kept).is_none()
            && let Some((_, ending)) = named.root.to_ascii_lowercase().rsplit_once('.')
        {
            warn_of_ending(&named.address(), ending);
        }
        let Some(name) = design
            .layer
            .as_deref()
            .filter(|_| !new_format.lists_layers())
        else {
            return Ok(Self {
                new_format,
                ..named
            });
        };
        match named.format {
            None if named.is_unfinished() => return Err(named.occupied()),
            None => fail!(
                Usage,
                "{}: --layer needs --format wkw, or a Zarr or N5 store to add to; make that \
                 first, without --layer",
                named.address()
            ),
            Some(format) if format != new_format => {
                fail!(
                    Invalid,
                    "{}: it is not {}; leave --format out with --layer",
                    named.address(),
                    new_format.name()
                )
            }
            Some(_) => {}
        }
        let layer = Layer::of(&named.storage, &named.root, new_format, name, design.labels)?;
        if !append && !overwrite {
            return Err(named.occupied());
        }
        let inner = Self::at(named.storage, layer.key.clone())?;
        Ok(Self {
            new_format,
            layer: Some(layer),
            ..inner
        })
    }

    /// Refuses a place that holds anything but a store or an unfinished import.
    fn at(storage: Arc<dyn Storage>, root: String) -> Result<Self> {
        let address = storage.address(&root);
        if let Some(reason) = storage.read_only_reason() {
            fail!(ReadOnly, "{address}: {reason}");
        }
        if root.to_ascii_lowercase().ends_with(".zip") {
            fail!(
                ReadOnly,
                "{address}: zip stores are read-only; write a folder, and zip that"
            );
        }
        // The record comes last, because another part writes it before anything else.
        let is_empty = storage.stat(&root)?.is_none()
            && storage
                .list(&root)?
                .iter()
                .all(|entry| is_litter(&entry.name));
        let mut format = Format::of_store(&*storage, &root);
        let record_version = record_version(&*storage, &root)?;
        let record = read_record(&*storage, &root)?;
        if format.is_none() && record.is_some() {
            // Another part may have finished meanwhile.
            format = Format::of_store(&*storage, &root);
        }
        let is_unfinished = record.as_ref().is_some_and(|it| it.finished.is_none());
        if !is_empty && format.is_none() && !is_unfinished {
            fail!(
                Exists,
                "{address}: it is neither empty nor a store, and is left alone; choose another DEST"
            );
        }
        Ok(Self {
            storage,
            root,
            format,
            new_format: Format::DEFAULT,
            layer: None,
            record,
            record_version,
        })
    }

    pub(super) fn address(&self) -> String {
        self.storage.address(&self.root)
    }

    pub(super) fn is_unfinished(&self) -> bool {
        self.record
            .as_ref()
            .is_some_and(|record| record.finished.is_none())
    }

    /// Whether another import has begun or finished since this was opened.
    pub(super) fn is_outdated(&self) -> Result<bool> {
        Ok(record_version(&*self.storage, &self.root)? != self.record_version)
    }

    pub(super) fn is_free(&self) -> bool {
        self.format.is_none() && !self.is_unfinished()
    }

    pub(super) fn occupied(&self) -> Error {
        let address = self.address();
        if let Some(record) = self.record.as_ref().filter(|_| self.is_unfinished()) {
            // After a failed append, --overwrite would take the finished sections too.
            let remedy = match (record.grows_from, self.lists_layers()) {
                (Some(_), _) => {
                    "--append without --start-z and --part to add these sections instead"
                }
                (None, true) => "--overwrite with its --layer",
                _ => "--overwrite",
            };
            error!(
                Exists,
                "{address}: it holds an unfinished import of other files or with other options; \
                 run that again to finish it, or give {remedy}"
            )
        } else {
            error!(
                Exists,
                "{address}: it already holds data; give --append to add to it, or --overwrite to \
                 replace it"
            )
        }
    }

    /// Whether it is a webKnossos dataset.
    pub(super) fn lists_layers(&self) -> bool {
        self.format.is_some_and(Format::lists_layers)
    }

    pub(super) fn layers(&self) -> Result<Vec<String>> {
        layer_names(&*self.storage, &self.root)
    }

    /// The finest level of the image that is there; in a webKnossos dataset, of `layer`.
    pub(super) fn image(&self, layer: &str) -> Result<Arc<dyn Array>> {
        let key = if self.new_format.lists_layers() {
            join(&self.root, layer)
        } else {
            self.root.clone()
        };
        find_image(&Source::at(self.storage.clone(), key))
    }

    fn has_layer_besides(&self, name: &str) -> Result<bool> {
        Ok(self.layers()?.iter().any(|other| other != name))
    }

    /// Makes way for `image`; in a webKnossos dataset with other layers, by deleting only its own.
    /// The record that this leaves keeps a half-deleted store from passing for a whole one.
    /// It refuses to delete any of `inputs`.
    pub(super) fn clear(&mut self, image: &NewImage, inputs: &[Location]) -> Result<()> {
        if let Some(Node::Array(array)) =
            Source::at(self.storage.clone(), self.root.clone()).node("")?
            && array.description().pyramid.is_some()
        {
            fail!(
                Invalid,
                "{}: it is one level of an image; give the whole image as DEST",
                self.address()
            );
        }
        let has_others = image.format.lists_layers() && self.has_layer_besides(&image.layer)?;
        let layer = join(&self.root, &image.layer);
        self.check_spares(if has_others { &layer } else { &self.root }, inputs)?;
        // Nothing is deleted for an image that cannot be made.
        let trial = if has_others {
            self.root.clone()
        } else {
            join(&self.root, ".slicefs/trial")
        };
        image.describe(&mut Documents::new(&*self.storage), &trial)?;
        self.begin(Record::new(String::new(), None))?;
        self.forget_marks()?;
        if has_others {
            return self.storage.delete_tree(&layer);
        }
        // Metadata goes first.
        let mut entries = self.storage.list(&self.root)?;
        entries.sort_by_key(|entry| entry.is_directory);
        let mut names: Vec<_> = entries.into_iter().map(|entry| entry.name).collect();
        for entry in self.storage.list(&join(&self.root, ".slicefs"))? {
            names.push(join(".slicefs", &entry.name));
        }
        for name in names {
            if name != ".slicefs" && name != RECORDS {
                self.storage.delete_tree(&join(&self.root, &name))?;
            }
        }
        Ok(())
    }

    fn check_spares(&self, deleted: &str, inputs: &[Location]) -> Result<()> {
        let deleted = self.storage.location(deleted)?;
        for input in inputs {
            if deleted.contains(input) {
                fail!(
                    Invalid,
                    "{input}: --overwrite would delete it, as it lies in DEST; move it out, or \
                     choose another DEST"
                );
            }
        }
        Ok(())
    }

    /// Stores `record`, unless another part has just stored the same. False if the other parts
    /// have even finished the import.
    pub(super) fn begin(&mut self, record: Record) -> Result<bool> {
        let bytes = format!("{:#}\n", serde_json::json!(record));
        match self.storage.put_if(
            &join(&self.root, IMPORT_RECORD),
            self.record_version.as_ref(),
            bytes.as_bytes(),
        ) {
            Err(error) if error.kind() == Kind::Conflict => match self.latest_record()? {
                Some(theirs) if theirs == record => {}
                // It is finished, or we took the shape that it has stored for the old one.
                Some(theirs) if theirs.request == record.request => return Ok(false),
                _ => fail!(
                    Busy,
                    "{}: another import has just started there; wait for it",
                    self.address()
                ),
            },
            stored => self.record_version = Some(stored?),
        }
        self.record = Some(record);
        Ok(true)
    }

    fn latest_record(&self) -> Result<Option<Record>> {
        read_record(&*self.storage, &self.root)
    }

    fn key_of(&self, mark: Mark) -> String {
        join(
            &self.root,
            &format!("{DONE}/{}-{:08x}", mark.slab, mark.stamp),
        )
    }

    pub(super) fn marks(&self) -> Result<BTreeSet<Mark>> {
        let entries = self.storage.list(&join(&self.root, DONE))?;
        let names = entries.iter().map(|entry| &*entry.name);
        Ok(names.filter_map(Mark::from_name).collect())
    }

    pub(super) fn add_mark(&self, mark: Mark, largest_id: u64) -> Result<()> {
        let text = largest_id.to_string();
        match self.storage.put(&self.key_of(mark), text.as_bytes()) {
            // Another part has seen the mark, and deleted its folder before that could be synced.
            Err(_) if self.has_finished_record().unwrap_or(false) => Ok(()),
            outcome => outcome,
        }
    }

    /// `None` if another part has finished the import and taken the mark away.
    pub(super) fn largest_id(&self, mark: Mark) -> Result<Option<u64>> {
        let stored = self
            .storage
            .get(&self.key_of(mark), Part::Whole { at_most: 32 })?;
        Ok(stored.and_then(|stored| serde_json::from_slice(&stored.bytes).ok()))
    }

    pub(super) fn forget_mark(&self, mark: Mark) -> Result<()> {
        self.storage.delete(&self.key_of(mark))
    }

    pub(super) fn forget_marks(&self) -> Result<()> {
        self.storage.delete_tree(&join(&self.root, DONE))
    }

    /// Whether another run has finished this import, which gives `layer` this `shape`. Fails if
    /// another import has taken its place.
    pub(super) fn was_finished_elsewhere(&self, layer: &str, shape: &[u64]) -> Result<bool> {
        if let (Some(ours), Some(latest)) = (&self.record, self.latest_record()?)
            && (&latest.request, latest.grows_from) == (&ours.request, ours.grows_from)
        {
            return Ok(latest.finished.is_some());
        }
        // The record has been deleted or replaced, so only the image can tell.
        let image = self.image(layer)?;
        let stored = image.description().shape();
        if stored.len() != shape.len() || stored.iter().zip(shape).any(|(has, needs)| has < needs) {
            fail!(
                Busy,
                "{}: another import has taken the place of this one; run this one again when \
                 that has ended",
                self.address()
            );
        }
        Ok(true)
    }

    fn has_finished_record(&self) -> Result<bool> {
        let record = self.latest_record()?;
        Ok(record.is_some_and(|record| record.finished.is_some()))
    }

    /// Keeps the record, so that the same command goes on with the coarser levels.
    pub(super) fn finish_finest_level(&self) -> Result<()> {
        self.record_finish(0, true)?;
        self.forget_marks()
    }

    /// The record is kept only with a `stamp`.
    pub(super) fn finish(&self, stamp: Option<u32>) -> Result<()> {
        if self.record.is_none() {
            return Ok(());
        }
        self.record_finish(stamp.unwrap_or(0), false)?;
        let needless = if stamp.is_some() {
            DONE
        } else if self.storage.list(&join(&self.root, ".slicefs"))?.len() == 1 {
            ".slicefs"
        } else {
            RECORDS
        };
        self.storage.delete_tree(&join(&self.root, needless))
    }

    fn record_finish(&self, stamp: u32, lacks_levels: bool) -> Result<()> {
        let Some(record) = self.record.clone() else {
            return Ok(());
        };
        let record = serde_json::json!(Record {
            finished: Some(stamp),
            lacks_levels,
            ..record
        });
        let key = join(&self.root, IMPORT_RECORD);
        self.storage.put(&key, format!("{record:#}\n").as_bytes())
    }
}

/// What file managers, and slicefs itself, leave in a folder that is otherwise empty.
fn is_litter(name: &str) -> bool {
    matches!(
        name,
        ".slicefs" | ".DS_Store" | "Thumbs.db" | "desktop.ini" | "lost+found"
    )
}

fn record_version(storage: &dyn Storage, root: &str) -> Result<Option<Version>> {
    let stat = storage.stat(&join(root, IMPORT_RECORD))?;
    Ok(stat.map(|stat| stat.version))
}

fn read_record(storage: &dyn Storage, root: &str) -> Result<Option<Record>> {
    let key = join(root, IMPORT_RECORD);
    let Some(record) = json::read(storage, &key)? else {
        return Ok(None);
    };
    if record["version"] != RECORD_VERSION {
        fail!(
            Unsupported,
            "{}: it has version {}; use the slicefs that wrote it",
            storage.address(&key),
            record["version"]
        );
    }
    serde_json::from_value(record).map_err(|cause| {
        error!(
            Corrupt,
            "{}: {cause}; delete the store",
            storage.address(&key)
        )
    })
}

/// A name can promise another format than the one that is made, or a single file.
fn warn_of_ending(address: &str, ending: &str) {
    const OF_FILES: &str = "tif tiff btf h5 hdf hdf5 ims mrc mrcs nii gz nrrd mha npy png raw";
    if Format::all().any(|format| format.ending == Some(ending)) {
        log::warn!(
            "{address}: its name does not choose the format; give --format {ending} for that"
        );
    } else if OF_FILES.split(' ').any(|known| known == ending) {
        log::warn!(
            "{address}: its name does not choose the format, and it becomes a folder of chunks; \
             for one file, use `slicefs cat SOURCE DATASET/volume.tif > FILE`"
        );
    }
}
