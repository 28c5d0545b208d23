//! PNG, with its rows stored uncompressed.
//!
//! The file is a signature and blocks that PNG calls chunks: the header, image data that holds only
//! empty deflate blocks, the rows in frames, the checksum of all rows, a private block, and the end.
//! The empty data and the private block are padding. They keep a look at either end of the file
//! away from the voxels, and above all from that checksum, which needs the whole image.

use std::sync::LazyLock;

use super::bytes::Window;
use super::frames::{Frames, stored_block_head};
use super::save::{Pages, Parsed};
use super::{Body, Contents, Layout, Names, PADDING, Roles, Samples, SaveRules, bool_as_uint8};
use crate::error::{Result, fail};
use crate::image::FileKind;
use crate::index::Dtype;
use crate::limits::MAX_CHUNK_BYTES;

pub(super) static PNG: Layout = Layout {
    extension: "png",
    // People write previews such as `z0007.png` beside a slice, and must not replace it that way.
    names: Names::SlicesUnder { term: "png" },
    is_in_menu: false,
    holds_levels: false,
    may_be_empty: false,
    order: Roles::unchanged,
    dtype: bool_as_uint8,
    body: Body::Computed,
    measure,
    compute,
    saves: SaveRules::Parsed(Parsed {
        kind: FileKind::Png,
        pages: Pages::Shaped,
        world_axes: None,
    }),
};

const SIGNATURE: &[u8] = b"\x89PNG\r\n\x1a\n";
/// A block's length and type before its content, and its CRC after.
const BLOCK_FRAMING: u64 = 12;
const HEADER_END: u64 = SIGNATURE.len() as u64 + BLOCK_FRAMING + 13;
/// The last deflate block, which is empty, and the Adler-32 of the rows.
const CHECKSUM_BLOCK: u64 = BLOCK_FRAMING + 5 + 4;
const CHECKED_AT_A_TIME: u64 = 1 << 20;
// The colour types.
const GREY: u8 = 0;
const RGB: u8 = 2;
const RGB_AND_ALPHA: u8 = 6;

static LEADING_PADDING: LazyLock<Vec<u8>> = LazyLock::new(|| {
    let zlib_header = [0x78, 0x01];
    let empty_blocks = stored_block_head(0, false).repeat(PADDING as usize / 5);
    block(b"IDAT", &[&zlib_header[..], &empty_blocks].concat())
});

static ENDING: LazyLock<Vec<u8>> = LazyLock::new(|| {
    // The letters' cases make this a private block that readers skip and editors drop.
    let padding = block(b"slPD", &vec![0; PADDING as usize]);
    [padding, block(b"IEND", &[])].concat()
});

fn block(kind: &[u8; 4], content: &[u8]) -> Vec<u8> {
    let length = (content.len() as u32).to_be_bytes();
    [&length[..], kind, content, &crc(kind, content)].concat()
}

fn crc(first: &[u8], rest: &[u8]) -> [u8; 4] {
    let mut crc = crc32fast::Hasher::new();
    crc.update(first);
    crc.update(rest);
    crc.finalize().to_be_bytes()
}

fn row_bytes(contents: &Contents) -> u64 {
    contents.voxel_bytes / contents.rows()
}

/// Each row follows one byte, 0, which says that it is not filtered.
fn rows(contents: &Contents) -> Frames<13, 4> {
    Frames {
        start: HEADER_END + LEADING_PADDING.len() as u64,
        stream_len: contents.voxel_bytes + contents.rows(),
        head: |len| {
            let mut head = [0; 13];
            head[..4].copy_from_slice(&(u32::from(len) + 5).to_be_bytes());
            head[4..8].copy_from_slice(b"IDAT");
            head[8..].copy_from_slice(&stored_block_head(len, false));
            head
        },
        tail: |head, payload| crc(&head[4..], payload),
    }
}

fn measure(contents: &Contents) -> Result<u64> {
    if !matches!(contents.dtype, Dtype::U8 | Dtype::U16) {
        fail!(
            Unsupported,
            "PNG cannot hold {}; add as_uint8 or as_uint16 to the view, or use .npy",
            contents.dtype
        );
    }
    if contents.plane_count() > 1 {
        fail!(
            Unsupported,
            "PNG holds one plane; use tiles that are one voxel deep and have one channel, or use \
             .tif"
        );
    }
    if contents.voxel_bytes >= MAX_CHUNK_BYTES {
        fail!(
            Unsupported,
            "a PNG is read whole, and this one would take 2 GiB or more; crop the view, or use ome"
        );
    }
    Ok(rows(contents).end() + CHECKSUM_BLOCK + ENDING.len() as u64)
}

fn compute(contents: &Contents, offset: u64, out: &mut [u8], samples: &dyn Samples) -> Result<()> {
    let (mut window, rows) = (Window::new(offset, out), rows(contents));
    window.put(0, &[SIGNATURE, &header(contents)].concat());
    window.put(HEADER_END, &LEADING_PADDING);
    rows.fill(&mut window, |offset, out| {
        read_rows(contents, offset, out, samples)
    })?;
    if window.touches(rows.end(), CHECKSUM_BLOCK) {
        let mut adler = simd_adler32::Adler32::new();
        for start in (0..rows.stream_len).step_by(CHECKED_AT_A_TIME as usize) {
            let mut part = vec![0; CHECKED_AT_A_TIME.min(rows.stream_len - start) as usize];
            read_rows(contents, start, &mut part, samples)?;
            adler.write(&part);
        }
        let content = [
            &stored_block_head(0, true)[..],
            &adler.finish().to_be_bytes(),
        ]
        .concat();
        window.put(rows.end(), &block(b"IDAT", &content));
    }
    window.put(rows.end() + CHECKSUM_BLOCK, &ENDING);
    Ok(())
}

fn header(contents: &Contents) -> Vec<u8> {
    let size = [contents.columns(), contents.rows()].map(|len| (len as u32).to_be_bytes());
    let colour_type = if !contents.image.rgb {
        GREY
    } else if contents.samples() == 3 {
        RGB
    } else {
        RGB_AND_ALPHA
    };
    // The three zeros are the only compression and filter methods, and no interlacing.
    let form = [8 * contents.dtype.size() as u8, colour_type, 0, 0, 0];
    block(b"IHDR", &[size.as_flattened(), &form].concat())
}

/// A range of the rows with their filter bytes, in big-endian order. `out` arrives zeroed.
fn read_rows(
    contents: &Contents,
    offset: u64,
    out: &mut [u8],
    samples: &dyn Samples,
) -> Result<()> {
    let (row_bytes, size) = (row_bytes(contents), contents.dtype.size() as u64);
    let voxel_bytes_before = |offset: u64| offset - offset.div_ceil(row_bytes + 1);
    let start = voxel_bytes_before(offset) / size * size;
    let end = voxel_bytes_before(offset + out.len() as u64).next_multiple_of(size);
    let mut voxels = vec![0; (end - start) as usize];
    samples.read_bytes(start, &mut voxels)?;
    contents.dtype.swap_bytes(&mut voxels);

    let (mut window, mut at) = (Window::new(offset, out), start);
    while at < end {
        let row = at / row_bytes;
        let row_end = end.min((row + 1) * row_bytes);
        window.put(
            at + row + 1,
            &voxels[(at - start) as usize..(row_end - start) as usize],
        );
        at = row_end;
    }
    Ok(())
}
