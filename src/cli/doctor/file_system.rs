//! What the kernel's table of mounts says about the file system that holds a path.

use std::os::unix::fs::MetadataExt;
use std::path::Path;

use rustix::fs::{major, minor};

/// The default stands for one that the table does not tell us about.
#[derive(Default)]
pub(super) struct FileSystem {
    /// Such as `ext4` or `nfs4`.
    pub(super) kind: String,
    options: Vec<String>,
}

impl FileSystem {
    pub(super) fn of(path: &Path) -> Self {
        let (Ok(file), Ok(table)) = (path.metadata(), std::fs::read("/proc/self/mountinfo")) else {
            return Self::default();
        };
        let device = format!("{}:{}", major(file.dev()), minor(file.dev()));
        Self::in_table(&String::from_utf8_lossy(&table), &device)
    }

    fn in_table(table: &str, device: &str) -> Self {
        for line in table.lines() {
            let fields: Vec<&str> = line.split(' ').collect();
            if let [_, _, its_device, .., "-", kind, _source, options] = fields[..]
                && its_device == device
            {
                return Self {
                    kind: kind.to_owned(),
                    options: options.split(',').map(str::to_owned).collect(),
                };
            }
        }
        Self::default()
    }

    pub(super) fn is_in_memory(&self) -> bool {
        matches!(&*self.kind, "tmpfs" | "ramfs")
    }

    pub(super) fn is_on_the_network(&self) -> bool {
        matches!(
            &*self.kind,
            "nfs" | "nfs4" | "lustre" | "gpfs" | "beegfs" | "ceph" | "cifs" | "smb3" | "fuse.sshfs"
        )
    }

    /// The mount option by which locks on a store succeed without other machines seeing them.
    pub(super) fn local_locks_option(&self) -> Option<&str> {
        let mut options = self.options.iter().map(String::as_str);
        options.find(|option| {
            matches!(
                *option,
                "nolock" | "local_lock=all" | "local_lock=posix" | "localflock" | "nobrl"
            )
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn locks_that_stay_on_one_machine_are_recognised() {
        let table = "\
            29 1 8:1 / / rw,relatime shared:1 - ext4 /dev/sda1 rw\n\
            40 29 0:51 / /my\\040home rw - nfs4 nas:/home rw,vers=4.2,local_lock=none\n\
            41 29 0:52 / /old rw shared:7 master:2 - nfs nas:/old rw,vers=3,nolock,local_lock=all\n\
            42 29 0:53 / /scratch rw - lustre mds@tcp:/scratch rw,localflock,lazystatfs\n";
        for (device, is_on_the_network, option) in [
            ("8:1", false, None),
            ("0:51", true, None),
            ("0:52", true, Some("nolock")),
            ("0:53", true, Some("localflock")),
            ("0:5", false, None),
        ] {
            let found = FileSystem::in_table(table, device);
            assert_eq!(found.is_on_the_network(), is_on_the_network, "{device}");
            assert_eq!(found.local_locks_option(), option, "{device}");
        }
    }
}
