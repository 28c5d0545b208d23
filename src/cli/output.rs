//! Printing that survives a closed pipe, and progress bars.

use std::fmt::Display;
use std::io::{self, Write};
use std::path::Path;
use std::process::ExitCode;

use indicatif::{ProgressBar, ProgressStyle};

use crate::error::{Error, Result, printable};

/// Returns false once the reader has gone away, which is no failure.
pub(super) fn write(bytes: &[u8]) -> Result<bool> {
    let mut out = io::stdout().lock();
    match out.write_all(bytes).and_then(|()| out.flush()) {
        Err(cause) if cause.kind() == io::ErrorKind::BrokenPipe => Ok(false),
        outcome => outcome
            .map(|()| true)
            .map_err(|cause| Error::io("standard output", cause)),
    }
}

/// Prints a line, as [`write`] does.
pub(super) fn print(text: impl Display) -> Result<bool> {
    write(format!("{text}\n").as_bytes())
}

/// Prints lines that may hold text from a store.
pub(super) fn print_lines(lines: impl IntoIterator<Item = String>) -> Result<bool> {
    let mut text = String::new();
    for line in lines {
        text += &printable(&line);
        text.push('\n');
    }
    write(text.as_bytes())
}

/// A path as it is typed in a shell.
pub(super) fn quoted(path: &Path) -> String {
    let text = path.to_string_lossy();
    // Only a zero byte cannot be quoted, and no path has one.
    shlex::try_quote(&text).unwrap_or_default().into_owned()
}

pub(super) fn complain(message: impl Display) {
    // One write, so that the lines of parallel jobs stay whole.
    let _ = io::stderr()
        .write_all(format!("slicefs: {}\n", printable(&message.to_string())).as_bytes());
}

/// Prints each failure, and gives the exit status for them.
pub(super) fn conclude(failures: &[impl Display]) -> ExitCode {
    for failure in failures {
        complain(failure);
    }
    if failures.is_empty() {
        ExitCode::SUCCESS
    } else {
        ExitCode::FAILURE
    }
}

/// Shows on a terminal how publishing gets on, given the objects that are left.
pub(super) fn publishing_progress() -> impl Fn(u64) {
    let style =
        ProgressStyle::with_template("publishing {wide_bar} {pos}/{len} objects, {eta} left");
    let bar =
        ProgressBar::new(0).with_style(style.unwrap_or_else(|_| ProgressStyle::default_bar()));
    move |left| {
        let total = bar.length().unwrap_or(0).max(left);
        bar.set_length(total);
        bar.set_position(total - left);
    }
}
