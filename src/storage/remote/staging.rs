//! Holds the body of a request or a reply: in memory while it is small, else in an unlinked file.

use bytes::Bytes;
use tempfile::{SpooledData, SpooledTempFile};

use crate::error::{IoContext, Result};

const IN_MEMORY_BYTES: usize = 1 << 20;
/// What messages call it.
pub(super) const NAME: &str = "a temporary file in $TMPDIR or /var/tmp";

pub(super) fn file() -> SpooledTempFile {
    // Unlike /tmp, /var/tmp is hardly ever in memory.
    let directory = std::env::var_os("TMPDIR").filter(|path| !path.is_empty());
    tempfile::spooled_tempfile_in(IN_MEMORY_BYTES, directory.unwrap_or("/var/tmp".into()))
}

pub(super) fn into_bytes(staged: SpooledTempFile) -> Result<Bytes> {
    match staged.into_inner() {
        SpooledData::InMemory(cursor) => Ok(Bytes::from(cursor.into_inner())),
        SpooledData::OnDisk(file) => {
            // SAFETY: the file has no name and this is its only descriptor, so nothing changes it.
            let mapping = unsafe { memmap2::Mmap::map(&file) };
            Ok(Bytes::from_owner(mapping.at(NAME)?))
        }
    }
}
