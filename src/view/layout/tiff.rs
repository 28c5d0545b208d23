//! Uncompressed TIFF: the description, then directories of one size, then the planes back to back.
//!
//! ImageJ ignores all directories but the first and assumes that there are no gaps between planes.

mod description;

use super::{Contents, Layout, copy_overlap};
use crate::error::{Result, fail};
use crate::index::Dtype;

const DESCRIPTION_START: u64 = 16;
const DIRECTORIES_START: u64 = 2048;
/// Room for a directory and its values, apart from the two lists of strips.
const DIRECTORY_BYTES: u64 = 384;
/// libtiff maps the file, and the kernel reads this much around a mapped page.
const READAHEAD: u64 = 128 << 10;
const STRIP_BYTES: u64 = 512 << 10;
const MAX_STRIPS: u64 = 1024;

/// A field type's code and size.
type FieldType = (u16, usize);
const ASCII: FieldType = (2, 1);
const SHORT: FieldType = (3, 2);
const LONG: FieldType = (4, 4);
const RATIONAL: FieldType = (5, 8);
const LONG8: FieldType = (16, 8);

/// Where everything lies.
struct Plan {
    big: bool,
    directories: u64,
    plane_bytes: u64,
    strip_rows: u64,
    strips: u64,
}

impl Plan {
    fn of(contents: &Contents) -> Self {
        let (planes, rows) = (contents.plane_count(), contents.length(contents.roles.rows));
        let plane_bytes = contents.voxel_bytes / planes;
        // libtiff reads a lone strip in 8 KiB pieces, so there are two at least.
        let strip_rows = rows.div_ceil(plane_bytes.div_ceil(STRIP_BYTES).clamp(2, MAX_STRIPS));
        let classic = Self {
            big: false,
            directories: planes,
            plane_bytes,
            strip_rows,
            strips: rows.div_ceil(strip_rows),
        };
        match contents.layout {
            _ if classic.header_bytes().saturating_add(contents.voxel_bytes) <= u32::MAX.into() => {
                classic
            }
            Layout::ImageJTif => Self {
                directories: 1,
                ..classic
            },
            _ => Self {
                big: true,
                ..classic
            },
        }
    }

    fn offset_type(&self) -> FieldType {
        if self.big { LONG8 } else { LONG }
    }

    fn directory_bytes(&self) -> u64 {
        DIRECTORY_BYTES + 2 * self.strips * self.offset_type().1 as u64
    }

    fn directory_start(&self, number: u64) -> u64 {
        number
            .saturating_mul(self.directory_bytes())
            .saturating_add(DIRECTORIES_START)
    }

    fn header_bytes(&self) -> u64 {
        let end = self.directory_start(self.directories);
        // Once a walk through the directories leaves the first 16 KiB, the kernel runs up to two windows ahead.
        let gap = if end <= READAHEAD / 8 {
            0
        } else {
            2 * READAHEAD
        };
        end.saturating_add(gap)
            .checked_next_multiple_of(READAHEAD)
            .unwrap_or(u64::MAX)
    }
}

pub(super) fn measure(contents: &Contents) -> Result<u64> {
    let (rows, columns) = (
        contents.length(contents.roles.rows),
        contents.length(contents.roles.columns),
    );
    contents.check_length("TIFF", rows.max(columns), u32::MAX.into())?;
    let plan = Plan::of(contents);
    if contents.layout == Layout::ImageJTif {
        if !matches!(
            contents.dtype,
            Dtype::U8 | Dtype::U16 | Dtype::I16 | Dtype::F32
        ) {
            return contents.refuse_dtype("ImageJ");
        }
        if contents.image.rgb && contents.dtype != Dtype::U8 {
            fail!(
                Unsupported,
                "ImageJ's colour is uint8, not {}; leave rgb out of the view",
                contents.dtype
            );
        }
        if plan.plane_bytes.max(contents.plane_count()) > i32::MAX as u64 {
            fail!(
                Unsupported,
                "ImageJ takes up to 2^31 planes of up to 2 GiB each; crop the view"
            );
        }
    }
    Ok(plan.header_bytes())
}

pub(super) fn read_header(contents: &Contents, offset: u64, out: &mut [u8]) {
    let plan = Plan::of(contents);
    let magic: &[u8] = if plan.big {
        b"II+\0\x08\0\0\0"
    } else {
        b"II*\0"
    };
    copy_overlap(
        &[magic, &DIRECTORIES_START.to_le_bytes()].concat(),
        0,
        out,
        offset,
    );
    let mut text = if plan.big {
        description::ome(contents)
    } else {
        description::imagej(contents)
    };
    text.push('\0');
    copy_overlap(text.as_bytes(), DESCRIPTION_START, out, offset);
    let resolution = description::resolution(contents);
    let first = offset.saturating_sub(DIRECTORIES_START) / plan.directory_bytes();
    let end = (offset + out.len() as u64)
        .saturating_sub(DIRECTORIES_START)
        .div_ceil(plan.directory_bytes());
    for number in first..end.min(plan.directories) {
        let directory = directory(contents, &plan, number, text.len() as u64, resolution);
        copy_overlap(&directory, plan.directory_start(number), out, offset);
    }
}

fn directory(
    contents: &Contents,
    plan: &Plan,
    number: u64,
    text_bytes: u64,
    resolution: [u64; 2],
) -> Vec<u8> {
    let roles = &contents.roles;
    let (rows, samples) = (contents.length(roles.rows), contents.length(roles.samples));
    let strip_bytes = plan.plane_bytes / rows * plan.strip_rows;
    let strip_starts = (0..plan.strips).map(|strip| strip * strip_bytes);
    let plane_start = plan.header_bytes() + number * plan.plane_bytes;
    let sample_format = match contents.dtype.kind() {
        'i' => 2,
        'f' => 3,
        'c' => 6,
        _ => 1,
    };
    let mut fields = vec![
        (256, LONG, vec![contents.length(roles.columns)]),
        (257, LONG, vec![rows]),
        (
            258,
            SHORT,
            vec![8 * contents.dtype.size() as u64; samples as usize],
        ),
        (259, SHORT, vec![1]),                          // no compression
        (262, SHORT, vec![1 + u64::from(samples > 1)]), // black is zero, or RGB
        (270, ASCII, vec![DESCRIPTION_START]),
        (
            273,
            plan.offset_type(),
            strip_starts
                .clone()
                .map(|start| plane_start + start)
                .collect(),
        ),
        (277, SHORT, vec![samples]),
        (278, LONG, vec![plan.strip_rows]),
        (
            279,
            plan.offset_type(),
            strip_starts
                .map(|start| strip_bytes.min(plan.plane_bytes - start))
                .collect(),
        ),
        (282, RATIONAL, vec![resolution[0]]),
        (283, RATIONAL, vec![resolution[1]]),
        (284, SHORT, vec![1]), // samples are interleaved
        (296, SHORT, vec![1]), // the description names the unit
        (338, SHORT, vec![2]), // the fourth sample is alpha
        (339, SHORT, vec![sample_format; samples as usize]),
    ];
    fields.retain(|(tag, ..)| (*tag != 270 || number == 0) && (*tag != 338 || samples == 4));

    let word = plan.offset_type().1;
    let push =
        |bytes: &mut Vec<u8>, value: u64, size: usize| bytes.extend(&value.to_le_bytes()[..size]);
    let (mut bytes, mut overflow) = (Vec::new(), Vec::new());
    push(
        &mut bytes,
        fields.len() as u64,
        if plan.big { 8 } else { 2 },
    );
    let overflow_start =
        plan.directory_start(number) + (bytes.len() + fields.len() * (4 + 2 * word) + word) as u64;
    for (tag, (code, size), values) in fields {
        push(&mut bytes, tag, 2);
        push(&mut bytes, code.into(), 2);
        if (code, size) == ASCII {
            push(&mut bytes, text_bytes, word);
            push(&mut bytes, values[0], word);
            continue;
        }
        push(&mut bytes, values.len() as u64, word);
        let end = bytes.len() + word;
        let place = if values.len() * size <= word {
            &mut bytes
        } else {
            push(&mut bytes, overflow_start + overflow.len() as u64, word);
            &mut overflow
        };
        values
            .into_iter()
            .for_each(|value| push(place, value, size));
        bytes.resize(end, 0);
    }
    push(
        &mut bytes,
        if number + 1 < plan.directories {
            plan.directory_start(number + 1)
        } else {
            0
        },
        word,
    );
    bytes.extend(overflow);
    bytes
}
