/* A program for the command's tests to watch. It obeys one line of input at a time, and answers
 * with the status. Its argument is its device. */
#include "ctx/device/device.h"
#include "observe/events.h"
#include <devpool/devpool.h>
#include <devpool/observe.h>
#include <devpool/sleep.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/wait.h>
#include <unistd.h>

#define KEPT __attribute__((noinline))

static devpool_pool *pool;
static void *blocks[64];
static size_t count;

static inline __attribute__((always_inline)) devpool_status make_tensor(size_t size)
{
    devpool_status status = devpool_pool_alloc(pool, size, NULL, &blocks[count]);
    count += status == DEVPOOL_OK;
    return status;
}

static KEPT devpool_status load_weights(size_t size)
{
    return make_tensor(size);
}

static KEPT devpool_status grow_cache(size_t size)
{
    devpool_status status = devpool_pool_alloc_aligned(pool, size, 4096, NULL, &blocks[count]);
    count += status == DEVPOOL_OK;
    return status;
}

static void *churn(void *seed)
{
    unsigned state = (unsigned)(uintptr_t)seed;
    void *own[32] = {0};
    for (int i = 0; i < 20000 + 32; i++) {
        void **block = &own[i < 20000 ? rand_r(&state) % 32 : i - 20000];
        devpool_pool_free(pool, *block, NULL);
        *block = NULL;
        if (i < 20000 &&
            devpool_pool_alloc(pool, 1 + (size_t)rand_r(&state) % 3000000, NULL, block))
            abort();
    }
    return NULL;
}

static void churn_on_threads(void)
{
    pthread_t threads[4];
    for (uintptr_t i = 0; i < 4; i++)
        pthread_create(&threads[i], NULL, churn, (void *)i);
    for (int i = 0; i < 4; i++)
        pthread_join(threads[i], NULL);
}

static void free_all(void)
{
    while (count)
        devpool_pool_free(pool, blocks[--count], NULL);
}

static void script_stack(char *text, size_t capacity)
{
    snprintf(text, capacity, "forward (model.py:12)\ntrain (main.py:3)");
}

static devpool_status obey(const char *verb, const char *text, const char *device_name)
{
    size_t size = strtoull(text, NULL, 10);
    dp_device *device;
    if (!strcmp(verb, "weights"))
        return load_weights(size);
    if (!strcmp(verb, "cache"))
        return grow_cache(size);
    if (!strcmp(verb, "push"))
        return devpool_tag_push(text);
    if (!strcmp(verb, "pop"))
        return devpool_tag_pop();
    if (!strcmp(verb, "region"))
        return devpool_region_push(text);
    if (!strcmp(verb, "leave"))
        return devpool_region_pop();
    if (!strcmp(verb, "sleep"))
        return devpool_sleep(text, 0);
    if (!strcmp(verb, "offload"))
        return devpool_offload(text);
    if (!strcmp(verb, "wake"))
        return devpool_wake(text);
    if (!strcmp(verb, "tag"))
        return devpool_tag(blocks[count - 1], text);
    if (!strcmp(verb, "snapshot"))
        return devpool_snapshot_write(text);
    if (!strcmp(verb, "free"))
        return devpool_pool_free(pool, blocks[--count], NULL);
    if (!strcmp(verb, "pinned"))
        return devpool_malloc_host(&(void *){0}, size);
    if (!strcmp(verb, "churn")) {
        churn_on_threads();
    } else if (!strcmp(verb, "script")) {
        devpool_set_stack_hook(script_stack);
    } else if (!strcmp(verb, "tidy")) {
        atexit(free_all);
    } else if (!strcmp(verb, "fork")) {
        if (fork())
            _exit(wait(NULL) < 0);
    } else if (!strcmp(verb, "upload") && dp_device_get(device_name, &device) == DEVPOOL_OK) {
        dp_transfer_count(device, DP_UPLOAD, size);
    } else if (!strcmp(verb, "swapped")) {
        dp_events_log_swap(&(dp_counter){.name = "sim:0"}, size % 2, size, 0, 0, 0);
    } else {
        return DEVPOOL_ERROR_INVALID;
    }
    return DEVPOOL_OK;
}

int main(int argc, char **argv)
{
    devpool_status status = devpool_default_pool(argv[argc - 1], &pool);
    printf("%d\n", status);
    for (char line[512]; !fflush(stdout) && fgets(line, sizeof line, stdin);) {
        char *text = line, *verb = strsep(&text, " \n");
        printf("%d\n", obey(verb, strsep(&text, "\n"), argv[argc - 1]));
    }
    return 0;
}
