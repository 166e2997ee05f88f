/* Preloaded after libgpuckpt.so, it stands for a host that is short of memory.
 *
 * A file under $FAKE_ROOT hides the real one. `fail_in` counts down with each large mapping and each
 * of gpuckpt's threads, and the one that takes it to 0 fails. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <errno.h>
#include <fcntl.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <unistd.h>

_Atomic int fail_in;

static int fails(void) {
    if (fail_in <= 0 || --fail_in != 0) return 0;
    errno = ENOMEM;
    return 1;
}

void *mmap(void *at, size_t len, int protection, int flags, int fd, off_t offset) {
    if (len >= 2 << 20 && flags == (MAP_PRIVATE | MAP_ANONYMOUS) && fails()) return MAP_FAILED;
    return (void *)syscall(SYS_mmap, at, len, (long)protection, (long)flags, (long)fd, offset);
}

void *mremap(void *at, size_t old, size_t len, int flags, ...) {
    return fails() ? MAP_FAILED : (void *)syscall(SYS_mremap, at, old, len, (long)flags);
}

int pthread_create(pthread_t *thread, const pthread_attr_t *how, void *(*run)(void *), void *data) {
    Dl_info info;
    if (fail_in > 0 && dladdr(run, &info) && strstr(info.dli_fname, "libgpuckpt") && fails())
        return EAGAIN;
    __typeof__(pthread_create) *next = dlsym(RTLD_NEXT, "pthread_create");
    return next(thread, how, run, data);
}

int open64(const char *path, int flags, ...) {
    char fake[4096];
    snprintf(fake, sizeof fake, "%s%s", getenv("FAKE_ROOT") ?: "/nowhere", path);
    return syscall(SYS_openat, AT_FDCWD, access(fake, F_OK) ? path : fake, flags, 0666);
}
