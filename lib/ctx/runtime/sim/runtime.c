/* The simulated device's runtime table, its lock, and its deliberate failures. */
#include "core/lock.h"
#include "ctx/runtime/sim/sim.h"
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

sim_gpu dp_sim_gpus[DP_MAX_GPUS];
_Thread_local int dp_sim_gpu;
_Thread_local bool dp_sim_relaxed;

DP_FORK_SAFE_MUTEX(sim_lock, DP_LAYER_CORE + 1);
static uint64_t random_count;
static uint64_t faults;
static char first_fault[DP_MESSAGE_MAX];
static struct {
    devpool_status status;
    uint64_t skip, failed;
    bool persist;
} sabotage;

void dp_sim_lock(void)
{
    pthread_mutex_lock(&sim_lock);
}

void dp_sim_unlock(const int *unused)
{
    (void)unused;
    dp_sim_reap_graphs();
    pthread_mutex_unlock(&sim_lock);
}

devpool_status dp_sim_count_call(void)
{
    dp_sim_gpus[dp_sim_gpu].gauges.calls++;
    if (sabotage.status == DEVPOOL_OK || (sabotage.failed && !sabotage.persist))
        return DEVPOOL_OK;
    if (sabotage.skip) {
        sabotage.skip--;
        return DEVPOOL_OK;
    }
    sabotage.failed++;
    return dp_fail(sabotage.status, "the simulated device failed a call on purpose");
}

void dp_sim_fail_calls(devpool_status status, uint64_t skip, bool persist)
{
    SIM_LOCK();
    sabotage.status = status;
    sabotage.skip = skip;
    sabotage.persist = persist;
    sabotage.failed = 0;
}

uint64_t dp_sim_failed_calls(void)
{
    SIM_LOCK();
    return sabotage.failed;
}

dp_sim_gauges dp_sim_read(int gpu)
{
    SIM_LOCK();
    return dp_sim_gpus[gpu].gauges;
}

void dp_sim_note_fault(void)
{
    if (faults++)
        return;
    snprintf(first_fault, sizeof first_fault, "%s", devpool_last_error());
    dp_log(DEVPOOL_LOG_ERROR, "simulated device: %s", first_fault);
}

uint64_t dp_sim_take_faults(void)
{
    uint64_t count = faults;
    if (count)
        dp_set_error("%s", first_fault);
    faults = 0;
    return count;
}

void dp_sim_reseed(void)
{
    SIM_LOCK();
    random_count = 0;
}

/* SplitMix64. */
uint64_t dp_sim_random(void)
{
    uint64_t z = dp_option_get(DP_OPTION_SIM_SEED)->number + ++random_count * 0x9e3779b97f4a7c15u;
    z = (z ^ z >> 30) * 0xbf58476d1ce4e5b9u;
    z = (z ^ z >> 27) * 0x94d049bb133111ebu;
    return z ^ z >> 31;
}

bool dp_sim_make_room(void *items, size_t count, size_t *capacity, size_t item_size)
{
    if (count < *capacity)
        return true;
    size_t larger = dp_max(2, count * 2);
    void *grown = realloc(*(void **)items, larger * item_size);
    if (!grown) {
        (void)dp_sim_fault("the host has no memory left for the simulation");
        return false;
    }
    *(void **)items = grown;
    *capacity = larger;
    return true;
}

void *dp_sim_new(size_t size)
{
    void *memory = aligned_alloc(16, dp_round_up(size, 16));
    if (memory)
        return memset(memory, 0, size);
    dp_set_error("the host has no memory left for the simulation");
    return NULL;
}

static devpool_status start(int *gpus)
{
    *gpus = dp_option_sim_gpus();
    return DEVPOOL_OK;
}

static devpool_status gpu_info(int gpu, dp_gpu_info *info)
{
    *info = (dp_gpu_info){.description = "simulated card",
                          .uuid = {[15] = (unsigned char)gpu},
                          .total_bytes = dp_option_sim_memory(gpu),
                          .page_size = SIM_PAGE_SIZE,
                          .exports_pages = true};
    return DEVPOOL_OK;
}

static devpool_status gpu_current(int *gpu)
{
    *gpu = dp_sim_gpu;
    return DEVPOOL_OK;
}

static bool gpu_active(int gpu)
{
    SIM_LOCK();
    return dp_sim_gpus[gpu].active;
}

static void gpu_forget(int gpu)
{
    SIM_LOCK();
    dp_sim_gpus[gpu].active = false;
}

static bool can_access_peer(int gpu, int peer)
{
    return gpu != peer;
}

static devpool_status enter(int gpu, dp_scope *scope)
{
    *scope = (dp_scope){.gpu = dp_sim_gpu, .capture_mode = dp_sim_relaxed};
    dp_sim_gpu = gpu;
    dp_sim_relaxed = true;
    SIM_LOCK();
    dp_sim_gpus[gpu].active = true;
    return DEVPOOL_OK;
}

static void leave(const dp_scope *scope)
{
    dp_sim_gpu = scope->gpu;
    dp_sim_relaxed = scope->capture_mode;
}

DP_DEFINE_STREAM_IDENTIFY(dp_sim_stream_capture, dp_sim_stream_id)

#define SIM_OWN_CALL(name) .name = dp_sim_##name,

const dp_runtime dp_sim_runtime = {.name = "sim",
                                   .dlpack_type = 12, /* kDLExtDev */
                                   .alignment = 512,
                                   .start = start,
                                   .gpu_info = gpu_info,
                                   .gpu_current = gpu_current,
                                   .gpu_active = gpu_active,
                                   .gpu_forget = gpu_forget,
                                   .can_access_peer = can_access_peer,
                                   .enter = enter,
                                   .leave = leave,
                                   .ipc_close = dp_sim_memory_free,
                                   .stream_identify = stream_identify,
                                   .host_unregister = dp_sim_host_unregister,
                                   .address_free = dp_sim_address_free,
                                   .page_create = dp_sim_page_create,
                                   .host_page_create = dp_sim_host_page_create,
                                   .page_release = dp_sim_page_release,
                                   .page_map = dp_sim_page_map,
                                   .page_access = dp_sim_page_access,
                                   .page_unmap = dp_sim_page_unmap,
                                   .page_export = dp_sim_page_export,
                                   .event_create_timed = dp_sim_event_create,
                                   DP_RUNTIME_CALLS(SIM_OWN_CALL)};
