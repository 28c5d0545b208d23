//! Extended attributes. File servers and `cp -a` need them to be accepted. No store has a place
//! for them, so they are kept in memory, by path, and the longest unused make way for new ones.

use std::collections::BTreeMap;
use std::sync::Arc;

use lru::LruCache;
use parking_lot::Mutex;

use crate::error::{Result, fail};

const MOST_BYTES: usize = 8 << 20;
const MOST_BYTES_FOR_ONE_FILE: usize = 256 << 10;
/// What a file, and each of its attributes, costs beyond its text.
const OVERHEAD: usize = 256;

type Values = BTreeMap<Vec<u8>, Vec<u8>>;

struct Table {
    by_path: LruCache<Arc<str>, Values>,
    bytes: usize,
}

fn size(path: &str, values: &Values) -> usize {
    let sizes = values.iter().map(|(name, value)| name.len() + value.len());
    path.len() + sizes.sum::<usize>() + (values.len() + 1) * OVERHEAD
}

impl Table {
    fn take(&mut self, path: &str) -> Values {
        let Some(values) = self.by_path.pop(path) else {
            return Values::new();
        };
        self.bytes -= size(path, &values);
        values
    }

    /// `path` must have been taken.
    fn put(&mut self, path: Arc<str>, values: Values) {
        if values.is_empty() {
            return;
        }
        self.bytes += size(&path, &values);
        self.by_path.put(path, values);
        while self.bytes > MOST_BYTES
            && let Some((path, values)) = self.by_path.pop_lru()
        {
            self.bytes -= size(&path, &values);
        }
    }
}

pub(super) struct Xattrs(Mutex<Table>);

impl Xattrs {
    pub(super) fn new() -> Self {
        Self(Mutex::new(Table {
            by_path: LruCache::unbounded(),
            bytes: 0,
        }))
    }

    pub(super) fn get(&self, path: &str, name: &[u8]) -> Option<Vec<u8>> {
        self.0.lock().by_path.get(path)?.get(name).cloned()
    }

    /// Each is followed by a zero byte, as `listxattr` gives them.
    pub(super) fn names(&self, path: &str) -> Vec<u8> {
        let mut list = Vec::new();
        if let Some(values) = self.0.lock().by_path.get(path) {
            for name in values.keys() {
                list.extend(name);
                list.push(0);
            }
        }
        list
    }

    /// `None` removes the attribute.
    pub(super) fn set(&self, path: Arc<str>, name: &[u8], value: Option<&[u8]>) -> Result<()> {
        let mut table = self.0.lock();
        let mut values = table.by_path.peek(&path).cloned().unwrap_or_default();
        match value {
            Some(value) => values.insert(name.to_vec(), value.to_vec()),
            None => values.remove(name),
        };
        if size(&path, &values) > MOST_BYTES_FOR_ONE_FILE {
            fail!(
                NoSpace,
                "{path}: its extended attributes would pass {MOST_BYTES_FOR_ONE_FILE} bytes"
            );
        }
        table.take(&path);
        table.put(path, values);
        Ok(())
    }

    pub(super) fn remove_file(&self, path: &str) {
        self.0.lock().take(path);
    }

    pub(super) fn move_file(&self, from: &str, to: Arc<str>) {
        let mut table = self.0.lock();
        let values = table.take(from);
        table.take(&to);
        table.put(to, values);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_longest_unused_attributes_make_way() {
        let (xattrs, value) = (Xattrs::new(), vec![7; 60_000]);
        for file in 0..400 {
            let path = format!("z{file}.raw");
            xattrs.set(path.into(), b"user.a", Some(&value)).unwrap();
            assert_eq!(xattrs.get("z0.raw", b"user.a").as_ref(), Some(&value));
            assert!(xattrs.0.lock().bytes <= MOST_BYTES);
        }
        assert_eq!(xattrs.names("z1.raw"), b"");
        assert_eq!(xattrs.names("z399.raw"), b"user.a\0");
        let accepted = (0..9).filter(|n| xattrs.set("a".into(), &[*n], Some(&value)).is_ok());
        assert_eq!(accepted.count(), 4);
    }
}
