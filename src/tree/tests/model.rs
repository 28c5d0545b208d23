//! Random operations on a tree, which has to match a plain array after each of them.

mod files;

use std::hash::{DefaultHasher, Hash, Hasher};

use parking_lot::Mutex;

use super::disk::Faults;
use super::*;
use crate::disk::Step;
use crate::error::Kind;
use files::{File, Writer};

const OPERATIONS: usize = 100;
/// The smallest holds no layer of chunks, so reads spill. The next evicts on most reads.
const CACHE_SIZES: [u64; 3] = [300, 2500, 1 << 20];

/// Which ways of reading were used.
#[derive(Debug, Default)]
struct Reached {
    strips: u64,
    spilled: u64,
    lent: u64,
}

struct Model {
    dice: Dice,
    daemon: Option<Daemon>,
    settings: Settings,
    publishes_unasked: bool,
    faults: Arc<Mutex<Faults>>,
    /// The journals that the mount took over, as a rule of `faults` sees them.
    adopted: Vec<PathBuf>,
    files: Vec<File>,
    writers: Vec<Writer>,
    array: Vec<u16>,
    /// Voxels that the store need not have yet.
    unsynced: [bool; VOXELS],
    /// Since the last sync, something happened that lets recovery hold writes back.
    may_hold: bool,
    /// Recovered writes may be unpublished, and any outside write to their chunks would hold them.
    can_be_overtaken: bool,
    reached: Reached,
    history: History,
    bench: Bench,
}

impl Model {
    fn new(place: Place, format: Format, seed: u64, reached: Reached) -> Self {
        let bench = Bench::at(place, format);
        let mut settings = bench.settings();
        settings.cache_bytes = CACHE_SIZES[seed as usize % 3];
        settings.threads = 2;
        if seed % 4 != 2 {
            settings.refresh = Some(Duration::ZERO);
        }
        let mut model = Self {
            dice: Dice::new(seed * 100 + format as u64),
            daemon: None,
            settings,
            publishes_unasked: seed % 6 >= 3,
            faults: Faults::on(bench.root(), None),
            adopted: Vec::new(),
            files: File::all(&bench.mount()),
            writers: Vec::new(),
            array: bench.stored(),
            unsynced: [false; VOXELS],
            may_hold: false,
            can_be_overtaken: false,
            reached,
            history: History::new(format!("{place:?}, {format:?}, seed {seed}")),
            bench,
        };
        model.kill_and_mount();
        model
    }

    fn daemon(&self) -> &Daemon {
        self.daemon.as_ref().unwrap()
    }

    fn log(&mut self, operation: impl std::fmt::Display) {
        self.history.add(operation);
    }

    /// Runs `operation` while some of the disk's calls fail. Only they may make it fail.
    fn with_faults<T>(&mut self, operation: impl Fn(&Daemon) -> Result<T>) -> Option<T> {
        let (salt, odds) = (self.dice.below(1 << 30), [3, 8, 20][self.dice.below(3)]);
        let before = self.faults.lock().count;
        let adopted = self.adopted.clone();
        self.faults.lock().rule = Some(Box::new(move |step, path| {
            // One of these may drain at any moment. If it could be neither updated nor deleted
            // then, a later mount would find its writes again, which the model does not follow.
            if step == Step::Write && adopted.iter().any(|journal| path.starts_with(journal)) {
                return false;
            }
            // By path and not by turn, so that the order of threads does not matter. Journals have
            // random names.
            let mut hasher = DefaultHasher::new();
            (salt, step, path.starts_with("store").then_some(path)).hash(&mut hasher);
            hasher.finish().is_multiple_of(odds)
        }));
        let outcome = operation(self.daemon());
        self.faults.lock().rule = None;
        self.daemon().wait_for_loads();
        let count = self.faults.lock().count - before;
        self.may_hold |= count > 0;
        let error = outcome.as_ref().err();
        self.log(format_args!("  with {count} faults: {error:?}"));
        assert!(outcome.is_ok() || count > 0);
        outcome.ok()
    }

    /// Runs `operation`, now and then with faults, and again without if they made it fail.
    fn persist<T>(&mut self, operation: impl Fn(&Daemon) -> Result<T>) -> T {
        if self.dice.below(4) == 0
            && let Some(result) = self.with_faults(&operation)
        {
            return result;
        }
        operation(self.daemon()).unwrap()
    }

    fn any_file(&mut self) -> File {
        self.files[self.dice.below(self.files.len())].clone()
    }

    /// One whose voxels are not open for writing.
    fn free_file(&mut self) -> Option<File> {
        let file = self.any_file();
        let is_open = self.writers.iter().any(|open| open.file.overlaps(&file));
        (!is_open).then_some(file)
    }

    fn any_writer(&mut self) -> Option<usize> {
        (!self.writers.is_empty()).then(|| self.dice.below(self.writers.len()))
    }

    fn unsync(&mut self, voxels: &[usize]) {
        for voxel in voxels {
            self.unsynced[*voxel] = true;
        }
    }

    fn bytes_of(&self, file: &File) -> Vec<u8> {
        match self.writers.iter().find(|open| open.file.path == file.path) {
            Some(writer) => writer.bytes(&self.array),
            None => file.bytes(&self.array),
        }
    }

    fn read(&mut self) -> Option<()> {
        let file = self.any_file();
        let range = self.dice.range(0..file.len() + 3);
        self.log(format_args!("read {} {range:?}", file.path));
        let bytes = self.bytes_of(&file);
        let expected = &bytes[range.start.min(bytes.len())..range.end.min(bytes.len())];
        let read = self.persist(|daemon| daemon.read(&file.path, range.start, range.len()));
        assert_eq!(read, expected);
        Some(())
    }

    /// Reads the slices along one axis in order, which starts prefetch.
    fn sweep(&mut self) -> Option<()> {
        let start = ["z", "be/", "xz/", "yz/"][self.dice.below(4)];
        self.log(format_args!("sweep {start}*.raw"));
        for file in &self.files {
            if file.path.starts_with(start) && file.path.ends_with(".raw") {
                let read = self.daemon().read(&file.path, 0, file.len()).unwrap();
                assert_eq!(read, self.bytes_of(file), "{}", file.path);
            }
        }
        Some(())
    }

    fn open(&mut self) -> Option<()> {
        let (file, way) = (self.free_file()?, self.dice.below(5));
        self.log(format_args!("open {} in way {way}", file.path));
        let tree = &self.daemon().tree;
        let lingers = tree.has_draft(tree.walk(&file.path).unwrap());
        let handle = match way {
            0 | 1 => self.persist(|daemon| daemon.open(&file.path, IN_PLACE)),
            2 | 3 => self.persist(|daemon| daemon.open(&file.path, SAVE)),
            _ => {
                self.daemon().unlink(&file.path);
                assert_eq!(tree.walk(&file.path).unwrap_err().kind(), Kind::NotFound);
                self.persist(|daemon| daemon.create(&file.path))
            }
        };
        let mut writer = Writer::new(file.clone(), handle, way >= 2 || lingers);
        if way >= 2 {
            self.daemon().write(handle, 0, &file.header);
        } else if lingers {
            // The `open` continues the save that lingers.
            writer.write(0, &file.bytes(&self.array));
        }
        if writer.is_save {
            self.unsync(&file.voxels);
        }
        self.writers.push(writer);
        Some(())
    }

    fn write(&mut self) -> Option<()> {
        let number = self.any_writer()?;
        let writer = &self.writers[number];
        let (file, handle, start) = (writer.file.clone(), writer.handle, writer.file.header.len());
        let mut range = self.dice.range(start..file.len());
        if self.dice.below(2) == 0 {
            range.end = file.len();
        }
        // What `fsync` makes of half a voxel beside a hole is not promised.
        if writer.is_save {
            range = range.start / 2 * 2..range.end.next_multiple_of(2);
        }
        let bytes = self.dice.bytes(range.len());
        self.log(format_args!("write {} {range:?}", file.path));
        self.daemon().write(handle, range.start, &bytes);
        self.unsync(&file.voxels[(range.start - start) / 2..(range.end - start).div_ceil(2)]);
        self.writers[number].write(range.start, &bytes);
        Some(())
    }

    fn truncate_save(&mut self) -> Option<()> {
        let number = self.any_writer().filter(|at| self.writers[*at].is_save)?;
        let (file, handle) = (
            self.writers[number].file.clone(),
            self.writers[number].handle,
        );
        let all = file.voxels.len();
        let voxels = [0, 1 + self.dice.below(all), all][self.dice.below(3)];
        let len = file.header.len() + 2 * voxels;
        self.log(format_args!("ftruncate {} {len}", file.path));
        self.daemon().truncate(&file.path, Some(handle), len);
        self.writers[number].written.resize(len, None);
        Some(())
    }

    /// None of these may change a voxel.
    fn meddle(&mut self) -> Option<()> {
        let file = self.free_file()?;
        let len = self.dice.below(2) * self.dice.below(file.len());
        let path = &file.path;
        self.log(format_args!(
            "truncate {path} to {len} and back, and rename it"
        ));
        let daemon = self.daemon();
        daemon.tree.end_lingering();
        daemon.truncate(path, None, len);
        daemon.truncate(path, None, file.len());
        let refused = daemon.rename(path, "z_0../volume.raw").unwrap_err();
        assert_eq!(refused.kind(), Kind::NotPermitted);
        daemon.tree.end_lingering();
        daemon
            .tree
            .forget(daemon.tree.walk(path).unwrap(), u64::MAX);
        Some(())
    }

    fn rename(&mut self) -> Option<()> {
        let (file, is_short) = (self.free_file()?, self.dice.below(5) == 0);
        let mut bytes = file.header.clone();
        bytes.extend((self.dice).bytes(2 * file.voxels.len() - usize::from(is_short)));
        self.log(format_args!(
            "rename {} bytes onto {}",
            bytes.len(),
            file.path
        ));
        let daemon = self.daemon();
        let scratch = daemon.create("part").unwrap();
        daemon.write(scratch, 0, &bytes);
        daemon.close(scratch).unwrap();
        if is_short {
            let refused = daemon.rename("part", &file.path).unwrap_err();
            assert_eq!(refused.kind(), Kind::Invalid);
            daemon.unlink("part");
        } else {
            self.persist(|daemon| daemon.rename("part", &file.path));
            self.unsync(&file.voxels);
            file.store(&bytes, &mut self.array);
        }
        Some(())
    }

    fn flush(&mut self) -> Option<usize> {
        let number = self.any_writer()?;
        self.log(format!("flush {}", self.writers[number].file.path));
        let writer = &self.writers[number];
        let handle = writer.handle;
        if writer.is_whole() {
            self.persist(|daemon| daemon.tree.flush(handle, CALLER));
        } else {
            let outcome = self.daemon().tree.flush(handle, CALLER);
            assert_eq!(outcome.is_err(), writer.has_begun());
        }
        self.writers[number].commit(&mut self.array);
        Some(number)
    }

    fn close(&mut self) -> Option<()> {
        let number = self.flush()?;
        self.log("  and release");
        let writer = self.writers.remove(number);
        self.daemon().tree.release(writer.handle);
        // Otherwise the next `open` would go on with an unfinished save.
        if !writer.is_whole() || (writer.is_save && writer.written.contains(&None)) {
            self.daemon().tree.end_lingering();
        }
        Some(())
    }

    fn fsync(&mut self) -> Option<()> {
        let number = self.any_writer()?;
        self.log(format!("fsync {}", self.writers[number].file.path));
        let handle = self.writers[number].handle;
        self.persist(|daemon| daemon.tree.fsync(handle));
        self.writers[number].fsync(&mut self.array);
        let file = &self.writers[number].file;
        assert_eq!(file.bytes(&self.bench.stored()), file.bytes(&self.array));
        Some(())
    }

    fn sync(&mut self) -> Option<()> {
        self.log("sync");
        if self.writers.is_empty() && self.dice.below(2) == 0 {
            self.with_faults(|daemon| daemon.tree.sync())?;
        } else {
            self.persist(|daemon| daemon.tree.sync());
        }
        for writer in &mut self.writers {
            writer.sync(&mut self.array);
        }
        assert_eq!(self.bench.stored(), self.array);
        assert_eq!(self.daemon().tree.status().pending_bytes, 0);
        self.can_be_overtaken = false;
        if self.writers.is_empty() {
            (self.unsynced, self.may_hold) = ([false; VOXELS], false);
        }
        Some(())
    }

    /// Another program writes beside the voxels that are pending, in the same chunks.
    fn write_from_outside(&mut self) -> Option<()> {
        if self.can_be_overtaken || self.settings.refresh != Some(Duration::ZERO) {
            return None;
        }
        let mut voxels: Vec<usize> = self.dice.range(0..VOXELS).step_by(5).collect();
        voxels.retain(|voxel| !self.unsynced[*voxel]);
        self.log(format_args!("outside write to {voxels:?}"));
        self.daemon().tree.end_lingering();
        for voxel in &voxels {
            self.array[*voxel] = self.dice.below(1 << 16) as u16;
        }
        let values = voxels.iter().map(|voxel| (*voxel, self.array[*voxel]));
        self.bench.write_from_outside(values);
        self.daemon().wait_for_loads();
        self.may_hold = true;
        Some(())
    }

    /// `edits apply` or `edits discard`, which first have the mount publish what it has.
    fn apply_or_discard(&mut self) -> Option<()> {
        if self.bench.edits.is_none() || !self.writers.is_empty() {
            return None;
        }
        self.sync()?;
        self.daemon().tree.end_lingering();
        let (edits, array) = (self.bench.edits.as_ref()?, self.bench.array());
        edits.assert_source_is_untouched();
        if self.dice.below(3) == 0 {
            edits.apply().unwrap();
            self.log("apply");
            assert_eq!(original_voxels(&*array, self.bench.settings()), self.array);
        } else {
            let [zs, ys, xs] = [ZS, YS, XS].map(|all| self.dice.range(0..all.len()));
            self.log(format_args!("discard {zs:?}, {ys:?}, {xs:?}"));
            let ranges = [&zs, &ys, &xs].map(|range| range.start as u64..range.end as u64);
            discard(&array, &Region::from_ranges(ranges));
            self.daemon().wait_for_loads();
            let original = original_voxels(&*array, self.bench.settings());
            for voxel in voxels_at(&ZS[zs], &YS[ys], &XS[xs]) {
                self.array[voxel] = original[voxel];
            }
            // The mount would show that only after `--refresh`.
            if self.settings.refresh != Some(Duration::ZERO) {
                self.kill_and_mount();
            }
        }
        Some(())
    }

    fn kill(&mut self) {
        if let Some(daemon) = self.daemon.take() {
            let taken = daemon.engine.readers.paths_taken();
            self.reached.strips += taken.strips;
            self.reached.spilled += taken.spilled;
            self.reached.lent += taken.lent;
        }
        self.writers.clear();
    }

    fn kill_and_mount(&mut self) -> Option<()> {
        self.log("kill and mount");
        self.kill();
        let policy = if self.may_hold {
            Held::Apply
        } else {
            Held::Keep
        };
        let daemon = self.bench.mount_with(self.settings.clone(), policy);
        assert_eq!(daemon.held, [""; 0]);
        self.adopted.clear();
        for journal in self.bench.journals() {
            let relative = journal.strip_prefix(self.bench.root()).unwrap();
            self.adopted.push(relative.into());
        }
        self.can_be_overtaken = policy == Held::Keep && self.unsynced.contains(&true);
        if self.publishes_unasked {
            daemon.writeback.start_publishing().unwrap();
        }
        self.daemon = Some(daemon);
        Some(())
    }

    /// `None` if the operation that came up is not possible now.
    fn step(&mut self) -> Option<()> {
        match self.dice.below(48) {
            0..6 => self.read(),
            6..12 => self.open(),
            12..21 => self.write(),
            21..23 => self.truncate_save(),
            23..26 => self.flush().map(drop),
            26..30 => self.close(),
            30..33 => self.rename(),
            33 => self.meddle(),
            34 => self.fsync(),
            35 | 36 => self.sync(),
            37 | 38 => self.write_from_outside(),
            39 | 40 => self.sweep(),
            41..47 => self.apply_or_discard(),
            _ => self.kill_and_mount(),
        }
    }
}

pub(super) fn the_tree_matches_a_plain_array(place: Place, format: Format) {
    let mut reached = Reached::default();
    for seed in seeds(if place == Place::Bucket { 1 } else { 6 }) {
        let mut model = Model::new(place, format, seed, reached);
        for _ in 0..place.steps(OPERATIONS) {
            while model.step().is_none() {}
            // Under a name that is never written, so that no draft stands in front of it.
            let whole = model.daemon().read("z_0../volume.raw", 0, 2 * VOXELS);
            assert_eq!(values_of(&whole.unwrap()), model.array);
        }
        while model.close().is_some() {}
        model.daemon().tree.close();
        model.kill();
        assert_eq!(model.bench.stored(), model.array);
        assert!(model.bench.journals().is_empty());
        if let Some(edits) = &model.bench.edits {
            edits.assert_source_is_untouched();
        }
        reached = model.reached;
    }
    if place != Place::Bucket {
        let fewest = reached.strips.min(reached.spilled).min(reached.lent);
        assert!(fewest > 0, "a way of reading was never used: {reached:?}");
    }
}

for_each_format!(the_tree_matches_a_plain_array);
