//! BigDataViewer datasets, shown as one pyramid for each setup.
//!
//! The voxels lie in `tTTTTT/sSS/L/cells`, and the factors of a setup's levels in
//! `sSS/resolutions`. The voxel size and the list of time points are in an XML file.

use std::sync::Arc;

use super::array::Hdf5Array;
use super::attributes::Attributes;
use super::container::Container;
use super::dataset::{self, Opening};
use super::datatype::numbers;
use super::group::{Members, find, require};
use super::is_lasting;
use super::object::Object;
use super::spim_data::{Setup, SpimData};
use super::stack::Stack;
use crate::error::{Error, Result, error, fail};
use crate::format::axes::centred_scale;
use crate::format::{Description, Node, Pyramid, SourceFile};
use crate::index::{Channel, Dtype, Placement, Region, Selection, fill};
use crate::storage::join;

const MAX_LEVELS: u64 = 64;

pub(super) struct BigDataViewer {
    /// The file that was named: the XML or the HDF5 one.
    entry: Arc<SourceFile>,
    root: Object,
    /// An error says why the XML file is done without.
    xml: Result<(Arc<SourceFile>, Arc<SpimData>)>,
}

impl BigDataViewer {
    pub(super) fn from_xml(file: &Arc<SourceFile>) -> Result<Self> {
        let xml = SpimData::read(file)?;
        let Some(name) = &xml.data_file else {
            fail!(
                Unsupported,
                "{}: it describes no BigDataViewer HDF5 file (its image loader is '{:.60}'); mount \
                 the images or the store that it names",
                file.address(),
                xml.loader
            );
        };
        Ok(Self {
            entry: file.clone(),
            root: Object::root(Container::linked(file, name)?)?,
            xml: Ok((file.clone(), xml)),
        })
    }

    /// `None` if the file has another layout.
    pub(super) fn from_hdf5(root: &Object) -> Result<Option<Self>> {
        let members = Members::of(root)?;
        let setups = members.numbers_after("s");
        let Some(first) = setups.first() else {
            return Ok(None);
        };
        let resolutions = match find(root, &format!("s{first:02}/resolutions")) {
            Err(error) if is_lasting(&error) => None,
            found => found?,
        };
        if resolutions.is_none() || members.numbers_after("t").is_empty() {
            return Ok(None);
        }
        let file = &root.container.file;
        let name = file.key().rsplit('/').next().unwrap_or_default();
        let stem = name.rsplit_once('.').map_or(name, |(stem, _)| stem);
        let beside = file.linked(&format!("{stem}.xml"));
        let xml = match beside.and_then(|xml| Ok((xml.clone(), SpimData::read(&xml)?))) {
            Err(error) if !is_lasting(&error) => return Err(error),
            xml => xml,
        };
        Ok(Some(Self {
            entry: file.clone(),
            root: root.clone(),
            xml,
        }))
    }

    /// `None` for a path that is no setup and no level.
    pub(super) fn node(&self, path: &str) -> Result<Option<Node>> {
        let (setup, level) = path.split_once('/').unwrap_or((path, ""));
        if path.is_empty() {
            return Ok(Some(Node::Group));
        }
        let Some(setup) = self.setups()?.into_iter().find(|id| name_of(*id) == setup) else {
            return Ok(None);
        };
        if level.is_empty() {
            return Ok(Some(Node::Group));
        }
        let factors = self.factors(setup)?;
        match (0..factors.len()).find(|number| number.to_string() == level) {
            Some(level) => self.open_level(setup, &factors, level).map(Some),
            None => Ok(None),
        }
    }

    /// `None` for a path that is neither the root nor a setup.
    pub(super) fn children(&self, path: &str) -> Result<Option<Vec<String>>> {
        let setups = self.setups()?;
        if path.is_empty() {
            return Ok(Some(setups.into_iter().map(name_of).collect()));
        }
        let Some(setup) = setups.into_iter().find(|id| name_of(*id) == path) else {
            return Ok(None);
        };
        let levels = 0..self.factors(setup)?.len();
        Ok(Some(levels.map(|level| level.to_string()).collect()))
    }

    fn setups(&self) -> Result<Vec<u64>> {
        Ok(Members::of(&self.root)?.numbers_after("s"))
    }

    /// For each level, how many of the finest voxels one of its own spans, with x first.
    fn factors(&self, setup: u64) -> Result<Vec<[f64; 3]>> {
        let object = require(&self.root, &format!("{}/resolutions", name_of(setup)))?;
        let table = dataset::open(&object, Opening::default())?;
        let form = table.form();
        if !matches!(form.grid.shape[..], [1..=MAX_LEVELS, 3]) || form.chunk_bytes() > 1 << 20 {
            fail!(Corrupt, "{object}: it is no table of factors; restore it");
        }
        let (whole, size) = (Region::whole(&form.grid.shape), form.item_size());
        let placement = Placement::dense(&Selection::of_region(&whole), size);
        let mut values = vec![0; whole.count() as usize * size];
        let mut decoded = vec![0; form.chunk_bytes()];
        let chunks: Vec<_> = form.grid.cells().positions().collect();
        for (chunk, fetched) in chunks.iter().zip(table.fetch(&chunks)?) {
            match fetched? {
                Some(encoded) => {
                    let outcome = form.coding.decode(&encoded, &mut decoded);
                    outcome.map_err(|error| error.within(&object))?;
                }
                None => fill(&mut decoded, &form.fill),
            }
            Placement::chunk(&form.grid, chunk, size).copy(&decoded, &placement, &mut values);
        }
        let factors = numbers(form.coding.voxel.dtype, &values);
        Ok(factors.as_chunks().0.to_vec())
    }

    fn time_points(&self) -> Result<Vec<u64>> {
        match &self.xml {
            Ok((_, xml)) if !xml.time_points.is_empty() => Ok(xml.time_points.clone()),
            _ => Ok(Members::of(&self.root)?.numbers_after("t")),
        }
    }

    fn open_level(&self, setup: u64, factors: &[[f64; 3]], level: usize) -> Result<Node> {
        let (name, time_points) = (name_of(setup), self.time_points()?);
        let group = require(&self.root, &name)?;
        let find_volume = {
            let (root, name, time_points) = (self.root.clone(), name.clone(), time_points.clone());
            move |t: u64, _channel: u64| {
                let view = format!("t{:05}/{name}", time_points[t as usize]);
                // A view may be missing as a whole, but one that is there has every level.
                match find(&root, &view)? {
                    Some(view) => require(&view, &format!("{level}/cells")).map(Some),
                    None => Ok(None),
                }
            }
        };
        let first = first_volume(&group, time_points.len() as u64, &find_volume)?;
        let stored = dataset::open(&first, Opening::default())?;
        let Ok(size) = stored.form().grid.shape[..].try_into() else {
            fail!(Corrupt, "{first}: it does not have three axes; restore it");
        };
        let as_unsigned = match Attributes::of(&group)?.text("dataType")? {
            Some(dtype) => dtype.starts_with("uint"),
            None => stored.form().coding.voxel.dtype == Dtype::I16,
        };
        let stack = Stack {
            time_points: time_points.len() as u64,
            channels: 1,
            size,
            is_padded: false,
            opening: Opening {
                as_unsigned,
                depth: 0,
            },
            find: Box::new(find_volume),
        };
        let (dataset, axes) = stack.open(&group)?;

        let mut description = dataset.form().describe("bdv");
        description.axes = axes;
        let key_of = |level: usize| join(self.entry.key(), &format!("{name}/{level}"));
        description.pyramid = Some(Pyramid {
            levels: (0..factors.len()).map(key_of).collect(),
            level,
        });
        self.describe(setup, factors, level, &mut description)?;
        if time_points.windows(2).any(|pair| pair[1] != pair[0] + 1) {
            description.warn(format!(
                "{}: its time points are not consecutive, and t counts only those that it has",
                self.entry.address()
            ));
        }
        let path = format!("{name}/{level}");
        let array = Hdf5Array::open(&self.entry, &path, &group, dataset, description);
        Ok(Node::Array(array))
    }

    /// Adds what the XML file says of a setup.
    fn describe(
        &self,
        setup: u64,
        factors: &[[f64; 3]],
        level: usize,
        description: &mut Description,
    ) -> Result<()> {
        let (stated, voxel_size) = match &self.xml {
            Ok((file, xml)) => {
                let stated = xml.setups.get(&setup).cloned().unwrap_or_default();
                let voxel_size = voxel_size(&stated).map_err(|error| error.within(file.address()));
                (stated, voxel_size)
            }
            Err(error) => (Setup::default(), Err(error.clone())),
        };
        if stated.name.is_some() {
            description.channels = vec![Channel {
                name: stated.name,
                ..Channel::default()
            }];
        }
        let voxel_size = match voxel_size {
            Ok(voxel_size) => voxel_size,
            Err(error) => {
                super::warn_if_failed(description, Err(error))?;
                None
            }
        };
        let is_a_unit = |unit: &&str| !matches!(*unit, "px" | "pixel" | "pixels");
        let unit = stated.unit.as_deref().filter(is_a_unit);
        let unit = unit.filter(|_| voxel_size.is_some());
        let voxel_size = voxel_size.unwrap_or([1.0; 3]);
        if unit.is_none() && voxel_size == [1.0; 3] && factors.len() == 1 {
            return Ok(());
        }
        for (number, axis) in description.axes.iter_mut().rev().take(3).enumerate() {
            let (factor, finest) = (factors[level][number], voxel_size[number]);
            axis.scale = centred_scale(factor * finest, (factor - 1.0) / 2.0 * finest, unit);
        }
        Ok(())
    }
}

fn name_of(setup: u64) -> String {
    format!("s{setup:02}")
}

/// The first view of a setup that can be found, which tells the size and type of all.
fn first_volume(
    setup: &Object,
    time_points: u64,
    find_volume: &dyn Fn(u64, u64) -> Result<Option<Object>>,
) -> Result<Object> {
    let mut failures: Vec<Error> = Vec::new();
    for t in 0..time_points {
        match find_volume(t, 0) {
            Ok(Some(volume)) => return Ok(volume),
            Ok(None) => {}
            Err(error) if is_lasting(&error) && failures.len() < 4 => failures.push(error),
            Err(error) => return Err(error),
        }
    }
    let never_recorded = || error!(Unsupported, "{setup}: no time point has a view of it");
    Err(failures.into_iter().next().unwrap_or_else(never_recorded))
}

/// With x first.
fn voxel_size(setup: &Setup) -> Result<Option<[f64; 3]>> {
    let Some(text) = &setup.voxel_size else {
        return Ok(None);
    };
    let sizes: Result<Vec<f64>, _> = text.split_whitespace().map(str::parse).collect();
    match sizes.as_deref() {
        Ok(&[x, y, z]) if [x, y, z].iter().all(|len| *len > 0.0 && len.is_finite()) => {
            Ok(Some([x, y, z]))
        }
        _ => fail!(
            Corrupt,
            "the voxel size '{text:.100}' is not three numbers above zero; correct it"
        ),
    }
}
