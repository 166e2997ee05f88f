/* Suspends and resumes a CUDA process. Link with "$(gpuckpt lib-path)", ahead of any CUDA library,
 * or find these names with dlsym(RTLD_DEFAULT, ...) in a program that `gpuckpt run` has started.
 *
 * Every call is thread-safe. One that returns int gives a gpuckpt_result. Unless `reply` is NULL, it
 * also gets the JSON that the command would print, a status or an error, which the caller must free().
 * A `pid` of 0 is the calling process, and `options` may be NULL.
 */
#ifndef GPUCKPT_H
#define GPUCKPT_H

#include <stddef.h>
#include <stdint.h>
#include <sys/types.h>

#ifdef __cplusplus
extern "C" {
#endif

enum gpuckpt_result {
    GPUCKPT_DONE = 0,
    GPUCKPT_FAILED = 1, /* The process is unharmed. What was to be discarded may be zeros. */
    GPUCKPT_HARMED = 3
};

/* For gpuckpt_suspend. */
enum gpuckpt_flag {
    GPUCKPT_FLAG_KEEP_CONTEXT = 1,   /* As --keep-context. */
    GPUCKPT_FLAG_DISCARD = 2,        /* As --discard. */
    GPUCKPT_FLAG_WAKE = 4,           /* As --wake. */
    GPUCKPT_FLAG_WAKE_FOR_CALLER = 8 /* Wake if the calling thread itself needs the GPU. */
};

/* All zeros is the default. */
struct gpuckpt_options {
    uint32_t flags;
    uint32_t timeout_ms; /* As --timeout. */
    uint32_t wait_ms;    /* For a resume, as --wait. */
    const char *folder;  /* As --to for a suspend, and as --from for a resume. */
    /* For a process that suspends itself. From then on it is called on each thread that is about to
     * wait for the GPU, and must not block or call CUDA. If it returns non-zero, because the thread
     * holds a lock that the resume would need, the process wakes. */
    int (*is_in_the_way)(void);
    uint64_t reserved[4];
};

int gpuckpt_suspend(pid_t pid, const struct gpuckpt_options *options, char **reply);
int gpuckpt_resume(pid_t pid, const struct gpuckpt_options *options, char **reply);
int gpuckpt_status(pid_t pid, char **reply);

/* Lets a suspend that discards drop these bytes of device memory, which then come back as zeros.
 * The mark ends when it is lifted, or when the driver frees or unmaps any of the bytes. Lift it
 * before they go back to a caching allocator. */
int gpuckpt_mark_discardable(uint64_t address, size_t size, uint64_t *mark, char **reply);
void gpuckpt_lift_mark(uint64_t mark);

/* What a callback is told about a suspend, and where it answers. */
struct gpuckpt_suspension {
    uint32_t flags;      /* GPUCKPT_FLAG_KEEP_CONTEXT, GPUCKPT_FLAG_DISCARD and GPUCKPT_FLAG_WAKE. */
    uint32_t timeout_ms; /* How long the callback has. */
    char message[504];   /* Empty. It may be set to why the callback fails, or to a note for the user. */
};

/* Any member may be NULL. The callbacks run on a thread of the library's with no current context, beside
 * the application's threads, and may call CUDA. They must not throw. */
struct gpuckpt_callbacks {
    const char *name; /* For messages. It is copied. */
    /* Called before a running process is suspended, whoever asks. If it returns non-zero, or not in
     * time, the suspend fails and the process runs on. */
    int (*before_suspend)(void *data, struct gpuckpt_suspension *suspension);
    /* Called once for each before_suspend that has returned 0: after the resume, or after the suspend
     * has failed. */
    void (*after_resume)(void *data);
    void *data;
    /* Called right before after_resume, in a copy that has been started from a snapshot. */
    void (*after_restore)(void *data);
    uint64_t reserved[3];
};

/* This works before CUDA has started too. `id` may be NULL. */
int gpuckpt_add_callbacks(const struct gpuckpt_callbacks *callbacks, uint64_t *id, char **reply);
/* No callback starts afterwards. It waits for one that is running, unless a callback calls it, and fails
 * if that takes longer than GPUCKPT_TIMEOUT. */
int gpuckpt_remove_callbacks(uint64_t id, char **reply);

#ifdef __cplusplus
}
#endif

#endif
