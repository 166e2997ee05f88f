/* Prints the nanoseconds that a driver call takes on each of THREADS threads: one call that only
 * passes the gate, then one that has a hook too. Usage: call_overhead THREADS */
#define _GNU_SOURCE
#include <assert.h>
#include <dlfcn.h>
#include <pthread.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <time.h>

enum { CALLS = 200000, MAX_THREADS = 64 };

static int (*set_current)(void *), (*get_current)(void **);
static int (*upload)(uint64_t, const void *, size_t, void *);
static void *context;
static uint64_t address;
static pthread_barrier_t together;

static double now(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec * 1e9 + time.tv_nsec;
}

static void *measure(void *output) {
    double *nanoseconds = output;
    void *current;
    assert(!set_current(context));
    for (int hooked = 0; hooked < 2; hooked++) {
        pthread_barrier_wait(&together);
        double start = now();
        for (int i = 0; i < CALLS; i++)
            assert(!(hooked ? upload(address, &current, 0, NULL) : get_current(&current)));
        nanoseconds[hooked] = (now() - start) / CALLS;
    }
    return NULL;
}

int main(int argc, char **argv) {
    int count = argc == 2 ? atoi(argv[1]) : 0;
    void *driver = dlopen("libcuda.so.1", RTLD_NOW);
    assert(driver && count > 0 && count <= MAX_THREADS);
    int (*init)(unsigned) = dlsym(driver, "cuInit");
    int (*retain)(void **, int) = dlsym(driver, "cuDevicePrimaryCtxRetain");
    int (*allocate)(uint64_t *, size_t) = dlsym(driver, "cuMemAlloc_v2");
    set_current = dlsym(driver, "cuCtxSetCurrent");
    get_current = dlsym(driver, "cuCtxGetCurrent");
    upload = dlsym(driver, "cuMemcpyHtoDAsync_v2");
    assert(!init(0) && !retain(&context, 0) && !set_current(context) && !allocate(&address, 4 << 20));

    pthread_barrier_init(&together, NULL, count);
    for (int round = 0; round < 9; round++) {
        pthread_t threads[MAX_THREADS];
        double nanoseconds[MAX_THREADS][2], mean[2] = {0, 0};
        for (int i = 0; i < count; i++)
            assert(!pthread_create(&threads[i], NULL, measure, nanoseconds[i]));
        for (int i = 0; i < count; i++) {
            pthread_join(threads[i], NULL);
            mean[0] += nanoseconds[i][0] / count;
            mean[1] += nanoseconds[i][1] / count;
        }
        printf("%f %f\n", mean[0], mean[1]);
    }
    return 0;
}
