//! The journal's log, version 2: a header line, then one entry a line as `<CRC-32> <JSON>`.
//!
//! Version 1 differs only by lacking some fields, so one parser reads both. Recovery adds entries
//! to a log of version 1, but never one that needs those fields.

use std::collections::BTreeSet;

use serde::{Deserialize, Serialize};

use crate::error::{Result, fail};
use crate::format::{Array, Identity, Located};
use crate::index::{Position, Selection};
use crate::storage::{Receipt, Version};

const MAGIC: &str = "slicefs journal ";
pub(super) const HEADER: &str = "slicefs journal 2\n";
const HEADER_1: &str = "slicefs journal 1\n";

/// The state of an object when the first pending write to it was committed.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(in crate::volume) enum Base {
    Absent,
    Version(Version),
    /// The storage could not be asked.
    Unknown,
}

impl Base {
    /// The present state of `object`, which has just been located.
    pub(in crate::volume) fn of(array: &dyn Array, object: &[u64], now: &Located) -> Result<Self> {
        let mut version = now.version.clone();
        // Applying edits makes their objects absent again. Only the source then shows that work.
        if version.is_none() && array.sink()?.needs_old_chunks() {
            version = array.version(object)?;
        }
        Ok(version.map_or(Self::Absent, Self::Version))
    }
}

/// The values of a selection, lying in a payload file.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Written {
    pub(crate) selection: Selection,
    pub(crate) offset: u64,
    pub(crate) crc32: u32,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(in crate::volume) struct DatasetEntry {
    /// The number by which other entries name it.
    pub(in crate::volume) dataset: u64,
    /// What was mounted, and the dataset's path within that.
    pub(in crate::volume) source: String,
    pub(in crate::volume) path: String,
    pub(in crate::volume) dtype: String,
    pub(in crate::volume) fingerprint: String,
    /// The server of a source in a bucket. Version 1 lacks it.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(in crate::volume) endpoint: Option<String>,
    /// Version 1 lacks it, and has only the fingerprint to go by.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(in crate::volume) identity: Option<Identity>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(in crate::volume) struct CommitEntry {
    /// Nanoseconds since 1970, made unique. It orders commits, also between journals.
    pub(in crate::volume) time: u64,
    pub(in crate::volume) dataset: u64,
    /// The name in the mount, for messages.
    pub(in crate::volume) file: String,
    pub(in crate::volume) payload: u64,
    pub(in crate::volume) written: Vec<Written>,
    /// For the objects that had nothing pending in this journal.
    pub(in crate::volume) bases: Vec<(Position, Base)>,
    /// The `out` name, and the start and end of the box to record under it.
    pub(in crate::volume) out: Option<(String, Position, Position)>,
}

/// All commits up to a time, but for a few.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub(in crate::volume) struct CommitSet {
    pub(in crate::volume) through: u64,
    /// Version 1 never has any.
    #[serde(default, skip_serializing_if = "BTreeSet::is_empty")]
    pub(in crate::volume) except: BTreeSet<u64>,
}

impl CommitSet {
    pub(in crate::volume) fn through(time: u64) -> Self {
        Self {
            through: time,
            except: BTreeSet::new(),
        }
    }

    pub(in crate::volume) fn contains(&self, time: u64) -> bool {
        time <= self.through && !self.except.contains(&time)
    }

    pub(in crate::volume) fn union(&self, other: &Self) -> Self {
        let mut except = &self.except | &other.except;
        except.retain(|time| !self.contains(*time) && !other.contains(*time));
        Self {
            through: self.through.max(other.through),
            except,
        }
    }
}

/// A new version of an object, and the commits that it has.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(in crate::volume) struct Replaced {
    pub(in crate::volume) dataset: u64,
    pub(in crate::volume) object: Position,
    #[serde(flatten)]
    pub(in crate::volume) commits: CommitSet,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(in crate::volume) enum Entry {
    Dataset(Box<DatasetEntry>),
    Commit(CommitEntry),
    /// The new version is about to replace the old one.
    Staged {
        #[serde(flatten)]
        replaced: Replaced,
        receipt: Receipt,
    },
    /// It has replaced it, durably.
    Published {
        #[serde(flatten)]
        replaced: Replaced,
        /// `None` if the commits together made no edit, so that the object is as it was.
        version: Option<Version>,
    },
    /// The commit was stored entirely, or withdrawn.
    Settled {
        time: u64,
    },
}

impl Entry {
    pub(super) fn to_line(&self) -> serde_json::Result<String> {
        let json = serde_json::to_string(self)?;
        Ok(format!("{:08x} {json}\n", crc32fast::hash(json.as_bytes())))
    }

    fn from_line(line: &[u8]) -> Option<Self> {
        let line = str::from_utf8(line).ok()?.strip_suffix('\n')?;
        let (checksum, json) = line.split_once(' ')?;
        if u32::from_str_radix(checksum, 16).ok()? != crc32fast::hash(json.as_bytes()) {
            return None;
        }
        serde_json::from_str(json).ok()
    }
}

#[derive(Debug, Default)]
pub(in crate::volume) struct Log {
    pub(in crate::volume) entries: Vec<Entry>,
    /// The length without an unfinished last line.
    pub(super) intact_len: u64,
    /// The first line that was once written whole and no longer checks out.
    pub(in crate::volume) damaged_line: Option<usize>,
}

impl Log {
    pub(in crate::volume) fn parse(bytes: &[u8]) -> Result<Self> {
        let mut lines = bytes.split_inclusive(|byte| *byte == b'\n');
        let header = lines.next().unwrap_or_default();
        let mut log = Self {
            entries: Vec::new(),
            intact_len: header.len() as u64,
            damaged_line: (!is_intact_header(header)?).then_some(1),
        };
        let mut first_bad_line = None;
        let mut end = log.intact_len;
        for (line, number) in lines.zip(2..) {
            end += line.len() as u64;
            match Entry::from_line(line) {
                Some(entry) => log.entries.push(entry),
                None => first_bad_line = first_bad_line.or(Some(number)),
            }
            // Bad lines are damage if a whole one is among them or follows them.
            if was_written_whole(line) {
                log.damaged_line = log.damaged_line.or(first_bad_line);
                log.intact_len = end;
            }
        }
        Ok(log)
    }
}

/// A header that was cut short counts, since no entry can follow it.
fn is_intact_header(header: &[u8]) -> Result<bool> {
    let header = String::from_utf8_lossy(header);
    let version = header.trim_end().strip_prefix(MAGIC);
    if let Some(Ok(3..)) = version.map(str::parse::<u32>) {
        fail!(
            Unsupported,
            "a newer slicefs wrote it ({}); recover it with that one",
            header.trim_end()
        );
    }
    Ok(HEADER.starts_with(&*header) || HEADER_1.starts_with(&*header))
}

/// Tells a damaged line from one whose writing was cut short.
fn was_written_whole(line: &[u8]) -> bool {
    let starts_like_an_entry = line.get(8..10) == Some(b" {");
    if line.ends_with(b"}\n") || (starts_like_an_entry && line.ends_with(b"\n")) {
        return true;
    }
    // A good entry whose newline became another byte. A zero would be a block that was not written.
    match line.split_last() {
        Some((1.., entry)) => Entry::from_line(&[entry, b"\n"].concat()).is_some(),
        _ => false,
    }
}

#[cfg(any(test, fuzzing))]
pub(crate) fn fuzz(data: &[u8]) {
    if let Ok(log) = Log::parse(data) {
        let intact =
            Log::parse(&data[..log.intact_len as usize]).expect("a part of it was accepted");
        assert_eq!(
            (intact.entries.len(), intact.damaged_line),
            (log.entries.len(), log.damaged_line)
        );
    }
    // A fuzzer cannot guess checksums, so entries are tried bare as well.
    if let Ok(Entry::Commit(commit)) = serde_json::from_slice(data) {
        for written in commit
            .written
            .iter()
            .filter(|written| written.selection.fits(&[9, 20, 30]))
        {
            let placement = crate::index::Placement::dense(&written.selection, 2);
            assert_eq!(placement.byte_range(), 0..2 * written.selection.count());
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const VERSION_1: &[u8] = include_bytes!("../../../tests/fixtures/journal/v1/log");
    const FIXTURE: &[u8] = include_bytes!("../../../tests/fixtures/journal/v2/log");

    fn lines_of(log: &Log) -> String {
        let lines = log.entries.iter().map(|entry| entry.to_line().unwrap());
        lines.collect()
    }

    #[test]
    fn entries_are_written_as_in_the_fixtures() {
        for (header, fixture) in [(HEADER_1, VERSION_1), (HEADER, FIXTURE)] {
            let written = header.to_owned() + &lines_of(&Log::parse(fixture).unwrap());
            assert_eq!(written, str::from_utf8(fixture).unwrap());
        }
    }

    #[test]
    fn a_log_cut_anywhere_keeps_its_whole_entries() {
        for len in 0..FIXTURE.len() {
            let lines = FIXTURE[..len].iter().filter(|byte| **byte == b'\n').count();
            let log = Log::parse(&FIXTURE[..len]).unwrap();
            assert_eq!(log.entries.len(), lines.saturating_sub(1), "{len}");
            assert_eq!(log.damaged_line, None, "{len}");
            assert!(lines == 0 || FIXTURE[..log.intact_len as usize].ends_with(b"\n"));
        }
    }

    #[test]
    fn no_changed_byte_passes_for_an_unfinished_line() {
        for at in 0..FIXTURE.len() {
            for byte in [FIXTURE[at] ^ 1, b'\n'] {
                let mut bytes = FIXTURE.to_vec();
                bytes[at] = byte;
                // A changed version is refused outright.
                let is_noticed = Log::parse(&bytes).map_or(true, |log| log.damaged_line.is_some());
                assert_eq!(is_noticed, byte != FIXTURE[at], "{byte} at {at}");
            }
        }
    }

    #[test]
    fn a_union_of_commit_sets_has_the_commits_of_both() {
        let set = |through, except: &[u64]| CommitSet {
            through,
            except: except.iter().copied().collect(),
        };
        assert_eq!(set(9, &[3, 5]).union(&set(3, &[])), set(9, &[5]));
        assert_eq!(set(4, &[3]).union(&set(9, &[2, 3, 7])), set(9, &[3, 7]));
    }

    #[test]
    fn a_header_that_is_not_text_is_damage() {
        let log = Log::parse(b"\xff\xfe\n").unwrap();
        assert_eq!((log.damaged_line, log.intact_len), (Some(1), 3));
    }

    #[test]
    fn entries_with_other_numbers_do_not_panic() {
        let text = str::from_utf8(FIXTURE).unwrap();
        for line in text.lines().skip(1).map(|line| &line[9..]) {
            for (at, _) in line.match_indices(['0', '1', '3', '7']) {
                for number in [
                    "0",
                    "-1",
                    "9223372036854775807",
                    "-9223372036854775808",
                    "18446744073709551615",
                ] {
                    fuzz([&line[..at], number, &line[at + 1..]].concat().as_bytes());
                }
            }
        }
    }
}
