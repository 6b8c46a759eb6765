#include "tape.h"

/* Runs from `*position` to `end`, or to the first instruction that is not done. */
int mw_play(const Instruction *tape, int64_t *position, int64_t end, int threads) {
    for (; *position < end; ++*position) {
        const int status = tape[*position].run(&tape[*position], threads);
        if (status != DONE) return status;
    }
    return DONE;
}
