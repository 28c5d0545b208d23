//! The calls that decide what a crash leaves on a local disk. Stores and journals make them here,
//! so that tests can stop at each one, make it fail, and know what has been synced.

use std::fs::File;
use std::io;
use std::path::Path;

/// What a call does. `Write` is any change that is not yet synced, to content or to names.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Step {
    Read,
    Write,
    SyncFile,
    SyncDirectory,
}

/// Makes `call`, which does that kind of step on that path.
#[cfg(not(test))]
pub(crate) fn step<T>(_: Step, _: &Path, call: impl FnOnce() -> io::Result<T>) -> io::Result<T> {
    call()
}

#[cfg(test)]
pub(crate) use watch::step;

pub(crate) fn sync_file(file: &File, path: &Path) -> io::Result<()> {
    step(Step::SyncFile, path, || file.sync_all())
}

pub(crate) fn sync_directory(path: &Path) -> io::Result<()> {
    step(Step::SyncDirectory, path, || File::open(path)?.sync_all())
}

#[cfg(test)]
pub(crate) mod watch {
    use std::io;
    use std::path::{Path, PathBuf};
    use std::sync::{Arc, Weak};

    use parking_lot::Mutex;

    use super::Step;

    /// Sees the steps below one directory, one at a time.
    pub(crate) trait Watcher: Send {
        /// An error takes the place of the step.
        fn before(&mut self, step: Step, path: &Path) -> io::Result<()>;
        fn after(&mut self, step: Step, path: &Path);
    }

    type Watch = (PathBuf, Weak<Mutex<dyn Watcher>>);
    static WATCHES: Mutex<Vec<Watch>> = Mutex::new(Vec::new());

    /// Lasts as long as the watcher does.
    pub(crate) fn watch(root: &Path, watcher: Arc<Mutex<dyn Watcher>>) {
        let mut watches = WATCHES.lock();
        watches.retain(|(_, watcher)| watcher.strong_count() > 0);
        watches.push((root.to_owned(), Arc::downgrade(&watcher)));
    }

    pub(crate) fn step<T>(
        step: Step,
        path: &Path,
        call: impl FnOnce() -> io::Result<T>,
    ) -> io::Result<T> {
        let is_above = |root: &Path| {
            path.as_os_str()
                .as_encoded_bytes()
                .starts_with(root.as_os_str().as_encoded_bytes())
        };
        let watcher = WATCHES
            .lock()
            .iter()
            .find(|(root, _)| is_above(root))
            .and_then(|(_, watcher)| watcher.upgrade());
        let Some(watcher) = watcher else {
            return call();
        };
        let mut watcher = watcher.lock();
        watcher.before(step, path)?;
        call().inspect(|_| watcher.after(step, path))
    }
}
