/* Preloaded into slicefs, this makes lock files behave as on a network file system.
 *
 * LOCKS=none   Byte-range locks fail with ENOSYS, as on Lustre without -o flock.
 * LOCKS=stale  The first lock on a lock file that has content comes too late: its writer has just
 *              renamed it over the chunk. The old name then leads to that file once more, as it does
 *              through the caches of NFS, whether it is opened or looked at.
 * LOCKS_LOG    A file that grows by one byte for each attempt to lock a lock file that has content.
 */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#define NEXT(name) ((__typeof__(&name))dlsym(RTLD_NEXT, #name))

static const char suffix[] = ".__lock";
static char stale_name[PATH_MAX], chunk[PATH_MAX];

static int mode_is(const char *mode) {
    const char *chosen = getenv("LOCKS");
    return chosen && strcmp(chosen, mode) == 0;
}

static const char *through_cache(const char *path) {
    if (!stale_name[0] || strcmp(path, stale_name) != 0) return path;
    stale_name[0] = 0;
    return chunk;
}

/* Gives the error that the attempt is to fail with, or 0. */
static int before_locking(int descriptor) {
    if (mode_is("none")) return ENOSYS;
    char link[64], path[PATH_MAX] = "";
    snprintf(link, sizeof link, "/proc/self/fd/%d", descriptor);
    ssize_t stem = readlink(link, path, sizeof path - 1) - (ssize_t)strlen(suffix);
    if (stem <= 0 || strcmp(path + stem, suffix) != 0) return 0;

    struct stat status;
    if (fstat(descriptor, &status) != 0 || status.st_size == 0) return 0;
    FILE *log = getenv("LOCKS_LOG") ? fopen(getenv("LOCKS_LOG"), "a") : NULL;
    if (log) {
        fputc('.', log);
        fclose(log);
    }
    if (mode_is("stale") && !chunk[0]) {
        memcpy(chunk, path, stem);
        rename(path, chunk);
        strcpy(stale_name, path);
    }
    return 0;
}

int fcntl(int descriptor, int command, ...) {
    va_list rest;
    va_start(rest, command);
    void *argument = va_arg(rest, void *);
    va_end(rest);
    int error = command == F_OFD_SETLK ? before_locking(descriptor) : 0;
    if (error) {
        errno = error;
        return -1;
    }
    return NEXT(fcntl)(descriptor, command, argument);
}

int open64(const char *path, int flags, ...) {
    va_list rest;
    va_start(rest, flags);
    mode_t mode = va_arg(rest, mode_t);
    va_end(rest);
    return NEXT(open64)(flags & O_CREAT ? path : through_cache(path), flags, mode);
}

int statx(int folder, const char *path, int flags, unsigned mask, struct statx *status) {
    return NEXT(statx)(folder, through_cache(path), flags, mask, status);
}
