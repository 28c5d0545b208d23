//! Finding where a chunk is stored, in each of HDF5's six kinds of chunk index.
//!
//! A lookup reads only the nodes on the way to its chunk, so its cost does not grow with the
//! dataset. The nodes stay in the file's cache. A damaged node is an error, never an absent chunk.

use std::sync::Arc;

use rust_hdf5::format::btree_v1::ChunkBTreeV1Node;
use rust_hdf5::format::chunk_index::btree_v2::{Bt2Header, find_record};
use rust_hdf5::format::chunk_index::extensible_array::{
    EaChunkLoc, EaDblkPath, EaGeometry, EaLoc, ExtensibleArrayHeader, ExtensibleArraySuperBlock,
};
use rust_hdf5::format::chunk_index::fixed_array::FixedArrayHeader;
use rust_hdf5::format::messages::data_layout::{ChunkIndexType, SingleChunkFilter};
use rust_hdf5::format::{FormatError, FormatResult, UNDEF_ADDR};

use super::container::{Container, little_endian};
use crate::error::{Error, Result};
use crate::index::Position;

/// The signature, version and class that each block of a fixed or extensible array starts with.
const BLOCK_TAG_BYTES: u64 = 6;
const CHECKSUM_BYTES: u64 = 4;

/// The largest shape of an axis that may grow without end.
const UNLIMITED: u64 = u64::MAX;

pub(super) struct StoredChunk {
    pub(super) address: u64,
    pub(super) len: u64,
    /// Bit `n` is set if filter `n` was skipped for this chunk.
    pub(super) skipped_filters: u32,
}

pub(super) struct ChunkIndex {
    pub(super) container: Container,
    /// `None` for the version 1 B-tree, which is all that older files have.
    pub(super) kind: Option<ChunkIndexType>,
    pub(super) address: u64,
    /// Set if the dataset is one chunk, and that is filtered.
    pub(super) single: Option<SingleChunkFilter>,
    pub(super) cell: Position,
    /// What the dataset may grow to. The arrays number their chunks by it.
    pub(super) max_shape: Position,
    pub(super) chunk_bytes: u64,
}

impl ChunkIndex {
    /// `None` for a chunk that was never written.
    pub(super) fn find(&self, chunk: &[u64]) -> Result<Option<StoredChunk>> {
        if self.address == UNDEF_ADDR {
            return Ok(None);
        }
        match self.kind {
            None => self.find_in_old_tree(chunk),
            Some(ChunkIndexType::BTreeV2) => self.find_in_new_tree(chunk),
            Some(ChunkIndexType::FixedArray) => self.find_in_fixed_array(self.number_of(chunk)?),
            Some(ChunkIndexType::ExtensibleArray) => {
                self.find_in_extensible_array(self.number_of(chunk)?)
            }
            Some(ChunkIndexType::Implicit) => {
                let offset = self.number_of(chunk)?.saturating_mul(self.chunk_bytes);
                Ok(Some(self.unfiltered(self.address.saturating_add(offset))))
            }
            Some(ChunkIndexType::SingleChunk) if chunk.iter().any(|index| *index > 0) => {
                Err(self.damaged())
            }
            Some(ChunkIndexType::SingleChunk) => Ok(Some(match self.single {
                Some(single) => StoredChunk {
                    address: self.address,
                    len: single.nbytes,
                    skipped_filters: single.filter_mask,
                },
                None => self.unfiltered(self.address),
            })),
        }
    }

    /// A chunk's place in an array: in C order, but with the unlimited axis slowest.
    fn number_of(&self, chunk: &[u64]) -> Result<u64> {
        let unlimited = self.max_shape.iter().position(|len| *len == UNLIMITED);
        let mut number = unlimited.map_or(0, |axis| chunk[axis]);
        for axis in (0..chunk.len()).filter(|axis| Some(*axis) != unlimited) {
            let count = self.max_shape[axis].div_ceil(self.cell[axis]);
            number = number
                .checked_mul(count)
                .and_then(|number| number.checked_add(chunk[axis]))
                .filter(|_| chunk[axis] < count)
                .ok_or_else(|| self.damaged())?;
        }
        Ok(number)
    }

    fn find_in_old_tree(&self, chunk: &[u64]) -> Result<Option<StoredChunk>> {
        let rank = chunk.len();
        let corner: Position = (0..rank)
            .map(|axis| chunk[axis] * self.cell[axis])
            .collect();
        let mut node = self.old_tree_node(self.address)?;
        loop {
            // Each child has a key in front of it, with the corner of its first chunk.
            let keys = &node.keys[..node.children.len()];
            let after = keys.partition_point(|key| key.offsets[..rank] <= corner[..]);
            let Some(number) = after.checked_sub(1) else {
                return Ok(None);
            };
            let (key, address) = (&keys[number], node.children[number]);
            if node.level == 0 {
                return Ok((key.offsets[..rank] == corner[..]).then_some(StoredChunk {
                    address,
                    len: key.chunk_size.into(),
                    skipped_filters: key.filter_mask,
                }));
            }
            let child = self.old_tree_node(address)?;
            if child.level != node.level - 1 || child.children.is_empty() {
                return Err(self.damaged());
            }
            node = child;
        }
    }

    fn old_tree_node(&self, address: u64) -> Result<Arc<ChunkBTreeV1Node>> {
        let (container, rank) = (&self.container, self.cell.len());
        let node = container.file.parsed(address, || {
            let node = container.decode_at(address, |bytes| {
                ChunkBTreeV1Node::decode(bytes, container.address_len(), rank, u16::MAX)
            })?;
            // These nodes have no checksum. Damage to a key would hide chunks, but it mostly
            // shows as a corner that is out of order or off the grid.
            let keys = &node.keys[..node.children.len()];
            let is_on_grid =
                |corner: &[u64]| (0..rank).all(|axis| corner[axis].is_multiple_of(self.cell[axis]));
            if !keys.is_sorted_by(|a, b| a.offsets < b.offsets)
                || !keys.iter().all(|key| is_on_grid(&key.offsets))
            {
                return Err(self.damaged());
            }
            let bytes = node.keys.len() * (64 + 8 * rank);
            Ok((node, bytes))
        })?;
        // In a garbled file, datasets of different rank can share a node.
        if node.keys.iter().any(|key| key.offsets.len() != rank + 1) {
            return Err(self.damaged());
        }
        Ok(node)
    }

    /// A record is an entry, and then the chunk's index along each axis.
    fn find_in_new_tree(&self, chunk: &[u64]) -> Result<Option<StoredChunk>> {
        let (container, widths) = (&self.container, self.container.widths());
        let header = self.header(|bytes| Bt2Header::decode(bytes, widths))?;
        let Some(entry_len) = usize::from(header.record_size).checked_sub(8 * chunk.len()) else {
            return Err(self.damaged());
        };
        let record = container.walk(|reader| {
            find_record(&header, widths, reader, |_, record| {
                let indexes = record.get(entry_len..).unwrap_or_default();
                let indexes = indexes.chunks(8).map(little_endian);
                Ok::<_, FormatError>(chunk.iter().copied().cmp(indexes))
            })
        })?;
        match record {
            Some(record) => self.entry(&record, 0, entry_len as u64),
            None => Ok(None),
        }
    }

    /// The array is one block. A long one has a bitmap of the pages in use, and then the pages.
    fn find_in_fixed_array(&self, number: u64) -> Result<Option<StoredChunk>> {
        let container = &self.container;
        let header = self.header(|bytes| FixedArrayHeader::decode(bytes, container.widths()))?;
        let (address, entry_len) = (header.data_blk_addr, u64::from(header.element_size));
        if address == UNDEF_ADDR {
            return Ok(None);
        }
        if number >= header.num_elmts || header.max_dblk_page_nelmts_bits > 32 {
            return Err(self.damaged());
        }
        let prefix_len = BLOCK_TAG_BYTES + container.address_len() as u64;
        if !header.is_paged() {
            let block =
                container.checked_block(address, prefix_len + header.num_elmts * entry_len)?;
            return self.entry(&block.0, prefix_len + number * entry_len, entry_len);
        }
        let head_len = prefix_len + header.npages().div_ceil(8);
        let head = container.checked_block(address, head_len)?;
        let per_page = header.dblk_page_nelmts();
        if !self.is_set(&head.0, 8 * prefix_len + number / per_page)? {
            return Ok(None);
        }
        let pages = Pages {
            address: address.saturating_add(head_len + CHECKSUM_BYTES),
            per_page,
            entries: header.num_elmts,
            entry_len,
        };
        self.entry_in_pages(&pages, number)
    }

    /// The index block holds the first few entries, then the addresses of the first few data
    /// blocks, and then those of super blocks, which hold the addresses of the other data blocks.
    fn find_in_extensible_array(&self, number: u64) -> Result<Option<StoredChunk>> {
        let container = &self.container;
        let array = self.header(|bytes| {
            let header = ExtensibleArrayHeader::decode(bytes, container.widths())?;
            let geometry = EaGeometry::new(
                header.idx_blk_elmts,
                header.data_blk_min_elmts,
                header.sup_blk_min_data_ptrs,
                header.max_nelmts_bits,
                header.max_dblk_page_nelmts_bits,
            )?;
            Ok((header, geometry))
        })?;
        let (header, geometry) = &*array;
        if header.idx_blk_addr == UNDEF_ADDR || number >= header.max_idx_set {
            return Ok(None);
        }
        let (entry_len, address_len) = (header.raw_elmt_size.into(), container.address_len());
        let entries_start = BLOCK_TAG_BYTES + address_len as u64;
        let addresses_start = entries_start + geometry.idx_blk_elmts() * entry_len;
        let addresses_len = (geometry.ndblk_addrs() + geometry.nsblk_addrs()) * address_len;
        let index_block =
            container.checked_block(header.idx_blk_addr, addresses_start + addresses_len as u64)?;
        let nth_address = |number: usize| {
            let start = addresses_start as usize + number * address_len;
            container.address_in(index_block.0.get(start..).unwrap_or_default())
        };

        let place = match container.check(geometry.locate(number))? {
            EaLoc::Index { .. } => {
                return self.entry(
                    &index_block.0,
                    entries_start + number * entry_len,
                    entry_len,
                );
            }
            EaLoc::Dblk(place) => place,
        };
        let address = match place.path {
            EaDblkPath::Direct { idx } => nth_address(idx)?,
            EaDblkPath::ViaSblk {
                sblk_off,
                local_dblk,
                ..
            } => {
                let super_block = nth_address(geometry.ndblk_addrs() + sblk_off)?;
                self.data_block_address(&array, super_block, local_dblk, &place)?
            }
        };
        if address == UNDEF_ADDR {
            return Ok(None);
        }

        // The crate counts the checksum as part of the prefix.
        let prefix_len = geometry.dblk_prefix_size(address_len as u8, header.max_nelmts_bits);
        if place.paged {
            let pages = Pages {
                address: address.saturating_add(prefix_len),
                per_page: geometry.dblk_page_nelmts(),
                entries: place.dblk_nelmts,
                entry_len,
            };
            return self.entry_in_pages(&pages, place.offset_in_dblk);
        }
        let start = prefix_len - CHECKSUM_BYTES;
        let len = place.dblk_nelmts.saturating_mul(entry_len);
        let block = container.checked_block(address, start.saturating_add(len))?;
        self.entry(
            &block.0,
            start + place.offset_in_dblk * entry_len,
            entry_len,
        )
    }

    /// Data block `number` of the super block at `address`. Undefined also if the page that would
    /// hold `place` was never written.
    fn data_block_address(
        &self,
        (header, geometry): &(ExtensibleArrayHeader, EaGeometry),
        address: u64,
        number: usize,
        place: &EaChunkLoc,
    ) -> Result<u64> {
        if address == UNDEF_ADDR {
            return Ok(UNDEF_ADDR);
        }
        let (container, widths) = (&self.container, self.container.widths());
        let block = container.file.parsed(address, || {
            let len =
                geometry.sblk_size(place.sblk_idx, widths.sizeof_addr, header.max_nelmts_bits);
            let block = ExtensibleArraySuperBlock::decode(
                &container.read(address, len)?,
                widths,
                header.max_nelmts_bits,
                geometry.sblk()[place.sblk_idx].ndblks as usize,
                geometry.sblk_page_init_len(place.sblk_idx) as usize,
            );
            Ok((container.check(block)?, len as usize))
        })?;
        if place.paged {
            let page = place.offset_in_dblk / geometry.dblk_page_nelmts();
            let pages_before = number as u64 * geometry.npages(place.sblk_idx);
            if !self.is_set(&block.page_init, pages_before + page)? {
                return Ok(UNDEF_ADDR);
            }
        }
        let address = block.dblk_addrs.get(number);
        address.copied().ok_or_else(|| self.damaged())
    }

    fn header<T: Send + Sync + 'static>(
        &self,
        decode: impl Fn(&[u8]) -> FormatResult<T>,
    ) -> Result<Arc<T>> {
        let parse = || Ok((self.container.decode_at(self.address, decode)?, 1024));
        self.container.file.parsed(self.address, parse)
    }

    fn entry_in_pages(&self, pages: &Pages, number: u64) -> Result<Option<StoredChunk>> {
        let (page, within) = (number / pages.per_page, number % pages.per_page);
        let stride = pages.per_page.saturating_mul(pages.entry_len);
        let offset = page.saturating_mul(stride.saturating_add(CHECKSUM_BYTES));
        let entries = pages.per_page.min(pages.entries - (number - within));
        let block = self.container.checked_block(
            pages.address.saturating_add(offset),
            entries.saturating_mul(pages.entry_len),
        )?;
        self.entry(&block.0, within * pages.entry_len, pages.entry_len)
    }

    /// An entry is an address. In a filtered dataset, a length and a mask of filters follow it.
    fn entry(&self, block: &[u8], start: u64, len: u64) -> Result<Option<StoredChunk>> {
        let Some(entry) = block.get(start as usize..(start + len) as usize) else {
            return Err(self.damaged());
        };
        let address = self.container.address_in(entry)?;
        if address == UNDEF_ADDR {
            return Ok(None);
        }
        let rest = &entry[self.container.address_len()..];
        match rest.split_last_chunk() {
            None if rest.is_empty() => Ok(Some(self.unfiltered(address))),
            Some((len, mask)) if len.len() <= 8 => Ok(Some(StoredChunk {
                address,
                len: little_endian(len),
                skipped_filters: u32::from_le_bytes(*mask),
            })),
            _ => Err(self.damaged()),
        }
    }

    /// Bits count from the top of each byte.
    fn is_set(&self, bitmap: &[u8], bit: u64) -> Result<bool> {
        match bitmap.get((bit / 8) as usize) {
            Some(byte) => Ok(byte & (0x80 >> (bit % 8)) != 0),
            None => Err(self.damaged()),
        }
    }

    fn unfiltered(&self, address: u64) -> StoredChunk {
        StoredChunk {
            address,
            len: self.chunk_bytes,
            skipped_filters: 0,
        }
    }

    fn damaged(&self) -> Error {
        self.container.damaged(format_args!(
            "the chunk index at {} does not fit its dataset",
            self.address
        ))
    }
}

/// Entries in pages that each end in a checksum. The last page may be short.
struct Pages {
    address: u64,
    per_page: u64,
    entries: u64,
    entry_len: u64,
}
