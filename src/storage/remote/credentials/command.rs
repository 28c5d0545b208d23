//! Runs a program that prints credentials.

use std::fs::File;
use std::io::{self, ErrorKind};
use std::os::unix::fs::FileExt;
use std::path::Path;
use std::process::{Child, Command, ExitStatus, Stdio};
use std::time::{Duration, Instant};

use rustix::fs::{MemfdFlags, memfd_create};

use crate::error::{IoContext, Result, error, fail};

const TIME_LIMIT: Duration = Duration::from_secs(120);
const OUTPUT_BYTES: u64 = 1 << 16;

/// What the program prints. Messages give its name and its last complaint, but neither its
/// arguments nor its output, which may be secret.
pub(super) async fn output_of(words: Vec<String>, directory: &'static Path) -> Result<Vec<u8>> {
    let task = tokio::task::spawn_blocking(move || run(&words, directory));
    task.await.at("running a command")?
}

fn run(words: &[String], directory: &Path) -> Result<Vec<u8>> {
    let Some((program, arguments)) = words.split_first() else {
        fail!(Invalid, "the command is empty; correct the profile");
    };
    // Unlike a pipe, a file in memory never fills, and no child of the program can keep us waiting.
    let in_memory = || memfd_create("output", MemfdFlags::CLOEXEC).map(File::from);
    let output = in_memory().at(program)?;
    let complaints = in_memory().at(program)?;
    let mut command = Command::new(program);
    command
        .args(arguments)
        .stdin(Stdio::null())
        .stdout(output.try_clone().at(program)?)
        .stderr(complaints.try_clone().at(program)?);
    if directory.is_dir() {
        command.current_dir(directory);
    }
    let mut child = match command.spawn() {
        Err(cause) if cause.kind() == ErrorKind::NotFound => fail!(
            Io,
            "`{program}` is needed and was not found; install it, or add its folder to PATH"
        ),
        spawned => spawned.at(program)?,
    };
    let status = wait(&mut child).at(program)?.ok_or_else(|| {
        error!(
            Io,
            "`{program}` did not finish in {} s; run it by hand to log in",
            TIME_LIMIT.as_secs()
        )
    })?;
    if !status.success() {
        let complaints = start_of(&complaints).at(program)?;
        let complaints = String::from_utf8_lossy(&complaints);
        let words: Vec<&str> = complaints.split_whitespace().collect();
        let last_words = words[words.len().saturating_sub(40)..].join(" ");
        fail!(
            Io,
            "`{program}` failed ({status}): {last_words}; log in again"
        );
    }
    start_of(&output).at(program)
}

/// `None` if the child had to be killed.
fn wait(child: &mut Child) -> io::Result<Option<ExitStatus>> {
    let started = Instant::now();
    while started.elapsed() < TIME_LIMIT {
        if let Some(status) = child.try_wait()? {
            return Ok(Some(status));
        }
        std::thread::sleep(Duration::from_millis(10));
    }
    child.kill()?;
    child.wait()?;
    Ok(None)
}

fn start_of(file: &File) -> io::Result<Vec<u8>> {
    let mut bytes = vec![0; file.metadata()?.len().min(OUTPUT_BYTES) as usize];
    file.read_exact_at(&mut bytes, 0)?;
    Ok(bytes)
}
