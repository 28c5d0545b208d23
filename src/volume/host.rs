//! Which machine and which process this is, for files that several hosts can see.

use std::fs;
use std::os::unix::fs::MetadataExt;
use std::sync::LazyLock;
use std::time::{Duration, SystemTime};

use rustix::io::Errno;
use rustix::process::{Pid, test_kill_process};
use serde::{Deserialize, Serialize};

/// A running kernel. What `/proc` does not tell is empty, and matches no other host.
pub(super) struct Host {
    pub(super) name: String,
    /// Differs for each machine, and after each restart.
    pub(super) boot_id: String,
    pub(super) booted: Option<SystemTime>,
}

impl Host {
    pub(super) fn this() -> &'static Self {
        static THIS: LazyLock<Host> = LazyLock::new(|| Host {
            name: read_word("/proc/sys/kernel/hostname"),
            boot_id: read_word("/proc/sys/kernel/random/boot_id"),
            booted: boot_time(),
        });
        &THIS
    }

    pub(super) fn has_boot_id(&self, boot_id: &str) -> bool {
        !boot_id.is_empty() && self.boot_id == boot_id
    }
}

/// Keeps only characters that are safe in a file's name.
fn read_word(path: &str) -> String {
    let mut word = fs::read_to_string(path).unwrap_or_default();
    word.retain(|character| character.is_ascii_alphanumeric() || "-_.".contains(character));
    word
}

fn boot_time() -> Option<SystemTime> {
    let text = fs::read_to_string("/proc/stat").ok()?;
    let seconds = text.lines().find_map(|line| line.strip_prefix("btime "))?;
    SystemTime::UNIX_EPOCH.checked_add(Duration::from_secs(seconds.parse().ok()?))
}

/// A process, named so that another on the same host can tell whether it has ended.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(super) struct Process {
    boot_id: String,
    pid_namespace: u64,
    pid: u32,
}

impl Process {
    pub(super) fn this() -> Self {
        Self {
            boot_id: Host::this().boot_id.clone(),
            pid_namespace: fs::metadata("/proc/self/ns/pid").map_or(0, |found| found.ino()),
            pid: std::process::id(),
        }
    }

    /// False also where that cannot be known, as for a process on another host.
    pub(super) fn has_ended(&self) -> bool {
        let is_visible = Host::this().has_boot_id(&self.boot_id)
            && self.pid_namespace == Self::this().pid_namespace;
        let Some(pid) = i32::try_from(self.pid).ok().and_then(Pid::from_raw) else {
            return false;
        };
        is_visible && (test_kill_process(pid) == Err(Errno::SRCH) || self.is_zombie())
    }

    /// A killed process stays in the table until its parent reaps it.
    fn is_zombie(&self) -> bool {
        let status = fs::read_to_string(format!("/proc/{}/status", self.pid)).unwrap_or_default();
        status.contains("State:\tZ") && status.contains("Threads:\t1\n")
    }
}
