//! Several mounts share a state directory and a pyramid, while things happen to both at random.
//!
//! Each write fills a box with a *stamp*, a number that is larger than all before it. Two living
//! mounts never have unpublished writes to one voxel, since either might then win. So after every
//! step, whatever it was and even if it crashed halfway:
//!
//! 1. A stored voxel has a stamp that was written to it, in this dataset and not in an earlier one.
//! 2. Its stamp has not gone down: nothing went over newer work.
//! 3. A coarser level is right, or it counts as stale.
//!
//! No write is lost either. It is stored by the next sync of the mount that has it, unless its
//! author died and somebody else changed its chunk. Then `recover` has to name it.
//!
//! Over edits, `apply` and `discard` take the place of growing and making anew.

use std::collections::{BTreeSet, HashMap};

use super::disk::Faults;
use super::image::{Image, PLANE, chunk_of, voxels_in};
use super::*;
use crate::ingest::refresh_levels;

const MOUNTS: usize = 4;
/// This one has `--downsample`.
const REFRESHING: usize = 2;
/// This one is of another store, and only publishes what others left.
const BYSTANDER: usize = 3;

/// Who has a write that is not stored yet.
#[derive(Clone, Copy, PartialEq)]
enum Keeper {
    Author(usize),
    Adopter(usize),
    Nobody,
}

struct Write {
    file: String,
    stamp: u16,
    /// Those that do not have this stamp or a later one yet.
    voxels: Vec<usize>,
    keeper: Keeper,
}

impl Write {
    fn is_kept_by(&self, mount: usize) -> bool {
        self.keeper == Keeper::Author(mount) || self.keeper == Keeper::Adopter(mount)
    }
}

struct World {
    dice: Dice,
    mounts: [Option<Daemon>; MOUNTS],
    /// The dataset was made anew under these mounts, which may keep writes to the old one.
    outdated: BTreeSet<usize>,
    /// The finest level, as it was after the last step.
    stored: Vec<u16>,
    last_stamp: u16,
    /// The voxels of each stamp that may be in the dataset.
    stamps: HashMap<u16, Vec<usize>>,
    /// Oldest first.
    unpublished: Vec<Write>,
    /// The chunks that somebody changed while somebody else had a write for them.
    contested: BTreeSet<usize>,
    /// The names of the writes that were unpublished when their dataset was deleted.
    orphans: Vec<String>,
    history: History,
    image: Image,
}

impl World {
    fn new(place: Place, seed: u64) -> Self {
        let image = Image::new(place, seed);
        Self {
            dice: Dice::new(seed),
            mounts: Default::default(),
            outdated: BTreeSet::new(),
            stored: image.finest(),
            last_stamp: 1,
            stamps: HashMap::new(),
            unpublished: Vec::new(),
            contested: BTreeSet::new(),
            orphans: Vec::new(),
            history: History::new(format!("{place:?}, seed {seed}")),
            image,
        }
    }

    fn daemon(&self, mount: usize) -> &Daemon {
        self.mounts[mount].as_ref().unwrap()
    }

    /// One of the first `count` mounts, which is started if need be.
    fn any_mount(&mut self, count: usize) -> usize {
        let mount = self.dice.below(count);
        if self.mounts[mount].is_none() {
            self.start(mount);
        }
        mount
    }

    /// A box, and its voxels. `None` if another mount than `writer` is about to publish to it.
    fn any_box(&mut self, writer: Option<usize>) -> Option<(Region, Vec<usize>)> {
        let region = self.image.any_box(&mut self.dice);
        let voxels = voxels_in(&region);
        for write in &self.unpublished {
            if matches!(write.keeper, Keeper::Author(author) if Some(author) != writer)
                && write.voxels.iter().any(|voxel| voxels.contains(voxel))
            {
                return None;
            }
        }
        Some((region, voxels))
    }

    fn any_dataset_path(&mut self) -> String {
        let names = self.image.names();
        format!("{}/0", names[self.dice.below(names.len())])
    }

    fn any_file(&mut self, region: &Region) -> String {
        let [z, y, x] = [0, 1, 2].map(|axis| region.start[axis]..region.end[axis]);
        let dataset = self.any_dataset_path();
        format!("{dataset}/z_{z:?}+y_{y:?}+x_{x:?}/volume.raw")
    }

    fn new_stamp(&mut self, voxels: &[usize]) -> u16 {
        self.last_stamp += 1;
        self.stamps.insert(self.last_stamp, voxels.to_vec());
        self.last_stamp
    }

    /// Checks the three rules, after `actor` or somebody without a mount may have published.
    fn look(&mut self, actor: Option<usize>) {
        let stored = self.image.finest();
        let mut changed = BTreeSet::new();
        for (voxel, (&old, &new)) in self.stored.iter().zip(&stored).enumerate() {
            if new == old {
                continue;
            }
            let is_written = self.stamps.get(&new).is_some_and(|at| at.contains(&voxel));
            assert!(
                is_written,
                "voxel {voxel} has {new}, which was not written to this dataset"
            );
            assert!(
                new > old,
                "at voxel {voxel}, {new} went over the newer {old}"
            );
            changed.insert(chunk_of(voxel));
        }
        for write in &mut self.unpublished {
            if !actor.is_some_and(|mount| write.is_kept_by(mount)) {
                let chunks = write.voxels.iter().map(|voxel| chunk_of(*voxel));
                self.contested
                    .extend(chunks.filter(|chunk| changed.contains(chunk)));
            }
            write.voxels.retain(|voxel| stored[*voxel] < write.stamp);
        }
        self.unpublished.retain(|write| !write.voxels.is_empty());
        self.image.check_levels(&stored);
        if let Some(edits) = &self.image.edits {
            edits.assert_source_is_untouched();
        }
        self.stored = stored;
    }

    fn assert_may_be_held(&self, write: &Write) {
        let is_contested = |voxel: &usize| self.contested.contains(&chunk_of(*voxel));
        assert!(
            !matches!(write.keeper, Keeper::Author(_)) && write.voxels.iter().all(is_contested),
            "{} with {} is not stored at {:?}",
            write.file,
            write.stamp,
            write.voxels
        );
    }

    /// Now and then, has the disk take only a few more calls, as if the caller were killed there.
    fn maybe_crash(&mut self) -> Option<Arc<parking_lot::Mutex<Faults>>> {
        if self.dice.below(3) > 0 {
            return None;
        }
        let most = [8, 30, 100][self.dice.below(3)];
        let calls = self.dice.below(most);
        self.history
            .add(format_args!("  crash after {calls} calls"));
        Some(Faults::after(self.image.root(), calls))
    }

    fn start(&mut self, mount: usize) {
        self.history.add(format_args!("start {mount}"));
        let engine = Engine::new(self.image.settings());
        if mount == REFRESHING {
            engine.follow_pyramids(refresh_levels);
        }
        let source = match mount {
            BYSTANDER => self.image.other_store(),
            _ => self.image.source(),
        };
        self.mounts[mount] = Some(Daemon::start(source, self.image.root(), engine, Held::Keep));
        for write in &mut self.unpublished {
            if write.keeper == Keeper::Nobody {
                write.keeper = Keeper::Adopter(mount);
            }
        }
    }

    fn kill(&mut self, mount: usize) {
        self.history.add(format_args!("kill {mount}"));
        self.mounts[mount] = None;
        self.outdated.remove(&mount);
        self.let_go(mount);
    }

    fn let_go(&mut self, mount: usize) {
        for write in &mut self.unpublished {
            if write.is_kept_by(mount) {
                write.keeper = Keeper::Nobody;
            }
        }
    }

    fn save(&mut self) {
        let mount = self.any_mount(BYSTANDER);
        let Some((region, voxels)) = self.any_box(Some(mount)) else {
            return;
        };
        let (file, stamp) = (self.any_file(&region), self.new_stamp(&voxels));
        let (access, syncs) = (
            [SAVE, IN_PLACE][self.dice.below(2)],
            self.dice.below(5) == 0,
        );
        self.history.add(format_args!(
            "{mount} saves {stamp} as {file}; fsync: {syncs}"
        ));
        let daemon = self.daemon(mount);
        let handle = daemon.open(&file, access).unwrap();
        daemon.write(handle, 0, &bytes_of(&vec![stamp; voxels.len()]));
        if syncs {
            daemon.tree.fsync(handle).unwrap();
        }
        daemon.close(handle).unwrap();
        daemon.tree.end_lingering();
        self.unpublished.push(Write {
            file,
            stamp,
            voxels,
            keeper: Keeper::Author(mount),
        });
        if syncs {
            self.look(Some(mount));
            assert!(self.unpublished.iter().all(|write| write.stamp != stamp));
        }
    }

    /// Neither its voxels nor the zeros around them may ever show.
    fn kill_a_writer(&mut self) {
        let mount = self.any_mount(BYSTANDER);
        let region = self.image.any_box(&mut self.dice);
        let (file, count) = (self.any_file(&region), region.count() as usize);
        self.history
            .add(format_args!("{mount} has a writer of {file} killed"));
        let written = vec![u16::MAX; self.dice.below(count)];
        self.daemon(mount).save_until_killed(&file, count, &written);
    }

    fn read(&mut self) {
        let mount = self.any_mount(BYSTANDER);
        let file = format!("{}/volume.raw", self.any_dataset_path());
        self.history.add(format_args!("{mount} reads {file}"));
        let bytes = self.daemon(mount).read(&file, 0, 4 * self.stored.len());
        let shown = values_of(&bytes.unwrap());
        assert_eq!(shown.len(), self.stored.len());
        let mut expected: Vec<Option<u16>> = self.stored.iter().copied().map(Some).collect();
        for (voxel, value) in expected.iter_mut().enumerate() {
            // An adopted write shows there until the mount finds that it was overtaken.
            value.take_if(|_| self.contested.contains(&chunk_of(voxel)));
        }
        for write in self
            .unpublished
            .iter()
            .filter(|write| write.is_kept_by(mount))
        {
            for &voxel in &write.voxels {
                if expected[voxel].is_some() || write.keeper == Keeper::Author(mount) {
                    expected[voxel] = Some(write.stamp);
                }
            }
        }
        for (voxel, (shown, expected)) in shown.into_iter().zip(expected).enumerate() {
            assert_eq!(
                shown,
                expected.unwrap_or(shown),
                "voxel {voxel} is read wrongly"
            );
        }
    }

    fn sync(&mut self) {
        let mount = self.any_mount(MOUNTS);
        self.history.add(format_args!("sync {mount}"));
        let has_written =
            (self.unpublished.iter()).any(|write| write.keeper == Keeper::Author(mount));
        let crash = self.maybe_crash();
        let outcome = self.daemon(mount).tree.sync();
        if let Some(crash) = crash {
            self.mounts[mount] = None;
            drop(crash);
            self.look(Some(mount));
            return self.kill(mount);
        }
        self.look(Some(mount));
        for write in self
            .unpublished
            .iter()
            .filter(|write| write.is_kept_by(mount))
        {
            self.assert_may_be_held(write);
        }
        self.let_go(mount);
        if mount == BYSTANDER || !self.outdated.contains(&mount) {
            outcome.unwrap();
        }
        if mount == REFRESHING && has_written {
            assert!(!self.image.is_stale());
        }
    }

    fn write_through_the_library(&mut self) {
        let Some((region, voxels)) = self.any_box(None) else {
            return;
        };
        let stamp = self.new_stamp(&voxels);
        self.history
            .add(format_args!("the library writes {stamp} to {region:?}"));
        self.image.write(&region, stamp);
        self.look(None);
        assert!(voxels.iter().all(|voxel| self.stored[*voxel] == stamp));
    }

    fn downsample(&mut self) {
        let only_stale = self.dice.below(4) > 0;
        self.history
            .add(format_args!("downsample; --stale: {only_stale}"));
        let crash = self.maybe_crash();
        let outcome = self.image.downsample(only_stale);
        if crash.is_none() {
            outcome.unwrap();
            assert!(!self.image.is_stale());
        }
        drop(crash);
        self.look(None);
    }

    fn grow(&mut self) {
        let depth = self.image.grow(1 + self.dice.below(2));
        self.history.add(format_args!("grow to {depth} slices"));
        self.stored.resize(depth * PLANE, 0);
    }

    fn recreate(&mut self) {
        self.history.add("recreate");
        self.image.recreate();
        self.stored = self.image.finest();
        self.stamps.clear();
        self.contested.clear();
        self.outdated
            .extend((0..MOUNTS).filter(|mount| self.mounts[*mount].is_some()));
        self.orphans
            .extend(self.unpublished.drain(..).map(|write| write.file));
    }

    fn discard(&mut self) {
        let (array, region) = (self.image.array(), self.image.any_box(&mut self.dice));
        self.history.add(format_args!("discard {region:?}"));
        discard(&array, &region);
        let original = original_voxels(&*array, self.image.settings());
        for voxel in voxels_in(&region) {
            self.stored[voxel] = original[voxel];
            self.contested.insert(chunk_of(voxel));
        }
        self.assert_unchanged();
    }

    fn apply(&mut self) {
        self.history.add("apply");
        let crash = self.maybe_crash();
        let outcome = self.image.apply();
        if crash.is_none() {
            outcome.unwrap();
            let original = original_voxels(&*self.image.array(), self.image.settings());
            assert_eq!(original, self.stored);
        }
        drop(crash);
        for write in &self.unpublished {
            self.contested
                .extend(write.voxels.iter().map(|voxel| chunk_of(*voxel)));
        }
        self.assert_unchanged();
    }

    fn assert_unchanged(&mut self) {
        assert_eq!(self.image.finest(), self.stored);
        self.look(None);
    }

    /// Kills all mounts, recovers, and discards what is held.
    fn recover(&mut self) {
        for mount in 0..MOUNTS {
            self.kill(mount);
        }
        self.history.add("recover");
        let (root, settings) = (self.image.root().to_owned(), self.image.settings());
        if let Some(_crash) = self.maybe_crash() {
            let _ = recover(&root, settings.clone(), Held::Keep);
        }
        let held = recover(&root, settings, Held::Discard).unwrap();
        self.history.add(format_args!("  {held:?}"));
        let contested = self.contested.clone();
        self.look(None);
        self.contested = contested;
        for write in std::mem::take(&mut self.unpublished) {
            self.assert_may_be_held(&write);
            self.orphans.push(write.file);
        }
        for file in self.orphans.drain(..) {
            let is_named = held.iter().any(|reason| reason.starts_with(&file));
            assert!(is_named, "{file} is lost without a word");
        }
        self.contested.clear();
        assert!(journals(&root).is_empty());
    }

    fn step(&mut self) {
        match self.dice.below(40) {
            0..13 => self.save(),
            13..18 => self.read(),
            18..25 => self.sync(),
            25..30 => {
                let mount = self.any_mount(MOUNTS);
                self.kill(mount);
            }
            30 | 31 => self.write_through_the_library(),
            32 | 33 => self.kill_a_writer(),
            34 | 35 => self.downsample(),
            36 | 37 if self.image.edits.is_some() => self.apply(),
            38 if self.image.edits.is_some() => self.discard(),
            36 | 37 => self.grow(),
            38 => self.recreate(),
            _ => self.recover(),
        }
        for daemon in self.mounts.iter().flatten() {
            daemon.wait_for_loads();
        }
    }
}

pub(super) fn no_write_is_lost_or_goes_over_newer_work(place: Place) {
    for seed in seeds(match place {
        Place::Local => 16,
        Place::Edits => 6,
        Place::Bucket => 1,
    }) {
        let mut world = World::new(place, seed);
        for _ in 0..place.steps(80) {
            world.step();
        }
        world.recover();
    }
}

#[test]
fn over_edits() {
    no_write_is_lost_or_goes_over_newer_work(Place::Edits);
}

#[test]
fn on_a_local_disk() {
    no_write_is_lost_or_goes_over_newer_work(Place::Local);
}
