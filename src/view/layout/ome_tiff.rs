//! OME-TIFF: a tiled BigTIFF in which each plane has the dataset's coarser levels as SubIFDs.
//!
//! Tiles are uncompressed, so all those of a level have one size, and every directory and every
//! entry of a tile table follows from its position by arithmetic. The parts of the file are:
//!
//! 1. the OME-XML;
//! 2. the directories, level by level, and in each level plane by plane;
//! 3. for each level, one table of tile sizes, which its planes share, and each plane's table of
//!    tile offsets;
//! 4. a gap that keeps the kernel's readahead off the voxels;
//! 5. the tiles, level by level, plane by plane and row by row;
//! 6. zeros, so that a file manager's look at the end of the file decodes no chunk either.

use std::ops::Range;

use super::bytes::Window;
use super::tiff::directory::{Directory, FieldType, Variant, tag};
use super::tiff::{self, DESCRIPTION_START, ome_xml};
use super::{Body, Contents, Layout, Names, PADDING, Samples, bool_as_uint8};
use crate::error::Result;
use crate::index::Region;

pub(super) static OME_TIFF: Layout = Layout {
    extension: "ome.tif",
    names: Names::VolumeAndSlices { term: "ome" },
    is_in_menu: true,
    holds_levels: true,
    may_be_empty: false,
    order: tiff::order,
    dtype: bool_as_uint8,
    body: Body::Computed,
    measure,
    compute: |contents, offset, out, samples| {
        Plan::of(contents).fill(&mut Window::new(offset, out), samples)
    },
    saves: tiff::SAVES,
};

/// The side of a tile, unless the plane is smaller. Most chunks are a multiple or a part of this.
const TILE_SIDE: u64 = 256;
/// A tile's sides are multiples of this. TIFF demands 16, but OpenSlide with libtiff 4.5 fails
/// unless a tile's bytes are a multiple of 1024.
const TILE_SIDE_UNIT: u64 = 32;
/// Room for a directory, apart from its list of SubIFDs.
const DIRECTORY_BYTES: u64 = 416;
const REDUCED_RESOLUTION: u64 = 1;
const SIZE_ENTRY: u64 = 4;
const OFFSET_ENTRY: u64 = 8;

fn measure(contents: &Contents) -> Result<u64> {
    if ome_xml::pixel_type(contents.dtype).is_none() {
        return contents.refuse_dtype("OME-TIFF");
    }
    let lengths = [contents.rows(), contents.columns(), contents.plane_count()];
    contents.check_lengths("OME-TIFF", &lengths, i32::MAX as u64)?;
    Ok(Plan::of(contents).len)
}

/// No longer than the plane, where that is possible: with Debian's libtiff, OpenSlide misplaces the
/// pixels of a tile that is larger than its image.
fn tile_side(plane_side: u64) -> u64 {
    (plane_side - plane_side % TILE_SIDE_UNIT).clamp(TILE_SIDE_UNIT, TILE_SIDE)
}

/// Where one level's parts lie. Pairs are rows and columns.
struct Level {
    plane: [u64; 2],
    tile: [u64; 2],
    /// In one plane.
    tile_count: u64,
    tile_bytes: u64,
    directories_start: u64,
    sizes_start: u64,
    offsets_start: u64,
    tiles_start: u64,
}

struct Plan<'a> {
    contents: &'a Contents,
    /// Finest first.
    levels: Vec<Level>,
    directory_bytes: u64,
    /// `u64::MAX` if the file would be longer than that.
    len: u64,
}

impl<'a> Plan<'a> {
    fn of(contents: &'a Contents) -> Self {
        let (planes, coarser) = (contents.plane_count(), &contents.image.coarser_planes);
        let pixel_bytes = contents.samples() * contents.dtype.size() as u64;
        let directory_bytes = DIRECTORY_BYTES + OFFSET_ENTRY * coarser.len() as u64;
        // Gives the start of `count` records that follow all that was placed before.
        let place = |end: &mut u64, count: u64, size: u64| {
            let start = *end;
            *end = start.saturating_add(count.saturating_mul(size));
            start
        };
        let mut end = DESCRIPTION_START + ome_xml::room(contents);
        let mut levels = Vec::new();
        let finest = [contents.rows(), contents.columns()];
        for &plane in std::iter::once(&finest).chain(coarser) {
            let tile = plane.map(tile_side);
            levels.push(Level {
                plane,
                tile,
                tile_count: plane[0].div_ceil(tile[0]) * plane[1].div_ceil(tile[1]),
                tile_bytes: tile[0] * tile[1] * pixel_bytes,
                directories_start: place(&mut end, planes, directory_bytes),
                sizes_start: 0,
                offsets_start: 0,
                tiles_start: 0,
            });
        }
        for level in &mut levels {
            // An even count keeps the offsets that follow aligned.
            level.sizes_start = place(&mut end, level.tile_count.next_multiple_of(2), SIZE_ENTRY);
            level.offsets_start = place(&mut end, planes, level.tile_count * OFFSET_ENTRY);
        }
        end = tiff::beyond_readahead(end);
        for level in &mut levels {
            let plane_bytes = level.tile_count.saturating_mul(level.tile_bytes);
            level.tiles_start = place(&mut end, planes, plane_bytes);
        }
        Self {
            contents,
            levels,
            directory_bytes,
            len: end.saturating_add(PADDING),
        }
    }

    fn fill(&self, window: &mut Window, samples: &dyn Samples) -> Result<()> {
        let first_directory = self.levels[0].directories_start;
        let mut description = String::new();
        if window.touches(0, first_directory + self.directory_bytes) {
            description = ome_xml::describe(self.contents).unwrap_or_default();
            window.put(0, &Variant::Big.file_header(first_directory));
            window.put(DESCRIPTION_START, description.as_bytes());
        }
        let planes = self.contents.plane_count();
        for (number, level) in self.levels.iter().enumerate() {
            for plane in window.records(level.directories_start, self.directory_bytes, planes) {
                let start = self.directory_start(level, plane);
                let has_next = number == 0 && plane + 1 < planes;
                let next = if has_next {
                    start + self.directory_bytes
                } else {
                    0
                };
                let directory = self.directory(number, plane, &description);
                window.put(start, &directory.encode(start, next));
            }
            for entry in window.records(level.sizes_start, SIZE_ENTRY, level.tile_count) {
                let size = level.tile_bytes as u32;
                window.put(level.sizes_start + entry * SIZE_ENTRY, &size.to_le_bytes());
            }
            // Tiles are numbered through all planes of the level.
            let tiles = planes * level.tile_count;
            for tile in window.records(level.offsets_start, OFFSET_ENTRY, tiles) {
                let offset = level.tiles_start + tile * level.tile_bytes;
                window.put(
                    level.offsets_start + tile * OFFSET_ENTRY,
                    &offset.to_le_bytes(),
                );
            }
            for tile in window.records(level.tiles_start, level.tile_bytes, tiles) {
                self.fill_tile(window, number, tile, samples)?;
            }
        }
        Ok(())
    }

    fn directory_start(&self, level: &Level, plane: u64) -> u64 {
        level.directories_start + plane * self.directory_bytes
    }

    fn directory(&self, level_number: usize, plane: u64, description: &str) -> Directory {
        let level = &self.levels[level_number];
        let mut directory = Directory::of_plane(Variant::Big, self.contents, level.plane);
        directory.use_centimetres(self.contents, level.plane);
        directory.add(tag::TILE_LENGTH, FieldType::Long, [level.tile[0]]);
        directory.add(tag::TILE_WIDTH, FieldType::Long, [level.tile[1]]);
        let (count, first_tile) = (level.tile_count, plane * level.tile_count);
        // A list that fits into its field has to lie there, and not in the table.
        if count <= 2 {
            let offset = |tile| level.tiles_start + (first_tile + tile) * level.tile_bytes;
            directory.add(tag::TILE_OFFSETS, FieldType::Long8, (0..count).map(offset));
            let sizes = (0..count).map(|_| level.tile_bytes);
            directory.add(tag::TILE_BYTE_COUNTS, FieldType::Long, sizes);
        } else {
            let offsets_start = level.offsets_start + first_tile * OFFSET_ENTRY;
            directory.point_to(tag::TILE_OFFSETS, FieldType::Long8, count, offsets_start);
            directory.point_to(
                tag::TILE_BYTE_COUNTS,
                FieldType::Long,
                count,
                level.sizes_start,
            );
        }
        if level_number > 0 {
            directory.add(tag::SUBFILE_TYPE, FieldType::Long, [REDUCED_RESOLUTION]);
            return directory;
        }
        if self.levels.len() > 1 {
            let coarser = self.levels[1..].iter();
            let starts = coarser.map(|level| self.directory_start(level, plane));
            directory.add(tag::SUB_IFDS, FieldType::Long8, starts);
        }
        if plane == 0 {
            directory.point_to_description(description);
        }
        directory
    }

    /// Reads the rows of a tile that the window touches. What lies past the plane's edge stays zero.
    fn fill_tile(
        &self,
        window: &mut Window,
        level_number: usize,
        tile: u64,
        samples: &dyn Samples,
    ) -> Result<()> {
        let level = &self.levels[level_number];
        let (plane, in_plane) = (tile / level.tile_count, tile % level.tile_count);
        let across = level.plane[1].div_ceil(level.tile[1]);
        let top = in_plane / across * level.tile[0];
        let left = in_plane % across * level.tile[1];
        let height = level.tile[0].min(level.plane[0] - top);
        let width = level.tile[1].min(level.plane[1] - left);
        let start = level.tiles_start + tile * level.tile_bytes;
        let stride = level.tile_bytes / level.tile[0];
        let rows = window.records(start, stride, height);
        if rows.is_empty() {
            return Ok(());
        }
        let region = self.region(
            plane,
            [top + rows.start..top + rows.end, left..left + width],
        );
        let (start, row_count) = (start + rows.start * stride, rows.end - rows.start);
        if width == level.tile[1]
            && let Some(out) = window.get_mut(start, row_count * stride)
        {
            return samples.read_tile(level_number, &region, out);
        }
        let row_bytes = stride / level.tile[1] * width;
        let mut pixels = vec![0; (row_count * row_bytes) as usize];
        samples.read_tile(level_number, &region, &mut pixels)?;
        for (row, pixels) in (0..).zip(pixels.chunks(row_bytes as usize)) {
            window.put(start + row * stride, pixels);
        }
        Ok(())
    }

    /// The box of the file that is some rows and columns of a plane.
    fn region(&self, plane: u64, [rows, columns]: [Range<u64>; 2]) -> Region {
        let (contents, roles) = (self.contents, &self.contents.roles);
        let in_plane = [
            roles.rows.map(|_| rows),
            roles.columns.map(|_| columns),
            roles.samples.map(|_| 0..contents.samples()),
        ];
        let in_plane: Vec<_> = in_plane.into_iter().flatten().collect();
        let shape = contents.file_shape();
        let position = Region::whole(&shape[..shape.len() - in_plane.len()]).nth(plane);
        Region::from_ranges(position.into_iter().map(|at| at..at + 1).chain(in_plane))
    }
}
