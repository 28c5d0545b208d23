//! Finds a page's directory by its number. Each directory gives only the offset of the next, so the
//! chain is walked as far as it is needed, and the offsets are kept.

use std::collections::HashSet;

use parking_lot::Mutex;

use super::directory::{Directory, Variant};
use crate::error::Result;
use crate::image::{ByteSource, damaged};

const MAX_PAGES: usize = 1 << 22;

/// The directories that have been found in one file. Its lock is held while one more is read.
#[derive(Default)]
pub(crate) struct PageIndex(Mutex<Option<Chain>>);

struct Chain {
    variant: Variant,
    offsets: Vec<u64>,
    /// The first directory that has not been read; 0 after the last.
    next: u64,
    /// How many of the first offsets ascend. In most files all do, and so no loop is possible.
    ascending: usize,
    /// The offsets after those.
    others: HashSet<u64>,
    /// The bytes of all those directories, and where the furthest ends. They overlap if the first
    /// is the greater, and walking them could then take far longer than reading the file.
    bytes: u64,
    reach: u64,
}

impl Chain {
    fn start(source: &dyn ByteSource) -> Result<Self> {
        let (variant, next) = Variant::read(source)?;
        Ok(Self {
            variant,
            offsets: Vec::new(),
            next,
            ascending: 0,
            others: HashSet::new(),
            bytes: 0,
            reach: 0,
        })
    }

    fn step(&mut self, source: &dyn ByteSource) -> Result<Directory> {
        let offset = self.next;
        let directory = Directory::read(source, self.variant, offset)?;
        let ascends = self.others.is_empty() && self.offsets.last() < Some(&offset);
        let is_known = self.others.contains(&offset)
            || self.offsets[..self.ascending]
                .binary_search(&offset)
                .is_ok();
        let bytes = self.bytes + directory.field_bytes();
        let reach = self.reach.max(offset + directory.field_bytes());
        if is_known || bytes > reach {
            return Err(damaged("its pages overlap or form a loop"));
        }
        if self.offsets.len() == MAX_PAGES {
            return Err(damaged(format_args!("it has over {MAX_PAGES} pages")));
        }
        if ascends {
            self.ascending += 1;
        } else {
            self.others.insert(offset);
        }
        self.offsets.push(offset);
        (self.variant, self.next) = (directory.variant, directory.next);
        (self.bytes, self.reach) = (bytes, reach);
        Ok(directory)
    }
}

/// The directory of page `number`, counted from 0.
pub(super) fn directory(source: &dyn ByteSource, number: u64) -> Result<Directory> {
    // The lock is given up after each step, so that a long walk does not hold up known pages.
    loop {
        let mut index = source.page_index().0.lock();
        let chain = match &mut *index {
            Some(chain) => chain,
            unstarted => unstarted.insert(Chain::start(source)?),
        };
        let found = chain.offsets.len() as u64;
        if number < found {
            let (variant, offset) = (chain.variant, chain.offsets[number as usize]);
            drop(index);
            return Directory::read(source, variant, offset);
        }
        if chain.next == 0 {
            return Err(damaged(format_args!(
                "it has {found} pages, and page {} is needed",
                number.saturating_add(1)
            )));
        }
        let directory = chain.step(source)?;
        if number == found {
            return Ok(directory);
        }
    }
}

/// Whether the chain is sound, and ends in a directory that would start where the file ends.
pub(in crate::image) fn leads_to_end(source: &dyn ByteSource) -> bool {
    let Ok(mut chain) = Chain::start(source) else {
        return false;
    };
    while Some(chain.next) != source.len() {
        if chain.next == 0 || chain.step(source).is_err() {
            return false;
        }
    }
    true
}
