/* An all-reduce in the dtype `number`. It follows distributed/shm.py, so a peer may do its part in Python. */

#include <semaphore.h>

#include "interpreter.h"

typedef struct {
    sem_t *outgoing, *incoming;
    int64_t *headers[2];
    char *slots[2];
} Peer;

typedef struct Mailbox {
    int64_t turn, heard, size, index, spins;
    Peer *peers;
} Mailbox;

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
INSTRUCTION(all_reduce) {
    Mailbox *mailbox = it->mailbox;
    const int64_t dtype = it->number, n = count(it->in[0]), label = n * width(dtype), turn = mailbox->turn;
    const Peer *own = &mailbox->peers[mailbox->index];
    EACH(i, n) put(own->slots[turn], dtype, i, floats(it->in[0])[i]);
    *own->headers[turn] = label;
    EACH(i, mailbox->size) if (i != mailbox->index) sem_post(mailbox->peers[i].outgoing);
    mailbox->heard = 0;
    EACH(i, mailbox->size) if (i != mailbox->index) {
        const Peer *peer = &mailbox->peers[i];
        if (!arrives(peer->incoming, mailbox->spins)) return WAITING;
        if (*peer->headers[turn] != label) {
            sem_post(peer->incoming);
            return WAITING;
        }
        mailbox->heard++;
    }
    mailbox->turn ^= 1;
    return DONE;
}

INSTRUCTION(add_slots) {
    const Mailbox *mailbox = it->mailbox;
    const int64_t dtype = it->number, n = count(it->out);
    float *out = floats(it->out);
    EACH(rank, mailbox->size) {
        const char *slot = mailbox->peers[rank].slots[mailbox->turn ^ 1];
        if (rank) EACH(i, n) out[i] += get(slot, dtype, i);
        else EACH(i, n) out[i] = get(slot, dtype, i);
    }
    return DONE;
}
