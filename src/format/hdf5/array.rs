//! A dataset as the layers above see it.
//!
//! An *object* here is all the chunks that come from the same files: the whole of a plain dataset,
//! or one time point and channel of an image. Its version is that of those files. So a linked file
//! that changes shows like a changed chunk of a store, whereas a change to the file that was named
//! makes the whole dataset another one.

use std::collections::HashSet;
use std::sync::Arc;

use bytes::Bytes;

use super::dataset::Dataset;
use super::guarded;
use super::object::Object;
use crate::error::{Kind, Result};
use crate::format::{Array, ChunkSink, Description, Place, SourceFile, StoredChunks};
use crate::index::{Position, Region};
use crate::storage::{Version, join};

pub(super) struct Hdf5Array {
    description: Description,
    place: Place,
    /// The file that was named, and the one that holds the dataset's header. Mostly they are one.
    own_files: [Arc<SourceFile>; 2],
    dataset: Arc<dyn Dataset>,
}

impl Hdf5Array {
    /// `dataset` is shown at `path` in `entry`, and `header` is where it was found.
    pub(super) fn open(
        entry: &Arc<SourceFile>,
        path: &str,
        header: &Object,
        dataset: Arc<dyn Dataset>,
        mut description: Description,
    ) -> Arc<dyn Array> {
        let own_files = [entry.clone(), header.container.file.clone()];
        description.encoding = format!("{} {}", entry.version().0, own_files[1].version().0);
        Arc::new(Self {
            description,
            place: Place::new(entry.storage(), join(entry.key(), path)),
            own_files,
            dataset,
        })
    }

    fn files_of(&self, region: &Region) -> Result<Vec<Arc<SourceFile>>> {
        let mut files = Vec::new();
        self.dataset.add_files(region, &mut files)?;
        files.sort_by(|a, b| a.key().cmp(b.key()));
        files.dedup_by(|a, b| a.key() == b.key());
        Ok(files)
    }

    fn region_of(&self, object: &[u64]) -> Region {
        let grid = &self.description.grid;
        let mut region = grid.region(object);
        for axis in self.dataset.file_axes()..object.len() {
            region.end[axis] = grid.shape[axis];
        }
        region
    }

    /// Runs `read`, and once more if it met a linked file that has changed.
    fn with_current_links<T>(&self, read: impl Fn() -> Result<T>) -> Result<T> {
        guarded(&self.own_files[0], || match read() {
            Err(error) if error.kind() == Kind::Stale => {
                for file in &self.own_files {
                    file.check_unchanged()?;
                }
                self.dataset.forget_links();
                read()
            }
            outcome => outcome,
        })
    }
}

fn version_of(files: &[Arc<SourceFile>]) -> Option<Version> {
    let versions: Vec<_> = files.iter().map(|file| &*file.version().0).collect();
    Some(Version(versions.join(" ").into()))
}

impl Array for Hdf5Array {
    fn description(&self) -> &Description {
        &self.description
    }

    fn place(&self) -> &Place {
        &self.place
    }

    fn object_of(&self, chunk: &[u64]) -> Position {
        let mut object = Position::from(chunk);
        object[self.dataset.file_axes()..].fill(0);
        object
    }

    fn chunks_read_together(&self) -> Position {
        let mut counts = self.description.grid.cells().shape();
        for count in &mut counts {
            *count = count.next_power_of_two();
        }
        counts[..self.dataset.file_axes()].fill(1);
        counts
    }

    fn object_address(&self, _object: &[u64]) -> String {
        (self as &dyn Array).address()
    }

    fn version(&self, object: &[u64]) -> Result<Option<Version>> {
        self.with_current_links(|| {
            let files = self.files_of(&self.region_of(object))?;
            for file in &files {
                file.check_unchanged()?;
            }
            Ok(version_of(&files))
        })
    }

    fn fetch(&self, object: &[u64], chunks: &[Position]) -> Result<StoredChunks> {
        self.with_current_links(|| {
            // The version comes first: if it is older than the chunks, they are only read again.
            let version = version_of(&self.files_of(&self.region_of(object))?);
            let chunks = self.dataset.fetch(chunks)?;
            Ok(StoredChunks { version, chunks })
        })
    }

    fn decode(&self, _chunk: &[u64], encoded: &Bytes, voxels: &mut [u8]) -> Result<()> {
        let coding = &self.dataset.form().coding;
        guarded(&self.own_files[0], || coding.decode(encoded, voxels))
    }

    fn stored_objects(&self) -> Result<Option<HashSet<Position>>> {
        Ok(None)
    }

    fn linked_files(&self) -> Result<Vec<String>> {
        let whole = Region::whole(self.description.shape());
        let files = self.with_current_links(|| self.files_of(&whole))?;
        let files = self.own_files.iter().chain(&files);
        Ok(files.map(|file| file.key().to_owned()).collect())
    }

    fn as_sink(&self) -> Option<&dyn ChunkSink> {
        None
    }
}
