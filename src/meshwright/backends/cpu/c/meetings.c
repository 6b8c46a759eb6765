/* An all-reduce in the dtype `number`. It follows runtime/segment.py, so a peer may do its part in Python. */

#include <semaphore.h>

#include "tape.h"

typedef struct {
    sem_t *outgoing, *incoming;
    int64_t *headers[2];
    char *slots[2];
} Peer;

typedef struct Board {
    int64_t turn, heard, size, index, spins;
    Peer *peers;
} Board;

INLINE int arrives(sem_t *semaphore, int64_t spins) {
    EACH(spin, 16 * spins + 1) { /* a try takes a fraction of the time that it takes in Python */
        if (!sem_trywait(semaphore)) return 1;
#if defined(__x86_64__)
        __builtin_ia32_pause();
#endif
    }
    return 0;
}

/* Python takes over from the first peer that is late, or in another collective. */
INSTRUCTION(meet) {
    Board *board = it->board;
    const int64_t dtype = it->number, n = count(it->in[0]), label = n * width(dtype), turn = board->turn;
    const Peer *own = &board->peers[board->index];
    EACH(i, n) put(own->slots[turn], dtype, i, floats(it->in[0])[i]);
    *own->headers[turn] = label;
    EACH(i, board->size) if (i != board->index) sem_post(board->peers[i].outgoing);
    board->heard = 0;
    EACH(i, board->size) if (i != board->index) {
        const Peer *peer = &board->peers[i];
        if (!arrives(peer->incoming, board->spins)) return WAITING;
        if (*peer->headers[turn] != label) {
            sem_post(peer->incoming);
            return WAITING;
        }
        board->heard++;
    }
    board->turn ^= 1;
    return DONE;
}

INSTRUCTION(add_slots) {
    const Board *board = it->board;
    const int64_t dtype = it->number, n = count(it->out);
    float *out = floats(it->out);
    EACH(rank, board->size) {
        const char *slot = board->peers[rank].slots[board->turn ^ 1];
        if (rank) EACH(i, n) out[i] += get(slot, dtype, i);
        else EACH(i, n) out[i] = get(slot, dtype, i);
    }
    return DONE;
}
