/* Allocates by each route to the driver, prints the addresses, and waits for input. */
#define _GNU_SOURCE
#include <assert.h>
#include <dlfcn.h>
#include <stdint.h>
#include <stdio.h>

typedef int (*Allocate)(uint64_t *, size_t);
typedef int (*Lookup)(const char *, void *, int, uint64_t, int *);

int cuInit(unsigned);
int cuDevicePrimaryCtxRetain(void **, int);
int cuCtxSetCurrent(void *);
int cuMemAlloc_v2(uint64_t *, size_t);
int cuGetProcAddress(const char *, void *, int, uint64_t);
int cuGetProcAddress_v2(const char *, void *, int, uint64_t, int *);

int main(void) {
    void *context, *driver = dlopen("libcuda.so.1", RTLD_NOW | RTLD_LOCAL);
    Allocate routes[7] = {cuMemAlloc_v2};
    Lookup lookup;

    dlerror();
    routes[1] = dlsym(driver, "cuMemAlloc_v2");
    routes[2] = dlsym(RTLD_DEFAULT, "cuMemAlloc_v2");
    routes[3] = dlsym(RTLD_NEXT, "cuMemAlloc_v2");
    assert(!dlerror());
    assert(!dlsym(driver, "cuNoSuchFunction") && dlerror());
    assert(!cuGetProcAddress("cuMemAlloc", &routes[4], 11030, 0));
    assert(!cuGetProcAddress_v2("cuMemAlloc", &routes[5], 12000, 0, NULL));
    /* As the CUDA runtime does it. */
    assert(!cuGetProcAddress_v2("cuGetProcAddress", &lookup, 12000, 0, NULL));
    assert(!lookup("cuMemAlloc", &routes[6], 12000, 2, NULL));
    void *missing = &missing;
    assert(!lookup("cuNoSuchFunction", &missing, 12000, 0, NULL) && !missing);

    assert(!cuInit(0) && !cuDevicePrimaryCtxRetain(&context, 0) && !cuCtxSetCurrent(context));
    for (int i = 0; i < 7; i++) {
        uint64_t address;
        assert(routes[i] == routes[0]);
        assert(!routes[i](&address, 4 << 20));
        printf("%lu ", address);
    }
    puts("");
    fflush(stdout);
    return getchar() == EOF;
}
