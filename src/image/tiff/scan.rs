//! Sorts a file's pages into groups of one size and type.

use super::chain;
use super::coding::Form;
use super::directory::{Directory, tag};
use super::pages::Run;
use crate::error::{Kind, Result, fail};
use crate::image::{ByteSource, damaged};

const MAX_GROUPS: usize = 1024;

pub(super) struct Group {
    pub(super) form: Form,
    /// Its pages are marked as smaller copies of others.
    pub(super) is_reduced: bool,
    pub(super) is_tiled: bool,
    /// Never empty.
    pub(super) runs: Vec<Run>,
}

impl Group {
    pub(super) fn count(&self) -> u64 {
        self.runs.last().map_or(0, Run::end)
    }

    fn push(&mut self, page: u64) {
        let first = self.count();
        match self.runs.last_mut() {
            Some(run) if run.page + run.count == page => run.count += 1,
            _ => self.runs.push(Run {
                first,
                count: 1,
                file: None,
                page,
            }),
        }
    }
}

pub(super) struct Scan {
    /// In the order of their first pages. Never empty.
    pub(super) groups: Vec<Group>,
    scanned: u64,
    is_complete: bool,
}

pub(super) fn is_reduced(source: &dyn ByteSource, directory: &Directory) -> Result<bool> {
    let flags = directory.number(source, tag::SUBFILE_TYPE)?;
    Ok(flags.is_some_and(|flags| flags & 1 == 1))
}

impl Scan {
    /// Goes as far as the first page that is no preview.
    pub(super) fn start(source: &dyn ByteSource) -> Result<Self> {
        let mut scan = Self {
            groups: Vec::new(),
            scanned: 0,
            is_complete: false,
        };
        while !scan.is_complete && scan.groups.iter().all(|group| group.is_reduced) {
            scan.step(source)?;
        }
        if scan.groups.is_empty() {
            return Err(damaged("it has no page that can be read"));
        }
        Ok(scan)
    }

    pub(super) fn advance_to(&mut self, source: &dyn ByteSource, pages: u64) -> Result<()> {
        while !self.is_complete && self.scanned < pages {
            self.step(source)?;
        }
        Ok(())
    }

    fn step(&mut self, source: &dyn ByteSource) -> Result<()> {
        let page = self.scanned;
        let directory = chain::directory(source, page)?;
        self.scanned += 1;
        self.is_complete = directory.next == 0;
        let is_reduced = is_reduced(source, &directory)?;
        let form = match Form::read(source, &directory) {
            Err(error)
                if is_reduced && matches!(error.kind(), Kind::Corrupt | Kind::Unsupported) =>
            {
                return Ok(());
            }
            form => form?,
        };
        let is_alike = |group: &&mut Group| group.form == form && group.is_reduced == is_reduced;
        if let Some(group) = self.groups.iter_mut().find(is_alike) {
            group.push(page);
            return Ok(());
        }
        if self.groups.len() == MAX_GROUPS {
            fail!(
                Unsupported,
                "its pages have over {MAX_GROUPS} sizes; save them apart"
            );
        }
        let mut group = Group {
            form,
            is_reduced,
            is_tiled: directory.field(tag::TILE_WIDTH).is_some(),
            runs: Vec::new(),
        };
        group.push(page);
        self.groups.push(group);
        Ok(())
    }

    pub(super) fn is_complete(&self) -> bool {
        self.is_complete
    }

    /// Takes the file to have `pages` like those so far, if they are alike and fewer.
    pub(super) fn trust(&mut self, pages: u64) -> bool {
        match &mut self.groups[..] {
            [only] if !self.is_complete && only.count() == self.scanned && pages > self.scanned => {
                only.runs[0].count = pages;
                true
            }
            _ => false,
        }
    }

    /// The group that the file's description is about. A preview counts only if there is nothing else.
    pub(super) fn first_group(&self) -> &Group {
        let full_size = self.groups.iter().find(|group| !group.is_reduced);
        full_size.unwrap_or(&self.groups[0])
    }

    pub(super) fn first_image(&self, source: &dyn ByteSource) -> Result<(Directory, Form)> {
        let group = self.first_group();
        let directory = chain::directory(source, group.runs[0].page)?;
        Ok((directory, group.form.clone()))
    }

    /// The pages that are no previews.
    pub(super) fn image_pages(&self) -> u64 {
        let full_size = self.groups.iter().filter(|group| !group.is_reduced);
        full_size.map(Group::count).sum()
    }
}
