//! Says what a file is that slicefs was given and cannot take as it is, and what to do with it.

use super::FileKind;
use super::expand::GZIP_MAGIC;

const EXPORT: &str = "convert it to OME-TIFF or OME-Zarr first, as with Bio-Formats' bfconvert or \
                      bioformats2raw";
const UNPACK: &str = "unpack it, and give what it holds";

/// A kind of file that no command takes.
struct Foreign {
    name: &'static str,
    remedy: &'static str,
    /// Bytes at an offset. If there are none, the ending alone decides.
    magic: (usize, &'static [u8]),
    endings: &'static [&'static str],
}

const fn by_magic(
    name: &'static str,
    remedy: &'static str,
    magic: (usize, &'static [u8]),
) -> Foreign {
    Foreign {
        name,
        remedy,
        magic,
        endings: &[],
    }
}

const fn by_ending(
    name: &'static str,
    remedy: &'static str,
    endings: &'static [&'static str],
) -> Foreign {
    Foreign {
        name,
        remedy,
        magic: (0, b""),
        endings,
    }
}

static FOREIGN: &[Foreign] = &[
    by_magic("a Zeiss CZI file", EXPORT, (0, b"ZISRAWFILE")),
    by_magic("a Nikon ND2 file", EXPORT, (0, b"\xda\xce\xbe\x0a")),
    by_magic("an Olympus OIR file", EXPORT, (0, b"OLYMPUSRAWFORMAT")),
    by_magic("a DICOM file", EXPORT, (128, b"DICM")),
    by_magic("a JPEG 2000 image", EXPORT, (4, b"jP  ")),
    by_magic("a GIF image", EXPORT, (0, b"GIF8")),
    by_magic("a FITS file", EXPORT, (0, b"SIMPLE  =")),
    by_magic("a zip archive", UNPACK, (0, b"PK\x03\x04")),
    by_magic("a tar archive", UNPACK, (257, b"ustar")),
    by_magic("a gzip archive", UNPACK, (0, GZIP_MAGIC)),
    by_magic(
        "a web page",
        "download the data that it links to",
        (0, b"<!DOCTYPE html"),
    ),
    by_magic(
        "a Git LFS pointer",
        "fetch the data with `git lfs pull`",
        (0, b"version https://git-lfs"),
    ),
    by_ending("a Leica file", EXPORT, &[".lif", ".lof", ".xlef"]),
    by_ending("a Nikon ND2 file", EXPORT, &[".nd2"]),
    by_ending("an Olympus file", EXPORT, &[".oib", ".oif", ".vsi"]),
    by_ending("a Gatan DigitalMicrograph file", EXPORT, &[".dm3", ".dm4"]),
    by_ending("a MIRAX slide", EXPORT, &[".mrxs"]),
    by_ending(
        "samples without a header",
        "give the .hdr, .mhd or .nhdr file that describes them",
        &[".raw", ".zraw", ".img", ".bin"],
    ),
];

/// The words after a file's name in a message, from that name and the file's first kilobytes.
pub(crate) fn identify(name: &str, start: &[u8]) -> String {
    let name = name.to_ascii_lowercase();
    let is_gzipped = name.ends_with(".gz") && start.starts_with(GZIP_MAGIC);
    if let Some(kind) = FileKind::of_name(&name).filter(|_| is_gzipped) {
        return format!(
            "it is {} file that is gzipped, so it cannot be read in place; make a store of it \
             with `slicefs import FILE DEST`, from a local disk",
            kind.name()
        );
    }
    if let Some(kind) = FileKind::of_start(start) {
        let commands = if kind.is_mountable() {
            "give it alone to `slicefs mount` or `slicefs import`"
        } else {
            "make a store of it with `slicefs import FILE DEST`, from a local disk"
        };
        return format!("it is {} file; {commands}", kind.name());
    }
    let is_it = |foreign: &&Foreign| match foreign.magic {
        (_, []) => foreign.endings.iter().any(|ending| name.ends_with(ending)),
        (offset, magic) => start
            .get(offset..)
            .is_some_and(|rest| rest.starts_with(magic)),
    };
    match FOREIGN.iter().find(is_it) {
        _ if start.is_empty() => "it is an empty file; copy it again".into(),
        Some(Foreign { name, remedy, .. }) => {
            format!("it is {name}, which slicefs does not read; {remedy}")
        }
        None => "it is a file of no format that slicefs reads; give a store's folder, or an HDF5, \
                 TIFF, MRC, NRRD, MetaImage, NIfTI or .npy file"
            .into(),
    }
}
