/* A library that is loaded with RTLD_DEEPBIND, and reaches the driver in each way. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <stddef.h>

typedef unsigned long long Address;
typedef int Allocate(Address *, size_t);
Allocate cuMemAlloc_v2;
int cuMemFree_v2(Address), cuGetProcAddress_v2(const char *, Allocate **, int, Address, int *);

static Allocate *ways[4] = {cuMemAlloc_v2};

__attribute__((constructor)) static void look_up(void) {
    void *driver = dlopen("libcuda.so.1", RTLD_NOW);
    ways[1] = dlsym(driver, "cuMemAlloc_v2");
    cuGetProcAddress_v2("cuMemAlloc", &ways[2], 12000, 0, NULL);
    /* As the static CUDA runtime does. */
    __typeof__(cuGetProcAddress_v2) *find = dlsym(driver, "cuGetProcAddress_v2");
    find("cuMemAlloc", &ways[3], 12000, 0, NULL);
}

Address allocate(int way) {
    Address address = 0;
    ways[way](&address, 4 << 20);
    return address;
}

int release(Address address) { return cuMemFree_v2(address); }

/* The C library has this name too, and the flag must still give this one. */
int getppid(void) { return -7; }
int own_getppid(void) { return getppid(); }
