//! The settings of the compressors, as Zarr 3 and numcodecs spell them.

use super::metadata::Codec;
use crate::error::{Result, fail};
use crate::format::compression::Compression;

/// The compressor that a codec names. `item_size` is that of the array it is given.
pub(super) fn parse(codec: &Codec, item_size: usize) -> Result<Compression> {
    let settings = &codec.settings;
    let number = |name: &str, default| {
        settings[name]
            .as_i64()
            .and_then(|it| it.try_into().ok())
            .unwrap_or(default)
    };
    Ok(match &*codec.name {
        "gzip" => Compression::Gzip {
            level: number("level", 1),
        },
        "zlib" => Compression::Zlib {
            level: number("level", 1),
        },
        "bz2" => Compression::Bzip2 {
            level: number("level", 1),
        },
        "lzma" if number("format", 1) > 2 => return Err(codec.misconfigured("format")),
        "lzma" => Compression::Xz {
            preset: number("preset", 6),
        },
        "zstd" => Compression::Zstd {
            level: number("level", 0),
            checksum: settings["checksum"] == true,
        },
        "blosc" => {
            let cname = settings["cname"].as_str().unwrap_or("lz4").to_owned();
            if !["blosclz", "lz4", "lz4hc", "snappy", "zlib", "zstd"].contains(&&*cname) {
                return Err(codec.misconfigured("cname"));
            }
            let typesize = settings["typesize"]
                .as_u64()
                .map_or(item_size, |size| size as usize);
            let shuffle = match (settings["shuffle"].as_str(), number("shuffle", -1)) {
                (Some("noshuffle"), _) => 0,
                (Some("shuffle"), _) => 1,
                (Some("bitshuffle"), _) => 2,
                (_, code @ 0..=2) => code,
                // numcodecs' -1 chooses by the item size.
                _ if typesize == 1 => 2,
                _ => 1,
            };
            let blocksize = number("blocksize", 0).max(0) as usize;
            Compression::Blosc {
                cname,
                level: number("clevel", 5),
                shuffle,
                typesize,
                blocksize,
            }
        }
        name => fail!(
            Unsupported,
            "its codec '{name:.100}' is not supported; recompress it, for example with zstd"
        ),
    })
}
