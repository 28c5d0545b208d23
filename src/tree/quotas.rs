//! Keeps one user of a shared mount from filling the journal with files that cannot be published:
//! unfinished saves, stray files and backups.

use std::collections::HashMap;
use std::sync::Arc;

use parking_lot::Mutex;

use crate::error::{Result, fail};

type BytesByUser = Arc<Mutex<HashMap<u32, u64>>>;

pub(super) struct Quotas {
    /// For each user.
    limit: u64,
    used: BytesByUser,
}

/// One draft's bytes. Dropping it gives them back.
pub(super) struct Charge {
    used: BytesByUser,
    user: u32,
    bytes: u64,
}

impl Quotas {
    pub(super) fn new(disk_bytes: u64) -> Self {
        Self {
            limit: disk_bytes / 4 * 3,
            used: Arc::default(),
        }
    }

    /// Raises a draft's charge to `bytes`. A new charge is `user`'s.
    pub(super) fn extend(&self, charge: &mut Option<Charge>, user: u32, bytes: u64) -> Result<()> {
        let charge = charge.get_or_insert_with(|| Charge {
            used: self.used.clone(),
            user,
            bytes: 0,
        });
        let added = bytes.saturating_sub(charge.bytes);
        let mut used = self.used.lock();
        let used = used.entry(charge.user).or_default();
        if used.saturating_add(added) > self.limit {
            fail!(
                NoSpace,
                "one user's unfinished saves and stray files may take three quarters of \
                 --disk-size ({} bytes); remove some, save smaller parts, or have it raised",
                self.limit
            );
        }
        *used += added;
        charge.bytes += added;
        Ok(())
    }
}

impl Drop for Charge {
    fn drop(&mut self) {
        if let Some(used) = self.used.lock().get_mut(&self.user) {
            *used -= self.bytes;
        }
    }
}
