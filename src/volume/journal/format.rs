//! The journal's log, version 1: a header line, then one record a line as `<CRC-32> <JSON>`.

use serde::{Deserialize, Serialize};

use crate::error::{Result, fail};
use crate::index::{Position, Selection};
use crate::storage::{Receipt, Version};

const MAGIC: &str = "slicefs journal ";
pub(super) const HEADER: &str = "slicefs journal 1\n";

/// The state of an object when the first pending write to it was committed.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(in crate::volume) enum Base {
    Absent,
    Version(Version),
    /// The storage could not be asked.
    Unknown,
}

impl From<Option<Version>> for Base {
    fn from(version: Option<Version>) -> Self {
        version.map_or(Self::Absent, Self::Version)
    }
}

/// The values of a selection, lying in a payload file.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Written {
    pub(crate) selection: Selection,
    pub(crate) offset: u64,
    pub(crate) crc32: u32,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(in crate::volume) struct DatasetRecord {
    pub(in crate::volume) dataset: u64,
    pub(in crate::volume) source: String,
    pub(in crate::volume) path: String,
    pub(in crate::volume) dtype: String,
    pub(in crate::volume) fingerprint: String,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(in crate::volume) struct CommitRecord {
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

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(in crate::volume) enum Record {
    Dataset(DatasetRecord),
    Commit(CommitRecord),
    /// An object with the commits up to `through` is about to replace the old one.
    Staged {
        dataset: u64,
        object: Position,
        through: u64,
        receipt: Receipt,
    },
    Published {
        dataset: u64,
        object: Position,
        through: u64,
        version: Version,
    },
    /// The commit was stored entirely, or withdrawn.
    Settled {
        time: u64,
    },
}

impl Record {
    pub(super) fn to_line(&self) -> serde_json::Result<String> {
        let json = serde_json::to_string(self)?;
        Ok(format!("{:08x} {json}\n", crc32fast::hash(json.as_bytes())))
    }

    fn from_line(line: &[u8]) -> Option<Self> {
        let (checksum, json) = str::from_utf8(line)
            .ok()?
            .strip_suffix('\n')?
            .split_once(' ')?;
        (u32::from_str_radix(checksum, 16).ok()? == crc32fast::hash(json.as_bytes()))
            .then(|| serde_json::from_str(json).ok())?
    }
}

#[derive(Debug, Default)]
pub(in crate::volume) struct Log {
    pub(in crate::volume) records: Vec<Record>,
    /// The length without a torn tail.
    pub(super) intact_len: u64,
    /// The first line that was once written whole and no longer checks out.
    pub(in crate::volume) damaged_line: Option<usize>,
}

impl Log {
    pub(in crate::volume) fn parse(bytes: &[u8]) -> Result<Self> {
        let mut lines = bytes.split_inclusive(|byte| *byte == b'\n');
        let header = lines.next().unwrap_or_default();
        let mut log = Self {
            intact_len: header.len() as u64,
            ..Self::default()
        };
        let header = String::from_utf8_lossy(header);
        match header
            .strip_prefix(MAGIC)
            .and_then(|rest| rest.trim_end().parse::<u32>().ok())
        {
            Some(2..) => {
                fail!(
                    Unsupported,
                    "a newer slicefs wrote it ({}); recover it with that one",
                    header.trim_end()
                )
            }
            _ if HEADER.starts_with(&*header) => {}
            _ => log.damaged_line = Some(1),
        }
        let (mut first_bad, mut end) = (None, log.intact_len);
        for (line, number) in lines.zip(2..) {
            end += line.len() as u64;
            let record = Record::from_line(line);
            if record.is_none() {
                first_bad.get_or_insert(number);
            }
            // A write that was cut short leaves no line that both starts and ends like a record.
            let was_whole =
                line.ends_with(b"}\n") || (line.ends_with(b"\n") && line.get(8..10) == Some(b" {"));
            // Nor one that goes on after its record, other than with the zeros of a lost block.
            let lost_its_end = |(last, rest): (&u8, &[u8])| {
                *last != 0 && Record::from_line(&[rest, b"\n"].concat()).is_some()
            };
            if was_whole || line.split_last().is_some_and(lost_its_end) {
                log.damaged_line = log.damaged_line.or(first_bad);
                log.intact_len = end;
            }
            log.records.extend(record);
        }
        Ok(log)
    }
}

#[cfg(any(test, fuzzing))]
pub(crate) fn fuzz(data: &[u8]) {
    if let Ok(log) = Log::parse(data) {
        let intact =
            Log::parse(&data[..log.intact_len as usize]).expect("a part of it was accepted");
        assert_eq!(
            (intact.records, intact.damaged_line),
            (log.records, log.damaged_line)
        );
    }
    // A fuzzer cannot guess checksums, so records are tried bare as well.
    if let Ok(Record::Commit(commit)) = serde_json::from_slice(data) {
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

    const FIXTURE: &[u8] = include_bytes!("../../../tests/fixtures/journal/v1/log");

    #[test]
    fn records_are_still_written_as_in_version_1() {
        let lines = Log::parse(FIXTURE)
            .unwrap()
            .records
            .into_iter()
            .map(|record| record.to_line().unwrap());
        assert_eq!(
            HEADER.to_owned() + &lines.collect::<String>(),
            str::from_utf8(FIXTURE).unwrap()
        );
    }

    #[test]
    fn a_log_cut_anywhere_keeps_its_whole_records() {
        let records = Log::parse(FIXTURE).unwrap().records;
        for len in 0..FIXTURE.len() {
            let lines = FIXTURE[..len].iter().filter(|byte| **byte == b'\n').count();
            let log = Log::parse(&FIXTURE[..len]).unwrap();
            assert_eq!(
                (&log.records[..], log.damaged_line),
                (&records[..lines.saturating_sub(1)], None),
                "{len}"
            );
            assert!(lines == 0 || FIXTURE[..log.intact_len as usize].ends_with(b"\n"));
        }
    }

    #[test]
    fn no_changed_byte_passes_for_a_torn_tail() {
        for at in 0..FIXTURE.len() {
            for byte in [FIXTURE[at] ^ 1, b'\n']
                .into_iter()
                .filter(|byte| *byte != FIXTURE[at])
            {
                let mut bytes = FIXTURE.to_vec();
                bytes[at] = byte;
                assert!(
                    Log::parse(&bytes).unwrap().damaged_line.is_some(),
                    "{byte} at {at}"
                );
            }
        }
    }

    #[test]
    fn a_header_that_is_not_text_is_damage() {
        let log = Log::parse(b"\xff\xfe\n").unwrap();
        assert_eq!((log.damaged_line, log.intact_len), (Some(1), 3));
    }

    #[test]
    fn records_with_other_numbers_do_not_panic() {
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
