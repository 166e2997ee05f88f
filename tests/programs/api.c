/* Goes through gpuckpt.h, and prints each reply. */
#include <assert.h>
#include <gpuckpt.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

int cuInit(unsigned), cuDevicePrimaryCtxRetain(void **, int), cuCtxSetCurrent(void *);
int cuMemAlloc_v2(uint64_t *, size_t), cuMemcpyHtoD_v2(uint64_t, const void *, size_t);
int cuMemcpyDtoH_v2(void *, uint64_t, size_t);

static char *reply;

static void show(int result, int expected) {
    assert(result == expected);
    puts(reply);
    free(reply);
}

int main(void) {
    struct gpuckpt_options options = {.flags = GPUCKPT_FLAG_DISCARD | GPUCKPT_FLAG_KEEP_CONTEXT};
    uint64_t memory, mark;
    void *context;
    char bytes[6];

    show(gpuckpt_status(0, &reply), GPUCKPT_FAILED);
    assert(!cuInit(0) && !cuDevicePrimaryCtxRetain(&context, 0) && !cuCtxSetCurrent(context));
    assert(!cuMemAlloc_v2(&memory, 4 << 20) && !cuMemcpyHtoD_v2(memory, "abcdef", 6));
    assert(gpuckpt_mark_discardable(memory + 1, 3, &mark, NULL) == GPUCKPT_DONE);
    show(gpuckpt_suspend(0, &options, &reply), GPUCKPT_DONE);
    show(gpuckpt_resume(0, &options, &reply), GPUCKPT_FAILED);
    show(gpuckpt_resume(0, NULL, &reply), GPUCKPT_DONE);
    assert(!cuMemcpyDtoH_v2(bytes, memory, 6) && !memcmp(bytes, "a\0\0\0ef", 6));
    gpuckpt_lift_mark(mark);
    show(gpuckpt_status(0, &reply), GPUCKPT_DONE);
}
