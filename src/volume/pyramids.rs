//! `mount --downsample`: which pyramids have been written, and when to refresh them.
//!
//! The recomputing itself belongs to a higher layer, which hands it in as a function.

use std::collections::HashMap;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};

use parking_lot::Mutex;

use super::Engine;
use crate::error::{IoContext, Result, error};
use crate::format::Array;

/// A pyramid is refreshed when nothing has been published to it for this long.
const IDLE: Duration = Duration::from_secs(2);
const RETRY: Duration = Duration::from_secs(30);
const TICK: Duration = Duration::from_millis(250);

/// Recomputes what is stale in the pyramid that an array is a level of, and says whether all its
/// levels are then up to date.
pub(crate) type RefreshLevels = fn(&Arc<Engine>, &Arc<dyn Array>) -> Result<bool>;

#[derive(Default)]
pub(super) struct Pyramids {
    refresh_levels: OnceLock<RefreshLevels>,
    /// By the address of the finest level.
    waiting: Mutex<HashMap<String, Written>>,
    /// Held while refreshing. It is taken before `waiting`.
    is_stopped: Mutex<bool>,
}

/// A pyramid that may be stale.
struct Written {
    /// Any of its levels.
    level: Arc<dyn Array>,
    /// `None` while a write is being published.
    due: Option<Instant>,
}

/// What tells one pyramid from another. `None` for a dataset that is not one of several levels.
pub(super) fn finest_address(array: &dyn Array) -> Option<String> {
    match &array.description().pyramid.as_ref()?.levels[..] {
        [finest, _, ..] => Some(array.storage().address(finest)),
        _ => None,
    }
}

impl Pyramids {
    pub(super) fn follow(&self, refresh_levels: RefreshLevels) {
        self.refresh_levels.get_or_init(|| refresh_levels);
    }

    pub(super) fn is_following(&self) -> bool {
        self.refresh_levels.get().is_some()
    }

    /// Comes before a write is published. Refreshing in the middle of it would have to be repeated,
    /// so only a sync does that.
    pub(super) fn note_writing(&self, level: &Arc<dyn Array>) {
        self.note(level, None);
    }

    /// Also for a level that has just been opened, since others may have left its pyramid stale.
    pub(super) fn note_written(&self, level: &Arc<dyn Array>) {
        self.note(level, Some(Instant::now() + IDLE));
    }

    fn note(&self, level: &Arc<dyn Array>, due: Option<Instant>) {
        if self.is_following()
            && level.read_only_reason().is_none()
            && let Some(address) = finest_address(&**level)
        {
            let level = level.clone();
            self.waiting.lock().insert(address, Written { level, due });
        }
    }

    /// Starts a thread that refreshes idle pyramids, and that ends with the engine.
    pub(super) fn start_refreshing(&self, engine: &Arc<Engine>) -> Result<()> {
        if !self.is_following() {
            return Ok(());
        }
        let engine = Arc::downgrade(engine);
        let watch = move || {
            while let Some(engine) = engine.upgrade() {
                // Failures are reported, and tried again later.
                let _ = engine.pyramids.refresh(&engine, Some(Instant::now()));
                std::thread::sleep(TICK);
            }
        };
        let thread = std::thread::Builder::new().name("downsample".into());
        thread.spawn(watch).at("the downsampling thread")?;
        Ok(())
    }

    pub(super) fn refresh_all(&self, engine: &Arc<Engine>) -> Result<()> {
        self.refresh(engine, None)
    }

    /// Waits for the refresh under way, and starts no other.
    pub(super) fn stop(&self) {
        *self.is_stopped.lock() = true;
    }

    fn refresh(&self, engine: &Arc<Engine>, due_by: Option<Instant>) -> Result<()> {
        let is_stopped = self.is_stopped.lock();
        let (false, Some(refresh_levels)) = (*is_stopped, self.refresh_levels.get()) else {
            return Ok(());
        };
        let is_chosen = |_: &String, written: &mut Written| match due_by {
            Some(now) => written.due.is_some_and(|due| due <= now),
            None => true,
        };
        let chosen: Vec<_> = self.waiting.lock().extract_if(is_chosen).collect();
        let mut outcome = Ok(());
        for (address, Written { level, .. }) in chosen {
            let refreshed = catch_unwind(AssertUnwindSafe(|| refresh_levels(engine, &level)))
                .unwrap_or_else(|_| Err(error!(Io, "{address}: slicefs has a bug")));
            engine.note_refreshed(&address);
            if !matches!(refreshed, Ok(true)) {
                let due = Some(Instant::now() + RETRY);
                let again = Written { level, due };
                self.waiting.lock().entry(address).or_insert(again);
            }
            if let Err(error) = refreshed {
                let error = error.within("coarser levels stay stale");
                engine.report(&error);
                outcome = outcome.and(Err(error));
            }
        }
        outcome
    }
}
