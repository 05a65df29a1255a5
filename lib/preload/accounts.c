/* Accounts: charging them, and what happens when memory is short. */
#include "core/error.h"
#include "limit/limit.h"
#include "observe/trace.h"
#include "preload/holdings.h"
#include <stdlib.h>
#include <string.h>

/* A cache keeps at most this share of its device. */
#define CACHED_SHARE 8

pthread_mutex_t dp_holdings_lock = PTHREAD_MUTEX_INITIALIZER;
pthread_rwlock_t dp_lifetimes = PTHREAD_RWLOCK_INITIALIZER;

static pthread_mutex_t opening_lock = PTHREAD_MUTEX_INITIALIZER;
static _Atomic(dp_account *) accounts[1 + DP_MAX_CARDS]; /* the host's first */

static size_t reserved_of(const dp_account *account)
{
    pthread_mutex_lock(&dp_holdings_lock);
    size_t bytes = account->stats.reserved_bytes;
    pthread_mutex_unlock(&dp_holdings_lock);
    return bytes;
}

static size_t trim(dp_trimmable *cache, size_t bytes, dp_effort effort)
{
    dp_account *account = (dp_account *)cache;
    if (!dp_hooks_active())
        return 0;
    size_t before = reserved_of(account);
    dp_reservoirs_settle(account);
    dp_cache_trim(account, dp_excess(bytes, dp_excess(before, reserved_of(account))));
    if (dp_excess(before, reserved_of(account)) < bytes)
        dp_reservoirs_trim(account, effort);
    return dp_excess(before, reserved_of(account));
}

static void limit_changed(dp_trimmable *cache)
{
    size_t excess = dp_counter_room(cache->counter).excess;
    if (excess)
        trim(cache, excess, DP_EFFORT_READY);
    ((dp_account *)cache)->over_limit = dp_counter_room(cache->counter).excess > 0;
}

static void observe(dp_subject *subject)
{
    ((dp_account *)((char *)subject - offsetof(dp_account, subject)))->observed = true;
}

static devpool_status set_up(dp_account *account, int card)
{
    dp_device *device;
    size_t total;
    DP_TRY(card == DP_ON_HOST ? dp_device_get("pinned", &device)
                              : dp_device_of_card(&dp_gpu_runtime, card, &device));
    DP_TRY(dp_device_total(device, &total));
    DP_TRY(dp_counter_of_device(device, &account->cache.counter));
    const dp_option *policy =
        dp_option_get((card == DP_ON_HOST ? DP_OPTION_PINNED : DP_OPTION_GPU) + DP_POLICY);
    account->caches = DEVPOOL_POLICY_SPLIT + policy->number != DEVPOOL_POLICY_UNPOOLED;
    account->most_cached = total / CACHED_SHARE;
    account->card = card;
    TAILQ_INIT(&account->live);
    TAILQ_INIT(&account->cached);
    account->cache.trim = trim;
    account->cache.limit_changed = limit_changed;
    account->subject = (dp_subject){.device = device,
                                    .counter = account->cache.counter,
                                    .measure = dp_account_measure,
                                    .observe = observe};
    DP_TRY(dp_trimmable_add(&account->cache));
    dp_subject_add(&account->subject);
    return DEVPOOL_OK;
}

/* CUDA's errors carry no text, so the cause goes to the log. */
static CUresult complain(devpool_status status)
{
    static char last[DP_MESSAGE_MAX];
    if (strcmp(last, devpool_last_error()) != 0) {
        strncpy(last, devpool_last_error(), sizeof last - 1);
        dp_log(DEVPOOL_LOG_ERROR, "%s", last);
    }
    return status == DEVPOOL_ERROR_OUT_OF_MEMORY ? CUDA_ERROR_OUT_OF_MEMORY
           : status == DEVPOOL_ERROR_SYSTEM      ? CUDA_ERROR_OPERATING_SYSTEM
                                                 : CUDA_ERROR_INVALID_VALUE;
}

dp_account *dp_account_if_open(int card)
{
    return card >= DP_ON_HOST && card < DP_MAX_CARDS ? accounts[1 + card] : NULL;
}

CUresult dp_account_open(int card, dp_account **out)
{
    CUresult result = CUDA_SUCCESS;
    if (dp_likely(*out = dp_account_if_open(card)))
        return result;
    if (card < DP_ON_HOST || card >= dp_hooks_cards())
        return CUDA_ERROR_INVALID_DEVICE;
    pthread_mutex_lock(&opening_lock);
    if (!(*out = accounts[1 + card])) {
        dp_account *account = calloc(1, sizeof *account);
        devpool_status status = account ? set_up(account, card) : dp_fail_metadata();
        if (status == DEVPOOL_OK) {
            accounts[1 + card] = *out = account;
        } else {
            result = complain(status);
            free(account);
        }
    }
    pthread_mutex_unlock(&opening_lock);
    return result;
}

int dp_card_of_location(CUmemLocation location)
{
    CUdevice card = 0;
    if (location.type == CU_MEM_LOCATION_TYPE_DEVICE)
        return location.id < 0 ? DP_MAX_CARDS : location.id;
    if (location.type != CU_MEM_LOCATION_TYPE_INVALID)
        return DP_ON_HOST;
    dp_cu.CtxGetDevice(&card);
    return card;
}

void dp_account_add(dp_account *account, size_t bytes)
{
    devpool_pool_stats *stats = &account->stats;
    stats->reserved_bytes += bytes;
    stats->peak_reserved_bytes = dp_max(stats->peak_reserved_bytes, stats->reserved_bytes);
    account->peak_in_use =
        dp_max(account->peak_in_use, stats->reserved_bytes - account->cached_bytes);
}

void dp_account_release(dp_account *account, size_t bytes)
{
    account->stats.reserved_bytes -= bytes;
    dp_counter_release(account->cache.counter, bytes);
    if (account->over_limit)
        account->over_limit = dp_counter_room(account->cache.counter).excess > 0;
}

CUresult dp_account_charge(dp_account *account, size_t bytes)
{
    if (bytes > DP_LARGEST_REQUEST)
        return dp_fail(CUDA_ERROR_OUT_OF_MEMORY, "no device has %s", dp_size_format(bytes).text);
    if (dp_counter_take(account->cache.counter, bytes, "") != DEVPOOL_OK)
        return CUDA_ERROR_OUT_OF_MEMORY;
    dp_cache_make_way(account, bytes);
    return CUDA_SUCCESS;
}

bool dp_account_relieve(dp_account *account, CUresult result, size_t bytes, dp_shortage *shortage)
{
    if (result != CUDA_ERROR_OUT_OF_MEMORY)
        return false;
    shortage->counter = account->cache.counter;
    shortage->bytes = bytes;
    if ((account->card == DP_ON_HOST || bytes <= account->subject.device->info.total_bytes) &&
        dp_relieve_refusal(shortage, NULL))
        return true;
    dp_set_error("%s was refused by the driver, not by a limit", dp_size_format(bytes).text);
    return false;
}

CUresult dp_account_refuse(dp_account *account, CUresult result, size_t asked, CUstream stream)
{
    if (result != CUDA_ERROR_OUT_OF_MEMORY)
        return result;
    pthread_mutex_lock(&dp_holdings_lock);
    account->stats.failures++;
    if (account->subject.trace)
        dp_trace_add(account->subject.trace, DP_ACTION_FAILURE, 0, asked, stream);
    pthread_mutex_unlock(&dp_holdings_lock);
    dp_set_error("%s is out of memory: %s", account->subject.device->name, devpool_last_error());
    dp_subject_refused(&account->subject, asked, dp_counter_room(account->cache.counter).tightest);
    return result;
}
