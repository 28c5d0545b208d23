//! The table of nodes, by number and by path.
//!
//! A node's number is a hash of its first path, so it is the same after a remount. Only while an
//! older node of that path is still in use does a new one take the next free number.
//!
//! The kernel keeps the names that it has looked up until it runs short of memory itself. So the
//! table has a limit. Beyond it, new names expire at once, and [`Inodes::surplus`] lists names
//! that the kernel should be made to forget.
//!
//! A node removes itself when it is dropped, so no node may be dropped under the table's lock.

use std::collections::HashMap;
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use foldhash::fast::RandomState;
use parking_lot::Mutex;

use super::node::{Body, Ino, Node, Place};
use crate::budget::{Budget, Reservation, Use};

/// What a file costs with its entries in the table. A folder also holds a view.
const FILE_BYTES: u64 = 512;
const FOLDER_BYTES: u64 = 2048;
const LEAST_LIMIT: u64 = 4 << 20;
/// The kernel forgets an eighth of the names at a time, which should not take long.
const MOST_LIMIT: u64 = 128 << 20;

struct Slot {
    node: Weak<Node>,
    /// While the kernel knows it.
    known: Option<Known>,
    bytes: u64,
}

struct Known {
    node: Arc<Node>,
    lookups: u64,
    /// From then on the kernel asks again before it uses the name.
    expires: Instant,
}

#[derive(Default)]
struct Table {
    slots: HashMap<Ino, Slot, RandomState>,
    named: HashMap<Arc<str>, Ino, RandomState>,
    bytes: u64,
}

impl Table {
    fn named(&self, path: &str) -> Option<Arc<Node>> {
        self.slots.get(self.named.get(path)?)?.node.upgrade()
    }

    fn unname(&mut self, node: &Node) {
        let path = node.path();
        if self.named.get(&path) == Some(&node.ino) {
            self.named.remove(&path);
        }
    }
}

pub(super) struct Inodes {
    table: Mutex<Table>,
    limit: u64,
    memory: Mutex<Reservation>,
}

impl Inodes {
    pub(super) fn new(budget: &Arc<Budget>) -> Arc<Self> {
        Arc::new(Self {
            table: Mutex::default(),
            limit: budget.share(Use::Names).clamp(LEAST_LIMIT, MOST_LIMIT),
            memory: Mutex::new(budget.empty(Use::Names)),
        })
    }

    pub(super) fn get(&self, ino: Ino) -> Option<Arc<Node>> {
        self.table.lock().slots.get(&ino)?.node.upgrade()
    }

    pub(super) fn named(&self, path: &str) -> Option<Arc<Node>> {
        self.table.lock().named(path)
    }

    pub(super) fn is_named(&self, node: &Node) -> bool {
        self.table.lock().named.get(&node.path()) == Some(&node.ino)
    }

    /// Puts a new node in the place of `old`, unless another thread was quicker.
    pub(super) fn add(
        self: &Arc<Self>,
        place: Place,
        body: Body,
        old: Option<&Arc<Node>>,
    ) -> Arc<Node> {
        let path = place.path.clone();
        let mut ino = number_of(&path);
        let mut table = self.table.lock();
        let current = table.named.get(&path);
        if current != old.map(|old| &old.ino)
            && let Some(current) = table.named(&path)
        {
            return current;
        }
        while table.slots.contains_key(&ino) {
            ino.0 += 1;
        }
        let bytes = path.len() as u64
            + match &body {
                Body::Directory(_) => FOLDER_BYTES,
                Body::Text(_, text) => FILE_BYTES + text.len() as u64,
                Body::File(_) => FILE_BYTES,
            };
        let node = Arc::new(Node::new(ino, place, body, Arc::downgrade(self)));
        let slot = Slot {
            node: Arc::downgrade(&node),
            known: None,
            bytes,
        };
        table.slots.insert(ino, slot);
        table.named.insert(path, ino);
        table.bytes += bytes;
        node
    }

    pub(super) fn note_drop(&self, node: &Node) {
        let mut table = self.table.lock();
        table.unname(node);
        if let Some(slot) = table.slots.remove(&node.ino) {
            table.bytes -= slot.bytes;
        }
    }

    pub(super) fn unname(&self, node: &Node) {
        self.table.lock().unname(node);
    }

    pub(super) fn rename(&self, node: &Node, place: Place) {
        let mut table = self.table.lock();
        table.unname(node);
        table.named.insert(place.path.clone(), node.ino);
        let old_place = node.move_to(place);
        // The old parent may be dropped with it.
        drop(table);
        drop(old_place);
    }

    /// Counts a lookup. Returns how long its name may be valid, which is `wanted` at most.
    pub(super) fn remember(&self, node: &Arc<Node>, wanted: Duration) -> Duration {
        let (mut table, now) = (self.table.lock(), Instant::now());
        let valid_for = if table.bytes > self.limit {
            Duration::ZERO
        } else {
            wanted
        };
        if let Some(slot) = table.slots.get_mut(&node.ino) {
            let known = slot.known.get_or_insert_with(|| Known {
                node: node.clone(),
                lookups: 0,
                expires: now,
            });
            known.lookups += 1;
            known.expires = now + valid_for.min(Duration::from_secs(u32::MAX.into()));
        }
        valid_for
    }

    pub(super) fn forget(&self, ino: Ino, lookups: u64) {
        let mut table = self.table.lock();
        let Some(slot) = table.slots.get_mut(&ino).filter(|_| ino != Ino::ROOT) else {
            return;
        };
        let forgotten = slot.known.take_if(|known| {
            known.lookups = known.lookups.saturating_sub(lookups);
            known.lookups == 0
        });
        drop(table);
        drop(forgotten);
    }

    pub(super) fn count(&self) -> u64 {
        self.table.lock().slots.len() as u64
    }

    /// Whether only the kernel refers to the node at `path`.
    pub(super) fn is_idle(&self, path: &str) -> bool {
        let table = self.table.lock();
        let slot = table.named.get(path).and_then(|ino| table.slots.get(ino));
        slot.is_some_and(|slot| slot.known.is_some() && slot.node.strong_count() == 1)
    }

    pub(super) fn is_crowded(&self) -> bool {
        self.table.lock().bytes > self.limit
    }

    /// Whether names are coming much faster than the kernel forgets them.
    pub(super) fn is_overflowing(&self) -> bool {
        self.table.lock().bytes > 2 * self.limit
    }

    /// Brings the budget up to date with the table.
    pub(super) fn pay(&self) {
        let bytes = {
            let mut table = self.table.lock();
            if table.slots.capacity() > 4 * table.slots.len() + 1024 {
                table.slots.shrink_to_fit();
                table.named.shrink_to_fit();
            }
            table.bytes
        };
        self.memory.lock().resize(bytes);
    }

    /// The paths that the kernel should forget: expired names that nothing else refers to.
    pub(super) fn surplus(&self) -> Vec<Arc<str>> {
        let (table, now) = (self.table.lock(), Instant::now());
        if table.bytes <= self.limit {
            return Vec::new();
        }
        let (mut idle, mut folder_bytes) = (Vec::new(), 0);
        for (ino, slot) in &table.slots {
            let Some(Known { node, expires, .. }) = &slot.known else {
                continue;
            };
            if node.is_directory() {
                folder_bytes += slot.bytes;
            }
            if *expires <= now && Arc::strong_count(node) == 1 && *ino != Ino::ROOT {
                idle.push((node.is_directory(), *expires, slot.bytes, node.path()));
            }
        }
        let mut excess = table.bytes - self.limit / 8 * 7;
        drop(table);
        // A folder may be somebody's working directory, whose path would be lost until it is
        // looked up again. So folders go last, and only if they are the cause.
        idle.retain(|(is_folder, ..)| !is_folder || folder_bytes > self.limit / 2);
        idle.sort_unstable_by_key(|(is_folder, expires, ..)| (*is_folder, *expires));
        let mut paths = Vec::new();
        for (_, _, bytes, path) in idle {
            if excess == 0 {
                break;
            }
            excess = excess.saturating_sub(bytes);
            paths.push(path);
        }
        paths
    }
}

/// Programs such as Samba key their records by this, so it must never change between releases.
fn number_of(path: &str) -> Ino {
    if path.is_empty() {
        return Ino::ROOT;
    }
    // Reading from memory cannot fail.
    let hash = murmur3::murmur3_x64_128(&mut path.as_bytes(), 0).unwrap_or_default();
    // Some programs take the number for signed, and the smallest numbers have meanings.
    Ino((hash as u64 >> 2).max(2))
}
