/* Prints the median nanoseconds that cuMemAlloc and cuMemFree of SIZE bytes take together, beside a
 * small allocation that stays. Usage: allocation_overhead SIZE */
#include <assert.h>
#include <dlfcn.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <time.h>

enum { ROUNDS = 2001 };

static double now(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec * 1e9 + time.tv_nsec;
}

static int ascending(const void *left, const void *right) {
    double difference = *(const double *)left - *(const double *)right;
    return (difference > 0) - (difference < 0);
}

int main(int argc, char **argv) {
    size_t size = argc == 2 ? atol(argv[1]) : 0;
    void *driver = dlopen("libcuda.so.1", RTLD_NOW), *context;
    assert(driver && size);
    int (*init)(unsigned) = dlsym(driver, "cuInit");
    int (*retain)(void **, int) = dlsym(driver, "cuDevicePrimaryCtxRetain");
    int (*set_current)(void *) = dlsym(driver, "cuCtxSetCurrent");
    int (*allocate)(uint64_t *, size_t) = dlsym(driver, "cuMemAlloc_v2");
    int (*release)(uint64_t) = dlsym(driver, "cuMemFree_v2");
    uint64_t address;
    assert(!init(0) && !retain(&context, 0) && !set_current(context) && !allocate(&address, 256));

    static double nanoseconds[ROUNDS];
    for (int round = 0; round < ROUNDS; round++) {
        double start = now();
        assert(!allocate(&address, size) && !release(address));
        nanoseconds[round] = now() - start;
    }
    qsort(nanoseconds, ROUNDS, sizeof *nanoseconds, ascending);
    printf("%f\n", nanoseconds[ROUNDS / 2]);
    return 0;
}
