//! One WKW file: a header, a table of block ends if it is compressed, and all blocks in Morton order.

use std::collections::BTreeMap;
use std::io::SeekFrom;
use std::ops::Range;

use bytes::{Buf, Bytes};

use crate::error::{IoContext, Result, fail};
use crate::format::compression::Compression;
use crate::format::ranges::Object;
use crate::index::Dtype;
use crate::storage::ObjectWriter;

pub(super) const HEADER_BYTES: u64 = 16;
const MAGIC: &[u8] = b"WKW\x01";
/// By their number in the header, from 1.
const DTYPES: [Dtype; 10] = {
    use Dtype::*;
    [U8, U16, U32, U64, F32, F64, I8, I16, I32, I64]
};
/// How much of a raw cube is read at once, and the unit in which it is left sparse.
const PIECE_BYTES: u64 = 1 << 20;
static ZERO_PAGE: [u8; 4096] = [0; 4096];

#[derive(Clone, Copy, PartialEq)]
pub(super) enum BlockType {
    Raw = 1,
    Lz4,
    Lz4Hc,
}

impl BlockType {
    pub(super) fn name(self) -> &'static str {
        ["raw", "lz4", "lz4hc"][self as usize - 1]
    }
}

#[derive(Clone, Copy, PartialEq)]
pub(super) struct Header {
    /// A block's side is 2 to this power in voxels, and a cube's 2 to the next in blocks.
    pub(super) block_bits: u32,
    pub(super) cube_bits: u32,
    pub(super) block_type: BlockType,
    pub(super) dtype: Dtype,
    pub(super) channels: usize,
}

impl Header {
    pub(super) fn parse(bytes: &[u8]) -> Result<Self> {
        if let [b'W', b'K', b'W', version @ 2..=u8::MAX, ..] = bytes {
            fail!(
                Unsupported,
                "it is WKW version {version}, and slicefs reads version 1; restore or convert it"
            );
        }
        let Some(&[sides, block_type, dtype, voxel_bytes, ..]) = bytes.strip_prefix(MAGIC) else {
            fail!(
                Corrupt,
                "it does not start with a WKW header of version 1; restore it"
            );
        };
        let Some(&block_type) = [BlockType::Raw, BlockType::Lz4, BlockType::Lz4Hc]
            .get(usize::from(block_type).wrapping_sub(1))
        else {
            fail!(
                Corrupt,
                "its header gives the unknown block type {block_type}; restore it"
            );
        };
        let Some(&dtype) = DTYPES.get(usize::from(dtype).wrapping_sub(1)) else {
            fail!(
                Corrupt,
                "its header gives the unknown voxel type {dtype}; restore it"
            );
        };
        let channels = usize::from(voxel_bytes) / dtype.size();
        if channels == 0 || channels * dtype.size() != usize::from(voxel_bytes) {
            fail!(
                Corrupt,
                "its header gives {voxel_bytes} bytes for a voxel of {dtype}; restore it"
            );
        }
        Ok(Self {
            block_bits: (sides & 15).into(),
            cube_bits: (sides >> 4).into(),
            block_type,
            dtype,
            channels,
        })
    }

    pub(super) fn bytes(&self) -> Vec<u8> {
        let dtype = DTYPES
            .iter()
            .take_while(|dtype| **dtype != self.dtype)
            .count()
            + 1;
        let sides = (self.cube_bits << 4 | self.block_bits) as u8;
        let fields = [
            sides,
            self.block_type as u8,
            dtype as u8,
            (self.channels * self.dtype.size()) as u8,
        ];
        [MAGIC, &fields, &self.first_block().to_le_bytes()].concat()
    }

    pub(super) fn compression(&self) -> Compression {
        if self.is_raw() {
            Compression::None
        } else {
            Compression::Lz4Block
        }
    }

    fn is_raw(&self) -> bool {
        self.block_type == BlockType::Raw
    }

    fn block_count(&self) -> u64 {
        1 << (3 * self.cube_bits)
    }

    fn block_bytes(&self) -> u64 {
        ((self.channels * self.dtype.size()) as u64) << (3 * self.block_bits)
    }

    fn first_block(&self) -> u64 {
        HEADER_BYTES
            + if self.is_raw() {
                0
            } else {
                8 * self.block_count()
            }
    }

    /// Turns a block of this header's type into one of `target`'s.
    pub(super) fn recode(&self, block: Bytes, target: &Self) -> Result<Bytes> {
        if self.is_raw() == target.is_raw() {
            return Ok(block);
        }
        let mut raw = vec![0; self.block_bytes() as usize];
        self.compression().decompress_into(&block, &mut raw)?;
        Ok(target.compression().compress(&raw)?.into())
    }
}

/// Where the blocks of one stored cube lie.
pub(super) struct Cube {
    pub(super) header: Header,
    /// For a compressed cube, where block 0 starts and then where each block ends.
    table: Bytes,
}

impl Cube {
    /// A cube may have another block type than `template`, and nothing else.
    pub(super) fn read(file: Object, template: &Header) -> Result<Self> {
        let address = || file.storage.address(file.key);
        let bytes = file.read(0..HEADER_BYTES)?;
        let header = Header::parse(&bytes).map_err(|error| error.within(address()))?;
        if (Header {
            block_type: template.block_type,
            ..header
        }) != *template
            || bytes != header.bytes()
        {
            fail!(
                Corrupt,
                "{}: its header disagrees with header.wkw or with itself; restore it",
                address()
            );
        }
        let table = if header.is_raw() {
            Bytes::new()
        } else {
            file.read(HEADER_BYTES - 8..header.first_block())?
        };
        Ok(Self { header, table })
    }

    pub(super) fn table_bytes(&self) -> usize {
        self.table.len()
    }

    pub(super) fn block(&self, file: Object, number: u64) -> Result<Range<u64>> {
        let len = self.header.block_bytes();
        if self.header.is_raw() {
            return Ok(HEADER_BYTES + number * len..HEADER_BYTES + (number + 1) * len);
        }
        let mut entries = &self.table[number as usize * 8..];
        let range = entries.get_u64_le()..entries.get_u64_le();
        // LZ4 never grows data by as much as this allows.
        if range.start < self.header.first_block()
            || range.is_empty()
            || range.end - range.start > len + len / 64 + 64
        {
            let address = file.storage.address(file.key);
            fail!(
                Corrupt,
                "{address}: its jump table puts block {number} at the bytes {range:?}; restore it"
            );
        }
        Ok(range)
    }

    /// Checks that every block but the `changed` ones can be copied.
    pub(super) fn check_kept(&self, file: Object, changed: &BTreeMap<u64, usize>) -> Result<()> {
        let mut end = 0;
        for number in (0..self.header.block_count()).filter(|number| !changed.contains_key(number))
        {
            end = end.max(self.block(file, number)?.end);
        }
        file.check_reaches(end)
    }
}

/// A new cube, made of changed blocks and those of the old one.
pub(super) struct Rebuild<'a> {
    pub(super) header: Header,
    pub(super) old: Option<(Object<'a>, &'a Cube)>,
    /// Block numbers, each with what to pass to `encoded`.
    pub(super) changed: &'a BTreeMap<u64, usize>,
    pub(super) encoded: &'a dyn Fn(usize) -> Result<Bytes>,
    pub(super) address: String,
}

impl Rebuild<'_> {
    pub(super) fn write(&self, out: &mut dyn ObjectWriter) -> Result<()> {
        out.write_all(&self.header.bytes()).at(&self.address)?;
        if self.header.is_raw() {
            self.write_raw(out)
        } else {
            self.write_compressed(out)
        }
    }

    /// The whole cube in order: a run of kept blocks, then the changed block that ends it, if any.
    fn runs(&self) -> Vec<(Range<u64>, Option<usize>)> {
        let mut runs = Vec::new();
        let mut next = 0;
        for (&number, &change) in self.changed {
            runs.push((next..number, Some(change)));
            next = number + 1;
        }
        runs.push((next..self.header.block_count(), None));
        runs
    }

    fn write_raw(&self, out: &mut dyn ObjectWriter) -> Result<()> {
        let start_of = |number: u64| HEADER_BYTES + number * self.header.block_bytes();
        let mut written = HEADER_BYTES;
        // Pages of zeros are left as holes, so that a raw cube stays sparse.
        let mut put = |start: u64, bytes: &[u8]| -> Result<()> {
            for (number, page) in bytes.chunks(ZERO_PAGE.len()).enumerate() {
                if *page == ZERO_PAGE[..page.len()] {
                    continue;
                }
                let at = start + (number * ZERO_PAGE.len()) as u64;
                if at != written {
                    out.seek(SeekFrom::Start(at)).at(&self.address)?;
                }
                out.write_all(page).at(&self.address)?;
                written = at + page.len() as u64;
            }
            Ok(())
        };
        for (kept, changed) in self.runs() {
            let end = start_of(kept.end);
            if let Some((file, _)) = self.old {
                for start in (start_of(kept.start)..end).step_by(PIECE_BYTES as usize) {
                    put(start, &file.read(start..end.min(start + PIECE_BYTES))?)?;
                }
            }
            if let Some(at) = changed {
                put(end, &(self.encoded)(at)?)?;
            }
        }
        // It has its full length even if it ends in a hole.
        let len = start_of(self.header.block_count());
        if written < len {
            out.seek(SeekFrom::Start(len - 1)).at(&self.address)?;
            out.write_all(&[0]).at(&self.address)?;
        }
        Ok(())
    }

    fn write_compressed(&self, out: &mut dyn ObjectWriter) -> Result<()> {
        let empty = match self.old {
            None => Compression::Lz4Block.compress(&vec![0; self.header.block_bytes() as usize])?,
            Some(_) => Vec::new(),
        };
        let (mut table, mut end) = (Vec::new(), self.header.first_block());
        let mut note = |len: u64| {
            end += len;
            table.extend(end.to_le_bytes());
        };
        out.seek(SeekFrom::Start(self.header.first_block()))
            .at(&self.address)?;
        for (kept, changed) in self.runs() {
            for number in kept.clone() {
                match self.old {
                    Some((file, cube)) => {
                        let range = cube.block(file, number)?;
                        note(range.end - range.start);
                    }
                    None => {
                        out.write_all(&empty).at(&self.address)?;
                        note(empty.len() as u64);
                    }
                }
            }
            if let Some((file, cube)) = self.old.filter(|_| !kept.is_empty()) {
                file.copy(
                    cube.block(file, kept.start)?.start..cube.block(file, kept.end - 1)?.end,
                    out,
                )?;
            }
            if let Some(at) = changed {
                let block = (self.encoded)(at)?;
                out.write_all(&block).at(&self.address)?;
                note(block.len() as u64);
            }
        }
        out.seek(SeekFrom::Start(HEADER_BYTES)).at(&self.address)?;
        out.write_all(&table).at(&self.address)?;
        out.seek(SeekFrom::Start(end)).at(&self.address)?;
        Ok(())
    }
}
