//! A writable tree that can be killed, and the calls that the kernel would make on it.

use std::sync::atomic::AtomicBool;

use super::*;
use crate::tree::ReadRequest;
use crate::volume::{LentRows, StateDir, WriteBack};

pub(super) const CALLER: Caller = Caller {
    thread: 0,
    uid: 0,
    gid: 0,
};
pub(super) const IN_PLACE: Access = Access {
    reads: false,
    writes: true,
    truncates: false,
    appends: false,
};
pub(super) const SAVE: Access = Access {
    truncates: true,
    ..IN_PLACE
};

/// It publishes only when asked. Dropping it is `kill -9`.
pub(super) struct Daemon {
    pub(super) tree: Tree,
    pub(super) engine: Arc<Engine>,
    pub(super) writeback: Arc<WriteBack>,
    /// Why the writes that it found were not all replayed.
    pub(super) held: Vec<String>,
}

fn writeback(scratch: &Path, engine: Arc<Engine>) -> Arc<WriteBack> {
    WriteBack::new(engine, StateDir::new(Some(&scratch.join("state"))).unwrap())
}

/// What `slicefs recover` does. Gives the reasons for what was held.
pub(super) fn recover(scratch: &Path, settings: Settings, policy: Held) -> Result<Vec<String>> {
    let writeback = writeback(scratch, Engine::new(settings));
    let recovered = writeback.recover(policy, None)?;
    let published = writeback.sync(None);
    writeback.close();
    published?;
    Ok(recovered.held.iter().map(ToString::to_string).collect())
}

pub(super) fn journals(scratch: &Path) -> Vec<PathBuf> {
    let entries = fs::read_dir(scratch.join("state/journals")).into_iter();
    let paths = entries.flatten().map(|entry| entry.unwrap().path());
    paths.filter(|path| path.extension().is_some()).collect()
}

/// Into the folder and the name.
fn split(path: &str) -> (&str, &str) {
    path.rsplit_once('/').unwrap_or(("", path))
}

impl Daemon {
    pub(super) fn start(source: Source, scratch: &Path, engine: Arc<Engine>, policy: Held) -> Self {
        let writeback = writeback(scratch, engine.clone());
        let tree = Tree::new(source.clone(), engine.clone(), Some(writeback.clone()), "").unwrap();
        let held = writeback.recover(policy, Some(&source)).unwrap().held;
        Self {
            tree,
            engine,
            writeback,
            held: held.iter().map(ToString::to_string).collect(),
        }
    }

    pub(super) fn open(&self, path: &str, access: Access) -> Result<HandleId> {
        let ino = self.tree.walk(path)?;
        Ok(self.tree.open(ino, access, CALLER)?.handle)
    }

    pub(super) fn create(&self, path: &str) -> Result<HandleId> {
        let (folder, name) = split(path);
        let folder = self.tree.walk(folder)?;
        Ok(self.tree.create(folder, name, SAVE, CALLER)?.1.handle)
    }

    pub(super) fn write(&self, handle: HandleId, offset: usize, bytes: &[u8]) {
        let written = self.tree.write(handle, offset as u64, bytes, Some(CALLER));
        written.unwrap();
    }

    pub(super) fn truncate(&self, path: &str, handle: Option<HandleId>, len: usize) {
        let ino = self.tree.walk(path).unwrap();
        self.tree.truncate(ino, handle, len as u64, CALLER).unwrap();
    }

    pub(super) fn rename(&self, from: &str, to: &str) -> Result<()> {
        let ((folder, name), (new_folder, new_name)) = (split(from), split(to));
        let (folder, new_folder) = (self.tree.walk(folder)?, self.tree.walk(new_folder)?);
        self.tree.rename(folder, name, new_folder, new_name, CALLER)
    }

    pub(super) fn unlink(&self, path: &str) {
        let (folder, name) = split(path);
        let folder = self.tree.walk(folder).unwrap();
        self.tree.unlink(folder, name, CALLER).unwrap();
    }

    pub(super) fn close(&self, handle: HandleId) -> Result<()> {
        let outcome = self.tree.flush(handle, CALLER);
        self.tree.release(handle);
        outcome
    }

    pub(super) fn save(&self, path: &str, values: &[u16]) {
        let handle = self.create(path).unwrap();
        self.write(handle, 0, &bytes_of(values));
        self.close(handle).unwrap();
    }

    /// The writer makes room for `count` voxels, and dies when it has written `values`.
    pub(super) fn save_until_killed(&self, path: &str, count: usize, values: &[u16]) {
        let handle = self.open(path, SAVE).unwrap();
        self.truncate(path, Some(handle), 2 * count);
        self.write(handle, 0, &bytes_of(values));
        // Nobody is left to hear the answer.
        let _ = self.tree.flush_as_killed(handle);
        self.tree.release(handle);
    }

    /// By the call that serves the kernel, whose reply may point into the cache.
    pub(super) fn read(&self, path: &str, offset: usize, len: usize) -> Result<Vec<u8>> {
        let handle = self.open(path, Access::default())?;
        let (mut buffer, mut lent) = (vec![0xEE; len], LentRows::default());
        let request = ReadRequest {
            lent: &mut lent,
            abandoned: &AtomicBool::new(false),
        };
        let outcome = (self.tree).serve_read(handle, offset as u64, &mut buffer, request);
        self.tree.release(handle);
        let reply = lent.complete(&buffer[..outcome?]);
        Ok(reply.iter().flat_map(|part| part.to_vec()).collect())
    }

    /// A read shares a load that is under way, and so may get a failure, or another program's
    /// voxels, from just before it began. After this, the next read sees the present.
    pub(super) fn wait_for_loads(&self) {
        wait_until(|| self.engine.readers.are_idle());
    }

    pub(super) fn voxels(&self) -> Vec<u16> {
        values_of(&self.read("volume.raw", 0, 2 * VOXELS).unwrap())
    }
}

impl Drop for Daemon {
    fn drop(&mut self) {
        self.writeback.close();
    }
}
