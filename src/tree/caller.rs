//! Who makes a request, and what `/proc` says about them.
//!
//! The thread is waiting for our answer, perhaps in the middle of `execve` with a lock that some
//! files in `/proc` need. Its `status` never needs that lock, so it is always read first.

use std::ffi::CStr;

use libc::{SIGHUP, SIGINT, SIGKILL, SIGQUIT, SIGTERM};

use super::node::Ino;

/// Fields of `/proc/PID/stat`, and one of its flags.
const FLAGS: usize = 9;
const WAIT_STATUS: usize = 52;
const PF_SIGNALED: u32 = 0x400;

/// The default is root, in a thread that cannot be seen.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Caller {
    /// 0 for one in a PID namespace that the daemon cannot see into.
    pub(crate) thread: u32,
    pub(crate) uid: u32,
    pub(crate) gid: u32,
}

impl Caller {
    /// For asking about a process that made an earlier request.
    pub(super) fn of_process(process: u32) -> Self {
        Self {
            thread: process,
            ..Self::default()
        }
    }

    fn read(self, name: &str) -> Option<String> {
        let bytes = std::fs::read(format!("/proc/{}/{name}", self.thread)).ok()?;
        Some(String::from_utf8_lossy(&bytes).into_owned())
    }

    fn status(self) -> String {
        self.read("status").unwrap_or_default()
    }

    /// Requests name a thread, and any thread of a process may close what another opened.
    pub(super) fn process(self) -> u32 {
        field(&self.status(), "Tgid:")
            .and_then(|id| id.parse().ok())
            .unwrap_or(self.thread)
    }

    pub(crate) fn program(self) -> String {
        self.read("comm").unwrap_or_default()
    }

    pub(super) fn is_in_group(self, gid: u32) -> bool {
        let is_listed = |groups: &str| groups.split(' ').any(|each| each.parse() == Ok(gid));
        self.gid == gid || field(&self.status(), "Groups:").is_some_and(is_listed)
    }

    /// Whether a signal that asks it to end, such as Ctrl-C, is waiting for it. Any signal that is
    /// fatal shows as a waiting SIGKILL. `None` if the thread cannot be seen.
    pub(crate) fn is_told_to_end(self) -> Option<bool> {
        let status = self.read("status")?;
        let signals = |name| u64::from_str_radix(field(&status, name)?, 16).ok();
        let waiting = (signals("SigPnd:")? | signals("ShdPnd:")?) & !signals("SigBlk:")?;
        let ending = [SIGHUP, SIGINT, SIGQUIT, SIGKILL, SIGTERM];
        Some(ending.iter().any(|signal| waiting >> (signal - 1) & 1 == 1))
    }

    /// Whether it is ending because of a signal.
    pub(super) fn was_killed(self) -> bool {
        let status = self.status();
        // A thread that is ending gives up its memory before it closes its files.
        if field(&status, "VmSize:").is_some() {
            return false;
        }
        let Some(stat) = self.read("stat") else {
            return false;
        };
        let daemon = rustix::process::geteuid();
        let owner = field(&status, "Uid:").and_then(|ids| ids.split('\t').next()?.parse().ok());
        if daemon.is_root() || owner == Some(daemon.as_raw()) {
            stat_field(&stat, WAIT_STATUS).is_some_and(|status| status & 0x7f != 0)
        } else {
            // Another user's wait status reads as 0. The flag also marks the threads that an
            // ordinary exit ends, so this may refuse a save with holes, but never stores one
            // wrongly.
            stat_field(&stat, FLAGS).is_some_and(|flags| flags & PF_SIGNALED != 0)
        }
    }

    /// Whether the process has the file open for writing, or mapped so that it can change it.
    /// Inode numbers are long hashes, so no other file system is likely to have the same.
    pub(super) fn can_write(self, ino: Ino) -> bool {
        let number = ino.0.to_string();
        let is_shared_mapping = |line: &str| {
            let columns: Vec<_> = line.split_whitespace().take(5).collect();
            matches!(columns[..], [_, "rw-s", _, _, inode] if inode == number)
        };
        // In `execve`, a process has no code for a moment, and its mappings are gone already.
        let has_code = field(&self.status(), "VmExe:").is_some_and(|size| size != "0 kB");
        if has_code && (self.read("maps").unwrap_or_default().lines()).any(is_shared_mapping) {
            return true;
        }
        let Ok(descriptors) = std::fs::read_dir(format!("/proc/{}/fdinfo", self.thread)) else {
            return false;
        };
        descriptors.flatten().any(|descriptor| {
            let info = std::fs::read_to_string(descriptor.path()).unwrap_or_default();
            let flags = field(&info, "flags:").and_then(|flags| i32::from_str_radix(flags, 8).ok());
            field(&info, "ino:") == Some(&number)
                && flags.is_some_and(|flags| flags & libc::O_ACCMODE != libc::O_RDONLY)
        })
    }
}

fn field<'a>(text: &'a str, name: &str) -> Option<&'a str> {
    let value = text.lines().find_map(|line| line.strip_prefix(name))?;
    Some(value.trim())
}

/// Fields count from 1. The second is the program's name, which may hold any character.
fn stat_field(stat: &str, number: usize) -> Option<u32> {
    let (_, from_third_field) = stat.rsplit_once(") ")?;
    from_third_field
        .split_whitespace()
        .nth(number - 3)?
        .parse()
        .ok()
}

/// The user's login name, or else the number.
pub(super) fn user_name(uid: u32) -> String {
    let mut entry = std::mem::MaybeUninit::<libc::passwd>::uninit();
    let (mut strings, mut found) = (vec![0; 16 << 10], std::ptr::null_mut());
    // SAFETY: all pointers are valid for the call, and the length is the buffer's. If `found` is
    // not null it points to `entry`, whose name is then a C string within `strings`.
    let name = unsafe {
        let (buffer, len) = (strings.as_mut_ptr(), strings.len());
        libc::getpwuid_r(uid, entry.as_mut_ptr(), buffer, len, &mut found);
        found.as_ref().map(|entry| CStr::from_ptr(entry.pw_name))
    };
    name.map_or_else(|| uid.to_string(), |name| name.to_string_lossy().into())
}
