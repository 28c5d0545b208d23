//! Any bytes as an image file, through every way in which one is read.

use std::io::Cursor;
use std::path::Path;
use std::sync::Arc;

use super::reader::Reader;
use super::{ByteSource, Decoder, FileKind, ImageFile, Linked, Options, PageIndex, Tiles, peek};
use crate::error::Result;
use crate::index::{Grid, element_count};

/// Larger images are parsed, and not decoded.
const MAX_DECODED_BYTES: u64 = 1 << 20;
/// What follows it stands for any file that the first part names.
const SEPARATOR: &[u8] = b"\n--linked--\n";

struct Memory {
    bytes: Vec<u8>,
    linked: Option<Linked>,
    page_index: PageIndex,
}

impl Memory {
    fn new(bytes: &[u8], linked: Option<Linked>) -> Self {
        Self {
            bytes: bytes.to_vec(),
            linked,
            page_index: PageIndex::default(),
        }
    }
}

impl ByteSource for Memory {
    /// With this ending, a file of any kind may be gzipped.
    fn name(&self) -> &str {
        "image.gz"
    }

    fn len(&self) -> Option<u64> {
        Some(self.bytes.len() as u64)
    }

    fn read_some(&self, offset: u64, out: &mut [u8]) -> Result<usize> {
        let rest = self.bytes.get(offset as usize..).unwrap_or_default();
        let count = rest.len().min(out.len());
        out[..count].copy_from_slice(&rest[..count]);
        Ok(count)
    }

    fn linked(&self, _name: &str) -> Result<Option<Linked>> {
        Ok(self.linked.clone())
    }

    fn page_index(&self) -> &PageIndex {
        &self.page_index
    }
}

fn with_linked_file(data: &[u8]) -> Memory {
    let separator = data.windows(SEPARATOR.len()).position(|at| at == SEPARATOR);
    let (own, linked) = match separator {
        Some(at) => (&data[..at], &data[at + SEPARATOR.len()..]),
        None => (data, data),
    };
    Memory::new(own, Some(Arc::new(Memory::new(linked, None))))
}

/// Errors are expected. Panics are not.
pub(crate) fn fuzz(data: &[u8]) {
    super::identify("file", data);
    super::awaits_page(Cursor::new(data));
    let file = with_linked_file(data);
    for kind in FileKind::ALL {
        let _ = as_save(kind, &file.bytes);
        let _ = as_import(kind, &file);
        let _ = as_source(kind, &file);
    }
}

fn as_save(kind: FileKind, data: &[u8]) -> Result<()> {
    peek(kind, &data[..data.len() / 2])?;
    let last = Decoder::image_count(kind, Cursor::new(data))? - 1;
    let mut decoder = Decoder::open_image(kind, Cursor::new(data), last)?;
    let bytes = decoder.header().bytes();
    if bytes <= MAX_DECODED_BYTES {
        let mut streamed = 0;
        decoder.stream(&mut |piece| {
            streamed += piece.len() as u64;
            Ok(())
        })?;
        assert_eq!(streamed, bytes);
    }
    Ok(())
}

fn as_import(kind: FileKind, file: &Memory) -> Result<()> {
    let options = Options {
        follows_sets: true,
        ..Options::OWN_PAGES
    };
    // Small streams stay in memory, and larger ones fail for lack of this folder.
    let mut reader = Reader::open(kind, file, None, options, Some(Path::new("/nonexistent")))?;
    reader.check(file)?;
    let header = reader.header();
    if header.bytes() <= MAX_DECODED_BYTES {
        let samples = header.plane_bytes() as usize / header.dtype.size();
        let mut values = vec![0; samples * header.value_dtype().size()];
        let last = header.plane_count() - 1;
        header.read_values(&mut values, |out| reader.read_plane(file, last, out))?;
    }
    Ok(())
}

fn as_source(kind: FileKind, file: &Memory) -> Result<()> {
    let options = Options {
        follows_sets: true,
        pages_to_scan: 2,
    };
    let images = ImageFile::parse(kind, file, options)?;
    for level in images.levels(file, images.image_count() - 1)? {
        let tiles = Tiles::new(level, file)?;
        let header = tiles.header();
        let cells = Grid::new(&header.shape, &tiles.tile_shape).cells();
        let count = element_count(&tiles.tile_shape).unwrap_or(u64::MAX);
        let bytes = count.saturating_mul(header.value_dtype().size() as u64);
        for tile in [cells.nth(0), cells.nth(cells.count() - 1)] {
            let name = tiles.file_of(&tile)?;
            super::source::with_file(file, name.as_deref(), |file| {
                let mut located = tiles.locate(file, std::slice::from_ref(&tile))?;
                if let Some(range) = located.ranges.swap_remove(0)?
                    && bytes <= MAX_DECODED_BYTES
                {
                    let own = file.bytes(range.start, range.end - range.start)?;
                    let encoded = [located.prefix, own].concat();
                    tiles.decode(&tile, &encoded, &mut vec![0; bytes as usize])?;
                }
                Ok(())
            })?;
        }
    }
    Ok(())
}

/// A seed that is refused would leave the rest of its parser untried.
#[test]
fn every_seed_is_read() {
    let folder = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/fuzz/seeds/images");
    for entry in std::fs::read_dir(folder).unwrap() {
        let path = entry.unwrap().path();
        // Inputs that once failed are named without an ending.
        let Some(kind) = FileKind::of_name(&path.to_string_lossy()) else {
            continue;
        };
        let file = with_linked_file(&std::fs::read(&path).unwrap());
        if let (Err(imported), Err(mounted)) = (as_import(kind, &file), as_source(kind, &file)) {
            panic!("{}: {imported}; {mounted}", path.display());
        }
    }
}
