/* Simulated allocations, pages and addresses, under CUDA's rules. */
#include "ctx/runtime/sim/sim.h"
#include <fcntl.h>
#include <search.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

typedef struct span {
    uintptr_t start, end;
} span;

static void *mappings; /* a search tree of sim_mapping */
static SIM_ARRAY(span) reservations;
static SIM_ARRAY(span) locked; /* host memory */
static uintptr_t next_address = SIM_FIRST_ADDRESS;
static size_t addresses_left = SIZE_MAX / 2;

static void (*usage_watcher)(size_t used_bytes);

void dp_sim_watch_usage(void (*watcher)(size_t used_bytes))
{
    usage_watcher = watcher;
}

static dp_sim_gauges *gauges(int gpu)
{
    return &dp_sim_gpus[gpu].gauges;
}

/* Mappings that overlap compare as equal. */
static int compare(const void *left, const void *right)
{
    const sim_mapping *a = left, *b = right;
    return a->end <= b->start ? -1 : a->start >= b->end;
}

static sim_mapping *find_overlap(uintptr_t start, uintptr_t end)
{
    sim_mapping key = {.start = start, .end = end};
    sim_mapping **found = tfind(&key, &mappings, compare);
    return found ? *found : NULL;
}

sim_mapping *dp_sim_find_mapping(uintptr_t address)
{
    return find_overlap(address, address + 1);
}

void dp_sim_limit_addresses(size_t bytes)
{
    SIM_LOCK();
    addresses_left = bytes;
}

bool dp_sim_peer_can_reach(const void *ptr, int peer)
{
    SIM_LOCK();
    const sim_mapping *m = dp_sim_find_mapping((uintptr_t)ptr);
    return m && (m->paged ? m->access : dp_sim_gpus[m->physical->gpu].peers) >> peer & 1;
}

bool dp_sim_is_on_host(const void *ptr)
{
    SIM_LOCK();
    const sim_mapping *m = dp_sim_find_mapping((uintptr_t)ptr);
    return m && m->physical->is_on_host;
}

/* Leaves a gap, so that running from one allocation into the next is a fault. */
static uintptr_t take_addresses(size_t size)
{
    uintptr_t start = next_address;
    next_address += dp_round_up(size, SIM_PAGE_SIZE) + SIM_PAGE_SIZE;
    return start;
}

static devpool_status physical_new(int gpu, size_t size, size_t charged, sim_physical **out)
{
    dp_sim_gauges *g = gauges(gpu);
    if (charged > dp_option_sim_memory(gpu) - g->used_bytes)
        return dp_fail(DEVPOOL_ERROR_OUT_OF_MEMORY, "sim:%d is full", gpu);
    sim_physical *p = dp_sim_new(sizeof *p);
    if (!p)
        return DEVPOOL_ERROR_OUT_OF_MEMORY;
    *p = (sim_physical){.size = size, .charged = charged, .gpu = gpu, .holders = 1, .fd = -1};
    g->used_bytes += charged;
    g->peak_used_bytes = dp_max(g->peak_used_bytes, g->used_bytes);
    if (usage_watcher)
        usage_watcher(g->used_bytes);
    g->objects++;
    *out = p;
    return DEVPOOL_OK;
}

static void physical_drop(sim_physical *p)
{
    if (--p->holders)
        return;
    gauges(p->gpu)->used_bytes -= p->charged;
    if (usage_watcher)
        usage_watcher(gauges(p->gpu)->used_bytes);
    gauges(p->gpu)->host_page_bytes -= p->is_on_host ? p->size : 0;
    gauges(p->gpu)->objects--;
    if (p->bytes)
        munmap(p->bytes, p->size);
    if (p->fd >= 0)
        close(p->fd);
    free(p->uses.items);
    free(p->paints.items);
    free(p);
}

static devpool_status map(uintptr_t start, sim_physical *physical, bool paged)
{
    sim_mapping *m = dp_sim_new(sizeof *m);
    if (m)
        *m = (sim_mapping){.start = start,
                           .end = start + physical->size,
                           .physical = physical,
                           .paged = paged,
                           .access = paged ? 0 : UINT64_MAX};
    if (!m || !tsearch(m, &mappings, compare)) {
        free(m);
        return dp_fail_metadata();
    }
    physical->holders++;
    return DEVPOOL_OK;
}

static void unmap(sim_mapping *m)
{
    if (dp_sim_mapping_in_use(m))
        (void)dp_sim_fault("%#zx is unmapped while queued work may still use it", m->start);
    tdelete(m, &mappings, compare);
    physical_drop(m->physical);
    free(m);
}

/* Gives up the caller's hold on `physical`. */
static devpool_status map_anywhere(sim_physical *physical, void **ptr)
{
    uintptr_t start = take_addresses(physical->size);
    devpool_status status = map(start, physical, false);
    physical_drop(physical);
    if (status == DEVPOOL_OK)
        *ptr = (void *)start;
    return status;
}

devpool_status dp_sim_memory_info(size_t *free_bytes, size_t *total_bytes)
{
    SIM_CALL();
    *total_bytes = dp_option_sim_memory(dp_sim_gpu);
    *free_bytes = *total_bytes - gauges(dp_sim_gpu)->used_bytes;
    return DEVPOOL_OK;
}

devpool_status dp_sim_memory_alloc(size_t size, void **ptr)
{
    SIM_CALL();
    sim_physical *physical;
    size_t charged = dp_round_up(size, size > SIM_PAGE_SIZE / 2 ? SIM_PAGE_SIZE : 512);
    DP_TRY(dp_sim_needs_relaxed("an allocation"));
    DP_TRY(physical_new(dp_sim_gpu, size, dp_max(size, charged), &physical));
    return map_anywhere(physical, ptr);
}

static devpool_status find_allocation(void *ptr, sim_mapping **out)
{
    *out = dp_sim_find_mapping((uintptr_t)ptr);
    if (!*out || (*out)->paged || (*out)->start != (uintptr_t)ptr)
        return dp_sim_fault("%p is not the start of an allocation", ptr);
    return DEVPOOL_OK;
}

/* Unlike cudaFree this waits for nothing, so callers that lean on that wait are found out. */
devpool_status dp_sim_memory_free(void *ptr)
{
    sim_mapping *m;
    SIM_CALL();
    DP_TRY(dp_sim_needs_relaxed("a free"));
    DP_TRY(find_allocation(ptr, &m));
    unmap(m);
    return DEVPOOL_OK;
}

devpool_status dp_sim_peer_enable(int owner)
{
    SIM_CALL();
    dp_sim_gpus[owner].peers |= 1ull << dp_sim_gpu;
    return DEVPOOL_OK;
}

devpool_status dp_sim_host_register(void *ptr, size_t size)
{
    SIM_CALL();
    DP_TRY(dp_sim_needs_relaxed("locking host memory"));
    SIM_PUSH(&locked, (span){(uintptr_t)ptr, (uintptr_t)ptr + size});
    gauges(dp_sim_gpu)->objects++;
    return DEVPOOL_OK;
}

devpool_status dp_sim_host_unregister(void *ptr)
{
    SIM_CALL();
    for (size_t i = locked.count; i--;) {
        span s = locked.items[i];
        if (s.start != (uintptr_t)ptr)
            continue;
        if (dp_sim_host_in_use(s.start, s.end - s.start))
            return dp_sim_fault("%p is unlocked while queued work may use it", ptr);
        locked.items[i] = locked.items[--locked.count];
        gauges(dp_sim_gpu)->objects--;
        return DEVPOOL_OK;
    }
    return dp_sim_fault("%p is not locked host memory", ptr);
}

devpool_status dp_sim_host_alloc(size_t size, void **ptr)
{
    void *memory = aligned_alloc(4 * DP_KIB, dp_round_up(size, 4 * DP_KIB));
    devpool_status status = memory ? dp_sim_host_register(memory, size) : dp_fail_metadata();
    if (status == DEVPOOL_OK)
        *ptr = memory;
    else
        free(memory);
    return status;
}

devpool_status dp_sim_host_free(void *ptr)
{
    DP_TRY(dp_sim_host_unregister(ptr));
    free(ptr);
    return DEVPOOL_OK;
}

devpool_status dp_sim_address_reserve(size_t size, void **address)
{
    SIM_CALL();
    if (size % SIM_PAGE_SIZE)
        return dp_sim_fault("%zu bytes of addresses are not whole pages", size);
    if (size > addresses_left)
        return dp_fail(DEVPOOL_ERROR_OUT_OF_MEMORY, "no addresses are left");
    addresses_left -= size;
    uintptr_t start = take_addresses(size);
    SIM_PUSH(&reservations, (span){start, start + size});
    gauges(dp_sim_gpu)->objects++;
    *address = (void *)start;
    return DEVPOOL_OK;
}

static span *find_reservation(uintptr_t start, size_t size)
{
    for (size_t i = 0; i < reservations.count; i++)
        if (reservations.items[i].start <= start && start + size <= reservations.items[i].end)
            return &reservations.items[i];
    return NULL;
}

devpool_status dp_sim_address_free(void *address, size_t size)
{
    SIM_CALL();
    span *s = find_reservation((uintptr_t)address, size);
    if (!s || s->end - s->start != size || find_overlap(s->start, s->end))
        return dp_sim_fault("%p is not a whole, unmapped reservation", address);
    *s = reservations.items[--reservations.count];
    addresses_left += size;
    gauges(dp_sim_gpu)->objects--;
    return DEVPOOL_OK;
}

static devpool_status create_page(int gpu, size_t size, bool is_on_host, uint64_t *page)
{
    sim_physical *physical;
    SIM_CALL();
    if (!size || size % SIM_PAGE_SIZE)
        return dp_sim_fault("%zu bytes are not whole pages", size);
    DP_TRY(physical_new(gpu, size, is_on_host ? 0 : size, &physical));
    physical->is_on_host = is_on_host;
    gauges(gpu)->host_page_bytes += is_on_host ? size : 0;
    *page = (uintptr_t)physical;
    return DEVPOOL_OK;
}

devpool_status dp_sim_page_create(int gpu, size_t size, uint64_t *page)
{
    return create_page(gpu, size, false, page);
}

devpool_status dp_sim_host_page_create(int gpu, size_t size, uint64_t *page)
{
    return create_page(gpu, size, true, page);
}

devpool_status dp_sim_page_release(uint64_t page)
{
    SIM_CALL();
    physical_drop((sim_physical *)(uintptr_t)page);
    return DEVPOOL_OK;
}

devpool_status dp_sim_page_map(void *address, size_t size, uint64_t page)
{
    sim_physical *physical = (sim_physical *)(uintptr_t)page;
    uintptr_t start = (uintptr_t)address;
    SIM_CALL();
    if (size != physical->size || start % SIM_PAGE_SIZE || !find_reservation(start, size) ||
        find_overlap(start, start + size))
        return dp_sim_fault("a page cannot be mapped whole at %p", address);
    return map(start, physical, true);
}

static devpool_status check_whole_mappings(uintptr_t start, size_t size)
{
    for (uintptr_t at = start; at != start + size;) {
        const sim_mapping *m = dp_sim_find_mapping(at);
        if (!m || !m->paged || m->start != at || m->end > start + size)
            return dp_sim_fault("%zu bytes at %#zx are not whole mappings", size, start);
        at = m->end;
    }
    return DEVPOOL_OK;
}

devpool_status dp_sim_page_access(void *address, size_t size, int gpu, bool allow)
{
    uintptr_t start = (uintptr_t)address;
    SIM_CALL();
    DP_TRY(check_whole_mappings(start, size));
    for (uintptr_t at = start; at < start + size;) {
        sim_mapping *m = dp_sim_find_mapping(at);
        m->access = (m->access & ~(1ull << gpu)) | (uint64_t)allow << gpu;
        at = m->end;
    }
    return DEVPOOL_OK;
}

devpool_status dp_sim_page_unmap(void *address, size_t size)
{
    uintptr_t start = (uintptr_t)address;
    SIM_CALL();
    DP_TRY(check_whole_mappings(start, size));
    for (sim_mapping *m; (m = find_overlap(start, start + size));)
        unmap(m);
    return DEVPOOL_OK;
}

devpool_status dp_sim_page_export(uint64_t page, int *fd)
{
    sim_physical *physical = (sim_physical *)(uintptr_t)page;
    SIM_CALL();
    DP_TRY(dp_sim_share_bytes(physical));
    if ((*fd = fcntl(physical->fd, F_DUPFD_CLOEXEC, 0)) < 0)
        return dp_fail(DEVPOOL_ERROR_SYSTEM, "a simulated page cannot be exported: %m");
    return DEVPOOL_OK;
}

static devpool_status import(int fd, sim_physical **out)
{
    struct stat file;
    void *bytes = MAP_FAILED;
    if (fstat(fd, &file) == 0)
        bytes = mmap(NULL, (size_t)file.st_size, PROT_READ | PROT_WRITE, MAP_SHARED, fd, 0);
    if (bytes == MAP_FAILED)
        return dp_fail(DEVPOOL_ERROR_SYSTEM, "simulated memory cannot be imported: %m");
    devpool_status status = physical_new(dp_sim_gpu, (size_t)file.st_size, 0, out);
    if (status != DEVPOOL_OK) {
        munmap(bytes, (size_t)file.st_size);
        return status;
    }
    (*out)->bytes = bytes;
    (*out)->fd = fcntl(fd, F_DUPFD_CLOEXEC, 0);
    return DEVPOOL_OK;
}

devpool_status dp_sim_page_import(int fd, uint64_t *page)
{
    sim_physical *physical = NULL;
    SIM_CALL();
    DP_TRY(import(fd, &physical));
    *page = (uintptr_t)physical;
    return DEVPOOL_OK;
}

/* The handle is the path of the exporter's file. */
devpool_status dp_sim_ipc_export(void *ptr, dp_ipc_handle *handle)
{
    sim_mapping *m;
    SIM_CALL();
    DP_TRY(find_allocation(ptr, &m));
    DP_TRY(dp_sim_share_bytes(m->physical));
    snprintf((char *)handle->bytes, sizeof handle->bytes, "/proc/%d/fd/%d", getpid(),
             m->physical->fd);
    return DEVPOOL_OK;
}

devpool_status dp_sim_ipc_open(const dp_ipc_handle *handle, void **ptr)
{
    char path[sizeof handle->bytes + 1] = "";
    sim_physical *physical = NULL;
    memcpy(path, handle->bytes, sizeof handle->bytes);
    SIM_CALL();
    int fd = strncmp(path, "/proc/", 6) ? -1 : open(path, O_RDWR | O_CLOEXEC);
    devpool_status status = import(fd, &physical);
    if (fd >= 0)
        close(fd);
    return status == DEVPOOL_OK ? map_anywhere(physical, ptr) : status;
}
