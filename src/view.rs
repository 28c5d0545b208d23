//! Names below a dataset, and the files that they stand for. Nothing here opens a file or a store.
//!
//! A [`View`] is a selection of the dataset with its axes in the order of `volume.raw`, the steps
//! that change its values, and a tiling that cuts it into the files of a folder.

mod apply;
mod dimension;
mod file;
#[cfg(any(test, fuzzing))]
pub(crate) mod fuzzing;
pub(crate) mod layout;
pub(crate) mod number;
mod piece;
mod resample;
mod term;
mod typo;
mod values;
mod worklist;

use std::sync::Arc;

use serde_json::{Map, Value, json};

use crate::error::{Error, Kind, Result, error};
use crate::index::{Axis, Dtype, Position, Selection, Span, Tiling};
use dimension::Dimension;
pub(crate) use file::VoxelFile;
use layout::Layout;
use values::Values;

/// A dataset, as far as views need it.
pub(crate) trait Voxels {
    fn read(&self, selection: &Selection, out: &mut [u8]) -> Result<()>;
    /// Asked only of ragged arrays.
    fn sample_shape(&self, sample: &[u64]) -> Result<Position>;
}

pub(crate) enum Entry {
    Folder(View),
    Info,
    File(VoxelFile),
}

#[derive(Clone)]
pub(crate) struct View {
    /// Of what `selection` picks from: the dataset, or the dataset resampled.
    source_shape: Position,
    sample_rank: Option<usize>,
    selection: Selection,
    /// One for each axis of the selection.
    dimensions: Vec<Dimension>,
    /// The spatial axis that was dropped last.
    depth: Option<Axis>,
    values: Arc<Values>,
    /// The files that are listed.
    tiling: Tiling,
    layout: Layout,
    plane: [&'static str; 2],
    rgb: bool,
    big_endian: bool,
    pad: bool,
    menu: bool,
    out: Option<String>,
    ready: Option<String>,
}

impl View {
    pub(crate) fn new(
        shape: &[u64],
        axes: &[Axis],
        dtype: Dtype,
        fill: &[u8],
        sample_rank: Option<usize>,
    ) -> Self {
        let mut dimensions: Vec<Dimension> = Vec::new();
        for (axis, &len) in axes.iter().zip(shape) {
            // The name becomes part of file names, whatever the store calls it.
            let safe = axis.name.chars().take(32).map(|letter| {
                if term::is_axis_character(letter) {
                    letter
                } else {
                    '_'
                }
            });
            let safe: String = safe.collect();
            let name = match safe.trim_start_matches('-') {
                "" => "d",
                name => name,
            };
            let name = apply::unused_name(name, dimensions.iter());
            dimensions.push(Dimension::new(
                Axis {
                    name,
                    ..axis.clone()
                },
                len,
            ));
        }
        let mut view = Self {
            source_shape: shape.into(),
            sample_rank,
            selection: Selection::whole(shape),
            dimensions,
            depth: None,
            values: Arc::new(Values::new(dtype, fill)),
            tiling: Tiling::default(),
            layout: Layout::Raw,
            plane: ["y", "x"],
            rgb: false,
            big_endian: false,
            pad: false,
            menu: false,
            out: None,
            ready: None,
        };
        view.arrange();
        view.tiling = view.slices();
        view
    }

    /// The view that `a+b` or `a/b` names within this one.
    pub(crate) fn with_terms(&self, terms: &str) -> Result<Self> {
        self.with(parse_path(terms)?)
    }

    /// Checks the syntax alone.
    pub(crate) fn check_terms(terms: &str) -> Result<()> {
        parse_path(terms).map(drop)
    }

    /// Whether terms that parse hold an axis's name that may be a misspelt keyword.
    pub(crate) fn may_be_misspelt(terms: &str) -> bool {
        parse_path(terms).is_ok_and(|terms| terms.iter().any(typo::may_be_misspelt))
    }

    /// Whether a name is terms, which may or may not apply.
    pub(crate) fn is_view_name(name: &str) -> bool {
        term::recognise(name).is_some()
    }

    fn with(&self, terms: Vec<term::Term>) -> Result<Self> {
        let mut view = self.clone();
        terms.into_iter().try_for_each(|term| view.apply(term))?;
        view.tiling = view.cut()?;
        if !view.menu && view.listed_count() > 0 {
            view.first_file(view.layout)?;
        }
        Ok(view)
    }

    /// `None` leaves the name free for a scratch file. An error is a name that parses but cannot be served.
    pub(crate) fn lookup(&self, name: &str, voxels: &dyn Voxels) -> Result<Option<Entry>> {
        if name == ".info.json" || (self.menu && name == "info.json") {
            return Ok(Some(Entry::Info));
        }
        if let Some((stem, extension)) = name.split_once('.') {
            if let Some(layout) = Layout::from_extension(extension).filter(|_| stem == "volume") {
                return Ok(Some(Entry::File(self.volume(layout)?)));
            }
            if let Some(layout) = term::slice_layout(extension) {
                for tiling in
                    std::iter::once(&self.tiling).chain(&self.is_tiled().then(|| self.slices()))
                {
                    if let Some(cell) = self.cell_named(tiling, stem)? {
                        return Ok(Some(Entry::File(
                            self.piece(tiling, &cell, layout, voxels)?,
                        )));
                    }
                }
            }
        }
        term::recognise(name)
            .map(|terms| self.with(terms).map(Entry::Folder))
            .transpose()
    }

    /// Why [`Self::lookup`] gave `None`.
    pub(crate) fn explain_unknown(&self, name: &str) -> Error {
        if !typo::has_extension(name)
            && let Err(error) = term::parse(name)
        {
            return error.with_kind(Kind::NotFound);
        }
        let first = self.name_of(&self.tiling.cells().start);
        error!(
            NotFound,
            "'{name}' is no file of this view; its files are named like {first} (.raw, .tif, .npy or .mrc), the whole like volume.raw"
        )
    }

    /// As [`Self::explain_unknown`], if the name seems to be meant as a view.
    pub(crate) fn explain_typo(&self, name: &str) -> Option<Error> {
        let is_axis = |word: &str| {
            self.dimensions
                .iter()
                .any(|dimension| dimension.name().eq_ignore_ascii_case(word))
        };
        typo::is_attempt(name, is_axis).then(|| self.explain_unknown(name))
    }

    /// Without `.info.json`.
    pub(crate) fn listed_count(&self) -> u64 {
        if self.menu {
            self.menu_entries().len() as u64
        } else {
            self.tiling.cells().count()
        }
    }

    /// The name of an entry, and whether it is a folder.
    pub(crate) fn listed(&self, number: u64) -> (String, bool) {
        if self.menu {
            return self
                .menu_entries()
                .into_iter()
                .nth(number as usize)
                .unwrap_or_default();
        }
        (self.name_of(&self.tiling.cells().nth(number)), false)
    }

    fn menu_entries(&self) -> Vec<(String, bool)> {
        let fits =
            |layout: &Layout| self.tiling.cells().count() == 0 || self.first_file(*layout).is_ok();
        let folders = [Layout::Raw, Layout::Tif]
            .into_iter()
            .filter(fits)
            .map(|layout| (layout.extension().into(), true));
        let files = self.volume_names().into_iter().chain(["info.json".into()]);
        folders.chain(files.map(|name| (name, false))).collect()
    }

    fn volume_names(&self) -> Vec<String> {
        let fitting = Layout::ALL
            .into_iter()
            .filter(|layout| self.volume(*layout).is_ok());
        fitting
            .map(|layout| format!("volume.{}", layout.extension()))
            .collect()
    }

    fn first_file(&self, layout: Layout) -> Result<VoxelFile> {
        self.file(
            &self.selection,
            &self.tiling,
            &self.tiling.cells().start,
            layout,
        )
    }

    /// The size of every listed entry, where they are files that are sure to have the same.
    pub(crate) fn uniform_file_len(&self) -> Option<u64> {
        let alike =
            !self.menu && self.sample_rank.is_none() && !self.is_tiled() && self.listed_count() > 0;
        let first = alike.then(|| self.first_file(self.layout).ok()).flatten()?;
        Some(first.len())
    }

    /// The part of `.info.json` that describes `volume.raw`.
    pub(crate) fn info(&self) -> Map<String, Value> {
        let axes: Vec<Axis> = (0..self.dimensions.len())
            .map(|axis| self.dimensions[axis].shown(self.span(axis), 0))
            .collect();
        let each = |value: &dyn Fn(&Axis) -> Value| axes.iter().map(value).collect::<Value>();
        let mut info = Map::new();
        let mut add = |key: &str, value: Value| info.insert(key.into(), value);
        add("shape", json!(self.selection.shape()));
        add("axes", each(&|axis| json!(axis.name)));
        add("dtype", json!(self.dtype().name()));
        add(
            "byte_order",
            json!(if self.big_endian { "big" } else { "little" }),
        );
        add(
            "voxel_size",
            each(&|axis| json!(axis.scale.as_ref().map(|scale| scale.step))),
        );
        add(
            "origin",
            each(&|axis| json!(axis.scale.as_ref().map(|scale| scale.origin()))),
        );
        add(
            "unit",
            each(&|axis| json!(axis.scale.as_ref().and_then(|scale| scale.unit.as_ref()))),
        );
        add("voxel_offset", each(&|axis| json!(axis.voxel_offset)));
        if self.is_tiled() {
            add(
                "tile",
                (0..axes.len()).map(|axis| self.tiling.size(axis)).collect(),
            );
            add(
                "halo",
                (0..axes.len()).map(|axis| self.tiling.halo(axis)).collect(),
            );
        }
        let planes = [("xz", ["z", "x"]), ("yz", ["z", "y"])];
        let has = |name: &&str| axes.iter().any(|axis| axis.name == *name);
        let layouts = ["raw", "tif", "npy", "mrc"]
            .into_iter()
            .filter(|name| self.with_terms(name).is_ok());
        let planes = planes
            .into_iter()
            .filter(|(_, names)| names.iter().all(has))
            .map(|(name, _)| name);
        let folders = layouts.chain(["menu"]).chain(planes).map(String::from);
        add("views", folders.chain(self.volume_names()).collect());
        info
    }

    pub(crate) fn out_name(&self) -> Option<&str> {
        self.out.as_deref()
    }

    pub(crate) fn ready_name(&self) -> Option<&str> {
        self.ready.as_deref()
    }

    fn is_tiled(&self) -> bool {
        self.dimensions
            .iter()
            .any(|dimension| dimension.tile.is_some())
    }

    fn dtype(&self) -> Dtype {
        self.values.dtype()
    }

    /// The source positions along one of the view's axes.
    fn span(&self, axis: usize) -> Span {
        self.selection.axes()[axis].map_or(Span::whole(1), |source| self.selection.spans()[source])
    }
}

fn parse_path(path: &str) -> Result<Vec<term::Term>> {
    let components = path.split('/').filter(|component| !component.is_empty());
    Ok(components
        .map(term::parse)
        .collect::<Result<Vec<_>>>()?
        .concat())
}
