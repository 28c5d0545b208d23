//! A fuzzer without coverage, which needs no nightly compiler: it damages a target's seeds at random.
//!
//! The inputs are the same in every run. `SLICEFS_FUZZ_SECONDS` makes a run go on with further ones.

use std::panic::catch_unwind;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

/// The mutated inputs of a short run.
const CASES: u64 = 1500;

/// Sizes and offsets go wrong at these.
const LIMITS: [u64; 12] = [
    0,
    1,
    2,
    0x7f,
    0xff,
    0x7fff,
    0xffff,
    0x0100_0000,
    0x7fff_ffff,
    0xffff_ffff,
    i64::MAX as u64,
    u64::MAX,
];

pub(super) fn folder() -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/fuzz")
}

/// SplitMix64.
struct Random(u64);

impl Random {
    fn below(&mut self, limit: usize) -> usize {
        self.0 = self.0.wrapping_add(0x9e37_79b9_7f4a_7c15);
        let mixed = (self.0 ^ self.0 >> 30).wrapping_mul(0xbf58_476d_1ce4_e5b9);
        let mixed = (mixed ^ mixed >> 27).wrapping_mul(0x94d0_49bb_1331_11eb);
        ((mixed ^ mixed >> 31) % limit as u64) as usize
    }

    fn pick<'a, T>(&mut self, items: &'a [T]) -> &'a T {
        &items[self.below(items.len())]
    }

    /// Mostly a byte that is in use, since some formats are largely padding.
    fn place(&mut self, data: &[u8]) -> usize {
        let mut at = self.below(data.len());
        for _ in 0..self.below(16) {
            if data[at] == 0 {
                at = self.below(data.len());
            }
        }
        at
    }
}

fn overwrite(data: &mut [u8], at: usize, bytes: &[u8]) {
    let count = bytes.len().min(data.len() - at);
    data[at..at + count].copy_from_slice(&bytes[..count]);
}

/// Makes one change to `data`, which is not empty and stays so.
fn mutate(data: &mut Vec<u8>, seeds: &[Vec<u8>], random: &mut Random) {
    let at = random.place(data);
    match random.below(16) {
        0..=2 => data[at] = random.below(256) as u8,
        3..=4 => data[at] ^= 1 << random.below(8),
        5..=6 => data[at] = data[at].wrapping_add_signed(*random.pick(&[-2, -1, 1, 2])),
        7..=10 => {
            let width = *random.pick(&[1, 2, 4, 8]);
            let mut bytes = random.pick(&LIMITS).to_le_bytes()[..width].to_vec();
            if random.below(4) == 0 {
                bytes.reverse();
            }
            overwrite(data, at, &bytes);
        }
        11..=12 => {
            // A number in a header of text.
            if let Some(start) = (at..data.len()).find(|&at| data[at].is_ascii_digit()) {
                let digits = data[start..]
                    .iter()
                    .take_while(|byte| byte.is_ascii_digit());
                let end = start + digits.count();
                let number = format!("{}{}", random.pick(&["", "", "-"]), random.pick(&LIMITS));
                if random.below(2) == 0 {
                    data.splice(start..end, number.into_bytes());
                } else {
                    overwrite(data, start, number.as_bytes());
                }
            }
        }
        13..=14 => {
            let other = random.pick(seeds);
            let start = random.place(other);
            let end = other.len().min(start + 1 + random.below(24));
            overwrite(data, at, &other[start..end]);
        }
        _ => data.truncate(at + 1),
    }
}

fn read_seeds(target: &str) -> Vec<Vec<u8>> {
    let entries = folder().join("seeds").join(target).read_dir().unwrap();
    let mut paths: Vec<_> = entries.map(|entry| entry.unwrap().path()).collect();
    paths.sort();
    assert!(!paths.is_empty(), "{target} has no seeds");
    paths
        .iter()
        .map(|path| std::fs::read(path).unwrap())
        .collect()
}

/// Gives `harness` each seed of `target`, and then damaged copies of them.
pub(super) fn run(target: &str, harness: fn(&[u8])) {
    let seeds = read_seeds(target);
    for seed in &seeds {
        harness(seed);
    }
    let seconds = std::env::var("SLICEFS_FUZZ_SECONDS").ok();
    let duration = seconds.map(|text| Duration::from_secs(text.parse().unwrap()));
    let artifacts = folder().join("artifacts").join(target);
    let keep = |name: &str, data: &[u8]| {
        std::fs::create_dir_all(&artifacts).unwrap();
        std::fs::write(artifacts.join(name), data).unwrap();
    };
    let (began, mut slowest, mut failed) = (Instant::now(), Duration::ZERO, Vec::new());
    let mut case = 0;
    while case < CASES || duration.is_some_and(|duration| began.elapsed() < duration) {
        let mut random = Random(case);
        let mut data = random.pick(&seeds).clone();
        for _ in 0..=random.below(4) {
            mutate(&mut data, &seeds, &mut random);
        }
        if duration.is_some() {
            // After a hang or an abort, this is the input that caused it.
            keep("latest", &data);
        }
        let start = Instant::now();
        if catch_unwind(|| harness(&data)).is_err() {
            keep(&format!("case-{case}"), &data);
            failed.push(case);
        }
        if duration.is_some() && start.elapsed() > slowest {
            slowest = start.elapsed();
            keep("slowest", &data);
        }
        case += 1;
    }
    if duration.is_some() {
        println!("{target}: {case} inputs, of which the slowest took {slowest:?}");
    }
    assert!(
        failed.is_empty(),
        "the cases {failed:?} failed, and are kept in {}",
        artifacts.display()
    );
}
