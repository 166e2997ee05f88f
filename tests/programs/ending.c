/* Ends with status 7 at the end of its input or on SIGTERM. On the way out it waits for a thread
 * that calls CUDA, and prints what a copy and a context's release returned, and the byte it read. */
#include <pthread.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

int cuInit(unsigned), cuDevicePrimaryCtxRetain(void **, int), cuCtxSetCurrent(void *);
int cuMemAlloc_v2(uint64_t *, size_t), cuDevicePrimaryCtxRelease_v2(int), cuCtxSynchronize(void);
int cuMemcpyHtoD_v2(uint64_t, void *, size_t), cuMemcpyDtoH_v2(void *, uint64_t, size_t);

static void *context;
static uint64_t address;
static pthread_t worker;
static atomic_int stop;

static void *work(void *unused) {
    cuCtxSetCurrent(context);
    while (!stop) cuCtxSynchronize(), usleep(1000);
    return NULL;
}

static void clean_up(void) {
    char byte = 0;
    stop = 1;
    pthread_join(worker, NULL);
    int copied = cuMemcpyDtoH_v2(&byte, address, 1);
    printf("%d %d %d\n", copied, cuDevicePrimaryCtxRelease_v2(0), byte);
}

static void on_term(int signal) { close(0); }

int main(void) {
    char byte = 42;
    sigset_t all, before;
    if (cuInit(0) || cuDevicePrimaryCtxRetain(&context, 0) || cuCtxSetCurrent(context) ||
        cuMemAlloc_v2(&address, 4 << 20) || cuMemcpyHtoD_v2(address, &byte, 1))
        return 1;
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &before);
    pthread_create(&worker, NULL, work, NULL);
    pthread_sigmask(SIG_SETMASK, &before, NULL);
    atexit(clean_up);
    signal(SIGTERM, on_term);
    puts("ready"), fflush(stdout);
    while (read(0, &byte, 1) > 0) {}
    return 7;
}
