//! The flags that `create`, `import` and `downsample` share.

use clap::builder::{PossibleValue, PossibleValuesParser, TypedValueParser};

use crate::error::{Result, error, fail};
use crate::format::create::Format;
use crate::index::Dtype;
use crate::ingest::{Design, Length, Method};

#[derive(clap::Args)]
pub(super) struct DesignArgs {
    /// The store's format [default: zarr3]
    #[arg(long, ignore_case = true, value_parser = formats())]
    format: Option<Format>,
    /// The voxel type, by NumPy's name
    #[arg(long, value_name = "TYPE", value_parser = parse_dtype)]
    dtype: Option<Dtype>,
    /// The size of a voxel, such as 40nm,8nm,8nm, or one length for all spatial axes
    #[arg(long, value_name = "Z,Y,X", value_delimiter = ',', value_parser = Length::parse)]
    voxel_size: Vec<Length>,
    /// The shape of a chunk [default: up to 1 MiB, about a cube in the world]
    #[arg(long, value_name = "Z,Y,X", value_delimiter = ',', value_parser = parse_count)]
    chunks: Vec<u64>,
    /// The shape of a Zarr 3 shard in voxels [default: 256 MiB, for arrays over 4 GiB without --chunks]
    #[arg(long, value_name = "Z,Y,X", value_delimiter = ',', value_parser = parse_count)]
    shards: Vec<u64>,
    /// The side of a WKW file in voxels [default: 1024, or less if that holds the volume]
    #[arg(long, value_name = "N")]
    cube_size: Option<u64>,
    /// zstd, gzip, zlib, blosc, lz4, bzip2, xz, png, compressed_segmentation or none, as the format allows
    #[arg(long, value_name = "NAME[:LEVEL]")]
    codec: Option<String>,
    /// The value of voxels that were never written; other than 0 only in Zarr
    #[arg(long, value_name = "VALUE", allow_hyphen_values = true)]
    fill: Option<String>,
    /// The values are object ids, which must not be averaged
    #[arg(long)]
    labels: bool,
    /// The WKW layer [default: color], or a further image in a Zarr or N5 store
    #[arg(long, value_name = "NAME", value_parser = parse_name)]
    layer: Option<String>,
    /// The version of OME-Zarr [default: 0.5; 0.4 in Zarr 2; in an image of 0.6, that]
    #[arg(long, value_name = "VERSION", value_parser = ["0.4", "0.5", "0.6"])]
    ome_version: Option<String>,
}

impl From<DesignArgs> for Design {
    fn from(args: DesignArgs) -> Self {
        Self {
            format: args.format,
            dtype: args.dtype,
            voxel_size: args.voxel_size,
            chunks: args.chunks,
            shards: args.shards,
            cube_size: args.cube_size,
            codec: args.codec,
            fill: args.fill,
            labels: args.labels,
            layer: args.layer,
            ome_version: args.ome_version,
        }
    }
}

fn formats() -> impl TypedValueParser<Value = Format> {
    PossibleValuesParser::new(Format::all().map(Format::name))
        .try_map(|name| Format::from_name(&name).ok_or("there is no such format"))
}

pub(super) fn methods() -> impl TypedValueParser<Value = Method> {
    let described = |method: Method| {
        let (name, help) = match method {
            Method::Mean => (
                "mean",
                "The average; integers round to nearest, halves to even",
            ),
            Method::Mode => ("mode", "The most frequent value; of several, the smallest"),
            Method::Median => ("median", "The middle value; of two, the smaller"),
            Method::Nearest => ("nearest", "The voxel nearest the centre; of two, the first"),
            Method::Max => ("max", "The largest value"),
            Method::Min => ("min", "The smallest value"),
        };
        PossibleValue::new(name).help(help)
    };
    PossibleValuesParser::new(Method::ALL.map(described))
        .try_map(|name| Method::from_name(&name).ok_or("there is no such method"))
}

pub(super) fn parse_count(text: &str) -> Result<u64> {
    let count = text.trim().parse().ok().filter(|count| *count > 0);
    count.ok_or_else(|| {
        error!(
            Usage,
            "write whole numbers above zero, and a list with commas, as in 32,128,128"
        )
    })
}

fn parse_dtype(name: &str) -> Result<Dtype> {
    Dtype::from_name(name).ok_or_else(|| {
        error!(
            Usage,
            "choose one of {}",
            Dtype::ALL.map(Dtype::name).join(", ")
        )
    })
}

/// A name that is one plain directory on every storage.
pub(super) fn parse_name(name: &str) -> Result<String> {
    if name.is_empty()
        || name.starts_with('.')
        || !name
            .chars()
            .all(|c| c.is_alphanumeric() || "_-.".contains(c))
    {
        fail!(
            Usage,
            "use letters, digits, _, - and . in a name, and no leading dot"
        );
    }
    Ok(name.to_owned())
}
