//! The log: standard error, or a file that is kept to a bounded size.

use std::fs::{self, File, OpenOptions};
use std::io::Write;
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};

use log::{Level, LevelFilter, Metadata, Record};
use parking_lot::Mutex;

use crate::error::{IoContext, Result, printable};
use crate::volume::StateDir;

/// A full log is renamed to `NAME.1`, so two files of this size are the most there is.
const LONGEST: u64 = 4 << 20;
/// Of a longer mount point, only the end goes into the name of its log.
const LONGEST_NAME: usize = 200;
/// Mount points come and go, so their logs must not stay for ever.
const KEPT_FOR: Duration = Duration::from_secs(30 * 24 * 3600);

struct Targets {
    /// Opened for each line, so that it may be rotated or deleted at any time.
    file: Option<PathBuf>,
    to_stderr: bool,
    omits_errors: bool,
}

struct Logger(Mutex<Targets>);

static LOGGER: Logger = Logger(Mutex::new(Targets {
    file: None,
    to_stderr: true,
    omits_errors: false,
}));

/// Logs warnings to standard error, or whatever `SLICEFS_LOG` asks for.
pub(super) fn start() {
    let level = std::env::var("SLICEFS_LOG")
        .ok()
        .and_then(|level| level.parse().ok());
    log::set_max_level(level.unwrap_or(LevelFilter::Warn));
    let _ = log::set_logger(&LOGGER);
}

/// For commands that end with their first error, and print it themselves.
pub(super) fn omit_errors() {
    LOGGER.0.lock().omits_errors = true;
}

/// For commands whose own output has every error and warning.
pub(super) fn silence() {
    if log::max_level() == LevelFilter::Warn {
        log::set_max_level(LevelFilter::Off);
    }
}

/// Logs to the file that the user chose as well.
pub(super) fn use_file(path: &Path) -> Result<()> {
    let subject = format!("the log file {}", path.display());
    let path = std::path::absolute(path).at(&subject)?;
    open(&path).at(&subject)?;
    LOGGER.0.lock().file = Some(path);
    Ok(())
}

/// Logs to `logs/<mount point, with - for />.log` in the state directory as well.
pub(super) fn use_usual_file(state: &StateDir, mountpoint: &Path) -> Result<()> {
    let folder = state.folder("logs")?;
    delete_old_logs(&folder)?;
    // A dead mount is in the way of `canonicalize`.
    let mountpoint = mountpoint
        .canonicalize()
        .or_else(|_| std::path::absolute(mountpoint))
        .at(mountpoint.display())?;
    let name = mountpoint.to_string_lossy();
    let name = name.trim_matches('/').replace('/', "-");
    let start = name.ceil_char_boundary(name.len().saturating_sub(LONGEST_NAME));
    LOGGER.0.lock().file = Some(folder.join(format!("{}.log", &name[start..])));
    Ok(())
}

fn delete_old_logs(folder: &Path) -> Result<()> {
    for entry in fs::read_dir(folder).at(folder.display())?.flatten() {
        let name = entry.file_name().to_string_lossy().into_owned();
        if (name.ends_with(".log") || name.ends_with(".log.1"))
            && let Ok(modified) = entry.metadata().and_then(|metadata| metadata.modified())
            && modified.elapsed().is_ok_and(|age| age > KEPT_FOR)
        {
            let _ = fs::remove_file(entry.path());
        }
    }
    Ok(())
}

/// From now on, a log that has a file goes only there.
pub(super) fn leave_stderr() {
    let mut targets = LOGGER.0.lock();
    targets.to_stderr = targets.file.is_none();
}

/// Keeps in the log file, if there is one, what is also being printed.
pub(super) fn keep(message: &str) {
    if let Some(path) = &LOGGER.0.lock().file {
        let _ = append(path, Level::Error, message);
    }
}

fn open(path: &Path) -> std::io::Result<File> {
    OpenOptions::new()
        .append(true)
        .create(true)
        .mode(0o600)
        .open(path)
}

fn append(path: &Path, level: Level, message: &str) -> std::io::Result<()> {
    let line = format!(
        "{} {level} {}\n",
        humantime::format_rfc3339_seconds(SystemTime::now()),
        printable(message)
    );
    let mut file = open(path)?;
    if file.metadata()?.len() + line.len() as u64 > LONGEST {
        let real = path.canonicalize()?;
        // In a folder such as /var/log, the file may be ours and the folder not.
        fs::rename(&real, real.with_added_extension("1")).or_else(|_| file.set_len(0))?;
        file = open(path)?;
    }
    file.write_all(line.as_bytes())
}

/// Unmounting ends the requests that are under way, such as the RELEASE of the last file. `fuser`
/// logs it as an error when their replies then find nobody waiting.
fn is_late_reply(message: &str) -> bool {
    let cause = std::io::Error::from_raw_os_error(libc::ENOENT);
    message == format!("Failed to send FUSE reply: {cause}")
}

impl log::Log for Logger {
    fn enabled(&self, metadata: &Metadata) -> bool {
        // Other crates warn of what is normal here, and may log requests with their secrets.
        match metadata.target() {
            // It also returns the error that it logs, and we print that with a remedy.
            "fuser::mnt" => false,
            target => {
                target.starts_with("slicefs")
                    || (target.starts_with("fuser") && metadata.level() == Level::Error)
            }
        }
    }

    fn log(&self, record: &Record) {
        if !self.enabled(record.metadata()) {
            return;
        }
        let (message, targets) = (record.args().to_string(), self.0.lock());
        if is_late_reply(&message) || (targets.omits_errors && record.level() == Level::Error) {
            return;
        }
        if targets.to_stderr {
            super::output::complain(&message);
        }
        if let Some(path) = &targets.file {
            let _ = append(path, record.level(), &message);
        }
    }

    fn flush(&self) {}
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_log_keeps_its_latest_lines_in_two_bounded_files() {
        let folder = tempfile::tempdir().unwrap();
        let (path, filler) = (folder.path().join("mnt.log"), "x".repeat(100_000));
        for number in 0..100 {
            append(&path, Level::Error, &format!("{filler} {number}")).unwrap();
        }
        let logs = ["mnt.log.1", "mnt.log"]
            .map(|name| fs::read_to_string(folder.path().join(name)).unwrap());
        assert!(logs.iter().all(|log| log.len() as u64 <= LONGEST));
        assert_eq!(fs::read_dir(folder.path()).unwrap().count(), 2);
        let numbers: Vec<u32> = logs
            .concat()
            .lines()
            .map(|line| line.rsplit(' ').next().unwrap().parse().unwrap())
            .collect();
        assert_eq!(numbers, (41..100).collect::<Vec<_>>());
    }
}
