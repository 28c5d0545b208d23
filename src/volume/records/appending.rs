//! Keeping writers away from the objects that `import --append` is filling.
//!
//! An append stores its sections first and the new shape last. In between, the objects that the old
//! shape cuts short hold voxels that other writers know nothing of, and would drop. So the append
//! posts a claim, and writers put off those objects until it is gone.

use super::claim::Claim;
use super::note;
use crate::error::{Kind, Result};
use crate::format::Array;
use crate::storage::join;

const CLAIMS: &str = ".slicefs/appending";

/// Comes before any object of `array` is read or written. The parts of an append each have one.
pub(crate) fn claim_append(array: &dyn Array) -> Result<Claim> {
    let folder = join(array.directory(), CLAIMS);
    let claim = Claim::post(array.storage(), &folder)?;
    // Only to clear away the claims of appends that were killed.
    claim.has_rival_in(&**array.storage(), &folder)?;
    Ok(claim)
}

pub(in crate::volume) fn is_under_way(array: &dyn Array) -> Result<bool> {
    match note::read_all(&**array.storage(), &join(array.directory(), CLAIMS)) {
        // A writer that may not list its bucket has no way to know.
        Err(error) if error.kind() == Kind::Denied => Ok(false),
        notes => Ok(notes?.iter().any(|note| note.is_open)),
    }
}
