//! Random operations on a tree, which has to match a plain array after each of them.

use std::hash::{DefaultHasher, Hash, Hasher};
use std::ops::Range;

use parking_lot::Mutex;

use super::disk::Faults;
use super::*;
use crate::error::Kind;

const SEEDS: u64 = 6;
const OPERATIONS: usize = 100;

struct Dice(u64);

impl Dice {
    fn below(&mut self, count: usize) -> usize {
        self.0 = self
            .0
            .wrapping_mul(6364136223846793005)
            .wrapping_add(1442695040888963407);
        (self.0 >> 33) as usize % count
    }

    fn bytes(&mut self, len: usize) -> Vec<u8> {
        (0..len).map(|_| self.below(256) as u8).collect()
    }

    fn range(&mut self, within: Range<usize>) -> Range<usize> {
        let start = within.start + self.below(within.len());
        start..start + 1 + self.below(within.end - start)
    }
}

/// A name in the tree, and the voxels that it shows.
#[derive(Clone)]
struct File {
    path: String,
    header: Vec<u8>,
    voxels: Vec<usize>,
}

impl File {
    fn all(daemon: &Daemon) -> Vec<Self> {
        let mut files = vec![("volume.raw".to_owned(), voxels_at(ZS, YS, XS))];
        for &z in ZS {
            let names = [
                format!("z{z:04}.raw"),
                format!("z{z:04}.npy"),
                format!("be/z{z:04}.raw"),
            ];
            files.extend(names.map(|name| (name, voxels_at(&[z], YS, XS))));
            files.push((
                format!("y_..by-1+x_1..by2/z{z:04}.raw"),
                voxels_at(&[z], &[2, 1, 0], &[1, 3, 5]),
            ));
        }
        files.extend(
            YS.iter()
                .map(|&y| (format!("xz/y{y:04}.raw"), voxels_at(ZS, &[y], XS))),
        );
        files.extend(
            XS.iter()
                .map(|&x| (format!("yz/x{x:04}.raw"), voxels_at(ZS, YS, &[x]))),
        );
        let file = |(path, voxels): (String, Vec<usize>)| {
            let mut header = daemon.read(&path, 0, 1024).unwrap();
            header.truncate(header.len() - 2 * voxels.len());
            Self {
                path,
                header,
                voxels,
            }
        };
        files.into_iter().map(file).collect()
    }

    fn len(&self) -> usize {
        self.header.len() + 2 * self.voxels.len()
    }

    fn order(&self, value: u16) -> u16 {
        if self.path.starts_with("be/") {
            value.swap_bytes()
        } else {
            value
        }
    }

    fn bytes(&self, array: &[u16]) -> Vec<u8> {
        let values: Vec<_> = self
            .voxels
            .iter()
            .map(|voxel| self.order(array[*voxel]))
            .collect();
        [&self.header[..], &bytes_of(&values)].concat()
    }

    fn store(&self, bytes: &[u8], array: &mut [u16]) {
        let values = values_of(&bytes[self.header.len()..]);
        self.voxels
            .iter()
            .zip(values)
            .for_each(|(voxel, value)| array[*voxel] = self.order(value));
    }

    fn overlaps(&self, other: &Self) -> bool {
        self.voxels.iter().any(|voxel| other.voxels.contains(voxel))
    }
}

enum Draft {
    InPlace(Vec<(usize, Vec<u8>)>),
    /// `replaced` is what comes back if the save turns out wrong after it was once whole.
    Save {
        bytes: Vec<u8>,
        replaced: Option<Vec<u8>>,
    },
}

struct Writer {
    file: File,
    handle: HandleId,
    draft: Draft,
}

impl Writer {
    fn bytes(&self, array: &[u16]) -> Vec<u8> {
        match &self.draft {
            Draft::Save { bytes, .. } => bytes.clone(),
            Draft::InPlace(writes) => {
                writes
                    .iter()
                    .fold(self.file.bytes(array), |mut bytes, (offset, written)| {
                        bytes[*offset..][..written.len()].copy_from_slice(written);
                        bytes
                    })
            }
        }
    }

    fn is_whole(&self) -> bool {
        !matches!(&self.draft, Draft::Save { bytes, .. } if bytes.len() < self.file.len())
    }

    fn commit(&mut self, array: &mut [u16]) {
        let (before, after) = (
            self.file.bytes(array),
            self.is_whole().then(|| self.bytes(array)),
        );
        let bytes = match &mut self.draft {
            Draft::InPlace(writes) => after.inspect(|_| writes.clear()),
            Draft::Save { replaced, .. } if after.is_none() => replaced.take(),
            Draft::Save { replaced, .. } => {
                after.inspect(|_| *replaced = replaced.take().or(Some(before)))
            }
        };
        bytes.inspect(|bytes| self.file.store(bytes, array));
    }
}

struct Model {
    dice: Dice,
    daemon: Option<Daemon>,
    settings: Settings,
    publishes_unasked: bool,
    faults: Arc<Mutex<Faults>>,
    files: Vec<File>,
    writers: Vec<Writer>,
    array: Vec<u16>,
    /// Voxels that the store need not have yet.
    unsynced: [bool; VOXELS],
    /// Since the last sync, something happened that lets recovery hold writes back.
    may_hold: bool,
    history: Vec<String>,
    bench: Bench,
}

impl Drop for Model {
    fn drop(&mut self) {
        if std::thread::panicking() {
            println!("{}", self.history.join("\n"));
        }
    }
}

impl Model {
    fn new(format: Format, seed: u64) -> Self {
        let bench = Bench::new(format);
        // The small cache holds a few chunks, and evicts on most reads.
        let cache_bytes = [2500, 1 << 20][seed as usize % 2];
        let refresh = if seed % 3 == 2 {
            bench.settings().refresh
        } else {
            Some(Duration::ZERO)
        };
        let mut model = Self {
            dice: Dice(seed * 100 + format as u64),
            daemon: None,
            settings: Settings {
                cache_bytes,
                refresh,
                threads: 2,
                ..bench.settings()
            },
            publishes_unasked: seed % 6 >= 3,
            faults: Faults::on(&bench, None),
            files: File::all(&bench.mount()),
            writers: Vec::new(),
            array: vec![0; VOXELS],
            unsynced: [false; VOXELS],
            may_hold: false,
            history: vec![format!("{format:?}, seed {seed}")],
            bench,
        };
        model.kill_and_mount();
        model
    }

    fn daemon(&self) -> &Daemon {
        self.daemon.as_ref().unwrap()
    }

    fn log(&mut self, operation: impl std::fmt::Display) {
        self.history.push(operation.to_string());
    }

    /// Runs `operation` while some of the disk's calls fail. Only they may make it fail.
    fn with_faults<T>(&mut self, operation: impl Fn(&Daemon) -> Result<T>) -> Option<T> {
        let (salt, odds) = (self.dice.below(1 << 30), [3, 8, 20][self.dice.below(3)]);
        let before = self.faults.lock().count;
        self.faults.lock().rule = Some(Box::new(move |step, path| {
            // By path and not by turn, so that the order of threads does not matter. Journals have random names.
            let mut hasher = DefaultHasher::new();
            (salt, step, path.starts_with("store").then_some(path)).hash(&mut hasher);
            hasher.finish().is_multiple_of(odds)
        }));
        let outcome = operation(self.daemon());
        self.faults.lock().rule = None;
        let count = self.faults.lock().count - before;
        self.may_hold |= count > 0;
        self.log(format_args!(
            "  with {count} faults: {:?}",
            outcome.as_ref().err()
        ));
        assert!(outcome.is_ok() || count > 0);
        outcome.ok()
    }

    /// Runs `operation`, now and then with faults, and again without if they made it fail.
    fn persist<T>(&mut self, operation: impl Fn(&Daemon) -> Result<T>) -> T {
        let first = (self.dice.below(4) == 0)
            .then(|| self.with_faults(&operation))
            .flatten();
        first.unwrap_or_else(|| operation(self.daemon()).unwrap())
    }

    fn any_file(&mut self) -> File {
        self.files[self.dice.below(self.files.len())].clone()
    }

    /// One whose voxels are not open for writing.
    fn free_file(&mut self) -> Option<File> {
        Some(self.any_file())
            .filter(|file| !self.writers.iter().any(|writer| writer.file.overlaps(file)))
    }

    fn any_writer(&mut self) -> Option<usize> {
        (!self.writers.is_empty()).then(|| self.dice.below(self.writers.len()))
    }

    fn unsync(&mut self, voxels: &[usize]) {
        voxels.iter().for_each(|voxel| self.unsynced[*voxel] = true);
    }

    /// Lets the seconds pass for which a closed save keeps its own bytes.
    fn end_lingering(&self) {
        self.daemon().tree.end_lingering();
    }

    fn read(&mut self) -> Option<()> {
        let file = self.any_file();
        let range = self.dice.range(0..file.len() + 3);
        self.log(format_args!("read {} {range:?}", file.path));
        let writer = self
            .writers
            .iter()
            .find(|writer| writer.file.path == file.path);
        let bytes = writer.map_or_else(
            || file.bytes(&self.array),
            |writer| writer.bytes(&self.array),
        );
        let read = self.persist(|daemon| daemon.read(&file.path, range.start, range.len()));
        assert_eq!(
            read,
            bytes[range.start.min(bytes.len())..range.end.min(bytes.len())]
        );
        Some(())
    }

    fn open(&mut self) -> Option<()> {
        let (file, way) = (self.free_file()?, self.dice.below(5));
        self.log(format_args!("open {} in way {way}", file.path));
        let (tree, (folder, name)) = (&self.daemon().tree, split(&file.path));
        let lingers = tree.has_draft(tree.walk(&file.path).unwrap());
        let handle = match way {
            0 | 1 => self.persist(|daemon| daemon.open(&file.path, IN_PLACE)),
            2 | 3 => self.persist(|daemon| daemon.open(&file.path, SAVE)),
            _ => {
                tree.unlink(tree.walk(folder).unwrap(), name, CALLER)
                    .unwrap();
                assert_eq!(tree.walk(&file.path).unwrap_err().kind(), Kind::NotFound);
                self.persist(|daemon| daemon.create(&file.path))
            }
        };
        let mut draft = Draft::InPlace(Vec::new());
        if way >= 2 {
            self.daemon()
                .tree
                .write(handle, 0, &file.header, Some(CALLER))
                .unwrap();
            draft = Draft::Save {
                bytes: file.header.clone(),
                replaced: None,
            };
        }
        if way >= 2 || lingers {
            self.unsync(&file.voxels);
        }
        self.writers.push(Writer {
            file,
            handle,
            draft,
        });
        Some(())
    }

    fn write(&mut self) -> Option<()> {
        let number = self.any_writer()?;
        let Writer { file, handle, .. } = &self.writers[number];
        let (file, handle) = (file.clone(), *handle);
        let (start, mut range) = (
            file.header.len(),
            self.dice.range(file.header.len()..file.len()),
        );
        if self.dice.below(2) == 0 {
            range.end = file.len();
        }
        let written = self.dice.bytes(range.len());
        self.log(format_args!("write {} {range:?}", file.path));
        self.daemon()
            .tree
            .write(handle, range.start as u64, &written, Some(CALLER))
            .unwrap();
        self.unsync(&file.voxels[(range.start - start) / 2..(range.end - start).div_ceil(2)]);
        match &mut self.writers[number].draft {
            Draft::InPlace(writes) => writes.push((range.start, written)),
            Draft::Save { bytes, .. } => {
                bytes.resize(bytes.len().max(range.end), 0);
                bytes[range].copy_from_slice(&written);
            }
        }
        Some(())
    }

    fn truncate_save(&mut self) -> Option<()> {
        let number = self.any_writer()?;
        let Writer {
            file,
            handle,
            draft: Draft::Save { bytes, .. },
        } = &mut self.writers[number]
        else {
            return None;
        };
        let len = [
            file.header.len(),
            self.dice.range(file.header.len()..file.len()).end,
            file.len(),
        ];
        let len = len[self.dice.below(3)];
        self.history.push(format!("ftruncate {} {len}", file.path));
        let tree = &self.daemon.as_ref().unwrap().tree;
        tree.truncate(
            tree.walk(&file.path).unwrap(),
            Some(*handle),
            len as u64,
            CALLER,
        )
        .unwrap();
        bytes.resize(len, 0);
        Some(())
    }

    /// None of these may change a voxel.
    fn meddle(&mut self) -> Option<()> {
        let file = self.free_file()?;
        let len = self.dice.below(2) * self.dice.below(file.len());
        self.log(format_args!(
            "truncate {} to {len} and back, and rename it",
            file.path
        ));
        self.end_lingering();
        let (tree, (folder, name)) = (&self.daemon().tree, split(&file.path));
        let (ino, folder) = (tree.walk(&file.path).unwrap(), tree.walk(folder).unwrap());
        tree.truncate(ino, None, len as u64, CALLER).unwrap();
        tree.truncate(ino, None, file.len() as u64, CALLER).unwrap();
        assert_eq!(
            tree.rename(folder, name, folder, "gone", CALLER)
                .unwrap_err()
                .kind(),
            Kind::NotPermitted
        );
        self.end_lingering();
        tree.forget(ino, u64::MAX);
        Some(())
    }

    fn rename(&mut self) -> Option<()> {
        let (file, is_short) = (self.free_file()?, self.dice.below(5) == 0);
        let bytes = [
            file.header.clone(),
            self.dice
                .bytes(2 * file.voxels.len() - usize::from(is_short)),
        ]
        .concat();
        self.log(format_args!(
            "rename {} bytes onto {}",
            bytes.len(),
            file.path
        ));
        let (daemon, (folder, name)) = (self.daemon(), split(&file.path));
        let (scratch, root) = (
            daemon.create("part").unwrap(),
            daemon.tree.walk("").unwrap(),
        );
        daemon.tree.write(scratch, 0, &bytes, Some(CALLER)).unwrap();
        daemon.close(scratch).unwrap();
        let rename = |daemon: &Daemon| {
            daemon
                .tree
                .rename(root, "part", daemon.tree.walk(folder)?, name, CALLER)
        };
        if is_short {
            assert_eq!(rename(daemon).unwrap_err().kind(), Kind::Invalid);
            daemon.tree.unlink(root, "part", CALLER).unwrap();
        } else {
            self.persist(rename);
            self.unsync(&file.voxels);
            file.store(&bytes, &mut self.array);
        }
        Some(())
    }

    fn flush(&mut self) -> Option<usize> {
        let number = self.any_writer()?;
        self.log(format!("flush {}", self.writers[number].file.path));
        let (handle, is_whole) = (self.writers[number].handle, self.writers[number].is_whole());
        if is_whole {
            self.persist(|daemon| daemon.tree.flush(handle, CALLER));
        } else {
            let Writer { file, .. } = &self.writers[number];
            let is_begun = self.writers[number].bytes(&self.array).len() > file.header.len();
            assert_eq!(self.daemon().tree.flush(handle, CALLER).is_err(), is_begun);
        }
        self.writers[number].commit(&mut self.array);
        Some(number)
    }

    fn close(&mut self) -> Option<()> {
        let number = self.flush()?;
        self.log("  and release");
        let writer = self.writers.remove(number);
        self.daemon().tree.release(writer.handle);
        if !writer.is_whole() {
            self.end_lingering();
        }
        Some(())
    }

    /// Any sync takes the saves that are whole for finished.
    fn confirm_saves(&mut self) {
        for writer in &mut self.writers {
            if let Draft::Save { replaced, .. } = &mut writer.draft {
                *replaced = None;
            }
        }
    }

    fn fsync(&mut self) -> Option<()> {
        let number = self.any_writer()?;
        self.log(format!("fsync {}", self.writers[number].file.path));
        let handle = self.writers[number].handle;
        self.persist(|daemon| daemon.tree.fsync(handle));
        self.writers[number].commit(&mut self.array);
        if let Draft::Save { replaced, .. } = &mut self.writers[number].draft {
            *replaced = None;
        }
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
        self.writers
            .iter_mut()
            .for_each(|writer| writer.commit(&mut self.array));
        self.confirm_saves();
        assert_eq!(self.bench.stored(), self.array);
        assert_eq!(self.daemon().tree.status().pending_bytes, 0);
        if self.writers.is_empty() {
            (self.unsynced, self.may_hold) = ([false; VOXELS], false);
        }
        Some(())
    }

    /// Another program writes beside the voxels that are pending, in the same chunks.
    fn write_from_outside(&mut self) -> Option<()> {
        self.settings.refresh.filter(Duration::is_zero)?;
        let voxels: Vec<_> = self
            .dice
            .range(0..VOXELS)
            .step_by(5)
            .filter(|voxel| !self.unsynced[*voxel])
            .collect();
        self.log(format_args!("outside write to {voxels:?}"));
        self.end_lingering();
        voxels
            .iter()
            .for_each(|voxel| self.array[*voxel] = self.dice.below(1 << 16) as u16);
        self.bench
            .write_from_outside(voxels.iter().map(|voxel| (*voxel, self.array[*voxel])));
        self.may_hold = true;
        Some(())
    }

    fn kill_and_mount(&mut self) -> Option<()> {
        self.log("kill and mount");
        (self.daemon, self.writers) = (None, Vec::new());
        let daemon = self.bench.mount_with(
            self.settings.clone(),
            if self.may_hold {
                Held::Apply
            } else {
                Held::Keep
            },
        );
        assert_eq!(daemon.held, [""; 0]);
        if self.publishes_unasked {
            daemon.writeback.start_publishing().unwrap();
        }
        self.daemon = Some(daemon);
        Some(())
    }

    /// `None` if the operation that came up is not possible now.
    fn step(&mut self) -> Option<()> {
        match self.dice.below(40) {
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
            _ => self.kill_and_mount(),
        }
    }
}

fn the_tree_matches_a_plain_array(format: Format) {
    let seeds = std::env::var("SLICEFS_MODEL_SEEDS").map_or(SEEDS, |count| count.parse().unwrap());
    for seed in 0..seeds {
        let mut model = Model::new(format, seed);
        for _ in 0..OPERATIONS {
            while model.step().is_none() {}
            // Under a name that is never written, so that no draft stands in front of it.
            let whole = model
                .daemon()
                .read("z_0../volume.raw", 0, 2 * VOXELS)
                .unwrap();
            assert_eq!(values_of(&whole), model.array);
        }
        while model.close().is_some() {}
        model.daemon().tree.close();
        model.daemon = None;
        assert_eq!(model.bench.stored(), model.array);
        assert!(model.bench.journals().is_empty());
    }
}

for_each_format!(the_tree_matches_a_plain_array);

/// Each thread has a plane of its own, which crosses the chunks of the others.
fn racing_mounts_keep_their_voxels(format: Format) {
    const ROUNDS: u16 = 12;
    let bench = Bench::new(format);
    let daemons = [2500, 1 << 20].map(|cache_bytes| {
        bench.mount_with(
            Settings {
                cache_bytes,
                threads: 2,
                ..bench.settings()
            },
            Held::Keep,
        )
    });
    daemons
        .iter()
        .for_each(|daemon| daemon.writeback.start_publishing().unwrap());
    let value = |x: usize, round: u16| 1000 * x as u16 + round;
    let work = |x: usize| {
        let daemon = &daemons[x % 2];
        for round in 1..=ROUNDS {
            let values = [value(x, round); VOXELS / 7];
            daemon.save(&format!("yz/x{x:04}.raw"), &values);
            if (usize::from(round) + x).is_multiple_of(3) {
                daemon.tree.sync().unwrap();
                assert!(bench.stored().into_iter().skip(x).step_by(7).eq(values));
            }
            assert!(daemon.voxels().into_iter().skip(x).step_by(7).eq(values));
        }
    };
    std::thread::scope(|scope| XS.iter().for_each(|&x| drop(scope.spawn(move || work(x)))));
    daemons
        .iter()
        .for_each(|daemon| assert_eq!(daemon.tree.close(), [""; 0]));
    assert_eq!(
        bench.stored(),
        (0..VOXELS)
            .map(|voxel| value(voxel % 7, ROUNDS))
            .collect::<Vec<_>>()
    );
}

for_each_format!(racing_mounts_keep_their_voxels);
