//! The owners and modes of local files.

use std::fs::{File, Metadata, Permissions};
use std::os::unix::fs::{MetadataExt, PermissionsExt, fchown};
use std::path::Path;
use std::sync::Once;

use crate::storage::Access;

impl Access {
    pub(super) fn of(metadata: &Metadata) -> Self {
        Self {
            uid: metadata.uid(),
            gid: metadata.gid(),
            mode: metadata.mode() & 0o7777,
        }
    }

    /// With a POSIX ACL, a mode's group bits are the most that any entry may grant. This gives
    /// what the file's own group is granted.
    pub(super) fn effective(path: &Path, metadata: &Metadata) -> Self {
        const OWNING_GROUP: u8 = 0x04;
        let mut access = Self::of(metadata);
        let mut acl = vec![0; 1 << 16];
        if let Ok(len) = rustix::fs::getxattr(path, "system.posix_acl_access", &mut acl[..]) {
            // After a version, each entry has a tag, permissions and an id: 2, 2 and 4 bytes.
            for entry in acl[..len].get(4..).unwrap_or_default().chunks_exact(8) {
                if entry[0] == OWNING_GROUP {
                    access.mode &= !0o070 | (u32::from(entry[2]) << 3);
                }
            }
        }
        access
    }

    /// What a new file takes from a folder with this access.
    pub(super) fn for_new_file(self) -> Self {
        Self {
            mode: self.mode & 0o666,
            ..self
        }
    }

    /// Only root may give a file away, and only a member may give it to a group. Some file systems
    /// have neither owners nor modes. None of that is a reason to lose the voxels.
    pub(super) fn give_to(self, file: &File) {
        let owned = fchown(file, Some(self.uid), Some(self.gid))
            .or_else(|_| fchown(file, None, Some(self.gid)));
        let moded = file.set_permissions(Permissions::from_mode(self.mode));
        if let Err(cause) = owned.and(moded) {
            static WARNING: Once = Once::new();
            WARNING.call_once(|| {
                log::warn!("stored files cannot be given their group or mode: {cause}");
            });
        }
    }
}
