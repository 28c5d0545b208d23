//! Where a test's store lies, and a copy of all its objects.

use std::collections::BTreeMap;
use std::process::Command;

use bytes::Bytes;

use super::*;
use crate::storage::testing::Server;
use crate::storage::{self, Part, Storage, join};

/// Set in a test process whose environment leads to the test server.
const HAS_BUCKET: &str = "SLICEFS_TEST_HAS_BUCKET";

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Place {
    Local,
    /// Only within [`with_bucket`].
    Bucket,
    /// On a local disk, with a folder of edits over it.
    Edits,
}

impl Place {
    /// How many steps a random test takes. Each costs many requests in a bucket.
    pub(super) fn steps(self, usual: usize) -> usize {
        if self == Self::Bucket {
            usual / 2
        } else {
            usual
        }
    }
}

/// Runs `test` with an S3 server. Storage finds its server through the environment, so the test
/// with this `name` is run again in a process of its own.
pub(super) fn with_bucket(name: &str, test: impl FnOnce()) {
    if std::env::var_os(HAS_BUCKET).is_some() {
        return test();
    }
    let server = Server::start("s3_server.py", &[]);
    let mut command = Command::new(std::env::current_exe().unwrap());
    command.args(["--exact", name]).env_clear();
    command.envs(std::env::vars_os().filter(|(name, _)| name == "SLICEFS_MODEL_SEEDS"));
    command.envs(server.variables()).env(HAS_BUCKET, "1");
    let output = command.output().unwrap();
    let printed = String::from_utf8_lossy(&output.stdout);
    assert!(printed.contains("ok. 1 passed"), "{printed}{output:?}");
}

/// A folder of a test, in its scratch directory or in the bucket.
#[derive(Clone)]
pub(super) struct Folder {
    pub(super) address: String,
    storage: Arc<dyn Storage>,
    key: String,
}

/// The objects under a [`Folder`], by their paths in it.
pub(super) type Objects = BTreeMap<String, Bytes>;

impl Folder {
    pub(super) fn new(place: Place, scratch: &Path, name: &str) -> Self {
        let path = scratch.join(name);
        fs::create_dir_all(&path).unwrap();
        let address = match place {
            Place::Bucket => format!("s3://private{}", path.display()),
            Place::Local | Place::Edits => path.display().to_string(),
        };
        let (storage, key) = storage::open(&address).unwrap();
        Self {
            address,
            storage,
            key,
        }
    }

    pub(super) fn put(&self, path: &str, bytes: &[u8]) {
        self.storage.put(&join(&self.key, path), bytes).unwrap();
    }

    pub(super) fn delete(&self, path: &str) {
        self.storage.delete_tree(&join(&self.key, path)).unwrap();
    }

    pub(super) fn objects_under(&self, path: &str) -> Objects {
        let mut objects = Objects::new();
        for entry in self.storage.list(&join(&self.key, path)).unwrap() {
            let path = join(path, &entry.name);
            if entry.is_directory {
                objects.extend(self.objects_under(&path));
            } else {
                let whole = Part::Whole { at_most: 1 << 20 };
                let fetched = self.storage.get(&join(&self.key, &path), whole);
                objects.insert(path, fetched.unwrap().unwrap().bytes);
            }
        }
        objects
    }

    /// Leaves alone the objects that are as they were.
    pub(super) fn restore(&self, objects: &Objects) {
        let present = self.objects_under("");
        for path in present.keys().filter(|path| !objects.contains_key(*path)) {
            self.storage.delete(&join(&self.key, path)).unwrap();
        }
        for (path, bytes) in objects {
            if present.get(path) != Some(bytes) {
                self.put(path, bytes);
            }
        }
    }
}
