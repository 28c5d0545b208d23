//! Says what a file is that slicefs was given and cannot take as it is, and what to do with it.

use super::FileKind;
use super::expand::GZIP_MAGIC;

const EXPORT: &str = "convert it to OME-TIFF or OME-Zarr first, as with Bio-Formats' bfconvert or \
                      bioformats2raw";
const UNPACK: &str = "unpack it, and give what it holds";
const HDF5_MAGIC: &[u8] = b"\x89HDF\r\n\x1a\n";

/// A kind of file that no command takes.
struct Foreign {
    name: &'static str,
    remedy: &'static str,
    /// The bytes that such a file has at these offsets. Empty if it has no such mark.
    marks: Marks,
    /// For a file whose marks are not there.
    endings: &'static [&'static str],
}

type Marks = &'static [(usize, &'static [u8])];

const fn marked(name: &'static str, remedy: &'static str, marks: Marks) -> Foreign {
    Foreign {
        name,
        remedy,
        marks,
        endings: &[],
    }
}

const fn named(
    name: &'static str,
    remedy: &'static str,
    endings: &'static [&'static str],
) -> Foreign {
    Foreign {
        name,
        remedy,
        marks: &[],
        endings,
    }
}

/// The first that fits counts.
#[rustfmt::skip]
static FOREIGN: &[Foreign] = &[
    marked("a Zeiss CZI file", EXPORT, &[(0, b"ZISRAWFILE")]),
    marked("a Nikon ND2 file", EXPORT, &[(0, b"\xda\xce\xbe\x0a")]),
    marked("a Leica LIF file", EXPORT, &[(0, b"\x70\0\0\0"), (8, b"\x2a")]),
    marked("an Olympus OIR file", EXPORT, &[(0, b"OLYMPUSRAWFORMAT")]),
    marked("a Gatan DM3 file", EXPORT, &[(0, b"\0\0\0\x03"), (8, b"\0\0\0\x01")]),
    marked("a Gatan DM4 file", EXPORT, &[(0, b"\0\0\0\x04"), (12, b"\0\0\0\x01")]),
    marked("an FEI SER file", EXPORT, &[(0, b"II\x97\x01")]),
    marked("a Hamamatsu DCIMG file", EXPORT, &[(0, b"DCIMG")]),
    marked("a DeltaVision file", EXPORT, &[(96, b"\xa0\xc0")]),
    marked("an Amira file", EXPORT, &[(0, b"# AmiraMesh")]),
    marked("a DICOM file", EXPORT, &[(128, b"DICM")]),
    marked("a GIF image", EXPORT, &[(0, b"GIF8")]),
    marked("a FITS file", EXPORT, &[(0, b"SIMPLE  =")]),
    marked("an AVI video", EXPORT, &[(0, b"RIFF"), (8, b"AVI ")]),
    marked("a MATLAB file older than 7.3", "save it with '-v7.3'", &[(0, b"MATLAB 5.0")]),
    marked("a classic NetCDF file", "convert it with `nccopy -k nc4`", &[(0, b"CDF")]),
    marked("an HDF4 file", "convert it with h4toh5", &[(0, b"\x0e\x03\x13\x01")]),
    marked("a zip archive", UNPACK, &[(0, b"PK\x03\x04")]),
    marked("a tar archive", UNPACK, &[(257, b"ustar")]),
    marked("a gzip archive", UNPACK, &[(0, GZIP_MAGIC)]),
    marked("a bzip2 archive", UNPACK, &[(0, b"BZh"), (4, b"1AY&SY")]),
    marked("an xz archive", UNPACK, &[(0, b"\xfd7zXZ\0")]),
    marked("a zstd archive", UNPACK, &[(0, b"\x28\xb5\x2f\xfd")]),
    marked("a 7-Zip archive", UNPACK, &[(0, b"7z\xbc\xaf")]),
    marked("a web page", "download the data that it links to", &[(0, b"<!DOCTYPE html")]),
    marked("a Git LFS pointer", "run `git lfs pull`", &[(0, b"version https://git-lfs")]),
    named("a Leica file", EXPORT, &[".lif", ".lof", ".xlef"]),
    named("a Nikon ND2 file", EXPORT, &[".nd2"]),
    named("an Olympus file", EXPORT, &[".oib", ".oif", ".vsi"]),
    named("a Zeiss file", EXPORT, &[".czi", ".zvi"]),
    named("a Gatan DigitalMicrograph file", EXPORT, &[".dm3", ".dm4"]),
    named("a DICOM file", EXPORT, &[".dcm"]),
    named("a MIRAX slide", EXPORT, &[".mrxs"]),
    named("an ICS file", EXPORT, &[".ics", ".ids"]),
    // Old ND2 files have this mark too, so it comes after their ending.
    marked("a JPEG 2000 image", EXPORT, &[(4, b"jP  ")]),
    named(
        "the description of a set of TIFF files",
        "give one of those files",
        &[".companion.ome", "ndtiff.index"],
    ),
    named(
        "samples without a header",
        "give the .hdr, .mhd or .nhdr file that describes them",
        &[".raw", ".zraw", ".img", ".bin"],
    ),
];

impl Foreign {
    fn find(name: &str, start: &[u8]) -> Option<&'static Self> {
        let has_mark =
            |&(offset, mark): &(usize, &[u8])| start.get(offset..offset + mark.len()) == Some(mark);
        FOREIGN.iter().find(|foreign| match foreign.marks {
            [] => foreign.endings.iter().any(|ending| name.ends_with(ending)),
            marks => marks.iter().all(has_mark),
        })
    }
}

/// The words after a file's name in a message, from that name and the file's first kilobytes.
pub(crate) fn identify(name: &str, start: &[u8]) -> String {
    const IMPORT: &str = "make a store of it with `slicefs import FILE DEST`, from a local disk";
    const ALONE: &str = "give it alone to `slicefs mount` or `slicefs import`";
    let name = name.to_ascii_lowercase();
    if start.is_empty() {
        return "it is an empty file; copy it again".into();
    }
    if name.ends_with(".gz")
        && start.starts_with(GZIP_MAGIC)
        && let Some(kind) = FileKind::of_name(&name)
    {
        let kind = kind.name();
        return format!(
            "it is {kind} file that is gzipped, so it cannot be read in place; {IMPORT}"
        );
    }
    if let Some(kind) = FileKind::of_start(start) {
        let remedy = if kind.is_mountable() { ALONE } else { IMPORT };
        return format!("it is {} file; {remedy}", kind.name());
    }
    if start.starts_with(HDF5_MAGIC) {
        return format!("it is an HDF5 file; {ALONE}");
    }
    match Foreign::find(&name, start) {
        Some(Foreign { name, remedy, .. }) => {
            format!("it is {name}, which slicefs does not read; {remedy}")
        }
        None => "it is a file of no format that slicefs reads; give a store's folder, or an HDF5, \
                 TIFF, MRC, NRRD, MetaImage, NIfTI or .npy file"
            .into(),
    }
}

/// What a file is that starts unlike the kind that its name says, and what to do with it.
pub(super) fn identify_misnamed(start: &[u8]) -> Option<String> {
    let rename = |name: &str, ending: &str| format!("{name} file; rename it to end in {ending}");
    if let Some(kind) = FileKind::of_start(start) {
        return Some(rename(kind.name(), kind.endings()[0]));
    }
    if start.starts_with(HDF5_MAGIC) {
        return Some(rename("an HDF5", ".h5"));
    }
    let Foreign { name, remedy, .. } = Foreign::find("", start)?;
    Some(format!("{name}; {remedy}"))
}
