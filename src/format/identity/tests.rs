use std::fs;
use std::path::Path;
use std::sync::Arc;

use super::*;
use crate::format::Source;
use crate::storage::LocalStorage;

/// A Zarr 2 array with one flat or nested key for each of its chunks.
struct Store {
    folder: tempfile::TempDir,
    storage: Arc<dyn Storage>,
    separator: &'static str,
}

impl Store {
    fn new(separator: &'static str, has_chunk: bool) -> Self {
        let folder = tempfile::tempdir().unwrap();
        let storage = Arc::new(LocalStorage::new(folder.path()));
        let store = Self {
            folder,
            storage,
            separator,
        };
        store.describe(2, "|u1");
        if has_chunk {
            store.write_chunk();
        }
        store
    }

    /// Writing a longer document each time tells the versions apart, however coarse the clock is.
    fn describe(&self, len: u64, dtype: &str) {
        let document = json!({
            "zarr_format": 2, "shape": [len, 2], "chunks": [2, 2], "dtype": dtype, "order": "C",
            "dimension_separator": self.separator,
        });
        let old = self.storage.stat("a/.zarray").unwrap();
        let padding = " ".repeat(old.map_or(0, |stat| stat.len as usize));
        let text = format!("{document}{padding}");
        self.storage.put("a/.zarray", text.as_bytes()).unwrap();
    }

    fn chunk_key(&self) -> String {
        format!("a/0{}0", self.separator)
    }

    fn write_chunk(&self) {
        self.storage.put(&self.chunk_key(), &[1; 4]).unwrap();
    }

    fn identity(&self, key: &str) -> Identity {
        let array = Source::open_key(&self.storage, key).unwrap();
        let mut identity = Identity::of(&*array);
        identity.gather_evidence(&*array).unwrap();
        identity
    }

    fn judge(&self, change: impl FnOnce(&Self)) -> Continuity {
        let stored = serde_json::to_string(&self.identity("a")).unwrap();
        change(self);
        let identity: Identity = serde_json::from_str(&stored).unwrap();
        let array = Source::open_key(&self.storage, "a").unwrap();
        identity.compare(&*array).unwrap()
    }

    fn path(&self) -> &Path {
        self.folder.path()
    }
}

#[test]
fn a_surviving_chunk_tells_growth_from_recreation() {
    type Change = fn(&Store);
    let cases: [(Change, Continuity); 7] = [
        (|_| {}, Continuity::Same),
        (Store::write_chunk, Continuity::Same),
        (|store| store.describe(2, "|u1"), Continuity::Same),
        (|store| store.describe(6, "|u1"), Continuity::Grown),
        (|store| store.describe(1, "|u1"), Continuity::Recreated),
        (|store| store.describe(2, "|i1"), Continuity::Recreated),
        (
            |store| {
                for chunks in ["a/0.0", "a/0"] {
                    store.storage.delete_tree(chunks).unwrap();
                }
                store.describe(6, "|u1");
            },
            Continuity::Unknown,
        ),
    ];
    for (number, (change, verdict)) in cases.into_iter().enumerate() {
        for separator in [".", "/"] {
            let store = Store::new(separator, true);
            assert_eq!(store.judge(change), verdict, "case {number}, '{separator}'");
        }
    }
}

#[test]
fn a_new_folder_holds_a_new_dataset() {
    let verdict = Store::new(".", false).judge(|store| {
        fs::rename(store.path().join("a"), store.path().join("old")).unwrap();
        store.describe(2, "|u1");
    });
    assert_eq!(verdict, Continuity::Recreated);
}

#[test]
fn a_creation_id_outweighs_the_rest() {
    let store = Store::new(".", false);
    write_creation_id(&*store.storage, "a").unwrap();
    let grow = |store: &Store| {
        store.describe(4, "|u1");
        write_creation_id(&*store.storage, "a").unwrap();
    };
    assert_eq!(store.judge(grow), Continuity::Grown);
    let recreate = |store: &Store| {
        store.storage.delete_tree("a/.slicefs").unwrap();
        write_creation_id(&*store.storage, "a").unwrap();
    };
    assert_eq!(store.judge(recreate), Continuity::Recreated);
}

#[test]
fn a_link_leads_to_the_same_dataset() {
    let store = Store::new(".", true);
    std::os::unix::fs::symlink("a", store.path().join("link")).unwrap();
    assert_eq!(store.identity("link"), store.identity("a"));
}
