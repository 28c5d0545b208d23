//! Choices that are the same on every run.

use std::ops::Range;

pub(super) struct Dice(u64);

impl Dice {
    pub(super) fn new(seed: u64) -> Self {
        Self(seed)
    }

    pub(super) fn below(&mut self, count: usize) -> usize {
        // Knuth's linear congruential generator, whose high bits are the good ones.
        self.0 = self.0.wrapping_mul(6364136223846793005);
        self.0 = self.0.wrapping_add(1442695040888963407);
        (self.0 >> 33) as usize % count
    }

    pub(super) fn bytes(&mut self, len: usize) -> Vec<u8> {
        (0..len).map(|_| self.below(256) as u8).collect()
    }

    /// It is never empty.
    pub(super) fn range(&mut self, within: Range<usize>) -> Range<usize> {
        let start = within.start + self.below(within.len());
        start..start + 1 + self.below(within.end - start)
    }
}

/// The seeds to run: `usual` many, or as many as `SLICEFS_MODEL_SEEDS` says.
pub(super) fn seeds(usual: u64) -> Range<u64> {
    0..std::env::var("SLICEFS_MODEL_SEEDS").map_or(usual, |count| count.parse().unwrap())
}

/// What a random test has done so far. It is printed if the test fails.
pub(super) struct History(Vec<String>);

impl History {
    pub(super) fn new(title: String) -> Self {
        Self(vec![title])
    }

    pub(super) fn add(&mut self, line: impl std::fmt::Display) {
        self.0.push(line.to_string());
    }
}

impl Drop for History {
    fn drop(&mut self) {
        if std::thread::panicking() {
            println!("{}", self.0.join("\n"));
        }
    }
}
