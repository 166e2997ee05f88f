/* A plugin that looks up its own functions, which only its own scope holds. */
#define _GNU_SOURCE
#include <dlfcn.h>

int cudnnCreate(void) { return 41; }
int cuPluginOwn(void) { return 42; }

int call(const char *name) {
    int (*function)(void) = dlsym(RTLD_DEFAULT, name);
    return function ? function() : -1;
}
