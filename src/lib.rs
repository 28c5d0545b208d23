//! Mounts chunked volumes (Zarr, N5, WKW, precomputed, Hub) as folders of slice files, and reads
//! and writes them as [`ndarray`] arrays.
//!
//! ```
//! use slicefs::ndarray::Array2;
//! use slicefs::{MountOptions, Store};
//!
//! # fn main() -> Result<(), Box<dyn std::error::Error>> {
//! # let scratch = tempfile::tempdir()?;
//! # let (scan, mnt) = (scratch.path().join("scan.zarr"), scratch.path().join("mnt"));
//! # std::fs::create_dir_all(scan.join("raw"))?;
//! # std::fs::create_dir(&mnt)?;
//! # std::fs::write(scan.join(".zgroup"), r#"{"zarr_format": 2}"#)?;
//! # std::fs::write(scan.join("raw/.zarray"), r#"{"zarr_format": 2, "shape": [8, 20, 30], "chunks": [4, 16, 16],
//! #     "dtype": "<u2", "fill_value": 0, "order": "C", "compressor": null, "filters": null}"#)?;
//! # let scan = scan.to_string_lossy();
//! let store = Store::open(scan)?;
//! assert_eq!(store.datasets()?, ["raw"]);
//!
//! let raw = store.dataset("raw")?;
//! raw.write(&"7, :2, :3".parse()?, &Array2::from_elem((2, 3), 500u16).view())?;
//! let row = raw.read::<u16>(&"-1, 0, 4::-2".parse()?)?;
//! assert_eq!(row.as_slice(), Some(&[0, 500, 500][..]));
//!
//! let mount = store.mount(&mnt, &MountOptions::default())?;
//! let slice = std::fs::read(mnt.join("raw/z0007.raw"))?;
//! assert_eq!(slice[..2], 500u16.to_le_bytes());
//! mount.unmount()?;
//! # Ok(())
//! # }
//! ```

mod budget;
mod cli;
mod disk;
mod error;
mod format;
mod fuse;
mod image;
mod index;
mod ingest;
mod library;
mod limits;
mod random;
mod storage;
mod tree;
mod view;
mod volume;

#[doc(hidden)]
pub use cli::main;
pub use error::{Error, Kind as ErrorKind, Result};
pub use fuse::Mount;
pub use library::{Dataset, MountOptions, Selection, Store, Voxel};
pub use ndarray;

#[cfg(doctest)]
#[doc = include_str!("../docs/library.md")]
struct LibraryManual;

#[cfg(any(test, fuzzing))]
#[doc(hidden)]
pub mod fuzzing;
