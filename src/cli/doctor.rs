//! `slicefs doctor`: checks what a mount needs, and gives a remedy for whatever is amiss.
//!
//! It leaves nothing behind. Where only trying can tell, it makes a scratch file or a scratch mount
//! and removes it.

mod file_system;
mod folders;
mod mounting;
mod source;

use std::fmt::Display;
use std::path::PathBuf;
use std::process::ExitCode;

use serde::Serialize;
use serde_json::json;

use super::output::{print, print_lines};
use super::units::parse_size;
use crate::error::{Error, Result};
use crate::volume::Settings;

/// Check that this machine can mount, and that a store can be reached and suits the cache
#[derive(clap::Args)]
#[command(after_help = "Example:\n  slicefs doctor scan.zarr --rw")]
pub(super) struct Args {
    /// A path or URL to check as well
    source: Option<String>,
    /// Also check that SOURCE can be written, with a scratch file that is then removed
    #[arg(long, requires = "source")]
    rw: bool,
    /// The cache size that you mean to mount with
    #[arg(long, value_name = "SIZE", value_parser = parse_size)]
    cache_size: Option<u64>,
    /// The disk size that you mean to mount with
    #[arg(long, value_name = "SIZE", value_parser = parse_size)]
    disk_size: Option<u64>,
    /// The state directory that you mean to mount with
    #[arg(long, value_name = "DIR")]
    state_dir: Option<PathBuf>,
    /// The spill folder that you mean to mount with
    #[arg(long, value_name = "DIR")]
    spill_dir: Option<PathBuf>,
    /// Print JSON for scripts
    #[arg(long)]
    json: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
enum Level {
    Ok,
    /// A mount works, but is slower or less safe than it could be.
    Warning,
    /// Mounting, reading or saving would fail.
    Problem,
}

/// The outcome of one check. All but those that are `Ok` have a remedy.
#[derive(Debug, Serialize)]
struct Finding {
    level: Level,
    subject: String,
    message: String,
    remedy: Option<String>,
}

/// The findings so far, in the order of the checks.
#[derive(Default)]
struct Report(Vec<Finding>);

impl Report {
    fn add(&mut self, level: Level, subject: &str, message: impl Display, remedy: Option<&str>) {
        self.0.push(Finding {
            level,
            subject: subject.to_owned(),
            message: message.to_string(),
            remedy: remedy.map(str::to_owned),
        });
    }

    fn ok(&mut self, subject: &str, message: impl Display) {
        self.add(Level::Ok, subject, message, None);
    }

    fn warning(&mut self, subject: &str, message: impl Display, remedy: &str) {
        self.add(Level::Warning, subject, message, Some(remedy));
    }

    fn problem(&mut self, subject: &str, message: impl Display, remedy: &str) {
        self.add(Level::Problem, subject, message, Some(remedy));
    }

    /// A problem in the words of an error, which gives its own remedy after a semicolon.
    /// `usual_remedy` is for one that does not.
    fn failure(&mut self, subject: &str, error: impl Display, usual_remedy: &str) {
        let text = error.to_string();
        let (cause, remedy) = text.split_once("; ").unwrap_or((&text, usual_remedy));
        self.problem(subject, cause, remedy);
    }

    fn has_problems(&self) -> bool {
        self.0.iter().any(|finding| finding.level == Level::Problem)
    }

    fn lines(&self) -> Vec<String> {
        let mut lines = Vec::new();
        for finding in &self.0 {
            let level = match finding.level {
                Level::Ok => "ok",
                Level::Warning => "warning",
                Level::Problem => "PROBLEM",
            };
            lines.push(format!(
                "{level:<8} {}: {}",
                finding.subject, finding.message
            ));
            if let Some(remedy) = &finding.remedy {
                lines.push(format!("{:<8} What to do: {remedy}", ""));
            }
        }
        lines
    }
}

pub(super) fn run(args: Args) -> Result<ExitCode> {
    super::logging::silence();
    let usual = Settings::default();
    let spill_dir = args.spill_dir.as_ref().unwrap_or(&usual.spill_dir);
    let settings = Settings {
        cache_bytes: args.cache_size.unwrap_or(usual.cache_bytes),
        disk_bytes: args.disk_size.unwrap_or(usual.disk_bytes),
        spill_dir: std::path::absolute(spill_dir)
            .map_err(|cause| Error::io("--spill-dir", cause))?,
        ..usual
    };

    let mut report = Report::default();
    mounting::check(&mut report);
    folders::check_state(&mut report, args.state_dir.as_deref(), settings.disk_bytes);
    let spill_room = folders::check_spill(&mut report, &settings);
    if let Some(text) = &args.source {
        let room = source::Room {
            cache_bytes: settings.cache_bytes,
            spill_bytes: spill_room.min(settings.disk_bytes),
        };
        source::check(&mut report, text, args.rw, room);
    }

    if args.json {
        print(format_args!("{:#}", json!({"findings": report.0})))?;
    } else {
        print_lines(report.lines())?;
    }
    Ok(ExitCode::from(u8::from(report.has_problems())))
}
