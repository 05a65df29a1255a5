/* How much host memory the process may use for what does not fit on its GPUs. */
#include "backing/backing.h"
#include <devpool/sleep.h>
#include <pthread.h>

static _Atomic size_t limit, held;
static _Thread_local bool is_hidden;

static void read_variable(void)
{
    dp_size size = dp_option_get(DP_OPTION_OVERFLOW)->size;
    size_t free_bytes, total_bytes = 0;
    if (size.percent > 0)
        dp_host_memory(&free_bytes, &total_bytes);
    limit = dp_size_resolve(size, total_bytes);
}

size_t dp_overflow_limit(void)
{
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, read_variable);
    return limit;
}

size_t dp_overflow_held(void)
{
    return held;
}

size_t dp_overflow_most(const dp_backing *backing)
{
    bool can = !is_hidden && backing->kind == &dp_pages && backing->home == DP_PLACE_DEVICE &&
               backing->device->extras.host_page_create;
    return can ? dp_overflow_limit() : 0;
}

size_t dp_overflow_room(const dp_backing *backing)
{
    return dp_excess(dp_overflow_most(backing), dp_excess(held, backing->spare_bytes));
}

devpool_status dp_overflow_charge(dp_backing *backing, size_t bytes)
{
    dp_counter *refuser;
    if (atomic_fetch_add(&held, bytes) + bytes <= limit &&
        dp_counter_charge(backing->host_counter, bytes, bytes, &refuser))
        return DEVPOOL_OK;
    held -= bytes;
    return DEVPOOL_ERROR_OUT_OF_MEMORY;
}

void dp_overflow_release(dp_backing *backing, size_t bytes)
{
    dp_counter_release(backing->host_counter, bytes);
    held -= bytes;
}

devpool_status devpool_overflow_set(size_t bytes, size_t *previous)
{
    DP_TRY(dp_options_check());
    dp_overflow_limit();
    size_t before = atomic_exchange(&limit, bytes);
    if (previous)
        *previous = before;
    return DEVPOOL_OK;
}

void devpool_overflow_hide(bool hidden)
{
    is_hidden = hidden;
}
