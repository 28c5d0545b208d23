//! `slicefs status`.

use std::path::PathBuf;
use std::process::ExitCode;

use indicatif::HumanBytes;
use serde_json::{Value, json};

use super::output::{print, print_lines};
use super::prometheus;
use crate::error::Result;
use crate::fuse::control::{self, Request};
use crate::fuse::table::{self, Mounted};
use crate::tree::Status;

/// Show a mount's cache, pending writes, rejected files and errors
#[derive(clap::Args)]
#[command(after_help = "Example:\n  slicefs status\n  slicefs status mnt --json")]
pub(super) struct Args {
    /// Where the store is mounted [default: list your mounts]
    mountpoint: Option<PathBuf>,
    /// Print JSON for scripts
    #[arg(long)]
    json: bool,
    /// Print the numbers for a Prometheus node exporter's text file
    #[arg(long, conflicts_with = "json")]
    prometheus: bool,
}

pub(super) fn run(args: Args) -> Result<ExitCode> {
    let mounts = match &args.mountpoint {
        Some(mountpoint) => vec![super::control::find(mountpoint)?],
        None => own_mounts()?,
    };
    if args.prometheus {
        let mut answers = Vec::new();
        for mounted in mounts {
            let status = ask(&mounted).ok().map(|status| json!(status));
            answers.push((mounted, status));
        }
        print(prometheus::render(&answers).trim_end())?;
    } else if args.mountpoint.is_none() {
        list(&mounts, args.json)?;
    } else if args.json {
        print(format_args!("{:#}", json!(ask(&mounts[0])?)))?;
    } else {
        print_lines(explain(&mounts[0], &ask(&mounts[0])?))?;
    }
    Ok(ExitCode::SUCCESS)
}

fn own_mounts() -> Result<Vec<Mounted>> {
    let mut mounts = table::all()?;
    mounts.retain(|mounted| mounted.owner == rustix::process::geteuid().as_raw());
    Ok(mounts)
}

fn list(mounts: &[Mounted], as_json: bool) -> Result<()> {
    if as_json {
        let describe = |mounted: &Mounted| {
            // Asking the mount itself makes it busy for a moment, which would fail an `umount`.
            let alive = ask(mounted).is_ok() || !control::is_dead(mounted);
            json!({"mountpoint": mounted.path.to_string_lossy(), "source": mounted.source, "alive": alive})
        };
        print(format_args!(
            "{:#}",
            mounts.iter().map(describe).collect::<Value>()
        ))?;
    } else if mounts.is_empty() {
        print("You have no slicefs mounts.")?;
    } else {
        print_lines(mounts.iter().map(summarize))?;
    }
    Ok(())
}

fn ask(mounted: &Mounted) -> Result<Status> {
    Ok(control::ask(mounted, Request::Status, &mut |_| ())?.status)
}

fn access(status: &Status) -> &'static str {
    if status.writable {
        "writable"
    } else {
        "read-only"
    }
}

fn summarize(mounted: &Mounted) -> String {
    let notes = match ask(mounted) {
        Ok(status) => {
            let mut notes = access(&status).to_owned();
            if status.pending_bytes > 0 {
                notes += &format!(", {} pending", HumanBytes(status.pending_bytes));
            }
            if !status.rejected.is_empty() {
                notes += &format!(", {} rejected", status.rejected.len());
            }
            if !status.errors.is_empty() {
                notes += ", has errors";
            }
            notes
        }
        Err(_) if control::is_dead(mounted) => "its daemon has died; mount it again".to_owned(),
        Err(_) => "its daemon cannot be reached from here".to_owned(),
    };
    format!("{} on {} ({notes})", mounted.source, mounted.path.display())
}

fn explain(mounted: &Mounted, status: &Status) -> Vec<String> {
    let mut cache = format!(
        "{} of {}",
        HumanBytes(status.cache_bytes),
        HumanBytes(status.cache_limit)
    );
    match status.cache_hits + status.cache_misses {
        0 => cache += ", nothing read yet",
        reads => {
            cache += &format!(
                ", hit rate {:.1}%",
                100.0 * status.cache_hits as f64 / reads as f64
            )
        }
    }
    if status.spill_bytes > 0 {
        cache += &format!(", {} spilled to disk", HumanBytes(status.spill_bytes));
    }
    let pending = match status.pending_bytes {
        0 => "nothing".to_owned(),
        bytes => format!(
            "{} of writes in the journal, the oldest for {:.0} s; `slicefs sync` publishes them now",
            HumanBytes(bytes),
            status.oldest_pending_seconds.unwrap_or(0.0)
        ),
    };
    let mut lines = vec![
        format!(
            "{} on {} ({}, process {})",
            status.source,
            mounted.path.display(),
            access(status),
            status.pid
        ),
        format!("cache:    {cache}"),
        format!(
            "chunks:   {} decoded, {} encoded",
            status.chunks_decoded, status.chunks_encoded
        ),
        format!("pending:  {pending}"),
    ];
    if status.open_files > 0 || status.bytes_served > 0 {
        let (open, served) = (status.open_files, HumanBytes(status.bytes_served));
        lines.push(format!("files:    {open} open, {served} served"));
    }
    let mut rejected = Vec::new();
    for (number, message) in status.rejected.iter().enumerate() {
        // A daemon of an earlier release gives only the message.
        rejected.push(match status.refusals.get(number) {
            Some(refusal) => format!("{message} (by {} at {})", refusal.user, refusal.time),
            None => message.clone(),
        });
    }
    for (heading, messages) in [
        (
            "rejected: correct each file and save it again under its name, which clears its report",
            &rejected,
        ),
        ("errors:   the most recent last", &status.errors),
    ] {
        if !messages.is_empty() {
            lines.push(heading.to_owned());
        }
        for message in messages {
            lines.push(format!("  {message}"));
        }
    }
    lines
}
