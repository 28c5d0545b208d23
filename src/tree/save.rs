//! Committing a draft: parsing it if it is a save, and putting its voxels in the journal.

use std::fs::File;
use std::io::{self, BufReader, Read, Seek, Write};
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::sync::Arc;

use super::Tree;
use super::draft::Draft;
use super::folder::Target;
use crate::error::{Error, IoContext, Kind, Result, fail};
use crate::volume::{NewCommit, Payload, WriteBack, Written};

/// A second file in the journal, for voxels that a draft does not hold as the dataset does.
struct Transcript<'a> {
    writeback: &'a WriteBack,
    file: Option<(Arc<Payload>, File)>,
    len: u64,
    /// Kept aside because `Write` can only pass on an `io::Error`.
    failure: Option<Error>,
}

impl<'a> Transcript<'a> {
    fn new(writeback: &'a WriteBack) -> Self {
        Self {
            writeback,
            file: None,
            len: 0,
            failure: None,
        }
    }

    fn open(&mut self) -> Result<&(Arc<Payload>, File)> {
        let opened = self
            .file
            .take()
            .map_or_else(|| self.writeback.new_payload(), Ok)?;
        Ok(self.file.insert(opened))
    }

    /// Returns where the bytes start.
    fn append(&mut self, bytes: &[u8]) -> Result<u64> {
        let (writeback, offset) = (self.writeback, self.len);
        let (payload, file) = self.open()?;
        writeback.charge(payload, bytes.len() as u64)?;
        writeback.with_room(|| {
            file.write_all_at(bytes, offset)
                .at(payload.path().display())
        })?;
        self.len += bytes.len() as u64;
        Ok(offset)
    }
}

impl Write for Transcript<'_> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.append(bytes)
            .map(|_| bytes.len())
            .map_err(|error| io::Error::other(self.failure.insert(error).clone()))
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

impl Tree {
    /// Commits a draft if it has changed. A flush does not mean finished, so this is repeatable:
    /// a save's commit is provisional, and each attempt replaces or withdraws the one before.
    pub(super) fn commit(&self, path: &str, draft: &mut Draft, target: &Target) -> Result<()> {
        let writeback = self.journal()?;
        // Only a wrong file stays wrong; a full disk may have been cleared.
        let is_worth_retrying = draft
            .problem
            .as_ref()
            .is_some_and(|problem| problem.kind() != Kind::Invalid);
        if !draft.is_doomed && (draft.is_changed || is_worth_retrying) {
            // When its rename is refused, GIMP goes on to put its metadata into the old file. That is no good save.
            let is_suspect = draft.is_save
                && draft.len() > 0
                && self.rejections.lock().has_just_refused_rename(path);
            let before = is_suspect.then(|| checksum_of_voxels(target)).flatten();
            let earlier = std::mem::take(&mut draft.provisional);
            draft.problem = journal_draft(writeback, path, draft, target).err();
            writeback.withdraw(target.volume(), &earlier);
            let is_bare_header = draft.problem.is_some()
                && draft.old_len == 0
                && target
                    .file
                    .unfinished(&mut draft.reader(None, 0), draft.len())
                    == Some(crate::view::Unfinished::BareHeader);
            (draft.is_changed, draft.is_bare_header) = (false, is_bare_header);
            if draft.problem.is_none()
                && draft.is_save
                && (before.is_none() || before != checksum_of_voxels(target))
            {
                self.rejections.lock().clear(path, draft.kept.take());
            }
        }
        draft.problem.clone().map_or(Ok(()), Err)
    }
}

/// `None` if they cannot be read.
fn checksum_of_voxels(target: &Target) -> Option<u32> {
    let (voxels, mut buffer) = (
        target
            .file
            .plain_range()
            .unwrap_or(0..target.file.voxel_bytes()),
        vec![0; 1 << 20],
    );
    let mut checksum = crc32fast::Hasher::new();
    for start in voxels.clone().step_by(buffer.len()) {
        let len = (voxels.end - start).min(buffer.len() as u64) as usize;
        target.read(start, &mut buffer[..len], false).ok()?;
        checksum.update(&buffer[..len]);
    }
    Some(checksum.finalize())
}

fn journal_draft(
    writeback: &WriteBack,
    path: &str,
    draft: &mut Draft,
    target: &Target,
) -> Result<()> {
    let (voxels, mut decoded) = (
        target
            .file
            .plain_range()
            .unwrap_or(0..target.file.voxel_bytes()),
        Transcript::new(writeback),
    );
    let start = match draft.is_save {
        true => {
            let mut file = BufReader::new(draft.reader(Some(target), 0));
            let parsed = target.file.parse_save(&mut file, draft.len(), &mut decoded);
            decoded.failure.take().map_or(parsed, Err)?
        }
        false => Some(voxels.start),
    };
    let whole = 0..voxels.end - voxels.start;
    let ranges = if draft.old_len > 0 && start == Some(voxels.start) {
        complete_voxels(writeback, draft, target)?
    } else {
        let needed = start.map_or(
            voxels.start..draft.len().clamp(voxels.start, voxels.end),
            |start| start..start + whole.end,
        );
        if draft.old_len > 0 && !needed.is_empty() && draft.written.gaps(&needed).next().is_some() {
            fail!(
                Invalid,
                "its header was changed so that the pixels move, but they were not all written again"
            );
        }
        vec![whole]
    };

    let (mut written, mut converted) = (Vec::new(), Transcript::new(writeback));
    let item_size = target.file.item_size();
    for range in ranges {
        let Some(extents) = target.file.extents(range.clone()) else {
            let mut bytes: Box<dyn Read> = match start {
                Some(start) => Box::new(draft.reader(Some(target), start + range.start)),
                None => Box::new(rewound(decoded.open()?)?),
            };
            target.file.convert(
                range,
                &mut bytes,
                &target.folder.voxels(),
                &mut |selection, values| {
                    written.push(Written {
                        selection,
                        offset: converted.append(values)?,
                        crc32: crc32fast::hash(values),
                    });
                    Ok(())
                },
            )?;
            continue;
        };
        for (selection, offset) in extents {
            let len = selection.count() * item_size;
            written.push(match start.map(|start| start + offset) {
                Some(at) => {
                    draft.frozen.insert(at..at + len);
                    Written {
                        selection,
                        offset: draft.payload_offset(at),
                        crc32: draft.checksum(at..at + len)?,
                    }
                }
                None => Written {
                    selection,
                    offset,
                    crc32: decoded.open()?.0.checksum(offset, len)?,
                },
            });
        }
    }
    if written.is_empty() {
        return Ok(());
    }
    let payload = converted
        .file
        .as_ref()
        .or(decoded.file.as_ref().filter(|_| start.is_none()))
        .map_or(&draft.payload, |(payload, _)| payload);
    let out = target
        .folder
        .view
        .out_name()
        .filter(|_| draft.is_save)
        .map(|name| (name.to_owned(), target.file.saved_box().clone()));
    let commit = writeback.commit(
        target.volume(),
        NewCommit {
            file: path,
            payload,
            written,
            out,
            is_provisional: draft.is_save,
        },
    )?;
    draft.provisional = commit;
    target.note_saved();
    Ok(())
}

fn rewound((payload, file): &(Arc<Payload>, File)) -> Result<&File> {
    let mut file = file;
    file.rewind().at(payload.path().display()).map(|()| file)
}

/// Fills in the rest of each voxel that is only partly written, and returns the written ranges,
/// counted from the first voxel.
fn complete_voxels(
    writeback: &WriteBack,
    draft: &mut Draft,
    target: &Target,
) -> Result<Vec<Range<u64>>> {
    let (voxels, item_size) = (
        target
            .file
            .plain_range()
            .unwrap_or(0..target.file.voxel_bytes()),
        target.file.item_size(),
    );
    let ranges = |draft: &Draft| {
        let counted = |range: &Range<u64>| {
            range.start.max(voxels.start) - voxels.start..range.end.min(voxels.end) - voxels.start
        };
        if voxels.is_empty() {
            Vec::new()
        } else {
            draft
                .written
                .overlapping(&voxels)
                .map(counted)
                .collect::<Vec<_>>()
        }
    };
    for edge in ranges(draft)
        .iter()
        .flat_map(|range| [range.start, range.end])
        .filter(|edge| !edge.is_multiple_of(item_size))
    {
        let (offset, voxel) = (
            voxels.start + edge / item_size * item_size,
            &mut [0; 16][..item_size as usize],
        );
        draft.read(Some(target), offset, voxel)?;
        draft.write(writeback, offset, voxel)?;
    }
    Ok(ranges(draft))
}
