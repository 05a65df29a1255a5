/* The simulated device's parts. One lock guards them all.
 *
 * It finds faults in two ways. When work is queued, the waits among streams tell whether it is
 * ordered after every earlier use of the same physical bytes, so a race shows whichever order
 * things run in. When work runs, which is as late as possible, it reads and writes contents. */
#ifndef DP_CTX_RUNTIME_SIM_SIM_H
#define DP_CTX_RUNTIME_SIM_SIM_H

#include "core/error.h"
#include "core/options.h"
#include "ctx/runtime/runtime.h"
#include "ctx/runtime/sim/control.h"
#include <pthread.h>

#define SIM_PAGE_SIZE (2 * DP_MIB)

/* A growing array. SIM_PUSH records a fault and drops the item if the host is out of memory. */
#define SIM_ARRAY(type)                                                                            \
    struct {                                                                                       \
        type *items;                                                                               \
        size_t count, capacity;                                                                    \
    }
#define SIM_PUSH(array, ...)                                                                       \
    do {                                                                                           \
        if (dp_sim_make_room(&(array)->items, (array)->count, &(array)->capacity,                  \
                             sizeof *(array)->items))                                              \
            (array)->items[(array)->count++] = (__VA_ARGS__);                                      \
    } while (0)
bool dp_sim_make_room(void *items, size_t count, size_t *capacity, size_t item_size);

/* Zeroed memory, or NULL with the last error set. Tests that fail the library's own metadata
 * allocations do not reach this. */
void *dp_sim_new(size_t size);

typedef struct sim_stream sim_stream;

/* The work on a stream up to a position. Positions count all work as it is queued, on any stream.
 */
typedef struct sim_mark {
    sim_stream *stream;
    uint64_t position;
} sim_mark;

/* Work that something is ordered after. What that work waits for in turn is left out, so that an
 * event costs the same however many streams there are. */
typedef SIM_ARRAY(sim_mark) sim_clock;

typedef struct sim_wait {
    uint64_t position;
    sim_mark awaited;
} sim_wait;

typedef enum sim_work_kind {
    SIM_FILL,
    SIM_CHECK,
    SIM_COPY,
    SIM_SPIN,
    SIM_STALL, /* a long spin: nothing gets past it until something blocks on it */
    SIM_WAIT
} sim_work_kind;

typedef struct sim_work {
    struct sim_work *next;
    uint64_t position;
    sim_work_kind kind;
    uintptr_t address, source;
    size_t size;
    uint64_t pattern; /* or the nanoseconds of a spin or a stall */
    sim_clock after;  /* SIM_WAIT */
} sim_work;

typedef struct sim_graph sim_graph;

struct sim_stream {
    sim_stream *older; /* clocks may name any stream that ever was, so all are kept */
    sim_stream *next_busy;
    bool busy; /* has work that the host has not seen complete */
    uint64_t id;
    int gpu;
    uint64_t queued, run, seen; /* positions */
    uint64_t spun;              /* nanoseconds queued so far: no other work takes any time */
    sim_work *first, *last;
    size_t depth;              /* of that list */
    SIM_ARRAY(sim_wait) waits; /* oldest first */
    size_t waits_seen;         /* how many of them the host has seen complete */
    uint64_t search, searched; /* the last search that came here, and from which position */
    sim_graph *capture;
    size_t branch; /* in that graph */
};

typedef struct sim_event {
    int gpu;
    sim_clock clock;
    uint64_t capture; /* the graph's id, if it was last recorded in a capture */
    size_t step;
    uint64_t time; /* its stream's `spun` */
} sim_event;

typedef struct sim_gpu {
    dp_sim_gauges gauges;
    bool active;
    uint64_t peers; /* cards that can reach its plain allocations */
    sim_stream *legacy;
} sim_gpu;

extern sim_gpu dp_sim_gpus[DP_MAX_GPUS];
extern _Thread_local int dp_sim_gpu; /* the current one */
extern _Thread_local bool dp_sim_relaxed;

/* Holds the lock until the end of the enclosing block. */
#define SIM_LOCK()                                                                                 \
    dp_sim_lock();                                                                                 \
    int locked_ __attribute__((cleanup(dp_sim_unlock), unused))
void dp_sim_lock(void);
void dp_sim_unlock(const int *unused);

/* Begins one of the runtime's calls, which is counted and may fail on purpose. */
#define SIM_CALL()                                                                                 \
    SIM_LOCK();                                                                                    \
    DP_TRY(dp_sim_count_call())
devpool_status dp_sim_count_call(void);

/* The same, and declares `stream` as the one that the handle names. */
#define SIM_CALL_ON(stream, handle)                                                                \
    SIM_CALL();                                                                                    \
    sim_stream *stream; /* NOLINT(bugprone-macro-parentheses) */                                   \
    DP_TRY(dp_sim_find_stream(handle, &(stream)))

/* Records misuse, sets the last error, and gives DEVPOOL_ERROR_DRIVER. */
#define dp_sim_fault(...) (dp_set_error(__VA_ARGS__), dp_sim_note_fault(), DEVPOOL_ERROR_DRIVER)
void dp_sim_note_fault(void);
uint64_t dp_sim_take_faults(void);
uint64_t dp_sim_random(void);

/* The rest need the lock. */

/* queue.c */
void dp_sim_clock_take(sim_clock *clock, sim_stream *stream); /* all queued on it so far */
void dp_sim_clock_take_gpu(sim_clock *clock, int gpu);
bool dp_sim_seen(sim_mark mark);
bool dp_sim_ordered_after(sim_stream *stream, sim_mark mark);
sim_stream *dp_sim_stream_new(int gpu);
devpool_status dp_sim_queue(sim_stream *stream, sim_work work);
devpool_status dp_sim_queue_wait(sim_stream *stream, const sim_clock *clock);
bool dp_sim_poll(const sim_clock *clock, bool may_run);
void dp_sim_finish(const sim_clock *clock);

/* stream.c */
devpool_status dp_sim_find_stream(devpool_stream handle, sim_stream **stream);
devpool_status dp_sim_submit(devpool_stream handle, sim_work work);
devpool_status dp_sim_stream_capture(devpool_stream handle, uint64_t *capture);
devpool_status dp_sim_stream_id(devpool_stream handle, uint64_t *id);
devpool_status dp_sim_stream_gpu(devpool_stream handle, int *gpu);
devpool_status dp_sim_stream_create(bool high_priority, devpool_stream *handle);
devpool_status dp_sim_stream_destroy(devpool_stream handle);
devpool_status dp_sim_stream_synchronize(devpool_stream handle);
devpool_status dp_sim_stream_query(devpool_stream handle, bool *done);
devpool_status dp_sim_stream_wait(devpool_stream handle, void *event);
devpool_status dp_sim_copy(void *to, const void *from, size_t size, devpool_stream handle);
devpool_status dp_sim_copy_peer(void *to, int to_gpu, const void *from, int from_gpu, size_t size,
                                devpool_stream handle);
devpool_status dp_sim_fill(void *to, unsigned char byte, size_t size, devpool_stream handle);
devpool_status dp_sim_event_create(void **event);
devpool_status dp_sim_event_destroy(void *event);
devpool_status dp_sim_event_record(void *event, devpool_stream handle);
devpool_status dp_sim_event_record_all(void *event);
devpool_status dp_sim_event_query(void *event, bool *done);
devpool_status dp_sim_event_synchronize(void *event);
devpool_status dp_sim_event_elapsed(void *start, void *end, uint64_t *nanoseconds);
devpool_status dp_sim_synchronize(void);

/* graph.c */
devpool_status dp_sim_capture_begin(devpool_stream handle, dp_capture_mode mode);
devpool_status dp_sim_capture_end(devpool_stream handle, void **out);
devpool_status dp_sim_graph_launch(void *executable, devpool_stream handle);
devpool_status dp_sim_graph_destroy(void *graph);
devpool_status dp_sim_graph_retain(devpool_stream handle, void (*gone)(void *), void *arg);
uint64_t dp_sim_capture_id(const sim_graph *graph);
devpool_status dp_sim_capture_work(sim_stream *stream, sim_work work);
devpool_status dp_sim_capture_record(sim_stream *stream, sim_event *event);
devpool_status dp_sim_capture_wait(sim_stream *stream, const sim_event *event);
devpool_status dp_sim_ruin(sim_graph *graph, const char *call);
/* For calls that CUDA allows during a capture only in relaxed mode, or never. */
devpool_status dp_sim_needs_relaxed(const char *call);
devpool_status dp_sim_needs_no_capture(const char *call);
void dp_sim_reap_graphs(void);

/* memory.c */
typedef struct sim_use {
    size_t start, end;
    sim_mark mark;
    const struct sim_mapping *through; /* NULL on the host */
    bool writes;
} sim_use;

/* Bytes that repeat a pattern take no real memory. */
typedef struct sim_paint {
    size_t start, end;
    uint64_t pattern;
} sim_paint;

typedef struct sim_physical {
    size_t size, charged;
    int gpu;
    bool is_on_host;
    long holders; /* its handle and its mappings */
    SIM_ARRAY(sim_use) uses;
    SIM_ARRAY(sim_paint) paints; /* disjoint, and over `bytes` */
    unsigned char *bytes;        /* NULL until needed */
    int fd;                      /* of `bytes` once another process may see them, else -1 */
} sim_physical;

typedef struct sim_mapping {
    uintptr_t start, end;
    sim_physical *physical;
    bool paged;
    uint64_t access; /* a bit for each card */
} sim_mapping;

/* Card addresses are not canonical, so the host faults on them as on a real card's. */
#define SIM_FIRST_ADDRESS ((uintptr_t)1 << 60)

sim_mapping *dp_sim_find_mapping(uintptr_t address);
devpool_status dp_sim_memory_info(size_t *free_bytes, size_t *total_bytes);
devpool_status dp_sim_memory_alloc(size_t size, void **ptr);
devpool_status dp_sim_memory_free(void *ptr);
devpool_status dp_sim_peer_enable(int owner);
devpool_status dp_sim_host_alloc(size_t size, void **ptr);
devpool_status dp_sim_host_free(void *ptr);
devpool_status dp_sim_host_register(void *ptr, size_t size);
devpool_status dp_sim_host_unregister(void *ptr);
devpool_status dp_sim_address_reserve(size_t size, void **address);
devpool_status dp_sim_address_free(void *address, size_t size);
devpool_status dp_sim_page_create(int gpu, size_t size, uint64_t *page);
devpool_status dp_sim_host_page_create(int gpu, size_t size, uint64_t *page);
devpool_status dp_sim_page_release(uint64_t page);
devpool_status dp_sim_page_map(void *address, size_t size, uint64_t page);
devpool_status dp_sim_page_access(void *address, size_t size, int gpu, bool allow);
devpool_status dp_sim_page_unmap(void *address, size_t size);
devpool_status dp_sim_page_export(uint64_t page, int *fd);
devpool_status dp_sim_page_import(int fd, uint64_t *page);
devpool_status dp_sim_ipc_export(void *ptr, dp_ipc_handle *handle);
devpool_status dp_sim_ipc_open(const dp_ipc_handle *handle, void **ptr);

/* contents.c */
void dp_sim_note_uses(sim_stream *stream, const sim_work *work);
void dp_sim_run(const sim_work *work);
bool dp_sim_mapping_in_use(const sim_mapping *mapping);
bool dp_sim_host_in_use(uintptr_t address, size_t size);
/* Moves the bytes into a file that another process can map. */
devpool_status dp_sim_share_bytes(sim_physical *physical);

#endif
