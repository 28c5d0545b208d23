//! Which files are open for writing, and which closed drafts still linger.
//!
//! The same voxels can be reached under many names, and only one of them is written at a time. A
//! writer first *claims* its voxels, holding no lock, since that may wait for another file's
//! release. It then takes the file's lock and *enters*.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::{Condvar, Mutex, MutexGuard};

use super::node::{Ino, Node};
use super::target::Target;
use crate::error::{Result, fail};

/// RELEASE comes after `close` has returned, so a file that seems open may be as good as closed.
/// It is waited for in steps, so that a machine that stands still does not use up the wait.
const PATIENCE_STEP: Duration = Duration::from_millis(50);
const PATIENCE_STEPS: u32 = 40;

/// On a shared mount, the user and the process that have a file to themselves.
pub(super) type Holder = Option<(u32, u32)>;

struct Writer {
    node: Arc<Node>,
    target: Arc<Target>,
    holder: Holder,
    /// Those that have not entered yet.
    claims: u32,
    /// Handles whose RELEASE has come, and may take long if it journals a volume.
    leaving: u32,
    /// When its last writing handle was released. `None` while there is one.
    closed: Option<Instant>,
    /// It may be written through a mapping, whose end no `close` follows.
    is_mapped: bool,
}

impl Writer {
    fn is_open(&self) -> bool {
        self.closed.is_none() || self.claims > 0
    }
}

#[derive(Default)]
pub(super) struct Writers {
    all: Mutex<HashMap<Ino, Writer>>,
    released: Condvar,
}

/// Ends the wait for a RELEASE when it is dropped, so also after a panic.
struct Leaving<'a> {
    writers: &'a Writers,
    ino: Ino,
}

impl Drop for Leaving<'_> {
    fn drop(&mut self) {
        if let Some(writer) = self.writers.all.lock().get_mut(&self.ino) {
            writer.leaving = writer.leaving.saturating_sub(1);
        }
    }
}

impl Writers {
    /// Makes `node` the only file that is written on its voxels. [`Self::enter`] must follow.
    pub(super) fn claim(
        &self,
        node: &Arc<Node>,
        target: &Arc<Target>,
        holder: Holder,
    ) -> Result<()> {
        let is_rival = |other: &Writer| {
            let is_other = other.node.ino != node.ino || other.holder != holder;
            other.is_open() && is_other && other.target.overlaps(target)
        };
        let mut all = self.all.lock();
        self.wait_while_any(&mut all, is_rival);
        if let Some(rival) = all.values().find(|other| is_rival(other)) {
            fail!(
                Busy,
                "the same voxels are open for writing as {}; close that file first",
                rival.node.path()
            );
        }
        let writer = all.entry(node.ino).or_insert_with(|| Writer {
            node: node.clone(),
            target: target.clone(),
            holder,
            claims: 0,
            leaving: 0,
            closed: None,
            is_mapped: false,
        });
        writer.holder = holder;
        writer.claims += 1;
        Ok(())
    }

    fn wait_while_any(
        &self,
        all: &mut MutexGuard<HashMap<Ino, Writer>>,
        is_in_the_way: impl Fn(&Writer) -> bool,
    ) {
        let mut steps = 0;
        while steps < PATIENCE_STEPS && all.values().any(&is_in_the_way) {
            let step_ends = Instant::now() + PATIENCE_STEP;
            let is_blocked = |all: &mut HashMap<Ino, Writer>| all.values().any(&is_in_the_way);
            self.released.wait_while_until(all, is_blocked, step_ends);
            let stays = |writer: &Writer| is_in_the_way(writer) && writer.leaving == 0;
            steps += u32::from(all.values().any(stays));
        }
    }

    /// Whoever wants the file's voxels waits for `leave` to end, however long it takes.
    pub(super) fn while_leaving(&self, ino: Ino, leave: impl FnOnce()) {
        if let Some(writer) = self.all.lock().get_mut(&ino) {
            writer.leaving += 1;
        }
        let _leaving = Leaving { writers: self, ino };
        leave();
    }

    pub(super) fn enter(&self, ino: Ino) {
        if let Some(writer) = self.all.lock().get_mut(&ino) {
            writer.claims -= 1;
            writer.closed = None;
        }
    }

    /// Frees the file's voxels for others, and remembers that its draft lingers.
    pub(super) fn close(&self, ino: Ino) {
        if let Some(writer) = self.all.lock().get_mut(&ino) {
            writer.closed = Some(Instant::now());
        }
        self.released.notify_all();
    }

    /// For a file that has neither a writer nor a draft any longer.
    pub(super) fn remove(&self, ino: Ino) {
        let mut all = self.all.lock();
        if all.get(&ino).is_some_and(|writer| writer.claims == 0) {
            all.remove(&ino);
        }
        self.released.notify_all();
    }

    /// Gives a RELEASE that is on its way the time to arrive.
    pub(super) fn wait_for_release(&self, ino: Ino) {
        let is_open = |writer: &Writer| writer.node.ino == ino && writer.closed.is_none();
        self.wait_while_any(&mut self.all.lock(), is_open);
    }

    pub(super) fn note_mapping(&self, ino: Ino) {
        if let Some(writer) = self.all.lock().get_mut(&ino) {
            writer.is_mapped = true;
        }
    }

    pub(super) fn is_mapped(&self, ino: Ino) -> bool {
        (self.all.lock().get(&ino)).is_some_and(|writer| writer.is_mapped)
    }

    fn matching(&self, matches: impl Fn(&Writer) -> bool) -> Vec<Arc<Node>> {
        let all = self.all.lock();
        let writers = all.values().filter(|writer| matches(writer));
        writers.map(|writer| writer.node.clone()).collect()
    }

    pub(super) fn nodes(&self) -> Vec<Arc<Node>> {
        self.matching(|_| true)
    }

    /// The open files of `target`'s dataset that may be mapped.
    pub(super) fn mapped(&self, target: &Target) -> Vec<Arc<Node>> {
        self.matching(|writer| {
            let is_same_dataset = writer.target.volume().is_same_dataset(target.volume());
            writer.is_mapped && writer.is_open() && is_same_dataset
        })
    }

    /// The lingering drafts that a write through the file `ino` puts out of date.
    pub(super) fn superseded_by(&self, ino: Ino, target: &Target) -> Vec<Arc<Node>> {
        self.matching(|other| {
            other.closed.is_some() && other.node.ino != ino && other.target.overlaps(target)
        })
    }

    /// The files whose drafts linger, the one that was closed last first.
    pub(super) fn lingering(&self) -> Vec<Arc<Node>> {
        let mut closed: Vec<_> = {
            let all = self.all.lock();
            let with_time = |writer: &Writer| Some((writer.closed?, writer.node.clone()));
            all.values().filter_map(with_time).collect()
        };
        closed.sort_unstable_by_key(|(time, _)| std::cmp::Reverse(*time));
        closed.into_iter().map(|(_, node)| node).collect()
    }
}
