/* Usage: misuse DEVICE MISTAKE. Built with AddressSanitizer, against a library that is not. */
#include <devpool/devpool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

static devpool_pool *pool;

static void expect_ok(devpool_status status)
{
    if (status != DEVPOOL_OK) {
        fprintf(stderr, "%s\n", devpool_last_error());
        exit(2);
    }
}

static char *take(size_t size)
{
    void *block;
    size_t usable;
    expect_ok(devpool_pool_alloc(pool, size, DEVPOOL_NO_STREAM, &block));
    expect_ok(devpool_pool_find(pool, block, NULL, &usable));
    return memset(block, 1, usable);
}

static void give(void *block)
{
    expect_ok(devpool_pool_free(pool, block, DEVPOOL_NO_STREAM));
}

static void commit_mistake(volatile char *at)
{
    *at = 2;
}

int main(int argc, char **argv)
{
    if (argc != 3)
        return 2;
    expect_ok(devpool_pool_create(argv[1], NULL, &pool));
    char *odd = take(1001), *even = take(1024), *last = take(1024), *large = take(3000000);
    give(last);
    if (!strcmp(argv[2], "overrun"))
        commit_mistake(odd + 1001);
    if (!strcmp(argv[2], "underrun"))
        commit_mistake(even - 1);
    if (!strcmp(argv[2], "after-free"))
        commit_mistake(last);
    last = take(1024);
    if (!strcmp(argv[2], "into-neighbour"))
        commit_mistake(even + 1024);
    if (!strcmp(argv[2], "large-overrun"))
        commit_mistake(large + 3000000);
    give(odd);
    give(even);
    give(last);
    give(large);
    expect_ok(devpool_pool_trim(pool, 0));
    give(take(5000000)); /* the system may give the same addresses again */
    expect_ok(devpool_pool_destroy(pool));
    return 0;
}
