#include "interpreter.h"

/* Runs from `*position` to `end`, or to the first instruction that is not done. */
int mw_run(const Instruction *code, int64_t *position, int64_t end, int threads) {
    for (; *position < end; ++*position) {
        const int status = code[*position].run(&code[*position], threads);
        if (status != DONE) return status;
    }
    return DONE;
}
