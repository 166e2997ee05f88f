/* Calls the driver without having linked or loaded it. */
#include <stdio.h>

__attribute__((weak)) int cuInit(unsigned);

int main(void) {
    printf("%d %d\n", cuInit(0), cuInit(0));
    return 0;
}
