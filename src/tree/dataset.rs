//! One dataset of a mount, as the views see it.

mod id_table;

use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;

use super::permissions;
use crate::error::{Kind, Result, fail};
use crate::format::{Array, Source};
use crate::index::{Position, Selection};
use crate::view::{self, IdTable, Level, View, Voxels};
use crate::volume::{Engine, Reading, Volume};
use id_table::IdTables;
#[cfg(any(test, fuzzing))]
pub(crate) use id_table::csv::fuzz as fuzz_id_tables;

/// What all the datasets of a mount have in common.
pub(super) struct Mounted {
    pub(super) source: Source,
    pub(super) engine: Arc<Engine>,
    pub(super) is_writable: bool,
    /// `--share`.
    pub(super) is_shared: bool,
    /// Terms that are applied to every dataset.
    pub(super) terms: String,
    id_tables: IdTables,
}

impl Mounted {
    pub(super) fn new(
        source: Source,
        engine: Arc<Engine>,
        is_writable: bool,
        is_shared: bool,
        terms: &str,
    ) -> Arc<Self> {
        Arc::new(Self {
            source,
            engine,
            is_writable,
            is_shared,
            terms: terms.to_owned(),
            id_tables: IdTables::default(),
        })
    }
}

pub(crate) struct Dataset {
    pub(super) mounted: Arc<Mounted>,
    /// In the source.
    pub(super) path: String,
    pub(crate) volume: Arc<Volume>,
    /// The reading of the metadata that its views are made from.
    pub(crate) array: Arc<dyn Array>,
    /// The coarser levels that files have asked for. Open files know them by their places here, so
    /// none is ever removed.
    levels: Mutex<Vec<OpenLevel>>,
}

#[derive(Clone)]
struct OpenLevel {
    /// As the pyramid lists it.
    key: String,
    array: Arc<dyn Array>,
    volume: Arc<Volume>,
}

impl Dataset {
    pub(super) fn open(mounted: &Arc<Mounted>, path: &str, array: Arc<dyn Array>) -> Arc<Self> {
        let engine = &mounted.engine;
        Arc::new(Self {
            volume: engine.watched_volume(&mounted.source, path, array.clone()),
            mounted: mounted.clone(),
            path: path.to_owned(),
            array,
            levels: Mutex::default(),
        })
    }

    /// What the dataset's own folder shows.
    pub(super) fn view(&self) -> Result<View> {
        let (about, terms) = (self.array.description(), &self.mounted.terms);
        let whole = View::new(view::Dataset {
            shape: about.shape().into(),
            axes: about.axes.clone(),
            dtype: about.dtype,
            fill: about.fill.clone(),
            chunk: about.grid.cell.clone(),
            channels: about.channels.clone(),
            sample_rank: about.sample_rank,
        });
        if terms.is_empty() {
            return Ok(whole);
        }
        whole
            .with_terms(terms)
            .map_err(|error| error.within(format_args!("{}: --view {terms}", self.array.address())))
    }

    /// `reading` says which file is being read, so that the volume can read ahead.
    pub(super) fn voxels<'a>(&'a self, reading: Option<Reading<'a>>) -> impl Voxels + 'a {
        Reader {
            dataset: self,
            reading,
        }
    }

    /// Level `number` of the pyramid that `latest` describes, with its place in `self.levels`.
    fn level(&self, latest: &dyn Array, number: usize, key: &str) -> Result<(usize, OpenLevel)> {
        let known = self.levels.lock().clone();
        if let Some(place) = known.iter().rposition(|level| level.key == key)
            && let Ok(now) = known[place].volume.latest_array(self.volume.refresh())
            && now.description().shape() == known[place].array.description().shape()
        {
            return Ok((place, known[place].clone()));
        }
        let array = latest.open_level(number)?;
        // The level's own folder gets the same volume, so both see what either has cached or
        // written.
        let source = array.place().source();
        let level = OpenLevel {
            key: key.to_owned(),
            volume: self
                .mounted
                .engine
                .watched_volume(&source, "", array.clone()),
            array,
        };
        let mut levels = self.levels.lock();
        levels.push(level.clone());
        Ok((levels.len() - 1, level))
    }
}

struct Reader<'a> {
    dataset: &'a Dataset,
    reading: Option<Reading<'a>>,
}

impl Voxels for Reader<'_> {
    fn read(&self, selection: &Selection, out: &mut [u8]) -> Result<()> {
        let volume = &self.dataset.volume;
        volume.read_part(selection, out, self.reading, None)
    }

    fn read_level(&self, number: usize, selection: &Selection, out: &mut [u8]) -> Result<()> {
        let volume = match number.checked_sub(1) {
            None => self.dataset.volume.clone(),
            Some(place) => match self.dataset.levels.lock().get(place) {
                Some(level) => level.volume.clone(),
                None => fail!(Stale, "the pyramid has changed; open the file again"),
            },
        };
        volume.read(selection, out)
    }

    fn coarser_levels(&self) -> Result<Vec<Level>> {
        let latest = self.dataset.volume.latest_array(Duration::MAX)?;
        let own = self.dataset.array.description();
        let mut levels = Vec::new();
        let Some(pyramid) = &latest.description().pyramid else {
            return Ok(levels);
        };
        for (number, key) in pyramid.levels.iter().enumerate().skip(pyramid.level + 1) {
            let (place, level) = match self.dataset.level(&*latest, number, key) {
                Ok(found) => found,
                // Trouble that may pass is no reason to show another file.
                Err(error) if error.kind() == Kind::Io => return Err(error),
                Err(error) => {
                    self.dataset.mounted.engine.report(&error);
                    continue;
                }
            };
            // Or its voxels would reach people who may read only this level.
            if self.dataset.mounted.is_shared
                && !permissions::is_as_open(&*level.array, &*self.dataset.array)?
            {
                continue;
            }
            let about = level.array.description();
            if about.dtype == own.dtype && about.axes.len() == own.axes.len() {
                levels.push(Level {
                    number: place + 1,
                    shape: about.shape().into(),
                    axes: about.axes.clone(),
                });
            }
        }
        Ok(levels)
    }

    fn id_table(&self, name: &str) -> Result<Arc<dyn IdTable>> {
        let Dataset {
            mounted,
            volume,
            array,
            ..
        } = self.dataset;
        let is_writable = mounted.is_writable && volume.check_writable().is_ok();
        Ok(mounted.id_tables.get(&**array, name, is_writable)?)
    }

    fn sample_shape(&self, sample: &[u64]) -> Result<Position> {
        let volume = &self.dataset.volume;
        volume.latest_array(volume.refresh())?.sample_shape(sample)
    }
}
