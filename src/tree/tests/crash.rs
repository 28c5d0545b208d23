//! A crash after every step that changes the store or the journal.
//!
//! A script of writes runs once. After each step, what `kill -9` and several kinds of power loss
//! would leave is put aside. Each of these crashes is then restored, recovered and checked.

use std::collections::HashSet;
use std::io;

use parking_lot::Mutex;

use super::bench::UNDER_EDITS;
use super::disk::{Kept, Snapshot, Synced};
use super::edits::apply;
use super::place::{Folder, Objects};
use super::*;
use crate::disk::Step;
use crate::disk::watch::{Watcher, watch};

/// The slice that the script saves under `out`, and its value there.
const OUT: (usize, u16) = (4, 0x0808);

/// What the user has been told so far.
#[derive(Clone, Default, PartialEq, Eq, Hash)]
struct Promises {
    /// The array after each operation, the one under way included.
    states: Vec<Vec<u16>>,
    /// The state after the last one that returned.
    returned: usize,
    /// For each voxel, the state that was synced last.
    synced: Vec<usize>,
    /// A sync failed in this state, which makes the journal durable instead.
    journalled: Option<usize>,
    /// `edits apply` has begun.
    is_applying: bool,
}

impl Promises {
    fn assert_nothing_synced_is_lost(&self, stored: &[u16], context: &str) {
        for (voxel, value) in stored.iter().enumerate() {
            let states = self.states[self.synced[voxel]..].iter();
            let allowed: Vec<u16> = states.map(|state| state[voxel]).collect();
            assert!(
                allowed.contains(value),
                "{context}: voxel {voxel} is {value:x}, and none of {allowed:x?}"
            );
        }
    }
}

/// What one crash leaves.
#[derive(Clone, PartialEq, Eq, Hash)]
struct Crash {
    store: Snapshot,
    /// Empty unless the store is in a bucket.
    objects: Objects,
    state: Snapshot,
    has_whole_journal: bool,
    promises: Promises,
}

struct Recorder {
    synced: Synced,
    bucket: Option<Folder>,
    promises: Promises,
    /// The state directory at the start of each operation.
    journals: Vec<Snapshot>,
    is_store_full: bool,
    steps: usize,
    seen: HashSet<Crash>,
    /// Each with its cause and moment.
    crashes: Vec<(String, Crash)>,
}

impl Recorder {
    fn start(bench: &Bench, promises: Promises) -> Arc<Mutex<Self>> {
        let recorder = Arc::new(Mutex::new(Self {
            synced: Synced::new(bench),
            bucket: (bench.place == Place::Bucket).then(|| bench.store.clone()),
            promises,
            journals: Vec::new(),
            is_store_full: false,
            steps: 0,
            seen: HashSet::new(),
            crashes: Vec::new(),
        }));
        watch(bench.root(), recorder.clone());
        recorder
    }

    fn crash(&mut self, moment: &str) {
        let snapshots = |name| {
            [Kept::All, Kept::Names, Kept::Nothing].map(|kept| self.synced.snapshot(name, kept))
        };
        let [store, store_names, store_synced] = snapshots("store");
        let [state, state_names, state_synced] = snapshots("state");
        let is_journalled = self.promises.journalled == Some(self.promises.states.len() - 1);
        let old_state = self.journals.iter().rev().nth(2).unwrap_or(&state_synced);
        let mut causes = vec![("kill -9", &store, &state, true)];
        let mut objects = Objects::new();
        match &self.bucket {
            Some(bucket) => objects = bucket.objects_under(""),
            None => causes.extend([
                ("power loss", &store_synced, &state_synced, is_journalled),
                ("power loss at the store", &store_synced, &state, true),
                ("power loss with names", &store_names, &state_names, false),
                ("power loss, old journal", &store_synced, old_state, false),
            ]),
        }
        for (cause, store, state, has_whole_journal) in causes {
            let crash = Crash {
                store: store.clone(),
                objects: objects.clone(),
                state: state.clone(),
                has_whole_journal,
                promises: self.promises.clone(),
            };
            if self.seen.insert(crash.clone()) {
                let context = format!("{cause} after step {} ({moment})", self.steps);
                self.crashes.push((context, crash));
            }
        }
    }
}

impl Watcher for Recorder {
    fn before(&mut self, step: Step, path: &Path) -> io::Result<()> {
        // Requests are no steps, but an entry of the log comes before and after each that counts.
        if self.bucket.is_some() && step == Step::Write && path.ends_with("log") {
            self.crash("before an entry");
        }
        let is_in_store = path.components().any(|name| name.as_os_str() == "store");
        if self.is_store_full && step == Step::Write && is_in_store {
            return Err(io::ErrorKind::StorageFull.into());
        }
        Ok(())
    }

    fn after(&mut self, step: Step, path: &Path) {
        if step != Step::Read {
            self.steps += 1;
            self.synced.after(step, path);
            if self.bucket.is_none() {
                self.crash(&format!("{step:?} {}", path.display()));
            }
        }
    }
}

struct Script(Arc<Mutex<Recorder>>);

impl Script {
    fn promise(&self, change: impl FnOnce(&mut Promises)) {
        let mut recorder = self.0.lock();
        change(&mut recorder.promises);
        recorder.crash("an operation has returned");
    }

    /// `operation` sets `voxels` to `value`.
    fn sets(&self, voxels: &[usize], value: u16, operation: impl FnOnce(&[u16])) {
        let mut recorder = self.0.lock();
        let journal = recorder.synced.snapshot("state", Kept::All);
        recorder.journals.push(journal);
        let mut state = recorder.promises.states.last().unwrap().clone();
        for voxel in voxels {
            state[*voxel] = value;
        }
        recorder.promises.states.push(state);
        drop(recorder);
        operation(&vec![value; voxels.len()]);
        self.promise(|promises| promises.returned += 1);
    }

    fn has_synced(&self, voxels: &[usize]) {
        self.promise(|promises| {
            for voxel in voxels {
                promises.synced[*voxel] = promises.returned;
            }
        });
    }

    fn run(&self, daemon: &Daemon) {
        let (tree, slice) = (&daemon.tree, |z| voxels_at(&[z], YS, XS));

        self.sets(&slice(1), 0x0202, |values| daemon.save("z0001.raw", values));
        // This one crosses the first, and reaches objects that the fsync below leaves waiting.
        self.sets(&voxels_at(&ZS[1..], &[1], &[0, 1]), 0x0303, |values| {
            daemon.save("part", values);
            daemon.rename("part", "z_1..+x_..2+xz/y0001.raw").unwrap();
        });
        let patched = daemon.open("z0001.raw", IN_PLACE).unwrap();
        self.sets(&slice(1)[6..12], 0x0404, |values| {
            daemon.write(patched, 12, &bytes_of(values));
            tree.fsync(patched).unwrap();
        });
        self.has_synced(&slice(1));
        daemon.close(patched).unwrap();
        daemon.save_until_killed("z0001.raw", PLANE, &[0x0606; 9]);

        // A save that is whole at one `close`, and cut short by the last.
        let cut = daemon.open("z0000.raw", SAVE).unwrap();
        self.sets(&slice(0), 0x0505, |values| {
            daemon.write(cut, 0, &bytes_of(values));
            tree.flush(cut, CALLER).unwrap();
        });
        self.sets(&slice(0), 0x0101, |_| {
            daemon.truncate("z0000.raw", Some(cut), 10);
            daemon.close(cut).unwrap_err();
        });

        self.sets(&slice(OUT.0), OUT.1, |values| {
            daemon.save("out/z0004.raw", values)
        });
        if self.0.lock().bucket.is_none() {
            self.0.lock().is_store_full = true;
            assert!(tree.sync().unwrap_err().to_string().contains("/store/"));
            self.0.lock().is_store_full = false;
            self.promise(|promises| promises.journalled = Some(promises.returned));
            self.promise(|promises| promises.journalled = None);
        }
        assert_eq!(tree.close().len(), 2, "the killed save, and the short one");
        self.has_synced(&voxels_at(ZS, YS, XS));
    }

    fn discard_and_apply(&self, bench: &Bench, edits: &Edits) {
        // The failed sync has made the journal durable, so no older one can come back.
        self.0.lock().journals.clear();
        let discarded = voxels_at(&[1], &YS[..2], &XS[..4]);
        self.sets(&discarded, UNDER_EDITS, |_| {
            discard(&bench.array(), &Region::from_ranges([1..2, 0..2, 0..4]));
        });
        self.has_synced(&discarded);
        self.promise(|promises| promises.is_applying = true);
        apply(&edits.address).unwrap();
    }
}

impl Crash {
    fn restore(&self, bench: &Bench) {
        self.store.restore();
        self.state.restore();
        if bench.place == Place::Bucket {
            bench.store.restore(&self.objects);
        }
    }

    /// Gives the stored voxels, and whether the save under `out` has its record if it is stored.
    fn look(&self, bench: &Bench, context: &str) -> (Vec<u16>, bool) {
        let array = bench.array();
        let stored = read_all(array.clone(), bench.settings());
        let promises = &self.promises;
        promises.assert_nothing_synced_is_lost(&stored, context);
        let records = Engine::new(bench.settings())
            .volume(array)
            .records("default");
        let mut has_record = false;
        records.for_each(|_| has_record = true).unwrap();
        let has_voxels = stored[OUT.0 * PLANE..] == [OUT.1; PLANE];
        assert!(
            has_voxels || !has_record,
            "{context}: a record came before its voxels"
        );
        (stored, has_voxels == has_record)
    }

    fn check_recovery(&self, bench: &Bench, context: &str) {
        let held = bench.recover(Held::Keep);
        let (stored, is_recorded) = self.look(bench, context);
        if self.has_whole_journal {
            assert_eq!(held, [""; 0], "{context}");
            let allowed = &self.promises.states[self.promises.returned..];
            assert!(allowed.contains(&stored), "{context}: {stored:x?}");
            assert!(is_recorded, "{context}: a save under `out` has no record");
        } else if !held.is_empty() {
            bench.recover(Held::Discard);
            assert_eq!(bench.stored(), stored, "{context}");
        }
        assert!(bench.journals().is_empty(), "{context}: a journal is left");
        match &bench.edits {
            // It can be repeated after any crash.
            Some(edits) if self.promises.is_applying => {
                apply(&edits.address).unwrap();
                let original = original_voxels(&*bench.array(), bench.settings());
                assert_eq!(original, stored, "{context}");
            }
            Some(edits) => edits.assert_source_is_untouched(),
            None => {}
        }
    }
}

fn finish(recorder: Arc<Mutex<Recorder>>) -> Vec<(String, Crash)> {
    std::mem::take(&mut recorder.lock().crashes)
}

pub(super) fn every_crash_keeps_the_promises(place: Place, format: Format) {
    let bench = Bench::at(place, format);
    // The last objects are absent, so that making them and their directories is covered too.
    bench.write_from_outside((0..2 * PLANE).map(|voxel| (voxel, 0x0101)));
    let promises = Promises {
        states: vec![bench.stored()],
        synced: vec![0; VOXELS],
        ..Promises::default()
    };
    let script = Script(Recorder::start(&bench, promises));
    script.run(&bench.mount());
    if let Some(edits) = &bench.edits {
        script.discard_and_apply(&bench, edits);
    }
    let mut crashes = finish(script.0);
    assert!(crashes.len() > 20);

    // Recovery may be killed too.
    let mut all = crashes.iter().map(|(_, crash)| crash);
    let backlog = all.find(|crash| crash.promises.returned == 2).unwrap();
    backlog.restore(&bench);
    let recorder = Recorder::start(&bench, backlog.promises.clone());
    assert_eq!(bench.recover(Held::Keep), [""; 0]);
    for (context, crash) in finish(recorder) {
        crashes.push((format!("in recovery, {context}"), crash));
    }

    let mut checked_stores = HashSet::new();
    for (context, crash) in &crashes {
        crash.restore(&bench);
        if checked_stores.insert((&crash.store, &crash.objects, &crash.promises.synced)) {
            crash.look(&bench, context);
        }
        crash.check_recovery(&bench, context);
    }
}

for_each_format!(every_crash_keeps_the_promises);
