/* A preloaded library that finds the next getppid. A lookup for the wrong caller finds itself. */
#define _GNU_SOURCE
#include <dlfcn.h>

int getppid(void) {
    int (*next)(void) = dlsym(RTLD_NEXT, "getppid");
    return next == getppid ? -1 : next() + 1000000;
}
