//! Names below a dataset, and the files that they stand for. Nothing here opens a file or a store.
//!
//! A path such as `z_10..20+as_uint8/tif/z0012.tif` is read from left to right. Each folder name is
//! a list of *terms* (`term`), and each term turns one [`View`] into the next. A view has three
//! parts: its `geometry` says which voxels it selects and in what order, its `values` say how they
//! are converted, and its tiling cuts it into the slices or tiles that a folder lists.
//!
//! The last name picks one of those pieces, or the whole view, and a `layout` by its extension.
//! The result is a [`VoxelFile`], whose bytes are computed when they are read. It gets its voxels
//! through the [`Voxels`] trait, which the caller implements.

mod dataset;
mod dimension;
mod file;
#[cfg(any(test, fuzzing))]
pub(crate) mod fuzzing;
mod geometry;
mod ids;
mod info;
mod layout;
mod levels;
mod menu;
mod names;
pub(crate) mod number;
mod piece;
mod resample;
mod statistics;
mod term;
mod typo;
mod values;
mod whole;
mod worklist;

use std::sync::Arc;

use serde_json::{Map, Value};

use crate::error::{Error, Kind, Result, error, fail};
use crate::index::{Grid, Lattice, Parts, Position, Region, Tiling, element_count};
use crate::limits::MAX_FILE_BYTES;
pub(crate) use dataset::{Dataset, IdTable, Level, Voxels};
pub(crate) use file::VoxelFile;
use geometry::Geometry;
pub(crate) use ids::too_many_ids;
use layout::Layout;
pub(crate) use layout::Unfinished;
use term::Term;
use values::Values;
pub(crate) use whole::WholeView;

/// What a name in a view's folder stands for.
pub(crate) enum Entry {
    Folder(View),
    Info,
    /// A small read-only file, which is made anew at each lookup.
    Text(Vec<u8>),
    File(VoxelFile),
}

#[derive(Clone)]
pub(crate) struct View {
    dataset: Arc<Dataset>,
    geometry: Geometry,
    values: Arc<Values>,
    /// The files that are listed, and their layout.
    tiling: Tiling,
    layout: &'static Layout,
    big_endian: bool,
    pad: bool,
    stats: bool,
    menu: bool,
    out: Option<String>,
    ready: Option<String>,
}

impl View {
    /// The whole dataset, as raw slices.
    pub(crate) fn new(dataset: Dataset) -> Self {
        let geometry = Geometry::new(&dataset.shape, &dataset.axes);
        Self {
            values: Arc::new(Values::new(dataset.dtype, &dataset.fill)),
            dataset: Arc::new(dataset),
            tiling: geometry.slices(),
            geometry,
            layout: layout::RAW,
            big_endian: false,
            pad: false,
            stats: false,
            menu: false,
            out: None,
            ready: None,
        }
    }

    /// The view that `a+b` or `a/b` names within this one.
    pub(crate) fn with_terms(&self, terms: &str) -> Result<Self> {
        self.with(term::parse_path(terms)?)
    }

    /// Checks the syntax alone.
    pub(crate) fn check_terms(terms: &str) -> Result<()> {
        term::parse_path(terms)?;
        Ok(())
    }

    /// Whether terms that parse hold an axis's name that may be a misspelt keyword.
    pub(crate) fn may_be_misspelt(terms: &str) -> bool {
        term::parse_path(terms).is_ok_and(|terms| terms.iter().any(typo::may_be_misspelt))
    }

    /// Whether a name is terms, which may or may not apply.
    pub(crate) fn is_view_name(name: &str) -> bool {
        term::recognise(name).is_some()
    }

    fn with(&self, terms: Vec<Term>) -> Result<Self> {
        let mut view = self.clone();
        for term in terms {
            view.apply(term)?;
            view.geometry.arrange();
            view.check()?;
        }
        view.tiling = view.geometry.tiles_or_slices()?;
        if !view.menu {
            view.check_layout(view.layout)?;
        }
        Ok(view)
    }

    fn apply(&mut self, term: Term) -> Result<()> {
        let geometry = &mut self.geometry;
        match term {
            Term::Layout(layout) => (self.layout, self.menu) = (layout, false),
            Term::Menu => (self.menu, self.out, self.ready) = (true, None, None),
            Term::Out(name) => (self.out, self.menu) = (Some(name), false),
            Term::Ready(name) => (self.ready, self.menu) = (Some(name), false),
            Term::BigEndian => self.big_endian = true,
            Term::Pad => self.pad = true,
            Term::Stats => self.stats = true,
            Term::Plane(plane) => geometry.show_plane(plane)?,
            Term::Brackets(indexes) => geometry.select(&indexes)?,
            Term::At { axis, at } => geometry.pick(&axis, at)?,
            Term::Crop {
                axis,
                start,
                stop,
                step,
            } => geometry.crop(&axis, start, stop, step)?,
            Term::Axes(letters) => geometry.rename_axes(&letters)?,
            Term::Spacing(sizes) => geometry.declare_spacing(&sizes)?,
            Term::Rgb => geometry.interleave_channels()?,
            Term::Tiles(sizes) => geometry.set_tile(&sizes)?,
            Term::Halo(sizes) => geometry.set_halo(&sizes)?,
            Term::As(dtype) => Arc::make_mut(&mut self.values).convert_to(dtype)?,
            Term::Range(low, high) => Arc::make_mut(&mut self.values).stretch_range(low, high)?,
            Term::Linear => Arc::make_mut(&mut self.values).interpolate(),
            Term::Voxel(sizes) => {
                let stretches = geometry.resample(&sizes)?;
                Arc::make_mut(&mut self.values).resample(stretches)?;
            }
            Term::Ids { first_new } => {
                let table = ids::table_name(geometry);
                Arc::make_mut(&mut self.values).number_ids(table, first_new)?;
            }
        }
        Ok(())
    }

    /// What has to hold after every term.
    fn check(&self) -> Result<()> {
        if self.geometry.is_rgb() && !matches!(self.geometry.shape().last(), Some(3 | 4)) {
            fail!(
                Invalid,
                "rgb needs 3 or 4 channels; pick them first, as in c_..3"
            );
        }
        let bytes = element_count(self.geometry.source_shape())
            .and_then(|count| count.checked_mul(self.values.dtype().size() as u64));
        if bytes.is_none_or(|bytes| bytes > MAX_FILE_BYTES) {
            fail!(
                Unsupported,
                "the view is over the limit of {MAX_FILE_BYTES} bytes; use larger voxels or a \
                 smaller type"
            );
        }
        Ok(())
    }

    /// Fails if `layout` cannot hold the slices or tiles of this view.
    fn check_layout(&self, layout: &'static Layout) -> Result<()> {
        if self.tiling.cells().count() > 0 {
            piece::first(self, layout)?;
        }
        Ok(())
    }

    /// `None` leaves the name free for a scratch file. An error is a name that parses but cannot
    /// be served.
    pub(crate) fn lookup(&self, name: &str, voxels: &dyn Voxels) -> Result<Option<Entry>> {
        if name == ".info.json" || (self.menu && name == menu::INFO) {
            return Ok(Some(Entry::Info));
        }
        if self.menu && name == menu::README {
            return Ok(Some(Entry::Text(menu::readme(self).into_bytes())));
        }
        if name == ids::CSV
            && let Some(numbering) = self.values.numbering()
        {
            self.number_ids(voxels)?;
            return Ok(Some(Entry::Text(numbering.csv(voxels)?.into_bytes())));
        }
        if let Some(file) = self.file_named(name, voxels)? {
            self.number_ids(voxels)?;
            return Ok(Some(Entry::File(file)));
        }
        let Some(terms) = term::recognise(name) else {
            return Ok(None);
        };
        let view = self.with(terms)?;
        view.number_ids(voxels)?;
        Ok(Some(Entry::Folder(view)))
    }

    fn file_named(&self, name: &str, voxels: &dyn Voxels) -> Result<Option<VoxelFile>> {
        let Some((stem, extension)) = name.split_once('.') else {
            return Ok(None);
        };
        let Some(layout) = Layout::with_extension(extension) else {
            return Ok(None);
        };
        if stem == names::VOLUME && layout.has_volume() {
            return piece::volume(self, layout, voxels).map(Some);
        }
        if !layout.has_slices_beside(self.layout) {
            return Ok(None);
        }
        // A folder of tiles has the slices too, unlisted.
        let slices = self.geometry.is_tiled().then(|| self.geometry.slices());
        for tiling in [Some(&self.tiling), slices.as_ref()].into_iter().flatten() {
            if let Some(cell) = names::cell_named(&self.geometry, tiling, stem)? {
                return piece::slice_or_tile(self, tiling, &cell, layout, voxels).map(Some);
            }
        }
        Ok(None)
    }

    /// Under `ids`, gives the ids in this view their numbers, or fails if they are too many.
    fn number_ids(&self, voxels: &dyn Voxels) -> Result<()> {
        let Some(numbering) = self.values.numbering() else {
            return Ok(());
        };
        let stored = self.values.source(self.geometry.selection());
        numbering.scan(&stored.lattice(), &self.dataset.chunk, voxels)
    }

    /// The real name of a slice, tile or volume that is spelt in another letter case, or with
    /// `.tiff`. `None` if `name` is no such file, or is spelt as usual.
    pub(crate) fn usual_spelling(&self, name: &str) -> Option<String> {
        names::usual_spelling(self, name).filter(|usual| usual != name)
    }

    /// Why [`Self::lookup`] gave `None`.
    pub(crate) fn explain_unknown(&self, name: &str) -> Error {
        if !typo::has_extension(name)
            && let Err(error) = term::parse(name)
        {
            return Error::new(Kind::NotFound, error);
        }
        let first = self.name_of(&self.tiling.cells().start);
        let extensions: Vec<String> = Layout::all()
            .filter(|layout| layout.has_slices_beside(self.layout))
            .map(|layout| format!(".{}", layout.extension))
            .collect();
        error!(
            NotFound,
            "'{name}' is no file of this view; its files are named like {first} ({}), the whole \
             like volume.raw",
            extensions.join(", ")
        )
    }

    /// As [`Self::explain_unknown`], if the name seems to be meant as a view.
    pub(crate) fn explain_typo(&self, name: &str) -> Option<Error> {
        let is_axis = |word: &str| {
            let mut dimensions = self.geometry.dimensions().iter();
            dimensions.any(|dimension| dimension.name().eq_ignore_ascii_case(word))
        };
        typo::is_attempt(name, is_axis).then(|| self.explain_unknown(name))
    }

    /// Without `.info.json`.
    pub(crate) fn listed_count(&self) -> u64 {
        if self.menu {
            menu::entries(self).len() as u64
        } else {
            self.tiling.cells().count()
        }
    }

    /// The name of an entry, and whether it is a folder.
    pub(crate) fn listed(&self, number: u64) -> (String, bool) {
        if self.menu {
            let mut entries = menu::entries(self).into_iter();
            return entries.nth(number as usize).unwrap_or_default();
        }
        (self.name_of(&self.tiling.cells().nth(number)), false)
    }

    /// The size of every listed entry, where they are files that are sure to have the same.
    pub(crate) fn uniform_file_len(&self) -> Option<u64> {
        let may_differ =
            self.menu || self.dataset.sample_rank.is_some() || self.geometry.is_tiled();
        // Only a lookup learns of the coarser levels, which add to the size.
        if may_differ || self.layout.holds_levels || self.listed_count() == 0 {
            return None;
        }
        Some(piece::first(self, self.layout).ok()?.len())
    }

    /// The part of `.info.json` that describes `volume.raw`.
    pub(crate) fn info(&self) -> Map<String, Value> {
        info::describe(self)
    }

    /// The dataset's voxels that the view shows.
    pub(crate) fn stored_voxels(&self) -> Lattice {
        self.values.source(self.geometry.selection()).lattice()
    }

    pub(crate) fn out_name(&self) -> Option<&str> {
        self.out.as_deref()
    }

    pub(crate) fn ready_name(&self) -> Option<&str> {
        self.ready.as_deref()
    }

    pub(crate) fn tiling(&self) -> &Tiling {
        &self.tiling
    }

    /// The name of a listed slice or tile.
    pub(crate) fn name_of(&self, cell: &[u64]) -> String {
        let mut name = names::stem(&self.geometry, &self.tiling, cell);
        name.push('.');
        name + self.layout.extension
    }

    /// The cell of a listed name, with any extension or none.
    pub(crate) fn cell_of(&self, name: &str) -> Result<Position> {
        let stem = name.split('.').next().unwrap_or_default();
        names::cell_named(&self.geometry, &self.tiling, stem)?.ok_or_else(|| {
            error!(
                NotFound,
                "'{name}' is not a tile of this view; give a name that it lists"
            )
        })
    }

    /// The cells whose cores reach into a box of the dataset.
    pub(crate) fn cells_touching(&self, stored: &Region) -> Option<Region> {
        worklist::cells_touching(self, stored)
    }

    /// Shares the cells out among `count` workers. `objects` is the dataset's grid of stored objects.
    pub(crate) fn parts(&self, count: u32, objects: Option<&Grid>) -> Parts {
        let objects = objects.filter(|_| !self.values.is_resampled());
        let selection = self.geometry.selection();
        self.tiling
            .parts(count, objects.map(|grid| (selection, grid)))
    }

    /// One item of `slicefs tiles --json`.
    pub(crate) fn describe(&self, cell: &[u64]) -> Result<Value> {
        worklist::describe(self, cell)
    }
}
