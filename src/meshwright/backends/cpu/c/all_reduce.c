/* An all-reduce of dense floats. It follows distributed/shm.py, so a peer may do its part in Python. */

#include <semaphore.h>

#include "interpreter.h"

typedef struct {
    sem_t *outgoing, *incoming;
    int64_t *headers[2];
    float *slots[2];
} Peer;

typedef struct Mailbox {
    int64_t turn, heard, size, index, spins, slot_bytes;
    Peer *peers;
} Mailbox;

enum { MOST_FETCHED = 1 << 19, LINES_AT_ONCE = 16 };

/* A rank that has to wait fetches the weights of its next products into its caches. */
typedef struct {
    Tensor *const *weights; /* up to a null */
    int64_t offset, fetched;
} Waiting;

INLINE void pass_time(Waiting *waiting) {
    const Tensor *weight = *waiting->weights;
    if (!weight || waiting->fetched >= MOST_FETCHED) {
        relax();
        return;
    }
    EACH(i, LINES_AT_ONCE) __builtin_prefetch(weight->data + waiting->offset + i * LINE, 0, 2);
    waiting->fetched += LINES_AT_ONCE * LINE;
    if ((waiting->offset += LINES_AT_ONCE * LINE) < count(weight) * width(weight->dtype)) return;
    waiting->weights++;
    waiting->offset = 0;
}

INLINE int arrives(sem_t *semaphore, int64_t spins, Waiting *waiting) {
    EACH(spin, 16 * spins + 1) { /* a try takes a fraction of the time that it takes in Python */
        if (!sem_trywait(semaphore)) return 1;
        pass_time(waiting);
    }
    return 0;
}

/* Python takes over from the first peer that is late, or in another collective. */
static int barrier(Mailbox *mailbox, int64_t label, Waiting waiting) {
    const int64_t turn = mailbox->turn;
    *mailbox->peers[mailbox->index].headers[turn] = label;
    EACH(i, mailbox->size) if (i != mailbox->index) sem_post(mailbox->peers[i].outgoing);
    mailbox->heard = 0;
    EACH(i, mailbox->size) if (i != mailbox->index) {
        const Peer *peer = &mailbox->peers[i];
        if (!arrives(peer->incoming, mailbox->spins, &waiting)) return WAITING;
        if (*peer->headers[turn] != label) {
            sem_post(peer->incoming);
            return WAITING;
        }
        mailbox->heard++;
    }
    mailbox->turn ^= 1;
    return DONE;
}

/* In the order of the ranks. This rank's `own` term is read where it was made, which the peers have not
 * touched. */
static void add_slots(const Mailbox *mailbox, float *out, const float *own, int64_t n) {
    const float *sum = NULL;
    EACH(rank, mailbox->size) {
        const float *term = rank == mailbox->index ? own : mailbox->peers[rank].slots[mailbox->turn ^ 1];
        if (sum) {
#pragma omp simd
            EACH(i, n) out[i] = sum[i] + term[i];
        }
        sum = sum ? out : term;
    }
}

/* Of the first input. The others are the weights that come next. */
INSTRUCTION(all_reduce) {
    Mailbox *mailbox = it->mailbox;
    const int64_t all = count(it->out);
    do { /* a round for each slot's worth */
        const int64_t n = least(mailbox->slot_bytes / sizeof(float), all - machine->progress);
        const float *own = floats(it->in[0]) + machine->progress;
        if (!machine->is_resumed) {
            memcpy(mailbox->peers[mailbox->index].slots[mailbox->turn], own, n * sizeof(float));
            if (barrier(mailbox, all * sizeof(float), (Waiting){it->in + 1}) == WAITING) return WAITING;
        }
        machine->is_resumed = 0;
        add_slots(mailbox, floats(it->out) + machine->progress, own, n);
        machine->progress += n;
    } while (machine->progress < all);
    return DONE;
}
