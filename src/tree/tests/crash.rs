//! A crash after every step that changes the store or the journal.
//!
//! A script of writes runs once. After each step, what `kill -9` and several kinds of power loss
//! would leave is put aside. Each of these wrecks is then restored, recovered and checked.

use std::collections::HashSet;
use std::io;

use parking_lot::Mutex;

use super::disk::{Image, Kept, Synced};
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
}

#[derive(Clone, PartialEq, Eq, Hash)]
struct Wreck {
    store: Image,
    state: Image,
    has_whole_journal: bool,
    promises: Promises,
}

struct Recorder {
    synced: Synced,
    promises: Promises,
    /// The state directory at the start of each operation.
    journals: Vec<Image>,
    is_store_full: bool,
    steps: usize,
    seen: HashSet<Wreck>,
    wrecks: Vec<(String, Wreck)>,
}

impl Recorder {
    fn start(bench: &Bench, promises: Promises) -> Arc<Mutex<Self>> {
        let (journals, is_store_full, steps, seen, wrecks) = Default::default();
        let recorder = Self {
            synced: Synced::new(bench),
            promises,
            journals,
            is_store_full,
            steps,
            seen,
            wrecks,
        };
        let recorder = Arc::new(Mutex::new(recorder));
        watch(bench.root(), recorder.clone());
        recorder
    }

    fn crash(&mut self, moment: &str) {
        let images = |name| {
            [Kept::All, Kept::Names, Kept::Nothing].map(|kept| self.synced.image(name, kept))
        };
        let ([store, store_names, store_synced], [state, state_names, state_synced]) =
            (images("store"), images("state"));
        let is_journalled = self.promises.journalled == Some(self.promises.states.len() - 1);
        let old_state = self.journals.iter().rev().nth(2).unwrap_or(&state_synced);
        for (cause, store, state, has_whole_journal) in [
            ("kill -9", &store, &state, true),
            ("power loss at the store", &store_synced, &state, true),
            ("power loss", &store_synced, &state_synced, is_journalled),
            (
                "power loss that keeps names",
                &store_names,
                &state_names,
                false,
            ),
            (
                "power loss that leaves an old journal",
                &store_synced,
                old_state,
                false,
            ),
        ] {
            let promises = self.promises.clone();
            let wreck = Wreck {
                store: store.clone(),
                state: state.clone(),
                has_whole_journal,
                promises,
            };
            if self.seen.insert(wreck.clone()) {
                self.wrecks.push((
                    format!("{cause} after step {} ({moment})", self.steps),
                    wreck,
                ));
            }
        }
    }
}

impl Watcher for Recorder {
    fn before(&mut self, step: Step, path: &Path) -> io::Result<()> {
        let fails =
            self.is_store_full && step == Step::Write && path.to_str().unwrap().contains(DATASET);
        if fails {
            Err(io::ErrorKind::StorageFull.into())
        } else {
            Ok(())
        }
    }

    fn after(&mut self, step: Step, path: &Path) {
        if step != Step::Read {
            self.steps += 1;
            self.synced.after(step, path);
            self.crash(&format!("{step:?} {}", path.display()));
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
        let (journal, mut state) = (
            recorder.synced.image("state", Kept::All),
            recorder.promises.latest().to_vec(),
        );
        voxels.iter().for_each(|voxel| state[*voxel] = value);
        recorder.journals.push(journal);
        recorder.promises.states.push(state);
        drop(recorder);
        operation(&vec![value; voxels.len()]);
        self.promise(|promises| promises.returned += 1);
    }

    fn has_synced(&self, voxels: &[usize]) {
        self.promise(|promises| {
            voxels
                .iter()
                .for_each(|voxel| promises.synced[*voxel] = promises.returned)
        });
    }

    fn run(&self, daemon: &Daemon) {
        let (tree, slice) = (&daemon.tree, |z| voxels_at(&[z], YS, XS));
        let write = |handle, offset, values: &[u16]| {
            tree.write(handle, offset, &bytes_of(values), Some(CALLER))
                .unwrap()
        };

        self.sets(&slice(1), 0x0202, |values| daemon.save("z0001.raw", values));
        // This one crosses the first, and reaches objects that the fsync below leaves waiting.
        self.sets(&voxels_at(&ZS[1..], &[1], &[0, 1]), 0x0303, |values| {
            let scratch = daemon.create("part").unwrap();
            write(scratch, 0, values);
            daemon.close(scratch).unwrap();
            let view = tree.walk("z_1..+x_..2+xz").unwrap();
            tree.rename(tree.walk("").unwrap(), "part", view, "y0001.raw", CALLER)
                .unwrap();
        });
        let patched = daemon.open("z0001.raw", IN_PLACE).unwrap();
        self.sets(&slice(1)[6..12], 0x0404, |values| {
            write(patched, 12, values);
            tree.fsync(patched).unwrap();
        });
        self.has_synced(&slice(1));
        daemon.close(patched).unwrap();

        // A save that is whole at one `close`, and cut short by the last.
        let cut = daemon.open("z0000.raw", SAVE).unwrap();
        self.sets(&slice(0), 0x0505, |values| {
            write(cut, 0, values);
            tree.flush(cut, CALLER).unwrap();
        });
        self.sets(&slice(0), 0x0101, |_| {
            tree.truncate(tree.walk("z0000.raw").unwrap(), Some(cut), 10, CALLER)
                .unwrap();
            daemon.close(cut).unwrap_err();
        });

        self.sets(&slice(OUT.0), OUT.1, |values| {
            daemon.save("out/z0004.raw", values)
        });
        self.0.lock().is_store_full = true;
        assert!(tree.sync().unwrap_err().to_string().contains(DATASET));
        self.0.lock().is_store_full = false;
        self.promise(|promises| promises.journalled = Some(promises.returned));
        self.promise(|promises| promises.journalled = None);
        assert_eq!(tree.close().len(), 1, "only the short save is reported");
        self.has_synced(&voxels_at(ZS, YS, XS));
    }
}

impl Promises {
    fn latest(&self) -> &[u16] {
        self.states.last().unwrap()
    }

    fn assert_nothing_synced_is_lost(&self, stored: &[u16], context: &str) {
        for (voxel, value) in stored.iter().enumerate() {
            let allowed: Vec<_> = self.states[self.synced[voxel]..]
                .iter()
                .map(|state| state[voxel])
                .collect();
            assert!(
                allowed.contains(value),
                "{context}: voxel {voxel} is {value:x}, and none of {allowed:x?}"
            );
        }
    }
}

impl Wreck {
    fn restore(&self) {
        self.store.restore();
        self.state.restore();
    }

    fn check(
        &self,
        bench: &Bench,
        context: &str,
        checked_stores: &mut HashSet<(Image, Vec<usize>)>,
    ) {
        let look = || {
            let stored = bench.stored();
            self.promises
                .assert_nothing_synced_is_lost(&stored, context);
            let has_record = has_file_below(&bench.path(DATASET).join(".slicefs/out"));
            let has_voxels = stored[OUT.0 * PLANE..] == [OUT.1; PLANE];
            assert!(
                has_voxels || !has_record,
                "{context}: a record came before its voxels"
            );
            (stored, has_voxels == has_record)
        };
        self.restore();
        if checked_stores.insert((self.store.clone(), self.promises.synced.clone())) {
            look();
        }
        let held = bench.recover(Held::Keep);
        let (stored, is_recorded) = look();
        if self.has_whole_journal {
            assert_eq!(held, [""; 0], "{context}");
            assert!(
                self.promises.states[self.promises.returned..].contains(&stored),
                "{context}: {stored:x?}"
            );
            assert!(is_recorded, "{context}: a save under `out` has no record");
        } else if !held.is_empty() {
            bench.recover(Held::Discard);
            assert_eq!(bench.stored(), stored, "{context}");
        }
        assert!(bench.journals().is_empty(), "{context}: a journal is left");
    }
}

fn has_file_below(path: &Path) -> bool {
    match fs::read_dir(path) {
        Ok(mut entries) => entries.any(|entry| has_file_below(&entry.unwrap().path())),
        Err(_) => path.is_file() && path.extension().is_none(),
    }
}

fn finish(recorder: Arc<Mutex<Recorder>>) -> Vec<(String, Wreck)> {
    std::mem::take(&mut recorder.lock().wrecks)
}

fn every_crash_keeps_the_promises(format: Format) {
    let bench = Bench::new(format);
    // The last objects are absent, so that making them and their directories is covered too.
    bench.write_from_outside((0..2 * PLANE).map(|voxel| (voxel, 0x0101)));
    let promises = Promises {
        states: vec![bench.stored()],
        synced: vec![0; VOXELS],
        ..Promises::default()
    };
    let script = Script(Recorder::start(&bench, promises));
    script.run(&bench.mount());
    assert!(script.0.lock().steps > 50);
    let mut wrecks = finish(script.0);

    // Recovery may be killed too.
    let (_, backlog) = wrecks
        .iter()
        .find(|(_, wreck)| wreck.promises.returned == 2)
        .unwrap();
    backlog.restore();
    let recorder = Recorder::start(&bench, backlog.promises.clone());
    assert_eq!(bench.recover(Held::Keep), [""; 0]);
    wrecks.extend(
        finish(recorder)
            .into_iter()
            .map(|(context, wreck)| (format!("in recovery, {context}"), wreck)),
    );

    let mut checked_stores = HashSet::new();
    wrecks
        .iter()
        .for_each(|(context, wreck)| wreck.check(&bench, context, &mut checked_stores));
    println!("{format:?}: {} wrecks", wrecks.len());
}

for_each_format!(every_crash_keeps_the_promises);
