//! The public interface. Whatever is here has to keep working in every later release.

use std::ops::Range;
use std::path::{Path, PathBuf};
use std::str::FromStr;
use std::sync::Arc;

use ndarray::{ArrayD, ArrayView, Dimension, IxDyn};

use crate::error::{Error, Result, error, fail};
use crate::format::{Node, Source};
use crate::fuse::{Mount, Options};
use crate::index::{self, Index};
use crate::volume::{Engine, Patch, Settings, Volume};

/// A store, a group, a dataset, or a folder of stores.
pub struct Store {
    source: Source,
    engine: Arc<Engine>,
}

impl Store {
    /// Opens a path, or a `file://`, `s3://`, `gs://` or `http(s)://` URL.
    ///
    /// # Errors
    /// If there is no such place, or no store in it.
    pub fn open(source: impl AsRef<str>) -> Result<Self> {
        Ok(Self {
            source: Source::open(source.as_ref())?,
            engine: Engine::new(Settings::default()),
        })
    }

    /// The paths of all datasets, including those that cannot be opened. A store that is itself a
    /// dataset has the one path `""`.
    ///
    /// # Errors
    /// If the storage cannot be read.
    pub fn datasets(&self) -> Result<Vec<String>> {
        dataset_paths(&self.source)
    }

    /// Opens a dataset by its path.
    ///
    /// # Errors
    /// If there is none, or its type or codec is not supported.
    pub fn dataset(&self, path: &str) -> Result<Dataset> {
        let path = path.trim_matches('/');
        match self.source.node(path)? {
            Some(Node::Array(array)) => Ok(Dataset(self.engine.watched_volume(
                &self.source,
                path,
                array,
            ))),
            Some(Node::Broken(error)) => Err(error),
            _ => fail!(
                NotFound,
                "{}: it has no dataset '{path}'",
                self.source.address()
            ),
        }
    }

    /// Mounts the store on an empty folder, and serves it on threads of this process.
    ///
    /// # Errors
    /// If the folder is unfit, or FUSE is not available to this user.
    pub fn mount(&self, mountpoint: impl AsRef<Path>, options: &MountOptions) -> Result<Mount> {
        Mount::start(self.source.clone(), mountpoint.as_ref(), &options.0)
    }
}

pub(crate) fn dataset_paths(source: &Source) -> Result<Vec<String>> {
    let (mut found, mut unvisited) = (Vec::new(), vec![String::new()]);
    while let Some(path) = unvisited.pop() {
        match source.node(&path)? {
            Some(Node::Group) => {
                for name in source.children(&path)?.iter().rev() {
                    unvisited.push(crate::storage::join(&path, name));
                }
            }
            Some(_) => found.push(path),
            None => {}
        }
    }
    Ok(found)
}

/// How to mount. The default is read-only, with the defaults of `slicefs mount`.
#[derive(Clone, Debug, Default)]
pub struct MountOptions(Options);

impl MountOptions {
    /// Allows writing.
    pub fn writable(mut self, writable: bool) -> Self {
        self.0.tree.writable = writable;
        self
    }

    /// Applies view terms, such as `xz+tif`, to every dataset.
    pub fn view(mut self, terms: impl Into<String>) -> Self {
        self.0.tree.view = terms.into();
        self
    }

    /// Bounds the memory for voxels.
    pub fn cache_size(mut self, bytes: u64) -> Self {
        self.0.tree.settings.cache_bytes = bytes;
        self
    }

    /// Keeps the journal and rejected files in this directory.
    pub fn state_dir(mut self, directory: impl Into<PathBuf>) -> Self {
        self.0.tree.state_dir = Some(directory.into());
        self
    }
}

/// A part of a dataset. Parse it from NumPy's syntax, such as `"7, 10:20, ::-2"`, or collect it
/// from one range per axis. Axes that it leaves out are taken whole.
#[derive(Clone, Debug)]
pub struct Selection(Vec<Index>);

impl Selection {
    /// The whole dataset.
    pub fn all() -> Self {
        Self(Vec::new())
    }
}

impl FromStr for Selection {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        Index::parse_list(text).map(Self)
    }
}

impl FromIterator<Range<u64>> for Selection {
    fn from_iter<I: IntoIterator<Item = Range<u64>>>(ranges: I) -> Self {
        let bound = |at: u64| Some(i64::try_from(at).unwrap_or(i64::MAX));
        let slice = |range: Range<u64>| Index::Slice {
            start: bound(range.start),
            stop: bound(range.end),
            step: 1,
        };
        Self(ranges.into_iter().map(slice).collect())
    }
}

mod sealed {
    pub trait Sealed: bytemuck::Pod {
        /// NumPy's names of the types that it can hold.
        const DTYPES: &[&str];
    }
}

/// A Rust type for the voxels of a dataset. `bool` is read as `u8`, `float16` as the `u16` of its
/// bits, and complex numbers as pairs.
pub trait Voxel: sealed::Sealed {}

macro_rules! voxels {
    ($($type:ty: $($name:literal)+),+) => {$(
        impl sealed::Sealed for $type { const DTYPES: &[&str] = &[$($name),+]; }
        impl Voxel for $type {}
    )+};
}

voxels! {
    u8: "uint8" "bool",
    u16: "uint16" "float16",
    u32: "uint32",
    u64: "uint64",
    i8: "int8",
    i16: "int16",
    i32: "int32",
    i64: "int64",
    f32: "float32",
    f64: "float64",
    [f32; 2]: "complex64",
    [f64; 2]: "complex128"
}

/// One array of a store, with its axes slowest first.
pub struct Dataset(Arc<Volume>);

impl Dataset {
    /// The length of each axis.
    pub fn shape(&self) -> &[u64] {
        self.0.description().shape()
    }

    /// The name of each axis.
    pub fn axes(&self) -> Vec<&str> {
        self.0
            .description()
            .axes
            .iter()
            .map(|axis| axis.name.as_str())
            .collect()
    }

    /// NumPy's name for the type of the voxels.
    pub fn dtype(&self) -> &str {
        self.0.description().dtype.name()
    }

    fn select<T: Voxel>(&self, selection: &Selection) -> Result<(index::Selection, Vec<usize>)> {
        if !T::DTYPES.contains(&self.dtype()) {
            fail!(
                Invalid,
                "{}: its voxels are {}, not {}",
                self.0.array().address(),
                self.dtype(),
                T::DTYPES[0]
            );
        }
        let selected = index::Selection::whole(self.shape())
            .select(&selection.0)
            .map_err(|error| error.within(self.0.array().address()))?;
        let shape = selected.shape().iter().map(|len| *len as usize).collect();
        Ok((selected, shape))
    }

    /// Reads a selection.
    ///
    /// # Errors
    /// If `T` is not the dataset's type, the selection is wrong or too large for memory, or a chunk
    /// cannot be read.
    pub fn read<T: Voxel>(&self, selection: &Selection) -> Result<ArrayD<T>> {
        let (selected, shape) = self.select::<T>(selection)?;
        let too_large = || {
            error!(
                TooLarge,
                "{}: {shape:?} voxels do not fit in memory; select fewer",
                self.0.array().address()
            )
        };
        let mut voxels = Vec::new();
        voxels
            .try_reserve_exact(selected.count() as usize)
            .map_err(|_| too_large())?;
        voxels.resize(selected.count() as usize, T::zeroed());
        self.0
            .read(&selected, bytemuck::cast_slice_mut(&mut voxels))?;
        ArrayD::from_shape_vec(IxDyn(&shape), voxels).map_err(|_| too_large())
    }

    /// Writes a selection, and returns when it is durably in the store. Each stored object is
    /// replaced atomically, and other writers' voxels in it are kept.
    ///
    /// # Errors
    /// If `values` lacks the selection's shape or the dataset's type, the dataset is read-only, or
    /// the store refuses. In the last case some objects may have been replaced.
    pub fn write<T: Voxel, D: Dimension>(
        &self,
        selection: &Selection,
        values: &ArrayView<T, D>,
    ) -> Result<()> {
        let (selected, shape) = self.select::<T>(selection)?;
        if values.shape() != shape {
            fail!(
                Invalid,
                "{}: the values have shape {:?}, but the selection {shape:?}",
                self.0.array().address(),
                values.shape()
            );
        }
        let voxels =
            bytemuck::cast_slice(values.as_standard_layout().as_slice().unwrap_or_default())
                .to_vec();
        self.0.write(&[Patch::in_memory(selected, voxels.into())])
    }
}
