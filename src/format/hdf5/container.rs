//! One HDF5 file: its superblock, and reading at its addresses.

use std::fmt::Display;
use std::ops::Range;
use std::sync::Arc;

use bytes::Bytes;
use rust_hdf5::format::checksum::checksum_metadata;
use rust_hdf5::format::chunk_index::btree_v2::BTHD_SIGNATURE;
use rust_hdf5::format::global_heap::GlobalHeapCollection;
use rust_hdf5::format::superblock::{
    FLAG_SWMR_WRITE, HDF5_SIGNATURE, SuperblockV0V1, SuperblockV2V3,
};
use rust_hdf5::format::{BlockReader, FormatContext, FormatError, FormatResult, UNDEF_ADDR};

use crate::error::{Error, Result, error, fail};
use crate::format::SourceFile;

/// What is read of a structure before its length is known.
const FIRST_READ_BYTES: u64 = 512;

/// The most that the members of one group, or the attributes of one object, may take in the file.
pub(super) const MAX_TABLE_BYTES: u64 = 32 << 20;

/// Deeper than any B-tree that fits in a file. The crate recurses once for each level.
const MAX_TREE_DEPTH: u16 = 40;

#[derive(Clone, Copy)]
pub(super) struct Superblock {
    /// The length of the user block. Addresses count from its end.
    base: u64,
    /// The widths of addresses and lengths.
    pub(super) widths: FormatContext,
    pub(super) root: u64,
    /// The object header that holds the file's own settings.
    pub(super) extension: u64,
}

#[derive(Clone)]
pub(super) struct Container {
    pub(super) file: Arc<SourceFile>,
    pub(super) superblock: Superblock,
}

/// A structure whose checksum is right, without that checksum.
pub(super) struct CheckedBlock(pub(super) Vec<u8>);

impl Container {
    pub(super) fn open(file: &Arc<SourceFile>) -> Result<Self> {
        let superblock = file.parsed(0, || Ok((read_superblock(file)?, 0)))?;
        Ok(Self {
            file: file.clone(),
            superblock: *superblock,
        })
    }

    /// The file that `from` names.
    pub(super) fn linked(from: &SourceFile, name: &str) -> Result<Self> {
        let file = from.linked(name)?;
        if find_superblock(&file)?.is_none() {
            return Err(damaged(&file, "it has no HDF5 signature"));
        }
        Self::open(&file)
    }

    pub(super) fn widths(&self) -> &FormatContext {
        &self.superblock.widths
    }

    pub(super) fn address_len(&self) -> usize {
        self.widths().sizeof_addr.into()
    }

    pub(super) fn length_len(&self) -> usize {
        self.widths().sizeof_size.into()
    }

    /// The address at the start of `bytes`. All ones, of any width, give [`UNDEF_ADDR`].
    pub(super) fn address_in(&self, bytes: &[u8]) -> Result<u64> {
        let Some(field) = bytes.get(..self.address_len()) else {
            return Err(self.damaged("an address is cut short"));
        };
        if field.iter().all(|byte| *byte == 0xff) {
            return Ok(UNDEF_ADDR);
        }
        Ok(little_endian(field))
    }

    /// Where `len` bytes at `address` lie in the file. An absurd address stays past its end.
    pub(super) fn range(&self, address: u64, len: u64) -> Range<u64> {
        let start = self.superblock.base.saturating_add(address);
        start..start.saturating_add(len)
    }

    pub(super) fn read(&self, address: u64, len: u64) -> Result<Bytes> {
        self.file.read(self.range(address, len))
    }

    /// Like [`Self::read`], but stops at the end of the file.
    fn read_at_most(&self, address: u64, len: u64) -> Result<Bytes> {
        let Range { start, end } = self.range(address, len);
        let end = end.min(self.file.len().max(start.saturating_add(1)));
        self.file.read(start..end)
    }

    /// Decodes the structure at `address`, reading as much of it as `decode` turns out to need.
    pub(super) fn decode_at<T>(
        &self,
        address: u64,
        decode: impl Fn(&[u8]) -> FormatResult<T>,
    ) -> Result<T> {
        let mut bytes = self.read_at_most(address, FIRST_READ_BYTES)?;
        loop {
            match decode(&bytes) {
                Err(FormatError::BufferTooShort { needed, .. }) if needed > bytes.len() => {
                    bytes = self.read(address, needed as u64)?;
                }
                outcome => return self.check(outcome),
            }
        }
    }

    /// The `len` bytes at `address`, which a checksum follows.
    pub(super) fn checked_block(&self, address: u64, len: u64) -> Result<Arc<CheckedBlock>> {
        self.file.parsed(address, || {
            let bytes = self.read(address, len.saturating_add(4))?;
            match bytes.split_last_chunk() {
                Some((body, sum)) if checksum_metadata(body) == u32::from_le_bytes(*sum) => {
                    Ok((CheckedBlock(body.to_vec()), body.len()))
                }
                _ => Err(self.damaged(format_args!("the checksum at {address} is wrong"))),
            }
        })
    }

    /// Runs one of the crate's walks over a heap or a tree.
    pub(super) fn walk<T>(&self, walk: impl FnOnce(&mut Reader) -> FormatResult<T>) -> Result<T> {
        let mut reader = Reader {
            container: self,
            bytes_read: 0,
            failure: None,
        };
        let outcome = walk(&mut reader);
        match reader.failure {
            Some(error) => Err(error),
            None => self.check(outcome),
        }
    }

    /// An object of the global heap, which holds strings and the mappings of virtual datasets.
    pub(super) fn heap_object(&self, address: u64, index: u32) -> Result<Vec<u8>> {
        let collection = self.file.parsed(address, || {
            self.decode_at(address, |bytes| {
                GlobalHeapCollection::decode(bytes, self.widths())
            })
        })?;
        match u16::try_from(index).map(|index| collection.get_object(index)) {
            Ok(Some(object)) => Ok(object.to_vec()),
            _ => Err(self.damaged(format_args!("the heap at {address} lacks object {index}"))),
        }
    }

    /// Names this file in an error of the crate.
    pub(super) fn check<T>(&self, outcome: FormatResult<T>) -> Result<T> {
        outcome.map_err(|cause| explain(&self.file, cause))
    }

    pub(super) fn damaged(&self, cause: impl Display) -> Error {
        damaged(&self.file, cause)
    }
}

/// Serves the crate's walks in bounded memory. It keeps our own error, which the crate's error type
/// cannot carry, and which some walks would pass over.
pub(super) struct Reader<'a> {
    container: &'a Container,
    bytes_read: u64,
    failure: Option<Error>,
}

impl Reader<'_> {
    fn read(&mut self, address: u64, len: u64) -> Result<Vec<u8>> {
        self.bytes_read = self.bytes_read.saturating_add(len);
        if self.bytes_read > MAX_TABLE_BYTES {
            return Err(self.container.damaged(format_args!(
                "a table is over the limit of {MAX_TABLE_BYTES} bytes"
            )));
        }
        let bytes = self.container.read_at_most(address, len)?;
        if bytes.starts_with(&BTHD_SIGNATURE)
            && let Some(depth) = bytes.get(12..14)
            && little_endian(depth) > MAX_TREE_DEPTH.into()
        {
            return Err(self.container.damaged("a tree is too deep"));
        }
        Ok(bytes.to_vec())
    }
}

impl BlockReader for Reader<'_> {
    fn read_block(&mut self, address: u64, len: u64) -> FormatResult<Vec<u8>> {
        if self.failure.is_none() {
            match self.read(address, len) {
                Ok(bytes) => return Ok(bytes),
                Err(error) => self.failure = Some(error),
            }
        }
        Err(FormatError::InvalidData("a read failed".into()))
    }
}

/// Of up to eight bytes.
pub(super) fn little_endian(bytes: &[u8]) -> u64 {
    let mut number = 0;
    for byte in bytes.iter().rev() {
        number = number << 8 | u64::from(*byte);
    }
    number
}

/// The superblock lies at 0, or behind a user block of 512, 1024, 2048 ... bytes.
fn find_superblock(file: &SourceFile) -> Result<Option<u64>> {
    let mut start = 0;
    while start < file.len().saturating_sub(8) {
        if file.read(start..start + 8)? == HDF5_SIGNATURE[..] {
            return Ok(Some(start));
        }
        start = start.saturating_mul(2).max(512);
    }
    Ok(None)
}

fn read_superblock(file: &SourceFile) -> Result<Superblock> {
    let Some(base) = find_superblock(file)? else {
        fail!(
            Unsupported,
            "{}: it is not an HDF5 file; HDF4, NetCDF-3 and MATLAB files older than 7.3 have to be \
         saved again as HDF5",
            file.address()
        );
    };
    let bytes = file.read(base..file.len().min(base + FIRST_READ_BYTES))?;
    let superblock = |sizeof_addr, sizeof_size, root, extension| Superblock {
        base,
        widths: FormatContext {
            sizeof_addr,
            sizeof_size,
        },
        root,
        extension,
    };
    let (superblock, stated_len) = if bytes[HDF5_SIGNATURE.len()] < 2 {
        let old = SuperblockV0V1::decode(&bytes).map_err(|cause| explain(file, cause))?;
        let root = old.root_symbol_table_entry.obj_header_addr;
        (
            superblock(old.sizeof_offsets, old.sizeof_lengths, root, UNDEF_ADDR),
            old.end_of_file_address.saturating_sub(old.base_address),
        )
    } else {
        let new = SuperblockV2V3::decode(&bytes).map_err(|cause| explain(file, cause))?;
        let root = new.root_group_object_header_address;
        let extension = new.superblock_extension_address;
        // A writer that allows readers claims space before it writes there.
        let is_growing = new.file_consistency_flags & FLAG_SWMR_WRITE != 0;
        let stated_len = new.end_of_file_address.saturating_sub(new.base_address);
        (
            superblock(new.sizeof_offsets, new.sizeof_lengths, root, extension),
            if is_growing { 0 } else { stated_len },
        )
    };
    let widths = [superblock.widths.sizeof_addr, superblock.widths.sizeof_size];
    if !widths.iter().all(|width| matches!(width, 2 | 4 | 8)) {
        return Err(damaged(file, "its addresses have no usable width"));
    }
    if stated_len > file.len() - base {
        fail!(
            Corrupt,
            "{}: it is cut short, with {} of its {} bytes; copy it again",
            file.address(),
            file.len(),
            stated_len.saturating_add(base)
        );
    }
    Ok(superblock)
}

fn explain(file: &SourceFile, cause: FormatError) -> Error {
    match cause {
        FormatError::UnsupportedFeature(feature) => error!(
            Unsupported,
            "{}: slicefs cannot read this part of HDF5: {feature}",
            file.address()
        ),
        cause => damaged(file, cause),
    }
}

fn damaged(file: &SourceFile, cause: impl Display) -> Error {
    error!(
        Corrupt,
        "{}: its HDF5 structure is damaged ({cause}); restore it",
        file.address()
    )
}
