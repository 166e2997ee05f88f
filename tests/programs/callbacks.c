/* Registers C callbacks, and suspends itself twice: the second time the callback refuses. */
#include "../../include/gpuckpt.h"
#include <dlfcn.h>
#include <stdio.h>

int cuInit(unsigned flags);
#define FIND(name) __typeof__(gpuckpt_##name) *name = dlsym(NULL, "gpuckpt_" #name)

static int before(void *data, struct gpuckpt_suspension *suspension) {
    int turn = ++*(int *)data;
    printf("before %u %d\n", suspension->flags, suspension->timeout_ms > 4000);
    snprintf(suspension->message, sizeof suspension->message, "turn %d", turn);
    return turn == 2;
}

static void after(void *data) { printf("after %d\n", *(int *)data); }

int main(void) {
    FIND(add_callbacks); FIND(remove_callbacks); FIND(suspend); FIND(resume);
    int turn = 0;
    uint64_t id;
    char *reply;
    struct gpuckpt_callbacks callbacks = {"counter", before, after, &turn};
    struct gpuckpt_options options = {.flags = GPUCKPT_FLAG_DISCARD, .timeout_ms = 5000};
    if (add_callbacks(NULL, &id, NULL) != GPUCKPT_FAILED) return 1;
    if (add_callbacks(&callbacks, &id, NULL) || cuInit(0)) return 2;
    if (suspend(0, &options, NULL) || resume(0, NULL, NULL)) return 3;
    if (suspend(0, &options, &reply) != GPUCKPT_FAILED) return 4;
    puts(reply);
    return remove_callbacks(id, NULL) || suspend(0, &options, NULL) || resume(0, NULL, NULL);
}
