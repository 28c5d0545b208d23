//! All tuning of the C library's allocator, which decides how soon freed memory leaves the process.

/// Called once by the program, before it starts a thread. The library leaves its host's allocator
/// as it is.
pub(crate) fn tune_allocator() {
    #[cfg(target_env = "gnu")]
    {
        let cores = std::thread::available_parallelism().map_or(1, usize::from);
        // SAFETY: `mallopt` takes no pointers, and no other thread is running yet.
        unsafe {
            // By default glibc maps and unmaps every chunk-sized block, and each faults in afresh.
            libc::mallopt(libc::M_MMAP_THRESHOLD, 4 << 20);
            libc::mallopt(libc::M_TRIM_THRESHOLD, 8 << 20);
            // Each arena keeps freed memory of its own, which no budget sees.
            // A number that the user has given to glibc stays.
            if std::env::var_os("MALLOC_ARENA_MAX").is_none() {
                libc::mallopt(libc::M_ARENA_MAX, (2 * cores).min(16) as i32);
            }
        }
    }
}

/// Returns freed memory to the kernel. It takes milliseconds, so it is for the end of a large job,
/// and never for a codec.
pub(crate) fn release_free_memory() {
    #[cfg(target_env = "gnu")]
    // SAFETY: `malloc_trim` takes no pointers, and locks each arena that it looks at.
    unsafe {
        libc::malloc_trim(0);
    }
}
