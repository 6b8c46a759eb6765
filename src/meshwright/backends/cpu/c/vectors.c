/* The slow ways into and out of a vector, for the end of a row and for rows with gaps. */

#include "vectors.h"

int mw_has_float16(void) { return HAS_FLOAT16; }

INLINE void move(char *to, int64_t to_step, const char *from, int64_t from_step, int64_t n, int64_t bytes) {
    if (bytes == 4) EACH(i, n) memcpy(to + 4 * i * to_step, from + 4 * i * from_step, 4);
    else if (bytes == 2) EACH(i, n) memcpy(to + 2 * i * to_step, from + 2 * i * from_step, 2);
    else EACH(i, n) to[i * to_step] = from[i * from_step];
}

Floats gather(const void *data, int64_t dtype, int64_t i, int64_t step, int64_t n) {
    Floats dense = {0};
    if (n > 0)
        move((char *)&dense, 1, (const char *)data + i * width(dtype), step, least(n, LANES), width(dtype));
    return load(&dense, dtype, 0);
}

void scatter(void *data, int64_t dtype, int64_t i, int64_t step, int64_t n, Floats x) {
    Floats dense;
    if (dtype == INT8) *(Bytes *)&dense = low_bytes((Words)x);
    else store(&dense, dtype, 0, x);
    move((char *)data + i * width(dtype), step, (const char *)&dense, 1, least(n, LANES), width(dtype));
}
