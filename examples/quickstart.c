/* Allocates from a pool under a limit, runs out, and goes on.
 * Usage: quickstart [DEVICE]     (gpu:0 by default; sim:0 and cpu need no GPU) */
#include <devpool/devpool.h>
#include <stdio.h>
#include <stdlib.h>

#define MIB ((size_t)1 << 20)

static void must(devpool_status status)
{
    if (status != DEVPOOL_OK) {
        fprintf(stderr, "%s\n", devpool_last_error());
        exit(1);
    }
}

int main(int argc, char **argv)
{
    const char *device = argc > 1 ? argv[1] : "gpu:0";
    devpool_stream stream = NULL; /* any cudaStream_t */
    devpool_pool *pool;
    void *first, *second;
    must(devpool_pool_create(device, NULL, &pool));
    must(devpool_limit_set(device, 100 * MIB));

    must(devpool_pool_alloc(pool, 60 * MIB, stream, &first));
    if (devpool_pool_alloc(pool, 80 * MIB, stream, &second) == DEVPOOL_ERROR_OUT_OF_MEMORY)
        printf("%s\n", devpool_last_error());
    must(devpool_pool_free(pool, first, stream));
    must(devpool_pool_alloc(pool, 80 * MIB, stream, &second));

    devpool_pool_stats stats = {.struct_size = sizeof stats};
    must(devpool_pool_get_stats(pool, &stats));
    printf("%zu MiB live, %zu MiB reserved\n", stats.live_bytes / MIB, stats.reserved_bytes / MIB);

    must(devpool_pool_free(pool, second, stream));
    must(devpool_pool_destroy(pool));
    return 0;
}
