//! The pages of one level, in the order of its header, wherever they lie.

use std::sync::{Arc, Once};

use super::chain;
use super::coding::{Coding, Form};
use super::directory::{Directory, tag};
use super::page::Page;
use crate::error::{Result, error, fail};
use crate::image::samples::Samples;
use crate::image::source::with_file;
use crate::image::tiles::TileRanges;
use crate::image::{ByteSource, allocate, damaged};
use crate::index::Position;

/// Pages of a level that follow each other in one file.
#[derive(Clone)]
pub(super) struct Run {
    /// The number of its first page within the level.
    pub(super) first: u64,
    pub(super) count: u64,
    /// `None` is the file that was parsed.
    pub(super) file: Option<Arc<str>>,
    /// The number of its first page within that file.
    pub(super) page: u64,
}

impl Run {
    pub(super) fn end(&self) -> u64 {
        self.first + self.count
    }
}

#[derive(Clone)]
pub(in crate::image) struct Pages {
    /// That of the first page.
    coding: Coding,
    /// Sorted. A page that none of them has was never written.
    runs: Arc<[Run]>,
    count: u64,
    /// The level lies in this SubIFD of each page.
    sub_directory: Option<u64>,
    /// The number of pages that the file is taken to have, if nobody has counted them.
    trusted_count: Option<u64>,
    warned: Arc<Once>,
}

impl Pages {
    pub(super) fn new(first: &Page, runs: Vec<Run>, count: u64) -> Self {
        Self {
            coding: first.coding.clone(),
            runs: runs.into(),
            count,
            sub_directory: None,
            trusted_count: None,
            warned: Arc::new(Once::new()),
        }
    }

    /// Reading the last of these pages gives a warning if the file goes on.
    pub(super) fn expect_end_after(&mut self, pages: u64) {
        self.trusted_count = Some(pages);
    }

    pub(super) fn in_sub_directory(&self, number: u64, first: &Page) -> Self {
        Self {
            coding: first.coding.clone(),
            sub_directory: Some(number),
            ..self.clone()
        }
    }

    pub(super) fn form(&self) -> &Form {
        &self.coding.form
    }

    pub(in crate::image) fn heap_bytes(&self) -> usize {
        // The file's page index may grow to an offset for each page.
        let offsets = self.count.min(1 << 22) as usize * size_of::<u64>();
        size_of_val(&*self.runs) + offsets
    }

    pub(in crate::image) fn codec_name(&self) -> &'static str {
        self.coding.codec.name()
    }

    /// Along the last axes of the header, which are those within a page.
    pub(in crate::image) fn tile_shape(&self) -> Position {
        self.coding.tile_shape()
    }

    fn run_of(&self, number: u64) -> Result<&Run> {
        let runs_before = self.runs.partition_point(|run| run.end() <= number);
        let run = self.runs.get(runs_before);
        run.filter(|run| run.first <= number).ok_or_else(|| {
            error!(
                Corrupt,
                "its description does not say where plane {} of {} is, so it is incomplete; \
                 copy it again, or mount it to read the other planes",
                number + 1,
                self.count
            )
        })
    }

    pub(in crate::image) fn file_of(&self, number: u64) -> Result<Option<String>> {
        Ok(self.run_of(number)?.file.as_deref().map(str::to_owned))
    }

    /// Page `number` of the level, from the file that holds it.
    fn page_in(&self, file: &dyn ByteSource, number: u64) -> Result<Page> {
        let run = self.run_of(number)?;
        let in_file = run.page + (number - run.first);
        let mut directory = chain::directory(file, in_file)?;
        if run.file.is_none() && self.trusted_count == Some(in_file + 1) && directory.next != 0 {
            self.warned.call_once(|| {
                log::warn!(
                    "{}: more pages follow the {} that its description counts, and are not shown",
                    crate::error::printable(file.name()),
                    in_file + 1
                );
            });
        }
        if let Some(level) = self.sub_directory {
            let offsets = directory.numbers(file, tag::SUB_DIRECTORIES, level + 1)?;
            let Some(&offset) = offsets.get(level as usize) else {
                return Err(damaged(format_args!("page {} lacks a level", in_file + 1)));
            };
            directory = Directory::read(file, directory.variant, offset)?;
        }
        let page = Page::read(file, &directory)?;
        if page.coding.form != self.coding.form {
            fail!(
                Unsupported,
                "page {} is {}, and the image's first page is {}; save them apart",
                in_file + 1,
                page.coding.form,
                self.coding.form
            );
        }
        Ok(page)
    }

    fn with_page<T>(
        &self,
        source: &dyn ByteSource,
        number: u64,
        read: impl FnOnce(&dyn ByteSource, &Page) -> Result<T>,
    ) -> Result<T> {
        with_file(source, self.run_of(number)?.file.as_deref(), |file| {
            read(file, &self.page_in(file, number)?)
        })
    }

    /// Fails unless every tile of every page is there. Gives the samples, if they all lie in
    /// `source` in order and without gaps.
    pub(in crate::image) fn check(&self, source: &dyn ByteSource) -> Result<Option<Samples>> {
        let (mut start, mut is_plain, mut own_tiles) = (None, true, 0);
        for number in 0..self.count {
            let is_own = self.run_of(number)?.file.is_none();
            let offset = self.with_page(source, number, |file, page| {
                // Pages that share their tables could keep this busy for ever.
                own_tiles += if is_own { page.coding.tile_count() } else { 0 };
                if source.len().is_some_and(|len| own_tiles > len) {
                    return Err(damaged("its pages overlap"));
                }
                page.check(file)?;
                Ok(page.plain_offset().filter(|_| is_own))
            })?;
            start = start.or(offset);
            let expected = start.and_then(|start| start.checked_add(number * self.form().bytes()));
            is_plain &= offset.is_some() && offset == expected;
        }
        let start = start.filter(|_| is_plain);
        Ok(start.map(|offset| Samples::plain(offset, self.coding.big_endian)))
    }

    /// `out` has the size of one of the header's planes.
    pub(in crate::image) fn read_plane(
        &self,
        source: &dyn ByteSource,
        plane: u64,
        mut out: &mut [u8],
    ) -> Result<()> {
        // A plane is a whole page, unless pages have a depth.
        let per_page = self.form().sheet_count();
        let per_plane = if self.form().depth > 1 { 1 } else { per_page };
        let (number, first) = (plane * per_plane / per_page, plane * per_plane % per_page);
        self.with_page(source, number, |file, page| {
            for sheet in first..first + per_plane {
                for down in 0..page.coding.tiles_down() {
                    let rows = out.split_off_mut(..page.rows_bytes(down) as usize);
                    let rows = rows.ok_or_else(|| damaged("it has changed"))?;
                    page.read_rows(file, sheet, down, rows)?;
                }
            }
            Ok(())
        })
    }

    /// Hands over all samples in order, one row of tiles at a time.
    pub(in crate::image) fn stream(
        &self,
        source: &dyn ByteSource,
        take: &mut dyn FnMut(&mut [u8]) -> Result<()>,
    ) -> Result<()> {
        for number in 0..self.count {
            self.with_page(source, number, |file, page| {
                let mut buffer = allocate(page.rows_bytes(0))?;
                for sheet in 0..self.form().sheet_count() {
                    for down in 0..page.coding.tiles_down() {
                        let rows = &mut buffer[..page.rows_bytes(down) as usize];
                        page.read_rows(file, sheet, down, rows)?;
                        take(rows)?;
                    }
                }
                Ok(())
            })?;
        }
        Ok(())
    }

    /// Where some tiles of one page lie in `file`. Each is named by its page's number and its own.
    pub(in crate::image) fn locate(
        &self,
        file: &dyn ByteSource,
        tiles: &[(u64, u64)],
    ) -> Result<TileRanges> {
        let number = tiles.first().map_or(0, |tile| tile.0);
        let page = self.page_in(file, number)?;
        if page.coding != self.coding {
            fail!(
                Unsupported,
                "plane {} has other strips, tiles or compression than the first, so the file \
                 cannot be read in place; convert it with `slicefs import`",
                number + 1
            );
        }
        let place = |&(_, tile): &(u64, u64)| Ok(page.locate(file, tile..tile + 1)?.swap_remove(0));
        Ok(TileRanges {
            ranges: tiles.iter().map(place).collect(),
            prefix: page.prefix.clone(),
        })
    }

    /// `out` has a tile's full shape, which the last strip does not fill.
    pub(in crate::image) fn decode(&self, tile: u64, encoded: &[u8], out: &mut [u8]) -> Result<()> {
        let (own, beyond) = out.split_at_mut(self.coding.decoded_bytes(tile) as usize);
        beyond.fill(0);
        self.coding.decode(tile, encoded, own)
    }
}
