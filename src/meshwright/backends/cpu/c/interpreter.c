#include <time.h>

#include "interpreter.h"

INLINE double seconds(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC_COARSE, &now);
    return now.tv_sec + 1e-9 * now.tv_nsec;
}

/* Runs up to `end`, or to the first instruction that is not done. It pauses so that Python can handle
 * signals. */
int mw_run(const Instruction *code, Machine *machine, int64_t end) {
    for (const double pause = seconds() + 0.1; machine->position < end; machine->position++) {
        if (seconds() > pause) return PAUSED;
        const int status = code[machine->position].run(&code[machine->position], machine);
        if (status != DONE) return status;
        machine->is_resumed = machine->progress = 0;
    }
    return DONE;
}

int in_parallel(int64_t threads, int64_t count, Task task, const void *job) {
    int64_t status = DONE;
    if (threads == 1 || count == 1) {
        EACH(i, count) status = most(status, task(job, i, count));
        return status;
    }
#pragma omp parallel for num_threads(threads) schedule(dynamic) reduction(max : status)
    EACH(i, count) status = most(status, task(job, i, count));
    return status;
}
