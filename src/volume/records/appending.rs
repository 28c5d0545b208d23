//! Keeping writers away from the objects that `import --append` is filling.
//!
//! An append stores its sections first and the new shape last. In between, the objects that the old
//! shape cuts short hold voxels that other writers know nothing of, and would drop. Where growth
//! renames those objects, it is the writers' voxels that would be left behind. So writers put off
//! those objects while the dataset has either of two files:
//!
//! - A *claim* lasts as long as one process of the append.
//! - A *reservation* lasts from one process to the next: between parts, and until an interrupted
//!   append is resumed. It is an empty file that is named after the old shape, so storing the new
//!   shape ends it, even if the append dies before it can delete the file.

use super::claim::Claim;
use super::note;
use crate::error::{Kind, Result, fail};
use crate::format::Array;
use crate::storage::join;

const FOLDER: &str = ".slicefs/appending";

/// Comes before any object of `array` is read or written. The parts of an append each have one.
pub(crate) fn claim_append(array: &dyn Array) -> Result<Claim> {
    let folder = join(array.directory(), FOLDER);
    let claim = Claim::post(array.storage(), &folder)?;
    // Only to clear away the claims of appends that were killed.
    claim.has_rival_in(&**array.storage(), &folder)?;
    Ok(claim)
}

/// As [`claim_append`], for an append that would take the place of any unfinished one.
pub(crate) fn claim_only_append(array: &dyn Array) -> Result<Claim> {
    let folder = join(array.directory(), FOLDER);
    match Claim::take(array.storage(), &folder)? {
        Some(claim) => Ok(claim),
        None => fail!(
            Busy,
            "{}: another `import --append` is adding to it; run this one when that has ended. If \
             its machine has stopped, delete its file in {}",
            array.address(),
            array.storage().address(&folder)
        ),
    }
}

/// The reservation of `array` for as long as it has `shape`, whether or not it has been made.
pub(crate) struct Reservation<'a> {
    array: &'a dyn Array,
    key: String,
}

impl<'a> Reservation<'a> {
    pub(crate) fn of(array: &'a dyn Array, shape: &[u64]) -> Self {
        let key = join(&join(array.directory(), FOLDER), &reservation_name(shape));
        Self { array, key }
    }

    pub(crate) fn exists(&self) -> Result<bool> {
        Ok(self.array.storage().stat(&self.key)?.is_some())
    }

    pub(crate) fn make(&self) -> Result<()> {
        self.array.storage().put(&self.key, b"")
    }

    pub(crate) fn delete(&self) -> Result<()> {
        self.array.storage().delete(&self.key)
    }
}

fn reservation_name(shape: &[u64]) -> String {
    let lengths: Vec<String> = shape.iter().map(u64::to_string).collect();
    format!("from-{}", lengths.join("x"))
}

#[derive(PartialEq)]
pub(in crate::volume) enum Append {
    None,
    Running,
    /// It is unfinished, and no process is at work on it.
    Paused,
}

/// What is being appended to `array` in the shape that it was opened with.
pub(in crate::volume) fn look_up(array: &dyn Array) -> Result<Append> {
    let (storage, folder) = (array.storage(), join(array.directory(), FOLDER));
    let entries = match storage.list(&folder) {
        // A writer that may not list its bucket has no way to know.
        Err(error) if matches!(error.kind(), Kind::Denied | Kind::Unsupported) => Vec::new(),
        entries => entries?,
    };
    if entries.is_empty() {
        return Ok(Append::None);
    }
    let claims = note::read_all(&**storage, &folder)?;
    if claims.iter().any(|claim| claim.is_open) {
        return Ok(Append::Running);
    }
    // The listing is out of date if the append has ended since.
    if Reservation::of(array, array.description().shape()).exists()? {
        return Ok(Append::Paused);
    }
    Ok(Append::None)
}

/// Fails if the append is paused, since that may last for days.
pub(in crate::volume) fn check_not_paused(array: &dyn Array) -> Result<()> {
    if look_up(array)? == Append::Paused {
        let reservation = Reservation::of(array, array.description().shape());
        fail!(
            Busy,
            "{}: an unfinished `import --append` shares its last chunks; finish that import, or \
             give it up by deleting {}, and try again",
            array.address(),
            array.storage().address(&reservation.key)
        );
    }
    Ok(())
}
