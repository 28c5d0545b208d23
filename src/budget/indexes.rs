//! One LRU for the parsed indexes of all open datasets: shard indexes, chunk trees and image
//! directories.
//!
//! Datasets are opened before there is a budget, and by commands that have none, so the LRU belongs
//! to the process. It may always hold [`UNPAID_BYTES`], and grows beyond that at the expense of the
//! budget that was last named to [`Budget::pay_for_indexes`].

use std::any::Any;
use std::hash::{BuildHasher, Hash, RandomState};
use std::marker::PhantomData;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, LazyLock};

use lru::LruCache;
use parking_lot::Mutex;

use super::{Budget, Reservation, Use};

const UNPAID_BYTES: u64 = 8 << 20;
/// The bookkeeping of one entry, with a short key.
const ENTRY_BYTES: u64 = 256;

/// Which [`Indexes`] an entry belongs to, and the hash of its key.
type Place = (u64, u64);

struct Entry {
    /// The key and the value. Two keys with one hash merely evict each other.
    pair: Box<dyn Any + Send>,
    bytes: u64,
}

struct Shared {
    entries: LruCache<Place, Entry>,
    bytes: u64,
    paid: Option<Reservation>,
}

static SHARED: LazyLock<Mutex<Shared>> = LazyLock::new(|| {
    Mutex::new(Shared {
        entries: LruCache::unbounded(),
        bytes: 0,
        paid: None,
    })
});

impl Shared {
    fn remove(&mut self, place: &Place) {
        if let Some(old) = self.entries.pop(place) {
            self.bytes -= old.bytes;
        }
    }

    /// Evicts until the rest is paid for. The newest entry stays, however large it is.
    fn settle(&mut self) {
        loop {
            let owed = self.bytes.saturating_sub(UNPAID_BYTES);
            let is_paid = match &mut self.paid {
                Some(paid) => paid.try_resize(owed),
                None => owed == 0,
            };
            if is_paid {
                return;
            }
            if self.entries.len() <= 1 {
                if let Some(paid) = &mut self.paid {
                    paid.resize(owed);
                }
                return;
            }
            if let Some((_, oldest)) = self.entries.pop_lru() {
                self.bytes -= oldest.bytes;
            }
        }
    }
}

impl Budget {
    /// Lets the indexes of the whole process grow into this budget's share for them.
    pub(crate) fn pay_for_indexes(self: &Arc<Self>) {
        let mut shared = SHARED.lock();
        shared.paid = Some(self.empty(Use::Indexes));
        shared.settle();
    }
}

/// One dataset's or file's part of the LRU. Any entry may be gone at any time. `V` is cloned under
/// a lock, so a large one belongs in an `Arc`. Dropping a key or a value must not use an `Indexes`.
pub(crate) struct Indexes<K, V> {
    owner: u64,
    hasher: RandomState,
    types: PhantomData<fn(K, V)>,
}

impl<K, V> Default for Indexes<K, V> {
    fn default() -> Self {
        static OWNERS: AtomicU64 = AtomicU64::new(0);
        Self {
            owner: OWNERS.fetch_add(1, Relaxed),
            hasher: RandomState::new(),
            types: PhantomData,
        }
    }
}

impl<K: Hash + Eq + Send + 'static, V: Clone + Send + 'static> Indexes<K, V> {
    pub(crate) fn get(&self, key: &K) -> Option<V> {
        let place = self.place(key);
        let mut shared = SHARED.lock();
        let (known, value) = shared.entries.get(&place)?.pair.downcast_ref::<(K, V)>()?;
        (known == key).then(|| value.clone())
    }

    /// `bytes` is what `value` holds on the heap.
    pub(crate) fn insert(&self, key: K, value: V, bytes: usize) {
        let place = self.place(&key);
        let entry = Entry {
            pair: Box::new((key, value)),
            bytes: bytes as u64 + ENTRY_BYTES,
        };
        let mut shared = SHARED.lock();
        shared.remove(&place);
        shared.bytes += entry.bytes;
        shared.entries.put(place, entry);
        shared.settle();
    }

    pub(crate) fn remove(&self, key: &K) {
        let mut shared = SHARED.lock();
        shared.remove(&self.place(key));
        shared.settle();
    }

    fn place(&self, key: &K) -> Place {
        (self.owner, self.hasher.hash_one(key))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_oldest_entries_go_when_the_share_is_full() {
        let budget = Budget::new(8 * 1000);
        let mut shared = Shared {
            entries: LruCache::unbounded(),
            bytes: 0,
            paid: Some(budget.empty(Use::Indexes)),
        };
        // The bytes of a new entry, then the entries left and what the budget pays for them.
        let steps = [
            (UNPAID_BYTES, 1, 0),
            (1000, 2, 1000),
            (1, 2, 0),
            (UNPAID_BYTES + 5000, 1, 5000),
        ];
        for (number, (bytes, left, paid)) in (0..).zip(steps) {
            let pair = Box::new(());
            shared.entries.put((0, number), Entry { pair, bytes });
            shared.bytes += bytes;
            shared.settle();
            assert_eq!(shared.entries.len(), left);
            assert_eq!(budget.used(Use::Indexes), paid);
        }
    }
}
