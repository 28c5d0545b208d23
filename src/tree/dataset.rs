//! One dataset of a mount, as the views see it.

use std::sync::Arc;

use crate::error::Result;
use crate::format::{Array, Source};
use crate::index::{Position, Selection};
use crate::view::{View, Voxels};
use crate::volume::{Engine, Reading, Volume};

/// What all the datasets of a mount have in common.
pub(super) struct Mounted {
    pub(super) source: Source,
    pub(super) engine: Arc<Engine>,
    pub(super) is_writable: bool,
    /// Terms that are applied to every dataset.
    pub(super) terms: String,
}

impl Mounted {
    pub(super) fn new(
        source: Source,
        engine: Arc<Engine>,
        is_writable: bool,
        terms: &str,
    ) -> Arc<Self> {
        Arc::new(Self {
            source,
            engine,
            is_writable,
            terms: terms.to_owned(),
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
}

impl Dataset {
    pub(super) fn open(mounted: &Arc<Mounted>, path: &str, array: Arc<dyn Array>) -> Arc<Self> {
        let engine = &mounted.engine;
        Arc::new(Self {
            volume: engine.watched_volume(&mounted.source, path, array.clone()),
            mounted: mounted.clone(),
            path: path.to_owned(),
            array,
        })
    }

    /// What the dataset's own folder shows.
    pub(super) fn view(&self) -> Result<View> {
        let (about, terms) = (self.array.description(), &self.mounted.terms);
        let whole = View::new(
            about.shape(),
            &about.axes,
            about.dtype,
            &about.fill,
            self.array.description().sample_rank,
        );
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

    fn sample_shape(&self, sample: &[u64]) -> Result<Position> {
        let volume = &self.dataset.volume;
        volume.latest_array(volume.refresh())?.sample_shape(sample)
    }
}
