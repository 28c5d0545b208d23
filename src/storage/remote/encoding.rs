//! `Content-Encoding`: compression that belongs to how an object is stored, and not to its format.

use std::io::{self, BufReader, Read};

use reqwest::header::HeaderMap;

use super::transport::header;
use crate::error::{Result, fail};

const BUFFER_BYTES: usize = 64 << 10;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Encoding {
    Gzip,
    Brotli,
    Zstd,
}

impl Encoding {
    /// What has to be undone in the object at `key`, which came with these headers.
    pub(super) fn of(headers: &HeaderMap, key: &str) -> Result<Option<Self>> {
        let text = header(headers, "content-encoding").unwrap_or_default();
        let text = text.to_ascii_lowercase();
        // Some servers keep `aws-chunked` from the upload, though it no longer applies.
        let applied: Vec<&str> = text
            .split(',')
            .map(str::trim)
            .filter(|name| !matches!(*name, "" | "identity" | "aws-chunked"))
            .collect();
        let (encoding, endings): (Self, &[&str]) = match applied[..] {
            [] => return Ok(None),
            ["gzip" | "x-gzip"] => (Self::Gzip, &[".gz"]),
            ["br"] => (Self::Brotli, &[".br"]),
            ["zstd"] => (Self::Zstd, &[".zst", ".zstd"]),
            _ => fail!(
                Unsupported,
                "its Content-Encoding '{text}' is not supported; store it plain, or with gzip, br or zstd"
            ),
        };
        // Whoever asks for a `.gz` file expects gzip, however the server labels it.
        let is_expected = endings.iter().any(|ending| key.ends_with(ending));
        Ok((!is_expected).then_some(encoding))
    }

    pub(super) fn name(self) -> &'static str {
        match self {
            Self::Gzip => "gzip",
            Self::Brotli => "br",
            Self::Zstd => "zstd",
        }
    }

    pub(super) fn decoder<'a>(self, encoded: impl Read + 'a) -> io::Result<Box<dyn Read + 'a>> {
        let encoded = BufReader::with_capacity(BUFFER_BYTES, encoded);
        Ok(match self {
            Self::Gzip => Box::new(flate2::bufread::MultiGzDecoder::new(encoded)),
            Self::Brotli => Box::new(brotli::Decompressor::new(encoded, BUFFER_BYTES)),
            Self::Zstd => Box::new(zstd::stream::read::Decoder::with_buffer(encoded)?),
        })
    }

    /// At a level that keeps up with a network.
    pub(super) fn encoder<'a>(self, plain: &'a [u8]) -> io::Result<Box<dyn Read + 'a>> {
        Ok(match self {
            Self::Gzip => Box::new(flate2::bufread::GzEncoder::new(plain, Default::default())),
            Self::Brotli => {
                let (quality, window_bits) = (5, 22);
                Box::new(brotli::CompressorReader::new(
                    plain,
                    BUFFER_BYTES,
                    quality,
                    window_bits,
                ))
            }
            Self::Zstd => {
                let mut encoder = zstd::stream::read::Encoder::with_buffer(plain, 0)?;
                // Python's `zstandard.decompress` needs the size in the header.
                encoder.set_pledged_src_size(Some(plain.len() as u64))?;
                Box::new(encoder)
            }
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn drain(mut reader: Box<dyn Read + '_>) -> io::Result<Vec<u8>> {
        let mut bytes = Vec::new();
        reader.read_to_end(&mut bytes)?;
        Ok(bytes)
    }

    #[test]
    fn a_stream_that_is_cut_short_is_an_error() {
        let plain: Vec<u8> = (0..5000_u32).map(|at| (at * at / 7) as u8).collect();
        for encoding in [Encoding::Gzip, Encoding::Brotli, Encoding::Zstd] {
            let encoded = drain(encoding.encoder(&plain).unwrap()).unwrap();
            let decode = |len: usize| drain(encoding.decoder(&encoded[..len]).unwrap());
            assert_eq!(decode(encoded.len()).unwrap(), plain);
            assert!(decode(encoded.len() / 2).is_err(), "{encoding:?}");
        }
    }
}
