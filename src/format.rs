//! Store formats. Each adds only metadata, addressing and coding, behind [`Array`]. A format reads
//! through `storage` and never writes: it hands the bytes to `volume`.

mod amended;
mod array;
mod axes;
pub(crate) mod compression;
pub(crate) mod create;
mod description;
pub(crate) mod edits;
mod file;
#[cfg(any(test, fuzzing))]
pub(crate) mod fuzzing;
pub(crate) mod hdf5;
mod hub;
mod identity;
mod image_file;
pub(crate) mod json;
mod listing;
mod metadata;
mod n5;
mod ome;
mod packing;
mod picture;
mod place;
mod precomputed;
mod ranges;
mod source;
mod table;
mod webknossos;
mod wkw;
mod zarr;

pub(crate) use array::{Array, ChangedChunks, ChunkSink, Located, MetadataEdit, StoredChunks};
pub(crate) use description::{Description, Pyramid};
pub(crate) use file::SourceFile;
pub(crate) use identity::{Continuity, Identity, record_creation};
pub(crate) use place::Place;
pub(crate) use source::{Node, Source};
#[cfg(any(test, fuzzing))]
pub(crate) use zarr::fuzz as fuzz_zarr;
