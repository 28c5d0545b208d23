//! What `import` and `downsample` share: their memory, their spill files and their progress bar.

use std::fs::File;
use std::path::PathBuf;
use std::sync::Arc;

use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};

use crate::error::{IoContext, Result, fail};
use crate::format::Array;
use crate::volume::{Engine, Settings, Volume};

pub(crate) struct Resources {
    settings: Settings,
}

impl Resources {
    pub(crate) fn new(cache_bytes: Option<u64>, spill_dir: Option<PathBuf>) -> Self {
        let usual = Settings::default();
        let cache_bytes = cache_bytes.unwrap_or(usual.cache_bytes);
        Self {
            settings: Settings {
                cache_bytes,
                spill_dir: spill_dir.unwrap_or_else(|| usual.spill_dir.clone()),
                ..usual
            },
        }
    }

    /// Memory goes in quarters: to the voxels being stored, to those that come next, to the threads
    /// that make them, and to chunks.
    pub(super) fn quarter(&self) -> u64 {
        self.settings.cache_bytes / 4
    }

    /// How many threads may each hold `bytes`, up to one for each core.
    pub(super) fn threads(&self, bytes: u64) -> usize {
        self.threads_up_to(self.settings.threads.max(1), bytes)
    }

    pub(super) fn threads_up_to(&self, most: usize, bytes: u64) -> usize {
        (self.quarter() / bytes.max(1)).clamp(1, most as u64) as usize
    }

    /// For work that uses no chunk twice, and so needs no cache beyond the objects in hand.
    pub(super) fn volume(&self, array: Arc<dyn Array>) -> Arc<Volume> {
        let description = array.description();
        let per_object: u64 = description.chunks_per_object.iter().flatten().product();
        let chunks = per_object.max(8 * self.settings.threads as u64);
        let enough = chunks.saturating_mul(4 * description.chunk_bytes() as u64);
        self.volume_within(array, enough.max(64 << 20).min(self.quarter()))
    }

    /// For reads that come back to the same chunks.
    pub(super) fn cached(&self, array: Arc<dyn Array>) -> Arc<Volume> {
        self.volume_within(array, self.quarter())
    }

    fn volume_within(&self, array: Arc<dyn Array>, cache_bytes: u64) -> Arc<Volume> {
        let settings = Settings {
            cache_bytes,
            ..self.settings.clone()
        };
        Engine::new(settings).volume(array)
    }

    /// A file with no name, so that it goes however the process ends.
    pub(super) fn spill_file(&self) -> Result<Arc<File>> {
        tempfile::tempfile_in(&self.settings.spill_dir)
            .map(Arc::new)
            .at(self.spill_name())
    }

    pub(super) fn spill_dir(&self) -> &std::path::Path {
        &self.settings.spill_dir
    }

    pub(super) fn spill_name(&self) -> String {
        format!("{} (--spill-dir)", self.settings.spill_dir.display())
    }
}

/// Share `number` of `count`, counted from 1.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Share {
    pub(crate) number: u64,
    pub(crate) count: u64,
}

impl std::str::FromStr for Share {
    type Err = crate::Error;

    fn from_str(text: &str) -> Result<Self> {
        if let Some((number, count)) = text.split_once('/')
            && let (Ok(number), Ok(count)) = (number.parse(), count.parse())
            && (1..=count).contains(&number)
        {
            return Ok(Self { number, count });
        }
        fail!(Usage, "write K/N with K from 1 to N, such as 2/8")
    }
}

impl Share {
    /// This share of `len` items.
    pub(crate) fn of(self, len: u64) -> std::ops::Range<u64> {
        let edge =
            |shares: u64| (u128::from(len) * u128::from(shares) / u128::from(self.count)) as u64;
        edge(self.number - 1)..edge(self.number)
    }
}

/// Drawn only on a terminal.
pub(super) fn progress_bar(bytes: u64) -> ProgressBar {
    let style = ProgressStyle::with_template(
        "{wide_bar} {bytes}/{total_bytes}, {bytes_per_sec}, {eta} left",
    );
    let style = style.unwrap_or_else(|_| ProgressStyle::default_bar());
    ProgressBar::new(bytes)
        .with_style(style)
        .with_finish(ProgressFinish::AndClear)
}

/// Zeroed memory, or an error where an image claims more than the machine has.
pub(super) fn buffer(bytes: u64) -> Result<Vec<u8>> {
    if Vec::<u8>::new().try_reserve_exact(bytes as usize).is_err() {
        fail!(
            TooLarge,
            "{bytes} bytes do not fit in memory; use smaller sections or a larger machine"
        );
    }
    Ok(vec![0; bytes as usize])
}
