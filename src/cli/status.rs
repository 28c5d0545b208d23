//! `slicefs status`.

use std::path::PathBuf;
use std::process::ExitCode;

use indicatif::HumanBytes;
use serde_json::{Value, json};

use super::output::{print, print_lines};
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
}

pub(super) fn run(args: Args) -> Result<ExitCode> {
    if let Some(mountpoint) = args.mountpoint {
        let mounted = super::control::find(&mountpoint)?;
        let status = ask(&mounted)?;
        if args.json {
            print(format_args!("{:#}", json!(status)))
        } else {
            print_lines(explain(&mounted, &status))
        }?;
        return Ok(ExitCode::SUCCESS);
    }
    let mut mounts = table::all()?;
    mounts.retain(|mounted| mounted.owner == rustix::process::geteuid().as_raw());
    if args.json {
        let describe = |mounted: &Mounted| {
            let alive = !control::is_dead(mounted);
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
    Ok(ExitCode::SUCCESS)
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
            let notes = [
                Some(access(&status).to_owned()),
                (status.pending_bytes > 0)
                    .then(|| format!("{} pending", HumanBytes(status.pending_bytes))),
                (!status.rejected.is_empty())
                    .then(|| format!("{} rejected", status.rejected.len())),
                (!status.errors.is_empty()).then(|| "has errors".to_owned()),
            ];
            notes.into_iter().flatten().collect::<Vec<_>>().join(", ")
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
            "{} of writes in the journal; `slicefs sync` publishes them now",
            HumanBytes(bytes)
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
    for (heading, messages) in [
        (
            "rejected: correct each file and save it again under its name, which clears its report",
            &status.rejected,
        ),
        ("errors:   the most recent last", &status.errors),
    ] {
        lines.extend((!messages.is_empty()).then(|| heading.to_owned()));
        lines.extend(messages.iter().map(|message| format!("  {message}")));
    }
    lines
}
