/* Swapping the memory that a program has made and mapped itself. Each allocation moves whole, and
 * is made again with the program's own properties and access. */
#include "preload/physical.h"
#include <stdlib.h>

/* Of a host copy, so that the keeper is heard from while a large one is pinned. */
#define PART_BYTES (128 * DP_MIB)

typedef struct trip {
    dp_errand *errand;
    devpool_stream stream;
} trip;

static size_t trim_copies(dp_trimmable *trimmable, size_t bytes, dp_effort effort);
static void follow_limit(dp_trimmable *trimmable);
static dp_trimmable kept_copies = {NULL, trim_copies, follow_limit};

static dp_backing *backing_of(const dp_physical *m)
{
    return dp_pool_backing(m->account->pool);
}

static size_t part_size(const dp_physical *m, size_t offset)
{
    return dp_min(PART_BYTES, m->size - offset);
}

void dp_physical_drop_copies(dp_physical *m)
{
    dp_counter *host = kept_copies.counter;
    for (size_t i = 0; m->copies && m->copies[i]; i++) {
        size_t size = part_size(m, i * PART_BYTES);
        (void)DP_CALL(host->device, free, m->copies[i], size);
        dp_counter_release(host, size);
        backing_of(m)->copy_bytes -= size;
    }
    free(m->copies);
    m->copies = NULL;
}

static size_t trim_copies(dp_trimmable *trimmable, size_t bytes, dp_effort effort)
{
    size_t given = 0;
    dp_physical *m;
    (void)trimmable, (void)effort;
    if (!dp_hooks_active())
        return 0;
    DP_LOCK_UNTIL_END(&dp_physical_lock);
    TAILQ_FOREACH (m, &dp_physicals, link)
        if (given < bytes && m->copies && !m->is_away) {
            given += m->size;
            dp_physical_drop_copies(m);
        }
    return given;
}

void dp_physical_outlast_reset(void)
{
    trim_copies(&kept_copies, SIZE_MAX, DP_EFFORT_READY);
}

static void follow_limit(dp_trimmable *trimmable)
{
    trim_copies(trimmable, dp_counter_room(trimmable->counter).excess, DP_EFFORT_READY);
}

static devpool_status open_host(void)
{
    dp_device *pinned;
    if (kept_copies.counter)
        return DEVPOOL_OK;
    DP_TRY(dp_device_get("pinned", &pinned));
    DP_TRY(dp_counter_of_device(pinned, &kept_copies.counter));
    devpool_status status = dp_trimmable_add(&kept_copies);
    if (status != DEVPOOL_OK)
        kept_copies.counter = NULL;
    return status;
}

static bool can_leave(const dp_physical *m, int gpu)
{
    return m->account->gpu == gpu && !m->is_away && !m->stays && (m->address || !m->has_contents);
}

size_t dp_physical_movable(int gpu)
{
    size_t bytes = 0;
    const dp_physical *m;
    DP_LOCK_UNTIL_END(&dp_physical_lock);
    TAILQ_FOREACH (m, &dp_physicals, link)
        bytes += can_leave(m, gpu) ? m->size : 0;
    return bytes;
}

static devpool_status read_access(dp_physical *m)
{
    m->readers = m->writers = 0;
    for (int gpu = 0; m->address && gpu < dp_hooks_gpus(); gpu++) {
        CUmemLocation location = {.type = CU_MEM_LOCATION_TYPE_DEVICE, .id = gpu};
        unsigned long long flags;
        DP_TRY(DP_CU_IN(dp_next, MemGetAccess, &flags, &location, m->address));
        m->readers |= (uint64_t)(flags != CU_MEM_ACCESS_FLAGS_PROT_NONE) << gpu;
        m->writers |= (uint64_t)(flags == CU_MEM_ACCESS_FLAGS_PROT_READWRITE) << gpu;
    }
    return DEVPOOL_OK;
}

static devpool_status restore_access(const dp_physical *m)
{
    for (uint64_t rest = m->readers; rest; rest &= rest - 1) {
        CUmemAccessDesc access = {
            .location = {.type = CU_MEM_LOCATION_TYPE_DEVICE, .id = __builtin_ctzll(rest)},
            .flags = m->writers & rest & -rest ? CU_MEM_ACCESS_FLAGS_PROT_READWRITE
                                               : CU_MEM_ACCESS_FLAGS_PROT_READ};
        DP_TRY(DP_CU(MemSetAccess, m->address, m->size, &access, 1));
    }
    return DEVPOOL_OK;
}

static devpool_status pin(dp_physical *m, dp_errand *errand)
{
    dp_counter *host = kept_copies.counter;
    if (!(m->copies = calloc(m->size / PART_BYTES + 2, sizeof *m->copies)))
        return dp_fail_metadata();
    size_t charged = dp_counter_charge(host, m->size, m->size, &errand->refuser);
    devpool_status status =
        charged ? dp_host_check_room(m->size)
                : dp_fail(DEVPOOL_ERROR_OUT_OF_MEMORY, "a limit on host memory has no room");
    for (size_t offset = 0; status == DEVPOOL_OK && offset < m->size; offset += PART_BYTES) {
        size_t size = part_size(m, offset);
        status = dp_copy_pin(host->device, size, &m->copies[offset / PART_BYTES]);
        charged -= status == DEVPOOL_OK ? size : 0;
        backing_of(m)->copy_bytes += status == DEVPOOL_OK ? size : 0;
        errand->route.on_progress();
    }
    if (status == DEVPOOL_ERROR_OUT_OF_MEMORY) {
        errand->short_of = host;
        errand->needed = m->size;
    }
    if (status != DEVPOOL_OK) {
        dp_counter_release(host, charged);
        dp_physical_drop_copies(m);
    }
    return status;
}

static devpool_status queue_copies(const dp_physical *m, const trip *t)
{
    for (size_t offset = 0; offset < m->size; offset += PART_BYTES) {
        void *host = m->copies[offset / PART_BYTES], *card = (void *)(m->address + offset);
        DP_TRY(dp_cuda_table.copy(m->is_away ? card : host, m->is_away ? host : card,
                                  part_size(m, offset), t->stream));
    }
    return DEVPOOL_OK;
}

/* What its own card may not write could not be filled again, so that stays. */
static devpool_status begin_leaving(dp_physical *m, const trip *t)
{
    DP_TRY(read_access(m));
    if (m->address && !(m->writers >> m->account->gpu & 1))
        return DEVPOOL_OK;
    if (m->address && !m->copies)
        DP_TRY(pin(m, t->errand));
    if (m->address)
        DP_TRY(queue_copies(m, t));
    m->is_moving = true;
    return DEVPOOL_OK;
}

static devpool_status end_leaving(dp_physical *m)
{
    if (m->address)
        DP_TRY(DP_CU(MemUnmap, m->address, m->size));
    dp_cu.MemRelease(m->handle);
    dp_backing_add(backing_of(m), DP_PLACE_SWAPPED, m->size);
    dp_backing_subtract(backing_of(m), DP_PLACE_DEVICE, m->size);
    m->is_away = true;
    return DEVPOOL_OK;
}

static devpool_status begin_return(dp_physical *m, const trip *t)
{
    dp_counter *gpu = backing_of(m)->counter;
    if (!dp_counter_charge(gpu, m->size, m->size, &t->errand->refuser))
        return DEVPOOL_ERROR_OUT_OF_MEMORY;
    devpool_status status = DP_CU(MemCreate, &m->handle, m->size, &m->properties, 0);
    if (status != DEVPOOL_OK) {
        dp_counter_release(gpu, m->size);
        return status;
    }
    m->is_moving = true;
    if (!m->address)
        return DEVPOOL_OK;
    DP_TRY(DP_CU(MemMap, m->address, m->size, 0, m->handle, 0));
    DP_TRY(restore_access(m));
    return queue_copies(m, t);
}

static void end_return(dp_physical *m, bool is_filled)
{
    if (is_filled) {
        dp_backing_add(backing_of(m), DP_PLACE_DEVICE, m->size);
        dp_backing_subtract(backing_of(m), DP_PLACE_SWAPPED, m->size);
        m->is_away = false;
        return;
    }
    if (m->address)
        dp_cu.MemUnmap(m->address, m->size);
    dp_cu.MemRelease(m->handle);
    dp_counter_release(backing_of(m)->counter, m->size);
}

static devpool_status await_copies(const trip *t)
{
    for (bool done = false;; dp_sleep_us(100)) {
        DP_TRY(dp_cuda_table.stream_query(t->stream, &done));
        if (done)
            return DEVPOOL_OK;
        t->errand->route.on_progress();
    }
}

/* Those before the first that fails still move. */
static devpool_status travel(int gpu, trip *t)
{
    const dp_route *route = &t->errand->route;
    bool leaves = route->to == DP_PLACE_SWAPPED;
    size_t planned = t->errand->moved;
    devpool_status status = DEVPOOL_OK;
    dp_physical *m, *failed = NULL;
    DP_TRY(dp_cuda_table.stream_create(false, &t->stream));
    TAILQ_FOREACH (m, &dp_physicals, link) {
        if (leaves ? !can_leave(m, gpu) || planned >= route->most
                   : m->account->gpu != gpu || !m->is_away || planned + m->size > route->most)
            continue;
        if ((status = (leaves ? begin_leaving : begin_return)(m, t)) != DEVPOOL_OK) {
            failed = m;
            break;
        }
        planned += m->is_moving ? m->size : 0;
        route->on_progress();
    }
    devpool_status copied = await_copies(t);
    TAILQ_FOREACH (m, &dp_physicals, link) {
        if (m->is_moving && !leaves)
            end_return(m, copied == DEVPOOL_OK && m != failed);
        else if (m->is_moving && copied == DEVPOOL_OK)
            copied = end_leaving(m);
        t->errand->moved += m->is_moving && m->is_away == leaves ? m->size : 0;
        m->is_moving = false;
        route->on_progress();
    }
    dp_cuda_table.stream_destroy(t->stream);
    return copied == DEVPOOL_OK ? status : copied;
}

/* Only the keeper calls this, and the gate is closed, so the list stays as it is. */
devpool_status dp_physical_move(int gpu, dp_errand *errand)
{
    const dp_account *account = dp_account_if_open(gpu);
    size_t left = dp_excess(errand->route.most, errand->moved);
    if (!account || !left ||
        !(errand->route.to == DP_PLACE_SWAPPED
              ? dp_physical_movable(gpu)
              : dp_pool_backing(account->pool)->held[DP_PLACE_SWAPPED]))
        return DEVPOOL_OK;
    DP_TRY(open_host());
    DP_LOCK_UNTIL_END(&dp_physical_lock);
    return DP_ON_GPU(&dp_cuda_table, gpu, travel(gpu, &(trip){errand, NULL}));
}
