//! One level of an image file as an [`Array`]. A chunk is a tile, and an object is a page.

use std::collections::HashSet;
use std::ops::Range;
use std::sync::Arc;

use bytes::Bytes;

use super::stored::{Links, StoredFile};
use crate::error::Result;
use crate::format::{Array, ChunkSink, Description, Place, Pyramid, StoredChunks};
use crate::image::{FileKind, Header, Level, Tiles};
use crate::index::{Grid, Placement, Position, Selection};
use crate::storage::Version;

pub(super) struct ImageArray {
    description: Description,
    place: Place,
    file: Arc<StoredFile>,
    links: Links,
    tiles: Tiles,
    /// For each of the dataset's axes, its number in the file's header.
    order: Vec<usize>,
}

/// The order that `import` gives too: time, then channels and any others, then space.
fn shown_order(header: &Header) -> Vec<usize> {
    let mut order: Vec<_> = (0..header.axes.len()).collect();
    order.sort_by_key(|&axis| match &*header.axes[axis].name {
        "t" => 0,
        "z" | "y" | "x" => 2,
        _ => 1,
    });
    order
}

impl ImageArray {
    pub(super) fn open(
        file: &Arc<StoredFile>,
        kind: FileKind,
        level: Level,
        links: Links,
        pyramid: Pyramid,
    ) -> Result<Self> {
        let tiles = Tiles::new(level, &**file).map_err(|error| file.blame(error))?;
        let (header, source) = (tiles.header(), file.source());
        let order = shown_order(header);
        let shown = |list: &[u64]| -> Position { order.iter().map(|&axis| list[axis]).collect() };
        let grid = Grid::new(&shown(&header.shape), &shown(&tiles.tile_shape));
        let mut description = Description::new(kind.format_name(), grid, header.value_dtype());
        description.chunks_per_object = Some(shown(&tiles.tiles_per_page));
        description.axes = order
            .iter()
            .map(|&axis| header.axes[axis].clone())
            .collect();
        description.channels.clone_from(&header.channels);
        description.codec = tiles.codec().into();
        description.encoding = format!("{} {}", source.version().0, links.summary());
        for warning in header.warnings.iter().chain(&header.page_count_warning()) {
            description.warn(warning);
        }
        let place = Place::new(source.storage(), &pyramid.levels[pyramid.level]);
        description.pyramid = Some(pyramid);
        Ok(Self {
            description,
            place,
            file: file.clone(),
            links,
            tiles,
            order,
        })
    }

    /// A chunk's index, in the order of the header's axes.
    fn tile_of(&self, chunk: &[u64]) -> Position {
        let mut tile = Position::from(chunk);
        for (&axis, &index) in self.order.iter().zip(chunk) {
            tile[axis] = index;
        }
        tile
    }

    fn file_of(&self, object: &[u64]) -> Result<Arc<StoredFile>> {
        // An object's index is 0 along the axes that it covers whole, as its first chunk's is.
        let name = self.tiles.file_of(&self.tile_of(object));
        match name.map_err(|error| self.file.blame(error))? {
            Some(name) => self.links.open(&self.file, &name),
            None => Ok(self.file.clone()),
        }
    }
}

impl Array for ImageArray {
    fn description(&self) -> &Description {
        &self.description
    }

    fn place(&self) -> &Place {
        &self.place
    }

    fn object_of(&self, chunk: &[u64]) -> Position {
        self.description.object_of(chunk)
    }

    fn object_address(&self, object: &[u64]) -> String {
        match self.tiles.file_of(&self.tile_of(object)) {
            Ok(Some(name)) => format!("{} (in '{name}')", self.place.address()),
            _ => self.place.address(),
        }
    }

    fn version(&self, object: &[u64]) -> Result<Option<Version>> {
        self.file.source().check_unchanged()?;
        Ok(Some(self.file_of(object)?.source().version().clone()))
    }

    fn fetch(&self, object: &[u64], chunks: &[Position]) -> Result<StoredChunks> {
        let file = self.file_of(object)?;
        let tiles: Vec<_> = chunks.iter().map(|chunk| self.tile_of(chunk)).collect();
        let located = self.tiles.locate(&*file, &tiles);
        let located = located.map_err(|error| file.blame(error))?;
        file.keep_page_index()?;
        let stored = located.ranges.iter().flatten().flatten();
        let stored: Vec<Range<u64>> = stored.cloned().collect();
        let mut fetched = file.source().read_chunks(&stored)?.into_iter();
        let mut chunks = Vec::new();
        for range in located.ranges {
            let bytes = match range {
                Ok(Some(_)) => fetched.next().transpose(),
                Ok(None) => Ok(None),
                Err(error) => Err(file.blame(error)),
            };
            chunks.push(match bytes {
                Ok(Some(bytes)) if !located.prefix.is_empty() => {
                    Ok(Some([&located.prefix[..], &bytes].concat().into()))
                }
                bytes => bytes,
            });
        }
        let version = Some(file.source().version().clone());
        Ok(StoredChunks { version, chunks })
    }

    fn decode(&self, chunk: &[u64], encoded: &Bytes, voxels: &mut [u8]) -> Result<()> {
        let (tile, shape) = (self.tile_of(chunk), &self.tiles.tile_shape);
        let is_long = |axis: &&usize| shape[**axis] > 1;
        let stored_order = &self.tiles.stored_order;
        if stored_order
            .iter()
            .filter(is_long)
            .eq(self.order.iter().filter(is_long))
        {
            return self.tiles.decode(&tile, encoded, voxels);
        }
        let mut stored = vec![0; voxels.len()];
        self.tiles.decode(&tile, encoded, &mut stored)?;
        let size = self.description.dtype.size();
        let [from, to] = [stored_order, &self.order]
            .map(|order| Placement::dense(&Selection::whole(shape).transpose(order), size));
        from.copy(&stored, &to, voxels);
        Ok(())
    }

    fn stored_objects(&self) -> Result<Option<HashSet<Position>>> {
        Ok(None)
    }

    fn as_sink(&self) -> Option<&dyn ChunkSink> {
        None
    }

    fn linked_files(&self) -> Result<Vec<String>> {
        let source = self.file.source();
        let mut keys = vec![source.key().to_owned()];
        for name in self.links.names() {
            if let Some(linked) = source.find_linked(name)? {
                keys.push(linked.key().to_owned());
            }
        }
        Ok(keys)
    }
}
