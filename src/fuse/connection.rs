//! What is agreed with the kernel when a mount starts.

use std::io;

use fuser::{InitFlags, KernelConfig};

use super::Options;

/// The kernel reads ahead for all files in one queue of this length. It is long so that the files
/// of a stalled dataset do not fill it.
const MOST_IN_BACKGROUND: u16 = 512;

/// How many threads read the kernel's requests. Each keeps a buffer as large as its largest write.
pub(super) fn kernel_threads(options: &Options) -> usize {
    (2 * options.tree.settings.threads).clamp(8, 16)
}

/// What the kernel has turned out to support.
pub(super) struct Agreed {
    /// A file that is open for direct I/O can be mapped, as it can from Linux 6.6.
    pub(super) maps_direct_files: bool,
}

pub(super) fn negotiate(config: &mut KernelConfig) -> io::Result<Agreed> {
    // Without this, `O_TRUNC` arrives as a truncation that no handle is the saver of.
    config
        .add_capabilities(InitFlags::FUSE_ATOMIC_O_TRUNC)
        .map_err(|_| io::ErrorKind::Unsupported)?;
    for optional in [
        InitFlags::FUSE_AUTO_INVAL_DATA,
        InitFlags::FUSE_DO_READDIRPLUS,
        InitFlags::FUSE_PARALLEL_DIROPS,
        // Or the kernel asks for an extended attribute before every write.
        InitFlags::FUSE_HANDLE_KILLPRIV_V2,
    ] {
        let _ = config.add_capabilities(optional);
    }
    let _ = config.set_max_write(1 << 20);
    let _ = config.set_max_background(MOST_IN_BACKGROUND);
    let mapping = config.add_capabilities(InitFlags::FUSE_DIRECT_IO_ALLOW_MMAP);
    Ok(Agreed {
        maps_direct_files: mapping.is_ok(),
    })
}
