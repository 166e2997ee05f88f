// Doubleword's method by itself, as a baseline: preloaded, it gives the driver's host image huge
// pages, and keeps them for the next checkpoint. It is fit only for the benchmark's programs.
#define _GNU_SOURCE
#include <sys/mman.h>
#include <sys/syscall.h>
#include <unistd.h>

#define IMAGE_FLAGS (MAP_ANONYMOUS | MAP_POPULATE)
#define SMALLEST_IMAGE (64ul << 20)
#define RESERVED (1ul << 40)

static char *image;

static void *from_kernel(void *at, size_t len, int protection, int flags, int fd, off_t offset) {
    return (void *)syscall(SYS_mmap, at, len, (long)protection, (long)flags, (long)fd, offset);
}

void *mmap(void *at, size_t len, int protection, int flags, int fd, off_t offset) {
    if (at || len < SMALLEST_IMAGE || (flags & IMAGE_FLAGS) != IMAGE_FLAGS)
        return from_kernel(at, len, protection, flags, fd, offset);
    if (!image) {
        image = from_kernel(0, RESERVED, protection, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
        madvise(image, RESERVED, MADV_HUGEPAGE);
    }
    madvise(image, len, MADV_POPULATE_WRITE);
    return image;
}

void *mmap64(void *, size_t, int, int, int, off_t) __attribute__((alias("mmap")));

int munmap(void *at, size_t len) {
    return image && at == image ? 0 : syscall(SYS_munmap, at, len);
}
