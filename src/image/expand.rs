//! A gzip, zlib or bzip2 stream, read by offset.
//!
//! Such a stream can only be expanded from its start. A save is read in order, so nothing is kept,
//! and a step backwards starts again. `import` asks for planes in any order, so what has been
//! expanded is kept in a spill file. Either way the stream is followed to its end, where its checksum
//! lies, but never further than the size that the image's header states.

use std::io::{Read, Seek, SeekFrom, Write};
use std::path::Path;

use parking_lot::Mutex;
use tempfile::SpooledTempFile;

use super::{ByteSource, Linked, PageIndex, damaged};
use crate::error::{Error, IoContext, Result, fail};

pub(super) const GZIP_MAGIC: &[u8] = b"\x1f\x8b";
const BZIP2_MAGIC: &[u8] = b"BZ";
const BUFFER_BYTES: usize = 64 << 10;
/// A stream that expands to less than this needs no spill file.
const KEPT_IN_MEMORY: usize = 1 << 20;
const SPILL_FILE: &str = "expanding it into --spill-dir";

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Compression {
    /// With a gzip or a zlib header.
    Deflate,
    Bzip2,
}

/// The state of one stream. Its lock is held while the stream is read.
pub(super) struct Expander(Mutex<State>);

struct State {
    stream: Stream,
    /// All that has been expanded so far.
    kept: Option<SpooledTempFile>,
    stated_bytes: Option<u64>,
    /// A stream cannot go on after an error, so later reads repeat it.
    failure: Option<Error>,
}

impl Expander {
    /// For the stream at `start`. With `spill_dir`, it can be read in any order.
    pub(super) fn new(compression: Compression, start: u64, spill_dir: Option<&Path>) -> Self {
        Self(Mutex::new(State {
            stream: Stream::new(compression, start),
            kept: spill_dir.map(|folder| SpooledTempFile::new_in(KEPT_IN_MEMORY, folder)),
            stated_bytes: None,
            failure: None,
        }))
    }

    /// From now on, the stream has to end within this many bytes.
    pub(super) fn limit_to(&self, bytes: u64) {
        self.0.lock().stated_bytes = Some(bytes);
    }

    fn read_some(&self, file: &dyn ByteSource, offset: u64, out: &mut [u8]) -> Result<usize> {
        let mut state = self.0.lock();
        if let Some(failure) = &state.failure {
            return Err(failure.clone());
        }
        let outcome = state.read_some(file, offset, out);
        state.failure = outcome.as_ref().err().cloned();
        outcome
    }
}

impl State {
    fn read_some(&mut self, file: &dyn ByteSource, offset: u64, out: &mut [u8]) -> Result<usize> {
        let end = offset.saturating_add(out.len() as u64);
        if self.kept.is_some() {
            // The checksum is tested before any sample is used, since not all may be asked for.
            match self.stated_bytes {
                Some(stated) => self.finish(file, stated)?,
                None => self.advance_to(file, end)?,
            }
        }
        if let Some(kept) = &mut self.kept {
            let count = end.min(self.stream.position).saturating_sub(offset) as usize;
            if count > 0 {
                kept.seek(SeekFrom::Start(offset)).at(SPILL_FILE)?;
                kept.read_exact(&mut out[..count]).at(SPILL_FILE)?;
            }
            return Ok(count);
        }
        if offset < self.stream.position {
            self.stream = Stream::new(self.stream.compression, self.stream.start);
        }
        self.advance_to(file, offset)?;
        let count = self.stream.read(file, out)?;
        if let Some(stated) = self.stated_bytes
            && end >= stated
        {
            self.finish(file, stated)?;
        }
        Ok(count)
    }

    fn advance_to(&mut self, file: &dyn ByteSource, position: u64) -> Result<()> {
        let mut buffer = Vec::new();
        while self.stream.position < position && !self.stream.has_ended {
            let wanted = (position - self.stream.position).min(BUFFER_BYTES as u64);
            buffer.resize(wanted as usize, 0);
            let count = self.stream.read(file, &mut buffer)?;
            if let Some(kept) = &mut self.kept {
                kept.seek(SeekFrom::End(0)).at(SPILL_FILE)?;
                kept.write_all(&buffer[..count]).at(SPILL_FILE)?;
            }
        }
        Ok(())
    }

    fn finish(&mut self, file: &dyn ByteSource, stated: u64) -> Result<()> {
        self.advance_to(file, stated.saturating_add(1))?;
        if self.stream.position > stated {
            fail!(
                Corrupt,
                "its compressed data expands past the {stated} bytes that its header accounts \
                 for; save or copy it again"
            );
        }
        Ok(())
    }
}

enum Codec {
    Deflate(flate2::Decompress),
    Bzip2(bzip2::Decompress),
}

impl Codec {
    /// Gives the bytes taken and made, and whether the member has ended.
    fn run(&mut self, input: &[u8], out: &mut [u8]) -> Result<(usize, usize, bool)> {
        let before = self.totals();
        let has_ended = match self {
            Self::Deflate(codec) => {
                let status = codec.decompress(input, out, flate2::FlushDecompress::None);
                status.map_err(damaged)? == flate2::Status::StreamEnd
            }
            Self::Bzip2(codec) => {
                codec.decompress(input, out).map_err(damaged)? == bzip2::Status::StreamEnd
            }
        };
        let after = self.totals();
        let (taken, made) = (after.0 - before.0, after.1 - before.1);
        Ok((taken as usize, made as usize, has_ended))
    }

    fn totals(&self) -> (u64, u64) {
        match self {
            Self::Deflate(codec) => (codec.total_in(), codec.total_out()),
            Self::Bzip2(codec) => (codec.total_in(), codec.total_out()),
        }
    }
}

/// Expands in order. Parallel compressors write several members, one after the other.
struct Stream {
    compression: Compression,
    start: u64,
    /// `None` between two members.
    codec: Option<Codec>,
    /// The offset in the file of the next byte for the codec.
    offset: u64,
    /// Bytes of the file, of which those from `taken` on lie at `offset`.
    input: Vec<u8>,
    taken: usize,
    /// The bytes expanded so far.
    position: u64,
    has_ended: bool,
}

impl Stream {
    fn new(compression: Compression, start: u64) -> Self {
        Self {
            compression,
            start,
            codec: None,
            offset: start,
            input: Vec::new(),
            taken: 0,
            position: 0,
            has_ended: false,
        }
    }

    /// Fills `out`, unless the stream ends first.
    fn read(&mut self, file: &dyn ByteSource, out: &mut [u8]) -> Result<usize> {
        let mut filled = 0;
        while filled < out.len() && !self.has_ended {
            // Two bytes tell whether another member follows.
            if self.input.len() - self.taken < 2 {
                self.input.resize(BUFFER_BYTES, 0);
                let count = file.read_some(self.offset, &mut self.input)?;
                self.input.truncate(count);
                self.taken = 0;
            }
            let Some(codec) = &mut self.codec else {
                self.codec = self.next_member();
                self.has_ended = self.codec.is_none();
                continue;
            };
            let (taken, made, is_last) =
                codec.run(&self.input[self.taken..], &mut out[filled..])?;
            self.taken += taken;
            self.offset += taken as u64;
            filled += made;
            if is_last {
                self.codec = None;
            } else if taken == 0 && made == 0 {
                fail!(
                    Corrupt,
                    "the file is cut short within its compressed data; save or copy it again"
                );
            }
        }
        self.position += filled as u64;
        Ok(filled)
    }

    fn next_member(&self) -> Option<Codec> {
        let (input, is_first) = (&self.input[self.taken..], self.offset == self.start);
        match self.compression {
            Compression::Deflate if input.starts_with(GZIP_MAGIC) => {
                Some(Codec::Deflate(flate2::Decompress::new_gzip(15)))
            }
            Compression::Deflate if is_first => Some(Codec::Deflate(flate2::Decompress::new(true))),
            Compression::Bzip2 if is_first || input.starts_with(BZIP2_MAGIC) => {
                Some(Codec::Bzip2(bzip2::Decompress::new(false)))
            }
            _ => None,
        }
    }
}

/// What a stream in `file` expands to, or without an expander the file itself.
pub(super) struct Expanded<'a> {
    pub(super) file: &'a dyn ByteSource,
    pub(super) expander: Option<&'a Expander>,
}

impl ByteSource for Expanded<'_> {
    fn name(&self) -> &str {
        self.file.name()
    }

    fn len(&self) -> Option<u64> {
        self.file.len().filter(|_| self.expander.is_none())
    }

    fn read_some(&self, offset: u64, out: &mut [u8]) -> Result<usize> {
        match self.expander {
            Some(expander) => expander.read_some(self.file, offset, out),
            None => self.file.read_some(offset, out),
        }
    }

    fn linked(&self, name: &str) -> Result<Option<Linked>> {
        self.file.linked(name)
    }

    fn page_index(&self) -> &PageIndex {
        self.file.page_index()
    }
}
