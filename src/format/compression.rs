//! The general-purpose compressors of all formats. No decoder produces more than it is asked for.

use std::cell::RefCell;
use std::ffi::CString;
use std::fmt;
use std::io::{self, Read};

use zstd::zstd_safe::CParameter;

use crate::error::{Error, Result, error, fail};
use crate::image::{Wrapper, inflate};

/// Twice the dictionary of xz's highest preset.
const XZ_MEMORY_LIMIT: u64 = 128 << 20;

/// Levels are the library's own. One that it lacks, such as gzip's -1, means its default.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) enum Compression {
    None,
    Gzip {
        level: i32,
    },
    Zlib {
        level: i32,
    },
    Bzip2 {
        level: i32,
    },
    Xz {
        preset: i32,
    },
    Zstd {
        level: i32,
        checksum: bool,
    },
    /// `shuffle` is 0 for none, 1 for bytes and 2 for bits. A `blocksize` of 0 lets Blosc choose.
    Blosc {
        cname: String,
        level: i32,
        shuffle: i32,
        typesize: usize,
        blocksize: usize,
    },
    /// One bare block, with no length in front.
    Lz4Block,
    Lz4Frame,
}

thread_local! {
    // Making a context costs about as much as coding a small chunk.
    static ZSTD_DECODER: RefCell<zstd::bulk::Decompressor<'static>> = RefCell::default();
    static ZSTD_ENCODER: RefCell<zstd::bulk::Compressor<'static>> = RefCell::default();
}

impl Compression {
    /// `Corrupt` unless `encoded` expands to exactly the length of `out`.
    pub(crate) fn decompress_into(&self, encoded: &[u8], out: &mut [u8]) -> Result<()> {
        let len = self
            .expand(encoded, out)
            .map_err(|cause| self.damaged(cause))?;
        if len != out.len() {
            return Err(self.damaged(format_args!(
                "it holds {len} bytes where {} are expected",
                out.len()
            )));
        }
        Ok(())
    }

    /// `Corrupt` if `encoded` expands to more than `at_most` bytes.
    pub(crate) fn decompress(&self, encoded: &[u8], at_most: usize) -> Result<Vec<u8>> {
        self.expand_up_to(encoded, at_most)
            .map_err(|cause| self.damaged(cause))
    }

    fn expand_up_to(&self, encoded: &[u8], at_most: usize) -> io::Result<Vec<u8>> {
        // A gzip stream ends with its length. Deflate expands 1032 times at the very most.
        if let (Self::Gzip { .. }, Some(stated)) = (self, encoded.last_chunk())
            && let len = u32::from_le_bytes(*stated) as usize
            && len <= at_most.min(encoded.len().saturating_mul(1032))
        {
            let mut out = vec![0; len];
            if inflate(Wrapper::Gzip, encoded, &mut out) == Some(len) {
                return Ok(out);
            }
        }
        let Some(stream) = self.stream(encoded)? else {
            // Zeroed pages cost nothing until they are written.
            let mut out = vec![0; at_most];
            let len = self.expand(encoded, &mut out)?;
            out.truncate(len);
            return Ok(out);
        };
        let mut out = Vec::new();
        let one_more = (at_most as u64).saturating_add(1);
        if stream.take(one_more).read_to_end(&mut out)? > at_most {
            return Err(too_long(at_most));
        }
        Ok(out)
    }

    pub(crate) fn compress(&self, raw: &[u8]) -> Result<Vec<u8>> {
        let usual = |level: i32| {
            if (0..=9).contains(&level) {
                level as u32
            } else {
                6
            }
        };
        let drain = |encoder: &mut dyn Read| {
            let mut encoded = Vec::with_capacity(raw.len() / 2);
            encoder.read_to_end(&mut encoded).map(|_| encoded)
        };
        let encoded = match *self {
            Self::None => Ok(raw.to_vec()),
            Self::Gzip { level } => drain(&mut flate2::bufread::GzEncoder::new(
                raw,
                flate2::Compression::new(usual(level)),
            )),
            Self::Zlib { level } => drain(&mut flate2::bufread::ZlibEncoder::new(
                raw,
                flate2::Compression::new(usual(level)),
            )),
            Self::Bzip2 { level } => drain(&mut bzip2::bufread::BzEncoder::new(
                raw,
                bzip2::Compression::new(usual(level).max(1)),
            )),
            Self::Xz { preset } => drain(&mut liblzma::bufread::XzEncoder::new(raw, usual(preset))),
            Self::Zstd { level, checksum } => ZSTD_ENCODER.with_borrow_mut(|encoder| {
                encoder.set_parameter(CParameter::CompressionLevel(level))?;
                encoder.set_parameter(CParameter::ChecksumFlag(checksum))?;
                encoder.compress(raw)
            }),
            Self::Blosc {
                ref cname,
                level,
                shuffle,
                typesize,
                blocksize,
            } => {
                return blosc_compress(
                    raw,
                    cname,
                    usual(level) as i32,
                    shuffle,
                    typesize,
                    blocksize,
                );
            }
            Self::Lz4Block => Ok(lz4_flex::block::compress(raw)),
            Self::Lz4Frame => {
                let frame = lz4_flex::frame::FrameInfo::new().content_size(Some(raw.len() as u64));
                let mut encoder = lz4_flex::frame::FrameEncoder::with_frame_info(frame, Vec::new());
                io::Write::write_all(&mut encoder, raw).and_then(|()| Ok(encoder.finish()?))
            }
        };
        encoded.map_err(|cause| error!(Io, "{self} could not compress a chunk: {cause}"))
    }

    /// Decodes into the start of `out` and gives the length.
    fn expand(&self, encoded: &[u8], out: &mut [u8]) -> io::Result<usize> {
        let inflated = match self {
            Self::Gzip { .. } => inflate(Wrapper::Gzip, encoded, out),
            Self::Zlib { .. } => inflate(Wrapper::Zlib, encoded, out),
            _ => None,
        };
        if let Some(len) = inflated {
            return Ok(len);
        }
        if let Some(mut stream) = self.stream(encoded)? {
            let mut len = 0;
            while len < out.len() {
                match stream.read(&mut out[len..])? {
                    0 => return Ok(len),
                    count => len += count,
                }
            }
            // Reading on to the end also verifies the stream's checksum.
            return if stream.read(&mut [0])? == 0 {
                Ok(len)
            } else {
                Err(too_long(len))
            };
        }
        match self {
            Self::Zstd { .. } => {
                ZSTD_DECODER.with_borrow_mut(|decoder| decoder.decompress_to_buffer(encoded, out))
            }
            Self::Blosc { .. } => blosc_expand(encoded, out),
            _ => lz4_flex::block::decompress_into(encoded, out).map_err(io::Error::other),
        }
    }

    /// `None` for the codecs that decode in one call.
    fn stream<'a>(&self, encoded: &'a [u8]) -> io::Result<Option<Box<dyn Read + 'a>>> {
        Ok(Some(match self {
            Self::None => Box::new(encoded),
            Self::Gzip { .. } => Box::new(flate2::bufread::MultiGzDecoder::new(encoded)),
            Self::Zlib { .. } => Box::new(flate2::bufread::ZlibDecoder::new(encoded)),
            Self::Bzip2 { .. } => Box::new(bzip2::bufread::MultiBzDecoder::new(encoded)),
            Self::Xz { .. } => {
                let decoder = liblzma::stream::Stream::new_auto_decoder(XZ_MEMORY_LIMIT, 0)?;
                Box::new(liblzma::bufread::XzDecoder::new_stream(encoded, decoder))
            }
            Self::Lz4Frame => Box::new(lz4_flex::frame::FrameDecoder::new(encoded)),
            Self::Zstd { .. } | Self::Blosc { .. } | Self::Lz4Block => return Ok(None),
        }))
    }

    fn damaged(&self, cause: impl fmt::Display) -> Error {
        error!(
            Corrupt,
            "damaged {self} data ({cause}); restore it or overwrite all of it"
        )
    }
}

impl fmt::Display for Compression {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        out.write_str(match self {
            Self::None => "raw",
            Self::Gzip { .. } => "gzip",
            Self::Zlib { .. } => "zlib",
            Self::Bzip2 { .. } => "bzip2",
            Self::Xz { .. } => "xz",
            Self::Zstd { .. } => "zstd",
            Self::Blosc { cname, .. } => return write!(out, "blosc({cname})"),
            Self::Lz4Block | Self::Lz4Frame => "lz4",
        })
    }
}

fn too_long(limit: usize) -> io::Error {
    io::Error::other(format!(
        "it expands to more than the {limit} bytes expected"
    ))
}

fn blosc_expand(encoded: &[u8], out: &mut [u8]) -> io::Result<usize> {
    let mut len = 0;
    // SAFETY: Blosc reads no more of `encoded` than the length it is given.
    if unsafe {
        blosc_src::blosc_cbuffer_validate(encoded.as_ptr().cast(), encoded.len(), &mut len)
    } != 0
    {
        return Err(io::Error::other("its header does not match its length"));
    }
    if len > out.len() {
        return Err(too_long(out.len()));
    }
    // SAFETY: validation showed that the header's length is that of `encoded`, which keeps Blosc's
    // reads inside it, and `out` has room for `len` bytes.
    let done = unsafe {
        blosc_src::blosc_decompress_ctx(encoded.as_ptr().cast(), out.as_mut_ptr().cast(), len, 1)
    };
    if usize::try_from(done) == Ok(len) {
        Ok(len)
    } else {
        Err(io::Error::other("a block does not decode"))
    }
}

fn blosc_compress(
    raw: &[u8],
    cname: &str,
    level: i32,
    shuffle: i32,
    typesize: usize,
    blocksize: usize,
) -> Result<Vec<u8>> {
    let room = raw.len() + blosc_src::BLOSC_MAX_OVERHEAD as usize;
    let mut encoded = Vec::<u8>::with_capacity(room);
    let name = CString::new(cname).unwrap_or_default();
    let (typesize, blocksize) = (typesize.clamp(1, 255), blocksize.min(raw.len()));
    let (from, to) = (raw.as_ptr().cast(), encoded.as_mut_ptr().cast());
    // SAFETY: `from` has `raw.len()` bytes, `to` has `room`, and `name` ends in a NUL.
    let len = unsafe {
        blosc_src::blosc_compress_ctx(
            level,
            shuffle,
            typesize,
            raw.len(),
            from,
            to,
            room,
            name.as_ptr(),
            blocksize,
            1,
        )
    };
    if len <= 0 {
        fail!(
            Unsupported,
            "Blosc cannot compress with '{cname}' and shuffle {shuffle}; correct the metadata"
        );
    }
    // SAFETY: Blosc wrote `len` bytes, which is at most `room`.
    unsafe { encoded.set_len(len as usize) };
    Ok(encoded)
}

#[cfg(test)]
mod tests {
    use super::Compression::*;

    #[test]
    fn every_codec_gives_the_exact_size_or_fails() {
        let raw: Vec<u8> = (0..5000u32)
            .map(|number| (number * number / 700) as u8)
            .collect();
        for codec in [
            None,
            Gzip { level: -1 },
            Zlib { level: 1 },
            Bzip2 { level: 0 },
            Xz { preset: 1 },
            Zstd {
                level: 3,
                checksum: true,
            },
            Blosc {
                cname: "lz4".into(),
                level: 5,
                shuffle: 1,
                typesize: 2,
                blocksize: 0,
            },
            Lz4Block,
            Lz4Frame,
        ] {
            let encoded = codec.compress(&raw).unwrap();
            let mut out = vec![0; 5001];
            codec.decompress_into(&encoded, &mut out[..5000]).unwrap();
            assert_eq!(out[..5000], raw, "{codec}");
            assert_eq!(codec.decompress(&encoded, 9000).unwrap(), raw, "{codec}");
            assert!(codec.decompress(&encoded, 4999).is_err(), "{codec}");
            assert!(
                codec.decompress_into(&encoded, &mut out).is_err(),
                "{codec}"
            );
            assert!(
                codec.decompress_into(&encoded, &mut out[..4999]).is_err(),
                "{codec}"
            );
            for len in [0, 7, encoded.len() / 2] {
                assert!(
                    codec
                        .decompress_into(&encoded[..len], &mut out[..5000])
                        .is_err(),
                    "{codec}"
                );
            }
        }
    }
}
