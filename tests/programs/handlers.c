/* A library that installs signal handlers. */
#include <pthread.h>
#include <signal.h>
#include <stdlib.h>
#include <unistd.h>

volatile sig_atomic_t calls;

static void count(int number) { (void)number; calls++; }

static void install(int number, int flags) {
    struct sigaction action = {.sa_handler = count, .sa_flags = flags};
    sigaction(number, &action, NULL);
}

/* The calls of LLVM's RegisterHandlers, in its order and with its flags. */
void as_llvm(void) {
    const int numbers[] = {SIGHUP, SIGINT,  SIGTERM, SIGUSR2, SIGILL, SIGTRAP, SIGABRT,
                           SIGFPE, SIGBUS, SIGSEGV, SIGQUIT, SIGSYS, SIGXCPU, SIGXFSZ};
    for (size_t i = 0; i < sizeof numbers / sizeof *numbers; i++)
        install(numbers[i], SA_NODEFER | SA_RESETHAND | SA_ONSTACK);
    install(SIGUSR1, SA_ONSTACK);
}

void by_sigaction(void) {
    install(SIGUSR1, SA_RESTART);
    install(SIGUSR2, SA_RESTART);
}

void by_signal(void) {
    signal(SIGUSR1, count);
    signal(SIGUSR2, count);
}

static struct sigaction saved;

void install_and_save(void) {
    struct sigaction action = {.sa_handler = count};
    sigaction(SIGUSR1, &action, &saved);
}

void put_back(void) { sigaction(SIGUSR1, &saved, NULL); }

static void rearm(int number) {
    signal(number, rearm);
    calls++;
}

static void *allocate(void *stop) {
    while (!*(volatile int *)stop) {
        void *volatile block = malloc(5000);
        free(block);
    }
    return NULL;
}

/* The handler installs itself again while its thread is inside malloc. */
void rearm_under_malloc(void) {
    int stop = 0;
    pthread_t thread;
    signal(SIGUSR1, rearm);
    pthread_create(&thread, NULL, allocate, &stop);
    for (int sent = 1; sent <= 100; sent++) {
        pthread_kill(thread, SIGUSR1);
        while (calls < sent) usleep(50);
    }
    stop = 1;
    pthread_join(thread, NULL);
}
