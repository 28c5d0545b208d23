//! The headers of NRRD and MetaImage, which are lines of keys and values.

use std::collections::HashMap;
use std::io::{BufRead, BufReader, Read, Take};
use std::str::FromStr;

use super::source::{Cursor, unreadable};
use super::{ByteSource, damaged};
use crate::error::Result;
use crate::limits::MAX_RANK;

/// Room for a long list of data files.
const MAX_HEADER_BYTES: u64 = 4 << 20;

pub(super) struct Lines<'a> {
    reader: Take<BufReader<Cursor<'a>>>,
    /// Whether the last line that was read had its line break.
    is_terminated: bool,
}

impl<'a> Lines<'a> {
    pub(super) fn new(source: &'a dyn ByteSource) -> Self {
        Self {
            reader: Cursor::buffered(source, 0).take(MAX_HEADER_BYTES),
            is_terminated: false,
        }
    }

    /// The next line, without its line break. `None` at the end of the file.
    pub(super) fn next(&mut self) -> Result<Option<String>> {
        let mut line = Vec::new();
        let count = self.reader.read_until(b'\n', &mut line);
        if count.map_err(unreadable)? == 0 {
            self.is_terminated = false;
            return Ok(None);
        }
        if self.reader.limit() == 0 {
            return Err(damaged("its header has no end"));
        }
        self.is_terminated = line.ends_with(b"\n");
        let line = String::from_utf8_lossy(&line);
        Ok(Some(line.trim_matches(['\u{feff}', '\r', '\n']).into()))
    }

    /// The lines that are left, but for blank ones.
    pub(super) fn rest(&mut self) -> Result<Vec<String>> {
        let mut lines = Vec::new();
        while let Some(line) = self.next()? {
            if !line.trim().is_empty() {
                lines.push(line.trim().to_owned());
            }
        }
        Ok(lines)
    }

    /// Where the samples start, if they follow the line that was read last.
    pub(super) fn end(&self) -> Result<u64> {
        if !self.is_terminated {
            return Err(damaged("it is cut short within its header"));
        }
        Ok(MAX_HEADER_BYTES - self.reader.limit())
    }
}

/// Keys are looked up in any letter case, and with or without their spaces.
#[derive(Default)]
pub(super) struct Fields(HashMap<String, String>);

fn normal(key: &str) -> String {
    key.to_lowercase().replace(char::is_whitespace, "")
}

impl Fields {
    pub(super) fn insert(&mut self, key: &str, value: &str) {
        self.0.insert(normal(key), value.trim().to_owned());
    }

    pub(super) fn get(&self, key: &str) -> Option<&str> {
        self.0.get(&normal(key)).map(String::as_str)
    }

    pub(super) fn required(&self, key: &str) -> Result<&str> {
        let value = self.get(key);
        value.ok_or_else(|| damaged(format_args!("its header lacks '{key}'")))
    }

    /// The numbers of a field. `None` if it is absent, and an error if they are not `count` numbers.
    pub(super) fn numbers<T: FromStr>(&self, key: &str, count: usize) -> Result<Option<Vec<T>>> {
        let Some(value) = self.get(key) else {
            return Ok(None);
        };
        let words = value.split_whitespace().take(count);
        match words.map(str::parse).collect::<Result<Vec<T>, _>>() {
            Ok(numbers) if numbers.len() == count => Ok(Some(numbers)),
            _ => Err(damaged(format_args!("'{key}' is not {count} numbers"))),
        }
    }

    pub(super) fn number<T: FromStr>(&self, key: &str) -> Result<Option<T>> {
        Ok(self.numbers(key, 1)?.and_then(|mut one| one.pop()))
    }

    /// The length of each axis, fastest first.
    pub(super) fn lengths(&self, rank_key: &str, key: &str) -> Result<Vec<u64>> {
        let Some(rank @ 1..=MAX_RANK) = self.number(rank_key)? else {
            return Err(damaged(format_args!("'{rank_key}' is missing or wrong")));
        };
        let lengths = self.numbers(key, rank)?;
        lengths.ok_or_else(|| damaged(format_args!("'{key}' is missing")))
    }
}

/// The name of axis `number` among those that lie in the world, fastest first.
pub(super) fn axis_name(number: usize) -> String {
    match ["x", "y", "z", "t"].get(number) {
        Some(name) => (*name).into(),
        None => format!("d{}", number - 4),
    }
}
