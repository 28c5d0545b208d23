//! When a save is finished. No system call says so, and this module holds all the rules.
//!
//! It does no I/O. [`Save::next`] takes what has happened to a file, asks what the file holds if
//! that matters, and says what to do with the journal, what to answer and what to report.
//!
//! 1. `O_TRUNC`, creating a file, truncating it to nothing or renaming a file onto its name starts
//!    a save. Any other write is in place, until it changes the header or the size. From then on
//!    it is a save over the old bytes.
//! 2. A write that fails, or that proves the file wrong, fails the save for good.
//! 3. Each `close` of a changed save parses it. A valid file is journalled provisionally: it is
//!    read and recovered, but published only after the last release, a sync or another `open` for
//!    writing. An invalid file withdraws what the save journalled before.
//! 4. An invalid file is an error only in the `close` of the process that opened it, since a
//!    shell's children close a file that the shell builds in pieces. It is no error if more is
//!    expected: if the file is empty, has only had its size set, is a correct header alone, or is
//!    a TIFF with too few pages that was opened read-write.
//! 5. *Holes* are voxels that a file of full size has not had written. They become zeros once
//!    the writers have closed and unmapped it in the ordinary way. After an [`Interruption`], and
//!    always on a shared mount, a save with holes is invalid.
//! 6. The writer's `fsync` stores the written voxels of a save with holes, except on a shared
//!    mount. It fails if the file is complete and wrong, and succeeds if it is merely unfinished,
//!    since `dd oflag=dsync` syncs after every block. It stores nothing of an unfinished file,
//!    which may yet prove wrong, or of one with holes that has to be decoded.
//! 7. At the last release an invalid save is kept and reported, and an empty one is ignored.
//! 8. The draft then lingers, and an `open` without `O_TRUNC` continues it.
//! 9. A save of nothing but holes stays provisional while it lingers. `tifffile.memmap` closes such
//!    a file and opens it again to fill it. That `open` withdraws the zeros, since recovery would
//!    store them if the program and the daemon were killed together.

use std::time::Duration;

use crate::error::{Error, Kind, Result, error};

/// Long enough for `>>`, and for a program that reopens its file to patch it.
pub(super) const LINGER: Duration = Duration::from_secs(5);
/// For a save that is expected to go on, which may have to compute its next page first.
const LINGER_FOR_MORE: Duration = Duration::from_secs(30);

#[derive(Clone, Debug)]
pub(super) enum Save {
    /// No save has started: the writes change only the bytes that they cover.
    InPlace,
    /// It has changed since it was last journalled or found invalid.
    Writing(Option<Interruption>),
    /// It is in the journal as it stands.
    Journalled { has_holes: bool },
    /// No voxel was written, and it is in the journal as zeros that can still be withdrawn.
    Placeholder,
    /// A placeholder that is open for writing again, and unchanged. It is not in the journal.
    Reopened,
    /// It cannot be stored as it stands, but further writes may mend it.
    Invalid {
        flaw: Flaw,
        problem: Error,
        interruption: Option<Interruption>,
        /// Its opener has had the problem as an error.
        was_told: bool,
    },
    /// No further write can mend it.
    Failed(Error),
}

/// A sign that the holes of a save were not meant as zeros.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Interruption {
    Killed,
    Unlinked,
    /// By path, or through another handle than the one that emptied the file.
    SizeSetByPath,
    /// In a scratch file, which may be renamed onto a slice later.
    WriteFailed,
    Unmounted,
}

/// `writers_are_done` says that no writer is known to have the file open or mapped any longer.
#[derive(Clone, Debug)]
pub(super) enum Event {
    /// Bytes were written, or the size was set. `reshapes` if that changed the header or the size.
    Changed {
        reshapes: bool,
    },
    /// A write failed, or proved the file wrong.
    WriteFailed(Error),
    Interrupted(Interruption),
    Opened,
    Closed {
        by_opener: bool,
        is_read_write: bool,
        writers_are_done: bool,
    },
    Fsync {
        by_writer: bool,
        writers_are_done: bool,
    },
    /// The whole mount is synced.
    Sync {
        writers_are_done: bool,
    },
    /// A scratch file takes the name of a slice.
    Renamed {
        writers_are_done: bool,
    },
    /// The last writing handle is gone.
    Released,
}

/// What parsing a draft has found.
#[derive(Clone, Debug)]
pub(super) enum Contents {
    Whole,
    /// A valid file with unwritten voxels. `is_blank` if that is all of them.
    Holes {
        is_blank: bool,
    },
    Flawed(Flaw, Error),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Flaw {
    Empty,
    /// Only its size has been set.
    Blank,
    BareHeader,
    TooFewPages,
    /// It is not a whole image so far.
    CutShort,
    Holes,
    /// It is a whole image, but not one for this name.
    Wrong,
    /// The file may be right, but a disk or the store failed. The next event tries again.
    Trouble,
}

impl Contents {
    /// For a file that was parsed, and whose voxels could then not be journalled.
    pub(super) fn refused(error: Error) -> Self {
        if error.kind() == Kind::Invalid {
            Self::Flawed(Flaw::Wrong, error)
        } else {
            Self::Flawed(Flaw::Trouble, error)
        }
    }
}

/// What to do with the journal.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Action {
    Nothing,
    /// Journal the file in place of its provisional commit.
    Journal(Extent),
    /// Let its provisional commit be published.
    Confirm,
    Withdraw,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Extent {
    /// All its voxels, in a commit that can still be withdrawn.
    Provisional,
    /// All its voxels, for good.
    Final,
    /// The voxels that have been written, for good.
    Written,
}

pub(super) struct Step {
    pub(super) save: Save,
    pub(super) action: Action,
    /// For the program whose call this was.
    pub(super) reply: Result<()>,
    /// Why the file has to be kept and reported.
    pub(super) report: Option<Error>,
}

impl Step {
    fn to(save: Save, action: Action) -> Self {
        Self {
            save,
            action,
            reply: Ok(()),
            report: None,
        }
    }
}

impl Save {
    /// The one transition function. It calls `parse` only if the answer depends on the file.
    ///
    /// If the step's [`Action::Journal`] fails, ask again with [`Contents::refused`].
    pub(super) fn next(
        &self,
        event: &Event,
        is_shared: bool,
        parse: impl FnOnce() -> Contents,
    ) -> Step {
        let stay = |action| Step::to(self.clone(), action);
        match (self, event) {
            (Self::Failed(problem), _) => {
                let mut step = stay(Action::Nothing);
                match event {
                    Event::Released => step.report = Some(problem.clone()),
                    Event::Sync { .. } | Event::Opened | Event::Interrupted(_) => {}
                    _ => step.reply = Err(problem.clone()),
                }
                step
            }
            (
                Self::Placeholder,
                Event::Sync {
                    writers_are_done: true,
                },
            )
            | (
                Self::Placeholder,
                Event::Fsync {
                    by_writer: false,
                    writers_are_done: true,
                },
            ) => Step::to(Self::Journalled { has_holes: true }, Action::Confirm),
            (Self::Placeholder, Event::Opened) => Step::to(Self::Reopened, Action::Withdraw),
            // The earlier `close` succeeded, so a failure of the new writer must not withdraw it.
            (_, Event::Opened) => stay(Action::Confirm),

            (Self::InPlace, Event::Changed { reshapes: false } | Event::Interrupted(_)) => {
                stay(Action::Nothing)
            }
            (Self::InPlace, Event::WriteFailed(problem)) => Step {
                reply: Err(problem.clone()),
                ..stay(Action::Nothing)
            },
            (_, Event::Changed { .. }) => {
                Step::to(Self::Writing(self.interruption()), Action::Nothing)
            }
            (_, Event::WriteFailed(problem)) => Step {
                reply: Err(problem.clone()),
                ..Step::to(Self::Failed(problem.clone()), Action::Withdraw)
            },

            // The release of a finished save may come after its removal, or after the unmount.
            (Self::Journalled { has_holes }, Event::Interrupted(why))
                if !has_holes || *why != Interruption::Killed =>
            {
                stay(Action::Nothing)
            }
            (_, Event::Interrupted(why)) => Step::to(Self::Writing(Some(*why)), Action::Nothing),

            (Self::InPlace, _) => match parse() {
                Contents::Flawed(_, problem) => Step {
                    report: matches!(event, Event::Released).then(|| problem.clone()),
                    reply: Err(problem),
                    ..stay(Action::Nothing)
                },
                _ => stay(Action::Journal(Extent::Final)),
            },
            (
                Self::Journalled { has_holes: true } | Self::Placeholder,
                Event::Fsync {
                    by_writer: true, ..
                },
            ) => self.judge(event, is_shared, parse()),
            (Self::Journalled { .. }, Event::Closed { .. }) | (Self::Placeholder, _) => {
                stay(Action::Nothing)
            }
            (Self::Journalled { .. }, _) => stay(Action::Confirm),
            (Self::Invalid { flaw, problem, .. }, _)
                if !matches!(flaw, Flaw::Holes | Flaw::Trouble) =>
            {
                self.refuse(event, *flaw, problem.clone())
            }
            (Self::Writing(_) | Self::Reopened | Self::Invalid { .. }, _) => {
                self.judge(event, is_shared, parse())
            }
        }
    }

    /// Rules 3, 5, 6 and 9, for a save that has just been parsed.
    fn judge(&self, event: &Event, is_shared: bool, contents: Contents) -> Step {
        let journal = |has_holes| {
            let extent = match event {
                Event::Closed { .. } | Event::Renamed { .. } => Extent::Provisional,
                _ => Extent::Final,
            };
            Step::to(Self::Journalled { has_holes }, Action::Journal(extent))
        };
        let is_blank = match contents {
            Contents::Whole => return journal(false),
            Contents::Flawed(flaw, problem) => return self.refuse(event, flaw, problem),
            Contents::Holes { is_blank } => is_blank,
        };
        let flaw = if is_blank { Flaw::Blank } else { Flaw::Holes };
        let interruption = self.interruption();
        match (event, interruption) {
            _ if is_shared => self.refuse(event, flaw, unwritten(interruption)),
            (
                Event::Fsync {
                    by_writer: true, ..
                },
                _,
            ) => Step::to(
                Self::Writing(interruption),
                Action::Journal(Extent::Written),
            ),
            (_, Some(_)) => self.refuse(event, flaw, unwritten(interruption)),
            (
                Event::Closed {
                    writers_are_done: true,
                    ..
                }
                | Event::Released,
                None,
            ) if is_blank => Step::to(Self::Placeholder, Action::Journal(Extent::Provisional)),
            (_, None) if event.writers_are_done() => journal(true),
            (_, None) => Step::to(Self::Writing(None), Action::Withdraw),
        }
    }

    /// Rules 4, 6 and 7: who hears of a flaw.
    fn refuse(&self, event: &Event, flaw: Flaw, problem: Error) -> Step {
        let interruption = self.interruption();
        // Truncating a file and extending it again loses nobody's work.
        let flaw = match (flaw, interruption) {
            (Flaw::Blank, Some(Interruption::SizeSetByPath)) => Flaw::Empty,
            _ => flaw,
        };
        let is_error = match (event, flaw) {
            (Event::Renamed { .. }, _) | (_, Flaw::Trouble) => true,
            (Event::Fsync { .. }, Flaw::Wrong) => true,
            (_, Flaw::Empty | Flaw::Blank | Flaw::BareHeader) => false,
            (
                Event::Closed {
                    by_opener,
                    is_read_write,
                    ..
                },
                _,
            ) => *by_opener && !(flaw == Flaw::TooFewPages && *is_read_write),
            _ => false,
        };
        let was_told = matches!(self, Self::Invalid { was_told: true, .. });
        let is_reported = matches!(event, Event::Released) && flaw != Flaw::Empty;
        Step {
            reply: if is_error {
                Err(problem.clone())
            } else {
                Ok(())
            },
            report: is_reported.then(|| problem.clone()),
            action: Action::Withdraw,
            save: Self::Invalid {
                flaw,
                problem,
                interruption,
                was_told: was_told || (is_error && flaw != Flaw::Trouble),
            },
        }
    }

    fn interruption(&self) -> Option<Interruption> {
        match self {
            Self::Writing(interruption) | Self::Invalid { interruption, .. } => *interruption,
            _ => None,
        }
    }

    pub(super) fn is_in_place(&self) -> bool {
        matches!(self, Self::InPlace)
    }

    pub(super) fn is_journalled(&self) -> bool {
        matches!(self, Self::Journalled { .. } | Self::Placeholder)
    }

    pub(super) fn is_placeholder(&self) -> bool {
        matches!(self, Self::Placeholder | Self::Reopened)
    }

    pub(super) fn is_failed(&self) -> bool {
        matches!(self, Self::Failed(_))
    }

    /// Why it is not stored, if its writer has been given an error.
    pub(super) fn refusal(&self) -> Option<&Error> {
        match self {
            Self::Failed(problem) => Some(problem),
            Self::Invalid {
                problem, was_told, ..
            } if *was_told => Some(problem),
            _ => None,
        }
    }

    /// Whether its writer is expected to open it again and complete it.
    pub(super) fn expects_more(&self) -> bool {
        matches!(
            self,
            Self::Invalid {
                flaw: Flaw::Blank | Flaw::BareHeader | Flaw::TooFewPages,
                interruption: None,
                was_told: false,
                ..
            }
        )
    }

    /// Rule 8: how long the file keeps its own bytes after the last release.
    pub(super) fn linger(&self) -> Option<Duration> {
        match self {
            // ITK ignores the error, opens the file again and writes its voxels behind the header.
            // They must not be taken for writes in place.
            Self::Failed(problem) if problem.kind() == Kind::Invalid => Some(LINGER),
            Self::InPlace | Self::Failed(_) => None,
            // A reader would take its holes for the dataset's voxels.
            Self::Invalid {
                flaw: Flaw::Holes, ..
            }
            | Self::Invalid {
                flaw: Flaw::Blank,
                interruption: Some(_),
                ..
            } => None,
            _ if self.expects_more() => Some(LINGER_FOR_MORE),
            _ => Some(LINGER),
        }
    }
}

impl Event {
    fn writers_are_done(&self) -> bool {
        match self {
            Self::Closed {
                writers_are_done, ..
            }
            | Self::Fsync {
                writers_are_done, ..
            }
            | Self::Sync { writers_are_done }
            | Self::Renamed { writers_are_done } => *writers_are_done,
            Self::Released => true,
            _ => false,
        }
    }
}

fn unwritten(interruption: Option<Interruption>) -> Error {
    let cause = match interruption {
        Some(Interruption::Killed) => "its writer was killed",
        Some(Interruption::Unlinked) => "it was removed",
        Some(Interruption::SizeSetByPath) => "its size was set by path, and it was closed",
        Some(Interruption::WriteFailed) => "a write to it failed, and it was closed",
        Some(Interruption::Unmounted) => "the mount ended",
        None => "it was closed, or its connection was lost,",
    };
    error!(
        Invalid,
        "{cause} before all its voxels were written; save the whole file again"
    )
}

#[cfg(test)]
mod tests;
