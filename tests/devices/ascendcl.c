/* Stands in for libascendcl.so: two devices whose memory is the host's, and a real thread for each stream.
 *
 * ACL_FAULT, read at every call, holds faults separated by commas, each for every device or with @N for one:
 *   NAME=CODE   that function fails          NAME=hang, NAME=crash   it never returns, or aborts
 *   task=CODE   queued copies fail           corrupt                 copies to the host flip a bit
 *   stale       a read repeats old text      mute                    failures leave no message
 *   none        there are no devices         old-idle                an idle poll gives 100036
 * The standin_* functions are for tests to look inside. -DOLD leaves out the optional symbols.
 */
#define _GNU_SOURCE
#include <pthread.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>
#include <unistd.h>

enum { DEVICES = 2, STREAMS = 32, EVENTS = 64, BLOCKS = 256, TEXT = 4096 };
typedef void (*Callback)(void *);
typedef struct { int used; long recorded, reached; double at; } Event;
typedef struct Task {
    enum { COPY, CALL, RECORD, WAIT } type;
    void *to; const void *from; size_t count; int kind;
    Callback function; void *argument; int taken, done;
    Event *event; long turn;
    struct Task *next;
} Task;
typedef struct { int used, device, stop, error; pthread_t worker; uint64_t server; Task *head, *tail; } Stream;
typedef struct { char *start; size_t size; int on_device; } Block;

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static pthread_cond_t changed = PTHREAD_COND_INITIALIZER;
static int initialised, held, visible[DEVICES], count_visible, contexts[DEVICES];
static int inits, finalizes, polls, last_timeout, messages;
static Stream streams[STREAMS];
static Event events[EVENTS];
static Block blocks[BLOCKS];
static __thread int current = -1, in_callback;
static __thread char unread[TEXT], recent[2 * TEXT];

static const char *fault_on(const char *name, int device) {
    const char *at = getenv("ACL_FAULT");
    for (size_t length = strlen(name); at; at = strchr(at, ','), at += at != NULL) {
        if (strncmp(at, name, length) || (at[length] && !strchr("=@,", at[length]))) continue;
        const char *only = at + strcspn(at, "@,");
        if (*only != '@' || (device >= 0 && atoi(only + 1) == visible[device])) return at + length + (at[length] == '=');
    }
    return NULL;
}
static const char *fault(const char *name) { return fault_on(name, current); }

void standin_leave_message(const char *text) { strncat(unread, text, TEXT - strlen(unread) - 1); }

static int fail(const char *call, int code) {
    char text[200];
    int number = __atomic_add_fetch(&messages, 1, __ATOMIC_RELAXED);
    snprintf(text, sizeof text, "EE9999: [PID: %d] message %d: %s failed\n", getpid(), number, call);
    if (!fault("mute")) standin_leave_message(text);
    return code;
}

static int injected(const char *call, int device) {
    const char *how = fault_on(call, device);
    if (how && !strncmp(how, "crash", 5)) abort();
    while (how && !strncmp(how, "hang", 4)) sleep(1);
    return how ? atoi(how) : 0;
}

static void unlock(int *unused) { pthread_cond_broadcast(&changed); pthread_mutex_unlock(&lock); }
#define LOCKED __attribute__((cleanup(unlock))) int guard = pthread_mutex_lock(&lock)
#define REFUSE(condition, code) do { if (condition) return fail(__func__, code); } while (0)
#define ENTER(device) int code = injected(__func__, device); REFUSE(code, code); LOCKED
#define IN_CONTEXT ENTER(current); REFUSE(current < 0, 107002); REFUSE(in_callback, 107000)
#define ON(s) IN_CONTEXT; Stream *s = handle; REFUSE(!s || !s->used, 107017); REFUSE(s->device != current, 107003)

static double now(void) {
    struct timespec time;
    clock_gettime(CLOCK_REALTIME, &time);
    return time.tv_sec + time.tv_nsec / 1e9;
}

/* Whether there was still time to wait. */
static int wait_until(double deadline) {
    struct timespec time = {(time_t)deadline, (long)((deadline - (time_t)deadline) * 1e9)};
    return pthread_cond_timedwait(&changed, &lock, &time) == 0;
}
static double after(int32_t milliseconds) { return now() + (milliseconds < 0 ? 1e6 : milliseconds / 1e3); }

const char *aclGetRecentErrMsg(void) {
    char old[TEXT] = "";
    if (fault("stale")) strncat(old, recent, TEXT - 1);
    snprintf(recent, sizeof recent, "%s%s", unread, old);
    unread[0] = 0;
    return recent[0] ? recent : NULL;
}

int aclInit(const char *config) {
    ENTER(-1);
    inits++;
    REFUSE(initialised, 100002);
    printf("[INFO] the runtime logs to stdout");
    fflush(stdout);
    const char *mask = getenv("ASCEND_RT_VISIBLE_DEVICES");
    count_visible = 0;
    for (int id = 0; !mask && id < DEVICES; id++) visible[count_visible++] = id;
    for (char *end; mask && *mask >= '0' && *mask <= '9'; mask = *end == ',' ? end + 1 : NULL) {
        int id = strtol(mask, &end, 10);
        if (id >= DEVICES) break;
        if (count_visible && id <= visible[count_visible - 1]) { count_visible = 0; break; }
        visible[count_visible++] = id;
    }
    initialised = 1;
    return 0;
}

int aclFinalize(void) { ENTER(-1); finalizes++; REFUSE(!initialised, 100037); return initialised = 0; }

const char *aclrtGetSocName(void) { return !initialised ? NULL : getenv("ACL_SOC") ?: "Ascend910B3"; }

int aclrtGetDeviceCount(uint32_t *count) {
    ENTER(-1);
    REFUSE(!count_visible, 207004);
    *count = fault("none") ? 0 : count_visible;
    return 0;
}

int aclrtSetDevice(int32_t id) {
    REFUSE(!initialised, 100001);
    REFUSE(id < 0 || id >= count_visible, 107001);
    ENTER(id);
    contexts[current = id]++;
    return 0;
}

int aclrtResetDevice(int32_t id) {
    ENTER(current);
    REFUSE(id < 0 || id >= count_visible || !contexts[id], 107001);
    if (--contexts[id] == 0 && current == id) current = -1;
    return 0;
}

int aclrtGetDevice(int32_t *id) { REFUSE(current < 0, 107002); *id = current; return 0; }
int aclrtGetCurrentContext(void **context) { REFUSE(current < 0, 107002); *context = contexts + current; return 0; }
int aclrtSetCurrentContext(void *context) {
    REFUSE(!context || !*(int *)context, 107002);
    current = (int *)context - contexts;
    return 0;
}

int aclrtGetMemInfo(int attribute, size_t *free, size_t *total) {
    IN_CONTEXT;
    *free = *total = attribute == 1 ? (size_t)(60 + visible[current]) << 30 : 0;
    for (Block *b = blocks; b < blocks + BLOCKS && *total; b++) *free -= b->start && b->on_device ? b->size : 0;
    return 0;
}

static int allocate(void **pointer, size_t size, int on_device) {
    Block *b = blocks;
    while (b < blocks + BLOCKS && b->start) b++;
    REFUSE(size == 0, 100000);
    REFUSE(b == blocks + BLOCKS || size >> 32 || posix_memalign(pointer, 64, size), 207001);
    *b = (Block){memset(*pointer, 0xAB, size), size, on_device};
    return 0;
}

static int release(void *pointer, int on_device) {
    for (Block *b = blocks; b < blocks + BLOCKS; b++)
        if (pointer && b->start == pointer && b->on_device == on_device) { free(b->start); b->start = NULL; return 0; }
    return fail(__func__, 107000);
}

int aclrtMalloc(void **pointer, size_t size, int policy) { IN_CONTEXT; return allocate(pointer, size, 1); }
int aclrtMallocHost(void **pointer, size_t size) { IN_CONTEXT; return allocate(pointer, size, 0); }
int aclrtFree(void *pointer) { IN_CONTEXT; return release(pointer, 1); }
int aclrtFreeHost(void *pointer) { IN_CONTEXT; return release(pointer, 0); }

/* Memory that was not allocated here is taken to be where the caller says. */
static int misplaced(const char *start, size_t count, int on_device) {
    for (Block *b = blocks; b < blocks + BLOCKS; b++)
        if (b->start && start >= b->start && start < b->start + b->size)
            return b->on_device != on_device || start + count > b->start + b->size;
    return 0;
}
#define CHECK_COPY REFUSE(!to || !from || count > room || misplaced(to, count, kind & 1) || misplaced(from, count, kind >> 1 & 1), 100000)

static void copy(void *to, const void *from, size_t count, int kind, int device) {
    memcpy(to, from, count);
    if (kind == 2 && count && fault_on("corrupt", device)) ((char *)to)[count / 2] ^= 4;
}

int aclrtMemcpy(void *to, size_t room, const void *from, size_t count, int kind) {
    IN_CONTEXT; CHECK_COPY;
    copy(to, from, count, kind, current);
    return 0;
}

static int blocked(Stream *s, Task *t) {
    if (s->error && !t->taken) return 0; /* a stream that has failed drops its work, callbacks included */
    return held || (t->type == CALL && !t->done) || (t->type == WAIT && t->event->reached < t->turn);
}

static void *work(void *handle) {
    Stream *s = handle;
    LOCKED;
    while (!s->stop) {
        Task *t = s->head;
        if (!t || blocked(s, t)) { pthread_cond_wait(&changed, &lock); continue; }
        if (t->type == COPY && !s->error && !(s->error = injected("task", s->device))) {
            pthread_mutex_unlock(&lock);
            usleep(200); /* so that a caller who does not wait is caught */
            copy(t->to, t->from, t->count, t->kind, s->device);
            pthread_mutex_lock(&lock);
        }
        if (t->type == RECORD) t->event->reached = t->turn, t->event->at = now();
        s->head = t->next;
        free(t);
        pthread_cond_broadcast(&changed);
    }
    return NULL;
}

static int enqueue(Stream *s, Task task) {
    Task *t = memcpy(malloc(sizeof task), &task, sizeof task);
    s->tail = *(s->head ? &s->tail->next : &s->head) = t;
    return 0;
}

int aclrtCreateStream(void **handle) {
    IN_CONTEXT;
    Stream *s = streams;
    while (s < streams + STREAMS && s->used) s++;
    REFUSE(s == streams + STREAMS, 207008);
    *s = (Stream){.used = 1, .device = current};
    *handle = s;
    return pthread_create(&s->worker, NULL, work, s);
}

int aclrtDestroyStream(void *handle) {
    ON(s);
    REFUSE(s->server, 148051);
    while (s->head) pthread_cond_wait(&changed, &lock);
    s->stop = 1;
    unlock(NULL);
    pthread_join(s->worker, NULL);
    pthread_mutex_lock(&lock);
    return s->used = 0;
}

static int drain(const char *call, Stream *s, int32_t milliseconds) {
    for (double deadline = after(milliseconds); s->head;)
        if (!wait_until(deadline)) return fail(call, 507046);
    return s->error ? fail(call, s->error) : 0;
}
int aclrtSynchronizeStream(void *handle) { ON(s); return drain(__func__, s, -1); }

int aclrtMemcpyAsync(void *to, size_t room, const void *from, size_t count, int kind, void *handle) {
    ON(s); CHECK_COPY;
    return enqueue(s, (Task){COPY, to, from, count, kind});
}

int aclrtCreateEvent(void **handle) {
    IN_CONTEXT;
    Event *e = events;
    while (e < events + EVENTS && e->used) e++;
    REFUSE(e == events + EVENTS, 207007);
    *e = (Event){.used = 1};
    *handle = e;
    return 0;
}

#define EVENT(e) Event *e = event; REFUSE(!e || !e->used, 107017)
int aclrtDestroyEvent(void *event) { IN_CONTEXT; EVENT(e); *e = (Event){0}; return 0; }
int aclrtRecordEvent(void *event, void *handle) { ON(s); EVENT(e); return enqueue(s, (Task){RECORD, .event = e, .turn = ++e->recorded}); }
int aclrtStreamWaitEvent(void *handle, void *event) { ON(s); EVENT(e); return enqueue(s, (Task){WAIT, .event = e, .turn = e->recorded}); }
int aclrtQueryEventStatus(void *event, int *status) { IN_CONTEXT; EVENT(e); *status = e->reached == e->recorded; return 0; }
int aclrtSynchronizeEvent(void *event) {
    IN_CONTEXT; EVENT(e);
    while (e->reached < e->recorded) pthread_cond_wait(&changed, &lock);
    return 0;
}
int aclrtEventElapsedTime(float *milliseconds, void *first, void *last) {
    Event *start = first, *end = last;
    IN_CONTEXT;
    REFUSE(!start->reached || !end->reached, 107006);
    REFUSE(end->at < start->at, 107007);
    *milliseconds = (end->at - start->at) * 1e3;
    return 0;
}

int aclrtSubscribeReport(uint64_t thread, void *handle) { ON(s); REFUSE(s->server, 107011); s->server = thread; return 0; }
int aclrtUnSubscribeReport(uint64_t thread, void *handle) { ON(s); REFUSE(s->server != thread, 107012); return s->server = 0; }
int aclrtLaunchCallback(Callback function, void *argument, int blocking, void *handle) {
    ON(s);
    REFUSE(!s->server, 107015);
    REFUSE(!function || blocking != 1, 100000); /* only the blocking kind is modelled */
    return enqueue(s, (Task){CALL, .function = function, .argument = argument});
}

int aclrtProcessReport(int32_t milliseconds) {
    __atomic_add_fetch(&polls, 1, __ATOMIC_RELAXED);
    ENTER(current);
    REFUSE(milliseconds == 0 || milliseconds < -1, 100000);
    double deadline = after(last_timeout = milliseconds);
    do {
        int subscribed = 0;
        for (Stream *s = streams; s < streams + STREAMS; s++) {
            if (!s->used || s->server != (uint64_t)pthread_self()) continue;
            Task *t = s->head;
            subscribed = 1;
            if (!t || t->type != CALL || t->taken || held || s->error) continue;
            t->taken = in_callback = 1;
            pthread_mutex_unlock(&lock);
            t->function(t->argument);
            pthread_mutex_lock(&lock);
            t->done = 1;
            return in_callback = 0;
        }
        REFUSE(!subscribed, 107012);
    } while (wait_until(deadline));
    return fault("old-idle") ? 100036 : 507012;
}

#ifndef OLD
int aclrtSynchronizeStreamWithTimeout(void *handle, int32_t milliseconds) { ON(s); return drain(__func__, s, milliseconds); }
int aclrtGetDeviceInfo(uint32_t id, int attribute, int64_t *value) {
    REFUSE(id >= count_visible || attribute != 301, 100000);
    *value = (int64_t)(64 + visible[id]) << 30;
    return 0;
}
#endif

/* While held, no stream makes progress. */
void standin_hold(int on) { LOCKED; held = on; }

int standin_count(const char *what) {
    int n = 0;
    LOCKED;
    if (!strcmp(what, "inits")) return inits;
    if (!strcmp(what, "finalizes")) return finalizes;
    if (!strcmp(what, "polls")) return polls;
    if (!strcmp(what, "timeout")) return last_timeout;
    for (int i = 0; i < STREAMS; i++) n += !strcmp(what, "streams") && streams[i].used;
    for (int i = 0; i < EVENTS; i++) n += !strcmp(what, "events") && events[i].used;
    for (int i = 0; i < BLOCKS; i++) n += !strcmp(what, "blocks") && blocks[i].start;
    return n;
}
