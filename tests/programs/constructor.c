/* A library whose constructor calls the driver, and so does that under the loader's lock. */
#include <stdint.h>
#include <stddef.h>

int cuMemAlloc_v2(uint64_t *, size_t);

int result = -1;

__attribute__((constructor)) static void allocate(void) {
    uint64_t address;
    result = cuMemAlloc_v2(&address, 2 << 20);
}
