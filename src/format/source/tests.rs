use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use serde_json::{Value, json};

use super::*;
use crate::storage::{Entry, Fetched, LocalStorage, Part, Receipt, Replacement, Stat, Version};

/// Local files with the abilities of a plain web server.
struct Unlistable(LocalStorage, AtomicUsize);

impl Storage for Unlistable {
    fn address(&self, key: &str) -> String {
        self.0.address(key)
    }

    fn get(&self, key: &str, part: Part) -> Result<Option<Fetched>> {
        self.1.fetch_add(1, Relaxed);
        self.0.get(key, part)
    }

    fn stat(&self, key: &str) -> Result<Option<Stat>> {
        self.1.fetch_add(1, Relaxed);
        self.0.stat(key)
    }

    fn list(&self, _: &str) -> Result<Vec<Entry>> {
        fail!(Unsupported, "cannot list")
    }

    fn is_directory(&self, _: &str) -> Result<bool> {
        Ok(true)
    }

    fn replace(&self, _: &str, _: Replacement) -> Result<Version> {
        fail!(ReadOnly, "cannot write")
    }

    fn holds(&self, _: &str, _: &Receipt) -> Result<bool> {
        Ok(false)
    }

    fn delete(&self, _: &str) -> Result<()> {
        fail!(ReadOnly, "cannot write")
    }
}

#[test]
fn storage_that_cannot_list_finds_children_in_metadata() {
    let folder = tempfile::tempdir().unwrap();
    let storage = Arc::new(Unlistable(
        LocalStorage::new(folder.path()),
        AtomicUsize::new(0),
    ));
    let put = |key, document: Value| {
        (&storage.0 as &dyn Storage)
            .put(key, document.to_string().as_bytes())
            .unwrap()
    };
    let array = json!({"zarr_format": 2, "shape": [2], "chunks": [2], "dtype": "|u1", "order": "C", "fill_value": 0});
    let levels = json!([{"path": "scale0/image"}, {"path": "./s1/"}, {"path": "../escape"}]);
    put(
        ".zmetadata",
        json!({"metadata": {".zgroup": {}, "image/.zattrs": {}, "deep/er/.zarray": {}}}),
    );
    put(
        "image/.zattrs",
        json!({"multiscales": [{"axes": ["T"], "datasets": levels}]}),
    );
    put("image/labels/.zattrs", json!({"labels": ["cells"]}));
    put("image/s1/.zarray", array.clone());
    put("unnamed/.zarray", array);
    put(
        "v3/zarr.json",
        json!({"node_type": "group", "consolidated_metadata": {"metadata": {"a/b": {}, "c": {}}}}),
    );

    let source = Source::at(storage.clone(), String::new());
    for (group, children) in [
        ("", "deep image"),
        ("deep", "er"),
        ("image", "labels s1 scale0"),
        ("image/scale0", "image"),
        ("image/labels", "cells"),
        ("v3", "a c"),
    ] {
        assert!(
            matches!(source.node(group), Ok(Some(Node::Group))),
            "{group}"
        );
        assert_eq!(source.children(group).unwrap().join(" "), children);
    }
    assert!(matches!(source.node("unnamed"), Ok(Some(Node::Array(_)))));
    assert!(matches!(source.node("image/../unnamed"), Ok(None)));

    storage.1.store(0, Relaxed);
    let Ok(Some(Node::Array(level))) = source.node("image/s1") else {
        panic!("no array")
    };
    let requests = storage.1.load(Relaxed);
    assert!(requests <= 8, "{requests} requests");
    let pyramid = level.description().pyramid.clone().unwrap();
    assert_eq!(
        (pyramid.levels, pyramid.level),
        (
            vec!["image/scale0/image".to_owned(), "image/s1".to_owned()],
            1
        )
    );
    assert_eq!(level.description().axes[0].name, "t");
}
