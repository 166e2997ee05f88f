// Preloaded: makes one write, sync or rename fail as on a full disk, or kills the process there.
#define _GNU_SOURCE
#include <errno.h>
#include <signal.h>
#include <stdatomic.h>
#include <string.h>
#include <sys/syscall.h>
#include <unistd.h>

static char target[16];
static atomic_int countdown;
static int is_fatal;

void strike(const char *call, int nth, int kills) {
    strncpy(target, call, sizeof target - 1);
    is_fatal = kills;
    countdown = nth;
}

static int is_struck(const char *call) {
    if (strcmp(call, target) || --countdown) return 0;
    if (is_fatal) raise(SIGKILL);
    errno = ENOSPC;
    return 1;
}

ssize_t pwrite64(int fd, const void *bytes, size_t len, off64_t offset) {
    return is_struck("pwrite64") ? -1 : syscall(SYS_pwrite64, fd, bytes, len, offset);
}

int fsync(int fd) { return is_struck("fsync") ? -1 : syscall(SYS_fsync, fd); }

int rename(const char *from, const char *to) {
    return is_struck("rename") ? -1 : syscall(SYS_rename, from, to);
}
