//! Samples that lie one after the other, behind a header or in files of their own.

use std::sync::Arc;

use super::expand::Compression;
use super::{Body, ByteSource, Header, ImageFile, damaged};
use crate::error::{Result, fail};
use crate::limits::MAX_METADATA_BYTES;

const MAX_DATA_FILES: u64 = 1 << 18;
/// Of the text around the number in the names of numbered files.
const MAX_PATTERN_BYTES: usize = 255;

#[derive(Clone)]
pub(super) struct Samples {
    pub(super) files: DataFiles,
    pub(super) start: Start,
    pub(super) compression: Option<Compression>,
    /// The bytes before the samples, within a compressed stream.
    pub(super) skipped_bytes: u64,
    pub(super) big_endian: bool,
    /// The first axis is the fastest.
    pub(super) fortran_order: bool,
}

/// Where the samples, or their compressed stream, start in each file.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Start {
    At(u64),
    /// So that they end where the file does.
    FromEnd,
}

impl Samples {
    /// Uncompressed, in C order and in the header's own file.
    pub(super) fn plain(offset: u64, big_endian: bool) -> Self {
        Self {
            files: DataFiles::Own,
            start: Start::At(offset),
            compression: None,
            skipped_bytes: 0,
            big_endian,
            fortran_order: false,
        }
    }

    /// The offset, if they are uncompressed and in the header's own file.
    pub(super) fn own_offset(&self) -> Option<u64> {
        match (&self.files, self.start, self.compression) {
            (DataFiles::Own, Start::At(offset), None) => Some(offset),
            _ => None,
        }
    }

    /// The file whose one image these are. It is suspect if it has room for more planes.
    pub(super) fn into_file(
        self,
        source: &dyn ByteSource,
        mut header: Header,
    ) -> Result<ImageFile> {
        header.check()?;
        if let (Some(offset), Some(len)) = (self.own_offset(), source.len()) {
            let left = len.saturating_sub(offset).saturating_sub(header.bytes());
            if left >= header.plane_bytes() {
                header.warnings.push(format!(
                    "{left} bytes follow the planes that its header counts, and are not read"
                ));
            }
        }
        Ok(ImageFile::of(header, Body::Samples(self)))
    }

    pub(super) fn check_shares(&self, header: &Header) -> Result<()> {
        let (planes, files) = (header.plane_count(), self.files.count());
        if files == 0 || !planes.is_multiple_of(files) {
            fail!(
                Unsupported,
                "its {planes} planes cannot be shared among the {files} data files that it names; \
                 correct its header"
            );
        }
        if self.compression.is_some()
            && (self.start == Start::FromEnd || self.skipped_bytes > MAX_METADATA_BYTES)
        {
            return Err(damaged(
                "it does not say where its compressed samples start",
            ));
        }
        Ok(())
    }

    /// The bytes of samples in each data file.
    pub(super) fn share(&self, header: &Header) -> u64 {
        header.bytes() / self.files.count()
    }

    /// Where share `number` starts in `file`, which has to be long enough for it.
    pub(super) fn offset_in(&self, file: &dyn ByteSource, number: u64, share: u64) -> Result<u64> {
        let offset = match (self.start, file.len()) {
            (Start::At(offset), _) => offset.saturating_add(self.files.offset(number)),
            (Start::FromEnd, Some(len)) => len.saturating_sub(share),
            (Start::FromEnd, None) => fail!(
                Unsupported,
                "its samples are counted from the end of the file; unpack it with gunzip"
            ),
        };
        file.check(offset, if self.compression.is_some() { 1 } else { share })?;
        Ok(offset)
    }
}

/// The files that the samples lie in. Each holds an equal share, of whole planes.
#[derive(Clone)]
pub(super) enum DataFiles {
    Own,
    /// Each with an offset, which is added to the start.
    Listed(Arc<[(String, u64)]>),
    Numbered(Numbered),
}

impl DataFiles {
    pub(super) fn named(names: impl IntoIterator<Item = String>) -> Self {
        Self::Listed(names.into_iter().map(|name| (name, 0)).collect())
    }

    /// One name, or `z%03d.raw 1 10 1` with the first number, the last and the step.
    pub(super) fn parse(text: &str) -> Self {
        match Numbered::parse(text) {
            Some(numbered) => Self::Numbered(numbered),
            None => Self::named([text.to_owned()]),
        }
    }

    pub(super) fn count(&self) -> u64 {
        match self {
            Self::Own => 1,
            Self::Listed(files) => files.len() as u64,
            Self::Numbered(numbered) => numbered.count,
        }
    }

    /// `None` is the header's own file.
    pub(super) fn name(&self, number: u64) -> Option<String> {
        match self {
            Self::Own => None,
            Self::Listed(files) => Some(files[number as usize].0.clone()),
            Self::Numbered(numbered) => Some(numbered.name(number)),
        }
    }

    pub(super) fn names(&self) -> Vec<String> {
        (0..self.count())
            .filter_map(|number| self.name(number))
            .collect()
    }

    fn offset(&self, number: u64) -> u64 {
        match self {
            Self::Listed(files) => files[number as usize].1,
            Self::Own | Self::Numbered(_) => 0,
        }
    }

    pub(super) fn heap_bytes(&self) -> usize {
        match self {
            Self::Listed(files) => files.iter().map(|(name, _)| name.len() + 48).sum(),
            Self::Own | Self::Numbered(_) => 0,
        }
    }
}

#[derive(Clone)]
pub(super) struct Numbered {
    before: String,
    after: String,
    digits: usize,
    first: i64,
    step: i64,
    count: u64,
}

impl Numbered {
    fn parse(text: &str) -> Option<Self> {
        let mut words = text.split_whitespace();
        let pattern = words
            .next()
            .filter(|word| word.len() <= MAX_PATTERN_BYTES)?;
        let (before, rest) = pattern.split_once('%')?;
        let (digits, after) = rest.split_once('d')?;
        let digits: u8 = match digits {
            "" => 0,
            digits => digits.parse().ok()?,
        };
        let mut number = || Some(i64::from(words.next()?.parse::<i32>().ok()?));
        let (first, last, step) = (number()?, number()?, number().unwrap_or(1));
        let count = u64::try_from((last - first).checked_div(step)?).ok()? + 1;
        (count <= MAX_DATA_FILES).then(|| Self {
            before: before.into(),
            after: after.into(),
            digits: digits.into(),
            first,
            step,
            count,
        })
    }

    fn name(&self, number: u64) -> String {
        let (value, digits) = (self.first + number as i64 * self.step, self.digits);
        format!("{}{value:0digits$}{}", self.before, self.after)
    }
}
