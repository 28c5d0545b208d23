//! What `/proc` says about the thread that sent a request.

use fuser::Request;
use libc::{SIGHUP, SIGINT, SIGKILL, SIGQUIT, SIGTERM};

/// A thread's id. It is 0 for one in a PID namespace that the daemon cannot see into.
#[derive(Clone, Copy)]
pub(super) struct Caller(u32);

impl Caller {
    pub(super) fn of(request: &Request) -> Self {
        Self(request.pid())
    }

    fn read(self, name: &str) -> Option<String> {
        let bytes = std::fs::read(format!("/proc/{}/{name}", self.0)).ok()?;
        Some(String::from_utf8_lossy(&bytes).into_owned())
    }

    /// Requests name a thread, and any thread of a process may close what another opened.
    pub(super) fn process(self) -> u32 {
        let status = self.read("status").unwrap_or_default();
        field(&status, "Tgid:")
            .and_then(|id| id.parse().ok())
            .unwrap_or(self.0)
    }

    pub(super) fn program(self) -> String {
        self.read("comm").unwrap_or_default()
    }

    /// Whether a signal that asks it to end, such as Ctrl-C, is waiting for it. Any signal that is
    /// fatal shows as a waiting SIGKILL. `None` if the thread cannot be seen.
    pub(super) fn is_told_to_end(self) -> Option<bool> {
        let status = self.read("status")?;
        let signals = |name| u64::from_str_radix(field(&status, name)?, 16).ok();
        let waiting = (signals("SigPnd:")? | signals("ShdPnd:")?) & !signals("SigBlk:")?;
        let ending = [SIGHUP, SIGINT, SIGQUIT, SIGKILL, SIGTERM];
        Some(ending.iter().any(|signal| waiting >> (signal - 1) & 1 == 1))
    }
}

fn field<'a>(status: &'a str, name: &str) -> Option<&'a str> {
    let value = status.lines().find_map(|line| line.strip_prefix(name))?;
    Some(value.trim())
}
