//! Uncompressed TIFF in strips: the description, then directories of one size, then the planes.
//!
//! ImageJ ignores all directories but the first and assumes that there are no gaps between planes.
//! It cannot read BigTIFF, so past 4 GiB there are two layouts: a BigTIFF that OME-XML describes,
//! and a classic TIFF with a single directory, which only ImageJ and tifffile understand.

pub(super) mod directory;
mod imagej;
pub(super) mod ome_xml;

use super::bytes::Window;
use super::save::{Pages, Parsed};
use super::{Body, Contents, Layout, Names, Roles, SaveRules, bool_as_uint8};
use crate::error::{Result, fail};
use crate::image::FileKind;
use crate::index::Dtype;
use directory::{Directory, FieldType, Variant, tag};

const STRIPS: Layout = Layout {
    extension: "tif",
    names: Names::VolumeAndSlices { term: "tif" },
    is_in_menu: true,
    holds_levels: false,
    may_be_empty: false,
    order,
    dtype: bool_as_uint8,
    body: Body::Plain,
    measure: |contents| {
        check_size(contents)?;
        Ok(Plan::for_any_reader(contents).header_bytes())
    },
    compute: |contents, offset, out, _| {
        Plan::for_any_reader(contents).fill(&mut Window::new(offset, out));
        Ok(())
    },
    saves: SAVES,
};

pub(super) static TIFF: Layout = STRIPS;

pub(super) static IMAGEJ_TIFF: Layout = Layout {
    extension: "imagej.tif",
    names: Names::Volume,
    is_in_menu: false,
    measure: |contents| {
        check_size(contents)?;
        check_imagej_can_read(contents)?;
        Ok(Plan::for_imagej(contents).header_bytes())
    },
    compute: |contents, offset, out, _| {
        Plan::for_imagej(contents).fill(&mut Window::new(offset, out));
        Ok(())
    },
    ..STRIPS
};

pub(super) const SAVES: SaveRules = SaveRules::Parsed(Parsed {
    kind: FileKind::Tiff,
    pages: Pages::Hyperstack,
    world_axes: None,
});

pub(super) const DESCRIPTION_START: u64 = 16;
/// ImageJ's description ends before this, and its channel metadata begins here.
const METADATA_START: u64 = 2048;
/// Room for a directory and its values, apart from the two lists of strips.
const DIRECTORY_BYTES: u64 = 384;
/// libtiff maps the file, and the kernel reads this much around a mapped page.
const READAHEAD: u64 = 128 << 10;
const STRIP_BYTES: u64 = 512 << 10;
const MAX_STRIPS: u64 = 1024;

/// ImageJ's order of pages: channels fastest, then depth, then time.
pub(super) fn order(roles: &Roles) -> Vec<usize> {
    roles.frames_then(&[
        roles.depth,
        roles.channel,
        roles.rows,
        roles.columns,
        roles.samples,
    ])
}

/// Where the voxels start if the directories end at `end`: so far on that a program which reads
/// only the directories makes the kernel ask for no voxel.
pub(super) fn beyond_readahead(end: u64) -> u64 {
    // Once a walk through the directories leaves the first 16 KiB, the kernel runs up to two
    // windows ahead.
    let gap = if end <= READAHEAD / 8 {
        0
    } else {
        2 * READAHEAD
    };
    let start = end.saturating_add(gap).checked_next_multiple_of(READAHEAD);
    start.unwrap_or(u64::MAX)
}

fn check_size(contents: &Contents) -> Result<()> {
    contents.check_lengths(
        "TIFF",
        &[contents.rows(), contents.columns()],
        u32::MAX.into(),
    )
}

fn check_imagej_can_read(contents: &Contents) -> Result<()> {
    let dtype = contents.dtype;
    if !matches!(dtype, Dtype::U8 | Dtype::U16 | Dtype::I16 | Dtype::F32) {
        return contents.refuse_dtype("ImageJ");
    }
    if contents.image.rgb && dtype != Dtype::U8 {
        fail!(
            Unsupported,
            "ImageJ's colour is uint8, not {dtype}; leave rgb out of the view"
        );
    }
    let planes = contents.plane_count();
    if planes.max(contents.voxel_bytes / planes) > i32::MAX as u64 {
        fail!(
            Unsupported,
            "ImageJ takes up to 2^31 planes of up to 2 GiB each; crop the view"
        );
    }
    Ok(())
}

/// Where everything lies.
struct Plan<'a> {
    contents: &'a Contents,
    variant: Variant,
    /// Only in a classic TIFF.
    metadata: Option<imagej::Metadata>,
    directories_start: u64,
    directory_count: u64,
    plane_bytes: u64,
    strip_rows: u64,
}

impl<'a> Plan<'a> {
    fn classic(contents: &'a Contents) -> Self {
        let plane_bytes = contents.voxel_bytes / contents.plane_count();
        // libtiff reads a lone strip in 8 KiB pieces, so there are two at least.
        let strips = plane_bytes.div_ceil(STRIP_BYTES).clamp(2, MAX_STRIPS);
        let metadata = imagej::Metadata::of(contents);
        let metadata_bytes = metadata.as_ref().map_or(0, imagej::Metadata::len);
        Self {
            contents,
            variant: Variant::Classic,
            metadata,
            directories_start: (METADATA_START + metadata_bytes).next_multiple_of(8),
            directory_count: contents.plane_count(),
            plane_bytes,
            strip_rows: contents.rows().div_ceil(strips),
        }
    }

    fn fits_4_gib(&self) -> bool {
        self.header_bytes()
            .saturating_add(self.contents.voxel_bytes)
            <= u32::MAX.into()
    }

    fn for_any_reader(contents: &'a Contents) -> Self {
        let mut plan = Self::classic(contents);
        if !plan.fits_4_gib() {
            (plan.variant, plan.metadata) = (Variant::Big, None);
            plan.directories_start = DESCRIPTION_START + ome_xml::room(contents);
        }
        plan
    }

    fn for_imagej(contents: &'a Contents) -> Self {
        let mut plan = Self::classic(contents);
        if !plan.fits_4_gib() {
            plan.directory_count = 1;
        }
        plan
    }

    fn strip_count(&self) -> u64 {
        self.contents.rows().div_ceil(self.strip_rows)
    }

    fn directory_bytes(&self) -> u64 {
        DIRECTORY_BYTES + 2 * self.strip_count() * self.variant.offset_type().size()
    }

    fn directory_start(&self, number: u64) -> u64 {
        let before = number.saturating_mul(self.directory_bytes());
        before.saturating_add(self.directories_start)
    }

    fn header_bytes(&self) -> u64 {
        beyond_readahead(self.directory_start(self.directory_count))
    }

    fn description(&self) -> String {
        let contents = self.contents;
        match self.variant {
            Variant::Classic => imagej::description(contents),
            // OME lacks some types. tifffile reads the shape from this instead.
            Variant::Big => ome_xml::describe(contents)
                .unwrap_or_else(|| format!("{{\"shape\": {:?}}}", contents.file_shape())),
        }
    }

    fn fill(&self, window: &mut Window) {
        window.put(0, &self.variant.file_header(self.directories_start));
        let (size, count) = (self.directory_bytes(), self.directory_count);
        let mut description = String::new();
        if window.touches(0, self.directory_start(1)) {
            description = self.description();
            window.put(DESCRIPTION_START, description.as_bytes());
            if let Some(metadata) = &self.metadata {
                window.put(METADATA_START, &metadata.bytes());
            }
        }
        for number in window.records(self.directories_start, size, count) {
            let start = self.directory_start(number);
            let next = if number + 1 < count { start + size } else { 0 };
            window.put(
                start,
                &self.directory(number, &description).encode(start, next),
            );
        }
    }

    fn directory(&self, number: u64, description: &str) -> Directory {
        let contents = self.contents;
        let strip_bytes = self.plane_bytes / contents.rows() * self.strip_rows;
        let plane_start = self.header_bytes() + number * self.plane_bytes;
        let starts = (0..self.strip_count()).map(|strip| strip * strip_bytes);
        let offsets = starts.clone().map(|start| plane_start + start);
        let lengths = starts.map(|start| strip_bytes.min(self.plane_bytes - start));

        let plane = [contents.rows(), contents.columns()];
        let mut directory = Directory::of_plane(self.variant, contents, plane);
        directory.add(tag::ROWS_PER_STRIP, FieldType::Long, [self.strip_rows]);
        directory.add(tag::STRIP_OFFSETS, self.variant.offset_type(), offsets);
        directory.add(tag::STRIP_BYTE_COUNTS, self.variant.offset_type(), lengths);
        if number == 0 {
            directory.point_to_description(description);
            if let Some(metadata) = &self.metadata {
                metadata.add_fields(&mut directory, METADATA_START);
            }
        }
        directory
    }
}
